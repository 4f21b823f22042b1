"""The collector that keeps every pair within its query's radius.

A kernel cannot allocate, so matches go into a *pool* that all the threads share. Each batch takes
the next free stretch of it, and starts with a link to the same query's previous batch. A query
whose batch finds no room is *lost*. It is still counted, so a second search has the room it needs.
Last, each query's batches are gathered and sorted.
"""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types

from fastproto._data.arrays import as_radii
from fastproto._data.sampling import spread_indices
from fastproto._data.table import LARGEST_VALUE
from fastproto._jit import TUNING, Array, Run, cached_property
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.ir import Emitter, Pointer, Value, emitted
from fastproto._jit.memory import memory_limit_below
from fastproto._jit.parallel import Kernel
from fastproto._metrics.metric import Metric
from fastproto._search.collectors import collector
from fastproto._search.collectors.sorted_lists import VACANT, merge_batch
from fastproto._search.filters import Selection

_SAMPLED_QUERIES = 32
_FEWEST_SAMPLED_ROWS, _MOST_SAMPLED_ROWS = 64, 2048
_PAIRS_PER_SAMPLED_PAIR = 500
_SAMPLED_CELLS = 2**18
_UNSAMPLED_MATCHES = 8  # The guess where there is no sample, or it has no match.
# Half the sampled queries having so many matches shows that over an eighth of all the queries do.
# A random sample would mislead in under one case in a million.
_TELLING_MATCHES = 16
_SURE_SHARE = 1 / 8


class Forecast(NamedTuple):
    per_query: float  # The expected matches.
    sure_total: float = 0.0  # There are hardly fewer matches than this in all.

    @property
    def k(self) -> int:
        """The expected matches as a power of two, so that a reused dataset makes few plans."""
        return 1 << round(math.log2(max(1.0, self.per_query)))


def forecast_matches(
    rows: collector.SearchedRows, search: collector.Search, radii: Array, run: Run
) -> Forecast:
    metric = rows.metric
    n_queries = search.n_queries
    chosen = spread_indices(n_queries, _SAMPLED_QUERIES)
    chosen = chosen if search.remaining is None else search.remaining[chosen]
    affordable = n_queries * len(rows) // (_PAIRS_PER_SAMPLED_PAIR * max(4, len(chosen)))
    count = min(affordable, _MOST_SAMPLED_ROWS)
    if count < _FEWEST_SAMPLED_ROWS or not rows.table.can_spare(4 * _FEWEST_SAMPLED_ROWS):
        return Forecast(min(len(rows), _UNSAMPLED_MATCHES))
    count = min(count, _FEWEST_SAMPLED_ROWS + _SAMPLED_CELLS // (metric.prepared_width or 1))
    # The rows come later in the sequence, so that in a self-search they are not the queries.
    sample = rows.block(spread_indices(len(rows), count, skip=_SAMPLED_QUERIES), run)
    queries = metric.prepare(search.queries.block(chosen, run), 1, queries=True)
    distances = np.empty((len(chosen), len(sample)))
    matrix = metric.matrix_to(metric.prepare(sample, run.workers, queries=False))
    matrix.fill(queries, distances, run.workers)

    matches = (distances <= radii[chosen, None]).sum(axis=1)
    typical = float(np.median(matches))
    growth = len(rows) / len(sample)
    is_telling = typical >= _TELLING_MATCHES and n_queries > _SAMPLED_QUERIES
    is_telling &= search.row_filter.max_excluded < math.inf  # The sample does not ask the filter.
    per_query = float(matches.mean()) * growth or min(growth / len(chosen), _UNSAMPLED_MATCHES)
    return Forecast(per_query, is_telling * _SURE_SHARE * typical * growth * n_queries)


BYTES_PER_MATCH = 32  # While they are sorted, matches are both in the pool and in the result.
_NO_BATCH = -1
# A fused search's lists share this many places, but each has at least the second number.
_FUSED_PLACES = 2**14
_SHORTEST_LIST = 256
_MATCHES_PER_TASK, _TASKS_PER_STEP = 2**12, 2**10


def refuse_matches(count: float, at_least: str = "at least") -> None:
    if (memory := memory_limit_below(count * BYTES_PER_MATCH)) is not None:
        raise MemoryError(
            f"There are {at_least} {count:,.0f} matches within the radius, which need "
            f"{count * BYTES_PER_MATCH / 1e9:,.1f} GB, and this process may use "
            f"{memory / 1e9:,.1f} GB. Use count_within, a smaller radius, or batches of queries."
        )


@emitted(types.int64)
def _add(e: Emitter, cells: Pointer, at: Value, amount: Value) -> Value:
    return cells.atomically("add", at, amount)


@emitted(types.int64)
def _exchange(e: Emitter, cells: Pointer, at: Value, new: Value) -> Value:
    return cells.atomically("xchg", at, new)


class MatchChains(NamedTuple):
    radii: Array  # float64 (m,)
    counts: Array  # int64 (m,)
    last_batches: Array  # int64 (m,): where each query's latest batch starts in the pool
    is_lost: Array  # bool (m,)
    # A batch's first place holds its size as a score, and the previous batch's start as an id.
    pool: collector.Batch
    n_used: Array  # int64 (1,): the places asked for so far

    @inline
    def cutoff(self, part: int, query: int) -> float:
        return self.radii[query]

    @inline
    def has_add_count(self) -> bool:
        return True

    @inline
    def add_count(self, part: int, query: int, count: int) -> None:
        _add(self.counts, query, count)  # Other parts may have the same query.

    @inline
    def keep(self, part: int, query: int, batch: collector.Batch, count: int) -> None:
        _add(self.counts, query, count)
        scores, ids = self.pool
        start = _add(self.n_used, 0, count + 1) if len(ids) else 0
        if start + count >= len(ids):
            self.is_lost[query] = True
            return
        scores[start], ids[start] = count, _exchange(self.last_batches, query, start)
        for at in range(count):
            scores[start + 1 + at], ids[start + 1 + at] = batch.scores[at], batch.ids[at]


class MatchLists(NamedTuple):
    """Query i's matches are at `offsets[i]:offsets[i + 1]`."""

    distances: Array
    ids: Array
    offsets: Array

    @property
    def counts(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @classmethod
    def joined(cls, parts: Sequence["MatchLists"]) -> "MatchLists":
        """The lists of one chunk of queries after another's."""
        if len(parts) == 1:
            return parts[0]
        parts = [cls(np.empty(0), np.empty(0, np.int64), np.zeros(2, np.int64)), *parts]
        return cls(
            np.concatenate([part.distances for part in parts]),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([np.diff(part.offsets) for part in parts]).cumsum(),
        )


def by_query(values: Array, offsets: Array) -> Array:
    """An array of objects, each of which is an array of one query's values."""
    bounds = offsets.tolist()
    pieces = map(values.__getitem__, map(slice, bounds, bounds[1:]))
    return np.fromiter(pieces, object, len(bounds) - 1)


@inline
def _swap_roles(scores: Array, ids: Array, count: int, is_back: bool) -> None:
    """Make each id a score and each score's bits an id, so that a sort goes by id."""
    for at in range(count):
        score, row_id = np.float64(scores[at]), np.int64(ids[at])
        if is_back:
            scores[at], ids[at] = row_id.view(np.float64), np.int64(score)
        else:
            scores[at], ids[at] = np.float64(row_id), score.view(np.int64)


@Kernel
def _sort_chains(
    task: int,
    worker: int,
    chains: MatchChains,
    starts: Array,
    by_id: bool,
    batches: collector.Batch,
    out: MatchLists,
) -> None:
    batch = collector.Batch(batches.scores[worker], batches.ids[worker])
    pool = chains.pool
    for query in range(starts[task], starts[task + 1]):
        start = chains.last_batches[query]
        count = 0
        if not chains.counts[query]:
            continue
        while start != _NO_BATCH:
            for at in range(start + 1, start + 1 + as_int64(pool.scores[start])):
                batch.scores[count], batch.ids[count] = pool.scores[at], pool.ids[at]
                count += 1
            start = pool.ids[start]
        first = out.offsets[query]
        scores, ids = out.distances[first : first + count], out.ids[first : first + count]
        for at in range(count):
            scores[at], ids[at] = np.inf, VACANT
        _swap_roles(batch.scores, batch.ids, count * by_id, False)
        merge_batch(scores, ids, batch, count)
        _swap_roles(scores, ids, count * by_id, True)


class Within(collector.Collector):
    """`radius` is as the user gave it. Unless it `keeps_matches`, it only counts them.

    Each query's matches are ordered by distance and then id or, with `by_id`, by id.
    """

    sign = collector.NEAREST
    k = 1
    is_ranked = False
    bytes_per_query = 25
    _chains: MatchChains | None = None
    _total = 0

    def __init__(
        self,
        n_queries: int,
        radius: Any,
        metric: Metric,
        *,
        keeps_matches: bool = True,
        by_id: bool = False,
        forecast: Forecast | None = None,
    ) -> None:
        self._n_queries = n_queries
        self._radius = radius.item() if isinstance(radius, np.generic) else radius
        self._metric = metric
        self.only_counts = not keeps_matches
        self._by_id = by_id
        self._forecast = forecast
        self._sorted: list[MatchLists] = []  # From fused searches, and from other collectors.
        self._counted: Array | int = 0  # The counts of matches that were not kept.

    @cached_property
    def _radii(self) -> Array:
        return as_radii(self._radius, self._n_queries, may_be_negative=self._metric.may_be_negative)

    def cutoffs(self, queries: Array) -> Array:
        return self._radii[queries]

    def _reserve(self, needed: int, spare: int = 0, most: float = math.inf) -> MatchChains:
        """The chains, with room in the pool for so many more places."""
        chains = self._chains or MatchChains(
            radii=np.array(self._radii),
            counts=np.zeros(self._n_queries, np.int64),
            last_batches=np.full(self._n_queries, _NO_BATCH, np.int64),
            is_lost=np.zeros(self._n_queries, bool),
            pool=collector.Batch(np.empty(0), np.empty(0, np.int64)),
            n_used=np.zeros(1, np.int64),
        )
        used = chains.n_used[0] = min(int(chains.n_used[0]), len(chains.pool.ids))
        if used + needed > len(chains.pool.ids):
            capacity = max(used, int(min(2 * used + needed + spare, most)))
            # Pages that are never reached take no memory.
            pool = collector.Batch(np.empty(capacity), np.empty(capacity, np.int64))
            pool.scores[:used], pool.ids[:used] = chains.pool.scores[:used], chains.pool.ids[:used]
            chains = chains._replace(pool=pool)
        self._chains = chains
        return chains

    def open(self, rows: collector.SearchedRows, search: collector.Search, run: Run) -> None:
        forecast = self._forecast or forecast_matches(rows, search, self._radii, run)
        self.k = forecast.k
        expected = forecast.per_query * search.n_queries
        needed = (int(3 * expected) + 4 * search.n_queries) * (not self.only_counts)
        most: float = TUNING.most_pool
        if not self.only_counts:
            refuse_matches(forecast.sure_total, "by a sample, over")
        if memory := memory_limit_below((needed + TUNING.least_pool) * BYTES_PER_MATCH):
            # If they look too many, count them first, which takes no memory.
            most = min(most, memory // BYTES_PER_MATCH * (expected * BYTES_PER_MATCH < memory))
        chains = self._reserve(needed, TUNING.least_pool, most)
        searched = search.query_indices
        self._at_opening = searched, chains.counts[searched], chains.last_batches[searched]

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> MatchChains:
        assert self._chains is not None
        radii, counts, last_batches, is_lost, pool, n_used = self._chains
        own = (each[queries].copy() for each in (radii, counts, last_batches, is_lost))
        return MatchChains._make([*own, pool, n_used])

    def commit(self, queries: Selection, record: MatchChains, given_up: Array) -> None:
        assert self._chains is not None
        self._total -= int(self._chains.counts[queries].sum())
        for name in ("counts", "last_batches", "is_lost"):
            so_far, new = getattr(self._chains, name), getattr(record, name)
            new[given_up] = so_far[queries][given_up]
            so_far[queries] = new
        self._total += int(record.counts.sum())
        if not self.only_counts:
            refuse_matches(self._total)

    def close(self) -> Array | None:
        chains = self._chains
        searched, counts, last_batches = self._at_opening
        if chains is None or self.only_counts or not (is_lost := chains.is_lost[searched]).any():
            return None
        lost = searched[is_lost].astype(np.int64, copy=False)
        needed = int((chains.counts[lost] - counts[is_lost]).sum())
        chains.counts[lost], chains.last_batches[lost] = counts[is_lost], last_batches[is_lost]
        chains.is_lost[lost] = False
        self._total -= needed
        self.k = Forecast(needed / len(lost)).k
        # At worst each match is a batch. Those of a query that is given up take room twice.
        self._reserve(2 * needed + 1)
        return lost

    def list_shape(self, n_rows: int) -> tuple[int, float] | None:
        radius = self._radius
        least = -LARGEST_VALUE * self._metric.may_be_negative
        if self._by_id or type(radius) not in (int, float) or not least <= radius <= LARGEST_VALUE:
            return None
        length = max(_SHORTEST_LIST, _FUSED_PLACES // (self._n_queries or 1))
        return min(n_rows, length), float(radius)

    def add_lists(self, found: collector.FusedResult, n_rows: int, only: Array | None) -> bool:
        distances, ids = found
        length = ids.shape[1]
        (places,) = (ids.ravel() != VACANT).nonzero()
        if n_rows > length and len(places) >= length and ids[:, -1].min() != VACANT:
            return False
        if only is None:
            starts = np.arange(0, ids.size + 1, length)
        else:
            starts = only.searchsorted(np.arange(self._n_queries + 1)) * length
        offsets = places.searchsorted(starts).astype(np.int64, copy=False)
        self._sorted.append(MatchLists(distances.take(places), ids.take(places), offsets))
        return True

    def compact(self, run: Run) -> None:
        if self.only_counts:
            self._counted = self.counts()
            self._sorted = []
        else:
            self._sorted = [self.matches(run)]
        self._chains = None
        vars(self).pop("_at_opening", None)

    def merge(self, other: Self) -> Self:
        assert self._chains is None and other._chains is None, "Compact them first."
        both = copy.copy(self)
        both._sorted = self._sorted + other._sorted
        both._counted = self._counted + other._counted
        refuse_matches(sum(len(each.ids) for each in both._sorted))
        return both

    def counts(self) -> Array:
        parts = [each.counts for each in self._sorted] or [np.zeros(len(self._radii), np.int64)]
        parts += [] if self._chains is None else [self._chains.counts]
        return functools.reduce(np.add, parts) + self._counted

    def _chain(self, lists: MatchLists) -> None:
        """Put finished lists in the pool, as one batch for each query."""
        size = len(lists.ids) + self._n_queries
        chains = self._reserve(size)
        start = int(chains.n_used[0])
        links = lists.offsets[:-1] + np.arange(self._n_queries)
        is_match = np.ones(size, bool)
        is_match[links] = False
        scores, ids = (each[start : start + size] for each in chains.pool)
        scores[links], ids[links] = lists.counts, chains.last_batches
        scores[is_match], ids[is_match] = lists.distances, lists.ids
        chains.last_batches[:] = start + links
        chains.counts[:] += lists.counts
        chains.n_used[0] += size

    def matches(self, run: Run) -> MatchLists:
        if self._chains is None and len(self._sorted) == 1:
            return self._sorted[0]
        chains = self._reserve(sum(len(each.ids) + self._n_queries for each in self._sorted))
        for lists in self._sorted:
            self._chain(lists)
        self._sorted = []
        offsets = np.zeros(self._n_queries + 1, np.int64)
        np.cumsum(chains.counts, out=offsets[1:])
        out = MatchLists(np.empty(offsets[-1]), np.empty(offsets[-1], np.int64), offsets)
        longest = int(chains.counts.max(initial=0))
        firsts = np.searchsorted(offsets, np.arange(0, len(out.ids), _MATCHES_PER_TASK))
        starts = np.append(firsts, self._n_queries).astype(np.int64)
        workers = max(1, min(run.workers, len(out.ids) // max(longest, _MATCHES_PER_TASK)))
        batches = collector.make_batches(workers, longest)
        for span in run.without_progress().spans(len(firsts), _TASKS_PER_STEP * workers):
            own = starts[span.start : span.stop + 1]
            _sort_chains(len(own) - 1, workers, chains, own, self._by_id, batches, out)
        self._metric.refuse_overflow(out.distances)
        return out
