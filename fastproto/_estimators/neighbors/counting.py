"""Counting the rows within several radii of each query.

A search is quickest if the radii are small. Otherwise every distance is taken and compared. Those
distances are summed in another order than a search's, so a search settles any count that their last
digits could change.
"""

import numpy as np

from fastproto._data.table import Table
from fastproto._estimators.neighbors.source import NeighborSource
from fastproto._jit import Array, Run
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task

_DOUBT = 1e-11  # Relative. Two ways to sum a distance differ by less.
_SECONDS_PER_COMPARISON = 2e-10


@Kernel
def _add_counts(
    task: int, worker: int, distances: Array, limits: Array, step: int, out: Array
) -> None:
    for query in task_rows(task, step, len(distances)):
        row = distances[query]
        for at in range(limits.shape[1]):
            limit = limits[query, at]
            count = 0
            for column in range(len(row)):
                count += row[column] <= limit
            out[query, at] += count


def _by_blocks(source: NeighborSource, queries: Table, limits: Array, run: Run) -> Array:
    counts = np.zeros(limits.shape, np.int64)
    for span, _, distances in source.distance_blocks(queries, run):
        seconds = distances.shape[1] * limits.shape[1] * _SECONDS_PER_COMPARISON
        step = rows_per_task(len(distances), seconds, run.workers)
        n_tasks = ceil_div(len(distances), step)
        _add_counts(n_tasks, run.workers, distances, limits[span], step, counts[span])
    return counts


def counts_within(source: NeighborSource, queries: Table, radii: Array, run: Run) -> Array:
    """`radii` are (m, R) and not negative, and the counts have that shape."""
    counts = np.empty(radii.shape, np.int64)
    is_doubtful = np.ones(radii.shape, bool)
    queries.check(run)
    if not source.is_search_quicker(float(np.median(radii.max(axis=1)))):
        limits = np.hstack([radii * (1 - _DOUBT), radii * (1 + _DOUBT)])
        counts[:], most = np.hsplit(
            _by_blocks(source, queries, np.ascontiguousarray(limits), run), 2
        )
        is_doubtful = counts != most
        run = run.without_progress()
    for at in run.steps(radii.shape[1]):
        if len(rows := np.flatnonzero(is_doubtful[:, at])):
            asked = queries if len(rows) == len(queries) else queries.take(rows)
            counts[rows, at] = source.count_within(asked, radii[rows, at], run)
    return counts
