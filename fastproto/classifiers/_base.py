"""The bases of the classifiers: all of them, and those that give each class a distance."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._model import Model
from fastproto.classifiers._left_out.folds import Folds
from fastproto.classifiers._left_out.judgements import Judged
from fastproto.classifiers._predictor import Predictor, in_chunks
from fastproto.classifiers._recipes import Recipe


class Classifier(ClassifierMixin, Model):
    classes_: Any
    # Settings that differ only in these can share one search, or one summary of the rows.
    _shared_parameters: tuple[str, ...] = ()
    _k_parameter: str | None = None  # The one of those that is a number of neighbours.

    def __fastproto_recipe__(self) -> Recipe | None:
        """How this classifier learns, or None if it can be trained on one machine only."""
        return None

    def _predictor(self) -> Predictor:
        return self._live

    def _left_out(self, variants: Sequence[Any], folds: Folds, run: Run) -> Iterator[Judged]:
        """Judge each row without it, or its group, under each of some unfitted estimators.

        This is the first of them, and may be fitted. They differ only in `_shared_parameters`.
        """
        raise NotImplementedError


def decision_scores(distances: Array) -> Array:
    """`decision_function`, from `class_distances`."""
    if distances.shape[1] != 2:
        return -distances
    first, second = distances.T  # Under some metrics both may be infinite.
    return np.subtract(first, second, out=np.zeros(len(first)), where=first != second)


def require_classifier(estimator: Any) -> Classifier:
    if not isinstance(estimator, Classifier):
        kind = type(estimator).__name__
        raise TypeError(f"estimator must be a fastproto classifier, not {kind}.")
    return estimator


class DistanceClassifier(Classifier):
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
        table, predictor = self._queries(X), self._predictor()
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
        table, predictor = self._queries(X), self._predictor()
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
        known = {self.classes_[at]: int(at) for at in np.flatnonzero(present)}
        for label in (a, b):
            if label not in known:
                raise ValueError(f"{label!r} is not a class that this model has seen.")
        if known[a] == known[b]:
            raise ValueError(f"A boundary needs two different classes, not {a!r} twice.")
        return known[a], known[b]
