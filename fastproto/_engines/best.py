"""The k best prototypes found so far for each query, and how such lists combine."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._kernels.collect import Job
from fastproto._kernels.topk import VACANT, Batch, absorb, make_batches

NEAREST, FURTHEST = 1.0, -1.0


@Kernel
def _merge(
    query: int, worker: int, scores: Array, indices: Array, others: Batch, batches: Batch
) -> None:
    batch, k = Batch(batches.scores[0], batches.indices[0]), scores.shape[1]
    for part in range(len(others.scores)):
        held = 0
        while held < k and others.indices[part, query, held] != VACANT:
            batch.scores[held] = others.scores[part, query, held]
            batch.indices[held], held = others.indices[part, query, held], held + 1
        absorb(scores[query], indices[query], batch, held)


def _merge_into(scores: Array, indices: Array, others: Batch) -> None:
    k = scores.shape[1]
    _merge(len(scores), 1, scores, indices, others, make_batches(1, k))


class Best(NamedTuple):
    """Sorted lists of (sign * distance, index). Each search improves them."""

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
        others = other.copy()  # Unpickled arrays may be read-only, which would compile again.
        _merge_into(both.scores, both.indices, Batch(others.scores[None], others.indices[None]))
        return both

    def finish(self) -> tuple[Array, Array]:
        """(distances, indices), made in place."""
        if self.sign < 0:
            np.negative(self.scores, out=self.scores)
        return self.scores, self.indices


def in_parts(job: Job, parts: int, search: Callable[[Job], None]) -> None:
    """Search with a list for each of several parts of the prototypes, then merge the lists."""
    if parts == 1:
        search(job)
        return
    scores = np.empty((parts, *job.scores.shape[1:]))
    scores[:] = job.scores[:, :, -1:]
    indices = np.full(scores.shape, VACANT)
    search(job._replace(scores=scores, indices=indices))
    _merge_into(job.scores[0], job.indices[0], Batch(scores, indices))
