"""Collecting the held-out decision for every training row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastproto._data.labels import Labels
from fastproto._estimators.held_out.folds import Folds
from fastproto._jit import Array, Run
from fastproto._jit.memory import refuse_oversized
from fastproto._search.reducers.reducer import Decision

# What may be wanted beside the predictions. Each is the name of one of `Decision`'s methods.
MARGINS, PROBABILITIES, CLASS_DISTANCES = "margins", "predict_proba", "class_distances"


def details_of(decision: Decision, wanted: str, class_numbers: Array, run: Run) -> Array:
    if wanted == MARGINS:
        return decision.margins(class_numbers, run)
    return getattr(decision, wanted)(run)


class Answers:
    """The predictions and, if any are `wanted`, the details behind them."""

    def __init__(self, targets: Any, wanted: str | None, n_settings: int = 1) -> None:
        self._targets = targets
        self._wanted = wanted
        count = len(targets)
        self._deferred: list[tuple[Any, Decision, Run]] = []
        if not isinstance(targets, Labels):
            self.predictions = np.empty(targets.shape)
            self._wanted = None
            return
        self.predictions = np.empty(count, np.min_scalar_type(-len(targets.classes)))
        shape = {None: (0,), MARGINS: (count,)}.get(wanted, (count, len(targets.classes)))
        refuse_oversized((n_settings, *shape), 8, "There are too many scores to hold at once.")
        self._details = np.empty(shape)

    def take(self, rows: slice | Array, decision: Decision, run: Run) -> None:
        self.predictions[rows] = decision.predictions
        if self._wanted and decision.is_deferred:
            self._deferred.append((rows, decision, run.without_progress()))
        elif self._wanted:
            self._take_details(rows, decision, run)

    def _take_details(self, rows: slice | Array, decision: Decision, run: Run) -> None:
        own_classes = self._targets.class_numbers[rows]
        self._details[rows] = details_of(decision, str(self._wanted), own_classes, run)

    def details(self) -> Array:
        """What was wanted."""
        for waiting in self._deferred:
            self._take_details(*waiting)
        self._deferred = []
        return self._details


def answers_of(
    estimators: Sequence[Any], folds: Folds, wanted: str | None, run: Run
) -> list[Answers]:
    """Held-out results of estimators that differ only in `_shared_parameters`. It fits them."""
    answers = [Answers(folds.targets, wanted, len(estimators)) for _ in estimators]
    for at, rows, decision in estimators[0]._left_out(estimators, folds, run):
        answers[at].take(rows, decision, run)
    return answers


class KeptDecisions:
    """One estimator's decisions, while they are small, for probabilities that may be asked for."""

    def __init__(self, most_bytes: float) -> None:
        self._spare_bytes = most_bytes
        self._decisions: list[tuple[slice | Array, Decision]] = []

    @property
    def is_complete(self) -> bool:
        return self._spare_bytes >= 0

    def take(self, rows: slice | Array, decision: Decision) -> None:
        self._spare_bytes -= decision.nbytes
        self._decisions.append((rows, decision))
        if not self.is_complete:
            self._decisions.clear()

    def probabilities(self, labels: Labels, run: Run) -> Array:
        answers = Answers(labels, PROBABILITIES)
        for rows, decision in self._decisions:
            answers.take(rows, decision, run)
        return answers.details()
