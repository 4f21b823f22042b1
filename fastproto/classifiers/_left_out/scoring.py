"""Scoring left-out answers, by the error or by one of scikit-learn's scorers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils import Tags, get_tags

from fastproto._data.labels import Labels
from fastproto._jit.memory import Array
from fastproto.classifiers._base import decision_scores
from fastproto.classifiers._left_out.answers import Answers
from fastproto.classifiers._left_out.folds import Folds

# For each method that a scorer may call, what `Answers` must hold beside the predictions.
_WANTED = {
    "predict": None,
    "predict_proba": "predict_proba",
    "decision_function": "class_distances",
}


def losses(targets: Any, predictions: Array) -> Array:
    """For each row: whether it is wrong or, in regression, its mean squared error."""
    if isinstance(targets, Labels):
        return predictions != targets.class_numbers
    return np.square(predictions - targets).reshape(len(targets), -1).mean(axis=1)


def mean_of(values: Array, weights: Array | None) -> float:
    """The weights may be of any size."""
    return float(np.average(values, weights=None if weights is None else weights / weights.max()))


def best_of(scores: Array) -> int:
    """The place of the first of the highest."""
    if np.isnan(scores).all():
        raise ValueError("The score is NaN for every setting, so none is best.")
    return int(np.nanargmax(scores))


class _Asked(Exception):
    """Tells which method a scorer calls."""


class _StandIn(BaseEstimator):
    """Takes an estimator's place before a scorer. `respond` gets the name of the method called."""

    def __init__(self, estimator: Any, targets: Any, respond: Callable[[str], Array]) -> None:
        self.estimator, self.targets, self.respond = estimator, targets, respond
        if isinstance(targets, Labels):
            self.classes_ = targets.classes
        for name in _WANTED:
            if hasattr(estimator, name):
                setattr(self, name, self._method(name))

    def _method(self, name: str) -> Callable[[Any], Array]:
        def method(X: Any) -> Array:
            return self.respond(name)

        method.__name__ = name  # scikit-learn goes by this.
        return method

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)


class Scoring:
    """Higher is better. With no `scoring` it is the accuracy, or minus the mean squared error."""

    def __init__(self, scoring: Any, estimator: Any, folds: Folds) -> None:
        self._estimator, self._folds, self.wanted = estimator, folds, None
        is_named = isinstance(scoring, str) and scoring in get_scorer_names()
        if not (is_named or scoring is None or callable(scoring)):
            raise ValueError(
                f"scoring must be one of sklearn.metrics.get_scorer_names(), not {scoring!r}."
            )
        default = "accuracy" if is_classifier(estimator) else "neg_mean_squared_error"
        self._scorer = None if scoring in (None, default) else get_scorer(scoring)
        if self._scorer is not None:
            self.wanted = _WANTED[self._method_called(scoring)]

    def _apply(self, respond: Callable[[str], Array]) -> float:
        folds, stand_in = self._folds, _StandIn(self._estimator, self._folds.targets, respond)
        options = {} if folds.weights is None else {"sample_weight": folds.weights}
        assert self._scorer is not None
        return float(
            self._scorer(stand_in, folds.table.values, np.asarray(folds.targets), **options)
        )

    def _method_called(self, scoring: Any) -> str:
        def interrupt(name: str) -> Array:
            raise _Asked(name)

        try:
            self._apply(interrupt)
        except _Asked as asked:
            return str(asked)
        except AttributeError as error:
            kind = type(self._estimator).__name__
            raise ValueError(f"scoring={scoring!r} needs a method that {kind} lacks.") from error
        return "predict"

    def __call__(self, answers: Answers) -> tuple[float, float]:
        """The score and, if it is a mean over the rows, their standard deviation. Otherwise NaN."""
        targets, weights = self._folds.targets, self._folds.weights
        is_labelled = isinstance(targets, Labels)
        if self._scorer is None:
            each = is_labelled - losses(targets, answers.predictions).astype(np.float64)
            mean = mean_of(each, weights)
            return mean, mean_of(np.square(each - mean), weights) ** 0.5

        def respond(name: str) -> Array:
            if name == "predict":
                return targets.classes[answers.predictions] if is_labelled else answers.predictions
            return (
                answers.details() if name == "predict_proba" else decision_scores(answers.details())
            )

        return self._apply(respond), np.nan
