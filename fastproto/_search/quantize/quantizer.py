"""Turning one row into its code.

A code is written as int32 words: first the bias, and then the cells.
"""

import math
from typing import NamedTuple

from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, RowTotal, read
from fastproto._dense.norms import ABSOLUTE, LARGEST, SQUARES
from fastproto._jit import Array, ir
from fastproto._jit.compiling import ArrayField, BoolField, FloatField, IntField
from fastproto._jit.ir import Emitter, Pointer, Value, Variable
from fastproto._jit.target import TARGET
from fastproto._search.quantize.operations import Operation

ROUNDER = 1.5 * 2.0**52  # Adding this and taking it away again rounds to an integer.
_CELL_TYPES = {8: ir.I8, 16: ir.I16}


class Quantizer(NamedTuple):
    """Codes approximate `gain * (row - centre)`."""

    centre: ArrayField  # float64 (width,)
    gain: ArrayField  # float64 (width,)
    longest: FloatField  # A longer code could overflow the tile's sums.
    low: FloatField  # The range of an integer code's cells.
    high: FloatField
    # A query's cell c is stored as `lift - c`, so that a tile subtracts products. The lift brings
    # it into the range that the instruction takes, and the prototypes' biases make up for it.
    lift: FloatField
    # These three are the operation's.
    cell_bits: IntField
    code_norm: IntField
    is_narrow: BoolField

    @classmethod
    def for_operation(
        cls,
        operation: Operation,
        centre: Array,
        gain: Array,
        longest: float,
        cell_range: tuple[float, float] = (0, 0),
    ) -> "Quantizer":
        is_signed = TARGET.int8_dots_are_signed and not operation.is_narrow
        lift = 0 if operation.cell_bits > 8 else -1 if is_signed else cell_range[1]
        return cls(
            centre=centre,
            gain=gain,
            longest=float(longest),
            low=float(cell_range[0]),
            high=float(cell_range[1]),
            lift=float(lift),
            cell_bits=operation.cell_bits,
            code_norm=operation.code_norm,
            is_narrow=operation.is_narrow,
        )


def _scaled(
    e: Emitter, quantizer: Quantizer, rows: Rows, index: Value, at: Value, lanes: int
) -> Value:
    centred = read(e, rows, index, at, lanes) - quantizer.centre.load(at, lanes)
    return centred * quantizer.gain.load(at, lanes)


@ir.emitted(types.float64)
def float_code(
    e: Emitter, quantizer: Quantizer, rows: Rows, index: Value, is_query: Value, words: Pointer
) -> Value:
    """Write a float32 code. Return its norm, which is its error scale, or inf if it is too long."""
    out = words.view(ir.F32)
    length = Variable(e.constant(0.0, ir.F64))
    for kind in e.cases(quantizer.code_norm, (SQUARES, ABSOLUTE, LARGEST)):
        norm = RowTotal(e)
        total = RowTotal(e)
        # The tile adds products, so negating the query makes it subtract them.
        sign = is_query.choose(e.constant(-1.0 if kind == SQUARES else 1.0, ir.F32), 1.0)
        for at, lanes in e.spans(rows.width, ROW_WIDTHS):
            code = _scaled(e, quantizer, rows, index, at, lanes).to(ir.F32)
            out.store(at + 1, code * sign)
            code = code.to(ir.F64)
            if kind == SQUARES:
                norm.add(code * code)
            elif kind == ABSOLUTE:
                norm.add(abs(code))
                total.add(code)
            else:
                norm.raise_to(abs(code))
        if kind == SQUARES:
            length.value, bias = norm.result().sqrt(), norm.result() * 0.5
        elif kind == ABSOLUTE:
            length.value, bias = norm.result(), total.result() * -0.5
        else:
            length.value, bias = norm.result(Value.max), e.constant(0.0, ir.F64)
        out.store(0, bias.to(ir.F32))
    return (length.value <= quantizer.longest).choose(length.value, math.inf)


def _store_bias(quantizer: Quantizer, twice_bias: Value, is_query: Value, words: Pointer) -> None:
    bias = (twice_bias.to(ir.I64) + 1) >> 1  # Rounded up.
    # A 16-bit sum is kept less 32768, so that it compares as a signed number. Queries carry that
    # offset in their bias, if they have one. A 16-bit bias goes just before the cells.
    has_offset = is_query & quantizer.is_narrow & ~quantizer.code_norm.equals(LARGEST)
    narrow_word = (bias - (has_offset.bitmask() << 15)) << 16
    words.store(0, quantizer.is_narrow.choose(narrow_word, bias).to(ir.I32))


@ir.emitted(types.UniTuple(types.float64, 2), inline=False)
def integer_code(
    e: Emitter,
    quantizer: Quantizer,
    rows: Rows,
    index: Value,
    is_query: Value,
    shrink: Value,
    words: Pointer,
) -> Value:
    """Write an integer code for `shrink` times the row. Return its norm and its residual's.

    The residual is the scaled row less the code. Its norm is the code's error scale.
    """
    length, residual, twice_bias = (Variable(e.constant(0.0, ir.F64)) for _ in range(3))
    for kind in e.cases(quantizer.code_norm, (SQUARES, ABSOLUTE, LARGEST)):
        for cell_bits in e.cases(quantizer.cell_bits, (8, 16) if kind == SQUARES else (16,)):
            norm, total, misses, worst_miss = (RowTotal(e) for _ in range(4))
            lift = quantizer.lift
            out = (words + 1).view(_CELL_TYPES[cell_bits])
            for at, lanes in e.spans(rows.width, ROW_WIDTHS):
                exact = _scaled(e, quantizer, rows, index, at, lanes)
                code = (exact * shrink).max(quantizer.low).min(quantizer.high) + ROUNDER - ROUNDER
                cells = is_query.choose(code.like(lift) - code, code) if kind == SQUARES else code
                out.store(at, cells.to(ir.I32).to(out.element))
                miss = abs(exact - code)
                total.add(code)
                norm.add(code * code if kind == SQUARES else abs(code))
                misses.add(miss * miss if kind == SQUARES else miss)
                worst_miss.raise_to(miss)
            residual.value = worst_miss.result(Value.max)  # Unlike a square, this cannot underflow.
            if kind == SQUARES:
                length.value = norm.result().sqrt()
                residual.value = residual.value.max(misses.result().sqrt())
                lifted = is_query.choose(lift * 0.0, total.result() * lift * 2.0)
                twice_bias.value = norm.result() - lifted
            elif kind == ABSOLUTE:
                length.value = norm.result()
                residual.value = misses.result()
                twice_bias.value = total.result() * -1.0
    _store_bias(quantizer, twice_bias.value, is_query, words)
    return e.pair(length.value, residual.value)
