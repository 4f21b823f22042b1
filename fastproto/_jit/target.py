"""The processor that Numba compiles for, and the register tile that suits it."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Collection
from typing import NamedTuple

from llvmlite import binding

from fastproto._jit import compat

_ARM_MACHINES = ("arm64", "aarch64")
_DOT_PRODUCT = """
define i32 @dot(<16 x i8> %x, <16 x i8> %z) {
  %wide.x = sext <16 x i8> %x to <16 x i32>
  %wide.z = sext <16 x i8> %z to <16 x i32>
  %products = mul <16 x i32> %wide.x, %wide.z
  %total = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %total
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


class Target(NamedTuple):
    """What the kernels and the planner need to know about a processor.

    Where it lacks one of the integer dot products, portable vector code takes the same sums.
    """

    vector_bits: int
    vector_registers: int
    has_int16_dots: bool  # Adds two int16 products in 32 bits: x86's pmaddwd.
    has_narrow_dots: bool  # Adds two 8-bit products in 16 bits: pmaddubsw.
    has_int8_dots: bool  # Adds four 8-bit products in 32 bits: VNNI's vpdpbusd, or Arm's sdot.
    # sdot takes both sides as signed. Every other 8-bit product takes the query's as unsigned.
    int8_dots_are_signed: bool = False
    has_matrix_unit: bool = False  # Multiplies whole blocks of 8-bit codes: AMX's tdpbusd.

    @classmethod
    def of(cls, machine: str, features: Collection[str], vector_bits: int | None = None) -> Target:
        """Describe `platform.machine()` with these LLVM features, at any vector width."""
        native_bits = 512 if "avx512bw" in features else 256 if "avx2" in features else 128
        bits = vector_bits or native_bits
        has_x86_vectors = machine.lower() in ("x86_64", "amd64") and bits == native_bits
        vnni = "avx512vnni" if bits == 512 else "avxvnni"
        is_arm = machine.lower() in _ARM_MACHINES
        has_sdot = is_arm and bits == native_bits and "dotprod" in features
        return cls(
            vector_bits=bits,
            vector_registers=32 if bits == 512 or is_arm else 16,
            has_int16_dots=has_x86_vectors,
            has_narrow_dots=has_x86_vectors and "ssse3" in features,
            has_int8_dots=has_sdot or (has_x86_vectors and vnni in features),
            int8_dots_are_signed=has_sdot,
            has_matrix_unit=has_x86_vectors and bits == 512 and "amx-int8" in features,
        )

    @property
    def lanes(self) -> int:
        """The 32-bit lanes in a vector."""
        return self.vector_bits // 32

    @property
    def tile_rows(self) -> int:
        """A tile's sums, one step of a panel and one broadcast value fill the registers."""
        return 8 if self.vector_registers == 32 else 6

    @property
    def tile_vectors(self) -> int:
        return 3 if self.vector_registers == 32 else 2


def _has_sdot(cpu_name: str, flags: str) -> bool:
    """On Arm, LLVM's list of the host's features leaves out those that the name implies."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(cpu_name, flags)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PRODUCT))


def _may_use_matrix_unit() -> bool:
    """Linux ends a process that uses AMX without having asked. Other systems are untested."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    is_linux = platform.system() == "Linux"
    return is_linux and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


CPU_NAME = compat.CPU_NAME or binding.get_host_cpu_name()
FEATURES = frozenset(flag[1:] for flag in compat.CPU_FLAGS.split(",") if flag.startswith("+"))
if platform.machine().lower() in _ARM_MACHINES and _has_sdot(CPU_NAME, compat.CPU_FLAGS):
    FEATURES |= {"dotprod"}
if "amx-int8" in FEATURES and not _may_use_matrix_unit():
    FEATURES -= {"amx-int8"}
# LLVM splits vectors that are too wide, so with this setting any processor can test any tile shape.
_CHOSEN_BITS = os.environ.get("FASTPROTO_VECTOR_BITS", "").strip() or "0"
if _CHOSEN_BITS not in ("0", "128", "256", "512"):
    raise ValueError(f"FASTPROTO_VECTOR_BITS must be 128, 256 or 512, not {_CHOSEN_BITS!r}.")
TARGET = Target.of(platform.machine(), FEATURES, int(_CHOSEN_BITS))
DESCRIPTION = f"{platform.system()} {platform.machine()} {CPU_NAME} {compat.CPU_FLAGS} {TARGET}"

CONVERTS_HALVES = "f16c" in FEATURES or platform.machine().lower() in _ARM_MACHINES
VECTOR_BITS = TARGET.vector_bits
LANES = TARGET.lanes
TILE_ROWS, TILE_VECTORS = TARGET.tile_rows, TARGET.tile_vectors
PANEL = LANES * TILE_VECTORS  # The rows in a panel of 32-bit cells.
DOUBLE_LANES, DOUBLE_PANEL = LANES // 2, PANEL // 2  # The same for float64.
