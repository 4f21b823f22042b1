"""Encoding many rows, laid out as the tiles read them. tiles.py describes the layout."""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import BYTES, DOUBLES, Rows, as_reals, item_sizes, load_cells, prefetch
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import ArrayField, BoolField, IntField, as_int64, inline
from fastproto._jit.ir import F32, F64, I8, I16, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import CACHE_LINE, aligned_zeros, scratch
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import LANES
from fastproto._jit.tuning import rows_per_task
from fastproto._search.quantize.encoding import Encoding
from fastproto._search.quantize.matrix import BLOCK_STEPS
from fastproto._search.quantize.quantizer import Quantizer, float_code, integer_code

_PREFETCH_AHEAD = 3
_COPIED_CELLS_PER_TASK = 2**17
# The share of the longest code that a shrunk one aims for. Shrinking adds to its residual, so the
# first try leaves room only for rounding.
_FIRST_AIM, _LATER_AIM = 0.997, 0.99
# How a code goes into a panel: word by word, in 16-bit halves, with each half written twice, or in
# the blocks that the matrix unit takes.
_WORDS, _HALVES, _DOUBLED_HALVES, _BLOCKS = range(4)
_OWN_ORDER = np.empty(0, np.int32)


class Packed(NamedTuple):
    panels: Array  # int32 (panels, 1 + steps, words), in packed order
    error_scales: Array  # float64 (rows,), in the rows' own order; inf where a row has no code


class _PackWork(NamedTuple):
    quantizer: Quantizer
    rows: Rows
    order: ArrayField  # int32: the row at each position, or _OWN_ORDER
    is_query: BoolField
    layout: IntField
    lanes: IntField  # the rows in a panel
    step: IntField  # the rows in a task, which are whole panels
    prefix_width: IntField  # 0 if codes have no prefixes
    rest_step: (
        IntField  # The step that holds the second bias. Without prefixes it is past the last.
    )
    codes: ArrayField  # scratch (workers, 1 + steps)


@emitted()
def _place_code(
    e: Emitter, work: _PackWork, words: Pointer, prefix_bias: Value, panel: Pointer, lane: Value
) -> None:
    """Copy a row's bias and cells into its lane of a panel.

    A prefix gets the bias that it has as a code of its own, and the rest gets what remains.
    """
    n_steps = panel.shape[0]
    rest_step = work.rest_step

    def put(layout: int, step: Value | int, value: Value) -> None:
        if layout == _DOUBLED_HALVES:
            value = value.to(I32, unsigned=True) * 0x10001
        panel.row(step).view(value.element).store(lane, value)

    for layout in e.cases(work.layout, (_WORDS, _HALVES, _DOUBLED_HALVES, _BLOCKS)):
        if layout == _BLOCKS:
            panel.store(lane, words.load())
            for step in e.loop(1, n_steps, BLOCK_STEPS):
                panel.row(step).store(lane * BLOCK_STEPS, words.load(step, BLOCK_STEPS))
            continue
        cells = words if layout == _WORDS else words.view(I16) + 1
        for at in e.loop(0, n_steps - (rest_step < n_steps).bitmask()):
            put(layout, at + (at >= rest_step).bitmask(), cells.load(at))
        with e.when(rest_step < n_steps):
            own_bias = prefix_bias if layout == _WORDS else (prefix_bias >> 16).to(I16)
            put(layout, 0, own_bias)
            put(layout, rest_step, cells.load(0) - own_bias)


@inline
def _row_at(rows: Rows, order: Array, position: int) -> int:
    """The row at this position. A later one starts on its way from memory."""
    ahead = min(position + _PREFETCH_AHEAD, (len(order) or len(rows.raw)) - 1)
    prefetch(rows.raw, as_int64(order[ahead]) if len(order) else ahead)
    return as_int64(order[position]) if len(order) else position


@Kernel
def _pack_rows(task: int, worker: int, work: _PackWork, out: Packed) -> None:
    quantizer, rows, order, is_query = work.quantizer, work.rows, work.order, work.is_query
    words = work.codes[worker]
    panel = task * work.step // work.lanes
    lane = 0
    for position in task_rows(task, work.step, len(order) or len(rows.raw)):
        row = _row_at(rows, order, position)
        prefix_bias = words[0]
        if quantizer.cell_bits == 32:
            error_scale = float_code(quantizer, rows, row, is_query, words)
        else:
            shrink = 1.0
            width = work.prefix_width or rows.width
            while True:  # Each use of `integer_code` is compiled anew, so one serves all its turns.
                columns = Rows(rows.raw, rows.itemsize, width)
                length, error_scale = integer_code(quantizer, columns, row, is_query, shrink, words)
                if width < rows.width:
                    prefix_bias = words[0]
                    width = rows.width
                elif length <= quantizer.longest or error_scale == math.inf:
                    break
                # A code that is too long for the tile's sums is shrunk until it fits.
                elif shrink == 1.0:
                    shrink = _FIRST_AIM * quantizer.longest / length
                else:
                    shrink *= _LATER_AIM * quantizer.longest / (length + error_scale)
        out.error_scales[row] = error_scale
        if error_scale < math.inf:
            _place_code(work, words, prefix_bias, out.panels[panel], lane)
        panel, lane = (panel + 1, 0) if lane + 1 == work.lanes else (panel, lane + 1)


def encoding_seconds(width: int) -> float:
    """The estimated time to give one row a float32 code."""
    return COSTS.encode_row + width * COSTS.encode_cell


def pack(
    encoding: Encoding,
    rows: Rows,
    lanes: int,
    workers: int,
    order: Array | None = None,
    *,
    queries: bool = False,
    pad_words_to: int = 1,
) -> Packed:
    """Panels of `lanes` rows each, taken in `order`, which may leave some out."""
    operation = encoding.operation
    count = len(rows.raw if order is None else order)
    n_steps = round_up(1 + operation.steps(rows.width) + bool(encoding.prefix_width), pad_words_to)
    layout = _WORDS if not operation.is_narrow else _DOUBLED_HALVES if queries else _HALVES
    layout = _BLOCKS if operation.is_matrix and queries else layout
    shape = (ceil_div(count, lanes), n_steps, lanes // 2 if layout == _HALVES else lanes)
    out = Packed(aligned_zeros(shape, np.int32), np.empty(len(rows.raw)))
    work = _PackWork(
        quantizer=encoding.quantizer,
        rows=rows,
        order=_OWN_ORDER if order is None else order,
        is_query=queries,
        layout=layout,
        lanes=lanes,
        step=rows_per_task(count, encoding_seconds(rows.width), workers, lanes),
        prefix_width=encoding.prefix_width,
        rest_step=encoding.rest_step or n_steps,
        codes=scratch(workers, n_steps, np.int32),
    )
    _pack_rows(ceil_div(count, work.step), workers, work, out)
    return out


@emitted(types.boolean)
def _store_as_bytes(e: Emitter, rows: Rows, index: Value, out: Pointer) -> Value:
    """Copy a row as bytes. Returns False unless every cell is a whole number up to 255."""
    are_bytes = {lanes: Variable(e.constant(1, lanes=lanes) > 0) for lanes in (LANES, 1)}
    for itemsize in e.cases(rows.itemsize, item_sizes(rows)):
        if itemsize == BYTES:
            for at, lanes in e.spans(rows.width, (CACHE_LINE, 4, 1)):
                out.store(at, load_cells(itemsize, rows.raw.row(index), at, lanes))
            continue
        for at, lanes in e.spans(rows.width, tuple(are_bytes)):
            cells = load_cells(itemsize, rows.raw.row(index), at, lanes)
            cells = as_reals(cells, F64 if itemsize == DOUBLES else F32)
            whole = cells.max(0.0).min(255.0).to(I32)
            are_bytes[lanes].value = are_bytes[lanes].value & whole.to(cells.element).equals(cells)
            out.store(at, whole.to(I8))
    return are_bytes[1].value & ~(~are_bytes[LANES].value).any()


@Kernel
def _copy_as_bytes(
    task: int, worker: int, rows: Rows, order: Array, step: int, out: Array, failed: Array
) -> None:
    for position in task_rows(task, step, len(out)):
        cells = out[position, 4:]  # After the bias's word.
        if failed[0] or not _store_as_bytes(rows, _row_at(rows, order, position), cells):
            failed[0] = True
            return


def pack_bytes(encoding: Encoding, rows: Rows, workers: int, order: Array | None = None) -> Packed:
    """Byte codes, one row after another and each padded to whole vectors, for `byte_squares`."""
    if not encoding.quantizer.centre.any() and (encoding.quantizer.gain == 1).all():
        # Rows that hold bytes, in any type, are their own codes.
        count = len(rows.raw)
        step = _COPIED_CELLS_PER_TASK // rows.width + 1
        codes = aligned_zeros((count, round_up(1 + ceil_div(rows.width, 4), LANES), 1), np.int32)
        cells = codes[:, :, 0].view(np.uint8)
        failed = np.zeros(1, bool)
        positions = _OWN_ORDER if order is None else order
        _copy_as_bytes(ceil_div(count, step), workers, rows, positions, step, cells, failed)
        if not failed[0]:
            return Packed(codes, np.zeros(count))
    return pack(encoding, rows, 1, workers, order, pad_words_to=LANES)
