"""The distance to each class's mean, whether the means are dense, have gaps or are sparse."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from fastproto._data.arrays import rows_with_weight
from fastproto._data.entries import Entries
from fastproto._data.sparse_formats import SparseRows
from fastproto._data.sparse_table import SparseTable, StoredEntries
from fastproto._data.table import Table
from fastproto._dense.distances import DistanceMatrix
from fastproto._dense.measuring import measure
from fastproto._dense.moments import MEANS, Moments
from fastproto._dense.tiles import LinearMap
from fastproto._dense.votes import least_column
from fastproto._estimators.predictor import Predictor, in_chunks
from fastproto._jit import COSTS, TUNING, Array, Run, cached_property
from fastproto._metrics.inner_product import InnerProduct
from fastproto._metrics.metric import ExactNorm, Metric
from fastproto._metrics.on_entries import on_entries
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.dataset import Dataset, find_top_k
from fastproto._search.reducers.reducer import ByDistances
from fastproto._sparse.sums import SparseMoments, scaled_rows, to_means_of_others

_NEAR_TIE = 1e-9  # Relative. Closer distances than this may be ordered by their rounding.
_TINY_DISTANCE = 1e-300  # Below this, rounding is no longer relative.
_NEAR_TIES_AT_ONCE = 64
_STREAMS_PER_CHUNK = 8
_MEANS_WORTH_A_SEARCH = 40  # With fewer, it is quicker to take every distance.


class MeanPredictor(Predictor):
    def __init__(self, moments: Moments, metric: Metric) -> None:
        self._moments = moments
        self.metric = metric
        self.n_classes = len(moments.weights)
        self._means = self._means_of(moments)
        self._empty = np.flatnonzero(moments.weights == 0)
        self._matrix = self._matrix_to(self._means)
        self.allows_nan = metric.allows_nan

    def _means_of(self, moments: Moments) -> Array:
        return moments.means

    def __reduce__(self) -> Any:
        """Packed arrays suit one processor only, so another process makes its own."""
        return type(self), (self._moments, self.metric)

    def with_moments(self, moments: Any) -> "MeanPredictor":
        return type(self)(self._in_own_form(moments), self.metric)

    def _in_own_form(self, moments: Any) -> Any:
        return moments if isinstance(moments, Moments) else moments.dense()

    def chunk_rows(self, table: Table) -> int:
        if self.metric.is_euclidean and table.is_native:  # Only the distances are read twice.
            widest = max(table.width // _STREAMS_PER_CHUNK, self.n_classes)
            return max(1, TUNING.stream_bytes // (8 * widest))
        return super().chunk_rows(table)

    def _matrix_to(self, means: Array) -> DistanceMatrix:
        return self.metric.matrix_to(self.metric.prepare(means, 1, queries=False))

    def _measure(self, matrix: DistanceMatrix, n_means: int, chunk: Table, run: Run) -> Array:
        # A bad cell spoils a Euclidean distance, so the chunk is checked only if one is spoilt.
        source = chunk.unchecked() if self.metric.is_euclidean else chunk
        queries = self.metric.prepare(source.block(slice(None), run), run.workers, queries=True)
        out = np.empty((len(chunk), n_means))
        if matrix.fill(queries, out, run.workers):
            chunk.check(run)
            self.metric.refuse_overflow(out)
        return out

    def distances(self, chunk: Table, run: Run) -> Array:
        out = self._measure(self._matrix, self.n_classes, chunk, run)
        if len(self._empty):
            out[:, self._empty] = np.inf
        return out

    @cached_property
    def _dataset(self) -> Dataset:
        present = rows_with_weight(self._moments.weights)
        return Dataset(Table(self._means, "X", checked=True), self.metric, present, is_reused=True)

    def _winners_by_search(self, chunk: Table, run: Run) -> Array:
        distances, indices = find_top_k(self._dataset, chunk, 2, NEAREST, run)
        # A search sums in another order than `distances` does, so that has the say in a near tie.
        winners = indices[:, 0].copy()
        second = distances[:, 1]
        near_ties = np.flatnonzero(second - distances[:, 0] <= _NEAR_TIE * second + _TINY_DISTANCE)
        if len(near_ties):
            rows = Table(chunk.block(near_ties, run), chunk.name, checked=True)
            winners[near_ties] = super().predict(rows, run)
        return winners

    def predict(self, table: Table, run: Run) -> Array:
        n_means = self.n_classes - len(self._empty)
        if n_means < _MEANS_WORTH_A_SEARCH or not isinstance(self.metric.screen, ExactNorm):
            return super().predict(table, run)
        return in_chunks(table, TUNING.chunk_bytes // 32, self._winners_by_search, run)

    def dense_means(self, class_numbers: Array | slice) -> Array:
        """A copy of these classes' means."""
        return self._means[class_numbers].copy()

    @property
    def has_rows(self) -> Array:
        return self._moments.weights > 0

    def discriminants(self, chunk: Table, run: Run) -> Array:
        """-z.x + z.z / 2 for each mean z."""
        products = LinearMap(-self._means, np.zeros(chunk.width))
        offsets = np.where(self.has_rows, (self._means**2).sum(axis=1) / 2, np.inf)
        return products(chunk.block(slice(None), run), run.workers) + offsets

    def prototypes(self, chunk: Table, run: Run) -> Array:
        """(rows, classes, d): what each class offers."""
        chunk.check(run)
        means = self.dense_means(slice(None))
        means[self._empty] = np.nan
        return np.tile(means, (len(chunk), 1, 1))

    def _means_without(self, rows: Array, class_numbers: Array) -> Array:
        others = np.maximum(self._moments.weights[class_numbers] - 1, 1)
        return (self._moments.sums[class_numbers] - rows) / others[:, None]

    @cached_property
    def _mean_rounding(self) -> Array:
        """For each class, the distance that a few roundings of its mean amount to."""
        varies = self._moments.totals.any(axis=0)  # The mean of a constant feature is exact.
        moved = self._means + 8 * np.spacing(self._means) * varies
        apart, same = (self.metric.paired(self._means, each, 1) for each in (moved, self._means))
        return np.abs(apart - same)[:, 0]  # Not every metric puts a row at 0 from itself.

    def _rounding_of(self, distances: Array, class_numbers: Array) -> Array:
        """How far that can move distances to these classes. It matters far from the origin."""
        rounding = self._mean_rounding[class_numbers]
        return rounding + 2 * np.sqrt(rounding * distances) if self.metric.degree == 2 else rounding

    def doubt_of(self, distances: Array, class_numbers: Array) -> Array:
        """How near to these distances another must be for rounding to decide between them."""
        rounding = self._rounding_of(distances, class_numbers)
        return _NEAR_TIE * np.maximum(np.abs(distances), 1e-6) + rounding

    @property
    def mean_bytes(self) -> float:
        return 8.0 * self.metric.width

    def means_less(
        self, chunk: Table, shares: Any, class_numbers: Array, run: Run
    ) -> tuple[Any, Array]:
        """These classes' means without some rows, and how many times the rest those outweigh.

        `shares` is sparse, with the weight that each mean loses of each of the chunk's rows.
        """
        block = chunk.block(slice(None), run)
        (weights, anchors, totals, *_) = self._moments
        offsets = block - anchors[class_numbers[shares.tocsc().indices]]
        remaining = weights[class_numbers] - shares.sum(axis=1)
        lost = shares @ offsets
        rest = Moments(remaining, anchors[class_numbers], totals[class_numbers] - lost, lost[:0])
        sizes = shares @ np.abs(block, dtype=np.float64).sum(axis=1), np.abs(rest.sums).sum(axis=1)
        return rest.means, self._cancelling(remaining, class_numbers, *sizes)

    def _cancelling(
        self, remaining: Array, class_numbers: Array, lost: Array, left: Array
    ) -> Array:
        """Measure cancellation, from the remaining weights and the removed and remaining sums."""
        with np.errstate(divide="ignore", invalid="ignore"):
            by_weight = self._moments.weights[class_numbers] / np.maximum(remaining, 0)
            return np.maximum(by_weight, 1 + lost / left)

    def paired(self, chunk: Table, rows: Array, means: Any, run: Run) -> Array:
        """The distance from each row to the mean in the same place."""
        return self.metric.paired(chunk.block(rows, run), means, run.workers)[:, 0]

    def _to_means_of_others(self, chunk: Table, class_numbers: Array, run: Run) -> Array:
        """Each row's distance to the mean of the rest of its class. NaN leaves it to a refit."""
        block = chunk.block(slice(None), run)
        return self.metric.paired(block, self._means_without(block, class_numbers), run.workers)[
            :, 0
        ]

    def _as_refit(self, chunk: Table, rows: Array, class_numbers: Array, run: Run) -> Array:
        """Left-out distances for a few rows of these classes, rounded as a refit would be."""
        block = chunk.block(rows, run)
        matrix = self._matrix_to(self._means_without(block, class_numbers))
        return self._measure(matrix, len(rows), Table(block, "X", checked=True), run).diagonal()

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> ByDistances:
        distances = self.distances(chunk, run)
        class_numbers = class_numbers.astype(np.intp)  # Or NumPy would do so for each look-up.
        # Places in the flattened distances are quicker to look up than pairs of indices.
        row_starts = np.arange(len(chunk)) * distances.shape[1]
        own_cells = row_starts + class_numbers
        counts = self._moments.weights
        if self.metric.degree is None:
            own = self._to_means_of_others(chunk, class_numbers, run)
        else:  # The mean moves straight away from the row that leaves it.
            growth = (counts / np.maximum(counts - 1, 1)) ** self.metric.degree
            own = distances.take(own_cells) * growth[class_numbers]
        distances.put(own_cells, np.inf)
        rivals = least_column(distances, run.workers)
        rival = distances.take(row_starts + rivals)

        # Near a tie, take the distance just as a refit would, so that it rounds the same way.
        doubt = self.doubt_of(own, class_numbers)
        with np.errstate(invalid="ignore"):  # Some metrics have infinite distances.
            near_ties = np.flatnonzero((np.abs(own - rival) <= doubt) | np.isnan(own))
        for start in range(0, len(near_ties), _NEAR_TIES_AT_ONCE):
            rows = near_ties[start : start + _NEAR_TIES_AT_ONCE]
            own[rows] = self._as_refit(chunk, rows, class_numbers[rows], run)

        has_others = (counts > 1)[class_numbers]
        distances.put(own_cells, np.where(has_others, own, np.inf))
        beats_rival = (own < rival) | ((own == rival) & (class_numbers < rivals))
        return ByDistances(np.where(has_others & beats_rival, class_numbers, rivals), distances)


def _with_presence(block: Array) -> Array:
    return np.hstack([np.nan_to_num(block), ~np.isnan(block)])


def _means_from(sums: Array) -> Array:
    """Means from sums of rows and of their presence flags. NaN where no value was present."""
    values, counts = np.hsplit(sums, 2)
    return values / np.where(counts > 0, counts, np.nan)


def gapped_means(moments: Moments) -> Array:
    return _means_from(moments.sums)


def measure_with_gaps(
    table: Table, run: Run, class_numbers: Array, n_classes: int, weights: Array | None
) -> Moments:
    total = None
    for span, block in table.blocks(run):
        spread = Table(_with_presence(block), table.name)
        some = None if weights is None else weights[span]
        moments = measure(spread, run, MEANS, class_numbers[span], n_classes, some)
        total = moments if total is None else total.merged(moments)
    assert total is not None
    return total


class GappedMeanPredictor(MeanPredictor):
    """MED for rows with missing values: each feature's mean is of the values present.

    The moments are of rows twice as wide: each value, with 0 for a missing one, and then a 1 for
    each value that is present. So they merge, and a row can be taken out again.
    """

    def _means_of(self, moments: Moments) -> Array:
        return gapped_means(moments)

    def _means_without(self, rows: Array, class_numbers: Array) -> Array:
        return _means_from(self._moments.sums[class_numbers] - _with_presence(rows))

    def _rounding_of(self, distances: Array, class_numbers: Array) -> Array:
        return np.zeros(len(distances))  # Every mean is taken as a refit would take it.


_MEAN_ROUNDING = 2.0**-49  # A few roundings, relative.


def _row_sizes(rows: Any) -> Array:
    """The sums of the magnitudes."""
    totals = np.add.reduceat(np.append(np.abs(rows.data), 0.0), rows.indptr[:-1])
    return totals * (np.diff(rows.indptr) > 0)


class SparseMeanPredictor(MeanPredictor):
    """MED under a metric that has a `sparse_kind`. Queries are read as stored entries."""

    _moments: Any
    _means: SparseRows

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
        entries = chunk.entries(slice(None), run)
        out = np.empty((len(chunk), n_means))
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
        rows = chunk.entries(slice(None), run).to_scipy()
        (weights, sums) = self._moments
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
        rows = chunk.entries(slice(None), run)
        kind = self._on_entries.sparse_kind
        return to_means_of_others(kind, rows, class_numbers, self._moments, run.workers)

    def _as_refit(self, chunk: Table, rows: Array, class_numbers: Array, run: Run) -> Array:
        own = chunk.entries(rows, run)
        (weights, sums) = self._moments
        others = np.maximum(weights[class_numbers] - 1, 1)
        means = SparseMoments(others, sums[class_numbers] - own.to_scipy()).means
        return self._on_entries.paired(own, Entries.of(means), run.workers)[:, 0]
