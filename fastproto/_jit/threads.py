"""Numba's threads: how many a call may use, and when it is safe to use them at all."""

import ctypes
import functools
import multiprocessing
import os
import sys
import threading
from numbers import Integral
from pathlib import Path

import numba

from fastproto._jit import compat
from fastproto._jit.shield import shielded

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat.

# Read once, as OpenMP does. Starting a Dask cluster sets it later, but only for the workers' sake.
_OPENMP_SETTING = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
_OPENMP_LIMIT = int(_OPENMP_SETTING) if _OPENMP_SETTING.isdecimal() else 0

# Held while Numba's threads are in use, since its workqueue layer aborts on a concurrent launch.
# A caller that finds it held runs serially, so holding it for good keeps a process serial.
in_use = threading.Lock()


def _count_cpus() -> int:
    import joblib  # Slow to import, and `n_jobs=1` does without it.

    return joblib.cpu_count()


@functools.cache
def _cpus_allowed() -> int:
    """Within this process's affinity, and a container's CPU quota."""
    return shielded(_count_cpus)


def count_workers(n_jobs: int | None) -> int:
    """The threads that `n_jobs` stands for. Counting them starts none."""
    if n_jobs is not None and (
        not isinstance(n_jobs, Integral) or isinstance(n_jobs, bool) or n_jobs == 0
    ):
        raise ValueError(f"n_jobs must be None or a non-zero integer, not {n_jobs!r}")
    available = compat.thread_count()
    if n_jobs is not None and n_jobs > 0:
        return int(min(n_jobs, available))
    available = min(available, _cpus_allowed(), _OPENMP_LIMIT or available)
    return available if n_jobs is None else int(max(1, available + 1 + n_jobs))


def start() -> None:
    """Start Numba's threads. Numba would also fix multiprocessing's start method, so undo that."""
    was_unset = multiprocessing.get_start_method(allow_none=True) is None
    with compat.COMPILER_LOCK:  # So that a fork waits for it.
        numba.get_num_threads()
    if was_unset:
        multiprocessing.set_start_method(None, force=True)


def _openmp_may_have_started() -> bool:
    """Whether Numba would use OpenMP threads that it, or another library, may have started."""
    if compat.threads_have_started():
        return numba.threading_layer() == "omp"
    if sys.platform != "linux":
        return False
    try:  # The runtime that Numba would link to. Wheels that bundle their own rename it.
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return hasattr(ctypes.CDLL(None), "GOMP_parallel")
    return True


def _is_forked() -> bool:
    """Whether this process is a fork of another. Only Linux's OpenMP minds that."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _after_fork() -> None:
    # If another thread was in a launch, the child has a copy of that launch and stays serial too.
    if _openmp_may_have_started():
        in_use.acquire(blocking=False)


# Under GNU OpenMP a forked child dies or hangs if it uses threads that its parent started. The fork
# may have come before this import, and then nothing says which process started them.
if _openmp_may_have_started() and _is_forked():
    in_use.acquire()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
