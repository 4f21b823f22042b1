"""Which classes and features `regularization="auto"` gives a ridge to.

Only the features that take part in a singular covariance's null space get a ridge. If such classes
hold little of the weight, the other classes get none. So a redundant column or a tiny class blurs
nothing else.
"""

import numpy as np

from fastproto._dense.linalg import rank_tolerance, spectrum
from fastproto._dense.moments import DIAGONAL, Moments
from fastproto._estimators.moments.ridge import AUTO, Amounts, Spread, ridge_cap
from fastproto._jit.memory import Array

# If the directions that a covariance lacks, times its width, are so many, then its other directions
# are badly estimated too, as with pixels. Every feature of that class gets the ridge.
_MANY_MISSING_ENTRIES = 256
# If the classes that need a feature's ridge hold this share of the weight, all classes get it.
# Without this rule, the ridge would dominate the differences between their log-determinants.
COMMON_SHARE = 1 / 5
_LEAST_LEVERAGE = 1e-7


def is_badly_estimated(n_missing: Array, width: Array | int) -> Array:
    """For covariances that lack so many directions."""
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
    shares, width = moments.scatter_weights / moments.weights.sum(), len(varying)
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
