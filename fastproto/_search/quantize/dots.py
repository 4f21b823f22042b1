"""Integer dot products of neighbouring lanes.

Each is one instruction where the processor has it, and the same sums in portable vector code where
it does not.
"""

from functools import reduce

from numba import types

from fastproto._jit import ir
from fastproto._jit.ir import Emitter, Pointer, Type, Value, Variable
from fastproto._jit.target import LANES, TARGET, VECTOR_BITS

_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_PMADDUBSW = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


def _portable_dots(x: Value, z: Value, result: Type, products_per_lane: int) -> Value:
    products = x.to(result, unsigned=x.element == ir.I8) * z.to(result)
    terms = (
        products.pick(range(at, x.lanes, products_per_lane)) for at in range(products_per_lane)
    )
    return reduce(Value.__add__, terms)


def add_int16_dots(total: Value, x: Value, z: Value) -> Value:
    """Add two int16 * int16 products to each int32 lane."""
    x, z = x.view(ir.I16), z.view(ir.I16)
    if TARGET.has_int16_dots and TARGET.has_int8_dots:
        # VNNI has one instruction for it. On Intel, LLVM splits that in two to shorten each sum's
        # chain, which halves the rate of a tile that has many sums.
        if VECTOR_BITS == 512:
            return total.assembly("vpdpwssd $3, $2, $0", "=v,0,v,v", x, z)
        return total.assembly("{vex} vpdpwssd $3, $2, $0", "=x,0,x,x", x, z)
    if TARGET.has_int16_dots:
        return total + ir.call(f"llvm.x86.{_PMADDWD[VECTOR_BITS]}", total.raw.type, x, z)
    return total + _portable_dots(x, z, ir.I32, 2)


def add_int8_dots(total: Value, x: Value, z: Value) -> Value:
    """Add four 8-bit products to each int32 lane. `x` is unsigned, unless the target says not."""
    if TARGET.int8_dots_are_signed:
        return total.call("llvm.aarch64.neon.sdot.v4i32.v16i8", x.view(ir.I8), z.view(ir.I8))
    if TARGET.has_int8_dots:
        # LLVM 22 wants byte operands, and upgrades this older form as it parses.
        return total.call(f"llvm.x86.avx512.vpdpbusd.{VECTOR_BITS}", x.view(ir.I32), z.view(ir.I32))
    return total + _portable_dots(x.view(ir.I8), z.view(ir.I8), ir.I32, 4)


def add_narrow_dots(total: Value, x: Value, z: Value) -> Value:
    """Add two uint8 * int8 products to each int16 lane. The sum of the two must fit int16."""
    x, z = x.view(ir.I8), z.view(ir.I8)
    if TARGET.has_narrow_dots:
        return total + ir.call(f"llvm.x86.{_PMADDUBSW[VECTOR_BITS]}", total.raw.type, x, z)
    return total + _portable_dots(x, z, ir.I16, 2)


@ir.emitted(types.int64)
def byte_squares(e: Emitter, xs: Pointer, i: Value, zs: Pointer, j: Value) -> Value:
    """The squared distance between two rows that `pack_bytes` made."""
    x, z = xs.row(i).view(ir.I8), zs.row(j).view(ir.I8)
    totals = [Variable(e.constant(0, ir.I32, LANES)) for _ in range(2)]

    def gaps_at(start: Value | int) -> Value:
        a, b = x.load(start, 4 * LANES), z.load(start, 4 * LANES)
        return a.overloaded("llvm.umax", b) - a.overloaded("llvm.umin", b)

    def add_squares(gaps: Value) -> None:
        if TARGET.int8_dots_are_signed:  # It has an unsigned twin.
            totals[0].value = totals[0].value.call("llvm.aarch64.neon.udot.v4i32.v16i8", gaps, gaps)
            return
        pairs = gaps.view(ir.I16)
        for total, half in zip(totals, (pairs & 255, pairs >> 8 & 255), strict=True):
            total.value = add_int16_dots(total.value, half, half)

    is_cell = (e.lane_numbers(LANES) > 0).to(ir.I32).view(ir.I8)  # The first word is the bias.
    add_squares(gaps_at(0) & is_cell)
    for start in e.loop(4 * LANES, xs.shape[1] * 4, 4 * LANES):
        add_squares(gaps_at(start))
    return (totals[0].value + totals[1].value).fold(Value.__add__).to(ir.I64)
