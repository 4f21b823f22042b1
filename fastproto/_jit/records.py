"""Records, which are named tuples that compiled code can read: their methods and addresses."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastproto._jit import compat

Function = TypeVar("Function", bound=Callable[..., Any])


def record_method(declaration: Function) -> Function:
    """Make `name(record, ...)` in compiled code call the record's own compiled method `name`.

    The record's class picks the method while the caller is compiled, so the choice costs nothing
    at run time. In return a kernel is compiled once for each class that it meets. Numba tells
    record classes apart by their names and field names, so no two may share both.
    """

    def typer(typing_context: Any, *kinds: Any) -> Any:
        method = getattr(kinds[0].instance_class, declaration.__name__)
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
        lowering, (array, start, stop, _) = compat.Lowering(context), arguments
        data, _ = lowering.data_and_shape(builder, words, array)
        n_bits = builder.mul(builder.sub(stop, start), start.type(words.dtype.bitwidth))
        length = builder.udiv(n_bits, start.type(result.dtype.bitwidth))
        return lowering.array_over(builder, result, builder.gep(data, [start]), length)

    return result(words, types.int64, types.int64, element), lower
