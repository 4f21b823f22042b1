"""The criterion that CDW and `PrototypeClassifier` lower, and its slope in each pair's distance."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fastproto._dense.gradient import Pairs
from fastproto._jit.memory import Array
from fastproto._search.class_stream import OTHER, OWN, Sides

_SIGNS = np.array([[1.0], [-1.0]])  # The ratio rises with the OWN distance, and falls with OTHER.


class Assessment(NamedTuple):
    criterion: float
    error: float
    pairs: Pairs  # each row with its two prototypes, but for the rows that have no gradient
    slopes: Array  # for each pair, the criterion's derivative in half of its squared distance
    distances: Array  # of the same pairs, as (2, rows)


def _losses(ratios: Array, beta: float | None) -> tuple[Array, Array]:
    """Each row's share of the criterion, and its derivative in the log of the ratio."""
    finite = np.isfinite(ratios)
    if beta is None:
        shares = np.where(finite, ratios, 0) / max(1, finite.sum())
        return shares, shares
    losses = expit(beta * (np.minimum(ratios, 1e100) - 1))
    slopes = beta * losses * (1 - losses) * np.where(finite, ratios, 0)
    return losses / len(ratios), slopes / len(ratios)


def assess(
    found: Sides,
    class_numbers: Array,
    prototype_classes: Array,
    beta: float | None,
    *,
    own: Array | None = None,
    weights: Array | float = 1.0,
) -> Assessment:
    """The means over some rows, each times its weight. `beta=None` is the ratio criterion.

    `own` stands in for the distances to the rows' own classes, if those are multiples of the ones
    that were found.
    """
    distances, indices = found
    own, other = distances[OWN] if own is None else own, distances[OTHER]
    classes = prototype_classes.take(indices, mode="clip").astype(np.int64, copy=False)
    is_right = (own < other) | ((own == other) & (class_numbers < classes[OTHER]))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        losses, by_log_ratio = _losses(np.where(own == other, 1.0, own / other), beta)
        slopes = weights * by_log_ratio * _SIGNS / distances**2
    # Where either distance is zero or infinite, no weight changes the ratio.
    rows = np.flatnonzero((by_log_ratio > 0) & (np.abs(slopes) < 1e100).all(axis=0))
    fields = (each.take(rows, axis=1).ravel() for each in (indices, classes, slopes))
    indices, classes, slopes = fields
    pairs = Pairs(np.concatenate([rows, rows]), indices, classes)
    criterion, error = (weights * losses).sum(), (weights * ~is_right).mean()
    return Assessment(criterion, error, pairs, slopes, distances.take(rows, axis=1))
