"""Keeping the caller's `np.seterr` settings away from our own arithmetic."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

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
