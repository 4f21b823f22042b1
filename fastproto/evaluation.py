"""Leave-one-out evaluation, by single rows or by groups, refitting only what must be."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from fastproto._data.files import check_files
from fastproto._data.labels import Labels
from fastproto._data.parameters import check_count
from fastproto._data.sparse_formats import SparseRows
from fastproto._estimators.held_out.folds import (
    MARGINS,
    Exclusion,
    Folds,
    answers_of,
    unfitted_copy,
)
from fastproto._estimators.held_out.scoring import Scoring, best_of, losses, unrouted_params
from fastproto._estimators.targets import mean_of
from fastproto._jit import Array, cached_property, default_float_errors
from fastproto._jit.memory import refuse_oversized

__all__ = ["LeaveOneOutCurve", "LeaveOneOutResult", "leave_one_out", "leave_one_out_curve"]


class _ResultFields(NamedTuple):
    predictions: Array
    error: float
    confusion: SparseRows  # Or a dense array. These two are None for a regressor.
    classes: Array | None


class LeaveOneOutResult(_ResultFields):
    """What `leave_one_out` found. As a named tuple it has the first four of these.

    For a regressor `confusion`, `classes` and `margins` are None.

    Attributes
    ----------
    predictions : ndarray of shape (n,)
        Each row's label, as predicted without that row, or without its group.
    error : float
        The weighted share of them that is wrong or, for a regressor, the mean squared error.
    confusion : ndarray of shape (C, C)
        `confusion[i, j]` counts, or weighs, the rows of `classes[i]` that were predicted as
        `classes[j]`. It is built when it is first asked for, since with many classes it is large.
    classes : ndarray of shape (C,)
    margins : ndarray of shape (n,)
        How far each row's own class was ahead of the best other, from -1 to 1. The lowest are the
        likeliest wrong labels. For kNN and the Gaussian classifier it is a difference of
        probabilities, and otherwise (other - own) / (other + own) of the class distances.
    folds : int or None
        How many groups or folds were left out in turn. None if each row was left out alone.

    Examples
    --------
    >>> import fastproto as fp
    >>> result = fp.leave_one_out(fp.MEDClassifier(), [[0], [4], [6], [7]], [0, 0, 1, 1])
    >>> result.confusion.tolist(), int(result.margins.argmin())
    ([[1, 1], [0, 2]], 1)
    """

    folds: int | None = None

    @cached_property
    def margins(self) -> Any:
        """The nearest-member rule takes another search for them, so they wait to be asked for."""
        find = vars(self).get("_find_margins")
        margins = find and default_float_errors(find)()
        vars(self).pop("_find_margins", None)
        return margins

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
        fields = self.predictions, self.error, super().confusion, self.classes
        return type(self), fields, {"margins": self.margins, "folds": self.folds}

    def __repr__(self) -> str:
        is_brief = self.classes is None or len(self.classes) <= 1000
        names = [name for name in self._fields if name != "confusion" or is_brief]
        return f"LeaveOneOutResult({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"


def result_from(
    targets: Any,
    predictions: Array,
    exclusion: Exclusion,
    find_margins: Callable[[], Array] | None,
) -> LeaveOneOutResult:
    """`targets` are `Labels`, and the predictions class numbers, or else both are a regressor's."""
    weights = exclusion.weights
    error = mean_of(losses(targets, predictions), weights)
    if isinstance(targets, Labels):
        counts = np.ones(len(targets), np.int64) if weights is None else weights
        classes = targets.classes
        cells = (targets.class_numbers, predictions)
        confusion = scipy.sparse.coo_array((counts, cells), (len(classes),) * 2)
        result = LeaveOneOutResult(classes[predictions], error, confusion, classes)
        vars(result)["_find_margins"] = find_margins
    else:
        result = LeaveOneOutResult(predictions, error, None, None)
    result.folds = exclusion.n_groups
    return result


class _CurveFields(NamedTuple):
    ks: Array
    errors: Array
    best_k: int


class LeaveOneOutCurve(_CurveFields):
    """What `leave_one_out_curve` found. As a named tuple it has the first three of these.

    Attributes
    ----------
    ks, errors : ndarray
        Each k, in the order given, and its leave-one-out error.
    best_k : int
        The least k that has the highest score.
    scores : ndarray
        Each k's score. By default it is the accuracy, or minus the mean squared error.
    is_regression : bool
        Whether the errors are mean squared errors, rather than shares.
    folds : int or None
        As for `LeaveOneOutResult`.

    Examples
    --------
    >>> import fastproto as fp
    >>> X, y = [[0], [1], [3], [10], [12]], ["a", "a", "b", "b", "b"]
    >>> fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y, ks=[1, 3]).best_k
    1
    """

    is_regression = False
    folds: int | None = None

    @cached_property
    def scores(self) -> Array:
        """The scores of a curve that was made, or saved, without any."""
        return 1 - np.asarray(self.errors)


@default_float_errors
def leave_one_out(
    estimator: Any,
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    folds: int = 10,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> LeaveOneOutResult:
    """Predict each row as a fit to all the other rows would, at about the cost of one `predict`.

    No row is judged by a model that learned from its label. So CDW and `PrototypeClassifier`,
    from which a row cannot be taken out, are refitted on folds.

    Where rows are left out alone, an estimated `V` or `VI` and the regulariser keep their
    full-data values.

    Parameters
    ----------
    estimator : a fastproto classifier, or KNeighborsRegressor
        It need not be fitted, and is not changed.
    X : array-like of shape (n, d)
    y : array-like of shape (n,)
    groups : array-like of shape (n,), optional
        Labels of any sortable type. Each row is predicted without its whole group, as under
        `LeaveOneGroupOut`. Fold numbers give k-fold cross-validation.
    sample_weight : array-like of shape (n,), optional
        As for the estimator's `fit`. It also weighs the error and the confusion matrix.
    folds : int, default=10
        How many seeded, stratified folds an estimator is refitted on, if it must be and there are
        no `groups`.
    n_jobs, progress : optional
        By default the estimator's own.

    Returns
    -------
    LeaveOneOutResult
        With `predictions`, `error`, `confusion`, `classes`, `margins` and `folds`.

    Raises
    ------
    TypeError
        If the estimator is not fastproto's.
    ValueError
        If `fit` would raise it, if `groups` is bad, or if too few rows remain.

    Examples
    --------
    >>> import fastproto as fp
    >>> X, y = [[0], [4], [6], [7]], [0, 0, 1, 1]
    >>> result = fp.leave_one_out(fp.MEDClassifier(), X, y)
    >>> result.predictions.tolist(), result.error
    ([0, 1, 1, 1], 0.25)
    >>> fp.leave_one_out(fp.MEDClassifier(), X, y, groups=["p", "q", "r", "r"]).error
    0.75
    """
    model = unfitted_copy(estimator, n_jobs, progress)
    data = Folds.of(model, X, y, groups, sample_weight, folds)
    with model._run() as run:
        (answers,) = answers_of([model], data, MARGINS, run)
    files = model._files  # The margins may be found from the model's rows, later on.

    def find_margins() -> Array:
        check_files(files)
        return answers.details()

    return result_from(data.targets, answers.predictions, data.exclusion, find_margins)


@default_float_errors
def leave_one_out_curve(
    estimator: Any,
    X: ArrayLike,
    y: ArrayLike,
    ks: Iterable[int] = range(1, 26),
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    scoring: Any = None,
    *,
    folds: int = 10,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> LeaveOneOutCurve:
    """The leave-one-out error and score for every k, from one search.

    Parameters
    ----------
    estimator : KNeighborsClassifier, KNeighborsRegressor, LocalHullClassifier, or a "k_nearest" MED
        It need not be fitted, and is not changed. Its own k is ignored.
    X : array-like of shape (n, d)
    y : array-like of shape (n,)
    ks : iterable of int, default=range(1, 26)
    groups, sample_weight : array-like of shape (n,), optional
        As for `leave_one_out`.
    scoring : str or scorer, optional
        One of scikit-learn's, such as "f1_macro". It scores all the rows' answers together.
    folds : int, default=10
        As for `leave_one_out`.
    n_jobs, progress : optional
        By default the estimator's own.

    Returns
    -------
    LeaveOneOutCurve
        With `ks`, `errors`, `best_k` and `scores`.

    Raises
    ------
    TypeError
        If the estimator is not fastproto's.
    ValueError
        If it has no k to vary, if `scoring` is unknown or does not suit it, or as `leave_one_out`.

    Examples
    --------
    >>> import fastproto as fp
    >>> X, y = [[0], [1], [3], [10], [12]], ["a", "a", "b", "b", "b"]
    >>> fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y, ks=[1, 3]).errors.tolist()
    [0.2, 0.6]
    """
    model = unfitted_copy(estimator, n_jobs, progress)
    asked = np.array([check_count(k, "Each k in ks") for k in ks] if np.iterable(ks) else [])
    if not len(asked):
        raise ValueError(f"ks must list at least one k, not {ks!r}.")
    if model._k_parameter is None:
        raise ValueError(
            f"{estimator!r} has no k to vary: use KNeighborsClassifier, LocalHullClassifier or "
            "prototype='k_nearest'."
        )
    ascending, places = np.unique(asked, return_inverse=True)
    estimators = [
        copy.copy(model).set_params(**{model._k_parameter: k}) for k in ascending.tolist()
    ]
    data = Folds.of(model, X, y, groups, sample_weight, folds)
    score = Scoring(scoring, model, data, unrouted_params(scoring, model, data.weights))
    with model._run() as run:
        answers = answers_of(estimators, data, score.wanted, run)
    errors = [mean_of(losses(data.targets, each.predictions), data.weights) for each in answers]
    scores = np.array([score(each)[0] for each in answers])
    curve = LeaveOneOutCurve(asked, np.array(errors)[places], int(ascending[best_of(scores)]))
    vars(curve)["scores"] = scores[places]
    curve.is_regression = not isinstance(data.targets, Labels)
    curve.folds = data.exclusion.n_groups
    return curve
