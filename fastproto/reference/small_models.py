"""Learning a few prototypes, and choosing rows to keep."""

import math
from typing import Any

from fastproto.reference.distances import Matrix, distance, floats, minus
from fastproto.reference.rules import knn_predict, leave_one_out, mean


def _nearest(prototypes: Any, labels: Any, sigma: Any, x: Any, classes: Any) -> tuple[float, int]:
    """The distance and the index of the nearest prototype of these classes."""
    found = (
        (math.hypot(*(e / s for e, s in zip(minus(x, u), sigma[c], strict=True))), c, j)
        for j, (u, c) in enumerate(zip(prototypes, labels, strict=True))
        if c in classes
    )
    d, _, j = min(found)
    return d, j


def k_means_round(X: Any, y: Any, centres: Any, labels: Any, sigma: Any) -> Matrix:
    """Each centre moves to the mean of the rows of its class that are nearest to it, if any are.

    Parameters
    ----------
    X, y : the training rows and their labels
    centres, labels : the centres and their labels
    sigma : mapping
        From each class to its row of scales.

    Returns
    -------
    list of rows

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.k_means_round([[0], [2], [9]], "aaa", [[0], [7]], "aa", {"a": [1]})
    [[1.0], [9.0]]
    """
    owners = [_nearest(centres, labels, sigma, x, [c])[1] for x, c in zip(X, y, strict=True)]
    return [
        mean([x for x, owner in zip(X, owners, strict=True) if owner == j] or [centre])
        for j, centre in enumerate(centres)
    ]


def prototype_step(
    X: Any, y: Any, prototypes: Any, labels: Any, sigma: Any, beta: float, rate: float
) -> Matrix:
    """The prototypes after one of `PrototypeClassifier`'s steps, on a batch of rows.

    Parameters
    ----------
    X, y : the batch's rows and their labels
    prototypes, labels : the prototypes and their labels
    sigma : mapping
        From each class to its row of scales.
    beta, rate : float

    Returns
    -------
    list of rows

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.prototype_step([[5]], "a", [[0], [10]], "ab", {"a": [1], "b": [1]}, 10, 1)
    [[2.5], [12.5]]
    """
    pulls: list[list[tuple[float, Any]]] = [[] for _ in prototypes]
    for x, c in zip(X, y, strict=True):
        own, friend = _nearest(prototypes, labels, sigma, x, [c])
        other, rival = _nearest(prototypes, labels, sigma, x, set(labels) - {c})
        if own and other:
            loss = 1 / (1 + math.exp(beta * (1 - own / other)))
            pulls[friend].append((4 * rate * loss * (1 - loss), x))
            pulls[rival].append((-4 * rate * loss * (1 - loss) * (own / other) ** 2, x))
    return [
        [
            cell + math.fsum(a * (x[j] - cell) for a, x in own) / (1 + sum(abs(a) for a, _ in own))
            for j, cell in enumerate(u)
        ]
        for u, own in zip(floats(prototypes), pulls, strict=True)
    ]


def condense(X: Any, y: Any, **params: Any) -> list[int]:
    """In rounds: of the wrong rows that share a class and a nearest rival, keep the middle one.

    Parameters
    ----------
    X, y : the rows and their labels
    **params
        `metric` and its parameters.

    Returns
    -------
    list of indices

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.condense([[0], [1], [2], [10], [11], [12]], "aaabbb")
    [1, 4]
    """
    kept: list[int] = []
    while True:
        cells: dict[Any, list[tuple[float, int]]] = {}
        for i, x in enumerate(X):
            found = [(distance(x, X[j], **params), j) for j in kept]
            own, _ = min((each for each in found if y[each[1]] == y[i]), default=(math.inf, -1))
            other, rival = min((e for e in found if y[e[1]] != y[i]), default=(math.inf, -1))
            if not kept or (own >= other and own > distance(x, x, **params)):
                cells.setdefault((y[i], rival), []).append((other, i))
        if not cells:
            return sorted(kept)
        kept += [sorted(cell)[(len(cell) - 1) // 2][1] for cell in cells.values()]


def edit(X: Any, y: Any, k: int = 3, **params: Any) -> list[int]:
    """The rows that the vote of their k nearest others gets right.

    Parameters
    ----------
    X, y : the rows and their labels
    k : int, default=3
    **params
        `metric` and its parameters.

    Returns
    -------
    list of indices

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.edit([[0], [1], [2], [3], [10], [11], [12]], "abaabbb")
    [0, 2, 3, 4, 5, 6]
    """
    votes = leave_one_out(knn_predict, X, y, n_neighbors=k, **params)
    return [i for i, vote in enumerate(votes) if vote == y[i]]
