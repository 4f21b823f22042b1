"""A distance that is the user's own Numba function of two float64 rows.

Kernels call it by address, so they are compiled once for all such functions, and stay cached.
"""

import dataclasses
import functools
import hashlib
import inspect
import math
import time
from collections.abc import Callable, Hashable
from numbers import Number
from types import CodeType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import is_jitted

from fastproto._data.rows import Rows, as_rows
from fastproto._dense.distances import measure_pairs
from fastproto._jit import COSTS, Array, compat, notice
from fastproto._jit.compiling import inline
from fastproto._jit.ir import F64, Emitter, Value, call_address, emitted
from fastproto._jit.shield import shielded
from fastproto._metrics.metric import ColumnSummary, Metric, MetricDefinition

_ROW = types.CPointer(types.float64)
_TIMED_ROWS = 8


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _frozen(value: Any, seen: tuple[Any, ...] = (), names: tuple[str, ...] = ()) -> Hashable:
    """What Numba would compile into a function that refers to this value, as a key."""
    if any(value is each for each in seen):
        return None
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, tuple):
        return type(value), *(_frozen(each, seen, names) for each in value)
    if inspect.ismodule(value):
        attributes = tuple(vars(value)[name] for name in names if name in vars(value))
        return value, _frozen(attributes, (*seen, value), names)
    if isinstance(value, Number):
        return type(value), repr(value)
    return value if isinstance(value, Hashable) else id(value)


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return sum(map(_names_in, inner), code.co_names)


_DISPATCHERS: dict[Hashable, Any] = {}


def _as_dispatcher(function: Any) -> Any:
    """A plain function is compiled once, and again only if a variable that it reads has changed."""
    if is_jitted(function):
        return function
    names = _names_in(function.__code__)
    variables = (
        *(function.__globals__.get(name) for name in names),
        *(cell.cell_contents for cell in function.__closure__ or ()),
        function.__defaults__,
    )
    key = function.__code__, _frozen(variables, names=names)
    if key not in _DISPATCHERS:
        dispatcher = numba.njit(function)
        _callback(dispatcher)  # Now, while the variables have the values that the key records.
        _DISPATCHERS[key] = dispatcher
    return _DISPATCHERS[key]


def _declared_type(function: Any) -> np.dtype[Any] | None:
    """The type of row that a function with its own signatures takes, if it takes no float64."""
    rows = (each[0] for each in compat.fixed_signatures(function) if each)
    declared = [np.dtype(str(row.dtype)) for row in rows if isinstance(row, types.Array)]
    if not declared or np.float64 in declared:
        return None
    return max(declared, key=lambda each: (each.kind == "f", each.itemsize))


@functools.cache  # The machine code lasts only as long as this object does.
def _callback(function: Any) -> Any:
    if (declared := _declared_type(function)) is None:
        as_row = numba.njit(lambda cells, width: numba.carray(cells, width))
    else:
        as_row = numba.njit(lambda cells, width: numba.carray(cells, width).astype(declared))

    def distance(x: Any, z: Any, width: int) -> float:
        try:
            return function(as_row(x, width), as_row(z, width))
        except Exception:  # It could not pass through the kernel.
            return math.nan

    try:
        with notice.while_compiling(is_users_function=True):
            return shielded(numba.cfunc(types.float64(_ROW, _ROW, types.int64)), distance)
    except compat.CompilingError as error:
        raise TypeError(
            f"Numba cannot compile the metric {_name_of(function)} as a function from two float64 "
            "rows to a number. The estimators in fastproto.neighbors take any Python function."
        ) from error


@emitted(types.float64)
def _call(e: Emitter, address: Value, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    return call_address(address, F64, xs.raw.row(i), zs.raw.row(j), xs.width)


class CalledFunction(NamedTuple):
    address: int
    failed: Array  # bool (1,)

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        found = _call(self.address, xs, i, zs, j)
        if math.isnan(found):
            self.failed[0] = True
        return found


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class UsersFunction(Metric):
    function: Callable[..., float]  # A Numba dispatcher, which pickles.
    seconds: float = COSTS.distance

    may_be_negative = may_be_infinite = allows_nan = True

    @property
    def exact(self) -> CalledFunction:
        return CalledFunction(_callback(self.function).address, np.zeros(1, bool))

    def check_record(self, exact: CalledFunction) -> None:
        if exact.failed[0]:
            raise ValueError(
                f"The metric {_name_of(self.function)} returned NaN, or raised an exception, for "
                "some pair of rows."
            )

    @property
    def seconds_per_distance(self) -> float:
        return self.seconds

    def check_values(self, block: Array) -> None:
        declared = _declared_type(self.function)
        if declared is None or np.can_cast(block.dtype, declared):
            return
        with np.errstate(all="ignore"):
            if not np.array_equal(block.astype(declared), block, equal_nan=True):
                raise ValueError(
                    f"The metric {_name_of(self.function)} is declared for {declared} rows, which "
                    "cannot hold these values. Convert the rows, or drop its signature."
                )

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        """A copy, which keeps the caller's rows out of the function's reach."""
        self.check_values(block)
        return np.array(block, np.float64)


def _timed(function: Any, summary: ColumnSummary) -> UsersFunction:
    """Time the function, since that sizes the steps between which Ctrl-C gets through."""
    metric = UsersFunction(summary.width, function=function)
    sample = summary.first_rows(_TIMED_ROWS)
    rows = as_rows(metric.prepare(sample, 1, queries=False))
    measure_pairs(metric.exact, rows, rows, 1, metric.seconds, 1)  # This one compiles.
    start = time.perf_counter()
    measure_pairs(metric.exact, rows, rows, len(sample), metric.seconds, 1)
    seconds = (time.perf_counter() - start) / len(sample) ** 2
    return dataclasses.replace(metric, seconds=max(seconds, metric.seconds))


def definition_for(function: Any) -> MetricDefinition:
    if not (is_jitted(function) or inspect.isfunction(function)):
        raise TypeError(
            f"Numba cannot compile the metric {_name_of(function)}, which is not a Python "
            "function. The estimators in fastproto.neighbors take any callable."
        )

    def fit(summary: ColumnSummary) -> UsersFunction:
        return _timed(_as_dispatcher(function), summary)

    return MetricDefinition(
        _name_of(function),
        fit,
        needs_first_rows=True,
        kernel_group="function",
        allows_nan=True,
        may_be_negative=True,
    )
