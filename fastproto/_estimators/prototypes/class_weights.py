"""Where class-dependent weights start, and the steps by which they are learned."""

import numpy as np

from fastproto._dense.moments import Moments
from fastproto._jit.memory import Array

_SHRINKAGE_TO_START = 0.2  # As a share of the shrinkage towards the other classes.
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
    return log_weights - shared + _SHRINKAGE_TO_START * (shared - shared.mean()) / len(log_weights)


class WeightDescent:
    """Adam's steps in log(start / sigma). `shrinkage` is already over the number of rows."""

    def __init__(self, start: Array, shrinkage: float) -> None:
        self._start, self._shrinkage, self._adam = start, shrinkage, Adam()

    def step(self, sigma: Array, by_log_weight: Array, rate: float) -> Array:
        """The next sigma."""
        log_weights = np.log(self._start / sigma)
        gradient = by_log_weight + self._shrinkage * _shrinkage_gradient(log_weights)
        log_weights += self._adam.step(gradient, rate)
        return self._start / np.exp(log_weights.clip(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT))
