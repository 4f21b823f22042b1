"""Each query's k best so far, kept sorted.

A score is the distance, negated in a furthest search; lower scores, then lower indices, win.
"""

from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.ir import I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import Array, scratch

VACANT = np.iinfo(np.int64).max  # The index of an unfilled place, which loses every tie.
KEY_BLOCK = 16
_FEW_MOVES, _INSERTION_RUN = 1000, 10


class Batch(NamedTuple):
    """A worker's newly measured prototypes."""

    scores: Any
    indices: Any


def make_batches(workers: int, size: int) -> Batch:
    return Batch(scratch(workers, size), scratch(workers, 2 * size, np.int64))


@inline
def _beats(score: float, index: int, other_score: float, other_index: int) -> bool:
    return (score < other_score) | ((score == other_score) & (index < other_index))


@inline
def _insert(scores: Array, indices: Array, at: int, score: float, index: int) -> None:
    """Put an entry at `at`, or as far before it as it belongs."""
    while at > 0 and _beats(score, index, scores[at - 1], indices[at - 1]):
        scores[at], indices[at], at = scores[at - 1], indices[at - 1], at - 1
    scores[at], indices[at] = score, index


@inline
def _scattered_place(low: int, high: int) -> int:
    """Somewhere in the first third, unrelated to any order that the data may be in."""
    return low + (((low * 40503 + high) * 2654435761 >> 7 & 0xFFFFF) * ((high - low) // 3) >> 20)


@inline
def _split(scores: Array, indices: Array, low: int, high: int) -> int:
    """Partition about a median of three, with no branch on the data. Neither side is empty."""
    at, third = _scattered_place(low, high), (high - low) // 3
    b, c = at + third, high - 1
    a_b = _beats(scores[at], indices[at], scores[b], indices[b])
    b_c = _beats(scores[b], indices[b], scores[c], indices[c])
    if a_b == b_c:
        at = b
    elif a_b == _beats(scores[at], indices[at], scores[c], indices[c]):
        at = c
    pivot, pivot_index, front = scores[at], indices[at], np.uint64(low)
    for scan in range(np.uint64(low), np.uint64(high)):
        score, index = scores[scan], indices[scan]
        scores[scan], indices[scan] = scores[front], indices[front]
        scores[front], indices[front] = score, index
        front += np.uint64(_beats(score, index, pivot, pivot_index))
    return as_int64(front)


@inline
def _sort_best(scores: Array, indices: Array, count: int, k: int) -> None:
    """Quicksort, as far as the first k places need. Run ends wait on a stack after the entries."""
    low, high, top = 0, count, count
    while low < min(k, count):
        if high - low > _INSERTION_RUN:
            indices[top], top = high, top + 1
            high = _split(scores, indices, low, high)
            continue
        for at in range(low + 1, high):
            _insert(scores, indices, at, scores[at], indices[at])
        low, high, top = high, indices[top - 1], top - 1


@inline
def absorb(scores: Array, indices: Array, batch: Batch, count: int) -> None:
    """Keep the best of a sorted list and the batch's first `count` entries, which must differ."""
    k = len(scores)
    if count * k > _FEW_MOVES and count > 3:
        _absorb_many(scores, indices, batch, count)
        return
    for at in range(count):
        if _beats(batch.scores[at], batch.indices[at], scores[k - 1], indices[k - 1]):
            _insert(scores, indices, k - 1, batch.scores[at], batch.indices[at])


@serial
def _absorb_many(scores: Array, indices: Array, batch: Batch, count: int) -> None:
    k, new_scores, new_indices = len(scores), batch.scores, batch.indices
    _sort_best(new_scores, new_indices, count, k)
    old, new = k - 1, min(count, k) - 1
    while new >= 0:  # From the worst up, dropping those past the list's end.
        place = old + new + 1
        if old >= 0 and _beats(new_scores[new], new_indices[new], scores[old], indices[old]):
            score, index, old = scores[old], indices[old], old - 1
        else:
            score, index, new = new_scores[new], new_indices[new], new - 1
        if place < k:
            scores[place], indices[place] = score, index


@serial
def select(keys: Array, rank: int) -> None:
    """Move the `rank` least of some distinct keys to the front."""
    low, high = 0, len(keys)
    while low < rank < high:
        at, third = _scattered_place(low, high), (high - low) // 3
        a, b, c = keys[at], keys[at + third], keys[high - 1]
        # Some key lies on each side of this pivot, so the range always shrinks.
        pivot, front = max(min(a, b), min(max(a, b), c)) if third else max(a, c), np.uint64(low)
        for scan in range(np.uint64(low), np.uint64(high)):
            key = keys[scan]
            keys[scan], keys[front] = keys[front], key
            front += np.uint64(key < pivot)
        low, high = (as_int64(front), high) if as_int64(front) <= rank else (low, as_int64(front))


@emitted()
def insert_key(e: Emitter, keys: Pointer, key: Value) -> None:
    """Add to whole blocks of ascending int32 keys, and drop the greatest, without branching."""
    before = Variable(e.constant(-(2**31), I32, KEY_BLOCK))
    for start in e.loop(0, keys.shape[0], KEY_BLOCK):
        block = keys.load(start, KEY_BLOCK)
        shifted = before.value.joined(block).pick(range(KEY_BLOCK - 1, 2 * KEY_BLOCK - 1))
        keys.store(start, block.min(key.to(I32)).max(shifted))
        before.value = block


@emitted()
def fill_keys(e: Emitter, keys: Pointer, key: Value) -> None:
    for start in e.loop(0, keys.shape[0], KEY_BLOCK):
        keys.store(start, key.to(I32).splat(KEY_BLOCK))
