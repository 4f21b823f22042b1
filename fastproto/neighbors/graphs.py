"""Sparse graphs of neighbours, such as DBSCAN, t-SNE and Isomap take with metric="precomputed"."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fastproto._data.parameters import check_count
from fastproto._estimators.neighbors.model import (
    NeighborModel,
    check_mode,
    stands_in_for_scikit_learn,
)
from fastproto._estimators.neighbors.searches import NearestSearches, RadiusSearches
from fastproto._jit import default_float_errors
from fastproto.neighbors.unsupervised import NearestNeighbors

__all__ = [
    "KNeighborsTransformer",
    "RadiusNeighborsTransformer",
    "kneighbors_graph",
    "radius_neighbors_graph",
]


def _is_same(given: Any, own: Any) -> bool:
    if isinstance(given, dict) and isinstance(own, dict):
        return given.keys() == own.keys() and all(_is_same(given[key], own[key]) for key in own)
    return np.array_equal(given, own)


def _model_and_queries(
    X: Any, options: dict[str, Any], mode: str, include_self: Any, n_jobs: Any, progress: Any
) -> tuple[Any, Any]:
    if include_self not in (True, False, "auto"):
        raise ValueError(f"include_self must be True, False or 'auto', not {include_self!r}.")
    has_ones = check_mode(mode) == "connectivity"
    if hasattr(X, "kneighbors_graph") or hasattr(X, "radius_neighbors_graph"):
        check_is_fitted(model := X)
        for name, given in options.items():
            if not _is_same(given, own := getattr(model, name)):
                raise ValueError(f"{name} is {given!r}, but the estimator has {own!r}.")
    else:
        model = NearestNeighbors(n_jobs=n_jobs, progress=progress, **options).fit(X)
    sees_itself = has_ones if include_self == "auto" else include_self
    return model, model._fit_X if sees_itself else None


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Any:
    """The graph from each row to its nearest neighbours.

    Parameters
    ----------
    X : array-like of shape (n, d), or a fitted neighbours estimator
    n_neighbors : int
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the entries are ones or distances.
    metric, p, metric_params, n_jobs, progress
        As for `NearestNeighbors`. An estimator must have the same first three.
    include_self : bool or "auto", default=False
        Whether a row may be its own neighbour. With "auto" it may if the entries are ones.

    Returns
    -------
    scipy.sparse.csr_matrix of shape (n, n)

    Raises
    ------
    ValueError
        If `X` or a parameter is bad.

    Examples
    --------
    >>> from fastproto.neighbors import kneighbors_graph
    >>> kneighbors_graph([[0], [3], [4]], 1, mode="distance").toarray().tolist()
    [[0.0, 3.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    options = {"metric": metric, "p": p, "metric_params": metric_params}
    model, queries = _model_and_queries(X, options, mode, include_self, n_jobs, progress)
    return model.kneighbors_graph(queries, check_count(n_neighbors, "n_neighbors"), mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Any:
    """The graph from each row to the rows within a radius of it.

    Parameters
    ----------
    X : array-like of shape (n, d), or a fitted neighbours estimator
    radius : float
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the entries are ones or distances.
    metric, p, metric_params, n_jobs, progress
        As for `NearestNeighbors`. An estimator must have the same first three.
    include_self : bool or "auto", default=False
        Whether a row may be its own neighbour. With "auto" it may if the entries are ones.

    Returns
    -------
    scipy.sparse.csr_matrix of shape (n, n)

    Raises
    ------
    ValueError
        If `X` or a parameter is bad.

    Examples
    --------
    >>> from fastproto.neighbors import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [3], [4]], 2, mode="distance").toarray().tolist()
    [[0.0, 0.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    options = {"metric": metric, "p": p, "metric_params": metric_params}
    model, queries = _model_and_queries(X, options, mode, include_self, n_jobs, progress)
    return model.radius_neighbors_graph(queries, radius, mode)


class _GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborModel):
    mode: str

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def _graph(self, X: Any) -> Any:
        raise NotImplementedError

    @default_float_errors
    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Keep the rows.

        Parameters
        ----------
        X : array-like of shape (n, d), or (n, n) if the metric is "precomputed"
        y : ignored

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If `X` or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> from fastproto.neighbors import KNeighborsTransformer
        >>> KNeighborsTransformer().fit([[0], [3]]).get_feature_names_out().tolist()
        ['kneighborstransformer0', 'kneighborstransformer1']
        """
        check_mode(self.mode)
        return self._fit(X)

    def transform(self, X: ArrayLike) -> Any:
        """The graph from each row to its neighbours among the fitted rows.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        scipy.sparse.csr_matrix of shape (m, n_samples_fit_)
            A row's distances are stored in ascending order, zeros included.

        Raises
        ------
        ValueError
            If `X` is bad, or there are too few fitted rows.

        Examples
        --------
        >>> from fastproto.neighbors import RadiusNeighborsTransformer
        >>> RadiusNeighborsTransformer(radius=2).fit([[0], [3]]).transform([[5]]).toarray()
        array([[0., 2.]])
        """
        return self._graph(X)

    def fit_transform(self, X: ArrayLike, y: Any = None) -> Any:
        """`fit`, then `transform` the same rows. It can screen each pair once instead of twice.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : ignored

        Returns
        -------
        scipy.sparse.csr_matrix of shape (n, n)

        Raises
        ------
        ValueError
            As for `fit` and `transform`.

        Examples
        --------
        >>> from fastproto.neighbors import RadiusNeighborsTransformer
        >>> RadiusNeighborsTransformer(radius=1).fit_transform([[0], [3], [4]]).nnz
        5
        """
        return self._graph(self.fit(X)._fit_X)


@stands_in_for_scikit_learn
class KNeighborsTransformer(_GraphTransformer, NearestSearches):
    """Turns rows into a sparse graph of their nearest neighbours among the fitted rows.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the entries are distances or ones.
    n_neighbors : int, default=5
        A graph of distances has one more, since each fitted row is its own nearest.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, progress
        As for `NearestNeighbors`.

    Attributes
    ----------
    n_samples_fit_, effective_metric_, effective_metric_params_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from fastproto.neighbors import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [3], [4]]).toarray().tolist()
    [[0.0, 3.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    def _graph(self, X: Any) -> Any:
        count = check_count(self.n_neighbors, "n_neighbors") + (self.mode == "distance")
        return self.kneighbors_graph(X, count, self.mode)


@stands_in_for_scikit_learn
class RadiusNeighborsTransformer(_GraphTransformer, RadiusSearches):
    """Turns rows into a sparse graph of the fitted rows within a radius of them.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the entries are distances or ones.
    radius : float, default=1.0
    algorithm, leaf_size, p, metric, metric_params, n_jobs, progress
        As for `NearestNeighbors`.

    Attributes
    ----------
    n_samples_fit_, effective_metric_, effective_metric_params_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from sklearn.cluster import DBSCAN
    >>> from fastproto.neighbors import RadiusNeighborsTransformer
    >>> graph = RadiusNeighborsTransformer(radius=1).fit_transform([[0], [1], [5], [6], [9]])
    >>> DBSCAN(1, min_samples=2, metric="precomputed").fit_predict(graph).tolist()
    [0, 0, 1, 1, -1]
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.mode = mode
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    def _graph(self, X: Any) -> Any:
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)
