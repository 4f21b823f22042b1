"""Exact nearest and furthest search, for prototypes that are searched once."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastproto import _saving
from fastproto._data.arrays import as_queries
from fastproto._jit import Run
from fastproto._jit.compiling import new_record
from fastproto._metrics.catalogue import MetricName, fit_metric, table_for
from fastproto._search.collectors.collector import FURTHEST, NEAREST
from fastproto._search.collectors.top_k import as_ceiling
from fastproto._search.dataset import Dataset, find_near, find_top_k

__all__ = ["Neighbors", "furthest", "nearest"]


class Neighbors(NamedTuple):
    """What a search found for each query: best first, with ties going to the lower index.

    Attributes
    ----------
    distances : ndarray of float64, of shape (m, k), or (m, C, k) for a search of each class
    indices : ndarray of int64, of the same shape
        Rows of the prototypes.

    Examples
    --------
    >>> import fastproto as fp
    >>> distances, indices = fp.nearest([[0]], [[5], [-2]])
    >>> distances.tolist(), indices.tolist()
    ([[2.0]], [[1]])
    """

    distances: NDArray[np.float64]
    indices: NDArray[np.int64]


def _search_once(
    queries: Any,
    prototypes: Any,
    k: int,
    sign: float,
    metric: MetricName,
    params: Any,
    n_jobs: int | None,
    progress: bool | None,
    max_distance: float | None = None,
) -> Neighbors:
    table = table_for(metric, prototypes, "prototypes")
    asked = as_queries(queries, table)
    with Run(n_jobs, progress) as run:
        dataset = Dataset(table, fit_metric(metric, params, table, run))
        if max_distance is not None:
            ceiling = as_ceiling(max_distance, dataset.metric)
            return Neighbors(*find_near(dataset, asked, k, ceiling, run))
        return new_record(Neighbors, find_top_k(dataset, asked, k, sign, run))


def nearest(
    queries: ArrayLike | None,
    prototypes: ArrayLike,
    k: int = 1,
    *,
    metric: MetricName = "euclidean",
    max_distance: float | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Neighbors:
    """Find the exact k nearest neighbours of each query.

    The result is that of a direct float64 computation, whatever the inputs' type.

    Parameters
    ----------
    queries : array-like of shape (m, d), or None
        None searches each prototype against the others.
    prototypes : array-like of shape (n, d)
        The rows to search. A memory map, or an h5py or Zarr array, may be larger than memory.
    k : int, default=1
    metric : str or function, default="euclidean"
        One of these, where e is the difference between two rows:

        ================================  ===================================================
        "euclidean", "l2"                 sqrt(e.e)
        "sqeuclidean"                     e.e
        "manhattan", "cityblock", "l1"    sum abs(e)
        "chebyshev", "infinity"           max abs(e)
        "minkowski"                       (sum abs(e)^p)^(1/p), for any `p` > 0
        "cosine"                          1 - cos; a row of zeros is at 1 from every row
        "correlation"                     The same, for rows less their own means
        "seuclidean"                      sqrt(sum e^2 / V)
        "weighted"                        norm(W e), for a vector or a matrix `W`
        "mahalanobis"                     sqrt(e' VI e); or pass the covariance as `V`
        "inner_product"                   -x.z, so the nearest has the greatest product
        "haversine"                       The angle between (latitude, longitude), in radians
        "hamming"                         The share of the features that differ
        "jaccard"                         That share, among features not zero in both rows
        "nan_euclidean"                   Euclidean over shared features, scaled up to all
        "canberra"                        sum abs(e) / (abs(x) + abs(z))
        "braycurtis"                      sum abs(e) / sum abs(x + z)
        "gower"                           A mean over columns of any type, which may have gaps
        a function f(x, z)                Its result for two float64 rows; Numba compiles it
        ================================  ===================================================

        The first seven take a weight for each feature, as `w`. With `packed=True`, "hamming" and
        "jaccard" read rows of bytes that `np.packbits` made.
    max_distance : float, optional
        Places that lie beyond this get index -1 and distance inf, which makes the search quicker.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.
    **params
        The metric's parameters. An omitted `V` or `VI` is estimated from the prototypes.

    Returns
    -------
    Neighbors
        `distances` and `indices`, each of shape (m, k). Ties go to the lower index.

    Raises
    ------
    ValueError
        If a value is missing or infinite, the features differ, there are fewer than `k` prototypes,
        or a distance overflows.
    TypeError
        If an input is not an array of numbers, or the metric has no such parameter.
    MemoryError
        If the result would not fit in memory.

    See Also
    --------
    within : For every prototype within a radius.
    PrototypeIndex : For prototypes that are searched more than once.

    Examples
    --------
    >>> import fastproto as fp
    >>> prototypes = [[0, 0], [3, 4], [1, 0]]
    >>> fp.nearest([[0, 0]], prototypes, k=3)
    Neighbors(distances=array([[0., 1., 5.]]), indices=array([[0, 2, 1]]))
    >>> fp.nearest(None, prototypes, metric="manhattan").distances.tolist()
    [[1.0], [6.0], [1.0]]
    """
    return _search_once(
        queries, prototypes, k, NEAREST, metric, params, n_jobs, progress, max_distance
    )


def furthest(
    queries: ArrayLike | None,
    prototypes: ArrayLike,
    k: int = 1,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Neighbors:
    """Find the exact k furthest prototypes from each query.

    Parameters
    ----------
    queries : array-like of shape (m, d), or None
        None searches each prototype against the others.
    prototypes : array-like of shape (n, d)
    k : int, default=1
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
    Neighbors
        `distances` and `indices`, each of shape (m, k), furthest first. Ties go to the lower index.

    Raises
    ------
    ValueError, TypeError, MemoryError
        As for `nearest`.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.furthest([[0, 0]], [[0, 0], [3, 4], [1, 0]], k=2)
    Neighbors(distances=array([[5., 1.]]), indices=array([[1, 2]]))
    """
    return _search_once(queries, prototypes, k, FURTHEST, metric, params, n_jobs, progress)


__getattr__ = _saving.finder_of_moved_classes(__name__)
