"""From class distances to probabilities that always favour the closest class.

A class's log odds against the closest are minus a sum of three measures of how far behind it is.
Each rises with its distance, and their coefficients are positive, so no order of classes changes.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from fastproto._jit import Array

_LEAST_COEFFICIENT = 1e-3
_FURTHEST = 1e6  # In typical gaps. It keeps the sums finite.


def _gaps(distances: Array) -> tuple[Array, Array]:
    """Half of how far each class is behind the closest, and of their magnitudes' sum."""
    halves = distances / 2
    least = halves.min(axis=1, keepdims=True)
    gaps = np.subtract(halves, least, out=np.zeros(halves.shape), where=halves != least)
    return gaps, np.abs(halves) + np.abs(least)


def _measures(distances: Array, unit: float) -> tuple[Array, Array]:
    """(m, C, 3): the gap, its logarithm and the margin. With them, whether it is infinite."""
    gaps, sizes = _gaps(distances)
    is_far = np.isinf(gaps)
    gaps[is_far] = 0
    margins = np.divide(gaps, sizes, out=np.zeros(gaps.shape), where=gaps > 0)
    gaps = np.minimum(gaps, _FURTHEST * unit) / unit
    return np.stack([gaps, np.log1p(gaps), margins], axis=2), is_far


def _log_probabilities(measures: Array, is_far: Array, coefficients: Array) -> Array:
    logits = -np.einsum("mcj,j->mc", measures, coefficients)
    return log_softmax(np.where(is_far, -np.inf, logits), axis=1)


class Calibrator(NamedTuple):
    unit: float  # a typical gap
    coefficients: Array

    @classmethod
    def fit(cls, distances: Array, class_numbers: Array, weights: Array | None) -> "Calibrator":
        """Fit by maximum likelihood. Label smoothing keeps the fit finite on separable data."""
        is_usable = np.isfinite(distances[np.arange(len(distances)), class_numbers])
        distances = distances[is_usable]
        class_numbers = class_numbers[is_usable]
        gaps, _ = _gaps(distances)
        behind = np.where(gaps > 0, gaps, np.inf).min(axis=1)
        if not np.isfinite(behind).any():
            return cls(1.0, np.ones(3))
        unit = float(np.median(behind[np.isfinite(behind)]))
        measures, is_far = _measures(distances, unit)
        # The doubt goes to the runner-up, since a far class would get more than it ever needs.
        doubt = 1 / (len(distances) + 2)
        targets = np.zeros(distances.shape)
        targets[np.arange(len(targets)), class_numbers] = 1 - doubt
        runners_up = np.where(
            np.isfinite(behind), (gaps == behind[:, None]).argmax(axis=1), class_numbers
        )
        targets[np.arange(len(targets)), runners_up] += doubt
        row_weights = np.ones((len(targets), 1))
        if weights is not None:
            row_weights[:, 0] = weights[is_usable] / weights[is_usable].max()
        total = row_weights.sum()

        def loss(coefficients: Array) -> tuple[float, Array]:
            logs = _log_probabilities(measures, is_far, coefficients)
            slopes = np.einsum("mc,mcj->j", row_weights * (targets - np.exp(logs)), measures)
            return -(
                row_weights * targets * np.where(is_far, 0, logs)
            ).sum() / total, slopes / total

        bounds = [(_LEAST_COEFFICIENT, None)] * 3
        return cls(unit, minimize(loss, np.ones(3), jac=True, method="L-BFGS-B", bounds=bounds).x)

    def probabilities(self, distances: Array) -> Array:
        found = np.exp(_log_probabilities(*_measures(distances, self.unit), self.coefficients))
        # Rounding may have made the closest class only level with an earlier one.
        closest = distances.argmin(axis=1)
        rows = np.flatnonzero(found.argmax(axis=1) != closest)
        found[rows, closest[rows]] = np.nextafter(found[rows].max(axis=1), 1)
        return found
