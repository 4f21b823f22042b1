"""The processor that Numba compiles for, and the register tile that suits it."""

import os
import platform

from llvmlite.binding import get_host_cpu_name
from numba.core import config
from numba.core.codegen import get_host_cpu_features

# The same choice as Numba's own: the setting where there is one, else the host.
_FLAGS = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
CPU_NAME = config.CPU_NAME or get_host_cpu_name()
FEATURES = frozenset(flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+"))
IS_ARM = platform.machine().lower() in ("arm64", "aarch64")

NATIVE_BITS = 512 if "avx512bw" in FEATURES else 256 if "avx2" in FEATURES else 128
# LLVM splits vectors that are too wide, so tests can run any processor's tile shape anywhere.
VECTOR_BITS = int(os.environ.get("FASTPROTO_VECTOR_BITS", NATIVE_BITS))

X86_VECTORS = platform.machine().lower() in ("x86_64", "amd64") and VECTOR_BITS == NATIVE_BITS

LANES = VECTOR_BITS // 32
# Accumulators, one panel step and a broadcast fill the 32 or 16 vector registers.
TILE_ROWS, TILE_VECTORS = (8, 3) if VECTOR_BITS == 512 or IS_ARM else (6, 2)
PANEL = LANES * TILE_VECTORS
DOUBLE_LANES = LANES // 2
DOUBLE_PANEL = PANEL // 2

DESCRIPTION = f"{platform.machine()} {CPU_NAME} {_FLAGS} {VECTOR_BITS}"
