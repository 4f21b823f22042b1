"""Metrics and searches."""

import math
from collections.abc import Iterable
from fractions import Fraction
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


def cosine(x: Vector, z: Vector, w: Any = None) -> float:
    if w is not None:
        x, z = ([a * math.sqrt(weight) for a, weight in zip(v, w, strict=True)] for v in (x, z))
    x_length, z_length = math.hypot(*x), math.hypot(*z)
    if x_length == 0 or z_length == 0:
        return 1.0
    return 1 - dot((a / x_length for a in x), (b / z_length for b in z))


def centred(x: Vector, w: Any = None) -> Vector:
    """Less its own mean, which is taken exactly."""
    weights = [Fraction(float(weight)) for weight in ([1] * len(x) if w is None else w)]
    mean = sum(Fraction(a) * weight for a, weight in zip(x, weights, strict=True)) / sum(weights)
    return [float(Fraction(a) - mean) for a in x]


def solve(matrix: Any, b: Vector) -> Vector:
    """Solve a positive definite system by exact elimination."""
    rows = [[*map(Fraction, row), Fraction(at)] for row, at in zip(floats(matrix), b, strict=True)]
    for i in range(len(rows)):
        pivot = [cell / rows[i][i] for cell in rows[i]]
        rows = [[a - row[i] * p for a, p in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [float(row[-1]) for row in rows]


def haversine(x: Vector, z: Vector) -> float:
    north, east = (math.sin(gap / 2) ** 2 for gap in minus(x, z))
    weight = math.cos(x[0]) * math.cos(z[0])
    to_antipode = math.sin((x[0] + z[0]) / 2) ** 2 + weight * math.cos((x[1] - z[1]) / 2) ** 2
    return 2 * math.atan2(*(math.sqrt(max(0, h)) for h in (north + weight * east, to_antipode)))


def unpacked(x: Vector, packed: bool = False) -> Vector:
    return [float(bit) for byte in x for bit in f"{int(byte) % 256:08b}"] if packed else x


def hamming(x: Vector, z: Vector) -> float:
    return sum(a != b for a, b in zip(x, z, strict=True)) / len(x)


def jaccard(x: Vector, z: Vector) -> float:
    first, second = ({at for at, cell in enumerate(row) if cell} for row in (x, z))
    return len(first ^ second) / max(1, len(first | second))


def nan_euclidean(e: Vector, w: Any = None) -> float:
    w = [1] * len(e) if w is None else w
    shared = [(gap, weight) for gap, weight in zip(e, w, strict=True) if weight and gap == gap]
    if not shared:
        return math.inf
    gaps, weights = map(list, zip(*shared, strict=True))
    return minkowski(gaps, 2, weights) * math.sqrt(math.fsum(w) / math.fsum(weights))


def canberra(x: Vector, z: Vector) -> float:
    return math.fsum(abs(a - b) / (abs(a) + abs(b)) for a, b in zip(x, z, strict=True) if a != b)


def bray_curtis(x: Vector, z: Vector) -> float:
    gaps = minkowski(minus(x, z), 1)
    sizes = math.fsum(abs(a + b) for a, b in zip(x, z, strict=True))
    return gaps and (gaps / sizes if sizes else math.inf)


def distance(x: Any, z: Any, metric: Any = "euclidean", **params: Any) -> float:
    """The distance between two rows.

    Parameters
    ----------
    x, z : sequences of numbers
    metric : str or function, default="euclidean"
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
    (x, z) = floats([x, z])
    e = minus(x, z)
    match metric:
        case "euclidean" | "l2":
            return minkowski(e, 2, **params)
        case "sqeuclidean":
            return dot(e, [a * w for a, w in zip(e, params.get("w", [1] * len(e)), strict=True)])
        case "manhattan" | "cityblock" | "l1":
            return minkowski(e, 1, **params)
        case "chebyshev" | "infinity":
            return minkowski(e, math.inf, **params)
        case "minkowski":
            return minkowski(e, **params)
        case "seuclidean":
            return minkowski([a / math.sqrt(v) for a, v in zip(e, params["V"], strict=True)])
        case "weighted" if isinstance(params["W"][0], Iterable):
            return minkowski([dot(row, e) for row in params["W"]])
        case "weighted":
            return minkowski([w * a for w, a in zip(params["W"], e, strict=True)])
        case "mahalanobis" if "V" in params:
            return math.sqrt(dot(e, solve(params["V"], e)))
        case "mahalanobis":
            return math.sqrt(max(0.0, dot(e, [dot(row, e) for row in params["VI"]])))
        case "cosine":
            return cosine(x, z, **params)
        case "correlation":
            return cosine(centred(x, **params), centred(z, **params), **params)
        case "inner_product":
            return -dot(x, z)
        case "haversine":
            return haversine(x, z)
        case "hamming":
            return hamming(unpacked(x, **params), unpacked(z, **params))
        case "jaccard":
            return jaccard(unpacked(x, **params), unpacked(z, **params))
        case "nan_euclidean":
            return nan_euclidean(e, **params)
        case "canberra":
            return canberra(x, z)
        case "braycurtis":
            return bray_curtis(x, z)
        case _ if callable(metric):
            return getattr(metric, "py_func", metric)(x, z)  # Numba keeps its Python form there.
    raise ValueError(f"unknown metric {metric!r}")


def pairwise_distances(X: Any, Y: Any = None, metric: Any = "euclidean", **params: Any) -> Matrix:
    """The distance from each row of `X` to each row of `Y`.

    Parameters
    ----------
    X, Y : sequences of rows
        `Y` is `X` by default.
    metric : str or function, default="euclidean"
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
    matrix = [[distance(x, z, metric, **params) for z in others] for x in floats(X)]
    if Y is None and metric in ("cosine", "correlation"):  # Even a zero row is at 0 from itself.
        for at, row in enumerate(matrix):
            row[at] = 0.0
    return matrix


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


def within(
    queries: Any, prototypes: Any, radius: Any, **params: Any
) -> tuple[Matrix, list[list[int]]]:
    """The prototypes within a radius of each query, nearest first.

    Parameters
    ----------
    queries, prototypes : sequences of rows
        `queries=None` searches each prototype against the others.
    radius : float, or one for each query
    **params
        `metric` and its parameters.

    Returns
    -------
    distances, indices : lists of lists

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.within([[0]], [[5], [2], [1]], 2)
    ([[1.0, 2.0]], [[2, 1]])
    """
    distances, indices = nearest(queries, prototypes, len(prototypes), **params)
    radii = radius if isinstance(radius, Iterable) else [radius] * len(indices)
    kept = [[d for d in row if d <= limit] for row, limit in zip(distances, radii, strict=True)]
    return kept, [row[: len(near)] for row, near in zip(indices, kept, strict=True)]
