"""The table of operations: what a tile does with a query's code and a vector of prototypes' codes.

Two identities save instructions over taking differences:

    |x - z|^2 / 2   = x.x / 2 + z.z / 2 - x.z
    sum |x - z| / 2 = sum max(x, z) - sum x / 2 - sum z / 2

The terms that belong to one row alone are its *bias*, and are worked out when it is encoded.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastproto._dense.norms import ABSOLUTE, LARGEST, POWER, SQUARES, accumulate
from fastproto._jit.ir import F32, I16, I32, Type, Value
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import TARGET, Target
from fastproto._search.quantize import dots, matrix

# `rough_power` gives |x| ** p to about three digits. Read as an integer, a float32's bits are close
# to its log2, scaled by 2^23. A cubic corrects that, once for log2 and once for exp2. These are
# each cubic's coefficients, and the error, in log2, that it stays within for every mantissa.
LOG_TERMS, LOG_ERROR = (0.42286, -0.15922), 0.0009
EXP_TERMS, EXP_ERROR = (0.30457, 0.07827), 0.0003
_LEAST_EXPONENT = -120.0
_BITS_OF_ONE = 127 << 23
_MANTISSA = (1 << 23) - 1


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


LARGEST_WHOLE_POWER = 7


class Operation(NamedTuple):
    opcode: int  # Tells it from the others.
    # step(total, x, z, p) gives the new total. x and z have its type, whatever their bits hold.
    step: Callable[[Value, Value, Value, Value], Value]
    sum_type: Type
    cell_bits: int  # of one cell of a code; 32 is float32, and the others are integers
    code_norm: int  # The kind of norm that a code is measured in. LARGEST has no bias.
    # The time for one step and 32 bits' worth of lanes, as a multiple of a float32 multiply-add.
    cost: Callable[[Target], float]
    # Some steps have so many instructions that the loop's own are worth halving.
    unrolls: bool = False
    # Whether matrix.py takes its steps, a block at a time.
    is_matrix: bool = False

    @property
    def is_integer(self) -> bool:
        return self.sum_type is not F32

    @property
    def is_narrow(self) -> bool:
        """Whether the operation sums in 16 bits, and so has twice the lanes."""
        return self.sum_type is I16

    def steps(self, width: int) -> int:
        """The steps for rows of this width."""
        steps = ceil_div(width * self.cell_bits, 16 if self.is_narrow else 32)
        return round_up(steps, matrix.BLOCK_STEPS) if self.is_matrix else steps

    def tile_height(self, target: Target = TARGET) -> int:
        """The queries in a row panel."""
        return target.tile_rows * (2 if self.is_matrix else 1)

    def panel_vectors(self, target: Target = TARGET) -> int:
        """A narrow panel has only two, so that a bit for each of its lanes fits 64 bits."""
        return 2 if self.is_narrow else target.tile_vectors

    def panel_lanes(self, target: Target = TARGET) -> int:
        """The prototypes in a panel."""
        return self.panel_vectors(target) * target.lanes * (2 if self.is_narrow else 1)


def add_difference(kind: int, total: Value, difference: Value, p: Value) -> Value:
    """Emit one feature's contribution to a float32 norm of this kind."""
    if kind == POWER:
        return total + rough_power(difference, p)
    return accumulate(kind, total, difference)


def _add_whole_power(total: Value, difference: Value, p: Value) -> Value:
    """Add |difference| ** p for a small whole p, with a factor for each of p's bits."""

    def if_bit(place: int, factor: Value) -> Value:
        """The factor, or 1. LLVM would turn a choice between them into a branch."""
        bit = (p.to(I32) >> place & 1).to(F32)
        return factor.like(bit.like(1.0) - bit).plus_product(factor, bit)

    square = difference * difference
    twice = if_bit(2, square)
    return total.plus_product(if_bit(0, abs(difference)) * if_bit(1, square), twice * twice)


FLOAT_PRODUCTS = Operation(
    opcode=0,
    step=lambda total, x, z, p: total.plus_product(x, z),
    sum_type=F32,
    cell_bits=32,
    code_norm=SQUARES,
    cost=lambda target: 1.0,
)
FLOAT_MAXIMA = Operation(
    opcode=1,
    step=lambda total, x, z, p: total + z.max(x),
    sum_type=F32,
    cell_bits=32,
    code_norm=ABSOLUTE,
    cost=lambda target: 1.6,
)
FLOAT_LARGEST = Operation(
    opcode=2,
    step=lambda total, x, z, p: add_difference(LARGEST, total, z - x, p),
    sum_type=F32,
    cell_bits=32,
    code_norm=LARGEST,
    cost=lambda target: 2.0,
)
FLOAT_POWERS = Operation(
    opcode=3,
    step=lambda total, x, z, p: add_difference(POWER, total, z - x, p),
    sum_type=F32,
    cell_bits=32,
    code_norm=LARGEST,
    cost=lambda target: 14.0,
)
FLOAT_WHOLE_POWERS = Operation(
    opcode=9,
    step=lambda total, x, z, p: _add_whole_power(total, z - x, p),
    sum_type=F32,
    cell_bits=32,
    code_norm=LARGEST,
    cost=lambda target: 8.0,
)
INT16_PRODUCTS = Operation(
    opcode=4,
    step=lambda total, x, z, p: dots.add_int16_dots(total, x, z),
    sum_type=I32,
    cell_bits=16,
    code_norm=SQUARES,
    cost=lambda target: 1.25 if target.has_int16_dots else 3.0,
    unrolls=True,
)
INT8_PRODUCTS = Operation(
    opcode=5,
    step=lambda total, x, z, p: dots.add_int8_dots(total, x, z),
    sum_type=I32,
    cell_bits=8,
    code_norm=SQUARES,
    cost=lambda target: 1.0 if target.has_int8_dots else 40.0,
)
MATRIX_PRODUCTS = INT8_PRODUCTS._replace(
    opcode=10, cost=lambda target: 0.38 if target.has_matrix_unit else 40.0, is_matrix=True
)
NARROW_PRODUCTS = Operation(
    opcode=6,
    step=lambda total, x, z, p: dots.add_narrow_dots(total, x, z),
    sum_type=I16,
    cell_bits=8,
    code_norm=SQUARES,
    cost=lambda target: 0.65 if target.has_narrow_dots else 2.0,
    unrolls=True,
)
NARROW_MAXIMA = Operation(
    opcode=7,
    step=lambda total, x, z, p: total + z.max(x),
    sum_type=I16,
    cell_bits=16,
    code_norm=ABSOLUTE,
    cost=lambda target: 0.6,
)
NARROW_LARGEST = Operation(
    opcode=8,
    step=lambda total, x, z, p: total.max(abs(z - x)),
    sum_type=I16,
    cell_bits=16,
    code_norm=LARGEST,
    cost=lambda target: 0.9,
)

OPERATIONS = (
    *(FLOAT_PRODUCTS, FLOAT_MAXIMA, FLOAT_LARGEST, FLOAT_POWERS, FLOAT_WHOLE_POWERS),
    *(INT16_PRODUCTS, INT8_PRODUCTS, MATRIX_PRODUCTS),
    *(NARROW_PRODUCTS, NARROW_MAXIMA, NARROW_LARGEST),
)
