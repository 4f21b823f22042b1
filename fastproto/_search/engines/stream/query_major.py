"""A task in which both sides are encoded about each range's centre, and meet in tiles."""

import math
from typing import NamedTuple

from fastproto._data.rows import DOUBLES
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.target import PANEL, TILE_ROWS
from fastproto._metrics.metric import LARGEST_GAIN
from fastproto._search.engines.stream.coding import (
    LONGEST_INTEGER_CODE,
    ROWS_AT_ONCE,
    SAMPLED_ROWS,
    Coder,
    Placement,
    bound_for,
    centre_on_median,
    code_length,
    encode,
)
from fastproto._search.engines.stream.key_rows import KeyRowShape, Keys, fill_key_rows
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.verify import (
    LONGEST_EXACT_CODE,
    PAIRS_PER_VERIFICATION,
    QueryKeys,
    pick,
)
from fastproto._search.job import KernelJob, part_stop, share_of_rows

_HEADROOM = 2.2  # Integer codes cover rows that are this many times as far out as those sampled.


class _Block(NamedTuple):
    """Some queries against one range of prototypes, and their codes."""

    first_query: int
    stop_query: int
    first_row: int
    stop_row: int
    is_integer: bool
    scale: float
    steps: int  # of each code, with its bias


@inline
def integer_scale(job: KernelJob, space: Space, first: int, stop: int, first_query: int) -> float:
    """The scale of integer codes, from the range's first few rows and queries.

    0 if none will do.
    """
    coder = Coder(space.centre, job.metric.scale, 1.0, False)
    nowhere = Placement(ROWS_AT_ONCE, 0, 0)
    stop_query = min(first_query + SAMPLED_ROWS, len(job.queries.raw))
    of_rows = encode(
        coder, job.prototypes, first, min(stop, first + SAMPLED_ROWS), nowhere, space.key_rows
    )
    of_queries = encode(coder, job.queries, first_query, stop_query, nowhere, space.key_rows)
    scale = LONGEST_INTEGER_CODE / (_HEADROOM * code_length(max(of_rows, of_queries), False))
    # A column's weight is within the same limits, so their product is a normal float32.
    return scale if 1 / LARGEST_GAIN < scale < LARGEST_GAIN else 0.0


@inline
def _encode_queries(job: KernelJob, space: Space, block: _Block) -> bool:
    """Encode a block's queries, and return whether they all have codes."""
    coder = Coder(space.centre, job.metric.scale, -block.scale, block.is_integer)
    place = Placement(TILE_ROWS, block.steps * ROWS_AT_ONCE, ROWS_AT_ONCE)
    bias = encode(coder, job.queries, block.first_query, block.stop_query, place, space.row_panels)
    return code_length(bias, block.is_integer) < math.inf


@inline
def _fill(job: KernelJob, layout: Layout, space: Space, block: _Block, is_packed: bool) -> float:
    """Fill the block's key rows. Returns the longest code among the prototypes that it encoded."""
    coder = Coder(space.centre, job.metric.scale, block.scale, block.is_integer)
    place = Placement(PANEL, block.steps * PANEL, PANEL)
    bias = 0
    n_row_panels = (block.stop_query - block.first_query + TILE_ROWS - 1) // TILE_ROWS
    for first in range(block.first_row, block.stop_row, layout.packed_rows):
        stop = min(first + layout.packed_rows, block.stop_row)
        if not is_packed:
            bias = max(bias, encode(coder, job.prototypes, first, stop, place, space.panels))
        n_panels = (stop - first + PANEL - 1) // PANEL
        first_key = first - block.first_row
        shape = KeyRowShape(
            block.is_integer, block.steps, n_panels, n_row_panels, layout.key_stride, first_key
        )
        fill_key_rows(shape, space.row_panels, space.panels, space.key_rows)
    return code_length(bias, block.is_integer)


@inline
def _pick_all(
    job: KernelJob, layout: Layout, space: Space, block: _Block, part: int, longest: float
) -> tuple[int, int]:
    """Verify a block's candidates. Returns the next query, and the budget that is left.

    It stops early if integer codes turn out to let far too much through.
    """
    bound = bound_for(job.queries.width, block.scale, block.is_integer, False)
    has_screen = longest < math.inf
    flip = -as_int64(job.sign < 0)
    is_unscaled = longest <= LONGEST_EXACT_CODE and not (block.is_integer or job.metric.weighted)
    first = block.first_row
    spare_budget = 0
    n_rows = block.stop_row - block.first_row
    while first < block.stop_row:
        size = min(block.stop_row, part_stop(job, part)) - first
        for row in range(block.stop_query - block.first_query if size > 0 else 0):
            bias = space.row_panels[row // TILE_ROWS * block.steps * ROWS_AT_ONCE + row % TILE_ROWS]
            length = code_length(bias, block.is_integer) if has_screen else math.inf
            start = row * layout.key_stride + first - block.first_row
            keys = Keys(space.key_rows, start, size, flip)
            query = block.first_query + row
            is_short = is_unscaled and length <= LONGEST_EXACT_CODE
            n_verified = pick(
                job, layout, space, bound, QueryKeys(keys, query, part, first, length, is_short)
            )
            spare_budget += size // PAIRS_PER_VERIFICATION + layout.batch_size - n_verified
            if block.is_integer and size == n_rows and spare_budget < -n_rows:
                return query + 1, spare_budget
        first = first + max(0, size)
        part = part + 1
    return block.stop_query, spare_budget


class QueryMajor(NamedTuple):
    """Tiles store one row of keys for each query, and each row is thresholded alone."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        """Change to float32 once integer codes miss a row, or cost more time than they save."""
        first_row, stop_row, part = share_of_rows(job, share, layout.shares)
        in_float32 = job.queries.itemsize != DOUBLES or job.prototypes.itemsize != DOUBLES
        spare_budget = layout.tries_integers - 1
        all_have_codes = True
        width = job.queries.width
        for first in range(first_row, stop_row, layout.range_rows):
            stop = min(first + layout.range_rows, stop_row)
            top = queries.start
            while part_stop(job, part) <= first:
                part += 1
            all_have_codes &= centre_on_median(
                job.prototypes, first, stop - 1, in_float32, space.centre
            )
            scale = integer_scale(job, space, first, stop, top) if spare_budget >= 0 else 0.0
            is_packed = False
            longest = 0.0
            while top < queries.stop:
                bottom = min(top + layout.block_queries, queries.stop)
                is_integer = scale > 0.0
                steps = 1 + ((width + 1) // 2 if is_integer else width)
                block = _Block(
                    top, bottom, first, stop, is_integer, scale if is_integer else 1.0, steps
                )
                queries_have_codes = _encode_queries(job, space, block)
                longest = max(longest, _fill(job, layout, space, block, is_packed))
                is_packed = stop - first <= layout.packed_rows
                has_codes = queries_have_codes and longest < math.inf
                if has_codes or not is_integer:
                    all_have_codes &= has_codes
                    top, saved = _pick_all(job, layout, space, block, part, longest)
                    spare_budget += saved * is_integer
                if is_integer and (spare_budget < 0 or not has_codes):
                    spare_budget = -1
                    scale = 0.0
                    is_packed = False
                    longest = 0.0
        return all_have_codes
