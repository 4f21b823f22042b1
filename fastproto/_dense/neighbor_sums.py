"""Running sums of each query's neighbours, from which their means are taken."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, add_centred_row, as_rows, copy_row
from fastproto._data.table import Table
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run

_CELLS_WORTH_THREADS = 2**16


class _SumWork(NamedTuple):
    origins: Rows
    rows: Rows
    neighbors: Any
    weights: Any
    ks: Any
    origin_copies: Any  # scratch (workers, width)


@Kernel
def _sum_neighbors(query: int, worker: int, work: _SumWork, out: Array) -> None:
    origin, taken = work.origin_copies[worker], 0
    neighbors, weights = work.neighbors[query], work.weights[query]
    copy_row(work.origins, query, origin)
    for at in range(len(work.ks)):
        total, earlier = out[query, at], out[query, max(0, at - 1)]
        for column in range(work.rows.width):
            total[column] = earlier[column] if at else 0.0
        while taken < work.ks[at]:
            add_centred_row(work.rows, neighbors[taken], origin, weights[taken], total)
            taken += 1


def neighbor_sums(
    table: Table, neighbors: Array, weights: Array, origins: Array, ks: Array, run: Run
) -> Array:
    """(m, len(ks), d): for each ascending k, the sum of the first k `weight * (row - origin)`.

    `neighbors` are indices into the table, and may be anything where their weight is zero.
    """
    rows, neighbors = table.values, np.where(weights > 0, neighbors, 0)
    if not table.is_native:
        rows = table.block(neighbors.ravel(), run)
        neighbors = np.arange(neighbors.size, dtype=np.int64).reshape(neighbors.shape)
    out = np.empty((len(origins), len(ks), table.width))
    workers = run.workers if neighbors.size * table.width > _CELLS_WORTH_THREADS else 1
    copies = scratch(workers, table.width)
    work = _SumWork(as_rows(origins), as_rows(rows), neighbors, weights, ks, copies)
    _sum_neighbors(len(out), workers, work, out)
    return out
