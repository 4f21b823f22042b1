"""The collectors that keep each query's k best prototypes, overall or in each section."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple, Self

import numpy as np

from fastproto._data.arrays import as_radii
from fastproto._jit import Array, Run
from fastproto._jit.compiling import Record, inline
from fastproto._jit.memory import refuse_oversized
from fastproto._metrics.metric import Metric
from fastproto._search.collectors import collector
from fastproto._search.collectors.sorted_lists import (
    VACANT,
    SortedLists,
    merge_batch,
    merge_lists_into,
    vacant_lists,
)
from fastproto._search.filters import Selection

SIZE_ADVICE = "Ask for a smaller k, or search the queries in batches."
_ALL = slice(None)


def as_ceiling(max_distance: Any, metric: Metric) -> float:
    is_signed = metric.may_be_negative
    if np.ndim(max_distance):
        raise ValueError("max_distance must be one number.")
    return float(as_radii(max_distance, 1, may_be_negative=is_signed, name="max_distance")[0])


def padded(distances: Array, ids: Array, ceiling: float) -> tuple[Array, Array]:
    """Give the places that are vacant, or are beyond the ceiling, index -1 and distance inf."""
    is_vacant = (ids == VACANT) | (distances > ceiling)
    distances[is_vacant], ids[is_vacant] = np.inf, -1
    return distances, ids


class TopK(collector.Collector):
    """(m, k) sorted lists of `scores` and `ids`, which are allocated when they are first needed."""

    is_ranked = True
    scores: Array
    ids: Array
    _is_allocated = False
    _may_overflow = True

    def __init__(
        self,
        n_queries: int,
        k: int,
        sign: float,
        ceiling: float = math.inf,
    ) -> None:
        """No pair with a score above `ceiling` is kept."""
        self._ceiling = ceiling
        self._n_lists = n_queries
        self.k = k
        self.sign = sign

    @classmethod
    def of(cls, scores: Array, ids: Array, sign: float) -> TopK:
        """A collector that works on these arrays."""
        best = TopK(len(scores), scores.shape[1], sign)
        best.scores, best.ids = scores, ids
        best._is_allocated = True
        return best

    def allocate(self, workers: int = 1) -> Self:
        if not self._is_allocated:
            refuse_oversized((self._n_lists, self.k), 16, SIZE_ADVICE)
            self.scores, self.ids = vacant_lists((self._n_lists, self.k), workers)
            if self._ceiling < math.inf:
                self.scores.fill(self._ceiling)
            self._is_allocated = True
        self._may_overflow = True
        return self

    def open(self, rows: collector.SearchedRows, search: collector.Search, run: Run) -> None:
        self.allocate(run.workers)

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> Record:
        scores, ids = self.scores[queries], self.ids[queries]
        if parts > 1:  # Each part starts with no entries, but with the cutoff so far.
            shape = (parts, *scores.shape)
            return SortedLists(np.full(shape, scores[:, -1:]), np.full(shape, VACANT, np.int64))
        if may_give_up and ids[:, 0].min() != VACANT:  # Only empty lists are easy to restore.
            scores, ids = scores.copy(), ids.copy()
        return SortedLists(scores[None], ids[None])

    def commit(self, queries: Selection, record: Record, given_up: Array) -> None:
        if len(record.ids) > 1:
            record.ids[:, given_up] = VACANT
            self._take_in(record, queries)
        elif not np.may_share_memory(record.ids, self.ids):
            scores, ids = record.scores[0], record.ids[0]
            scores[given_up] = self.scores[queries][given_up]
            ids[given_up] = self.ids[queries][given_up]
            self.scores[queries], self.ids[queries] = scores, ids
        elif len(given_up):  # The job worked in place, on lists that were empty.
            record.scores[0, given_up], record.ids[0, given_up] = self._ceiling, VACANT

    def _take_in(self, lists: SortedLists, queries: Selection) -> None:
        scores, ids = self.scores[queries], self.ids[queries]
        merge_lists_into(scores, ids, lists)
        self.scores[queries], self.ids[queries] = scores, ids

    def absorb(self, scores: Array, ids: Array, queries: Selection = _ALL) -> None:
        """Take in these queries' lists from other prototypes. They may be shorter than k."""
        self.allocate()._take_in(SortedLists(scores[None], ids[None]), queries)

    def cutoffs(self, queries: Array) -> Array:
        return self.allocate().scores[queries, -1]

    def worst_ids(self, queries: Array) -> Array:
        return self.allocate().ids[queries, -1]

    def compact(self, run: Run) -> None:
        self.allocate(run.workers)

    def copy(self) -> Self:
        twin = copy.copy(self.allocate())
        twin.scores, twin.ids = self.scores.copy(), self.ids.copy()
        return twin

    def merge(self, other: Self) -> Self:
        both = self.copy()
        both.absorb(other.allocate().scores, other.ids)
        return both

    def list_shape(self, n_rows: int) -> tuple[int, float] | None:
        return (self.k if self.k < n_rows else n_rows), self._ceiling

    def add_lists(self, found: collector.FusedResult, n_rows: int, only: Array | None) -> bool:
        scores, ids = found
        if self._is_allocated or only is not None or n_rows < self.k:
            self.absorb(scores, ids, _ALL if only is None else only)
        else:
            self.scores, self.ids = scores, ids
            self._is_allocated = True
            self._may_overflow = False  # The fused search has seen to that.
        return True

    def results(self, metric: Metric) -> tuple[Array, Array]:
        """(distances, ids), made in place. Raises if a distance has overflowed."""
        if not self._is_allocated:
            self.allocate()
        scores, ids = self.scores, self.ids
        if self.sign < 0:
            np.negative(scores, out=scores)
        if self._may_overflow and scores.size and scores.max() == np.inf:
            metric.refuse_overflow(scores[ids != VACANT])
        return scores, ids


class SectionLists(NamedTuple):
    scores: Array  # float64 (m, sections, k), ascending along the last axis
    ids: Array  # int64 (m, sections, k)

    @inline
    def cutoff(self, part: int, query: int) -> float:
        return self.scores[query, part, self.scores.shape[2] - 1]

    @inline
    def keep(self, part: int, query: int, batch: collector.Batch, count: int) -> None:
        merge_batch(self.scores[query, part], self.ids[query, part], batch, count)


class TopKPerSection(TopK):
    """A list for each query and then each section, so `scores` is (m * sections, k)."""

    def __init__(self, n_queries: int, sections: Array, k: int, sign: float) -> None:
        super().__init__(n_queries * (len(sections) - 1), k, sign)
        self.sections = sections
        self._shape = n_queries, len(sections) - 1, k

    @property
    def bytes_per_query(self) -> int:
        return 0  # Jobs work in place, so a record holds nothing of its own.

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> SectionLists:
        assert isinstance(queries, slice) and not may_give_up
        return SectionLists(
            *(each.reshape(self._shape)[queries] for each in (self.scores, self.ids))
        )

    def commit(self, queries: Selection, record: Record, given_up: Array) -> None:
        pass

    def list_shape(self, n_rows: int) -> None:
        return None
