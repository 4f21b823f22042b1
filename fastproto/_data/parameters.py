"""Checks on scalar arguments. Each returns the value, or raises an error that names it."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_count(value: Any, name: str, least: int = 1) -> int:
    # The first test is there for speed: asking an abstract class takes half a microsecond.
    is_whole = type(value) is int or (type(value) is not bool and isinstance(value, Integral))
    if not is_whole or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def check_number(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite number that is at least zero, or above it."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < np.inf and (value or not positive)):
        least = "above 0" if positive else "of at least 0"
        raise ValueError(f"{name} must be a finite number {least}, not {value!r}.")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
