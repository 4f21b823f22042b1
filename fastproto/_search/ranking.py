"""Each query's best k, by the shortest way that serves."""

from collections.abc import Sequence

import numpy as np

from fastproto._data.table import Table
from fastproto._jit.run import Run
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import HiddenIds, RowFilter
from fastproto._search.searcher import Searcher


def _by_shortcut(
    searcher: Searcher, queries: Table, k: int, sign: float, hidden: RowFilter, run: Run
) -> TopK | None:
    record = hidden.record(slice(None), len(queries))
    if not isinstance(record, HiddenIds):
        return None
    ids = np.ascontiguousarray(record.ids, np.int64)
    found = searcher.shortcut.find(queries, k, sign, run.workers, run.shows_progress, ids)
    return None if found is None else TopK(sign * found[0], found[1], sign)


def top_k(
    searchers: Sequence[Searcher], queries: Table, k: int, sign: float, hidden: RowFilter, run: Run
) -> TopK:
    """Among the prototypes of all these searchers."""
    if len(searchers) == 1 and (best := _by_shortcut(searchers[0], queries, k, sign, hidden, run)):
        return best
    best = TopK.empty(len(queries), k, sign)
    for at in run.steps(len(searchers)) if len(searchers) > 1 else (0,):
        searcher = searchers[at].without_repeats(k + hidden.most_hidden, len(queries), run)
        searcher.search(queries, best, hidden, run)
    return best
