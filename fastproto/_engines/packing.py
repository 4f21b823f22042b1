"""Rows to codes, laid out as the tiles read them."""

import math

import numpy as np

from fastproto._jit.compiling import as_int64
from fastproto._jit.memory import Array, aligned_zeros, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import LANES
from fastproto._jit.tuning import rows_per_task
from fastproto._kernels import operations as ops
from fastproto._kernels.codes import Coding, float_code, integer_code, place_code
from fastproto._kernels.operations import SHORT_PRODUCTS
from fastproto._kernels.rows import Rows, prefetch_row

SECONDS_PER_ROW, SECONDS_PER_CELL = 2.5e-8, 1e-9
_CELLS_IN_A_STEP = {ops.SHORT_PRODUCTS: 2, ops.BYTE_PRODUCTS: 4, ops.NARROW_PRODUCTS: 2}


def steps_of(operation: int, width: int) -> int:
    return ceil_div(width, _CELLS_IN_A_STEP.get(operation, 1))


@Kernel
def _pack(
    task: int,
    worker: int,
    coding: Coding,
    rows: Rows,
    order: Array,
    is_query: bool,
    lanes: int,
    step: int,
    codes: Array,
    panels: Array,
    sizes: Array,
) -> None:
    words, panel, lane = codes[worker], task * step // lanes, 0
    for at in range(task * step, min((task + 1) * step, len(order))):
        row = as_int64(order[at])
        prefetch_row(rows, as_int64(order[min(at + 3, len(order) - 1)]))
        if coding.operation < SHORT_PRODUCTS:
            size = float_code(coding, rows, row, is_query, words)
        else:
            shrink = 1.0
            while True:  # A code that is too long for the tile's sums is drawn in until it fits.
                length, size = integer_code(coding, rows, row, is_query, shrink, words)
                if length <= coding.limit or size == math.inf:
                    break
                shrink *= 0.99 * coding.limit / (length + size)
        sizes[row] = size
        if size < math.inf:
            place_code(coding.operation, is_query, words, panels[panel], lane)
        panel, lane = (panel + 1, 0) if lane + 1 == lanes else (panel, lane + 1)


def pack(
    coding: Coding,
    rows: Rows,
    lanes: int,
    workers: int,
    order: Array | None = None,
    *,
    queries: bool = False,
    multiple: int = 1,
) -> tuple[Array, Array]:
    """Panels of `lanes` rows each, taken in `order`, and every row's size, in the rows' order.

    The steps are padded to a `multiple`.
    """
    count, steps = len(rows.raw), round_up(steps_of(coding.operation, rows.width), multiple)
    words = lanes // 2 if coding.operation in ops.NARROW_OPERATIONS and not queries else lanes
    panels = aligned_zeros((ceil_div(count, lanes), 1 + steps, words), np.int32)
    sizes = np.empty(count)
    order = np.arange(count, dtype=np.int32) if order is None else order
    step = rows_per_task(count, SECONDS_PER_ROW + rows.width * SECONDS_PER_CELL, workers, lanes)
    arguments = order, queries, lanes, step, scratch(workers, 1 + steps, np.int32), panels, sizes
    _pack(ceil_div(count, step), workers, coding, rows, *arguments)
    return panels, sizes


@Kernel
def _copy_rows(task: int, worker: int, rows: Rows, order: Array, step: int, out: Array) -> None:
    for at in range(task * step, min((task + 1) * step, len(order))):
        row, code = rows.raw[order[at]], out[at, 4:]
        for column in range(rows.width):
            code[column] = row[column]


def pack_bytes(
    coding: Coding, rows: Rows, workers: int, order: Array | None = None
) -> tuple[Array, Array]:
    """Codes one row after another, for `byte_squares`. Rows that are their own codes are copied."""
    if rows.itemsize > 1 or coding.centre.any() or (coding.gain != 1).any():
        return pack(coding, rows, 1, workers, order, multiple=LANES)
    count, step = len(rows.raw), 2**17 // rows.width + 1
    codes = aligned_zeros((count, 1 + round_up(ceil_div(rows.width, 4), LANES), 1), np.int32)
    order = np.arange(count, dtype=np.int32) if order is None else order
    _copy_rows(ceil_div(count, step), workers, rows, order, step, codes[:, :, 0].view(np.uint8))
    return codes, np.zeros(count)
