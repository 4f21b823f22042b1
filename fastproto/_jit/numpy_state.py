"""Setting NumPy's handling of float errors, and BLAS's thread count, for the length of a call."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from threadpoolctl import ThreadpoolController

Function = TypeVar("Function", bound=Callable[..., Any])


def default_float_errors(function: Function) -> Function:
    """Run a public call under NumPy's default settings, in which underflow is no error.

    `np.errstate` is a decorator too, but before NumPy 2 threads cannot share one.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        with np.errstate(all="warn", under="ignore"):
            return function(*arguments, **options)

    return cast(Function, call)


@functools.lru_cache(1)
def _controller(n_modules: int) -> ThreadpoolController:
    """Finding the libraries takes milliseconds, so it is repeated only after an import.

    `n_modules` is only the cache's key. An import may load another BLAS: SciPy has its own.
    """
    return ThreadpoolController()


_blas_limit_lock = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, so that it leaves the cores to our kernels.

    Otherwise its idle threads busy-wait for tens of milliseconds after each BLAS call. The limit
    holds for the whole process. If another caller has set it, this neither waits nor sets it again.
    """
    with contextlib.ExitStack() as stack:
        if _blas_limit_lock.acquire(blocking=False):
            stack.callback(_blas_limit_lock.release)
            stack.enter_context(_controller(len(sys.modules)).limit(limits=1, user_api="blas"))
        yield
