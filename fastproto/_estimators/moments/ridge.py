"""How much `regularization="auto"` adds to a feature's variance, where it adds any.

It is worked out for each feature alone, from the spread *within* classes. So it is free of units,
and its two main terms do not grow with the distance between classes. docs/maths.md has the formula.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastproto._dense.moments import Moments
from fastproto._jit.memory import Array


class Amounts(NamedTuple):
    of_variance: float  # The share of the typical within-class variance that every feature gets.
    of_range: float  # The share of the squared range that a nearly constant feature gets too.


# bench/regularization.py chooses these, by cross-validation on training sets.
AUTO = Amounts(0.3, 0.05)
# A feature is nearly constant in a class if its variance there is under both of these shares: of
# the pooled variance, and of its squared range in that class. Then rare values make up its spread.
_SHARE_OF_POOLED, _SHARE_OF_SQUARED_RANGE = 1 / 5, 1 / 100
# Keeps a covariance clear of singular: a share of the squared range within a class or, if the
# feature is constant in each, of its squared range overall.
_FLOOR_WITHIN, _FLOOR_OVERALL = 1e-6, 1e-9
# Two classes are separated in a feature if their means are over this many times the sum of their
# deviations apart. The ridge is then at most the given share of that gap's square.
_SEPARATION, _SHARE_OF_SQUARED_GAP = 2.0, 1 / 16
# Moments hold weights, not counts. But a variance as low as this share of the squared range proves
# that a class has at least five rows.
_SHARE_WITH_MANY_ROWS = 1 / 10
# A redundant feature gets this share of the ridge: enough to factorise, and too little to matter.
_REDUNDANT_SHARE = 1e-6
_LEAST_SHARE_OF_SQUARED_RANGE = 1e-11  # Less would be lost in the rounding of the widest class.


def _all_but_each(rows: Array, merge: np.ufunc, nothing: float) -> Array:
    """For each row, the reduction of all the other rows. It goes pairwise, and never subtracts."""
    others = np.full(rows.shape, nothing)
    if len(rows) > 1:
        half = len(rows) // 2
        firsts, seconds = rows[:half], rows[half : 2 * half]
        outside = _all_but_each(
            np.vstack([merge(firsts, seconds), rows[2 * half :]]), merge, nothing
        )
        merge(outside[:half], seconds, out=others[:half])
        merge(outside[:half], firsts, out=others[half : 2 * half])
        others[2 * half :] = outside[half:]
    return others


class Spread(NamedTuple):
    """What the ridge depends on, for some classes together. The last axis is the features'."""

    weight: Any
    scatter: Any  # Each variance times its class's weight.
    varying_weight: Any  # The same two over the classes in which the feature varies,
    weighted_log_variance: Any  # but of the variance's logarithm.
    least_variance_where_peaked: Any  # Among classes where it is small beside the squared range.
    widest_range: Any  # within a class
    low: Any
    high: Any

    @classmethod
    def of_each_class(cls, moments: Moments) -> Spread:
        variances, weights = moments.variances, moments.weights[:, None]
        ranges = np.where(weights > 0, moments.highs - moments.lows, 0.0)
        varies = (variances > 0) & (weights > 0)
        # A class with no spread at all, such as a single row, says nothing about any feature.
        has_spread = ranges.any(axis=1, keepdims=True)
        is_peaked = has_spread & (variances <= _SHARE_OF_SQUARED_RANGE * ranges**2)
        return cls(
            weight=np.broadcast_to(weights, ranges.shape),
            scatter=weights * variances,
            varying_weight=weights * varies,
            weighted_log_variance=weights * np.log(np.where(varies, variances, 1.0)),
            least_variance_where_peaked=np.where(is_peaked, variances, np.inf),
            widest_range=ranges,
            low=moments.lows,
            high=moments.highs,
        )

    def of_all(self) -> Spread:
        return Spread(
            *(merge.reduce(field) for field, (merge, _) in zip(self, _MERGES, strict=True))
        )

    def of_all_but_each(self) -> Spread:
        """For each class, the other classes together. Nothing is subtracted, so zeros are exact."""
        fields = zip(self, _MERGES, strict=True)
        return Spread(*(_all_but_each(field, *how) for field, how in fields))

    def merged(self, other: Spread) -> Spread:
        fields = zip(self, other, _MERGES, strict=True)
        return Spread(*(merge(mine, theirs) for mine, theirs, (merge, _) in fields))

    def uncapped_ridge(self, amounts: Amounts = AUTO) -> Array:
        # A geometric mean, so that one wide class cannot blur the narrow ones into each other.
        has_variance = self.varying_weight > 0
        typical = np.exp(
            self.weighted_log_variance / np.where(has_variance, self.varying_weight, 1.0)
        )
        is_nearly_constant = (
            self.least_variance_where_peaked < _SHARE_OF_POOLED * self.scatter / self.weight
        )
        range_share = np.where(is_nearly_constant, amounts.of_range, _FLOOR_WITHIN)
        ridge = amounts.of_variance * typical + range_share * self.widest_range**2
        return np.where(has_variance, ridge, _FLOOR_OVERALL * (self.high - self.low) ** 2)

    def ridge(self, cap: Array, amounts: Amounts = AUTO) -> Array:
        return np.maximum(np.minimum(self.uncapped_ridge(amounts), cap), self._least_ridge())

    def ridge_if_redundant(self, cap: Array) -> Array:
        small = _REDUNDANT_SHARE * self.ridge(cap, AUTO._replace(of_range=0.0))
        return np.maximum(small, self._least_ridge())

    def _least_ridge(self) -> Array:
        return _LEAST_SHARE_OF_SQUARED_RANGE * self.widest_range**2


def ridge_cap(moments: Moments) -> Array:
    """(d,): the most that each feature can be given, and still tell apart the classes that it does.

    Classes of very few rows do not count, since they are often separated by chance.
    """
    ranges = np.where(moments.weights[:, None] > 0, moments.highs - moments.lows, 0.0)
    is_counted = ((ranges > 0) & (moments.variances <= _SHARE_WITH_MANY_ROWS * ranges**2)).any(
        axis=1
    )
    means = moments.mean_offsets[is_counted]
    reaches = _SEPARATION * np.sqrt(moments.variances[is_counted])
    lows, highs = means - reaches, means + reaches
    gaps = np.full(moments.width, np.inf)
    for j in np.flatnonzero(lows.max(axis=0, initial=-np.inf) > highs.min(axis=0, initial=np.inf)):
        order = np.argsort(lows[:, j])
        # For each class, the least mean among the classes that lie wholly above it.
        least_means = np.append(np.minimum.accumulate(means[order[::-1], j])[::-1], np.inf)
        above = np.searchsorted(lows[order, j], highs[:, j], "right")
        gaps[j] = (least_means[above] - means[:, j]).min()
    return _SHARE_OF_SQUARED_GAP * gaps**2


# How each of `Spread`'s fields combines, and its value for no classes.
_MERGES = (
    *[(np.add, 0.0)] * 4,
    (np.minimum, np.inf),
    (np.maximum, 0.0),
    (np.minimum, np.inf),
    (np.maximum, -np.inf),
)
