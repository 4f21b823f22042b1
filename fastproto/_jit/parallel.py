"""Kernels, and the one `prange` driver that runs every kernel's tasks on Numba's threads.

A kernel is compiled into a *worker loop*, which claims tasks until none is left. That reaches the
driver as an address. So Numba's slow parallel pass runs only once, kernels may take nested records,
and the same machine code runs serially where threads are not safe.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from fastproto._jit import compat, faults, launcher, signatures, threads
from fastproto._jit.compiling import inline, parallel, serial
from fastproto._jit.ir import F64, Emitter, Pointer, Value, c_function, call_address, emitted
from fastproto._jit.launcher import FAULT, FLAGGED, OTHER_TYPES, Launcher
from fastproto._jit.routines import Routine
from fastproto._jit.signatures import ArrayType, Signature, TupleType, ValueType

_NUMBA_SCALARS: dict[Any, Any] = {bool: types.boolean, int: types.int64, float: types.float64}


@emitted()
def _call_worker_loop(e: Emitter, worker_loop: Value, frame: Value, worker: Value) -> None:
    call_address(worker_loop, ir.VoidType(), frame, worker)


def _drive(worker_loop: int, frame: int, workers: int) -> None:
    for worker in numba.prange(workers):
        _call_worker_loop(worker_loop, frame, worker)


def _driver_module(symbol: str) -> Any:
    compiled = compat.compile_for(parallel(_drive), (types.int64,) * 3)
    e, arguments = c_function(symbol, 3)
    lowering = compat.Lowering.calling(compiled)
    failed, _ = lowering.try_call(e.builder, compiled, [each.raw for each in arguments])
    with e.when(Value(e.builder, failed)):
        faults.emit_report(e.builder)
    e.builder.ret_void()
    return compat.linked(e.builder.module, compiled)


DRIVER = Routine("driver", "", _driver_module)


@functools.cache
def _start_driver() -> int:
    threads.start()
    return DRIVER.address()


def _numba_type(kind: ValueType) -> Any:
    if isinstance(kind, ArrayType):
        return types.Array(numba.from_dtype(np.dtype(kind.dtype)), kind.ndim, "C")
    if isinstance(kind, TupleType):
        return types.BaseTuple.from_types([*map(_numba_type, kind.fields)], kind.cls)
    return types.none if kind is None else _NUMBA_SCALARS[kind]


def _emit_argument(
    e: Emitter, lowering: compat.Lowering, kind: ValueType, words: Iterator[Value]
) -> Any:
    """A value as Numba holds it, from the next words of a frame."""
    if isinstance(kind, TupleType):
        fields = [_emit_argument(e, lowering, field, words) for field in kind.fields]
        return lowering.make_tuple(e.builder, _numba_type(kind), fields)
    if isinstance(kind, ArrayType):
        data = Pointer.at(next(words)).raw
        shape = [next(words).raw for _ in range(kind.ndim)]
        return lowering.array_over(e.builder, _numba_type(kind), data, shape)
    if kind is None:
        return lowering.nothing()
    word = next(words)
    return (word > 0 if kind is bool else word.view(F64) if kind is float else word).raw


def _worker_loop_module(work: Any, signature: Signature, symbol: str) -> Any:
    """`symbol(frame, worker)` runs `work` on each task that it claims, and stops if one fails."""
    kinds = types.int64, types.int64, *map(_numba_type, signature.fields)
    compiled = compat.compile_for(work, kinds)
    lowering = compat.Lowering.calling(compiled)
    e, (address, worker) = c_function(symbol, 2)
    frame = Pointer.at(address)
    task = e.constant(0)

    def claim_task() -> Value:
        nonlocal task
        task = frame.atomically("add", e.constant(launcher.NEXT_TASK), e.constant(1))
        return task < frame.load(launcher.N_TASKS)

    with e.repeat(claim_task):
        words = map(frame.load, itertools.count(launcher.FIRST_ARGUMENT))
        arguments = [_emit_argument(e, lowering, kind, words) for kind in signature.fields]
        failed, result = lowering.try_call(e.builder, compiled, [task.raw, worker.raw, *arguments])
        with e.when(Value(e.builder, failed)):
            faults.emit_report(e.builder)
            e.leave_loop()
        if compat.return_type(compiled) == types.boolean:
            with e.when(Value(e.builder, result)):
                frame.store(launcher.OUTCOME, e.constant(FLAGGED))
    e.builder.ret_void()
    return compat.linked(e.builder.module, compiled)


class Kernel:
    """Decorates `work(task, worker, *arguments)`; call it as `(n_tasks, workers, *arguments)`.

    Tasks run in any order. `worker` is below `workers`, and picks a thread's scratch space. A task
    may return a bool, and the call returns whether any was True.

    Nothing checks that an array is writable, so a kernel must write only to our own.
    """

    def __init__(self, work: Callable[..., bool | None]) -> None:
        self._work = serial(work)
        self.name = f"{work.__module__}.{work.__name__}"
        self.__doc__ = work.__doc__
        self.routines: dict[Signature, Routine] = {}
        self._launchers: tuple[Launcher, ...] = ()

    def __getitem__(self, signature: Signature) -> Routine:
        if signature not in self.routines:
            make_module = functools.partial(_worker_loop_module, self._work, signature)
            records = signatures.record_classes(signature)
            routine = Routine(self.name, signatures.as_text(signature), make_module, records)
            self.routines.setdefault(signature, routine)
        return self.routines[signature]

    def _add_launcher(self, arguments: tuple[Any, ...]) -> None:
        if compat.JIT_IS_DISABLED:
            raise RuntimeError(
                "fastproto cannot run while NUMBA_DISABLE_JIT is set, because its kernels are "
                "vector code that has no Python form. Unset it."
            )
        worker_loop = self[signatures.type_of(arguments)].address()
        launch = launcher.launcher_for(arguments, worker_loop)
        if launch(0, 0, 1, arguments) == OTHER_TYPES:
            raise RuntimeError(f"This version of NumPy is not supported: {np.__version__}.")
        self._launchers = launch, *self._launchers

    def __call__(self, n_tasks: int, workers: int, *arguments: Any) -> bool:
        is_parallel = workers > 1 and n_tasks > 1 and not threads.in_use.locked()
        for launch in self._launchers:
            if is_parallel:
                driver = _start_driver()
                with threads.in_use:
                    outcome = launch(driver, n_tasks, min(workers, n_tasks), arguments)
            else:
                outcome = launch(0, n_tasks, 1, arguments)
            if outcome == FAULT:
                raise RuntimeError(f"The kernel {self.name} failed. This is a bug in fastproto.")
            if outcome != OTHER_TYPES:
                return outcome == FLAGGED
        self._add_launcher(arguments)
        return self(n_tasks, workers, *arguments)


@inline
def task_rows(task: int, step: int, n_rows: int) -> range:
    """The rows of one task, where each task takes `step` of them."""
    return range(task * step, min((task + 1) * step, n_rows))
