"""The contract for an engine: which pairs can be discarded without an exact distance?

The planner asks each engine that `applies` to `estimate` some plans. The scheduler then has the
best plan's engine `build` on each shard of prototypes, and has what it built `search` each chunk of
queries. Engines differ in speed alone.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from fastproto._data.rows import Rows
from fastproto._jit import Array, Run
from fastproto._jit.compiling import Record
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import FusedResult
from fastproto._search.job import Job
from fastproto._search.problem import PlanningContext, Problem

EngineSettings = Any  # Each engine has a type of its own.
_TRIAL_MARGIN = 2.0  # Estimates are rough, and changing engines wastes a build.


class SearchPlan(NamedTuple):
    """One way in which an engine could do a search. Times are estimates, for one thread."""

    engine: Engine
    query_seconds: float  # for one query against all the prototypes
    build_seconds: float = 0.0
    call_seconds: float = 0.0  # What each search pays besides its queries.
    # Whether it screens each pair of a self-search once. Its one job then holds every query.
    symmetric: bool = False
    # Whether it takes unchecked rows, and calls `job.check_rows` if one may be bad.
    skips_check: bool = False

    # For engines that use candidates.py.
    counts_by_keys: bool = False  # Whether it counts most matches unverified, as in counting.py.
    extra_candidates: float = 0.0  # How many a query is expected to have waiting, beyond k.
    candidate_seconds: float = 0.0  # What one candidate costs.
    candidate_budget: float = math.inf  # A query that has more goes to a fallback engine.
    # What one unit of that budget costs, if the engine charges other work to it than candidates.
    budget_unit_seconds: float = 0.0
    rival_seconds: float = math.inf  # The planner's: one query's time on the next best engine.
    settings: EngineSettings = None  # Whatever else the engine's own `build` needs.
    # Plans of one engine share what it has built, unless they differ in this.
    build_key: Hashable = None

    def for_share(self, fraction: float) -> SearchPlan:
        """The same plan for this fraction of the prototypes."""
        if fraction == 1:
            return self
        budget = self.candidate_budget * math.sqrt(fraction)
        return self._replace(query_seconds=self.query_seconds * fraction, candidate_budget=budget)

    def on_trial(self) -> SearchPlan:
        """The same plan, which gives up on a query that the next best would have done sooner."""
        unit = self.budget_unit_seconds or self.candidate_seconds
        budget = _TRIAL_MARGIN * self.rival_seconds / unit
        return self._replace(candidate_budget=min(self.candidate_budget, budget))


class BuiltEngine:
    """What an engine has made of one shard. It never changes, so threads can share it."""

    order: Array | None = None  # The row at each position, if the engine has reordered them.

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        """Give the collector every allowed pair that is within its cutoff, through `job.run`.

        Returns what `job.run` does: the queries that it gave up on.
        """
        raise NotImplementedError


class FusedPlan:
    """A whole small search in one compiled call, which checks the values as it searches."""

    engine_name: str  # What `record_plans` reports.
    seconds: float
    screens_metric: bool  # Whether its engine could screen the metric, even if this plan does not.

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
        """Run the search. None if a value is bad or overflows, which a planned search reports.

        `queries` are prepared rows. `prototypes` are the same with their ids, which may be
        empty to mean their positions. Pairs with scores above `ceiling` are left out.
        """
        raise NotImplementedError


class Engine:
    name: str
    # Whether it suits any data, and so can take over the queries that another engine gives up on.
    is_fallback = False
    # Whether its time for a query grows more slowly than the shard, so that large shards pay.
    prefers_large_shards = False
    # Whether `search` divides its own work into short steps. If not, it is given short chunks.
    takes_own_steps = False
    step_share = 1.0  # The share of a step's time that such a chunk is planned to take.
    # Whether it can serve a collector that has `sections`.
    serves_sections = False
    # Whether it searches the prepared rows as they are, so that it can take over without a stall.
    builds_nothing = False
    has_screen = True  # False for an engine that takes every exact distance.

    def applies(self, metric: Metric, sign: float) -> bool:
        """Whether this engine serves the metric's screen, in a nearest or furthest search."""
        raise NotImplementedError

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterable[SearchPlan]:
        """The plans that it offers. It may offer none, unless `context.is_forced`."""
        raise NotImplementedError

    def fused_plan(self, problem: Problem, list_length: int) -> FusedPlan | None:
        """A plan that fills lists of this length, for a metric whose screen has a `fused_key`."""
        return None

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        """The most that it holds for one prototype or one query."""
        raise NotImplementedError

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        """Build on prepared rows. None declines them, and the planner then chooses again."""
        raise NotImplementedError


# What `use_engine`, `record_plans` and `prepare` have set for the current thread or task.
FORCED_ENGINE: ContextVar[Engine | None] = ContextVar("engine", default=None)
# Each is called after every pass of an engine, with the fields of a `fastproto.Plan`.
RECORDERS: ContextVar[tuple[Callable[..., None], ...]] = ContextVar("recorders", default=())


@contextlib.contextmanager
def overridden(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
