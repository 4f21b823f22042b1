"""What a caller asks of a searcher."""

from typing import NamedTuple

from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._search.collectors.collector import Collector, Selection
from fastproto._search.filters import RowFilter


class Search(NamedTuple):
    queries: Table
    collector: Collector
    row_filter: RowFilter
    remaining: Array | None = None  # The indices of the queries still to do, if not all.

    @property
    def is_whole(self) -> bool:
        return self.remaining is None

    @property
    def n_queries(self) -> int:
        return len(self.queries if self.remaining is None else self.remaining)

    def select(self, span: slice) -> Selection:
        """Some of the queries that remain, as indices into `queries`."""
        return span if self.remaining is None else self.remaining[span]

    def only(self, places: Array) -> "Search":
        """The same search for the queries at these places among those that remain."""
        return self._replace(remaining=places if self.remaining is None else self.remaining[places])
