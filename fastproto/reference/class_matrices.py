"""A weight matrix for each class. `W` maps each class to its matrix, which is a list of rows."""

import math
from typing import Any

from fastproto.reference.distances import dot, minus
from fastproto.reference.rules import by_class


def _length(matrix: Any, e: Any) -> float:
    return math.hypot(*(dot(map(float, row), e) for row in matrix))


def matrix_distances(prototypes: Any, labels: Any, W: Any, x: Any) -> dict[Any, float]:
    """For each class, the distance to its nearest prototype under its own matrix.

    Parameters
    ----------
    prototypes, labels : the prototypes and their labels
    W : mapping
        From each class to its matrix.
    x : one query

    Returns
    -------
    dict
        From each class, in sorted order, to its distance.

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.matrix_distances([[0, 0], [9, 9]], "ab", {"a": [[1, 1]], "b": [[1, -1]]}, [2, 1])
    {'a': 3.0, 'b': 1.0}
    """
    return {
        c: min(_length(W[c], minus(x, u)) for u in rows)
        for c, rows in by_class(prototypes, labels).items()
    }


def matrix_criterion(X: Any, y: Any, prototypes: Any, labels: Any, W: Any, beta: float) -> float:
    """CDW's sigmoid criterion under these matrices, which `PrototypeClassifier` lowers.

    Parameters
    ----------
    X, y : the rows and their labels
    prototypes, labels : the prototypes and their labels
    W : mapping
        From each class to its matrix.
    beta : float
        The sigmoid's slope.

    Returns
    -------
    float

    Examples
    --------
    >>> from fastproto import reference
    >>> reference.matrix_criterion([[5]], "a", [[0], [10]], "ab", {"a": [[1]], "b": [[1]]}, 8)
    0.5
    """
    losses = []
    for x, c in zip(X, y, strict=True):
        distances = matrix_distances(prototypes, labels, W, x)
        own = distances.pop(c)
        losses.append(1 / (1 + math.exp(beta * (1 - own / min(distances.values())))))
    return math.fsum(losses) / len(losses)
