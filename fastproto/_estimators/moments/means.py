"""Taking groups out of the classes' means."""

import numpy as np
from scipy.sparse import csr_array

from fastproto._dense.votes import Ties, settle_ties
from fastproto._estimators.moments.downdates import MOST_CANCELLING, Downdater, GroupBatch
from fastproto._estimators.moments.mean_predictor import MeanPredictor
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.reducers.decisions import UNDECIDED, ByDistances


class MeanDowndater(Downdater):
    """A *cell* is the rows of one class in one group. A row meets its group's new means."""

    def __init__(self, predictor: MeanPredictor) -> None:
        self._predictor = predictor

    def loads(self, sizes: Array) -> Array:
        n_classes, mean_bytes = self._predictor.n_classes, self._predictor.mean_bytes
        row_bytes = (2 + np.minimum(sizes, n_classes)) * (mean_bytes + 64.0) + 8 * n_classes
        return sizes * row_bytes / TUNING.chunk_bytes

    def judge(self, batch: GroupBatch, run: Run) -> ByDistances:
        predictor, groups, count = self._predictor, batch.groups, len(batch.table)
        cells, owners = np.unique(
            groups * predictor.n_classes + batch.class_numbers, return_inverse=True
        )
        cell_groups, cell_classes = np.divmod(cells, predictor.n_classes)
        shares = csr_array((batch.weights, (owners, np.arange(count))), (len(cells), count))
        means, cancelling = predictor.means_less(batch.table, shares, cell_classes, run)

        firsts, stops = (np.searchsorted(cell_groups, groups, side) for side in ("left", "right"))
        starts = np.append(0, np.cumsum(stops - firsts))
        rows = np.repeat(np.arange(count), stops - firsts)
        met = np.arange(len(rows)) + (firsts - starts[:-1])[rows]
        distances = predictor.distances(batch.table, run)
        changed = predictor.paired(batch.table, rows, means[met], run)
        distances[rows, cell_classes[met]] = changed

        winners, leads = settle_ties(distances, Ties(0.0, 0.0), run.workers)
        doubts = predictor.doubt_of(changed, cell_classes[met])
        is_trusted = cancelling[met] <= MOST_CANCELLING
        doubts = doubts * np.where(is_trusted, cancelling[met], np.inf)
        is_clear = leads > np.maximum.reduceat(doubts, starts[:-1])
        return ByDistances(np.where(is_clear, winners, UNDECIDED), distances)
