"""Allocation: aligned buffers, and results that may be too large."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
CACHE_LINE = 64
_ALWAYS_FITS_BYTES = 2**26
_BYTES_WORTH_ALIGNING = 2**11  # Finding an array's address takes a microsecond or two.
# Where control groups of version 2 and of version 1 keep a memory limit, by their controllers.
_LIMIT_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that, unless they are few, start on a cache line. No vector load then straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _BYTES_WORTH_ALIGNING:
        return np.zeros(shape, dtype)
    buffer = np.zeros(size + CACHE_LINE, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE
    return buffer[start : start + size].view(dtype).reshape(shape)


def scratch(workers: int, size: int, dtype: DTypeLike = np.float64) -> Array:
    """At least `size` zeros for each worker, no two workers sharing a cache line."""
    return np.zeros((workers, size + 2 * CACHE_LINE // np.dtype(dtype).itemsize), dtype)


def _container_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's Linux control groups, and of the groups above those."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            mount, file_name = _LIMIT_FILES[controllers]
            for folder in (relative := PurePath(group.lstrip("/")), *relative.parents):
                with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
                    yield int((root / mount / folder / file_name).read_text())


def memory_limit_below(n_bytes: float) -> int | None:
    """The memory that this process may use, if that is less than so many bytes."""
    if n_bytes < _ALWAYS_FITS_BYTES:
        return None
    import psutil  # Slow to import, and small calls do without it.

    memory = min([psutil.virtual_memory().total, *_container_limits()])
    return memory if n_bytes > memory else None


def refuse_oversized(shape: tuple[int, ...], cell_bytes: int, advice: str) -> None:
    """Raise now, rather than let the system end the process when the pages are touched."""
    size = math.prod(shape) * cell_bytes
    if (memory := memory_limit_below(size)) is not None:
        raise MemoryError(
            f"A result of shape {shape} needs {size / 1e9:,.1f} GB, and this process may use "
            f"{memory / 1e9:,.1f} GB. {advice}"
        )
