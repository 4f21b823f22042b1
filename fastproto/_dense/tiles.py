"""The register tile behind every dense matrix: TILE_ROWS rows against one panel of columns.

Each result is summed over the features in order, in a lane of its own. So unlike BLAS, a tile gives
a row the same bits whichever rows share it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastproto._jit.ir import F64, Emitter, Pointer, Type, Value, Variable, emitted
from fastproto._jit.memory import Array, aligned_zeros
from fastproto._jit.run import ceil_div
from fastproto._jit.target import TILE_ROWS, TILE_VECTORS, VECTOR_BITS

# The rows of one worker's scratch strip. The extra ones keep two workers off one cache line.
STRIP_ROWS = TILE_ROWS + 8

Sums = list[list[Value]]  # By row of the tile, and then by vector.


def pack_panels(rows: Array, dtype: Any = np.float64) -> Array:
    """Rows as (panels, width, lanes): each row runs down one lane, and spare lanes hold zeros."""
    lanes = TILE_VECTORS * VECTOR_BITS // (8 * np.dtype(dtype).itemsize)
    (count, width), full = rows.shape, len(rows) // lanes
    panels = aligned_zeros((ceil_div(count, lanes), width, lanes), dtype)
    panels[:full] = rows[: full * lanes].reshape(full, lanes, width).transpose(0, 2, 1)
    panels[full:, :, : count - full * lanes] = rows[full * lanes :].T
    return panels


def multiply_add(total: Value, left: Value, right: Value, feature: Value) -> Value:
    return total.plus_product(left, right)


def tile_sums(
    e: Emitter,
    depth: Value,
    left: Callable[[int, Value], Value],
    right: Callable[[Value], Pointer],
    step: Callable[[Value, Value, Value, Value], Value] = multiply_add,
    element: Type = F64,
) -> Sums:
    """Emit a tile's loop over `depth` features.

    `left(row, feature)` gives one cell, and `right(feature)` the address of a panel's cells. Each
    sum becomes `step(sum, left cell, right cells, feature)`.
    """
    lanes = VECTOR_BITS // (64 if element == F64 else 32)
    zero = e.constant(0, element, lanes)
    sums = [[Variable(zero) for _ in range(TILE_VECTORS)] for _ in range(TILE_ROWS)]
    for feature in e.loop(0, depth):
        vectors = [right(feature).load(v * lanes, lanes) for v in range(TILE_VECTORS)]
        for row, totals in enumerate(sums):
            scalar = left(row, feature).splat(lanes)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = step(total.value, scalar, vector, feature)
    return [[total.value for total in totals] for totals in sums]


def emit_strip(
    e: Emitter,
    rows: Pointer,
    panels: Pointer,
    step: Callable[[Value, Value, Value, Value], Value],
    out: Pointer,
) -> None:
    """Emit the tiles of TILE_ROWS rows against each panel, and store them side by side."""

    def left(row: int, feature: Value) -> Value:
        return rows.row(row).load(feature)

    for panel in e.loop(0, panels.shape[0]):
        sums = tile_sums(e, panels.shape[1], left, panels.row(panel).row, step, rows.element)
        for row, vectors in enumerate(sums):
            for v, vector in enumerate(vectors):
                out.row(row).store((panel * TILE_VECTORS + v) * vector.lanes, vector)


@emitted(inline=False)
def product_strip(e: Emitter, rows: Pointer, panels: Pointer, out: Pointer) -> None:
    """The dot products of TILE_ROWS rows with each lane of the panels, in their own type."""
    emit_strip(e, rows, panels, multiply_add, out)
