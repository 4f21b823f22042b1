"""The collector that keeps each query's nearest prototype in its own class, and in any other."""

import contextlib
import copy
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from fastproto._jit import Array
from fastproto._jit.compiling import inline
from fastproto._search.collectors.collector import NEAREST, Batch, Collector
from fastproto._search.collectors.sorted_lists import beats, vacant_lists
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import Selection

OWN, OTHER = 0, 1  # The two sides.


class SideLists(NamedTuple):
    """The record for a search whose sections are classes, so a part is a class number."""

    distances: Array  # (2, m)
    ids: Array  # (2, m)
    query_classes: Array
    # Where each class's queries start, if they are sorted and want only their own side. Else empty.
    class_starts: Array

    @inline
    def cutoff(self, part: int, query: int) -> float:
        return self.distances[OWN if self.query_classes[query] == part else OTHER, query]

    @inline
    def keep(self, part: int, query: int, batch: Batch, count: int) -> None:
        side = OWN if self.query_classes[query] == part else OTHER
        for at in range(count):
            distance, row_id = batch.scores[at], batch.ids[at]
            if beats(distance, row_id, self.distances[side, query], self.ids[side, query]):
                self.distances[side, query], self.ids[side, query] = distance, row_id

    @inline
    def queries_for(self, part: int, queries: range) -> range:
        if not len(self.class_starts):
            return queries
        first, stop = self.class_starts[part], self.class_starts[part + 1]
        return range(max(first, queries.start), min(stop, queries.stop))


class OwnAndOther(Collector):
    """(2, m) `distances` and `ids`. A side that has no prototype holds inf and VACANT.

    Pass it to a dataset whose rows are sorted by class, with the classes as `sections`. With
    `own_only` the queries must be sorted too, and OTHER may stay vacant. Or fill it from other
    searches, with `lists_for_class` or `offer`.
    """

    sign = NEAREST
    k = 1
    is_ranked = True
    allows_parts = False  # Every class but one writes to the same side.

    def __init__(
        self, query_classes: Array, sections: Array | None = None, *, own_only: bool = False
    ) -> None:
        self.query_classes = query_classes.astype(np.int64, copy=False)
        self.distances, self.ids = vacant_lists((2, len(query_classes)), 1)
        self.sections = sections
        self.sections_per_query = 1 if own_only else None

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> SideLists:
        assert self.sections is not None
        classes = self.query_classes[queries]
        wanted = np.arange(len(self.sections) if self.sections_per_query else 0)
        starts = classes.searchsorted(wanted).astype(np.int64, copy=False)
        sides = (np.ascontiguousarray(each[:, queries]) for each in (self.distances, self.ids))
        return SideLists._make([*sides, classes, starts])

    def commit(self, queries: Selection, record: SideLists, given_up: Array) -> None:
        self.distances[:, queries], self.ids[:, queries] = record.distances, record.ids

    def offer(self, side: int, queries: Array, distances: Array, ids: Array) -> None:
        """Keep each of these distinct queries' pairs that beats the one on that side."""
        held, held_ids = self.distances[side], self.ids[side]
        old = held.take(queries)
        is_better = (distances < old) | ((distances == old) & (ids < held_ids.take(queries)))
        queries = queries[is_better]
        held[queries], held_ids[queries] = distances[is_better], ids[is_better]

    def merge(self, other: Self) -> Self:
        both = copy.deepcopy(self)
        for side in (OWN, OTHER):
            both.offer(
                side, np.arange(len(self.query_classes)), other.distances[side], other.ids[side]
            )
        return both

    @contextlib.contextmanager
    def lists_for_class(self, class_number: int) -> Iterator[TopK]:
        """A collector for a search of one class, which improves the right side of every query."""
        members = np.flatnonzero(self.query_classes == class_number)

        def swap_sides() -> None:
            for own, other in (self.distances, self.ids):
                own[members], other[members] = other[members], own[members]

        swap_sides()
        yield TopK.of(self.distances[OTHER, :, None], self.ids[OTHER, :, None], NEAREST)
        swap_sides()
