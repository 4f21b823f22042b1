"""Keeping NumPy's and BLAS's process-wide settings away from our own arithmetic."""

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

    An import may load another BLAS: SciPy has its own.
    """
    return ThreadpoolController()


_limiting = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After a call, BLAS's threads spin for tens of milliseconds on the cores that kernels need.

    The limit is the process's, so only one caller at a time sets and restores it.
    """
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_controller(len(sys.modules)).limit(limits=1, user_api="blas"))
        yield
