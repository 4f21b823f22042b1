"""Tuples by address. Numba passes every field of a tuple separately, which for a hundred fields
costs more than the function that is called, both to run and to compile."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def address_of(typing_context: Any, contents: Any) -> Any:
    """A reference to a copy, which lasts as long as the calling function."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        copy = cgutils.alloca_once_value(builder, arguments[0])
        return builder.bitcast(copy, context.get_value_type(signature.return_type))

    return types.CPointer(contents)(contents), lower


def _load(builder: Any, address: Any) -> Any:
    """Field by field, so that LLVM drops the loads of those that are not used."""
    kind = address.type.pointee
    if not isinstance(kind, ir.Aggregate):
        return builder.load(address)
    value = kind(ir.Undefined)
    for at in range(len(kind)):
        field = _load(builder, cgutils.gep_inbounds(builder, address, 0, at))
        value = builder.insert_value(value, field, at)
    return value


@intrinsic
def contents_of(typing_context: Any, reference: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(reference.dtype)
        return _load(builder, builder.bitcast(arguments[0], kind.as_pointer()))

    return reference.dtype(reference), lower
