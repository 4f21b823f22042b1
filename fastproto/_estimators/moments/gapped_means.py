"""Class means of rows that have missing values: each feature's mean is of the values present.

The moments are those of *spread* rows, which are twice as wide: each value with 0 for a missing
one, and then a 1 for each value that is present. So they merge, and a row can be taken out again.
"""

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.measuring import measure
from fastproto._dense.moments import MEANS, Moments
from fastproto._estimators.moments.mean_predictor import MeanPredictor
from fastproto._jit.memory import Array
from fastproto._jit.run import Run


def _spread(block: Array) -> Array:
    return np.hstack([np.nan_to_num(block), ~np.isnan(block)])


def _means_from(sums: Array) -> Array:
    """From sums of spread rows. NaN where no value was present."""
    values, counts = np.hsplit(sums, 2)
    return values / np.where(counts > 0, counts, np.nan)


def gapped_means(moments: Moments) -> Array:
    return _means_from(moments.sums)


def measure_spread(
    table: Table, run: Run, class_numbers: Array, n_classes: int, weights: Array | None
) -> Moments:
    total = None
    for span, block in table.blocks(run):
        spread, some = Table(_spread(block), table.name), None if weights is None else weights[span]
        moments = measure(spread, run, MEANS, class_numbers[span], n_classes, some)
        total = moments if total is None else total.merged(moments)
    assert total is not None
    return total


class GappedMeanPredictor(MeanPredictor):
    def _means_of(self, moments: Moments) -> Array:
        return gapped_means(moments)

    def _means_without(self, rows: Array, class_numbers: Array) -> Array:
        return _means_from(self._moments.sums[class_numbers] - _spread(rows))

    def _rounding_of(self, distances: Array, class_numbers: Array) -> Array:
        return np.zeros(len(distances))  # Every mean is taken as a refit would take it.
