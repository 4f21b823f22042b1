"""From a tile's low-precision value to a proven range for the distance, and back.

For a pair at scaled distance t, whose codes are c apart and whose tile value is v:

    |c - t|   <= code_error * t   + code_slack
    |v - c^q| <= tile_error * c^q + tile_slack

The slacks depend on the query alone, through its *error scale*. docs/proofs.md derives all
four numbers for each screen.

Tiles compare int32 keys: an integer tile's sum, or the bits of a float32 sum, which order as
the non-negative floats do. A furthest search inverts the bits, so that lower is always better.
"""

import math
from typing import NamedTuple

import numpy as np

from fastproto._jit.compiling import BoolField, FloatField, inline
from fastproto._jit.ir import F32, F64, I32, Value

# The thresholds that every key passes, and that none does.
ACCEPT_ALL, REJECT_ALL = np.iinfo(np.int32).max, np.iinfo(np.int32).min
# Covers the float64 rounding of the formulas below.
_MARGIN = 2.0**-40


class Bound(NamedTuple):
    scale: FloatField  # code units in one unit of distance
    q: FloatField
    unit: FloatField  # v over the tile's sum
    integer: BoolField  # whether keys are integer sums
    code_error: FloatField
    tile_error: FloatField
    code_slack: FloatField = 0.0  # plus code_growth * the query's error scale
    code_growth: FloatField = 0.0
    tile_slack: FloatField = 0.0  # plus tile_growth * the query's error scale ** q
    tile_growth: FloatField = 0.0

    def widened(self, margin: float) -> "Bound":
        """The bound where the rows that were encoded may be this much off the true distance."""
        return self._replace(code_slack=self.code_slack + 2 * self.scale * margin)


@inline
def _raised(base: float, q: float) -> float:
    return base * base if q == 2.0 else base if q == 1.0 else base**q


@inline
def _slacks(bound: Bound, error_scale: float) -> tuple[float, float]:
    code_slack = bound.code_slack + bound.code_growth * error_scale
    return code_slack, bound.tile_slack + bound.tile_growth * _raised(error_scale, bound.q)


@inline
def worst_key(bound: Bound, error_scale: float, sign: float, length: float) -> int:
    """The worst key that a pair at this scaled distance, or a better one, can have."""
    if not (error_scale < math.inf and length < math.inf):
        return ACCEPT_ALL
    code_slack, tile_slack = _slacks(bound, error_scale)
    between_codes = max(0.0, (1.0 + sign * bound.code_error) * length + sign * code_slack)
    value = (1.0 + sign * bound.tile_error) * _raised(between_codes, bound.q) + sign * tile_slack
    total = value * (1.0 + sign * _MARGIN) / bound.unit
    if bound.integer:
        key = int(min(max(total, 0.0), ACCEPT_ALL - 1.0))
    elif sign > 0.0 and total > 3e38:  # The sum may have overflowed.
        return ACCEPT_ALL
    else:
        key = int(np.float32(min(max(total, 0.0), 3e38)).view(np.int32))
    # One more step outwards covers the rounding to a key.
    if sign > 0.0:
        return key + 1
    return ACCEPT_ALL if key <= 1 else ~(key - 1)


@inline
def worst_length(bound: Bound, error_scale: float, sign: float, key: int) -> float:
    """The worst scaled distance that a pair with this key, or a better one, can have."""
    bits = np.int32(max(0, key if sign > 0.0 else ~key))
    total = np.float64(bits) if bound.integer else np.float64(np.int32(bits).view(np.float32))
    code_slack, tile_slack = _slacks(bound, error_scale)
    # Reciprocals, which do not depend on the key, keep two divisions out of a long chain.
    tile_factor = 1.0 / (1.0 - sign * bound.tile_error)
    code_factor = 1.0 / (1.0 - sign * bound.code_error)
    power = max(0.0, bound.unit * total + sign * tile_slack) * tile_factor
    between_codes = math.sqrt(power) if bound.q == 2.0 else _raised(power, 1.0 / bound.q)
    return max(0.0, between_codes + sign * code_slack) * code_factor


def thresholds_after(bound: Bound, error_scales: Value, sign: Value, keys: Value) -> Value:
    """Emit `worst_key` of `worst_length` for a vector of keys, where q is 2.

    ACCEPT_ALL stays ACCEPT_ALL.
    """
    flip = (sign < 0.0).to(I32)
    bits = (keys ^ flip).max(0)
    total = bound.integer.choose(bits.to(F64), bits.view(F32).to(F64))
    code_slack = (error_scales * bound.code_growth + bound.code_slack) * sign
    tile_slack = (error_scales * error_scales * bound.tile_growth + bound.tile_slack) * sign
    code_error = bound.code_error * sign
    tile_error = bound.tile_error * sign
    one = sign.like(1.0)

    power = (total * bound.unit + tile_slack).max(0.0) * (one / (one - tile_error))
    length = (power.sqrt() + code_slack).max(0.0) * (one / (one - code_error))
    between_codes = (length * (one + code_error) + code_slack).max(0.0)
    value = between_codes * between_codes * (one + tile_error) + tile_slack
    total = (value * ((one + sign * _MARGIN) / bound.unit)).max(0.0)

    as_integer, as_float = total.min(ACCEPT_ALL - 1.0).to(I32), total.min(3e38).to(F32).view(I32)
    bits = bound.integer.choose(as_integer, as_float)
    is_open = keys.equals(ACCEPT_ALL) | (sign > 0.0).choose(total > 3e38, bits <= 1)
    return is_open.choose(keys.like(ACCEPT_ALL), (bits ^ flip) + 1)
