"""Every block of queries against every block of prototypes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastproto._engines.best import FURTHEST, NEAREST, Best
from fastproto._engines.matrix import refuse_overflow
from fastproto._engines.metric import Metric
from fastproto._engines.moments import Moments, measure
from fastproto._engines.searcher import Searcher
from fastproto._engines.table import Table
from fastproto._inputs import as_table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._kernels.topk import VACANT
from fastproto._prototypes import check_k
from fastproto.distributed._blocks import Lazy, Sharded, later, merged, opaque
from fastproto.metrics import CENTRE_ROWS, estimated_detail, resolve
from fastproto.search import Neighbors


def _moments(table: Table, detail: int, n_jobs: int) -> Moments:
    return measure(table, Run(n_jobs), detail)


def _resolve(name: str, params: Any, leading: Any, source: str, overall: Moments | None) -> Metric:
    return resolve(name, params, as_table(leading, source), Run(1), overall)


def lazy_metric(name: str, params: dict[str, Any], prototypes: Sharded, n_jobs: int) -> Lazy:
    """As it would be resolved locally. Parameters that are given are checked now."""
    detail, width, overall = estimated_detail(name, params), prototypes.outline.width, None
    stand_in: dict[str, Array] = {}
    if detail is not None:
        stand_in = {"V": np.ones(width)} if name == "seuclidean" else {"VI": np.eye(width)}
    metric = resolve(name, params | stand_in, prototypes.outline, Run(n_jobs))
    if detail is not None:
        overall = merged(
            Moments.merged, [later(_moments, t, detail, n_jobs) for t in prototypes.tables]
        )
    elif metric.matrix is None:
        return opaque(metric)
    leading = prototypes.array[:CENTRE_ROWS]
    return later(_resolve, name, opaque(params), leading, prototypes.outline.name, overall)


def best_of(
    searcher: Searcher, queries: Table, k: int, sign: float, skip: Array | None, n_jobs: int
) -> Best:
    best = Best.vacant(len(queries), k, sign)
    if len(searcher):
        searcher.improve(best, queries, skip, Run(n_jobs))
    return best


def all_pairs(
    search: Callable[..., Best],
    queries: list[tuple[Lazy, ...]],
    prototypes: list[tuple[Lazy, ...]],
    *rest: Any,
) -> list[Lazy]:
    """For each block of queries, the merged `search(*its parts, *a prototype block's, *rest)`."""
    return [
        merged(Best.merged, [later(search, *q, *p, *rest) for p in prototypes]) for q in queries
    ]


def _search_block(
    queries: Table,
    prototypes: Table,
    metric: Metric,
    k: int,
    sign: float,
    is_self: bool,
    n_jobs: int,
) -> Best:
    searcher = Searcher(prototypes, metric, ids=prototypes.positions, keep=False)
    return best_of(searcher, queries, k, sign, queries.positions if is_self else None, n_jobs)


def finished(best: Best) -> tuple[Array, Array]:
    distances, indices = best.copy().finish()  # Dask may hand the same input to a rerun.
    refuse_overflow(distances[indices != VACANT])
    return distances, indices


def _search(
    queries: Any, prototypes: Any, k: int, sign: float, name: str, params: Any, n_jobs: int
) -> Neighbors:
    held = Sharded.of(prototypes, "prototypes")
    asked = held if queries is None else held.like(queries, "queries")
    k = check_k(k, len(held.outline), queries is None)
    rest = lazy_metric(name, params, held, n_jobs), k, sign, queries is None, n_jobs
    bests = all_pairs(_search_block, list(zip(asked.tables)), list(zip(held.tables)), *rest)
    found = [later(finished, best) for best in bests]
    return Neighbors(
        asked.joined([pair[0] for pair in found], (k,), np.float64),
        asked.joined([pair[1] for pair in found], (k,), np.int64),
    )


def nearest(
    queries: Any,
    prototypes: Any,
    k: int = 1,
    *,
    metric: str = "euclidean",
    n_jobs: int = 1,
    **params: Any,
) -> Neighbors:
    """`fastproto.nearest`, as two lazy Dask arrays. Compute them together to search only once."""
    return _search(queries, prototypes, k, NEAREST, metric, params, n_jobs)


def furthest(
    queries: Any,
    prototypes: Any,
    k: int = 1,
    *,
    metric: str = "euclidean",
    n_jobs: int = 1,
    **params: Any,
) -> Neighbors:
    """`fastproto.furthest`, as two lazy Dask arrays."""
    return _search(queries, prototypes, k, FURTHEST, metric, params, n_jobs)
