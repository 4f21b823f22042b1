"""A task for many queries that each want a few rows, with a panel of them across the vector lanes.

sheets.py ranks the whole panel's keys at once, so little is left to do query by query.
"""

import math
from typing import Any, NamedTuple

from fastproto._data.rows import DOUBLES
from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.target import PANEL, TILE_ROWS
from fastproto._search.codes.bounds import OPEN, Bound, worst_key
from fastproto._search.codes.tiles import lowest_bit
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.stream.coding import (
    ROWS_AT_ONCE,
    Coder,
    Placement,
    bound_for,
    centre_on_median,
    code_length,
    encode,
)
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.picking import PAIRS_PER_CHECK, verify_marked
from fastproto._search.engines.stream.sheets import (
    Sheet,
    count_crowded_lanes,
    drop_late_ties_in_lane,
    fill_masks,
    fill_sheet,
    keep_first_bits,
    mark_lane,
    rank_keys,
    set_gates,
    sheet_in,
)
from fastproto._search.engines.stream.strips import CHUNK
from fastproto._search.engines.stream.ties import LONGEST_EXACT_CODE, has_exact_keys
from fastproto._search.engines.stream.tiled import integer_scale
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob, id_at, part_stop, share_of_rows

# Ties are looked for once one query in so many has several candidates.
_CROWDED_ONE_IN = 3


class _Piece(NamedTuple):
    """A panel of queries against the rows of a run that are in one part."""

    first_query: Any
    stop_query: Any
    part: Any
    run_start: Any
    first: Any  # These two count from the run's start.
    stop: Any
    longest: Any  # of the panel's and the run's codes; inf if some row has none


@inline
def _gate_panel(job: KernelJob, space: Space, sheet: Sheet, bound: Bound, piece: _Piece) -> None:
    rank_keys(sheet, piece.first, piece.stop)
    set_gates(sheet, bound, job.sign, space.panels)
    for lane in range(piece.stop_query - piece.first_query):
        worst = cutoff(job.collector, piece.part, piece.first_query + lane)
        if piece.longest == math.inf:
            sheet.gates[lane] = OPEN
        elif worst < math.inf:
            error_scale = code_length(as_int64(space.panels[lane]), bound.integer)
            length = bound.scale * length_of(job.metric, piece.first_query + lane, abs(worst))
            gate = worst_key(bound, error_scale, job.sign, length)
            sheet.gates[lane] = min(as_int64(sheet.gates[lane]), gate)
    fill_masks(sheet, piece.first, piece.stop)


@inline
def _drop_ties_of_the_best(job: KernelJob, space: Space, sheet: Sheet, piece: _Piece) -> None:
    """For rank 1. Among exact keys, only the first that equals a query's least can be wanted."""
    first, stop, n_queries = piece.first, piece.stop, piece.stop_query - piece.first_query
    if count_crowded_lanes(sheet, first, stop) * _CROWDED_ONE_IN > PANEL and has_exact_keys(
        job, space, piece.first_query, n_queries, piece.run_start + first, stop - first
    ):
        for lane in range(PANEL):
            sheet.gates[lane] = min(sheet.gates[lane], sheet.best[lane])
        fill_masks(sheet, first, stop)
        keep_first_bits(sheet, first, stop)


@inline
def _verify_lone_rows(job: KernelJob, space: Space, sheet: Sheet, piece: _Piece) -> None:
    """A loop with no batches to fill is so short that the processor overlaps its distances."""
    batch = space.batch
    for query in range(piece.first_query, piece.stop_query):
        lone_row = sheet.lone_rows[query - piece.first_query]
        if lone_row >= 0:
            row = piece.run_start + lone_row
            score = job.sign * distance(job.metric, job.queries, query, job.prototypes, row)
            batch.scores[0], batch.ids[0] = score, (row_id := id_at(job, row))
            is_wanted = score <= cutoff(job.collector, piece.part, query)
            if is_wanted and allows(job.row_filter, query, row_id):
                keep(job.collector, piece.part, query, batch, as_int64(1))


@inline
def _pick_all(
    job: KernelJob, layout: Layout, space: Space, sheet: Sheet, bound: Bound, piece: _Piece
) -> int:
    """Verify the candidates, and keep the best. Returns how many fewer there were than allowed."""
    _gate_panel(job, space, sheet, bound, piece)
    first_row, size, spare_checks = piece.run_start + piece.first, piece.stop - piece.first, 0
    allowed = size // PAIRS_PER_CHECK + layout.batch_size
    is_unscaled = piece.longest <= LONGEST_EXACT_CODE and not (bound.integer or job.metric.weighted)
    if is_unscaled and layout.rank == 1:
        _drop_ties_of_the_best(job, space, sheet, piece)
    for query in range(piece.first_query, piece.stop_query):
        lane = query - piece.first_query
        n_marks, n_passed = mark_lane(sheet, lane, piece.first, piece.stop, space.marks)
        spare_checks += allowed - n_passed
        sheet.lone_rows[lane] = -1
        if n_passed == 1:
            sheet.lone_rows[lane] = (space.marks[0] >> CHUNK) + lowest_bit(space.marks[0])
        elif n_passed:
            is_crowded = is_unscaled and n_passed > allowed
            if is_crowded and has_exact_keys(job, space, query, as_int64(1), first_row, size):
                drop_late_ties_in_lane(sheet, lane, space.marks, n_marks)
            verify_marked(job, layout, space, query, piece.part, piece.run_start, n_marks)
    _verify_lone_rows(job, space, sheet, piece)
    return spare_checks


@inline
def stream_across(job: KernelJob, layout: Layout, space: Space, queries: range, share: int) -> bool:
    """It goes on in float32 once integer codes miss a row, or cost more time than they save."""
    first_row, stop_row, first_part = share_of_rows(job, share, layout.shares)
    in_float32 = job.queries.itemsize != DOUBLES or job.prototypes.itemsize != DOUBLES
    width, weights, flip = job.queries.width, job.metric.scale, -as_int64(job.sign < 0)
    spare_checks, all_have_codes = layout.tries_integers * layout.run_rows - 1, True
    for start in range(first_row, stop_row, layout.run_rows):
        stop, top = min(start + layout.run_rows, stop_row), queries.start
        while part_stop(job, first_part) <= start:
            first_part += 1
        has_centre = centre_on_median(job.prototypes, start, stop - 1, in_float32, space.centre)
        all_have_codes &= has_centre
        scale = integer_scale(job, space, start, stop, top) if spare_checks >= 0 else 0.0
        sheet, row_bias = sheet_in(space, layout, stop - start), -1
        while top < queries.stop:
            bottom, is_integer = min(top + PANEL, queries.stop), scale > 0.0
            steps = 1 + ((width + 1) // 2 if is_integer else width)
            coder = Coder(space.centre, weights, scale if is_integer else 1.0, is_integer)
            if row_bias < 0:
                negated = Coder(space.centre, weights, -coder.scale, is_integer)
                in_groups = Placement(TILE_ROWS, steps * ROWS_AT_ONCE, ROWS_AT_ONCE)
                row_bias = encode(negated, job.prototypes, start, stop, in_groups, space.groups)
            bias = encode(coder, job.queries, top, bottom, Placement(PANEL, 0, PANEL), space.panels)
            longest = code_length(max(bias, row_bias), is_integer)
            if longest < math.inf or not is_integer:
                all_have_codes &= longest < math.inf
                fill_sheet(sheet, space, is_integer, steps, flip)
                bound, part, first = bound_for(width, coder.scale, is_integer, False), first_part, 0
                while first < stop - start:
                    end = min(stop, part_stop(job, part)) - start
                    piece = _Piece(top, bottom, part, start, first, end, longest)
                    saved = _pick_all(job, layout, space, sheet, bound, piece) if first < end else 0
                    first, part, spare_checks = end, part + 1, spare_checks + saved * is_integer
                top = bottom
            if is_integer and (spare_checks < 0 or longest == math.inf):
                spare_checks, scale, row_bias = -1, 0.0, -1
    return all_have_codes
