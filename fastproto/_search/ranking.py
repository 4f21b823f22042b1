"""Each query's best k, by the shortest way that serves."""

import math
from typing import NamedTuple

import numpy as np

from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._search import repeats
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import ExcludedIds, RowFilter
from fastproto._search.overrides import BUILDING, FORCED_ENGINE, Building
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
        self.shortcut = Shortcut(table, metric, members, ids, self.searcher.shards.is_reused)
        self._by_copies: dict[tuple[Searcher, int], Searcher] = {}
        self._rehearsed_copies = 0.0

    def __len__(self) -> int:
        return len(self.searcher.shards)

    def top_k(self, queries: Table, k: int, sign: float, hidden: RowFilter, run: Run) -> TopK:
        if best := self._by_shortcut(queries, k, sign, hidden, run, None):
            return best
        best = TopK.empty(len(queries), k, sign, run.workers)
        self.search(best, queries, hidden, run)
        return best

    def improve(
        self, best: TopK, queries: Table, hidden: RowFilter, run: Run, only: Array | None = None
    ) -> None:
        """Take these prototypes into lists that hold others. `only` is as `Searcher` has it."""
        k = best.k if hidden.max_excluded else min(best.k, len(self))
        if found := self._by_shortcut(queries, k, best.sign, hidden, run, only):
            best.absorb(found, slice(None) if only is None else only)
        else:
            self.search(best, queries, hidden, run, only)

    def search(
        self, best: TopK, queries: Table, hidden: RowFilter, run: Run, only: Array | None = None
    ) -> None:
        """The same, but never by the shortcut."""
        searcher = self._without_repeats(best.k + hidden.max_excluded, queries, run)
        searcher.search(queries, best, hidden, run, only)

    def _by_shortcut(
        self, queries: Table, k: int, sign: float, hidden: RowFilter, run: Run, only: Array | None
    ) -> TopK | None:
        if hidden.max_excluded > 1:
            return None
        if only is not None:
            if len(only) * queries.row_bytes > TUNING.chunk_bytes:
                return None
            queries.check(run)
            queries = queries.take(only)
        record = hidden.record(slice(None) if only is None else only)
        if not isinstance(record, ExcludedIds):
            return None
        ids = np.ascontiguousarray(record.ids, np.int64)
        found = self.shortcut.find(queries, k, sign, run.workers, run.shows_progress, ids)
        return found and TopK.of_distances(*found, sign)

    def _without_repeats(self, copies: float, queries: Table, run: Run) -> Searcher:
        """A searcher that may lack a row's later copies, but has at least so many."""
        searcher, _ = self.searcher.suited_to(queries)
        shards, n_queries, when = searcher.shards, len(queries), BUILDING.get()
        copies = max(copies, self._rehearsed_copies)  # So that a smaller k finds what was built.
        if when is Building.NOW and copies < math.inf:
            self._rehearsed_copies = copies
        if FORCED_ENGINE.get() or not repeats.are_worth_a_look(shards, copies, n_queries):
            return searcher
        # A kept ranker rounds up, so that many different k share a few searchers.
        copies = 1 << int(copies - 1).bit_length() if shards.is_reused else int(copies)
        if (key := (searcher, copies)) not in self._by_copies:
            if when is Building.NEVER:
                return searcher
            rows = repeats.needed_rows(shards, copies, n_queries, run.without_progress())
            if rows is not None:
                table, metric, keep = shards.table, shards.metric, shards.is_reused
                searcher = Searcher(table, metric, rows, ids=self._ids, keep=keep)
            self._by_copies.setdefault(key, searcher)
        return self._by_copies[key]


class Scope(NamedTuple):
    """One share of a search: some prototypes, and the queries that may see them, if not all."""

    ranker: Ranker
    hidden: RowFilter
    only: Array | None = None
    floors: Array | None = None  # For each of those `only`, a score that no prototype beats.

    def within(self, cutoffs: Array) -> "Scope":
        """Without the queries that cannot want any of its prototypes."""
        if self.only is None or self.floors is None:
            return self
        return Scope(self.ranker, self.hidden, self.only[self.floors <= cutoffs[self.only]])


def top_k_among(scopes: list[Scope], queries: Table, k: int, sign: float, run: Run) -> TopK:
    """No pair may be in two scopes. It empties the list, to free each one's copies in turn."""
    best, scopes[:] = None, reversed(scopes)
    for _ in run.steps(len(scopes)):
        scope = scopes.pop()
        if best is None and scope.only is None and k <= len(scope.ranker):
            best = scope.ranker.top_k(queries, k, sign, scope.hidden, run)
            continue
        best = best or TopK.empty(len(queries), k, sign, run.workers)
        ranker, hidden, only, _ = scope.within(best.scores[:, -1])
        if only is None or len(only):
            ranker.improve(best, queries, hidden, run, only)
    return best or TopK.empty(len(queries), k, sign, run.workers)
