"""The cosine distance, as half the squared Euclidean distance between unit rows.

A row of zeros has no direction, and is at distance 1 from every row. So prepared rows have two more
columns: zero prototypes point along the first, and zero queries along the second. Each is then at
right angles to everything that it can meet.
"""

import dataclasses

import numpy as np
from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, RowTotal, as_rows, read
from fastproto._data.table import Table, split_rows
from fastproto._dense.norms import COSINE as COSINE_REPORT
from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run
from fastproto._metrics.metric import MetricDefinition
from fastproto._metrics.minkowski import NormMetric

_ROWS_AT_ONCE = 4


@emitted(types.boolean)
def _divide_by_largest(e: Emitter, rows: Rows, index: Value, out: Pointer) -> Value:
    """So that no square can overflow. Returns False for a row of zeros."""
    largest = RowTotal(e)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        largest.raise_to(abs(read(e, rows, index, at, lanes)))
    divisor = largest.result(Value.max)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(at, read(e, rows, index, at, lanes) / (divisor > 0.0).choose(divisor, 1.0))
    return divisor > 0.0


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


@dataclasses.dataclass(frozen=True, eq=False)
class Cosine(NormMetric):
    report: int = COSINE_REPORT

    @property
    def prepared_width(self) -> int:
        return self.width + 2

    @property
    def copies_rows(self) -> bool:
        return True

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        out = np.empty((len(block), self.prepared_width))
        n_tasks, step = split_rows(block, workers, passes=4)
        _unit_rows(n_tasks, workers, as_rows(block), step, self.width + queries, out)
        return out

    def prepares_both_sides_alike(self, table: Table, run: Run) -> bool:
        return all(block.any(axis=1).all() for _, block in table.blocks(run.without_progress()))

    def to_means(self, queries: Array, sums: Array, counts: Array, workers: int) -> Array:
        """A sum points the same way as the mean, without the rounding of a division."""
        return self.paired(queries, sums.reshape(-1, self.width), workers)


COSINE = MetricDefinition("cosine", lambda data: Cosine(data.prototypes.width))
