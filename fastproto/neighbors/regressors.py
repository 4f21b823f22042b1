"""The mean of the neighbours' targets."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from fastproto._data.joining import appended
from fastproto._data.parameters import check_count
from fastproto._estimators.model import warn_caller
from fastproto._estimators.neighbors.model import NeighborModel, Targets, stands_in_for_scikit_learn
from fastproto._estimators.neighbors.searches import NearestReduction, RadiusSearches
from fastproto._estimators.neighbors.source import Queries
from fastproto._estimators.predictor import BATCH_ADVICE
from fastproto._estimators.targets import as_regression_targets, output_names
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._search.reducers import votes
from fastproto._search.reducers.reducer import TrainingData

__all__ = ["KNeighborsRegressor", "RadiusNeighborsRegressor"]


def _read_targets(y: Any, count: int) -> Targets:
    return Targets({"targets": as_regression_targets(y, count), "outputs": output_names(y)})


class _Regressor(RegressorMixin, NeighborModel):
    weights: str | votes.Weighting | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _live_targets(self) -> list[TrainingData]:
        return [TrainingData(np.empty(0, np.int64), 1, None, targets=self._saved["targets"])]

    def _means(self, queries: Queries, run: Run) -> Array:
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
        votes.as_weighting(self.weights)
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
        queries = self._queries_or_self(X)
        shape = (self._live.source.count(queries), *self._saved["targets"].shape[1:])
        refuse_oversized(shape, 8, BATCH_ADVICE)
        with self._run() as run:
            means = self._means(queries, run)
        if np.isnan(means).any():  # In scikit-learn's words, which programs filter warnings by.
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
class KNeighborsRegressor(_Regressor, NearestReduction):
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
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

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
        votes.as_weighting(self.weights)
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

    _shared_parameters = ("n_neighbors", "weights")

    def _reducer(self) -> votes.MeanTarget:
        k = check_count(self.n_neighbors, "n_neighbors")
        return votes.MeanTarget(k, votes.as_weighting(self.weights, may_be_negative=True))

    def _means(self, queries: Queries, run: Run) -> Array:
        return self._predictor_for(queries).predict(queries, run)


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
        self.radius = radius
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    def _means(self, queries: Queries, run: Run) -> Array:
        source = self._live.source
        targets = self._saved["targets"]
        means = np.empty((source.count(queries), *targets.shape[1:]))
        for span, found in source.within_in_chunks(queries, self.radius, len(means), run):
            weights = votes.weigh_matches(self.weights, found, may_be_negative=True)
            means[span] = votes.weighted_means(weights, found.ids, found.offsets, targets)
        return means
