"""Choosing the quickest of the plans that the engines offer, and caching it. No engine is named."""

import math
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

from fastproto._data.sampling import spread_indices
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import NEAREST, Search
from fastproto._search.engine import FORCED_ENGINE, Engine, FusedPlan, SearchPlan
from fastproto._search.engines import ENGINES_BY_NAME
from fastproto._search.job import IS_WARMING_UP
from fastproto._search.problem import PlanningContext, Problem, problem_for
from fastproto._search.shards import Shards

LARGEST_WARM_UP_BATCH = 4096  # A plan for so many queries suits any more.
_CAPACITY = 1024
# A plan that was made from a sample may hold arrays, so fewer of those are kept.
_SAMPLED_PLAN_WEIGHT = 48


class _Pinned(NamedTuple):
    most_queries: float
    most_k: float
    plan: SearchPlan


class PlanCache:
    """Threads may share it. A race only makes a plan twice."""

    def __init__(self) -> None:
        # A `FusedPlan`, a `SearchPlan`, or False for a search that is too large to fuse.
        self.plans: dict[Hashable, Any] = {}
        self._weight = 0
        self._pinned: dict[Hashable, list[_Pinned]] = {}

    def add(self, key: Hashable, plan: FusedPlan | SearchPlan | bool) -> Any:
        weight = _SAMPLED_PLAN_WEIGHT if isinstance(plan, SearchPlan) else 1
        if self._weight + weight > _CAPACITY:
            self.plans = {}
            self._weight = 0
        self._weight += weight
        self.plans[key] = plan
        return plan

    @property
    def has_pinned(self) -> bool:
        return bool(self._pinned)

    def pin(self, kind: Hashable, search: Search, plan: SearchPlan) -> None:
        """Keep a warm-up's plan for good, for any search of this kind that is no larger."""
        is_largest = search.n_queries >= LARGEST_WARM_UP_BATCH
        # A radius search's k is only a forecast, which differs from call to call.
        most_k = search.collector.k if search.collector.is_ranked else math.inf
        new = _Pinned(math.inf if is_largest else search.n_queries, most_k, plan)
        others = [each for each in self._pinned.get(kind, ()) if each[:2] != new[:2]]
        self._pinned[kind] = sorted([*others, new], key=lambda each: each[:2])

    def pinned(self, kind: Hashable, search: Search) -> SearchPlan | None:
        """The plan cached by the smallest warm-up batch that covers this one."""
        for most_queries, most_k, plan in self._pinned.get(kind, ()):
            if search.n_queries <= most_queries and search.collector.k <= most_k:
                return plan
        return None


# A fused plan depends on no row, so datasets that are searched only once all share these.
SHARED_PLANS = PlanCache()


def cache_for(is_reused: bool) -> PlanCache:
    return PlanCache() if is_reused else SHARED_PLANS


_CALLS_AFTER_A_WARM_UP = 4096  # A warm-up builds what so many calls would repay.
# A query that an engine has given up on is taken to have this share of the rows as candidates.
_CANDIDATES_OF_HARD_QUERY = 0.4
_QUERIES_THAT_REPAY_NO_BUILD = 16
_PROTOTYPES_THAT_REPAY_NO_BUILD = 64
_EXPECTED_MATCHES = 8  # For each query of a fused radius search, however long its list.


def engines(declined: Collection[Engine] = ()) -> list[Engine]:
    return [engine for engine in ENGINES_BY_NAME.values() if engine not in declined]


def screens_without_building(metric: Metric) -> bool:
    """Whether a search of a few rows, or of many small sections, can have a screen."""
    return any(e.builds_nothing and e.has_screen and e.applies(metric, NEAREST) for e in engines())


def may_use_sections() -> bool:
    """False while an engine is forced that cannot keep a list for each section."""
    return (forced := FORCED_ENGINE.get()) is None or forced.serves_sections


def _longest_fused_seconds(problem: Problem, plan: FusedPlan, is_reused: bool) -> float:
    """The time limit for fusing. Below it, planning would cost more than it could save."""
    limit = TUNING.kept_fused_seconds if is_reused else TUNING.fused_seconds
    if not plan.screens_metric:
        return limit / 2
    if not (limit and problem.is_ranked):  # A fused radius search is wasted if a list overflows.
        return limit
    if problem.n_prototypes <= _PROTOTYPES_THAT_REPAY_NO_BUILD:
        return TUNING.step_seconds
    if problem.n_queries <= _QUERIES_THAT_REPAY_NO_BUILD and not is_reused:
        return TUNING.step_seconds / 8  # Masses of ties may make it many times as long.
    return limit


def plan_fused(problem: Problem, copied_rows: int, is_reused: bool) -> FusedPlan | None:
    """A plan for lists of length `problem.k`, unless the search is long enough to plan in full."""
    length = problem.k
    copied_cells = copied_rows * problem.metric.prepared_width
    if not (problem.n_queries and 0 < length <= problem.n_prototypes - problem.max_excluded):
        return None
    if (
        8 * copied_cells > TUNING.chunk_bytes
        or 16 * length * problem.n_queries > TUNING.shard_bytes
    ):
        return None
    if not problem.is_ranked:
        problem = problem._replace(k=min(length, _EXPECTED_MATCHES))
    for plan in filter(None, (engine.fused_plan(problem, length) for engine in engines())):
        seconds = plan.seconds + copied_cells * COSTS.encode_cell
        if seconds <= _longest_fused_seconds(problem, plan, is_reused):
            return plan
    return None


def _kind(search: Search, n_prototypes: int, declined: tuple[Engine, ...]) -> Hashable:
    """What searches must have in common, besides their size, to share a plan."""
    collector = search.collector
    wanted = collector.sign, collector.is_ranked, collector.only_counts, collector.sections is None
    return n_prototypes, declined, *wanted, search.row_filter.max_excluded == math.inf


class Planner:
    """Plans the searches of one dataset.

    If that is reused, the planner expects as many calls again as it has had. A costly engine is
    therefore built once the calls so far would have repaid it. After a warm-up, any search that its
    plans do not cover builds only what it repays by itself.
    """

    def __init__(self, shards: Shards, cache: PlanCache) -> None:
        self._shards = shards
        self._cache = cache
        self._calls = 0

    def count_call(self, run: Run) -> None:
        self._calls += self._shards.is_reused and run.may_build and not IS_WARMING_UP.get()

    @property
    def _expected_calls(self) -> int:
        if self._shards.is_reused and IS_WARMING_UP.get():
            return _CALLS_AFTER_A_WARM_UP
        return 1 if self._cache.has_pinned else max(1, self._calls)

    def _may_build(self, run: Run) -> bool:
        """A large file caches no builds, so it must build on every call whatever `run` says."""
        is_forced = FORCED_ENGINE.get() is not None
        return run.may_build or is_forced or self._shards.table.is_too_large_to_copy

    def plan(
        self, search: Search, n_prototypes: int, run: Run, declined: tuple[Engine, ...] = ()
    ) -> SearchPlan:
        """The best plan for so many of the prototypes, by an engine that has not declined them."""
        shards = self._shards
        is_whole = n_prototypes == len(shards) and search.remaining is None
        is_self = is_whole and shards.are(search.queries)
        if not shards.is_reused:
            return self._choose(search, n_prototypes, is_self, run, declined)
        kind = _kind(search, n_prototypes, declined)
        forced = FORCED_ENGINE.get()
        if forced is None and not is_self:
            if IS_WARMING_UP.get():
                self._cache.pin(
                    kind, search, self._choose(search, n_prototypes, False, run, declined)
                )
            if plan := self._cache.pinned(kind, search):
                return plan
        sizes = search.n_queries.bit_length(), search.collector.k, self._expected_calls.bit_length()
        key = kind, *sizes, run.workers, is_self, forced, self._may_build(run), TUNING.version
        return self._cache.plans.get(key) or self._cache.add(
            key, self._choose(search, n_prototypes, is_self, run, declined)
        )

    def plan_retry(
        self,
        search: Search,
        n_prototypes: int,
        failed: SearchPlan,
        run: Run,
        declined: tuple[Engine, ...],
        failed_widely: bool,
    ) -> SearchPlan:
        """The plan for the queries that an engine gave up on.

        If they are too few to repay building another, the same engine goes on with no budget and in
        smaller steps.
        """
        problem = self._problem(search, n_prototypes, False, run)
        candidates = _CANDIDATES_OF_HARD_QUERY * n_prototypes
        same_engine = failed._replace(
            query_seconds=failed.query_seconds + candidates * failed.candidate_seconds,
            build_seconds=0.0,
            call_seconds=COSTS.call * run.workers,
            candidate_budget=math.inf,
            symmetric=False,
        )
        # A few hard queries would be hard for other screens too, so only the fallbacks are asked.
        asks_all = failed_widely and FORCED_ENGINE.get() is None
        others = [e for e in engines((*declined, failed.engine)) if asks_all or e.is_fallback]
        if self._cache.pinned(_kind(search, len(self._shards), ()), search):  # It must not stall.
            others = [e for e in others if e.builds_nothing and self._shards.are_read_in_place]
        plans = self._offers(others, problem, self._context(problem, search, run, False), run)
        return min([*plans, same_engine], key=lambda plan: self._seconds(problem, plan))

    def _problem(self, search: Search, n_prototypes: int, is_self: bool, run: Run) -> Problem:
        sizes = n_prototypes, search.n_queries
        problem = problem_for(
            self._shards.metric, *sizes, search.collector, search.row_filter, run.workers
        )
        if is_self and self._shards.metric.prepares_both_sides_alike(self._shards.table, run):
            return problem._replace(is_self=True)
        return problem

    def _context(
        self, problem: Problem, search: Search, run: Run, is_forced: bool
    ) -> PlanningContext:
        def sample(of_queries: bool, count: int, skip: int) -> Array:
            if not of_queries:
                return self._shards.block(spread_indices(len(self._shards), count, skip), run)
            some = search.only(spread_indices(search.n_queries, count, skip))
            return search.queries.block(some.query_indices, run)

        def total_seconds(plan: SearchPlan) -> float:
            return self._expected_calls * self._seconds(problem, plan)

        return PlanningContext(problem, sample, self._shards, is_forced, total_seconds)

    def _choose(
        self,
        search: Search,
        n_prototypes: int,
        is_self: bool,
        run: Run,
        declined: Collection[Engine],
    ) -> SearchPlan:
        problem = self._problem(search, n_prototypes, is_self, run)
        forced = FORCED_ENGINE.get()
        asked = engines(declined)
        if problem.n_sections:
            asked = [engine for engine in asked if engine.serves_sections]
        if forced is not None:  # The fallbacks are asked too, in case it has nothing to offer.
            asked = [engine for engine in asked if engine is forced or engine.is_fallback]
        context = self._context(problem, search, run, forced is not None)
        plans = self._offers(asked, problem, context, run)
        if forced is not None:
            plans = [plan for plan in plans if plan.engine is forced] or plans
        if TUNING.symmetric is not None:
            plans = [plan for plan in plans if plan.symmetric is TUNING.symmetric] or plans
        best = plans[0] if len(plans) == 1 else min(plans, key=lambda p: self._seconds(problem, p))
        rivals = (self._seconds(problem, p) for p in plans if p.engine is not best.engine)
        best = best._replace(rival_seconds=min(rivals, default=math.inf) / problem.n_queries)
        return best if TUNING.gives_up else best._replace(candidate_budget=math.inf)

    def _offers(
        self, asked: Iterable[Engine], problem: Problem, context: PlanningContext, run: Run
    ) -> list[SearchPlan]:
        plans = []
        calls = self._expected_calls
        may_build = self._may_build(run)
        for engine in asked:
            if not (
                engine.applies(problem.metric, problem.sign)
                and (may_build or engine.builds_nothing)
            ):
                continue
            for plan in engine.estimate(problem, context):
                if plan.symmetric and not self._shards.fit_in_one(plan):
                    continue
                plans.append(plan)
                seconds = calls * self._seconds(problem, plan)
                context.best_seconds = min(context.best_seconds, seconds)
                if engine.is_fallback and not plan.symmetric:
                    each = plan.query_seconds + plan.call_seconds / problem.n_queries
                    context.fallback_seconds = min(context.fallback_seconds, each)
            if context.best_seconds < calls * COSTS.call and not context.is_forced:
                break  # Asking the other engines would take longer than the search.
        return plans

    def _seconds(self, problem: Problem, plan: SearchPlan) -> float:
        """One call's time, with its share of the build."""
        seconds = plan.call_seconds + problem.n_queries * plan.query_seconds
        if self._shards.prepares_at_each_call(plan):
            seconds += problem.n_prototypes * problem.metric.width * COSTS.prepare_half
        if plan.build_seconds and not self._shards.has_built(plan):
            seconds += plan.build_seconds / self._expected_calls
        return seconds
