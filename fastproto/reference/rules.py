"""The MED rules, the vote, and leave-one-out. Each takes training rows, labels and one query."""

import math
from collections.abc import Callable
from typing import Any

from fastproto.reference.distances import (
    Matrix,
    Vector,
    distance,
    dot,
    floats,
    furthest,
    nearest,
    within,
)


def mean(rows: Any) -> Vector:
    """Each feature's mean over the values that are not missing."""
    columns = ([a for a in column if a == a] for column in zip(*floats(rows), strict=True))
    return [math.fsum(column) / len(column) if column else math.nan for column in columns]


def by_class(X: Any, y: Any) -> dict[Any, Matrix]:
    """Each class's rows, classes in sorted order."""
    return {c: floats(x for x, at in zip(X, y, strict=True) if at == c) for c in sorted(set(y))}


def least(scores: dict[Any, float]) -> Any:
    """The class with the least score, and the earliest among equals."""
    return min(scores, key=scores.__getitem__)


def class_prototype(members: Matrix, x: Any, prototype: str, k: int, **params: Any) -> Vector:
    if prototype == "mean":
        return mean(members)
    search = furthest if prototype == "furthest" else nearest
    _, (chosen,) = search([x], members, k if prototype == "k_nearest" else 1, **params)
    return mean([members[j] for j in chosen])


def med_distances(
    X: Any, y: Any, x: Any, prototype: str = "mean", k: int = 5, **params: Any
) -> dict[Any, float]:
    """The distance to the prototype that each class offers.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    prototype : {"mean", "nearest", "furthest", "k_nearest"}, default="mean"
    k : int, default=5
    **params
        `metric` and its parameters.

    Returns
    -------
    dict
        From each class, in sorted order, to its distance.

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.med_distances([[0], [2], [10], [14]], "aabb", [4])
    {'a': 3.0, 'b': 8.0}
    """
    return {
        c: distance(x, class_prototype(members, x, prototype, k, **params), **params)
        for c, members in by_class(X, y).items()
    }


def med_predict(X: Any, y: Any, x: Any, **options: Any) -> Any:
    """The class with the least of `med_distances`.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    **options
        As for `med_distances`.

    Returns
    -------
    label

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.med_predict([[0], [2], [10], [14]], "aabb", [4])
    'a'
    """
    return least(med_distances(X, y, x, **options))


def weight_of(d: float, distances: Vector, weights: str) -> float:
    """One neighbour's weight, among neighbours at these distances."""
    if weights == "uniform" or min(distances) == math.inf:
        return float(d < math.inf or min(distances) == math.inf)
    return float(d == 0) if 0 in distances else 1 / d


def knn_predict(
    X: Any,
    y: Any,
    x: Any,
    n_neighbors: int = 5,
    weights: str = "uniform",
    tie_break: str = "first",
    **params: Any,
) -> Any:
    """The vote of the nearest rows.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    n_neighbors : int, default=5
    weights : {"uniform", "distance"}, default="uniform"
    tie_break : {"first", "nearest"}, default="first"
    **params
        `metric` and its parameters.

    Returns
    -------
    label

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.knn_predict([[0], [2], [10], [14]], "aabb", [9], n_neighbors=3)
    'b'
    """
    (distances,), (indices,) = nearest([x], X, n_neighbors, **params)
    votes: dict[Any, float] = {}  # Classes enter in the order of their nearest members.
    for d, j in zip(distances, indices, strict=True):
        votes[y[j]] = votes.get(y[j], 0.0) + weight_of(d, distances, weights)
    return max(sorted(votes) if tie_break == "first" else votes, key=votes.__getitem__)


def radius_predict(
    X: Any, y: Any, x: Any, radius: float = 1.0, weights: str = "uniform", **params: Any
) -> Any:
    """The vote of the rows within a radius.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    radius : float, default=1.0
    weights : {"uniform", "distance"}, default="uniform"
    **params
        `metric` and its parameters.

    Returns
    -------
    label, or None if no row is that near

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.radius_predict([[0], [2], [10], [14]], "aabb", [5], radius=5)
    'a'
    """
    _, (indices,) = within([x], X, radius, **params)
    return knn_predict(X, y, x, len(indices), weights, **params) if indices else None


def regress(
    X: Any, y: Any, x: Any, n_neighbors: int, weights: str = "uniform", **params: Any
) -> float:
    """The weighted mean of the nearest rows' targets.

    Parameters
    ----------
    X, y : the training rows and their targets
    x : one query
    n_neighbors : int
    weights : {"uniform", "distance"}, default="uniform"
    **params
        `metric` and its parameters.

    Returns
    -------
    float
        NaN with no neighbours.

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.regress([[0], [2], [10]], [1, 2, 9], [3], n_neighbors=2)
    1.5
    """
    (distances,), (indices,) = nearest([x], X, n_neighbors, **params)
    each = [weight_of(d, distances, weights) for d in distances]
    return dot(each, (y[j] for j in indices)) / math.fsum(each) if each else math.nan


def leave_one_out(
    predict: Callable[..., Any], X: Any, y: Any, groups: Any = None, **options: Any
) -> list[Any]:
    """Each row's prediction from all the other rows, or from those of the other groups.

    Parameters
    ----------
    predict : callable
        One of the `predict` or `distances` functions here.
    X, y : the rows and their labels
    groups : a label for each row, optional
    **options
        For `predict`.

    Returns
    -------
    list of labels

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.leave_one_out(reference.med_predict, [[0], [4], [6], [7]], "aabb")
    ['a', 'b', 'b', 'b']
    """
    X = floats(X)
    groups = range(len(y)) if groups is None else groups
    found = []
    for x, own in zip(X, groups, strict=True):
        rest = [j for j, group in enumerate(groups) if group != own]
        found.append(predict([X[j] for j in rest], [y[j] for j in rest], x, **options))
    return found


def margin(distances: dict[Any, float], label: Any) -> float:
    """How far a row's own class is ahead of the best other, from -1 to 1.

    Parameters
    ----------
    distances : dict
        From each class that has rows to its distance.
    label : the row's own

    Returns
    -------
    float

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.margin({"a": 1, "b": 3, "c": 9}, "a")
    0.5
    """
    own = distances.get(label, math.inf)
    other = min((d for c, d in distances.items() if c != label), default=math.inf)
    if own == other or math.inf in (own, other):
        return float((own < other) - (own > other))
    return (other - own) / (abs(other) + abs(own))


def p_value(own_distances: Any, d: float) -> float:
    """How usual a distance is, among those of a class's own rows.

    Parameters
    ----------
    own_distances : each row's leave-one-out distance to its class
    d : float

    Returns
    -------
    float

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.p_value([1, 2, 3], 3)
    0.5
    """
    return (1 + sum(own >= d for own in own_distances)) / (1 + len(own_distances))
