"""Probabilities, p-values and prediction sets, from any classifier's class distances."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, clone
from sklearn.utils import _safe_indexing

from fastproto._data.parameters import check_number
from fastproto._data.sampling import spread_indices
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto.classifiers._base import DistanceClassifier
from fastproto.classifiers._left_out.answers import unfitted_copy
from fastproto.classifiers._left_out.folds import Folds
from fastproto.classifiers._odds import Odds
from fastproto.classifiers._weighted_classifier import WeightedClassifier
from fastproto.classifiers._wrapper import Wrapper
from fastproto.classifiers.prototype import PrototypeClassifier

__all__ = ["CalibratedClassifier"]

_N_FOLDS = 5
_MOST_FITTED_CELLS = 2**19  # Three coefficients need no more distances than this.


class _HonestDistances:
    """By models that had not seen the rows: each row's to its own class, and a sample's to all."""

    def __init__(self, class_numbers: Array, n_classes: int) -> None:
        self.class_numbers, self.own = class_numbers, np.empty(len(class_numbers))
        self.sampled = spread_indices(len(self.own), max(1000, _MOST_FITTED_CELLS // n_classes))
        self.sample = np.empty((len(self.sampled), n_classes))

    def take(self, rows: slice | Array, distances: Array) -> None:
        rows = np.arange(*rows.indices(len(self.own))) if isinstance(rows, slice) else rows
        self.own[rows] = distances[np.arange(len(rows)), self.class_numbers[rows]]
        places = np.searchsorted(self.sampled, rows).clip(max=len(self.sampled) - 1)
        is_sampled = self.sampled[places] == rows
        self.sample[places[is_sampled]] = distances[is_sampled]


def _fold_numbers(folds: Folds) -> Array:
    """Each class's rows, or else the groups from the largest down, are dealt out in turn."""
    random = np.random.default_rng(0)
    keys = folds.targets.class_numbers if folds.groups is None else -np.bincount(folds.groups)
    numbers = np.empty(len(keys), np.int64)
    numbers[np.lexsort((random.permutation(len(keys)), keys))] = np.arange(len(keys)) % _N_FOLDS
    return numbers if folds.groups is None else numbers[folds.groups]


def _rescaled(distances: Array, final: Array, class_numbers: Array) -> Array:
    """A fold's model may have learned another scale than the final one has, for each class.

    The final model has seen these rows, but that hardly affects their distances to other classes.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = final / distances
    is_usable = (ratios > 0) & (ratios < np.inf)
    is_usable[np.arange(len(ratios)), class_numbers] = False
    columns = (column[usable] for column, usable in zip(ratios.T, is_usable.T, strict=True))
    return distances * [np.median(column) if len(column) else 1.0 for column in columns]


class CalibratedClassifier(ClassifierMixin, Wrapper):
    """Adds probabilities, p-values and prediction sets to a classifier that has `class_distances`.

    It learns from the training rows' leave-one-out distances. For CDW, `PrototypeClassifier` and
    other libraries' classifiers those would be optimistic, so it fits five more models, each
    without a fifth of the rows. The predictions stay those of the estimator, fitted to all the
    rows.

    Parameters
    ----------
    estimator : a classifier that has `class_distances`
        It need not be fitted, and is not changed.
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

    estimator_: Any

    def __init__(
        self, estimator: Any, *, n_jobs: int | None = None, progress: bool | None = None
    ) -> None:
        self.estimator, self.n_jobs, self.progress = estimator, n_jobs, progress

    def _make_live(self) -> Any:
        return self.estimator_

    def _leave_out(self, folds: Folds, honest: _HonestDistances) -> Any:
        """Returns the estimator, fitted to all the rows."""
        model = unfitted_copy(self.estimator, self.n_jobs, self.progress)
        with model._run() as run:
            for _, rows, judgement in model._left_out([model], folds, run):
                honest.take(rows, judgement.class_distances(run))
        if folds.groups is not None:  # The model may have been left without the last group.
            return folds.fit(clone(self.estimator))
        return model.set_params(n_jobs=self.estimator.n_jobs, progress=self.estimator.progress)

    def _hold_out(self, X: Any, final: Any, folds: Folds, honest: _HonestDistances) -> None:
        numbers, labels = _fold_numbers(folds), np.asarray(folds.targets)
        X = folds.table.values if folds.table.columns is None else X  # Other libraries want names.
        has_choices = isinstance(final, PrototypeClassifier)
        with Run(self.n_jobs, self.progress) as run:
            for fold in run.steps(numbers.max() + 1):
                held, rest = np.flatnonzero(numbers == fold), np.flatnonzero(numbers != fold)
                rows = _safe_indexing(X, held)
                model = final._with_same_choices() if has_choices else clone(self.estimator)
                distances = np.full((len(held), len(final.classes_)), np.inf)
                if len(np.unique(honest.class_numbers[rest])) > 1:
                    model.fit(_safe_indexing(X, rest), labels[rest])
                    present = np.searchsorted(final.classes_, model.classes_)
                    distances[:, present] = model.class_distances(rows)
                if not has_choices:
                    own = honest.class_numbers[held]
                    distances = _rescaled(distances, final.class_distances(rows), own)
                honest.take(held, distances)

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the estimator, and learn how far its rows lie from their classes and from others.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)
        groups : array-like of shape (n,), optional
            As for `leave_one_out`. A row's distances are then taken without its whole group.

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
        if not hasattr(self.estimator, "class_distances"):
            raise TypeError(
                f"estimator must have class_distances, which {type(self.estimator).__name__} lacks."
                " In place of kNN, try MEDClassifier('k_nearest')."
            )
        folds, final = Folds.of(self, X, y, groups, None), clone(self.estimator)
        labels = folds.targets
        honest = _HonestDistances(labels.class_numbers, len(labels.classes))
        if isinstance(final, DistanceClassifier) and not isinstance(final, WeightedClassifier):
            final = self._leave_out(folds, honest)
        else:
            self._hold_out(X, final.fit(X, np.asarray(labels)), folds, honest)
        odds = Odds.fit(honest.sample, labels.class_numbers[honest.sampled])
        saved = {
            "odds": tuple(odds),
            "own_distances": honest.own[np.lexsort((honest.own, labels.class_numbers))],
            "class_sizes": np.bincount(labels.class_numbers),
        }
        table = folds.table
        return self._adopt(self._draft(table.width, table.columns, saved, estimator_=final))

    def _from_distances(self, X: ArrayLike, convert: Callable[[Array], Array]) -> Array:
        """In place, a few rows at a time, so that nothing else is as large as the result."""
        result = np.require(self.__fastproto_fitted__().class_distances(X), np.float64, ["W", "O"])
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
        return self._from_distances(X, Odds(*self._saved["odds"]).probabilities)

    def _ranked(self, distances: Array) -> Array:
        by_class = np.split(
            self._saved["own_distances"], np.cumsum(self._saved["class_sizes"])[:-1]
        )
        pairs = zip(by_class, distances.T, strict=True)
        counts = [1 + len(own) - np.searchsorted(own, column) for own, column in pairs]
        return np.column_stack(counts) / (1 + self._saved["class_sizes"])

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
        return self.p_values(X) > 1 - confidence
