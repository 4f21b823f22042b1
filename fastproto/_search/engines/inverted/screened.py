"""A query whose lists are long. Its overlaps are screened in float32, a range of rows at a time.

A candidate's sum gives the best and the worst score that it can have. The k-th smallest upper
bound is the pruning threshold, and only candidates whose lower bound is within it are verified.
"""

import math
from typing import Any

from fastproto._dense.distances import distance
from fastproto._jit import Array
from fastproto._jit.compiling import as_int64, contents_of, inline, serial
from fastproto._jit.target import LANES
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.inverted import tile
from fastproto._search.engines.inverted.disjoint import keep_disjoint
from fastproto._search.engines.inverted.work import GREATEST_SIZE, LEAST_SIZE, Work, add_pair
from fastproto._search.filters import allows
from fastproto._search.quantize.tiles import lowest_bit
from fastproto._sparse.lists import prefetch_cell, slot_of
from fastproto._sparse.overlap import (
    INNER_PRODUCT,
    MANHATTAN,
    first_at_least,
    from_overlap,
    line_at,
    term,
)

# A buffer's counts, and its screen. A sum is the overlap times FACTOR. For a prototype of size B,
# the overlap is within FIXED_ERROR + ERROR_PER_SIZE * B of what the sum says.
QUERY, STOP_LIST, STOP_TERM, FIRST_IN_PREFIX, N_WAITING, N_VERIFIED, N_COUNTS = range(7)
FACTOR, FIXED_ERROR, ERROR_PER_SIZE, PREFIX_LENGTH, SCREEN_SIZE = range(5)
_PREFIX_MARGIN = 1.001  # Covers the rounding of both sides' prefix lengths.
_MOST_ENTRIES = 2**16
_MOST_LENGTH_RATIO = 1e12


@inline
def can_screen(context: Any, query: int) -> bool:
    job, work, _ = contents_of(context)
    kind = job.metric.kind
    size = job.queries.sizes[query]
    greatest = work.common.greatest_size
    ratio = tile.length_for(kind, size) / tile.length_for(kind, greatest)
    is_short = job.queries.raw[query, 1] - job.queries.raw[query, 0] <= _MOST_ENTRIES
    is_in_range = LEAST_SIZE <= size <= GREATEST_SIZE
    return is_short and is_in_range and 1 / _MOST_LENGTH_RATIO < ratio < _MOST_LENGTH_RATIO


@inline
def _place_in_panel(work: Work, column: int) -> int:
    """-1 if the column is not common."""
    slot = slot_of(work.lists.table, column)
    slots = work.common.slots
    at = first_at_least(slots, 0, len(slots), slot)
    return work.common.places[at] if at < len(slots) and slots[at] == slot else -1


@serial
def open_buffer(context: Any, buffer: int, query: int) -> None:
    """The query's lists must have been found."""
    job, work, scratch = contents_of(context)
    kind = job.metric.kind
    queries = job.queries
    common = work.common
    terms = work.terms
    start = queries.raw[query, 0]
    stop = queries.raw[query, 1]
    size = queries.sizes[query]
    their_length = tile.length_for(kind, common.greatest_size)
    own_length = their_length if kind == MANHATTAN else tile.length_for(kind, size)
    stop_list = start
    stop_term = start
    first_in_prefix = stop
    prefix_size = 0.0
    for entry in range(start, stop):
        x = queries.values[entry]
        first = terms.next[entry]
        last = terms.stops[entry]
        place = -1
        if last - first >= common.least_length:
            place = _place_in_panel(work, as_int64(queries.columns[entry]))
        if place < 0:
            terms.next[stop_list], terms.stops[stop_list], terms.values[stop_list] = first, last, x
            stop_list += first < last
            continue
        code = tile.code_for(x / own_length)
        at = stop_term
        if place < common.n_in_prefix:
            at = first_in_prefix = first_in_prefix - 1
            prefix_size += term(kind, code, code)
        else:
            stop_term += 1
        terms.offsets[at], terms.codes[at] = place * tile.PANEL_ROWS, code
    counts, screen = scratch.buffers.counts[buffer], scratch.buffers.screens[buffer]
    counts[QUERY] = query
    counts[N_WAITING] = 0
    counts[N_VERIFIED] = 0
    counts[STOP_LIST] = stop_list
    counts[STOP_TERM] = stop_term
    counts[FIRST_IN_PREFIX] = first_in_prefix
    screen[PREFIX_LENGTH] = math.sqrt(prefix_size) * _PREFIX_MARGIN
    factor = 1 / their_length if kind == MANHATTAN else 1 / (their_length * own_length)
    rounding = (stop - start + 16) * 2.0**-22
    underflow = 2 * (stop - start) * tile.LEAST_CODE / factor
    screen[FACTOR] = factor
    screen[FIXED_ERROR] = underflow + (0.0 if kind == INNER_PRODUCT else rounding * size / 2)
    screen[ERROR_PER_SIZE] = rounding * (size if kind == INNER_PRODUCT else 0.5)
    for place in range(job.rank):
        scratch.buffers.heaps[buffer, place] = math.inf


@inline
def _worst_wanted(context: Any, buffer: int) -> float:
    job, _, scratch = contents_of(context)
    worst = cutoff(job.collector, 0, scratch.buffers.counts[buffer, QUERY])
    return min(worst, scratch.buffers.heaps[buffer, 0]) if job.rank else worst


@serial
def _threshold_line(context: Any, buffer: int) -> tuple[float, float]:
    """The slope and the intercept of a `Sweep`."""
    job, work, scratch = contents_of(context)
    kind = job.metric.kind
    worst = _worst_wanted(context, buffer)
    screen = scratch.buffers.screens[buffer]
    size = job.queries.sizes[scratch.buffers.counts[buffer, QUERY]]
    limit = job.sign * worst
    if worst == math.inf:
        return 0.0, math.inf
    weight, level = line_at(kind, size, limit)
    slope = (
        (job.sign * weight - screen[ERROR_PER_SIZE]) * work.common.greatest_size * screen[FACTOR]
    )
    intercept = (job.sign * level + screen[FIXED_ERROR]) * screen[FACTOR]
    return slope, intercept + 2 * abs(slope) * tile.LEAST_CODE


@inline
def _replace_greatest(heap: Array, size: int, score: float) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[min(child + 1, size - 1)] > heap[child]
        if heap[child] <= score:
            break
        heap[at] = heap[child]
        at = child
    heap[at] = score


@serial
def _make_room(context: Any, buffer: int, may_remain: int) -> None:
    """Drop the candidates that can no longer be wanted, and verify the rest if too many remain."""
    job, work, scratch = contents_of(context)
    counts = scratch.buffers.counts[buffer]
    worst = _worst_wanted(context, buffer)
    n_left = 0
    positions, scores = scratch.buffers.positions[buffer], scratch.buffers.best_scores[buffer]
    for place in range(counts[N_WAITING]):
        positions[n_left], scores[n_left] = positions[place], scores[place]
        n_left += scores[place] <= worst
    if n_left <= may_remain:
        counts[N_WAITING] = n_left
        return
    query = counts[QUERY]
    count = 0
    prototypes = job.prototypes
    for position in positions[:n_left]:
        prefetch_cell(prototypes.columns, prototypes.raw[position, 0])
        prefetch_cell(prototypes.values, prototypes.raw[position, 0])
    for position in positions[:n_left]:
        score = job.sign * distance(job.metric, job.queries, query, prototypes, position)
        if score <= cutoff(job.collector, 0, query):
            count = add_pair(job, scratch, count, query, score, position)
    if count:
        keep(job.collector, 0, query, scratch.batch, count)
    counts[N_WAITING], counts[N_VERIFIED] = 0, counts[N_VERIFIED] + n_left
    work.gave_up[query] = counts[N_VERIFIED] > work.candidate_budget


@serial
def _offer_passing(context: Any, buffer: int, panel: int) -> None:
    job, _, scratch = contents_of(context)
    buffers = scratch.buffers
    kind = job.metric.kind
    sign = job.sign
    counts, screen = buffers.counts[buffer], buffers.screens[buffer]
    query = counts[QUERY]
    capacity = buffers.positions.shape[1]
    unit = 1 / screen[FACTOR]
    size = job.queries.sizes[query]
    worst = _worst_wanted(context, buffer)
    for vector in range(tile.VECTORS):
        lanes = scratch.passed_lanes[vector]
        while lanes:
            lane, lanes = vector * LANES + lowest_bit(lanes), lanes & (lanes - 1)
            position = panel * tile.PANEL_ROWS + lane
            overlap = scratch.passed_sums[lane] * unit
            other_size = job.prototypes.sizes[position]
            error = sign * (screen[FIXED_ERROR] + screen[ERROR_PER_SIZE] * other_size)
            best_score = sign * from_overlap(kind, size, other_size, overlap + error)
            if best_score > worst or not allows(job.row_filter, query, job.ids[position]):
                continue
            place = counts[N_WAITING]
            buffers.positions[buffer, place] = position
            buffers.best_scores[buffer, place] = best_score
            counts[N_WAITING] += 1
            worst_score = sign * from_overlap(kind, size, other_size, overlap - error)
            if job.rank and worst_score < buffers.heaps[buffer, 0]:
                _replace_greatest(buffers.heaps[buffer], job.rank, worst_score)
                worst = min(worst, buffers.heaps[buffer, 0])
            if place + 1 == capacity:
                _make_room(context, buffer, capacity // 2)


@serial
def screen_range(context: Any, buffer: int, first_panel: int, stop_panel: int) -> None:
    job, work, scratch = contents_of(context)
    counts, screen = scratch.buffers.counts[buffer], scratch.buffers.screens[buffer]
    query = counts[QUERY]
    is_manhattan = job.metric.kind == MANHATTAN
    panel = first_panel
    start, stop = job.queries.raw[query, 0], job.queries.raw[query, 1]
    entries = tile.Span(start, counts[STOP_LIST])
    rows = tile.Span(first_panel * tile.PANEL_ROWS, stop_panel * tile.PANEL_ROWS)
    tile.add_lists(work, scratch, is_manhattan, entries, rows, screen[FACTOR])
    while panel < stop_panel:
        # A query that is given up goes on rejecting everything, to clear its sums.
        slope, intercept = (
            (0.0, -math.inf) if work.gave_up[query] else _threshold_line(context, buffer)
        )
        sweep = tile.Sweep(
            is_manhattan=is_manhattan,
            first_term=start,
            stop_term=counts[STOP_TERM],
            first_in_prefix=counts[FIRST_IN_PREFIX],
            stop_in_prefix=stop,
            prefix_length=screen[PREFIX_LENGTH],
            first_panel=first_panel,
            sign=job.sign,
            slope=slope,
            intercept=intercept,
        )
        panel = tile.sweep_panels(sweep, work, scratch, panel, stop_panel)
        if panel < stop_panel:
            _offer_passing(context, buffer, panel)
        panel += 1


@inline
def close_buffer(context: Any, buffer: int) -> None:
    _, work, scratch = contents_of(context)
    counts = scratch.buffers.counts[buffer]
    _make_room(context, buffer, 0)
    if not work.gave_up[counts[QUERY]]:
        n_verified = counts[N_VERIFIED] + keep_disjoint(context, counts[QUERY], False)
        work.gave_up[counts[QUERY]] = n_verified > work.candidate_budget
