"""The tree's vector work: one query against a node's boxes, or against a leaf's rows.

A query is a float32 code, whose first word is not used. The point of a box that is closest to the
query is a float32 vector too, so a box's key obeys the same bound as a row's.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

from numba import types

from fastproto._dense.norms import ABSOLUTE, LARGEST, POWER, SQUARES
from fastproto._jit.ir import F32, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.target import LANES
from fastproto._search.quantize.operations import add_difference
from fastproto._search.quantize.tiles import lowest_set_bit

LEAF, FAN = 32, 16  # The rows in a leaf and the boxes in a node, each a power of two.


class BoxNorm(NamedTuple):
    """How float32 differences become a key."""

    kind: Any
    p: Any
    furthest: Any


def _screen(
    e: Emitter,
    norm: BoxNorm,
    query: Pointer,
    difference: Callable[[Value, Value, int], Value],
    count: int,
    threshold: Value,
    keys: Pointer,
) -> Value:
    """Store `count` keys, from `difference(query's cell, word, first lane)`. Return their mask."""
    starts = range(0, count, LANES)
    totals = [Variable(e.constant(0.0, F32, LANES)) for _ in starts]
    for kind in e.cases(norm.kind, (SQUARES, ABSOLUTE, LARGEST, POWER)):
        for at in e.loop(1, query.shape[0]):
            x = query.view(F32).load(at).splat(LANES)
            for start, total in zip(starts, totals, strict=True):
                total.value = add_difference(kind, total.value, difference(x, at, start), norm.p)
    masks = []
    for start, total in zip(starts, totals, strict=True):
        vector = total.value.view(I32) ^ norm.furthest.to(I32)
        keys.store(start, vector)
        masks.append((vector <= threshold.to(I32)).bitmask() << start)
    return reduce(operator.or_, masks)


@emitted(types.int64)
def screen_leaf(
    e: Emitter, norm: BoxNorm, query: Pointer, leaf: Pointer, threshold: Value, keys: Pointer
) -> Value:
    """Store the keys of a (1 + d, LEAF) panel, and return the mask of those that pass."""

    def difference(x: Value, at: Value, start: int) -> Value:
        return leaf.row(at).view(F32).load(start, LANES) - x

    return _screen(e, norm, query, difference, LEAF, threshold, keys)


@emitted(types.int64)
def screen_node(
    e: Emitter, norm: BoxNorm, query: Pointer, node: Pointer, threshold: Value, keys: Pointer
) -> Value:
    """The same for (d, 2, FAN) lows and highs: the best key that each box could hold."""

    def difference(furthest: bool, x: Value, at: Value, start: int) -> Value:
        low, high = (node.row(at - 1).load(side * FAN + start, LANES) for side in (0, 1))
        return (high - x).max(x - low) if furthest else (low - x).max(x - high).max(0.0)

    mask = Variable(e.constant(0))
    for furthest in e.cases(norm.furthest, (False, True)):
        mask.value = _screen(e, norm, query, partial(difference, furthest), FAN, threshold, keys)
    return mask.value


@emitted(types.int64)
def best_lane(e: Emitter, keys: Pointer) -> Value:
    """Among a leaf's keys."""
    vector = keys.load(0, LEAF)
    return lowest_set_bit(e, vector.equals(vector.fold(Value.min)).bitmask())


@emitted(types.int64)
def lanes_within(e: Emitter, keys: Pointer, threshold: Value) -> Value:
    """The mask of a leaf's keys that pass the threshold."""
    return (keys.load(0, LEAF) <= threshold).bitmask()
