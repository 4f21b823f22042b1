"""The one `prange` driver, which runs every kernel's tasks on Numba's threads.

A kernel reaches the driver as an address. So the costly parallel pass compiles once, kernels may
take nested tuples, and the same machine code runs serially where threads are not safe.
"""

import functools
import os
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastproto._runtime.ir import I64
from fastproto._runtime.jit import cached, serial

_DRAIN = ir.FunctionType(ir.VoidType(), [I64, I64])  # frame, worker
_DRIVER = ir.FunctionType(I64, [I64, I64, I64])  # drain, frame, workers
_NEXT_TASK, _TASKS, _FAILED, _ARGUMENTS = range(4)


@intrinsic
def _call_drain(typing_context: Any, drain: Any, frame: Any, worker: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.call(builder.inttoptr(arguments[0], _DRAIN.as_pointer()), arguments[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), lower


def _drive(drain: int, frame: int, workers: int) -> int:
    for worker in numba.prange(workers):
        _call_drain(drain, frame, worker)
    return 0


@functools.cache
def _driver() -> Any:
    driver = cached(_drive, "drive", parallel=True, _nrt=True)
    signature = (types.int64,) * 3
    driver.compile(signature)
    return types.CompileResultWAP(driver.overloads[signature])


def _emit_drain(context: Any, module: Any, layout: Any, kernel: Any, kinds: Any) -> Any:
    """A function that runs the kernel on unclaimed tasks until none is left."""
    drain = ir.Function(module, _DRAIN, module.get_unique_name("drain"))
    drain.linkage = "internal"
    drain.attributes.add("noinline")
    entry, claim, work, failed, done = (drain.append_basic_block() for _ in range(5))
    builder = ir.IRBuilder(entry)
    frame = builder.inttoptr(drain.args[0], layout.as_pointer())
    field = functools.partial(cgutils.gep_inbounds, builder, frame, 0)
    builder.branch(claim)
    builder.position_at_end(claim)
    task = builder.atomic_rmw("add", field(_NEXT_TASK), I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task, builder.load(field(_TASKS))), work, done)
    builder.position_at_end(work)
    values = [task, drain.args[1], *cgutils.unpack_tuple(builder, builder.load(field(_ARGUMENTS)))]
    compiled = kernel.overloads[kinds]
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, values
    )
    builder.cbranch(status.is_error, failed, claim)
    builder.position_at_end(failed)
    builder.store(I64(1), field(_FAILED))
    builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()
    return drain


def _spreader(kernel: Any) -> Any:
    @intrinsic
    def spread(typing_context: Any, driver: Any, tasks: Any, workers: Any, arguments: Any) -> Any:
        kinds = (types.int64, types.int64, *arguments)
        kernel.compile(kinds)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address, tasks, workers, packed = values
            contents = cgutils.make_anonymous_struct(builder, [I64(0), tasks, I64(0), packed])
            frame = cgutils.alloca_once_value(builder, contents)
            drain = _emit_drain(context, builder.module, contents.type, kernel, kinds)
            where = builder.ptrtoint(frame, I64)
            with builder.if_else(cgutils.is_null(builder, address)) as (alone, together):
                with alone:
                    builder.call(drain, [where, I64(0)])
                with together:
                    drive = builder.inttoptr(address, _DRIVER.as_pointer())
                    builder.call(drive, [builder.ptrtoint(drain, I64), where, workers])
            return builder.load(cgutils.gep_inbounds(builder, frame, 0, _FAILED))

        return types.int64(types.int64, types.int64, types.int64, arguments), lower

    return spread


_spread: Any = None  # Each kernel's copy of `_launch` has its own.


def _launch(driver: int, tasks: int, workers: int, arguments: tuple[Any, ...]) -> int:
    return _spread(driver, tasks, workers, arguments)


# Held while Numba's threads are in use: the workqueue layer aborts on a concurrent launch.
_threads = threading.Lock()


def _after_fork() -> None:
    global _threads
    try:
        layer = numba.threading_layer()
    except ValueError:  # The parent never started any threads.
        layer = None
    _threads = threading.Lock()
    if layer == "omp":  # GNU OpenMP kills a forked child that uses it, so the child stays serial.
        _threads.acquire()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Kernel:
    """Decorates `work(task, worker, *arguments)`; call it as `(tasks, workers, *arguments)`.

    Tasks run in any order. `worker` is below `workers` and picks a thread's scratch space.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self._work = work
        self.__doc__ = work.__doc__

    @functools.cached_property
    def launcher(self) -> Any:
        # A global rather than a closure, because Numba's cache key would hash a closure.
        scope = {"__name__": __name__, "_spread": _spreader(serial(self._work))}
        launch = FunctionType(_launch.__code__, scope)
        return cached(launch, f"launch_{self._work.__name__}", no_cfunc_wrapper=True)

    def __call__(self, tasks: int, workers: int, *arguments: Any) -> None:
        tasks, workers = int(tasks), int(min(workers, tasks))
        if workers > 1 and not _threads.locked():
            with _threads:
                failed = self.launcher(_driver().address, tasks, workers, arguments)
        else:
            failed = self.launcher(0, tasks, 1, arguments)
        if failed:
            raise RuntimeError(f"fastproto's {self._work.__name__} kernel failed: this is a bug")
