"""Compiling many listed kernels at once, on all the cores."""

import itertools
import multiprocessing
from collections.abc import Iterator, Sequence

from fastproto._jit import notice, target
from fastproto._jit.kernel_list import Listed
from fastproto._jit.memory import memory_limit_below
from fastproto._jit.routines import Routine
from fastproto._jit.run import ceil_div

# A process takes a second or two to start. It also compiles a function that several kernels call
# only once, so it should have a few of them. Each takes about 400 MB.
_KERNELS_PER_PROCESS = 3
_PROCESS_BYTES = 2**29
_BATCHES_PER_PROCESS = 6


def _compile_batch(batch: Sequence[Listed]) -> list[bytes]:
    return [listed.routine.code() for listed in batch]


def compile_each(kernels: Sequence[Listed], workers: int) -> Iterator[tuple[Routine, bytes]]:
    """Numba holds a global lock as it compiles, so this takes processes rather than threads."""
    workers = min(workers, len(kernels) // _KERNELS_PER_PROCESS)
    if memory := memory_limit_below(2 * workers * _PROCESS_BYTES):
        workers = memory // (2 * _PROCESS_BYTES)
    routines = [listed.routine for listed in kernels]
    if workers < 2 or multiprocessing.current_process().daemon:  # A daemon can start no process.
        yield from ((routine, routine.code()) for routine in routines)
        return
    from joblib.externals.loky import ProcessPoolExecutor

    # Neighbours in the list share the most code. Its longest kernels come first.
    step = ceil_div(len(kernels), workers * _BATCHES_PER_PROCESS)
    batches = [kernels[first : first + step] for first in range(0, len(kernels), step)]
    pool = ProcessPoolExecutor(workers, env={"FASTPROTO_TARGET": target.NAME})
    try:
        with notice.while_compiling():
            codes = itertools.chain.from_iterable(pool.map(_compile_batch, batches))
            yield from zip(routines, codes, strict=True)
    finally:
        pool.shutdown(kill_workers=True)  # So that Ctrl-C need not wait for them.


def compile_missing(kernels: Sequence[Listed], workers: int) -> None:
    """Make sure that no call of these kernels will have to compile."""
    for routine, code in compile_each([k for k in kernels if not k.routine.is_ready], workers):
        routine.adopt(code)
