"""How a filtered search meets one segment.

Mostly the segment's own engine scans every row, and asks the filter about each candidate. But where
few rows are allowed it is quicker to *gather* them, and to search that copy.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastproto._data.labels import class_members
from fastproto._data.table import Table
from fastproto._index.arguments import Filters
from fastproto._index.segment import LiveRows
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.tuning import TUNING
from fastproto._metrics.on_entries import suited
from fastproto._search.by_class import ClassSearch
from fastproto._search.engines.stream.engine import STREAM
from fastproto._search.filters import NO_FILTER, LeaveOut, Restricted, Restrictions, RowFilter
from fastproto._search.overrides import BUILDING, Building
from fastproto._search.ranking import Scope

_OVERHEAD_FEATURES = 8  # A pair costs as much as if it had so many more features.
_GATHERED_TERM_RATIO = 1.5  # A copy that is searched once has a plainer screen.
_CANDIDATES_PER_NEIGHBOR = 4
# In rows and queries together. A bundle's pairs take about as long as Python's part in its search.
_LARGEST_BUNDLED_GROUP, _BUNDLE_SIZE = 64, 384
_FEWEST_BUNDLED_GROUPS = 4  # Fewer are quicker one by one, since each can then take the shortcut.


def _bundles(groups: Array, sizes: Array | None) -> list[Array]:
    """The groups, each alone. But those whose `sizes` are tiny share a search, a few at a time."""
    if sizes is None or (is_tiny := sizes <= _LARGEST_BUNDLED_GROUP).sum() < _FEWEST_BUNDLED_GROUPS:
        return list(groups[:, None])
    cuts = np.flatnonzero(np.diff(sizes[is_tiny].cumsum() // _BUNDLE_SIZE)) + 1
    return [*groups[~is_tiny, None], *np.split(groups[is_tiny], cuts)]


class FilteredSegment:
    """`own_ids` are the queries' own, if they are rows of this segment and must not see those."""

    def __init__(
        self, rows: LiveRows, filters: Filters, queries: Table, own_ids: Array | None, k: int
    ) -> None:
        self._rows, self._segment, self._queries, self._k = rows, rows.segment, queries, k
        self._own_ids, self._wants_same = own_ids, filters.wants_same
        self._mask, self._n_allowed = self._mask_from(filters.where), rows.n_rows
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
        """Those that are live and that the mask allows. None stands for them all."""
        if positions is None:
            assert self._mask is not None
            positions = np.flatnonzero(self._mask)
        elif self._mask is not None:
            positions = positions[self._mask[positions]]
        positions = positions.astype(np.int64, copy=False)
        return positions[self._rows.are_live(positions)] if self._rows.n_removed else positions

    def _gathering_pays(self, n_allowed: Array | int, n_queries: Array | int) -> Array:
        """For each group of queries that may see the same rows."""
        if TUNING.gathers is not None:
            return np.full(np.shape(n_allowed), TUNING.gathers)
        segment, n_rows = self._segment, self._segment.n_rows
        width = segment.table.entries_per_row + _OVERHEAD_FEATURES
        pair = _GATHERED_TERM_RATIO * COSTS.kept_term * width
        metric = suited(segment.metric, self._queries, segment.table)[0]
        if BUILDING.get() is Building.NEVER and not STREAM.applies(metric):
            pair = metric.seconds_per_distance
        each_row = width * COSTS.gathered_cell + n_queries * pair
        gathering = COSTS.gathered_call + n_allowed * each_row
        each_term = COSTS.kept_term + COSTS.read_byte / len(self._queries)
        # The fewer rows are allowed, the more of the others get past the thresholds.
        hidden = np.minimum(1.0, _CANDIDATES_PER_NEIGHBOR * self._k / np.maximum(n_allowed, 1))
        return gathering < n_queries * n_rows * (width * each_term + hidden * COSTS.candidate)

    def _gathered_by_mask(self, n_queries: int) -> Array | None:
        """The positions to gather, or None to scan."""
        if self._mask is None or not self._gathering_pays(self._n_allowed, n_queries):
            return None
        return self._allowed_among(None)

    def _gathered_by_label(self, is_left: Array) -> Iterator[Scope]:
        """Scopes for the labels that allow few rows. Their queries are struck off `is_left`."""
        assert self._query_classes is not None
        segment, (members, starts) = self._segment, self._segment.members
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
                hidden = self._row_filter(by_row=False, by_label=len(bundle) > 1)
                some = None if len(only) == len(is_left) else only.astype(np.int64, copy=False)
                yield Scope(segment.gathered(positions), hidden, some)

    def scopes(self) -> Iterator[Scope]:
        """Between them they have each allowed pair once."""
        only, n_queries = None, len(self._queries)
        if self._n_allowed and self._query_classes is not None:
            yield from self._gathered_by_label(is_left := np.ones(n_queries, bool))
            if not is_left.all():
                n_queries = len(only := np.flatnonzero(is_left).astype(np.int64))
        if not (self._n_allowed and n_queries):
            return
        positions = self._gathered_by_mask(n_queries)
        hidden = self._row_filter(by_row=positions is None, by_label=True)
        if positions is None:
            yield Scope(self._segment.ranker, hidden, only)
        elif len(positions):
            yield Scope(self._segment.gathered(positions), hidden, only)

    def class_search(self) -> tuple[ClassSearch, RowFilter]:
        positions = self._gathered_by_mask(len(self._queries))
        hidden = self._row_filter(by_row=positions is None, by_label=True)
        if positions is None:
            return self._segment.by_class, hidden
        return self._segment.class_search(positions), hidden
