"""The mean of the neighbours' targets."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from fastproto._data.joining import appended
from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.held_out.refits import by_search
from fastproto._estimators.model import warn_caller
from fastproto._estimators.moments.fit_spec import NeighborSpec
from fastproto._estimators.neighbors.model import NeighborModel, Targets, stands_in_for_scikit_learn
from fastproto._estimators.neighbors.searches import NearestSearches, RadiusSearches
from fastproto._estimators.neighbors.source import Queries
from fastproto._estimators.targets import as_regression_targets, output_names
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._search.reducers.class_prototypes import (
    NeighborLists,
    Reducer,
    Request,
    TrainingLabels,
)
from fastproto._search.reducers.decisions import Decision, HeldOutResult
from fastproto._search.reducers.weighting import Weighting, as_weighting, weigh_matches

__all__ = ["KNeighborsRegressor", "RadiusNeighborsRegressor"]

_Weighed = tuple[Array, Array, Array]  # Neighbours' weights and indices, and each query's offset.


def _read_targets(y: Any, count: int) -> Targets:
    return Targets({"targets": as_regression_targets(y, count), "outputs": output_names(y)})


def _means_of(weighed: _Weighed, targets: Array) -> tuple[Array, Array]:
    """With each query's total weight. Where that is 0, its mean is NaN."""
    graph = csr_array(weighed, shape=(len(weighed[2]) - 1, len(targets)))
    totals = graph.sum(axis=1)
    return ((graph @ targets).T / np.where(totals, totals, np.nan)).T, totals


class _MeanTarget(Reducer):
    """The weighted mean of the k nearest rows' targets."""

    def __init__(self, k: int, weighting: Weighting) -> None:
        self.request, self._weighting = Request(k), weighting

    def weigh(self, distances: Array, indices: Array) -> _Weighed:
        """The lists may be longer than k."""
        k = self.request.k
        offsets = np.arange(0, len(indices) * k + 1, k)
        return self._weighting(distances[:, :k]).ravel(), indices[:, :k].ravel(), offsets

    def decide(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingLabels, run: Run
    ) -> Array:
        ((distances, indices, _),) = found
        assert training.targets is not None
        return _means_of(self.weigh(distances, indices), training.targets)[0]


class _Regressor(RegressorMixin, NeighborModel):
    weights: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _weighed(self, queries: Queries, run: Run) -> Iterator[tuple[slice, _Weighed]]:
        raise NotImplementedError

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Keep the training rows and their targets.

        Parameters
        ----------
        X : array-like of shape (n, d), or (n, n) if the metric is "precomputed"
        y : array-like of shape (n,) or (n, outputs)

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> from fastproto.neighbors import KNeighborsRegressor
        >>> KNeighborsRegressor(2).fit([[0], [1], [5]], [[0, 1], [2, 3], [9, 9]]).predict([[0]])
        array([[1., 2.]])
        """
        as_weighting(self.weights)
        return self._fit(X, functools.partial(_read_targets, y))

    @default_float_errors
    def predict(self, X: ArrayLike | None) -> Array:
        """The weighted mean of each row's neighbours' targets.

        Parameters
        ----------
        X : array-like of shape (m, d), or None
            None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (m,) or (m, outputs)
            NaN, with a warning, for a row that has no neighbour within the radius.

        Raises
        ------
        ValueError
            If `X` is bad, or there are fewer training rows than `n_neighbors`.

        Examples
        --------
        >>> from fastproto.neighbors import KNeighborsRegressor
        >>> KNeighborsRegressor(1).fit([[0], [1], [5]], [10, 20, 30]).predict(None)
        array([20., 10., 20.])
        """
        queries, targets = self._queries_or_self(X), self._saved["targets"]
        shape = (self._live.finder.count(queries), *targets.shape[1:])
        refuse_oversized(shape, 8, "Pass the rows in batches.")
        means, has_gaps = np.empty(shape), False
        with self._run() as run:
            for span, weighed in self._weighed(queries, run):
                means[span], totals = _means_of(weighed, targets)
                has_gaps |= not totals.all()
        if has_gaps:  # In scikit-learn's words, which programs filter warnings by.
            message = (
                "One or more samples have no neighbors within specified radius; predicting NaN."
            )
            warn_caller(message, UserWarning)
        return means

    def score(
        self, X: ArrayLike | None, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """The coefficient of determination, R^2, of the predictions.

        Parameters
        ----------
        X : array-like of shape (m, d), or None
        y : array-like of shape (m,) or (m, outputs)
            Columns that have names are matched to those of the fit.
        sample_weight : array-like of shape (m,), optional

        Returns
        -------
        float

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.KNeighborsRegressor(1).fit([[0], [9]], [1, 5]).score([[1], [8]], [1, 5])
        1.0
        """
        self._require_fit()
        return float(super().score(X, self._in_fitted_order(y), sample_weight))


@stands_in_for_scikit_learn
class KNeighborsRegressor(_Regressor, NearestSearches):
    """Predicts the mean target of the `n_neighbors` nearest training rows.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        How much each neighbour counts: equally, by 1 / distance, or by a function from distances to
        weights. It gets an array of shape (rows, n_neighbors).
    algorithm, leaf_size, p, metric, metric_params, n_jobs, progress
        As for `NearestNeighbors`.

    Attributes
    ----------
    n_samples_fit_, effective_metric_, effective_metric_params_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from fastproto.neighbors import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [5]], [10, 20, 90]).predict([[2]])
    array([15.])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.n_neighbors, self.weights = n_neighbors, weights
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.progress = n_jobs, progress

    @available_if(lambda model: model._can_add_rows())
    @default_float_errors
    def partial_fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Add a batch of rows. The model becomes the one that `fit` gives on all the batches.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,) or (n, outputs)

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the batch has a bad value, or other features or outputs than the earlier ones. The
            model is then as it was.

        Examples
        --------
        >>> from fastproto.neighbors import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).partial_fit([[0], [9]], [10, 90])
        >>> model.partial_fit([[1]], [20]).predict([[2]])
        array([15.])
        """
        as_weighting(self.weights)
        return self._fit(X, functools.partial(self._targets_with_batch, y), adds=True)

    def _targets_with_batch(self, y: Any, count: int) -> Targets:
        if not self.__sklearn_is_fitted__():
            return _read_targets(y, count)
        earlier = self._saved["targets"]
        new = as_regression_targets(self._in_fitted_order(y), count)
        if earlier.shape[1:] != new.shape[1:]:
            wanted = (count, *earlier.shape[1:])
            raise ValueError(f"y must have shape {wanted}, like the earlier ones, not {new.shape}.")
        return Targets({"targets": appended(earlier, new), "outputs": self._saved.get("outputs")})

    def _rule(self) -> _MeanTarget:
        k = check_count(self.n_neighbors, "n_neighbors")
        return _MeanTarget(k, as_weighting(self.weights, may_be_negative=True))

    def __fastproto_fit_spec__(self) -> NeighborSpec:
        metric, params, _ = self._metric_choice()
        return NeighborSpec(self._rule(), metric, params, "n_neighbors")

    def _weighed(self, queries: Queries, run: Run) -> Iterator[tuple[slice, _Weighed]]:
        for span, found in self._live.finder.nearest_in_chunks(queries, self.n_neighbors, run):
            yield span, self._rule().weigh(*found)

    # For leave-one-out, these are as a classifier has them.
    _shared_parameters, _k_parameter = ("n_neighbors", "weights"), "n_neighbors"

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        longest = max(check_count(each.n_neighbors, "n_neighbors") for each in estimators)
        folds.exclusion.check_k(longest, "n_neighbors")
        return by_search(estimators, folds, self._estimates_metric(), run)

    def _judge(
        self, estimators: Sequence[Any], queries: Table | None, groups: Array | None, run: Run
    ) -> Iterator[HeldOutResult]:
        longest, targets = max(each.n_neighbors for each in estimators), self._saved["targets"]
        for span, found in self._live.finder.nearest_in_chunks(queries, longest, run, groups):
            for at, estimator in enumerate(estimators):
                yield at, span, Decision(_means_of(estimator._rule().weigh(*found), targets)[0])


@stands_in_for_scikit_learn
class RadiusNeighborsRegressor(_Regressor, RadiusSearches):
    """Predicts the mean target of the training rows within a radius.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    radius : float, default=1.0
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        How much each neighbour counts: equally, by 1 / distance, or by a function from distances to
        weights. It gets an array that holds an array for each row.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, progress
        As for `NearestNeighbors`.

    Attributes
    ----------
    n_samples_fit_, effective_metric_, effective_metric_params_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from fastproto.neighbors import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(2).fit([[0], [1], [5]], [10, 20, 90]).predict([[2]])
    array([15.])
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.radius, self.weights = radius, weights
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.progress = n_jobs, progress

    def _weighed(self, queries: Queries, run: Run) -> Iterator[tuple[slice, _Weighed]]:
        finder = self._live.finder
        for span, found in finder.within_in_chunks(
            queries, self.radius, finder.count(queries), run
        ):
            weights = weigh_matches(self.weights, found, may_be_negative=True)
            yield span, (weights, found.ids, found.offsets)
