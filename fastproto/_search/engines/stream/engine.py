"""The stream's plans, one for each kernel variant, and its fused form for small searches.

A fused search is one compiled call, which checks the values, runs the usual task and may reduce. It
builds the job's record itself, since that takes microseconds in Python.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows
from fastproto._dense.norms import SQUARES
from fastproto._jit import COSTS, TUNING, Array, Run, tuning
from fastproto._jit.compiling import Record
from fastproto._jit.parallel import Kernel, PinnedKernel, task_rows
from fastproto._metrics.inner_product import InnerProduct
from fastproto._metrics.metric import ExactNorm, Metric, ProductScreen, SectionScreen
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors import sorted_lists
from fastproto._search.collectors.collector import FusedReducer, FusedResult, reduce_in_place
from fastproto._search.collectors.sorted_lists import ShortLists, SortedLists
from fastproto._search.engine import IS_WARMING_UP, BuiltEngine, Engine, FusedPlan, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.stream import estimates
from fastproto._search.engines.stream.coding import WIDEST_ROWS
from fastproto._search.engines.stream.estimates import Choice, Estimate
from fastproto._search.engines.stream.layout import Layout
from fastproto._search.engines.stream.variants import Unscreened, stream
from fastproto._search.filters import ExcludedIds
from fastproto._search.job import Job, KernelJob
from fastproto._search.problem import PlanningContext, Problem, problem_for

_BOOL = np.dtype(bool)
_INT32 = np.dtype(np.int32)
_INT64 = np.dtype(np.int64)


@Kernel
def _fused_search(
    task: int,
    worker: int,
    queries: Array,
    rows: tuple[Array, Array],
    excluded_ids: Array,
    metric: Record,
    sign: float,
    ceiling: float,
    layout: Layout,
    variant: Record,
    scratch: Array,
    lists: Record,
    failed: Array,
    reducer: Record | None,
) -> None:
    prototypes, prototype_ids = rows
    scores, ids = lists
    k = scores.shape[2]
    width = layout.width
    query_block, part = divmod(task, layout.shares)
    own_queries = task_rows(query_block, layout.task_queries, len(queries))
    no_sections = prototype_ids[:0]
    job = KernelJob(
        metric,
        lists,
        ExcludedIds(excluded_ids),
        Rows(queries, queries.shape[1] // width, width),
        Rows(prototypes, prototypes.shape[1] // width, width),
        prototype_ids,
        sign,
        k,
        no_sections,
    )
    for query in own_queries:
        for place in range(k):
            scores[part, query, place] = ceiling
            ids[part, query, place] = sorted_lists.VACANT
    is_sound = stream(task, worker, job, layout, variant, scratch)
    for query in own_queries:  # Has any distance overflowed?
        is_sound &= -math.inf < scores[part, query, 0] and scores[part, query, k - 1] < math.inf
    if not is_sound:
        failed[0] = True
    elif reducer is not None:
        for query in own_queries:
            reduce_in_place(reducer, worker, scores[0, query], ids[0, query])


def _pinned_kernel(*argument_types: type) -> Kernel:
    """A pinned kernel for each combination of argument types."""
    return PinnedKernel(_fused_search)


_kernel_for: Callable[..., Kernel] = functools.cache(_pinned_kernel)


class _Launch(NamedTuple):
    n_tasks: int
    workers: int
    scratch_words: int
    result_shape: tuple[int, int, int]
    layout: Layout
    # Threads that share the prototypes cannot reduce, and long lists are worth a call of their own.
    may_reduce: bool


class StreamFusedPlan(FusedPlan):
    """The quickest of the `screened` variants, or no screen at all."""

    def __init__(self, problem: Problem, list_length: int, screened: list[Estimate]) -> None:
        self._kind: Any = type(problem.metric.screen)
        offered = screened
        if self._kind is not ProductScreen:
            offered = [estimates.unscreened(problem), *screened]
        self._estimate = min(offered, key=lambda each: each.seconds(problem))
        self._variant = self._estimate.choice.variant()
        self.engine_name = "direct" if isinstance(self._variant, Unscreened) else "stream"
        self.seconds = self._estimate.seconds(problem)
        self.has_screen = bool(screened)
        # A stand-in, so that a cached plan holds none of the caller's parameters.
        self._problem = problem._replace(
            metric=Metric(problem.metric.prepared_width), k=list_length
        )
        self._lists = ShortLists if list_length <= sorted_lists.LONGEST_SHORT_LIST else SortedLists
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
            may_reduce=layout.shares == 1 and self._lists is ShortLists,
        )
        return launch

    def search(
        self,
        queries: Array,
        prototypes: tuple[Array, Array],
        excluded_ids: Array,
        exact: Record,
        sign: float,
        ceiling: float,
        reducer: FusedReducer | None,
        run: Run,
    ) -> FusedResult | None:
        workers = run.workers if self._wants_threads else 1
        launch = self._launches.get(workers) or self._launch_on(workers)
        n_tasks, workers, scratch_words, shape, layout, may_reduce = launch
        scores = np.empty(shape)
        ids = np.empty(shape, _INT64)
        failed = np.zeros(1, _BOOL)
        scratch = np.empty(scratch_words, _INT32)
        record = reducer.record(workers) if reducer and may_reduce else None
        lists = tuple.__new__(self._lists, (scores, ids))
        given = queries, prototypes, excluded_ids, exact, sign, ceiling, layout
        kernel = _kernel_for(type(self._variant), self._lists, type(record))
        kernel(n_tasks, workers, *given, self._variant, scratch, lists, failed, record)
        if IS_WARMING_UP.get():  # A search of another size may take another variant.
            for other in self._other_variants():
                _fused_search(0, 1, *given, other(), scratch, lists, failed, record)
        if failed[0]:
            return None
        if shape[0] > 1:
            return *sorted_lists.merged_parts(SortedLists(scores, ids)), False
        return scores[0], ids[0], record is not None

    def _other_variants(self) -> list[type]:
        screened = estimates.reachable_variants(self._kind, self._problem.n_queries, False)
        return screened * self.has_screen + [Unscreened] * (self._kind is not ProductScreen)


@Kernel
def _stream_job(
    task: int,
    worker: int,
    job: KernelJob,
    layout: Layout,
    variant: Record,
    scratch: Array,
    saw_uncoded: Array,
) -> None:
    if not stream(task, worker, job, layout, variant, scratch):
        saw_uncoded[0] = True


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
        saw_uncoded = np.zeros(1, bool)

        def search(kernel_job: KernelJob) -> None:
            n_tasks = layout.n_tasks(n_queries)
            _stream_job(n_tasks, workers, kernel_job, layout, variant, scratch, saw_uncoded)
            if saw_uncoded[0]:
                job.check_rows()

        return job.run(search, layout.shares)

    def compile_for(self, job: Job) -> None:
        filters_first = job.row_filter.max_excluded == math.inf
        layout = Layout(0, 0, 0, 0, 0, filters_first=filters_first or None)
        kind: Any = type(job.metric.screen)

        def launch_no_tasks(kernel_job: KernelJob) -> None:
            for variant in estimates.reachable_variants(kind, len(job.queries), filters_first):
                scratch = np.empty(0, np.int32)
                _stream_job(0, 1, kernel_job, layout, variant(), scratch, np.empty(0, bool))

        job.run(launch_no_tasks)


STREAM = Stream()
