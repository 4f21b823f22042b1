"""Every prototype within a radius of each query, or their number."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.sampling import spread_indices
from fastproto._data.table import LARGEST_VALUE, Table
from fastproto._jit.memory import Array, memory_limit_below
from fastproto._jit.run import Run, even_step
from fastproto._jit.tuning import TUNING
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.collectors.within import (
    BYTES_PER_MATCH,
    MatchLists,
    Within,
    refuse_matches,
)
from fastproto._search.filters import LeaveOut
from fastproto._search.ranking import Scope
from fastproto._search.shortcut import Shortcut

_SAMPLED_QUERIES, _MOST_SAMPLED_ROWS, _FEWEST_SAMPLED_ROWS = 32, 2048, 64
_PAIRS_PER_SAMPLED_PAIR = 500
_SAMPLED_CELLS = 2**18
_UNSAMPLED_MATCHES = 8  # The guess where there is no sample, or it has no match.
# Half the sampled queries having so many matches shows that over an eighth of all the queries do.
# A random sample would mislead in under one case in a million.
_TELLING_MATCHES, _SURE_SHARE = 16, 1 / 8
# The shortcut's lists share this many places, but each has at least the second number.
_SHORTCUT_PLACES, _SHORTEST_LIST = 2**14, 256


def matches_by_shortcut(
    shortcut: Shortcut | None, queries: Table | None, radius: Any, n_jobs: Any, progress: Any
) -> MatchLists | None:
    """By distance and then id, from a public call's own arguments.

    None if the search is long, has a radius for each query, fills a list, or has anything amiss.
    """
    radius = radius.item() if isinstance(radius, np.generic) else radius
    if shortcut is None or queries is None or type(radius) not in (int, float):
        return None
    if not -LARGEST_VALUE * shortcut.metric.may_be_negative <= radius <= LARGEST_VALUE:
        return None
    n_rows, n_queries = shortcut.n_rows, len(queries) or 1
    k = min(n_rows, max(_SHORTEST_LIST, _SHORTCUT_PLACES // n_queries))
    if not (found := shortcut.find(queries, k, NEAREST, n_jobs, progress, ceiling=float(radius))):
        return None
    distances, ids = found
    (places,) = (ids.ravel() != VACANT).nonzero()
    if n_rows > k and len(places) >= k and ids[:, -1].min() != VACANT:
        return None
    offsets = places.searchsorted(np.arange(0, ids.size + 1, k)).astype(np.int64, copy=False)
    return MatchLists(distances.take(places), ids.take(places), offsets)


class _Forecast(NamedTuple):
    per_query: float  # the matches
    sure_total: float = 0.0  # There are hardly fewer than this in all.

    @property
    def k(self) -> int:
        """A power of two, so that a kept index has few plans to make."""
        return 1 << round(math.log2(max(1.0, self.per_query)))


def _forecast_in(scope: Scope, table: Table, radii: Array, run: Run) -> _Forecast:
    """From every distance between a few of its queries and a sample of its prototypes."""
    searcher, table = scope.ranker.searcher.suited_to(table)
    shards, n_queries = searcher.shards, len(table if scope.only is None else scope.only)
    metric, chosen = shards.metric, spread_indices(n_queries, _SAMPLED_QUERIES)
    chosen = chosen if scope.only is None else scope.only[chosen]
    affordable = n_queries * len(shards) // (_PAIRS_PER_SAMPLED_PAIR * max(4, len(chosen)))
    count, share = min(affordable, _MOST_SAMPLED_ROWS), n_queries / max(1, len(table))
    if count < _FEWEST_SAMPLED_ROWS or not shards.table.can_spare(4 * _FEWEST_SAMPLED_ROWS):
        return _Forecast(share * min(len(shards), _UNSAMPLED_MATCHES))
    count = min(count, _FEWEST_SAMPLED_ROWS + _SAMPLED_CELLS // (metric.prepared_width or 1))
    # The rows come later in the sequence, so that in a self-search they are not the queries.
    rows = shards.block(spread_indices(len(shards), count, skip=_SAMPLED_QUERIES), run)
    queries = metric.prepare(table.block(chosen, run), 1, queries=True)
    distances = np.empty((len(chosen), len(rows)))
    matrix = metric.matrix_to(metric.prepare(rows, run.workers, queries=False))
    matrix.fill(queries, distances, run.workers)
    matches = (distances <= radii[chosen, None]).sum(axis=1)
    typical, growth = float(np.median(matches)), len(shards) / len(rows)
    is_telling = typical >= _TELLING_MATCHES and n_queries > _SAMPLED_QUERIES
    is_telling &= scope.hidden.max_excluded < math.inf  # The sample does not ask the filter.
    per_query = float(matches.mean()) * growth or min(growth / len(chosen), _UNSAMPLED_MATCHES)
    return _Forecast(share * per_query, is_telling * _SURE_SHARE * typical * growth * n_queries)


class RadiusSearch(NamedTuple):
    """No pair may be in two of the scopes."""

    scopes: Sequence[Scope]
    queries: Table
    radii: Array

    def _forecast(self, run: Run) -> _Forecast:
        if not len(self.queries):  # Then no search will report a bad prototype.
            for scope in self.scopes:
                scope.ranker.searcher.shards.table.check(run)
        each = [_forecast_in(scope, self.queries, self.radii, run) for scope in self.scopes]
        return _Forecast(sum(one.per_query for one in each), sum(one.sure_total for one in each))

    def _search(self, collector: Within, run: Run, lost: Array | None = None) -> None:
        """For all the queries, or only those that are `lost`."""
        for step in run.steps(len(self.scopes)):
            ranker, hidden, only, _ = self.scopes[step].within(self.radii)
            if lost is not None:
                only = lost if only is None else np.intersect1d(only, lost, assume_unique=True)
            if only is None or len(only):
                ranker.searcher.search(self.queries, collector, hidden, run, only)

    def counts(self, run: Run) -> Array:
        counter = Within(self.radii, self._forecast(run).k, 0, is_limited=False)
        self._search(counter, run)
        return counter.chains.counts

    def matches(self, run: Run, *, by_id: bool = False) -> MatchLists:
        """Each query's, by distance and then id, or else by id."""
        return self._matches(self._forecast(run), by_id, run)

    def _matches(self, forecast: _Forecast, by_id: bool, run: Run) -> MatchLists:
        refuse_matches(forecast.sure_total, "by a sample, over")
        n_queries, expected = len(self.queries), forecast.per_query * len(self.queries)
        capacity = int(3 * expected) + 4 * n_queries + TUNING.least_pool
        if memory := memory_limit_below(capacity * BYTES_PER_MATCH):
            # If they look too many, count them first, which takes no memory.
            capacity = memory // BYTES_PER_MATCH * (expected * BYTES_PER_MATCH < memory)
        found = Within(self.radii, forecast.k, min(capacity, TUNING.most_pool), is_limited=True)
        self._search(found, run)

        counts, offsets = found.chains.counts, np.zeros(n_queries + 1, np.int64)
        np.cumsum(counts, out=offsets[1:])
        out = MatchLists(np.empty(offsets[-1]), np.empty(offsets[-1], np.int64), offsets)
        while len(out.ids):
            found.sort_into(out, by_id, run)
            if not len(lost := np.flatnonzero(found.chains.is_lost).astype(np.int64)):
                self.scopes[0].ranker.searcher.shards.metric.refuse_overflow(out.distances)
                break
            # At worst each match is a batch. Those of a query that is given up take room twice.
            needed = int(counts[lost].sum())
            capacity = max(2 * needed + 1, 2 * len(found.chains.pool.ids))
            found = Within(self.radii, _Forecast(needed / len(lost)).k, capacity, is_limited=False)
            self._search(found, run.without_progress(), lost)
        return out

    def in_chunks(self, most_queries: int, run: Run) -> Iterator[tuple[slice, MatchLists]]:
        """`matches` by id, for a few queries at a time, where not all need be held at once."""
        (scope,), forecast = self.scopes, _Forecast(self._forecast(run).per_query)
        step = min(most_queries, int(TUNING.chunk_bytes / (8 * forecast.per_query)))
        if step < len(self.queries):
            self.queries.check(run)  # So that a bad row in the last chunk is reported now.
        for span in run.spans(len(self.queries), even_step(len(self.queries), step)):
            chunk, is_self = self.queries.chunk(span), isinstance(scope.hidden, LeaveOut)
            own = scope._replace(hidden=LeaveOut(chunk.row_indices)) if is_self else scope
            search = RadiusSearch([own], chunk, self.radii[span])
            yield span, search._matches(forecast, True, run)
