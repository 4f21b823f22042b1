"""Elementary functions as vector code. LLVM would call the C library for each lane instead."""

import math
from collections.abc import Sequence

from fastproto._jit.ir import F64, I64, Value

LEAST_EXPONENT = -708.0  # exp of anything less is not a normal float64.
LOG_ROUNDING = -37.0  # exp of this is below 2^-53, so adding it to 1 changes nothing.
_ROUNDER = 1.5 * 2.0**52  # Adding it rounds to a whole number, and leaves that in the low bits.
_LOG2_HIGH = 0.6931471803691238  # log 2, cut short so that its whole multiples are exact.
_LOG2_LOW = 1.9082149292705877e-10
_EXP = [1 / math.factorial(power) for power in range(13)]
_SINE = [(-1) ** at / math.factorial(2 * at + 1) for at in range(11)]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.like(coefficient).plus_product(total, x)
    return total


def exp(x: Value) -> Value:
    """To about 2^-52, for x <= 0. It is 0 below LEAST_EXPONENT, and for NaN."""
    rounded = x.like(_ROUNDER).plus_product(x, 1 / math.log(2))
    twos = rounded - _ROUNDER
    rest = x.plus_product(twos, -_LOG2_HIGH).plus_product(twos, -_LOG2_LOW)
    result = (_polynomial(rest, _EXP).view(I64) + (rounded.view(I64) << 52)).view(F64)
    return (x > LEAST_EXPONENT).choose(result, 0.0)


def sine(x: Value) -> Value:
    """To about 2^-52, for x from 0 to pi / 2."""
    return x * _polynomial(x * x, _SINE)
