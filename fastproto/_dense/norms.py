"""The float64 distance between two rows under a weighted p-norm."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numba import types

from fastproto._data.rows import (
    BYTES,
    DOUBLES,
    HALVES,
    SINGLES,
    Rows,
    cell,
    item_sizes,
    read,
    read_as,
)
from fastproto._jit.compiling import inline, serial
from fastproto._jit.costs import COSTS
from fastproto._jit.ir import F64, I64, Emitter, Value, Variable, emitted

# A norm's kind, which says how differences combine: p = 2, p = 1, p = inf, and any other p.
SQUARES, ABSOLUTE, LARGEST, POWER = range(4)
# What is reported: the norm, its square, or half its square, which between unit rows is 1 - cos.
# Saved models hold these three numbers.
PLAIN, SQUARED, COSINE = range(3)
# A sum of powers outside this range may have lost terms to underflow, or overflowed.
SAFE_LEAST, SAFE_MOST = 1e-280, 1e300
_LARGEST_MULTIPLIED_POWER = 32  # A whole p up to this is taken by multiplying, not by `pow`.


class Norm(NamedTuple):
    """The p-norm of `scale * (x - z)`.

    Under COSINE, the last column marks a query of zeros and the one before a prototype of zeros.
    """

    kind: Any
    p: Any
    report: Any
    scale: Any  # float64 (width,)
    weighted: Any  # whether any scale differs from 1

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        """`norm_distance`, with the commonest case written out so that it makes no call."""
        if self.kind == SQUARES and not self.weighted and self.report != COSINE:
            total = _plain_squares(xs, i, zs, j)
            # Only float64 rows can differ by so little that the squares underflow.
            least = SAFE_LEAST if max(xs.itemsize, zs.itemsize) == DOUBLES else 0.0
            if least <= total <= SAFE_MOST:
                return total if self.report == SQUARED else math.sqrt(total)
        return norm_distance(self, xs, i, zs, j)

    @inline
    def length_of(self, query: int, reported: float) -> float:
        if self.report == PLAIN:
            return reported
        return math.sqrt(reported if self.report == SQUARED else 2.0 * reported)


def seconds_in_tile(norm: Norm) -> float:
    """The estimated time for one distance of a distance matrix."""
    terms_per_feature = 1
    if norm.kind == POWER:
        is_multiplied = norm.p.is_integer() and norm.p <= _LARGEST_MULTIPLIED_POWER
        terms_per_feature = 10 if is_multiplied else 400
    terms_to_report = 30
    return (len(norm.scale) * terms_per_feature + terms_to_report) * COSTS.float64_term


def accumulate(kind: int, total: Value, difference: Value) -> Value:
    """Emit one feature's contribution, for every kind but POWER."""
    if kind == SQUARES:
        return total.plus_product(difference, difference)
    return total.max(abs(difference)) if kind == LARGEST else total + abs(difference)


def _power(e: Emitter, base: Value, p: Value) -> Value:
    result = Variable(base)
    whole = p.min(float(_LARGEST_MULTIPLIED_POWER)).to(I64)
    for is_multiplied in e.cases(whole.to(F64).equals(p), (True, False)):
        if is_multiplied:
            for _ in e.loop(1, whole):
                result.value = result.value * base
        else:
            result.value = base.overloaded("llvm.pow", base.like(p))
    return result.value


def _over_features(
    e: Emitter, kind: int, p: Value, width: Value, difference: Callable[[Value, int], Value]
) -> Value:
    """Sum or maximise over the features, in an order that depends on the width alone."""
    merge = Value.max if kind == LARGEST else Value.__add__
    widths = (4, 1) if kind == POWER else (16, 4, 1)
    total, start = Variable(e.constant(0.0, F64, widths[0])), e.constant(0)
    for lanes in widths:
        total, stop = Variable(total.value.fold(merge, lanes)), width & -lanes
        for at in e.loop(start, stop, lanes):
            if kind == POWER:
                total.value = total.value + _power(e, abs(difference(at, lanes)), p)
            else:
                total.value = accumulate(kind, total.value, difference(at, lanes))
        start = stop
    return total.value


def _over_scaled(
    e: Emitter, kind: int, norm: Norm, xs: Rows, i: Value, zs: Rows, j: Value
) -> Value:
    def difference(at: Value, lanes: int) -> Value:
        return (read(e, xs, i, at, lanes) - read(e, zs, j, at, lanes)) * norm.scale.load(at, lanes)

    return _over_features(e, kind, norm.p, xs.width, difference)


@emitted(types.float64, inline=False)
def _combine(e: Emitter, norm: Norm, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    """The sum of powers of the scaled differences, or the largest of them."""
    result = Variable(e.constant(0.0, F64))
    for kind in e.cases(norm.kind, (SQUARES, ABSOLUTE, LARGEST, POWER)):
        result.value = _over_scaled(e, kind, norm, xs, i, zs, j)
    return result.value


@emitted(types.float64)
def _largest_difference(e: Emitter, norm: Norm, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    return _over_scaled(e, LARGEST, norm, xs, i, zs, j)


# The query's and the prototype's item sizes for which `_plain_squares` has a loop.
_COMMON_SIZES = {
    16 * query + prototype: (query, prototype)
    for query, prototype in (
        (DOUBLES, DOUBLES),
        (DOUBLES, SINGLES),
        (DOUBLES, BYTES),
        (SINGLES, SINGLES),
        (BYTES, BYTES),
        (DOUBLES, HALVES),
        (SINGLES, HALVES),
    )
}


@emitted(types.float64)
def _plain_squares(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    """The bits that `_combine` gives for unweighted squares, or -1 for uncommon element types."""

    def difference(sizes: tuple[int, int], at: Value, lanes: int) -> Value:
        x, z = xs.raw.row(i), zs.raw.row(j)
        return read_as(sizes[0], x, at, lanes) - read_as(sizes[1], z, at, lanes)

    result, p = Variable(e.constant(-1.0, F64)), e.constant(2.0, F64)
    possible = [both for both, sizes in _COMMON_SIZES.items() if sizes[1] in item_sizes(zs)]
    for both in e.cases(xs.itemsize * 16 + zs.itemsize, possible, ignore_others=True):
        differences = partial(difference, _COMMON_SIZES[both])
        result.value = _over_features(e, SQUARES, p, xs.width, differences)
    return result.value


@serial
def _rescaled(norm: Norm, xs: Rows, i: int, zs: Rows, j: int) -> float:
    """The norm, in units of the largest difference so that no power leaves float64's range."""
    largest = _largest_difference(norm, xs, i, zs, j)
    if largest == 0.0 or largest == math.inf:
        return largest
    total = 0.0
    for column in range(xs.width):
        difference = (cell(xs, i, column) - cell(zs, j, column)) * norm.scale[column]
        total += (abs(difference) / largest) ** norm.p
    return largest * total ** (1.0 / norm.p)


@inline
def norm_distance(norm: Norm, xs: Rows, i: int, zs: Rows, j: int) -> float:
    """The reported distance between query i and prototype j."""
    total = _combine(norm, xs, i, zs, j)
    if norm.report == COSINE:
        either_is_zero = cell(xs, i, xs.width - 1) + cell(zs, j, zs.width - 2) > 0.0
        return 1.0 if either_is_zero else min(0.5 * total, 2.0)
    if norm.report == SQUARED or norm.kind == ABSOLUTE or norm.kind == LARGEST:
        return total
    if not SAFE_LEAST <= total <= SAFE_MOST:
        return _rescaled(norm, xs, i, zs, j)
    return math.sqrt(total) if norm.kind == SQUARES else total ** (1.0 / norm.p)
