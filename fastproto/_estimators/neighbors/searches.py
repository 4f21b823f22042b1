"""The public searches of the estimators that go by neighbours.

Each class also descends from scikit-learn's mixin, whose methods it replaces, because other code
tells a neighbours estimator by that.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.neighbors._base import KNeighborsMixin, RadiusNeighborsMixin

from fastproto._data.table import Table
from fastproto._estimators.held_out.folds import Folds, HeldOutResult, by_search
from fastproto._estimators.neighbors.model import NeighborModel, as_sparse_graph, check_mode
from fastproto._estimators.neighbors.predictor import NeighborPredictor, NeighborSpec
from fastproto._estimators.neighbors.source import Queries
from fastproto._jit import Array, Run, default_float_errors
from fastproto._search.collectors.within import MatchLists, by_query
from fastproto._search.dataset import check_k
from fastproto._search.reducers.reducer import Reducer


class NearestSearches(KNeighborsMixin, NeighborModel):
    n_neighbors: int

    def _warm_up(self, rows: Any) -> None:
        super()._warm_up(rows)
        self.kneighbors(rows)

    @default_float_errors
    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> Any:
        """Find each row's nearest training rows.

        Parameters
        ----------
        X : array-like of shape (m, d), optional
            By default each training row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default the model's own.
        return_distance : bool, default=True

        Returns
        -------
        distances : ndarray of shape (m, n_neighbors)
            Ascending. Left out unless `return_distance` is set.
        indices : ndarray of shape (m, n_neighbors)
            Equal distances go to the lower index.

        Raises
        ------
        ValueError
            If `X` is bad, or there are too few training rows.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(2).fit([[0], [3], [4]], [0, 0, 1])
        >>> model.kneighbors([[5]])
        (array([[1., 2.]]), array([[2, 1]]))
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        queries = self._queries_or_self(X)
        with self._run() as run:
            found = self._live.source.nearest(queries, k, run)
        return found if return_distance else found[1]

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """The result of `kneighbors` as a sparse matrix.

        Parameters
        ----------
        X : array-like of shape (m, d), optional
            By default each training row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default the model's own.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the entries are ones or distances.

        Returns
        -------
        scipy.sparse.csr_matrix of shape (m, n_samples_fit_)

        Raises
        ------
        ValueError
            If `X` or `mode` is bad, or there are too few training rows.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(1).fit([[0], [3], [4]], [0, 0, 1])
        >>> model.kneighbors_graph().toarray().tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
        """
        self._require_fit()
        has_distances = check_mode(mode) == "distance"
        distances, indices = self.kneighbors(X, n_neighbors)
        values = distances.ravel() if has_distances else np.ones(indices.size)
        offsets = np.arange(0, indices.size + 1, indices.shape[1])
        return as_sparse_graph(values, indices.ravel(), offsets, self.n_samples_fit_)


class NearestReduction(NearestSearches):
    """An estimator that applies a reducer to the `n_neighbors` nearest rows."""

    _k_parameter: str | None = "n_neighbors"
    _keeps_rows = True

    def _reducer(self) -> Reducer:
        """The reducer for the current parameters, which may have changed since the fit."""
        raise NotImplementedError

    def _predictor_for(self, queries: Queries) -> NeighborPredictor:
        source, outputs = self._live
        reducer = self._reducer()
        if reducer.request.k >= source.n_live:
            check_k(reducer.request.k, source.n_live, queries is None, "n_neighbors")
        return NeighborPredictor(source, outputs[0], reducer)

    def __fastproto_fit_spec__(self) -> NeighborSpec:
        metric, params, _ = self._metric_choice()
        return NeighborSpec(self._reducer(), metric, params, "n_neighbors", weighs_votes=True)

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        folds.exclusion.check_k(
            max(each._reducer().request.k for each in estimators), "n_neighbors"
        )
        return by_search(estimators, folds, self._estimates_metric(), run)

    def _decisions(
        self, estimators: Sequence[Any], queries: Table | None, groups: Array | None, run: Run
    ) -> Iterator[HeldOutResult]:
        reducers = [each._reducer() for each in estimators]
        if queries is not None:  # A pipeline's step may have been given fewer rows than its fold.
            check_k(
                max(each.request.k for each in reducers),
                self._live.source.n_live,
                False,
                "n_neighbors",
            )
        return self._predictor_for(queries).decisions(reducers, queries, run, groups)


class RadiusSearches(RadiusNeighborsMixin, NeighborModel):
    radius: float

    def _warm_up(self, rows: Any) -> None:
        """Predictions need no other kernel, and would fail on a row that has no neighbour."""
        self.radius_neighbors(rows)

    @default_float_errors
    def _within(self, X: Any, radius: Any, *, by_index: bool) -> MatchLists:
        queries = self._queries_or_self(X)
        radius = self.radius if radius is None else radius
        with self._run() as run:
            return self._live.source.within(queries, radius, run, by_index=by_index)

    def radius_neighbors(
        self,
        X: ArrayLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the training rows within a radius of each row. Those at the radius count.

        Parameters
        ----------
        X : array-like of shape (m, d), optional
            By default each training row, which is then not its own neighbour.
        radius : float or array-like of shape (m,), optional
            By default the model's own.
        return_distance : bool, default=True
        sort_results : bool, default=False
            Order each row's neighbours by distance, and only then by index.

        Returns
        -------
        distances : ndarray of shape (m,), of arrays
            Left out unless `return_distance` is set.
        indices : ndarray of shape (m,), of arrays

        Raises
        ------
        ValueError
            If `X` or the radius is bad, or `sort_results` is set without `return_distance`.
        MemoryError
            If the result would not fit in memory.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.NearestNeighbors(radius=2).fit([[0], [3], [4]])
        >>> distances, indices = model.radius_neighbors([[5], [9]])
        >>> [each.tolist() for each in indices]
        [[1, 2], []]
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True when sort_results is.")
        distances, indices, offsets = self._within(X, radius, by_index=not sort_results)
        if return_distance:
            return by_query(distances, offsets), by_query(indices, offsets)
        return by_query(indices, offsets)

    def radius_neighbors_graph(
        self,
        X: ArrayLike | None = None,
        radius: ArrayLike | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """The result of `radius_neighbors` as a sparse matrix.

        Parameters
        ----------
        X, radius
            As for `radius_neighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the entries are ones or distances.
        sort_results : bool, default=False
            Store each row's distances in ascending order.

        Returns
        -------
        scipy.sparse.csr_matrix of shape (m, n_samples_fit_)

        Raises
        ------
        ValueError, MemoryError
            As for `radius_neighbors`, or if `mode` is bad.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.NearestNeighbors(radius=2).fit([[0], [3], [4]])
        >>> model.radius_neighbors_graph().toarray().tolist()
        [[0.0, 0.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
        """
        self._require_fit()
        has_distances = check_mode(mode) == "distance"
        found = self._within(X, radius, by_index=not (sort_results and has_distances))
        if not has_distances:
            found.distances.fill(1)
        return as_sparse_graph(*found, self.n_samples_fit_)
