"""The contract for a filter, which says which prototypes each query may see, and the filters.

Like a collector, a filter has a Python side, `RowFilter`, and a compiled side: the record that
`RowFilter.record` makes, which has the method `allows`.
"""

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
    # The most prototypes that any one query cannot see. An engine that sets a gate from prototypes
    # that it has not put to the filter must allow for this many of them being hidden.
    most_hidden: float

    def record(self, queries: Selection) -> Any:
        """The record for one job, in which these queries are numbered from 0."""
        raise NotImplementedError


class HiddenIds(NamedTuple):
    ids: Any  # int64 (m,): the one id that each query cannot see; empty if all see every row

    @inline
    def allows(self, query: int, row_id: int) -> bool:
        return len(self.ids) == 0 or self.ids[query] != row_id


_NOTHING_HIDDEN = HiddenIds(np.empty(0, np.int64))


class LeaveOut(RowFilter):
    """Hides one prototype from each query: in a self-search, the query itself."""

    most_hidden = 1

    def __init__(self, ids: Array) -> None:
        self._ids = ids

    def record(self, queries: Selection) -> HiddenIds:
        return HiddenIds(self._ids[queries])


class _NoFilter(RowFilter):
    """Shares `LeaveOut`'s record, so that the kernels are compiled once for both."""

    most_hidden = 0

    def record(self, queries: Selection) -> HiddenIds:
        return _NOTHING_HIDDEN


NO_FILTER = _NoFilter()
