"""Keeping a sorted list of the best (score, id) pairs. Equal scores go to the lower id."""

from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import prefetch
from fastproto._jit import Array
from fastproto._jit.compiling import (
    Record,
    as_int64,
    inline,
    optional_record_method,
    serial,
    words_as,
)
from fastproto._jit.ir import F64, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._search.collectors.collector import SPARE_PLACES, Batch, make_batches
from fastproto._search.selection import pivot_place

VACANT = np.iinfo(np.int64).max  # The id in an unfilled place of a list, which loses every tie.

# Inserting pairs one by one beats sorting them, while it moves no more entries than this.
_MOST_MOVES = 1000
_LONGEST_INSERTION_SORT = 10
_RANKED_AT_ONCE, _MOST_RANKED = 4, 40
_MOST_SHARING_A_BUCKET = 12  # for the average entry
_PLACES_PER_TASK = 2**18  # A huge page of each array.


@Kernel
def vacate(task: int, worker: int, scores: Array, ids: Array) -> None:
    for at in task_rows(task, _PLACES_PER_TASK, len(ids)):
        scores[at], ids[at] = np.inf, VACANT


def vacant_lists(shape: tuple[int, ...], workers: int) -> tuple[Array, Array]:
    """Scores and ids. New memory is slow to touch, so threads share a large fill."""
    scores, ids = np.empty(shape), np.empty(shape, np.int64)
    if workers > 1 and ids.size > _PLACES_PER_TASK:
        vacate(ceil_div(ids.size, _PLACES_PER_TASK), workers, scores.ravel(), ids.ravel())
    else:
        scores.fill(np.inf)
        ids.fill(VACANT)
    return scores, ids


@inline
def beats(score: float, row_id: int, other_score: float, other_id: int) -> bool:
    return (score < other_score) | ((score == other_score) & (row_id < other_id))


@inline
def _insert(scores: Array, ids: Array, at: int, score: float, row_id: int) -> None:
    """Put an entry at `at`, or as far before it as it belongs."""
    while at > 0 and beats(score, row_id, scores[at - 1], ids[at - 1]):
        scores[at] = scores[at - 1]
        ids[at] = ids[at - 1]
        at = at - 1
    scores[at], ids[at] = score, row_id


@inline
def _partition(scores: Array, ids: Array, low: int, high: int) -> int:
    """Partition about a median of three, with no branch on the data. Neither side is empty."""
    a = pivot_place(low, high)
    b = a + (high - low) // 3
    c = high - 1
    a_beats_b = beats(scores[a], ids[a], scores[b], ids[b])
    median = a
    if a_beats_b == beats(scores[b], ids[b], scores[c], ids[c]):
        median = b
    elif a_beats_b == beats(scores[a], ids[a], scores[c], ids[c]):
        median = c
    pivot_score = scores[median]
    pivot_id = ids[median]
    front = np.uint64(low)
    for scan in range(np.uint64(low), np.uint64(high)):
        score, row_id = scores[scan], ids[scan]
        scores[scan], ids[scan] = scores[front], ids[front]
        scores[front], ids[front] = score, row_id
        front += np.uint64(beats(score, row_id, pivot_score, pivot_id))
    return as_int64(front)


@inline
def _sort_best(batch: Batch, count: int, k: int) -> None:
    """Quicksort a batch, but only as far as its first k places need.

    The ends of the ranges still to sort are kept on a stack, in the spare half of `batch.ids`.
    """
    scores, ids = batch
    low = 0
    high = count
    stack_top = count
    while low < min(k, count):
        if high - low > _LONGEST_INSERTION_SORT:
            ids[stack_top] = high
            stack_top = stack_top + 1
            high = _partition(scores, ids, low, high)
            continue
        for at in range(low + 1, high):
            _insert(scores, ids, at, scores[at], ids[at])
        low = high
        high = ids[stack_top - 1]
        stack_top = stack_top - 1


@serial
def _sort_and_merge(scores: Array, ids: Array, batch: Batch, count: int) -> None:
    k = len(scores)
    new_scores = batch.scores
    new_ids = batch.ids
    _sort_best(batch, count, k)
    old, new = k - 1, min(count, k) - 1
    while new >= 0:  # From the worst up, dropping those that fall past the end of the list.
        place = old + new + 1
        if old >= 0 and beats(new_scores[new], new_ids[new], scores[old], ids[old]):
            score = scores[old]
            row_id = ids[old]
            old = old - 1
        else:
            score = new_scores[new]
            row_id = new_ids[new]
            new = new - 1
        if place < k:
            scores[place], ids[place] = score, row_id


@emitted(inline=False)
def _fill_by_rank(e: Emitter, scores: Pointer, ids: Pointer, batch: Batch, count: Value) -> None:
    """Fill an empty list. Each entry's place is the number that beat it, which takes no branch."""
    ranks = (batch.ids + (count + SPARE_PLACES)).view(I32)
    for first in e.loop(0, count, _RANKED_AT_ONCE):
        own_scores, own_ids = (array.load(first, _RANKED_AT_ONCE) for array in batch)
        ahead = Variable(e.constant(0, I64, _RANKED_AT_ONCE))
        for other in e.loop(0, count):
            score, row_id = (array.load(other) for array in batch)
            is_beaten = (own_scores > score) | (own_scores.equals(score) & (own_ids > row_id))
            ahead.value = ahead.value - is_beaten.to(I64)  # True extends to -1.
        ranks.store(first, ahead.value.to(I32))
    order = ranks + count
    for at in e.loop(0, count):
        order.store(ranks.load(at).to(I64), at.to(I32))
    for place in e.loop(0, count.min(scores.shape[0])):
        at = order.load(place).to(I64)
        scores.store(place, batch.scores.load(at))
        ids.store(place, batch.ids.load(at))


@emitted(types.boolean, inline=False)
def _order_roughly(e: Emitter, batch: Batch, count: Value) -> Value:
    """Deal the entries into buckets of equal width, and list them by bucket after `batch.ids`.

    Returns False if that would leave too much to sort, as ties and outliers do.
    """
    order = (batch.ids + count).view(I32)
    sizes = order + count
    low = Variable(batch.scores.load(0))
    high = Variable(batch.scores.load(0))
    for at in e.loop(0, count):
        score = batch.scores.load(at)
        low.value, high.value = score.min(low.value), score.max(high.value)
        sizes.store(at, e.constant(0, I32))
    last = (count - 1).to(F64)
    factor = last / (high.value - low.value)

    def bucket_of(at: Value) -> Value:
        return ((batch.scores.load(at) - low.value) * factor).min(last).to(I64)  # NaN goes last.

    shared = Variable(e.constant(0))  # The pairs of entries that are in one bucket.
    for at in e.loop(0, count):
        size = sizes.load(bucket := bucket_of(at))
        sizes.store(bucket, size + 1)
        shared.value = shared.value + size.to(I64)
    with e.when(is_even := shared.value <= count * _MOST_SHARING_A_BUCKET):
        start = Variable(e.constant(0, I32))
        for bucket in e.loop(0, count):  # Each size becomes the bucket's next place.
            size = sizes.load(bucket)
            sizes.store(bucket, start.value)
            start.value = start.value + size
        for at in e.loop(0, count):
            place = sizes.load(bucket := bucket_of(at))
            sizes.store(bucket, place + 1)
            order.store(place.to(I64), at.to(I32))
    return is_even


@inline
def _merge_without_sorting(scores: Array, ids: Array, batch: Batch, count: int) -> None:
    """`merge_batch`, for a short list or a small batch."""
    last = len(scores) - 1
    if _RANKED_AT_ONCE <= count <= _MOST_RANKED and last > 1 and ids[0] == VACANT:
        _fill_by_rank(scores, ids, batch, count)
        return
    for at in range(count):
        if beats(batch.scores[at], batch.ids[at], scores[last], ids[last]):
            _insert(scores, ids, last, batch.scores[at], batch.ids[at])


@inline
def merge_batch(scores: Array, ids: Array, batch: Batch, count: int) -> None:
    """Keep the best of a sorted list and a batch's first `count` entries, whose ids must differ."""
    k = len(scores)
    is_empty = ids[0] == VACANT
    if count * k <= _MOST_MOVES or count <= 3 or (is_empty and count <= _MOST_RANKED):
        _merge_without_sorting(scores, ids, batch, count)
    elif is_empty and _order_roughly(batch, count):
        order = words_as(batch.ids, count, 2 * count, np.int32)
        for step in range(count):
            at = as_int64(order[step])
            last = min(step, k - 1)
            if beats(batch.scores[at], batch.ids[at], scores[last], ids[last]):
                _insert(scores, ids, last, batch.scores[at], batch.ids[at])
    else:
        _sort_and_merge(scores, ids, batch, count)


@optional_record_method
def clear_lists(record: Record, part: int, queries: range, ceiling: float) -> None:
    """Make these queries' lists vacant. Only a fused search asks, and it has `SortedLists`."""


@optional_record_method
def has_infinite_score(record: Record, part: int, queries: range) -> bool:
    """Whether a distance has overflowed in the lists of a fused search."""
    return False


class SortedLists(NamedTuple):
    scores: Array  # float64 (parts, m, k), ascending along the last axis
    ids: Array  # int64 (parts, m, k)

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

    @inline
    def clear_lists(self, part: int, queries: range, ceiling: float) -> None:
        for query in queries:
            for place in range(self.ids.shape[2]):
                self.scores[part, query, place], self.ids[part, query, place] = ceiling, VACANT

    @inline
    def has_infinite_score(self, part: int, queries: range) -> bool:
        last = self.ids.shape[2] - 1
        are_finite = True
        for query in queries:
            are_finite &= self.scores[part, query, 0] > -np.inf
            are_finite &= self.scores[part, query, last] < np.inf
        return not are_finite


@Kernel
def _merge_lists(
    query: int, worker: int, scores: Array, ids: Array, others: SortedLists, batches: Batch
) -> None:
    batch = Batch(batches.scores[0], batches.ids[0])
    k = scores.shape[1]
    for part in range(len(others.scores)):
        count = 0
        while count < min(k, others.ids.shape[2]) and others.ids[part, query, count] != VACANT:
            batch.scores[count] = others.scores[part, query, count]
            batch.ids[count] = others.ids[part, query, count]
            count += 1
        merge_batch(scores[query], ids[query], batch, count)


def merge_lists_into(scores: Array, ids: Array, others: SortedLists) -> None:
    _merge_lists(len(scores), 1, scores, ids, others, make_batches(1, scores.shape[1]))


def merged_parts(lists: SortedLists) -> tuple[Array, Array]:
    """The (m, k) scores and ids that are best over all the parts."""
    scores, ids = lists.scores[0].copy(), lists.ids[0].copy()
    merge_lists_into(scores, ids, SortedLists(lists.scores[1:], lists.ids[1:]))
    return scores, ids
