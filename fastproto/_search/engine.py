"""The contract for an engine: which pairs can be discarded without an exact distance?

The planner asks each engine that `applies` to `estimate` its time. The searcher then has the best
one `build` on each shard of prototypes, and has what it built `search` each chunk of queries.
Engines differ in speed alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from fastproto._dense.norms import Norm
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.target import Target
from fastproto._metrics.metric import Metric
from fastproto._search.job import Job

if TYPE_CHECKING:
    from fastproto._search.survey import PlanningContext


class Problem(NamedTuple):
    """The shape of a search."""

    metric: Metric
    n_prototypes: int
    n_queries: int
    k: int
    sign: float
    workers: int
    target: Target
    is_self: bool = False  # Whether the prepared prototypes can serve as the queries.
    has_sections: bool = False  # Whether the collector has.
    is_ranked: bool = True  # Whether it is. If not, k is the number of pairs expected.

    @property
    def width(self) -> int:
        """Of the rows that a screen would see."""
        norm = self.metric.screened_norm
        return self.metric.prepared_width if norm is None else len(norm.scale)

    @property
    def norm(self) -> Norm:
        """For a metric that the screens serve."""
        assert self.metric.screened_norm is not None
        return self.metric.screened_norm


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
    extra_candidates: float = 0.0  # How many a query is expected to have waiting, beyond k.
    candidate_seconds: float = 0.0  # What one candidate costs.
    candidate_budget: float = (
        math.inf
    )  # The checks after which a query is left to a plainer engine.

    settings: Any = None  # Whatever else the engine's own `build` needs.
    # Plans of one engine share what it has built, unless they differ in this.
    build_key: Hashable = None

    def for_share(self, fraction: float) -> SearchPlan:
        """The same plan for this fraction of the prototypes."""
        if fraction == 1:
            return self
        budget = self.candidate_budget * math.sqrt(fraction)
        return self._replace(query_seconds=self.query_seconds * fraction, candidate_budget=budget)


class BuiltEngine:
    """What an engine has made of one shard. It never changes, so threads can share it."""

    order: Array | None = None  # The row at each position, if the engine has reordered them.

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        """Give the collector every allowed pair that is within its cutoff, through `job.run`.

        Returns what `job.run` does: the queries that it gave up on.
        """
        raise NotImplementedError


class Engine:
    name: str
    # Whether it suits any data, and so can take over the queries that another engine gives up on.
    is_fallback = False
    # Whether its time for a query grows more slowly than the shard, so that large shards pay.
    prefers_large_shards = False
    # Whether `search` returns to Python by itself. If not, it gets chunks that take a bounded time.
    takes_own_steps = False
    step_share = 1.0  # The share of a step's time that such a chunk is planned to take.
    # Whether it can serve a collector that has `sections`.
    serves_sections = False
    # Whether it searches the prepared rows as they are, so that it can take over without a stall.
    builds_nothing = False

    def applies(self, metric: Metric) -> bool:
        """Whether its screen is valid for this metric."""
        raise NotImplementedError

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterable[SearchPlan]:
        """The plans that it offers. It may offer none, unless `context.is_forced`."""
        raise NotImplementedError

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        """The most that it holds for one prototype or one query."""
        raise NotImplementedError

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        """None if these prepared rows turn out not to suit it. The planner then chooses again."""
        raise NotImplementedError

    def compile_for(self, job: Job) -> None:
        """If it `builds_nothing`: compile all that it may run for such a job, or a smaller one."""
        raise NotImplementedError
