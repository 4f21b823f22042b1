"""What an engine may learn while it estimates: samples of the data, and how its rivals stand."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastproto._jit.costs import COSTS
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._metrics.metric import QueryEmbedder
from fastproto._search.engine import Problem
from fastproto._search.probe import PROBED_QUERIES, PROBED_ROWS, Probe
from fastproto._search.quantize.packing import encoding_seconds

# sample(of_queries, count, skip) gives checked rows, as `spread_indices` picks them.
Sampler = Callable[[bool, int, int], Array]

_MOST_PLANNING_SHARE = 1 / 12  # of the search's own time, for each look at the data
# Looking may show that codes which are kept already will serve, and the plan is then remembered.
_MOST_SHARE_WITH_CODES = 1 / 2


class PlanningContext:
    def __init__(
        self, problem: Problem, sample: Sampler, is_forced: bool, may_probe: bool, has_codes: bool
    ) -> None:
        """`has_codes` says that some engine has encoded the prototypes already, and kept them."""
        self._problem, self._sample, self._may_probe = problem, sample, may_probe
        self._has_codes = has_codes
        # Whether the caller has chosen the engine, which should then offer a plan if it can.
        self.is_forced = is_forced
        # The planner keeps these two up to date with the plans so far.
        self.best_seconds = math.inf  # for all the calls that will share the plan
        self.fallback_seconds = math.inf  # for one query, on the best fallback engine

    def _embedded_prototypes(self, count: int, skip: int) -> tuple[Array, QueryEmbedder]:
        metric, workers = self._problem.metric, self._problem.workers
        prepared = metric.prepare(self._sample(False, count, skip), workers, queries=False)
        return metric.embed(prepared, workers)

    def _embedded_queries(self, block: Array, embed: QueryEmbedder) -> Array:
        metric, workers = self._problem.metric, self._problem.workers
        return embed(metric.prepare(block, workers, queries=True), workers).rows

    def sample_both(self, n_prototypes: int) -> Array:
        """So many embedded prototypes, then a third as many queries. Few are the probe's."""
        rows, embed = self._embedded_prototypes(n_prototypes, PROBED_ROWS)
        queries = self._sample(True, len(rows) // 3 + 1, PROBED_QUERIES)
        return np.concatenate([rows, self._embedded_queries(queries, embed)])

    def unprepared_samples(self, n_queries: int, n_prototypes: int) -> tuple[Any, Any]:
        """Blocks of so many queries and prototypes. In a self-search, few rows are in both."""
        return self._sample(True, n_queries, n_prototypes), self._sample(False, n_prototypes, 0)

    def can_afford(self, seconds: float) -> bool:
        """Whether the search is long enough to repay this much serial work on planning it."""
        problem = self._problem
        most_share = _MOST_SHARE_WITH_CODES if self._has_codes else _MOST_PLANNING_SHARE
        is_small_share = seconds * problem.workers < most_share * self.best_seconds
        # Any engine that looks at the data goes on to encode every prototype.
        encoding = problem.n_prototypes * encoding_seconds(problem.width)
        can_win = self._has_codes or encoding < 0.7 * self.best_seconds
        has_rows = self._may_probe and problem.n_prototypes >= PROBED_ROWS
        return self.is_forced or (is_small_share and can_win and has_rows)

    @cached_property
    def probe(self) -> Probe | None:
        """For a metric that the screens serve. None if the search is too short to repay it."""
        problem = self._problem
        distances = PROBED_ROWS * PROBED_QUERIES * problem.metric.seconds_per_distance / 2
        if problem.n_prototypes <= 2 or not self.can_afford(COSTS.probe_setup + distances):
            return None
        # With only a few queries, prototypes stand in for them.
        queries = self._sample(problem.n_queries >= PROBED_QUERIES, PROBED_QUERIES, 0)
        rows, embed = self._embedded_prototypes(PROBED_ROWS, 0)
        return Probe(problem, self._embedded_queries(queries, embed), rows)
