"""An index's filters: checking their arguments, and applying them to one segment.

Mostly the segment's own engine scans every row, and asks the filter about each candidate. But where
few rows are allowed it is quicker to *gather* them, and to search that copy.
"""

from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import Labels, as_labels, class_members, label_array, union_of_classes
from fastproto._data.table import Table
from fastproto._index.segment import LiveRows
from fastproto._index.snapshot import Schema, Snapshot
from fastproto._jit import COSTS, TUNING, Array
from fastproto._metrics.on_entries import as_searched
from fastproto._search.by_class import ClassPartition
from fastproto._search.dataset import Dataset
from fastproto._search.filters import NO_FILTER, LeaveOut, Restricted, Restrictions, RowFilter
from fastproto._search.planner import screens_without_building


def as_choice(data: Any, n_given: int, name: str) -> Array:
    """Either a bool for each index that has been given out, or distinct ascending int64 indices."""
    values = label_array(sorted(data) if isinstance(data, Set) else data, name)
    values = np.array(values.tolist()) if values.dtype == object else values
    if values.dtype == bool:
        if values.shape != (n_given,):
            raise ValueError(
                f"{name} is a mask of shape {values.shape}, but needs a bool for each of the "
                f"{n_given} indices that have been given out, removed ones included."
            )
        return values
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integer indices or a mask of bools, not {values.dtype}.")
    least, greatest = (int(values.min()), int(values.max())) if values.size else (0, -1)
    if least < 0 or greatest >= n_given:
        unknown = least if least < 0 else greatest
        raise ValueError(f"{name} has the unknown index {unknown}. They are 0 to {n_given - 1}.")
    if values.size > 2 and greatest <= 1:
        raise ValueError(
            f"{name} has only 0s and 1s. If it is a mask, make it bool. If those are indices, list "
            "each once."
        )
    indices = values.astype(np.int64).ravel()
    return indices if (indices[1:] > indices[:-1]).all() else np.unique(indices)


def as_labels_for(schema: Schema, data: Any, count: int, name: str) -> Labels:
    """Labels that can be compared with the index's own."""
    if schema.a_class is None:
        raise ValueError(f"{name} needs the labels that this index was not given.")
    labels = as_labels(data, count, name)
    if count:
        union_of_classes(schema.a_class, labels.classes[:1], f"{name} and in the index")
    return labels


def _as_where(data: Any, n_given: int, n_queries: int) -> Array:
    is_nested = isinstance(data, list | tuple) and any(map(np.ndim, data[:1]))
    # One column, as `np.argwhere` gives, is one set of rows, unless it has a row for each query.
    is_column = getattr(data, "shape", ())[1:] == (1,) and len(data) != n_queries
    if (is_nested or getattr(data, "ndim", 1) > 1) and len(data) != 1 and not is_column:
        raise ValueError(
            "where is one set of rows for all the queries, so it must have one dimension. To give "
            "each query its own rows, use same_label, or search for each query in turn."
        )
    return as_choice(data, n_given, "where")


def _as_query_labels(schema: Schema, data: Any, n_queries: int, name: str) -> Labels:
    """Read a label for each query, or one label for all of them."""
    if isinstance(data, list | tuple) or np.ndim(data):
        return as_labels_for(schema, data, n_queries, name)
    single = as_labels_for(schema, [data], 1, name)
    return Labels(single.classes, np.zeros(n_queries, np.uint8))


class Filters(NamedTuple):
    """What a search's `where`, `same_label` and `other_label` ask for."""

    where: Array | None = None  # As `as_choice` gives it.
    labels: Labels | None = None  # One for each query.
    wants_same: bool = False  # Whether a query sees the rows with its label, or all the others.
    sees_nothing: Array | None = None  # bool: the queries that both want and refuse one label

    @classmethod
    def of(cls, snapshot: Snapshot, n_queries: int, where: Any, same: Any, other: Any) -> "Filters":
        chosen = None if where is None else _as_where(where, snapshot.n_given, n_queries)
        wanted, refused = (
            None if data is None else _as_query_labels(snapshot.schema, data, n_queries, name)
            for data, name in ((same, "same_label"), (other, "other_label"))
        )
        if wanted is None or refused is None or not n_queries:
            return cls(chosen, refused if wanted is None else wanted, wanted is not None)
        return cls(chosen, wanted, True, refused.numbers_in(wanted.classes) == wanted.class_numbers)

    @property
    def are_given(self) -> bool:
        return self.where is not None or self.labels is not None

    def for_queries(self, span: slice) -> "Filters":
        if self.labels is None:
            return self
        labels = Labels(self.labels.classes, self.labels.class_numbers[span])
        sees_nothing = None if self.sees_nothing is None else self.sees_nothing[span]
        return self._replace(labels=labels, sees_nothing=sees_nothing)

    def class_numbers_in(self, classes: Array) -> Array:
        """Each query's label among these classes, or -1, which no row has."""
        assert self.labels is not None
        numbers = self.labels.numbers_in(classes)
        if self.sees_nothing is not None:
            numbers[self.sees_nothing] = -1
        return numbers


_OVERHEAD_FEATURES = 8  # A pair costs as much as if it had so many more features.
_GATHERED_TERM_RATIO = 1.5  # A copy that is searched once has a plainer screen.
_CANDIDATES_PER_NEIGHBOR = 4
# In rows and queries together. A bundle's pairs take about as long as Python's part in its search.
_LARGEST_BUNDLED_GROUP = 64
_BUNDLE_SIZE = 384
_FEWEST_BUNDLED_GROUPS = 4  # Fewer are quicker one by one, since each can then be a fused search.


def _bundles(groups: Array, sizes: Array | None) -> list[Array]:
    """The groups, each alone. But those whose `sizes` are tiny share a search, a few at a time."""
    if sizes is None or (is_tiny := sizes <= _LARGEST_BUNDLED_GROUP).sum() < _FEWEST_BUNDLED_GROUPS:
        return list(groups[:, None])
    cuts = np.flatnonzero(np.diff(sizes[is_tiny].cumsum() // _BUNDLE_SIZE)) + 1
    return [*groups[~is_tiny, None], *np.split(groups[is_tiny], cuts)]


class SearchPart(NamedTuple):
    """Some of an index's rows, and the queries that may see them."""

    dataset: Dataset
    row_filter: RowFilter
    only: Array | None = None  # The queries, if not all.
    floors: Array | None = None  # For each of those, a distance that no row is nearer than.


class FilteredSegment:
    """`own_ids` are the queries' own, if they are rows of this segment and must not see those."""

    def __init__(
        self,
        rows: LiveRows,
        filters: Filters,
        queries: Table,
        own_ids: Array | None,
        k: int,
        may_build: bool,
    ) -> None:
        self._may_build = may_build
        self._rows = rows
        self._segment = rows.segment
        self._queries = queries
        self._k = k
        self._own_ids = own_ids
        self._wants_same = filters.wants_same
        self._mask = self._mask_from(filters.where)
        self._n_allowed = rows.n_rows
        if self._mask is not None:
            self._n_allowed = int(np.count_nonzero(self._mask))  # Some may have been removed.
        self._query_classes = None
        if filters.labels is not None and self._segment.labels is not None:
            self._query_classes = filters.class_numbers_in(self._segment.labels.classes)

    def _mask_from(self, where: Array | None) -> Array | None:
        if where is None or where.dtype == bool:
            return None if where is None else self._segment.own_part(where)
        mask = np.zeros(self._segment.n_rows, bool)
        mask[self._segment.positions_of(where)] = True
        return mask

    def _row_filter(self, *, by_row: bool, by_label: bool) -> RowFilter:
        """`by_row` is for the mask and the removals. Gathering may have seen to either part."""
        segment = self._segment
        fields: dict[str, Any] = {}
        if by_row and self._rows.n_removed:
            fields |= {"removed_at": segment.removed_at, "n_removed": self._rows.n_removed}
        if by_row and self._mask is not None:
            fields["is_allowed"] = self._mask
        if by_label and self._query_classes is not None:
            fields |= {"class_numbers": segment.class_numbers, "query_classes": self._query_classes}
        if not fields:
            return NO_FILTER if self._own_ids is None else LeaveOut(self._own_ids)
        if self._own_ids is not None:
            fields["own_ids"] = self._own_ids
        return Restricted(Restrictions(segment.first, wants_same=self._wants_same, **fields))

    def _allowed_among(self, positions: Array | None) -> Array:
        """The positions that are live and that the mask allows. None means all positions."""
        if positions is None:
            assert self._mask is not None
            positions = np.flatnonzero(self._mask)
        elif self._mask is not None:
            positions = positions[self._mask[positions]]
        positions = positions.astype(np.int64, copy=False)
        return positions[self._rows.are_live(positions)] if self._rows.n_removed else positions

    def _gathering_pays(self, n_allowed: Array | int, n_queries: Array | int) -> Array:
        """Whether a copy beats a scan, for each set of queries that see the same rows."""
        if TUNING.gathers is not None:
            return np.full(np.shape(n_allowed), TUNING.gathers)
        n_rows = self._segment.n_rows
        width = self._segment.table.entries_per_row + _OVERHEAD_FEATURES
        pair = _GATHERED_TERM_RATIO * COSTS.kept_term * width
        metric = as_searched(self._segment.metric, self._queries, self._segment.table)[0]
        if not (self._may_build or screens_without_building(metric)):
            pair = metric.seconds_per_distance
        each_row = width * COSTS.gathered_cell + n_queries * pair
        gathering = COSTS.gathered_call + n_allowed * each_row
        each_term = COSTS.kept_term + COSTS.read_byte / len(self._queries)
        # The fewer rows are allowed, the more of the others get past the thresholds.
        passing = np.minimum(1.0, _CANDIDATES_PER_NEIGHBOR * self._k / np.maximum(n_allowed, 1))
        return gathering < n_queries * n_rows * (width * each_term + passing * COSTS.candidate)

    def _gathered_by_mask(self, n_queries: int) -> Array | None:
        """The positions to gather, or None to scan."""
        if self._mask is None or not self._gathering_pays(self._n_allowed, n_queries):
            return None
        return self._allowed_among(None)

    def _gathered_by_label(self, is_left: Array) -> Iterator[SearchPart]:
        """Parts for the labels that allow few rows. Their queries are struck off `is_left`."""
        assert self._query_classes is not None
        segment = self._segment
        (members, starts) = self._segment.members
        numbers, groups = np.unique(self._query_classes, return_inverse=True)
        sizes = np.where(numbers < 0, 0, starts[numbers + 1] - starts[numbers])
        sizes = sizes if self._wants_same else segment.n_rows - sizes
        n_allowed = sizes * (self._n_allowed / segment.n_rows)
        is_gathered = self._gathering_pays(n_allowed, counts := np.bincount(groups))
        is_left &= (~is_gathered & (sizes > 0))[groups]
        if not len(gathered := np.flatnonzero(is_gathered & (sizes > 0))):
            return
        queries_by_group = class_members(groups, len(numbers))
        for bundle in _bundles(gathered, (sizes + counts)[gathered] if self._wants_same else None):
            only = np.sort(np.concatenate([queries_by_group[group] for group in bundle]))
            if self._wants_same:
                own = [members[starts[number] : starts[number + 1]] for number in numbers[bundle]]
                positions = self._allowed_among(np.concatenate(own))
            else:
                others = np.flatnonzero(segment.class_numbers != numbers[bundle[0]])
                positions = self._allowed_among(others)
            if len(positions):
                row_filter = self._row_filter(by_row=False, by_label=len(bundle) > 1)
                some = None if len(only) == len(is_left) else only.astype(np.int64, copy=False)
                yield SearchPart(segment.gathered(positions), row_filter, some)

    def parts(self) -> Iterator[SearchPart]:
        """Searches that together cover each allowed pair exactly once."""
        only = None
        n_queries = len(self._queries)
        if self._n_allowed and self._query_classes is not None:
            yield from self._gathered_by_label(is_left := np.ones(n_queries, bool))
            if not is_left.all():
                n_queries = len(only := np.flatnonzero(is_left).astype(np.int64))
        if not (self._n_allowed and n_queries):
            return
        positions = self._gathered_by_mask(n_queries)
        row_filter = self._row_filter(by_row=positions is None, by_label=True)
        if positions is None:
            yield SearchPart(self._segment.dataset, row_filter, only)
        elif len(positions):
            yield SearchPart(self._segment.gathered(positions), row_filter, only)

    def by_class(self) -> tuple[ClassPartition, RowFilter]:
        positions = self._gathered_by_mask(len(self._queries))
        row_filter = self._row_filter(by_row=positions is None, by_label=True)
        if positions is None:
            return self._segment.by_class, row_filter
        return self._segment.partition(positions), row_filter
