"""Keeping a sorted list of the best (score, id) pairs. Equal scores go to the lower id."""

import numpy as np

from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.ir import I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import Array
from fastproto._search.collectors.collector import SPARE_PLACES, Batch
from fastproto._search.selection import pivot_place

VACANT = np.iinfo(np.int64).max  # The id in an unfilled place of a list, which loses every tie.

# Inserting pairs one by one beats sorting them, while it moves no more entries than this.
_MOST_MOVES = 1000
_LONGEST_INSERTION_SORT = 10
_RANKED_AT_ONCE, _MOST_RANKED = 4, 40


@inline
def _beats(score: float, row_id: int, other_score: float, other_id: int) -> bool:
    return (score < other_score) | ((score == other_score) & (row_id < other_id))


@inline
def _insert(scores: Array, ids: Array, at: int, score: float, row_id: int) -> None:
    """Put an entry at `at`, or as far before it as it belongs."""
    while at > 0 and _beats(score, row_id, scores[at - 1], ids[at - 1]):
        scores[at], ids[at], at = scores[at - 1], ids[at - 1], at - 1
    scores[at], ids[at] = score, row_id


@inline
def _partition(scores: Array, ids: Array, low: int, high: int) -> int:
    """Partition about a median of three, with no branch on the data. Neither side is empty."""
    a = pivot_place(low, high)
    b, c = a + (high - low) // 3, high - 1
    a_beats_b = _beats(scores[a], ids[a], scores[b], ids[b])
    median = a
    if a_beats_b == _beats(scores[b], ids[b], scores[c], ids[c]):
        median = b
    elif a_beats_b == _beats(scores[a], ids[a], scores[c], ids[c]):
        median = c
    pivot_score, pivot_id, front = scores[median], ids[median], np.uint64(low)
    for scan in range(np.uint64(low), np.uint64(high)):
        score, row_id = scores[scan], ids[scan]
        scores[scan], ids[scan] = scores[front], ids[front]
        scores[front], ids[front] = score, row_id
        front += np.uint64(_beats(score, row_id, pivot_score, pivot_id))
    return as_int64(front)


@inline
def _sort_best(batch: Batch, count: int, k: int) -> None:
    """Quicksort a batch, but only as far as its first k places need.

    The ends of the ranges still to sort are kept on a stack, in the spare half of `batch.ids`.
    """
    scores, ids = batch
    low, high, stack_top = 0, count, count
    while low < min(k, count):
        if high - low > _LONGEST_INSERTION_SORT:
            ids[stack_top], stack_top = high, stack_top + 1
            high = _partition(scores, ids, low, high)
            continue
        for at in range(low + 1, high):
            _insert(scores, ids, at, scores[at], ids[at])
        low, high, stack_top = high, ids[stack_top - 1], stack_top - 1


@serial
def _sort_and_merge(scores: Array, ids: Array, batch: Batch, count: int) -> None:
    k, new_scores, new_ids = len(scores), batch.scores, batch.ids
    _sort_best(batch, count, k)
    old, new = k - 1, min(count, k) - 1
    while new >= 0:  # From the worst up, dropping those that fall past the end of the list.
        place = old + new + 1
        if old >= 0 and _beats(new_scores[new], new_ids[new], scores[old], ids[old]):
            score, row_id, old = scores[old], ids[old], old - 1
        else:
            score, row_id, new = new_scores[new], new_ids[new], new - 1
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


@inline
def merge_batch(scores: Array, ids: Array, batch: Batch, count: int) -> None:
    """Keep the best of a sorted list and a batch's first `count` entries, whose ids must differ."""
    k = len(scores)
    if _RANKED_AT_ONCE <= count <= _MOST_RANKED and k > 2 and ids[0] == VACANT:
        _fill_by_rank(scores, ids, batch, count)
        return
    if count * k > _MOST_MOVES and count > 3:
        _sort_and_merge(scores, ids, batch, count)
        return
    for at in range(count):
        if _beats(batch.scores[at], batch.ids[at], scores[k - 1], ids[k - 1]):
            _insert(scores, ids, k - 1, batch.scores[at], batch.ids[at])
