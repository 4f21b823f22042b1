"""Screens: how rows become codes, and how far a tile's value can be from the truth.

docs/architecture.md proves each `Bound` made here.
"""

import math
from typing import NamedTuple

import numpy as np

from fastproto._engines.table import column_ranges
from fastproto._jit.memory import Array
from fastproto._kernels import operations as ops
from fastproto._kernels.bounds import Bound
from fastproto._kernels.codes import Coding
from fastproto._kernels.exact import ABSOLUTE, LARGEST, POWER, SQUARED, SQUARES, Norm

_U = 2.0**-23  # Twice float32's unit roundoff, which leaves room for the float64 steps.
ROUNDING = 2 * _U
_UNDERFLOW = 2.0**-60  # In code units, more than any one feature loses to underflow.
_LARGEST_POWER = 16  # Past this, too few float32 values have a float32 power.


class Design(NamedTuple):
    name: str
    coding: Coding
    bound: Bound
    p: float

    def holds(self, sizes: Array) -> bool:
        """Whether every row lies within the codes' range, so that it lost only its rounding."""
        rounding = len(self.coding.gain) ** (1 / self.p) * 0.51 if self.bound.integer else math.inf
        return bool(sizes.max() < rounding)

    def given(self, sizes: Array) -> "Design":
        """With room for the prototypes' residuals, which is what integer codes' sizes are."""
        if not self.bound.integer:
            return self
        slack = self.bound.code_slack + self.bound.code_growth * float(sizes.max())
        return self._replace(bound=self.bound._replace(code_slack=slack))


def spread_indices(total: int, count: int, passed: int = 0) -> Array:
    """Up to `count` rows from all over, always the same ones, after `passed` of the sequence."""
    if total <= count:
        return np.arange(total)
    # Golden-ratio steps do not fall in with data that repeats with a period.
    return np.unique(
        (np.arange(passed, passed + count) * 0.6180339887498949 % 1 * total).astype(np.intp)
    )


def spread_sample(rows: Array, count: int) -> Array:
    return rows[spread_indices(len(rows), count)]


def underflow_slack(norm: Norm, scale: float) -> float:
    # Squares below 1e-300 may round to equal values, which must then go by index.
    return len(norm.scale) * (_UNDERFLOW + (scale * 1e-150 if norm.report == SQUARED else 0.0))


def _float_bound(norm: Norm, operation: int, scale: float) -> Bound:
    width, p = len(norm.scale), norm.p
    summing = math.expm1((width + 20) * _U / 2)
    bound = Bound(scale, 1.0, 1.0, False, 2 * _U, summing, underflow_slack(norm, scale), 3 * _U)
    bound = bound._replace(tile_slack=width * 2.0**-119)
    if operation in (ops.PRODUCTS, ops.MAXIMA):
        return bound._replace(q=p, unit=2.0, tile_error=6 * summing, tile_growth=6 * summing)
    if operation == LARGEST:
        return bound._replace(code_error=2 * _U + 1 - width ** (-1 / p), tile_error=_U)
    if operation == POWER:
        rough = p * ops.LOG_ERROR + ops.EXP_ERROR + (p + 1) * 2.0**-15
        error = 2**rough * (1 + summing) - 1
        bound = bound._replace(tile_error=error, tile_slack=width * (2.0**-119 + 2 ** (-125 * p)))
    if p >= 1:
        return bound._replace(q=p, code_growth=3 * _U * width ** (1 / p))
    # No triangle inequality holds, but each term of the sum has one.
    return bound._replace(
        q=p,
        code_growth=0.0,
        tile_error=bound.tile_error + 2 * _U**p,
        tile_slack=bound.tile_slack + 2 * width * _UNDERFLOW**p,
        tile_growth=2 * width * (3 * _U) ** p,
    )


def difference_operation(norm: Norm) -> int:
    return LARGEST if norm.p > _LARGEST_POWER else norm.kind


def scan_operation(norm: Norm) -> int:
    operation = difference_operation(norm)
    return {SQUARES: ops.PRODUCTS, ABSOLUTE: ops.MAXIMA}.get(operation, operation)


def float_design(norm: Norm, rows: Array, operation: int, workers: int) -> Design | None:
    """Float32 codes, or None where they would bound nothing."""
    low, high, _ = column_ranges(rows, workers)
    sample = np.sort(spread_sample(rows, 15), axis=0)
    centre = sample[len(sample) // 2].astype(np.float64)  # A median, so that outliers don't count.
    top, limit = (
        (40, 60) if operation != POWER else (min(40, 64 / norm.p), min(60, 99 / norm.p - 1))
    )
    with np.errstate(over="ignore"):
        peak = float(((high - low) * norm.scale).max())
        scale = 2.0 ** min(900, math.floor(top) - math.frexp(peak)[1])
        gain = norm.scale * scale
    bound = _float_bound(norm, operation, scale)
    if not (math.isfinite(peak + gain.max()) and max(bound.code_error, bound.tile_error) < 0.5):
        return None
    return Design("float32", Coding(operation, centre, gain, 2.0**limit), bound, norm.p)
