"""The ridge that `regularization="auto"` adds to a covariance. docs/maths.md has the rule.

Its size is worked out for each feature alone, from the spread *within* classes, so it is free of
units. Only the features that take part in a singular covariance's null space get it, and if such
classes hold little of the weight, the other classes get none. So a redundant column or a tiny class
blurs nothing else.

Real refits of a diagonal model under `regularization="auto"`, for many rows at once.

Leaving out a row can make its class singular, as it does for every class of two rows. The refit
then has a ridge that depends on which row is gone.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastproto._dense.downdate import DiagonalModels, refitted_scores
from fastproto._dense.linalg import rank_tolerance, spectrum
from fastproto._dense.moments import DIAGONAL, Moments
from fastproto._jit import Array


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
_SEPARATION = 2.0
_SHARE_OF_SQUARED_GAP = 1 / 16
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

    weight: Array
    scatter: Array  # Each variance times its class's weight.
    varying_weight: Array  # The same two over the classes in which the feature varies,
    weighted_log_variance: Array  # but of the variance's logarithm.
    least_variance_where_peaked: Array  # Among classes where it is small beside the squared range.
    widest_range: Array  # within a class
    low: Array
    high: Array

    @classmethod
    def of_each_class(cls, moments: Moments) -> Spread:
        variances = moments.variances
        weights = moments.weights[:, None]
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


# If the directions that a covariance lacks, times its width, are so many, then its other directions
# are badly estimated too, as with pixels. Every feature of that class gets the ridge.
_MANY_MISSING_ENTRIES = 256
# If the classes that need a feature's ridge hold this share of the weight, all classes get it.
# Without this rule, the ridge would dominate the differences between their log-determinants.
COMMON_SHARE = 1 / 5
_LEAST_LEVERAGE = 1e-7


def is_badly_estimated(n_missing: Array, width: Array | int) -> Array:
    """Whether covariances that lack so many directions count as badly estimated."""
    return n_missing * width >= _MANY_MISSING_ENTRIES


def _null_leverages(covariance: Array, units: Array) -> Array:
    """Each feature's part in the directions that a covariance lacks. They sum to their number."""
    parts = spectrum(covariance)
    null = parts.vectors[:, parts.values < rank_tolerance(len(units))]
    in_units = null * (units / np.where(parts.units > 0, parts.units, units))[:, None]
    return np.square(np.linalg.qr(in_units)[0]).sum(axis=1) if null.size else np.zeros(len(units))


def _reference_covariance(moments: Moments, varying: Array) -> tuple[Array, Array]:
    """A covariance that lacks only the directions of redundant features, and each feature's unit.

    It is the pooled one or, for a pooled model, one with the same null space as that of all rows.
    """
    pooled = moments.pooled().covariances[0][np.ix_(varying, varying)]
    overall = moments.overall_variances[varying]
    units = np.sqrt(np.where(pooled.diagonal() > 0, pooled.diagonal(), overall))
    if not moments.is_pooled:
        return pooled, units
    offsets = moments.mean_offsets[moments.weights > 0][:, varying]
    gaps = offsets - offsets[0]
    # Scale down large gaps, so that their rounding does not swamp the other directions.
    gaps /= np.maximum(1, np.abs(gaps / units).max(axis=1, keepdims=True))
    return pooled + gaps.T @ gaps, units


def _features_in_need(moments: Moments, varying: Array, singular: Array) -> tuple[Array, Array]:
    """Whether each covariance needs a ridge on each varying feature, and which are redundant."""
    shares = moments.scatter_weights / moments.weights.sum()
    width = len(varying)
    needs = np.zeros((len(shares), width), bool)
    needs[singular] = moments.variances[singular][:, varying] == 0
    is_bad = is_badly_estimated(needs.sum(axis=1), width)
    is_redundant = np.zeros(width, bool)
    # Constant features often settle the matter, which saves the eigenvectors of wide matrices.
    if moments.detail != DIAGONAL and shares[is_bad].sum() < COMMON_SHARE:
        reference, units = _reference_covariance(moments, varying)
        redundancy = _null_leverages(reference, units)
        is_redundant = redundancy > _LEAST_LEVERAGE
        for number in singular[~is_bad[singular]]:
            scatter = moments.scatter[number][np.ix_(varying, varying)]
            own = _null_leverages(scatter, units) - redundancy
            needs[number] |= own > _LEAST_LEVERAGE
            is_bad[number] = is_badly_estimated(own.sum().round(), width)
    needs |= is_bad[:, None]
    return needs | (shares @ needs >= COMMON_SHARE), is_redundant


def auto_ridges(
    moments: Moments, varying: Array, singular: Array, amounts: Amounts = AUTO
) -> Array:
    """What is added to the diagonal of each covariance, of which those numbered are `singular`."""
    needs, is_redundant = _features_in_need(moments, varying, singular)
    spread = Spread.of_each_class(moments).of_all()
    cap = ridge_cap(moments)
    ridge, small = spread.ridge(cap, amounts)[varying], spread.ridge_if_redundant(cap)[varying]
    ridges = np.zeros((len(needs), moments.width))
    ridges[:, varying] = np.where(needs, ridge, small * is_redundant)
    return ridges


class DiagonalRefits:
    """`moments` are those of all the training rows. Any `ridges` that they have are kept."""

    def __init__(self, moments: Moments, ridges: Array, with_determinant: bool) -> None:
        self._ridges = ridges
        self._cap = ridge_cap(moments)
        self._with_determinant = with_determinant
        self._other_classes = Spread.of_each_class(moments).of_all_but_each()
        # In units of each feature's overall variance, so that products of variances stay in range.
        overall = moments.overall_variances
        self._squared_units = np.where(overall > 0, overall, 1.0)
        self._means = np.ascontiguousarray(moments.means.T)
        self._variances = np.ascontiguousarray(
            ((moments.variances + ridges) / self._squared_units).T
        )

    def scores(
        self, without: Moments, rows: Array, class_numbers: Array, workers: int
    ) -> tuple[Array, Array]:
        """(rows, C): each row's scores, less the priors, under the model fitted without it.

        With them comes what all of a row's scores lack, since they are in other units.
        No two rows have the same class, and in `without` each of their classes lacks that one row.
        """
        spreads = self._other_classes.merged(Spread.of_each_class(without))
        spread = Spread(*(field[class_numbers] for field in spreads))
        own_variances = without.variances[class_numbers] + self._ridges[class_numbers]
        varies = spread.high > spread.low
        own_weights = without.weights[class_numbers, None]
        is_present = own_weights > 0
        needs = varies & is_present & (own_variances == 0)
        needs |= is_badly_estimated(needs.sum(axis=1), varies.sum(axis=1))[:, None]
        ridges = spread.ridge(self._cap) * needs
        is_common = own_weights / spread.weight >= COMMON_SHARE
        own_variances += ridges * ~is_common
        models = DiagonalModels(
            means=self._means,
            variances=self._variances,
            inverse_units=self._squared_units**-0.5,
            own_classes=class_numbers.astype(np.int64),
            own_means=without.means[class_numbers],
            own_variances=np.where(is_present, own_variances / self._squared_units, 1.0),
            ridges=ridges * is_common / self._squared_units,
            is_used=varies,  # A feature that no longer varies is ignored, as in any fit.
        )
        shifts = varies @ np.log(2 * np.pi * self._squared_units)
        return refitted_scores(rows, models, self._with_determinant, workers), shifts
