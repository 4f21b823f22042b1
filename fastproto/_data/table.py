"""The caller's array, converted and checked one block at a time."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from fastproto._data.entries import Entries
from fastproto._data.files import is_large_file, must_stay_mapped
from fastproto._data.rows import (
    DOUBLES,
    NATIVE_TYPES,
    SINGLES,
    Rows,
    as_rows,
    copy_bytes,
    raw_bytes,
)
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._jit.ir import F32, F64, Emitter, Value, Variable, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES
from fastproto._jit.tuning import rows_per_task

# Differences and sums of larger values could overflow.
LARGEST_VALUE = 1e300
_CELLS_WORTH_A_LAUNCH = 64
_BYTES_WORTH_THREADS = 2**22


@emitted(types.boolean)
def all_in_range(e: Emitter, rows: Rows, start: Value, stop: Value) -> Value:
    fine = {lanes: Variable(e.constant(1, lanes=lanes) > 0) for lanes in (2 * LANES, 1)}
    # Bytes are always in range.
    for itemsize in e.cases(rows.itemsize, (SINGLES, DOUBLES), ignore_others=True):
        element, limit = (F32, np.finfo("f4").max) if itemsize == SINGLES else (F64, LARGEST_VALUE)
        cells = rows.raw.row(start).view(element)
        for at, lanes in e.spans((stop - start) * rows.width, tuple(fine)):
            fine[lanes].value = fine[lanes].value & (abs(cells.load(at, lanes)) <= float(limit))
    return fine[1].value & ~(~fine[2 * LANES].value).any()


@Kernel
def _check_range(task: int, worker: int, rows: Rows, step: int, found_bad: Array) -> None:
    if not all_in_range(rows, task * step, min((task + 1) * step, len(rows.raw))):
        found_bad[0] = True


@Kernel
def _copy_rows(task: int, worker: int, raw: Array, indices: Array, step: int, out: Array) -> None:
    for at in task_rows(task, step, len(out)):
        copy_bytes(raw[indices[at] if len(indices) else at], out[at])


def _copy(values: Array, indices: Array | None, workers: int) -> Array:
    """These rows, or all of them. New memory is slow to touch, so threads share a large copy."""
    count = len(values if indices is None else indices)
    if count * values[:1].nbytes < _BYTES_WORTH_THREADS:
        return values.copy() if indices is None else values.take(indices, axis=0)
    out = np.empty((count, values.shape[1]), values.dtype)
    chosen = np.array(() if indices is None else indices, np.int64)
    n_tasks, step = split_rows(out, workers)
    _copy_rows(n_tasks, workers, raw_bytes(values), chosen, step, out.view(np.uint8))
    return out


def split_rows(block: Array, workers: int, passes: int = 1) -> tuple[int, int]:
    """(tasks, rows in each) for a kernel that takes as long as reading the block `passes` times."""
    if workers == 1:
        return 1, len(block)
    seconds = passes * block.shape[1] * block.itemsize * COSTS.read_byte
    step = rows_per_task(len(block), seconds, workers)
    return ceil_div(len(block), step), step


def in_range(block: Array, workers: int) -> bool:
    """Whether every float is a number within ±LARGEST_VALUE."""
    if 0 < block.size < _CELLS_WORTH_A_LAUNCH:
        return float(np.abs(block).max()) <= LARGEST_VALUE
    found_bad = np.zeros(1, bool)
    n_tasks, step = split_rows(block, workers)
    _check_range(n_tasks, workers, as_rows(block), step, found_bad)
    return not found_bad[0]


@functools.cache
def native_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest type that kernels read and that holds what a float64 copy would."""
    return next((t for t in NATIVE_TYPES if np.can_cast(dtype, t)), NATIVE_TYPES[-1])


def describe_cell(row: int, column: int, columns: Array | None) -> str:
    label = "" if columns is None else f" ({columns[column]!r})"
    return f"row {row}, column {column}{label}"


class Table:
    """A 2-D array of real numbers, in whatever type and layout it came.

    `name` is the argument that it came in, and `columns` its column labels, both for messages.
    Until it is `checked`, each block that is taken from it is searched for infinity, and for NaN
    unless it `allows_nan`.
    """

    types: Any = None  # `ColumnTypes`, under a metric that takes columns of any type.
    is_sparse = False
    is_mostly_zeros = False  # Whether it is so sparse that searches should read only its entries.

    def __init__(
        self,
        values: Array,
        name: str,
        columns: Array | None = None,
        first_row: int = 0,
        *,
        checked: bool = False,
        allows_nan: bool = False,
    ) -> None:
        self.values = values
        self.name = name
        self.columns = columns
        self.width: int = values.shape[1]
        dtype, flags = values.dtype, values.flags
        self.dtype = native_type(dtype)
        # Whether kernels can read it in place.
        self.is_native: bool = dtype == self.dtype and flags.c_contiguous and flags.aligned
        self.checked = checked or dtype.kind != "f"
        self.first_row = first_row  # Where this table starts in the caller's array.
        self.allows_nan = allows_nan

    def __len__(self) -> int:
        return len(self.values)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle need not keep an array's layout, and Dask sends tables as pickles."""
        vars(self).update(state, is_native=Table(state["values"], "").is_native)

    @property
    def row_bytes(self) -> int:
        """The size of one row of a block."""
        return self.width * self.dtype.itemsize

    @property
    def stream_rows(self) -> int:
        """The rows in a block that stays in cache from its check to its use."""
        return max(1, TUNING.stream_bytes // self.row_bytes)

    @property
    def entries_per_row(self) -> float:
        return self.width

    @property
    def is_on_disk(self) -> bool:
        """Whether it is a memory map that is too large to copy as a matter of course."""
        return not self.is_sparse and is_large_file(self.values)

    @property
    def is_too_large_to_copy(self) -> bool:
        """Whether no dense copy of it may be kept."""
        return self.is_on_disk

    @property
    def holds_halves(self) -> bool:
        """Whether it is checked float16 that kernels can read in place. Its blocks are float32."""
        values = self.values
        is_half = not self.is_sparse and values.dtype == np.float16
        return is_half and self.checked and values.flags.c_contiguous and values.flags.aligned

    def can_spare(self, n_rows: int) -> bool:
        """Whether a sample of so many rows is of a bounded size, or no larger than the table."""
        return not self.is_sparse or n_rows * self.row_bytes <= TUNING.shard_bytes

    def require_dense_rows(self) -> None:
        """Raise if it is sparse, and too wide to be read as dense blocks."""

    @property
    def row_indices(self) -> Array:
        """Each row's index in the caller's array."""
        return np.arange(self.first_row, self.first_row + len(self), dtype=np.int64)

    def is_same(self, other: Table) -> bool:
        """Whether both view the same cells."""
        mine, theirs = self.values, other.values
        if not isinstance(theirs, np.ndarray):
            return False
        return mine.shape == theirs.shape and mine.__array_interface__ == theirs.__array_interface__

    def shares_memory(self, array: Array) -> bool:
        return np.may_share_memory(array, self.values)

    def chunk(self, span: slice) -> Table:
        """Some consecutive rows, neither converted nor checked yet."""
        return self._with(self.values[span], self.first_row + (span.start or 0), self.checked)

    def take(self, rows: Array) -> Table:
        """A copy of these rows of a checked table, in the type that they have."""
        return self.holding(self.values[rows])

    def named(self, columns: Array | None) -> Table:
        """The same rows under these column labels."""
        twin = copy.copy(self)
        twin.columns = columns
        return twin

    def typed(self, types: Any) -> Table:
        """The same cells under these `types`."""
        if types is self.types:
            return self
        twin = copy.copy(self)
        twin.types = types
        return twin

    def holding(self, values: Any) -> Table:
        """A table like this one, of other rows that are checked and are stored in the same way."""
        return self._with(values, 0, checked=True)

    def _with(self, values: Array, first_row: int, checked: bool) -> Table:
        name, columns = self.name, self.columns
        table = Table(values, name, columns, first_row, checked=checked, allows_nan=self.allows_nan)
        table.types = self.types
        return table

    def native_values(self, rows: slice | Array | None = None, workers: int = 1) -> Array:
        """Rows that kernels can read, not yet checked; a view where possible."""
        values = self.values
        if not self.is_native:
            with np.errstate(all="ignore"):  # A long double may become infinite, or zero.
                return np.array(values if rows is None else values[rows], self.dtype, order="C")
        if rows is None:
            return values
        return values[rows] if isinstance(rows, slice) else _copy(values, rows, workers)

    def block(self, rows: slice | Array, run: Run) -> Array:
        """These rows as a native array, with their values checked."""
        block = self.native_values(rows, run.workers)
        if not (self.checked or in_range(block, run.workers)):
            self._refuse_bad_cell(block, rows)
        return block

    def entries(self, rows: slice | Array, run: Run) -> Entries:
        """The cells of that block that are not zero."""
        return Entries.of_dense(self.block(rows, run))

    def blocks(self, run: Run, most_rows: int | None = None) -> Iterator[tuple[slice, Array]]:
        """Every row, as (span, block)."""
        for span in run.spans(len(self), min(self.stream_rows, most_rows or len(self))):
            yield span, self.block(span, run)
        self.checked = True

    def check(self, run: Run) -> None:
        """Raise now if any cell is bad."""
        if not self.checked:
            for start in range(0, len(self), step := self.stream_rows):
                self.block(slice(start, start + step), run)
            self.checked = True

    def unchecked(self) -> Table:
        """The same rows with no check, which saves a pass over the memory.

        For a caller whose own results show up any bad value, and who then calls `check`.
        """
        return self._with(self.values, 0, checked=True)

    def owned(self, run: Run) -> Table:
        """A checked table that later edits to the caller's array cannot reach.

        A memory map that does not fit well in memory stays on disk instead. Whoever keeps it must
        then watch it, with a `MappedFile`.
        """
        self.check(run)
        cell_bytes = 2 if self.values.dtype == np.float16 else self.dtype.itemsize
        stays = not self.is_sparse and must_stay_mapped(self.values, cell_bytes)
        return self if stays else self.copied(run)

    def copied(self, run: Run) -> Table:
        """A checked copy, in float16 or in a type that kernels read."""
        self.check(run)
        if self.is_native:
            values = _copy(np.asarray(self.values), None, run.workers)
        elif self.values.dtype.type is np.float16:
            values = np.array(self.values, np.float16, order="C")
        else:
            values = self.native_values()
        return self._with(values, 0, checked=True)

    def _refuse_bad_cell(self, block: Array, rows: slice | Array) -> None:
        fine = np.abs(block) <= np.float64(LARGEST_VALUE)
        if self.allows_nan and (fine := fine | np.isnan(block)).all():
            return
        row, column = divmod(int(np.argmin(fine)), self.width)
        value = float(block[row, column])
        row = range(len(self))[rows][row] if isinstance(rows, slice) else rows[row]
        self._refuse_value(value, int(row), column)

    def _refuse_value(self, value: float, row: int, column: int) -> None:
        place = describe_cell(self.first_row + row, column, self.columns)
        if np.isfinite(value):
            raise ValueError(
                f"{self.name} has {value:g} at {place}; the limit is ±{LARGEST_VALUE:g}."
            )
        what = "NaN or a missing value" if np.isnan(value) else "infinity"
        raise ValueError(f"{self.name} contains {what} at {place}.")
