"""Inverted lists: for each column, the rows that have it, in order, with their values.

A column's list is in a *slot*. That is the column's own number, unless the columns far outnumber
the entries. Then a hash table gives the slots, so that nothing grows with the width.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.entries import Entries, EntryRows
from fastproto._dense.distances import store_columns
from fastproto._jit import COSTS, TUNING, Array
from fastproto._jit.compiling import ArrayField, as_int64, inline
from fastproto._jit.ir import F64, Emitter, Pointer, Value, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task
from fastproto._sparse.overlap import distance_with, term

_FREE = -1
_MULTIPLIER = -0x61C8864680B583EB  # 2^64 over the golden ratio, which spreads every bit upwards.
_FIRST_TABLE_SLOTS, _TABLE_GROWTH = 2**16, 4
_SLOTS_PER_ENTRY = 2  # With more columns than this, most slots would be empty.
_PREFETCH_AHEAD = 16


class Lists(NamedTuple):
    table: ArrayField  # int64 (slots,): each slot's column, or _FREE; empty if slots are columns
    starts: ArrayField  # int64 (slots + 1,): where each list starts among the postings
    postings: ArrayField  # int32 (entries, 3): a row, then the two halves of its float64 value


@emitted(types.float64)
def posted_value(e: Emitter, postings: Pointer, at: Value) -> Value:
    return (postings.row(at) + 1).view(F64).load()


@emitted()
def _post(e: Emitter, postings: Pointer, at: Value, row: Value, value: Value) -> None:
    postings.row(at).store(0, row.to(postings.element))
    (postings.row(at) + 1).view(F64).store(0, value)


@emitted()
def prefetch_cell(e: Emitter, array: Pointer, at: Value) -> None:
    (array + at).prefetch()


@inline
def _home_slot(table: Array, column: int) -> int:
    return column * _MULTIPLIER >> 32 & len(table) - 1


@inline
def slot_of(table: Array, column: int) -> int:
    """A column's slot. A column that no row has gets the slot of an empty list."""
    if not len(table):
        return column
    slot = _home_slot(table, column)
    while table[slot] != column and table[slot] != _FREE:
        slot = slot + 1 & len(table) - 1
    return slot


@Kernel
def _fill_table(
    task: int, worker: int, columns: Array, table: Array, slots: Array, is_full: Array
) -> None:
    n_used = 0
    for at in range(len(columns)):
        upcoming = as_int64(columns[min(at + _PREFETCH_AHEAD, len(columns) - 1)])
        prefetch_cell(table, _home_slot(table, upcoming))
        slots[at] = slot = slot_of(table, as_int64(columns[at]))
        n_used += table[slot] == _FREE
        table[slot] = columns[at]
        if 2 * n_used > len(table):
            is_full[0] = True
            return


def _slots_for(rows: Entries) -> tuple[Array, Array]:
    """The hash table, and each entry's slot."""
    columns = rows.columns
    if rows.width <= _SLOTS_PER_ENTRY * len(columns):
        return np.empty(0, np.int64), columns
    slots = np.empty_like(columns)
    ample = 2 << len(columns).bit_length()
    size = min(ample, _FIRST_TABLE_SLOTS)
    while True:
        table = np.full(size, _FREE, np.int64)
        is_full = np.zeros(1, bool)
        _fill_table(1, 1, columns, table, slots, is_full)
        if not is_full[0]:
            return table, slots
        size = min(ample, _TABLE_GROWTH * size)


class _Inversion(NamedTuple):
    rows: EntryRows
    slots: Array  # of each entry
    first_rows: Array  # of each task, and where the last ends
    # int32 (tasks, slots): each task's entries in each list, and later its next place within it.
    counts: Array
    lists: Lists


@Kernel
def _count_entries(task: int, worker: int, work: _Inversion) -> None:
    counts = work.counts[task]
    spans = work.rows.raw
    for row in range(work.first_rows[task], work.first_rows[task + 1]):
        for slot in work.slots[spans[row, 0] : spans[row, 1]]:
            counts[np.uint64(slot)] += 1


@Kernel
def _place_lists(task: int, worker: int, work: _Inversion) -> None:
    counts = work.counts
    starts = work.lists.starts
    starts[0] = 0
    for slot in range(counts.shape[1]):
        length = 0
        for earlier in range(len(counts)):
            counts[earlier, slot], length = length, length + counts[earlier, slot]
        starts[slot + 1] = starts[slot] + length


@Kernel
def _post_entries(task: int, worker: int, work: _Inversion) -> None:
    """Write the postings. Each needs a slot's counts first, so both are prefetched."""
    places = work.counts[task]
    (_, starts, postings) = work.lists
    slots = work.slots
    spans = work.rows.raw
    last = len(work.slots) - 1
    for row in range(work.first_rows[task], work.first_rows[task + 1]):
        for at in range(spans[row, 0], spans[row, 1]):
            far = as_int64(slots[np.uint64(min(at + 2 * _PREFETCH_AHEAD, last))])
            near = np.uint64(slots[np.uint64(min(at + _PREFETCH_AHEAD, last))])
            prefetch_cell(places, far)
            prefetch_cell(starts, far)
            prefetch_cell(postings, 3 * (starts[near] + places[near]))
            slot = np.uint64(slots[np.uint64(at)])
            _post(postings, starts[slot] + places[slot], row, work.rows.values[np.uint64(at)])
            places[slot] += 1


def invert(rows: Entries, workers: int) -> Lists:
    (table, slots) = _slots_for(rows)
    n_entries = len(rows.values)
    n_slots = len(table) or rows.width
    lists = Lists(table, np.empty(n_slots + 1, np.int64), np.empty((n_entries, 3), np.int32))
    # Each task has counts of its own, which must not outweigh its entries.
    worth_threads = int(n_entries * COSTS.inverted_entry / TUNING.task_seconds)
    n_tasks = max(1, min(workers, worth_threads, 2 * n_entries // n_slots))
    first_rows = np.searchsorted(rows.starts, np.arange(n_tasks + 1) * n_entries // n_tasks)
    counts = np.zeros((n_tasks, n_slots), np.int32)
    work = _Inversion(rows.record, slots, first_rows.astype(np.int64), counts, lists)
    _count_entries(n_tasks, workers, work)
    _place_lists(1, 1, work)
    _post_entries(n_tasks, workers, work)
    return lists


class _MatrixWork(NamedTuple):
    kind: int
    queries: EntryRows
    prototypes: EntryRows
    lists: Lists


@Kernel
def _fill_rows(task: int, worker: int, work: _MatrixWork, step: int, out: Array) -> None:
    kind, queries, prototypes, (table, starts, postings) = work
    for query in task_rows(task, step, len(out)):
        overlaps = out[query]
        for row in range(len(overlaps)):
            overlaps[row] = 0.0
        for entry in range(queries.raw[query, 0], queries.raw[query, 1]):
            slot = slot_of(table, as_int64(queries.columns[entry]))
            x = queries.values[entry]
            for at in range(starts[slot], starts[slot + 1]):
                position = np.uint64(postings[np.uint64(at), 0])
                overlaps[position] += term(kind, x, posted_value(postings, at))
        for row in range(len(overlaps)):
            overlaps[row] = distance_with(kind, queries, query, prototypes, row, overlaps[row])


class OverlapMatrix:
    """A `DistanceMatrix` for prepared entries. It has the bits that a search reports."""

    def __init__(self, kind: int, prototypes: Entries) -> None:
        self._kind = kind
        self._prototypes = prototypes.record
        self._lists = invert(prototypes, 1)
        # A query that is like the prototypes shares this many columns with each.
        shared = float(np.square(np.diff(self._lists.starts) / len(prototypes)).sum())
        self.seconds_per_distance = COSTS.distance / 2 + shared * COSTS.posting

    def fill(self, queries: Any, out: Array, workers: int, first_column: int = 0) -> bool:
        shape = len(queries), len(self._prototypes.raw)
        is_in_place = out.shape == shape and out.dtype == np.float64
        distances = out if is_in_place else np.empty(shape)
        step = rows_per_task(shape[0], shape[1] * self.seconds_per_distance, workers)
        work = _MatrixWork(self._kind, queries.record, self._prototypes, self._lists)
        _fill_rows(ceil_div(shape[0], step), workers, work, step, distances)
        return is_in_place or store_columns(distances, out, first_column)
