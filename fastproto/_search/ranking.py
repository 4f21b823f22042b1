"""Each query's best k, by the shortest way that serves."""

from collections.abc import Sequence

import numpy as np

from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.metric import Metric
from fastproto._search import repeats
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import HiddenIds, RowFilter
from fastproto._search.overrides import FORCED_ENGINE
from fastproto._search.searcher import Searcher
from fastproto._search.shortcut import Shortcut


class Ranker:
    """Ranks one set of prototypes. `Shards` describes the arguments.

    A short search takes the shortcut. A longer one leaves out surplus copies of repeated rows, and
    goes to a `Searcher`.
    """

    def __init__(
        self,
        table: Table,
        metric: Metric,
        members: Array | None = None,
        *,
        ids: Array | None = None,
        keep: bool,
    ) -> None:
        self.searcher, self._ids = Searcher(table, metric, members, ids=ids, keep=keep), ids
        self.shortcut = Shortcut(table, metric, members, ids, self.searcher.shards.are_kept)
        self._by_copies: dict[tuple[Searcher, int], Searcher] = {}

    def __len__(self) -> int:
        return len(self.searcher.shards)

    def top_k(self, queries: Table, k: int, sign: float, hidden: RowFilter, run: Run) -> TopK:
        if isinstance(record := hidden.record(slice(None)), HiddenIds):
            ids = np.ascontiguousarray(record.ids, np.int64)
            if found := self.shortcut.find(queries, k, sign, run.workers, run.shows_progress, ids):
                return TopK.of_distances(*found, sign)
        best = TopK.empty(len(queries), k, sign, run.workers)
        self.improve(best, queries, hidden, run)
        return best

    def improve(self, best: TopK, queries: Table, hidden: RowFilter, run: Run) -> None:
        """Take these prototypes into lists that hold others."""
        searcher = self._without_repeats(best.k + hidden.most_hidden, queries, run)
        searcher.search(queries, best, hidden, run)

    def _without_repeats(self, copies: float, queries: Table, run: Run) -> Searcher:
        """A searcher that may lack a row's later copies, but has at least so many."""
        searcher, _ = self.searcher.suited_to(queries)
        shards, n_queries = searcher.shards, len(queries)
        if FORCED_ENGINE.get() or not repeats.are_worth_a_look(shards, copies, n_queries):
            return searcher
        # A kept ranker rounds up, so that many different k share a few searchers.
        copies = 1 << int(copies - 1).bit_length() if shards.are_kept else int(copies)
        if (key := (searcher, copies)) not in self._by_copies:
            rows = repeats.needed_rows(shards, copies, n_queries, run.without_progress())
            if rows is not None:
                table, metric, keep = shards.table, shards.metric, shards.are_kept
                searcher = Searcher(table, metric, rows, ids=self._ids, keep=keep)
            self._by_copies.setdefault(key, searcher)
        return self._by_copies[key]


def top_k_among(
    rankers: Sequence[Ranker], queries: Table, k: int, sign: float, hidden: RowFilter, run: Run
) -> TopK:
    """Among the prototypes of all these rankers."""
    if len(rankers) == 1:
        return rankers[0].top_k(queries, k, sign, hidden, run)
    best = TopK.empty(len(queries), k, sign, run.workers)
    for at in run.steps(len(rankers)):
        rankers[at].improve(best, queries, hidden, run)
    return best
