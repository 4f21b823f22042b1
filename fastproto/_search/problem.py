"""What an engine may know while it estimates: the search's shape, samples, and rival plans."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.norms import PLAIN, Norm
from fastproto._jit import COSTS, TUNING, Array, cached_property
from fastproto._jit.target import Target
from fastproto._metrics.metric import Metric, NormScreen, QueryEmbedder
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import Collector
from fastproto._search.filters import RowFilter
from fastproto._search.quantize.integer_encodings import Extent
from fastproto._search.quantize.packing import encoding_seconds


class Problem(NamedTuple):
    metric: Metric
    n_prototypes: int
    n_queries: int
    k: int  # The neighbours wanted or, unless `is_ranked`, the pairs expected for each query.
    sign: float
    workers: int
    target: Target
    is_self: bool = False  # Whether the prepared prototypes can serve as the queries.
    is_ranked: bool = True  # Whether only each query's best k pairs are wanted.
    only_counts: bool = False  # Whether only the number of each query's pairs is wanted.
    max_excluded: float = 0  # The most prototypes that the filter hides from one query.
    n_sections: int = 0  # How many the collector divides the prototypes into, if it does.
    sections_per_query: int = 0  # How many of those each query must meet.
    allows_parts: bool = True  # Whether threads may divide the prototypes.

    @property
    def norm(self) -> Norm:
        """The norm of a metric that has a `NormScreen`."""
        assert isinstance(self.metric.screen, NormScreen)
        return self.metric.screen.norm

    @property
    def may_count_by_keys(self) -> bool:
        """Whether a count is all that is wanted, and a key can prove that a pair is near."""
        return self.only_counts and self.metric.has_two_sided_screen

    @property
    def width(self) -> int:
        """The width of the rows that the screen sees."""
        is_norm = isinstance(self.metric.screen, NormScreen)
        return len(self.norm.scale) if is_norm else self.metric.prepared_width


def problem_for(
    metric: Metric,
    n_prototypes: int,
    n_queries: int,
    collector: Collector,
    row_filter: RowFilter,
    workers: int,
) -> Problem:
    n_sections = 0 if collector.sections is None else len(collector.sections) - 1
    return Problem(
        metric=metric,
        n_prototypes=n_prototypes,
        n_queries=n_queries,
        k=min(collector.k, n_prototypes),
        sign=collector.sign,
        workers=workers,
        target=TUNING.plan_for,
        is_ranked=collector.is_ranked,
        only_counts=collector.only_counts,
        max_excluded=row_filter.max_excluded,
        n_sections=n_sections,
        sections_per_query=collector.sections_per_query or n_sections,
        allows_parts=collector.allows_parts,
    )


PROBED_ROWS, PROBED_QUERIES = 1024, 12
_PROBED_NEIGHBORS = 12
# The count of rows within a radius grows faster near the true neighbours than a sample shows.
_LOCAL_STEEPNESS = 1.4
_MOST_HEADROOM = 4.0
_BEYOND_PROBED_QUERIES = 1.03  # So few queries miss the furthest by about this much.
_MOST_TIES = 8.0
# Relative gaps between distances. One that float64's rounding could explain is a tie. Other small
# gaps count as they are, since a query far from all the rows has no larger ones.
_ROUNDING_GAP, _GAP_OF_A_TIE = 1e-13, 1e-3


def _neighbor_lengths(problem: Problem, queries: Array, rows: Array) -> tuple[Array, Array]:
    """The norms of the differences between each query and its best few rows, and its mean norm."""
    metric = Minkowski(problem.width, problem.norm.p, PLAIN, problem.norm.scale)
    # Each row meets all the queries in turn, so the rows are read from memory once.
    lengths = metric.measure(rows, queries, len(queries), problem.workers).T
    scores = np.multiply(lengths, problem.sign, order="C")
    count = min(len(rows), _PROBED_NEIGHBORS + 1)
    best = np.sort(np.partition(scores, count - 1)[:, :count])
    with np.errstate(over="ignore"):
        return np.abs(best[:, 1:]), lengths.mean(axis=1)  # The best may be the query itself.


class Probe:
    """Models the number of prototypes within a radius of a query as a power of that radius.

    Attributes
    ----------
    dimension
        That power, within the sample: the rows' intrinsic dimension.
    local_dimension
        The power at the scale of the true neighbours.
    ties_per_neighbor
        About how many rows are at each distance. No screen can tell those apart.
    extent
        Where the sampled prototypes lie.
    headroom
        How many times as far out the queries are expected to lie.
    """

    def __init__(self, problem: Problem, queries: Array, rows: Array) -> None:
        self.queries = queries
        self.rows = rows
        self._problem = problem
        self.extent = Extent.of(problem.norm, rows, 1)
        reach = Extent.of(problem.norm, queries, 1, self.extent.centre).radius
        ratio = reach / self.extent.radius if self.extent.radius else 1.0
        self.headroom = min(_MOST_HEADROOM, max(1.0, _BEYOND_PROBED_QUERIES * ratio))

        lengths, self._mean_lengths = _neighbor_lengths(problem, queries, rows)
        with np.errstate(divide="ignore", invalid="ignore"):
            # The maximum-likelihood estimate, with limits so that ties and zeros cannot ruin it.
            gaps = np.abs(np.log(lengths[:, :-1] / lengths[:, -1:]))
            gaps = np.nan_to_num(gaps, nan=3.0).clip(max=3)
        self.dimension = float(1 / np.mean(np.where(gaps < _ROUNDING_GAP, _GAP_OF_A_TIE, gaps)))
        self.ties_per_neighbor = 1 / max(1 / _MOST_TIES, float(np.mean(np.diff(lengths) != 0)))
        self.local_dimension = _LOCAL_STEEPNESS * self.dimension

        # Each query's last distance in the sample, and the k-th among all the prototypes.
        self._sample_radii = lengths[:, -1]
        share = problem.k * len(rows) / (problem.n_prototypes * _PROBED_NEIGHBORS)
        self._radii = self._sample_radii * share ** (problem.sign / max(1.0, self.local_dimension))

    @property
    def contrast(self) -> float:
        """How many times as far an average row is as the k-th neighbour, for a typical query."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return float(np.median(self._mean_lengths / self._radii))

    def candidates_per_neighbor(self, slack: float) -> float:
        """How many rows pass a screen with this slack, for each true neighbour."""
        most = self._problem.n_prototypes / self._problem.k
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            growth = self.local_dimension * np.log1p(slack / self._radii) if slack else 0.0
        # The power holds for a small slack. Then the count levels off, since the rows run out.
        ratios = most ** -np.expm1(-growth / np.log(max(2.0, most)))
        return float(np.mean(np.minimum(np.maximum(ratios, self.ties_per_neighbor), most)))

    def verified_per_match(self, slack: float) -> float:
        """The rows within this slack of a query's radius, for each row that is inside it."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            shares = 2 * np.sinh(self.local_dimension * slack / self._radii)
        return float(np.mean(np.fmin(shares, self._problem.n_prototypes / self._problem.k)))

    def slack_for(self, candidates_per_neighbor: float) -> float:
        """The slack up to which no more than so many rows pass, for a typical query."""
        growth = candidates_per_neighbor ** (1 / max(1.0, self.local_dimension))
        return float(np.median(self._radii)) * (growth - 1)

    def candidates_under(self, bounds: Array) -> float:
        """`candidates_per_neighbor`, for a screen with these bounds on the sample's distances."""
        problem = self._problem
        n_rows = len(self.rows)
        in_sample, in_whole = (
            np.mean(~(problem.sign * (bounds - radii[:, None]) > 0))
            for radii in (self._sample_radii, self._radii)
        )
        # A sampled query may be one of the sampled rows, and that pair does not count.
        met_itself = (bounds.min(axis=1) < 0.02 * self._sample_radii).mean()
        in_whole = max(0.0, in_whole - met_itself / n_rows)
        return max(
            1.0,
            in_whole * problem.n_prototypes / problem.k,
            in_sample * n_rows / _PROBED_NEIGHBORS,
        )


# sample(of_queries, count, skip) gives checked rows, as `spread_indices` picks them.
Sampler = Callable[[bool, int, int], Array]


class PlannedRows(Protocol):
    """The prototypes, as `Shards` has them."""

    table: Table
    findings: dict[Hashable, Any]

    @property
    def has_codes(self) -> bool:
        """Whether some engine has encoded them already, and kept the codes."""


_MOST_PLANNING_SHARE = 1 / 12  # of the search's own time, for each look at the data
# Looking may show that codes which are kept already will serve, and the plan is then remembered.
_MOST_SHARE_WITH_CODES = 1 / 2


class PlanningContext:
    def __init__(
        self,
        problem: Problem,
        sample: Sampler,
        rows: PlannedRows,
        is_forced: bool,
        total_seconds: Callable[[Any], float],
    ) -> None:
        """`total_seconds` gives a plan's time over all the calls that will share it."""
        self._problem = problem
        self._sample = sample
        self._may_probe = rows.table.can_spare(PROBED_ROWS)
        self._has_codes = rows.has_codes
        self._total_seconds = total_seconds
        # Where an engine may keep, under a key of its own, what a costly look at the rows showed.
        self.findings = rows.findings
        # Whether the caller has chosen the engine, which should then offer a plan if it can.
        self.is_forced = is_forced
        self.may_decline = not is_forced  # rows that it could serve, but only slowly
        # The planner keeps these two up to date with the plans so far.
        self.best_seconds = math.inf  # for all the calls that will share the plan
        self.fallback_seconds = math.inf  # for one query, on the best fallback engine

    def could_win(self, plan: Any) -> bool:
        """Whether this `SearchPlan` would beat those so far."""
        return self._total_seconds(plan) < self.best_seconds

    def _embedded_prototypes(self, count: int, skip: int) -> tuple[Array, QueryEmbedder]:
        metric, workers = self._problem.metric, self._problem.workers
        prepared = metric.prepare(self._sample(False, count, skip), workers, queries=False)
        assert isinstance(metric.screen, NormScreen)
        return metric.screen.embed(prepared, workers)

    def _embedded_queries(self, block: Array, embed: QueryEmbedder) -> Array:
        metric, workers = self._problem.metric, self._problem.workers
        return embed(metric.prepare(block, workers, queries=True), workers).rows

    def embedded_samples(self, n_prototypes: int, n_queries: int) -> tuple[Array, Array]:
        """Up to so many embedded prototypes and queries. Few are the probe's."""
        rows, embed = self._embedded_prototypes(n_prototypes, PROBED_ROWS)
        return rows, self._embedded_queries(self._sample(True, n_queries, PROBED_QUERIES), embed)

    def unprepared_samples(self, n_queries: int, n_prototypes: int) -> tuple[Any, Any]:
        """Blocks of so many queries and prototypes. In a self-search, few rows are in both."""
        return self._sample(True, n_queries, n_prototypes), self._sample(False, n_prototypes, 0)

    def can_afford(self, seconds: float, *, may_save_a_build: bool = True) -> bool:
        """Whether the search is long enough to repay this much serial work on planning it."""
        problem = self._problem
        has_use_for_codes = self._has_codes and may_save_a_build
        most_share = _MOST_SHARE_WITH_CODES if has_use_for_codes else _MOST_PLANNING_SHARE
        is_small_share = seconds * problem.workers < most_share * self.best_seconds
        # Any engine that looks at the data goes on to encode every prototype.
        encoding = problem.n_prototypes * encoding_seconds(problem.width)
        can_win = self._has_codes or encoding < 0.7 * self.best_seconds
        has_rows = self._may_probe and problem.n_prototypes >= PROBED_ROWS
        return self.is_forced or (is_small_share and can_win and has_rows)

    @cached_property
    def probe(self) -> Probe | None:
        """A `Probe` of a metric with a `NormScreen`. None if the search is too short for one."""
        problem = self._problem
        distances = PROBED_ROWS * PROBED_QUERIES * problem.metric.seconds_per_distance / 2
        if problem.n_prototypes <= 2 or not self.can_afford(COSTS.probe_setup + distances):
            return None
        # With only a few queries, prototypes stand in for them.
        queries = self._sample(problem.n_queries >= PROBED_QUERIES, PROBED_QUERIES, 0)
        rows, embed = self._embedded_prototypes(PROBED_ROWS, 0)
        return Probe(problem, self._embedded_queries(queries, embed), rows)
