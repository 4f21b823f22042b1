"""Sums of a smoothing kernel over all the training rows, exact to rounding.

If few rows are near enough to count, a radius search finds those. Otherwise every distance is
taken, a block at a time. The choice depends only on the training rows and the kernel, so a query's
sum has the same bits in any batch. The rows that a search finds are summed in order of index, so
the bits do not depend on how it found them.
"""

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.smoothing import Smoother, log_sums
from fastproto._estimators.neighbors.source import NeighborSource
from fastproto._jit import Array, Run


def _is_search_quicker(source: NeighborSource, smoother: Smoother) -> bool:
    if smoother.is_compact:
        return source.is_search_quicker(smoother.bandwidth)
    return source.is_search_quicker(smoother.reach(np.zeros(1), np.full(1, 1 / source.n_rows))[0])


def _by_search(
    source: NeighborSource, queries: Table, smoother: Smoother, weights: Array, run: Run
) -> Array:
    radii: Array | float = smoother.bandwidth
    if not smoother.is_compact:
        distances, nearest = source.nearest(queries, 1, run.without_progress())
        radii = smoother.reach(distances[:, 0], weights[nearest[:, 0]] / weights.sum())
    logs = np.empty(len(queries))
    for span, found in source.within_in_chunks(queries, radii, len(queries), run):
        logs[span] = log_sums(
            smoother, found.distances, found.offsets, weights[found.ids], run.workers
        )
    return logs


def log_kernel_sums(
    source: NeighborSource, queries: Table, smoother: Smoother, weights: Array, run: Run
) -> Array:
    """The logarithm of each query's sum. The rows' weights are above 0, and at most 1."""
    if _is_search_quicker(source, smoother):
        return _by_search(source, queries, smoother, weights, run)
    logs = np.full(len(queries), -np.inf)
    for span, rows, distances in source.distance_blocks(queries, run):
        partial = log_sums(smoother, distances, None, weights[rows], run.workers)
        logs[span] = np.logaddexp(logs[span], partial)
    return logs
