"""The smoothing kernels of density estimation, and their sums over lists of distances.

Here "kernel" has its statistical meaning: a function of u, the distance over the bandwidth.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._dense import series
from fastproto._jit import Array
from fastproto._jit.compiling import FloatField, IntField
from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task

NAMES = ("gaussian", "exponential", "tophat", "epanechnikov", "linear", "cosine")
GAUSSIAN, EXPONENTIAL, TOPHAT, EPANECHNIKOV, LINEAR, COSINE = range(len(NAMES))
_LANES = 16  # The same on every processor, since it fixes the order of each sum.
_SECONDS_PER_TERM = 1e-9


class Smoother(NamedTuple):
    kind: IntField
    bandwidth: FloatField

    @property
    def is_compact(self) -> bool:
        """Whether it is zero from u = 1 on."""
        return self.kind not in (GAUSSIAN, EXPONENTIAL)

    def reach(self, nearest: Array, shares: Array) -> Array:
        """For each query, the distance beyond which all the rows together cannot change its sum.

        `nearest` is its distance to its nearest row, and `shares` that row's share of the weight.
        """
        decay = -series.LOG_ROUNDING - np.log(shares)
        if self.kind == GAUSSIAN:
            return np.hypot(nearest, self.bandwidth * np.sqrt(2 * decay))
        return nearest + self.bandwidth * decay

    def log_height(self, distances: Array) -> Array:
        """Of a kernel that is not compact."""
        u = distances / self.bandwidth
        return -u * u / 2 if self.kind == GAUSSIAN else -u

    def log_volume(self, width: int) -> float:
        """The logarithm of its integral over a Euclidean space of this many dimensions."""
        log_scale = width * math.log(self.bandwidth)
        if self.kind == GAUSSIAN:
            return log_scale + width / 2 * math.log(2 * math.pi)
        log_ball = log_scale + width / 2 * math.log(math.pi) - math.lgamma(width / 2 + 1)
        if self.kind == EXPONENTIAL:
            return log_ball + math.lgamma(width + 1)
        if self.kind == COSINE:
            return log_ball + math.log(width) + _log_cosine_moment(width)
        mean_heights = {TOPHAT: 1.0, EPANECHNIKOV: 2 / (width + 2), LINEAR: 1 / (width + 1)}
        return log_ball + math.log(mean_heights[self.kind])


def _log_cosine_moment(width: int) -> float:
    """The logarithm of the integral of u^(width - 1) cos(pi u / 2) from 0 to 1.

    Scikit-learn's series lacks a term if the width is even. For widths of 2, 6, 10 and so on its
    densities are then too low by a constant factor, and do not integrate to 1. This adds the same
    term, so that changing the import changes no score. For 4, 8 and so on it has NaN, and this is
    right.
    """
    powers = range(0, 30, 2)
    terms = (
        (-1) ** (at // 2) * (math.pi / 2) ** at / math.factorial(at) / (at + width) for at in powers
    )
    exact = math.log(math.fsum(terms))
    if width % 4 != 2:
        return exact
    return float(np.logaddexp(exact, math.lgamma(width) + width * math.log(2 / math.pi)))


def _height(kind: int, distance: Value, least: Value, bandwidth: Value) -> Value:
    """A kernel that is not compact is taken relative to its height at the least distance."""
    inverse = bandwidth.like(1.0) / bandwidth
    if kind == GAUSSIAN:
        return series.exp((distance - least) * inverse * ((distance + least) * (inverse * -0.5)))
    if kind == EXPONENTIAL:
        return series.exp((distance.like(least) - distance) * inverse)
    margin = (distance.like(bandwidth) - distance) * inverse  # 1 - u, without its cancellation.
    if kind == EPANECHNIKOV:
        height = margin * (margin.like(2.0) - margin)
    elif kind == COSINE:
        height = series.sine(margin * (math.pi / 2))
    else:
        height = margin if kind == LINEAR else margin.like(1.0)
    return (distance < bandwidth).choose(height, 0.0)


@emitted(types.float64)
def _least(e: Emitter, values: Pointer) -> Value:
    least = {lanes: Variable(e.constant(math.inf, F64, lanes)) for lanes in (_LANES, 1)}
    for at, lanes in e.spans(values.shape[0], tuple(least)):
        least[lanes].value = values.load(at, lanes).min(least[lanes].value)
    return least[_LANES].value.fold(Value.min).min(least[1].value)


@emitted(types.float64)
def _weighted_sum(
    e: Emitter, smoother: Smoother, distances: Pointer, weights: Pointer, least: Value
) -> Value:
    totals = {lanes: Variable(e.constant(0.0, F64, lanes)) for lanes in (_LANES, 1)}
    for kind in e.cases(smoother.kind, range(len(NAMES))):
        for at, lanes in e.spans(distances.shape[0], tuple(totals)):
            height = _height(kind, distances.load(at, lanes), least, smoother.bandwidth)
            totals[lanes].value = totals[lanes].value.plus_product(height, weights.load(at, lanes))
    return totals[_LANES].value.fold(Value.__add__) + totals[1].value


class _Lists(NamedTuple):
    distances: Array
    offsets: Array
    weights: Array  # One for each distance or, if they are shared, for each place in a list.
    shares_weights: bool


@Kernel
def _sum_lists(
    task: int, worker: int, smoother: Smoother, lists: _Lists, step: int, out: Array
) -> None:
    for query in task_rows(task, step, out.shape[1]):
        start = lists.offsets[query]
        distances = lists.distances[start : lists.offsets[query + 1]]
        weights = lists.weights[0 if lists.shares_weights else start :]
        out[0, query] = _least(distances)
        out[1, query] = _weighted_sum(smoother, distances, weights, out[0, query])


def log_sums(
    smoother: Smoother, distances: Array, offsets: Array | None, weights: Array, workers: int
) -> Array:
    """The logarithm of each query's weighted sum of kernels.

    Its distances are those between two `offsets`, each with a weight. Without offsets they are its
    row of a matrix, and there is a weight for each column.
    """
    shares_weights = offsets is None
    if offsets is None:
        offsets = np.arange(len(distances) + 1, dtype=np.int64) * distances.shape[1]
    count = len(offsets) - 1
    lists = _Lists(distances.ravel(), offsets, weights, shares_weights)
    step = rows_per_task(count, (distances.size / count + 10) * _SECONDS_PER_TERM, workers)
    least, sums = out = np.empty((2, count))
    _sum_lists(ceil_div(count, step), workers, smoother, lists, step, out)
    with np.errstate(divide="ignore", over="ignore"):
        return np.log(sums) + (0.0 if smoother.is_compact else smoother.log_height(least))
