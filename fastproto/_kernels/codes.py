"""A row's low-precision code, with the bias and the size that its screen needs."""

import math
from typing import Any, NamedTuple

from numba import types

from fastproto._kernels.rows import ROW_WIDTHS, Rows, read
from fastproto._kernels.tiles import MAXIMA, PRODUCTS
from fastproto._runtime.ir import F32, F64, Emitter, Pointer, Value, Variable, emitted


class Coding(NamedTuple):
    """Codes approximate `gain * (row - centre)`."""

    operation: Any
    centre: Any  # float64 (width,)
    gain: Any  # float64 (width,)
    limit: Any  # a row whose size is greater could overflow the tile, and has no code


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
