"""The engine that counts bits, for the Hamming and Jaccard distances.

Both sides are int32 (panels, 1 + words, lanes). Step 0 has each row's count of ones, and each later
step 32 of its bits. A is the bits that differ, and B is that plus the ones in both rows. They are
exact, so the rows of a pair that passes are not read.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.ir import F32, I8, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import aligned_zeros
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES
from fastproto._jit.tuning import rows_per_task
from fastproto._metrics.bits import BitCounts, from_counts
from fastproto._metrics.metric import BitScreen, Metric
from fastproto._search.engine import BuiltEngine, SearchPlan
from fastproto._search.engines.two_sums import kernel
from fastproto._search.job import KernelJob
from fastproto._search.problem import PlanningContext, Problem

_MOST_BITS = 2**22  # Float32 holds the counts of such rows exactly.
# Ones are counted byte by byte, which every processor does quickly. A byte holds so many counts.
_WORDS_PER_FLUSH = 31
_FLOAT32_ROUNDING = 2.0**-20


@emitted()
def _place_row(e: Emitter, bits: Rows, index: Value, panel: Pointer, lane: Value) -> None:
    row = bits.raw.row(index)
    ones = Variable(e.constant(0, I32))
    for at, lanes in e.spans(bits.width, (4, 1)):
        cells = row.load(at, lanes)
        (panel.row(1 + (at >> 2)) + lane).view(I8).store(at & 3, cells)
        word = cells.view(I32) if lanes == 4 else cells.to(I32, unsigned=True)
        ones.value = ones.value + word.count_ones()
    panel.store(lane, ones.value)


@Kernel
def _pack_bits(task: int, worker: int, bits: Rows, step: int, out: Array) -> None:
    """`out` starts as zeros, and `step` is a whole number of its panels."""
    for index in task_rows(task, step, len(bits.raw)):
        _place_row(bits, index, out[index // out.shape[2]], index % out.shape[2])


def _packed(bits: Array, lanes: int, workers: int) -> Array:
    count, n_bytes = bits.shape
    out = aligned_zeros((ceil_div(count, lanes), 1 + ceil_div(n_bytes, 4), lanes), np.int32)
    step = rows_per_task(count, 8 * n_bytes * COSTS.pack_bit, workers, lanes)
    _pack_bits(ceil_div(count, step), workers, as_rows(bits), step, out)
    return out


def _add_bytes(words: Value) -> Value:
    halves = (words & 0x00FF00FF) + (words >> 8 & 0x00FF00FF)
    return (halves & 0xFFFF) + (halves >> 16)


def _count_tile(e: Emitter, row_panel: Pointer, panel: Pointer) -> list[list[Value]]:
    def zeros(element: Any, lanes: int) -> list[list[Variable]]:
        zero = e.constant(0, element, lanes)
        return [[Variable(zero) for _ in range(kernel.VECTORS)] for _ in range(kernel.TILE_HEIGHT)]

    totals = zeros(I32, LANES)
    n_steps = panel.shape[0]
    for first in e.loop(1, n_steps, _WORDS_PER_FLUSH):
        by_byte = zeros(I8, 4 * LANES)
        for at in e.loop(first, n_steps.min(first + _WORDS_PER_FLUSH)):
            vectors = [
                panel.load(at * kernel.PANEL_LANES + v * LANES, LANES)
                for v in range(kernel.VECTORS)
            ]
            for row, counts in enumerate(by_byte):
                word = row_panel.load(at * kernel.TILE_HEIGHT + row)
                for count, vector in zip(counts, vectors, strict=True):
                    count.value = count.value + (vector ^ word).view(I8).count_ones()
        for row_totals, counts in zip(totals, by_byte, strict=True):
            for total, count in zip(row_totals, counts, strict=True):
                total.value = total.value + _add_bytes(count.value.view(I32))
    return [[total.value for total in row_totals] for row_totals in totals]


class BitTile(NamedTuple):
    counts: BitCounts

    def emit_sums(self, e: Emitter, row_panel: Pointer, panel: Pointer) -> kernel.Sums:
        def sums(row: int, v: int, differing: Value) -> tuple[Value, Value]:
            ones = panel.load(v * LANES, LANES) + row_panel.load(row)
            return differing.to(F32), (differing + ones).to(F32)

        by_query = enumerate(_count_tile(e, row_panel, panel))
        return [[sums(row, *each) for each in enumerate(vectors)] for row, vectors in by_query]

    @inline
    def threshold_line(self, query: int, sign: float, worst: float) -> tuple[float, float]:
        limit = max(-2.0, min(worst, 2.0))  # Every distance is between 0 and 1.
        limit += abs(limit) * _FLOAT32_ROUNDING
        return (0.5 * limit, 0.0) if self.counts.is_jaccard else (0.0, limit * self.counts.n_bits)

    @inline
    def pair_distance(
        self, job: KernelJob, query: int, position: int, sums: tuple[float, float]
    ) -> float:
        return from_counts(self.counts, as_int64(sums[0]), as_int64(sums[1] - sums[0]))


class _BitShard(kernel.TwoSumShard):
    def __init__(self, screen: BitScreen, bits: Array, workers: int) -> None:
        self._screen = screen
        self.panels = _packed(bits, kernel.PANEL_LANES, workers)

    def pack_queries(self, queries: Array, workers: int) -> tuple[Any, Array] | None:
        if (bits := self._screen.as_bits(queries)) is None:
            return None
        return BitTile(self._screen.counts), _packed(bits, kernel.TILE_HEIGHT, workers)


class Bits(kernel.TwoSumEngine):
    name = "bits"

    def applies(self, metric: Metric, sign: float) -> bool:
        return isinstance(metric.screen, BitScreen) and metric.screen.counts.n_bits <= _MOST_BITS

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        assert isinstance(problem.metric.screen, BitScreen)
        n_bits = problem.metric.screen.counts.n_bits
        packing = COSTS.encode_row + n_bits * COSTS.pack_bit
        yield self.plan_for(problem, ceil_div(n_bits, 32), packing, candidate_seconds=0.0)

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        assert isinstance(metric.screen, BitScreen)
        return metric.screen.counts.n_bits // 4 + 2 * metric.prepared_width + 8

    def build(
        self, plan: SearchPlan, metric: Metric, rows: Array, workers: int
    ) -> BuiltEngine | None:
        assert isinstance(metric.screen, BitScreen)
        bits = metric.screen.as_bits(rows)
        return None if bits is None else _BitShard(metric.screen, bits, workers)


BITS = Bits()
