"""Compile options, and a disk cache that is keyed on every kernel source."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import config
from numba.core.types import unliteral

from fastproto._runtime import target
from fastproto._runtime.linking import CalleePipeline

widened: Any = numba.int64  # An index as int64, so that a callee is compiled only once.

Function = TypeVar("Function", bound=Callable[..., Any])

# Without the runtime (`_nrt`) kernels cannot allocate, and threads that share an array do not
# fight over its reference count. `fastmath` is named because callees inherit it otherwise.
_OPTIONS = {"nogil": True, "fastmath": False, "error_model": "numpy", "_nrt": False}
_CALLEE = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "pipeline_class": CalleePipeline}


def _callee(function: Any, **options: Any) -> Any:
    dispatcher = numba.njit(**_OPTIONS, **_CALLEE, **options)(function)
    typing = dispatcher.get_call_template
    # Numba would compile once more for each constant that is passed in, or that starts a counter.
    dispatcher.get_call_template = lambda kinds, named: typing([*map(unliteral, kinds)], named)
    return dispatcher


def serial(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    return _callee(function, forceinline=False)  # Unless it is named, the caller's is inherited.


def inline(function: Function) -> Function:
    """Like `serial`, for a function that LLVM must merge into its callers."""
    return _callee(function, forceinline=True)


@functools.cache
def fingerprint() -> str:
    """A hash of all that decides the machine code."""
    digest = hashlib.sha256(f"{target.DESCRIPTION} {config.BOUNDSCHECK}".encode())
    for folder in ("_runtime", "_kernels", "_engines"):
        for source in sorted((Path(__file__).parents[1] / folder).glob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def cached(function: Callable[..., Any], name: str, **options: Any) -> Any:
    """Compile lazily, keeping the result on disk where some folder is writable.

    Numba names a cache file after the function and notices edits to that function's file alone.
    With the fingerprint in the name, any edit makes a new file, and processes with different
    targets never write to the same one.
    """
    function.__qualname__ = f"{name}_{fingerprint()}"
    dispatcher = numba.njit(**(_OPTIONS | options))(function)
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher
