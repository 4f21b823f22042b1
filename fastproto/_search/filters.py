"""The contract for a filter, which says which prototypes each query may see, and the filters.

Like a collector, a filter has a Python side, `RowFilter`, and a compiled side: the record that
`RowFilter.record` makes, which has the method `allows`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array
from fastproto._jit.records import record_method
from fastproto._search.collectors.collector import Selection


@record_method
def allows(record: Any, query: int, row_id: int) -> bool:
    """Whether the job's query may see the prototype that has this id."""
    raise NotImplementedError


class RowFilter:
    # The most prototypes that any one query cannot see. An engine that sets a threshold from
    # prototypes that it has not put to the filter must allow for this many of them being hidden. It
    # is infinite if there is no useful limit.
    max_excluded: float

    def record(self, queries: Selection) -> Any:
        """The record for one job, in which these queries are numbered from 0."""
        raise NotImplementedError


class ExcludedIds(NamedTuple):
    ids: Any  # int64 (m,): the one id that each query cannot see; empty if all see every row

    @inline
    def allows(self, query: int, row_id: int) -> bool:
        return len(self.ids) == 0 or self.ids[query] != row_id


_NOTHING_EXCLUDED = ExcludedIds(np.empty(0, np.int64))


class LeaveOut(RowFilter):
    """Hides one prototype from each query: in a self-search, the query itself."""

    max_excluded = 1

    def __init__(self, ids: Array) -> None:
        self._ids = ids

    def record(self, queries: Selection) -> ExcludedIds:
        return ExcludedIds(self._ids[queries])


class _NoFilter(RowFilter):
    """Shares `LeaveOut`'s record, so that the kernels are compiled once for both."""

    max_excluded = 0

    def record(self, queries: Selection) -> ExcludedIds:
        return _NOTHING_EXCLUDED


NO_FILTER = _NoFilter()


class Restrictions(NamedTuple):
    """Each array is empty if it hides nothing. A row's place in them is its id less `first_id`."""

    first_id: Any = 0
    # int64 (n,): 0 for a live row. Otherwise the count of removed rows just after its own removal.
    removed_at: Any = _NOTHING_EXCLUDED.ids
    n_removed: Any = 0  # Rows that were removed later than this are still to be seen.
    is_allowed: Any = np.empty(0, bool)  # (n,)
    class_numbers: Any = np.empty(0, np.int32)  # (n,)
    query_classes: Any = np.empty(0, np.int32)  # (m,)
    wants_same: Any = False  # Whether a query sees the rows of its class, or all the others.
    own_ids: Any = _NOTHING_EXCLUDED.ids  # (m,), as in `ExcludedIds`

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

    def record(self, queries: Selection) -> Restrictions:
        whole = self._restrictions
        classes, ids = (a[queries] if len(a) else a for a in (whole.query_classes, whole.own_ids))
        return whole._replace(query_classes=classes, own_ids=ids)


def by_label(row_labels: Array, query_labels: Array, *, wants_same: bool) -> Restricted:
    """For prototypes whose ids are their indices. Both arrays hold numbers that fit int32."""
    rows, queries = (np.require(each, np.int32, ["C", "W"]) for each in (row_labels, query_labels))
    return Restricted(
        Restrictions(class_numbers=rows, query_classes=queries, wants_same=wants_same)
    )


def left_out(indices: Array, groups: Array | None) -> RowFilter:
    """For queries that are these prototypes. It hides each from itself, or hides its group."""
    if groups is None:
        return LeaveOut(indices)
    return by_label(groups, groups[indices], wants_same=False)
