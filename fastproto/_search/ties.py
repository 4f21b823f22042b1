"""Queries that are equally far from every prototype, as a row of zeros is under the cosine.

No screen can discard a tie. But ties go to the lower id, so only the first few rows matter.
"""

import numpy as np

from fastproto._jit import Run
from fastproto._search.collectors.collector import Search
from fastproto._search.planner import SHARED_PLANS
from fastproto._search.schedule import Scheduler
from fastproto._search.shards import Shards

_FEWEST_ROWS = 256  # Fewer take less time to verify than the queries do to inspect.
_GROWTH = 4


def search_equidistant(shards: Shards, search: Search, run: Run) -> Search:
    """Answer such queries of a top-k search, and return the search for the others."""
    flag = shards.metric.equidistant
    if flag is None or len(shards) < _FEWEST_ROWS:
        return search
    is_tied = np.concatenate([flag(block, run.workers) for _, block in search.blocks(run)])
    if not is_tied.any():
        return search
    shards.table.check(run)  # Otherwise a bad prototype might go unnoticed.
    by_id = shards.places_by_id()
    tied = search.only(np.flatnonzero(is_tied))
    start, stop = 0, search.collector.k + 1
    while tied.n_queries and start < len(by_id):  # A filter may hide any number of the first rows.
        places = np.asarray(by_id[start:stop], np.int64)
        first_rows = shards.subset(np.sort(places), is_reused=False)
        Scheduler(first_rows, SHARED_PLANS).run(tied, run.without_progress())
        worst_ids = search.collector.worst_ids(tied.query_indices)
        last_id = first_rows.ids_of(first_rows.indices_of(slice(0, len(places)))).max()
        tied = tied.only(np.flatnonzero(worst_ids > last_id))
        start, stop = stop, stop * _GROWTH
    return search.only(np.flatnonzero(~is_tied))
