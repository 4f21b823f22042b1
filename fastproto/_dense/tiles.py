"""The register tile behind every dense matrix: TILE_ROWS rows against one panel of columns.

Each result is summed over the features in order, in a lane of its own. So unlike BLAS, a tile gives
a row the same bits whichever rows share it. `LinearMap` is a matrix product with that property.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows, centre_row
from fastproto._jit import COSTS, Array
from fastproto._jit.ir import F64, Emitter, Pointer, Type, Value, Variable, emitted
from fastproto._jit.memory import aligned_zeros
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import TILE_ROWS, TILE_VECTORS, VECTOR_BITS
from fastproto._jit.tuning import rows_per_task

# The rows of one worker's scratch strip. The extra ones keep two workers off one cache line.
STRIP_ROWS = TILE_ROWS + 8

Sums = list[list[Value]]  # By row of the tile, and then by vector.


def pack_panels(rows: Array, dtype: Any = np.float64, n_vectors: int = TILE_VECTORS) -> Array:
    """Rows as (panels, width, lanes): each row runs down one lane, and spare lanes hold zeros."""
    lanes = n_vectors * VECTOR_BITS // (8 * np.dtype(dtype).itemsize)
    (count, width) = rows.shape
    full = len(rows) // lanes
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
    n_columns: int | None = None,
) -> Sums:
    """Emit a tile's loop over `depth` features.

    `left(row, feature)` gives one cell, and `right(feature)` the address of a panel's cells. Each
    sum becomes `step(sum, left cell, right cells, feature)`. A panel is TILE_VECTORS wide, unless
    `n_columns` makes it one vector of so many lanes.
    """
    lanes = n_columns or VECTOR_BITS // (64 if element == F64 else 32)
    n_vectors = 1 if n_columns else TILE_VECTORS
    zero = e.constant(0, element, lanes)
    sums = [[Variable(zero) for _ in range(n_vectors)] for _ in range(TILE_ROWS)]
    for feature in e.loop(0, depth):
        vectors = [right(feature).load(v * lanes, lanes) for v in range(n_vectors)]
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
    n_columns: int | None = None,
) -> None:
    """Emit the tiles of TILE_ROWS rows against each panel, and store them side by side.

    `n_columns` is as `tile_sums` takes it.
    """

    def left(row: int, feature: Value) -> Value:
        return rows.row(row).load(feature)

    for panel in e.loop(0, panels.shape[0]):
        sums = tile_sums(
            e, panels.shape[1], left, panels.row(panel).row, step, rows.element, n_columns
        )
        for row, vectors in enumerate(sums):
            for v, vector in enumerate(vectors):
                out.row(row).store((panel * len(vectors) + v) * vector.lanes, vector)


@emitted(inline=False)
def product_strip(e: Emitter, rows: Pointer, panels: Pointer, out: Pointer) -> None:
    """The dot products of TILE_ROWS rows with each lane of the panels, in their own type."""
    emit_strip(e, rows, panels, multiply_add, out)


class _MapWork(NamedTuple):
    rows: Rows
    centre: Array
    panels: Array  # the matrix's rows, packed
    step: int  # the rows in a task
    row_panels: Array  # scratch (workers, STRIP_ROWS, width): centred rows
    strips: Array  # scratch (workers, STRIP_ROWS, padded outputs): their products


@Kernel
def _map_rows(task: int, worker: int, work: _MapWork, out: Array) -> None:
    row_panel = work.row_panels[worker]
    strip = work.strips[worker]
    stop = min((task + 1) * work.step, len(out))
    for top in range(task * work.step, stop, TILE_ROWS):
        height = min(TILE_ROWS, stop - top)
        for row in range(height):
            centre_row(work.rows, top + row, work.centre, row_panel[row])
        product_strip(row_panel, work.panels, strip)
        for row in range(height):
            for column in range(out.shape[1]):
                out[top + row, column] = strip[row, column]


class LinearMap:
    """row -> matrix @ (row - centre)."""

    def __init__(self, matrix: Array, centre: Array) -> None:
        self._panels = pack_panels(matrix)
        self._n_outputs = len(matrix)
        self._centre = np.array(centre, np.float64)

    def __call__(self, block: Array, workers: int) -> Array:
        n_panels, width, lanes = self._panels.shape
        out = np.empty((len(block), self._n_outputs))
        step = rows_per_task(len(block), self._panels.size * COSTS.float64_term, workers, TILE_ROWS)
        work = _MapWork(
            rows=as_rows(block),
            centre=self._centre,
            panels=self._panels,
            step=step,
            row_panels=np.zeros((workers, STRIP_ROWS, width)),
            strips=np.zeros((workers, STRIP_ROWS, n_panels * lanes)),
        )
        _map_rows(ceil_div(len(block), step), workers, work, out)
        return out
