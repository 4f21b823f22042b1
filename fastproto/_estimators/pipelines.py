"""Reaching the last step of a scikit-learn `Pipeline`, or of one inside another estimator."""

import copy
from typing import Any, Self

from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object

from fastproto._jit import Array


def last_step(estimator: Any) -> tuple[str, Any]:
    """The prefix of its parameters' names, and the step. Any other estimator is its own."""
    prefix = ""
    while isinstance(estimator, Pipeline):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return prefix, estimator


def with_options(estimator: Any, **options: Any) -> Any:
    """Set those that are not None, on the last step."""
    prefix, _ = last_step(estimator)
    given = {prefix + name: value for name, value in options.items() if value is not None}
    return estimator.set_params(**given)


def weight_params(estimator: Any, weights: Array | None) -> dict[str, Any]:
    """The arguments of `fit` that give weights to the last step, or to those that request them."""
    prefix = "" if get_config()["enable_metadata_routing"] else last_step(estimator)[0]
    return {} if weights is None else {f"{prefix}sample_weight": weights}


class Recorder(BaseEstimator):
    """Takes the place of a last step, and keeps what that would have been given.

    The pipeline thus runs its own steps, which may resample rows, be cached or be skipped.
    """

    def __init__(self, replaced: Any) -> None:
        self.replaced = replaced

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.replaced)

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.given_ = X, y, params
        return self

    def predict(self, X: Any) -> Any:
        return X


def with_recorder(estimator: Any) -> Any:
    """A pipeline that shares this one's transformers, and whose `predict` only transforms."""
    if not isinstance(estimator, Pipeline):
        return Recorder(estimator)
    name, last = estimator.steps[-1]
    twin = copy.copy(estimator)
    twin.steps = [*estimator.steps[:-1], (name, with_recorder(last))]
    return twin


def _unfrozen(estimator: Any) -> Any:
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def has_class_distances(estimator: Any) -> bool:
    return hasattr(last_step(_unfrozen(estimator))[1], "class_distances")


def class_distances(fitted: Any, X: Any) -> Array:
    """A `Pipeline` passes on only the methods that scikit-learn knows."""
    if isinstance(pipeline := _unfrozen(fitted), Pipeline):
        return last_step(pipeline)[1].class_distances(with_recorder(pipeline).predict(X))
    return fitted.class_distances(X)
