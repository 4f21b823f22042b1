"""Taking many small groups out of a model's means or covariances at once, without refitting."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastproto._data.table import Table
from fastproto._dense.group_downdate import ClassScatter, Groups, as_bands, downdate_groups
from fastproto._dense.votes import Ties, settle_ties
from fastproto._estimators.moments.mean_predictor import MeanPredictor
from fastproto._estimators.moments.quadratic_predictor import (
    LEAST_TRUSTED_REMAINDER,
    QuadraticPredictor,
)
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._search.reducers.reducer import UNDECIDED, ByDistances

# Subtracting is not trusted if what was there is more than so many times what remains.
MOST_CANCELLING = 1e3


class GroupBatch(NamedTuple):
    """Some whole groups, one after another."""

    table: Table
    class_numbers: Array  # int64
    weights: Array
    starts: Array  # where each group starts, and where the last ends

    @property
    def groups(self) -> Array:
        """Each row's group, numbered from 0."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


class Downdater:
    def loads(self, sizes: Array) -> Array:
        """The share of one batch that each group takes. Past 1, it is better refitted."""
        raise NotImplementedError

    def decide(self, batch: GroupBatch, run: Run) -> ByDistances:
        """Classify each row without its group. A row is UNDECIDED if a refit might differ."""
        raise NotImplementedError


class MeanDowndater(Downdater):
    """A *cell* is the rows of one class in one group. A row meets its group's new means."""

    def __init__(self, predictor: MeanPredictor) -> None:
        self._predictor = predictor

    def loads(self, sizes: Array) -> Array:
        n_classes, mean_bytes = self._predictor.n_classes, self._predictor.mean_bytes
        row_bytes = (2 + np.minimum(sizes, n_classes)) * (mean_bytes + 64.0) + 8 * n_classes
        return sizes * row_bytes / TUNING.chunk_bytes

    def decide(self, batch: GroupBatch, run: Run) -> ByDistances:
        predictor = self._predictor
        groups = batch.groups
        count = len(batch.table)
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


_REFIT_SECONDS = 4e-3  # Scoring a group's rows in a plain loop may take as long as this.
_SCORE_ROUNDING = 1e-13  # Relative, before the pivots magnify it.


class CovarianceDowndater(Downdater):
    """Takes groups out of covariances. With `changes_ridge`, the ridge follows the variances."""

    def __init__(self, predictor: QuadraticPredictor, changes_ridge: bool) -> None:
        self._predictor = predictor
        moments = predictor.moments
        varying = predictor.varying
        self._changes_ridge = changes_ridge
        scatter = moments.scatter[:, varying]
        self._model = ClassScatter(
            weights=moments.weights.copy(),
            means=np.array(moments.mean_offsets[:, varying], order="C"),
            bands=as_bands(scatter if scatter.ndim == 2 else scatter[:, :, varying]),
            ridges=np.array(predictor.ridges[:, varying] * (not changes_ridge), order="C"),
            is_pooled=bool(moments.is_pooled),
            with_determinant=bool(predictor.settings.gaussian),
        )

    def loads(self, sizes: Array) -> Array:
        (n_bands, width, band_width) = self._model.bands.shape
        n_classes = len(self._model.weights)
        scores_all = self._changes_ridge or self._model.is_pooled
        classes = np.minimum(n_classes if scores_all else sizes, n_classes)
        form_seconds = (width + 8) * (band_width + 8) * COSTS.vector_term
        scoring = sizes * (classes + 1) * form_seconds
        factorising = np.minimum(classes, n_bands) * form_seconds * band_width / 3
        by_memory = sizes * 8.0 * (3 * n_classes + 5 * width) / TUNING.chunk_bytes
        loads = np.maximum(by_memory, (scoring + factorising) / TUNING.step_seconds)
        return np.where((scoring < _REFIT_SECONDS) | (sizes == 1), loads, np.inf)

    def _ridges(self, batch: GroupBatch, residuals: Array) -> tuple[Array, Array]:
        """What each group adds to the model's own ridges, and whether that can be trusted."""
        (weights, means, *_) = self._model
        firsts = batch.starts[:-1]
        ridge = self._predictor.ridges[0, self._predictor.varying]
        if not self._changes_ridge:
            return np.zeros((len(firsts), len(ridge))), np.ones(len(firsts), bool)
        centred = residuals + (means - np.average(means, 0, weights))[batch.class_numbers]
        weighted = centred * batch.weights[:, None]
        sums, squares = (np.add.reduceat(each, firsts) for each in (weighted, weighted * centred))
        remaining = weights.sum() - np.add.reduceat(batch.weights, firsts)[:, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            lost = self._predictor.regularization * (squares + sums * sums / remaining)
            ridges = (weights.sum() * ridge - lost) / remaining
        return ridges, (MOST_CANCELLING * ridges > ridge).all(axis=1)

    def decide(self, batch: GroupBatch, run: Run) -> ByDistances:
        predictor = self._predictor
        moments = self._predictor.moments
        numbers = batch.class_numbers
        block = batch.table.block(slice(None), run)
        residuals = block - moments.anchors[numbers] - moments.shifts[numbers]
        residuals = np.ascontiguousarray(residuals[:, predictor.varying])
        ridges, is_trusted = self._ridges(batch, residuals)
        groups = Groups(
            batch.starts, residuals, numbers, batch.weights, ridges, self._changes_ridge
        )
        scores = predictor.scores_without_priors(batch.table, run)
        scores, remaining, least_shares = downdate_groups(self._model, groups, scores, run.workers)

        is_trusted &= least_shares > LEAST_TRUSTED_REMAINDER
        is_trusted &= (MOST_CANCELLING * remaining >= moments.weights).all(axis=1)
        remaining[~is_trusted] = moments.weights
        owners = batch.groups
        if predictor.settings.gaussian:
            scores -= 2 * predictor.log_priors_for(remaining)[owners]
        decision, leads = predictor.decision_of(scores, run)
        size = np.abs(scores.min(axis=1)) + predictor.largest_offset + 1
        doubts = size * _SCORE_ROUNDING / np.maximum(least_shares, LEAST_TRUSTED_REMAINDER)[owners]
        # Far from the origin, the refit's means round differently by enough to decide a tie.
        doubts += 8 * np.sqrt(size) * predictor.mean_rounding.max()
        decision.predictions[~(is_trusted[owners] & (leads > doubts))] = UNDECIDED
        return decision
