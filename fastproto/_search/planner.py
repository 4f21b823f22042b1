"""Choosing the quickest of the plans that the engines offer. It knows no engine by name."""

import math
from collections.abc import Collection, Iterable

from fastproto._data.sampling import spread_indices
from fastproto._data.table import Table
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.engine import Engine, Problem, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.catalogue import ENGINES_BY_NAME
from fastproto._search.overrides import BUILDING, FORCED_ENGINE, Building
from fastproto._search.pinned import PinnedPlans
from fastproto._search.probe import PROBED_ROWS
from fastproto._search.request import Search
from fastproto._search.shards import Shards
from fastproto._search.survey import PlanningContext

_REMEMBERED_PLANS = 16
_CALLS_AFTER_A_REHEARSAL = 4096  # A rehearsal builds what so many calls would repay.
# A query that an engine has given up on is taken to have this share of the rows as candidates.
_CANDIDATES_OF_HARD_QUERY = 0.4


class Planner:
    """Plans the searches of one set of prototypes.

    If they are kept, it expects as many calls again as it has had. A costly engine is therefore
    built once the calls so far would have repaid it. A rehearsal ends that: it pins the plans for
    searches like itself, and any other builds only what it repays by itself.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards, self._calls = shards, 0
        self._remembered: dict[tuple[object, ...], SearchPlan] = {}
        self._pinned = PinnedPlans()

    @staticmethod
    def engines(declined: Collection[Engine] = ()) -> list[Engine]:
        return [engine for engine in ENGINES_BY_NAME.values() if engine not in declined]

    def count_call(self) -> None:
        self._calls += self._shards.is_reused and BUILDING.get() is Building.ONCE_REPAID

    @property
    def _expected_calls(self) -> int:
        if self._shards.is_reused and BUILDING.get() is Building.NOW:
            return _CALLS_AFTER_A_REHEARSAL
        return 1 if self._pinned else max(1, self._calls)

    @property
    def _may_build(self) -> bool:
        """Nothing stays built on a large file, so it has no stall to avoid."""
        is_barred = BUILDING.get() is Building.NEVER and FORCED_ENGINE.get() is None
        return not is_barred or self._shards.table.is_too_large_to_copy

    def plan(
        self, search: Search, n_prototypes: int, run: Run, declined: tuple[Engine, ...] = ()
    ) -> SearchPlan:
        """The best plan for so many of the prototypes, by an engine that has not declined them."""
        shards, collector, forced = self._shards, search.collector, FORCED_ENGINE.get()
        is_self = n_prototypes == len(shards) and search.is_whole and shards.are(search.queries)
        if not shards.is_reused:
            return self._choose(search, n_prototypes, is_self, run, declined)
        if forced is None and not is_self:
            rows = n_prototypes, declined
            if BUILDING.get() is Building.NOW:
                best = self._choose(search, n_prototypes, False, run, declined)
                self._pinned.pin(search, rows, best)
            if plan := self._pinned.plan_for(search, rows):
                return plan
        sizes = n_prototypes, search.n_queries.bit_length(), self._expected_calls.bit_length()
        wanted = collector.k, collector.sign, collector.is_ranked
        key = *sizes, *wanted, run.workers, is_self, forced, declined, self._may_build
        if (plan := self._remembered.get(key)) is None:
            plan = self._choose(search, n_prototypes, is_self, run, declined)
            # A new dictionary, since other threads may be reading the old one.
            recent = list(self._remembered.items())[1 - _REMEMBERED_PLANS :]
            self._remembered = dict([*recent, (key, plan)])
        return plan

    def plan_retry(
        self,
        search: Search,
        n_prototypes: int,
        failed: SearchPlan,
        run: Run,
        declined: tuple[Engine, ...],
        is_most: bool,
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
        # Queries that are hard for one screen mostly are for others, unless it failed on most.
        asks_all = is_most and FORCED_ENGINE.get() is None
        others = [e for e in self.engines((*declined, failed.engine)) if asks_all or e.is_fallback]
        if self._pinned.plan_for(search, (len(self._shards), ())):  # Then it must not stall.
            others = [e for e in others if e.builds_nothing and self._shards.are_read_in_place]
        plans = self._offers(others, problem, self._survey(problem, search.queries, run, False))
        return min([*plans, same_engine], key=lambda plan: self._seconds(problem, plan))

    def _problem(self, search: Search, n_prototypes: int, is_self: bool, run: Run) -> Problem:
        shards, collector = self._shards, search.collector
        return Problem(
            metric=shards.metric,
            n_prototypes=n_prototypes,
            n_queries=search.n_queries,
            k=min(collector.k, n_prototypes),
            sign=collector.sign,
            workers=run.workers,
            target=TUNING.plan_for,
            is_self=is_self and shards.metric.prepares_both_sides_alike(shards.table, run),
            has_sections=collector.sections is not None,
            is_ranked=collector.is_ranked,
        )

    def _survey(
        self, problem: Problem, queries: Table, run: Run, is_forced: bool
    ) -> PlanningContext:
        def sample(of_queries: bool, count: int, skip: int) -> Array:
            source = queries if of_queries else self._shards
            return source.block(spread_indices(len(source), count, skip), run)

        may_probe = self._shards.table.can_spare(PROBED_ROWS)
        return PlanningContext(problem, sample, is_forced, may_probe, self._shards.has_codes)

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
        engines = self.engines(declined)
        if problem.has_sections:
            engines = [engine for engine in engines if engine.serves_sections]
        if forced is not None:  # The fallbacks are asked too, in case it has nothing to offer.
            engines = [engine for engine in engines if engine is forced or engine.is_fallback]
        context = self._survey(problem, search.queries, run, forced is not None)
        plans = self._offers(engines, problem, context)
        if forced is not None:
            plans = [plan for plan in plans if plan.engine is forced] or plans
        if TUNING.symmetric is not None:
            plans = [plan for plan in plans if plan.symmetric is TUNING.symmetric] or plans
        best = plans[0] if len(plans) == 1 else min(plans, key=lambda p: self._seconds(problem, p))
        return best if TUNING.gives_up else best._replace(candidate_budget=math.inf)

    def _offers(
        self, engines: Iterable[Engine], problem: Problem, context: PlanningContext
    ) -> list[SearchPlan]:
        plans, calls, may_build = [], self._expected_calls, self._may_build
        for engine in engines:
            if not (engine.applies(problem.metric) and (may_build or engine.builds_nothing)):
                continue
            for plan in engine.estimate(problem, context):
                if plan.symmetric and not self._shards.fit_in_one(plan):
                    continue
                plans.append(plan := cost_model.with_embedding(problem, plan))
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
        if plan.build_seconds and not self._shards.has_built(plan):
            seconds += plan.build_seconds / self._expected_calls
        return seconds
