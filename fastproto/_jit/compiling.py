"""The decorators that compile a function, and *records*: named tuples with compiled methods."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastproto._jit import compat

Function = TypeVar("Function", bound=Callable[..., Any])

# Casts an index in compiled code. A callee is compiled again for each integer type that it gets.
as_int64: Any = numba.int64

# Callees inherit any option that they do not name, so even the defaults are spelled out.
_OPTIONS = {"nogil": True, "fastmath": False, "error_model": "numpy"}


_RECORD_METHODS: dict[tuple[str, str], str] = {}  # The module, by class and method name.


def _refuse_name_clash(function: Callable[..., Any]) -> None:
    """Numba tells record classes apart by name, so one would silently run the other's code."""
    owner, _, method = function.__qualname__.rpartition(".")
    owner = owner.rpartition(".")[2]
    if owner in ("", "<locals>"):
        return
    if (owner, method) in _RECORD_METHODS:
        raise TypeError(
            f"{_RECORD_METHODS[owner, method]} already has a record class called {owner}, and "
            "the two would share their compiled code. Give this one another name."
        )
    _RECORD_METHODS[owner, method] = function.__module__


def serial(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    _refuse_name_clash(function)
    return compat.jit_callee(function, forceinline=False, **_OPTIONS)


def inline(function: Function) -> Function:
    """Like `serial`, for a function that LLVM must merge into its callers."""
    _refuse_name_clash(function)
    return compat.jit_callee(function, forceinline=True, **_OPTIONS)


def parallel(function: Function) -> Function:
    """Like `serial`, for a function that has a `prange` loop."""
    return compat.jit_parallel(function, **_OPTIONS)


# A named tuple whose class has compiled methods. A contract says which methods those are.
Record = Any
# `new_record(cls, fields)` takes half the time of `cls(*fields)`, which matters in a small search.
new_record: Callable[[type, tuple[Any, ...]], Record] = tuple.__new__
# The types of a record's fields, if an `@emitted` function reads them. It gets each array as a
# `Pointer` and each number as a `Value`, so a type checker must allow both forms.
ArrayField = Any
IntField = Any
FloatField = Any
BoolField = Any


def record_method(declaration: Function) -> Function:
    """Make `name(record, ...)` in compiled code call the record's own compiled method `name`.

    The record's class picks the method while the caller is compiled, so the choice costs nothing
    at run time. In return a kernel is compiled once for each class that it meets.
    """
    return _dispatched(declaration, None)


def optional_record_method(default: Function) -> Function:
    """Like `record_method`, but the decorated function serves any class that lacks the method."""
    return _dispatched(default, inline(default))


def _dispatched(declaration: Function, default: Function | None) -> Function:
    def typer(typing_context: Any, *kinds: Any) -> Any:
        record_class = kinds[0].instance_class
        method = getattr(record_class, declaration.__name__, default)
        if method is None:
            raise TypeError(f"The record {record_class.__name__} lacks {declaration.__name__}.")
        compiled = compat.compile_for(method, kinds)

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = compat.unpack_tuple(builder, arguments[0])
            return compat.Lowering(context).call(builder, compiled, values)

        return compat.return_type(compiled)(compat.star_arguments(kinds)), lower

    typer.__name__, typer.__doc__ = declaration.__name__, declaration.__doc__
    return intrinsic(typer)


@intrinsic
def address_of(typing_context: Any, contents: Any) -> Any:
    """A reference to a copy of a record, which lasts as long as the calling function.

    Numba passes each field of a record separately. For a hundred fields that costs more than the
    function that is called, both to run and to compile.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        copy = compat.stack_copy(builder, arguments[0])
        return builder.bitcast(copy, compat.Lowering(context).llvm_type(signature.return_type))

    return types.CPointer(contents)(contents), lower


def _load(builder: Any, address: Any) -> Any:
    """Load field by field, so that LLVM can drop the loads of the fields that are not used."""
    kind = address.type.pointee
    if not isinstance(kind, ir.Aggregate):
        return builder.load(address)
    value = kind(ir.Undefined)
    for at in range(len(kind)):
        field = _load(builder, compat.field_address(builder, address, 0, at))
        value = builder.insert_value(value, field, at)
    return value


@intrinsic
def contents_of(typing_context: Any, reference: Any) -> Any:
    """The record that `address_of` gave this reference for."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = compat.Lowering(context).llvm_type(reference.dtype)
        return _load(builder, builder.bitcast(arguments[0], kind.as_pointer()))

    return reference.dtype(reference), lower


@intrinsic
def words_as(typing_context: Any, words: Any, start: Any, stop: Any, element: Any) -> Any:
    """`words[start:stop].view(element)` for integer words. That form is far slower to compile."""
    result = types.Array(element.dtype, 1, "C")

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lowering = compat.Lowering(context)
        (array, start, stop, _) = arguments
        data, _ = lowering.data_and_shape(builder, words, array)
        n_bits = builder.mul(builder.sub(stop, start), start.type(words.dtype.bitwidth))
        length = builder.udiv(n_bits, start.type(result.dtype.bitwidth))
        return lowering.array_over(builder, result, builder.gep(data, [start]), [length])

    return result(words, types.int64, types.int64, element), lower
