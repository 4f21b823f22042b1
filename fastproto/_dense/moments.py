"""Per-class weights, means and scatter, which can be merged between chunks.

Rows are measured from an anchor, the first row of their class, and scatter from each chunk's own
mean. So a large offset cancels before anything is squared, and a constant feature gives exactly 0.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.memory import Array

# How much detail moments have: no scatter, its diagonal, or all of it.
MEANS, DIAGONAL, FULL = range(3)


class Moments(NamedTuple):
    weights: Any  # (C,)
    anchors: Any  # (C, d)
    totals: Any  # (C, d): the weighted sum of row - anchor
    scatter: Any  # (C, 0), (C, d) or (C, d, d): the weighted sum of squares about the mean

    @property
    def sums(self) -> Array:
        return self.anchors * self.weights[:, None] + self.totals

    @property
    def means(self) -> Array:
        """Correctly rounded for integer data, so that ties there stay ties."""
        return np.where(self.totals == 0, self.anchors, self.sums / _divisor(self.weights, 2))

    @property
    def shifts(self) -> Array:
        """mean - anchor, without the rounding of the mean."""
        return self.totals / _divisor(self.weights, 2)

    @property
    def covariances(self) -> Array:
        return self.scatter / _divisor(self.weights, self.scatter.ndim)

    @property
    def overall_variances(self) -> Array:
        """(d,), of all classes together. A feature that never varies gets exactly 0."""
        shares = (self.weights / self.weights.sum())[:, None]
        offsets = (self.anchors - self.anchors[shares.argmax()] + self.shifts) * (shares > 0)
        gaps = (offsets - (shares * offsets).sum(axis=0)) * (shares > 0)
        within = self.covariances if self.scatter.ndim == 2 else self.covariances.diagonal(0, 1, 2)
        with np.errstate(over="ignore"):
            variances = (shares * (within + gaps**2)).sum(axis=0)
        if not np.isfinite(variances).all() or (variances[offsets.any(axis=0)] < 1e-290).any():
            raise ValueError("A feature's variance is outside float64's range. Rescale the data.")
        return variances

    def placed(self, class_numbers: Array, n_classes: int) -> Moments:
        """These classes under new numbers among `n_classes`, of which the others are empty."""
        fields = [np.zeros((n_classes, *field.shape[1:])) for field in self]
        for wide, field in zip(fields, self, strict=True):
            wide[class_numbers] = field
        return Moments(*fields)

    def merged(self, other: Moments) -> Moments:
        """The moments of both sets of rows together, by the formula in docs/maths.md."""
        weights = self.weights + other.weights
        anchors = np.where(self.weights[:, None] > 0, self.anchors, other.anchors)
        apart = other.anchors - anchors
        totals = self.totals + (other.totals + other.weights[:, None] * apart)
        share = self.weights * (other.weights / _divisor(weights, 1))
        with np.errstate(over="ignore", invalid="ignore"):
            gap = (apart + (other.shifts - self.shifts)) * np.sqrt(share)[:, None]
            scatter = self.scatter + other.scatter
            if scatter.size:
                scatter += gap**2 if scatter.ndim == 2 else gap[:, :, None] * gap[:, None, :]
        return refuse_infinite(Moments(weights, anchors, totals, scatter))


def _divisor(weights: Array, dimensions: int) -> Array:
    """The weights, shaped to divide each class's array, with 1 for an empty class."""
    return np.where(weights > 0, weights, 1.0).reshape(-1, *[1] * (dimensions - 1))


def refuse_infinite(moments: Moments) -> Moments:
    if not all(np.isfinite(field).all() for field in moments):
        raise ValueError("The data's sums or squares are too large for float64. Rescale the data.")
    return moments
