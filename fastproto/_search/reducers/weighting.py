"""How much each neighbour counts: equally, by 1 / distance, or by the user's function."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastproto._data.parameters import check_choice
from fastproto._estimators.neighbors.searches import by_query
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._search.collectors.within import MatchLists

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
    """From an estimator's `weights`."""
    if callable(weights):
        return functools.partial(_users_weights, weights, may_be_negative)
    return _BY_NAME[check_choice("uniform" if weights is None else weights, "weights", _BY_NAME)]


def weigh_matches(weights: Any, found: MatchLists, *, may_be_negative: bool = False) -> Array:
    """The same for lists of any lengths, which a function gets as an array of arrays."""
    distances, counts = found.distances, np.diff(found.offsets)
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
