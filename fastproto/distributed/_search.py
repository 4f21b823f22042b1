"""The searches over Dask arrays."""

import copy
from typing import Any

import dask.array as da
import numpy as np

from fastproto._data.arrays import as_radii, as_table
from fastproto._data.column_types import conformed
from fastproto._data.table import Table
from fastproto._jit import Array, Run, default_float_errors
from fastproto._metrics import catalogue
from fastproto._metrics.catalogue import MetricName
from fastproto._metrics.metric import FIRST_ROWS, Metric
from fastproto._search.collectors.collector import FURTHEST, NEAREST, Collector
from fastproto._search.collectors.top_k import TopK
from fastproto._search.collectors.within import MatchLists, Within
from fastproto._search.dataset import Dataset, check_k
from fastproto._search.filters import NO_FILTER, LeaveOut
from fastproto.distributed._blocks import Blocks
from fastproto.distributed._pairs import Side, Skipping, all_pairs
from fastproto.distributed._tasks import Lazy, later, merged, opaque
from fastproto.radius import Matches
from fastproto.search import Neighbors


def _moments(table: Table, detail: int, weights: Array | None, n_jobs: int) -> Any:
    own = None if weights is None else weights[table.row_indices]
    return catalogue.summarize(table, detail, Run(n_jobs), own)


def _merge_moments(first: Any, second: Any) -> Any:
    return first.merged(second)


def _resolve(
    name: MetricName,
    params: Any,
    leading: Table,
    source: str,
    columns: Array | None,
    overall: Any,
) -> Metric:
    rows = as_table(leading.native_values(), source, allows_nan=leading.allows_nan).named(columns)
    return catalogue.fit_metric(name, params, rows, Run(1), overall)


def lazy_metric(
    name: MetricName,
    params: dict[str, Any],
    prototypes: Blocks,
    n_jobs: int,
    weights: Array | None = None,
) -> Lazy:
    """The metric as it would be resolved locally. Parameters that are given are checked now."""
    overall = None
    if (detail := catalogue.estimated_detail(name, params)) is not None:
        shared = opaque(weights)
        each = [later(_moments, table, detail, shared, n_jobs) for table in prototypes.tables]
        overall = merged(_merge_moments, each)
    else:
        metric = catalogue.fit_metric(name, params, prototypes.outline, Run(n_jobs))
        if not catalogue.definition_of(name, params).needs_first_rows:
            return opaque(metric)
    first = np.arange(min(FIRST_ROWS, len(prototypes.outline)))
    leading = prototypes.take(first if weights is None else np.flatnonzero(weights)[:FIRST_ROWS])
    source = prototypes.outline.name
    columns = opaque(prototypes.outline.columns)
    return later(_resolve, name, opaque(params), leading, source, columns, overall)


def _search_block(
    queries: Table,
    empty: Collector,
    prototypes: Table,
    _: None,
    only: Array | None,
    metric: Metric,
    is_self: bool,
    n_jobs: int,
) -> Collector:
    collector = copy.deepcopy(empty)  # Every block of prototypes is given the same one.
    row_filter = LeaveOut(queries.row_indices) if is_self else NO_FILTER
    run = Run(n_jobs)
    dataset = Dataset(prototypes, metric, ids=prototypes.row_indices)
    queries = conformed(queries, prototypes.types, prototypes.name)
    dataset.search(queries, collector, row_filter, run, only)
    collector.compact(run)
    return collector


def search_blocks(
    queries: Blocks,
    collectors: list[Lazy],
    prototypes: Blocks,
    metric: Lazy,
    n_jobs: int,
    skipping: Skipping | None = None,
) -> list[Lazy]:
    """Fill an empty collector of any kind for each block of queries."""
    sides = Side(queries, collectors), Side(prototypes, [None] * len(prototypes.tables))
    return all_pairs(_search_block, *sides, (metric, queries is prototypes, n_jobs), skipping)


def finished(best: TopK, metric: Metric) -> tuple[Array, Array]:
    return best.copy().results(metric)  # Dask may hand the same input to a rerun.


def _search(
    queries: Any, prototypes: Any, k: int, sign: float, name: MetricName, params: Any, n_jobs: int
) -> Neighbors:
    held = Blocks.of(
        prototypes,
        "prototypes",
        allows_nan=catalogue.allows_nan(name),
        is_mixed=catalogue.is_mixed(name),
    )
    is_self = queries is None
    asked = held if is_self else held.like(queries, "queries")
    k = check_k(k, len(held.outline), is_self)
    metric = lazy_metric(name, params, held, n_jobs)
    empty = [opaque(TopK(len(span), k, sign)) for span in asked.spans]
    skipping = Skipping(metric, n_jobs) if sign == NEAREST else None
    filled = search_blocks(asked, empty, held, metric, n_jobs, skipping)
    found = [later(finished, best, metric) for best in filled]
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


def _block_radii(radii: Array, is_signed: bool) -> Array:
    return as_radii(radii, len(radii), may_be_negative=is_signed)


def _search_blocks(
    queries: Any,
    prototypes: Any,
    radius: Any,
    name: MetricName,
    params: Any,
    n_jobs: int,
    *,
    keeps_matches: bool,
) -> tuple[Blocks, int, list[Lazy]]:
    """The queries, the number of prototypes, and a filled collector for each block of queries."""
    own_radius = {"radius": radius}  # It goes with the queries.
    held = Blocks.of(
        prototypes,
        "prototypes",
        allows_nan=catalogue.allows_nan(name),
        is_mixed=catalogue.is_mixed(name),
        **(own_radius if queries is None else {}),
    )
    asked = held if queries is None else held.like(queries, "queries", **own_radius)
    is_signed = catalogue.definition_of(name, params).may_be_negative
    if "radius" in asked.companions:
        radii = [later(_block_radii, own, is_signed) for own in asked.beside(radius, "radius")]
    else:
        radii = asked.cut_like(as_radii(radius, len(asked.outline), may_be_negative=is_signed))
    metric = lazy_metric(name, params, held, n_jobs)
    empty = [later(_empty_collector, own, metric, keeps_matches) for own in radii]
    filled = search_blocks(asked, empty, held, metric, n_jobs, Skipping(metric, n_jobs, radii))
    return asked, len(held.outline), filled


def _empty_collector(radii: Array, metric: Metric, keeps_matches: bool) -> Within:
    return Within(len(radii), radii, metric, keeps_matches=keeps_matches)


def _matches(found: Within, n_jobs: int) -> MatchLists:
    return copy.copy(found).matches(Run(n_jobs))  # Dask may hand the same input to a rerun.


def _of_unknown_length(parts: list[Lazy], dtype: Any) -> Any:
    blocks = [da.from_delayed(part, (np.nan,), dtype) for part in parts]
    return da.concatenate(blocks) if blocks else da.from_array(np.empty(0, dtype))


@default_float_errors
def within(
    queries: Any,
    prototypes: Any,
    radius: Any,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int = 1,
    **params: Any,
) -> Matches:
    """`fastproto.within`, over Dask arrays.

    Parameters
    ----------
    queries, prototypes, metric, n_jobs, **params
        As for `nearest` in this module.
    radius : float, or array-like of shape (m,)

    Returns
    -------
    Matches
        Its three arrays are lazy, and the first two have chunks of unknown size. `dask.compute`
        makes a local `Matches` of it, in one search.

    Raises
    ------
    ValueError, TypeError
        As for `fastproto.within`. A bad value is found only when the result is computed.

    Examples
    --------
    >>> import dask.array as da
    >>> from fastproto import distributed as fpd
    >>> (found,) = da.compute(fpd.within([[49.75]], da.arange(100, chunks=25)[:, None], 1))
    >>> found.indices.tolist()
    [50, 49]
    """
    asked, n_prototypes, filled = _search_blocks(
        queries, prototypes, radius, metric, params, n_jobs, keeps_matches=True
    )
    found = [later(_matches, each, n_jobs) for each in filled]
    counts = asked.joined([each.counts for each in found], (), np.int64)
    return Matches(
        _of_unknown_length([each[0] for each in found], np.float64),
        _of_unknown_length([each[1] for each in found], np.int64),
        da.concatenate([np.zeros(1, np.int64), counts]).cumsum(axis=0),
        n_prototypes,
    )


@default_float_errors
def count_within(
    queries: Any,
    prototypes: Any,
    radius: Any,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int = 1,
    **params: Any,
) -> Any:
    """`fastproto.count_within`, over Dask arrays.

    Parameters
    ----------
    queries, prototypes, radius, metric, n_jobs, **params
        As for `within` in this module.

    Returns
    -------
    Dask array of shape (m,)

    Raises
    ------
    ValueError, TypeError
        As for `within` in this module.

    Examples
    --------
    >>> import dask.array as da
    >>> from fastproto import distributed as fpd
    >>> fpd.count_within([[50]], da.arange(100, chunks=25)[:, None], 30).compute().tolist()
    [61]
    """
    asked, _, filled = _search_blocks(
        queries, prototypes, radius, metric, params, n_jobs, keeps_matches=False
    )
    return asked.joined([later(Within.counts, each) for each in filled], (), np.int64)
