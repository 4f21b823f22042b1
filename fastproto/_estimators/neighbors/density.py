"""Sums of a smoothing kernel over all the training rows, exact to rounding.

If few rows are near enough to count, a radius search finds those. Otherwise every distance is
taken, a block at a time. The choice depends only on the training rows and the kernel, so a query's
sum has the same bits in any batch. The matches are summed in order of index, so that holds on any
engine too.
"""

import numpy as np

from fastproto._data.sampling import spread_indices
from fastproto._data.table import Table
from fastproto._dense.smoothing import Smoother, log_sums
from fastproto._estimators.neighbors.source import NeighborSource
from fastproto._jit import Array, Run

_SAMPLED_ROWS = 256
_FEWEST_SEARCHED_ROWS = 2048
_MOST_MATCHED_SHARE = 0.03  # A match costs about thirty times what one distance in a block does.


def _is_search_quicker(source: NeighborSource, smoother: Smoother) -> bool:
    if source.n_rows < _FEWEST_SEARCHED_ROWS:
        return False
    distances = source.distances_among(spread_indices(source.n_rows, _SAMPLED_ROWS))
    reach = smoother.bandwidth
    if not smoother.is_compact:
        reach = smoother.reach(np.zeros(1), np.full(1, 1 / source.n_rows))
    return distances is not None and bool(np.mean(distances <= reach) < _MOST_MATCHED_SHARE)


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
