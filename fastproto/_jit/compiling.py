"""The decorators that compile a function, all with the same options."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

from fastproto._jit import compat
from fastproto._jit.cache import KernelStore
from fastproto._jit.shield import shielded

Function = TypeVar("Function", bound=Callable[..., Any])

# Casts an index in compiled code. A callee is compiled again for each integer type that it gets.
as_int64: Any = numba.int64

# Callees inherit any option that they do not name, so even the defaults are spelled out.
_OPTIONS = {"nogil": True, "fastmath": False, "error_model": "numpy"}


def serial(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    return compat.jit_callee(function, forceinline=False, **_OPTIONS)


def inline(function: Function) -> Function:
    """Like `serial`, for a function that LLVM must merge into its callers."""
    return compat.jit_callee(function, forceinline=True, **_OPTIONS)


def entry_point(
    function: Callable[..., Any], named_after: Callable[..., Any], *, uses_threads: bool = False
) -> Any:
    """Compile a function that Python calls, at its first call, or load it from the disk cache.

    Its symbol, and its files in the cache, take the name of the function `named_after`.
    """
    if compat.JIT_IS_DISABLED:
        raise RuntimeError(
            "fastproto cannot run while NUMBA_DISABLE_JIT is set, because its kernels are vector "
            "code that has no Python form. Unset it."
        )
    # Machine code is linked by symbol name, so no two entry points may share one.
    function.__qualname__ = f"{named_after.__module__}.{named_after.__name__}_entry"
    store = KernelStore(named_after.__name__, (function, uses_threads, _OPTIONS))
    dispatcher = compat.jit_entry(function, store, uses_threads=uses_threads, **_OPTIONS)
    compat.wrap_compiling(dispatcher, shielded)
    return dispatcher
