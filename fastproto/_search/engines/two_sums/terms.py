"""The engine that sums a termwise metric's own terms in float32, and verifies what passes.

Both sides are float32 (panels, width, lanes).
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._dense.distances import distance
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import Record, inline
from fastproto._jit.ir import F32, Emitter, Pointer, Value, Variable
from fastproto._jit.memory import aligned_zeros
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES
from fastproto._metrics.metric import Metric, SumScreen
from fastproto._metrics.termwise import float32_threshold
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.engine import BuiltEngine, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.two_sums import kernel
from fastproto._search.job import KernelJob
from fastproto._search.problem import PlanningContext, Problem

_MOST_FEATURES = 2**16  # The bounds take the rounding of a whole sum to be small.


def _column_value(at: Value, values: Pointer) -> Value:
    return values.load(at).to(F32).splat(LANES)


class TermTile(NamedTuple):
    metric: Record  # Its `exact` record.
    largest_cells: Array  # float64, for each query

    def emit_sums(self, e: Emitter, row_panel: Pointer, panel: Pointer) -> kernel.Sums:
        zero = e.constant(0.0, F32, LANES)
        totals = [
            [(Variable(zero), Variable(zero)) for _ in range(kernel.VECTORS)]
            for _ in range(kernel.TILE_HEIGHT)
        ]
        for at in e.loop(0, panel.shape[0]):
            vectors = [
                panel.load(at * kernel.PANEL_LANES + v * LANES, LANES)
                for v in range(kernel.VECTORS)
            ]
            column = functools.partial(_column_value, at)
            for row, by_vector in enumerate(totals):
                x = row_panel.load(at * kernel.TILE_HEIGHT + row).splat(LANES)
                for pair, z in zip(by_vector, vectors, strict=True):
                    # A metric that has only one sum leaves B at zero.
                    for total, term in zip(pair, self.metric.terms(x, z, column), strict=False):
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


def _packed(metric: Metric, rows: Array, origin: Array, lanes: int) -> tuple[Array, Array] | None:
    """The panels, and each row's largest cell. None if a cell is beyond the metric's screen."""
    count = len(rows)
    width = metric.width
    n_panels = ceil_div(len(rows), lanes)
    assert isinstance(metric.screen, SumScreen)
    codes, largest = metric.screen.codes_for(rows, origin)
    if not metric.screen.is_valid_for(rows, float(largest.max())):
        return None
    cells = np.pad(codes, [(0, n_panels * lanes - count), (0, 0)])
    panels = aligned_zeros((n_panels, width, lanes), np.float32)
    panels[:] = cells.reshape(n_panels, lanes, width).transpose(0, 2, 1)
    return panels, largest.astype(np.float64)


class _TermShard(kernel.TwoSumShard):
    def __init__(self, metric: Metric, origin: Array, panels: Array) -> None:
        self._metric = metric
        self._origin = origin
        self.panels = panels

    def pack_queries(self, queries: Array, workers: int) -> tuple[Any, Array] | None:
        if (packed := _packed(self._metric, queries, self._origin, kernel.TILE_HEIGHT)) is None:
            return None
        return TermTile(self._metric.exact, packed[1]), packed[0]


class Terms(kernel.TwoSumEngine):
    name = "terms"

    def applies(self, metric: Metric, sign: float) -> bool:
        screen = metric.screen
        if not isinstance(screen, SumScreen) or (screen.is_lower_bound and sign != NEAREST):
            return False
        return metric.width <= _MOST_FEATURES

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        width = problem.metric.width
        packing = cost_model.python_seconds(problem, COSTS.encode_row + width * COSTS.encode_cell)
        yield self.plan_for(
            problem, width, packing, cost_model.verification_seconds(problem.metric)
        )

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        return 28 * metric.width + 16

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        assert isinstance(metric.screen, SumScreen)
        packed = _packed(metric, rows, origin := metric.screen.origin_for(rows), kernel.PANEL_LANES)
        return None if packed is None else _TermShard(metric, origin, packed[0])


TERMS = Terms()
