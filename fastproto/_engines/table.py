"""The caller's array, converted and checked one block at a time."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numba import types

from fastproto._jit.ir import F32, F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run, ceil_div
from fastproto._jit.target import LANES
from fastproto._jit.tuning import TUNING, rows_per_task
from fastproto._kernels.codes import Totals
from fastproto._kernels.exact import PLAIN, SQUARES, Norm
from fastproto._kernels.rows import (
    DOUBLES,
    NATIVE_TYPES,
    ROW_WIDTHS,
    SINGLES,
    Rows,
    as_rows,
    read,
)

# Differences and sums of larger values could overflow.
LARGEST_VALUE = 1e300
SECONDS_PER_BYTE = 5e-11


@emitted(types.boolean)
def _all_in_range(e: Emitter, rows: Rows, start: Value, stop: Value) -> Value:
    fine = {lanes: Variable(e.constant(1, lanes=lanes) > 0) for lanes in (2 * LANES, 1)}
    for itemsize in e.cases(rows.itemsize, (SINGLES, DOUBLES)):
        element, limit = (F32, np.finfo("f4").max) if itemsize == SINGLES else (F64, LARGEST_VALUE)
        cells = rows.raw.row(start).view(element)
        for at, lanes in e.spans((stop - start) * rows.width, tuple(fine)):
            fine[lanes].value = fine[lanes].value & (abs(cells.load(at, lanes)) <= float(limit))
    return fine[1].value & ~(~fine[2 * LANES].value).any()


@Kernel
def _check(task: int, worker: int, rows: Rows, step: int, bad: Array) -> None:
    if not _all_in_range(rows, task * step, min((task + 1) * step, len(rows.raw))):
        bad[0] = True


@emitted(types.float64)
def _widen(
    e: Emitter, rows: Rows, index: Value, norm: Norm, centre: Pointer, low: Pointer, high: Pointer
) -> Value:
    total = Totals(e)
    for squares in e.cases(norm.kind.equals(SQUARES), (True, False)):
        for at, lanes in e.spans(rows.width, ROW_WIDTHS):
            cells = read(e, rows, index, at, lanes)
            # LLVM would turn `min` into a masked store, which is very slow on AMD.
            low.store(at, cells.overloaded("llvm.minnum", low.load(at, lanes)))
            high.store(at, cells.overloaded("llvm.maxnum", high.load(at, lanes)))
            offset = (cells - centre.load(at, lanes)) * norm.scale.load(at, lanes)
            total.add(offset * offset if squares else abs(offset))
    return total.result()


@Kernel
def _ranges(
    task: int,
    worker: int,
    rows: Rows,
    norm: Norm,
    centre: Array,
    step: int,
    low: Array,
    high: Array,
) -> None:
    greatest = high[worker, rows.width]
    for index in range(task * step, min((task + 1) * step, len(rows.raw))):
        greatest = max(greatest, _widen(rows, index, norm, centre, low[worker], high[worker]))
    high[worker, rows.width] = greatest


def row_tasks(block: Array, workers: int, passes: int = 1) -> tuple[int, int]:
    """(tasks, rows in each) for a kernel that costs about so many passes over the block."""
    seconds = passes * block.shape[1] * block.itemsize * SECONDS_PER_BYTE
    step = rows_per_task(len(block), seconds, workers)
    return ceil_div(len(block), step), step


def in_range(block: Array, workers: int) -> bool:
    bad, (tasks, step) = np.zeros(1, bool), row_tasks(block, workers)
    _check(tasks, workers, as_rows(block), step, bad)
    return not bad[0]


def column_ranges(
    block: Array, workers: int, about: tuple[Norm, Array] | None = None
) -> tuple[Array, Array, float]:
    """Each column's least and greatest value, and the longest row `about` a norm's centre.

    Lengths are Euclidean under that norm, and Manhattan under any other.
    """
    width, (tasks, step) = block.shape[1], row_tasks(block, workers, passes=3)
    norm, centre = about or (Norm(SQUARES, 2.0, PLAIN, np.zeros(width), True), np.zeros(width))
    low, high = scratch(workers, width) + np.inf, scratch(workers, width) - np.inf
    _ranges(tasks, workers, as_rows(block), norm, centre, step, low, high)
    greatest = high.max(axis=0)
    radius = float(greatest[width]) ** (0.5 if norm.kind == SQUARES else 1)
    return low.min(axis=0)[:width], greatest[:width], radius


@functools.cache
def native_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest type that kernels read and that holds what a float64 copy would."""
    return next((t for t in NATIVE_TYPES if np.can_cast(dtype, t)), NATIVE_TYPES[-1])


def is_mapped(values: Any) -> bool:
    """Whether an array's memory is a file's."""
    while isinstance(values, np.ndarray):
        values = values.base
    return isinstance(values, mmap.mmap)


class Table:
    """A 2-D array of real numbers, in whatever type and layout it came."""

    def __init__(
        self, values: Array, name: str, columns: Array | None = None, *, checked: bool = False
    ) -> None:
        self.values, self.name, self.columns = values, name, columns
        self.width: int = values.shape[1]
        self.dtype = native_type(values.dtype)
        self.checked = checked or values.dtype.kind != "f"
        self.first_row = 0  # Where this table starts in the caller's array.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_native(self) -> bool:
        """Whether kernels can read it in place."""
        flags = self.values.flags
        return self.values.dtype == self.dtype and flags.c_contiguous and flags.aligned

    @property
    def stream_rows(self) -> int:
        return max(1, TUNING.stream_bytes // (self.width * self.dtype.itemsize))

    @property
    def positions(self) -> Array:
        """Each row's index in the caller's array."""
        return np.arange(self.first_row, self.first_row + len(self))

    def is_same(self, other: Table) -> bool:
        """Whether both view the same cells."""
        mine, theirs = self.values, other.values
        return mine.shape == theirs.shape and mine.__array_interface__ == theirs.__array_interface__

    def part(self, span: slice) -> Table:
        part = Table(self.values[span], self.name, self.columns, checked=self.checked)
        part.first_row = self.first_row + (span.start or 0)
        return part

    def block(self, rows: slice | Array, run: Run) -> Array:
        """Checked rows that kernels can read; a view where possible."""
        if isinstance(rows, slice):
            block = self.values[rows]
        else:
            block = self.values.take(rows, axis=0) if self.is_native else self.values[rows]
        if not self.is_native:
            with np.errstate(over="ignore"):  # A long double may become infinite.
                block = np.array(block, self.dtype, order="C")
        if not (self.checked or in_range(block, run.workers)):
            self._refuse(block, rows)
        return block

    def blocks(self, run: Run, most_rows: int | None = None) -> Iterator[tuple[slice, Array]]:
        for span in run.spans(len(self), min(self.stream_rows, most_rows or len(self))):
            yield span, self.block(span, run)
        self.checked = True

    def check(self, run: Run) -> None:
        for start in range(0, 0 if self.checked else len(self), step := self.stream_rows):
            self.block(slice(start, start + step), run)
        self.checked = True

    def unchecked(self) -> Table:
        """For a caller whose results show up any bad value, and who then calls `check`.

        That saves a pass over the memory.
        """
        return Table(self.values, self.name, self.columns, checked=True)

    def owned(self, run: Run) -> Table:
        """A checked table that later edits to the caller's array cannot reach.

        A memory map stays on disk instead, since it may be larger than memory.
        """
        self.check(run)
        if is_mapped(self.values):
            return self
        values = np.array(self.values, self.dtype, order="C")
        return Table(values, self.name, self.columns, checked=True)

    def _refuse(self, block: Array, rows: slice | Array) -> NoReturn:
        fine = np.abs(block) <= np.float64(LARGEST_VALUE)
        row, column = divmod(int(np.argmin(fine)), self.width)
        value = float(block[row, column])
        row = range(len(self))[rows][row] if isinstance(rows, slice) else rows[row]
        place = describe_cell(self.first_row + int(row), column, self.columns)
        if np.isfinite(value):
            raise ValueError(
                f"{self.name} has {value:g} at {place}; the limit is ±{LARGEST_VALUE:g}."
            )
        what = "NaN or a missing value" if np.isnan(value) else "infinity"
        raise ValueError(f"{self.name} contains {what} at {place}.")


def describe_cell(row: int, column: int, columns: Array | None) -> str:
    label = "" if columns is None else f" ({columns[column]!r})"
    return f"row {row}, column {column}{label}"
