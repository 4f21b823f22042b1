"""Choosing an estimator's parameters by leave-one-out."""

import copy
import time
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import ParameterGrid
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if

from fastproto._estimators import pipelines
from fastproto._estimators.held_out.answers import answers_of
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.held_out.judging import as_estimator, families, unfitted_copy
from fastproto._estimators.held_out.scoring import Scoring, as_scorer, best_of, unrouted_params
from fastproto._estimators.model import Wrapper, warn_caller
from fastproto._jit import Array, Run, default_float_errors

__all__ = ["LeaveOneOutSearch"]


def _column(candidates: list[dict[str, Any]], name: str) -> Array:
    """A parameter's values, masked where it is not set. Numbers keep a numeric type."""
    places = [at for at, params in enumerate(candidates) if name in params]
    values = [candidates[at][name] for at in places]
    is_numeric = all(isinstance(value, Real | np.bool_) for value in values)
    column = np.ma.masked_all(len(candidates), np.array(values).dtype if is_numeric else object)
    for at, value in zip(places, values, strict=True):
        column[at] = value
    return column


class _Data:
    """The arguments of `fit`. One metric may take missing values, say, that another refuses."""

    def __init__(self, X: Any, y: Any, groups: Any, sample_weight: Any, n_folds: Any) -> None:
        self._given = X, y, groups, sample_weight, n_folds
        self._read: dict[tuple[bool, ...], Folds] = {}

    def read_for(self, model: Any, run: Run) -> Folds:
        """Checked as this model's `fit` would check them."""
        tags = get_tags(as_estimator(model)).input_tags
        if (kind := (tags.allow_nan, tags.categorical, tags.pairwise)) not in self._read:
            folds = Folds.of(as_estimator(model), *self._given)
            folds.table.check(run)
            self._read[kind] = folds
        return self._read[kind]


class _Scores:
    """Each candidate's score, its spread, and the time that it took."""

    def __init__(self, model: Any, candidates: list[dict[str, Any]], scoring: Scoring) -> None:
        self._model = model
        self._candidates = candidates
        self._scoring = scoring
        self.table = np.full((len(candidates), 3), np.nan)
        self.failures: dict[int, Exception] = {}

    def judge(self, family: list[int], data: _Data, run: Run) -> None:
        """Score candidates together. If that fails, bisect, so one bad setting spoils no other."""
        estimators = [copy.copy(self._model).set_params(**self._candidates[at]) for at in family]
        start = time.perf_counter()
        try:
            folds = data.read_for(estimators[0], run)
            answers = answers_of(estimators, folds, self._scoring.wanted, run)
        except (ValueError, TypeError) as error:
            if len(family) == 1:
                self.failures[family[0]] = error
                return
            for half in (family[: len(family) // 2], family[len(family) // 2 :]):
                self.judge(half, data, run.without_progress())
        else:
            self.table[family, :2] = [self._scoring(each) for each in answers]
            self.table[family, 2] = (time.perf_counter() - start) / len(family)

    def report_failures(self) -> None:
        if self.failures:
            at, error = min(self.failures.items())
            if len(self.failures) == len(self._candidates):
                raise error
            message = f"{len(self.failures)} of {len(self._candidates)} settings failed, and score"
            warn_caller(f"{message} NaN. With {self._candidates[at]}: {error}", FitFailedWarning)

    def results(self) -> dict[str, Any]:
        """The scores in the form of `GridSearchCV.cv_results_`."""
        names = dict.fromkeys(name for params in self._candidates for name in params)
        columns = {f"param_{name}": _column(self._candidates, name) for name in names}
        scores, spreads, seconds = self.table.T.copy()
        ranks = rankdata(np.where(np.isnan(scores), np.inf, -scores), "min").astype(np.int32)
        summary = {"mean_test_score": scores, "std_test_score": spreads, "rank_test_score": ranks}
        return {"mean_fit_time": seconds, **columns, "params": self._candidates, **summary}


def _leniency(model: Any) -> tuple[bool, bool]:
    tags = get_tags(as_estimator(model)).input_tags
    return tags.categorical, tags.allow_nan


def _estimator_has(name: str) -> Callable[[Any], bool]:
    def has_it(search: Any) -> bool:
        estimator = getattr(search, "best_estimator_", search.estimator)
        return hasattr(pipelines.last_step(estimator)[1], name)

    return has_it


class LeaveOneOutSearch(Wrapper):
    """`GridSearchCV` for our estimators, by leave-one-out or by groups.

    Settings that differ only in k, the vote's weights or the tie rule share one search. Those that
    differ only in the regulariser or the priors share one set of moments. In a `Pipeline`, those
    that differ only in the last step also share each fold's transformed rows.

    Parameters
    ----------
    estimator : any that `leave_one_out` takes
    param_grid : dict, or list of dicts
        From parameters' names to the values to try, as for `GridSearchCV`.
    scoring : str or scorer, optional
        One of scikit-learn's. It scores all the rows' answers together, not group by group. By
        default it is the accuracy, or minus the mean squared error.
    folds : int, default=10
        As for `leave_one_out`. Every setting is judged on the same folds.
    n_jobs, progress : optional
        For the search. By default the estimator's own.

    Attributes
    ----------
    best_params_ : dict
        The first setting that has the highest score.
    best_score_ : float
    best_index_ : int
    best_estimator_ : estimator
        Fitted to all the rows, with `best_params_`.
    cv_results_ : dict
        Columns for a DataFrame: "params", "param_" and each name, "mean_test_score",
        "std_test_score", "rank_test_score" and "mean_fit_time". The standard deviation is over the
        rows, and is NaN for any score but the default.
    classes_ : ndarray of shape (C,)
        For a classifier.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> grid = {"n_neighbors": range(1, 10), "metric": ["euclidean", "seuclidean"]}
    >>> search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), grid)
    >>> search.fit(*load_wine(return_X_y=True)).best_params_["metric"]
    'seuclidean'
    """

    best_estimator_: BaseEstimator
    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        scoring: Any = None,
        *,
        folds: int = 10,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.scoring = scoring
        self.folds = folds
        self.n_jobs = n_jobs
        self.progress = progress

    def get_metadata_routing(self) -> MetadataRouter:
        """Where scikit-learn's metadata routing sends metadata: as `GridSearchCV` has it.

        Returns
        -------
        MetadataRouter

        Examples
        --------
        >>> import fastproto as fp
        >>> search = fp.LeaveOneOutSearch(fp.MEDClassifier(), {"k": [1]})
        >>> search.get_metadata_routing().consumes("fit", ["groups"])
        {'groups'}
        """
        scorer = as_scorer(self.scoring, self.estimator)
        mapping = MethodMapping().add(caller="fit", callee="score")
        mapping.add(caller="score", callee="score")
        return self._router().add(scorer=scorer, method_mapping=mapping)

    def _make_live(self) -> Any:
        return self.best_estimator_

    @default_float_errors
    def fit(
        self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None, **fit_params: Any
    ) -> Self:
        """Score every setting, and fit the best to all the rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)
        groups : array-like of shape (n,), optional
            As for `leave_one_out`.
        **fit_params
            `sample_weight`, if the estimator takes it. It also weighs the scores. With metadata
            routing, the estimator and the scorer each get what they request.

        Returns
        -------
        self

        Raises
        ------
        TypeError
            If the estimator is not fastproto's.
        ValueError
            If a parameter or the scorer is unknown, if an argument is bad, or if every setting
            fails. The model is then as it was. If only some fail, they score NaN, with a warning.

        Examples
        --------
        >>> import fastproto as fp
        >>> search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), {"n_neighbors": [1, 3]})
        >>> search.fit([[0], [1], [3], [10], [12]], list("aabbb")).best_score_
        0.8
        """
        model = unfitted_copy(self.estimator, self.n_jobs, self.progress)
        if (routed := self._routed("fit", fit_params)) is None:
            weights = fit_params.get("sample_weight")
            score_params = unrouted_params(self.scoring, self.estimator, weights)
        else:
            weights = routed["estimator"]["fit"].get("sample_weight")
            score_params = dict(routed["scorer"]["score"])
        if not (candidates := list(ParameterGrid(self.param_grid))):
            raise ValueError("param_grid has no settings.")
        # This names any parameter that is unknown.
        settings = [copy.copy(model).set_params(**params) for params in candidates]
        sharing = families(candidates, [each._shared_parameters for each in settings])
        most_lenient = max((settings[family[0]] for family in sharing), key=_leniency)
        data = _Data(X, y, groups, weights, self.folds)
        with model._run() as run:
            folds = data.read_for(most_lenient, run)  # What this refuses, every setting would.
            scores = _Scores(
                model, candidates, Scoring(self.scoring, as_estimator(model), folds, score_params)
            )
            for at in run.steps(len(sharing)):
                scores.judge(sharing[at], data, run)
            scores.report_failures()
            results = scores.results()
            index = best_of(results["mean_test_score"])
            best = clone(self.estimator).set_params(**clone(candidates[index], safe=False))
            folds = data.read_for(best, run)
        folds.fit(best)
        fitted = {
            "best_params_": candidates[index],
            "best_score_": float(results["mean_test_score"][index]),
            "best_index_": index,
            "best_estimator_": best,
            "cv_results_": results,
        }
        return self._adopt(self._draft(*folds.features_of(best), {}, **fitted))

    def score(self, X: ArrayLike, y: ArrayLike, **params: Any) -> float:
        """The best estimator's score on other rows: by `scoring`, or else its own.

        Parameters
        ----------
        X : array-like of shape (m, d)
        y : array-like of shape (m,)
        **params
            For the scorer, such as `sample_weight`.

        Returns
        -------
        float

        Examples
        --------
        >>> import fastproto as fp
        >>> search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), {"n_neighbors": [1, 3]})
        >>> search.fit([[0], [1], [3], [10], [12]], list("aabbb")).score([[0], [9]], ["a", "a"])
        0.5
        """
        best = self.__fastproto_fitted__()
        if (routed := self._routed("score", params)) is not None:
            params = routed["scorer"]["score"]
        return float(as_scorer(self.scoring, best)(best, X, y, **params))

    @available_if(_estimator_has("class_distances"))
    def class_distances(self, X: ArrayLike) -> Array:
        """The best estimator's distance from each row to each class.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Examples
        --------
        >>> import fastproto as fp
        >>> search = fp.LeaveOneOutSearch(fp.MEDClassifier(), {"prototype": ["mean", "nearest"]})
        >>> search.fit([[0], [2], [10], [12]], list("aabb")).class_distances([[4]]).tolist()
        [[3.0, 7.0]]
        """
        return pipelines.class_distances(self.__fastproto_fitted__(), X)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: ArrayLike) -> Array:
        """The best estimator's probabilities.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Examples
        --------
        >>> import fastproto as fp
        >>> search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), {"n_neighbors": [1, 3]})
        >>> search.fit([[0], [1], [3], [10], [12]], list("aabbb")).predict_proba([[9]]).tolist()
        [[0.0, 1.0]]
        """
        return self.__fastproto_fitted__().predict_proba(X)

    @available_if(_estimator_has("decision_function"))
    def decision_function(self, X: ArrayLike) -> Array:
        """The best estimator's scores, which are higher for closer classes.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C), or (m,) for two classes

        Examples
        --------
        >>> import fastproto as fp
        >>> search = fp.LeaveOneOutSearch(fp.MEDClassifier(), {"prototype": ["mean", "nearest"]})
        >>> search.fit([[0], [2], [10], [12]], list("aabb")).decision_function([[4]]).tolist()
        [-4.0]
        """
        return self.__fastproto_fitted__().decision_function(X)
