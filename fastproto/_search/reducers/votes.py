"""The reducers that weigh the k nearest rows: a vote among their classes, or a mean of targets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from fastproto._data.parameters import check_choice
from fastproto._data.table import Table
from fastproto._dense.votes import Ballots, equal_vote_winners, vote_tallies
from fastproto._jit import Array, Run, default_float_errors
from fastproto._search.collectors.within import MatchLists, by_query
from fastproto._search.reducers.class_weights import unless_all_zero
from fastproto._search.reducers.reducer import (
    ByVote,
    Decision,
    NeighborLists,
    Reducer,
    Request,
    TrainingData,
)

Weighting = Callable[[Array], Array]  # From (m, k) ascending distances to each neighbour's weight.


def _has_vote(distances: Array, closest: Array) -> Array:
    """A row that is infinitely far has none, unless even the closest is."""
    return (distances < np.inf) | (closest == np.inf)


def equal_weights(distances: Array) -> Array:
    if distances.size and distances[:, -1].max() == np.inf:
        return _has_vote(distances, distances[:, :1]).astype(np.float64)
    weights = np.empty(distances.shape)
    weights.fill(1)  # In a third of the time that `np.ones` takes for one query.
    return weights


@default_float_errors
def _inverse(distances: Array, closest: Array) -> Array:
    """1 / distance, times a power of two that keeps it finite.

    If the closest neighbours are exact matches, or infinitely far, they share all the weight.
    """
    if closest.size and closest.min() < 0:
        raise ValueError("weights='distance' needs distances that are not negative.")
    with np.errstate(divide="ignore", over="ignore"):
        weights = np.ldexp(0.5, np.frexp(closest)[1]) / distances
    return np.where((closest == 0) | (closest == np.inf), distances == closest, weights)


def inverse_distances(distances: Array) -> Array:
    return _inverse(distances, distances[:, :1])


def _checked(weights: Array, queries: Array, has_vote: Array, may_be_negative: bool) -> Array:
    """`queries` has each weight's query. Any of its weights that are infinite share all of it."""
    if weights.shape == has_vote.shape:
        weights = np.where(has_vote, weights, 0.0)
    if (
        weights.shape != queries.shape
        or not (weights > -np.inf if may_be_negative else weights >= 0).all()
    ):
        least = "" if may_be_negative else " >= 0"
        raise ValueError(f"weights() must return a weight{least} for each distance.")
    is_infinite = weights == np.inf
    return np.where(np.isin(queries, queries[is_infinite]), is_infinite, weights)


@default_float_errors
def _users_weights(function: Weighting, may_be_negative: bool, distances: Array) -> Array:
    queries = np.broadcast_to(np.arange(len(distances))[:, None], distances.shape)
    given = np.array(function(distances.copy()), np.float64, order="C")
    weights = _checked(given, queries, _has_vote(distances, distances[:, :1]), may_be_negative)
    if not weights.any(axis=1).all():
        raise ValueError(
            "All neighbors of some sample is getting zero weights. Please modify 'weights' to "
            "avoid this case if you are using a user-defined function."  # As scikit-learn words it.
        )
    return weights


_BY_NAME = {"uniform": equal_weights, "distance": inverse_distances}


def as_weighting(weights: Any, *, may_be_negative: bool = False) -> Weighting:
    """The function that an estimator's `weights` parameter stands for."""
    if callable(weights):
        return functools.partial(_users_weights, weights, may_be_negative)
    return _BY_NAME[check_choice("uniform" if weights is None else weights, "weights", _BY_NAME)]


def weigh_matches(weights: Any, found: MatchLists, *, may_be_negative: bool = False) -> Array:
    """Weigh lists of any lengths. A user's function gets them as an array of arrays."""
    distances = found.distances
    counts = np.diff(found.offsets)
    is_uniform = as_weighting(weights) is equal_weights
    if not len(distances) or (is_uniform and distances.max() < np.inf):
        return np.ones(len(distances))
    closest = np.minimum.reduceat(distances, found.offsets[:-1][counts > 0])
    closest = np.repeat(closest, counts[counts > 0])
    if is_uniform:
        return _has_vote(distances, closest).astype(np.float64)
    if not callable(weights):
        return _inverse(distances, closest)
    given = np.concatenate([*weights(by_query(distances.copy(), found.offsets))]).astype(np.float64)
    queries = np.repeat(np.arange(len(counts)), counts)
    return _checked(given, queries, _has_vote(distances, closest), may_be_negative)


@default_float_errors
def _scaled_votes(votes: Array, sample_weights: Array) -> Array:
    """Votes times weights, scaled by a power of two so as not to overflow or vanish."""
    counted = np.where(votes > 0, sample_weights, 0.0)
    return votes * np.ldexp(counted, -np.frexp(counted.max(axis=1, keepdims=True))[1])


class Vote(Reducer):
    """The k nearest rows vote."""

    def __init__(
        self, k: int, weighting: Weighting, ties_to_nearest: bool, class_weight: Any = None
    ) -> None:
        self.request = Request(k)
        self.needs_totals = class_weight is not None
        self._class_weight = class_weight
        self._weighting = weighting
        self._ties_to_nearest = ties_to_nearest

    def predict(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Array:
        if (
            self._weighting is not equal_weights
            or training.weights is not None
            or self.needs_totals
        ):
            return super().predict(found, queries, training, run)
        ((distances, indices, _),) = found
        numbers = training.class_numbers
        ties = self._ties_to_nearest
        return equal_vote_winners(distances, indices, numbers, training.n_classes, ties, run)

    def _decision(
        self, lists: NeighborLists, voters: Array, queries: Table, training: TrainingData, run: Run
    ) -> ByVote:
        k = self.request.k
        weights = self._weighting(lists.distances[:, :k])
        if training.weights is not None:
            weights = _scaled_votes(weights, training.weights[lists.indices[:, :k]])
        if self.needs_totals:
            assert training.totals is not None
            tallies = vote_tallies(Ballots(voters, weights, training.n_classes, False), run.workers)
            rows = queries.row_indices[:, None]
            scaled = training.totals.scaled(self._class_weight, tallies, voters[:, :k], rows)
            weights = unless_all_zero(scaled, weights)
        return ByVote(Ballots(voters, weights, training.n_classes, self._ties_to_nearest), run)

    def reduce(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Decision:
        (lists,) = found
        return self._decision(lists, training.classes_of(lists.indices), queries, training, run)

    @classmethod
    def reduce_each(
        cls,
        reducers: Sequence[Self],
        found: Iterable[NeighborLists],
        queries: Table,
        training: TrainingData,
        run: Run,
    ) -> Iterator[Decision]:
        (lists,) = found
        voters = training.classes_of(lists.indices)
        return (vote._decision(lists, voters, queries, training, run) for vote in reducers)


class NearestRow(Reducer):
    """The class of the nearest row. It predicts as `ExtremeMember(NEAREST)` does, in one search."""

    request = Request(1, ties_by_class=True)

    def reduce(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Decision:
        (lists,) = found
        return Decision(training.classes_of(lists.indices[:, 0]))


def weighted_means(weights: Array, indices: Array, offsets: Array, targets: Array) -> Array:
    """Each query's mean target, over its stretch of the lists. NaN if the weights sum to 0."""
    graph = csr_array((weights, indices, offsets), shape=(len(offsets) - 1, len(targets)))
    totals = graph.sum(axis=1)
    return ((graph @ targets).T / np.where(totals, totals, np.nan)).T


class MeanTarget(Reducer):
    """The weighted mean of the k nearest rows' targets."""

    def __init__(self, k: int, weighting: Weighting) -> None:
        self.request = Request(k)
        self._weighting = weighting

    def reduce(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Decision:
        (lists,) = found
        assert training.targets is not None
        k = self.request.k
        weights = self._weighting(lists.distances[:, :k]).ravel()
        offsets = np.arange(0, len(weights) + 1, k)
        return Decision(
            weighted_means(weights, lists.indices[:, :k].ravel(), offsets, training.targets)
        )
