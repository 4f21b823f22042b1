"""Searches of a whole snapshot, which merge what each of its segments has."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_radii
from fastproto._data.labels import name_classes, places_in
from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._index.arguments import Filters
from fastproto._index.filtering import FilteredSegment
from fastproto._index.segment import LiveRows, Segment
from fastproto._index.snapshot import Snapshot
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run, ceil_div
from fastproto._jit.tuning import TUNING
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import VACANT, vacant_lists
from fastproto._search.collectors.top_k import TopK, as_distances
from fastproto._search.collectors.within import MatchLists
from fastproto._search.prototypes import SIZE_ADVICE, check_k
from fastproto._search.radius import RadiusSearch
from fastproto._search.ranking import Scope, top_k_among

_PAD_ADVICE = "With pad=True, the places that are left over get index -1."


class _Queries(NamedTuple):
    """Some consecutive queries. In a self-search they are rows of one segment."""

    span: slice
    table: Table
    segment: Segment | None = None
    ids: Array | None = None


def _own_rows(part: LiveRows, first_query: int, most_rows: int) -> Iterator[_Queries]:
    """A whole segment is not copied, and so can be searched symmetrically."""
    segment, positions = part.segment, part.positions()
    if part.n_removed:
        most_rows = min(most_rows, ceil_div(TUNING.chunk_bytes, segment.row_bytes))
    for start in range(0, part.n_rows, most_rows):
        some = positions[start : start + most_rows].astype(np.int64, copy=False)
        table = segment.table if len(some) == segment.n_rows else segment.table.take(some)
        span = slice(first_query + start, first_query + start + len(some))
        yield _Queries(span, table, segment, some + segment.first)


class IndexSearch:
    """Without `queries`, each live row is searched for among the others."""

    def __init__(
        self, snapshot: Snapshot, queries: Table | None, where: Any, same: Any, other: Any
    ) -> None:
        self._snapshot, self._queries, self._metric = snapshot, queries, snapshot.schema.metric
        self.n_queries = snapshot.n_rows if queries is None else len(queries)
        self._filters = Filters.of(snapshot, self.n_queries, where, same, other)

    def _chunks(self, run: Run, most_rows: int | None = None) -> Iterator[_Queries]:
        queries, most_rows = self._queries, most_rows or self.n_queries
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

    def _filtered(self, chunk: _Queries, k: int) -> Iterator[tuple[LiveRows, FilteredSegment]]:
        """The newest first. They are mostly the smallest, so their cutoffs are cheap to find."""
        filters = self._filters.for_queries(chunk.span)
        for part in reversed(self._snapshot.parts):
            own_ids = chunk.ids if part.segment is chunk.segment else None
            yield part, FilteredSegment(part, filters, chunk.table, own_ids, k)

    def _scopes(self, chunk: _Queries, k: int, sign: float, run: Run) -> list[Scope]:
        """A query meets the segments that it is far from last, as its cutoff may rule them out."""
        first, last, uses_boxes = [], [], sign == NEAREST and len(self._snapshot.parts) > 1
        for part, filtered in self._filtered(chunk, k):
            floors = None
            if uses_boxes and not part.is_small and part.segment.can_have_box:
                box = part.segment.box(run)
                floors = box.floors(self._metric, chunk.table, run.without_progress())
            for scope in filtered.scopes():
                if floors is None:
                    first.append(scope)
                    continue
                only = np.arange(len(floors), dtype=np.int64) if scope.only is None else scope.only
                near, far = only[floors[only] == 0], only[floors[only] > 0]
                first += [scope._replace(only=near)] if len(near) else []
                last += [scope._replace(only=far, floors=floors[far])] if len(far) else []
        return first + last

    @default_float_errors
    def best(self, k: Any, sign: float, pad: bool, run: Run) -> tuple[Array, Array]:
        """(m, k) distances and indices."""
        n_rows, is_self = self._snapshot.n_rows, self._queries is None
        k = check_count(k, "k") if pad else check_k(k, max(n_rows, is_self), is_self)
        refuse_oversized(shape := (self.n_queries, k), 16, SIZE_ADVICE)
        length = max(1, min(k, n_rows))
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
        """The same within each class, (m, C, k)."""
        if self._snapshot.schema.a_class is None:
            raise ValueError("per_class=True needs the labels that this index was not given.")
        k, classes = check_count(k, "k"), self._snapshot.classes
        if not pad:
            self._refuse_small_classes(k, self._snapshot.class_sizes - (self._queries is None) < k)
        refuse_oversized(shape := (self.n_queries, len(classes), k), 16, SIZE_ADVICE)
        step = max(1, 2 * TUNING.chunk_bytes // (16 * k * max(1, len(classes))))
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
        best = top_k_among(self._scopes(chunk, k, sign, run), chunk.table, k, sign, run)
        return best.scores, best.ids

    def _each_class(self, chunk: _Queries, k: int, sign: float, run: Run) -> tuple[Array, Array]:
        """Scores and ids."""
        classes, n_queries, best = self._snapshot.classes, len(chunk.table), None
        for (segment, _), filtered in self._filtered(chunk, k):
            search, hidden = filtered.class_search()
            scores, ids = search.search_all(chunk.table, k, sign, hidden, run)
            if self._snapshot.is_one_whole_segment:  # Its classes are the snapshot's.
                return scores, ids
            assert segment.labels is not None
            places = places_in(classes, segment.labels.classes)
            is_live = places >= 0
            lists = (np.arange(n_queries)[:, None] * len(classes) + places[is_live]).ravel()
            scores, ids = (each.compress(is_live, axis=1).reshape(-1, k) for each in (scores, ids))
            best = best or TopK.empty(n_queries * len(classes), k, sign, run.workers)
            best.absorb(TopK(scores, ids, sign), lists)
        best, shape = best or TopK.empty(0, k, sign), (n_queries, len(classes), k)
        return best.scores.reshape(shape), best.ids.reshape(shape)

    def _finished(self, scores: Array, ids: Array, sign: float, pad: bool) -> tuple[Array, Array]:
        distances, ids = as_distances(scores, ids, sign, self._metric)
        indices = self._snapshot.to_indices(ids)
        if pad:
            is_vacant = indices == VACANT
            distances[is_vacant], indices[is_vacant] = np.inf, -1
        return distances, indices

    def _around(self, radius: Any, run: Run) -> Iterator[RadiusSearch]:
        radii = as_radii(radius, self.n_queries, may_be_negative=self._metric.may_be_negative)
        for chunk in self._chunks(run):
            scopes = self._scopes(chunk, 0, NEAREST, run)
            yield RadiusSearch(scopes, chunk.table, radii[chunk.span])

    @default_float_errors
    def counts(self, radius: Any, run: Run) -> Array:
        each = (search.counts(run) for search in self._around(radius, run))
        return np.concatenate([np.empty(0, np.int64), *each])

    @default_float_errors
    def matches(self, radius: Any, run: Run) -> MatchLists:
        found = MatchLists.joined([search.matches(run) for search in self._around(radius, run)])
        self._snapshot.to_indices(found.ids)
        return found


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
