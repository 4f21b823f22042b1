"""Radius search, with every block of queries against every block of prototypes."""

import operator
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from fastproto._data.arrays import as_radii
from fastproto._data.table import Table
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.catalogue import MetricName, allows_nan, definition_of
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.within import MatchLists, refuse_matches
from fastproto._search.filters import NO_FILTER, LeaveOut
from fastproto._search.radius import RadiusSearch
from fastproto._search.ranking import Ranker, Scope
from fastproto.distributed._blocks import Blocks
from fastproto.distributed._search import lazy_metric
from fastproto.distributed._tasks import Lazy, later, merged, opaque
from fastproto.radius import Matches


class _Settings(NamedTuple):
    is_self: bool
    only_counts: bool
    n_jobs: int


def _search_block(
    queries: Table, radii: Array, prototypes: Table, metric: Metric, settings: _Settings
) -> MatchLists | Array:
    ranker = Ranker(prototypes, metric, ids=prototypes.row_indices, keep=False)
    hidden = LeaveOut(queries.row_indices) if settings.is_self else NO_FILTER
    search, run = RadiusSearch([Scope(ranker, hidden)], queries, radii), Run(settings.n_jobs)
    return search.counts(run) if settings.only_counts else search.matches(run)


def _block_radii(radii: Array, is_signed: bool) -> Array:
    return as_radii(radii, len(radii), may_be_negative=is_signed)


def _search_blocks(
    queries: Any, prototypes: Any, radius: Any, name: MetricName, params: Any, settings: _Settings
) -> tuple[Blocks, int, list[list[Lazy]]]:
    """The queries, the number of prototypes, and the results by block of each."""
    own_radius = {"radius": radius}  # It goes with the queries.
    held = Blocks.of(
        prototypes,
        "prototypes",
        allows_nan=allows_nan(name),
        **(own_radius if queries is None else {}),
    )
    asked = held if queries is None else held.like(queries, "queries", **own_radius)
    is_signed = definition_of(name, params).may_be_negative
    if "radius" in asked.companions:
        radii = [later(_block_radii, own, is_signed) for own in asked.beside(radius, "radius")]
    else:
        radii = asked.cut_like(as_radii(radius, len(asked.outline), may_be_negative=is_signed))
    shared = lazy_metric(name, params, held, settings.n_jobs), opaque(settings)
    results = [
        [later(_search_block, table, own, each, *shared) for each in held.tables]
        for table, own in zip(asked.tables, radii, strict=True)
    ]
    return asked, len(held.outline), results


def _joined(*parts: MatchLists) -> MatchLists:
    """The same queries' matches among all the blocks, which come in order of index."""
    refuse_matches(sum(len(part.ids) for part in parts))
    n_queries = len(parts[0].offsets) - 1
    owners = [np.repeat(np.arange(n_queries), np.diff(part.offsets)) for part in parts]
    distances, ids = (np.concatenate(each) for each in list(zip(*parts, strict=True))[:2])
    order = np.lexsort((distances, np.concatenate(owners)))  # It keeps ties in that order.
    return MatchLists(distances[order], ids[order], sum(part.offsets for part in parts))


def _counts_of(found: MatchLists) -> Array:
    return np.diff(found.offsets)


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
    settings = _Settings(queries is None, False, n_jobs)
    asked, n_prototypes, blocks = _search_blocks(
        queries, prototypes, radius, metric, params, settings
    )
    found = [later(_joined, *parts) for parts in blocks]
    counts = asked.joined([later(_counts_of, each) for each in found], (), np.int64)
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
    settings = _Settings(queries is None, True, n_jobs)
    asked, _, blocks = _search_blocks(queries, prototypes, radius, metric, params, settings)
    return asked.joined([merged(operator.add, parts) for parts in blocks], (), np.int64)
