"""Minus the inner product, so that the nearest prototype has the greatest product.

The stream screens the products themselves. The other screens see a Euclidean distance. With M the
length of a shard's longest prototype, z is embedded as (z / M, sqrt(1 - z.z / M^2)) and x as
(x / |x|, 0). Both are unit vectors, so the square of their distance is 2 - 2 x.z / (M |x|).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, as_rows, read
from fastproto._data.table import LARGEST_VALUE, Table, split_rows
from fastproto._dense.distances import store_columns, sum_over_rows
from fastproto._dense.tiles import LinearMap
from fastproto._jit import COSTS, Array, Run, cached_property
from fastproto._jit.compiling import inline
from fastproto._jit.ir import F32, Emitter, Pointer, Value, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._metrics import metric
from fastproto._metrics.directionless import constant_rows
from fastproto._metrics.minkowski import Minkowski
from fastproto._sparse import overlap

_LARGEST_FACTOR = 1e150  # No sum of products of such values overflows.
_LEAST_SCREENED_LENGTH = 1e-140  # The products of shorter rows may lose digits to underflow.
# A prototype's added coordinate is dealt over one column for each so many features. Its range is
# then like theirs, and does not coarsen the integer codes.
_FEATURES_PER_ADDED_COLUMN = 128


@emitted(types.float64)
def _product(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    return sum_over_rows(e, xs, i, zs, j, lambda x, z: [x * z])


class Products(NamedTuple):
    # float64, for each embedded query: 1 / (M |x|). With 0, it was embedded as zeros, which are
    # equally far from every prototype.
    factors: Array

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        return 0.0 - _product(xs, i, zs, j)  # Plain negation would report -0.

    @inline
    def length_of(self, query: int, reported: float) -> float:
        if self.factors[query] == 0.0:
            return 1.0
        return math.sqrt(max(0.0, 2.0 + 2.0 * reported * self.factors[query]))


@Kernel
def _measure_rows(task: int, worker: int, rows: Rows, step: int, lengths: Array) -> None:
    for index in task_rows(task, step, len(lengths)):
        lengths[index] = math.sqrt(_product(rows, index, rows, index))


@emitted()
def _store_scaled(e: Emitter, rows: Rows, index: Value, factor: Value, out: Pointer) -> None:
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        out.store(at, (read(e, rows, index, at, lanes) * factor).to(F32))


@Kernel
def _embed_rows(
    task: int, worker: int, rows: Rows, factors: Array, added: Array, step: int, out: Array
) -> None:
    for index in task_rows(task, step, len(out)):
        _store_scaled(rows, index, factors[index], out[index])
        for column in range(rows.width, out.shape[1]):
            out[index, column] = added[index]


def _lengths(block: Array, workers: int) -> Array:
    lengths = np.empty(len(block))
    (n_tasks, step) = split_rows(block, workers, passes=2)
    _measure_rows(n_tasks, workers, as_rows(block), step, lengths)
    return lengths


def _reciprocals(lengths: Array) -> Array:
    """0 for a length that is too short to screen."""
    return 1 / np.where(lengths < _LEAST_SCREENED_LENGTH, np.inf, lengths)


class _ProductMatrix:
    def __init__(self, prototypes: Array) -> None:
        width = prototypes.shape[1]
        self._map = LinearMap(np.negative(prototypes, dtype=np.float64), np.zeros(width))
        self.seconds_per_distance = (width + 30) * COSTS.float64_term

    def fill(self, queries: Array, out: Array, workers: int, first_column: int = 0) -> bool:
        return store_columns(self._map(queries, workers), out, first_column)


@dataclasses.dataclass(frozen=True, eq=False)
class InnerProduct(metric.Metric):
    may_be_negative = True

    @cached_property
    def exact(self) -> Products:
        return Products(np.empty(0))

    @property
    def sparse_kind(self) -> int:
        return overlap.INNER_PRODUCT

    @cached_property
    def seconds_per_distance(self) -> float:
        return Minkowski(self.width).seconds_per_distance * COSTS.weighted_distance_ratio

    @property
    def reads_halves(self) -> bool:
        return True

    def check_values(self, block: Array) -> None:
        """A value that no metric takes is left to the table's check, which says where it is."""
        largest = max(block.max(), -block.min()) if block.dtype == np.float64 else 0.0
        if _LARGEST_FACTOR < largest <= LARGEST_VALUE:
            raise ValueError(
                f"metric='inner_product' takes values within ±{_LARGEST_FACTOR:g}, since the "
                "products of larger ones could overflow. Rescale the data."
            )

    def prepares_both_sides_alike(self, table: Table, run: Run) -> bool:
        return False

    @property
    def _embedded_width(self) -> int:
        return self.width + 1 + self.width // _FEATURES_PER_ADDED_COLUMN

    @cached_property
    def screen(self) -> metric.ProductScreen:
        width = self._embedded_width
        return metric.ProductScreen(
            Minkowski(width).norm, self._embed, embedded_bytes=4 * width + 24
        )

    def _embedded(self, block: Array, factors: Array, added: Array, workers: int) -> Array:
        out = np.empty((len(block), self._embedded_width), np.float32)
        n_tasks, step = split_rows(block, workers, passes=3)
        added = added / math.sqrt(out.shape[1] - self.width)
        _embed_rows(n_tasks, workers, as_rows(block), factors, added, step, out)
        return out

    def _embed(self, prototypes: Array, workers: int) -> tuple[Array, metric.QueryEmbedder]:
        lengths = _lengths(prototypes, workers)
        factor = float(_reciprocals(lengths.max()))
        margin = 2.0**-22 + math.sqrt((self.width + 8) * 2.0**-50)

        def embed_queries(queries: Array, workers: int) -> metric.EmbeddedQueries:
            own = _reciprocals(_lengths(queries, workers)) * (factor > 0)
            rows = self._embedded(queries, own, np.zeros(len(queries)), workers)
            return metric.EmbeddedQueries(rows, Products(own * factor), margin)

        added = np.sqrt(np.maximum(0, 1 - (lengths * factor) ** 2))
        factors = np.full(len(prototypes), factor)
        return self._embedded(prototypes, factors, added, workers), embed_queries

    @property
    def equidistant(self) -> Callable[[Array, int], Array]:
        return constant_rows

    @property
    def may_transpose_matrix(self) -> bool:
        return True

    def matrix_to(self, prepared: Array) -> _ProductMatrix:
        return _ProductMatrix(prepared)


INNER_PRODUCT = metric.MetricDefinition(
    "inner_product", lambda summary: InnerProduct(summary.width), may_be_negative=True
)
