"""The bases of the classifiers: all of them, and those that give each class a distance."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from fastproto._data.labels import place_of
from fastproto._dense import votes
from fastproto._estimators.held_out.folds import Folds, HeldOutResult
from fastproto._estimators.model import Model, describe_foreign
from fastproto._estimators.predictor import Predictor, in_chunks
from fastproto._estimators.targets import accuracy
from fastproto._jit import Array, Run, default_float_errors
from fastproto._search.reducers.reducer import ByDistances, Decision, decision_scores


class AccuracyMixin(ClassifierMixin):
    """Scikit-learn's own `score` refuses many kinds of label that our `fit` takes."""

    def score(
        self, X: ArrayLike | None, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """The share of the rows that are predicted rightly.

        Parameters
        ----------
        X : array-like of shape (m, d)
        y : array-like of shape (m,), or (m, outputs)
            With several columns, a row counts only if all of them are right.
        sample_weight : array-like of shape (m,), optional

        Returns
        -------
        float

        Raises
        ------
        ValueError
            If an argument is bad, or `y` has labels of another kind than the classes.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.MEDClassifier().fit([[0], [10]], [0.5, 1.5]).score([[1], [2]], [0.5, 1.5])
        0.5
        """
        return accuracy(self.predict(X), self._in_fitted_order(y), sample_weight)


class Classifier(AccuracyMixin, Model):
    classes_: Any
    # Settings that differ only in these can share one search, or one summary of the rows.
    _shared_parameters: tuple[str, ...] = ()
    _k_parameter: str | None = None  # The one of those that is a number of neighbours.
    _needs_refits = False  # Whether a row can be left out only by fitting again without it.
    _keeps_rows = False  # If so, its `_decisions` serve several settings from one search.

    def __fastproto_fit_spec__(self) -> Any:
        """A `NeighborSpec` or a `MomentSpec`, or None if it trains on one machine only."""
        return None

    def _predictor(self) -> Predictor:
        return self._live

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        """Judge each row without it, or its group, under each of some unfitted estimators.

        This is the first of them, and may be fitted. They differ only in `_shared_parameters`.
        """
        raise NotImplementedError

    def _decision_among(self, X: Any, places: Array, n_classes: int) -> Decision:
        """For new rows, with this model's classes at these places among a larger number."""
        raise NotImplementedError


def require_classifier(estimator: Any) -> Classifier:
    if not isinstance(estimator, Classifier):
        raise TypeError(
            f"estimator must be a fastproto classifier, not {describe_foreign(estimator)}"
        )
    return estimator


class DistanceClassifier(Classifier):
    _score_kind = votes.DISTANCES  # What its class distances are.

    def _decision_among(self, X: Any, places: Array, n_classes: int) -> Decision:
        found = self.class_distances(X)
        distances = np.full((len(found), n_classes), np.inf)
        distances[:, places] = found
        return ByDistances(distances.argmin(axis=1), distances, self._score_kind)

    @default_float_errors
    def class_distances(self, X: ArrayLike) -> Array:
        """Each row's distance to each class. The least in a row is the prediction.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)
            In the order of `classes_`; infinite for a class that has no rows.

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.MEDClassifier().fit([[0], [2], [10]], ["a", "a", "b"])
        >>> model.class_distances([[4]])
        array([[3., 6.]])
        """
        table = self._queries(X)
        predictor = self._predictor()
        with self._run() as run:
            return in_chunks(table, predictor.chunk_rows(table), predictor.distances, run)

    @default_float_errors
    def predict(self, X: ArrayLike) -> Array:
        """The closest class to each row. A tie goes to the earlier one in `classes_`.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.MEDClassifier().fit([[0], [2], [10]], ["a", "a", "b"])
        >>> model.predict([[4], [8]]).tolist()
        ['a', 'b']
        """
        table = self._queries(X)
        predictor = self._predictor()
        with self._run() as run:
            return self.classes_[predictor.predict(table, run)]

    def decision_function(self, X: ArrayLike) -> Array:
        """Scores that are higher for closer classes, in scikit-learn's form.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C), or (m,) for two classes
            Minus `class_distances`. For two classes, the first distance less the second.

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.MEDClassifier().fit([[0], [2], [10]], ["a", "a", "b"])
        >>> model.decision_function([[4], [8]])
        array([-3.,  5.])
        """
        return decision_scores(self.class_distances(X))

    def _two_class_numbers(self, a: Any, b: Any, present: Array) -> tuple[int, int]:
        """The numbers of two different classes, both of which must be among those `present`."""
        first, second = (place_of(label, self.classes_) for label in (a, b))
        for label, number in (a, first), (b, second):
            if number < 0 or not present[number]:
                raise ValueError(f"{label!r} is not a class that this model has seen.")
        if first == second:
            raise ValueError(f"A boundary needs two different classes, not {a!r} twice.")
        return first, second


class IncrementalClassifier(DistanceClassifier):
    """A classifier that can learn batch by batch."""

    def _add_batch(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> Self:
        raise NotImplementedError

    @default_float_errors
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add a batch of rows. The model becomes the one that `fit` gives on all the batches.

        If the rows so far are too few to estimate a covariance or a metric, the warning or error
        about that waits for the next prediction. But a model that keeps its rows raises it now.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)
        classes : array-like, optional
            Every class that there will be. Without it, new classes may come at any time.
        sample_weight : array-like of shape (n,), optional
            A row of weight w counts as w copies of that row.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the batch has a bad value, other features than the earlier ones, or a class that
            `classes` did not list. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.MEDClassifier().partial_fit([[0], [10]], ["a", "b"])
        >>> model.partial_fit([[2]], ["a"]).means_.tolist()
        [[1.0], [10.0]]
        """
        return self._add_batch(X, y, classes, sample_weight)
