"""Outlier factors, densities, imputation, NCA's objective and k-centres, in plain Python."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fastproto.reference.distances import distance, nearest

Rows = Sequence[Sequence[float]]

# The logarithm of each kernel, as a function of the distance over the bandwidth.
_LOG_KERNELS: dict[str, Callable[[float], float]] = {
    "gaussian": lambda u: -u * u / 2,
    "exponential": lambda u: -u,
    "tophat": lambda u: 0.0 if u < 1 else -math.inf,
    "epanechnikov": lambda u: math.log(1 - u * u) if u < 1 else -math.inf,
    "linear": lambda u: math.log(1 - u) if u < 1 else -math.inf,
    "cosine": lambda u: math.log(math.cos(math.pi / 2 * u)) if u < 1 else -math.inf,
}


def _log_of_sum(logs: Sequence[float]) -> float:
    if (top := max(logs)) == -math.inf:
        return top
    return top + math.log(math.fsum(math.exp(each - top) for each in logs))


def outlier_factors(rows: Rows, k: int, queries: Rows | None = None, **metric: Any) -> list[float]:
    """The local outlier factor of each query or, without queries, of each row among the others.

    Parameters
    ----------
    rows : sequence of rows
    k : int
    queries : sequence of rows, optional
    **metric
        As for `distance`.

    Returns
    -------
    list of floats

    Examples
    --------
    >>> from fastproto.reference import outlier_factors
    >>> [round(each, 6) for each in outlier_factors([[0], [1], [5]], 1)]
    [1.0, 1.0, 4.0]
    """
    own = list(zip(*nearest(None, rows, k, **metric), strict=True))

    def density(distances: list[float], indices: list[int]) -> float:
        reaches = [max(gap, own[at][0][-1]) for gap, at in zip(distances, indices, strict=True)]
        return 1 / (math.fsum(reaches) / k + 1e-10)

    asked = own if queries is None else zip(*nearest(queries, rows, k, **metric), strict=True)
    return [
        math.fsum(density(*own[at]) for at in indices) / k / density(distances, indices)
        for distances, indices in asked
    ]


def log_kernel_sums(
    queries: Rows,
    rows: Rows,
    bandwidth: float,
    kernel: str = "gaussian",
    weights: Sequence[float] | None = None,
    **metric: Any,
) -> list[float]:
    """The logarithm of each query's weighted sum of kernels, each of which is 1 at its centre.

    Parameters
    ----------
    queries, rows : sequences of rows
    bandwidth : float
    kernel : str
    weights : sequence of floats, optional
    **metric
        As for `distance`.

    Returns
    -------
    list of floats

    Examples
    --------
    >>> from fastproto.reference import log_kernel_sums
    >>> log_kernel_sums([[3]], [[0]], 1)
    [-4.5]
    """
    pairs = list(zip(rows, [1] * len(rows) if weights is None else weights, strict=True))
    log_kernel = _LOG_KERNELS[kernel]
    return [
        _log_of_sum(
            [math.log(w) + log_kernel(distance(x, z, **metric) / bandwidth) for z, w in pairs if w]
        )
        for x in queries
    ]


def imputed(queries: Rows, rows: Rows, k: int, by_distance: bool = False) -> list[list[float]]:
    """Each NaN replaced by the mean of the k nearest rows that have that feature.

    Parameters
    ----------
    queries, rows : sequences of rows
        Every feature must have a value in some row.
    k : int
    by_distance : bool, default=False
        Whether the mean is weighted by 1 / distance.

    Returns
    -------
    list of lists

    Examples
    --------
    >>> from fastproto.reference import imputed
    >>> imputed([[1, float("nan")]], [[0, 10], [2, 20], [9, 90]], 2)
    [[1, 15.0]]
    """

    def fill(x: Sequence[float], at: int) -> float:
        donors = [(distance(x, z, "nan_euclidean"), z[at]) for z in rows if z[at] == z[at]]
        near = [each for each in sorted(donors, key=lambda each: each[0])[:k] if each[0] < math.inf]
        if not near:
            return math.fsum(value for _, value in donors) / len(donors)
        weights = [
            1.0 if not by_distance else 1 / gap if near[0][0] else float(gap == 0)
            for gap, _ in near
        ]
        total = math.fsum(w * value for w, (_, value) in zip(weights, near, strict=True))
        return total / math.fsum(weights)

    return [[cell if cell == cell else fill(x, at) for at, cell in enumerate(x)] for x in queries]


def nca_objective(rows: Rows, labels: Sequence[Any]) -> float:
    """The expected number of rows that pick a neighbour of their own class.

    A row picks each other row with odds of exp(-squared distance).

    Parameters
    ----------
    rows : sequence of rows
        Already mapped.
    labels : sequence

    Returns
    -------
    float

    Examples
    --------
    >>> from fastproto.reference import nca_objective
    >>> nca_objective([[0], [1], [100]], ["a", "a", "b"])
    2.0
    """
    chances = []
    for i, x in enumerate(rows):
        logs = {j: -distance(x, z, "sqeuclidean") for j, z in enumerate(rows) if j != i}
        total = _log_of_sum([*logs.values()])
        chances += [math.exp(each - total) for j, each in logs.items() if labels[j] == labels[i]]
    return math.fsum(chances)


def k_centers(rows: Rows, n: int, first: int = 0, **metric: Any) -> list[int]:
    """Indices of n rows, each the furthest from those before it. Ties go to the lower index.

    Parameters
    ----------
    rows : sequence of rows
    n : int
    first : int, default=0
    **metric
        As for `distance`.

    Returns
    -------
    list of ints

    Examples
    --------
    >>> from fastproto.reference import k_centers
    >>> k_centers([[0], [1], [4], [10]], 3)
    [0, 3, 2]
    """
    chosen = [first]
    gaps = dict.fromkeys(range(len(rows)), math.inf)
    while len(chosen) < n:
        del gaps[chosen[-1]]
        for at, gap in gaps.items():
            gaps[at] = min(gap, distance(rows[at], rows[chosen[-1]], **metric))
        chosen.append(max(gaps, key=gaps.__getitem__))
    return chosen
