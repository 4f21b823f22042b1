"""Encoding many rows, laid out as the tiles read them. tiles.py describes the layout."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, copy_bytes, prefetch
from fastproto._jit.compiling import as_int64
from fastproto._jit.costs import COSTS
from fastproto._jit.ir import I16, I32, Emitter, Pointer, Value, emitted
from fastproto._jit.memory import Array, aligned_zeros, scratch
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import LANES
from fastproto._jit.tuning import rows_per_task
from fastproto._search.codes.quantizer import Quantizer, float_code, integer_code
from fastproto._search.codes.screens import Screen

_PREFETCH_AHEAD = 3
_COPIED_CELLS_PER_TASK = 2**17
# How a code goes into a panel: word by word, in 16-bit halves, or with each half written twice.
_WORDS, _HALVES, _DOUBLED_HALVES = range(3)


class Packed(NamedTuple):
    panels: Array  # int32 (panels, 1 + steps, words), in packed order
    error_scales: Array  # float64 (rows,), in the rows' own order; inf where a row has no code


class _PackWork(NamedTuple):
    quantizer: Quantizer
    rows: Rows
    order: Any  # int32: the row at each position
    is_query: Any
    layout: Any
    lanes: Any  # the rows in a panel
    step: Any  # the rows in a task, which are whole panels
    head_width: Any  # 0 if codes have no heads
    rest_step: Any  # The step that holds the second bias. Without heads it is past the last.
    codes: Any  # scratch (workers, 1 + steps)


@emitted()
def _place_code(
    e: Emitter, work: _PackWork, words: Pointer, head_bias: Value, panel: Pointer, lane: Value
) -> None:
    """Copy a row's bias and cells into its lane of a panel.

    A head gets the bias that it has as a code of its own, and the rest gets what remains.
    """
    n_steps, rest_step = panel.shape[0], work.rest_step

    def put(layout: int, step: Value | int, value: Value) -> None:
        if layout == _DOUBLED_HALVES:
            value = value.to(I32, unsigned=True) * 0x10001
        panel.row(step).view(value.element).store(lane, value)

    for layout in e.cases(work.layout, (_WORDS, _HALVES, _DOUBLED_HALVES)):
        cells = words if layout == _WORDS else words.view(I16) + 1
        for at in e.loop(0, n_steps - (rest_step < n_steps).bitmask()):
            put(layout, at + (at >= rest_step).bitmask(), cells.load(at))
        with e.when(rest_step < n_steps):
            own_bias = head_bias if layout == _WORDS else (head_bias >> 16).to(I16)
            put(layout, 0, own_bias)
            put(layout, rest_step, cells.load(0) - own_bias)


@Kernel
def _pack_rows(task: int, worker: int, work: _PackWork, out: Packed) -> None:
    quantizer, rows, order, is_query = work.quantizer, work.rows, work.order, work.is_query
    words, panel, lane = work.codes[worker], task * work.step // work.lanes, 0
    for position in task_rows(task, work.step, len(order)):
        row = as_int64(order[position])
        prefetch(rows.raw, as_int64(order[min(position + _PREFETCH_AHEAD, len(order) - 1)]))
        head_bias = words[0]
        if quantizer.cell_bits == 32:
            error_scale = float_code(quantizer, rows, row, is_query, words)
        else:
            shrink, width = 1.0, work.head_width or rows.width
            while True:  # Each use of `integer_code` is compiled anew, so one serves all its turns.
                columns = Rows(rows.raw, rows.itemsize, width)
                length, error_scale = integer_code(quantizer, columns, row, is_query, shrink, words)
                if width < rows.width:
                    head_bias, width = words[0], rows.width
                elif length <= quantizer.longest or error_scale == math.inf:
                    break
                else:  # A code that is too long for the tile's sums is shrunk until it fits.
                    shrink *= 0.99 * quantizer.longest / (length + error_scale)
        out.error_scales[row] = error_scale
        if error_scale < math.inf:
            _place_code(work, words, head_bias, out.panels[panel], lane)
        panel, lane = (panel + 1, 0) if lane + 1 == work.lanes else (panel, lane + 1)


def encoding_seconds(width: int) -> float:
    """The estimated time to give one row a float32 code."""
    return COSTS.encode_row + width * COSTS.encode_cell


def pack(
    screen: Screen,
    rows: Rows,
    lanes: int,
    workers: int,
    order: Array | None = None,
    *,
    queries: bool = False,
    pad_words_to: int = 1,
) -> Packed:
    """Panels of `lanes` rows each, taken in `order`."""
    operation, count = screen.operation, len(rows.raw)
    n_steps = round_up(1 + operation.steps(rows.width) + bool(screen.head_width), pad_words_to)
    layout = _WORDS if not operation.is_narrow else _DOUBLED_HALVES if queries else _HALVES
    shape = (ceil_div(count, lanes), n_steps, lanes // 2 if layout == _HALVES else lanes)
    out = Packed(aligned_zeros(shape, np.int32), np.empty(count))
    work = _PackWork(
        quantizer=screen.quantizer,
        rows=rows,
        order=np.arange(count, dtype=np.int32) if order is None else order,
        is_query=queries,
        layout=layout,
        lanes=lanes,
        step=rows_per_task(count, encoding_seconds(rows.width), workers, lanes),
        head_width=screen.head_width,
        rest_step=screen.rest_step or n_steps,
        codes=scratch(workers, n_steps, np.int32),
    )
    _pack_rows(ceil_div(count, work.step), workers, work, out)
    return out


@Kernel
def _copy_bytes(task: int, worker: int, rows: Rows, order: Array, step: int, out: Array) -> None:
    for position in task_rows(task, step, len(order)):
        prefetch(rows.raw, as_int64(order[min(position + _PREFETCH_AHEAD, len(order) - 1)]))
        copy_bytes(rows.raw[order[position]], out[position, 4:])  # After the bias's word.


def pack_bytes(screen: Screen, rows: Rows, workers: int, order: Array | None = None) -> Packed:
    """Byte codes, one row after another and each padded to whole vectors, for `byte_squares`."""
    quantizer = screen.quantizer
    if rows.itemsize > 1 or quantizer.centre.any() or (quantizer.gain != 1).any():
        return pack(screen, rows, 1, workers, order, pad_words_to=LANES)
    # These rows are their own codes.
    count, step = len(rows.raw), _COPIED_CELLS_PER_TASK // rows.width + 1
    codes = aligned_zeros((count, round_up(1 + ceil_div(rows.width, 4), LANES), 1), np.int32)
    order = np.arange(count, dtype=np.int32) if order is None else order
    _copy_bytes(ceil_div(count, step), workers, rows, order, step, codes[:, :, 0].view(np.uint8))
    return Packed(codes, np.zeros(count))
