"""The k best prototypes found so far for each query, and how such lists combine."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastproto._engines.table import row_tasks
from fastproto._kernels.collect import Job
from fastproto._kernels.topk import VACANT, push, sort_heap
from fastproto._runtime.memory import Array
from fastproto._runtime.parallel import Kernel

NEAREST, FURTHEST = 1.0, -1.0


@Kernel
def _sort(task: int, worker: int, scores: Array, indices: Array, step: int, sign: float) -> None:
    for query in range(task * step, min((task + 1) * step, len(scores))):
        sort_heap(scores[query], indices[query])
        for place in range(scores.shape[1]):
            scores[query, place] *= sign


@Kernel
def _merge(
    query: int, worker: int, best_scores: Array, best_indices: Array, scores: Array, indices: Array
) -> None:
    heap_scores, heap_indices = best_scores[query], best_indices[query]
    for part in range(len(scores)):
        for at in range(scores.shape[2]):
            push(heap_scores, heap_indices, scores[part, query, at], indices[part, query, at])


class Best(NamedTuple):
    """Heaps of (sign * distance, index). Each search that they pass through improves them."""

    scores: Array
    indices: Array
    sign: float

    @classmethod
    def vacant(cls, queries: int, k: int, sign: float) -> Best:
        return cls(np.full((queries, k), np.inf), np.full((queries, k), VACANT), sign)

    def part(self, queries: slice | Array) -> Best:
        return Best(self.scores[queries], self.indices[queries], self.sign)

    def copy(self) -> Best:
        return Best(self.scores.copy(), self.indices.copy(), self.sign)

    def merged(self, other: Best) -> Best:
        """The best of both, which must come from different prototypes."""
        both = self.copy()
        _merge(
            len(self.scores),
            1,
            both.scores,
            both.indices,
            other.scores[None].copy(),
            other.indices[None].copy(),
        )
        return both

    def finish(self, workers: int) -> tuple[Array, Array]:
        """Sort in place, and return (distances, indices)."""
        tasks, step = row_tasks(self.scores, workers, passes=40)
        _sort(tasks, workers, self.scores, self.indices, step, self.sign)
        return self.scores, self.indices


def in_parts(job: Job, parts: int, search: Callable[[Job], None]) -> None:
    """Search with a heap for each of several parts of the prototypes, then merge the heaps."""
    if parts == 1:
        search(job)
        return
    scores = np.empty((parts, *job.scores.shape[1:]))
    scores[:] = job.scores[:, :, :1]
    indices = np.full(scores.shape, VACANT)
    search(job._replace(scores=scores, indices=indices))
    _merge(scores.shape[1], 1, job.scores[0], job.indices[0], scores, indices)
