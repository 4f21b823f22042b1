"""One task: some row panels of queries against some panels of prototypes.

A tile is a record. It has the two compiled methods declared here, and `emit_sums(e, row_panel,
panel)`, which gives (A, B) for each query of the row panel and each vector of the panel.
"""

import math
import operator
from functools import reduce
from typing import Any, NamedTuple

from numba import types

from fastproto._jit.compiling import inline
from fastproto._jit.ir import F32, I64, Emitter, Pointer, Value, emitted
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.records import record_method
from fastproto._jit.target import LANES, TARGET
from fastproto._search.collectors.collector import Batch, cutoff, keep
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob
from fastproto._search.quantize.tiles import lowest_bit

# The queries in a tile, and the vectors of prototypes. Their sums take half the registers.
TILE_HEIGHT, VECTORS = 4, TARGET.vector_registers // 16
PANEL_LANES = VECTORS * LANES
# A worker's float32 scratch has the last tile's A and B, and then by query a slope, an intercept
# and a 64-bit mask of the lanes that passed.
_SECOND_SUMS, _SLOPES = TILE_HEIGHT * PANEL_LANES, 2 * TILE_HEIGHT * PANEL_LANES
_INTERCEPTS, _MASKS, SCRATCH_SIZE = (_SLOPES + step * TILE_HEIGHT for step in (1, 2, 4))

Sums = list[list[tuple[Value, Value]]]


@record_method
def threshold_line(tile: Any, query: int, sign: float, worst: float) -> tuple[float, float]:
    """A slope and an intercept that let through every pair whose score is `worst` or better."""
    raise NotImplementedError


@record_method
def pair_distance(
    tile: Any, job: KernelJob, query: int, position: int, sums: tuple[float, float]
) -> float:
    """The exact distance of a pair that passed."""
    raise NotImplementedError


@emitted(types.int64, inline=False)
def _sweep(
    e: Emitter,
    tile: Any,
    row_panel: Pointer,
    panels: Pointer,
    first: Value,
    stop: Value,
    sign: Value,
    state: Pointer,
) -> Value:
    """Run tiles until one has a pair that passes, and store that one's sums and masks.

    Returns its panel, or `stop` if there is none.
    """
    for at in e.loop(first, stop):
        sums, masks = tile.emit_sums(e, row_panel, panels.row(at)), []
        for row, vectors in enumerate(sums):
            slope, intercept = state.load(_SLOPES + row), state.load(_INTERCEPTS + row)
            by_vector = (
                (a * sign.to(F32) <= b.like(intercept).plus_product(b, slope)).bitmask()
                << v * LANES
                for v, (a, b) in enumerate(vectors)
            )
            masks.append(reduce(operator.or_, by_vector))
        with e.when(reduce(operator.or_, masks) > 0, likely=False):
            for row, vectors in enumerate(sums):
                (state + _MASKS).view(I64).store(row, masks[row])
                for v, (a, b) in enumerate(vectors):
                    state.store(row * PANEL_LANES + v * LANES, a)
                    state.store(_SECOND_SUMS + row * PANEL_LANES + v * LANES, b)
            e.return_early(at)
    return stop


@emitted(types.int64)
def _passing_lanes(e: Emitter, state: Pointer, row: Value) -> Value:
    return (state + _MASKS).view(I64).load(row)


class TileWork(NamedTuple):
    tile: Any
    row_panels: Any
    panels: Any
    step: Any  # the row panels in a task
    parts: Any
    cached_panels: Any  # the panels that all of a task's row panels meet before it moves on
    scratch: Any  # float32 (workers, SCRATCH_SIZE)
    batches: Batch


@inline
def _set_threshold(job: KernelJob, tile: Any, part: int, query: int, state: Array) -> None:
    slope, intercept = 0.0, -math.inf  # For padding.
    if query < len(job.queries.raw):
        slope, intercept = threshold_line(tile, query, job.sign, cutoff(job.collector, part, query))
    state[_SLOPES + query % TILE_HEIGHT], state[_INTERCEPTS + query % TILE_HEIGHT] = (
        slope,
        intercept,
    )


@inline
def _keep_passing(
    job: KernelJob, work: TileWork, worker: int, part: int, query: int, panel: int
) -> bool:
    """Returns whether it kept any."""
    state, row = work.scratch[worker], query % TILE_HEIGHT
    batch, count = Batch(work.batches.scores[worker], work.batches.ids[worker]), 0
    lanes = _passing_lanes(state, row)
    while lanes:
        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
        position, at = panel * PANEL_LANES + lane, row * PANEL_LANES + lane
        if position < len(job.ids) and allows(job.row_filter, query, job.ids[position]):
            sums = state[at], state[_SECOND_SUMS + at]
            score = job.sign * pair_distance(work.tile, job, query, position, sums)
            batch.scores[count], batch.ids[count] = score, job.ids[position]
            count += score <= cutoff(job.collector, part, query)
    if count:
        keep(job.collector, part, query, batch, count)
    return count > 0


@Kernel
def scan_two_sums(task: int, worker: int, job: KernelJob, work: TileWork) -> None:
    (block, part), n_panels = divmod(task, work.parts), len(work.panels)
    tile, panels, state = work.tile, work.panels, work.scratch[worker]
    stop_panel = n_panels * (part + 1) // work.parts
    for first in range(n_panels * part // work.parts, stop_panel, work.cached_panels):
        stop = min(first + work.cached_panels, stop_panel)
        for row_panel in task_rows(block, work.step, len(work.row_panels)):
            for query in range(row_panel * TILE_HEIGHT, (row_panel + 1) * TILE_HEIGHT):
                _set_threshold(job, tile, part, query, state)
            panel = first - 1
            while True:
                panel = _sweep(
                    tile, work.row_panels[row_panel], panels, panel + 1, stop, job.sign, state
                )
                if panel == stop:
                    break
                for query in task_rows(row_panel, TILE_HEIGHT, len(job.queries.raw)):
                    if _keep_passing(job, work, worker, part, query, panel):
                        _set_threshold(job, tile, part, query, state)
