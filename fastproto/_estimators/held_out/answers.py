"""Putting one setting's decisions together, for all the training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from fastproto._data.labels import Labels
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.model import describe_foreign
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._search.reducers.decisions import Decision

MARGINS = "margins"


class Answers:
    """The predictions and, if one is `wanted`, the results of another of `Decision`'s methods."""

    def __init__(self, targets: Any, wanted: str | None, n_settings: int = 1) -> None:
        self._targets, self._wanted, count = targets, wanted, len(targets)
        self._deferred: list[tuple[Any, Decision, Run]] = []
        if not isinstance(targets, Labels):
            self.predictions, self._wanted = np.empty(targets.shape), None
            return
        self.predictions = np.empty(count, np.min_scalar_type(-len(targets.classes)))
        shape = {None: (0,), MARGINS: (count,)}.get(wanted, (count, len(targets.classes)))
        refuse_oversized((n_settings, *shape), 8, "Use fewer settings, or score by predictions.")
        self._details = np.empty(shape)

    def take(self, rows: slice | Array, decision: Decision, run: Run) -> None:
        self.predictions[rows] = decision.predictions
        if self._wanted and decision.is_deferred:
            self._deferred.append((rows, decision, run.without_progress()))
        elif self._wanted:
            self._take_details(rows, decision, run)

    def _take_details(self, rows: slice | Array, decision: Decision, run: Run) -> None:
        if self._wanted == MARGINS:
            self._details[rows] = decision.margins(self._targets.class_numbers[rows], run)
        else:
            self._details[rows] = getattr(decision, str(self._wanted))(run)

    def details(self) -> Array:
        """What was wanted."""
        for waiting in self._deferred:
            self._take_details(*waiting)
        self._deferred = []
        return self._details


def unfitted_copy(estimator: Any, n_jobs: int | None, progress: bool | None) -> Any:
    """With these in place of its own, unless they are None."""
    if isinstance(estimator, FrozenEstimator):
        raise TypeError(
            "A FrozenEstimator cannot be fitted again, so no row can be left out of it. Pass the "
            "estimator inside it, or call its score on rows that it has not seen."
        )
    if isinstance(estimator, type) or not hasattr(estimator, "_left_out"):
        raise TypeError(
            "estimator must be a fastproto classifier that wraps no other, or KNeighborsRegressor, "
            f"not {describe_foreign(estimator)} For any other, use "
            "sklearn.model_selection.cross_val_predict with cv=LeaveOneOut()."
        )
    given = {"n_jobs": n_jobs, "progress": progress}
    return clone(estimator).set_params(**{key: at for key, at in given.items() if at is not None})


def answers_of(
    estimators: Sequence[Any], folds: Folds, wanted: str | None, run: Run
) -> list[Answers]:
    """For unfitted estimators that differ only in their `_shared_parameters`. They are used up."""
    answers = [Answers(folds.targets, wanted, len(estimators)) for _ in estimators]
    for at, rows, decision in estimators[0]._left_out(estimators, folds, run):
        answers[at].take(rows, decision, run)
    return answers
