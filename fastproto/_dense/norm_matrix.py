"""All the distances between two blocks of rows under a weighted p-norm.

Tiles fill a strip with sums, and the strip is then turned into distances. The few sums that may
have underflowed or overflowed are taken again, one by one.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import DOUBLES, SINGLES, Rows, as_rows, copy_row, prefetch
from fastproto._dense import norms
from fastproto._dense.norms import Norm
from fastproto._dense.tiles import STRIP_ROWS, emit_strip, pack_panels
from fastproto._jit import TUNING, Array
from fastproto._jit.ir import F32, F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import DOUBLE_LANES, TILE_ROWS, TILE_VECTORS
from fastproto._jit.tuning import rows_per_task

_STRIP_COLUMNS = 512  # A strip of sums stays in the first-level cache until it is reported.
_MOST_ROW_PANELS = 16
_ROW_PANEL_CELLS = 2**14  # Limits on the queries that a worker holds at a time.
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@emitted(inline=False)
def _difference_strip(e: Emitter, norm: Norm, rows: Pointer, panels: Pointer, out: Pointer) -> None:
    """Combine the differences between TILE_ROWS rows and each prototype in the panels."""

    def step(kind: int, weighted: bool, total: Value, x: Value, z: Value, feature: Value) -> Value:
        return norms.accumulate(
            kind, total, (z - x) * norm.scale.load(feature) if weighted else z - x
        )

    for kind in e.cases(norm.kind, (norms.SQUARES, norms.ABSOLUTE, norms.LARGEST)):
        for weighted in e.cases(norm.weighted, (False, True)):
            for is_narrow in e.cases(panels.shape[2].equals(DOUBLE_LANES), (False, True)):
                n_columns = DOUBLE_LANES if is_narrow else None
                emit_strip(e, rows, panels, partial(step, kind, weighted), out, n_columns)


def _emit_is_doubtful(e: Emitter, norm: Norm, total: Value, itemsize: Value) -> Value:
    """Whether a sum needs the special cases of `norm_distance`, or may overflow the output."""
    is_rooted = norm.kind.equals(norms.SQUARES) & norm.report.equals(norms.PLAIN)
    least = is_rooted.choose(e.constant(norms.SAFE_LEAST, F64), 0.0)
    most_in_float32 = is_rooted.choose(e.constant(1e76, F64), 1e38)
    most = itemsize.equals(SINGLES).choose(most_in_float32, norms.SAFE_MOST)
    # Under the cosine metric, a row of zeros has a sum of about 2 with every other row.
    near_two = norm.report.equals(norms.COSINE).choose(e.constant(1e-9, F64), 0.0)
    return (total < least) | ~(total <= most) | (abs(total - 2.0) < near_two)


def _emit_store(e: Emitter, out: Pointer, itemsize: Value, at: Value, distances: Value) -> None:
    for size in e.cases(itemsize, (SINGLES, DOUBLES)):
        element = F32 if size == SINGLES else F64
        out.view(element).store(at, distances.to(element))


_is_doubtful = emitted(types.boolean)(_emit_is_doubtful)
_store = emitted()(_emit_store)


@emitted(types.boolean)
def _report_sums(
    e: Emitter, norm: Norm, sums: Pointer, count: Value, out: Pointer, itemsize: Value
) -> Value:
    """Store the distances that these sums stand for, and return whether any sum is doubtful."""
    doubts = {lanes: Variable(e.constant(0, lanes=lanes) > 0) for lanes in (DOUBLE_LANES, 1)}
    # The other kinds' sums are their distances, just as a squared distance is.
    as_reported = norm.kind.equals(norms.SQUARES).choose(norm.report, norms.SQUARED)
    for report in e.cases(as_reported, (norms.PLAIN, norms.SQUARED, norms.COSINE)):
        for at, lanes in e.spans(count, tuple(doubts)):
            value = sums.load(at, lanes)
            doubts[lanes].value = doubts[lanes].value | _emit_is_doubtful(e, norm, value, itemsize)
            if report != norms.SQUARED:
                value = value.sqrt() if report == norms.PLAIN else (value * 0.5).min(2.0)
            _emit_store(e, out, itemsize, at, value)
    return doubts[DOUBLE_LANES].value.any() | doubts[1].value


class _MatrixWork(NamedTuple):
    norm: Norm
    queries: Rows
    prototypes: Rows
    panels: Array  # the prototypes again, packed
    step: int  # the queries in a task
    row_panels: Array  # scratch (workers, row_panels, STRIP_ROWS, width): queries as float64
    strips: Array  # scratch (workers, STRIP_ROWS, columns): sums
    out: Array  # the result's bytes
    itemsize: int  # of the result
    first_column: int
    saw_huge: Array  # bool (1,)


@Kernel
def _fill_matrix(task: int, worker: int, work: _MatrixWork) -> None:
    norm, queries, prototypes = work.norm, work.queries, work.prototypes
    row_panels = work.row_panels[worker]
    strip = work.strips[worker]
    itemsize = work.itemsize
    lanes = work.panels.shape[2]
    stop = min((task + 1) * work.step, len(queries.raw))
    panels_per_strip = strip.shape[1] // lanes
    has_tile = norm.kind != norms.POWER
    for top in range(task * work.step, stop, len(row_panels) * TILE_ROWS):
        height = min(len(row_panels) * TILE_ROWS, stop - top)
        for row in range(height):
            prefetch(queries.raw, min(top + row + TILE_ROWS, stop - 1))
            copy_row(queries, top + row, row_panels[row // TILE_ROWS, row % TILE_ROWS])
        for first_panel in range(0, len(work.panels), panels_per_strip):
            left = first_panel * lanes
            count = min(strip.shape[1], len(prototypes.raw) - left)
            for row in range(height):
                if has_tile and row % TILE_ROWS == 0:
                    panels = work.panels[first_panel : first_panel + panels_per_strip]
                    _difference_strip(norm, row_panels[row // TILE_ROWS], panels, strip)
                sums = strip[row % TILE_ROWS]
                cells = work.out[top + row, (work.first_column + left) * itemsize :]
                if has_tile and not _report_sums(norm, sums, count, cells, itemsize):
                    continue
                for at in range(count):
                    if not has_tile or _is_doubtful(norm, sums[at], itemsize):
                        exact = norms.norm_distance(norm, queries, top + row, prototypes, left + at)
                        _store(cells, itemsize, at, exact)
                        if not exact <= _LARGEST_FLOAT32:
                            work.saw_huge[0] = True


class NormMatrix:
    """The `DistanceMatrix` of a weighted p-norm."""

    def __init__(self, norm: Norm, prototypes: Array) -> None:
        self._norm = norm
        self._rows = as_rows(prototypes)
        n_vectors = 1 if len(prototypes) <= DOUBLE_LANES else TILE_VECTORS
        self._panels = pack_panels(prototypes, n_vectors=n_vectors)
        self.seconds_per_distance = norms.seconds_in_tile(norm)
        self._seconds_per_query = len(prototypes) * self.seconds_per_distance
        n_panels, width, lanes = self._panels.shape
        panels_in_cache = TUNING.panel_bytes // (8 * width * lanes) + 1
        panels_per_strip = min(n_panels, _STRIP_COLUMNS // lanes, panels_in_cache)
        # A worker holds several row panels of queries only so that they can share each strip's
        # panels.
        is_one_strip = panels_per_strip == n_panels
        n_row_panels = 1 if is_one_strip else min(_MOST_ROW_PANELS, _ROW_PANEL_CELLS // width + 1)
        self._row_panels_shape = n_row_panels, STRIP_ROWS, width
        self._strip_shape = STRIP_ROWS, panels_per_strip * lanes

    def fill(self, queries: Array, out: Array, workers: int, first_column: int = 0) -> bool:
        step = rows_per_task(len(queries), self._seconds_per_query, workers, TILE_ROWS)
        n_tasks = ceil_div(len(queries), step)
        workers = min(workers, n_tasks)
        work = _MatrixWork(
            norm=self._norm,
            queries=as_rows(queries),
            prototypes=self._rows,
            panels=self._panels,
            step=step,
            row_panels=np.zeros((workers, *self._row_panels_shape)),
            strips=np.zeros((workers, *self._strip_shape)),
            out=out.view(np.uint8),
            itemsize=out.itemsize,
            first_column=first_column,
            saw_huge=np.zeros(1, bool),
        )
        _fill_matrix(n_tasks, workers, work)
        return bool(work.saw_huge[0])
