"""The collector that keeps every pair within its query's radius.

A kernel cannot allocate, so matches go into a *pool* that all the threads share. Each batch takes
the next free stretch of it, and starts with a link to the same query's previous batch. A query
whose batch finds no room is *lost*. It is still counted, so a second search has the room it needs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.ir import Emitter, Pointer, Value, emitted
from fastproto._jit.memory import Array, memory_limit_below
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run
from fastproto._search.collectors.collector import (
    NEAREST,
    Batch,
    Collector,
    Selection,
    make_batches,
)
from fastproto._search.collectors.sorted_lists import VACANT, merge_batch

BYTES_PER_MATCH = 32  # While they are sorted, matches are both in the pool and in the result.
_NO_BATCH = -1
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
    radii: Any  # float64 (m,)
    counts: Any  # int64 (m,)
    last_batches: Any  # int64 (m,): where each query's latest batch starts in the pool
    is_lost: Any  # bool (m,)
    # A batch's first place holds its size as a score, and the previous batch's start as an id.
    pool: Batch
    n_used: Any  # int64 (1,): the places asked for so far

    @inline
    def cutoff(self, part: int, query: int) -> float:
        return self.radii[query]

    @inline
    def keep(self, part: int, query: int, batch: Batch, count: int) -> None:
        _add(self.counts, query, count)  # Other parts may have the same query.
        scores, ids = self.pool
        start = _add(self.n_used, 0, count + 1) if len(ids) else 0
        if start + count >= len(ids):
            self.is_lost[query] = True
            return
        scores[start], ids[start] = count, _exchange(self.last_batches, query, start)
        for at in range(count):
            scores[start + 1 + at], ids[start + 1 + at] = batch.scores[at], batch.ids[at]

    @inline
    def prefetch_query(self, query: int) -> None:
        pass


class MatchLists(NamedTuple):
    """Query i's matches are at `offsets[i]:offsets[i + 1]`."""

    distances: Any
    ids: Any
    offsets: Any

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
    batches: Batch,
    out: MatchLists,
) -> None:
    batch, pool = Batch(batches.scores[worker], batches.ids[worker]), chains.pool
    for query in range(starts[task], starts[task + 1]):
        start, count = chains.last_batches[query], 0
        if chains.is_lost[query] or start == _NO_BATCH:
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


class Within(Collector):
    """With no `capacity` it only counts. `is_limited` stops it once the matches outgrow memory."""

    sign, is_ranked = NEAREST, False
    bytes_per_query = 25

    def __init__(self, radii: Array, expected: int, capacity: int, *, is_limited: bool) -> None:
        self.k, self._is_limited, self._total, count = expected, is_limited, 0, len(radii)
        self.chains = MatchChains(
            radii=np.array(radii),
            counts=np.zeros(count, np.int64),
            last_batches=np.full(count, _NO_BATCH, np.int64),
            is_lost=np.zeros(count, bool),
            # Pages that are never reached take no memory.
            pool=Batch(np.empty(capacity), np.empty(capacity, np.int64)),
            n_used=np.zeros(1, np.int64),
        )

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> MatchChains:
        radii, counts, last_batches, is_lost, pool, n_used = self.chains
        own = (each[queries].copy() for each in (radii, counts, last_batches, is_lost))
        return MatchChains._make([*own, pool, n_used])

    def commit(self, queries: Selection, record: MatchChains, given_up: Array) -> None:
        self._total -= int(self.chains.counts[queries].sum())
        for name in ("counts", "last_batches", "is_lost"):
            so_far, new = getattr(self.chains, name), getattr(record, name)
            new[given_up] = so_far[queries][given_up]
            so_far[queries] = new
        self._total += int(record.counts.sum())
        if self._is_limited:
            refuse_matches(self._total)

    def sort_into(self, out: MatchLists, by_id: bool, run: Run) -> None:
        """Fill the lists of the queries that it has all the matches of."""
        n_queries, longest = len(self.chains.counts), int(self.chains.counts.max())
        firsts = np.searchsorted(out.offsets, np.arange(0, len(out.ids), _MATCHES_PER_TASK))
        starts = np.append(firsts, n_queries).astype(np.int64)
        workers = max(1, min(run.workers, len(out.ids) // max(longest, _MATCHES_PER_TASK)))
        batches = make_batches(workers, longest)
        for span in run.without_progress().spans(len(firsts), _TASKS_PER_STEP * workers):
            n_tasks, own = span.stop - span.start, starts[span.start : span.stop + 1]
            _sort_chains(n_tasks, workers, self.chains, own, by_id, batches, out)
