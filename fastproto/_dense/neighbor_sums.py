"""Running sums of each query's neighbours, from which their means are taken."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import NATIVE_SIZES, Rows, as_rows, copy_row, read_as
from fastproto._data.table import Table
from fastproto._jit.ir import F64, Emitter, Pointer, Variable, emitted
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run
from fastproto._jit.target import DOUBLE_LANES

_CELLS_WORTH_THREADS = 2**16


class _SumWork(NamedTuple):
    origins: Rows
    rows: Rows
    neighbors: Any
    weights: Any
    ks: Any
    origin_copies: Any  # scratch (workers, width)


@emitted()
def _sum_list(
    e: Emitter, work: _SumWork, neighbors: Pointer, weights: Pointer, origin: Pointer, out: Pointer
) -> None:
    """A few columns at a time, so that the sums stay in registers."""
    for itemsize in e.cases(work.rows.itemsize, NATIVE_SIZES):
        for column, lanes in e.spans(work.rows.width, (8 * DOUBLE_LANES, DOUBLE_LANES, 1)):
            total, taken = Variable(e.constant(0.0, F64, lanes)), Variable(e.constant(0))
            for at in e.loop(0, work.ks.shape[0]):
                for member in e.loop(taken.value, work.ks.load(at)):
                    row = work.rows.raw.row(neighbors.load(member))
                    difference = read_as(itemsize, row, column, lanes) - origin.load(column, lanes)
                    total.value = total.value.plus_product(difference, weights.load(member))
                taken.value = work.ks.load(at)
                out.row(at).store(column, total.value)


@Kernel
def _sum_neighbors(query: int, worker: int, work: _SumWork, out: Array) -> None:
    origin = work.origin_copies[worker]
    copy_row(work.origins, query, origin)
    for at in range(out.shape[1]):
        _sum_list(work, work.neighbors[query, at], work.weights[query, at], origin, out[query, at])


def neighbor_sums(
    table: Table, neighbors: Array, weights: Array, origins: Array, ks: Array, run: Run
) -> Array:
    """(m, c, len(ks), d): for each ascending k, the sum of the first k `weight * (row - origin)`.

    Each query has c lists of `neighbors`. Those are indices into the table, and may be anything
    where their weight is zero.
    """
    weights = np.ascontiguousarray(weights)
    rows, neighbors = table.values, np.ascontiguousarray(np.where(weights > 0, neighbors, 0))
    if not table.is_native:
        rows = table.block(neighbors.ravel(), run)
        neighbors = np.arange(neighbors.size, dtype=np.int64).reshape(neighbors.shape)
    out = np.empty((*neighbors.shape[:2], len(ks), table.width))
    workers = run.workers if neighbors.size * table.width > _CELLS_WORTH_THREADS else 1
    copies = scratch(workers, table.width)
    work = _SumWork(as_rows(origins), as_rows(rows), neighbors, weights, ks, copies)
    _sum_neighbors(len(out), workers, work, out)
    return out
