"""A query whose lists are long. Its overlaps are screened in float32, a run of rows at a time.

A candidate's sum gives the best and the worst score that it can have. The k best of the worst
scores tighten the gate, and only the candidates whose best still reaches it are verified.
"""

import math
from typing import Any

from fastproto._dense.distances import distance
from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.memory import Array
from fastproto._jit.records import contents_of
from fastproto._jit.target import LANES
from fastproto._search.codes.tiles import lowest_bit
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.inverted.disjoint import keep_disjoint
from fastproto._search.engines.inverted.tile import (
    LEAST_CODE,
    STRIP,
    VECTORS,
    Span,
    Sweep,
    add_lists,
    code_for,
    length_for,
    sweep_strips,
)
from fastproto._search.engines.inverted.work import GREATEST_SIZE, LEAST_SIZE, Work, add_pair
from fastproto._search.filters import allows
from fastproto._sparse.lists import prefetch_cell, slot_of
from fastproto._sparse.overlap import (
    INNER_PRODUCT,
    MANHATTAN,
    first_at_least,
    from_overlap,
    line_at,
    term,
)

# A slot's counts, and its screen. A sum is the overlap times FACTOR. For a prototype of size B, the
# overlap is within FIXED_ERROR + ERROR_PER_SIZE * B of what the sum says.
QUERY, STOP_LIST, STOP_TERM, FIRST_IN_HEAD, N_WAITING, CHECKS, N_COUNTS = range(7)
FACTOR, FIXED_ERROR, ERROR_PER_SIZE, HEAD_LENGTH, SCREEN_SIZE = range(5)
_HEAD_MARGIN = 1.001  # Covers the rounding of both sides' head lengths.
_MOST_ENTRIES = 2**16
_MOST_LENGTH_RATIO = 1e12


@inline
def can_sweep(context: Any, query: int) -> bool:
    job, work, _ = contents_of(context)
    kind, size, greatest = job.metric.kind, job.queries.sizes[query], work.common.greatest_size
    ratio = length_for(kind, size) / length_for(kind, greatest)
    is_short = job.queries.raw[query, 1] - job.queries.raw[query, 0] <= _MOST_ENTRIES
    is_in_range = LEAST_SIZE <= size <= GREATEST_SIZE
    return is_short and is_in_range and 1 / _MOST_LENGTH_RATIO < ratio < _MOST_LENGTH_RATIO


@inline
def _place_in_strip(work: Work, column: int) -> int:
    """-1 if the column is not common."""
    slot, slots = slot_of(work.lists.table, column), work.common.slots
    at = first_at_least(slots, 0, len(slots), slot)
    return work.common.places[at] if at < len(slots) and slots[at] == slot else -1


@serial
def open_slot(context: Any, slot: int, query: int) -> None:
    """The query's lists must have been found."""
    job, work, scratch = contents_of(context)
    kind, queries, common, terms = job.metric.kind, job.queries, work.common, work.terms
    start, stop, size = queries.raw[query, 0], queries.raw[query, 1], queries.sizes[query]
    their_length = length_for(kind, common.greatest_size)
    own_length = their_length if kind == MANHATTAN else length_for(kind, size)
    stop_list, stop_term, first_in_head, head_size = start, start, stop, 0.0
    for entry in range(start, stop):
        x, first, last = queries.values[entry], terms.next[entry], terms.stops[entry]
        place = -1
        if last - first >= common.least_length:
            place = _place_in_strip(work, as_int64(queries.columns[entry]))
        if place < 0:
            terms.next[stop_list], terms.stops[stop_list], terms.values[stop_list] = first, last, x
            stop_list += first < last
            continue
        code, at = code_for(x / own_length), stop_term
        if place < common.n_in_head:
            at = first_in_head = first_in_head - 1
            head_size += term(kind, code, code)
        else:
            stop_term += 1
        terms.offsets[at], terms.codes[at] = place * STRIP, code
    counts, screen = scratch.slots.counts[slot], scratch.slots.screens[slot]
    counts[QUERY], counts[N_WAITING], counts[CHECKS] = query, 0, 0
    counts[STOP_LIST], counts[STOP_TERM], counts[FIRST_IN_HEAD] = (
        stop_list,
        stop_term,
        first_in_head,
    )
    screen[HEAD_LENGTH] = math.sqrt(head_size) * _HEAD_MARGIN
    factor = 1 / their_length if kind == MANHATTAN else 1 / (their_length * own_length)
    rounding, underflow = (stop - start + 16) * 2.0**-22, 2 * (stop - start) * LEAST_CODE / factor
    screen[FACTOR] = factor
    screen[FIXED_ERROR] = underflow + (0.0 if kind == INNER_PRODUCT else rounding * size / 2)
    screen[ERROR_PER_SIZE] = rounding * (size if kind == INNER_PRODUCT else 0.5)
    for place in range(job.rank):
        scratch.slots.heaps[slot, place] = math.inf


@inline
def _worst_wanted(context: Any, slot: int) -> float:
    job, _, scratch = contents_of(context)
    worst = cutoff(job.collector, 0, scratch.slots.counts[slot, QUERY])
    return min(worst, scratch.slots.heaps[slot, 0]) if job.rank else worst


@serial
def _gate_line(context: Any, slot: int) -> tuple[float, float]:
    """The slope and the intercept of a `Sweep`."""
    job, work, scratch = contents_of(context)
    kind, worst, screen = job.metric.kind, _worst_wanted(context, slot), scratch.slots.screens[slot]
    size, limit = job.queries.sizes[scratch.slots.counts[slot, QUERY]], job.sign * worst
    if worst == math.inf:
        return 0.0, math.inf
    weight, level = line_at(kind, size, limit)
    slope = (
        (job.sign * weight - screen[ERROR_PER_SIZE]) * work.common.greatest_size * screen[FACTOR]
    )
    intercept = (job.sign * level + screen[FIXED_ERROR]) * screen[FACTOR]
    return slope, intercept + 2 * abs(slope) * LEAST_CODE


@inline
def _replace_greatest(heap: Array, size: int, score: float) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[min(child + 1, size - 1)] > heap[child]
        if heap[child] <= score:
            break
        heap[at], at = heap[child], child
    heap[at] = score


@serial
def _make_room(context: Any, slot: int, may_remain: int) -> None:
    """Drop the candidates that can no longer be wanted, and verify the rest if too many remain."""
    job, work, scratch = contents_of(context)
    counts, worst, n_left = scratch.slots.counts[slot], _worst_wanted(context, slot), 0
    positions, scores = scratch.slots.positions[slot], scratch.slots.best_scores[slot]
    for place in range(counts[N_WAITING]):
        positions[n_left], scores[n_left] = positions[place], scores[place]
        n_left += scores[place] <= worst
    if n_left <= may_remain:
        counts[N_WAITING] = n_left
        return
    query, count, prototypes = counts[QUERY], 0, job.prototypes
    for position in positions[:n_left]:
        prefetch_cell(prototypes.columns, prototypes.raw[position, 0])
        prefetch_cell(prototypes.values, prototypes.raw[position, 0])
    for position in positions[:n_left]:
        score = job.sign * distance(job.metric, job.queries, query, prototypes, position)
        if score <= cutoff(job.collector, 0, query):
            count = add_pair(job, scratch, count, query, score, position)
    if count:
        keep(job.collector, 0, query, scratch.batch, count)
    counts[N_WAITING], counts[CHECKS] = 0, counts[CHECKS] + n_left
    work.gave_up[query] = counts[CHECKS] > work.check_budget


@serial
def _offer_passing(context: Any, slot: int, strip: int) -> None:
    job, _, scratch = contents_of(context)
    slots, kind, sign = scratch.slots, job.metric.kind, job.sign
    counts, screen = slots.counts[slot], slots.screens[slot]
    query, capacity, unit = counts[QUERY], slots.positions.shape[1], 1 / screen[FACTOR]
    size, worst = job.queries.sizes[query], _worst_wanted(context, slot)
    for vector in range(VECTORS):
        lanes = scratch.passed_lanes[vector]
        while lanes:
            lane, lanes = vector * LANES + lowest_bit(lanes), lanes & (lanes - 1)
            position, overlap = strip * STRIP + lane, scratch.passed_sums[lane] * unit
            other_size = job.prototypes.sizes[position]
            error = sign * (screen[FIXED_ERROR] + screen[ERROR_PER_SIZE] * other_size)
            best_score = sign * from_overlap(kind, size, other_size, overlap + error)
            if best_score > worst or not allows(job.row_filter, query, job.ids[position]):
                continue
            place = counts[N_WAITING]
            slots.positions[slot, place], slots.best_scores[slot, place] = position, best_score
            counts[N_WAITING] += 1
            worst_score = sign * from_overlap(kind, size, other_size, overlap - error)
            if job.rank and worst_score < slots.heaps[slot, 0]:
                _replace_greatest(slots.heaps[slot], job.rank, worst_score)
                worst = min(worst, slots.heaps[slot, 0])
            if place + 1 == capacity:
                _make_room(context, slot, capacity // 2)


@serial
def sweep_run(context: Any, slot: int, first_strip: int, stop_strip: int) -> None:
    job, work, scratch = contents_of(context)
    counts, screen = scratch.slots.counts[slot], scratch.slots.screens[slot]
    query, is_manhattan, strip = counts[QUERY], job.metric.kind == MANHATTAN, first_strip
    start, stop = job.queries.raw[query, 0], job.queries.raw[query, 1]
    entries, rows = Span(start, counts[STOP_LIST]), Span(first_strip * STRIP, stop_strip * STRIP)
    add_lists(work, scratch, is_manhattan, entries, rows, screen[FACTOR])
    while strip < stop_strip:
        # A query that is given up goes on with a shut gate, to clear its sums.
        slope, intercept = (0.0, -math.inf) if work.gave_up[query] else _gate_line(context, slot)
        sweep = Sweep(
            is_manhattan=is_manhattan,
            first_term=start,
            stop_term=counts[STOP_TERM],
            first_in_head=counts[FIRST_IN_HEAD],
            stop_in_head=stop,
            head_length=screen[HEAD_LENGTH],
            first_strip=first_strip,
            sign=job.sign,
            slope=slope,
            intercept=intercept,
        )
        strip = sweep_strips(sweep, work, scratch, strip, stop_strip)
        if strip < stop_strip:
            _offer_passing(context, slot, strip)
        strip += 1


@inline
def close_slot(context: Any, slot: int) -> None:
    _, work, scratch = contents_of(context)
    counts = scratch.slots.counts[slot]
    _make_room(context, slot, 0)
    if not work.gave_up[counts[QUERY]]:
        checks = counts[CHECKS] + keep_disjoint(context, counts[QUERY], False)
        work.gave_up[counts[QUERY]] = checks > work.check_budget
