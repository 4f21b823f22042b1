"""A k-d order for rows, and the boxes over it.

Splits fall on powers of two, so the tree needs no pointers: leaf i is the rows from LEAF * i, and
box i of a level covers the boxes from FAN * i of the level below.

Rows come as float32 codes, viewed as int32 (n, 1 + d). Their first word is not used.

The point of a box that is closest to the query is a float32 vector too, so a box's key obeys the
same bound as a row's.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._dense.norms import ABSOLUTE, LARGEST, POWER, SQUARES
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import BoolField, FloatField, IntField, inline
from fastproto._jit.ir import F32, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import aligned_zeros, scratch
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES
from fastproto._jit.tuning import rows_per_task
from fastproto._search.quantize.operations import add_difference
from fastproto._search.quantize.tiles import lowest_set_bit
from fastproto._search.selection import select

LEAF, FAN = 32, 16  # The rows in a leaf and the boxes in a node, each a power of two.


class BoxNorm(NamedTuple):
    """How float32 differences become a key."""

    kind: IntField
    p: FloatField
    furthest: BoolField


def _screen(
    e: Emitter,
    norm: BoxNorm,
    query: Pointer,
    difference: Callable[[Value, Value, int], Value],
    count: int,
    threshold: Value,
    keys: Pointer,
) -> Value:
    """Store `count` keys, from `difference(query's cell, word, first lane)`. Return their mask."""
    starts = range(0, count, LANES)
    totals = [Variable(e.constant(0.0, F32, LANES)) for _ in starts]
    for kind in e.cases(norm.kind, (SQUARES, ABSOLUTE, LARGEST, POWER)):
        for at in e.loop(1, query.shape[0]):
            x = query.view(F32).load(at).splat(LANES)
            for start, total in zip(starts, totals, strict=True):
                total.value = add_difference(kind, total.value, difference(x, at, start), norm.p)
    masks = []
    for start, total in zip(starts, totals, strict=True):
        vector = total.value.view(I32) ^ norm.furthest.to(I32)
        keys.store(start, vector)
        masks.append((vector <= threshold.to(I32)).bitmask() << start)
    return reduce(operator.or_, masks)


@emitted(types.int64)
def screen_leaf(
    e: Emitter, norm: BoxNorm, query: Pointer, leaf: Pointer, threshold: Value, keys: Pointer
) -> Value:
    """Store the keys of a (1 + d, LEAF) panel, and return the mask of those that pass."""

    def difference(x: Value, at: Value, start: int) -> Value:
        return leaf.row(at).view(F32).load(start, LANES) - x

    return _screen(e, norm, query, difference, LEAF, threshold, keys)


@emitted(types.int64)
def screen_node(
    e: Emitter, norm: BoxNorm, query: Pointer, node: Pointer, threshold: Value, keys: Pointer
) -> Value:
    """`screen_leaf` for (d, 2, FAN) lows and highs: the best key that each box could hold."""

    def difference(furthest: bool, x: Value, at: Value, start: int) -> Value:
        low, high = (node.row(at - 1).load(side * FAN + start, LANES) for side in (0, 1))
        return (high - x).max(x - low) if furthest else (low - x).max(x - high).max(0.0)

    mask = Variable(e.constant(0))
    for furthest in e.cases(norm.furthest, (False, True)):
        mask.value = _screen(e, norm, query, partial(difference, furthest), FAN, threshold, keys)
    return mask.value


@emitted(types.int64)
def best_lane(e: Emitter, keys: Pointer) -> Value:
    """The lane of the least of a leaf's keys."""
    vector = keys.load(0, LEAF)
    return lowest_set_bit(e, vector.equals(vector.fold(Value.min)).bitmask())


@emitted(types.int64)
def lanes_within(e: Emitter, keys: Pointer, threshold: Value) -> Value:
    """The mask of a leaf's keys that pass the threshold."""
    return (keys.load(0, LEAF) <= threshold).bitmask()


_ROW = 0xFFFFFFFF  # An entry of the order is `sort key << 32 | row`.
# A task finishes a subtree of up to this size while it is in cache, if there are enough for every
# thread. It always does so for a small one.
_SUBTREE_ROWS, _SMALL_SUBTREE_ROWS = 2**13, 2**10


class Boxes(NamedTuple):
    nodes: Array  # float32 (nodes, d, 2, FAN): the lows and highs of each node's boxes
    # int64, with an entry for each level, from the leaves' boxes up.
    first_nodes: Array
    box_counts: Array


@inline
def _widest_column(points: Array, entries: Array, extremes: Array) -> int:
    """The column in which a sample of these rows spreads furthest."""
    width = points.shape[1]
    n_sampled = 64 if len(entries) > 4096 else 16
    low, high = extremes[:width], extremes[width:]
    for column in range(width):
        low[column], high[column] = np.inf, -np.inf
    for at in range(0, len(entries), max(1, len(entries) // n_sampled)):
        point = points[entries[at] & _ROW]
        for column in range(1, width):
            low[column] = min(low[column], point[column])
            high[column] = max(high[column], point[column])
    best = 1
    for column in range(2, width):
        best = column if high[column] - low[column] > high[best] - low[best] else best
    return best


class _SplitWork(NamedTuple):
    points: Array  # float32
    bits: Array  # the same memory, as int32
    entries: Array
    extremes: Array  # scratch (workers, 2 * (1 + d))


@Kernel
def _split(task: int, worker: int, work: _SplitWork, size: int, last_size: int) -> None:
    """Halve one subtree of `size` rows at its median, again and again, down to `last_size`."""
    first, stop = task * size, min((task + 1) * size, len(work.entries))
    while size > last_size:
        for start in range(first, stop - size // 2, size):
            entries = work.entries[start : min(start + size, stop)]
            column = _widest_column(work.points, entries, work.extremes[worker])
            for at in range(len(entries)):
                row = entries[at] & _ROW
                bits = np.int64(work.bits[row, column])
                sort_key = bits ^ (bits >> 63 & 0x7FFFFFFF)  # Orders as the floats do.
                entries[at] = sort_key << 32 | row
            select(entries, size // 2)
        size //= 2


@inline
def _widen(boxes: Array, column: int, lane: int, low: float, high: float) -> None:
    boxes[column, 0, lane] = min(boxes[column, 0, lane], low)
    boxes[column, 1, lane] = max(boxes[column, 1, lane], high)


@Kernel
def _fit_boxes(
    node: int, worker: int, points: Array, order: Array, below: Array, nodes: Array
) -> None:
    """One node's boxes, around the nodes of the level below, or around leaves if that is empty."""
    boxes = nodes[node]
    for column in range(len(boxes)):
        for lane in range(FAN):
            boxes[column, 0, lane] = np.inf
            boxes[column, 1, lane] = -np.inf
    for position in task_rows(node, FAN * LEAF, 0 if len(below) else len(order)):
        point = points[order[position]]
        lane = position // LEAF % FAN
        for column in range(len(boxes)):
            _widen(boxes, column, lane, point[column + 1], point[column + 1])
    for child in task_rows(node, FAN, len(below)):
        for column in range(len(boxes)):
            for at in range(FAN):
                low, high = below[child, column, 0, at], below[child, column, 1, at]
                _widen(boxes, column, child % FAN, low, high)


class _LocateWork(NamedTuple):
    norm: BoxNorm
    boxes: Boxes
    codes: Array
    step: int  # the queries in a task
    keys: Array  # scratch (workers, FAN)


@Kernel
def _locate(task: int, worker: int, work: _LocateWork, leaves: Array) -> None:
    """Find each query's most likely leaf, by going down the best box of every level."""
    keys = work.keys[worker]
    boxes = work.boxes
    for query in task_rows(task, work.step, len(leaves)):
        at = 0
        for level in range(len(boxes.first_nodes) - 1, -1, -1):
            node = boxes.nodes[boxes.first_nodes[level] + at]
            screen_node(work.norm, work.codes[query], node, 0, keys)
            best = 0
            for lane in range(1, min(FAN, boxes.box_counts[level] - at * FAN)):
                best = lane if keys[lane] < keys[best] else best
            at = at * FAN + best
        leaves[query] = at


def _kd_order(codes: Array, workers: int) -> Array:
    count = len(codes)
    extremes = scratch(workers, 2 * codes.shape[1], np.float32)
    work = _SplitWork(codes.view(np.float32), codes, np.arange(count, dtype=np.int64), extremes)
    size = max(LEAF, 1 << (count - 1).bit_length())
    while size > LEAF:
        is_enough = size <= _SUBTREE_ROWS and count >= workers * size
        last_size = LEAF if is_enough or size <= _SMALL_SUBTREE_ROWS else size // 2
        _split(ceil_div(count, size), workers, work, size, last_size)
        size = last_size
    return work.entries.astype(np.int32)


def _boxes_over(codes: Array, order: Array, workers: int) -> Boxes:
    box_counts = [ceil_div(len(codes), LEAF)]
    while box_counts[-1] > FAN:
        box_counts.append(ceil_div(box_counts[-1], FAN))
    starts = np.cumsum([0, *box_counts[1:], 1], dtype=np.int64)
    nodes = aligned_zeros((starts[-1], codes.shape[1] - 1, 2, FAN), np.float32)
    below = nodes[:0]
    for level in np.split(nodes, starts[1:-1]):
        _fit_boxes(len(level), workers, codes.view(np.float32), order, below, level)
        below = level
    return Boxes(nodes, starts[:-1], np.array(box_counts, np.int64))


class Partition:
    def __init__(self, codes: Array, workers: int) -> None:
        self.order = _kd_order(codes, workers)
        self.boxes = _boxes_over(codes, self.order, workers)

    def order_queries(self, codes: Array, furthest: bool, workers: int) -> tuple[Array, Array]:
        """An order that keeps like queries together and, in it, a likely neighbour's position."""
        count = len(codes)
        norm = BoxNorm(SQUARES, 2.0, furthest)
        leaves = np.empty(count, np.int32)
        step = rows_per_task(count, COSTS.locate_query, workers)
        work = _LocateWork(norm, self.boxes, codes, step, scratch(workers, FAN, np.int32))
        _locate(ceil_div(count, step), workers, work, leaves)
        entries = np.sort(leaves.astype(np.int64) << 32 | np.arange(count))
        return entries.astype(np.int32), (entries >> 32) * LEAF
