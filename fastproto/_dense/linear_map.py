"""Multiplying rows by a matrix, with the same bits for a row in any batch."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows, centre_row
from fastproto._dense.tiles import STRIP_ROWS, pack_panels, product_strip
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import TILE_ROWS
from fastproto._jit.tuning import rows_per_task


class _MapWork(NamedTuple):
    rows: Rows
    centre: Any
    panels: Any  # the matrix's rows, packed
    step: Any  # the rows in a task
    groups: Any  # scratch (workers, STRIP_ROWS, width): centred rows
    strips: Any  # scratch (workers, STRIP_ROWS, padded outputs): their products


@Kernel
def _map_rows(task: int, worker: int, work: _MapWork, out: Array) -> None:
    group, strip = work.groups[worker], work.strips[worker]
    stop = min((task + 1) * work.step, len(out))
    for top in range(task * work.step, stop, TILE_ROWS):
        height = min(TILE_ROWS, stop - top)
        for row in range(height):
            centre_row(work.rows, top + row, work.centre, group[row])
        product_strip(group, work.panels, strip)
        for row in range(height):
            for column in range(out.shape[1]):
                out[top + row, column] = strip[row, column]


class LinearMap:
    """row -> matrix @ (row - centre)."""

    def __init__(self, matrix: Array, centre: Array) -> None:
        self._panels, self._n_outputs = pack_panels(matrix), len(matrix)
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
            groups=np.zeros((workers, STRIP_ROWS, width)),
            strips=np.zeros((workers, STRIP_ROWS, n_panels * lanes)),
        )
        _map_rows(ceil_div(len(block), step), workers, work, out)
        return out
