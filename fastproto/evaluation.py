"""Leave-one-out evaluation, without refitting."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from fastproto._engines.table import Table
from fastproto._inputs import Labels, as_table, check_count
from fastproto._jit.memory import Array, refuse_oversized
from fastproto.classifiers._base import DistanceClassifier, as_targets
from fastproto.classifiers.knn import KNeighborsClassifier
from fastproto.classifiers.med import MEDClassifier


class LeaveOneOutResult(NamedTuple):
    """`confusion[i, j]` counts the rows of `classes[i]` that were predicted as `classes[j]`."""

    predictions: Array
    error: float
    confusion: Array
    classes: Array

    @classmethod
    def _of(cls, labels: Labels, winners: Array) -> "LeaveOneOutResult":
        count = len(labels.classes)
        refuse_oversized((count, count), 8, "There are too many classes for a confusion matrix.")
        cells = np.bincount(labels.codes.astype(np.int64) * count + winners, minlength=count**2)
        error = float(np.mean(winners != labels.codes))
        return cls(labels.classes[winners], error, cells.reshape(count, count), labels.classes)


class LeaveOneOutCurve(NamedTuple):
    """`best_k` is the least k that has the lowest error."""

    ks: Array
    errors: Array
    best_k: int


def _unfitted_copy(estimator: Any, n_jobs: int | None, progress: bool | None) -> Any:
    if not isinstance(estimator, DistanceClassifier | KNeighborsClassifier):
        raise TypeError(
            f"estimator must be a fastproto classifier, not {type(estimator).__name__}. For any "
            "other, use sklearn.model_selection.cross_val_predict with cv=LeaveOneOut()."
        )
    given = {"n_jobs": n_jobs, "progress": progress}
    return clone(estimator).set_params(**{key: at for key, at in given.items() if at is not None})


def _fit(model: Any, X: ArrayLike, y: ArrayLike) -> tuple[Table, Labels]:
    table = as_table(X, "X")
    labels = as_targets(y, len(table))
    if len(table) < 2:
        raise ValueError("Leave-one-out needs at least 2 rows in X.")
    model.fit(table, labels.classes[labels.codes])
    return table, labels


def leave_one_out(
    estimator: Any,
    X: ArrayLike,
    y: ArrayLike,
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> LeaveOneOutResult:
    """Predict each row as a fit to all the other rows would, at about the cost of one `predict`.

    An estimated `V` or `VI`, the regulariser and CDW's weights keep their full-data values.
    `estimator` is not changed; `n_jobs` and `progress` default to its own.
    """
    model = _unfitted_copy(estimator, n_jobs, progress)
    table, labels = _fit(model, X, y)
    with model._run() as run:
        return LeaveOneOutResult._of(labels, model._left_out(table, labels.codes, run))


def leave_one_out_curve(
    estimator: Any,
    X: ArrayLike,
    y: ArrayLike,
    ks: Iterable[int] = range(1, 26),
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> LeaveOneOutCurve:
    """The leave-one-out error for every k in `ks`, from one search.

    For `KNeighborsClassifier` and `MEDClassifier(prototype="k_nearest")`.
    """
    model = _unfitted_copy(estimator, n_jobs, progress)
    local_means = isinstance(model, MEDClassifier) and model.prototype == "k_nearest"
    if not (local_means or isinstance(model, KNeighborsClassifier)):
        raise ValueError(
            f"{estimator!r} has no k to vary: use KNeighborsClassifier or prototype='k_nearest'."
        )
    asked = np.array([check_count(k, "Each k in ks") for k in ks] if np.iterable(ks) else [])
    if not len(asked):
        raise ValueError(f"ks must list at least one k, not {ks!r}.")
    ascending, positions = np.unique(asked, return_inverse=True)
    table, labels = _fit(model, X, y)
    mistakes = np.zeros(len(ascending), np.int64)
    with model._run() as run:
        for span, winners in model._left_out_by_k(table, ascending, run):
            mistakes += (winners != labels.codes[span, None]).sum(axis=0)
    return LeaveOneOutCurve(
        asked, mistakes[positions] / len(table), int(ascending[mistakes.argmin()])
    )
