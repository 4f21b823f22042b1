"""Arm's 8-bit dot product. `make test-arm` runs this under QEMU, with the search tests."""

import platform

import pytest
from support import tile_assembly

from fastproto._jit.target import FEATURES, TARGET, Target


def test_only_arm_with_dot_products_has_signed_ones():
    assert Target.of("aarch64", ["neon", "dotprod"]) == Target(128, 32, False, False, True, True)
    assert Target.of("aarch64", ["neon"]) == Target(128, 32, False, False, False, False)
    assert not Target.of("x86_64", ["avx2", "avxvnni", "dotprod"]).int8_dots_are_signed


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs Arm")
def test_the_8_bit_tile_compiles_to_sdot():
    assert TARGET.has_int8_dots == ("dotprod" in FEATURES)
    assert tile_assembly("INT8_PRODUCTS", FASTPROTO_TARGET="sdot").count("\tsdot") >= 24
