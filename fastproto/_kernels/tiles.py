"""The screen's register tile: TILE_ROWS queries against PANEL prototypes.

Both sides are packed as int32 (panels, 1 + steps, rows in a panel), zero-padded. Step 0 holds
each row's bias and every later step one word of its code. A pair's sum starts at its two biases
and takes one `step` for each word. Nothing is stored unless some pair passes its query's gate.
"""

from functools import reduce
from typing import Any, NamedTuple

from numba import types

from fastproto._kernels.exact import LARGEST, POWER, accumulate
from fastproto._runtime.ir import F32, I1, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._runtime.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS

# Operations beside exact.py's kinds, which act on the differences of float32 codes:
# |x - z|^2 / 2 from products, and sum |x - z| / 2 from maxima, each in fewer instructions.
PRODUCTS, MAXIMA = 4, 5
_SCAN_OPERATIONS = (PRODUCTS, MAXIMA, LARGEST, POWER)

# Cubic corrections to the straight lines that float32's bits draw for log2 and exp2, and the
# errors, in log2, that they stay within for every mantissa.
LOG_TERMS, LOG_ERROR = (0.42286, -0.15922), 0.0009
EXP_TERMS, EXP_ERROR = (0.30457, 0.07827), 0.0003
LEAST_EXPONENT = -120.0
_ONE_BITS, _MANTISSA = 127 << 23, (1 << 23) - 1


class Tile(NamedTuple):
    operation: Any
    p: Any
    furthest: Any


def _bow(bits: Value, terms: tuple[float, float]) -> Value:
    """f (1 - f) (a + b f) in units of 2^-23, for the fraction f in these bits."""
    fraction = (bits & _MANTISSA).to(F32) * 2.0**-23
    slope = fraction.like(terms[0] * 2.0**23).plus_product(fraction, terms[1] * 2.0**23)
    return (fraction - fraction * fraction) * slope


def _rough_power(difference: Value, p: Value) -> Value:
    bits = abs(difference).view(I32)
    logarithm = (bits - _ONE_BITS).to(F32) + _bow(bits, LOG_TERMS)
    bits = (logarithm * p.to(F32)).max(LEAST_EXPONENT * 2.0**23).to(I32) + _ONE_BITS
    return (bits - _bow(bits, EXP_TERMS).to(I32)).view(F32)


def add_difference(kind: int, total: Value, difference: Value, p: Value) -> Value:
    """Emit one feature's contribution to a float32 sum of one of exact.py's kinds."""
    if kind == POWER:
        return total + _rough_power(difference, p)
    return accumulate(kind, total, difference)


def _step(operation: int, total: Value, query: Value, prototypes: Value, p: Value) -> Value:
    x, z = query.view(F32), prototypes.view(F32)
    if operation == PRODUCTS:
        return total.plus_product(x, z)
    if operation == MAXIMA:
        return total + z.max(x)
    return add_difference(operation, total, z - x, p)


def _tile_sums(
    e: Emitter, operation: int, p: Value, group: Pointer, panel: Pointer
) -> list[list[Value]]:
    def words(step: Value | int) -> list[Value]:
        return [panel.load(step * PANEL + v * LANES, LANES) for v in range(TILE_VECTORS)]

    def word(step: Value | int, row: int) -> Value:
        return group.load(step * TILE_ROWS + row).splat(LANES)

    sums = [
        [Variable(bias.view(F32) + word(0, row).view(F32)) for bias in words(0)]
        for row in range(TILE_ROWS)
    ]
    for step in e.loop(1, panel.shape[0]):
        prototypes = words(step)
        for row, totals in enumerate(sums):
            query = word(step, row)
            for total, vector in zip(totals, prototypes, strict=True):
                total.value = _step(operation, total.value, query, vector, p)
    return [[total.value.view(I32) for total in totals] for totals in sums]


def _store_hits(e: Emitter, keys: list[list[Value]], gates: Pointer, hits: Pointer) -> None:
    masks, rows_hit = (hits + TILE_ROWS * PANEL).view(I64), e.constant(0)
    for row, vectors in enumerate(keys):
        mask = e.constant(0)
        for v, vector in enumerate(vectors):
            hits.store(row * PANEL + v * LANES, vector)
            mask = mask | (vector <= gates.load(row)).bitmask() << v * LANES
        masks.store(row, mask)
        rows_hit = rows_hit | (~mask.equals(0)).bitmask() << row
    masks.store(TILE_ROWS, rows_hit)


HITS_SIZE = TILE_ROWS * PANEL + 2 * (TILE_ROWS + 1)


@emitted(types.int64, inline=False)
def sweep(
    e: Emitter,
    tile: Tile,
    group: Pointer,
    panels: Pointer,
    first: Value,
    stop: Value,
    gates: Pointer,
    hits: Pointer,
) -> Value:
    """The first panel in [first, stop) with a passing pair, or `stop`.

    `hits` then holds that tile's keys, and masks for `passing`.
    """
    for operation in e.cases(tile.operation, _SCAN_OPERATIONS):
        for index in e.loop(first, stop):
            sums = _tile_sums(e, operation, tile.p, group, panels.row(index))
            for furthest in e.cases(tile.furthest, (False, True)):
                best = [~reduce(Value.max, v) if furthest else reduce(Value.min, v) for v in sums]
                fails = [keys > gates.load(row) for row, keys in enumerate(best)]
                with e.when((~reduce(Value.__and__, fails)).any(), likely=False):
                    keys = [[~v if furthest else v for v in vectors] for vectors in sums]
                    _store_hits(e, keys, gates, hits)
                    e.give(index)
    return stop


@emitted(types.int64)
def passing(e: Emitter, hits: Pointer, row: Value) -> Value:
    """The mask of a row's passing lanes; for row TILE_ROWS, the mask of rows that have any."""
    return (hits + TILE_ROWS * PANEL).view(I64).load(row)


@emitted(types.int64)
def lowest_bit(e: Emitter, mask: Value) -> Value:
    return mask.overloaded("llvm.cttz", e.constant(1, I1))
