"""A projection's matrix, packed for the tile that multiplies rows by it.

Where the processor has 16-bit dot products, both sides are rounded to 16 bits, which nearly halves
the time. A rounded matrix is as valid as any other, and rounding a row costs about as much accuracy
as a float32 sum does.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._dense.tiles import emit_strip, multiply_add, pack_panels
from fastproto._jit.ir import F32, F64, I16, I32, Emitter, Pointer, Value, emitted
from fastproto._jit.memory import Array
from fastproto._jit.target import LANES, TILE_ROWS
from fastproto._search.quantize.dots import add_int16_dots

_CODE_LENGTH = 32_000.0  # of each direction and each row, so that their product fits 31 bits
_SHORTEST_ROW = 2.0**-60  # A shorter one is scaled as this is, so that its factor stays finite.
_ROUNDER = 1.5 * 2.0**23  # Added to a float32, it leaves the nearest integer in the low bits.


def _norm_bound(matrix: Array) -> float:
    """Gershgorin's, with room to round the matrix to float32."""
    return math.sqrt(max(1.0, np.abs(matrix @ matrix.T).sum(axis=1).max())) * (1 + 1e-5)


class Directions(NamedTuple):
    """`unit * panels` is a matrix of norm at most 1."""

    panels: Any  # float32, or int32 with two 16-bit cells in each word
    unit: Any
    rounding: Any  # The error of a row's product, over the row's length.

    @classmethod
    def of(cls, matrix: Array, in_integers: bool) -> "Directions":
        rank, width = matrix.shape
        # A column of zeros meets the first word of each float32 code, which is its bias.
        matrix = np.pad(matrix / _norm_bound(matrix), [(0, 0), (1, 0)])
        if not in_integers:
            rounding = math.expm1((width + 8) * 2.0**-24) * math.sqrt(rank)
            return cls(pack_panels(matrix, np.float32), 1.0, rounding)
        whole = np.pad(np.rint(matrix * _CODE_LENGTH), [(0, 0), (0, (1 + width) % 2)])
        panels = pack_panels(whole.astype(np.int16, order="C").view(np.int32), np.int32)
        rounding = 0.501 * math.sqrt(width) / _CODE_LENGTH + 2.0**-20
        return cls(panels, 1 / _norm_bound(whole), rounding)


def _add_dots(total: Value, left: Value, right: Value, word: Value) -> Value:
    return add_int16_dots(total, left, right)


@emitted(inline=False)
def multiply_rows(
    e: Emitter,
    directions: Directions,
    codes: Pointer,
    lengths: Pointer,
    pairs: Pointer,
    out: Pointer,
) -> None:
    """For TILE_ROWS float32 codes of these lengths. `pairs` is scratch for their 16-bit cells."""
    if directions.panels.element == F32:
        emit_strip(e, codes, directions.panels, multiply_add, out)
        return

    def factor_of(row: Value) -> Value:
        return (e.constant(_CODE_LENGTH, F64) / lengths.load(row).max(_SHORTEST_ROW)).to(F32)

    for row in e.loop(0, TILE_ROWS):
        factor, cells = factor_of(row), pairs.row(row).view(I16)
        for at, lanes in e.spans(codes.shape[1], (LANES, 1)):
            rounded = codes.row(row).load(at, lanes) * factor + _ROUNDER
            cells.store(at, rounded.view(I32).to(I16))
    emit_strip(e, pairs, directions.panels, _add_dots, out)
    for row in e.loop(0, TILE_ROWS):
        factor, sums = (directions.unit / factor_of(row).to(F64)).to(F32), out.row(row)
        for at in e.loop(0, out.shape[1], LANES):
            sums.store(at, sums.load(at, LANES).view(I32).to(F32) * factor)
