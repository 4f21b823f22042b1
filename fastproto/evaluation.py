"""Leave-one-out evaluation, by single rows or by groups, refitting only what must be."""

import copy
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from fastproto._data.files import check_files
from fastproto._data.labels import Labels
from fastproto._data.parameters import check_count
from fastproto._estimators.held_out.answers import (
    MARGINS,
    PROBABILITIES,
    Answers,
    KeptDecisions,
    answers_of,
)
from fastproto._estimators.held_out.folds import Folds, needs_refits
from fastproto._estimators.held_out.judging import as_estimator, unfitted_copy
from fastproto._estimators.held_out.scoring import Scoring, best_of, losses, unrouted_params
from fastproto._estimators.targets import mean_of
from fastproto._jit import Array, Run, default_float_errors
from fastproto.results import LeaveOneOutCurve, LeaveOneOutResult, if_repeated, result_from

__all__ = ["LeaveOneOutCurve", "LeaveOneOutResult", "leave_one_out", "leave_one_out_curve"]

_MOST_KEPT_BYTES = 2**25  # Past this, probabilities are found by a second pass, if they are wanted.


def _probabilities_anew(model: Any, data: Folds, predictions: Array) -> Array:
    with model._run() as run:
        (answers,) = answers_of([model], data, PROBABILITIES, run)
    return if_repeated(predictions, answers.predictions, answers.details())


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

    No row is judged by a model that learned from its label. So CDW, `PrototypeClassifier` and
    pipelines, from which a row cannot be taken out, are refitted on folds.

    Where rows are left out alone, an estimated `V` or `VI`, Gower's ranges and the regulariser
    keep their full-data values.

    Parameters
    ----------
    estimator : a fastproto classifier, KNeighborsRegressor, or a `Pipeline` that ends in one
        It need not be fitted, and is not changed.
    X : array-like of shape (n, d)
    y : array-like of shape (n,)
    groups : array-like of shape (n,), optional
        Labels of any sortable type. Each row is predicted without its whole group, as under
        `LeaveOneGroupOut`. Fold numbers give k-fold cross-validation.
    sample_weight : array-like of shape (n,), optional
        As for the `fit` of the estimator, or of a pipeline's last step. It also weighs the error
        and the confusion matrix.
    folds : int, default=10
        How many seeded, stratified folds an estimator is refitted on, if it must be and there are
        no `groups`.
    n_jobs, progress : optional
        By default the estimator's own.

    Returns
    -------
    LeaveOneOutResult
        With `predictions`, `error`, `confusion`, `classes`, `margins`, `probabilities` and `folds`.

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
    data = Folds.of(as_estimator(model), X, y, groups, sample_weight, folds)
    answers = Answers(data.targets, MARGINS)
    has_probabilities = hasattr(as_estimator(model), "predict_proba")
    # A second pass would repeat the refits, which may be slow and need not be seeded.
    kept = KeptDecisions(math.inf if needs_refits(as_estimator(model)) else _MOST_KEPT_BYTES)
    with model._run() as run:
        for _, rows, decision in model._left_out([model], data, run):
            answers.take(rows, decision, run)
            if has_probabilities:
                kept.take(rows, decision)
    files = getattr(model, "_files", ())  # The margins may be found from its rows, later on.

    def find_margins() -> Array:
        check_files(files)
        return answers.details()

    if kept.is_complete:
        find = functools.partial(kept.probabilities, data.targets, Run(run.workers, False))
    else:
        find = functools.partial(_probabilities_anew, clone(model), data, answers.predictions)
    finders = find_margins, find if has_probabilities else None
    return result_from(data.targets, answers.predictions, data.exclusion, y, *finders)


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
        Or a `Pipeline` that ends in one. It need not be fitted, and is not changed. Its own k is
        ignored.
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
    data = Folds.of(as_estimator(model), X, y, groups, sample_weight, folds)
    score = Scoring(scoring, estimator, data, unrouted_params(scoring, estimator, data.weights))
    with model._run() as run:
        answers = answers_of(estimators, data, score.wanted, run)
    errors = [mean_of(losses(data.targets, each.predictions), data.weights) for each in answers]
    scores = np.array([score(each)[0] for each in answers])
    curve = LeaveOneOutCurve(asked, np.array(errors)[places], int(ascending[best_of(scores)]))
    vars(curve)["scores"] = scores[places]
    curve.is_regression = not isinstance(data.targets, Labels)
    curve.folds = data.exclusion.n_groups
    return curve
