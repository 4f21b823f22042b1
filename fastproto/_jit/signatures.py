"""The types of a kernel's arguments, in a form that depends on no version of Numba or NumPy.

A kernel takes numbers, None, C-ordered arrays, and tuples or records of those. It is compiled once
for each `Signature`. Any integer counts as int64, and any real number as float64.
"""

from typing import Any, NamedTuple

import numpy as np


class ArrayType(NamedTuple):
    dtype: str  # Such as "f8".
    ndim: int


class TupleType(NamedTuple):
    cls: type  # `tuple`, or a record's class.
    fields: tuple["ValueType", ...]


# The scalars are `bool`, `int`, `float` and None, which stand for themselves.
ValueType = ArrayType | TupleType | type | None
Signature = TupleType  # The type of a kernel's tuple of arguments.

_SCALARS = {bool: (bool, np.bool_), int: (int, np.integer), float: (float, np.floating)}


def type_of(value: Any) -> Any:
    """A value's `ValueType`. Raises if no kernel could take it."""
    if value is None:
        return None
    if isinstance(value, tuple):
        return TupleType(type(value), tuple(map(type_of, value)))
    if isinstance(value, np.ndarray):
        if not (value.flags.c_contiguous and value.dtype.isnative and value.dtype.kind in "biuf"):
            raise TypeError("A kernel takes only C-ordered arrays of numbers in native byte order.")
        return ArrayType(value.dtype.str[1:], value.ndim)
    for scalar, classes in _SCALARS.items():
        if isinstance(value, classes):
            return scalar
    raise TypeError(f"A kernel cannot take a {type(value).__name__}.")


def record_classes(kind: ValueType) -> list[type]:
    """Every record class within a type, with repeats."""
    if not isinstance(kind, TupleType):
        return []
    inner = [cls for field in kind.fields for cls in record_classes(field)]
    return inner if kind.cls is tuple else [kind.cls, *inner]


def as_text(kind: ValueType) -> str:
    """As kernels.toml writes it, but with no abbreviations."""
    if isinstance(kind, ArrayType):
        return f"{kind.dtype}[{kind.ndim}]"
    if isinstance(kind, TupleType):
        module = kind.cls.__module__.removeprefix("fastproto.")
        name = "" if kind.cls is tuple else f"{module}.{kind.cls.__qualname__}"
        return f"{name}({', '.join(map(as_text, kind.fields))})"
    return "None" if kind is None else kind.__name__
