"""Taking groups out of the classes' covariances."""

import numpy as np

from fastproto._dense.group_downdate import ClassScatter, Groups, as_bands, downdate_groups
from fastproto._estimators.moments.downdates import MOST_CANCELLING, Downdater, GroupBatch
from fastproto._estimators.moments.quadratic_predictor import (
    LEAST_TRUSTED_REMAINDER,
    QuadraticPredictor,
)
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.reducers.decisions import UNDECIDED, ByDistances

_REFIT_SECONDS = 4e-3  # Scoring a group's rows in a plain loop may take as long as this.
_SCORE_ROUNDING = 1e-13  # Relative, before the pivots magnify it.


class CovarianceDowndater(Downdater):
    """With `changes_ridge`, the ridge is a multiple of the variances that remain."""

    def __init__(self, predictor: QuadraticPredictor, changes_ridge: bool) -> None:
        self._predictor, moments, varying = predictor, predictor.moments, predictor.varying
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
        model, (n_bands, width, band_width) = self._model, self._model.bands.shape
        n_classes = len(model.weights)
        scores_all = self._changes_ridge or model.is_pooled
        classes = np.minimum(n_classes if scores_all else sizes, n_classes)
        form_seconds = (width + 8) * (band_width + 8) * COSTS.vector_term
        scoring = sizes * (classes + 1) * form_seconds
        factorising = np.minimum(classes, n_bands) * form_seconds * band_width / 3
        by_memory = sizes * 8.0 * (3 * n_classes + 5 * width) / TUNING.chunk_bytes
        loads = np.maximum(by_memory, (scoring + factorising) / TUNING.step_seconds)
        return np.where((scoring < _REFIT_SECONDS) | (sizes == 1), loads, np.inf)

    def _ridges(self, batch: GroupBatch, residuals: Array) -> tuple[Array, Array]:
        """What each group adds to the model's own ridges, and whether that can be trusted."""
        predictor, (weights, means, *_), firsts = self._predictor, self._model, batch.starts[:-1]
        ridge = predictor.ridges[0, predictor.varying]
        if not self._changes_ridge:
            return np.zeros((len(firsts), len(ridge))), np.ones(len(firsts), bool)
        centred = residuals + (means - np.average(means, 0, weights))[batch.class_numbers]
        weighted = centred * batch.weights[:, None]
        sums, squares = (np.add.reduceat(each, firsts) for each in (weighted, weighted * centred))
        remaining = weights.sum() - np.add.reduceat(batch.weights, firsts)[:, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            lost = predictor.regularization * (squares + sums * sums / remaining)
            ridges = (weights.sum() * ridge - lost) / remaining
        return ridges, (MOST_CANCELLING * ridges > ridge).all(axis=1)

    def judge(self, batch: GroupBatch, run: Run) -> ByDistances:
        predictor, moments, numbers = self._predictor, self._predictor.moments, batch.class_numbers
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
        remaining[~is_trusted], owners = moments.weights, batch.groups
        if predictor.settings.gaussian:
            scores -= 2 * predictor.log_priors_for(remaining)[owners]
        decision, leads = predictor.decision_of(scores, run)
        size = np.abs(scores.min(axis=1)) + predictor.largest_offset + 1
        doubts = size * _SCORE_ROUNDING / np.maximum(least_shares, LEAST_TRUSTED_REMAINDER)[owners]
        # Far from the origin, the refit's means round differently by enough to decide a tie.
        doubts += 8 * np.sqrt(size) * predictor.mean_rounding.max()
        decision.predictions[~(is_trusted[owners] & (leads > doubts))] = UNDECIDED
        return decision
