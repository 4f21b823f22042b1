"""The caller's rows as kernels see them. The element type is a run-time value, so that one
compiled kernel reads uint8, float32 and float64 without a converted copy."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._jit.ir import F32, F64, I8, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import CACHE_LINE, Array
from fastproto._jit.target import DOUBLE_LANES

NATIVE_SIZES = BYTES, SINGLES, DOUBLES = 1, 4, 8
NATIVE_TYPES = (np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64))
# Vector widths for walking along a row of float64.
ROW_WIDTHS = (2 * DOUBLE_LANES, 1)


class Rows(NamedTuple):
    raw: Any  # uint8 (rows, width * itemsize), read-only
    itemsize: Any
    width: Any


def as_rows(values: Array) -> Rows:
    """View a C-ordered array of a native type."""
    raw = np.asarray(values).view(np.uint8)
    raw.flags.writeable = False  # Numba would compile again for the other flag.
    return Rows(raw, values.itemsize, values.shape[1])


def read_as(itemsize: int, row: Pointer, start: Value | int, lanes: int) -> Value:
    if itemsize == BYTES:
        return row.load(start, lanes).to(I32, unsigned=True).to(F64)
    return row.view(F32 if itemsize == SINGLES else F64).load(start, lanes).to(F64)


def read(e: Emitter, rows: Rows, index: Value, start: Value, lanes: int) -> Value:
    """Emit a load of `lanes` cells of a row as float64."""
    cells = Variable(e.constant(0.0, F64, lanes))
    for itemsize in e.cases(rows.itemsize, NATIVE_SIZES):
        cells.value = read_as(itemsize, rows.raw.row(index), start, lanes)
    return cells.value


@emitted(types.float64)
def cell(e: Emitter, rows: Rows, index: Value, column: Value) -> Value:
    return read(e, rows, index, column, 1)


@emitted()
def copy_row(e: Emitter, rows: Rows, index: Value, out: Pointer) -> None:
    for start, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(start, read(e, rows, index, start, lanes))


@emitted()
def centre_row(e: Emitter, rows: Rows, index: Value, origin: Pointer, out: Pointer) -> None:
    for start, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(start, read(e, rows, index, start, lanes) - origin.load(start, lanes))


@emitted()
def add_centred_row(
    e: Emitter, rows: Rows, index: Value, origin: Pointer, weight: Value, total: Pointer
) -> None:
    """total += weight * (row - origin)."""
    for start, lanes in e.spans(rows.width, ROW_WIDTHS):
        difference = read(e, rows, index, start, lanes) - origin.load(start, lanes)
        total.store(start, total.load(start, lanes).plus_product(difference, weight))


def _prefetch(e: Emitter, start: Pointer, size: Value) -> None:
    """Ask for the start of a row; the processor's own prefetcher follows a longer one."""
    for offset in e.loop(0, size.min(16 * CACHE_LINE), CACHE_LINE):
        (start.view(I8) + offset).prefetch()


@emitted()
def prefetch_row(e: Emitter, rows: Rows, index: Value) -> None:
    _prefetch(e, rows.raw.row(index), rows.raw.shape[1])


@emitted()
def prefetch_code(e: Emitter, codes: Pointer, index: Value) -> None:
    _prefetch(e, codes.row(index), codes.shape[1] * (4 if codes.load().element == I32 else 8))
