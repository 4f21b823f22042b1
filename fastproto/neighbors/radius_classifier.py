"""The vote of the training rows within a radius."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from fastproto._data.labels import in_common_type, one_label, place_of
from fastproto._data.table import Table
from fastproto._estimators.held_out.folds import Folds, HeldOutResult, by_search
from fastproto._estimators.model import warn_caller
from fastproto._estimators.neighbors import model
from fastproto._estimators.neighbors.searches import RadiusSearches
from fastproto._estimators.neighbors.source import Queries
from fastproto._jit import TUNING, Array, Run, default_float_errors
from fastproto._search.collectors.within import MatchLists
from fastproto._search.reducers.class_weights import check_class_weight, unless_all_zero
from fastproto._search.reducers.reducer import ByShares, TrainingData
from fastproto._search.reducers.votes import as_weighting, weigh_matches

__all__ = ["RadiusNeighborsClassifier"]


def _suits(label: Any, classes: Array) -> bool:
    """Whether a value is one label, of the same kind as the classes."""
    kinds = ("U" if isinstance(label, str) else np.asarray(label).dtype.kind) + classes.dtype.kind
    is_alike = kinds[0] == kinds[1] or kinds[1] == "O" or kinds in ("iu", "ui", "if", "uf", "UT")
    return np.ndim(label) == 0 and is_alike


def _outlier_labels(given: Any, by_output: list[Array], numbers: list[Array]) -> list[Any] | None:
    if given is None:
        return None
    if isinstance(given, str) and given == "most_frequent":
        pairs = zip(by_output, numbers, strict=True)
        return [classes[np.bincount(each).argmax()] for classes, each in pairs]
    is_list = np.iterable(given) and not isinstance(given, str | bytes)
    labels = list(given) if is_list else [given] * len(by_output)
    if len(labels) != len(by_output):
        raise ValueError(
            f"outlier_label has {len(labels)} labels, but y has {len(by_output)} column(s)."
        )
    for label, classes in zip(labels, by_output, strict=True):
        if not _suits(label, classes):
            raise TypeError(
                f"outlier_label must be a label of y's type, {classes.dtype}, not {label!r}."
            )
    return labels


def _with_label(classes: Array, label: Any) -> Array:
    """The classes, and then the label if it is not among them."""
    if place_of(label, classes) >= 0:
        return classes
    return np.concatenate(in_common_type(classes, one_label(label)))


def _of_other_groups(found: MatchLists, query_groups: Array, groups: Array) -> MatchLists:
    is_kept = groups[found.ids] != np.repeat(query_groups, np.diff(found.offsets))
    offsets = np.append(0, np.cumsum(is_kept))[found.offsets]
    return MatchLists(found.distances[is_kept], found.ids[is_kept], offsets)


@model.stands_in_for_scikit_learn
class RadiusNeighborsClassifier(RadiusSearches, model.Voter):
    """The training rows within a radius vote. A tie goes to the earlier class in `classes_`.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    radius : float, default=1.0
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        How much each neighbour counts: equally, by 1 / distance, or by a function from distances to
        weights. It gets an array that holds an array for each row.
    outlier_label : label, "most_frequent", a list of labels, or None, default=None
        What to predict for a row that has no neighbour. A list has one for each column of `y`. With
        None, such a row is an error.
    class_weight : dict, "balanced" or None, default=None
        As for `KNeighborsClassifier`.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, progress
        As for `NearestNeighbors`.

    Attributes
    ----------
    n_samples_fit_, effective_metric_, effective_metric_params_
        As for `NearestNeighbors`.
    classes_ : ndarray of shape (C,), or a list of those if `y` had several columns
    outputs_2d_ : bool
    outlier_label_ : list or None
        One for each column of `y`.

    Examples
    --------
    >>> from fastproto.neighbors import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(2, outlier_label="most_frequent")
    >>> model.fit([[0], [1], [5]], ["a", "a", "b"]).predict([[4], [50]]).tolist()
    ['b', 'a']
    """

    outlier_label_: list[Any] | None

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        class_weight: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.radius = radius
        self.weights = weights
        self.outlier_label = outlier_label
        self.class_weight = class_weight
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Keep the training rows and their labels.

        Parameters
        ----------
        X : array-like of shape (n, d), or (n, n) if the metric is "precomputed"
        y : array-like of shape (n,) or (n, outputs)
            Labels of any sortable type.

        Returns
        -------
        self

        Raises
        ------
        ValueError, TypeError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> from fastproto.neighbors import RadiusNeighborsClassifier
        >>> RadiusNeighborsClassifier(outlier_label=-1).fit([[0], [5]], [3, 4]).outlier_label_
        [-1]
        """

        def read_targets(count: int) -> model.Targets:
            saved, fitted = self._read_labels(y, count)
            classes = fitted["classes_"] if fitted["outputs_2d_"] else [fitted["classes_"]]
            labels = _outlier_labels(self.outlier_label, classes, saved["codes"])
            return model.Targets(saved, fitted | {"outlier_label_": labels})

        as_weighting(self.weights)
        check_class_weight(self.class_weight)
        return self._fit(X, read_targets)

    def _tallies(
        self, queries: Queries, run: Run, groups: Array | None = None
    ) -> Iterator[tuple[slice, int, Array]]:
        """(some queries, a column of y, each class's votes). An outlier's are all zero."""
        source, outputs = self._live
        check_class_weight(self.class_weight)
        outputs = [each.leaving_out(groups) for each in outputs] if queries is None else outputs
        most_queries = TUNING.chunk_bytes // (8 * max(each.n_classes for each in outputs)) + 1
        for span, found in source.within_in_chunks(queries, self.radius, most_queries, run):
            found = found if groups is None else _of_other_groups(found, groups[span], groups)
            weights = weigh_matches(self.weights, found)
            count = span.stop - span.start
            owners = np.repeat(np.arange(count), np.diff(found.offsets))
            is_outlier = np.bincount(owners, weights, count) == 0
            if self.outlier_label_ is None and is_outlier.any():
                raise ValueError(
                    f"No neighbors found for row {span.start + is_outlier.argmax()} of X. Use a "
                    "larger radius, or set outlier_label."
                )
            for output, training in enumerate(outputs):
                cells = owners * training.n_classes + training.class_numbers[found.ids]
                tally = np.bincount(cells, weights, count * training.n_classes).reshape(count, -1)
                yield span, output, self._weighed_by_class(tally, span.start, training)

    def _weighed_by_class(self, tally: Array, first_query: int, training: TrainingData) -> Array:
        if self.class_weight is None:
            return tally
        assert training.totals is not None
        rows, classes = np.nonzero(tally)
        scaled = np.zeros(tally.shape)
        scaled[rows, classes] = training.totals.scaled(
            self.class_weight, tally[rows, classes], classes, first_query + rows
        )
        return unless_all_zero(scaled, tally)

    def _outlier_class(self, output: int) -> int:
        """The outlier label's class number, or one past the last if it is not a class."""
        assert self.outlier_label_ is not None
        classes = self._classes_by_output()[output]
        label = self.outlier_label_[output]
        return place_of(label, classes) % (len(classes) + 1)

    def _warn_of_new_labels(self, outputs: set[int]) -> None:
        """Warn for each column of y in which outliers got a label that is not a class."""
        for output in sorted(outputs):
            if self._outlier_class(output) == self._live.targets[output].n_classes:
                assert self.outlier_label_ is not None
                message = f"Outlier label {self.outlier_label_[output]} is not in training classes."
                warn_caller(f"{message} Outliers get a probability of 0 for each.", UserWarning)

    def _winners(self, queries: Queries, run: Run) -> Array:
        """(outputs, m) class numbers."""
        winners = np.empty((len(self._live.targets), self._live.source.count(queries)), np.int64)
        with_outliers = set()
        for span, output, tally in self._tallies(queries, run):
            winners[output, span] = tally.argmax(axis=1)
            if (is_outlier := ~tally.any(axis=1)).any():
                winners[output, span][is_outlier] = self._outlier_class(output)
                with_outliers.add(output)
        self._warn_of_new_labels(with_outliers)
        return winners

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        return by_search(estimators, folds, self._estimates_metric(), run)

    def _outlier_classes(self, rows: Array, groups: Array | None) -> Array | int:
        """These rows' outlier classes. Without a group, another class may be most frequent."""
        numbers, n_classes = self._live.targets[0][:2]
        if groups is None or not np.array_equal(self.outlier_label, "most_frequent"):
            return self._outlier_class(0)
        counts = csr_array((np.ones(len(groups)), (groups, numbers)), (groups.max() + 1, n_classes))
        return (counts.sum(axis=0) - counts[groups[rows]].toarray()).argmax(axis=1)

    def _decisions(
        self, estimators: Sequence[Any], queries: Table | None, groups: Array | None, run: Run
    ) -> Iterator[HeldOutResult]:
        if self.outlier_label_ is not None and self._outlier_class(0) == len(self.classes_):
            raise ValueError(
                "leave_one_out needs an outlier_label that is one of the classes. predict(None) "
                "takes any."
            )
        for span, _, tally in self._tallies(queries, run, groups):
            if len(outliers := np.flatnonzero(~tally.any(axis=1))):
                tally[outliers, self._outlier_classes(span.start + outliers, groups)] = 1
            yield 0, span, ByShares(tally)

    @default_float_errors
    def predict(self, X: ArrayLike | None) -> Array:
        """The class with the most votes for each row.

        Parameters
        ----------
        X : array-like of shape (m, d), or None
            None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (m,) or (m, outputs)

        Raises
        ------
        ValueError
            If `X` is bad, or a row has no neighbour and there is no `outlier_label`.

        Examples
        --------
        >>> from fastproto.neighbors import RadiusNeighborsClassifier
        >>> RadiusNeighborsClassifier(3).fit([[0], [1], [3]], [7, 7, 8]).predict([[5]]).tolist()
        [8]
        """
        queries = self._queries_or_self(X)
        by_output = self._classes_by_output()
        with self._run() as run:
            winners = self._winners(queries, run)
        if self.outlier_label_ is not None:
            by_output = list(map(_with_label, by_output, self.outlier_label_))
        results = [names[numbers] for names, numbers in zip(by_output, winners, strict=True)]
        return np.column_stack(results) if self.outputs_2d_ else results[0]

    @default_float_errors
    def predict_proba(self, X: ArrayLike | None) -> Any:
        """Each class's share of the vote for each row.

        Parameters
        ----------
        X : array-like of shape (m, d), or None
            None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (m, C), or a list of those if `y` had several columns
            An outlier has 1 for its label, or all zeros if that is not among the classes.

        Raises
        ------
        ValueError
            As for `predict`.
        MemoryError
            If the result would not fit in memory.

        Examples
        --------
        >>> from fastproto.neighbors import RadiusNeighborsClassifier
        >>> RadiusNeighborsClassifier(1).fit([[0], [2], [9]], [7, 8, 8]).predict_proba([[1]])
        array([[0.5, 0.5]])
        """
        queries = self._queries_or_self(X)
        results = self._empty_shares(self._live.source.count(queries))
        with_outliers = set()
        with self._run() as run:
            for span, output, tally in self._tallies(queries, run):
                totals = tally.sum(axis=1, keepdims=True)
                shares = results[output][span]
                shares[:] = tally / np.where(totals, totals, 1)
                if (is_outlier := totals[:, 0] == 0).any():
                    shares[is_outlier] = np.arange(tally.shape[1]) == self._outlier_class(output)
                    with_outliers.add(output)
        self._warn_of_new_labels(with_outliers)
        return results if self.outputs_2d_ else results[0]
