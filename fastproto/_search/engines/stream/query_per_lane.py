"""A task for many queries that each want a few rows, with a panel of them across the vector lanes.

key_matrix.py ranks the whole panel's keys at once, so little is left to do query by query.
"""

import math
from typing import NamedTuple

from fastproto._data.rows import DOUBLES
from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.target import PANEL, TILE_ROWS
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.stream import key_matrix
from fastproto._search.engines.stream.coding import (
    ROWS_AT_ONCE,
    Coder,
    Placement,
    bound_for,
    centre_on_median,
    code_length,
    encode,
)
from fastproto._search.engines.stream.key_matrix import KeyMatrix
from fastproto._search.engines.stream.key_rows import CHUNK
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.query_major import integer_scale
from fastproto._search.engines.stream.verify import (
    LONGEST_EXACT_CODE,
    PAIRS_PER_VERIFICATION,
    has_exact_keys,
    verify_marked,
)
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob, id_at, part_stop
from fastproto._search.quantize.bounds import ACCEPT_ALL, Bound, worst_key
from fastproto._search.quantize.tiles import lowest_bit

# Ties are looked for once one query in so many has several candidates.
_CROWDED_ONE_IN = 3


class _Piece(NamedTuple):
    """A panel of queries against the rows of a range that are in one part."""

    first_query: int
    stop_query: int
    part: int
    range_start: int
    first: int  # These two count from the range's start.
    stop: int
    longest: float  # of the panel's and the range's codes; inf if some row has none


@inline
def _threshold_panel(
    job: KernelJob, space: Space, matrix: KeyMatrix, bound: Bound, piece: _Piece
) -> None:
    key_matrix.rank_keys(matrix, piece.first, piece.stop)
    key_matrix.set_thresholds(matrix, bound, job.sign, space.panels)
    for lane in range(piece.stop_query - piece.first_query):
        worst = cutoff(job.collector, piece.part, piece.first_query + lane)
        if piece.longest == math.inf:
            matrix.thresholds[lane] = ACCEPT_ALL
        elif worst < math.inf:
            error_scale = code_length(as_int64(space.panels[lane]), bound.integer)
            length = bound.scale * length_of(job.metric, piece.first_query + lane, abs(worst))
            threshold = worst_key(bound, error_scale, job.sign, length)
            matrix.thresholds[lane] = min(as_int64(matrix.thresholds[lane]), threshold)
    key_matrix.fill_masks(matrix, piece.first, piece.stop)


@inline
def _drop_ties_of_the_best(job: KernelJob, space: Space, matrix: KeyMatrix, piece: _Piece) -> None:
    """Drop late ties at rank 1: of exact keys that equal the least, only the first can win."""
    first = piece.first
    stop = piece.stop
    n_queries = piece.stop_query - piece.first_query
    if key_matrix.count_crowded_lanes(
        matrix, first, stop
    ) * _CROWDED_ONE_IN > PANEL and has_exact_keys(
        job, space, piece.first_query, n_queries, piece.range_start + first, stop - first
    ):
        for lane in range(PANEL):
            matrix.thresholds[lane] = min(matrix.thresholds[lane], matrix.best[lane])
        key_matrix.fill_masks(matrix, first, stop)
        key_matrix.keep_first_bits(matrix, first, stop)


@inline
def _verify_lone_rows(job: KernelJob, space: Space, matrix: KeyMatrix, piece: _Piece) -> None:
    """Verify the queries that have one candidate, in a loop so short that they overlap."""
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
    first_row = piece.range_start + piece.first
    size = piece.stop - piece.first
    spare_budget = 0
    allowed = size // PAIRS_PER_VERIFICATION + layout.batch_size
    is_unscaled = piece.longest <= LONGEST_EXACT_CODE and not (bound.integer or job.metric.weighted)
    if is_unscaled and layout.rank == 1:
        _drop_ties_of_the_best(job, space, matrix, piece)
    for query in range(piece.first_query, piece.stop_query):
        lane = query - piece.first_query
        n_marks, n_passed = key_matrix.mark_lane(matrix, lane, piece.first, piece.stop, space.marks)
        spare_budget += allowed - n_passed
        matrix.lone_rows[lane] = -1
        if n_passed == 1:
            matrix.lone_rows[lane] = (space.marks[0] >> CHUNK) + lowest_bit(space.marks[0])
        elif n_passed:
            is_crowded = is_unscaled and n_passed > allowed
            if is_crowded and has_exact_keys(job, space, query, as_int64(1), first_row, size):
                key_matrix.drop_late_ties_in_lane(matrix, lane, space.marks, n_marks)
            verify_marked(job, layout, space, query, piece.part, piece.range_start, n_marks)
    _verify_lone_rows(job, space, matrix, piece)
    return spare_budget


@inline
def stream_query_per_lane(
    job: KernelJob, layout: Layout, space: Space, queries: range, rows: tuple[int, int, int]
) -> bool:
    """Search the rows from `rows[0]` to `rows[1]`, of which the first is in part `rows[2]`.

    It goes on in float32 once integer codes miss a row, or cost more time than they save.
    """
    first_row, stop_row, first_part = rows
    in_float32 = job.queries.itemsize != DOUBLES or job.prototypes.itemsize != DOUBLES
    width = job.queries.width
    weights = job.metric.scale
    flip = -as_int64(job.sign < 0)
    spare_budget = layout.tries_integers * layout.range_rows - 1
    all_have_codes = True
    for start in range(first_row, stop_row, layout.range_rows):
        stop = min(start + layout.range_rows, stop_row)
        top = queries.start
        while part_stop(job, first_part) <= start:
            first_part += 1
        has_centre = centre_on_median(job.prototypes, start, stop - 1, in_float32, space.centre)
        all_have_codes &= has_centre
        scale = integer_scale(job, space, start, stop, top) if spare_budget >= 0 else 0.0
        matrix = key_matrix.key_matrix_in(space, layout, stop - start)
        row_bias = -1
        while top < queries.stop:
            bottom = min(top + PANEL, queries.stop)
            is_integer = scale > 0.0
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
                key_matrix.fill_key_matrix(matrix, space, is_integer, steps, flip)
                bound = bound_for(width, coder.scale, is_integer, False)
                part = first_part
                first = 0
                while first < stop - start:
                    end = min(stop, part_stop(job, part)) - start
                    piece = _Piece(top, bottom, part, start, first, end, longest)
                    saved = (
                        _pick_all(job, layout, space, matrix, bound, piece) if first < end else 0
                    )
                    first = end
                    part = part + 1
                    spare_budget = spare_budget + saved * is_integer
                top = bottom
            if is_integer and (spare_budget < 0 or longest == math.inf):
                spare_budget = -1
                scale = 0.0
                row_bias = -1
    return all_have_codes
