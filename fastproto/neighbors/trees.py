"""The interface of scikit-learn's two trees, in front of our search."""

from typing import Any, ClassVar

import numpy as np
import sklearn.neighbors
from numpy.typing import ArrayLike

from fastproto import _saving
from fastproto._data.arrays import as_radii, as_real_array, as_weights
from fastproto._data.files import check_files
from fastproto._data.parameters import check_choice, check_number
from fastproto._data.table import Table
from fastproto._dense import smoothing
from fastproto._estimators.neighbors.density import log_kernel_sums
from fastproto._jit import Array, Run, cached_property, default_float_errors
from fastproto._search.dataset import check_k
from fastproto.neighbors.unsupervised import NearestNeighbors

__all__ = ["BallTree", "KDTree"]


class _Tree:
    valid_metrics: ClassVar[list[str]]

    def __init__(
        self,
        data: ArrayLike,
        leaf_size: int = 40,
        metric: Any = "minkowski",
        sample_weight: ArrayLike | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
        **params: Any,
    ) -> None:
        if isinstance(metric, str):
            if metric not in self.valid_metrics:
                name = type(self).__name__
                raise ValueError(
                    f"{metric!r} is an invalid metric for {name}. See {name}.valid_metrics."
                )
            metric = "chebyshev" if metric == "infinity" else metric
            metric = params.pop("func", metric) if metric == "pyfunc" else metric
        p = params.pop("p", 2) if metric in ("minkowski", "p") else None
        self._model = NearestNeighbors(
            leaf_size=leaf_size,
            metric=metric,
            p=p,
            metric_params=params or None,
            n_jobs=n_jobs,
            progress=progress,
        ).fit(data)
        self.sample_weight = as_weights(sample_weight, self._model.n_samples_fit_)

    def __getstate__(self) -> dict[str, Any]:
        return _saving.stamped({"_model": self._model, "sample_weight": self.sample_weight})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_saving.opened(state))

    @property
    def data(self) -> Any:
        """The rows, as a read-only float64 array. Sparse rows stay as they are."""
        rows = self._model._fit_X
        if isinstance(rows, np.ndarray):
            rows = np.asarray(rows, np.float64).view()
            rows.flags.writeable = False
        return rows

    @property
    def sum_weight(self) -> float:
        """The rows' total weight, or their number if they have none."""
        weights = self.sample_weight
        return float(self._model.n_samples_fit_ if weights is None else weights.sum())

    def query(
        self,
        X: ArrayLike,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> Any:
        """Find each query's k nearest rows.

        Parameters
        ----------
        X : array-like of shape (m, d)
        k : int, default=1
        return_distance : bool, default=True
        dualtree, breadth_first, sort_results : bool
            Accepted for compatibility. The results are always exact and sorted.

        Returns
        -------
        distances : ndarray of shape (m, k)
            Left out unless `return_distance` is set.
        indices : ndarray of shape (m, k)

        Examples
        --------
        >>> from fastproto.neighbors import KDTree
        >>> KDTree([[0], [3], [4]]).query([[5]], k=2)
        (array([[1., 2.]]), array([[2, 1]]))
        """
        k = check_k(k, self._model.n_samples_fit_, False)
        return self._model.kneighbors(X, k, return_distance)

    @default_float_errors
    def query_radius(
        self,
        X: ArrayLike,
        r: ArrayLike,
        return_distance: bool = False,
        count_only: bool = False,
        sort_results: bool = False,
    ) -> Any:
        """Find, or count, the rows within a radius of each query.

        Parameters
        ----------
        X : array-like of shape (m, d)
        r : float or array-like of shape (m,)
        return_distance, count_only : bool, default=False
            At most one of these may be set.
        sort_results : bool, default=False
            Order by distance, and not by index. It needs `return_distance`.

        Returns
        -------
        indices : ndarray of shape (m,), of arrays
            Or their counts.
        distances : ndarray of shape (m,), of arrays
            Only with `return_distance`.

        Examples
        --------
        >>> from fastproto.neighbors import KDTree
        >>> KDTree([[0], [3], [4]]).query_radius([[5], [9]], 2, count_only=True).tolist()
        [2, 0]
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be set.")
        radii = as_real_array(r, "r")
        radii = radii.reshape(()) if radii.size == 1 else radii
        model = self._model
        if count_only and not sort_results:
            queries = model._queries(X)
            radii = as_radii(radii, len(queries), may_be_negative=False, name="r")
            with model._run() as run:
                return model._live.source.count_within(queries, radii, run)
        found = model.radius_neighbors(X, radii, return_distance, sort_results)
        return found[::-1] if return_distance else found

    @cached_property
    def _with_weight(self) -> tuple[NearestNeighbors, Array, float]:
        """A model of the rows that have any weight, their weights over the largest, and that."""
        model = self._model
        if (weights := self.sample_weight) is None:
            return model, np.ones(model.n_samples_fit_), 1.0
        if not (is_kept := (relative := weights / weights.max()) > 0).all():
            model = NearestNeighbors(**model.get_params()).fit(model._fit_X[is_kept])
        return model, relative[is_kept], float(weights.max())

    def _log_kernel_sums(self, queries: Table, bandwidth: Any, kernel: Any, run: Run) -> Array:
        kind = smoothing.NAMES.index(check_choice(kernel, "kernel", smoothing.NAMES))
        smoother = smoothing.Smoother(kind, check_number(bandwidth, "The bandwidth", positive=True))
        model, weights, unit = self._with_weight
        check_files(model._files)
        logs = log_kernel_sums(model._live.source, queries, smoother, weights, run)
        return logs + (np.log(unit) - smoother.log_volume(queries.width))

    @default_float_errors
    def kernel_density(
        self,
        X: ArrayLike,
        h: float,
        kernel: str = "gaussian",
        atol: float = 0,
        rtol: float = 1e-8,
        breadth_first: bool = True,
        return_log: bool = False,
    ) -> Array:
        """The weighted sum of a kernel around each row. Divided by `sum_weight`, it is a density.

        Parameters
        ----------
        X : array-like of shape (m, d)
        h : float
            The bandwidth.
        kernel : str, default="gaussian"
            As for `KernelDensity`.
        atol, rtol, breadth_first
            Accepted for compatibility. The sums are always exact to rounding.
        return_log : bool, default=False

        Returns
        -------
        ndarray of shape (m,)

        Examples
        --------
        >>> from fastproto.neighbors import KDTree
        >>> KDTree([[0], [3], [4]]).kernel_density([[3.5]], 1, "tophat").round(9).tolist()
        [1.0]
        """
        queries = self._model._queries(X)
        with self._model._run() as run:
            logs = self._log_kernel_sums(queries, h, kernel, run)
        return logs if return_log else np.exp(logs)

    @default_float_errors
    def two_point_correlation(self, X: ArrayLike, r: ArrayLike, dualtree: bool = False) -> Array:
        """For each radius, how many pairs of a query and a row are within it.

        Parameters
        ----------
        X : array-like of shape (m, d)
        r : float or array-like of shape (radii,)
        dualtree : bool
            Accepted for compatibility.

        Returns
        -------
        ndarray of shape (radii,)
            In the order of `r`, even if that is not ascending.

        Examples
        --------
        >>> from fastproto.neighbors import KDTree
        >>> KDTree([[0], [3], [4]]).two_point_correlation([[0], [5]], [1, 3]).tolist()
        [2, 4]
        """
        radii = np.atleast_1d(as_real_array(r, "r")).astype(np.float64)
        if radii.ndim != 1 or np.isnan(radii).any():
            raise ValueError("r must be a number, or a 1-D array of numbers.")
        queries = self._model._queries(X)
        totals = np.zeros(len(radii), np.int64)
        if (is_counted := radii >= 0).any():
            distinct, places = np.unique(radii[is_counted], return_inverse=True)
            with self._model._run() as run:
                counts = self._model._live.source.count_pairs(queries, distinct, run)
            totals[is_counted] = counts[places]
        return totals


class KDTree(_Tree):
    """Scikit-learn's `KDTree`, answered by our search, which uses a tree only where that pays.

    Parameters
    ----------
    data : array-like of shape (n, d)
        It is copied.
    leaf_size : int, default=40
        Accepted for compatibility. It changes no search.
    metric : str, function or DistanceMetric, default="minkowski"
        A name must be one of `valid_metrics`.
    sample_weight : array-like of shape (n,), optional
        Only `kernel_density` uses it.
    n_jobs, progress : optional
        As for `NearestNeighbors`.
    **params
        The metric's parameters, such as `p`.

    Attributes
    ----------
    data : ndarray of shape (n, d)
    sample_weight : ndarray of shape (n,), or None
    sum_weight : float
    valid_metrics : list of str

    Examples
    --------
    >>> from fastproto.neighbors import KDTree
    >>> KDTree([[0, 0], [3, 4]], metric="manhattan").query([[3, 3]])
    (array([[1.]]), array([[1]]))
    """

    valid_metrics = sklearn.neighbors.KDTree.valid_metrics


class BallTree(_Tree):
    """Scikit-learn's `BallTree`. It is `KDTree` with more `valid_metrics`.

    Parameters
    ----------
    data, leaf_size, metric, sample_weight, n_jobs, progress, **params
        As for `KDTree`.

    Attributes
    ----------
    data, sample_weight, sum_weight, valid_metrics
        As for `KDTree`.

    Examples
    --------
    >>> from fastproto.neighbors import BallTree
    >>> BallTree([[0, 0], [0, 1]], metric="haversine").query([[0, 0.75]])[0].round(9).tolist()
    [[0.25]]
    """

    valid_metrics = sklearn.neighbors.BallTree.valid_metrics
