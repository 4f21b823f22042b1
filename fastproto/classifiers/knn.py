"""The vote of the k nearest neighbours."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from fastproto._data.parameters import check_choice, check_count
from fastproto._data.table import Table
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.held_out.refits import by_search
from fastproto._estimators.moments.fit_spec import NeighborSpec
from fastproto._estimators.neighbors.model import stands_in_for_scikit_learn
from fastproto._estimators.neighbors.options import MetricChoice
from fastproto._estimators.neighbors.searches import NearestSearches
from fastproto._estimators.neighbors.source import Queries
from fastproto._estimators.neighbors.voter import ADVICE, Voter, read_labels
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._search.reducers.class_prototypes import Vote
from fastproto._search.reducers.decisions import HeldOutResult
from fastproto._search.reducers.weighting import as_weighting

__all__ = ["KNeighborsClassifier"]


@stands_in_for_scikit_learn
class KNeighborsClassifier(NearestSearches, Voter):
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

    _shared_parameters, _k_parameter = ("n_neighbors", "weights", "tie_break"), "n_neighbors"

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
        progress: bool | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.tie_break = n_neighbors, weights, tie_break
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.progress = n_jobs, progress

    def _vote(self) -> Vote:
        """Made anew for each call, since these parameters may be changed without a refit."""
        k = check_count(self.n_neighbors, "n_neighbors")
        tie_break = check_choice(self.tie_break, "tie_break", ("first", "nearest"))
        return Vote(k, as_weighting(self.weights), tie_break == "nearest")

    def _check_options(self, choice: MetricChoice) -> None:
        """It takes any metric with any `algorithm`, which changes no search."""
        self._vote()

    def __fastproto_fit_spec__(self) -> NeighborSpec:
        metric, params, _ = self._metric_choice()
        return NeighborSpec(self._vote(), metric, params, "n_neighbors", weighs_votes=True)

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
        return self._fit(X, functools.partial(read_labels, y), sample_weight)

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

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        folds.exclusion.check_k(max(each._vote().request.k for each in estimators), "n_neighbors")
        return by_search(estimators, folds, self._estimates_metric(), run)

    def _judge(
        self, estimators: Sequence[Any], queries: Table | None, groups: Array | None, run: Run
    ) -> Iterator[HeldOutResult]:
        (finder, (training,)), votes = self._live, [each._vote() for each in estimators]
        longest = max(vote.request.k for vote in votes)
        for span, found in finder.nearest_in_chunks(queries, longest, run, groups):
            for at, decision in enumerate(Vote.judge_each(votes, *found, training, run)):
                yield at, span, decision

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
        queries, vote = self._queries_or_self(X), self._vote()
        winners = None if queries is None or self.outputs_2d_ else self._by_shortcut(queries, vote)
        return self._predict_in_chunks(queries, vote) if winners is None else self.classes_[winners]

    def _by_shortcut(self, queries: Queries, vote: Vote) -> Array | None:
        """The winning class numbers, if the search is too short to plan."""
        (finder, (training,)), k, winners = self._live, vote.request.k, None
        if electorate := vote.electorate(training):
            winners = finder.vote_by_shortcut(queries, k, electorate, self.n_jobs, self.progress)
        if winners is None and (
            found := finder.by_shortcut(queries, k, self.n_jobs, self.progress)
        ):
            winners = vote.winners(*found, training, workers=1)
        return winners

    @default_float_errors
    def _predict_in_chunks(self, queries: Queries, vote: Vote) -> Array:
        (finder, outputs), classes = self._live, self._classes_by_output()
        results = [np.empty(finder.count(queries), names.dtype) for names in classes]
        with self._run() as run:
            for span, found in finder.nearest_in_chunks(queries, vote.request.k, run):
                for result, names, training in zip(results, classes, outputs, strict=True):
                    result[span] = names[vote.winners(*found, training, run.workers)]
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
        queries, vote, (finder, outputs) = self._queries_or_self(X), self._vote(), self._live
        if not self.outputs_2d_ and (
            quick := finder.by_shortcut(queries, vote.request.k, self.n_jobs, self.progress)
        ):
            refuse_oversized((len(quick[1]), outputs[0].n_classes), 8, ADVICE)
            return vote.shares(*quick, outputs[0], workers=1)
        results = self._empty_shares(finder.count(queries))
        with self._run() as run:
            for span, found in finder.nearest_in_chunks(queries, vote.request.k, run):
                for result, training in zip(results, outputs, strict=True):
                    result[span] = vote.shares(*found, training, run.workers)
        return results if self.outputs_2d_ else results[0]
