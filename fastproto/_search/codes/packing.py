"""Encoding many rows, laid out as the tiles read them. tiles.py describes the layout."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, prefetch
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
    codes: Any  # scratch (workers, 1 + steps)


@emitted()
def _place_code(e: Emitter, layout: Value, words: Pointer, panel: Pointer, lane: Value) -> None:
    """Copy a row's bias and cells into its lane of a panel."""
    stride, halves = panel.shape[1], words.view(I16) + 1
    for case in e.cases(layout, (_WORDS, _HALVES, _DOUBLED_HALVES)):
        for at in e.loop(0, panel.shape[0]):
            if case == _WORDS:
                panel.store(at * stride + lane, words.load(at))
            elif case == _HALVES:
                (panel + at * stride).view(I16).store(lane, halves.load(at))
            else:
                panel.store(at * stride + lane, halves.load(at).to(I32, unsigned=True) * 0x10001)


@Kernel
def _pack_rows(task: int, worker: int, work: _PackWork, out: Packed) -> None:
    quantizer, rows, order, is_query = work.quantizer, work.rows, work.order, work.is_query
    words, panel, lane = work.codes[worker], task * work.step // work.lanes, 0
    for position in task_rows(task, work.step, len(order)):
        row = as_int64(order[position])
        prefetch(rows.raw, as_int64(order[min(position + _PREFETCH_AHEAD, len(order) - 1)]))
        if quantizer.cell_bits == 32:
            error_scale = float_code(quantizer, rows, row, is_query, words)
        else:
            shrink = 1.0
            while True:  # A code that is too long for the tile's sums is shrunk until it fits.
                length, error_scale = integer_code(quantizer, rows, row, is_query, shrink, words)
                if length <= quantizer.longest or error_scale == math.inf:
                    break
                shrink *= 0.99 * quantizer.longest / (length + error_scale)
        out.error_scales[row] = error_scale
        if error_scale < math.inf:
            _place_code(work.layout, words, out.panels[panel], lane)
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
    pad_steps_to: int = 1,
) -> Packed:
    """Panels of `lanes` rows each, taken in `order`."""
    if screen.head_width:
        return _pack_in_two(screen, rows, lanes, workers, order, queries)
    operation, count = screen.operation, len(rows.raw)
    steps = round_up(operation.steps(rows.width), pad_steps_to)
    layout = _WORDS if not operation.is_narrow else _DOUBLED_HALVES if queries else _HALVES
    shape = (ceil_div(count, lanes), 1 + steps, lanes // 2 if layout == _HALVES else lanes)
    out = Packed(aligned_zeros(shape, np.int32), np.empty(count))
    work = _PackWork(
        quantizer=screen.quantizer,
        rows=rows,
        order=np.arange(count, dtype=np.int32) if order is None else order,
        is_query=queries,
        layout=layout,
        lanes=lanes,
        step=rows_per_task(count, encoding_seconds(rows.width), workers, lanes),
        codes=scratch(workers, 1 + steps, np.int32),
    )
    _pack_rows(ceil_div(count, work.step), workers, work, out)
    return out


def _pack_in_two(
    screen: Screen, rows: Rows, lanes: int, workers: int, order: Array | None, queries: bool
) -> Packed:
    """Each code's head and then its rest, as if they were the codes of two rows."""
    width, quantizer, plain = screen.head_width, screen.quantizer, screen._replace(head_width=0)
    head = pack(plain, rows._replace(width=width), lanes, workers, order, queries=queries)
    gain = np.where(np.arange(rows.width) < width, 0.0, quantizer.gain)
    without_head = plain._replace(quantizer=quantizer._replace(gain=gain))
    rest = pack(without_head, rows, lanes, workers, order, queries=queries)
    if queries and screen.operation.is_narrow:  # A sum takes its offset once, from the head.
        rest.panels[:, 0] ^= np.int32(-0x7FFF8000)
    (n_panels, n_steps, words), split = rest.panels.shape, head.panels.shape[1]
    panels = aligned_zeros((n_panels, n_steps + 1, words), np.int32)
    np.concatenate([head.panels, rest.panels[:, :1], rest.panels[:, split:]], axis=1, out=panels)
    return Packed(panels, np.hypot(head.error_scales, rest.error_scales))


@Kernel
def _copy_bytes(task: int, worker: int, rows: Rows, order: Array, step: int, out: Array) -> None:
    for position in task_rows(task, step, len(order)):
        row, cells = rows.raw[order[position]], out[position, 4:]  # After the bias's word.
        for column in range(rows.width):
            cells[column] = row[column]


def pack_bytes(screen: Screen, rows: Rows, workers: int, order: Array | None = None) -> Packed:
    """Byte codes, one row after another and each padded to whole vectors, for `byte_squares`."""
    quantizer = screen.quantizer
    if rows.itemsize > 1 or quantizer.centre.any() or (quantizer.gain != 1).any():
        return pack(screen, rows, 1, workers, order, pad_steps_to=LANES)
    # These rows are their own codes.
    count, step = len(rows.raw), _COPIED_CELLS_PER_TASK // rows.width + 1
    codes = aligned_zeros((count, 1 + round_up(ceil_div(rows.width, 4), LANES), 1), np.int32)
    order = np.arange(count, dtype=np.int32) if order is None else order
    _copy_bytes(ceil_div(count, step), workers, rows, order, step, codes[:, :, 0].view(np.uint8))
    return Packed(codes, np.zeros(count))
