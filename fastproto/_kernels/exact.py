"""The float64 distance between two rows. Every engine's results come from `distance`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numba import types

from fastproto._jit.compiling import inline, serial
from fastproto._jit.ir import F64, I64, Emitter, Value, Variable, emitted
from fastproto._kernels.rows import Rows, cell, read, read_as

# How the differences combine.
SQUARES, ABSOLUTE, LARGEST, POWER = range(4)
# What is reported: the norm, its square, or half its square between unit rows.
PLAIN, SQUARED, COSINE = range(3)
# A sum of powers outside this range may have lost terms to underflow, or overflowed.
SAFE_LEAST, SAFE_MOST = 1e-280, 1e300


class Norm(NamedTuple):
    """The p-norm of `scale * (x - z)`."""

    kind: Any
    p: Any
    report: Any
    scale: Any  # float64 (width,)
    weighted: Any  # whether any scale differs from 1


def accumulate(kind: int, total: Value, difference: Value) -> Value:
    """Emit one feature's contribution, for every kind but POWER."""
    if kind == SQUARES:
        return total.plus_product(difference, difference)
    return total.max(abs(difference)) if kind == LARGEST else total + abs(difference)


def _power(e: Emitter, base: Value, p: Value) -> Value:
    result = Variable(base)
    whole = p.min(32.0).to(I64)
    for by_products in e.cases(whole.to(F64).equals(p), (True, False)):
        if by_products:
            for _ in e.loop(1, whole):
                result.value = result.value * base
        else:
            result.value = base.overloaded("llvm.pow", base.like(p))
    return result.value


def _total(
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


@emitted(types.float64, inline=False)
def _combine(e: Emitter, kind: Value, norm: Norm, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    def difference(at: Value, lanes: int) -> Value:
        return (read(e, xs, i, at, lanes) - read(e, zs, j, at, lanes)) * norm.scale.load(at, lanes)

    result = Variable(e.constant(0.0, F64))
    for case in e.cases(kind, (SQUARES, ABSOLUTE, LARGEST, POWER)):
        result.value = _total(e, case, norm.p, xs.width, difference)
    return result.value


@emitted(types.float64)
def _plain_squares(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    """The same bits as `_combine` for the commonest norm and types, with no call; otherwise -1."""

    def difference(sizes: int, at: Value, lanes: int) -> Value:
        x, z = xs.raw.row(i), zs.raw.row(j)
        return read_as(sizes // 16, x, at, lanes) - read_as(sizes % 16, z, at, lanes)

    result = Variable(e.constant(-1.0, F64))
    for both in e.cases(
        xs.itemsize * 16 + zs.itemsize, (0x88, 0x84, 0x81, 0x44), ignore_others=True
    ):
        result.value = _total(e, SQUARES, result.value, xs.width, partial(difference, both))
    return result.value


@serial
def _rescaled(norm: Norm, xs: Rows, i: int, zs: Rows, j: int) -> float:
    """The norm, in units of the largest difference so that no power leaves float64's range."""
    largest = _combine(LARGEST, norm, xs, i, zs, j)
    if largest == 0.0 or largest == math.inf:
        return largest
    total = 0.0
    for column in range(xs.width):
        difference = (cell(xs, i, column) - cell(zs, j, column)) * norm.scale[column]
        total += (abs(difference) / largest) ** norm.p
    return largest * total ** (1.0 / norm.p)


@inline
def distance(norm: Norm, xs: Rows, i: int, zs: Rows, j: int) -> float:
    """The reported distance between query i and prototype j."""
    total = _combine(norm.kind, norm, xs, i, zs, j)
    if norm.report == COSINE:
        either_is_zero = cell(xs, i, xs.width - 1) + cell(zs, j, zs.width - 2) > 0.0
        return 1.0 if either_is_zero else min(0.5 * total, 2.0)
    if norm.report == SQUARED or norm.kind == ABSOLUTE or norm.kind == LARGEST:
        return total
    if not SAFE_LEAST <= total <= SAFE_MOST:
        return _rescaled(norm, xs, i, zs, j)
    return math.sqrt(total) if norm.kind == SQUARES else total ** (1.0 / norm.p)


@inline
def quick_distance(norm: Norm, xs: Rows, i: int, zs: Rows, j: int) -> float:
    """`distance`, at the price of more code in the caller."""
    if norm.kind == SQUARES and not norm.weighted and norm.report != COSINE:
        total = _plain_squares(xs, i, zs, j)
        if SAFE_LEAST <= total <= SAFE_MOST:
            return total if norm.report == SQUARED else math.sqrt(total)
    return distance(norm, xs, i, zs, j)


@inline
def length_of(norm: Norm, reported: float) -> float:
    """The norm that a reported distance stands for."""
    if norm.report == PLAIN:
        return reported
    return math.sqrt(reported if norm.report == SQUARED else 2.0 * reported)
