"""A dataset whose first rows are those of an earlier one, whose engines it keeps."""

from __future__ import annotations

import numpy as np

from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import Collector
from fastproto._search.dataset import Dataset
from fastproto._search.filters import RowFilter

# The new rows have no codes, so they are several times slower to search. Once they pass this share
# of the rest, all the rows start afresh together.
_MOST_NEW_SHARE = 1 / 16


class AppendedDataset(Dataset):
    def __init__(self, table: Table, metric: Metric, head: Dataset) -> None:
        super().__init__(table, metric, is_reused=True)
        self.head = head
        new_rows = table.chunk(slice(head.n_rows, None))
        self._tail = Dataset(new_rows, metric, ids=new_rows.row_indices, is_reused=True)

    def search(
        self,
        queries: Table,
        collector: Collector,
        row_filter: RowFilter,
        run: Run,
        only: Array | None = None,
    ) -> None:
        if queries is self.table:  # A self-search is long enough to repay a build of its own.
            super().search(queries, collector, row_filter, run, only)
            return
        self._tail.search(queries, collector, row_filter, run.without_progress(), only)
        self.head.search(queries, collector, row_filter, run, only)


def _are_equal(first: Metric, second: Metric) -> bool:
    fields = zip(first.__getstate__().values(), second.__getstate__().values(), strict=False)
    return type(first) is type(second) and all(np.array_equal(*pair) for pair in fields)


def reuse_built_prefix(new: Dataset, old: Dataset) -> Dataset:
    """Return `new`, whose rows begin with `old`'s, or an equivalent that reuses `old`'s engines."""
    head = old.head if isinstance(old, AppendedDataset) else old
    rows, earlier = new.table.values, head.table.values
    is_large = head.n_rows * head.table.row_bytes > TUNING.small_segment_bytes
    has_few_new = 0 < new.n_rows - head.n_rows <= _MOST_NEW_SHARE * head.n_rows
    if new.table.is_sparse or not (is_large and has_few_new):
        return new
    are_whole = (new.n_rows, head.n_rows) == (len(rows), len(earlier))
    # Rows that have been moved to a larger array must not keep the old one alive.
    if are_whole and np.may_share_memory(rows, earlier) and _are_equal(new.metric, head.metric):
        return AppendedDataset(new.table, new.metric, head)
    return new
