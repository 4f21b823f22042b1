"""A task for the best one or two of a few prototypes, with the queries across the vector lanes.

A whole panel of queries then gets its gates and its candidates at once, and only the verifying is
left to do query by query.
"""

import math
from typing import Any, NamedTuple

from fastproto._data.rows import DOUBLES
from fastproto._jit.compiling import inline
from fastproto._jit.ir import F32, I32, Emitter, Pointer, Variable, emitted
from fastproto._jit.target import PANEL, TILE_ROWS
from fastproto._search.codes.screens import ROUNDOFF
from fastproto._search.engines.stream.coding import (
    ROWS_AT_ONCE,
    Coder,
    Placement,
    centre_on_median,
    code_length,
    encode,
    summing_error,
)
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.picking import verify_marked
from fastproto._search.engines.stream.strips import CHUNK, StripShape, fill_strips
from fastproto._search.job import KernelJob

MOST_RANK = 2


class _Gating(NamedTuple):
    """A sum passes if it is within `relative * (best + bias) + absolute` of the rank-th best."""

    n_rows: Any
    rank: Any
    sign: Any
    relative: Any
    absolute: Any


@emitted(inline=False)
def _mark_panel(
    e: Emitter, gating: _Gating, biases: Pointer, sums: Pointer, masks: Pointer
) -> None:
    """Write a mask of candidates for each chunk of prototypes, and for each query in the panel."""
    sums, sign = sums.view(F32), gating.sign.to(F32)
    best, second = (Variable(e.constant(math.inf, F32, PANEL)) for _ in range(2))
    for row in e.loop(0, gating.n_rows):
        keys = sums.load(row * PANEL, PANEL) * sign
        best.value, second.value = best.value.min(keys), second.value.min(best.value.max(keys))
    last = gating.rank.equals(1).choose(best.value, second.value)
    size = abs(last) + biases.view(F32).load(0, PANEL)
    gates = last + (size * gating.relative.to(F32) + gating.absolute.to(F32))
    for first in e.loop(0, gating.n_rows, CHUNK):
        mask, bit = Variable(e.constant(0, I32, PANEL)), Variable(e.constant(1, I32, PANEL))
        for row in e.loop(first, (first + CHUNK).min(gating.n_rows)):
            fails = sums.load(row * PANEL, PANEL) * sign > gates  # NaN passes.
            mask.value, bit.value = mask.value | ~fails.to(I32) & bit.value, bit.value << 1
        masks.store(first / CHUNK * PANEL, mask.value)


@inline
def stream_across(job: KernelJob, layout: Layout, space: Space, queries: range, share: int) -> bool:
    """For a job of one share, with no sections."""
    n_rows, width, weights = len(job.prototypes.raw), job.queries.width, job.metric.scale
    in_float32 = job.queries.itemsize != DOUBLES or job.prototypes.itemsize != DOUBLES
    all_have_codes = centre_on_median(job.prototypes, 0, n_rows - 1, in_float32, space.centre)
    of_rows, of_queries = (
        Coder(space.centre, weights, -1.0, False),
        Coder(space.centre, weights, 1.0, False),
    )
    in_groups = Placement(TILE_ROWS, (1 + width) * ROWS_AT_ONCE, ROWS_AT_ONCE)
    row_bias = encode(of_rows, job.prototypes, 0, n_rows, in_groups, space.groups)
    shape = StripShape(False, 1 + width, 1, (n_rows + TILE_ROWS - 1) // TILE_ROWS, PANEL, 0)
    relative = 3 * (8 * summing_error(width) + 10 * ROUNDOFF)  # docs/architecture.md proves it.

    for top in range(queries.start, queries.stop, PANEL):
        bottom = min(top + PANEL, queries.stop)
        bias = encode(
            of_queries, job.queries, top, bottom, Placement(PANEL, 0, PANEL), space.panels
        )
        has_codes = code_length(max(bias, row_bias), False) < math.inf
        all_have_codes &= has_codes
        fill_strips(shape, space.groups, space.panels, space.strips)
        absolute = width * width * 2.0**-92 if has_codes else math.inf
        gating = _Gating(n_rows, layout.rank, job.sign, relative, absolute)
        _mark_panel(gating, space.panels, space.strips, space.minima)
        for query in range(top, bottom):
            n_marks = 0
            for first in range(0, n_rows, CHUNK):
                mask = space.minima[first // CHUNK * PANEL + query - top] & (2**CHUNK - 1)
                space.marks[n_marks] = first << CHUNK | mask
                n_marks += mask != 0
            verify_marked(job, layout, space, query, 0, 0, n_marks)
    return all_have_codes
