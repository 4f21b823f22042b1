"""Exact distances under any metric, one pair at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastproto._data.rows import Rows
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.records import record_method
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task


@record_method
def distance(metric: Any, queries: Rows, i: int, prototypes: Rows, j: int) -> float:
    """The float64 distance between prepared query i and prepared prototype j.

    `metric` is a metric's `exact` record. Every distance that a search reports comes from here,
    which is why all engines agree bit for bit.
    """
    raise NotImplementedError


@record_method
def length_of(metric: Any, query: int, reported: float) -> float:
    """The length between embedded rows that this distance from the query stands for.

    A metric's record needs this only if the screens serve it.
    """
    raise NotImplementedError


def too_large(dtype: Any) -> ValueError:
    advice = "Rescale the data, or change the metric or its parameters."
    return ValueError(f"A distance is too large for {dtype}. {advice}")


def refuse_overflow(distances: Array) -> None:
    if distances.size and distances.max() == np.inf:
        raise too_large(distances.dtype)


class _PairList(NamedTuple):
    """Pair p is query `p // per_query` with prototype `p % n_prototypes`."""

    metric: Any
    queries: Rows
    prototypes: Rows
    per_query: Any


@Kernel
def _measure_pairs(task: int, worker: int, pairs: _PairList, step: int, out: Array) -> None:
    (i, n_done), j = divmod(task * step, pairs.per_query), task * step % len(pairs.prototypes.raw)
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
        self._measure, self._prototypes = measure, prototypes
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
