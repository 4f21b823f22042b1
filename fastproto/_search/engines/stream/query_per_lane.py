"""A task for many queries that each want a few rows, with a panel of them across the vector lanes.

matrix.py ranks the whole panel's keys at once, so little is left to do query by query.
"""

import math
from typing import Any, NamedTuple

from fastproto._data.rows import DOUBLES
from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.target import PANEL, TILE_ROWS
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
from fastproto._search.engines.stream.key_matrix import (
    KeyMatrix,
    count_crowded_lanes,
    drop_late_ties_in_lane,
    fill_key_matrix,
    fill_masks,
    keep_first_bits,
    key_matrix_in,
    mark_lane,
    rank_keys,
    set_thresholds,
)
from fastproto._search.engines.stream.key_rows import CHUNK
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.query_major import integer_scale
from fastproto._search.engines.stream.ties import LONGEST_EXACT_CODE, has_exact_keys
from fastproto._search.engines.stream.verify import PAIRS_PER_VERIFICATION, verify_marked
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob, id_at, part_stop, share_of_rows
from fastproto._search.quantize.bounds import ACCEPT_ALL, Bound, worst_key
from fastproto._search.quantize.tiles import lowest_bit

# Ties are looked for once one query in so many has several candidates.
_CROWDED_ONE_IN = 3


class _Piece(NamedTuple):
    """A panel of queries against the rows of a range that are in one part."""

    first_query: Any
    stop_query: Any
    part: Any
    range_start: Any
    first: Any  # These two count from the range's start.
    stop: Any
    longest: Any  # of the panel's and the range's codes; inf if some row has none


@inline
def _threshold_panel(
    job: KernelJob, space: Space, matrix: KeyMatrix, bound: Bound, piece: _Piece
) -> None:
    rank_keys(matrix, piece.first, piece.stop)
    set_thresholds(matrix, bound, job.sign, space.panels)
    for lane in range(piece.stop_query - piece.first_query):
        worst = cutoff(job.collector, piece.part, piece.first_query + lane)
        if piece.longest == math.inf:
            matrix.thresholds[lane] = ACCEPT_ALL
        elif worst < math.inf:
            error_scale = code_length(as_int64(space.panels[lane]), bound.integer)
            length = bound.scale * length_of(job.metric, piece.first_query + lane, abs(worst))
            threshold = worst_key(bound, error_scale, job.sign, length)
            matrix.thresholds[lane] = min(as_int64(matrix.thresholds[lane]), threshold)
    fill_masks(matrix, piece.first, piece.stop)


@inline
def _drop_ties_of_the_best(job: KernelJob, space: Space, matrix: KeyMatrix, piece: _Piece) -> None:
    """For rank 1. Among exact keys, only the first that equals a query's least can be wanted."""
    first, stop, n_queries = piece.first, piece.stop, piece.stop_query - piece.first_query
    if count_crowded_lanes(matrix, first, stop) * _CROWDED_ONE_IN > PANEL and has_exact_keys(
        job, space, piece.first_query, n_queries, piece.range_start + first, stop - first
    ):
        for lane in range(PANEL):
            matrix.thresholds[lane] = min(matrix.thresholds[lane], matrix.best[lane])
        fill_masks(matrix, first, stop)
        keep_first_bits(matrix, first, stop)


@inline
def _verify_lone_rows(job: KernelJob, space: Space, matrix: KeyMatrix, piece: _Piece) -> None:
    """A loop with no batches to fill is so short that the processor overlaps its distances."""
    batch = space.batch
    for query in range(piece.first_query, piece.stop_query):
        lone_row = matrix.lone_rows[query - piece.first_query]
        if lone_row >= 0:
            row = piece.range_start + lone_row
            score = job.sign * distance(job.metric, job.queries, query, job.prototypes, row)
            batch.scores[0], batch.ids[0] = score, (row_id := id_at(job, row))
            is_wanted = score <= cutoff(job.collector, piece.part, query)
            if is_wanted and allows(job.row_filter, query, row_id):
                keep(job.collector, piece.part, query, batch, as_int64(1))


@inline
def _pick_all(
    job: KernelJob, layout: Layout, space: Space, matrix: KeyMatrix, bound: Bound, piece: _Piece
) -> int:
    """Verify the candidates, and keep the best. Returns how many fewer there were than allowed."""
    _threshold_panel(job, space, matrix, bound, piece)
    first_row, size, spare_budget = piece.range_start + piece.first, piece.stop - piece.first, 0
    allowed = size // PAIRS_PER_VERIFICATION + layout.batch_size
    is_unscaled = piece.longest <= LONGEST_EXACT_CODE and not (bound.integer or job.metric.weighted)
    if is_unscaled and layout.rank == 1:
        _drop_ties_of_the_best(job, space, matrix, piece)
    for query in range(piece.first_query, piece.stop_query):
        lane = query - piece.first_query
        n_marks, n_passed = mark_lane(matrix, lane, piece.first, piece.stop, space.marks)
        spare_budget += allowed - n_passed
        matrix.lone_rows[lane] = -1
        if n_passed == 1:
            matrix.lone_rows[lane] = (space.marks[0] >> CHUNK) + lowest_bit(space.marks[0])
        elif n_passed:
            is_crowded = is_unscaled and n_passed > allowed
            if is_crowded and has_exact_keys(job, space, query, as_int64(1), first_row, size):
                drop_late_ties_in_lane(matrix, lane, space.marks, n_marks)
            verify_marked(job, layout, space, query, piece.part, piece.range_start, n_marks)
    _verify_lone_rows(job, space, matrix, piece)
    return spare_budget


@inline
def stream_query_per_lane(
    job: KernelJob, layout: Layout, space: Space, queries: range, share: int
) -> bool:
    """It goes on in float32 once integer codes miss a row, or cost more time than they save."""
    first_row, stop_row, first_part = share_of_rows(job, share, layout.shares)
    in_float32 = job.queries.itemsize != DOUBLES or job.prototypes.itemsize != DOUBLES
    width, weights, flip = job.queries.width, job.metric.scale, -as_int64(job.sign < 0)
    spare_budget, all_have_codes = layout.tries_integers * layout.range_rows - 1, True
    for start in range(first_row, stop_row, layout.range_rows):
        stop, top = min(start + layout.range_rows, stop_row), queries.start
        while part_stop(job, first_part) <= start:
            first_part += 1
        has_centre = centre_on_median(job.prototypes, start, stop - 1, in_float32, space.centre)
        all_have_codes &= has_centre
        scale = integer_scale(job, space, start, stop, top) if spare_budget >= 0 else 0.0
        matrix, row_bias = key_matrix_in(space, layout, stop - start), -1
        while top < queries.stop:
            bottom, is_integer = min(top + PANEL, queries.stop), scale > 0.0
            steps = 1 + ((width + 1) // 2 if is_integer else width)
            coder = Coder(space.centre, weights, scale if is_integer else 1.0, is_integer)
            if row_bias < 0:
                negated = Coder(space.centre, weights, -coder.scale, is_integer)
                in_row_panels = Placement(TILE_ROWS, steps * ROWS_AT_ONCE, ROWS_AT_ONCE)
                row_bias = encode(
                    negated, job.prototypes, start, stop, in_row_panels, space.row_panels
                )
            bias = encode(coder, job.queries, top, bottom, Placement(PANEL, 0, PANEL), space.panels)
            longest = code_length(max(bias, row_bias), is_integer)
            if longest < math.inf or not is_integer:
                all_have_codes &= longest < math.inf
                fill_key_matrix(matrix, space, is_integer, steps, flip)
                bound, part, first = bound_for(width, coder.scale, is_integer, False), first_part, 0
                while first < stop - start:
                    end = min(stop, part_stop(job, part)) - start
                    piece = _Piece(top, bottom, part, start, first, end, longest)
                    saved = (
                        _pick_all(job, layout, space, matrix, bound, piece) if first < end else 0
                    )
                    first, part, spare_budget = end, part + 1, spare_budget + saved * is_integer
                top = bottom
            if is_integer and (spare_budget < 0 or longest == math.inf):
                spare_budget, scale, row_bias = -1, 0.0, -1
    return all_have_codes
