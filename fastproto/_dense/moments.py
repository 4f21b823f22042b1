"""Per-class weights, means and scatter, which can be merged between chunks.

Rows are measured from an anchor, the first row of their class, and scatter from each chunk's own
mean. So a large offset cancels before anything is squared, and a constant feature gives exactly 0.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastproto._jit import Array
from fastproto._jit.compiling import ArrayField

# How much detail moments have: no scatter, its diagonal, all of it, or its sum over the classes.
MEANS, DIAGONAL, FULL, POOLED = range(4)


class Moments(NamedTuple):
    """A saved model keeps these fields, in this order. Format 1 has the first four."""

    weights: Array  # (C,)
    anchors: Array  # (C, d)
    totals: Array  # (C, d): the weighted sum of row - anchor
    # The weighted sum of squares about the mean: (C, 0), (C, d), (C, d, d) or, pooled, (1, d, d).
    scatter: Array
    lows: ArrayField = (
        None  # (C, d): each feature's least value, if there is scatter; inf with no rows
    )
    highs: ArrayField = None
    is_pooled: bool = False

    @property
    def detail(self) -> int:
        if self.scatter.ndim == 3:
            return POOLED if self.is_pooled else FULL
        return DIAGONAL if self.scatter.size else MEANS

    @property
    def width(self) -> int:
        return self.totals.shape[1]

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
    def mean_offsets(self) -> Array:
        """The means, about the heaviest class's anchor, so that a common offset rounds nothing."""
        return self.anchors - self.anchors[self.weights.argmax()] + self.shifts

    @property
    def scatter_weights(self) -> Array:
        """The weight of the rows behind each entry of `scatter`."""
        return self.weights.sum(keepdims=True) if self.is_pooled else self.weights

    @property
    def covariances(self) -> Array:
        """The covariances, in the shape of `scatter`."""
        return self.scatter / _divisor(self.scatter_weights, self.scatter.ndim)

    @property
    def variances(self) -> Array:
        """(C, d) variances. If the scatter is pooled, each class has the pooled ones."""
        squares = self.scatter if self.scatter.ndim == 2 else self.scatter.diagonal(0, 1, 2)
        return np.broadcast_to(squares / _divisor(self.scatter_weights, 2), self.totals.shape)

    @property
    def overall_variances(self) -> Array:
        """(d,) variances over all classes. A feature that never varies gets exactly 0."""
        shares = (self.weights / self.weights.sum())[:, None]
        offsets = self.mean_offsets * (shares > 0)
        gaps = (offsets - (shares * offsets).sum(axis=0)) * (shares > 0)
        with np.errstate(over="ignore"):
            variances = (shares * (self.variances + gaps**2)).sum(axis=0)
        if not np.isfinite(variances).all() or (variances[offsets.any(axis=0)] < 1e-290).any():
            raise ValueError("A feature's variance is outside float64's range. Rescale the data.")
        return variances

    def pooled(self) -> Moments:
        """Sum the scatter of FULL or POOLED moments over the classes."""
        return self._replace(scatter=self.scatter.sum(axis=0, keepdims=True), is_pooled=True)

    def placed(self, class_numbers: Array, n_classes: int) -> Moments:
        """These classes under new numbers among `n_classes`, of which the others are empty."""

        def place(field: Array | None, empty: float = 0.0) -> ArrayField:
            if field is None:
                return None
            wide = np.full((n_classes, *field.shape[1:]), empty)
            wide[class_numbers] = field
            return wide

        return Moments(
            weights=place(self.weights),
            anchors=place(self.anchors),
            totals=place(self.totals),
            scatter=self.scatter if self.is_pooled else place(self.scatter),
            lows=place(self.lows, np.inf),
            highs=place(self.highs, -np.inf),
            is_pooled=self.is_pooled,
        )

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
            if self.detail == DIAGONAL:
                scatter += gap**2
            elif self.detail == FULL:
                scatter += gap[:, :, None] * gap[:, None, :]
            elif self.detail == POOLED:
                scatter += gap.T @ gap
        lows = highs = None
        if self.lows is not None and other.lows is not None:
            lows, highs = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        merged = Moments(weights, anchors, totals, scatter, lows, highs, self.is_pooled)
        return refuse_infinite(merged)


def _divisor(weights: Array, dimensions: int) -> Array:
    """The weights, shaped to divide each class's array, with 1 for an empty class."""
    return np.where(weights > 0, weights, 1.0).reshape(-1, *[1] * (dimensions - 1))


def refuse_infinite(moments: Moments) -> Moments:
    sums = moments.weights, moments.anchors, moments.totals, moments.scatter
    if not all(np.isfinite(field).all() for field in sums):
        raise ValueError("The data's sums or squares are too large for float64. Rescale the data.")
    return moments
