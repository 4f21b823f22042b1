"""Real refits of a diagonal model under `regularization="auto"`, for many rows at once.

Leaving out a row can make its class singular, as it does for every class of two rows. The refit
then regularises all the classes, by a ridge that depends on which row is gone.
"""

import numpy as np

from fastproto._dense.downdate import DiagonalModels, refitted_scores
from fastproto._dense.moments import Moments
from fastproto._jit.memory import Array
from fastproto.classifiers._ridge import Spread


def scores_without(
    moments: Moments,
    without: Moments,
    rows: Array,
    class_numbers: Array,
    with_determinant: bool,
    workers: int,
) -> Array:
    """(rows, C): each row's scores, less the priors, under the model that is fitted without it.

    No two rows have the same class. `moments` are those of all the training rows, and in `without`
    each of these rows' classes lacks that one row.
    """
    others = Spread.of_each_class(moments).of_all_but_each()
    spread = Spread(*(f[class_numbers] for f in others.merged(Spread.of_each_class(without))))
    own_means, own_variances = without.means[class_numbers], without.variances[class_numbers]
    varies = spread.high > spread.low
    is_present = without.weights[class_numbers, None] > 0
    is_singular = (varies & is_present & (own_variances == 0)).any(axis=1, keepdims=True)
    # In units of each feature's overall deviation, so that products of variances stay in range.
    units = np.sqrt(np.where(moments.overall_variances > 0, moments.overall_variances, 1.0))
    models = DiagonalModels(
        means=np.ascontiguousarray(moments.means.T),
        variances=np.ascontiguousarray((moments.variances / units**2).T),
        inverse_units=1 / units,
        own_classes=class_numbers.astype(np.int64),
        own_means=own_means,
        own_variances=np.where(is_present, own_variances / units**2, 1.0),
        ridges=spread.ridge() * is_singular / units**2,
        is_used=varies,  # A feature that no longer varies is ignored, as in any fit.
    )
    return refitted_scores(rows, models, with_determinant, workers)
