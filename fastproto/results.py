"""What leave-one-out returns."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastproto._data.frames import is_pandas
from fastproto._data.labels import Labels
from fastproto._data.sparse_formats import SparseRows
from fastproto._estimators.held_out.folds import Exclusion
from fastproto._estimators.held_out.scoring import losses
from fastproto._estimators.targets import mean_of
from fastproto._jit import Array, cached_property, default_float_errors
from fastproto._jit.memory import refuse_oversized

__all__ = ["LeaveOneOutCurve", "LeaveOneOutResult"]

_MOST_LISTED = 3  # The classes or the values of k that a summary names.
_MOST_PICKLED_CELLS = 2**22  # More probabilities than this are saved only if they have been read.


def _left_out(folds: int | None) -> str:
    return "each left out alone" if folds is None else f"left out in {folds} folds"


def _error_text(error: float, is_regression: bool) -> str:
    return f"{error:.4g}" if is_regression else f"{error:.2%}"


class _ResultFields(NamedTuple):
    predictions: Array
    error: float
    confusion: SparseRows  # Or a dense array. These two are None for a regressor.
    classes: Array | None


class LeaveOneOutResult(_ResultFields):
    """What `leave_one_out` found. As a named tuple it has the first four of these.

    For a regressor `confusion`, `classes`, `margins` and `probabilities` are None.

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
    probabilities : ndarray of shape (n, C), or None
        Each row's held-out `predict_proba`, if the classifier has that.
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
    _targets: Any = None  # `Labels`, or a regressor's values
    _index: Any = None  # The index of `y`, if pandas held it.

    def _found(self, name: str) -> Any:
        find = vars(self).get(f"_find_{name}")
        found = find and default_float_errors(find)()
        vars(self).pop(f"_find_{name}", None)
        return found

    @cached_property
    def margins(self) -> Any:
        """The nearest-member rule takes another search for them, so they wait to be asked for."""
        return self._found("margins")

    @cached_property
    def probabilities(self) -> Any:
        """With many rows and classes they are large, so they wait to be asked for."""
        return self._found("probabilities")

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
        state = {"margins": self.margins, "folds": self.folds, "_index": self._index}
        state["_targets"] = None if self._targets is None else np.asarray(self._targets)
        is_large = (
            self.classes is not None
            and len(self.predictions) * len(self.classes) > _MOST_PICKLED_CELLS
        )
        if is_large and "_find_probabilities" in vars(self):
            state["_find_probabilities"] = _refuse_unsaved
        else:
            state["probabilities"] = self.probabilities
        return type(self), fields, state

    def to_frame(self) -> Any:
        """A pandas frame with a row for each row of `X`.

        Returns
        -------
        pandas.DataFrame
            With the columns "true" and "predicted". A classifier's also has "margin" and, if there
            are probabilities, "p(a)" for each class a. If `y` had an index, the frame has it too.

        Examples
        --------
        >>> import fastproto as fp
        >>> result = fp.leave_one_out(fp.KNeighborsClassifier(1), [[0], [4], [6]], list("aab"))
        >>> result.to_frame().nsmallest(1, "margin")
          true predicted  margin  p(a)  p(b)
        1    a         b    -1.0   0.0   1.0
        """
        import pandas

        columns: dict[str, Array] = {}
        for name, values in ("true", self._targets), ("predicted", self.predictions):
            if values is not None and (values := np.asarray(values)).ndim == 1:
                columns[name] = values
            elif values is not None:
                columns |= {f"{name} {at}": column for at, column in enumerate(values.T)}
        if self.margins is not None:
            columns["margin"] = self.margins
        if self.classes is not None and self.probabilities is not None:
            names = (f"p({label})" for label in self.classes)
            columns |= dict(zip(names, self.probabilities.T, strict=True))
        return pandas.DataFrame(columns, self._index)

    def _worst_classes(self) -> str:
        counts = scipy.sparse.csr_array(super().confusion)
        totals = np.ravel(counts.sum(axis=1))
        shares = (totals - counts.diagonal()) / np.where(totals > 0, totals, 1)
        worst = np.argsort(-shares, kind="stable")[:_MOST_LISTED]
        assert self.classes is not None
        return ", ".join(f"{str(self.classes[at]):.20} {shares[at]:.2%}" for at in worst)

    def __repr__(self) -> str:
        lines = [f"LeaveOneOutResult of {len(self.predictions):,} rows, {_left_out(self.folds)}"]
        if self.classes is None:
            lines += [f"mean squared error: {_error_text(self.error, True)}"]
        else:
            lines += [f"error: {_error_text(self.error, False)}"]
            lines += [f"highest errors of {len(self.classes):,} classes: {self._worst_classes()}"]
        return "\n  ".join(lines)


def _refuse_unsaved() -> Array:
    raise ValueError("The probabilities were too large to save. Read them before you pickle this.")


def result_from(
    targets: Any,
    predictions: Array,
    exclusion: Exclusion,
    y: Any,
    find_margins: Callable[[], Array] | None = None,
    find_probabilities: Callable[[], Array] | None = None,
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
        vars(result).update(_find_margins=find_margins)
        if find_probabilities is not None:
            vars(result).update(_find_probabilities=find_probabilities)
    else:
        result = LeaveOneOutResult(predictions, error, None, None)
    result.folds = exclusion.n_groups
    result._targets = targets
    result._index = y.index if is_pandas(y, "Series") or is_pandas(y, "DataFrame") else None
    return result


def if_repeated(predictions: Array, again: Array, probabilities: Array) -> Array:
    """Probabilities from a second pass over the rows, provided that it predicted alike."""
    if not np.array_equal(predictions, again):
        raise ValueError("X has changed since leave_one_out, so its probabilities cannot be found.")
    return probabilities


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

    def to_frame(self) -> Any:
        """A pandas frame with a row for each k.

        Returns
        -------
        pandas.DataFrame
            With the columns "k", "error" and "score".

        Examples
        --------
        >>> import fastproto as fp
        >>> X, y = [[0], [1], [3], [10], [12]], ["a", "a", "b", "b", "b"]
        >>> fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y, ks=[1, 3]).to_frame()
           k  error  score
        0  1    0.2    0.8
        1  3    0.6    0.4
        """
        import pandas

        return pandas.DataFrame({"k": self.ks, "error": self.errors, "score": self.scores})

    def __repr__(self) -> str:
        ks = np.asarray(self.ks)
        best = np.lexsort((ks, -self.scores))[:_MOST_LISTED]
        name = "mean squared error" if self.is_regression else "error"
        lines = [f"LeaveOneOutCurve of {len(ks)} values of k, with rows {_left_out(self.folds)}"]
        lines += [f"best_k: {self.best_k}"]
        for at in best:
            error = _error_text(self.errors[at], self.is_regression)
            lines += [f"k = {ks[at]}: score {self.scores[at]:.4g}, {name} {error}"]
        return "\n  ".join(lines)
