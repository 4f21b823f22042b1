"""Quadratic forms |F (x - m)|^2 for a panel of rows, one row to a lane."""

from collections.abc import Callable

from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.target import DOUBLE_LANES, DOUBLE_PANEL, TILE_ROWS, TILE_VECTORS
from fastproto._kernels.dense import multiply_add, tile_sums
from fastproto._kernels.rows import NATIVE_SIZES, Rows, read_as

_OFFSETS = range(0, DOUBLE_PANEL, DOUBLE_LANES)


@emitted()
def transpose_rows(e: Emitter, rows: Rows, indices: Pointer, panel: Pointer) -> None:
    """panel[feature, lane] = that feature of row indices[lane]."""
    for itemsize in e.cases(rows.itemsize, NATIVE_SIZES):
        for first in e.loop(0, DOUBLE_PANEL, DOUBLE_LANES):
            starts = [rows.raw.row(indices.load(first + lane)) for lane in range(DOUBLE_LANES)]
            for at in e.loop(0, rows.width):
                for lane, start in enumerate(starts):
                    panel.row(at).store(first + lane, read_as(itemsize, start, at, 1))


def _zeros(e: Emitter) -> list[Variable]:
    return [Variable(e.constant(0.0, F64, DOUBLE_LANES)) for _ in range(TILE_VECTORS)]


def _centred(panel: Pointer, mean: Pointer, at: Value) -> list[Value]:
    return [panel.row(at).load(offset, DOUBLE_LANES) - mean.load(at) for offset in _OFFSETS]


def _add_squares(totals: list[Variable], vectors: list[Value]) -> None:
    for total, vector in zip(totals, vectors, strict=True):
        total.value = total.value.plus_product(vector, vector)


def _store(out: Pointer, vectors: list[Value]) -> None:
    for offset, vector in zip(_OFFSETS, vectors, strict=True):
        out.store(offset, vector)


def _cells_of(strip: Pointer) -> Callable[[int, Value], Value]:
    return lambda row, at: strip.row(at).load(row)


@emitted()
def diagonal_form(e: Emitter, panel: Pointer, mean: Pointer, factor: Pointer, out: Pointer) -> None:
    totals = _zeros(e)
    for at in e.loop(0, panel.shape[0]):
        _add_squares(totals, [vector * factor.load(at) for vector in _centred(panel, mean, at)])
    _store(out, [total.value for total in totals])


@emitted(inline=False)
def triangular_form(
    e: Emitter, panel: Pointer, mean: Pointer, factor: Pointer, out: Pointer
) -> None:
    """`factor` is (strips, width, TILE_ROWS): F's rows in strips, the first led by zero rows.

    `out` has a panel's shape. The forms end up in its first row.
    """
    width, strips = panel.shape[0], factor.shape[0]
    for at in e.loop(0, width):
        _store(out.row(at), _centred(panel, mean, at))
    totals = _zeros(e)
    for strip in e.loop(0, strips):
        depth = width - (strips - 1 - strip) * TILE_ROWS
        for vectors in tile_sums(e, depth, _cells_of(factor.row(strip)), out.row, multiply_add):
            _add_squares(totals, vectors)
    _store(out, [total.value for total in totals])
