"""A row's low-precision code, with the bias and the size that its screen needs."""

import math
from typing import Any, NamedTuple

from numba import types

from fastproto._jit.ir import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Pointer,
    Value,
    Variable,
    emitted,
)
from fastproto._kernels.exact import ABSOLUTE, LARGEST, SQUARES
from fastproto._kernels.operations import (
    BYTE_PRODUCTS,
    MAXIMA,
    NARROW_LARGEST,
    NARROW_MAXIMA,
    NARROW_PRODUCTS,
    PRODUCTS,
    SHORT_PRODUCTS,
)
from fastproto._kernels.rows import ROW_WIDTHS, Rows, read


class Coding(NamedTuple):
    """Codes approximate `gain * (row - centre)`."""

    operation: Any
    centre: Any  # float64 (width,)
    gain: Any  # float64 (width,)
    limit: Any  # a longer code could overflow the tile
    low: Any = 0.0  # the range of an integer code's cells
    high: Any = 0.0


class Totals:
    """A running total along a row, kept apart for each vector width."""

    def __init__(self, e: Emitter) -> None:
        self._parts = {lanes: Variable(e.constant(0.0, F64, lanes)) for lanes in ROW_WIDTHS}

    def add(self, value: Value) -> None:
        part = self._parts[value.lanes]
        part.value = part.value + value

    def raise_to(self, value: Value) -> None:
        part = self._parts[value.lanes]
        part.value = part.value.max(value)

    def result(self, merge: Any = Value.__add__) -> Value:
        wide, narrow = (part.value.fold(merge) for part in self._parts.values())
        return merge(wide, narrow)


def _scaled(e: Emitter, coding: Coding, rows: Rows, index: Value, at: Value, lanes: int) -> Value:
    centred = read(e, rows, index, at, lanes) - coding.centre.load(at, lanes)
    return centred * coding.gain.load(at, lanes)


@emitted(types.float64)
def float_code(
    e: Emitter, coding: Coding, rows: Rows, index: Value, is_query: Value, words: Pointer
) -> Value:
    """Write the bias and the code. Return the size: the code's norm, or inf past the limit."""
    out, size = words.view(F32), Variable(e.constant(0.0, F64))
    expanded = coding.operation.equals(PRODUCTS) | coding.operation.equals(MAXIMA)
    for operation in e.cases(expanded.choose(coding.operation, 0), (PRODUCTS, MAXIMA, 0)):
        norm, total = Totals(e), Totals(e)
        # The tile adds products, so negating one side makes it subtract them.
        sign = is_query.choose(e.constant(-1.0 if operation == PRODUCTS else 1.0, F32), 1.0)
        for at, lanes in e.spans(rows.width, ROW_WIDTHS):
            code = _scaled(e, coding, rows, index, at, lanes).to(F32)
            out.store(at + 1, code * sign)
            code = code.to(F64)
            if operation == PRODUCTS:
                norm.add(code * code)
            elif operation == MAXIMA:
                norm.add(abs(code))
                total.add(code)
            else:
                norm.raise_to(abs(code))
        if operation == PRODUCTS:
            size.value, bias = norm.result().sqrt(), norm.result() * 0.5
        elif operation == MAXIMA:
            size.value, bias = norm.result(), total.result() * -0.5
        else:
            size.value, bias = norm.result(Value.max), e.constant(0.0, F64)
        out.store(0, bias.to(F32))
    return (size.value <= coding.limit).choose(size.value, math.inf)


_ROUNDER = 1.5 * 2.0**52  # Adding this and taking it away again rounds to an integer.
_FORMS = {  # The norm of a code and of its residual, and the type of a code's cell.
    SHORT_PRODUCTS: (SQUARES, I16),
    BYTE_PRODUCTS: (SQUARES, I8),
    NARROW_MAXIMA: (ABSOLUTE, I16),
    NARROW_LARGEST: (LARGEST, I16),
}


@emitted(types.UniTuple(types.float64, 2), inline=False)
def integer_code(
    e: Emitter,
    coding: Coding,
    rows: Rows,
    index: Value,
    is_query: Value,
    shrink: Value,
    words: Pointer,
) -> Value:
    """Write the bias and the code of `shrink` times the row. Return the norms of the code and of
    its residual, which is all that the code fails to say about the row."""
    length, size, bias = (Variable(e.constant(0.0, F64)) for _ in range(3))
    form = coding.operation.equals(NARROW_PRODUCTS).choose(
        e.constant(BYTE_PRODUCTS), coding.operation
    )
    for operation in e.cases(form, _FORMS):
        kind, element = _FORMS[operation]
        norm, total, residual, worst = (Totals(e) for _ in range(4))
        # A query's cells are negated, so that the tile subtracts products; bytes are made unsigned.
        lift = coding.high if element == I8 else e.constant(0.0, F64)
        for at, lanes in e.spans(rows.width, ROW_WIDTHS):
            exact = _scaled(e, coding, rows, index, at, lanes)
            code = (exact * shrink).max(coding.low).min(coding.high) + _ROUNDER - _ROUNDER
            cells = is_query.choose(code.like(lift) - code, code) if kind == SQUARES else code
            (words + 1).view(element).store(at, cells.to(I32).to(element))
            total.add(code)
            norm.add(code * code if kind == SQUARES else abs(code))
            residual.add((exact - code) * (exact - code) if kind == SQUARES else abs(exact - code))
            worst.raise_to(abs(exact - code))
        size.value = worst.result(Value.max)  # Unlike a square, this cannot underflow to zero.
        if kind == SQUARES:
            length.value = norm.result().sqrt()
            size.value = size.value.max(residual.result().sqrt())
            bias.value = norm.result() - is_query.choose(lift * 0.0, total.result() * lift * 2.0)
        elif kind == ABSOLUTE:
            length.value, size.value = norm.result(), residual.result()
            bias.value = total.result() * -1.0
    half, narrow = (bias.value.to(I64) + 1) >> 1, coding.operation >= NARROW_PRODUCTS
    offset = (is_query & narrow & ~coding.operation.equals(NARROW_LARGEST)).bitmask() << 15
    words.store(0, narrow.choose((half - offset) << 16, half).to(I32))
    return e.pair(length.value, size.value)


@emitted()
def place_code(
    e: Emitter, operation: Value, is_query: Value, words: Pointer, panel: Pointer, lane: Value
) -> None:
    """Copy a row's bias and code into its lane of a panel."""
    stride, halves = panel.shape[1], words.view(I16) + 1
    layout = (operation >= NARROW_PRODUCTS).choose(is_query.bitmask() + 1, 0)
    for case in e.cases(layout, range(3)):
        for at in e.loop(0, panel.shape[0]):
            if case == 0:
                panel.store(at * stride + lane, words.load(at))
            elif case == 1:
                (panel + at * stride).view(I16).store(lane, halves.load(at))
            else:
                panel.store(at * stride + lane, halves.load(at).to(I32, unsigned=True) * 0x10001)
