"""Each query's best k, by the shortest way that serves."""

from collections.abc import Sequence

import numpy as np

from fastproto._data.table import Table
from fastproto._jit.run import Run
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import HiddenIds, RowFilter
from fastproto._search.searcher import Searcher


def top_k(
    searchers: Sequence[Searcher], queries: Table, k: int, sign: float, hidden: RowFilter, run: Run
) -> TopK:
    """Among the prototypes of all these searchers."""
    if len(searchers) == 1 and isinstance(
        seen := hidden.record(slice(None), len(queries)), HiddenIds
    ):
        hidden_ids = np.ascontiguousarray(seen.ids, np.int64)
        found = searchers[0].shortcut.find(
            queries, k, sign, run.workers, run.shows_progress, hidden_ids
        )
        if found is not None:
            return TopK(sign * found[0], found[1], sign)
    best = TopK.empty(len(queries), k, sign)
    for at in run.steps(len(searchers)) if len(searchers) > 1 else (0,):
        searcher = searchers[at].without_repeats(k + hidden.most_hidden, len(queries), run)
        searcher.search(queries, best, hidden, run)
    return best
