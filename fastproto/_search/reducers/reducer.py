"""The contract for a reducer: what is made of each query's finished neighbours.

A reducer states a `Request`, and is given the lists that a search has finished. Those are in order
of distance and then index, whatever the engine, so its sums have the same bits on all of them. It
never searches, so one reducer serves prediction, leave-one-out and Dask. It returns a
`Decision`: predictions, and on demand the scores behind them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from fastproto._data.table import Table
from fastproto._dense import votes
from fastproto._jit import Array, Run, cached_property
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.reducers.class_weights import ClassTotals

UNDECIDED = -1  # The prediction for a row that only a real refit can settle.


class Decision:
    """Predictions alone, such as a regressor's. A classifier's are class numbers."""

    is_deferred = False  # Whether anything but the predictions takes another search.

    def __init__(self, predictions: Array) -> None:
        self.predictions = predictions

    @property
    def nbytes(self) -> int:
        """Of the arrays that `predict_proba` needs."""
        return 0

    def margins(self, class_numbers: Array, run: Run) -> Array:
        raise NotImplementedError

    def class_distances(self, run: Run) -> Array:
        raise ValueError("This estimator has no class distances.")

    def predict_proba(self, run: Run) -> Array:
        raise ValueError("This estimator has no probabilities.")


class ByDistances(Decision):
    """A score for each class, of a `kind` that `_dense/votes.py` defines. The least wins.

    `shifts` is a constant for each row, which `class_distances` adds back to its scores.
    """

    _kind = votes.DISTANCES
    _shifts: Array | float = 0.0

    def __init__(
        self,
        winners: Array,
        scores: Array,
        kind: int = votes.DISTANCES,
        shifts: Array | float = 0.0,
    ) -> None:
        self.predictions = winners
        self.scores = scores
        self._kind = kind
        self._shifts = shifts

    @classmethod
    def of(cls, distances: Array, run: Run) -> ByDistances:
        return cls(votes.least_column(distances, run.workers), distances)

    @property
    def nbytes(self) -> int:
        return self.scores.nbytes

    def margins(self, class_numbers: Array, run: Run) -> Array:
        return votes.score_margins(self.scores, class_numbers, self._kind, run.workers)

    def class_distances(self, run: Run) -> Array:
        scores = self.scores + np.reshape(self._shifts, (-1, 1))
        return np.sqrt(np.maximum(scores, 0)) if self._kind == votes.SQUARED_DISTANCES else scores

    def predict_proba(self, run: Run) -> Array:
        if self._kind != votes.DEVIANCES:
            return super().predict_proba(run)
        with np.errstate(invalid="ignore"):  # An undecided row may have no finite score.
            return softmax(self.scores / -2, axis=1)


class Deferred(Decision):
    """Winners that one search has found, and a way to search each class should that be wanted."""

    is_deferred = True

    def __init__(self, winners: Array, in_full: Callable[[Run], Decision]) -> None:
        self.predictions = winners
        self._in_full = in_full

    def margins(self, class_numbers: Array, run: Run) -> Array:
        return self._in_full(run).margins(class_numbers, run)

    def class_distances(self, run: Run) -> Array:
        return self._in_full(run).class_distances(run)


class ByVote(Decision):
    def __init__(self, ballots: votes.Ballots, run: Run) -> None:
        self._ballots = ballots
        self._workers = run.workers

    @cached_property
    def predictions(self) -> Array:
        return votes.vote_winners(self._ballots, self._workers)

    @property
    def nbytes(self) -> int:
        return self._ballots.class_numbers.nbytes + self._ballots.weights.nbytes

    def margins(self, class_numbers: Array, run: Run) -> Array:
        return votes.vote_margins(self._ballots, class_numbers, run.workers)

    def predict_proba(self, run: Run) -> Array:
        return votes.vote_shares(self._ballots, run.workers)


class ByShares(Decision):
    """A decision from each class's tally of votes, (m, C)."""

    def __init__(self, tallies: Array) -> None:
        self.predictions = tallies.argmax(axis=1)
        self._shares = tallies / tallies.sum(axis=1, keepdims=True)

    @property
    def nbytes(self) -> int:
        return self._shares.nbytes

    def margins(self, class_numbers: Array, run: Run) -> Array:
        is_own = class_numbers[:, None] == np.arange(self._shares.shape[1])
        return self._shares[is_own] - np.where(is_own, 0, self._shares).max(axis=1)

    def predict_proba(self, run: Run) -> Array:
        return self._shares


def decision_scores(distances: Array) -> Array:
    """`decision_function`, from `class_distances`."""
    if distances.shape[1] != 2:
        return -distances
    first, second = distances.T  # Under some metrics both may be infinite.
    return np.subtract(first, second, out=np.zeros(len(first)), where=first != second)


class Request(NamedTuple):
    k: int
    sign: float = NEAREST
    per_class: bool = False  # One result list for each class.
    ties_by_class: bool = False  # Equal distances go to the earlier class, and only then by row.
    needs_rows: bool = False  # Whether the reducer reads the neighbours' features.
    holds_all_classes: bool = False  # Whether it needs every class's lists at once.


class NeighborLists(NamedTuple):
    """One search's (m, k) results, best first.

    A per-class request has one or more of these, each of shape (m, c, k) for c of the classes.
    Where there are too few rows, there may be fewer columns, or indices that are VACANT.
    """

    distances: Array
    indices: Array
    class_numbers: Array | None = None  # (c,), for a per-class request


class TrainingData(NamedTuple):
    """The training rows that `NeighborLists.indices` point into."""

    class_numbers: Array
    n_classes: int
    weights: Array | None
    # These two only if the request needs rows.
    table: Table | None = None
    metric: Metric | None = None
    targets: Array | None = None  # A regressor's. Its rows are all of one class.
    totals: ClassTotals | None = None  # Of all the training rows, for a vote that weighs classes.

    def leaving_out(self, groups: Array | None) -> TrainingData:
        """For queries that are the training rows, each without itself or without its group."""
        return self._replace(totals=self.totals and self.totals.leaving_out(groups))

    def classes_of(self, indices: Array) -> Array:
        return self.class_numbers.take(indices).astype(np.int64, copy=False)


class Reducer:
    request: Request
    needs_totals = False  # Whether it reads `TrainingData.totals`.

    def reduce(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Decision:
        """The lists may be longer than the request asked for."""
        raise NotImplementedError

    @classmethod
    def reduce_each(
        cls,
        reducers: Sequence[Self],
        found: Iterable[NeighborLists],
        queries: Table,
        training: TrainingData,
        run: Run,
    ) -> Iterator[Decision]:
        """Run several reducers on one search, made with the largest k. Override to share work."""
        lists = list(found)
        return (reducer.reduce(lists, queries, training, run) for reducer in reducers)

    def predict(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Array:
        """The predictions alone, from lists of the requested length, which it may overwrite."""
        return self.reduce(found, queries, training, run).predictions

    def check_metric(self, metric: Metric) -> None:
        """Raise if this reducer cannot serve the metric."""

    def with_weights(self, weights: Array | None) -> Self:
        """This reducer, with a request that is long enough for training rows of these weights."""
        return self
