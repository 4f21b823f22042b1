"""An exact search of a small, fixed sample, from which engines predict the whole search."""

import numpy as np

from fastproto._dense.norms import PLAIN
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.top_k import TopK
from fastproto._search.engine import Problem
from fastproto._search.engines.direct import DIRECT
from fastproto._search.filters import NO_FILTER
from fastproto._search.job import Job
from fastproto._search.quantize.integer_screens import Extent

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


def _neighbor_lengths(problem: Problem, queries: Array, rows: Array) -> Array:
    """The norms of the differences between each query and its best few rows."""
    norm, count = problem.norm, len(rows)
    lengths = Minkowski(problem.width, norm.p, PLAIN, norm.scale)
    best = TopK.empty(len(queries), min(count, _PROBED_NEIGHBORS + 1), problem.sign)
    job = Job(
        lengths, best, NO_FILTER, slice(None), queries, rows, np.arange(count, dtype=np.int64)
    )
    plan = DIRECT.plan_for(problem._replace(metric=lengths, n_prototypes=count, k=best.k))
    DIRECT.search(job, plan, Run(problem.workers))
    return np.abs(best.scores[:, 1:])  # The first may be the query itself.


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
        self.queries, self.rows, self._problem = queries, rows, problem
        self.extent = Extent.of(problem.norm, rows, 1)
        reach = Extent.of(problem.norm, queries, 1, self.extent.centre).radius
        ratio = reach / self.extent.radius if self.extent.radius else 1.0
        self.headroom = min(_MOST_HEADROOM, max(1.0, _BEYOND_PROBED_QUERIES * ratio))

        lengths = _neighbor_lengths(problem, queries, rows)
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

    def candidates_per_neighbor(self, slack: float) -> float:
        """How many rows pass a screen with this slack, for each true neighbour."""
        most = self._problem.n_prototypes / self._problem.k
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            growth = self.local_dimension * np.log1p(slack / self._radii) if slack else 0.0
        # The power holds for a small slack. Then the count levels off, since the rows run out.
        ratios = most ** -np.expm1(-growth / np.log(max(2.0, most)))
        return float(np.mean(np.minimum(np.maximum(ratios, self.ties_per_neighbor), most)))

    def slack_for(self, candidates_per_neighbor: float) -> float:
        """The slack up to which no more than so many rows pass, for a typical query."""
        growth = candidates_per_neighbor ** (1 / max(1.0, self.local_dimension))
        return float(np.median(self._radii)) * (growth - 1)

    def candidates_under(self, bounds: Array) -> float:
        """The same for a screen that puts these one-sided bounds on the sample's distances."""
        problem, n_rows = self._problem, len(self.rows)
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
