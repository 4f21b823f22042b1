"""The stream's plans, one for each kernel variant, and its fused form for small searches.

A fused search is one launch of the usual kernel, with all that it needs worked out beforehand.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import Rows
from fastproto._dense.norms import SQUARES
from fastproto._jit import COSTS, TUNING, Array, Run, tuning
from fastproto._jit.compiling import Record, new_record
from fastproto._metrics.inner_product import InnerProduct
from fastproto._metrics.metric import ExactNorm, Metric, ProductScreen, SectionScreen
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import FusedResult
from fastproto._search.collectors.sorted_lists import SortedLists, merged_parts
from fastproto._search.engine import BuiltEngine, Engine, FusedPlan, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.stream import estimates
from fastproto._search.engines.stream.coding import WIDEST_ROWS
from fastproto._search.engines.stream.estimates import Choice, Estimate
from fastproto._search.engines.stream.layout import Layout
from fastproto._search.engines.stream.variants import Unscreened, stream
from fastproto._search.job import IS_WARMING_UP, NO_SECTIONS, Job, KernelJob, compile_fallbacks
from fastproto._search.problem import PlanningContext, Problem, problem_for

_INT32 = np.dtype(np.int32)
_INT64 = np.dtype(np.int64)


class _Launch(NamedTuple):
    n_tasks: int
    workers: int
    scratch_words: int
    result_shape: tuple[int, int, int]
    layout: Layout


class StreamFusedPlan(FusedPlan):
    """The quickest of the `screened` variants, or no screen at all."""

    def __init__(self, problem: Problem, list_length: int, screened: list[Estimate]) -> None:
        offered = screened
        if not isinstance(problem.metric.screen, ProductScreen):
            offered = [estimates.unscreened(problem), *screened]
        self._estimate = min(offered, key=lambda each: each.seconds(problem))
        self._variant = self._estimate.choice.variant()
        self.engine_name = "direct" if isinstance(self._variant, Unscreened) else "stream"
        self.seconds = self._estimate.seconds(problem)
        self.screens_metric = bool(screened)
        # A stand-in, so that a cached plan holds none of the caller's parameters.
        self._problem = problem._replace(
            metric=Metric(problem.metric.prepared_width), k=list_length
        )
        self._wants_threads = self.seconds >= 2 * TUNING.task_seconds
        self._launches: dict[int, _Launch] = {}

    def _launch_on(self, workers: int) -> _Launch:
        problem = self._problem._replace(workers=workers)
        layout, used = self._estimate.layout(problem)
        self._launches[workers] = launch = _Launch(
            n_tasks=layout.n_tasks(problem.n_queries),
            workers=used,
            scratch_words=used * layout.scratch_words,
            result_shape=(layout.shares, problem.n_queries, problem.k),
            layout=layout,
        )
        return launch

    def search(
        self,
        queries: Rows,
        prototypes: tuple[Rows, Array],
        row_filter: Record,
        exact: Record,
        sign: float,
        ceiling: float,
        run: Run,
    ) -> FusedResult | None:
        workers = run.workers if self._wants_threads else 1
        launch = self._launches.get(workers) or self._launch_on(workers)
        n_tasks, workers, scratch_words, shape, layout = launch
        scores = np.empty(shape)
        ids = np.empty(shape, _INT64)
        scratch = np.empty(scratch_words, _INT32)
        lists = new_record(SortedLists, (scores, ids))
        rows, row_ids = prototypes
        fields = exact, lists, row_filter, queries, rows, row_ids, sign, shape[2], NO_SECTIONS
        job = new_record(KernelJob, fields)
        if stream(n_tasks, workers, job, layout, self._variant, scratch, ceiling):
            return None
        if IS_WARMING_UP.get():
            compile_fallbacks(job)
        return merged_parts(lists) if shape[0] > 1 else (scores[0], ids[0])


@tuning.cached
def _stand_in(width: int, is_product: bool, is_weighted: bool) -> Metric:
    """One metric for all that take the same time, so that searches can share their estimates."""
    if is_product:
        return InnerProduct(width)
    return Minkowski(width, scale=np.full(width, 2.0) if is_weighted else None)


def _by_cost(problem: Problem) -> tuple[Problem, type]:
    """The problem with a stand-in for its metric, and the kind of screen that the metric has."""
    metric = problem.metric
    screen = metric.screen
    is_weighted = isinstance(screen, ExactNorm) and screen.norm.weighted
    stand_in = _stand_in(metric.prepared_width, isinstance(screen, ProductScreen), is_weighted)
    return problem._replace(metric=stand_in), type(screen)


_estimates = tuning.cached(estimates.screened)


@tuning.cached
def _launch_for(problem: Problem, kind: type, choice: Choice) -> tuple[Record, Layout, int]:
    """A job's variant, layout and threads.

    A job may be smaller than the search that was planned. If the plan's variant cannot serve it,
    the quickest one that can is used.
    """
    offered = _estimates(problem, kind)
    best = min(offered, key=lambda each: (each.choice != choice, each.seconds(problem)))
    return best.choice.variant(), *best.layout(problem)


class Stream(Engine, BuiltEngine):
    name = "stream"
    is_fallback = True
    serves_sections = builds_nothing = True
    # It never gives a query up, so masses of ties can make a step thirty times as long as planned.
    step_share = 0.125

    def applies(self, metric: Metric, sign: float) -> bool:
        screen = metric.screen
        if metric.prepared_width > WIDEST_ROWS:
            return False
        if isinstance(screen, ExactNorm):
            return screen.norm.kind == SQUARES and screen.has_moderate_weights
        if isinstance(screen, SectionScreen):
            return screen.has_moderate_weights
        return isinstance(screen, ProductScreen)

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        metric = problem.metric
        skips_check = metric.is_euclidean or isinstance(metric.screen, ProductScreen)
        python = cost_model.python_seconds(problem, COSTS.call)
        for choice, query_seconds, call_seconds in _estimates(*_by_cost(problem)):
            yield SearchPlan(
                self,
                query_seconds,
                call_seconds=call_seconds + python,
                skips_check=skips_check,
                settings=choice,
            )

    def fused_plan(self, problem: Problem, list_length: int) -> FusedPlan | None:
        if problem.metric.prepared_width > WIDEST_ROWS:
            return None
        has_screen = self.applies(problem.metric, problem.sign)
        offered = _estimates(*_by_cost(problem)) if has_screen else []
        return StreamFusedPlan(problem, list_length, offered)

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        return 0

    def build(self, plan: SearchPlan, metric: Metric, rows: Array, workers: int) -> BuiltEngine:
        return self

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        n_queries = len(job.queries)
        problem = problem_for(
            job.metric, len(job.ids), n_queries, job.collector, job.row_filter, run.workers
        )
        variant, layout, workers = _launch_for(*_by_cost(problem), plan.settings)
        scratch = np.empty(workers * layout.scratch_words, np.int32)

        def search(kernel_job: KernelJob) -> None:
            n_tasks = layout.n_tasks(n_queries)
            if stream(n_tasks, workers, kernel_job, layout, variant, scratch, math.nan):
                job.check_rows()

        return job.run(search, layout.shares)


STREAM = Stream()
