"""The box and the ball that hold some rows, found in one pass."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, RowTotal, as_rows, read
from fastproto._data.table import split_rows
from fastproto._dense.norms import PLAIN, SQUARES, Norm
from fastproto._jit.ir import Emitter, Pointer, Value, emitted
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel, task_rows


class _RangeWork(NamedTuple):
    rows: Rows
    norm: Norm
    centre: Any
    step: Any  # the rows in a task
    lows: Any  # (workers, width): each worker's least values so far
    highs: Any  # the greatest, and after them the greatest of `_widen`'s results


@emitted(types.float64)
def _widen(e: Emitter, work: _RangeWork, index: Value, low: Pointer, high: Pointer) -> Value:
    """Take a row into the box. Return its summed squared or absolute offsets from the centre."""
    total = RowTotal(e)
    for squares in e.cases(work.norm.kind.equals(SQUARES), (True, False)):
        for at, lanes in e.spans(work.rows.width, ROW_WIDTHS):
            cells = read(e, work.rows, index, at, lanes)
            # LLVM would turn `min` into a masked store, which is very slow on AMD.
            low.store(at, cells.overloaded("llvm.minnum", low.load(at, lanes)))
            high.store(at, cells.overloaded("llvm.maxnum", high.load(at, lanes)))
            offset = (cells - work.centre.load(at, lanes)) * work.norm.scale.load(at, lanes)
            total.add(offset * offset if squares else abs(offset))
    return total.result()


@Kernel
def _find_ranges(task: int, worker: int, work: _RangeWork) -> None:
    low, high = work.lows[worker], work.highs[worker]
    greatest = high[work.rows.width]
    for index in task_rows(task, work.step, len(work.rows.raw)):
        greatest = max(greatest, _widen(work, index, low, high))
    high[work.rows.width] = greatest


def ranges_and_radius(
    block: Array, norm: Norm, centre: Array, workers: int
) -> tuple[Array, Array, float]:
    """Each column's least and greatest value, and the greatest length of `row - centre`.

    Lengths are Euclidean if the norm is, and otherwise Manhattan, with the norm's scale.
    """
    width = block.shape[1]
    n_tasks, step = split_rows(block, workers, passes=3)
    lows, highs = scratch(workers, width) + np.inf, scratch(workers, width) - np.inf
    _find_ranges(n_tasks, workers, _RangeWork(as_rows(block), norm, centre, step, lows, highs))
    greatest = highs.max(axis=0)
    radius = float(greatest[width]) ** (0.5 if norm.kind == SQUARES else 1)
    return lows.min(axis=0)[:width], greatest[:width], radius


def column_ranges(block: Array, workers: int) -> tuple[Array, Array]:
    """Each column's least and greatest value."""
    zeros = np.zeros(block.shape[1])
    return ranges_and_radius(block, Norm(SQUARES, 2.0, PLAIN, zeros, True), zeros, workers)[:2]
