"""Each class's weight and sum of sparse rows, which can be merged between chunks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from fastproto._data.entries import Entries, EntryRows
from fastproto._data.sparse_formats import SparseRows
from fastproto._data.sparse_table import StoredEntries
from fastproto._data.table import Table
from fastproto._dense.moments import MEANS, Moments
from fastproto._dense.norms import SAFE_LEAST, SAFE_MOST
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._jit.compiling import as_int64
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task
from fastproto._sparse.overlap import (
    COSINE,
    JACCARD,
    SQEUCLIDEAN,
    first_at_least,
    from_overlap,
    prepared,
)

_MOST_CANCELLING = 1e3


def scaled_rows(rows: Any, factors: Array, operation: np.ufunc = np.multiply) -> Any:
    """Each row times its factor, in float64. SciPy's product needs memory for every column."""
    with np.errstate(over="ignore"):
        values = operation(rows.data, np.repeat(factors, np.diff(rows.indptr)), dtype=np.float64)
    scaled = csr_array((values, rows.indices, rows.indptr), rows.shape)
    if not values.all():
        scaled = scaled.copy()
        scaled.eliminate_zeros()
    return scaled


def rows_or_zeros(rows: Any, indices: Array) -> Any:
    """`rows[indices]`, where -1 gives a row of zeros."""
    is_row = indices >= 0
    chosen = rows[indices[is_row]]
    starts = chosen.indptr[np.append(0, np.cumsum(is_row))]
    return csr_array((chosen.data, chosen.indices, starts), (len(indices), rows.shape[1]))


class SparseMoments(NamedTuple):
    """`Moments` that have only the detail for means. A saved model keeps these fields."""

    weights: Array  # (C,)
    sums: SparseRows  # (C, d) canonical CSR

    @property
    def detail(self) -> int:
        return MEANS

    @property
    def width(self) -> int:
        return self.sums.shape[1]

    @property
    def means(self) -> Any:
        return scaled_rows(self.sums, self.weights, np.divide)

    def dense(self) -> Moments:
        totals = self.sums.toarray()
        no_scatter = np.empty((len(self.weights), 0))
        return Moments(self.weights, np.zeros_like(totals), totals, no_scatter)

    def placed(self, class_numbers: Array, n_classes: int) -> SparseMoments:
        """These classes under new numbers among `n_classes`, of which the others are empty."""
        weights, sources = np.zeros(n_classes), np.full(n_classes, -1)
        weights[class_numbers], sources[class_numbers] = self.weights, range(len(self.weights))
        return SparseMoments(weights, rows_or_zeros(self.sums, sources))

    def merged(self, other: SparseMoments) -> SparseMoments:
        return _finite(SparseMoments(self.weights + other.weights, self.sums + other.sums))


def _finite(moments: SparseMoments) -> SparseMoments:
    if not (np.isfinite(moments.weights).all() and np.isfinite(moments.sums.data).all()):
        raise ValueError("The data's sums or squares are too large for float64. Rescale the data.")
    return moments


def _summed_by_class(rows: Any, class_numbers: Array) -> tuple[Any, Array]:
    """One row for each class present, and its number. Adding in pairs keeps rounding small."""
    order = np.argsort(class_numbers, kind="stable")
    numbers = class_numbers[order]
    while True:
        ranks = np.arange(len(numbers)) - np.searchsorted(numbers, numbers)
        if not ranks.any():
            return rows[order], numbers
        firsts = np.flatnonzero(ranks % 2 == 0)
        seconds = np.where(np.append(ranks[1:], 0) > 0, np.roll(order, -1), -1)[firsts]
        rows = rows[order[firsts]] + rows_or_zeros(rows, seconds)
        order, numbers = np.arange(len(firsts)), numbers[firsts]


def sum_classes(
    table: Table, run: Run, class_numbers: Array, n_classes: int, weights: Array | None
) -> SparseMoments:
    weights = np.ones(len(table)) if weights is None else weights
    pieces = []
    for span in run.spans(len(table), TUNING.shard_bytes // StoredEntries(table).row_bytes):
        rows = scaled_rows(table.values[span], weights[span])
        pieces.append(_summed_by_class(rows, class_numbers[span]))
    rows, numbers = zip(*pieces, strict=True)
    sums, present = _summed_by_class(csr_array(vstack(rows, "csr")), np.concatenate(numbers))
    totals = np.bincount(class_numbers, weights, n_classes)[present]
    return _finite(SparseMoments(totals, sums).placed(present, n_classes))


class _LeftOutWork(NamedTuple):
    kind: int
    rows: EntryRows  # with sums of squares as their sizes
    sums: EntryRows  # likewise
    class_numbers: Array
    weights: Array


@Kernel
def _to_other_rows(task: int, worker: int, work: _LeftOutWork, step: int, out: Array) -> None:
    """A sum changes only in the columns of the row that leaves it."""
    kind, rows, sums, class_numbers, weights = work
    for row in task_rows(task, step, len(out)):
        number = class_numbers[row]
        start = rows.raw[row, 0]
        stop = rows.raw[row, 1]
        at = sums.raw[number, 0]
        sum_stop = sums.raw[number, 1]
        squares = sums.sizes[number]
        n_entries = sum_stop - at
        n_shared = 0
        product = 0.0
        for entry in range(start, stop):
            column = as_int64(rows.columns[entry])
            x = rows.values[entry]
            at = first_at_least(sums.columns, at, sum_stop, column)
            before = sums.values[at] if at < sum_stop and sums.columns[at] == column else 0.0
            after = before - x
            n_shared = n_shared + (after != 0)
            n_entries = n_entries + (after != 0) - (before != 0)
            product = product + x * after
            squares = squares + (after * after - before * before)
        if kind == JACCARD:
            out[row] = from_overlap(kind, float(stop - start), float(n_entries), float(n_shared))
        elif kind != COSINE:
            out[row] = -product / max(1.0, weights[number] - 1)
        elif start == stop:
            out[row] = 1.0
        else:
            least, most = min(squares, rows.sizes[row]), max(squares, rows.sizes[row])
            is_safe = least >= SAFE_LEAST and most <= SAFE_MOST
            is_safe &= _MOST_CANCELLING * squares >= sums.sizes[number]
            lengths = math.sqrt(squares) * math.sqrt(rows.sizes[row])
            out[row] = 1.0 - product / lengths if is_safe else math.nan


def to_means_of_others(
    kind: int, rows: Entries, class_numbers: Array, moments: SparseMoments, workers: int
) -> Array:
    """Each row's cosine, inner-product or Jaccard distance to the mean of the rest of its class.

    NaN where rounding or range would spoil it.
    """
    own, sums = (prepared(SQEUCLIDEAN, each, workers) for each in (rows, Entries.of(moments.sums)))
    numbers = class_numbers.astype(np.int64)
    out = np.empty(len(rows))
    work = _LeftOutWork(kind, own.record, sums.record, numbers, moments.weights.copy())
    step = rows_per_task(len(rows), COSTS.distance * (1 + len(rows.values) / len(rows)), workers)
    _to_other_rows(ceil_div(len(rows), step), workers, work, step, out)
    return out
