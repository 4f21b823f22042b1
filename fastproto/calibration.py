"""Probabilities, p-values and prediction sets, from any classifier's class distances."""

import itertools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import check_is_fitted

from fastproto._data.arrays import as_weights
from fastproto._data.labels import Labels, class_members
from fastproto._data.parameters import check_number
from fastproto._data.sampling import spread_sample
from fastproto._estimators import pipelines
from fastproto._estimators.classifier import AccuracyMixin, DistanceClassifier
from fastproto._estimators.held_out.calibrator import Calibrator
from fastproto._estimators.held_out.folds import (
    Folds,
    refit_each_fold,
    starts_with_pipeline,
    takes_weights,
)
from fastproto._estimators.held_out.judging import unfitted_copy
from fastproto._estimators.model import Model, Wrapper, warn_caller
from fastproto._jit import TUNING, Array, Run, default_float_errors

__all__ = ["CalibratedClassifier"]

_MOST_FITTED_CELLS = 2**19  # Three coefficients need no more distances than this.
_ROWS_FOR_QUANTILES = 500  # of each class
_FAR = np.finfo(np.float64).max


def _own(distances: Array, class_numbers: Array) -> Array:
    """Each row's distance to its own class."""
    return distances[np.arange(len(distances)), class_numbers]


class _HeldOutDistances:
    """Distances under models that had not seen the rows: to the own class, and some to all."""

    def __init__(self, labels: Labels, weights: Array | None) -> None:
        self.class_numbers = labels.class_numbers
        self.own = np.empty(len(labels))
        present = np.arange(len(labels)) if weights is None else np.flatnonzero(weights)
        self.sampled = spread_sample(present, max(1000, _MOST_FITTED_CELLS // len(labels.classes)))
        self.sample = np.empty((len(self.sampled), len(labels.classes)))

    def take(self, rows: slice | Array, distances: Array) -> None:
        rows = np.arange(*rows.indices(len(self.own))) if isinstance(rows, slice) else rows
        self.own[rows] = _own(distances, self.class_numbers[rows])
        places = np.searchsorted(self.sampled, rows).clip(max=len(self.sampled) - 1)
        is_sampled = self.sampled[places] == rows
        self.sample[places[is_sampled]] = distances[is_sampled]


def _rescaled(distances: Array, final: Array, class_numbers: Array) -> Array:
    """A fold's model may have learned another scale than the final one has, for each class.

    The final model has seen these rows, but that hardly affects their distances to other classes.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = final / distances
    is_usable = (ratios > 0) & (ratios < np.inf)
    is_usable[np.arange(len(ratios)), class_numbers] = False
    columns = (column[usable] for column, usable in zip(ratios.T, is_usable.T, strict=True))
    with np.errstate(over="ignore"):
        return distances * [np.median(column) if len(column) else 1.0 for column in columns]


def _some_of_each_class(class_numbers: Array, weights: Array | None) -> Array:
    present = np.arange(len(class_numbers)) if weights is None else np.flatnonzero(weights)
    members = class_members(class_numbers[present], 0)
    return present[np.concatenate([spread_sample(own, _ROWS_FOR_QUANTILES) for own in members])]


def _by_quantile(distances: Array, by_fold: Array, by_final: Array) -> Array | None:
    """A fold model's distances to a class, on the final model's scale.

    The map matches the two models' quantiles, on members that both were fitted to. None if those
    say nothing, as where each member is its own prototype.
    """
    is_usable = (by_fold > 0) & (by_fold < _FAR) & (by_final > 0) & (by_final < _FAR)
    if 2 * np.count_nonzero(is_usable) <= len(is_usable):
        return None
    source, target = np.sort(by_fold[is_usable]), np.sort(by_final[is_usable])
    return distances * np.interp(distances, source, target / source)


def _calibration_from(collected: _HeldOutDistances, weights: Array | None) -> dict[str, Any]:
    """What a fitted model saves: the odds, and each class's own distances in ascending order."""
    numbers = collected.class_numbers
    sampled = collected.sampled
    odds = Calibrator.fit(
        collected.sample, numbers[sampled], None if weights is None else weights[sampled]
    )
    order = np.lexsort((collected.own, numbers))
    return {
        "odds": tuple(odds),
        "own_distances": collected.own[order],
        "own_weights": None if weights is None else weights[order],
        "class_sizes": np.bincount(numbers, minlength=collected.sample.shape[1]),
    }


class CalibratedClassifier(AccuracyMixin, Wrapper):
    """Adds probabilities, p-values and prediction sets to a classifier that has `class_distances`.

    It learns from each training row's distances under a model that has not seen that row: by
    leave-one-out or, for an estimator that has no such shortcut, by refitting on folds. The
    predictions stay those of the estimator, fitted to all the rows.

    Parameters
    ----------
    estimator : a classifier that has `class_distances`, or a `Pipeline` that ends in one
        It need not be fitted, and is not changed. A `FrozenEstimator` is used as it is, so the rows
        given to `fit` must then be ones that it has not seen.
    folds : int, default=10
        How many seeded, stratified folds are refitted for CDW, `PrototypeClassifier`,
        `LeaveOneOutSearch`, pipelines and other libraries' classifiers. Groups go whole into folds.
    n_jobs, progress : optional
        For the leave-one-out. By default the estimator's own.

    Attributes
    ----------
    estimator_ : the classifier, fitted
    classes_ : ndarray of shape (C,)

    Notes
    -----
    A set holds the true class about as often as its confidence says, for each class, only if new
    rows are drawn as the training rows were. If rows come in groups, and new rows will come from
    new groups, pass `groups`.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = fp.CalibratedClassifier(fp.MEDClassifier("k_nearest")).fit(X[1:], y[1:])
    >>> model.classes_[model.predict_set(X[:1])[0]].tolist()
    [0]
    >>> bool(model.predict_set(16 - X[:1]).any())  # Its negative is no digit at all.
    False
    """

    estimator_: BaseEstimator
    __metadata_request__fit = {"groups": True, "sample_weight": True}

    def __init__(
        self,
        estimator: Any,
        *,
        folds: int = 10,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.estimator = estimator
        self.folds = folds
        self.n_jobs = n_jobs
        self.progress = progress

    def get_metadata_routing(self) -> MetadataRouter:
        """Where scikit-learn's metadata routing sends metadata: here, and to the estimator's `fit`.

        Returns
        -------
        MetadataRouter

        Examples
        --------
        >>> import fastproto as fp
        >>> router = fp.CalibratedClassifier(fp.MEDClassifier()).get_metadata_routing()
        >>> router.consumes("fit", ["sample_weight"])
        {'sample_weight'}
        """
        return self._router()

    def _make_live(self) -> Any:
        return self.estimator_

    def _estimator_weights(self, fit_params: dict[str, Any]) -> Any:
        """The weights that the estimator is fitted with, which need not be the calibration's."""
        routed = self._routed("fit", fit_params)
        weights = fit_params.get("sample_weight")
        if isinstance(self.estimator, FrozenEstimator):
            return None
        if routed is not None:
            passed = dict(routed["estimator"]["fit"])
            weights = passed.pop("sample_weight", None)
            if passed:
                raise TypeError(f"Only sample_weight is passed on to fit, not {min(passed)!r}.")
        elif weights is not None and not takes_weights(self.estimator):
            name = type(self.estimator).__name__
            warn_caller(
                f"{name} takes no sample_weight, so only the calibration uses it.", UserWarning
            )
            return None
        return weights

    def _by_leave_one_out(self, folds: Folds, collected: _HeldOutDistances) -> Any:
        """Fill in `collected` by leave-one-out, and return the estimator that will predict."""
        model = unfitted_copy(self.estimator, self.n_jobs, self.progress)
        with model._run() as run:
            for _, rows, decision in model._left_out([model], folds, run):
                collected.take(rows, decision.class_distances(run))
        if not model.__sklearn_is_fitted__():  # Copies of it were fitted, each without a group.
            return folds.fit(clone(self.estimator))
        return model.set_params(n_jobs=self.estimator.n_jobs, progress=self.estimator.progress)

    def _by_refits(self, folds: Folds, collected: _HeldOutDistances) -> Any:
        final = folds.fit(clone(self.estimator))
        model = clone(self.estimator)
        if isinstance(pipelines.last_step(model)[1], Model):
            pipelines.with_options(model, n_jobs=self.n_jobs)
        with self._run() as run:
            fold_numbers = folds.dealt(self.folds)
            class_numbers = collected.class_numbers
            shared = _some_of_each_class(class_numbers, folds.weights)
            shared_by_final = _own(
                pipelines.class_distances(final, folds.take(shared).X), class_numbers[shared]
            )
            for rows, distances_of in refit_each_fold(model, folds, fold_numbers, run):
                held_out = distances_of(rows)
                by_final = pipelines.class_distances(final, folds.take(rows).X)
                collected.take(rows, _rescaled(held_out, by_final, class_numbers[rows]))
                shared_by_fold = _own(distances_of(shared), class_numbers[shared])
                was_seen = fold_numbers[shared] != fold_numbers[rows[0]]
                for number in np.unique(class_numbers[rows]):
                    is_pair = was_seen & (class_numbers[shared] == number)
                    is_member = class_numbers[rows] == number
                    mapped = _by_quantile(
                        held_out[is_member, number],
                        shared_by_fold[is_pair],
                        shared_by_final[is_pair],
                    )
                    if mapped is not None:
                        collected.own[rows[is_member]] = mapped
        return final

    def _as_frozen(self, folds: Folds, collected: _HeldOutDistances) -> Any:
        with self._run() as run:
            folds.table.check(run)
            row_bytes = 8 * max(len(folds.targets.classes), folds.table.entries_per_row)
            for span in run.spans(len(folds.table), int(TUNING.chunk_bytes / row_bytes)):
                rows = np.arange(span.start, span.stop)
                collected.take(rows, pipelines.class_distances(self.estimator, folds.take(rows).X))
        return self.estimator

    @default_float_errors
    def fit(
        self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None, **fit_params: Any
    ) -> Self:
        """Fit the estimator, and learn how far its rows lie from their classes and from others.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)
        groups : array-like of shape (n,), optional
            As for `leave_one_out`. A row's distances are then taken without its whole group.
        **fit_params
            `sample_weight`. It goes to the estimator, and a row of weight w counts as w rows in the
            probabilities and the p-values.

        Returns
        -------
        self

        Raises
        ------
        TypeError
            If the estimator has no `class_distances`.
        ValueError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CalibratedClassifier(fp.MEDClassifier())
        >>> model.fit([[0], [2], [10], [12]], list("aabb")).estimator_.means_.tolist()
        [[1.0], [11.0]]
        """
        if not pipelines.has_class_distances(inner := self.estimator):
            while isinstance(inner := pipelines.last_step(inner)[1], Wrapper | FrozenEstimator):
                if pipelines.has_class_distances(inner.estimator):
                    break
                inner = inner.estimator
            raise TypeError(
                f"estimator must have class_distances, which {type(inner).__name__} lacks."
                " In place of kNN, try MEDClassifier('k_nearest')."
            )
        folds = Folds.of(self, X, y, groups, self._estimator_weights(fit_params), self.folds)
        table = folds.table
        weights = as_weights(fit_params.get("sample_weight"), len(table))
        if not (isinstance(self.estimator, Model) or starts_with_pipeline(self.estimator)):
            # Other libraries take no `Table`.
            folds = folds._replace(X=table.values if table.columns is None else X)
        if isinstance(self.estimator, FrozenEstimator):
            check_is_fitted(self.estimator)
            classes = np.asarray(self.estimator.classes_)
            if (numbers := folds.targets.numbers_in(classes)).min() < 0:
                raise ValueError("y has a class that the frozen estimator was not fitted to.")
            folds = folds._replace(targets=Labels(classes, numbers))
            judge = self._as_frozen
        elif isinstance(self.estimator, DistanceClassifier) and not self.estimator._needs_refits:
            judge = self._by_leave_one_out
        else:
            judge = self._by_refits
        collected = _HeldOutDistances(folds.targets, weights)
        final = judge(folds, collected)
        saved = _calibration_from(collected, weights)
        return self._adopt(self._draft(*folds.features_of(final), saved, estimator_=final))

    def _from_distances(self, X: ArrayLike, convert: Callable[[Array], Array]) -> Array:
        """Convert distances to probabilities in place, a few rows at a time to save memory."""
        distances = pipelines.class_distances(self.__fastproto_fitted__(), X)
        result = np.require(distances, np.float64, ["W", "O"])
        for span in Run(1).spans(len(result), TUNING.stream_bytes // (8 * result.shape[1])):
            result[span] = convert(result[span])
        return result

    @default_float_errors
    def predict_proba(self, X: ArrayLike) -> Array:
        """Each class's probability. The predicted class has the greatest.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CalibratedClassifier(fp.MEDClassifier())
        >>> model.fit([[0], [2], [10], [12]], list("aabb")).predict_proba([[6]]).tolist()
        [[0.5, 0.5]]
        """
        self._require_fit()
        return self._from_distances(X, Calibrator(*self._saved["odds"]).probabilities)

    def _ranked(self, distances: Array) -> Array:
        own = self._saved["own_distances"]
        weights = self._saved.get("own_weights")
        starts = np.append(0, np.cumsum(self._saved["class_sizes"]))
        p_values = np.empty(distances.shape)
        for number, (start, stop) in enumerate(itertools.pairwise(starts)):
            n_further = stop - start - np.searchsorted(own[start:stop], distances[:, number])
            if weights is None:
                p_values[:, number] = (1 + n_further) / (1 + stop - start)
            else:
                totals = np.append(0, np.cumsum(weights[start:stop][::-1]))
                p_values[:, number] = (1 + totals[n_further]) / (1 + totals[-1])
        return p_values

    @default_float_errors
    def p_values(self, X: ArrayLike) -> Array:
        """How usual each row would be as a member of each class.

        It is (1 + the class's own rows that lay at least as far from it) / (1 + all its rows).

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CalibratedClassifier(fp.MEDClassifier())
        >>> model.fit([[0], [1], [2], [10], [11], [12]], list("aaabbb")).p_values([[2]]).tolist()
        [[0.75, 0.25]]
        """
        return self._from_distances(X, self._ranked)

    def predict_set(self, X: ArrayLike, confidence: float = 0.95) -> Array:
        """Mark the classes whose p-value is above 1 - confidence. None means "none of these".

        A class that has too few rows for so low a p-value is always marked.

        Parameters
        ----------
        X : array-like of shape (m, d)
        confidence : float, default=0.95
            Between 0 and 1.

        Returns
        -------
        ndarray of bool, of shape (m, C)

        Raises
        ------
        ValueError
            If `X` or `confidence` is bad.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CalibratedClassifier(fp.MEDClassifier())
        >>> model = model.fit([[0], [1], [2], [10], [11], [12]], list("aaabbb"))
        >>> model.predict_set([[2], [6]], confidence=0.7).tolist()
        [[True, False], [False, False]]
        """
        if check_number(confidence, "confidence", positive=True) >= 1:
            raise ValueError(f"confidence must be between 0 and 1, not {confidence!r}.")
        # 1 - 0.9 rounds to less than 0.1, and a p-value of exactly a tenth is not above it.
        rounding = np.finfo(np.float32 if isinstance(confidence, np.float32) else np.float64).eps
        return self.p_values(X) > 1 - float(confidence) + float(rounding)
