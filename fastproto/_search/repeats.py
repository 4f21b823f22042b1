"""Leaving out the copies of a row that can never be among the best.

Identical rows are equally far from every query, and ties go to the lower id. So where k rows are
wanted, only the first k copies of any row matter, under any metric.

A filter may hide copies. It divides the rows into *visibility classes*, whose rows the same queries
see, and the first k copies are kept in each class. If no query is denied more than one class, at
most 2k of those are needed in all.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.entries import Entries
from fastproto._data.rows import raw_bytes
from fastproto._data.sampling import spread_indices
from fastproto._jit import COSTS, Array, Run
from fastproto._jit.compiling import Record, as_int64, inline, record_method
from fastproto._jit.ir import I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task
from fastproto._search.collectors.collector import Search
from fastproto._search.filters import RowFilter, Visibility
from fastproto._search.shards import Shards

_SAMPLED_ROWS, _FEWEST_SAMPLED_ROWS, _SAMPLED_BYTES = 2048, 256, 2**18
_MOST_BLOCK_ROWS = 2**21  # Copies are counted within blocks, so that the tables stay small.
_MOST_COPIED_BLOCK_BYTES = 2**26  # For rows that must be converted or gathered first.
_SLOTS_TRIED = 16
_UNCOUNTED = -1  # The copy number of a row that finds none of its slots free. It is always kept.
_MULTIPLIER = -0x61C8864680B583EB  # 2^64 over the golden ratio, which spreads every bit upwards.
_LANES = 8
_ONE_CLASS = np.empty(0, np.int32)
_FEWEST_QUERIES = 24  # Counting the copies takes about as long as searching for so many.
_LEAST_SURPLUS_SHARE = 0.02  # Even a few rows make a large tie, if they are all the same.


@emitted(types.int64)
def _hash_row(e: Emitter, raw: Pointer, index: Value) -> Value:
    row = raw.row(index)
    n_bytes = raw.shape[1]
    # Whole vectors first. Their lanes start apart, so that equal cells in two lanes do not cancel.
    lanes = Variable(e.lane_numbers(_LANES))
    for at in e.loop(0, n_bytes >> 5):
        mixed = (lanes.value ^ row.view(I32).load(at * _LANES, _LANES)) * -0x61C88647
        lanes.value = mixed ^ (mixed >> 15 & 0x1FFFF)
    total = Variable(e.constant(0))

    def take(value: Value) -> None:
        mixed = (total.value ^ value) * _MULTIPLIER
        total.value = mixed ^ (mixed >> 32 & 0xFFFFFFFF)

    with e.when(n_bytes >= 32):
        for lane in range(_LANES // 2):
            take(lanes.value.view(I64).pick([lane]))
    for at in e.loop((n_bytes & -32) >> 2, n_bytes >> 2):
        take(row.view(I32).load(at).to(I64))
    for at in e.loop(n_bytes & -4, n_bytes):
        take(row.load(at).to(I64))
    return total.value * _MULTIPLIER >> 1 & 2**63 - 1


@emitted(types.boolean)
def _are_same(e: Emitter, raw: Pointer, first: Value, second: Value) -> Value:
    same = Variable(e.constant(1) > 0)
    for at, lanes in e.spans(raw.shape[1], (32, 4, 1)):
        differences = raw.row(first).load(at, lanes) ^ raw.row(second).load(at, lanes)
        same.value = same.value & ~(~differences.equals(0)).any()
    return same.value


@record_method
def hash_of(contents: Any, row: int) -> int:
    """Never negative."""
    raise NotImplementedError


@record_method
def are_copies(contents: Any, first: int, second: int) -> bool:
    raise NotImplementedError


class _DenseContents(NamedTuple):
    raw: Array

    @inline
    def hash_of(self, row: int) -> int:
        return _hash_row(self.raw, row)

    @inline
    def are_copies(self, first: int, second: int) -> bool:
        return _are_same(self.raw, first, second)


class _SparseContents(NamedTuple):
    starts: Array
    columns: Array
    value_bits: Array  # int64

    @inline
    def hash_of(self, row: int) -> int:
        total = 0
        for at in range(self.starts[row], self.starts[row + 1]):
            mixed = (self.value_bits[at] >> 32 ^ self.value_bits[at]) * _MULTIPLIER
            mixed = (mixed >> 32 ^ mixed ^ self.columns[at]) * _MULTIPLIER
            total += mixed >> 32 ^ mixed
        return total * _MULTIPLIER >> 1 & 2**63 - 1

    @inline
    def are_copies(self, first: int, second: int) -> bool:
        start = self.starts[first]
        stop = self.starts[first + 1]
        other = self.starts[second]
        are_same = stop - start == self.starts[second + 1] - other
        for at in range((stop - start) * are_same):
            are_same &= self.columns[start + at] == self.columns[other + at]
            are_same &= self.value_bits[start + at] == self.value_bits[other + at]
        return are_same


def _contents(block: Array | Entries) -> _DenseContents | _SparseContents:
    if isinstance(block, Entries):
        return _SparseContents(block.starts, block.columns, block.values.view(np.int64))
    return _DenseContents(raw_bytes(block))


@Kernel
def _hash_rows(task: int, worker: int, contents: Any, step: int, hashes: Array) -> None:
    for row in task_rows(task, step, len(hashes)):
        hashes[row] = hash_of(contents, row)


class _Counting(NamedTuple):
    contents: Record
    hashes: Array
    order: Array  # the rows to count, by ascending id
    classes: Array  # int32: visibility classes, in which copies are counted apart. May be empty.
    # int32 (tasks, slots, 2). A slot has one more than a row's index, and its copies so far.
    tables: Array
    copy_numbers: Array  # int32, for each row: how many copies of it come earlier


@Kernel
def _count_copies(task: int, worker: int, work: _Counting) -> None:
    """Each task counts the rows of its own share of the hashes, in a table of its own."""
    table = work.tables[task]
    n_tasks = len(work.tables)
    hashes = work.hashes
    last_slot = len(table) - 1
    for row in work.order:
        own_class = as_int64(work.classes[row]) if len(work.classes) else 0
        mixed = (hashes[row] ^ own_class * _MULTIPLIER) & 2**63 - 1
        if (mixed >> 47) * n_tasks >> 16 != task:
            continue
        for attempt in range(_SLOTS_TRIED):
            slot = (mixed >> 20) + attempt & last_slot
            if table[slot, 0] == 0:
                table[slot, 0] = row + 1
            first = as_int64(table[slot, 0] - 1)
            if len(work.classes) and work.classes[first] != own_class:
                continue
            if hashes[first] == hashes[row] and are_copies(work.contents, first, row):
                work.copy_numbers[row] = table[slot, 1]
                table[slot, 1] += 1
                break


def _hashes_of(block: Array, workers: int) -> Array:
    hashes = np.empty(len(block), np.int64)
    step = rows_per_task(len(block), 4 * COSTS.read_byte * block.nbytes / len(block), workers)
    _hash_rows(ceil_div(len(block), step), workers, _contents(block), step, hashes)
    return hashes


def _surplus_share(shards: Shards, copies: int, n_queries: int, run: Run) -> float:
    """Estimate the share of the rows that have more than `copies` earlier copies."""
    affordable = _SAMPLED_ROWS if shards.is_reused else min(_SAMPLED_ROWS, n_queries // 4)
    count = max(_FEWEST_SAMPLED_ROWS, min(affordable, _SAMPLED_BYTES // shards.table.row_bytes))
    sample = shards.block(spread_indices(len(shards), count), run)
    counts = np.unique(_hashes_of(sample, 1), return_counts=True)[1]
    # A row that the sample has c times has about (c - 1) n / s other copies among all n.
    multiplicities = 1 + (counts - 1) * (len(shards) / len(sample))
    return float(counts @ np.maximum(0, 1 - copies / multiplicities)) / len(sample)


def _copy_numbers(block: Array, hashes: Array, workers: int, order: Array, classes: Array) -> Array:
    """For each row in `order`, how many copies of it come earlier there."""
    n_slots = 1 << (2 * len(order) // workers).bit_length()
    tables = np.zeros((workers, n_slots, 2), np.int32)
    numbers = np.full(len(block), _UNCOUNTED, np.int32)
    _count_copies(
        workers, workers, _Counting(_contents(block), hashes, order, classes, tables, numbers)
    )
    return numbers[order]


def _enough_for_each_query(
    count: Callable[[Array, Array], Array], order: Array, visibility: Visibility, copies: int
) -> Array:
    """The rows of `order` to keep, so that every query still sees `copies` copies of each row."""
    order = order[visibility.numbers[order] >= 0]
    in_class = count(order, visibility.numbers)
    if not visibility.hides_one_at_most:
        return order[in_class < copies]
    # Any number of uncounted rows may be in one class, so they cannot stand in for other copies.
    is_counted = (in_class != _UNCOUNTED) & (in_class < copies)
    counted = order[is_counted]
    overall = count(counted, _ONE_CLASS)
    # The most copies that one hidden class can hold, among the first 2 * copies.
    most_hidden = in_class[is_counted][overall < 2 * copies].max(initial=0) + 1
    return np.append(counted[overall < copies + most_hidden], order[in_class == _UNCOUNTED])


def _first_copies(shards: Shards, copies: int, row_filter: RowFilter, run: Run) -> Array | None:
    """Ascending table indices of the rows that could be wanted. None if the filter cannot say."""
    kept = []
    is_in_place = shards.table.is_native and shards.are_whole_table
    most_copied = _MOST_COPIED_BLOCK_BYTES // shards.table.row_bytes
    step = _MOST_BLOCK_ROWS if is_in_place else min(_MOST_BLOCK_ROWS, most_copied)
    for span in run.spans(len(shards), step):
        block = shards.block(span, run)
        indices = shards.indices_of(span)
        ids = shards.ids_of(indices)
        hashes = _hashes_of(block, run.workers)
        order = np.argsort(ids) if (ids[1:] < ids[:-1]).any() else np.arange(len(ids))
        order = order.astype(np.int64, copy=False)
        count = functools.partial(_copy_numbers, block, hashes, run.workers)
        if row_filter.max_excluded < math.inf:
            order = order[count(order, _ONE_CLASS) < copies]
        elif visibility := row_filter.visibility(ids):
            order = _enough_for_each_query(count, order, visibility, copies)
        else:
            return None
        kept.append(indices[np.sort(order, kind="stable")])
    return np.concatenate(kept)


def may_pay(shards: Shards, copies: float, n_queries: int, is_reused: bool) -> bool:
    """Whether the search is large enough to sample for repeated rows."""
    has_enough_rows = len(shards) >= max(2 * _FEWEST_SAMPLED_ROWS, 4 * copies)
    has_enough_rows &= shards.table.can_spare(_FEWEST_SAMPLED_ROWS)
    return has_enough_rows and (is_reused or n_queries >= _FEWEST_QUERIES)


def needed_rows(shards: Shards, copies: int, search: Search, run: Run) -> Array | None:
    """The table indices of each row's first `copies` copies. None if that is nearly every row."""
    if _surplus_share(shards, copies, len(search.queries), run) < _LEAST_SURPLUS_SHARE:
        return None
    rows = _first_copies(shards, copies, search.row_filter, run)
    is_worthwhile = rows is not None and 0 < len(rows) < (1 - _LEAST_SURPLUS_SHARE) * len(shards)
    return rows if is_worthwhile else None
