"""Arm's 8-bit dot product. `make test-arm` runs this under QEMU, with the search tests."""

import platform

import numba
import numpy as np
import pytest

from fastproto._jit.target import FEATURES, TARGET, Target
from fastproto._search.quantize.tiles import Tile, sweep


def test_only_arm_with_dot_products_has_signed_ones():
    assert Target.of("aarch64", ["neon", "dotprod"]) == Target(128, 32, False, False, True, True)
    assert Target.of("aarch64", ["neon"]) == Target(128, 32, False, False, False, False)
    assert not Target.of("x86_64", ["avx2", "avxvnni", "dotprod"]).int8_dots_are_signed


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs Arm")
def test_the_8_bit_tile_compiles_to_sdot():
    assert TARGET.has_int8_dots == ("dotprod" in FEATURES)
    panels = np.zeros((1, 1, 1), np.int32)
    kinds = tuple(map(numba.typeof, (Tile(0, False, 0, 0.0, False), panels, panels[0, 0], 0)))
    caller = numba.njit(lambda tile, p, hits, n: sweep(tile, p[0], p, n, 9, n > 0, hits))
    caller.compile(kinds)
    assert (caller.inspect_asm(kinds).count("\tsdot") >= 24) == TARGET.has_int8_dots
