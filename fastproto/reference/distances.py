"""Metrics and searches."""

import math
from collections.abc import Iterable
from typing import Any

Vector = list[float]
Matrix = list[Vector]


def floats(rows: Iterable[Iterable[Any]]) -> Matrix:
    return [[float(cell) for cell in row] for row in rows]


def dot(a: Iterable[float], b: Iterable[float]) -> float:
    return math.fsum(x * y for x, y in zip(a, b, strict=True))


def minus(x: Iterable[float], z: Iterable[float]) -> Vector:
    return [float(a) - float(b) for a, b in zip(x, z, strict=True)]


def minkowski(e: Vector, p: float = 2, w: Any = None) -> float:
    if w is not None:
        e = [x * weight ** (1 / p) if weight else 0.0 for x, weight in zip(e, w, strict=True)]
    largest = max(map(abs, e))
    if p == math.inf or largest == 0:
        return largest
    if p == 1:
        return math.fsum(map(abs, e))
    if p == 2 and 1e-100 < largest < 1e100:
        return math.sqrt(dot(e, e))
    return largest * math.fsum((abs(x) / largest) ** p for x in e) ** (1 / p)


def cosine(x: Vector, z: Vector) -> float:
    x_length, z_length = math.hypot(*x), math.hypot(*z)
    if x_length == 0 or z_length == 0:
        return 1.0
    return 1 - dot((a / x_length for a in x), (b / z_length for b in z))


def distance(x: Any, z: Any, metric: str = "euclidean", **params: Any) -> float:
    """The distance between two rows.

    Parameters
    ----------
    x, z : sequences of numbers
    metric : str, default="euclidean"
    **params
        The metric's parameters. None is estimated.

    Returns
    -------
    float

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.distance([0, 0], [3, 4])
    5.0
    """
    e = minus(x, z)
    match metric:
        case "euclidean" | "l2":
            return minkowski(e, 2)
        case "sqeuclidean":
            return dot(e, e)
        case "manhattan" | "cityblock" | "l1":
            return minkowski(e, 1)
        case "chebyshev":
            return minkowski(e, math.inf)
        case "minkowski":
            return minkowski(e, **params)
        case "seuclidean":
            return minkowski([a / math.sqrt(v) for a, v in zip(e, params["V"], strict=True)])
        case "weighted" if isinstance(params["W"][0], Iterable):
            return minkowski([dot(row, e) for row in params["W"]])
        case "weighted":
            return minkowski([w * a for w, a in zip(params["W"], e, strict=True)])
        case "mahalanobis":
            return math.sqrt(max(0.0, dot(e, [dot(row, e) for row in params["VI"]])))
        case "cosine":
            return cosine(*floats([x, z]))
    raise ValueError(f"unknown metric {metric!r}")


def pairwise_distances(X: Any, Y: Any = None, metric: str = "euclidean", **params: Any) -> Matrix:
    """The distance from each row of `X` to each row of `Y`.

    Parameters
    ----------
    X, Y : sequences of rows
        `Y` is `X` by default.
    metric : str, default="euclidean"
    **params
        The metric's parameters. None is estimated.

    Returns
    -------
    list of lists of float

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.pairwise_distances([[0], [3]])
    [[0.0, 3.0], [3.0, 0.0]]
    """
    others = floats(X if Y is None else Y)
    return [[distance(x, z, metric, **params) for z in others] for x in floats(X)]


def _search(
    queries: Any, prototypes: Any, k: int, sign: int, among: Any, params: Any
) -> tuple[Matrix, list[list[int]]]:
    table = pairwise_distances(prototypes if queries is None else queries, prototypes, **params)
    indices = []
    for i, row in enumerate(table):
        candidates = range(len(row)) if among is None else among
        ranked = sorted((sign * row[j], j) for j in candidates if queries is not None or j != i)
        indices.append([j for _, j in ranked[:k]])
    return [[row[j] for j in best] for row, best in zip(table, indices, strict=True)], indices


def nearest(
    queries: Any, prototypes: Any, k: int = 1, *, among: Any = None, **params: Any
) -> tuple[Matrix, list[list[int]]]:
    """The k nearest prototypes to each query, by sorting every distance.

    Parameters
    ----------
    queries, prototypes : sequences of rows
        `queries=None` searches each prototype against the others.
    k : int, default=1
    among : sequence of int, optional
        The rows to search, such as one class's.
    **params
        `metric` and its parameters.

    Returns
    -------
    distances, indices : lists of lists

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.nearest([[0]], [[5], [2]])
    ([[2.0]], [[1]])
    """
    return _search(queries, prototypes, k, 1, among, params)


def furthest(
    queries: Any, prototypes: Any, k: int = 1, *, among: Any = None, **params: Any
) -> tuple[Matrix, list[list[int]]]:
    """The k furthest prototypes from each query, by sorting every distance.

    Parameters
    ----------
    queries, prototypes : sequences of rows
        `queries=None` searches each prototype against the others.
    k : int, default=1
    among : sequence of int, optional
        The rows to search, such as one class's.
    **params
        `metric` and its parameters.

    Returns
    -------
    distances, indices : lists of lists

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.furthest([[0]], [[5], [2]])
    ([[5.0]], [[0]])
    """
    return _search(queries, prototypes, k, -1, among, params)
