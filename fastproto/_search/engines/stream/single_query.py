"""A task for very few queries: each one's squared differences, straight from the rows.

That is a code about the query itself, whose bias is the key. So nothing is stored but keys.
"""

import math
from typing import NamedTuple

from numba import types

from fastproto._data.rows import (
    DOUBLES,
    ROW_WIDTHS,
    Rows,
    RowTotal,
    as_reals,
    item_sizes,
    load_cells,
    read,
)
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.ir import F32, F64, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import CACHE_LINE
from fastproto._search.engines.stream import coding
from fastproto._search.engines.stream.key_rows import Keys
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.verify import LONGEST_EXACT_CODE, QueryKeys, pick
from fastproto._search.job import KernelJob, share_of_rows

_PADDING = 8  # A centre, and then its gains, are each followed by this many zeros.


@emitted(types.float64)
def _centre_on(e: Emitter, job: KernelJob, query: Value, out: Pointer) -> Value:
    """Write the query and the weights in the prototypes' precision.

    Returns the length of what the query lost by that, or inf if it is out of range.
    """
    lost = RowTotal(e)
    largest = RowTotal(e)
    width = job.queries.width
    for is_double in e.cases(job.prototypes.itemsize.equals(DOUBLES), (False, True)):
        centre = out.view(F64 if is_double else F32)
        gains = centre + (width + _PADDING)
        for at, lanes in e.spans(width, ROW_WIDTHS):
            cells = read(e, job.queries, query, at, lanes)
            weights = job.metric.scale.load(at, lanes)
            centre.store(at, cells.to(centre.element))
            gains.store(at, weights.to(centre.element))
            error = (cells.to(centre.element).to(F64) - cells) * weights
            lost.add(error * error)
            largest.raise_to(abs(cells))
        for array in (centre, gains):
            array.store(width, e.constant(0.0, centre.element, _PADDING))
    length = lost.result().sqrt()
    is_in_range = (largest.result(Value.max) <= coding.LARGEST_CENTRE) & (length < math.inf)
    return is_in_range.choose(length, math.inf)


def _squares(
    e: Emitter, itemsize: int, rows: Rows, top: Value, centre: Pointer, gains: Pointer
) -> Value:
    """Eight rows' squared distances. Each is read in whole vectors, perhaps into the next."""
    element, lanes = (F64, 4) if itemsize == DOUBLES else (F32, 8)
    starts = [rows.raw.row(top + offset) for offset in range(coding.ROWS_AT_ONCE)]
    totals = [Variable(e.constant(0.0, element, lanes)) for _ in starts]
    upcoming = starts[0] + coding.prefetch_distance(rows)
    for at in e.loop(0, rows.width, lanes):
        for offset in range(0, coding.ROWS_AT_ONCE * lanes * itemsize, CACHE_LINE):
            (upcoming + (at * (coding.ROWS_AT_ONCE * itemsize) + offset)).prefetch()
        offsets, factors = centre.load(at, lanes), gains.load(at, lanes)
        for start, total in zip(starts, totals, strict=True):
            cells = as_reals(load_cells(itemsize, start, at, lanes), element)
            code = (cells - offsets) * factors
            total.value = total.value.plus_product(code, code)
    quarters = [total.value.fold(Value.__add__, 4).to(F32) for total in totals]
    a, b, c, d = coding.transposed([quarters[row].joined(quarters[row + 4]) for row in range(4)])
    return (a + b) + (c + d)


@emitted(types.int64, inline=False)
def _fill_key_row(
    e: Emitter, rows: Rows, first: Value, stop: Value, query: Pointer, key_row: Pointer
) -> Value:
    """Store the biases of these rows' codes about the query. Returns the greatest."""
    greatest = Variable(e.constant(0, I32, coding.ROWS_AT_ONCE))
    unread = Variable(first)
    # No vector may reach past the end of the array, so its last few rows go cell by cell.
    last_top = stop.min(rows.raw.shape[0] - (rows.width & 7).min(1) * (7 + rows.width) / rows.width)
    for itemsize in e.cases(rows.itemsize, item_sizes(rows)):
        centre = query.view(F64 if itemsize == DOUBLES else F32)
        gains = centre + (rows.width + _PADDING)
        for top in e.loop(first, last_top - (coding.ROWS_AT_ONCE - 1), coding.ROWS_AT_ONCE):
            biases = coding.float_biases(_squares(e, itemsize, rows, top, centre, gains))
            key_row.store(top - first, biases)
            greatest.value = greatest.value.max(biases)
            unread.value = top + coding.ROWS_AT_ONCE
    for row in e.loop(unread.value, stop):
        total = RowTotal(e)
        for is_double in e.cases(rows.itemsize.equals(DOUBLES), (False, True)):
            centre = query.view(F64 if is_double else F32)
            for at, lanes in e.spans(rows.width, ROW_WIDTHS):
                offsets = centre.load(at, lanes).to(F64)
                factors = centre.load(at + rows.width + _PADDING, lanes).to(F64)
                code = (read(e, rows, row, at, lanes) - offsets) * factors
                total.add(code * code)
        bias = coding.float_biases(total.result().to(F32))
        key_row.store(row - first, bias)
        greatest.value = greatest.value.max(bias)
    return greatest.value.fold(Value.max).to(I64)


class SingleQuery(NamedTuple):
    """No tiles: the differences from each query are squared as the rows are read."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        """The job must have no sections."""
        first_row, stop_row, part = share_of_rows(job, share, layout.shares)
        bound = coding.bound_for(job.queries.width, 1.0, False, True)
        flip = -as_int64(job.sign < 0)
        all_have_codes = True
        for first in range(first_row, stop_row, layout.range_rows):
            stop = min(first + layout.range_rows, stop_row)
            for query in queries:
                lost = _centre_on(job, query, space.centre)
                bias = _fill_key_row(job.prototypes, first, stop, space.centre, space.key_rows)
                longest = coding.code_length(bias, False)
                error_scale = lost if longest < math.inf else math.inf
                all_have_codes &= error_scale < math.inf
                is_unscaled = (
                    lost == 0 and longest <= LONGEST_EXACT_CODE and not job.metric.weighted
                )
                keys = Keys(space.key_rows, 0, stop - first, flip)
                pick(
                    job,
                    layout,
                    space,
                    bound,
                    QueryKeys(keys, query, part, first, error_scale, is_unscaled),
                )
        return all_have_codes
