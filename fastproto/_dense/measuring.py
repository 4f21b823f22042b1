"""Taking each class's moments in one pass over a table."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import (
    ROW_WIDTHS,
    Rows,
    add_centred_row,
    as_rows,
    copy_row,
    prefetch,
    read,
)
from fastproto._data.table import LARGEST_VALUE, Table
from fastproto._dense.moments import DIAGONAL, FULL, MEANS, POOLED, Moments, refuse_infinite
from fastproto._dense.tiles import tile_sums
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.compiling import ArrayField
from fastproto._jit.ir import Emitter, Pointer, Value, emitted
from fastproto._jit.memory import aligned_zeros, refuse_oversized, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import DOUBLE_LANES, DOUBLE_PANEL, TILE_ROWS


class Segments(NamedTuple):
    """A block's rows, sorted into a segment for each class that it holds."""

    order: Array  # the rows of positive weight, by class
    starts: Array  # where each segment starts in `order`, and where the last ends
    class_numbers: Array  # of each segment
    weights: Array  # of each row of the block


class _SortWork(NamedTuple):
    class_numbers: Array  # int32, of the rows of all the blocks
    weights: Array  # likewise; empty if all are 1
    places: Array  # scratch (workers, classes), which is all zeros between tasks
    # These have a row for each block.
    orders: Array
    starts: Array
    segment_classes: Array
    n_segments: Array


@Kernel
def _sort_block(block: int, worker: int, work: _SortWork) -> None:
    order = work.orders[block]
    starts = work.starts[block]
    places = work.places[worker]
    first = block * len(order)
    weights = work.weights
    n_segments = 0
    numbers = work.class_numbers[first : first + len(order)]
    for row in range(len(numbers)):
        places[numbers[row]] += len(weights) == 0 or weights[first + row] > 0
    starts[0] = 0
    for number in range(len(places)):
        if places[number]:
            starts[n_segments + 1] = starts[n_segments] + places[number]
            places[number] = starts[n_segments]
            work.segment_classes[block, n_segments] = number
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
    """Yield each block's `Segments`, which are valid only until the next are taken."""
    n_blocks = ceil_div(len(class_numbers), block_rows)
    n_blocks = min(n_blocks, TUNING.stream_bytes // (24 * block_rows) + 1)
    places = scratch(workers, n_classes, np.int64)
    ones = np.ones(block_rows)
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


_GRAM_DEPTH = 64  # Rows that stay in cache while every tile of the scatter takes them.
_PREFETCH_AHEAD = 6
_CELLS_WORTH_THREADS = 2**15
_WIDEST_SPARSE_COVARIANCE = 2**14


class _Centring(NamedTuple):
    """One class's rows of the arrays below."""

    anchor: ArrayField
    shift: ArrayField
    low: ArrayField
    high: ArrayField


class _MomentWork(NamedTuple):
    moments: Moments  # Updated in place.
    detail: int
    shifts: Array  # scratch (workers, width): a segment's mean, less the class's anchor
    # Rows whose outer products add up to the new scatter. Segment s starts at `starts[s] + s`,
    # since each has one more row than it has members: the gap between the old mean and its own.
    centred: Array


@emitted()
def _centre_and_bound(
    e: Emitter, rows: Rows, index: Value, about: _Centring, factor: Value, out: Pointer
) -> None:
    """out = factor * (row - anchor - shift), and take the row into its class's lows and highs."""
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        cells = read(e, rows, index, at, lanes)
        # LLVM would turn `min` into a masked store, which is very slow on AMD.
        about.low.store(at, cells.overloaded("llvm.minnum", about.low.load(at, lanes)))
        about.high.store(at, cells.overloaded("llvm.maxnum", about.high.load(at, lanes)))
        out.store(at, (cells - about.anchor.load(at, lanes) - about.shift.load(at, lanes)) * factor)


@Kernel
def _add_segments(
    segment: int, worker: int, rows: Rows, segments: Segments, work: _MomentWork
) -> None:
    """Update one class's weight and total, and write the rows that its scatter needs."""
    moments, detail, centred = work.moments, work.detail, work.centred
    order = segments.order
    weights = segments.weights
    class_number = segments.class_numbers[segment]
    start, stop = segments.starts[segment], segments.starts[segment + 1]
    anchor = moments.anchors[class_number]
    total = moments.totals[class_number]
    shift = work.shifts[worker]
    before = moments.weights[class_number]
    added = 0.0
    if before == 0.0:
        copy_row(rows, order[start], anchor)
    for column in range(rows.width):
        shift[column] = 0.0
    for at in range(start, stop):
        prefetch(rows.raw, order[min(at + _PREFETCH_AHEAD, stop - 1)])
        added += weights[order[at]]
        add_centred_row(rows, order[at], anchor, weights[order[at]], shift)
    moments.weights[class_number] = before + added

    gap = centred[0 if detail == MEANS else stop + segment]
    factor = math.sqrt(before / (before + added) * added)
    for column in range(rows.width):
        earlier = total[column] / before if before else 0.0
        total[column] += shift[column]
        shift[column] /= added
        if detail != MEANS:
            gap[column] = factor * (shift[column] - earlier)
    if detail == MEANS:
        return

    about = _Centring(anchor, shift, moments.lows[class_number], moments.highs[class_number])
    for at in range(start, stop):
        factor = math.sqrt(weights[order[at]])
        _centre_and_bound(rows, order[at], about, factor, centred[at + segment])
    if detail == DIAGONAL:
        squares = moments.scatter[class_number, 0]
        for at in range(start + segment, stop + segment + 1):
            row = centred[at]
            for column in range(rows.width):
                squares[column] += row[column] * row[column]


@emitted(inline=False)
def _add_gram_tile(e: Emitter, rows: Pointer, top: Value, left: Value, out: Pointer) -> None:
    """Add to `out` the tile of rows' * rows whose corner is (top, left)."""
    sums = tile_sums(
        e,
        rows.shape[0],
        lambda row, at: rows.row(at).load(top + row),
        lambda at: rows.row(at) + left,
    )
    for row, vectors in enumerate(sums):
        for v, vector in enumerate(vectors):
            cells = out.row(top + row) + (left + v * DOUBLE_LANES)
            cells.store(0, cells.load(0, DOUBLE_LANES) + vector)


@Kernel
def _add_scatter(
    task: int, worker: int, segments: Segments, work: _MomentWork, tasks_per_segment: int
) -> None:
    """Add the centred rows' outer products to some rows of the scatter's lower triangle."""
    segment, share = divmod(task, tasks_per_segment)
    scatter = work.moments.scatter[segments.class_numbers[segment]]
    width = work.moments.totals.shape[1]
    stop = segments.starts[segment + 1] + segment + 1
    for first in range(segments.starts[segment] + segment, stop, _GRAM_DEPTH):
        rows = work.centred[first : min(first + _GRAM_DEPTH, stop)]
        for top in range(share * TILE_ROWS, width, tasks_per_segment * TILE_ROWS):
            for left in range(0, min(top + TILE_ROWS, width), DOUBLE_PANEL):
                _add_gram_tile(rows, top, left, scatter)


def measure(
    table: Table,
    run: Run,
    detail: int,
    class_numbers: Array | None = None,
    n_classes: int = 1,
    weights: Array | None = None,
) -> Moments:
    """The moments of each class or, without `class_numbers`, of all the rows as one class."""
    width = table.width
    is_square = detail in (FULL, POOLED)
    table.require_dense_rows()
    if is_square and table.is_sparse and width > _WIDEST_SPARSE_COVARIANCE:
        raise ValueError(
            f"{table.name} is sparse with {width:,} columns, but their covariance is dense, and is "
            f'taken for up to {_WIDEST_SPARSE_COVARIANCE:,}. Use covariance="diagonal", '
            "MEDClassifier or kNN, or reduce the columns first, as with TruncatedSVD."
        )
    padded = round_up(width, math.lcm(TILE_ROWS, DOUBLE_PANEL)) if is_square else width
    scatter_rows = padded if is_square else int(detail == DIAGONAL)
    shape = (1 if detail == POOLED else n_classes, scatter_rows, padded)
    refuse_oversized(shape, 24, 'Use fewer features or covariance="diagonal".')
    anchors, totals = np.zeros((2, n_classes, width))
    lows = np.full((n_classes, 0 if detail == MEANS else width), np.inf)
    scatter = aligned_zeros(shape, np.float64)
    moments = Moments(np.zeros(n_classes), anchors, totals, scatter, lows, -lows, detail == POOLED)
    least_rows = _GRAM_DEPTH if table.can_spare(2 * _GRAM_DEPTH) else 1
    block_rows = min(len(table), max(least_rows, TUNING.stream_bytes // (8 * padded)))
    centred_rows = 1 if detail == MEANS else block_rows + min(block_rows, n_classes)
    centred = aligned_zeros((centred_rows, padded), np.float64)
    work = _MomentWork(moments, detail, scratch(run.workers, width), centred)

    # A bad value shows in its class's anchor or total, unless its row has no weight.
    source = table.unchecked() if weights is None else table
    numbers = np.broadcast_to(0, len(table)) if class_numbers is None else class_numbers
    block_rows = min(block_rows, source.stream_rows)
    by_class = sorted_blocks(numbers, n_classes, weights, block_rows, run.workers)
    for (_, block), segments in zip(source.blocks(run, block_rows), by_class, strict=True):
        n_segments = len(segments.class_numbers)
        workers = run.workers if block.size > _CELLS_WORTH_THREADS else 1
        _add_segments(n_segments, workers, as_rows(block), segments, work)
        if detail == POOLED and n_segments:  # All the centred rows go to the one scatter.
            starts = np.array([0, len(segments.order) + n_segments - 1], segments.starts.dtype)
            only_class = np.zeros(1, segments.class_numbers.dtype)
            segments = segments._replace(starts=starts, class_numbers=only_class)
            n_segments = 1
        if is_square and n_segments:
            tasks_each = min(ceil_div(width, TILE_ROWS), ceil_div(4 * workers, n_segments))
            _add_scatter(n_segments * tasks_each, workers, segments, work, tasks_each)
    if not (np.abs([anchors, totals]) <= LARGEST_VALUE / 2).all():
        table.check(run)

    if detail == MEANS:
        moments = moments._replace(lows=None, highs=None)
    if is_square:
        lower = moments.scatter[:, :width, :width]
        scatter = np.where(np.tri(width, dtype=bool), lower, lower.transpose(0, 2, 1))
    else:
        scatter = moments.scatter.reshape(n_classes, scatter_rows * width)
    return refuse_infinite(moments._replace(scatter=np.ascontiguousarray(scatter)))
