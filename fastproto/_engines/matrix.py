"""Dense results: all distances between two blocks, row-by-row distances, and products."""

from typing import Any

import numpy as np

from fastproto._jit.memory import Array, aligned_zeros
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import TILE_ROWS, TILE_VECTORS, VECTOR_BITS
from fastproto._jit.tuning import TUNING, rows_per_task
from fastproto._kernels.dense import (
    difference_strip,
    is_doubtful,
    product_strip,
    report_sums,
    store_distance,
)
from fastproto._kernels.exact import POWER, Norm, distance
from fastproto._kernels.rows import Rows, as_rows, centre_row, copy_row, prefetch_row

_STRIP_COLUMNS = 512  # A strip of sums stays in the first cache until it is reported.
_SPARE_ROWS = 8  # Keeps two workers' scratch rows off one cache line.
_LARGEST_SINGLE = float(np.finfo(np.float32).max)
SECONDS_PER_TERM = 5e-11


def refuse_overflow(distances: Array) -> None:
    if distances.size and distances.max() == np.inf:
        raise ValueError(
            f"A distance is too large for {distances.dtype}. Rescale the data, or change the "
            "metric or its parameters."
        )


def pack_columns(rows: Array, dtype: Any = np.float64) -> Array:
    """Rows as zero-padded, feature-major panels for the dense tiles."""
    lanes = TILE_VECTORS * VECTOR_BITS // (8 * np.dtype(dtype).itemsize)
    (count, width), full = rows.shape, len(rows) // lanes
    panels = aligned_zeros((ceil_div(count, lanes), width, lanes), dtype)
    panels[:full] = rows[: full * lanes].reshape(full, lanes, width).transpose(0, 2, 1)
    panels[full:, :, : count - full * lanes] = rows[full * lanes :].T
    return panels


@Kernel
def _distances(
    task: int,
    worker: int,
    norm: Norm,
    queries: Rows,
    prototypes: Rows,
    panels: Array,
    step: int,
    groups: Array,
    strips: Array,
    out: Array,
    itemsize: int,
    first_column: int,
    huge: Array,
) -> None:
    block, strip, lanes = groups[worker], strips[worker], panels.shape[2]
    strip_panels, stop = strip.shape[1] // lanes, min((task + 1) * step, len(queries.raw))
    for top in range(task * step, stop, len(block) * TILE_ROWS):
        height = min(len(block) * TILE_ROWS, stop - top)
        for row in range(height):
            prefetch_row(queries, min(top + row + TILE_ROWS, stop - 1))
            copy_row(queries, top + row, block[row // TILE_ROWS, row % TILE_ROWS])
        for first in range(0, len(panels), strip_panels):
            left = first * lanes
            count = min(strip.shape[1], len(prototypes.raw) - left)
            for row in range(height):
                if row % TILE_ROWS == 0 and norm.kind != POWER:
                    some = panels[first : first + strip_panels]
                    difference_strip(norm, block[row // TILE_ROWS], some, strip)
                sums = strip[row % TILE_ROWS]
                cells = out[top + row, (first_column + left) * itemsize :]
                if norm.kind == POWER or report_sums(norm, sums, count, cells, itemsize):
                    for at in range(count):
                        if norm.kind == POWER or is_doubtful(norm, sums[at], itemsize):
                            exact = distance(norm, queries, top + row, prototypes, left + at)
                            store_distance(cells, itemsize, at, exact)
                            if not exact <= _LARGEST_SINGLE:
                                huge[0] = True


def seconds_per_pair(norm: Norm) -> float:
    rate = 1 if norm.kind != POWER else 10 if norm.p.is_integer() and norm.p <= 32 else 400
    return (len(norm.scale) * rate + 30) * SECONDS_PER_TERM


class Targets:
    """Prototypes, packed to have their distances to many queries taken."""

    def __init__(self, norm: Norm, prototypes: Array) -> None:
        self._norm, self._rows, self._count = norm, as_rows(prototypes), len(prototypes)
        self._panels = pack_columns(prototypes)

    def fill(self, queries: Array, out: Array, workers: int, first_column: int = 0) -> bool:
        """Write the distances into the C-ordered `out`, from `first_column` on.

        Returns whether any is NaN or beyond float32, and so worth a closer look.
        """
        panels, width = self._panels, queries.shape[1]
        seconds = self._count * seconds_per_pair(self._norm)
        step = rows_per_task(len(queries), seconds, workers, TILE_ROWS)
        tasks = ceil_div(len(queries), step)
        workers = min(workers, tasks)
        strip_panels = min(
            len(panels),
            _STRIP_COLUMNS // panels.shape[2],
            TUNING.panel_bytes // panels[0].nbytes + 1,
        )
        # Queries are held in a block only so that they share each strip of panels.
        groups = 1 if strip_panels == len(panels) else min(16, 2**14 // width + 1)
        _distances(
            tasks,
            workers,
            self._norm,
            as_rows(queries),
            self._rows,
            panels,
            step,
            np.zeros((workers, groups, TILE_ROWS + _SPARE_ROWS, width)),
            np.zeros((workers, TILE_ROWS + _SPARE_ROWS, strip_panels * panels.shape[2])),
            out.view(np.uint8),
            out.itemsize,
            first_column,
            huge := np.zeros(1, bool),
        )
        return bool(huge[0])


@Kernel
def _paired(
    task: int, worker: int, norm: Norm, xs: Rows, zs: Rows, step: int, each: int, out: Array
) -> None:
    for row in range(task * step, min((task + 1) * step, len(out))):
        out[row] = distance(norm, xs, row // each, zs, row)


def paired_distances(norm: Norm, queries: Array, prototypes: Array, workers: int) -> Array:
    """Each query's distances to its own equal share of the prototypes, in order."""
    out = np.empty(len(prototypes))
    step = rows_per_task(len(out), 4 * seconds_per_pair(norm), workers)
    xs, zs, each = as_rows(queries), as_rows(prototypes), len(prototypes) // len(queries)
    _paired(ceil_div(len(out), step), workers, norm, xs, zs, step, each, out)
    refuse_overflow(out)
    return out


@Kernel
def _products(
    task: int,
    worker: int,
    rows: Rows,
    centre: Array,
    panels: Array,
    step: int,
    groups: Array,
    strips: Array,
    out: Array,
) -> None:
    group, strip, stop = groups[worker], strips[worker], min((task + 1) * step, len(out))
    for top in range(task * step, stop, TILE_ROWS):
        height = min(TILE_ROWS, stop - top)
        for row in range(height):
            centre_row(rows, top + row, centre, group[row])
        product_strip(group, panels, strip)
        for row in range(height):
            for column in range(out.shape[1]):
                out[top + row, column] = strip[row, column]


class LinearMap:
    """row -> matrix @ (row - centre). Unlike BLAS, the same bits for a row in any batch."""

    def __init__(self, matrix: Array, centre: Array) -> None:
        self._panels, self._outputs = pack_columns(matrix), len(matrix)
        self._centre = np.array(centre, np.float64)

    def __call__(self, block: Array, workers: int) -> Array:
        out = np.empty((len(block), self._outputs))
        step = rows_per_task(len(block), self._panels.size * SECONDS_PER_TERM, workers, TILE_ROWS)
        groups = np.zeros((workers, TILE_ROWS + _SPARE_ROWS, block.shape[1]))
        strips = np.zeros(
            (workers, TILE_ROWS + _SPARE_ROWS, round_up(self._outputs, self._panels.shape[2]))
        )
        arguments = as_rows(block), self._centre, self._panels, step, groups, strips, out
        _products(ceil_div(len(block), step), workers, *arguments)
        return out
