"""Float32 or 16-bit codes for rows, eight rows at a time. docs/proofs.md proves their bound.

Codes are laid out as tiles.py describes. Each range of prototypes has a centre of its own, so
nothing has to be known about the rows beforehand.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import (
    DOUBLES,
    ROW_WIDTHS,
    Rows,
    RowTotal,
    as_reals,
    item_sizes,
    load_cells,
    read,
)
from fastproto._data.table import LARGEST_VALUE
from fastproto._jit.compiling import ArrayField, BoolField, FloatField, IntField, inline
from fastproto._jit.ir import F32, F64, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import CACHE_LINE
from fastproto._search.quantize.bounds import Bound
from fastproto._search.quantize.encoding import ROUNDOFF, UNDERFLOW

ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 8, 4
SAMPLED_ROWS = 24  # of each side, for the scale of integer codes
WIDEST_ROWS = 2**17  # Float32 sums of many more terms would bound nothing.
LARGEST_CENTRE = LARGEST_VALUE / 2  # Any row that has a code about it is within the allowed range.

# A code that is any longer than these could overflow a tile's sum.
LONGEST_INTEGER_CODE, _LONGEST_FLOAT_CODE = 32_000, 1e18
_INTEGER_BIAS_LIMIT = LONGEST_INTEGER_CODE**2 // 2
_FLOAT_BIAS_LIMIT = int(np.float32(_LONGEST_FLOAT_CODE**2 / 2).view(np.int32))

_ROUNDER = 1.5 * 2.0**23  # Adding it leaves the nearest integer in a float32's low bits.
_PREFETCHED_BYTES = 2048


class Coder(NamedTuple):
    """Codes approximate `scale * weights * (row - centre)`."""

    centre: ArrayField  # float64 (width,)
    weights: ArrayField
    scale: FloatField  # Negative for queries, since a tile adds products that must be subtracted.
    is_integer: BoolField


class Placement(NamedTuple):
    """Where codes go. With `step_words` 0 only their biases remain, side by side."""

    panel_rows: IntField
    panel_words: IntField  # from one panel to the next
    step_words: IntField  # from one word of a code to the next


@emitted(types.boolean)
def centre_on_median(
    e: Emitter, rows: Rows, first: Value, last: Value, in_float32: Value, centre: Pointer
) -> Value:
    """Take each column's median over the first, middle and last rows, which no one outlier moves.

    Returns whether it is within LARGEST_CENTRE.
    """
    largest = RowTotal(e)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        a, b, c = (read(e, rows, row, at, lanes) for row in (first, (first + last) >> 1, last))
        median = a.min(b).max(a.max(b).min(c))
        centre.store(at, in_float32.choose(median.to(F32).to(F64), median))
        largest.raise_to(abs(median))
    return largest.result(Value.max) <= LARGEST_CENTRE


def transposed(blocks: list[Value]) -> list[Value]:
    """Four vectors, each of two rows of four cells, as four columns of eight."""

    def mix(pair: list[Value], pattern: tuple[int, ...]) -> Value:
        return Value.concatenate(pair).pick([lane + half for half in (0, 4) for lane in pattern])

    pairs = blocks[:2], blocks[2:]
    halves = [[mix(pair, order) for pair in pairs] for order in ((0, 8, 1, 9), (2, 10, 3, 11))]
    return [mix(half, order) for half in halves for order in ((0, 1, 8, 9), (2, 3, 10, 11))]


def prefetch_distance(rows: Rows) -> Value:
    """The next rows are fetched in order, which a processor cannot do for eight places at once."""
    return (rows.raw.shape[1] * ROWS_AT_ONCE).max(_PREFETCHED_BYTES)


def float_biases(squares: Value) -> Value:
    """Half of each sum of squares, as words. NaN becomes a bias that is over the limit."""
    return (squares * 0.5).min(3e38).view(I32)


def _columns(
    coder: Coder, itemsize: int, rows: list[Pointer], at: Value, count: int
) -> list[Value]:
    """One or four scaled columns of eight rows, in float32, each cell after three roundings."""
    centre, gain = coder.centre.load(at, count), coder.weights.load(at, count) * coder.scale
    element = F64 if itemsize == DOUBLES else F32

    def vector_of(some_rows: list[Pointer]) -> Value:
        pieces = [load_cells(itemsize, row, at, count) for row in some_rows]
        cells = as_reals(Value.concatenate(pieces), element)
        offset, factor = (Value.concatenate([v.to(element)] * len(pieces)) for v in (centre, gain))
        return ((cells - offset) * factor).to(F32)

    if count == 1:
        return [vector_of(rows)]
    return transposed([vector_of(rows[lane::_COLUMNS_AT_ONCE]) for lane in range(count)])


def _store_columns(
    columns: list[Value], is_integer: bool, at: Value, out: Pointer, step_words: Value
) -> list[Value]:
    """Store their words, and return the codes' cells as floats."""
    if not is_integer:
        for offset, column in enumerate(columns):
            out.store((at + (1 + offset)) * step_words, column)
        return columns
    shifted = [column + _ROUNDER for column in columns]
    halves = [each.view(I32) & 0xFFFF for each in shifted]
    start = ((at >> 1) + 1) * step_words
    if len(columns) == 1:  # An odd column joins the one before it.
        joined = out.load(start, ROWS_AT_ONCE) | halves[0] << 16
        out.store(start, (at & 1).equals(1).choose(joined, halves[0]))
    for pair in range(len(columns) // 2):
        out.store(start + step_words * pair, halves[2 * pair] | halves[2 * pair + 1] << 16)
    return [each - _ROUNDER for each in shifted]


def _encode_eight(
    e: Emitter, coder: Coder, rows: Rows, starts: list[Pointer], out: Pointer, step_words: Value
) -> Value:
    """Store eight rows' codes, and return their biases."""
    zeros = e.constant(0.0, F32, ROWS_AT_ONCE)
    squares = [Variable(zeros) for _ in range(_COLUMNS_AT_ONCE)]
    upcoming = starts[0] + prefetch_distance(rows)
    for at, count in e.spans(rows.width, (_COLUMNS_AT_ONCE, 1)):
        columns = [Variable(zeros) for _ in range(count)]
        for itemsize in e.cases(rows.itemsize, item_sizes(rows)):
            bytes_per_column = ROWS_AT_ONCE * itemsize
            for offset in range(0, count * bytes_per_column, CACHE_LINE):
                (upcoming + (at * bytes_per_column + offset)).prefetch()
            for column, cells in zip(
                columns, _columns(coder, itemsize, starts, at, count), strict=True
            ):
                column.value = cells
        for is_integer in e.cases(coder.is_integer, (False, True)):
            codes = _store_columns([c.value for c in columns], is_integer, at, out, step_words)
            for total, code in zip(squares, codes, strict=False):
                total.value = total.value.plus_product(code, code)
    whole = (squares[0].value + squares[1].value) + (squares[2].value + squares[3].value)
    biases = coder.is_integer.choose((whole * 0.5).min(2.0**30).to(I32), float_biases(whole))
    out.store(0, biases)
    return biases


@emitted(types.int64, inline=False)
def _encode(
    e: Emitter, coder: Coder, rows: Rows, first: Value, stop: Value, place: Placement, out: Pointer
) -> Value:
    greatest = Variable(e.constant(0, I32, ROWS_AT_ONCE))
    panel = Variable(e.constant(0))
    row_bytes = rows.raw.shape[1]
    for top in e.loop(first, stop, place.panel_rows):
        for piece in e.loop(0, place.panel_rows, ROWS_AT_ONCE):
            lane = piece.min(place.panel_rows - ROWS_AT_ONCE).max(0)  # Pieces may overlap.
            offsets = [(top + lane) * row_bytes]
            for _ in range(1, ROWS_AT_ONCE):
                offsets.append(offsets[-1] + row_bytes)
            starts = [rows.raw + offset.min((stop - 1) * row_bytes) for offset in offsets]
            words = out + (panel.value + lane)
            biases = _encode_eight(e, coder, rows, starts, words, place.step_words)
            greatest.value = greatest.value.max(biases)
        panel.value = panel.value + place.panel_words
    return greatest.value.fold(Value.max).to(I64)


@inline
def encode(coder: Coder, rows: Rows, first: int, stop: int, place: Placement, out: Any) -> int:
    """Encode these rows, padding with copies of the last. Returns the greatest bias."""
    return _encode(coder, rows, first, stop, place, out)  # Emitted once, for all its callers.


@inline
def code_length(bias: int, is_integer: bool) -> float:
    """The norm of a code with this bias. It is inf if the code is too long to use, or holds NaN."""
    if bias > (_INTEGER_BIAS_LIMIT if is_integer else _FLOAT_BIAS_LIMIT):
        return math.inf
    return math.sqrt(2.0 * (bias if is_integer else np.int32(bias).view(np.float32)))


@inline
def summing_error(width: int) -> float:
    """At least the g of the proofs, for rows of up to WIDEST_ROWS."""
    return 1.01 * (width + 20) * ROUNDOFF / 2


@inline
def bound_for(width: int, scale: float, is_integer: bool, is_about_query: bool) -> Bound:
    """The stream's `Bound`. With `is_about_query`, the query's tiny code counts as error."""
    error = summing_error(width)
    code_slack = 2 * width * UNDERFLOW
    tile_slack = width * 2.0**-119
    tile_error = 0.0
    if is_integer:
        code_slack, tile_slack = math.sqrt(width) + 0.02, 2.0**30 * error + 4
    else:
        tile_error = error if is_about_query else 8 * error
    code_growth = 2.0 if is_about_query else 4 * ROUNDOFF
    return Bound(
        scale=scale,
        q=2.0,
        unit=2.0,
        integer=is_integer,
        code_error=3 * ROUNDOFF,
        tile_error=tile_error,
        code_slack=code_slack,
        code_growth=code_growth,
        tile_slack=tile_slack,
        tile_growth=tile_error,
    )
