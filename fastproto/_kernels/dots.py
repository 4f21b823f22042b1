"""Integer dot products of neighbouring lanes: one instruction where the processor has it, and the
same sums in portable vector code where it does not."""

from functools import reduce

from numba import types

from fastproto._jit.ir import (
    I8,
    I16,
    I32,
    Emitter,
    Pointer,
    Type,
    Value,
    Variable,
    call,
    emitted,
)
from fastproto._jit.target import LANES, TARGET, VECTOR_BITS

HAS_SHORT_DOTS = TARGET.has_int16_dots
HAS_NARROW_DOTS = TARGET.has_narrow_dots
HAS_BYTE_DOTS = TARGET.has_int8_dots

_SHORT_DOTS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_NARROW_DOTS = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


def _portable(x: Value, z: Value, result: Type, group: int) -> Value:
    products = x.to(result, unsigned=x.element == I8) * z.to(result)
    return reduce(Value.__add__, (products.pick(range(at, x.lanes, group)) for at in range(group)))


def add_short_dots(total: Value, x: Value, z: Value) -> Value:
    """int32 lanes, plus two int16 products each."""
    x, z = x.view(I16), z.view(I16)
    if HAS_SHORT_DOTS:
        return total + call(f"llvm.x86.{_SHORT_DOTS[VECTOR_BITS]}", total.raw.type, x, z)
    return total + _portable(x, z, I32, 2)


def add_byte_dots(total: Value, x: Value, z: Value) -> Value:
    """int32 lanes, plus four uint8 * int8 products each."""
    if HAS_BYTE_DOTS:  # LLVM 22 wants byte operands, and upgrades this older form as it parses.
        return total.call(f"llvm.x86.avx512.vpdpbusd.{VECTOR_BITS}", x.view(I32), z.view(I32))
    return total + _portable(x.view(I8), z.view(I8), I32, 4)


def add_narrow_dots(total: Value, x: Value, z: Value) -> Value:
    """int16 lanes, plus two uint8 * int8 products each, whose sum must fit int16."""
    x, z = x.view(I8), z.view(I8)
    if HAS_NARROW_DOTS:
        return total + call(f"llvm.x86.{_NARROW_DOTS[VECTOR_BITS]}", total.raw.type, x, z)
    return total + _portable(x, z, I16, 2)


@emitted(types.int64)
def byte_squares(e: Emitter, xs: Pointer, i: Value, zs: Pointer, j: Value) -> Value:
    """The squared distance between two packed rows of bytes, padded to LANES words."""
    x, z = (xs.row(i) + 1).view(I8), (zs.row(j) + 1).view(I8)
    totals = [Variable(e.constant(0, I32, LANES)) for _ in range(2)]
    for start in e.loop(0, (xs.shape[1] - 1) * 4, 4 * LANES):
        a, b = (row.load(start, 4 * LANES) ^ -128 for row in (x, z))
        gaps = (a.max(b) - a.min(b)).view(I16)
        for total, half in zip(totals, (gaps & 255, gaps >> 8 & 255), strict=True):
            total.value = add_short_dots(total.value, half, half)
    return (totals[0].value + totals[1].value).fold(Value.__add__).to(i.element)
