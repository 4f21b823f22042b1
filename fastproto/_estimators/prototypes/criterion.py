"""What CDW and `PrototypeClassifier` share: the criterion, and the steps that learn the weights."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fastproto._dense.gradient import Pairs
from fastproto._dense.moments import Moments
from fastproto._estimators.prototypes.search import Sides
from fastproto._jit import Array
from fastproto._search.collectors.own_and_other import OTHER, OWN

_SIGNS = np.array([[1.0], [-1.0]])  # The ratio rises with the OWN distance, and falls with OTHER.


class Assessment(NamedTuple):
    criterion: float
    error: float
    pairs: Pairs  # each row with its two prototypes, but for the rows that have no gradient
    slopes: Array  # for each pair, the criterion's derivative in half of its squared distance
    distances: Array  # of the same pairs, as (2, rows)
    is_wrong: Array  # for every row

    @property
    def totals(self) -> Array:
        """The error and the criterion as sums over the rows, rather than means."""
        return len(self.is_wrong) * np.array([self.error, self.criterion])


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
    return Assessment(criterion, error, pairs, slopes, distances.take(rows, axis=1), ~is_right)


SHRINKAGE_TO_START = 0.2  # As a share of the shrinkage towards the other classes.
_LARGEST_LOG_WEIGHT = 20.0  # No weight moves further from its start, so all stay finite.


def feature_scales(moments: Moments) -> tuple[Array, Array]:
    """Each feature's standard deviation and its range. For a constant one, its size."""
    low, high = moments.lows.min(axis=0), moments.highs.max(axis=0)
    size = np.where(np.abs(high) > 1e-100, np.abs(high), 1.0)
    deviations = np.sqrt(moments.overall_variances)
    return np.where(high > low, deviations, size), np.where(high > low, high - low, size)


class Adam:
    """Gives steps of about `rate` in every coordinate, against the gradient."""

    def __init__(self) -> None:
        self._steps = 0
        self._first = self._second = np.zeros(1)

    def step(self, gradient: Array, rate: float) -> Array:
        self._steps += 1
        self._first = 0.9 * self._first + 0.1 * gradient
        self._second = 0.99 * self._second + 0.01 * gradient**2
        size = np.sqrt(self._second / (1 - 0.99**self._steps))
        return -rate * self._first / (1 - 0.9**self._steps) / (size + 1e-12)


def _shrinkage_gradient(log_weights: Array) -> Array:
    """Draws each class's weights to the classes' average, and that, less hard, to the start."""
    shared = log_weights.mean(axis=0)
    return log_weights - shared + SHRINKAGE_TO_START * (shared - shared.mean()) / len(log_weights)


class WeightDescent:
    """Adam's steps in log(start / sigma). `shrinkage` is already over the number of rows."""

    def __init__(self, start: Array, shrinkage: float) -> None:
        self._start = start
        self._shrinkage = shrinkage
        self._adam = Adam()

    def step(self, sigma: Array, by_log_weight: Array, rate: float) -> Array:
        """The next sigma."""
        log_weights = np.log(self._start / sigma)
        gradient = by_log_weight + self._shrinkage * _shrinkage_gradient(log_weights)
        log_weights += self._adam.step(gradient, rate)
        return self._start / np.exp(log_weights.clip(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT))
