"""One task: some row panels of queries against some panels of prototypes.

A tile is a record. It has the two compiled methods declared here, and `emit_sums(e, row_panel,
panel)`, which gives (A, B) for each query of the row panel and each vector of the panel.
"""

import math
import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._jit.compiling import Record, inline, record_method
from fastproto._jit.ir import F32, I64, Emitter, Pointer, Value, emitted
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import LANES, TARGET
from fastproto._search.collectors.collector import Batch, cutoff, keep, make_batches
from fastproto._search.engine import BuiltEngine, Engine, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.filters import allows
from fastproto._search.job import Job, KernelJob
from fastproto._search.problem import Problem
from fastproto._search.quantize.tiles import lowest_bit

# The queries in a tile, and the vectors of prototypes. Their sums take half the registers.
TILE_HEIGHT, VECTORS = 4, TARGET.vector_registers // 16
PANEL_LANES = VECTORS * LANES
# A worker's float32 scratch has the last tile's A and B, and then by query a slope, an intercept
# and a 64-bit mask of the lanes that passed.
_SECOND_SUMS = TILE_HEIGHT * PANEL_LANES
_SLOPES = 2 * TILE_HEIGHT * PANEL_LANES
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
        sums = tile.emit_sums(e, row_panel, panels.row(at))
        masks = []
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
    tile: Record
    row_panels: Array
    panels: Array
    step: int  # the row panels in a task
    parts: int
    cached_panels: int  # the panels that all of a task's row panels meet before it moves on
    scratch: Array  # float32 (workers, SCRATCH_SIZE)
    batches: Batch


@inline
def _set_threshold(job: KernelJob, tile: Any, part: int, query: int, state: Array) -> None:
    slope, intercept = 0.0, -math.inf  # For padding.
    if query < len(job.queries.raw):
        slope, intercept = threshold_line(tile, query, job.sign, cutoff(job.collector, part, query))
    state[_SLOPES + query % TILE_HEIGHT] = slope
    state[_INTERCEPTS + query % TILE_HEIGHT] = intercept


@inline
def _keep_passing(
    job: KernelJob, work: TileWork, worker: int, part: int, query: int, panel: int
) -> bool:
    """Verify the pairs that passed the last tile, and return whether any was kept."""
    state = work.scratch[worker]
    row = query % TILE_HEIGHT
    batch = Batch(work.batches.scores[worker], work.batches.ids[worker])
    count = 0
    lanes = _passing_lanes(state, row)
    while lanes:
        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
        position = panel * PANEL_LANES + lane
        at = row * PANEL_LANES + lane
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
    (block, part) = divmod(task, work.parts)
    n_panels = len(work.panels)
    tile = work.tile
    panels = work.panels
    state = work.scratch[worker]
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


_STEPS_TO_END_A_TILE = 5


class TwoSumEngine(Engine):
    step_share = 0.125  # Masses of ties all pass their thresholds.

    def plan_for(
        self, problem: Problem, steps: int, packing: float, candidate_seconds: float
    ) -> SearchPlan:
        """A plan, from a tile's steps and the seconds to pack a row and to take up a pair."""
        count = problem.n_prototypes
        python = cost_model.python_seconds(problem, COSTS.call)
        vectors = round_up(count, PANEL_LANES) / problem.target.lanes
        tiles = vectors * (steps + _STEPS_TO_END_A_TILE) * COSTS.two_sum_step
        passing = min(count, PANEL_LANES + cost_model.ranking_changes(problem, count))
        padding = round_up(problem.n_queries, TILE_HEIGHT) - problem.n_queries
        return SearchPlan(
            self,
            tiles + packing + passing * (COSTS.ranking + COSTS.candidate + candidate_seconds),
            build_seconds=python + count * packing,
            call_seconds=python + padding * tiles,
            candidate_seconds=math.inf,  # It gives up only on queries that it can never pack.
        )


class TwoSumShard(BuiltEngine):
    panels: Array

    def pack_queries(self, queries: Array, workers: int) -> tuple[Any, Array] | None:
        """The tile's record and the row panels. None if these prepared queries do not suit it."""
        raise NotImplementedError

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        if (packed := self.pack_queries(job.queries, run.workers)) is None:
            return np.arange(len(job.queries), dtype=np.int64)
        tile, row_panels = packed
        blocks, parts = job.share_out(
            plan.query_seconds, run.workers, least_queries=4 * TILE_HEIGHT
        )
        n_blocks = round_up(ceil_div(len(job.queries), TUNING.block_rows), blocks)
        workers = blocks * parts
        step = ceil_div(len(row_panels), n_blocks)
        work = TileWork(
            tile=tile,
            row_panels=row_panels,
            panels=self.panels,
            step=step,
            parts=parts,
            cached_panels=max(1, TUNING.panel_bytes // self.panels[0].nbytes),
            scratch=scratch(workers, SCRATCH_SIZE, np.float32),
            batches=make_batches(workers, PANEL_LANES),
        )
        n_tasks = ceil_div(len(row_panels), step) * parts
        return job.run(lambda kernel_job: scan_two_sums(n_tasks, workers, kernel_job, work), parts)
