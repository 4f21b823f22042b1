"""Class-dependent weights. `sigma` maps each class to its row of scales."""

import math
from typing import Any

from fastproto.reference.distances import minus
from fastproto.reference.rules import by_class, least, mean


def cdw_distances(prototypes: Any, labels: Any, sigma: Any, x: Any) -> dict[Any, float]:
    """For each class, the distance to its nearest prototype under its own weights.

    Parameters
    ----------
    prototypes, labels : the prototypes and their labels
    sigma : mapping
        From each class to its row of scales.
    x : one query

    Returns
    -------
    dict
        From each class, in sorted order, to its distance.

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.cdw_distances([[0], [10]], "ab", {"a": [1], "b": [2]}, [4])
    {'a': 4.0, 'b': 3.0}
    """
    return {
        c: min(math.hypot(*(e / s for e, s in zip(minus(x, u), sigma[c], strict=True))) for u in us)
        for c, us in by_class(prototypes, labels).items()
    }


def _left_out(X: Any, y: Any, sigma: Any, prototypes: Any) -> list[dict[Any, float]]:
    """`prototypes` is "all", "mean", or fixed (rows, labels) that no sample is taken out of."""
    X = list(X)
    y = list(y)
    found = []
    for i, x in enumerate(X):
        rest: Any = X[:i] + X[i + 1 :], y[:i] + y[i + 1 :]
        if not isinstance(prototypes, str):
            rest = prototypes
        elif prototypes == "mean":
            rest = [mean(rows) for rows in by_class(*rest).values()], list(by_class(*rest))
        found.append(cdw_distances(rest[0], rest[1], sigma, x))
    return found


def cdw_error(X: Any, y: Any, sigma: Any, prototypes: Any = "all") -> float:
    """CDW's leave-one-out error.

    Parameters
    ----------
    X, y : the training rows and their labels
    sigma : mapping
        From each class to its row of scales.
    prototypes : "all", "mean" or (rows, labels), default="all"
        Fixed prototypes stay as they are when a row is left out.

    Returns
    -------
    float

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.cdw_error([[0], [4], [6], [7]], "aabb", {"a": [1], "b": [1]})
    0.25
    """
    found = _left_out(X, y, sigma, prototypes)
    return sum(least(distances) != c for distances, c in zip(found, y, strict=True)) / len(y)


def cdw_criterion(
    X: Any,
    y: Any,
    sigma: Any,
    prototypes: Any = "all",
    criterion: str = "sigmoid",
    beta: float = 10,
) -> float:
    """The criterion that CDW lowers.

    Parameters
    ----------
    X, y : the training rows and their labels
    sigma : mapping
        From each class to its row of scales.
    prototypes : "all", "mean" or (rows, labels), default="all"
        Fixed prototypes stay as they are when a row is left out.
    criterion : {"sigmoid", "ratio"}, default="sigmoid"
    beta : float, default=10

    Returns
    -------
    float

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.cdw_criterion([[0], [1], [1], [0]], "aabb", {"a": [1], "b": [1]})
    1.0
    """
    ratios = []
    for distances, c in zip(_left_out(X, y, sigma, prototypes), y, strict=True):
        own, other = distances.pop(c, math.inf), min(distances.values())
        ratios.append(1.0 if own == other else own / other if other else math.inf)
    if criterion == "sigmoid":
        return math.fsum(1 / (1 + math.exp(beta * (1 - r))) for r in ratios) / len(ratios)
    finite = [r for r in ratios if r < math.inf]
    return math.fsum(finite) / max(1, len(finite))
