"""The contract for a finder, which gives an estimator its neighbours, and the usual one."""

from collections.abc import Iterator
from typing import Any

from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._dense.votes import Electorate
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.within import MatchLists
from fastproto._search.filters import NO_FILTER, left_out
from fastproto._search.prototypes import Prototypes, check_k

Nearest = tuple[Array, Array]  # (m, k) distances and indices
# A table, a sparse array if the finder takes those, or None for each training row without itself.
Queries = Any


class Finder:
    n_rows: int
    allows_nan = False
    takes_sparse = False

    def count(self, queries: Queries) -> int:
        if queries is None:
            return self.n_rows
        return len(queries) if isinstance(queries, Table) else queries.shape[0]

    def by_shortcut(self, queries: Queries, k: Any, n_jobs: Any, progress: Any) -> Nearest | None:
        """`nearest`, if the search is too short to plan and nothing is amiss."""
        return None

    def vote_by_shortcut(
        self, queries: Queries, k: int, electorate: Electorate, n_jobs: Any, progress: Any
    ) -> Array | None:
        """Likewise, the (m,) class numbers that win the neighbours' vote."""
        return None

    def nearest(self, queries: Queries, k: Any, run: Run) -> Nearest:
        raise NotImplementedError

    def nearest_in_chunks(
        self, queries: Queries, k: Any, run: Run, groups: Array | None = None
    ) -> Iterator[tuple[slice, Nearest]]:
        """For a caller who need not hold them all at once.

        Without queries, a row cannot find any other that has its number in `groups`.
        """
        raise NotImplementedError

    def within(self, queries: Queries, radius: Any, run: Run, *, by_index: bool) -> MatchLists:
        raise NotImplementedError

    def within_in_chunks(
        self, queries: Queries, radius: Any, most_queries: int, run: Run
    ) -> Iterator[tuple[slice, MatchLists]]:
        """The same, by index."""
        raise NotImplementedError


class SearchFinder(Finder):
    """Searches with our own engines. Rows that have no weight are never found."""

    def __init__(self, rows: Any, metric: Metric, weights: Array | None) -> None:
        self.n_rows, self.allows_nan = rows.shape[0], metric.allows_nan
        table = checked_table(rows, "X", allows_nan=metric.allows_nan)
        self._prototypes = Prototypes(table, metric, None, keep=True, weights=weights)
        self._shortcut = self._prototypes.overall.shortcut

    def by_shortcut(self, queries: Queries, k: Any, n_jobs: Any, progress: Any) -> Nearest | None:
        if queries is None:
            return None
        return self._shortcut.find(queries, k, NEAREST, n_jobs, progress)

    def vote_by_shortcut(
        self, queries: Queries, k: int, electorate: Electorate, n_jobs: Any, progress: Any
    ) -> Array | None:
        found = self._shortcut.find(queries, k, NEAREST, n_jobs, progress, electorate=electorate)
        return found and found[1][:, 0]

    def nearest(self, queries: Queries, k: Any, run: Run) -> Nearest:
        return self._prototypes.find(queries, k, NEAREST, run, "n_neighbors")

    def nearest_in_chunks(
        self, queries: Queries, k: Any, run: Run, groups: Array | None = None
    ) -> Iterator[tuple[slice, Nearest]]:
        prototypes, is_self = self._prototypes, queries is None
        k = check_k(k, len(prototypes), is_self, "n_neighbors")
        table = prototypes.table if is_self else queries
        step = max(1, TUNING.chunk_bytes // (8 * k))
        if step < len(table):
            table.check(run)  # So that a bad row in the last chunk is reported now.
        for span in run.spans(len(table), step):
            chunk = table if step >= len(table) else table.chunk(span)
            hidden = left_out(chunk.row_indices, groups) if is_self else NO_FILTER
            best = prototypes.overall.top_k(chunk, k, NEAREST, hidden, run)
            yield span, best.finish(prototypes.metric)

    def within(self, queries: Queries, radius: Any, run: Run, *, by_index: bool) -> MatchLists:
        return self._prototypes.around(queries, radius).matches(run, by_id=by_index)

    def within_in_chunks(
        self, queries: Queries, radius: Any, most_queries: int, run: Run
    ) -> Iterator[tuple[slice, MatchLists]]:
        return self._prototypes.around(queries, radius).in_chunks(most_queries, run)
