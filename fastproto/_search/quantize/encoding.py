"""An encoding: how rows become codes, what a tile does with them, and how wrong that can be.

The float32 encodings are here too. docs/proofs.md proves each `Bound`.
"""

import math
from typing import NamedTuple

import numpy as np

from fastproto._data.sampling import spread_sample
from fastproto._dense.norms import ABSOLUTE, LARGEST, POWER, SQUARED, SQUARES, Norm, column_ranges
from fastproto._jit import Array
from fastproto._search.quantize import operations
from fastproto._search.quantize.bounds import Bound
from fastproto._search.quantize.operations import Operation
from fastproto._search.quantize.quantizer import Quantizer

# Twice float32's unit roundoff, which leaves room for the float64 steps. The docs call it U.
ROUNDOFF = 2.0**-23
# In code units, more than any one feature loses to underflow.
UNDERFLOW = 2.0**-60


class Encoding(NamedTuple):
    operation: Operation
    quantizer: Quantizer
    bound: Bound
    p: float
    # The columns in a code's prefix, if it has one. tiles.py says what that is. Only 8-bit codes
    # that are never shrunk can have one.
    prefix_width: int = 0

    @property
    def rest_step(self) -> int:
        """The step that holds the second bias, or 0 if codes have no prefixes."""
        return 1 + self.operation.steps(self.prefix_width) if self.prefix_width else 0

    def covers(self, error_scales: Array) -> bool:
        """Whether all these rows lay within the codes' range, and so lost only their rounding."""
        if not self.bound.integer:
            return bool(error_scales.max() < math.inf)
        rounding = 0.51 * len(self.quantizer.gain) ** (1 / self.p)
        return bool(error_scales.max() < rounding)

    def bound_for(self, error_scales: Array) -> Bound:
        """The bound against prototypes with these error scales.

        A float32 bound holds for any prototypes. An integer one must allow for their residuals.
        """
        if not self.bound.integer:
            return self.bound
        slack = self.bound.code_slack + self.bound.code_growth * float(error_scales.max())
        return self.bound._replace(code_slack=slack)


def underflow_slack(norm: Norm, scale: float) -> float:
    """What underflow can cost a distance, in code units."""
    # Squares below 1e-300 may round to equal values, which must then go by index.
    return len(norm.scale) * (UNDERFLOW + (scale * 1e-150 if norm.report == SQUARED else 0.0))


_LARGEST_POWER = 16  # Past this, too few float32 values have a float32 power.
_CENTRE_SAMPLE = 15
_OUTLYING = 2.0**12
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
    width = len(norm.scale)
    p = norm.p
    kind = screened_kind(norm)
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
        log2_error = p * operations.LOG_ERROR + operations.EXP_ERROR + (p + 1) * 2.0**-15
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


def _is_swamped(norm: Norm, bound: Bound, offsets: Array, widest: float) -> bool:
    """Whether codes that hold an outlier would lose rows with these offsets to underflow."""
    with np.errstate(over="ignore"):
        typical = float((np.sort(offsets, axis=0)[len(offsets) // 2] * norm.scale).max())
    lost = max(bound.code_slack, bound.tile_slack ** (1 / bound.q))
    return 0 < _OUTLYING * typical < widest and typical * bound.scale < _OUTLYING * lost


def _encoding(
    norm: Norm, operation: Operation, rows: Array, workers: int, may_decline: bool
) -> Encoding | None:
    low, high = column_ranges(rows, workers)
    sample = np.sort(spread_sample(rows, _CENTRE_SAMPLE), axis=0)
    centre = sample[len(sample) // 2].astype(np.float64)  # A median, so that outliers don't count.
    range_exponent, longest_exponent = _exponents(norm)
    with np.errstate(over="ignore"):
        widest = float(((high - low) * norm.scale).max())
        scale = 2.0 ** min(900, math.floor(range_exponent) - math.frexp(widest)[1])
        gain = norm.scale * scale
    bound = _bound(norm, operation.code_norm != LARGEST, scale)
    if may_decline and _is_swamped(norm, bound, np.abs(sample - centre), widest):
        return None
    if not (math.isfinite(widest + gain.max()) and max(bound.code_error, bound.tile_error) < 0.5):
        return None
    quantizer = Quantizer.for_operation(operation, centre, gain, 2.0**longest_exponent)
    return Encoding(operation, quantizer, bound, norm.p)


def float_encoding(
    norm: Norm, rows: Array, workers: int, may_decline: bool = False
) -> Encoding | None:
    """Codes for the tiles that cover these rows, or None where they would bound nothing.

    If it `may_decline`, it also gives None for codes that an outlier would make useless.
    """
    return _encoding(norm, tile_operation(norm), rows, workers, may_decline)


def difference_encoding(
    norm: Norm, rows: Array, workers: int, may_decline: bool
) -> Encoding | None:
    """Float32 codes with no bias, for an engine that takes the differences itself."""
    return _encoding(norm, operations.FLOAT_LARGEST, rows, workers, may_decline)
