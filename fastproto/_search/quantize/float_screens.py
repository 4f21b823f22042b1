"""Screens on float32 codes. docs/architecture.md proves each `Bound` made here."""

import math

import numpy as np

from fastproto._data.sampling import spread_sample
from fastproto._dense.norms import ABSOLUTE, LARGEST, POWER, SQUARES, Norm
from fastproto._dense.ranges import column_ranges
from fastproto._jit.memory import Array
from fastproto._search.quantize import operations, rough_power
from fastproto._search.quantize.bounds import Bound
from fastproto._search.quantize.operations import Operation
from fastproto._search.quantize.quantizer import Quantizer
from fastproto._search.quantize.screens import ROUNDOFF, UNDERFLOW, Screen, underflow_slack

_LARGEST_POWER = 16  # Past this, too few float32 values have a float32 power.
_CENTRE_SAMPLE = 15
_TILE_OPERATIONS = {
    SQUARES: operations.FLOAT_PRODUCTS,
    ABSOLUTE: operations.FLOAT_MAXIMA,
    LARGEST: operations.FLOAT_LARGEST,
    POWER: operations.FLOAT_POWERS,
}


def screened_kind(norm: Norm) -> int:
    """The kind of norm that float32 sums take. For a large p, the maximum stands in."""
    return LARGEST if norm.p > _LARGEST_POWER else norm.kind


def tile_operation(norm: Norm) -> Operation:
    if norm.kind == POWER and norm.p.is_integer() and norm.p <= operations.LARGEST_WHOLE_POWER:
        return operations.FLOAT_WHOLE_POWERS  # It is well within the rough power's bound.
    return _TILE_OPERATIONS[screened_kind(norm)]


def _bound(norm: Norm, has_bias: bool, scale: float) -> Bound:
    width, p, kind = len(norm.scale), norm.p, screened_kind(norm)
    summing_error = math.expm1((width + 20) * ROUNDOFF / 2)
    bound = Bound(
        scale=scale,
        q=1.0,
        unit=1.0,
        integer=False,
        code_error=2 * ROUNDOFF,
        tile_error=summing_error,
        code_slack=underflow_slack(norm, scale),
        code_growth=3 * ROUNDOFF,
        tile_slack=width * 2.0**-119,
    )
    if has_bias:  # Large terms cancel, so the error grows with the query's code.
        error = 6 * summing_error
        return bound._replace(q=p, unit=2.0, tile_error=error, tile_growth=error)
    if kind == LARGEST:
        return bound._replace(code_error=2 * ROUNDOFF + 1 - width ** (-1 / p), tile_error=ROUNDOFF)
    if kind == POWER:
        log2_error = p * rough_power.LOG_ERROR + rough_power.EXP_ERROR + (p + 1) * 2.0**-15
        bound = bound._replace(
            tile_error=2**log2_error * (1 + summing_error) - 1,
            tile_slack=width * (2.0**-119 + 2 ** (-125 * p)),
        )
    if p >= 1:  # The error scale is the code's largest cell, so this many times it bounds its norm.
        return bound._replace(q=p, code_growth=3 * ROUNDOFF * width ** (1 / p))
    # No triangle inequality holds for the whole, but each term of the sum has one.
    return bound._replace(
        q=p,
        code_growth=0.0,
        tile_error=bound.tile_error + 2 * ROUNDOFF**p,
        tile_slack=bound.tile_slack + 2 * width * UNDERFLOW**p,
        tile_growth=2 * width * (3 * ROUNDOFF) ** p,
    )


def _exponents(norm: Norm) -> tuple[float, float]:
    """log2 of the prototypes' widest range in code units, and of the longest code allowed."""
    if screened_kind(norm) == POWER:
        return min(40, 64 / norm.p), min(60, 99 / norm.p - 1)
    # The tree sums squared differences, and limits only a code's largest cell.
    return 40, min(60, 62 - math.log2(len(norm.scale)) / 2)


def _screen(norm: Norm, operation: Operation, rows: Array, workers: int) -> Screen | None:
    low, high = column_ranges(rows, workers)
    sample = np.sort(spread_sample(rows, _CENTRE_SAMPLE), axis=0)
    centre = sample[len(sample) // 2].astype(np.float64)  # A median, so that outliers don't count.
    range_exponent, longest_exponent = _exponents(norm)
    with np.errstate(over="ignore"):
        widest = float(((high - low) * norm.scale).max())
        scale = 2.0 ** min(900, math.floor(range_exponent) - math.frexp(widest)[1])
        gain = norm.scale * scale
    bound = _bound(norm, operation.code_norm != LARGEST, scale)
    if not (math.isfinite(widest + gain.max()) and max(bound.code_error, bound.tile_error) < 0.5):
        return None
    quantizer = Quantizer.for_operation(operation, centre, gain, 2.0**longest_exponent)
    return Screen(operation, quantizer, bound, norm.p)


def float_screen(norm: Norm, rows: Array, workers: int) -> Screen | None:
    """Codes for the tiles that cover these rows, or None where they would bound nothing."""
    return _screen(norm, tile_operation(norm), rows, workers)


def difference_screen(norm: Norm, rows: Array, workers: int) -> Screen | None:
    """The same with no bias, for an engine that takes `screened_kind` of the differences itself."""
    return _screen(norm, operations.FLOAT_LARGEST, rows, workers)
