"""Exact radius search, for prototypes that are searched once."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastproto._data.arrays import as_queries
from fastproto._data.table import Table
from fastproto._jit import Run
from fastproto._metrics.catalogue import MetricName, fit_metric, table_for
from fastproto._search.dataset import Dataset, find_within

__all__ = ["Matches", "count_within", "within"]


@dataclasses.dataclass(frozen=True, eq=False)
class Matches:
    """What a radius search found. It unpacks as `distances, indices, offsets`.

    Query i's matches are at `offsets[i]:offsets[i + 1]`, ordered by distance and then by index.

    Attributes
    ----------
    distances : ndarray of float64, of shape (matches,)
    indices : ndarray of int64, of the same shape
        Rows of the prototypes.
    offsets : ndarray of int64, of shape (m + 1,)
    n_prototypes : int

    Examples
    --------
    >>> import fastproto as fp
    >>> distances, indices, offsets = fp.within([[0], [9]], [[2], [1], [7]], 2)
    >>> indices[offsets[0] : offsets[1]].tolist()
    [1, 0]
    """

    distances: NDArray[np.float64]
    indices: NDArray[np.int64]
    offsets: NDArray[np.int64]
    n_prototypes: int

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.distances, self.indices, self.offsets))

    def to_sparse(self) -> Any:
        """The matches as a sparse array, in which a distance of zero is a stored entry.

        Returns
        -------
        scipy.sparse.csr_array of shape (m, n)
            Each row stays in order of distance, as scikit-learn wants a precomputed graph to be.

        Examples
        --------
        >>> import fastproto as fp
        >>> graph = fp.within([[1], [9]], [[2], [1], [7]], 2).to_sparse()
        >>> graph.toarray().tolist(), graph.nnz
        ([[1.0, 0.0, 0.0], [0.0, 0.0, 2.0]], 3)
        """
        import scipy.sparse  # Slow to import, and a search does without it.

        shape = (len(self.offsets) - 1, self.n_prototypes)
        # A copy, since SciPy sorts a row's entries in place when it pleases.
        # Unlike csr_array, csr_matrix narrows its indices to 32 bits where they fit. SciPy 1.11's
        # graph routines refuse wider ones.
        matrix = scipy.sparse.csr_matrix(tuple(self), shape=shape, copy=True)
        return scipy.sparse.csr_array(matrix)


def _dataset_and_queries(
    queries: Any, prototypes: Any, metric: MetricName, params: Any, run: Run
) -> tuple[Dataset, Table | None]:
    table = table_for(metric, prototypes, "prototypes")
    asked = as_queries(queries, table)
    return Dataset(table, fit_metric(metric, params, table, run)), asked


def within(
    queries: ArrayLike | None,
    prototypes: ArrayLike,
    radius: ArrayLike,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Matches:
    """Find every prototype within a radius of each query.

    A prototype matches if the distance that `nearest` would report is at most the radius.

    Parameters
    ----------
    queries : array-like of shape (m, d), or None
        None searches each prototype against the others, which finds near-duplicates.
    prototypes : array-like of shape (n, d)
    radius : float, or array-like of shape (m,)
        It may be negative only under "inner_product" or your own function.
    metric : str or function, default="euclidean"
        Any that `nearest` takes.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.
    **params
        The metric's parameters.

    Returns
    -------
    Matches

    Raises
    ------
    ValueError, TypeError
        If the radius is NaN, negative or of the wrong length, or as for `nearest`.
    MemoryError
        If the matches would not fit in memory. `count_within` holds none.

    Examples
    --------
    >>> import fastproto as fp
    >>> found = fp.within(None, [[0, 0], [3, 4], [0, 1]], radius=1)
    >>> found.indices.tolist(), found.offsets.tolist()
    ([2, 0], [0, 1, 1, 2])
    """
    with Run(n_jobs, progress) as run:
        dataset, asked = _dataset_and_queries(queries, prototypes, metric, params, run)
        return Matches(*find_within(dataset, asked, radius, run).matches(run), dataset.n_rows)


def count_within(
    queries: ArrayLike | None,
    prototypes: ArrayLike,
    radius: ArrayLike,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> NDArray[np.int64]:
    """Count the prototypes within a radius of each query, without listing them.

    Parameters
    ----------
    queries, prototypes, radius, metric, n_jobs, progress, **params
        As for `within`.

    Returns
    -------
    ndarray of int64, of shape (m,)

    Raises
    ------
    ValueError, TypeError
        As for `within`.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.count_within([[0], [0]], [[1], [2], [3]], radius=[1, 2.5]).tolist()
    [1, 2]
    """
    with Run(n_jobs, progress) as run:
        dataset, asked = _dataset_and_queries(queries, prototypes, metric, params, run)
        return find_within(dataset, asked, radius, run, keeps_matches=False).counts()
