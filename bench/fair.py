"""Gives every peer its best BLAS kernels. Import it before NumPy, since OpenBLAS reads these once.

FAISS ships an OpenBLAS that does not know recent processors, and then runs SSE code that is several
times slower than it could be.
"""

import os

from llvmlite.binding import get_host_cpu_features
from threadpoolctl import threadpool_info

_FEATURES = get_host_cpu_features()
os.environ.pop("OPENBLAS_L2_SIZE", None)
if _FEATURES.get("avx2"):
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if _FEATURES.get("avx512bw") else "Haswell"


def blas_kernels() -> list[str]:
    """A line for each BLAS that has been loaded."""
    return [
        f"{os.path.basename(os.path.dirname(blas['filepath']))}: {blas['internal_api']} "
        f"{blas['version']}, {blas.get('architecture')} kernels, {blas['num_threads']} threads"
        for blas in threadpool_info()
        if blas["user_api"] == "blas"
    ]
