"""Each query's k best so far, as a heap with the worst on top.

A score is the distance, negated in a furthest search; lower scores, then lower indices, win.
"""

import numpy as np

from fastproto._runtime.jit import inline
from fastproto._runtime.memory import Array

VACANT = np.iinfo(np.int64).max  # The index of an unfilled place, which loses every tie.


@inline
def _beats(score: float, index: int, other_score: float, other_index: int) -> bool:
    return (score < other_score) | ((score == other_score) & (index < other_index))


@inline
def _sink(scores: Array, indices: Array, size: int, score: float, index: int) -> None:
    at, child = 0, 1
    while child < size:
        right = min(child + 1, size - 1)
        child += _beats(scores[child], indices[child], scores[right], indices[right])
        if not _beats(score, index, scores[child], indices[child]):
            break
        scores[at], indices[at] = scores[child], indices[child]
        at, child = child, 2 * child + 1
    scores[at], indices[at] = score, index


@inline
def push(scores: Array, indices: Array, score: float, index: int) -> bool:
    """Replace the worst entry if the new one beats it."""
    if not _beats(score, index, scores[0], indices[0]):
        return False
    _sink(scores, indices, len(scores), score, index)
    return True


@inline
def sort_heap(scores: Array, indices: Array) -> None:
    """Order a heap from best to worst."""
    for last in range(len(scores) - 1, 0, -1):
        score, index = scores[last], indices[last]
        scores[last], indices[last] = scores[0], indices[0]
        _sink(scores, indices, last, score, index)


@inline
def replace_largest(keys: Array, key: int) -> None:
    """The same for a heap of bare screen keys."""
    at, child, size = 0, 1, len(keys)
    while child < size:
        child += keys[min(child + 1, size - 1)] > keys[child]
        if keys[child] <= key:
            break
        keys[at] = keys[child]
        at, child = child, 2 * child + 1
    keys[at] = key
