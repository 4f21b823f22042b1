"""|x| ** p in float32, to about three digits, for the screens of a general Minkowski metric.

Read as an integer, a float32's bits are close to its log2, scaled by 2^23: exact at powers of two,
and a straight line between them. A cubic corrects that line, once for log2 and once for exp2.
"""

from fastproto._jit.ir import F32, I32, Value

# Each cubic's coefficients, and the error, in log2, that it stays within for every mantissa.
LOG_TERMS, LOG_ERROR = (0.42286, -0.15922), 0.0009
EXP_TERMS, EXP_ERROR = (0.30457, 0.07827), 0.0003
_LEAST_EXPONENT = -120.0
_BITS_OF_ONE, _MANTISSA = 127 << 23, (1 << 23) - 1


def _correction(bits: Value, terms: tuple[float, float]) -> Value:
    """f (1 - f) (a + b f) in units of 2^-23, where f is the mantissa as a fraction."""
    fraction = (bits & _MANTISSA).to(F32) * 2.0**-23
    slope = fraction.like(terms[0] * 2.0**23).plus_product(fraction, terms[1] * 2.0**23)
    return (fraction - fraction * fraction) * slope


def rough_power(x: Value, p: Value) -> Value:
    bits = abs(x).view(I32)
    logarithm = (bits - _BITS_OF_ONE).to(F32) + _correction(bits, LOG_TERMS)
    bits = (logarithm * p.to(F32)).max(_LEAST_EXPONENT * 2.0**23).to(I32) + _BITS_OF_ONE
    return (bits - _correction(bits, EXP_TERMS).to(I32)).view(F32)
