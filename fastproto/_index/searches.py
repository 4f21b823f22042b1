"""Searches of a whole snapshot, which pass one collector to each of its segments in turn."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_radii
from fastproto._data.labels import name_classes, places_in
from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._index.filtering import FilteredSegment, Filters, SearchPart
from fastproto._index.segment import LiveRows, Segment
from fastproto._index.snapshot import Snapshot
from fastproto._jit import TUNING, Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._jit.run import ceil_div
from fastproto._search.collectors.collector import NEAREST, Collector
from fastproto._search.collectors.sorted_lists import VACANT, vacant_lists
from fastproto._search.collectors.top_k import SIZE_ADVICE, TopK, padded
from fastproto._search.collectors.within import MatchLists, Within
from fastproto._search.dataset import Dataset, check_k, find_within

_PAD_ADVICE = "With pad=True, the places that are left over get index -1."


_NO_FILTERS = Filters()


class _Queries(NamedTuple):
    """Some consecutive queries. In a self-search they are rows of one segment."""

    span: slice
    table: Table
    segment: Segment | None = None
    ids: Array | None = None


def _own_rows(part: LiveRows, first_query: int, most_rows: int) -> Iterator[_Queries]:
    """A whole segment is not copied, and so can be searched symmetrically."""
    segment = part.segment
    positions = part.positions()
    if part.n_removed:
        most_rows = min(most_rows, ceil_div(TUNING.chunk_bytes, segment.row_bytes))
    for start in range(0, part.n_rows, most_rows):
        some = positions[start : start + most_rows].astype(np.int64, copy=False)
        table = segment.table if len(some) == segment.n_rows else segment.table.take(some)
        span = slice(first_query + start, first_query + start + len(some))
        yield _Queries(span, table, segment, some + segment.first)


def only_dataset(
    snapshot: Snapshot, queries: Table | None, filters: tuple[Any, ...]
) -> Dataset | None:
    """The one dataset that answers a whole search, if there is nothing to filter or to merge."""
    where, same, other = filters
    is_plain = where is None and same is None and other is None and queries is not None
    return snapshot.parts[0].segment.dataset if is_plain and snapshot.is_one_whole_segment else None


class IndexSearch:
    """One search of a snapshot. Without `queries`, each live row is a query."""

    def __init__(
        self,
        snapshot: Snapshot,
        queries: Table | None,
        filters: tuple[Any, ...],
        ceiling: float = math.inf,
    ) -> None:
        """A padded search also pads the places whose distances are above `ceiling`."""
        where, same, other = filters
        self._ceiling = ceiling
        self._snapshot = snapshot
        self._queries = queries
        self._metric = snapshot.schema.metric
        self.n_queries = snapshot.n_rows if queries is None else queries.values.shape[0]
        self._filters = _NO_FILTERS
        if not (where is None and same is None and other is None):
            self._filters = Filters.of(snapshot, self.n_queries, where, same, other)
        self._whole = only_dataset(snapshot, queries, filters)

    def _chunks(self, run: Run, most_rows: int | None = None) -> Iterator[_Queries]:
        queries = self._queries
        most_rows = most_rows or self.n_queries
        if queries is not None:
            if self._filters.are_given or not self._snapshot.is_one_whole_segment:
                queries.check(run)  # A bad query might meet no row, and so go unnoticed.
            for span in run.spans(len(queries), most_rows):
                yield _Queries(span, queries if most_rows >= len(queries) else queries.chunk(span))
            return
        first_query = 0
        for step in run.steps(len(self._snapshot.parts)):
            yield from _own_rows(part := self._snapshot.parts[step], first_query, most_rows)
            first_query += part.n_rows

    def _filtered(
        self, chunk: _Queries, k: int, run: Run
    ) -> Iterator[tuple[LiveRows, FilteredSegment]]:
        """The segments, newest first.

        Those are mostly the smallest, so they give cutoffs cheaply.
        """
        filters = self._filters.for_queries(chunk.span)
        for part in reversed(self._snapshot.parts):
            own_ids = chunk.ids if part.segment is chunk.segment else None
            yield part, FilteredSegment(part, filters, chunk.table, own_ids, k, run.may_build)

    def _parts(self, chunk: _Queries, k: int, sign: float, run: Run) -> list[SearchPart]:
        """A query meets the segments that it is far from last, as its cutoff may rule them out."""
        first = []
        last = []
        uses_boxes = sign == NEAREST and len(self._snapshot.parts) > 1
        for part, filtered in self._filtered(chunk, k, run):
            floors = None
            if uses_boxes and not part.is_small and part.segment.can_have_box:
                floors = part.segment.floors(chunk.table, run)
            for each in filtered.parts():
                if floors is None:
                    first.append(each)
                    continue
                only = np.arange(len(floors), dtype=np.int64) if each.only is None else each.only
                near, far = only[floors[only] == 0], only[floors[only] > 0]
                first += [each._replace(only=near)] if len(near) else []
                last += [each._replace(only=far, floors=floors[far])] if len(far) else []
        return first + last

    @default_float_errors
    def _fill(self, collector: Collector, chunk: _Queries, k: int, run: Run) -> None:
        parts = self._parts(chunk, k, collector.sign, run)[::-1]
        for _ in run.steps(len(parts)):
            dataset, row_filter, only, floors = parts.pop()  # So that its copies are freed in turn.
            if only is not None and floors is not None:
                only = only[floors <= collector.cutoffs(only)]
            dataset.search(chunk.table, collector, row_filter, run, only)

    def best(self, k: Any, sign: float, pad: bool, run: Run) -> tuple[Array, Array]:
        """(m, k) distances and indices."""
        is_self = self._queries is None
        k = check_count(k, "k") if pad else check_k(k, max(self._snapshot.n_rows, is_self), is_self)
        refuse_oversized(shape := (self.n_queries, k), 16, SIZE_ADVICE)
        length = max(1, min(k, self._snapshot.n_rows))
        found = ((chunk.span, *self._top(chunk, length, sign, run)) for chunk in self._chunks(run))
        scores, ids = _assembled(found, shape)
        if not pad and self.n_queries and ids[:, -1].max() == VACANT:
            query = int(ids[:, -1].argmax())
            raise ValueError(
                f"k={k} is too large: the filters leave query {query} only "
                f"{np.count_nonzero(ids[query] != VACANT)} prototypes. {_PAD_ADVICE}"
            )
        return self._finished(scores, ids, sign, pad)

    @default_float_errors
    def best_per_class(self, k: Any, sign: float, pad: bool, run: Run) -> tuple[Array, Array]:
        """(m, C, k) distances and indices: the best within each class."""
        if self._snapshot.schema.a_class is None:
            raise ValueError("per_class=True needs the labels that this index was not given.")
        k = check_count(k, "k")
        if not pad:
            self._refuse_small_classes(k, self._snapshot.class_sizes - (self._queries is None) < k)
        refuse_oversized(shape := (self.n_queries, len(self._snapshot.classes), k), 16, SIZE_ADVICE)
        step = max(1, 2 * TUNING.chunk_bytes // (16 * k * max(1, len(self._snapshot.classes))))
        chunks = self._chunks(run, step)
        found = ((chunk.span, *self._each_class(chunk, k, sign, run)) for chunk in chunks)
        scores, ids = _assembled(found, shape)
        if not pad and self.n_queries:
            self._refuse_small_classes(k, ids[..., -1].max(axis=0) == VACANT, " after the filters")
        return self._finished(scores, ids, sign, pad)

    def _refuse_small_classes(self, k: int, is_small: Array, when: str = "") -> None:
        if is_small.any():
            leaving = " leaving each row out," * (self._queries is None)
            raise ValueError(
                f"k={k} is too large:{leaving} there are too few rows in "
                f"{name_classes(self._snapshot.classes[is_small])}{when}. {_PAD_ADVICE}"
            )

    def _top(self, chunk: _Queries, k: int, sign: float, run: Run) -> tuple[Array, Array]:
        """Scores and ids."""
        best = TopK(len(chunk.table), k, sign, self._ceiling)
        self._fill(best, chunk, k, run)
        return best.allocate().scores, best.ids

    def _each_class(self, chunk: _Queries, k: int, sign: float, run: Run) -> tuple[Array, Array]:
        """Scores and ids."""
        classes = self._snapshot.classes
        n_queries = len(chunk.table)
        best = TopK(n_queries * len(classes), k, sign)
        for (segment, _), filtered in self._filtered(chunk, k, run):
            partition, row_filter = filtered.by_class()
            own = partition.top_k_of_all(chunk.table, k, sign, row_filter, run)
            if self._snapshot.is_one_whole_segment:  # Its classes are the snapshot's.
                best = own
                break
            assert segment.labels is not None
            places = places_in(classes, segment.labels.classes)
            is_live = np.tile(places >= 0, n_queries)
            lists = (np.arange(n_queries)[:, None] * len(classes) + places).ravel()
            best.absorb(own.scores[is_live], own.ids[is_live], lists[is_live])
        shape = n_queries, len(classes), k
        return best.allocate().scores.reshape(shape), best.ids.reshape(shape)

    def _finished(self, scores: Array, ids: Array, sign: float, pad: bool) -> tuple[Array, Array]:
        k = ids.shape[-1]
        best = TopK.of(scores.reshape(-1, k), ids.reshape(-1, k), sign)
        distances = best.results(self._metric)[0].reshape(ids.shape)
        indices = self._snapshot.to_indices(ids)
        return padded(distances, indices, self._ceiling) if pad else (distances, indices)

    def _within(self, radius: Any, run: Run, *, keeps_matches: bool) -> Iterator[Within]:
        """A filled collector for each chunk of queries."""
        if self._whole is not None:
            yield find_within(self._whole, self._queries, radius, run, keeps_matches=keeps_matches)
            return
        radii = as_radii(radius, self.n_queries, may_be_negative=self._metric.may_be_negative)
        for chunk in self._chunks(run):
            own = radii[chunk.span] if np.ndim(radius) else radius
            found = Within(len(chunk.table), own, self._metric, keeps_matches=keeps_matches)
            self._fill(found, chunk, 0, run)
            yield found

    def counts(self, radius: Any, run: Run) -> Array:
        each = [found.counts() for found in self._within(radius, run, keeps_matches=False)]
        return each[0] if len(each) == 1 else np.concatenate([np.empty(0, np.int64), *each])

    def matches(self, radius: Any, run: Run) -> MatchLists:
        if self._whole is not None:
            joined = find_within(self._whole, self._queries, radius, run).matches(run)
        else:
            each = self._within(radius, run, keeps_matches=True)
            joined = MatchLists.joined([found.matches(run) for found in each])
        self._snapshot.to_indices(joined.ids)
        return joined


def _assembled(
    chunks: Iterator[tuple[slice, Array, Array]], shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Scores and ids from those of each chunk of queries, whose lists may be too short."""
    whole = None
    for span, scores, ids in chunks:
        if ids.shape == shape:
            whole = scores, ids
            continue
        whole = whole or vacant_lists(shape, workers=1)
        for result, own in zip(whole, (scores, ids), strict=True):
            result[span, ..., : own.shape[-1]] = own
    return whole or vacant_lists(shape, workers=1)
