"""What a search of clusters would cost, judged by clustering a sample."""

import math
from collections.abc import Iterator

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._dense.norms import SQUARES, Norm
from fastproto._jit import COSTS, Array
from fastproto._jit.target import PANEL
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.engine import SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.clusters import centres, planes
from fastproto._search.engines.clusters.shard import ClusteredShard
from fastproto._search.engines.scan.engines import INT16, Crowding
from fastproto._search.engines.screening import ScreeningEngine
from fastproto._search.problem import PlanningContext, Probe, Problem
from fastproto._search.quantize import integer_encodings
from fastproto._search.quantize.operations import INT16_PRODUCTS
from fastproto._search.quantize.packing import encoding_seconds, pack

# Plans are offered with these multiples of sqrt(n) clusters. They all share one build, so a kept
# dataset stays with whichever was first worth building.
_CLUSTERS_PER_ROOT_OF_ROWS = 0.25, 0.8, 3.0
_FEWEST_IN_CLUSTER = 64  # on average
_MOST_CLUSTERS = 2048  # Two tables grow with the square of this.
_FEWEST_ROWS = 8192
_BUDGET_IN_SCANS = 2

# To see what the bound would skip, a sample is clustered. A few clusters cannot separate many small
# ones in the data, so a long search goes on to larger samples.
_SAMPLE_CLUSTERS = 48, 192, 768
_SAMPLE_ROWS_PER_CLUSTER = 32
_SAMPLE_QUERIES = 48
_SAMPLE_RANK = 4  # A query's radius is extrapolated from its neighbour of this rank in the sample.
_SAMPLE_PASSES = 5  # Each encodes or averages the sample, and takes its keys.
# Much data has nothing to skip. So the cost of clustering a sample is multiplied by this before it
# is tested against the planning budget, or by the second number if skipping looks unlikely.
_COST_FACTOR, _DOUBTFUL_COST_FACTOR = 3, 12
_PROMISING_CONTRAST = 1.6  # Skipping looks unlikely below this `Probe.contrast`,
_PROMISING_SHARE = 0.8  # or if a smaller sample had to scan more than this share of its rows.
_CONVINCING_SHARE = 0.25  # With less than this to scan, no larger sample is needed.
_BEST_SHARE = 0.01  # If the engine would lose even with this share, no sample is clustered.
# With c times a sample's clusters, a share s of the rows becomes about s ** (c ** this).
_REFINEMENT = 0.08


def _tile_seconds(problem: Problem, n_rows: float) -> float:
    return cost_model.tile_seconds(INT16_PRODUCTS, problem.width, int(n_rows), problem.target)


def _scanned_share(
    problem: Problem, context: PlanningContext, probe: Probe, n_clusters: int
) -> float:
    """The share of a sample's rows that lie in clusters which the bound does not rule out."""
    rows, queries = context.embedded_samples(n_clusters * _SAMPLE_ROWS_PER_CLUSTER, _SAMPLE_QUERIES)
    rows = rows[: len(rows) // PANEL * PANEL]
    form = integer_encodings.INT16
    encoding = integer_encodings.integer_encoding(form, problem.norm, probe.extent, probe.headroom)
    if encoding is None:
        return 1.0
    clusters, _ = planes.cluster(encoding, rows, n_clusters, problem.workers)
    codes = centres.encode(encoding, queries, 1).codes
    keys = centres.key_matrix(codes, pack(encoding, as_rows(rows), PANEL, 1).panels, 1)
    rank_ratio = problem.k * len(rows) / (problem.n_prototypes * _SAMPLE_RANK)
    thresholds = np.partition(keys, _SAMPLE_RANK - 1)[:, _SAMPLE_RANK - 1 : _SAMPLE_RANK]
    thresholds = thresholds * rank_ratio ** (2 / max(1.0, probe.local_dimension))
    is_visited = planes.floor_matrix(clusters, codes, 1) <= thresholds
    return float((is_visited * np.diff(clusters.starts)).sum(axis=1).mean()) / len(rows)


def _largest_sample(
    problem: Problem, context: PlanningContext, most: int
) -> tuple[int, float] | None:
    """The clusters and the share of the largest sample that is affordable and needed."""
    if (probe := context.probe) is None:
        return None
    shares = context.findings.setdefault((_largest_sample, problem.k.bit_length()), {})
    last = None
    factor = _COST_FACTOR if probe.contrast > _PROMISING_CONTRAST else _DOUBTFUL_COST_FACTOR
    for count in (each for each in _SAMPLE_CLUSTERS if each <= most):
        if count not in shares:
            per_row = encoding_seconds(problem.width) + _tile_seconds(problem, count)
            n_rows = count * _SAMPLE_ROWS_PER_CLUSTER
            seconds = COSTS.cluster_setup + _SAMPLE_PASSES * n_rows * per_row
            if not context.can_afford(factor * seconds, may_save_a_build=False):
                break
            shares[count] = _scanned_share(problem, context, probe, count)
        last = count, shares[count]
        if shares[count] < _CONVINCING_SHARE:
            break
        factor = _COST_FACTOR if shares[count] < _PROMISING_SHARE else _DOUBTFUL_COST_FACTOR
    return last


class ClusterScan(ScreeningEngine):
    """Its codes and its tile are those of the `int16` scan."""

    name = "clusters"
    prefers_large_shards = True
    takes_own_steps = True

    def bounds(self, norm: Norm) -> bool:
        return norm.kind == SQUARES

    def applies(self, metric: Metric, sign: float) -> bool:
        return sign == NEAREST and super().applies(metric, sign)

    def plans(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        if problem.n_prototypes < _FEWEST_ROWS and not context.is_forced:
            return
        if (expected := INT16.expected_codes(problem, context)) is None:
            return
        crowding, code_range = expected
        build_key = code_range.least_scale > 0
        most = min(_MOST_CLUSTERS, problem.n_prototypes // _FEWEST_IN_CLUSTER)
        wanted = np.multiply(_CLUSTERS_PER_ROOT_OF_ROWS, math.sqrt(problem.n_prototypes))
        fewer, usual, more = (max(1, min(most, int(count))) for count in wanted)

        def plan(n_clusters: int, share: float) -> SearchPlan:
            own = self._plan(problem, n_clusters, share, crowding)
            return own._replace(settings=(n_clusters, code_range), build_key=build_key)

        if context.is_forced:
            yield plan(usual, 1.0)
        elif context.could_win(plan(fewer, _BEST_SHARE)) and (
            sample := _largest_sample(problem, context, more)
        ):
            n_sampled, share = sample
            for count in fewer, usual, more:
                if count >= n_sampled:  # Fewer clusters than the sample needed may not work at all.
                    yield plan(count, share ** ((count / n_sampled) ** _REFINEMENT))

    def _plan(
        self,
        problem: Problem,
        n_clusters: int,
        share: float,
        crowding: Crowding,
    ) -> SearchPlan:
        count = problem.n_prototypes
        k = problem.k
        encode_seconds = encoding_seconds(problem.width) * COSTS.integer_encoding_ratio
        to_centres = _tile_seconds(problem, n_clusters) + n_clusters * COSTS.cluster_floor
        n_visits = 1 + share * n_clusters
        n_scanned = n_visits * (count / n_clusters + PANEL)
        changes = cost_model.ranking_changes(problem, int(n_scanned))
        verification = cost_model.verification_seconds(problem.metric)
        seconds = COSTS.query + encode_seconds + 2 * to_centres + n_visits * COSTS.cluster_visit
        seconds += _tile_seconds(problem, n_scanned) + cost_model.neighbor_seconds(problem)
        seconds += changes * (COSTS.ranking + crowding.by_keys * COSTS.candidate)
        seconds += k * crowding.by_distances * verification

        n_fitted = centres.KMEANS_ROUNDS * min(count, centres.SAMPLED_PER_CENTRE * n_clusters)
        setup = COSTS.cluster_setup + n_fitted * encode_seconds
        build_seconds = cost_model.python_seconds(problem, setup)
        build_seconds += (2 * count + n_fitted) * to_centres + 4 * count * encode_seconds
        candidate_seconds = COSTS.candidate + verification
        extra_candidates = 2 * k * (crowding.by_distances - 1)
        # Each visit is charged to the budget too, so that must cover more than a scan of them all.
        affordable = _BUDGET_IN_SCANS * _tile_seconds(problem, count) / candidate_seconds
        return SearchPlan(
            self,
            seconds,
            build_seconds,
            cost_model.tiled_call_seconds(problem, INT16_PRODUCTS, seconds)
            + cost_model.python_seconds(problem, COSTS.call),
            extra_candidates=extra_candidates,
            candidate_seconds=candidate_seconds,
            candidate_budget=n_clusters
            + cost_model.candidate_budget(problem, affordable, extra_candidates),
        )

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        return 2 * width + 32

    def build_on(
        self, plan: SearchPlan, norm: Norm, rows: Array, workers: int
    ) -> ClusteredShard | None:
        n_clusters, code_range = plan.settings
        encoding = INT16.encoding_for(code_range, norm, rows, workers)
        return encoding and ClusteredShard(encoding, rows, n_clusters, workers)


CLUSTERS = ClusterScan()
