"""A shard packed for a tile of two sums: what a search of it costs, and its tasks."""

import math
from typing import Any

import numpy as np

from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array, scratch
from fastproto._jit.run import Run, ceil_div, round_up
from fastproto._jit.tuning import TUNING
from fastproto._search.collectors.collector import make_batches
from fastproto._search.engine import BuiltEngine, Engine, Problem, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.two_sums.kernel import (
    PANEL_LANES,
    SCRATCH_SIZE,
    TILE_HEIGHT,
    TileWork,
    scan_two_sums,
)
from fastproto._search.job import Job

_STEPS_TO_END_A_TILE = 5


class TwoSumEngine(Engine):
    step_share = 0.125  # Masses of ties all pass their thresholds.

    def plan_for(
        self, problem: Problem, steps: int, packing: float, candidate_seconds: float
    ) -> SearchPlan:
        """From a tile's steps, and the seconds to pack one row and to take up one pair."""
        count, python = problem.n_prototypes, cost_model.python_seconds(problem, COSTS.call)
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
        workers, step = blocks * parts, ceil_div(len(row_panels), n_blocks)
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
