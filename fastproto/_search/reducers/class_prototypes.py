"""The rules that classify a query by its neighbours.

Each is a `Request` for a search, and a `decide` step on what the search found. A rule never
searches. So the same one serves prediction and leave-one-out here, and searches spread over Dask.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.votes import Ballots, Electorate, vote_shares, vote_winners
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.reducers.decisions import ByDistances, ByVote, Decision
from fastproto._search.reducers.local_means import LocalMeans, Members, local_means
from fastproto._search.reducers.weighting import Weighting, equal_weights


class Request(NamedTuple):
    k: int
    sign: float = NEAREST
    per_class: bool = False  # The best k of each class, rather than of all the rows.
    ties_by_class: bool = False  # Equal distances go to the earlier class, and only then by row.
    needs_rows: bool = False  # Whether `decide` reads the neighbours' features.


class NeighborLists(NamedTuple):
    """One search's (m, k) results, best first.

    A per-class request has one or more, each of shape (m, c, k) for c of the classes.
    Where there are too few rows, there may be fewer columns, or indices that are VACANT.
    """

    distances: Array
    indices: Array
    class_numbers: Any = None  # (c,), for a per-class request


class TrainingLabels(NamedTuple):
    """The training rows that `NeighborLists.indices` point into."""

    class_numbers: Array
    n_classes: int
    weights: Array | None
    # These two only if the request needs rows.
    table: Table | None = None
    metric: Metric | None = None
    targets: Array | None = None  # A regressor's. Its rows are all of one class.

    def local_means(self) -> LocalMeans:
        assert self.table is not None and self.metric is not None
        return local_means(self.table, self.metric)


class Reducer:
    request: Request

    def decide(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        """(m,) winning class numbers, or a regressor's predictions."""
        raise NotImplementedError

    def judge(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Decision:
        """The same, with the scores behind them."""
        raise NotImplementedError

    def with_weights(self, weights: Array | None) -> Reducer:
        """This rule, with a request that is long enough for training rows of these weights."""
        return self


@default_float_errors
def _scaled_votes(votes: Array, sample_weights: Array) -> Array:
    """Their product, times a power of two for each query so that it neither overflows nor is 0."""
    counted = np.where(votes > 0, sample_weights, 0.0)
    return votes * np.ldexp(counted, -np.frexp(counted.max(axis=1, keepdims=True))[1])


def _classes_of(indices: Array, training: TrainingLabels) -> Array:
    return training.class_numbers.take(indices).astype(np.int64, copy=False)


class Vote(Reducer):
    """The k nearest rows vote."""

    def __init__(self, k: int, weighting: Weighting, ties_to_nearest: bool) -> None:
        self._weighting, self._ties_to_nearest = weighting, ties_to_nearest
        self.request = Request(k)

    def electorate(self, training: TrainingLabels) -> Electorate | None:
        """For a search to take this vote by itself. None unless each neighbour counts once."""
        if self._weighting is not equal_weights or training.weights is not None:
            return None
        return Electorate(training.class_numbers, training.n_classes, self._ties_to_nearest)

    def _ballots(
        self,
        distances: Array,
        indices: Array,
        training: TrainingLabels,
        voters: Array | None = None,
    ) -> Ballots:
        """`voters` are the neighbours' class numbers, if the caller has looked them up."""
        voters = _classes_of(indices, training) if voters is None else voters
        weights = self._weighting(distances)
        if training.weights is not None:
            weights = _scaled_votes(weights, training.weights[indices])
        return Ballots(voters, weights, training.n_classes, self._ties_to_nearest)

    def winners(
        self, distances: Array, indices: Array, training: TrainingLabels, workers: int
    ) -> Array:
        """(m,) class numbers, where all these neighbours vote."""
        return vote_winners(self._ballots(distances, indices, training), workers)

    def shares(
        self, distances: Array, indices: Array, training: TrainingLabels, workers: int
    ) -> Array:
        """(m, C): each class's share of that vote."""
        return vote_shares(self._ballots(distances, indices, training), workers)

    def decide(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        ((distances, indices, _),) = found
        return self.winners(distances, indices, training, run.workers)

    def judge(
        self, found: Iterable[NeighborLists], queries: Any, training: TrainingLabels, run: Run
    ) -> ByVote:
        ((distances, indices, _),) = found
        return next(self.judge_each([self], distances, indices, training, run))

    @staticmethod
    def judge_each(
        votes: Iterable[Vote], distances: Array, indices: Array, training: TrainingLabels, run: Run
    ) -> Iterator[ByVote]:
        """Several votes on the same lists, which may be longer than they need."""
        voters = _classes_of(indices, training)
        for vote in votes:
            nearest = distances[:, : vote.request.k], indices[:, : vote.request.k]
            yield ByVote(vote._ballots(*nearest, training, voters), run)


class NearestRow(Reducer):
    """The class of the nearest row. It decides as `ExtremeMember(NEAREST)` does, in one search."""

    request = Request(1, ties_by_class=True)

    def decide(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        ((_, indices, _),) = found
        return _classes_of(indices[:, 0], training)


class ClassPrototypeRule(Reducer):
    """Each class offers a prototype made from its best few members, and the closest one wins."""

    n_settings = 1

    def fill(
        self, found: NeighborLists, queries: Table, training: TrainingLabels, run: Run, out: Array
    ) -> None:
        """Write these classes' distances into `out`, which is (n_settings, m, C)."""
        raise NotImplementedError

    def class_distances(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        """(m, C); infinite for a class that has no rows."""
        return class_distances_by([self], found, queries, training, run)[0]

    def judge(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> ByDistances:
        return ByDistances.of(self.class_distances(found, queries, training, run), run)

    def member_weights(self, indices: Array, training: TrainingLabels) -> Array:
        """How much each of a class's members counts towards the prototype."""
        return (indices != VACANT).astype(np.float64)

    def _members_by_block(
        self, found: Iterable[NeighborLists], ks: Array, training: TrainingLabels, means: LocalMeans
    ) -> Iterator[tuple[slice, Array, Members, Array]]:
        """(queries, class numbers, their members, and whether each mean has any)."""
        for _, all_indices, numbers in found:
            for span, classes in means.blocks(all_indices.shape, len(ks)):
                indices = all_indices[span, classes]
                weights, lengths = (
                    self.member_weights(indices, training),
                    ks.clip(1, indices.shape[2]),
                )
                if training.weights is None and indices[..., -1].max() != VACANT:
                    totals = np.broadcast_to(lengths.astype(float), (*indices.shape[:2], len(ks)))
                else:
                    totals = weights.cumsum(axis=2)[..., lengths - 1]
                members = Members(indices, weights, lengths, np.where(totals, totals, 1))
                yield span, numbers[classes], members, totals > 0

    def prototypes(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        """(m, C, d); NaN for a class that has no rows."""
        means, ks = training.local_means(), np.array([self.request.k], np.int64)
        out = np.empty((len(queries), training.n_classes, queries.width))
        for span, numbers, members, has_rows in self._members_by_block(found, ks, training, means):
            out[span, numbers] = np.where(has_rows, means.means(members, run)[:, :, 0], np.nan)
        return out


class ExtremeMember(ClassPrototypeRule):
    """Each class offers its nearest member, or its furthest."""

    def __init__(self, sign: float) -> None:
        self.request = Request(1, sign, per_class=True)

    def fill(
        self, found: NeighborLists, queries: Table, training: TrainingLabels, run: Run, out: Array
    ) -> None:
        distances, indices, numbers = found
        out[0][:, numbers] = np.where(indices[..., 0] == VACANT, np.inf, distances[..., 0])

    def decide(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        return self.judge(found, queries, training, run).predictions


class LocalMean(ClassPrototypeRule):
    """Each class offers the mean of its k nearest members. Several ascending k share their sums.

    With the training rows' `weights` there is one k, and it is the nearest members that weigh k,
    the last in part.
    """

    def __init__(self, ks: Iterable[int], weights: Array | None = None) -> None:
        self._ks = np.array(ks, np.int64)
        self._total_weight = k = int(self._ks[-1])
        if weights is not None:  # Enough rows to weigh k, even if they are the lightest.
            k = int(np.searchsorted(np.sort(weights[weights > 0]).cumsum(), k)) + 1
            self._ks = np.array([k], np.int64)
        self.request, self.n_settings = Request(k, per_class=True, needs_rows=True), len(self._ks)

    def with_weights(self, weights: Array | None) -> LocalMean:
        return LocalMean([self._total_weight], weights)

    def member_weights(self, indices: Array, training: TrainingLabels) -> Array:
        if training.weights is None:
            return super().member_weights(indices, training)
        weights = np.where(indices == VACANT, 0.0, training.weights.take(indices, mode="clip"))
        weights = np.minimum(weights, self._total_weight)  # So that a huge one swamps no sum.
        return np.clip(self._total_weight - (weights.cumsum(axis=-1) - weights), 0, weights)

    def _distances_by_block(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Iterator[tuple[slice, Array, Array]]:
        """(queries, class numbers, their (m, c, len(ks)) distances to the means)."""
        queries.check(run)
        means = training.local_means()
        for span, numbers, members, has_rows in self._members_by_block(
            found, self._ks, training, means
        ):
            distances = means.distances(queries, span, members, run).reshape(has_rows.shape)
            yield span, numbers, np.where(has_rows, distances, np.inf)

    def fill(
        self, found: NeighborLists, queries: Table, training: TrainingLabels, run: Run, out: Array
    ) -> None:
        for span, numbers, distances in self._distances_by_block([found], queries, training, run):
            out[:, span, numbers] = np.moveaxis(distances, 2, 0)

    def decide(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        least, winners = np.full(len(queries), np.inf), np.zeros(len(queries), np.int64)
        for span, numbers, distances in self._distances_by_block(found, queries, training, run):
            closest = distances[..., 0].min(axis=1)
            number = numbers[distances[..., 0].argmin(axis=1)]
            wins = (closest < least[span]) | ((closest == least[span]) & (number < winners[span]))
            winners[span][wins], least[span][wins] = number[wins], closest[wins]
        return winners


def class_distances_by(
    rules: Sequence[ClassPrototypeRule],
    found: Iterable[NeighborLists],
    queries: Table,
    training: TrainingLabels,
    run: Run,
) -> Array:
    """(settings, m, C), for all the rules' settings in turn. The lists must suit the longest."""
    starts = np.cumsum([0, *(rule.n_settings for rule in rules)])
    out = np.empty((starts[-1], len(queries), training.n_classes))
    for some_classes in found:
        for rule, own in zip(rules, np.split(out, starts[1:-1]), strict=True):
            rule.fill(some_classes, queries, training, run, own)
    return out
