"""The cosine and correlation distances, as half the squared Euclidean distance between unit rows.

A row of zeros has no direction, and is at distance 1 from every row. So prepared rows have two more
columns: zero prototypes point along the first, and zero queries along the second. Each is then at
right angles to everything that it can meet.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, RowTotal, as_rows, cell, read
from fastproto._data.table import Table, split_rows
from fastproto._dense.norms import COSINE as COSINE_REPORT
from fastproto._dense.norms import squares_to_doubles
from fastproto._jit import Array, Run
from fastproto._jit.compiling import ArrayField, BoolField, IntField, inline
from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._metrics.directionless import constant_rows
from fastproto._metrics.metric import ColumnSummary, MetricDefinition
from fastproto._metrics.minkowski import NormMetric, as_feature_weights
from fastproto._sparse import overlap

_ROWS_AT_ONCE = 4
_WIDEST_HALVES = 8192  # A prepared row must fit on any thread's stack.


def _emit_division(e: Emitter, rows: Rows, index: Value, out: Pointer) -> Value:
    """Scale a row so that no square can overflow. Returns False for a row of zeros."""
    largest = RowTotal(e)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        largest.raise_to(abs(read(e, rows, index, at, lanes)))
    divisor = largest.result(Value.max)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(at, read(e, rows, index, at, lanes) / (divisor > 0.0).choose(divisor, 1.0))
    return divisor > 0.0


_divide_by_largest = emitted(types.boolean)(_emit_division)


@emitted()
def _normalize(e: Emitter, out: Pointer, first: Value, stop: Value, width: Value) -> None:
    """A row's squares are summed in order, which is slow unless a few rows take turns."""
    rows = [out.row((first + at).min(stop - 1)) for at in range(_ROWS_AT_ONCE)]
    totals = [Variable(e.constant(0.0, F64)) for _ in rows]
    for column in e.loop(0, width):
        for row, total in zip(rows, totals, strict=True):
            total.value = total.value + row.load(column) * row.load(column)
    for offset, (row, total) in enumerate(zip(rows, totals, strict=True)):
        with e.when((first + offset < stop) & (total.value > 0.0)):
            factor = e.constant(1.0, F64) / total.value.sqrt()
            for at, lanes in e.spans(width, ROW_WIDTHS):
                row.store(at, row.load(at, lanes) * factor)


@Kernel
def _unit_rows(task: int, worker: int, rows: Rows, step: int, zero_column: int, out: Array) -> None:
    stop = min((task + 1) * step, len(out))
    for first in range(task * step, stop, _ROWS_AT_ONCE):
        for index in range(first, min(first + _ROWS_AT_ONCE, stop)):
            out[index, rows.width] = out[index, rows.width + 1] = 0.0
            out[index, zero_column] = not _divide_by_largest(rows, index, out[index])
        _normalize(out, first, stop, rows.width)


@emitted(types.float64, inline=False)
def _squares_to_halves(
    e: Emitter, xs: Rows, i: Value, halves: Rows, j: Value, factor: Value
) -> Value:
    """Prepare a float16 prototype on the stack, to the same bits, and sum its squared gaps."""
    unit = e.stack_words(_WIDEST_HALVES + 2).view(F64)
    _emit_division(e, halves, j, unit)
    for at, lanes in e.spans(halves.width, ROW_WIDTHS):
        unit.store(at, unit.load(at, lanes) * factor)
    unit.store(halves.width, e.constant(0.0, F64, 2))
    return squares_to_doubles(e, xs, i, unit)


class UnitHalves(NamedTuple):
    """The record for float16 prototypes that are kept as they are, in a quarter of the memory."""

    factors: Array  # What `_normalize` multiplied each by, or 0 for a row of zeros.

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        if self.factors[j] == 0.0 or cell(xs, i, xs.width - 1) > 0.0:
            return 1.0
        return min(0.5 * _squares_to_halves(xs, i, zs, j, self.factors[j]), 2.0)

    @inline
    def length_of(self, query: int, reported: float) -> float:
        return math.sqrt(2.0 * reported)


@dataclasses.dataclass(frozen=True, eq=False)
class Cosine(NormMetric):
    report: int = COSINE_REPORT

    @property
    def sparse_kind(self) -> int | None:
        return overlap.COSINE

    @property
    def prepared_width(self) -> int:
        return self.width + 2

    @property
    def reads_halves(self) -> bool:
        return self.width <= _WIDEST_HALVES

    def exact_for_halves(self, prepared: Array) -> UnitHalves:
        cells = prepared[:, : self.width]  # The largest was 1 before it was multiplied.
        return UnitHalves(np.maximum(cells.max(axis=1), -cells.min(axis=1)))

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        out = np.empty((len(block), self.prepared_width))
        n_tasks, step = split_rows(block, workers, passes=4)
        rows = self._directions(block, out, workers)
        _unit_rows(n_tasks, workers, rows, step, self.width + queries, out)
        return out

    def _directions(self, block: Array, room: Array, workers: int) -> Rows:
        """The rows to be made of unit length. They may be put in `room`."""
        return as_rows(block)

    def prepares_both_sides_alike(self, table: Table, run: Run) -> bool:
        blocks = (block for _, block in table.blocks(run.without_progress()))
        return not any(constant_rows(block, run.workers).any() for block in blocks)

    @property
    def equidistant(self) -> Callable[[Array, int], Array]:
        return constant_rows

    def to_means(self, queries: Array, sums: Array, counts: Array, workers: int) -> Array:
        """A sum points the same way as the mean, without the rounding of a division."""
        return self.paired(queries, sums.reshape(-1, self.width), workers)


class _Adjustment(NamedTuple):
    is_centred: BoolField
    first_column: IntField  # The first that has any weight.
    shares: ArrayField  # float64 (width,): each column's share of the weight
    factors: ArrayField  # float64 (width,): their square roots, scaled


@emitted()
def _adjust(e: Emitter, how: _Adjustment, rows: Rows, index: Value, out: Pointer) -> None:
    """Centre and weight a row. Subtracting one of its cells first makes a constant row 0."""
    origin = how.is_centred.choose(read(e, rows, index, how.first_column, 1), 0.0)
    total = RowTotal(e)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(at, cells := read(e, rows, index, at, lanes) - origin)
        total.add(cells * how.shares.load(at, lanes))
    mean = how.is_centred.choose(total.result(), 0.0)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(at, (out.load(at, lanes) - mean) * how.factors.load(at, lanes))


@Kernel
def _adjust_rows(
    task: int, worker: int, how: _Adjustment, rows: Rows, step: int, out: Array
) -> None:
    for index in task_rows(task, step, len(out)):
        _adjust(how, rows, index, out[index])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AdjustedCosine(Cosine):
    """The cosine under a weight for each feature, of rows that may be less their own means."""

    weights: Array  # The greatest is 1.
    is_centred: bool

    @property
    def sparse_kind(self) -> None:
        return None

    @property
    def reads_halves(self) -> bool:
        return False

    def _directions(self, block: Array, room: Array, workers: int) -> Rows:
        weights = self.weights
        (n_tasks, step) = split_rows(block, workers, passes=3)
        shares = weights / weights.sum()
        first_column = int(np.argmax(weights > 0))
        how = _Adjustment(self.is_centred, first_column, shares, np.sqrt(weights))
        _adjust_rows(n_tasks, workers, how, as_rows(block), step, room)
        return as_rows(room)._replace(width=self.width)

    def prepares_both_sides_alike(self, table: Table, run: Run) -> bool:
        blocks = (block for _, block in table.blocks(run.without_progress()))
        prepared = (self.prepare(block, run.workers, queries=False) for block in blocks)
        return not any(rows[:, self.width].any() for rows in prepared)

    @property
    def equidistant(self) -> Callable[[Array, int], Array]:
        return functools.partial(constant_rows, any_value=self.is_centred)


def _cosine(summary: ColumnSummary, w: Any = None, is_centred: bool = False) -> Cosine:
    width = summary.width
    if w is None and not is_centred:
        return Cosine(width)
    summary.outline.require_dense_rows()
    weights = np.ones(width) if w is None else as_feature_weights(w, summary.outline)
    if not weights.any():
        raise ValueError("w is zero for every feature.")
    return AdjustedCosine(width, weights=weights / weights.max(), is_centred=is_centred)


COSINE = MetricDefinition("cosine", _cosine, ("w",))
CORRELATION = MetricDefinition("correlation", functools.partial(_cosine, is_centred=True), ("w",))
