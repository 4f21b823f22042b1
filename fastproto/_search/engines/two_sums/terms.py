"""The engine that sums a termwise metric's own terms in float32, and verifies what passes.

Both sides are float32 (panels, width, lanes).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._dense.distances import distance
from fastproto._jit.compiling import inline
from fastproto._jit.costs import COSTS
from fastproto._jit.ir import F32, Emitter, Pointer, Variable
from fastproto._jit.memory import Array, aligned_zeros
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES
from fastproto._metrics.metric import Metric
from fastproto._metrics.termwise import Termwise, float32_threshold
from fastproto._search.engine import BuiltEngine, Problem, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.two_sums.kernel import PANEL_LANES, TILE_HEIGHT, VECTORS, Sums
from fastproto._search.engines.two_sums.shard import TwoSumEngine, TwoSumShard
from fastproto._search.job import KernelJob
from fastproto._search.survey import PlanningContext

_MOST_FEATURES = 2**16  # The bounds take the rounding of a whole sum to be small.


class TermTile(NamedTuple):
    metric: Any  # Its `exact` record.
    largest_cells: Any  # float64, for each query

    def emit_sums(self, e: Emitter, row_panel: Pointer, panel: Pointer) -> Sums:
        zero = e.constant(0.0, F32, LANES)
        totals = [
            [(Variable(zero), Variable(zero)) for _ in range(VECTORS)] for _ in range(TILE_HEIGHT)
        ]
        for at in e.loop(0, panel.shape[0]):
            vectors = [panel.load(at * PANEL_LANES + v * LANES, LANES) for v in range(VECTORS)]
            for row, by_vector in enumerate(totals):
                x = row_panel.load(at * TILE_HEIGHT + row).splat(LANES)
                for pair, z in zip(by_vector, vectors, strict=True):
                    # A metric that has only one sum leaves B at zero.
                    for total, term in zip(pair, self.metric.terms(x, z), strict=False):
                        total.value = total.value + term
        return [[(a.value, b.value) for a, b in by_vector] for by_vector in totals]

    @inline
    def threshold_line(self, query: int, sign: float, worst: float) -> tuple[float, float]:
        return float32_threshold(self.metric, self.largest_cells[query], sign, worst)

    @inline
    def pair_distance(
        self, job: KernelJob, query: int, position: int, sums: tuple[float, float]
    ) -> float:
        return distance(job.metric, job.queries, query, job.prototypes, position)


def _packed(metric: Termwise, rows: Array, origin: Array, lanes: int) -> tuple[Array, Array] | None:
    """The panels, and each row's largest cell. None if a cell is beyond the metric's screen."""
    count, width, n_panels = len(rows), metric.width, ceil_div(len(rows), lanes)
    cells = np.zeros((n_panels * lanes, width), np.float32)
    with np.errstate(over="ignore"):
        np.subtract(rows[:, :width], origin, out=cells[:count], casting="same_kind")
    largest = np.fmax.reduce(np.abs(cells[:count]), axis=1, initial=0)
    if not metric.can_screen(rows, float(largest.max())):
        return None
    panels = aligned_zeros((n_panels, width, lanes), np.float32)
    panels[:] = cells.reshape(n_panels, lanes, width).transpose(0, 2, 1)
    return panels, largest.astype(np.float64)


class _TermShard(TwoSumShard):
    def __init__(self, metric: Termwise, origin: Array, panels: Array) -> None:
        self._metric, self._origin, self.panels = metric, origin, panels

    def pack_queries(self, queries: Array, workers: int) -> tuple[Any, Array] | None:
        if (packed := _packed(self._metric, queries, self._origin, TILE_HEIGHT)) is None:
            return None
        return TermTile(self._metric.exact, packed[1]), packed[0]


class Terms(TwoSumEngine):
    name = "terms"

    def applies(self, metric: Metric) -> bool:
        return isinstance(metric, Termwise) and metric.width <= _MOST_FEATURES

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        width = problem.metric.width
        packing = cost_model.python_seconds(problem, COSTS.encode_row + width * COSTS.encode_cell)
        yield self.plan_for(
            problem, width, packing, cost_model.verification_seconds(problem.metric)
        )

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        return 12 * metric.width + 16

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        assert isinstance(metric, Termwise)
        packed = _packed(metric, rows, origin := metric.origin_for(rows), PANEL_LANES)
        return None if packed is None else _TermShard(metric, origin, packed[0])


TERMS = Terms()
