"""A screen's register tile: a row panel of queries against a panel of prototypes.

Both sides are packed as int32 (panels, 1 + steps, words), with zeros for padding. Step 0 holds each
row's bias, and every later step one word of its code. A pair's sum starts at its two biases, and
takes one step of the operation for each word. Nothing is stored unless some pair passes its
threshold.

Narrow operations sum in 16 bits. A panel's word then holds two prototypes, and a query's word holds
its own cells twice. Sums may wrap on the way, but end in [0, 65535]. They are kept less 32768, so
that they compare as signed numbers.

A code may be in two pieces, a *prefix* and the rest, which divide its bias between them. Prefixes
are no further apart than codes, so a nearest search leaves out the rest of a tile whose prefixes
all fail.

A row panel has TILE_ROWS queries, or twice as many if matrix.py takes the sums.

The functions here share one int32 scratch array, `state`, which starts on a cache line. It holds
the last tile's sums, room for two tiles from the matrix unit, each query's limit on its sums, each
query's mask of the lanes that passed, and which panel the unit has already multiplied.
"""

import functools
import operator
from functools import reduce
from itertools import chain
from typing import NamedTuple

from llvmlite import binding
from numba import types

from fastproto._dense.norms import LARGEST
from fastproto._jit.compiling import BoolField, FloatField, IntField
from fastproto._jit.ir import (
    F64,
    I1,
    I16,
    I32,
    I64,
    Emitter,
    Pointer,
    Type,
    Value,
    Variable,
    c_function,
    call_address,
    emitted,
)
from fastproto._jit.routines import Routine
from fastproto._jit.run import round_up
from fastproto._jit.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS
from fastproto._search.quantize import matrix
from fastproto._search.quantize.encoding import Encoding
from fastproto._search.quantize.operations import OPERATIONS, Operation

SUMS_SIZE = matrix.TILE_HEIGHT * PANEL
_LIMITS = 3 * SUMS_SIZE
_MASKS = _LIMITS + matrix.TILE_HEIGHT
_READY = _MASKS + 2 * matrix.TILE_HEIGHT  # One more than that panel's number, or 0 for none.
STATE_SIZE = round_up(_READY + 1, LANES)
_NARROW_OFFSET = 32768

Sums = list[list[Value]]  # By query, and then by vector of the panel.


class Tile(NamedTuple):
    sweep_address: IntField  # of the operation's entry in SWEEPS
    is_narrow: BoolField
    lanes: IntField  # the prototypes in a panel
    p: FloatField
    furthest: BoolField
    rest_step: IntField = 0
    rows: IntField = TILE_ROWS  # the queries in a row panel


def tile_for(encoding: Encoding, furthest: bool) -> Tile:
    operation = encoding.operation
    return Tile(
        sweep_address=SWEEPS[operation.opcode].address(),
        is_narrow=operation.is_narrow,
        lanes=operation.panel_lanes(),
        p=encoding.p,
        furthest=furthest,
        rest_step=encoding.rest_step,
        rows=operation.tile_height(),
    )


def _key_layout(narrow: bool) -> tuple[Type, int]:
    """The type that sums are compared as, and the vectors that one query has of them."""
    return (I16, 2) if narrow else (I32, TILE_VECTORS)


def emit_sums(
    e: Emitter,
    operation: Operation,
    p: Value,
    row_panel: Pointer,
    panel: Pointer,
    row_panel_words: int = TILE_ROWS,
    earlier: Sums | None = None,
) -> Sums:
    """One tile, added to any `earlier` sums.

    A row panel has `row_panel_words` for each step, of which the first TILE_ROWS are read.
    """
    element = operation.sum_type
    n_vectors = operation.panel_vectors()

    def prototype_words(at: Value | int) -> list[Value]:
        starts = ((at * n_vectors + v) * LANES for v in range(n_vectors))
        return [panel.load(start, LANES).view(element) for start in starts]

    def query_word(at: Value | int, row: int) -> Value:
        return row_panel.load(at * row_panel_words + row).splat(LANES).view(element)

    sums = [
        [Variable(bias + query_word(0, row)) for bias in prototype_words(0)]
        for row in range(TILE_ROWS)
    ]
    if earlier is not None:
        for total, addend in zip(chain(*sums), chain(*earlier), strict=True):
            total.value = total.value + addend
    for start, count in e.spans(panel.shape[0] - 1, (2, 1) if operation.unrolls else (1,)):
        for at in (start + (1 + offset) for offset in range(count)):
            prototypes = prototype_words(at)
            for row, totals in enumerate(sums):
                query = query_word(at, row)
                for total, vector in zip(totals, prototypes, strict=True):
                    total.value = operation.step(total.value, query, vector, p)
    if operation.is_narrow and operation.code_norm == LARGEST:  # It has no bias to hold the offset.
        return [[total.value - _NARROW_OFFSET for total in totals] for totals in sums]
    key_type, _ = _key_layout(operation.is_narrow)
    return [[total.value.view(key_type) for total in totals] for totals in sums]


def _limits_from(thresholds: Value, narrow: bool, furthest: Value) -> Value:
    """Thresholds as limits on the sums: the most that passes, or in a furthest search the least."""
    limits = thresholds ^ furthest.to(I32)
    return (limits.max(0).min(65535) - _NARROW_OFFSET).to(I16) if narrow else limits


def _query_limits(state: Pointer, element: Type) -> list[Value]:
    return [state.load(_LIMITS + row).splat(LANES).view(element) for row in range(TILE_ROWS)]


def _fails(sums: Value, limit: Value, furthest: bool) -> Value:
    return sums < limit if furthest else sums > limit


def _any_passes(sums: Sums, limits: list[Value], furthest: bool) -> Value:
    fails = (
        _fails(reduce(Value.max if furthest else Value.min, vectors), limit, furthest)
        for vectors, limit in zip(sums, limits, strict=True)
    )
    return (~reduce(Value.__and__, fails)).any()


def _passing_mask(vectors: list[Value], limits: list[Value], furthest: bool) -> Value:
    fails = [_fails(*pair, furthest) for pair in zip(vectors, limits, strict=True)]
    if len(fails) == 2:
        return (~fails[0].joined(fails[1])).bitmask()
    return reduce(operator.or_, ((~f).bitmask() << at * f.lanes for at, f in enumerate(fails)))


@emitted()
def set_threshold(e: Emitter, tile: Tile, state: Pointer, row: Value, threshold: Value) -> None:
    """Tell the tile the threshold of one query of the row panel."""
    wide, narrow = (_limits_from(threshold.to(I32), case, tile.furthest) for case in (False, True))
    doubled = narrow.to(I32, unsigned=True) * 0x10001
    state.store(row + _LIMITS, tile.is_narrow.choose(doubled, wide))


def _stop_if(e: Emitter, passes: Value, sums: Sums, panel: Value, state: Pointer) -> None:
    with e.when(passes, likely=False):
        for row, vectors in enumerate(sums):
            for v, vector in enumerate(vectors):
                state.store(row * PANEL + v * LANES, vector)
        e.return_early(panel)


def _sweep_prefixes_first(
    e: Emitter,
    operation: Operation,
    tile: Tile,
    row_panel: Pointer,
    panels: Pointer,
    first: Value,
    stop: Value,
    state: Pointer,
) -> None:
    """`sweep` for a nearest search on 8-bit codes, which skips a tile whose prefixes fail."""
    _, n_steps, words = panels.shape
    split = tile.rest_step
    for panel in e.loop(first, stop):
        prefix = panels.row(panel).reshaped(split, words)
        sums = emit_sums(e, operation, tile.p, row_panel, prefix)
        with e.when(_any_passes(sums, _query_limits(state, operation.sum_type), False)):
            rest = prefix.row(split).reshaped(n_steps - split, words)
            sums = emit_sums(e, operation, tile.p, row_panel.row(split), rest, earlier=sums)
            passes = _any_passes(sums, _query_limits(state, operation.sum_type), False)
            _stop_if(e, passes, sums, panel, state)


def _sweep_matrices(
    e: Emitter,
    tile: Tile,
    row_panel: Pointer,
    panels: Pointer,
    first: Value,
    stop: Value,
    ignore_thresholds: Value,
    state: Pointer,
) -> None:
    """The unit works one panel ahead of the comparisons, since its sums take long to arrive."""

    def products_of(panel: Value) -> Pointer:
        return state + ((panel & 1) + 1) * SUMS_SIZE

    is_ready = state.load(_READY).to(I64).equals(first + 1)
    state.store(_READY, e.constant(0, I32))
    for ahead in e.loop(first + is_ready.bitmask(), stop + 1):
        with e.when(ahead < stop):
            matrix.emit_products(e, row_panel, panels.row(ahead), products_of(ahead))
        with e.when(ahead > first):
            panel = ahead - 1
            passes = Variable(ignore_thresholds)
            products = products_of(panel)
            rows = range(matrix.TILE_HEIGHT)

            def vectors_of(row: Value | int, products: Pointer = products) -> list[Value]:
                return [products.load(row * PANEL + v * LANES, LANES) for v in range(TILE_VECTORS)]

            for furthest in e.cases(tile.furthest, (False, True)):
                # A query's bias is under 2^30, so no sum wraps for the lack of it.
                best = (reduce(Value.max if furthest else Value.min, vectors_of(r)) for r in rows)
                sums = [[each + row_panel.load(row)] for row, each in enumerate(best)]
                limits = [state.load(_LIMITS + row).splat(LANES) for row in rows]
                passes.value = passes.value | _any_passes(sums, limits, furthest)
            with e.when(passes.value):
                for row in e.loop(0, matrix.TILE_HEIGHT):
                    for v, vector in enumerate(vectors_of(row)):
                        state.store(row * PANEL + v * LANES, vector + row_panel.load(row))
                state.store(_READY, (ahead < stop).choose(ahead + 1, 0).to(I32))
                e.return_early(panel)


def _sweep_module(operation: Operation, symbol: str) -> binding.ModuleRef:
    """What `sweep` calls. Nothing else may be alive in a tile's loop, or LLVM spills the sums."""
    e, arguments = c_function(symbol, 13, I64)
    queries_at, panels_at, first, stop, ignore, state_at, *sizes, p, furthest, rest_step = arguments
    n_panels, n_steps, panel_words, query_words = sizes
    row_panel = Pointer.to_array(queries_at, I32, (n_steps, query_words))
    panels = Pointer.to_array(panels_at, I32, (n_panels, n_steps, panel_words))
    state = Pointer.to_array(state_at, I32, (e.constant(STATE_SIZE),))
    tile = Tile(None, None, None, p.view(F64), furthest > 0, rest_step)

    if operation.is_matrix:
        _sweep_matrices(e, tile, row_panel, panels, first, stop, ignore > 0, state)
    else:
        if operation.cell_bits == 8:
            with e.when(rest_step > 0):
                _sweep_prefixes_first(e, operation, tile, row_panel, panels, first, stop, state)
                e.return_early(stop)
        for panel in e.loop(first, stop):
            sums = emit_sums(e, operation, tile.p, row_panel, panels.row(panel))
            passes = Variable(ignore > 0)
            limits = functools.partial(_query_limits, state, sums[0][0].element)
            for is_furthest in e.cases(ignore * 2 + furthest, (False, True), ignore_others=True):
                passes.value = _any_passes(sums, limits(), is_furthest)
            _stop_if(e, passes.value, sums, panel, state)
    e.return_early(stop)
    return binding.parse_assembly(str(e.builder.module))


# Each operation's loop is compiled once and apart, so a scan pays only for the one that it runs.
SWEEPS = {
    each.opcode: Routine("sweep", str(each.opcode), functools.partial(_sweep_module, each))
    for each in OPERATIONS
}


@emitted(types.int64)
def sweep(
    e: Emitter,
    tile: Tile,
    row_panel: Pointer,
    panels: Pointer,
    first: Value,
    stop: Value,
    ignore_thresholds: Value,
    state: Pointer,
) -> Value:
    """Run tiles from panel `first` until one has a pair that passes, and store that one's sums.

    Returns its panel, or `stop` if there is none. With `ignore_thresholds`, every pair passes. A
    sweep that has stopped early must go on from the next panel before another starts.
    """
    places = row_panel.address, panels.address, first, stop, ignore_thresholds.bitmask()
    settings = tile.p.view(I64), tile.furthest.bitmask(), tile.rest_step
    sizes = *panels.shape, row_panel.shape[1]
    return call_address(tile.sweep_address, I64, *places, state.address, *sizes, *settings)


@emitted(types.int64)
def mark_passing(e: Emitter, tile: Tile, prototype_thresholds: Pointer, state: Pointer) -> Value:
    """Find each query's `passing_lanes`, and return the mask of the queries that have any.

    In a symmetric search the panel's prototypes have thresholds too, and a pair passes if it passes
    either one. Otherwise `prototype_thresholds` is empty.
    """
    masks = (state + _MASKS).view(I64)
    queries = Variable(e.constant(0))
    for top in e.loop(0, tile.rows, TILE_ROWS):
        top_sums = state + top * PANEL
        for narrow in e.cases(tile.is_narrow, (False, True)):
            element, n_vectors = _key_layout(narrow)
            for furthest in e.cases(tile.furthest, (False, True)):
                sums = [
                    [
                        top_sums.load(row * PANEL + v * LANES, LANES).view(element)
                        for v in range(n_vectors)
                    ]
                    for row in range(TILE_ROWS)
                ]
                limits = _query_limits(state + top, element)
                lanes = sums[0][0].lanes
                for symmetric in e.cases(prototype_thresholds.shape[0] > 0, (False, True)):
                    found = [
                        _passing_mask(vectors, [limit] * n_vectors, furthest)
                        for vectors, limit in zip(sums, limits, strict=True)
                    ]
                    if symmetric:
                        thresholds = (
                            prototype_thresholds.load(v * lanes, lanes) for v in range(n_vectors)
                        )
                        theirs = [
                            _limits_from(vector, narrow, tile.furthest) for vector in thresholds
                        ]
                        found = [
                            mask | _passing_mask(vectors, theirs, furthest)
                            for mask, vectors in zip(found, sums, strict=True)
                        ]
                    for row, mask in enumerate(found):
                        masks.store(top + row, mask)
                        queries.value = queries.value | (~mask.equals(0)).bitmask() << top + row
    return queries.value


@emitted()
def keep_best_sums(e: Emitter, tile: Tile, state: Pointer, is_first: Value, best: Pointer) -> None:
    """Keep in `best`, which is laid out like `state`, the best sum that each lane has had."""
    for narrow in e.cases(tile.is_narrow, (False, True)):
        element, n_vectors = _key_layout(narrow)
        for furthest in e.cases(tile.furthest, (False, True)):
            for row in e.loop(0, tile.rows):
                for at in (row * PANEL + v * LANES for v in range(n_vectors)):
                    new, old = (sums.load(at, LANES).view(element) for sums in (state, best))
                    best.store(at, is_first.choose(new, new.max(old) if furthest else new.min(old)))


@emitted(types.int64)
def passing_lanes(e: Emitter, state: Pointer, row: Value) -> Value:
    return (state + _MASKS).view(I64).load(row)


@emitted(types.int64)
def key_at(e: Emitter, tile: Tile, state: Pointer, row: Value, lane: Value) -> Value:
    """The key of one pair of the last tile."""
    sums = state + row * PANEL
    total = Variable(e.constant(0))
    for narrow in e.cases(tile.is_narrow, (False, True)):
        if narrow:
            total.value = sums.view(I16).load(lane).to(I64) + _NARROW_OFFSET
        else:
            total.value = sums.load(lane).to(I64)
    return total.value ^ tile.furthest.to(I64)  # True extends to all ones.


@emitted(types.int64)
def lanes_below(e: Emitter, tile: Tile, state: Pointer, row: Value, key: Value) -> Value:
    """The mask of one query's keys in the last tile that are below this, in a nearest search."""
    sums = state + row * PANEL
    mask = Variable(e.constant(0))
    for narrow in e.cases(tile.is_narrow, (False, True)):
        if narrow:
            keys = sums.load(0, 2 * LANES).view(I16).to(I32) + _NARROW_OFFSET
        else:
            keys = sums.load(0, PANEL)
        mask.value = (keys < key.to(I32)).bitmask()
    return mask.value


def lowest_set_bit(e: Emitter, mask: Value) -> Value:
    """The place of the lowest set bit. The mask must not be zero."""
    return mask.overloaded("llvm.cttz", e.constant(1, I1))


lowest_bit = emitted(types.int64)(lowest_set_bit)
