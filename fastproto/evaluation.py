"""Leave-one-out evaluation, without refitting."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import get_tags

from fastproto._data.arrays import as_table
from fastproto._data.labels import Labels
from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array, refuse_oversized
from fastproto.classifiers._base import require_classifier
from fastproto.classifiers._recipes import NeighborRecipe, check_leave_one_out
from fastproto.classifiers._targets import as_targets

__all__ = ["LeaveOneOutCurve", "LeaveOneOutResult", "leave_one_out", "leave_one_out_curve"]


class _ResultFields(NamedTuple):
    predictions: Array
    error: float
    confusion: Any
    classes: Array


class LeaveOneOutResult(_ResultFields):
    """What `leave_one_out` found, as a named tuple.

    Attributes
    ----------
    predictions : ndarray of shape (n,)
        Each row's label, as predicted without that row.
    error : float
        The share of them that is wrong.
    confusion : ndarray of shape (C, C)
        `confusion[i, j]` counts the rows of `classes[i]` that were predicted as `classes[j]`.
        It is built when it is first asked for, since with many classes it is large.
    classes : ndarray of shape (C,)

    Examples
    --------
    >>> import fastproto as fp
    >>> result = fp.leave_one_out(fp.MEDClassifier(), [[0], [4], [6], [7]], [0, 0, 1, 1])
    >>> result.confusion.tolist()
    [[1, 1], [0, 2]]
    """

    @cached_property
    def confusion(self) -> Array:
        counts = super().confusion  # The tuple itself may hold it as a sparse matrix.
        if not scipy.sparse.issparse(counts):
            return counts
        refuse_oversized(counts.shape, 8, "There are too many classes for a confusion matrix.")
        return counts.toarray()

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._fields)

    def __getitem__(self, index: Any) -> Any:
        names = self._fields[index]
        return (
            getattr(self, names)
            if isinstance(names, str)
            else tuple(getattr(self, n) for n in names)
        )

    def __reduce__(self) -> Any:
        return type(self), (self.predictions, self.error, super().confusion, self.classes)

    def __repr__(self) -> str:
        names = [name for name in self._fields if name != "confusion" or len(self.classes) <= 1000]
        return f"LeaveOneOutResult({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"


def result_from(labels: Labels, winners: Array) -> LeaveOneOutResult:
    """From each row's true and predicted class numbers."""
    ones, shape = np.ones(len(winners), np.int64), (len(labels.classes),) * 2
    confusion = scipy.sparse.coo_array((ones, (labels.class_numbers, winners)), shape)
    error = float(np.mean(winners != labels.class_numbers))
    return LeaveOneOutResult(labels.classes[winners], error, confusion, labels.classes)


class LeaveOneOutCurve(NamedTuple):
    """What `leave_one_out_curve` found.

    Attributes
    ----------
    ks, errors : ndarray
        Each k, in the order given, and its leave-one-out error.
    best_k : int
        The least k that has the lowest error.

    Examples
    --------
    >>> import fastproto as fp
    >>> X, y = [[0], [1], [3], [10], [12]], ["a", "a", "b", "b", "b"]
    >>> fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y, ks=[1, 3]).best_k
    1
    """

    ks: Array
    errors: Array
    best_k: int


def _unfitted_copy(estimator: Any, n_jobs: int | None, progress: bool | None) -> Any:
    advice = " For any other, use sklearn.model_selection.cross_val_predict with cv=LeaveOneOut()."
    given = {"n_jobs": n_jobs, "progress": progress}
    overrides = {key: value for key, value in given.items() if value is not None}
    return clone(require_classifier(estimator, advice)).set_params(**overrides)


def _fit(model: Any, recipe: Any, X: ArrayLike, y: ArrayLike) -> tuple[Table, Labels]:
    table = as_table(X, "X", allows_nan=get_tags(model).input_tags.allow_nan)
    labels = as_targets(y, len(table))
    check_leave_one_out(recipe, len(table))
    model.fit(table, labels)
    return table, labels


@default_float_errors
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

    Parameters
    ----------
    estimator : a fastproto classifier
        It need not be fitted, and is not changed.
    X : array-like of shape (n, d)
    y : array-like of shape (n,)
    n_jobs, progress : optional
        By default the estimator's own.

    Returns
    -------
    LeaveOneOutResult
        With `predictions`, `error`, `confusion` and `classes`.

    Raises
    ------
    TypeError
        If the estimator is not fastproto's.
    ValueError
        If `fit` would raise it, or there are too few rows to leave one out.

    Examples
    --------
    >>> import fastproto as fp
    >>> result = fp.leave_one_out(fp.MEDClassifier(), [[0], [4], [6], [7]], [0, 0, 1, 1])
    >>> result.predictions.tolist(), result.error
    ([0, 1, 1, 1], 0.25)
    """
    model = _unfitted_copy(estimator, n_jobs, progress)
    table, labels = _fit(model, model.__fastproto_recipe__(), X, y)
    with model._run() as run:
        return result_from(labels, model._leave_one_out(table, labels.class_numbers, run))


@default_float_errors
def leave_one_out_curve(
    estimator: Any,
    X: ArrayLike,
    y: ArrayLike,
    ks: Iterable[int] = range(1, 26),
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> LeaveOneOutCurve:
    """The leave-one-out error for every k, from one search.

    Parameters
    ----------
    estimator : KNeighborsClassifier, or MEDClassifier with `prototype="k_nearest"`
        It need not be fitted, and is not changed. Its own k is ignored.
    X : array-like of shape (n, d)
    y : array-like of shape (n,)
    ks : iterable of int, default=range(1, 26)
    n_jobs, progress : optional
        By default the estimator's own.

    Returns
    -------
    LeaveOneOutCurve
        With `ks`, `errors` and `best_k`.

    Raises
    ------
    TypeError
        If the estimator is not fastproto's.
    ValueError
        If it has no k to vary, if `fit` would raise it, or if there are too few rows for a vote.

    Examples
    --------
    >>> import fastproto as fp
    >>> X, y = [[0], [1], [3], [10], [12]], ["a", "a", "b", "b", "b"]
    >>> fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y, ks=[1, 3]).errors.tolist()
    [0.2, 0.6]
    """
    model = _unfitted_copy(estimator, n_jobs, progress)
    asked = np.array([check_count(k, "Each k in ks") for k in ks] if np.iterable(ks) else [])
    if not len(asked):
        raise ValueError(f"ks must list at least one k, not {ks!r}.")
    ascending, places = np.unique(asked, return_inverse=True)
    recipe = model.__fastproto_recipe__()
    if not (isinstance(recipe, NeighborRecipe) and (rule := recipe.rule.for_each_k(ascending))):
        raise ValueError(
            f"{estimator!r} has no k to vary: use KNeighborsClassifier or prototype='k_nearest'."
        )
    table, labels = _fit(model, recipe._replace(rule=rule), X, y)
    mistakes = np.zeros(len(ascending), np.int64)
    with model._run() as run:
        for span, winners in model._left_out_by(rule, table, run):
            mistakes += (winners != labels.class_numbers[span, None]).sum(axis=0)
    return LeaveOneOutCurve(asked, mistakes[places] / len(table), int(ascending[mistakes.argmin()]))
