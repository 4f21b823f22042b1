"""The vote of the k nearest neighbours."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from fastproto._data.parameters import check_choice, check_count
from fastproto._estimators.neighbors.model import Voter, stands_in_for_scikit_learn
from fastproto._estimators.neighbors.options import MetricChoice
from fastproto._estimators.neighbors.searches import NearestReduction
from fastproto._estimators.neighbors.source import Queries
from fastproto._jit import Array, Run, default_float_errors
from fastproto._search.dataset import check_k
from fastproto._search.reducers.class_weights import check_class_weight
from fastproto._search.reducers.reducer import Decision
from fastproto._search.reducers.votes import Vote, as_weighting

__all__ = ["KNeighborsClassifier"]


def _vote(k: Any, weights: Any, tie_break: Any, class_weight: Any) -> Vote:
    check_class_weight(class_weight)
    k = check_count(k, "n_neighbors")
    tie_break = check_choice(tie_break, "tie_break", ("first", "nearest"))
    return Vote(k, as_weighting(weights), tie_break == "nearest", class_weight)


# Making a vote would be a tenth of the time that a single row takes.
_remembered_vote = functools.lru_cache(64)(_vote)


@stands_in_for_scikit_learn
class KNeighborsClassifier(NearestReduction, Voter):
    """Exact k-nearest neighbours (kNN): the `n_neighbors` nearest training rows vote.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        How much each neighbour's vote counts: equally, by 1 / distance, or by a function from an
        array of distances to an array of weights.
    algorithm, leaf_size, p, metric, metric_params
        As for `NearestNeighbors`.
    tie_break : {"first", "nearest"}, default="first"
        A tied vote goes to the earlier class in `classes_`, or to the one with the nearest member.
    class_weight : dict, "balanced" or None, default=None
        Scales each vote by its class. A class that a dict does not name weighs 1. "balanced" gives
        every class the same total weight. If `y` has several columns, it may be a list of dicts.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (C,), or a list of those if `y` had several columns
    outputs_2d_ : bool
    n_samples_fit_, effective_metric_, effective_metric_params_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> import fastproto as fp
    >>> model = fp.KNeighborsClassifier(3).fit([[0], [1], [2], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[1.4], [8]]).tolist()
    ['a', 'b']
    """

    _shared_parameters = ("n_neighbors", "weights", "tie_break", "class_weight")

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        tie_break: str = "first",
        class_weight: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.tie_break = tie_break
        self.class_weight = class_weight
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    def _reducer(self) -> Vote:
        k = self.n_neighbors
        is_plain = type(k) is int and type(self.weights) is str and type(self.tie_break) is str
        make = _remembered_vote if is_plain and self.class_weight is None else _vote
        return make(k, self.weights, self.tie_break, self.class_weight)

    def _check_options(self, choice: MetricChoice) -> None:
        """Accept any metric with any `algorithm`, which changes no search."""
        self._reducer()

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Keep the training rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,) or (n, outputs)
            Labels of any sortable type.
        sample_weight : array-like of shape (n,), optional
            Scales each row's vote. A row of weight 0 is never a neighbour, but the others keep
            their indices.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(3).fit([[0], [1], [2]], ["a", "a", "b"], [1, 1, 6])
        >>> model.predict([[0]]).tolist()
        ['b']
        """
        return self._fit(X, functools.partial(self._read_labels, y), sample_weight)

    @available_if(lambda model: model._can_add_rows())
    @default_float_errors
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add a batch of rows. The model becomes the one that `fit` gives on all the batches.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,) or (n, outputs)
        classes : array-like, optional
            Every class that there will be, or a list of those for each output. Without it, new
            classes may come at any time.
        sample_weight : array-like of shape (n,), optional
            As for `fit`. The rows of a batch that has none weigh 1.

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
        >>> model = fp.KNeighborsClassifier(1).partial_fit([[0], [10]], ["a", "b"])
        >>> model.partial_fit([[4]], ["c"]).predict([[3]]).tolist()
        ['c']
        """
        read_targets = functools.partial(self._labels_with_batch, y, classes)
        return self._fit(X, read_targets, sample_weight, adds=True)

    def _each_output(self, queries: Queries, run: Run) -> Iterator[tuple[slice, int, Decision]]:
        """The vote on each column of labels, from one search."""
        source, outputs = self._live
        vote = self._reducer()
        check_k(vote.request.k, source.n_live, queries is None, "n_neighbors")
        outputs = [each.leaving_out(None) for each in outputs] if queries is None else outputs
        for span, chunk, found in source.find_in_chunks(vote.request, queries, run):
            for output, training in enumerate(outputs):
                yield span, output, vote.reduce(found, chunk, training, run)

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
            If `X` is bad, or there are fewer training rows than `n_neighbors`.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(1).fit([[0], [3], [4]], ["a", "a", "b"])
        >>> model.predict(None).tolist()
        ['a', 'b', 'a']
        """
        queries = self._queries_or_self(X)
        with self._run() as run:
            if not self.outputs_2d_:
                return self.classes_[self._predictor_for(queries).predict(queries, run)]
            count = self._live.source.count(queries)
            results = [np.empty(count, names.dtype) for names in self.classes_]
            for span, output, decision in self._each_output(queries, run):
                results[output][span] = self.classes_[output][decision.predictions]
        return np.column_stack(results)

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

        Raises
        ------
        ValueError
            If `X` is bad, or there are fewer training rows than `n_neighbors`.
        MemoryError
            If the result would not fit in memory.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(4).fit([[0], [1], [2], [9]], ["a", "a", "a", "b"])
        >>> model.predict_proba([[1]]).tolist()
        [[0.75, 0.25]]
        """
        queries = self._queries_or_self(X)
        with self._run() as run:
            if not self.outputs_2d_:
                return self._predictor_for(queries).predict_proba(queries, run)
            results = self._empty_shares(self._live.source.count(queries))
            for span, output, decision in self._each_output(queries, run):
                results[output][span] = decision.predict_proba(run)
        return results
