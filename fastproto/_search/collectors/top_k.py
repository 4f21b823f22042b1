"""The collector that keeps each query's k best prototypes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import prefetch
from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import Batch, Collector, Selection, make_batches
from fastproto._search.collectors.sorted_lists import (
    VACANT,
    merge_batch,
    merge_without_sorting,
    vacant_lists,
    vacate,
)

_ALL = slice(None)


class SortedLists(NamedTuple):
    scores: Any  # float64 (parts, m, k), ascending along the last axis
    ids: Any  # int64 (parts, m, k)

    @inline
    def cutoff(self, part: int, query: int) -> float:
        return self.scores[part, query, self.scores.shape[2] - 1]

    @inline
    def keep(self, part: int, query: int, batch: Batch, count: int) -> None:
        merge_batch(self.scores[part, query], self.ids[part, query], batch, count)

    @inline
    def prefetch_query(self, query: int) -> None:
        prefetch(self.scores[0], query)
        prefetch(self.ids[0], query)


class ShortLists(NamedTuple):
    """The same with no code for sorting, which is a quarter of what a first search compiles."""

    scores: Any
    ids: Any

    @inline
    def cutoff(self, part: int, query: int) -> float:
        return self.scores[part, query, self.scores.shape[2] - 1]

    @inline
    def keep(self, part: int, query: int, batch: Batch, count: int) -> None:
        merge_without_sorting(self.scores[part, query], self.ids[part, query], batch, count)


@Kernel
def _merge_lists(
    query: int, worker: int, scores: Array, ids: Array, others: SortedLists, batches: Batch
) -> None:
    batch, k = Batch(batches.scores[0], batches.ids[0]), scores.shape[1]
    for part in range(len(others.scores)):
        count = 0
        while count < min(k, others.ids.shape[2]) and others.ids[part, query, count] != VACANT:
            batch.scores[count] = others.scores[part, query, count]
            batch.ids[count] = others.ids[part, query, count]
            count += 1
        merge_batch(scores[query], ids[query], batch, count)


def _merge_into(scores: Array, ids: Array, others: SortedLists) -> None:
    _merge_lists(len(scores), 1, scores, ids, others, make_batches(1, scores.shape[1]))


def compile_kernels() -> None:
    """Merging, and the fill that threads share."""
    scores, ids = vacant_lists((1, 1), workers=1)
    _merge_into(scores, ids, SortedLists(scores[None], ids[None]))
    vacate(0, 1, scores.ravel(), ids.ravel())


def as_distances(scores: Array, ids: Array, sign: float, metric: Metric) -> tuple[Array, Array]:
    """(distances, ids), made in place. Raises if a distance has overflowed."""
    if sign < 0:
        np.negative(scores, out=scores)
    if scores.size and scores.max() == np.inf:
        metric.refuse_overflow(scores[ids != VACANT])
    return scores, ids


def merged_parts(lists: SortedLists) -> tuple[Array, Array]:
    """The (m, k) scores and ids that are best over all the parts."""
    scores, ids = lists.scores[0].copy(), lists.ids[0].copy()
    _merge_into(scores, ids, SortedLists(lists.scores[1:], lists.ids[1:]))
    return scores, ids


class TopK(Collector):
    """(m, k) sorted lists of scores and ids. Lists from different prototypes can be merged."""

    is_ranked = True

    def __init__(self, scores: Array, ids: Array, sign: float) -> None:
        self.scores, self.ids, self.sign, self.k = scores, ids, sign, scores.shape[1]

    @classmethod
    def empty(cls, n_queries: int, k: int, sign: float, workers: int = 1) -> TopK:
        return cls(*vacant_lists((n_queries, k), workers), sign)

    @classmethod
    def of_distances(cls, distances: Array, ids: Array, sign: float) -> TopK:
        """It takes the arrays over."""
        return cls(distances if sign > 0 else np.negative(distances, out=distances), ids, sign)

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> SortedLists:
        scores, ids = self.scores[queries], self.ids[queries]
        if parts > 1:  # Each part starts with no entries, but with the cutoff so far.
            shape = (parts, *scores.shape)
            return SortedLists(np.full(shape, scores[:, -1:]), np.full(shape, VACANT, np.int64))
        if may_give_up and ids[:, 0].min() != VACANT:  # Only empty lists are easy to restore.
            scores, ids = scores.copy(), ids.copy()
        return SortedLists(scores[None], ids[None])

    def commit(self, queries: Selection, record: SortedLists, given_up: Array) -> None:
        if len(record.ids) > 1:
            record.ids[:, given_up] = VACANT
            self._take_in(record, queries)
        elif not np.may_share_memory(record.ids, self.ids):
            scores, ids = record.scores[0], record.ids[0]
            scores[given_up] = self.scores[queries][given_up]
            ids[given_up] = self.ids[queries][given_up]
            self.scores[queries], self.ids[queries] = scores, ids
        elif len(given_up):  # The job worked in place, on lists that were empty.
            record.scores[0, given_up], record.ids[0, given_up] = np.inf, VACANT

    def copy(self) -> TopK:
        return TopK(self.scores.copy(), self.ids.copy(), self.sign)

    def absorb(self, other: TopK, queries: Selection = _ALL) -> None:
        """Take in these queries' lists from other prototypes. They may be shorter."""
        self._take_in(SortedLists(other.scores[None], other.ids[None]), queries)

    def _take_in(self, lists: SortedLists, queries: Selection) -> None:
        scores, ids = self.scores[queries], self.ids[queries]
        _merge_into(scores, ids, lists)
        self.scores[queries], self.ids[queries] = scores, ids

    def merged(self, other: TopK) -> TopK:
        """The best of both, which must come from different prototypes."""
        both = self.copy()
        both.absorb(other.copy())  # Unpickled arrays may be read-only, which would compile again.
        return both

    def finish(self, metric: Metric) -> tuple[Array, Array]:
        return as_distances(self.scores, self.ids, self.sign, metric)
