"""Statistics, MICD and the Gaussian classifier."""

import itertools
import math
from typing import Any

from fastproto.reference.distances import Matrix, Vector, dot, floats, minus
from fastproto.reference.rules import by_class, least, mean


def covariance(rows: Any, ddof: int = 0) -> Matrix:
    centre = mean(rows)
    columns = list(zip(*(minus(row, centre) for row in rows), strict=True))
    return [[dot(a, b) / (len(rows) - ddof) for b in columns] for a in columns]


def form_and_log_det(matrix: Any, e: Vector) -> tuple[float, float]:
    """e' inv(matrix) e and log det(matrix), by eliminating one variable at a time."""
    if not e:
        return 0.0, 0.0
    (pivot, *edge), *rest = floats(matrix)
    smaller = [[a - row[0] * b / pivot for a, b in zip(row[1:], edge, strict=True)] for row in rest]
    residual = [a - e[0] * b / pivot for a, b in zip(e[1:], edge, strict=True)]
    form, log_det = form_and_log_det(smaller, residual)
    return e[0] ** 2 / pivot + form, math.log(pivot) + log_det


def log_density(x: Any, centre: Any, matrix: Any) -> float:
    return -(sum(form_and_log_det(matrix, minus(x, centre))) + len(x) * math.log(2 * math.pi)) / 2


def eigen(matrix: Any) -> tuple[Vector, Matrix]:
    """Descending eigenvalues, and eigenvectors in rows, by Jacobi's rotations."""
    S = floats(matrix)
    d = len(matrix)
    axes = [[float(i == j) for j in range(d)] for i in range(d)]

    def between(u: Vector, v: Vector) -> float:
        return dot(u, [dot(row, v) for row in S])

    for i, j in 20 * list(itertools.combinations(range(d), 2)):
        u, v = axes[i], axes[j]
        angle = math.atan2(2 * between(u, v), between(u, u) - between(v, v)) / 2
        c = math.cos(angle)
        s = math.sin(angle)
        axes[i] = [c * a + s * b for a, b in zip(u, v, strict=True)]
        axes[j] = [c * b - s * a for a, b in zip(u, v, strict=True)]
    axes.sort(key=lambda u: -between(u, u))
    return [between(u, u) for u in axes], axes


def whitening_matrix(matrix: Any) -> Matrix:
    return [
        [a / math.sqrt(value) for a in axis] for value, axis in zip(*eigen(matrix), strict=True)
    ]


def _gap_between_separated(classes: list[Matrix], j: int) -> float:
    """The least gap in feature j between the means of two classes that it separates."""

    def has_many_rows(rows: Matrix) -> bool:
        each = enumerate(zip(*rows, strict=True))
        return any(0 < covariance(rows)[i][i] <= (max(c) - min(c)) ** 2 / 10 for i, c in each)

    counted = filter(has_many_rows, classes)
    normals = [(mean(rows)[j], math.sqrt(covariance(rows)[j][j])) for rows in counted]
    pairs = itertools.combinations(normals, 2)
    return min(
        (abs(a - b) for (a, s), (b, t) in pairs if abs(a - b) > 2 * (s + t)), default=math.inf
    )


def feature_ridges(X: Any, y: Any, range_share: float = 0.05) -> Vector:
    """What "auto" adds to each feature's variance, in a class that needs it."""
    classes = list(by_class(X, y).values())
    ridge = []
    for j, column in enumerate(zip(*floats(X), strict=True)):
        variances = [covariance([[row[j]] for row in rows])[0][0] for rows in classes]
        ranges = [max(row[j] for row in rows) - min(row[j] for row in rows) for rows in classes]
        if not any(ranges):
            amount = 1e-9 * (max(column) - min(column)) ** 2
            ridge.append(min(amount, _gap_between_separated(classes, j) ** 2 / 16))
            continue
        each = list(zip(classes, variances, ranges, strict=True))
        pooled = sum(len(rows) * v for rows, v, _ in each) / len(column)
        logarithms = [math.log(v) for rows, v, r in each if r for _ in rows]
        is_nearly_constant = any(
            v < pooled / 5 and v <= r * r / 100 and any(row != rows[0] for row in rows)
            for rows, v, r in each
        )
        typical = math.exp(sum(logarithms) / len(logarithms))
        amount = 0.3 * typical + (range_share if is_nearly_constant else 1e-6) * max(ranges) ** 2
        ridge.append(min(amount, _gap_between_separated(classes, j) ** 2 / 16))
    return ridge


def _null_leverages(matrix: Matrix, units: Vector) -> Vector:
    """Each feature's squared entries in the eigenvectors that have no variance."""
    scaled = [
        [a / u / v for a, v in zip(row, units, strict=True)]
        for row, u in zip(matrix, units, strict=True)
    ]
    null = [axis for value, axis in zip(*eigen(scaled), strict=True) if value < 1e-11]
    return [sum(axis[j] ** 2 for axis in null) for j in range(len(units))]


def auto_ridges(X: Any, y: Any, kind: str = "full") -> dict[Any, Vector]:
    """What "auto" adds to each class's full or diagonal covariance. No feature may be constant."""
    pooled, overall = next(iter(class_covariances(X, y, "pooled").values())), covariance(X)
    units = [math.sqrt(pooled[j][j] or overall[j][j]) for j in range(len(pooled))]
    redundancy = _null_leverages(pooled, units) if kind == "full" else [0.0] * len(units)
    needs = {}
    for c, matrix in class_covariances(X, y, kind).items():
        own = minus(_null_leverages(matrix, units), redundancy)
        is_bad = round(sum(own)) * len(own) >= 256
        needs[c] = [is_bad or part > 1e-7 or not matrix[j][j] for j, part in enumerate(own)]
    ridge, small = feature_ridges(X, y), [1e-6 * each for each in feature_ridges(X, y, 0)]
    is_common = [sum(needs[c][j] for c in y) >= len(y) / 5 for j in range(len(units))]
    return {
        c: [
            ridge[j] if need or is_common[j] else small[j] * (redundancy[j] > 1e-7)
            for j, need in enumerate(own)
        ]
        for c, own in needs.items()
    }


def class_covariances(X: Any, y: Any, kind: str = "full", ridge: Any = None) -> dict[Any, Matrix]:
    """`ridge` lists what is added to the diagonal, or has such a list for each class."""
    classes = by_class(X, y)
    residuals = [minus(row, mean(rows)) for rows in classes.values() for row in rows]
    result = {c: covariance(residuals if kind == "pooled" else rows) for c, rows in classes.items()}
    for c, matrix in result.items():
        added = ridge[c] if isinstance(ridge, dict) else ridge
        for i, row in enumerate(matrix):
            row[:] = [a * (kind != "diagonal" or i == j) for j, a in enumerate(row)]
            row[i] += 0 if added is None else added[i]
    return result


def micd_distances(X: Any, y: Any, x: Any, **options: Any) -> dict[Any, float]:
    """The Mahalanobis distance to each class's mean.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    **options
        `kind`, which is "full", "diagonal" or "pooled"; and `ridge`, which lists what is added to
        the diagonal, or is a dict with such a list for each class.

    Returns
    -------
    dict
        From each class, in sorted order, to its distance.

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.micd_distances([[0], [2], [10], [14]], "aabb", [4])
    {'a': 3.0, 'b': 4.0}
    """
    S = class_covariances(X, y, **options)
    return {
        c: math.sqrt(form_and_log_det(S[c], minus(x, mean(rows)))[0])
        for c, rows in by_class(X, y).items()
    }


def gaussian_distances(
    X: Any, y: Any, x: Any, priors: Any = None, **options: Any
) -> dict[Any, float]:
    """Minus twice the log joint density under each class.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    priors : dict, optional
        From each class to its prior. By default, the class frequencies.
    **options
        As for `micd_distances`.

    Returns
    -------
    dict
        From each class, in sorted order, to its distance.

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.gaussian_distances([[0], [2], [10], [14]], "aabb", [4])["a"]  # doctest: +ELLIPSIS
    12.22...
    """
    S = class_covariances(X, y, **options)
    classes = by_class(X, y)
    priors = priors or {c: len(rows) / len(y) for c, rows in classes.items()}
    return {
        c: -2 * (log_density(x, mean(rows), S[c]) + math.log(priors[c]))
        for c, rows in classes.items()
    }


def micd_predict(X: Any, y: Any, x: Any, **options: Any) -> Any:
    """The class with the least of `micd_distances`.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    **options
        As for `micd_distances`.

    Returns
    -------
    label

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.micd_predict([[0], [2], [10], [14]], "aabb", [4])
    'a'
    """
    return least(micd_distances(X, y, x, **options))


def gaussian_predict(X: Any, y: Any, x: Any, **options: Any) -> Any:
    """The class with the least of `gaussian_distances`.

    Parameters
    ----------
    X, y : the training rows and their labels
    x : one query
    **options
        As for `gaussian_distances`.

    Returns
    -------
    label

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.gaussian_predict([[0], [2], [10], [14]], "aabb", [4])
    'a'
    """
    return least(gaussian_distances(X, y, x, **options))
