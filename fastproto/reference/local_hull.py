"""The local hull rule, in exact rational arithmetic."""

import math
from fractions import Fraction
from typing import Any

from fastproto.reference.distances import Vector, nearest
from fastproto.reference.rules import by_class, least

_Exact = list[Fraction]


def _dot(a: _Exact, b: _Exact) -> Fraction:
    return sum((x * y for x, y in zip(a, b, strict=True)), Fraction(0))


def _solve(gram: list[_Exact], b: _Exact) -> _Exact:
    """Solve a consistent semi-definite system. An unknown that the others make needless is 0."""
    rows = [[*row, at] for row, at in zip(gram, b, strict=True)]
    for i in range(len(rows)):
        if rows[i][i]:
            pivot = [cell / rows[i][i] for cell in rows[i]]
            rows = [[a - row[i] * p for a, p in zip(row, pivot, strict=True)] for row in rows]
            rows[i] = pivot
    return [row[-1] for row in rows]


def local_hulls(X: Any, y: Any, x: Any, k: int, penalty: float) -> dict[Any, tuple[float, Vector]]:
    """For each class, its distance and the point that it offers."""
    planes = {}
    for c, rows in by_class(X, y).items():
        _, (chosen,) = nearest([x], rows, k)
        members = [[Fraction(cell) for cell in rows[j]] for j in chosen]
        mean = [sum(column, Fraction(0)) / len(members) for column in zip(*members, strict=True)]
        planes[c] = mean, [[z - m for z, m in zip(row, mean, strict=True)] for row in members]
    spread = sum(sum(_dot(v, v) for v in V) / Fraction(len(V)) for _, V in planes.values())

    offers = {}
    for c, (mean, V) in planes.items():
        e = [Fraction(float(cell)) - m for cell, m in zip(x, mean, strict=True)]
        a = [Fraction(0)] * len(V)
        s = Fraction(0)
        if penalty < math.inf:
            s = Fraction(penalty) * spread / len(planes)
            gram = [[_dot(v, w) + s * (v is w) for w in V] for v in V]
            a = _solve(gram, [_dot(v, e) for v in V])
        step = [_dot(a, list(column)) for column in zip(*V, strict=True)]
        rest = [gap - moved for gap, moved in zip(e, step, strict=True)]
        point = [float(m + moved) for m, moved in zip(mean, step, strict=True)]
        offers[c] = math.sqrt(_dot(rest, rest) + s * _dot(a, a)), point
    return offers


def local_hull_distances(
    X: Any, y: Any, x: Any, k: int = 25, penalty: float = 0.3
) -> dict[Any, float]:
    """The distance to the local hull of each class, under the Euclidean metric.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    k : int, default=25
    penalty : float, default=0.3

    Returns
    -------
    dict
        From each class, in sorted order, to its distance.

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.local_hull_distances([[0, 0], [4, 0], [9, 5]], "aab", [6, 1], penalty=0)
    {'a': 1.0, 'b': 5.0}
    """
    return {c: found for c, (found, _) in local_hulls(X, y, x, k, penalty).items()}


def local_hull_predict(X: Any, y: Any, x: Any, **options: Any) -> Any:
    """The class with the least of `local_hull_distances`.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    **options
        As for `local_hull_distances`.

    Returns
    -------
    label

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.local_hull_predict([[0, 0], [4, 0], [9, 5]], "aab", [8, 2], penalty=0)
    'a'
    """
    return least(local_hull_distances(X, y, x, **options))
