"""A query and its members as the hull's kernel reads them: mapped, so the metric is Euclidean."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.entries import Entries, EntryRows
from fastproto._data.rows import Rows, as_rows, centre_row, copy_row, prefetch
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._dense.hull import PADDING
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.compiling import Record, record_method, serial
from fastproto._jit.memory import scratch
from fastproto._metrics.minkowski import NormMetric
from fastproto._metrics.on_entries import reads_entries
from fastproto._sparse import overlap


@record_method
def load_members(record: Record, worker: int, query: int, places: Array, out: Array) -> int:
    """Put the members and then the query in `out`, and return the padded width that they fill.

    The first member is subtracted from each, so an offset cancels and duplicates become exactly 0.
    """
    raise NotImplementedError


class DenseMembers(NamedTuple):
    rows: Rows
    queries: Rows
    scale: Array  # A factor for each column, or empty.
    origins: Array  # scratch (workers, width)

    @serial
    def load_members(self, worker: int, query: int, places: Array, out: Array) -> int:
        origin = self.origins[worker]
        for member in range(len(places)):
            prefetch(self.rows.raw, places[member])
        copy_row(self.rows, places[0], origin)
        for member in range(len(places)):
            centre_row(self.rows, places[member], origin, out[member])
        centre_row(self.queries, query, origin, out[len(places)])
        for member in range(len(places) + 1):
            for column in range(len(self.scale)):
                out[member, column] *= self.scale[column]
        return out.shape[1]


class SparseMembers(NamedTuple):
    """Loads only the columns that one of the rows has, so the table's width costs nothing."""

    entries: EntryRows  # The rows, and then the queries.
    first_query: int
    slots: Array  # int32 scratch (workers, columns): 1 + each column's place in `out`, or else 0

    @serial
    def load_members(self, worker: int, query: int, places: Array, out: Array) -> int:
        spans, columns, values, _ = self.entries
        slots = self.slots[worker]
        count = len(places)
        n_used = 0
        for member in range(count + 1):
            row = places[member] if member < count else self.first_query + query
            for at in range(spans[row, 0], spans[row, 1]):
                if not slots[columns[at]]:
                    n_used += 1
                    slots[columns[at]] = n_used
        width = (n_used + PADDING - 1) // PADDING * PADDING
        for member in range(count + 1):
            row = places[member] if member < count else self.first_query + query
            for column in range(width):
                out[member, column] = 0.0
            for at in range(spans[row, 0], spans[row, 1]):
                out[member, slots[columns[at]] - 1] = values[at]
            for at in range(spans[places[0], 0], spans[places[0], 1]):
                out[member, slots[columns[at]] - 1] -= values[at]
        for member in range(count + 1):
            row = places[member] if member < count else self.first_query + query
            for at in range(spans[row, 0], spans[row, 1]):
                slots[columns[at]] = 0
        return width


class MemberBlock(NamedTuple):
    """What the kernel needs for some consecutive queries."""

    span: slice
    record: Record  # has `load_members`
    places: Array  # (m, C, k): the members, as the record numbers them
    width: int  # The most columns that `load_members` fills.
    rows: Any  # The mapped rows that `places` number, dense or sparse.

    def as_table(self, width: int) -> Table:
        """Those rows, without any columns that the metric has added."""
        table = checked_table(self.rows[:, :width], "X")
        table.is_mostly_zeros = table.is_sparse  # So that no sum depends on the block's density.
        return table


def _unit_for_empty_rows(rows: Entries, column: int) -> Entries:
    """Under cosine a zero row is 1 from every row, so it becomes a unit row in a new column."""
    is_empty = np.diff(rows.starts) == 0
    at = rows.starts[:-1][is_empty]
    starts = rows.starts + np.append(0, np.cumsum(is_empty))
    columns = np.insert(rows.columns.astype(np.int64), at, column)
    return Entries(starts, columns, np.insert(rows.values, at, 1.0), rows.width + 2)


def _sparse_members(
    rows: Entries, queries: Entries, kind: Any, k: int, workers: int
) -> tuple[Record, int, Any]:
    """(the record, the most columns that it fills, the mapped rows)."""
    if kind == overlap.COSINE:
        rows, queries = (
            _unit_for_empty_rows(overlap.prepared(kind, each, workers), each.width + side)
            for side, each in enumerate((rows, queries))
        )
    used, columns = np.unique(np.append(rows.columns, queries.columns), return_inverse=True)
    starts = np.append(rows.starts, rows.starts[-1] + queries.starts[1:])
    values = np.append(rows.values, queries.values)
    both = Entries(starts, columns.astype(np.int32), values, len(used))
    record = SparseMembers(both.record, len(rows), scratch(workers, len(used), np.int32))
    return record, min(len(used), (k + 1) * int(np.diff(starts).max())), rows.to_scipy()


def member_blocks(
    table: Table, metric: NormMetric, queries: Table, indices: Array, run: Run
) -> Iterator[MemberBlock]:
    """Cover the queries, whose (m, C, k) `indices` are all rows of the table.

    Rows that the kernel cannot read in place are mapped once for each block, so blocks are large.
    """
    workers = run.workers
    is_sparse = reads_entries(metric, queries, table)
    is_in_place = table.is_native and not (metric.copies_rows or is_sparse)
    row_bytes = 40 * table.entries_per_row + 40 if is_sparse else 16 * metric.prepared_width
    step = TUNING.chunk_bytes // int(row_bytes)
    if not is_in_place and len(table) * row_bytes > TUNING.kept_shard_bytes:
        step = TUNING.shard_bytes // int(row_bytes * indices[0].size)
    for span in run.spans(len(queries), step):
        places = indices[span]
        if not is_in_place:
            needed, places = np.unique(places, return_inverse=True)
            places = places.reshape(indices[span].shape).astype(np.int64, copy=False)
        if is_sparse:
            sides = table.entries(needed, run), queries.entries(span, run)
            kind = metric.sparse_kind
            record, width, rows = _sparse_members(*sides, kind, places.shape[2], workers)
        else:
            rows = table.values
            if not is_in_place:
                rows = metric.prepare(table.block(needed, run), workers, queries=False)
            asked = metric.prepare(queries.block(span, run), workers, queries=True)
            scale = metric.norm.scale if metric.norm.weighted else np.empty(0)
            width = metric.prepared_width
            record = DenseMembers(as_rows(rows), as_rows(asked), scale, scratch(workers, width))
        yield MemberBlock(span, record, places, width, rows)
