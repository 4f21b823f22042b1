"""The rules that classify a query by its neighbours.

Each is a `Request` for a search, and a `decide` step on what the search found. A rule never
searches. So the same one serves prediction and leave-one-out here, and searches spread over Dask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.neighbor_sums import neighbor_sums
from fastproto._dense.votes import Ballots, least_column, vote_shares, vote_winners
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.top_k import VACANT


class Request(NamedTuple):
    k: int
    sign: float = NEAREST
    per_class: bool = False  # The best k of each class, rather than of all the rows.
    ties_by_class: bool = False  # Equal distances go to the earlier class, and only then by row.
    needs_rows: bool = False  # Whether `decide` reads the neighbours' features.


class Found(NamedTuple):
    """One search's (m, k) results, best first. A per-class request has one for each class.

    Where there are too few rows, there may be fewer columns, or indices that are VACANT.
    """

    distances: Array
    indices: Array


class Training(NamedTuple):
    """The training rows that `Found.indices` point into."""

    class_numbers: Array
    n_classes: int
    weights: Array | None
    table: Table | None  # Only if the request needs rows.
    metric: Metric


class NeighborRule:
    request: Request

    def decide(self, found: Iterable[Found], queries: Table, training: Training, run: Run) -> Array:
        """(m, 1) winning class numbers, or a column for each k of `for_each_k`."""
        raise NotImplementedError

    def for_each_k(self, ks: Array) -> NeighborRule | None:
        """This rule for several ascending k, from one search. None if it has no k."""
        return None


VoteWeighting = Callable[[Array], Array]  # From (m, k) distances to each neighbour's weight.


def equal_weights(distances: Array) -> Array:
    return np.ones(distances.shape)


def inverse_distances(distances: Array) -> Array:
    """1 / distance, times a power of two that keeps it finite. Exact matches take all the vote."""
    closest = distances[:, :1]
    with np.errstate(divide="ignore"):
        weights = np.ldexp(0.5, np.frexp(closest)[1]) / distances
    return np.where(closest == 0, distances == 0, weights)


def _scaled_votes(votes: Array, sample_weights: Array) -> Array:
    """Their product, times a power of two for each query so that it neither overflows nor is 0."""
    counted = np.where(votes > 0, sample_weights, 0.0)
    return votes * np.ldexp(counted, -np.frexp(counted.max(axis=1, keepdims=True))[1])


class Vote(NeighborRule):
    """The k nearest rows vote."""

    def __init__(self, ks: Iterable[int], weighting: VoteWeighting, ties_to_nearest: bool) -> None:
        self._ks, self._weighting, self._ties_to_nearest = list(ks), weighting, ties_to_nearest
        self.request = Request(self._ks[-1])

    def for_each_k(self, ks: Array) -> Vote:
        return Vote(ks.tolist(), self._weighting, self._ties_to_nearest)

    def _ballots(self, found: Iterable[Found], training: Training) -> Iterator[Ballots]:
        ((distances, indices),) = found
        class_numbers = training.class_numbers[indices].astype(np.int64)
        for k in self._ks:
            weights = self._weighting(distances[:, :k])
            if training.weights is not None:
                weights = _scaled_votes(weights, training.weights[indices[:, :k]])
            yield Ballots(class_numbers, weights, training.n_classes, self._ties_to_nearest)

    def decide(self, found: Iterable[Found], queries: Table, training: Training, run: Run) -> Array:
        winners = np.empty((len(queries), len(self._ks)), np.int64)
        for column, ballots in enumerate(self._ballots(found, training)):
            winners[:, column] = vote_winners(ballots, run.workers)
        return winners

    def shares(self, found: Iterable[Found], training: Training, run: Run) -> Array:
        """(m, C): each class's share of the vote."""
        (ballots,) = self._ballots(found, training)
        return vote_shares(ballots, run.workers)


class NearestRow(NeighborRule):
    """The class of the nearest row. It decides as `ExtremeMember(NEAREST)` does, in one search."""

    request = Request(1, ties_by_class=True)

    def decide(self, found: Iterable[Found], queries: Table, training: Training, run: Run) -> Array:
        ((_, indices),) = found
        return training.class_numbers[indices].astype(np.int64)


class ClassPrototypeRule(NeighborRule):
    """Each class offers a prototype made from its best few members, and the closest one wins."""

    def class_distances(
        self, found: Iterable[Found], queries: Table, training: Training, run: Run
    ) -> Array:
        """(m, C); infinite for a class that has no rows."""
        raise NotImplementedError

    def member_weights(self, indices: Array, training: Training) -> Array:
        """How much each of a class's members counts towards the prototype."""
        return (indices != VACANT).astype(np.float64)

    def prototypes(
        self, found: Iterable[Found], queries: Table, training: Training, run: Run
    ) -> Array:
        """(m, C, d); NaN for a class that has no rows."""
        assert training.table is not None
        out = np.empty((len(queries), training.n_classes, queries.width))
        origins = np.zeros((len(queries), queries.width), np.uint8)
        for number, (_, indices) in enumerate(found):
            weights, all_of_them = (
                self.member_weights(indices, training),
                np.array(indices.shape[1:], np.int64),
            )
            sums = neighbor_sums(training.table, indices, weights, origins, all_of_them, run)
            totals = weights.sum(axis=1, keepdims=True)
            out[:, number] = sums[:, 0] / np.where(totals > 0, totals, np.nan)
        return out


class ExtremeMember(ClassPrototypeRule):
    """Each class offers its nearest member, or its furthest."""

    def __init__(self, sign: float) -> None:
        self.request = Request(1, sign, per_class=True)

    def class_distances(
        self, found: Iterable[Found], queries: Table, training: Training, run: Run
    ) -> Array:
        out = np.empty((len(queries), training.n_classes))
        for number, (distances, indices) in enumerate(found):
            out[:, number] = np.where(indices[:, 0] == VACANT, np.inf, distances[:, 0])
        return out

    def decide(self, found: Iterable[Found], queries: Table, training: Training, run: Run) -> Array:
        distances = self.class_distances(found, queries, training, run)
        return least_column(distances, run.workers)[:, None]


class LocalMean(ClassPrototypeRule):
    """Each class offers the mean of its k nearest members.

    With the training rows' `weights`, that is the nearest members that weigh k, the last in part.
    """

    def __init__(self, ks: Iterable[int], weights: Array | None = None) -> None:
        self._ks = np.array(ks, np.int64)
        self._total_weight = k = int(self._ks[-1])
        if weights is not None:  # Enough rows to weigh k, even if they are the lightest.
            k = int(np.searchsorted(np.sort(weights[weights > 0]).cumsum(), k)) + 1
            self._ks = np.array([k], np.int64)
        self.request = Request(k, per_class=True, needs_rows=True)

    def for_each_k(self, ks: Array) -> LocalMean:
        return LocalMean(ks)

    def member_weights(self, indices: Array, training: Training) -> Array:
        if training.weights is None:
            return super().member_weights(indices, training)
        weights = np.where(indices == VACANT, 0.0, training.weights.take(indices, mode="clip"))
        weights = np.minimum(weights, self._total_weight)  # So that a huge one swamps no sum.
        return np.clip(self._total_weight - (weights.cumsum(axis=1) - weights), 0, weights)

    def _distances_by_class(
        self, found: Iterable[Found], queries: Table, training: Training, run: Run
    ) -> Iterator[tuple[int, slice, Array]]:
        """For each class and block of queries, the (rows, len(ks)) distances to its means."""
        table, metric = training.table, training.metric
        assert table is not None
        for number, (_, all_indices) in enumerate(found):
            ks = np.minimum(self._ks, all_indices.shape[1])
            rows_per_query = len(ks) + (0 if table.is_native else all_indices.shape[1])
            block_rows = TUNING.stream_bytes // (8 * rows_per_query * queries.width) + 1
            for span, block in queries.blocks(run.without_progress(), block_rows):
                indices = all_indices[span]
                weights = self.member_weights(indices, training)
                totals = weights.cumsum(axis=1)[:, ks - 1]
                origins = metric.origins_for_sums(block)
                sums = neighbor_sums(table, indices, weights, origins, ks, run)
                distances = metric.to_means(block, sums, np.where(totals, totals, 1), run.workers)
                yield number, span, np.where(totals > 0, distances, np.inf)

    def class_distances(
        self, found: Iterable[Found], queries: Table, training: Training, run: Run
    ) -> Array:
        out = np.empty((len(queries), training.n_classes))
        for number, span, distances in self._distances_by_class(found, queries, training, run):
            out[span, number] = distances[:, 0]
        return out

    def decide(self, found: Iterable[Found], queries: Table, training: Training, run: Run) -> Array:
        shape = (len(queries), len(self._ks))
        least, winners = np.full(shape, np.inf), np.zeros(shape, np.int64)
        for number, span, distances in self._distances_by_class(found, queries, training, run):
            winners[span][distances < least[span]] = number
            np.minimum(least[span], distances, out=least[span])
        return winners
