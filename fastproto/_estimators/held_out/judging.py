"""The unfitted copy of a user's estimator that judges held-out rows, and which settings share work.

Such a copy has `set_params`, `_run`, `_left_out`, `_shared_parameters` and `_k_parameter`, as
`Classifier` describes them. `HeldOutPipeline` gives a `Pipeline` the same.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags

from fastproto._data.labels import Labels, places_in
from fastproto._estimators import pipelines
from fastproto._estimators.held_out.folds import (
    Folds,
    HeldOutResult,
    decide_by_refit,
    each_split,
    new_copy,
)
from fastproto._estimators.model import describe_foreign
from fastproto._jit import Run


def families(
    candidates: Sequence[dict[str, Any]], shared: Sequence[Container[str]]
) -> list[list[int]]:
    """The candidates that differ only in the parameters that each of them can share."""
    by_key: dict[Any, list[int]] = {}
    for at, params in enumerate(candidates):
        own = [name for name in sorted(params) if name not in shared[at]]
        values = (params[name] for name in own)
        # Arrays have no equality, so they go by identity.
        key = *own, *(each if isinstance(each, str) else id(each) for each in values)
        # An estimator that shares nothing judges one setting at a time, even if two are the same.
        by_key.setdefault(key if shared[at] else at, []).append(at)
    return list(by_key.values())


def _require_ours(estimator: Any) -> None:
    if isinstance(estimator, FrozenEstimator):
        raise TypeError(
            "A FrozenEstimator cannot be fitted again, so no row can be left out of it. Pass the "
            "estimator inside it, or call its score on rows that it has not seen."
        )
    if isinstance(estimator, type) or not hasattr(estimator, "_left_out"):
        raise TypeError(
            "estimator must be a fastproto classifier that wraps no other, KNeighborsRegressor, or "
            f"a Pipeline that ends in one, not {describe_foreign(estimator)} For any other, use "
            "sklearn.model_selection.cross_val_predict with cv=LeaveOneOut()."
        )


def unfitted_copy(estimator: Any, n_jobs: int | None, progress: bool | None) -> Any:
    """Clone an estimator, and override its settings with any of these that are not None."""
    _require_ours(pipelines.last_step(estimator)[1])
    if isinstance(estimator, Pipeline):
        return HeldOutPipeline(estimator, {"n_jobs": n_jobs, "progress": progress})
    return pipelines.with_options(clone(estimator), n_jobs=n_jobs, progress=progress)


def as_estimator(model: Any) -> Any:
    """The scikit-learn estimator that such a copy is, or stands for."""
    return model.estimator if isinstance(model, HeldOutPipeline) else model


class _NamesUnder(NamedTuple):
    """A step's own name, and those of its parameters."""

    prefix: str

    def __contains__(self, name: object) -> bool:
        return f"{name}__".startswith(self.prefix)


class _Transformed(NamedTuple):
    """One fold, as the last step sees it."""

    X: Any
    targets: Any  # `Labels` under all the classes, or a regressor's values
    fit_params: dict[str, Any]
    held_out: Any


class HeldOutPipeline:
    """Every step is refitted on each fold. Settings of the last one share the transformed rows."""

    def __init__(self, pipeline: Pipeline, options: dict[str, Any]) -> None:
        self._given = pipeline
        self._options = options
        self._settings: dict[str, Any] = {}
        self.set_params()

    def set_params(self, **params: Any) -> Self:
        """It changes nothing that a shallow copy shares, nor any estimator among the values."""
        self._settings = self._settings | params
        self.estimator = clone(self._given).set_params(**clone(self._settings, safe=False))
        self._prefix, self._last = pipelines.last_step(self.estimator)
        _require_ours(self._last)
        pipelines.with_options(self._last, **self._options)
        return self

    def _run(self) -> Run:
        return self._last._run()

    @property
    def _shared_parameters(self) -> Container[str]:
        return _NamesUnder(self._prefix)

    @property
    def _k_parameter(self) -> str | None:
        return self._last._k_parameter and self._prefix + self._last._k_parameter

    def _transformed(self, training: Folds, held_out: Any) -> _Transformed:
        transformers = training.fit(pipelines.with_recorder(clone(self.estimator)))
        X, targets, params = pipelines.last_step(transformers)[1].given_
        if isinstance(training.targets, Labels):
            classes = training.targets.classes
            targets = Labels(classes, places_in(classes, np.asarray(targets)))
        transformed = transformers.predict(held_out)  # A `Recorder` returns what it is given.
        return _Transformed(X, targets, params, transformed)

    def _left_out(
        self, estimators: Sequence[Self], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        assert folds.groups is not None
        shared = [
            [each._prefix + name for name in each._last._shared_parameters] for each in estimators
        ]
        sharing_a_search = families([each._settings for each in estimators], shared)
        is_pairwise = get_tags(self.estimator).input_tags.pairwise
        for rows, training in each_split(folds, folds.groups, run):
            held_out = folds.take(rows).X
            if is_pairwise:  # The columns stand for rows too.
                kept = np.flatnonzero(folds.groups != folds.groups[rows[0]])
                training = training._replace(X=_safe_indexing(training.X, kept, axis=1))
                held_out = _safe_indexing(held_out, kept, axis=1)
            fold = self._transformed(training, held_out)
            for family in sharing_a_search:
                steps = [estimators[at]._last for at in family]
                decide = _by_one_search if steps[0]._keeps_rows else _by_a_fit_each
                for at, span, decision in decide(steps, fold, run.without_progress()):
                    yield family[at], rows[span], decision


def _by_one_search(steps: Sequence[Any], fold: _Transformed, run: Run) -> Iterator[HeldOutResult]:
    model = new_copy(steps[0]).fit(fold.X, fold.targets, **fold.fit_params)
    return model._decisions(steps, model._queries_or_self(fold.held_out), None, run)


def _by_a_fit_each(steps: Sequence[Any], fold: _Transformed, run: Run) -> Iterator[HeldOutResult]:
    return ((at, slice(None), decide_by_refit(step, *fold)) for at, step in enumerate(steps))
