"""Real refits of a diagonal model under `regularization="auto"`, for many rows at once.

Leaving out a row can make its class singular, as it does for every class of two rows. The refit
then has a ridge that depends on which row is gone.
"""

import numpy as np

from fastproto._dense.downdate import DiagonalModels, refitted_scores
from fastproto._dense.moments import Moments
from fastproto._estimators.moments.ridge import Spread, ridge_cap
from fastproto._estimators.moments.singular import COMMON_SHARE, is_badly_estimated
from fastproto._jit.memory import Array


class DiagonalRefits:
    """`moments` are those of all the training rows. Any `ridges` that they have are kept."""

    def __init__(self, moments: Moments, ridges: Array, with_determinant: bool) -> None:
        self._ridges, self._cap = ridges, ridge_cap(moments)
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
        varies, own_weights = spread.high > spread.low, without.weights[class_numbers, None]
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
