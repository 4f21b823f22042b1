"""The distance to each class's mean, where the means are sparse."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from fastproto._data.entries import Entries
from fastproto._data.sparse_table import SparseTable, StoredEntries
from fastproto._data.table import Table
from fastproto._dense.distances import DistanceMatrix
from fastproto._estimators.moments.mean_predictor import MeanPredictor
from fastproto._estimators.predictor import Predictor
from fastproto._jit.costs import COSTS
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.inner_product import InnerProduct
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import on_entries
from fastproto._sparse.sums import SparseMoments, scaled_rows, to_means_of_others

_MEAN_ROUNDING = 2.0**-49  # A few roundings, relative.


def _row_sizes(rows: Any) -> Array:
    """The sums of the magnitudes."""
    totals = np.add.reduceat(np.append(np.abs(rows.data), 0.0), rows.indptr[:-1])
    return totals * (np.diff(rows.indptr) > 0)


class SparseMeanPredictor(MeanPredictor):
    """For a metric that has an `sparse_kind`. It reads any queries as their stored entries."""

    _moments: Any
    _means: Any

    def __init__(self, moments: Any, metric: Metric) -> None:
        self._on_entries = on_entries(metric, SparseTable(moments.sums, "X", checked=True))
        super().__init__(moments, metric)

    def chunk_rows(self, table: Table) -> int:
        row_bytes = 8 * self.n_classes + StoredEntries(table).row_bytes
        seconds = self.n_classes * (1 + table.entries_per_row) * COSTS.posting
        return max(1, int(min(TUNING.chunk_bytes / row_bytes, TUNING.step_seconds / seconds)))

    def _matrix_to(self, means: Any, metric: Metric | None = None) -> DistanceMatrix:
        metric = metric or self._on_entries
        return metric.matrix_to(metric.prepare(Entries.of(means), 1, queries=False))

    def _measure(self, matrix: DistanceMatrix, n_means: int, chunk: Table, run: Run) -> Array:
        entries, out = chunk.entries(slice(None), run), np.empty((len(chunk), n_means))
        matrix.fill(self._on_entries.prepare(entries, run.workers, queries=True), out, run.workers)
        self.metric.refuse_overflow(out)
        return out

    def predict(self, table: Table, run: Run) -> Array:
        return Predictor.predict(self, table, run)

    def dense_means(self, class_numbers: Array | slice) -> Array:
        means = SparseTable(self._means, "X", checked=True)
        return means.native_values(class_numbers)

    def discriminants(self, chunk: Table, run: Run) -> Array:
        products = on_entries(InnerProduct(chunk.width), chunk)
        queries = products.prepare(chunk.entries(slice(None), run), run.workers, queries=True)
        out = np.empty((len(chunk), self.n_classes))
        self._matrix_to(self._means, products).fill(queries, out, run.workers)
        out += np.asarray(self._means.multiply(self._means).sum(axis=1)).ravel() / 2
        out[:, self._empty] = np.inf
        return out

    @cached_property
    def _mean_rounding(self) -> Array:
        means = Entries.of(self._means)
        moved = Entries.of(scaled_rows(self._means, np.full(len(means), 1 + _MEAN_ROUNDING)))
        apart, same = (self._on_entries.paired(means, each, 1) for each in (moved, means))
        return np.abs(apart - same)[:, 0]

    def _in_own_form(self, moments: Any) -> Any:
        return moments

    @property
    def mean_bytes(self) -> float:
        return 36.0 * np.diff(self._means.indptr).max()

    def means_less(
        self, chunk: Table, shares: Any, class_numbers: Array, run: Run
    ) -> tuple[Any, Array]:
        rows, (weights, sums) = chunk.entries(slice(None), run).to_scipy(), self._moments
        # SciPy's product needs memory for every column, so it gets only those that are in use.
        columns, places = np.unique(rows.indices, return_inverse=True)
        lost = shares @ csr_array((rows.data, places, rows.indptr), (len(chunk), len(columns) + 1))
        lost.sort_indices()
        shape = len(class_numbers), chunk.width
        rest = sums[class_numbers] - csr_array(
            (lost.data, columns[lost.indices], lost.indptr), shape
        )
        remaining = weights[class_numbers] - shares.sum(axis=1)
        sizes = shares @ _row_sizes(rows), _row_sizes(rest)
        means = SparseMoments(np.where(remaining > 0, remaining, 1), rest).means
        return means, self._cancelling(remaining, class_numbers, *sizes)

    def paired(self, chunk: Table, rows: Array, means: Any, run: Run) -> Array:
        sides = chunk.entries(rows, run), Entries.of(means)
        return self._on_entries.paired(*sides, run.workers)[:, 0]

    def _to_means_of_others(self, chunk: Table, class_numbers: Array, run: Run) -> Array:
        rows, kind = chunk.entries(slice(None), run), self._on_entries.sparse_kind
        return to_means_of_others(kind, rows, class_numbers, self._moments, run.workers)

    def _as_refit(self, chunk: Table, rows: Array, class_numbers: Array, run: Run) -> Array:
        own, (weights, sums) = chunk.entries(rows, run), self._moments
        others = np.maximum(weights[class_numbers] - 1, 1)
        means = SparseMoments(others, sums[class_numbers] - own.to_scipy()).means
        return self._on_entries.paired(own, Entries.of(means), run.workers)[:, 0]
