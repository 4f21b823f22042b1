"""Every block of queries against every block of prototypes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_table
from fastproto._data.table import Table
from fastproto._dense.measuring import measure
from fastproto._dense.moments import Moments
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.catalogue import (
    MetricName,
    allows_nan,
    definition_of,
    estimated_detail,
    resolve,
)
from fastproto._metrics.mapped import CENTRE_ROWS
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import FURTHEST, NEAREST
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import NO_FILTER, LeaveOut
from fastproto._search.prototypes import check_k
from fastproto._search.ranking import Ranker
from fastproto.distributed._blocks import Blocks
from fastproto.distributed._tasks import Lazy, later, merged, opaque
from fastproto.search import Neighbors


def _moments(table: Table, detail: int, weights: Array | None, n_jobs: int) -> Moments:
    own = None if weights is None else weights[table.row_indices]
    return measure(table, Run(n_jobs), detail, weights=own)


def _resolve(
    name: MetricName,
    params: Any,
    leading: Table,
    source: str,
    columns: Array | None,
    overall: Moments | None,
) -> Metric:
    rows = as_table(leading.native_values(), source).named(columns)
    return resolve(name, params, rows, Run(1), overall)


def lazy_metric(
    name: MetricName,
    params: dict[str, Any],
    prototypes: Blocks,
    n_jobs: int,
    weights: Array | None = None,
) -> Lazy:
    """The metric as it would be resolved locally. Parameters that are given are checked now."""
    overall = None
    if (detail := estimated_detail(name, params)) is not None:
        shared = opaque(weights)
        each = [later(_moments, table, detail, shared, n_jobs) for table in prototypes.tables]
        overall = merged(Moments.merged, each)
    else:
        metric = resolve(name, params, prototypes.outline, Run(n_jobs))
        if not definition_of(name, params).reads_prototypes:
            return opaque(metric)
    first = np.arange(min(CENTRE_ROWS, len(prototypes.outline)))
    leading = prototypes.take(first if weights is None else np.flatnonzero(weights)[:CENTRE_ROWS])
    source, columns = prototypes.outline.name, opaque(prototypes.outline.columns)
    return later(_resolve, name, opaque(params), leading, source, columns, overall)


def all_pairs(
    search: Callable[..., TopK],
    queries: list[tuple[Lazy, ...]],
    prototypes: list[tuple[Lazy, ...]],
    *shared: Any,
) -> list[Lazy]:
    """For each block of queries, its results against every block of prototypes, merged.

    Each task is `search(*query_block, *prototype_block, *shared)`.
    """
    return [
        merged(TopK.merged, [later(search, *q, *p, *shared) for p in prototypes]) for q in queries
    ]


def finished(best: TopK, metric: Metric) -> tuple[Array, Array]:
    return best.copy().finish(metric)  # Dask may hand the same input to a rerun.


class _Settings(NamedTuple):
    k: int
    sign: float
    is_self: bool
    n_jobs: int


def _search_block(queries: Table, prototypes: Table, metric: Metric, settings: _Settings) -> TopK:
    ranker = Ranker(prototypes, metric, ids=prototypes.row_indices, keep=False)
    hidden = LeaveOut(queries.row_indices) if settings.is_self else NO_FILTER
    return ranker.top_k(queries, settings.k, settings.sign, hidden, Run(settings.n_jobs))


def _search(
    queries: Any, prototypes: Any, k: int, sign: float, name: MetricName, params: Any, n_jobs: int
) -> Neighbors:
    held = Blocks.of(prototypes, "prototypes", allows_nan=allows_nan(name))
    is_self = queries is None
    asked = held if is_self else held.like(queries, "queries")
    k = check_k(k, len(held.outline), is_self)
    shared = lazy_metric(name, params, held, n_jobs), opaque(_Settings(k, sign, is_self, n_jobs))
    bests = all_pairs(_search_block, list(zip(asked.tables)), list(zip(held.tables)), *shared)
    found = [later(finished, best, shared[0]) for best in bests]
    return Neighbors(
        asked.joined([pair[0] for pair in found], (k,), np.float64),
        asked.joined([pair[1] for pair in found], (k,), np.int64),
    )


@default_float_errors
def nearest(
    queries: Any,
    prototypes: Any,
    k: int = 1,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int = 1,
    **params: Any,
) -> Neighbors:
    """`fastproto.nearest`, over Dask arrays.

    Parameters
    ----------
    queries : Dask array, Dask frame or array-like of shape (m, d), or None
        None searches each prototype against the others.
    prototypes : Dask array, Dask frame or array-like of shape (n, d)
    k : int, default=1
    metric : str or function, default="euclidean"
    n_jobs : int, default=1
        The threads in each task.
    **params
        The metric's parameters.

    Returns
    -------
    Neighbors
        Two lazy Dask arrays of shape (m, k). Compute them together, to search only once.

    Raises
    ------
    ValueError, TypeError
        As for `fastproto.nearest`. A bad value is found only when the result is computed.

    Examples
    --------
    >>> import dask.array as da
    >>> from fastproto import distributed as fpd
    >>> prototypes = da.arange(100, chunks=25)[:, None]
    >>> distances, indices = da.compute(*fpd.nearest([[49.75]], prototypes, k=2))
    >>> indices.tolist()
    [[50, 49]]
    """
    return _search(queries, prototypes, k, NEAREST, metric, params, n_jobs)


@default_float_errors
def furthest(
    queries: Any,
    prototypes: Any,
    k: int = 1,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int = 1,
    **params: Any,
) -> Neighbors:
    """`fastproto.furthest`, over Dask arrays.

    Parameters
    ----------
    queries, prototypes, k, metric, n_jobs, **params
        As for `nearest` in this module.

    Returns
    -------
    Neighbors
        Two lazy Dask arrays of shape (m, k), furthest first.

    Raises
    ------
    ValueError, TypeError
        As for `nearest` in this module.

    Examples
    --------
    >>> import dask.array as da
    >>> from fastproto import distributed as fpd
    >>> fpd.furthest([[10]], da.arange(100, chunks=25)[:, None]).indices.compute().tolist()
    [[99]]
    """
    return _search(queries, prototypes, k, FURTHEST, metric, params, n_jobs)
