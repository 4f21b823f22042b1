"""The engine with no screen: nothing to build, and an exact distance for every pair."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows, copy_row
from fastproto._dense.distances import distance, for_section
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._jit.compiling import Record, inline, record_method
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import Batch, cutoff, keep, make_batches, queries_for
from fastproto._search.engine import BuiltEngine, Engine, SearchPlan
from fastproto._search.engines.cost_model import ranking_changes
from fastproto._search.filters import allows
from fastproto._search.job import Job, KernelJob, part_stop, share_of_rows
from fastproto._search.problem import PlanningContext, Problem

_ROWS_BETWEEN_WORKERS = 16  # Keeps two workers' copies of a query off one cache line.
_SMALLEST_BATCH = 32
_BATCHED_RANKING = 0.4  # Ranking a batch at a time costs this share of ranking each change alone.


@record_method
def fetch_query(staging: Any, queries: Any, query: int, worker: int) -> tuple[Any, int]:
    """Rows in which the query is quick to read again and again, and its index there."""
    raise NotImplementedError


class _AsFloat64(NamedTuple):
    copies: Array  # scratch: each worker's current query
    rows: Rows  # the same memory

    @inline
    def fetch_query(self, queries: Rows, query: int, worker: int) -> tuple[Rows, int]:
        copy_row(queries, query, self.copies[worker * _ROWS_BETWEEN_WORKERS])
        return self.rows, worker * _ROWS_BETWEEN_WORKERS


class _InPlace(NamedTuple):
    unused: int = 0

    @inline
    def fetch_query(self, queries: Any, query: int, worker: int) -> tuple[Any, int]:
        return queries, query


def _staging_for(queries: Any, workers: int) -> _AsFloat64 | _InPlace:
    if not isinstance(queries, np.ndarray):
        return _InPlace()
    copies = np.empty((workers * _ROWS_BETWEEN_WORKERS, queries.shape[1]))
    return _AsFloat64(copies, as_rows(copies))


class _DirectWork(NamedTuple):
    step: int  # the queries in a task
    parts: int
    cached_rows: int  # the prototypes that all of a task's queries meet before it moves on
    batch_size: int
    batches: Batch
    staging: Record


@Kernel
def _search_directly(task: int, worker: int, job: KernelJob, work: _DirectWork) -> None:
    block, share = divmod(task, work.parts)
    first, stop_row, part = share_of_rows(job, share, work.parts)
    batch = Batch(work.batches.scores[worker], work.batches.ids[worker])
    while first < stop_row:
        while part_stop(job, part) <= first:
            part += 1
        stop = min(first + work.cached_rows, stop_row, part_stop(job, part))
        metric = for_section(job.metric, part)
        queries = task_rows(block, work.step, len(job.queries.raw))
        for query in queries_for(job.collector, part, queries):
            staged, copy = fetch_query(work.staging, job.queries, query, worker)
            for start in range(first, stop, work.batch_size):
                size = min(work.batch_size, stop - start)
                # Two loops, so that no branch has to wait for a distance.
                for at in range(size):
                    found = distance(metric, staged, copy, job.prototypes, start + at)
                    batch.scores[at] = job.sign * found
                count = 0
                worst = cutoff(job.collector, part, query)
                for at in range(size):
                    score, row_id = batch.scores[at], job.ids[start + at]
                    batch.scores[count], batch.ids[count] = score, row_id
                    count += (score <= worst) & allows(job.row_filter, query, row_id)
                if count:
                    keep(job.collector, part, query, batch, count)
        first = stop


class Direct(Engine, BuiltEngine):
    name = "direct"
    is_fallback = True
    serves_sections = builds_nothing = True
    has_screen = False

    def applies(self, metric: Metric, sign: float) -> bool:
        return True

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        count = problem.n_prototypes
        ranking = _BATCHED_RANKING * COSTS.ranking * ranking_changes(problem, count)
        yield SearchPlan(self, count * problem.metric.seconds_per_distance + ranking)

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        return 0

    def build(self, plan: SearchPlan, metric: Metric, rows: Array, workers: int) -> BuiltEngine:
        return self

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        blocks, parts = job.share_out(plan.query_seconds, run.workers, least_queries=4)
        workers = blocks * parts
        n_queries = len(job.queries)
        batch_size = max(_SMALLEST_BATCH, 2 * job.collector.k)
        row_bytes = job.prototypes.nbytes // len(job.prototypes)
        work = _DirectWork(
            step=ceil_div(n_queries, blocks),
            parts=parts,
            cached_rows=max(4 * job.collector.k, 2 * TUNING.panel_bytes // row_bytes),
            batch_size=batch_size,
            batches=make_batches(workers, batch_size),
            staging=_staging_for(job.queries, workers),
        )
        return job.run(
            lambda kernel_job: _search_directly(workers, workers, kernel_job, work), parts
        )


DIRECT = Direct()
