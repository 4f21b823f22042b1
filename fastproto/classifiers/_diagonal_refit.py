"""Real refits of a diagonal model under `regularization="auto"`, for many rows at once.

Leaving out a row can make its class singular, as it does for every class of two rows. The refit
then regularises all the classes, by a ridge that depends on which row is gone.
"""

import numpy as np

from fastproto._dense.downdate import DiagonalModels, refitted_scores
from fastproto._dense.moments import Moments
from fastproto._jit.memory import Array
from fastproto.classifiers._ridge import Spread


class DiagonalRefits:
    """`moments` are those of all the training rows."""

    def __init__(self, moments: Moments, with_determinant: bool) -> None:
        self._with_determinant = with_determinant
        self._other_classes = Spread.of_each_class(moments).of_all_but_each()
        # In units of each feature's overall variance, so that products of variances stay in range.
        overall = moments.overall_variances
        self._squared_units = np.where(overall > 0, overall, 1.0)
        self._means = np.ascontiguousarray(moments.means.T)
        self._variances = np.ascontiguousarray((moments.variances / self._squared_units).T)

    def scores(
        self, without: Moments, rows: Array, class_numbers: Array, workers: int
    ) -> tuple[Array, Array]:
        """(rows, C): each row's scores, less the priors, under the model fitted without it.

        With them comes what all of a row's scores lack, since they are in other units.
        No two rows have the same class, and in `without` each of their classes lacks that one row.
        """
        spreads = self._other_classes.merged(Spread.of_each_class(without))
        spread = Spread(*(field[class_numbers] for field in spreads))
        own_variances, varies = without.variances[class_numbers], spread.high > spread.low
        is_present = without.weights[class_numbers, None] > 0
        is_singular = (varies & is_present & (own_variances == 0)).any(axis=1, keepdims=True)
        models = DiagonalModels(
            means=self._means,
            variances=self._variances,
            inverse_units=self._squared_units**-0.5,
            own_classes=class_numbers.astype(np.int64),
            own_means=without.means[class_numbers],
            own_variances=np.where(is_present, own_variances / self._squared_units, 1.0),
            ridges=spread.ridge() * is_singular / self._squared_units,
            is_used=varies,  # A feature that no longer varies is ignored, as in any fit.
        )
        shifts = varies @ np.log(2 * np.pi * self._squared_units)
        return refitted_scores(rows, models, self._with_determinant, workers), shifts
