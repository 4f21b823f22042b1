"""The one function through which Python calls every kernel.

It checks a tuple of arguments against a table, copies their values into a flat *frame*, releases
the GIL and runs the kernel's worker loop on that frame. Numba would compile such a wrapper for each
kernel, tie it to one version of Python, and spend microseconds on each call working out types.

It uses only Python's stable ABI, and the fields of an array that NumPy's own macros read.
"""

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import binding, ir

from fastproto._jit import faults
from fastproto._jit.ir import (
    I8,
    I32,
    I64,
    Emitter,
    Pointer,
    Value,
    Variable,
    c_function,
    call,
    call_address,
)
from fastproto._jit.routines import Routine
from fastproto._jit.signatures import type_of

# A frame is int64 words: these three, then each number, and each array's address and shape.
NEXT_TASK, N_TASKS, OUTCOME, FIRST_ARGUMENT = range(4)
# The outcomes of a launch. FLAGGED means that some task returned True.
OTHER_TYPES, DONE, FLAGGED, FAULT = range(4)
_MOST_WORDS = 256  # in a frame, and also the most objects among one call's arguments

# A table starts with these words, and then has one row for each object, parents first.
_WORKER_LOOP, _N_ROWS, _OBJECT_HEADER, _FIRST_ROW = range(4)
_PARENT, _PLACE, _CLASS, _KIND, _LENGTH, _SCALAR_CLASS, _ROW_WORDS = range(7)
_NONE, _BOOL, _INT, _FLOAT, _TUPLE, _ARRAY = range(6)
_KINDS = {None: _NONE, bool: _BOOL, int: _INT, float: _FLOAT}

# In words from the end of the object header: fields of NumPy's PyArrayObject and PyArray_Descr.
_DATA, _NDIM, _SHAPE, _DESCR, _FLAGS = 0, 1, 2, 5, 6
_TYPE_OBJECT, _BYTE_ORDER_BYTE = 0, 10
_C_CONTIGUOUS = 1
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")

_PYTHON_FUNCTIONS = (
    *("PyBytes_AsString", "PyErr_Occurred", "PyEval_RestoreThread", "PyEval_SaveThread"),
    *("PyFloat_AsDouble", "PyLong_AsLongLong", "PyLong_FromLongLong", "PyObject_IsTrue"),
    *("PyTuple_GetItem", "PyTuple_Size"),
)
_METH_FASTCALL = 0x80

# (driver's address or 0, tasks, workers, arguments) gives the outcome.
Launcher = Callable[[int, int, int, tuple[Any, ...]], int]


def _python(name: str, *arguments: Value, result: Any = I64) -> Value:
    """Emit a call of Python's C API, with each pointer as an integer."""
    return call(f"fastproto_{name}", result, *arguments)


def _emit_unpack_array(
    e: Emitter, fields: Pointer, header: Value, row: Pointer, frame: Pointer
) -> Value:
    """Store the array's address and shape. Returns whether it has the row's type."""
    descr = Pointer.at(fields.load(_DESCR)) + header
    ndim = row.load(_LENGTH)
    matches = (fields + _NDIM).view(I32).load().equals(ndim)
    matches &= ((fields + _FLAGS).view(I32).load() & _C_CONTIGUOUS) > 0
    matches &= descr.load(_TYPE_OBJECT).equals(row.load(_SCALAR_CLASS))
    matches &= ~descr.view(I8).load(_BYTE_ORDER_BYTE).equals(_SWAPPED)
    frame.store(0, fields.load(_DATA))
    for axis in e.loop(0, matches.choose(ndim, 0)):
        frame.store(axis + 1, Pointer.at(fields.load(_SHAPE)).load(axis))
    return matches


def _emit_unpack(e: Emitter, table: Pointer, objects: Pointer, frame: Pointer) -> None:
    """Fill the frame, or return OTHER_TYPES. `objects` starts with the tuple of arguments."""
    header = table.load(_OBJECT_HEADER)
    word = Variable(e.constant(FIRST_ARGUMENT))

    def require(condition: Value) -> None:
        with e.when(~condition, likely=False):
            e.return_early(_python("PyLong_FromLongLong", e.constant(OTHER_TYPES)))

    def append(value: Value) -> None:
        frame.store(word.value, value)
        word.value = word.value + 1

    for at in e.loop(0, table.load(_N_ROWS)):
        row = table + (at * _ROW_WORDS + _FIRST_ROW)
        with e.when(at > 0):
            parent = objects.load(row.load(_PARENT))
            objects.store(at, _python("PyTuple_GetItem", parent, row.load(_PLACE)))
        item = objects.load(at)
        fields = Pointer.at(item) + header
        require(fields.load(-1).equals(row.load(_CLASS)))  # The header ends with the class.
        for kind in e.cases(row.load(_KIND), range(_BOOL, _ARRAY + 1), ignore_others=True):
            if kind == _BOOL:
                append(_python("PyObject_IsTrue", item, result=I32).to(I64))
            elif kind == _INT:
                append(_python("PyLong_AsLongLong", item))
            elif kind == _FLOAT:
                append(_python("PyFloat_AsDouble", item, result=ir.DoubleType()).view(I64))
            elif kind == _TUPLE:
                require(_python("PyTuple_Size", item).equals(row.load(_LENGTH)))
            else:
                require(_emit_unpack_array(e, fields, header, row, frame + word.value))
                word.value = word.value + row.load(_LENGTH) + 1


def _launcher_module(symbol: str) -> binding.ModuleRef:
    e, (table_object, given, _) = c_function(symbol, 3, I64)
    builder = e.builder
    table = Pointer.at(_python("PyBytes_AsString", table_object))
    arguments = Pointer.at(given)
    objects, frame = (e.stack_words(_MOST_WORDS) for _ in range(2))

    objects.store(0, arguments.load(3))
    _emit_unpack(e, table, objects, frame)
    driver, n_tasks, workers = (_python("PyLong_AsLongLong", arguments.load(i)) for i in range(3))
    with e.when(~e.call("fastproto_PyErr_Occurred", I64).equals(0)):
        e.return_early(e.constant(0))  # An integer was too large.
    frame.store(NEXT_TASK, e.constant(0))
    frame.store(N_TASKS, n_tasks)
    frame.store(OUTCOME, e.constant(DONE))
    faults_before = Value(builder, faults.emit_count(builder))

    thread_state = e.call("fastproto_PyEval_SaveThread", I64)
    worker_loop = table.load(_WORKER_LOOP)
    for is_serial in e.cases(driver.equals(0), (False, True), ignore_others=True):
        if is_serial:
            call_address(worker_loop, ir.VoidType(), frame.address, e.constant(0))
        else:
            call_address(driver, ir.VoidType(), worker_loop, frame.address, workers)
    e.instruction("fastproto_PyEval_RestoreThread", thread_state)
    is_sound = Value(builder, faults.emit_count(builder)).equals(faults_before)
    e.return_early(_python("PyLong_FromLongLong", is_sound.choose(frame.load(OUTCOME), FAULT)))
    return binding.parse_assembly(str(builder.module))


LAUNCHER = Routine("launcher", "", _launcher_module)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_DEFINITION = _MethodDef(b"launch", None, _METH_FASTCALL, None)
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
for _name in _PYTHON_FUNCTIONS:
    _address = ctypes.cast(ctypes.pythonapi[_name], ctypes.c_void_p).value
    binding.add_symbol(f"fastproto_{_name}", _address)

_KNOWN_CLASSES: set[type] = set()  # Tables hold their addresses, so they must stay alive.


def _table_rows(arguments: tuple[Any, ...]) -> Iterator[tuple[int, ...]]:
    """A row for each object, depth first, which is the order of a frame's words."""
    waiting: list[tuple[int, int, Any]] = [(0, 0, arguments)]
    for row in itertools.count():
        if not waiting:
            return
        parent, place, value = waiting.pop()
        _KNOWN_CLASSES.add(type(value))
        head = parent, place, id(type(value))
        if isinstance(value, tuple):
            yield *head, _TUPLE, len(value), 0
            waiting += [(row, at, item) for at, item in enumerate(value)][::-1]
        elif isinstance(value, np.ndarray):
            yield *head, _ARRAY, value.ndim, id(value.dtype.type)
        else:
            yield *head, _KINDS[type_of(value)], 0, 0


def launcher_for(arguments: tuple[Any, ...], worker_loop: int) -> Launcher:
    """A function that runs this worker loop on any arguments of the very same classes."""
    rows = list(_table_rows(arguments))
    n_words = FIRST_ARGUMENT + sum(1 + row[_LENGTH] for row in rows if row[_KIND] != _TUPLE)
    if max(len(rows), n_words) > _MOST_WORDS:
        raise TypeError("A kernel's arguments have too many fields.")
    words = [worker_loop, len(rows), object.__basicsize__ // 8, *itertools.chain(*rows)]
    _DEFINITION.function = LAUNCHER.address()
    return _new_builtin(ctypes.addressof(_DEFINITION), np.array(words, np.uint64).tobytes(), None)
