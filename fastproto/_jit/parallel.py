"""The one `prange` driver, which runs every kernel's tasks on Numba's threads.

A kernel reaches the driver as an address. So Numba's slow parallel pass runs only once, kernels
may take nested records, and the same machine code runs serially where threads are not safe.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastproto._jit import compat, faults, threads
from fastproto._jit.compiling import entry_point, inline, serial
from fastproto._jit.ir import I64
from fastproto._jit.lazy import cached_property
from fastproto._jit.shield import shielded

# A launch's threads share one frame on the caller's stack, with these fields.
_NEXT_TASK, _N_TASKS, _ARGUMENTS = range(3)
_WORKER_LOOP = ir.FunctionType(ir.VoidType(), [I64, I64])  # (frame, worker)
_DRIVER = ir.FunctionType(I64, [I64, I64, I64])  # (worker loop, frame, workers)


@intrinsic
def _call_worker_loop(typing_context: Any, loop: Any, frame: Any, worker: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.call(builder.inttoptr(arguments[0], _WORKER_LOOP.as_pointer()), arguments[1:])
        return compat.Lowering(context).nothing()

    return types.void(types.int64, types.int64, types.int64), lower


def _drive(loop: int, frame: int, workers: int) -> int:
    for worker in numba.prange(workers):
        _call_worker_loop(loop, frame, worker)
    return 0


class _Driver:
    @cached_property
    def address(self) -> int:
        threads.start()
        return compat.c_address(self._compiled)

    @cached_property
    def _compiled(self) -> Any:
        """Kept here, since the address is good only while this is alive."""

        def compile_it() -> Any:
            copy = FunctionType(_drive.__code__, globals())
            driver = entry_point(copy, _drive, uses_threads=True)
            return compat.compile_for(driver, (types.int64,) * 3)

        return shielded(compile_it)


_driver = _Driver()


def compile_driver() -> None:
    """Compile it now, even where this process will never use more than one thread."""
    _ = _driver.address


def _emit_worker_loop(lowering: compat.Lowering, module: Any, frame_type: Any, work: Any) -> Any:
    """A function that claims tasks and runs `work` on each, until none is left or one fails."""
    loop = ir.Function(module, _WORKER_LOOP, module.get_unique_name("worker_loop"))
    loop.linkage = "internal"
    loop.attributes.add("noinline")
    entry, claim, run, failed, done = (loop.append_basic_block() for _ in range(5))
    builder = ir.IRBuilder(entry)
    frame = builder.inttoptr(loop.args[0], frame_type.as_pointer())
    worker = loop.args[1]
    field = functools.partial(compat.field_address, builder, frame, 0)
    builder.branch(claim)

    builder.position_at_end(claim)
    task = builder.atomic_rmw("add", field(_NEXT_TASK), I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task, builder.load(field(_N_TASKS))), run, done)

    builder.position_at_end(run)
    arguments = compat.unpack_tuple(builder, builder.load(field(_ARGUMENTS)))
    builder.cbranch(lowering.call_fails(builder, work, [task, worker, *arguments]), failed, claim)

    builder.position_at_end(failed)
    faults.emit_report(builder)
    builder.branch(done)

    builder.position_at_end(done)
    builder.ret_void()
    return loop


def _task_runner(work: Any) -> Any:
    """An intrinsic that runs all of `work`'s tasks: through the driver, or alone if that is 0."""

    @intrinsic
    def run_tasks(typing_context: Any, driver: Any, tasks: Any, workers: Any, rest: Any) -> Any:
        compiled = compat.compile_for(work, (types.int64, types.int64, *rest))

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            driver, n_tasks, workers, arguments = values
            lowering = compat.Lowering(context)
            contents = compat.make_struct(builder, [I64(0), n_tasks, arguments])
            frame = builder.ptrtoint(compat.stack_copy(builder, contents), I64)
            loop = _emit_worker_loop(lowering, builder.module, contents.type, compiled)
            with builder.if_else(compat.is_null(builder, driver)) as (alone, together):
                with alone:
                    builder.call(loop, [frame, I64(0)])
                with together:
                    driver = builder.inttoptr(driver, _DRIVER.as_pointer())
                    builder.call(driver, [builder.ptrtoint(loop, I64), frame, workers])
            return lowering.nothing()

        return types.void(types.int64, types.int64, types.int64, rest), lower

    return run_tasks


_run_tasks: Any = None  # Each kernel's copy of `_launch` has its own.


def _launch(driver: int, n_tasks: int, workers: int, arguments: tuple[Any, ...]) -> None:
    _run_tasks(driver, n_tasks, workers, arguments)


class Kernel:
    """Decorates `work(task, worker, *arguments)`; call it as `(n_tasks, workers, *arguments)`.

    Tasks run in any order. `worker` is below `workers`, and picks a thread's scratch space.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self._work = work
        self.name = f"{work.__module__}.{work.__name__}"
        self.__doc__ = work.__doc__

    @cached_property
    def launcher(self) -> Any:
        return shielded(self._make_launcher)

    def _make_launcher(self) -> Any:
        scope = {"__name__": __name__, "_run_tasks": _task_runner(serial(self._work))}
        return entry_point(FunctionType(_launch.__code__, scope), self._work)

    def __call__(self, n_tasks: int, workers: int, *arguments: Any) -> None:
        n_tasks = int(n_tasks)
        faults_before = faults.COUNT.value
        if workers > 1 and n_tasks > 1 and not threads.in_use.locked():
            driver = _driver.address
            with threads.in_use:
                self.launcher(driver, n_tasks, int(min(workers, n_tasks)), arguments)
        else:
            self.launcher(0, n_tasks, 1, arguments)
        if faults.COUNT.value != faults_before:
            raise RuntimeError(f"The kernel {self.name} failed. This is a bug in fastproto.")


class PinnedKernel(Kernel):
    """A kernel whose arguments always have the types that they had at its first call.

    It saves the microsecond or two that Numba takes to work those out.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.name = kernel.name
        self.launcher = self._pin

    def _pin(self, *arguments: Any) -> None:
        self.launcher = shielded(compat.unchecked_entry, self._kernel.launcher, arguments)
        self.launcher(*arguments)


@inline
def task_rows(task: int, step: int, n_rows: int) -> range:
    """The rows of one task, where each task takes `step` of them."""
    return range(task * step, min((task + 1) * step, n_rows))
