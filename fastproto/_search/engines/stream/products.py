"""A task under the inner product: float32 products of a few queries with a few rows at a time.

A product has no centre and no bias, so a code is just the row in float32, and a key is the score.
docs/proofs.md proves the bound.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import Rows, as_reals, item_sizes, load_cells
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.ir import F32, F64, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import CACHE_LINE
from fastproto._search.collectors.collector import cutoff
from fastproto._search.engines.stream.coding import prefetch_distance, summing_error, transposed
from fastproto._search.engines.stream.key_rows import Keys, key_of_rank
from fastproto._search.engines.stream.layout import (
    PRODUCT_LANES,
    PRODUCT_QUERIES,
    PRODUCT_ROWS,
    Layout,
    Space,
)
from fastproto._search.engines.stream.verify import QueryKeys, apply_filter, mark, verify_marked
from fastproto._search.job import KernelJob, part_stop, share_of_rows
from fastproto._search.quantize.bounds import ACCEPT_ALL
from fastproto._search.quantize.encoding import UNDERFLOW

_LONGEST_CODE = 1e18  # No sum of the products of two such codes overflows.
_MAGNITUDE = 2**31 - 1  # All of a float32's bits but its sign.
_SPANS = 2 * PRODUCT_LANES, PRODUCT_LANES, 1


def _store_code(
    e: Emitter, rows: Rows, index: Value, sign: Value | None, out: Pointer, squares: Variable
) -> None:
    """Store a row in float32, padded with zeros, and raise each lane of `squares` to its own.

    A row's lanes add up to its squared length. They are compared as bits, so that a NaN stays.
    """
    out.store((rows.width - 1) & -PRODUCT_LANES, e.constant(0.0, F32, PRODUCT_LANES))
    totals = {lanes: Variable(e.constant(0.0, F32, lanes)) for lanes in _SPANS}
    row = rows.raw.row(index)
    ahead = prefetch_distance(rows)
    for itemsize in e.cases(rows.itemsize, item_sizes(rows)):
        for at, lanes in e.spans(rows.width, _SPANS):
            for offset in range(0, lanes * itemsize if lanes == _SPANS[0] else 0, CACHE_LINE):
                (row + (ahead + at * itemsize + offset)).prefetch()
            cells = as_reals(load_cells(itemsize, row, at, lanes), F32)
            out.store(at, cells if sign is None else cells * sign)
            totals[lanes].value = totals[lanes].value.plus_product(cells, cells)
    double, whole, single = (total.value for total in totals.values())
    own = double.fold(Value.__add__, PRODUCT_LANES) + whole + single * (1 / PRODUCT_LANES)
    squares.value = squares.value.max(own.view(I32) & _MAGNITUDE)


def _longest(squares: Variable) -> Value:
    """An upper bound on the codes' lengths, from `squares`. Inf if some code is unusable."""
    length = squares.value.view(F32).to(F64).fold(Value.__add__).sqrt()
    return (length <= _LONGEST_CODE).choose(length, math.inf)


def _padded(width: Value) -> Value:
    return (width + (PRODUCT_LANES - 1)) & -PRODUCT_LANES


@emitted(types.float64, inline=False)
def _encode_query(e: Emitter, job: KernelJob, query: Value, place: Value, codes: Pointer) -> Value:
    """Encode a query with the sign that makes a product a score. Returns the code's length."""
    squares = Variable(e.constant(0, I32, PRODUCT_LANES))
    out = codes + place * _padded(job.queries.width)
    _store_code(e, job.queries, query, (job.sign * -1.0).to(F32), out, squares)
    return _longest(squares)


def _store_keys(
    e: Emitter, queries: list[Pointer], rows: list[Pointer], width: Value, outs: list[Pointer]
) -> None:
    """One tile: each query's keys for the rows."""
    sums = [[Variable(e.constant(0.0, F32, PRODUCT_LANES)) for _ in rows] for _ in queries]
    for at in e.loop(0, width, PRODUCT_LANES):
        factors = [query.load(at, PRODUCT_LANES) for query in queries]
        for place, row in enumerate(rows):
            cells = row.load(at, PRODUCT_LANES)
            for totals, factor in zip(sums, factors, strict=True):
                totals[place].value = totals[place].value.plus_product(cells, factor)
    for totals, out in zip(sums, outs, strict=True):
        a, b, c, d = transposed([total.value.fold(Value.__add__, 8) for total in totals])
        bits = ((a + b) + (c + d)).fold(Value.__add__, PRODUCT_ROWS).view(I32)
        out.store(0, bits ^ (bits >> 31 & _MAGNITUDE))


@emitted(types.float64, inline=False)
def _fill_key_rows(
    e: Emitter, rows: Rows, first: Value, stop: Value, count: Value, stride: Value, space: Space
) -> Value:
    """Fill `count` queries' key rows. Returns an upper bound on the rows' code lengths."""
    squares = Variable(e.constant(0, I32, PRODUCT_LANES))
    width = _padded(rows.width)
    queries = space.row_panels.view(F32)
    codes = space.panels.view(F32)
    for top in e.loop(first, stop, PRODUCT_ROWS):
        for place in e.loop(0, PRODUCT_ROWS):
            _store_code(e, rows, (top + place).min(stop - 1), None, codes + place * width, squares)
        some_rows = [codes + width * place for place in range(PRODUCT_ROWS)]
        for query in e.loop(0, count, PRODUCT_QUERIES):
            n_left = (count - query).min(PRODUCT_QUERIES)
            for size in e.cases(n_left, range(1, PRODUCT_QUERIES + 1)):
                row_panel = [query + place for place in range(size)]
                outs = [space.key_rows + (each * stride + top - first) for each in row_panel]
                _store_keys(
                    e, [queries + each * width for each in row_panel], some_rows, width, outs
                )
    return _longest(squares)


@inline
def _turned(bits: int) -> int:
    """Map a float32's bits to an integer that orders as the floats do, or back."""
    return bits ^ (bits >> 31 & _MAGNITUDE)


@inline
def _threshold_at(score: float) -> int:
    """The key for a score, one step past the nearest float32 to cover the rounding."""
    if not score < 3e38:
        return ACCEPT_ALL
    return _turned(as_int64(np.float32(max(score, -3e38)).view(np.int32))) + 1


@inline
def _error(width: int, query_length: float, row_length: float) -> float:
    """The most by which a key's score differs from the reported one."""
    lost = math.sqrt(width) * UNDERFLOW  # Squares that underflow are missing from a length.
    return 2 * summing_error(width) * (query_length + lost) * (row_length + lost) + lost * lost


@inline
def _screen(
    job: KernelJob, rank: int, filters_first: bool | None, space: Space, key_row: QueryKeys
) -> int:
    """Mark the candidates, and return how many marks there are."""
    keys = key_row.keys
    error = key_row.error_scale
    threshold = _threshold_at(cutoff(job.collector, key_row.part, key_row.query) + error)
    n_marks, n_passed = mark(keys, threshold, space.marks)
    if filters_first is not None:
        n_passed -= apply_filter(job, key_row, space.marks, n_marks)
    if 0 < 2 * rank < n_passed and error < math.inf:
        last_score: Any = np.int32(_turned(key_of_rank(keys, rank, space.minima))).view(np.float32)
        threshold = min(threshold, _threshold_at(last_score + 2 * error))
        n_marks, _ = mark(keys, threshold, space.marks)
    return n_marks


class InnerProducts(NamedTuple):
    """The only variant for the inner product."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        first_row, stop_row, first_part = share_of_rows(job, share, layout.shares)
        lengths = space.centre
        stride = layout.key_stride
        all_have_codes = True
        for top in range(queries.start, queries.stop, layout.block_queries):
            count = min(layout.block_queries, queries.stop - top)
            first = first_row
            part = first_part
            for place in range(count):
                lengths[place] = _encode_query(job, top + place, place, space.row_panels)
            while first < stop_row:
                while part_stop(job, part) <= first:
                    part += 1
                stop = min(first + layout.range_rows, stop_row, part_stop(job, part))
                longest = _fill_key_rows(job.prototypes, first, stop, count, stride, space)
                for place in range(count):
                    error = _error(job.queries.width, lengths[place], longest)
                    all_have_codes &= error < math.inf
                    keys = Keys(space.key_rows, place * stride, stop - first, 0)
                    key_row = QueryKeys(keys, top + place, part, first, error, False)
                    n_marks = _screen(job, layout.rank, layout.filters_first, space, key_row)
                    verify_marked(job, layout, space, top + place, part, first, n_marks)
                first = stop
        return all_have_codes
