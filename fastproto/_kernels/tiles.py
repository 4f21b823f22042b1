"""The screen's register tile: TILE_ROWS queries against a panel of prototypes.

Both sides are packed as int32 (panels, 1 + steps, words), zero-padded. Step 0 holds each row's
bias and every later step one word of its code. A pair's sum starts at its two biases and takes one
`step` for each word. Nothing is stored unless some pair passes its gate.

Narrow operations sum in 16 bits. A panel's word then holds two prototypes and a query's word holds
its code twice. Sums wrap on the way, but end in [0, 65535], and are kept less 32768 to compare.
"""

import operator
from functools import reduce
from typing import Any, NamedTuple

from numba import types

from fastproto._jit.ir import I1, I16, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS
from fastproto._kernels.operations import (
    NARROW_LARGEST,
    NARROW_OPERATIONS,
    NARROW_PRODUCTS,
    SHORT_PRODUCTS,
    WIDE_OPERATIONS,
    step,
    sum_type,
)

NARROW_PANEL = 4 * LANES  # Two vectors, so that a row's mask fits 64 bits on every target.
# `hits` holds a tile's sums, then each row's limit, then each row's mask of passing lanes.
_LIMITS = TILE_ROWS * PANEL
_MASKS = _LIMITS + TILE_ROWS
HITS_SIZE = _MASKS + 2 * TILE_ROWS

_UNROLLED = (SHORT_PRODUCTS, NARROW_PRODUCTS)
Sums = list[list[Value]]


class Tile(NamedTuple):
    operation: Any
    p: Any
    furthest: Any
    lanes: Any  # prototypes in a panel


def panel_lanes(operation: int) -> int:
    return NARROW_PANEL if operation in NARROW_OPERATIONS else PANEL


def _sums(e: Emitter, operation: int, p: Value, group: Pointer, panel: Pointer) -> Sums:
    element, vectors = sum_type(operation), 2 if operation in NARROW_OPERATIONS else TILE_VECTORS

    def words(at: Value | int) -> list[Value]:
        return [panel.load((at * vectors + v) * LANES, LANES).view(element) for v in range(vectors)]

    def word(at: Value | int, row: int) -> Value:
        return group.load(at * TILE_ROWS + row).splat(LANES).view(element)

    sums = [[Variable(bias + word(0, row)) for bias in words(0)] for row in range(TILE_ROWS)]
    # Integer steps have so many instructions that the loop's own ones are worth halving.
    for start, count in e.spans(panel.shape[0] - 1, (2, 1) if operation in _UNROLLED else (1,)):
        for at in (start + (1 + offset) for offset in range(count)):
            prototypes = words(at)
            for row, totals in enumerate(sums):
                query = word(at, row)
                for total, vector in zip(totals, prototypes, strict=True):
                    total.value = step(operation, total.value, query, vector, p)
    if operation == NARROW_LARGEST:  # The other narrow operations have this offset in a bias.
        return [[total.value - 32768 for total in totals] for totals in sums]
    return [
        [total.value.view(I16 if element == I16 else I32) for total in totals] for totals in sums
    ]


def _limit(gates: Value, narrow: bool, furthest: Value) -> Value:
    """Gates as bounds on the sums: the most that passes, or for furthest search the least."""
    limits = gates ^ furthest.to(I32)
    return (limits.max(0).min(65535) - 32768).to(I16) if narrow else limits


def _row_limits(hits: Pointer, element: object) -> list[Value]:
    return [hits.load(_LIMITS + row).splat(LANES).view(element) for row in range(TILE_ROWS)]


def _fails(sums: Value, limit: Value, furthest: bool) -> Value:
    return sums < limit if furthest else sums > limit


def _any_passes(lines: Sums, limits: list[Value], furthest: bool) -> Value:
    fails = (
        _fails(reduce(Value.max if furthest else Value.min, line), limit, furthest)
        for line, limit in zip(lines, limits, strict=True)
    )
    return (~reduce(Value.__and__, fails)).any()


def _mask(vectors: list[Value], limits: list[Value], furthest: bool) -> Value:
    fails = [_fails(*pair, furthest) for pair in zip(vectors, limits, strict=True)]
    if len(fails) == 2:
        return (~fails[0].joined(fails[1])).bitmask()
    return reduce(operator.or_, ((~f).bitmask() << at * f.lanes for at, f in enumerate(fails)))


@emitted()
def set_limit(e: Emitter, tile: Tile, hits: Pointer, row: Value, gate: Value) -> None:
    """Tell the tile a row's gate."""
    wide, narrow = (_limit(gate.to(I32), case, tile.furthest) for case in (False, True))
    doubled = narrow.to(I32, unsigned=True) * 0x10001
    hits.store(row + _LIMITS, (tile.operation >= NARROW_PRODUCTS).choose(doubled, wide))


@emitted(types.int64, inline=False)
def sweep(
    e: Emitter,
    tile: Tile,
    group: Pointer,
    panels: Pointer,
    first: Value,
    stop: Value,
    mirrored: Value,
    hits: Pointer,
) -> Value:
    """The first panel in [first, stop) that may have a passing pair, with its sums in `hits`.

    Each operation has a loop of its own, with nothing else alive in it, or LLVM spills the sums.
    """
    for operation in e.cases(tile.operation, (*WIDE_OPERATIONS, *NARROW_OPERATIONS)):
        for index in e.loop(first, stop):
            sums = _sums(e, operation, tile.p, group, panels.row(index))
            wanted = Variable(mirrored > 0)
            for furthest in e.cases(
                mirrored * 2 + tile.furthest.bitmask(), (False, True), ignore_others=True
            ):
                wanted.value = _any_passes(sums, _row_limits(hits, sums[0][0].element), furthest)
            with e.when(wanted.value, likely=False):
                for row, line in enumerate(sums):
                    for v, vector in enumerate(line):
                        hits.store(row * PANEL + v * LANES, vector)
                e.return_early(index)
    return stop


@emitted(types.int64)
def mark_hits(e: Emitter, tile: Tile, mirror: Pointer, hits: Pointer) -> Value:
    """Find each row's `passing` lanes, and return the mask of the rows that have any.

    Unless it is empty, `mirror` has gates for the panel's prototypes, and either gate will do.
    """
    masks, rows = (hits + _MASKS).view(I64), Variable(e.constant(0))
    for narrow in e.cases(tile.operation >= NARROW_PRODUCTS, (False, True)):
        element, lanes, count = (I16, 2 * LANES, 2) if narrow else (I32, LANES, TILE_VECTORS)
        for furthest in e.cases(tile.furthest, (False, True)):
            sums = [
                [hits.load(row * PANEL + v * LANES, LANES).view(element) for v in range(count)]
                for row in range(TILE_ROWS)
            ]
            limits = _row_limits(hits, element)
            for mirrored in e.cases(mirror.shape[0] > 0, (False, True)):
                found = [
                    _mask(line, [limit] * count, furthest)
                    for line, limit in zip(sums, limits, strict=True)
                ]
                if mirrored:
                    gates = (mirror.load(v * lanes, lanes) for v in range(count))
                    theirs = [_limit(vector, narrow, tile.furthest) for vector in gates]
                    found = [
                        mask | _mask(line, theirs, furthest)
                        for mask, line in zip(found, sums, strict=True)
                    ]
                for row, mask in enumerate(found):
                    masks.store(row, mask)
                    rows.value = rows.value | (~mask.equals(0)).bitmask() << row
    return rows.value


@emitted()
def keep_best(e: Emitter, tile: Tile, hits: Pointer, is_first: Value, best: Pointer) -> None:
    """Keep in `best`, which is laid out like `hits`, the best sum that each lane has had."""
    for narrow in e.cases(tile.operation >= NARROW_PRODUCTS, (False, True)):
        for furthest in e.cases(tile.furthest, (False, True)):
            for row in e.loop(0, TILE_ROWS):
                for at in (row * PANEL + v * LANES for v in range(2 if narrow else TILE_VECTORS)):
                    new, old = (
                        cells.load(at, LANES).view(I16 if narrow else I32) for cells in (hits, best)
                    )
                    best.store(at, is_first.choose(new, new.max(old) if furthest else new.min(old)))


@emitted(types.int64)
def passing(e: Emitter, hits: Pointer, row: Value) -> Value:
    return (hits + _MASKS).view(I64).load(row)


@emitted(types.int64)
def hit_key(e: Emitter, tile: Tile, hits: Pointer, row: Value, lane: Value) -> Value:
    sums, total = hits + row * PANEL, Variable(e.constant(0))
    for narrow in e.cases(tile.operation >= NARROW_PRODUCTS, (False, True)):
        total.value = (
            sums.view(I16).load(lane).to(I64) + 32768 if narrow else sums.load(lane).to(I64)
        )
    return total.value ^ tile.furthest.to(I64)


@emitted(types.int64)
def lowest_bit(e: Emitter, mask: Value) -> Value:
    return mask.overloaded("llvm.cttz", e.constant(1, I1))
