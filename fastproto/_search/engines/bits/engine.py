"""What counting bits would cost, and how a search is cut into tasks."""

import math
from collections.abc import Iterator

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array, aligned_zeros, scratch
from fastproto._jit.run import Run, ceil_div, round_up
from fastproto._jit.tuning import TUNING, rows_per_task
from fastproto._metrics.bits import BitMetric
from fastproto._metrics.metric import Metric
from fastproto._search import cost_model
from fastproto._search.collectors.collector import make_batches
from fastproto._search.engines.bits.kernel import (
    BIT_PANEL,
    GROUP,
    SCRATCH_SIZE,
    BitWork,
    count_bits,
    pack_bits,
)
from fastproto._search.engines.engine import BuiltEngine, Engine, Problem, SearchPlan
from fastproto._search.job import Job
from fastproto._search.survey import Survey

_MOST_BITS = 2**22  # Float32 holds the counts of such rows exactly.
_STEPS_TO_END_A_TILE = 5


def _packed(bits: Array, lanes: int, workers: int) -> Array:
    count, n_bytes = bits.shape
    out = aligned_zeros((ceil_div(count, lanes), 1 + ceil_div(n_bytes, 4), lanes), np.int32)
    step = rows_per_task(count, 8 * n_bytes * COSTS.pack_bit, workers, lanes)
    pack_bits(ceil_div(count, step), workers, as_rows(bits), step, out)
    return out


class _BitPanels(BuiltEngine):
    def __init__(self, metric: BitMetric, bits: Array, workers: int) -> None:
        self._metric, self._panels = metric, _packed(bits, BIT_PANEL, workers)

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        if (bits := self._metric.as_bits(job.queries)) is None:
            return np.arange(len(job.queries), dtype=np.int64)
        groups = _packed(bits, GROUP, run.workers)
        blocks, parts = job.share_out(plan.query_seconds, run.workers, least_queries=4 * GROUP)
        n_blocks = round_up(ceil_div(len(bits), TUNING.block_rows), blocks)
        workers, step = blocks * parts, ceil_div(len(groups), n_blocks)
        work = BitWork(
            counts=self._metric.counts,
            groups=groups,
            panels=self._panels,
            step=step,
            parts=parts,
            cached_panels=max(1, TUNING.panel_bytes // self._panels[0].nbytes),
            scratch=scratch(workers, SCRATCH_SIZE, np.int32),
            batches=make_batches(workers, BIT_PANEL),
        )
        n_tasks = ceil_div(len(groups), step) * parts
        return job.run(lambda kernel_job: count_bits(n_tasks, workers, kernel_job, work), parts)


class Bits(Engine):
    name = "bits"
    step_share = 0.25  # Masses of ties all pass their gates.

    def applies(self, metric: Metric) -> bool:
        return isinstance(metric, BitMetric) and metric.counts.n_bits <= _MOST_BITS

    def estimate(self, problem: Problem, survey: Survey) -> Iterator[SearchPlan]:
        assert isinstance(problem.metric, BitMetric)
        count, n_bits = problem.n_prototypes, problem.metric.counts.n_bits
        steps = ceil_div(n_bits, 32) + _STEPS_TO_END_A_TILE
        tiles = round_up(count, BIT_PANEL) / problem.target.lanes * steps * COSTS.bit_step
        packing = COSTS.encode_row + n_bits * COSTS.pack_bit
        ranking = cost_model.ranking_changes(problem, count) * (COSTS.ranking + COSTS.query)
        python = cost_model.python_seconds(problem, COSTS.call)
        padding = round_up(problem.n_queries, GROUP) - problem.n_queries
        yield SearchPlan(
            self,
            tiles + packing + ranking,
            build_seconds=python + count * packing,
            call_seconds=python + padding * tiles,
            check_seconds=math.inf,  # It gives up only on queries that are not bits, and for good.
        )

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        assert isinstance(metric, BitMetric)
        return metric.counts.n_bits // 4 + 2 * metric.prepared_width + 8  # With `as_bits`' own.

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        assert isinstance(metric, BitMetric)
        bits = metric.as_bits(rows)
        return None if bits is None else _BitPanels(metric, bits, workers)


BITS = Bits()
