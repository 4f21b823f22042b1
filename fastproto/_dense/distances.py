"""Exact distances under any metric, one pair at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastproto._data.rows import Rows, read
from fastproto._jit import Array
from fastproto._jit.compiling import Record, optional_record_method, record_method
from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task


@record_method
def distance(metric: Record, queries: Rows, i: int, prototypes: Rows, j: int) -> float:
    """The float64 distance between prepared query i and prepared prototype j.

    `metric` is a metric's `exact` record. Every distance that a search reports comes from here,
    which is why all engines agree bit for bit.
    """
    raise NotImplementedError


@record_method
def length_of(metric: Record, query: int, reported: float) -> float:
    """The length between embedded rows that this distance from the query stands for.

    A metric's record needs this only if the screens serve it.
    """
    raise NotImplementedError


@optional_record_method
def for_section(metric: Record, part: int) -> Record:
    """The record that measures one section of the prototypes. For most metrics it is the same."""
    return metric


def too_large(dtype: Any) -> ValueError:
    advice = "Rescale the data, or change the metric or its parameters."
    return ValueError(f"A distance is too large for {dtype}. {advice}")


def refuse_overflow(distances: Array) -> None:
    if distances.size and distances.max() == np.inf:
        raise too_large(distances.dtype)


class _PairList(NamedTuple):
    """Pair p is query `p // per_query` with prototype `p % n_prototypes`."""

    metric: Record
    queries: Rows
    prototypes: Rows
    per_query: int


@Kernel
def _measure_pairs(task: int, worker: int, pairs: _PairList, step: int, out: Array) -> None:
    (i, n_done) = divmod(task * step, pairs.per_query)
    j = task * step % len(pairs.prototypes.raw)
    for pair in task_rows(task, step, len(out)):
        out[pair] = distance(pairs.metric, pairs.queries, i, pairs.prototypes, j)
        i, n_done = (i + 1, 0) if n_done + 1 == pairs.per_query else (i, n_done + 1)
        j = 0 if j + 1 == len(pairs.prototypes.raw) else j + 1


def measure_pairs(
    metric: Any, queries: Rows, prototypes: Rows, per_query: int, seconds: float, workers: int
) -> Array:
    """(queries, per_query) distances, each query taking the next prototypes in turn.

    The prototypes start again when they run out. `seconds` is the time for one distance.
    """
    out = np.empty(len(queries.raw) * per_query)
    step = rows_per_task(len(out), seconds, workers)
    pairs = _PairList(metric, queries, prototypes, per_query)
    _measure_pairs(ceil_div(len(out), step), workers, pairs, step, out)
    return out.reshape(len(queries.raw), per_query)


class DistanceMatrix(Protocol):
    """Prepared prototypes, ready to have their distances to many queries taken."""

    seconds_per_distance: float

    def fill(self, queries: Array, out: Array, workers: int, first_column: int = 0) -> bool:
        """Write the distances into the C-ordered `out`, from `first_column` on.

        Returns False only if every one of them is a number within float32's range.
        """


class LoopedMatrix:
    """The `DistanceMatrix` of a metric that has no tile of its own.

    `measure(queries, prototypes, per_query, workers)` is its `measure_pairs`.
    """

    def __init__(
        self, measure: Callable[..., Array], prototypes: Array, seconds_per_distance: float
    ) -> None:
        self._measure = measure
        self._prototypes = prototypes
        self.seconds_per_distance = seconds_per_distance

    def fill(self, queries: Array, out: Array, workers: int, first_column: int = 0) -> bool:
        found = self._measure(queries, self._prototypes, len(self._prototypes), workers)
        return store_columns(found, out, first_column)


def store_columns(distances: Array, out: Array, first_column: int) -> bool:
    """`DistanceMatrix.fill`, for distances that are already worked out."""
    try:
        with np.errstate(over="raise"):
            out[:, first_column : first_column + distances.shape[1]] = distances
    except FloatingPointError:
        raise too_large(out.dtype) from None
    return True


PADDED_LANES = 8  # Padded rows are float64, in whole vectors of this many cells.

# From the two rows' cells to one term for each sum.
Terms = Callable[[Value, Value], Sequence[Value]]
# From an array with a value for each column, to the values for the cells at hand, in their type.
ColumnLoader = Callable[[Pointer], Value]
ColumnTerms = Callable[[Value, Value, ColumnLoader], Sequence[Value]]


def _add(totals: Sequence[Variable], terms: Sequence[Value]) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.value = total.value + term


def sum_over_rows(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value, term: Terms) -> Value:
    """Emit one sum, over rows of any type and width."""
    total = Variable(e.constant(0.0, F64, 16))
    start = e.constant(0)
    for lanes in (16, 4, 1):
        total = Variable(total.value.fold(Value.__add__, lanes))
        stop = xs.width & -lanes
        for at in e.loop(start, stop, lanes):
            _add([total], term(read(e, xs, i, at, lanes), read(e, zs, j, at, lanes)))
        start = stop
    return total.value


def sums_over_padded_rows(
    e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value, n_sums: int, terms: ColumnTerms
) -> list[Value]:
    """Emit several sums over padded rows. With no types to tell apart, that is much quicker."""
    x, z = xs.raw.row(i).view(F64), zs.raw.row(j).view(F64)
    totals = [Variable(e.constant(0.0, F64, PADDED_LANES)) for _ in range(n_sums)]
    for at in e.loop(0, xs.width, PADDED_LANES):
        load = functools.partial(Pointer.load, offset=at, lanes=PADDED_LANES)
        _add(totals, terms(load(x), load(z), load))
    return [total.value.fold(Value.__add__) for total in totals]
