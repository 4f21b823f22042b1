"""A k-d order for rows, and the boxes over it.

Splits fall on powers of two, so the tree needs no pointers: leaf i is rows LEAF * i onwards, and
box i of a level covers boxes FAN * i onwards of the level below.
"""

import numpy as np

from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array, aligned_zeros, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task
from fastproto._kernels.boxes import FAN, LEAF, screen_node
from fastproto._kernels.exact import SQUARES
from fastproto._kernels.tiles import Tile
from fastproto._kernels.topk import select

_ROW = 0xFFFFFFFF
_SUBTREE_ROWS = 2**13  # A task finishes a subtree of this size while it is in cache.
_SAMPLED_ROWS = 16


@inline
def _widest(points: Array, keys: Array, extremes: Array) -> int:
    width = points.shape[1]
    stride = max(1, len(keys) // _SAMPLED_ROWS // (1 + 3 * (len(keys) > 4096)))
    low, high = extremes[:width], extremes[width:]
    for column in range(width):
        low[column], high[column] = np.inf, -np.inf
    for at in range(0, len(keys), stride):
        point = points[keys[at] & _ROW]
        for column in range(1, width):
            low[column] = min(low[column], point[column])
            high[column] = max(high[column], point[column])
    best = 1
    for column in range(2, width):
        best = column if high[column] - low[column] > high[best] - low[best] else best
    return best


@Kernel
def _split(
    task: int,
    worker: int,
    points: Array,
    bits: Array,
    keys: Array,
    span: int,
    last: int,
    spare: Array,
) -> None:
    """Halve one run of `span` rows again and again, down to runs of `last`."""
    first, stop = task * span, min((task + 1) * span, len(keys))
    while span > last:
        for start in range(first, stop - span // 2, span):
            run = keys[start : min(start + span, stop)]
            column = _widest(points, run, spare[worker])
            for at in range(len(run)):
                row = run[at] & _ROW
                value = np.int64(bits[row, column])
                run[at] = (
                    value ^ (value >> 63 & 0x7FFFFFFF)
                ) << 32 | row  # Orders as the floats do.
            select(run, span // 2)
        span //= 2


@Kernel
def _leaf_boxes(node: int, worker: int, points: Array, order: Array, boxes: Array) -> None:
    box = boxes[node]
    for at in range(node * FAN * LEAF, min((node + 1) * FAN * LEAF, len(order))):
        point, lane = points[order[at]], at // LEAF % FAN
        for column in range(len(box)):
            box[column, 0, lane] = min(box[column, 0, lane], point[column + 1])
            box[column, 1, lane] = max(box[column, 1, lane], point[column + 1])


@Kernel
def _homes(
    task: int,
    worker: int,
    tile: Tile,
    codes: Array,
    boxes: Array,
    levels: Array,
    step: int,
    spare: Array,
    out: Array,
) -> None:
    keys = spare[worker]
    for query in range(task * step, min((task + 1) * step, len(out))):
        at = 0
        for level in range(len(levels) - 1, -1, -1):
            screen_node(tile, codes[query], boxes[levels[level, 0] + at], 0, keys)
            best = 0
            for lane in range(1, min(FAN, levels[level, 1] - at * FAN)):
                best = lane if keys[lane] < keys[best] else best
            at = at * FAN + best
        out[query] = at


def _empty_nodes(count: int, width: int) -> Array:
    nodes = np.empty((ceil_div(count, FAN), width, 2, FAN), np.float32)
    nodes[:, :, 0], nodes[:, :, 1] = np.inf, -np.inf
    return nodes


class Partition:
    """Over packed float32 rows, int32 (n, 1 + d).

    `levels` runs upwards from the leaves' boxes, with each level's first node and its box count.
    """

    def __init__(self, codes: Array, workers: int) -> None:
        points, (count, width) = codes.view(np.float32), (len(codes), codes.shape[1] - 1)
        keys, span = np.arange(count), max(LEAF, 1 << (count - 1).bit_length())
        spare = scratch(workers, 2 * width + 2, np.float32)
        while span > LEAF:
            finishing = span <= _SUBTREE_ROWS and (count >= workers * span or span <= 2**10)
            last = LEAF if finishing else span // 2
            _split(ceil_div(count, span), workers, points, codes, keys, span, last, spare)
            span = last
        self.order = keys.astype(np.int32)
        counts, layers = [ceil_div(count, LEAF)], [_empty_nodes(ceil_div(count, LEAF), width)]
        _leaf_boxes(len(layers[0]), workers, points, self.order, layers[0])
        while len(below := layers[-1]) > 1:
            nodes, at = _empty_nodes(len(below), width), np.arange(len(below))
            nodes[at // FAN, :, 0, at % FAN] = below[:, :, 0].min(axis=2)
            nodes[at // FAN, :, 1, at % FAN] = below[:, :, 1].max(axis=2)
            counts.append(len(below))
            layers.append(nodes)
        starts = np.cumsum([0, *map(len, layers)])
        self.boxes = np.concatenate(
            layers, out=aligned_zeros((starts[-1], width, 2, FAN), np.float32)
        )
        self.levels = np.column_stack([starts[:-1], counts]).astype(np.int64)

    def grouped(self, codes: Array, furthest: bool, workers: int) -> tuple[Array, Array]:
        """An order for queries that keeps neighbours together, and each one's most likely row."""
        leaves, step = np.empty(len(codes), np.int32), rows_per_task(len(codes), 1e-7, workers)
        arguments = codes, self.boxes, self.levels, step, scratch(workers, FAN, np.int32), leaves
        _homes(ceil_div(len(codes), step), workers, Tile(SQUARES, 2.0, furthest, LEAF), *arguments)
        keys = np.sort(leaves.astype(np.int64) << 32 | np.arange(len(codes)))
        return keys.astype(np.int32), (keys >> 32) * LEAF
