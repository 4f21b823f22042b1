"""How compiled code reports a bug in itself.

Neither vector code nor a worker thread can raise an exception. They add to a counter instead, and
the kernel's caller raises if the counter has moved.
"""

import ctypes
from typing import Any

from llvmlite import binding, ir

_I8, _I64 = ir.IntType(8), ir.IntType(64)
_SYMBOL = "fastproto_fault_count"
_LARGEST_ACCESS_BYTES = 1024

_COUNT = ctypes.c_int64(0)
# Reached by name, not by address, so that the machine code is valid in any process.
binding.add_symbol(_SYMBOL, ctypes.addressof(_COUNT))


def _counter(module: Any) -> Any:
    return module.globals.get(_SYMBOL) or ir.GlobalVariable(module, _I64, _SYMBOL)


def emit_count(builder: Any) -> Any:
    return builder.load(_counter(builder.module))


def emit_report(builder: Any) -> None:
    builder.store(builder.add(emit_count(builder), _I64(1)), _counter(builder.module))


def _bounds_checker(module: Any) -> Any:
    """check(address, size, first, stop) gives the address if it is in range, else a spare one."""
    name = "fastproto_check_bounds"
    if name in module.globals:
        return module.globals[name]
    check = ir.Function(module, ir.FunctionType(_I64, [_I64] * 4), name)
    check.linkage = "internal"
    check.attributes.add("noinline")
    spare = ir.GlobalVariable(module, ir.ArrayType(_I8, _LARGEST_ACCESS_BYTES), f"{name}_spare")
    spare.linkage = "internal"
    builder = ir.IRBuilder(check.append_basic_block())
    address, size, first, stop = check.args
    too_low = builder.icmp_unsigned("<", address, first)
    too_high = builder.icmp_unsigned(">", builder.add(address, size), stop)
    with builder.if_then(builder.or_(too_low, too_high)):
        emit_report(builder)
        builder.ret(builder.ptrtoint(spare, _I64))
    builder.ret(address)
    return check


def emit_bounds_check(builder: Any, pointer: Any, n_bytes: int, array_ends: tuple[Any, Any]) -> Any:
    """`pointer`, or a harmless stand-in if so many bytes from it are not inside the array."""
    start = builder.ptrtoint(pointer, _I64)
    limits = [builder.ptrtoint(end, _I64) for end in array_ends]
    safe = builder.call(_bounds_checker(builder.module), [start, _I64(n_bytes), *limits])
    return builder.inttoptr(safe, pointer.type)
