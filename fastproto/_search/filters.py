"""The contract for a filter, which says which prototypes each query may see, and the filters.

Like a collector, a filter has a Python side, `RowFilter`, and a compiled side: the record that
`RowFilter.record` makes, which has the method `allows`.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from fastproto._jit import Array
from fastproto._jit.compiling import Record, inline, optional_record_method, record_method

Selection = slice | Array  # Some of a search's queries.


@record_method
def allows(record: Record, query: int, row_id: int) -> bool:
    """Whether the job's query may see the prototype that has this id."""
    raise NotImplementedError


@optional_record_method
def allows_all(record: Record) -> bool:
    """True only if every query may see every prototype, so that `allows` need not be asked."""
    return False


class Visibility(NamedTuple):
    """Which queries see each of some rows, apart from one id that each query may not see."""

    # int32: each row's visibility class. The same queries see a whole class. None sees class -1.
    numbers: Array
    hides_one_at_most: bool  # Whether no query is denied more than one class, besides -1.


class RowFilter:
    # The most prototypes that any one query cannot see. An engine that sets a threshold from
    # prototypes that it has not put to the filter must allow for this many of them being hidden. It
    # is infinite if there is no useful limit.
    max_excluded: float
    may_fuse = False  # Whether a fused search may use it, which needs a small `max_excluded`.
    # Filters that have the same one have the same `visibility`. None if it serves only one search.
    lasting_key: Hashable = None

    def visibility(self, ids: Array) -> Visibility | None:
        """For a filter whose `max_excluded` is infinite. None if it cannot say."""
        return None

    def record(self, queries: Selection) -> Record:
        """The record for one job, in which these queries are numbered from 0."""
        raise NotImplementedError


class ExcludedIds(NamedTuple):
    ids: Array  # int64 (m,): the one id that each query cannot see; empty if all see every row

    @inline
    def allows(self, query: int, row_id: int) -> bool:
        return len(self.ids) == 0 or self.ids[query] != row_id

    @inline
    def allows_all(self) -> bool:
        return len(self.ids) == 0


_NOTHING_EXCLUDED = ExcludedIds(np.empty(0, np.int64))


class LeaveOut(RowFilter):
    """Hides one prototype from each query: in a self-search, the query itself."""

    max_excluded = 1
    may_fuse = True
    lasting_key = 0

    def __init__(self, ids: Array) -> None:
        self._ids = np.ascontiguousarray(ids, np.int64)

    def record(self, queries: Selection) -> ExcludedIds:
        return ExcludedIds(self._ids[queries])


class _NoFilter(RowFilter):
    """Shares `LeaveOut`'s record, so that the kernels are compiled once for both."""

    max_excluded = 0
    may_fuse = True
    lasting_key = 0

    def record(self, queries: Selection) -> ExcludedIds:
        return _NOTHING_EXCLUDED


NO_FILTER = _NoFilter()


class Restrictions(NamedTuple):
    """The record of `Restricted`. Unused arrays are empty, and a row is at id - `first_id`."""

    first_id: int = 0
    # int64 (n,): 0 for a live row. Otherwise the count of removed rows just after its own removal.
    removed_at: Array = _NOTHING_EXCLUDED.ids
    n_removed: int = 0  # Rows that were removed later than this are still to be seen.
    is_allowed: Array = np.empty(0, bool)  # (n,)
    class_numbers: Array = np.empty(0, np.int32)  # (n,)
    query_classes: Array = np.empty(0, np.int32)  # (m,)
    wants_same: bool = False  # Whether a query sees the rows of its class, or all the others.
    own_ids: Array = _NOTHING_EXCLUDED.ids  # (m,), as in `ExcludedIds`

    @inline
    def allows(self, query: int, row_id: int) -> bool:
        row = row_id - self.first_id
        if self.n_removed and 0 < self.removed_at[row] <= self.n_removed:
            return False
        if len(self.is_allowed) and not self.is_allowed[row]:
            return False
        if len(self.own_ids) and self.own_ids[query] == row_id:
            return False
        if len(self.query_classes):
            return (self.class_numbers[row] == self.query_classes[query]) == self.wants_same
        return True


class Restricted(RowFilter):
    """Removed rows, a mask and labels, in one record so that kernels compile once for them all."""

    max_excluded = math.inf

    def __init__(self, restrictions: Restrictions) -> None:
        self._restrictions = restrictions
        if not (len(restrictions.is_allowed) or len(restrictions.query_classes)):
            self.lasting_key = restrictions.n_removed

    def visibility(self, ids: Array) -> Visibility:
        whole = self._restrictions
        rows = ids - whole.first_id
        has_classes = len(whole.query_classes) > 0
        numbers = whole.class_numbers[rows] if has_classes else np.zeros(len(ids), np.int32)
        if whole.n_removed:
            stamps = whole.removed_at[rows]
            numbers[(stamps > 0) & (stamps <= whole.n_removed)] = -1
        if len(whole.is_allowed):
            numbers[~whole.is_allowed[rows]] = -1
        return Visibility(numbers, hides_one_at_most=not (has_classes and whole.wants_same))

    def record(self, queries: Selection) -> Restrictions:
        whole = self._restrictions
        classes, ids = (a[queries] if len(a) else a for a in (whole.query_classes, whole.own_ids))
        return whole._replace(query_classes=classes, own_ids=ids)


def by_label(row_labels: Array, query_labels: Array, *, wants_same: bool) -> Restricted:
    """A filter on int32 labels, for prototypes whose ids are their indices."""
    rows, queries = (np.require(each, np.int32, ["C", "W"]) for each in (row_labels, query_labels))
    return Restricted(
        Restrictions(class_numbers=rows, query_classes=queries, wants_same=wants_same)
    )


def left_out(indices: Array, groups: Array | None) -> RowFilter:
    """Hide each of these prototypes, as a query, from itself or from its whole group."""
    if groups is None:
        return LeaveOut(indices)
    return by_label(groups, groups[indices], wants_same=False)
