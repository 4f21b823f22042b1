"""A hash of some functions and classes, and of everything that they refer to.

It reads the objects in memory, as the compiler does, so a file that changes on disk after its
import cannot mislead it. Docstrings, comments and line numbers are left out.
"""

import dis
import functools
import hashlib
import sys
from collections import namedtuple
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from fastproto._jit import compat

_PACKAGE = "fastproto"
# A name identifies anything from these libraries, since the cache's key has their versions.
_LIBRARIES = {"numba", "llvmlite", "numpy", *sys.stdlib_module_names}
# Objects that their text describes in full.
_LITERALS = (
    *(type(None), type(...), int, float, str, bytes, range, slice),
    *(np.generic, np.dtype, np.ufunc, types.Type),
)
_LOADS_CONSTANT = frozenset(dis.hasconst)
_NAMED_TUPLE_MEMBERS = frozenset(vars(namedtuple("Empty", ())))
_SIGNATURE_FLAGS = 0x2C  # *args, **kwargs and being a generator. Another flag tells of a docstring.


class Unidentifiable(Exception):
    """No hash could tell whether some object has changed."""


def _library_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


@functools.cache
def _digest_of(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """A hash of the bytecode, and the global and attribute names that it uses."""
    names = [*code.co_names]
    instructions = []
    high_bits = 0
    for opcode, low_bits in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument: Any = high_bits | low_bits
        high_bits = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        if opcode in _LOADS_CONSTANT:  # By value, since a docstring shifts the constants' numbers.
            argument = code.co_consts[argument]
            if isinstance(argument, CodeType):
                argument, inner_names = _digest_of(argument)
                names += inner_names
            elif isinstance(argument, frozenset):
                argument = sorted(map(repr, argument))
        if opcode:  # Opcode 0 is only room for the interpreter's caches.
            instructions.append((opcode, argument))
    variables = code.co_varnames, code.co_freevars, code.co_cellvars
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_flags & _SIGNATURE_FLAGS
    contents = instructions, code.co_names, variables, signature, code.co_exceptiontable
    return hashlib.sha256(repr(contents).encode()).hexdigest(), tuple(dict.fromkeys(names))


def _function_parts(function: FunctionType) -> Iterator[Any]:
    digest, names = _digest_of(function.__code__)
    yield from (function.__qualname__, digest, function.__defaults__, function.__kwdefaults__)
    referents = [cell.cell_contents for cell in function.__closure__ or ()]
    library = _library_of(function.__globals__.get("__name__"))
    if library == _PACKAGE:
        if _PACKAGE in map(_library_of, names):
            raise Unidentifiable(f"{function.__qualname__} imports a module as it runs")
        referents += [function.__globals__[name] for name in names if name in function.__globals__]
    elif library not in _LIBRARIES:
        raise Unidentifiable(f"{function.__qualname__} is from outside the package")
    while referents:
        referent = referents.pop()
        if isinstance(referent, ModuleType) and _library_of(referent.__name__) == _PACKAGE:
            # Of our own modules, only the attributes that this function could name count.
            referents += [vars(referent)[name] for name in names if name in vars(referent)]
        else:
            yield referent


def _class_parts(cls: type) -> Iterator[Any]:
    fields = getattr(cls, "_fields", ())
    yield from (cls.__module__, cls.__qualname__, cls.__bases__, fields)
    yield getattr(cls, "_field_defaults", None)
    for name, member in vars(cls).items():
        is_generated = fields and (name in fields or name in _NAMED_TUPLE_MEMBERS)
        is_bookkeeping = name.startswith(("__", "_abc_")) and not isinstance(member, FunctionType)
        if not (is_generated or is_bookkeeping):
            yield from (name, member)


def _parts(value: Any) -> Iterable[Any]:
    """The other objects that identify this one."""
    if isinstance(value, tuple | list):
        return type(value), *value
    if isinstance(value, dict):
        return dict, *value.items()
    if isinstance(value, frozenset):
        return frozenset, *sorted(value, key=repr)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, ir.Type):
        return ir.Type, str(value)
    if (definition := compat.definition_of(value)) is not None:
        return definition
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, staticmethod):
        return staticmethod, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, ModuleType) and _library_of(value.__name__) in _LIBRARIES:
        return (value.__name__,)
    library = _library_of(getattr(value, "__module__", None))
    if library in _LIBRARIES and "<" not in getattr(value, "__qualname__", "<"):
        return value.__module__, value.__qualname__
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if library == _PACKAGE and isinstance(value, type):
        return _class_parts(value)
    if _library_of(type(value).__module__) == _PACKAGE:
        return type(value), {name: each for name, each in vars(value).items() if name != "__doc__"}
    raise Unidentifiable(f"{value!r} cannot be hashed")


def fingerprint(*roots: Any) -> str:
    """Hash these objects and all that they refer to, or raise `Unidentifiable`."""
    # Each object is described once, and is known by its number after that. Holding it stops
    # another from getting its id.
    seen: dict[int, tuple[int, Any]] = {}
    tokens: list[Any] = []
    waiting: list[Any] = [roots]
    # Class methods mostly construct records in Python, from settings that no kernel reads. So they
    # count only once some code that does count uses their name.
    class_methods: list[Any] = []
    used_names: set[str] = set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, FunctionType):
            used_names.update(_digest_of(value.__code__)[1])
        if isinstance(value, classmethod):
            class_methods.append(value.__func__)
        elif isinstance(value, _LITERALS):
            tokens.append((type(value).__name__, str(value)))
        elif id(value) in seen:
            tokens.append(seen[id(value)][0])
        else:
            # Whether equal tuples are one object depends on how their module was loaded.
            if not isinstance(value, tuple):
                seen[id(value)] = len(seen), value
            parts = [*_parts(value)]
            tokens.append([len(parts)])
            waiting += parts
        if not waiting:
            waiting = [each for each in class_methods if each.__name__ in used_names]
            class_methods = [each for each in class_methods if each not in waiting]
    return hashlib.sha256(repr(tokens).encode()).hexdigest()
