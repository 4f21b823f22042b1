"""Sorting each block of rows by class, many blocks at a time so that threads can share them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import TUNING


class Segments(NamedTuple):
    """A block's rows, sorted into a segment for each class that it holds."""

    order: Any  # the rows of positive weight, by class
    starts: Any  # where each segment starts in `order`, and where the last ends
    class_numbers: Any  # of each segment
    weights: Any  # of each row of the block


class _SortWork(NamedTuple):
    class_numbers: Any  # int32, of the rows of all the blocks
    weights: Any  # likewise; empty if all are 1
    places: Any  # scratch (workers, classes), which is all zeros between tasks
    # These have a row for each block.
    orders: Any
    starts: Any
    segment_classes: Any
    n_segments: Any


@Kernel
def _sort_block(block: int, worker: int, work: _SortWork) -> None:
    order, starts, places = work.orders[block], work.starts[block], work.places[worker]
    first, weights, n_segments = block * len(order), work.weights, 0
    numbers = work.class_numbers[first : first + len(order)]
    for row in range(len(numbers)):
        places[numbers[row]] += len(weights) == 0 or weights[first + row] > 0
    starts[0] = 0
    for number in range(len(places)):
        if places[number]:
            starts[n_segments + 1] = starts[n_segments] + places[number]
            places[number], work.segment_classes[block, n_segments] = starts[n_segments], number
            n_segments += 1
    for row in range(len(numbers)):
        if len(weights) == 0 or weights[first + row] > 0:
            order[places[numbers[row]]] = row
            places[numbers[row]] += 1
    for segment in range(n_segments):
        places[work.segment_classes[block, segment]] = 0
    work.n_segments[block] = n_segments


def sorted_blocks(
    class_numbers: Array, n_classes: int, weights: Array | None, block_rows: int, workers: int
) -> Iterator[Segments]:
    """For each block of so many rows. Each is good only until the next is taken."""
    n_blocks = ceil_div(len(class_numbers), block_rows)
    n_blocks = min(n_blocks, TUNING.stream_bytes // (24 * block_rows) + 1)
    places, ones = scratch(workers, n_classes, np.int64), np.ones(block_rows)
    orders = np.empty((n_blocks, block_rows), np.int64)
    starts, classes = np.empty((2, n_blocks, min(block_rows, n_classes) + 1), np.int64)
    for first in range(0, len(class_numbers), step := n_blocks * block_rows):
        numbers = class_numbers[first : first + step].astype(np.int32)
        own = np.array(() if weights is None else weights[first : first + step], np.float64)
        counts = np.empty(ceil_div(len(numbers), block_rows), np.int64)
        work = _SortWork(numbers, own, places, orders, starts, classes, counts)
        _sort_block(len(counts), workers, work)
        for block, count in enumerate(counts.tolist()):
            yield Segments(
                orders[block, : starts[block, count]],
                starts[block, : count + 1],
                classes[block, :count],
                ones if weights is None else own[block * block_rows :],
            )
