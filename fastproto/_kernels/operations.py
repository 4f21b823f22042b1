"""What a screen's tile does with one word of a query's code and a vector of prototypes' words."""

from fastproto._jit.ir import F32, I16, I32, Value
from fastproto._kernels.dots import add_byte_dots, add_narrow_dots, add_short_dots
from fastproto._kernels.exact import LARGEST, POWER, accumulate

# Beside exact.py's kinds, which act on the differences of float32 codes. PRODUCTS give
# |x - z|^2 / 2 and MAXIMA give sum |x - z| / 2, each in fewer instructions than differences need.
PRODUCTS, MAXIMA = 4, 5
SHORT_PRODUCTS, BYTE_PRODUCTS = 6, 7  # int16 and 8-bit codes, summed in 32 bits
NARROW_PRODUCTS, NARROW_MAXIMA, NARROW_LARGEST = 8, 9, 10  # summed in 16 bits, twice the lanes
FLOAT_OPERATIONS = (PRODUCTS, MAXIMA, LARGEST, POWER)
WIDE_OPERATIONS = (*FLOAT_OPERATIONS, SHORT_PRODUCTS, BYTE_PRODUCTS)
NARROW_OPERATIONS = (NARROW_PRODUCTS, NARROW_MAXIMA, NARROW_LARGEST)

# Cubic corrections to the straight lines that float32's bits draw for log2 and exp2, and the
# errors, in log2, that they stay within for every mantissa.
LOG_TERMS, LOG_ERROR = (0.42286, -0.15922), 0.0009
EXP_TERMS, EXP_ERROR = (0.30457, 0.07827), 0.0003
LEAST_EXPONENT = -120.0
_ONE_BITS, _MANTISSA = 127 << 23, (1 << 23) - 1


def _bow(bits: Value, terms: tuple[float, float]) -> Value:
    """f (1 - f) (a + b f) in units of 2^-23, for the fraction f in these bits."""
    fraction = (bits & _MANTISSA).to(F32) * 2.0**-23
    slope = fraction.like(terms[0] * 2.0**23).plus_product(fraction, terms[1] * 2.0**23)
    return (fraction - fraction * fraction) * slope


def _rough_power(difference: Value, p: Value) -> Value:
    bits = abs(difference).view(I32)
    logarithm = (bits - _ONE_BITS).to(F32) + _bow(bits, LOG_TERMS)
    bits = (logarithm * p.to(F32)).max(LEAST_EXPONENT * 2.0**23).to(I32) + _ONE_BITS
    return (bits - _bow(bits, EXP_TERMS).to(I32)).view(F32)


def add_difference(kind: int, total: Value, difference: Value, p: Value) -> Value:
    """Emit one feature's contribution to a float32 sum of one of exact.py's kinds."""
    if kind == POWER:
        return total + _rough_power(difference, p)
    return accumulate(kind, total, difference)


def step(operation: int, total: Value, x: Value, z: Value, p: Value) -> Value:
    """`x` and `z` have the type of `total`, whatever their bits hold."""
    if operation == PRODUCTS:
        return total.plus_product(x, z)
    if operation in (MAXIMA, NARROW_MAXIMA):
        return total + z.max(x)
    if operation == NARROW_LARGEST:
        return total.max(abs(z - x))
    dots = {
        SHORT_PRODUCTS: add_short_dots,
        BYTE_PRODUCTS: add_byte_dots,
        NARROW_PRODUCTS: add_narrow_dots,
    }
    if operation in dots:
        return dots[operation](total, x, z)
    return add_difference(operation, total, z - x, p)


def sum_type(operation: int) -> object:
    return F32 if operation in FLOAT_OPERATIONS else I16 if operation in NARROW_OPERATIONS else I32
