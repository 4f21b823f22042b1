"""One task of a bit count: some groups of queries against some panels of prototypes.

Both sides are int32 (panels, 1 + words, lanes). Step 0 has each row's count of ones, and each later
step 32 of its bits. A tile's counts are exact, so the rows of a pair that passes are not read.
"""

import operator
from functools import reduce
from typing import Any, NamedTuple

from numba import types

from fastproto._data.rows import Rows
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.ir import F32, I8, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.target import LANES
from fastproto._metrics.bits import BitCounts, from_counts
from fastproto._search.codes.tiles import lowest_bit
from fastproto._search.collectors.collector import Batch, cutoff, keep
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob

GROUP, _VECTORS = 4, 2  # The queries in a tile, and the vectors of prototypes.
BIT_PANEL = _VECTORS * LANES
# Ones are counted byte by byte, which every processor does quickly. A byte holds so many counts.
_WORDS_PER_FLUSH = 31
# A pair passes if sign * differing <= slope * (differing + ones) + intercept, in float32.
# A worker's scratch has the last tile's counts, and then a slope, an intercept and a mask by query.
_SLOPES = GROUP * BIT_PANEL
_INTERCEPTS, _MASKS, SCRATCH_SIZE = (_SLOPES + step * GROUP for step in (1, 2, 3))
_FLOAT32_ROUNDING = 2.0**-20


@emitted()
def _place_row(e: Emitter, bits: Rows, index: Value, panel: Pointer, lane: Value) -> None:
    row, ones = bits.raw.row(index), Variable(e.constant(0, I32))
    for at, lanes in e.spans(bits.width, (4, 1)):
        cells = row.load(at, lanes)
        (panel.row(1 + (at >> 2)) + lane).view(I8).store(at & 3, cells)
        word = cells.view(I32) if lanes == 4 else cells.to(I32, unsigned=True)
        ones.value = ones.value + word.count_ones()
    panel.store(lane, ones.value)


@Kernel
def pack_bits(task: int, worker: int, bits: Rows, step: int, out: Array) -> None:
    """`out` starts as zeros, and `step` is a whole number of its panels."""
    for index in task_rows(task, step, len(bits.raw)):
        _place_row(bits, index, out[index // out.shape[2]], index % out.shape[2])


def _add_bytes(words: Value) -> Value:
    halves = (words & 0x00FF00FF) + (words >> 8 & 0x00FF00FF)
    return (halves & 0xFFFF) + (halves >> 16)


def _count_tile(e: Emitter, group: Pointer, panel: Pointer) -> list[list[Value]]:
    def zeros(element: Any, lanes: int) -> list[list[Variable]]:
        zero = e.constant(0, element, lanes)
        return [[Variable(zero) for _ in range(_VECTORS)] for _ in range(GROUP)]

    totals, n_steps = zeros(I32, LANES), panel.shape[0]
    for first in e.loop(1, n_steps, _WORDS_PER_FLUSH):
        by_byte = zeros(I8, 4 * LANES)
        for at in e.loop(first, n_steps.min(first + _WORDS_PER_FLUSH)):
            vectors = [panel.load(at * BIT_PANEL + v * LANES, LANES) for v in range(_VECTORS)]
            for row, counts in enumerate(by_byte):
                word = group.load(at * GROUP + row)
                for count, vector in zip(counts, vectors, strict=True):
                    count.value = count.value + (vector ^ word).view(I8).count_ones()
        for row_totals, counts in zip(totals, by_byte, strict=True):
            for total, count in zip(row_totals, counts, strict=True):
                total.value = total.value + _add_bytes(count.value.view(I32))
    return [[total.value for total in row_totals] for row_totals in totals]


@emitted(types.int64, inline=False)
def _sweep(
    e: Emitter,
    group: Pointer,
    panels: Pointer,
    first: Value,
    stop: Value,
    sign: Value,
    state: Pointer,
) -> Value:
    """Run tiles until one has a pair that passes, and store that one's counts and masks.

    Returns its panel, or `stop` if there is none.
    """
    for at in e.loop(first, stop):
        panel, masks = panels.row(at), []
        counts = _count_tile(e, group, panel)
        for row, vectors in enumerate(counts):
            slope, intercept = (state.view(F32).load(each + row) for each in (_SLOPES, _INTERCEPTS))
            by_vector = []
            for v, differing in enumerate(vectors):
                total = (differing + panel.load(v * LANES, LANES) + group.load(row)).to(F32)
                limit = total.like(intercept).plus_product(total, slope)
                by_vector.append((differing.to(F32) * sign.to(F32) <= limit).bitmask() << v * LANES)
            masks.append(reduce(operator.or_, by_vector))
        with e.when(reduce(operator.or_, masks) > 0, likely=False):
            for row, vectors in enumerate(counts):
                state.store(_MASKS + row, masks[row].to(I32))
                for v, differing in enumerate(vectors):
                    state.store(row * BIT_PANEL + v * LANES, differing)
            e.return_early(at)
    return stop


@emitted()
def _set_gate(e: Emitter, counts: BitCounts, worst: Value, state: Pointer, row: Value) -> None:
    """From the worst score that is wanted. Every distance is between 0 and 1."""
    limit = worst.min(2.0).max(-2.0)
    limit = limit + abs(limit) * _FLOAT32_ROUNDING
    slope = counts.is_jaccard.choose(limit * 0.5, 0.0)
    intercept = counts.is_jaccard.choose(limit.like(0.0), limit * counts.n_bits.to(limit.element))
    state.view(F32).store(row + _SLOPES, slope.to(F32))
    state.view(F32).store(row + _INTERCEPTS, intercept.to(F32))


class BitWork(NamedTuple):
    counts: BitCounts
    groups: Any
    panels: Any
    step: Any  # the groups in a task
    parts: Any
    cached_panels: Any  # the panels that all of a task's groups meet before it moves on
    scratch: Any  # int32 (workers, SCRATCH_SIZE)
    batches: Batch


@inline
def _keep_passing(
    job: KernelJob, work: BitWork, worker: int, part: int, query: int, panel: int
) -> None:
    state, row = work.scratch[worker], query % GROUP
    batch, count = Batch(work.batches.scores[worker], work.batches.ids[worker]), 0
    lanes, worst = as_int64(state[_MASKS + row]) & 0xFFFFFFFF, cutoff(job.collector, part, query)
    while lanes:
        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
        position = panel * BIT_PANEL + lane
        if position < len(job.ids):  # The rest is padding.
            ones = as_int64(work.groups[query // GROUP, 0, row] + work.panels[panel, 0, lane])
            found = from_counts(work.counts, as_int64(state[row * BIT_PANEL + lane]), ones)
            batch.scores[count], batch.ids[count] = job.sign * found, job.ids[position]
            count += (job.sign * found <= worst) & allows(job.row_filter, query, job.ids[position])
    if count:
        keep(job.collector, part, query, batch, count)


@Kernel
def count_bits(task: int, worker: int, job: KernelJob, work: BitWork) -> None:
    (block, part), n_panels = divmod(task, work.parts), len(work.panels)
    state = work.scratch[worker]
    stop_panel, n_queries = n_panels * (part + 1) // work.parts, len(job.queries.raw)
    for first in range(n_panels * part // work.parts, stop_panel, work.cached_panels):
        stop = min(first + work.cached_panels, stop_panel)
        for group in task_rows(block, work.step, len(work.groups)):
            panel = first - 1
            while True:
                for row in range(GROUP):
                    query = group * GROUP + row
                    worst = cutoff(job.collector, part, query) if query < n_queries else -2.0
                    _set_gate(work.counts, worst, state, row)
                panel = _sweep(work.groups[group], work.panels, panel + 1, stop, job.sign, state)
                if panel == stop:
                    break
                for query in task_rows(group, GROUP, n_queries):
                    if state[_MASKS + query % GROUP]:
                        _keep_passing(job, work, worker, part, query, panel)
