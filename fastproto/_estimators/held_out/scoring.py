"""Scoring left-out answers, by the error or by one of scikit-learn's scorers."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.utils import Tags, get_tags

from fastproto._data.arrays import as_weights
from fastproto._data.labels import Labels
from fastproto._estimators.held_out.answers import CLASS_DISTANCES, PROBABILITIES, Answers
from fastproto._estimators.held_out.folds import Folds, starts_with_pipeline
from fastproto._estimators.model import warn_caller
from fastproto._estimators.targets import accuracy, mean_of
from fastproto._jit import Array
from fastproto._search.reducers.reducer import decision_scores

# For each method that a scorer may call, what `Answers` must hold beside the predictions.
_WANTED = {
    "predict": None,
    "predict_proba": PROBABILITIES,
    "decision_function": CLASS_DISTANCES,
}


def losses(targets: Any, predictions: Array) -> Array:
    """For each row: whether it is wrong or, in regression, its mean squared error."""
    if isinstance(targets, Labels):
        return predictions != targets.class_numbers
    return np.square(predictions - targets).reshape(len(targets), -1).mean(axis=1)


def best_of(scores: Array) -> int:
    """The place of the first of the highest."""
    if np.isnan(scores).all():
        raise ValueError("The score is NaN for every setting, so none is best.")
    return int(np.nanargmax(scores))


def _without_infinities(scores: Array) -> Array:
    """Replace each infinity by a value just beyond the finite scores, which keeps their ranking.

    A class that is left out whole is infinitely far, and scikit-learn's scorers refuse infinities.
    """
    furthest = np.abs(scores).max(initial=0, where=np.isfinite(scores))
    beyond = np.nextafter(furthest, np.inf)
    return scores.clip(-beyond, beyond)


class _Asked(Exception):
    """Tells which method a scorer calls first."""


class _StandIn(BaseEstimator):
    """Takes an estimator's place before a scorer. `respond` gets the name of the method called."""

    def __init__(self, estimator: Any, folds: Folds, respond: Callable[[str], Array]) -> None:
        self.estimator = estimator
        self.folds = folds
        self.respond = respond
        self.rows = folds.X if starts_with_pipeline(estimator) else folds.table.values
        if isinstance(folds.targets, Labels):
            self.classes_ = folds.targets.classes
        for name in _WANTED:
            if hasattr(estimator, name):
                setattr(self, name, self._method(name))

    def _method(self, name: str) -> Callable[[Any], Array]:
        def method(X: Any) -> Array:
            if X is not self.rows:
                raise ValueError(
                    "Only the training rows have left-out answers, so the scorer must pass X as "
                    f"it is given to {name}. To score some of the rows, select from the answers."
                )
            return self.respond(name)

        method.__name__ = name  # scikit-learn goes by this.
        return method

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        if is_classifier(self):
            return accuracy(self.predict(X), y, sample_weight)
        return float(RegressorMixin.score(self, X, y, sample_weight))

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)


def as_scorer(scoring: Any, estimator: Any) -> Any:
    is_named = isinstance(scoring, str) and scoring in get_scorer_names()
    if not (is_named or scoring is None or callable(scoring)):
        raise ValueError(
            f"scoring must be one of sklearn.metrics.get_scorer_names(), not {scoring!r}."
        )
    return check_scoring(estimator, scoring)


def unrouted_params(scoring: Any, estimator: Any, sample_weight: Any) -> dict[str, Any]:
    """What a scorer gets without metadata routing: the weights, if it takes any."""
    if sample_weight is None:
        return {}
    if scoring is not None:
        scorer = as_scorer(scoring, estimator)
        # A scorer from `make_scorer` accepts weights, even if the function inside it does not.
        parameters = inspect.signature(getattr(scorer, "_score_func", scorer)).parameters.values()
        if not any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters):
            message = (
                f"The scoring {scoring!r} does not support sample_weight, so it is unweighted."
            )
            warn_caller(message, UserWarning)
            return {}
    return {"sample_weight": sample_weight}


class Scoring:
    """Higher is better. With no `scoring` it is the accuracy, or minus the mean squared error.

    `params` are the scorer's keyword arguments, such as `sample_weight`.
    """

    def __init__(self, scoring: Any, estimator: Any, folds: Folds, params: dict[str, Any]) -> None:
        self._estimator = estimator
        self._folds = folds
        self.wanted = None
        self._weights = as_weights(params.get("sample_weight"), len(folds.table))
        self._params = (
            params if self._weights is None else params | {"sample_weight": self._weights}
        )
        default = "accuracy" if is_classifier(estimator) else "neg_mean_squared_error"
        self._scorer = None if scoring in (None, default) else as_scorer(scoring, estimator)
        if self._scorer is not None:
            self._first_method = self._method_called(scoring)
            self.wanted = _WANTED[self._first_method]

    def _apply(self, respond: Callable[[str], Array]) -> float:
        stand_in = _StandIn(self._estimator, self._folds, respond)
        assert self._scorer is not None
        return float(
            self._scorer(stand_in, stand_in.rows, np.asarray(self._folds.targets), **self._params)
        )

    def _method_called(self, scoring: Any) -> str:
        def interrupt(name: str) -> Array:
            raise _Asked(name)

        try:
            self._apply(interrupt)
        except _Asked as asked:
            return str(asked)
        except AttributeError as error:
            methods = ", ".join(name for name in _WANTED if hasattr(self._estimator, name))
            raise ValueError(
                f"scoring={scoring!r} needs something else, but with "
                f"{type(self._estimator).__name__} a scorer can use only {methods} and score."
            ) from error
        return "predict"

    def __call__(self, answers: Answers) -> tuple[float, float]:
        """The score and, if it is a mean over the rows, their standard deviation. Otherwise NaN."""
        targets = self._folds.targets
        is_labelled = isinstance(targets, Labels)
        if self._scorer is None:
            each = is_labelled - losses(targets, answers.predictions).astype(np.float64)
            mean = mean_of(each, self._weights)
            return mean, mean_of(np.square(each - mean), self._weights) ** 0.5

        def respond(name: str) -> Array:
            if name == "predict":
                return targets.classes[answers.predictions] if is_labelled else answers.predictions
            if name != self._first_method:
                raise ValueError(
                    f"The scorer calls {name} after {self._first_method}. It may use only one "
                    "of predict_proba and decision_function, and must call that one first."
                )
            if name == "predict_proba":
                return answers.details()
            return _without_infinities(decision_scores(answers.details()))

        return self._apply(respond), np.nan
