"""Weighted p-norms in float64: the distance between two rows, and the ball that holds some."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import (
    BYTES,
    DOUBLES,
    HALVES,
    ROW_WIDTHS,
    SINGLES,
    Rows,
    RowTotal,
    as_rows,
    cell,
    item_sizes,
    read,
    read_as,
)
from fastproto._data.table import split_rows
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import ArrayField, BoolField, FloatField, IntField, inline, serial
from fastproto._jit.ir import F64, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel, task_rows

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

    kind: IntField
    p: FloatField
    report: IntField
    scale: ArrayField  # float64 (width,)
    weighted: BoolField  # whether any scale differs from 1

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
    total = Variable(e.constant(0.0, F64, widths[0]))
    start = e.constant(0)
    for lanes in widths:
        total = Variable(total.value.fold(merge, lanes))
        stop = width & -lanes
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

    result = Variable(e.constant(-1.0, F64))
    p = e.constant(2.0, F64)
    possible = [both for both, sizes in _COMMON_SIZES.items() if sizes[1] in item_sizes(zs)]
    for both in e.cases(xs.itemsize * 16 + zs.itemsize, possible, ignore_others=True):
        differences = partial(difference, _COMMON_SIZES[both])
        result.value = _over_features(e, SQUARES, p, xs.width, differences)
    return result.value


def squares_to_doubles(e: Emitter, xs: Rows, i: Value, row: Pointer) -> Value:
    """Emit the same sum, between a float64 query and a float64 row that is in no table."""

    def difference(at: Value, lanes: int) -> Value:
        return read_as(DOUBLES, xs.raw.row(i), at, lanes) - row.load(at, lanes)

    return _over_features(e, SQUARES, e.constant(2.0, F64), xs.width, difference)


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
    # A NaN must reach the result, since callers find bad values by it. Rescaling could lose it.
    if total < SAFE_LEAST or total > SAFE_MOST:
        return _rescaled(norm, xs, i, zs, j)
    return math.sqrt(total) if norm.kind == SQUARES else total ** (1.0 / norm.p)


class _RangeWork(NamedTuple):
    rows: Rows
    norm: Norm
    centre: ArrayField
    step: IntField  # the rows in a task
    lows: ArrayField  # (workers, width): each worker's least values so far
    highs: ArrayField  # the greatest, and after them the greatest of `_widen`'s results


@emitted(types.float64)
def _widen(e: Emitter, work: _RangeWork, index: Value, low: Pointer, high: Pointer) -> Value:
    """Take a row into the box. Return its summed squared or absolute offsets from the centre."""
    total = RowTotal(e)
    for squares in e.cases(work.norm.kind.equals(SQUARES), (True, False)):
        for at, lanes in e.spans(work.rows.width, ROW_WIDTHS):
            cells = read(e, work.rows, index, at, lanes)
            # LLVM would turn `min` into a masked store, which is very slow on AMD.
            low.store(at, cells.overloaded("llvm.minnum", low.load(at, lanes)))
            high.store(at, cells.overloaded("llvm.maxnum", high.load(at, lanes)))
            offset = (cells - work.centre.load(at, lanes)) * work.norm.scale.load(at, lanes)
            total.add(offset * offset if squares else abs(offset))
    return total.result()


@Kernel
def _find_ranges(task: int, worker: int, work: _RangeWork) -> None:
    low, high = work.lows[worker], work.highs[worker]
    greatest = high[work.rows.width]
    for index in task_rows(task, work.step, len(work.rows.raw)):
        greatest = max(greatest, _widen(work, index, low, high))
    high[work.rows.width] = greatest


def ranges_and_radius(
    block: Array, norm: Norm, centre: Array, workers: int
) -> tuple[Array, Array, float]:
    """Each column's least and greatest value, and the greatest length of `row - centre`.

    Lengths are Euclidean if the norm is, and otherwise Manhattan, with the norm's scale.
    """
    width = block.shape[1]
    n_tasks, step = split_rows(block, workers, passes=3)
    lows, highs = scratch(workers, width) + np.inf, scratch(workers, width) - np.inf
    _find_ranges(n_tasks, workers, _RangeWork(as_rows(block), norm, centre, step, lows, highs))
    greatest = highs.max(axis=0)
    radius = float(greatest[width]) ** (0.5 if norm.kind == SQUARES else 1)
    return lows.min(axis=0)[:width], greatest[:width], radius


def column_ranges(block: Array, workers: int) -> tuple[Array, Array]:
    """Each column's least and greatest value."""
    zeros = np.zeros(block.shape[1])
    return ranges_and_radius(block, Norm(SQUARES, 2.0, PLAIN, zeros, True), zeros, workers)[:2]
