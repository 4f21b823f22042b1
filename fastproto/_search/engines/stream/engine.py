"""The stream as the planner and the searcher see it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastproto._dense.norms import SQUARES, Norm
from fastproto._jit import tuning
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.inner_product import InnerProduct
from fastproto._metrics.metric import Metric
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.engine import BuiltEngine, Engine, Problem, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.stream import estimates
from fastproto._search.engines.stream.coding import LARGEST_GAIN, WIDEST_ROWS
from fastproto._search.engines.stream.layout import Layout
from fastproto._search.engines.stream.variants import stream
from fastproto._search.job import Job, KernelJob
from fastproto._search.survey import PlanningContext


@Kernel
def _stream_job(
    task: int,
    worker: int,
    job: KernelJob,
    layout: Layout,
    variant: Any,
    scratch: Array,
    saw_uncoded: Array,
) -> None:
    if not stream(task, worker, job, layout, variant, scratch):
        saw_uncoded[0] = True


def can_encode(norm: Norm) -> bool:
    """Whether rows have float32 codes under these weights."""
    if len(norm.scale) > WIDEST_ROWS:
        return False
    weights = norm.scale[norm.scale != 0] if norm.weighted else None
    return weights is None or bool(((weights > 1 / LARGEST_GAIN) & (weights < LARGEST_GAIN)).all())


@tuning.cached
def _stand_in(width: int, is_product: bool, is_weighted: bool) -> Metric:
    """One metric for all that take the same time, so that searches can share their estimates."""
    if is_product:
        return InnerProduct(width)
    return Minkowski(width, scale=np.full(width, 2.0) if is_weighted else None)


def _by_cost(problem: Problem) -> Problem:
    metric = problem.metric
    is_weighted = metric.norm is not None and metric.norm.weighted
    return problem._replace(metric=_stand_in(metric.prepared_width, metric.is_product, is_weighted))


_estimate = tuning.cached(estimates.screened)


@tuning.cached
def _variant_and_layout(
    problem: Problem, rank: float, filters_first: bool
) -> tuple[Any, Layout, int]:
    expected = _estimate(problem, rank, filters_first)
    layout, workers = expected.layout(problem, rank)
    return expected.variant, layout._replace(filters_first=filters_first or None), workers


def _filters_first(job: Job) -> bool:
    """Whether the filter may hide too many rows for a higher rank to allow for them."""
    return job.row_filter.max_excluded == math.inf


class Stream(Engine, BuiltEngine):
    name = "stream"
    is_fallback = True
    serves_sections = builds_nothing = True
    # It never gives a query up, so masses of ties can make a step thirty times as long as planned.
    step_share = 0.125

    def applies(self, metric: Metric) -> bool:
        if metric.is_product:
            return metric.width <= WIDEST_ROWS
        return metric.norm is not None and metric.norm.kind == SQUARES and can_encode(metric.norm)

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        expected = _estimate(_by_cost(problem), problem.k if problem.is_ranked else math.inf)
        yield SearchPlan(
            self,
            expected.query_seconds,
            call_seconds=expected.call_seconds + cost_model.python_seconds(problem, COSTS.call),
            skips_check=problem.metric.is_euclidean or problem.metric.is_product,
        )

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        return 0

    def build(self, plan: SearchPlan, metric: Metric, rows: Array, workers: int) -> BuiltEngine:
        return self

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        collector, n_rows, n_queries = job.collector, len(job.ids), len(job.queries)
        sizes = n_rows, n_queries, min(collector.k, n_rows), collector.sign, run.workers
        traits = {"has_sections": collector.sections is not None, "is_ranked": collector.is_ranked}
        problem = Problem(job.metric, *sizes, TUNING.plan_for, **traits)
        hidden = 0 if _filters_first(job) else job.row_filter.max_excluded
        rank = collector.k + hidden if collector.is_ranked else math.inf
        variant, layout, workers = _variant_and_layout(_by_cost(problem), rank, _filters_first(job))
        scratch, saw_uncoded = np.empty(workers * layout.scratch_words, np.int32), np.zeros(1, bool)

        def search(kernel_job: KernelJob) -> None:
            n_tasks = layout.n_tasks(n_queries)
            _stream_job(n_tasks, workers, kernel_job, layout, variant, scratch, saw_uncoded)
            if saw_uncoded[0]:
                job.check_rows()

        return job.run(search, layout.shares)

    def compile_for(self, job: Job) -> None:
        layout = Layout(0, 0, 0, 0, 0, filters_first=_filters_first(job) or None)

        def launch_no_tasks(kernel_job: KernelJob) -> None:
            for variant in estimates.screened_variants(
                job.metric, len(job.queries), _filters_first(job)
            ):
                _stream_job(
                    0, 1, kernel_job, layout, variant, np.empty(0, np.int32), np.empty(0, bool)
                )

        job.run(launch_no_tasks)


STREAM = Stream()
