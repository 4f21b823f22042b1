"""The distance to each class's mean."""

from typing import Any

import numpy as np

from fastproto._data.arrays import rows_with_weight
from fastproto._data.table import Table
from fastproto._dense.distances import DistanceMatrix
from fastproto._dense.linear_map import LinearMap
from fastproto._dense.moments import Moments
from fastproto._dense.votes import least_column
from fastproto._estimators.predictor import Predictor, in_chunks
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.filters import NO_FILTER
from fastproto._search.ranking import Ranker
from fastproto._search.reducers.decisions import ByDistances

_NEAR_TIE = 1e-9  # Relative. Closer distances than this may be ordered by their rounding.
_TINY_DISTANCE = 1e-300  # Below this, rounding is no longer relative.
_NEAR_TIES_AT_ONCE = 64
_STREAMS_PER_CHUNK = 8
_MEANS_WORTH_A_SEARCH = 40  # With fewer, it is quicker to take every distance.


class MeanPredictor(Predictor):
    def __init__(self, moments: Moments, metric: Metric) -> None:
        self._moments, self.metric, self.n_classes = moments, metric, len(moments.weights)
        self._means, self._empty = self._means_of(moments), np.flatnonzero(moments.weights == 0)
        self._matrix, self.allows_nan = self._matrix_to(self._means), metric.allows_nan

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
    def _ranker(self) -> Ranker:
        present = rows_with_weight(self._moments.weights)
        return Ranker(Table(self._means, "X", checked=True), self.metric, present, keep=True)

    def _winners_by_search(self, chunk: Table, run: Run) -> Array:
        best = self._ranker.top_k(chunk, 2, NEAREST, NO_FILTER, run)
        distances, indices = best.finish(self.metric)
        # A search sums in another order than `distances` does, so that has the say in a near tie.
        winners, second = indices[:, 0].copy(), distances[:, 1]
        near_ties = np.flatnonzero(second - distances[:, 0] <= _NEAR_TIE * second + _TINY_DISTANCE)
        if len(near_ties):
            rows = Table(chunk.block(near_ties, run), chunk.name, checked=True)
            winners[near_ties] = super().predict(rows, run)
        return winners

    def predict(self, table: Table, run: Run) -> Array:
        n_means = self.n_classes - len(self._empty)
        if n_means < _MEANS_WORTH_A_SEARCH or self.metric.norm is None:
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
        block, (weights, anchors, totals, *_) = chunk.block(slice(None), run), self._moments
        offsets = block - anchors[class_numbers[shares.tocsc().indices]]
        remaining, lost = weights[class_numbers] - shares.sum(axis=1), shares @ offsets
        rest = Moments(remaining, anchors[class_numbers], totals[class_numbers] - lost, None)
        sizes = shares @ np.abs(block, dtype=np.float64).sum(axis=1), np.abs(rest.sums).sum(axis=1)
        return rest.means, self._cancelling(remaining, class_numbers, *sizes)

    def _cancelling(
        self, remaining: Array, class_numbers: Array, lost: Array, left: Array
    ) -> Array:
        """From the weights that remain, and the sizes of the sums that go and that are left."""
        with np.errstate(divide="ignore", invalid="ignore"):
            by_weight = self._moments.weights[class_numbers] / np.maximum(remaining, 0)
            return np.maximum(by_weight, 1 + lost / left)

    def paired(self, chunk: Table, rows: Array, means: Any, run: Run) -> Array:
        """From each of these rows to its own one of the means."""
        return self.metric.paired(chunk.block(rows, run), means, run.workers)[:, 0]

    def _to_means_of_others(self, chunk: Table, class_numbers: Array, run: Run) -> Array:
        """Each row's distance to the mean of the rest of its class. NaN leaves it to a refit."""
        block = chunk.block(slice(None), run)
        return self.metric.paired(block, self._means_without(block, class_numbers), run.workers)[
            :, 0
        ]

    def _as_refit(self, chunk: Table, rows: Array, class_numbers: Array, run: Run) -> Array:
        """The same for a few rows of these classes, rounded as a refit would round it."""
        block = chunk.block(rows, run)
        matrix = self._matrix_to(self._means_without(block, class_numbers))
        return self._measure(matrix, len(rows), Table(block, "X", checked=True), run).diagonal()

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> ByDistances:
        distances = self.distances(chunk, run)
        class_numbers = class_numbers.astype(np.intp)  # Or NumPy would do so for each look-up.
        # Places in the flattened distances are quicker to look up than pairs of indices.
        row_starts = np.arange(len(chunk)) * distances.shape[1]
        own_cells, counts = row_starts + class_numbers, self._moments.weights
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
