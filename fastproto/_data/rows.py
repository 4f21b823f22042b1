"""The caller's rows as kernels see them.

The element type is a run-time value, so one compiled kernel reads uint8, float32 and float64
without a converted copy. Float16 rows are rarer, so they have a record class of their own, and only
a search that meets them compiles the code that reads them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._jit import Array, ir
from fastproto._jit.compiling import ArrayField, IntField, new_record
from fastproto._jit.ir import Emitter, Pointer, Type, Value, Variable
from fastproto._jit.memory import CACHE_LINE
from fastproto._jit.target import CONVERTS_HALVES, DOUBLE_LANES

NATIVE_TYPES = (np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64))
NATIVE_SIZES = BYTES, SINGLES, DOUBLES = 1, 4, 8
HALVES = 2
# A walk along a row takes vectors of the first width, and then the remaining cells one by one.
ROW_WIDTHS = (2 * DOUBLE_LANES, 1)
_PREFETCHED_LINES = 64  # The processor's own prefetcher follows a longer row from there.


class Rows(NamedTuple):
    raw: ArrayField  # uint8 (rows, width * itemsize)
    itemsize: IntField
    width: IntField


class HalfRows(Rows):
    """`Rows` that hold finite float16 values."""

    __slots__ = ()


_BYTE = NATIVE_TYPES[0]
_ROW_CLASSES = {np.dtype(np.float16): HalfRows, **dict.fromkeys(NATIVE_TYPES, Rows)}


def item_sizes(rows: Rows) -> tuple[int, ...]:
    """The item sizes that emitted code must have a case for."""
    return (HALVES,) if isinstance(rows, HalfRows) else NATIVE_SIZES


def raw_bytes(values: Array) -> Array:
    return values.view(_BYTE, np.ndarray)


def as_rows(values: Array) -> Rows:
    """View a C-ordered array whose type is float16, or one of NATIVE_TYPES."""
    dtype = values.dtype
    if (cls := _ROW_CLASSES.get(dtype)) is None:
        raise TypeError(f"Kernels read uint8 and floats, not {dtype}.")
    return new_record(cls, (values.view(_BYTE), dtype.itemsize, values.shape[1]))


def load_cells(itemsize: int, row: Pointer, start: Value | int, lanes: int) -> Value:
    """Emit a load of cells in their stored type."""
    element = {BYTES: ir.I8, HALVES: ir.I16, SINGLES: ir.F32, DOUBLES: ir.F64}[itemsize]
    return row.view(element).load(start, lanes)


def as_reals(cells: Value, element: Type) -> Value:
    """What `load_cells` gave, as F32 or F64."""
    if cells.element == ir.I16:
        return cells.from_half(CONVERTS_HALVES).to(element)
    return (cells.to(ir.I32, unsigned=True) if cells.element == ir.I8 else cells).to(element)


def read_as(itemsize: int, row: Pointer, start: Value | int, lanes: int) -> Value:
    """`read`, where the element type is known at compile time."""
    return as_reals(load_cells(itemsize, row, start, lanes), ir.F64)


def read(e: Emitter, rows: Rows, index: Value, start: Value, lanes: int) -> Value:
    """Emit a load of `lanes` cells of a row, as float64."""
    cells = Variable(e.constant(0.0, ir.F64, lanes))
    for itemsize in e.cases(rows.itemsize, item_sizes(rows)):
        cells.value = read_as(itemsize, rows.raw.row(index), start, lanes)
    return cells.value


class RowTotal:
    """A running sum or maximum along a row, with a register for each of ROW_WIDTHS."""

    def __init__(self, e: Emitter) -> None:
        self._by_lanes = {lanes: Variable(e.constant(0.0, ir.F64, lanes)) for lanes in ROW_WIDTHS}

    def add(self, value: Value) -> None:
        total = self._by_lanes[value.lanes]
        total.value = total.value + value

    def raise_to(self, value: Value) -> None:
        total = self._by_lanes[value.lanes]
        total.value = total.value.max(value)

    def result(self, merge: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        wide, single = (total.value.fold(merge) for total in self._by_lanes.values())
        return merge(wide, single)


@ir.emitted(types.float64)
def cell(e: Emitter, rows: Rows, index: Value, column: Value) -> Value:
    return read(e, rows, index, column, 1)


@ir.emitted()
def copy_row(e: Emitter, rows: Rows, index: Value, out: Pointer) -> None:
    for start, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(start, read(e, rows, index, start, lanes))


@ir.emitted()
def copy_bytes(e: Emitter, source: Pointer, out: Pointer) -> None:
    for start, lanes in e.spans(source.shape[0], (CACHE_LINE, 4, 1)):
        out.store(start, source.load(start, lanes))


@ir.emitted()
def centre_row(e: Emitter, rows: Rows, index: Value, origin: Pointer, out: Pointer) -> None:
    """out = row - origin."""
    for start, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(start, read(e, rows, index, start, lanes) - origin.load(start, lanes))


@ir.emitted()
def add_centred_row(
    e: Emitter, rows: Rows, index: Value, origin: Pointer, weight: Value, total: Pointer
) -> None:
    """total += weight * (row - origin)."""
    for start, lanes in e.spans(rows.width, ROW_WIDTHS):
        difference = read(e, rows, index, start, lanes) - origin.load(start, lanes)
        total.store(start, total.load(start, lanes).plus_product(difference, weight))


@ir.emitted()
def prefetch(e: Emitter, array: Pointer, index: Value) -> None:
    """Start to bring `array[index]` into the cache."""
    n_bytes = array.shape[1] * array.itemsize
    for offset in e.loop(0, n_bytes.min(_PREFETCHED_LINES * CACHE_LINE), CACHE_LINE):
        (array.row(index).view(ir.I8) + offset).prefetch()
