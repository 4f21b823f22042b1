"""The named target that kernels are compiled for, and the register tile that suits it.

A target is a set of instructions that many processors share. Code is never tied to one model of
processor, so what is built on one machine runs on others.
"""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Callable, Collection
from typing import NamedTuple

from llvmlite import binding

from fastproto._jit import compat, precompiled

_ARM_MACHINES = ("arm64", "aarch64")
_X86_MACHINES = ("x86_64", "amd64")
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
        has_x86_vectors = machine.lower() in _X86_MACHINES and bits == native_bits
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


class InstructionSet(NamedTuple):
    llvm_cpu: str
    features: frozenset[str]  # All that its code may use, by LLVM's names.
    # The few of those by which NUMBA_CPU_FEATURES can ask for it.
    defining: frozenset[str] = frozenset()

    def extended(self, llvm_cpu: str, defining: str, others: str = "") -> InstructionSet:
        features = self.features | {*defining.split(), *others.split()}
        return InstructionSet(llvm_cpu, features, self.defining | {*defining.split()})


_SSE2 = InstructionSet("x86-64", frozenset({"sse2"}))
_AVX2 = _SSE2.extended(
    "x86-64-v3", "avx2", "sse3 ssse3 sse4.1 sse4.2 popcnt avx fma f16c bmi bmi2 lzcnt movbe"
)
_AVX512 = _AVX2.extended("x86-64-v4", "avx512bw", "avx512f avx512cd avx512dq avx512vl")
_VNNI = _AVX512.extended("x86-64-v4", "avx512vnni")
_ICELAKE = _VNNI.extended("x86-64-v4", "avx512bitalg", "avx512vpopcntdq avx512vbmi avx512vbmi2")
_NEON = InstructionSet("generic", frozenset({"neon"}))
_MACHINE = platform.machine().lower()

# This architecture's targets, best first. The last runs on any of its processors.
INSTRUCTION_SETS = {"generic": InstructionSet("", frozenset())}
if _MACHINE in _ARM_MACHINES:
    INSTRUCTION_SETS = {"sdot": _NEON.extended("generic", "dotprod"), "generic": _NEON}
elif _MACHINE in _X86_MACHINES:
    INSTRUCTION_SETS = {
        "amx": _ICELAKE.extended("x86-64-v4", "amx-int8", "amx-tile"),
        "icelake": _ICELAKE,  # Also Zen 4 and later.
        "avx512-vnni": _VNNI,
        "avx512": _AVX512,
        "avx2-vnni": _AVX2.extended("x86-64-v3", "avxvnni"),
        "avx2": _AVX2,
        "generic": _SSE2,
    }


def _features_of(cpu_name: str, flags: str) -> set[str]:
    features = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    if _MACHINE in _ARM_MACHINES and _has_sdot(cpu_name, flags):
        features.add("dotprod")
    return features | INSTRUCTION_SETS["generic"].features


def _runnable() -> list[str]:
    """The targets whose instructions this process can run, best first."""
    features = _features_of(binding.get_host_cpu_name(), compat.host_cpu_flags())
    if "amx-int8" in features and not _may_use_matrix_unit():
        features.remove("amx-int8")
    return [name for name, each in INSTRUCTION_SETS.items() if each.features <= features]


def _choose(has_code_for: Callable[[str], bool]) -> str:
    if name := os.environ.get("FASTPROTO_TARGET", "").strip():
        if name not in INSTRUCTION_SETS:
            raise ValueError(
                f"FASTPROTO_TARGET must be one of {[*INSTRUCTION_SETS]}, not {name!r}."
            )
        return name
    allowed = RUNNABLE
    if (flags := compat.chosen_cpu_flags()) is not None:
        features = _features_of(compat.CPU_NAME or "generic", flags)
        allowed = [name for name in RUNNABLE if INSTRUCTION_SETS[name].defining <= features]
    # A lesser target's code saves compiling. But generic code is far slower, and on x86 it has no
    # fused multiply-add, so its last bits would differ.
    return next(filter(has_code_for, allowed[:-1]), allowed[0])


def require_support() -> None:
    """Code can be compiled for any target, but only a runnable one's may be loaded."""
    if NAME not in RUNNABLE:
        raise RuntimeError(
            f"FASTPROTO_TARGET is {NAME!r}, but this processor can run only {RUNNABLE}."
        )


# LLVM splits vectors that are too wide, so with this setting any processor can test any tile shape.
_CHOSEN_BITS = os.environ.get("FASTPROTO_VECTOR_BITS", "").strip() or "0"
if _CHOSEN_BITS not in ("0", "128", "256", "512"):
    raise ValueError(f"FASTPROTO_VECTOR_BITS must be 128, 256 or 512, not {_CHOSEN_BITS!r}.")


def _has_code_for(name: str) -> bool:
    return _CHOSEN_BITS == "0" and precompiled.has_code_for(name)


RUNNABLE = _runnable()
NAME = _choose(_has_code_for)
LLVM_CPU, FEATURES, _ = INSTRUCTION_SETS[NAME]
PRECOMPILED_FOLDER = precompiled.folder_for(NAME) if _has_code_for(NAME) else None
TARGET = Target.of(_MACHINE, FEATURES, int(_CHOSEN_BITS))
DESCRIPTION = f"{platform.system()} {_MACHINE} {NAME} {TARGET}"
CONVERTS_HALVES = "f16c" in FEATURES or _MACHINE in _ARM_MACHINES

VECTOR_BITS = TARGET.vector_bits
LANES = TARGET.lanes
TILE_ROWS, TILE_VECTORS = TARGET.tile_rows, TARGET.tile_vectors
PANEL = LANES * TILE_VECTORS  # The rows in a panel of 32-bit cells.
DOUBLE_LANES, DOUBLE_PANEL = LANES // 2, PANEL // 2  # The same for float64.
