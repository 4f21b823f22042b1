"""The Hamming and Jaccard distances, which count the features in which two rows differ.

For rows of bits, both follow from two counts: the bits that differ, and the ones in both rows.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import BYTES, DOUBLES, Rows
from fastproto._dense.distances import DistanceMatrix, LoopedMatrix, sum_over_rows
from fastproto._jit import COSTS, Array, cached_property
from fastproto._jit.compiling import inline
from fastproto._jit.ir import F64, I8, I32, I64, Emitter, Value, Variable, emitted
from fastproto._jit.run import ceil_div
from fastproto._metrics.metric import BitScreen, ColumnSummary, Metric, MetricDefinition
from fastproto._sparse import overlap

# Float64 rounds the integers in this range, which takes in 64-bit hashes and UUIDs.
_LEAST_ROUNDED_ID, _LARGEST_ID = 2.0**53, 2.0**128


@emitted(types.UniTuple(types.int64, 2))
def _count_bits(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    """The bits that differ, and the ones in both rows. A query's bytes may come as float64."""
    differing, ones = Variable(e.constant(0)), Variable(e.constant(0))
    for itemsize in e.cases(xs.itemsize, (BYTES, DOUBLES)):
        for at, lanes in e.spans(xs.width, (8, 1)):
            if itemsize == BYTES:
                x = xs.raw.row(i).load(at, lanes)
            else:
                x = xs.raw.row(i).view(F64).load(at, lanes).to(I32).to(I8)
            pair = x, zs.raw.row(j).load(at, lanes)
            x, z = (v.view(I64) if lanes > 1 else v.to(I64, unsigned=True) for v in pair)
            differing.value = differing.value + (x ^ z).count_ones()
            ones.value = ones.value + (x.count_ones() + z.count_ones())
    return e.pair(differing.value, ones.value)


class BitCounts(NamedTuple):
    n_bits: int
    is_jaccard: bool

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        differing, ones = _count_bits(xs, i, zs, j)
        return from_counts(self, differing, ones)


@inline
def from_counts(counts: BitCounts, differing: int, ones: int) -> float:
    in_either = (ones + differing) >> 1
    return differing / (max(1, in_either) if counts.is_jaccard else counts.n_bits)


@emitted(types.float64)
def _count_unequal(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    return sum_over_rows(e, xs, i, zs, j, lambda x, z: [x.equals(z).choose(x.like(0.0), 1.0)])


class UnequalCells(NamedTuple):
    unused: int = 0

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        return _count_unequal(xs, i, zs, j) / xs.width


@dataclasses.dataclass(frozen=True, eq=False)
class BitMetric(Metric):
    """A metric that is `counts` wherever rows are bits."""

    @property
    def counts(self) -> BitCounts:
        raise NotImplementedError

    def as_bits(self, prepared: Array) -> Array | None:
        raise NotImplementedError

    @cached_property
    def screen(self) -> BitScreen:
        return BitScreen(self.counts, self.as_bits)


@dataclasses.dataclass(frozen=True, eq=False)
class OnBits(BitMetric):
    """A bit-counting metric on packed bits, or on rows whose non-zero cells count as one."""

    is_jaccard: bool = False
    is_packed: bool = True

    @property
    def counts(self) -> BitCounts:
        return BitCounts(self.width * (8 if self.is_packed else 1), self.is_jaccard)

    @property
    def sparse_kind(self) -> int | None:
        return overlap.JACCARD if self.is_jaccard and not self.is_packed else None

    @property
    def exact(self) -> BitCounts:
        return self.counts

    @property
    def seconds_per_distance(self) -> float:
        return COSTS.distance + self.prepared_width * COSTS.vector_term

    @property
    def prepared_width(self) -> int:
        return ceil_div(self.counts.n_bits, 8)

    @property
    def copies_rows(self) -> bool:
        return not self.is_packed

    def check_values(self, block: Array) -> None:
        if not self.is_packed or block.dtype == np.uint8:
            return
        if len(others := block[block != block.clip(-128, 255).round()]):
            raise ValueError(f"packed=True takes bytes, as np.packbits gives, not {others[0]:g}.")

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        self.check_values(block)
        if not self.is_packed:
            return np.packbits(block != 0, 1)
        # A negative value is a byte that came as int8, and has the same bits in two's complement.
        return block if block.dtype == np.uint8 else block.astype(np.int16).astype(np.uint8)

    def as_bits(self, prepared: Array) -> Array:
        return prepared


class _HammingMatrix:
    """Counts bits for any queries that are bits, if the prototypes are."""

    def __init__(self, metric: "Hamming", prototypes: Array, bits: Array) -> None:
        self._as_bits = metric.as_bits
        self.seconds_per_distance = metric.seconds_per_distance
        self._by_cells = LoopedMatrix(metric.measure, prototypes, self.seconds_per_distance)
        self._by_bits = OnBits(metric.width, is_packed=False).matrix_to(bits)

    def fill(self, queries: Array, out: Array, workers: int, first_column: int = 0) -> bool:
        if (bits := self._as_bits(queries)) is None:
            return self._by_cells.fill(queries, out, workers, first_column)
        return self._by_bits.fill(bits, out, workers, first_column)


@dataclasses.dataclass(frozen=True, eq=False)
class Hamming(BitMetric):
    """The share of the features that differ, whatever their values."""

    exact = UnequalCells()

    @property
    def counts(self) -> BitCounts:
        return BitCounts(self.width, False)

    @property
    def seconds_per_distance(self) -> float:
        return COSTS.distance + self.width * COSTS.vector_term

    def check_values(self, block: Array) -> None:
        """Under other metrics rounding moves a distance a little. Here it decides equality."""
        if block.dtype != np.float64 or max(block.max(), -block.min()) < _LEAST_ROUNDED_ID:
            return
        sizes = np.abs(block)
        if len(ids := block[(sizes >= _LEAST_ROUNDED_ID) & (sizes <= _LARGEST_ID)]):
            raise ValueError(
                f"metric='hamming' cannot tell integers beyond 2^53 apart, such as {ids[0]:.6g}. "
                "Number the distinct values first, as np.unique(..., return_inverse=True) does."
            )

    def as_bits(self, prepared: Array) -> Array | None:
        if prepared.dtype == np.uint8:
            return np.packbits(prepared, 1) if prepared.max() <= 1 else None
        ones = prepared == 1
        return np.packbits(ones, 1) if (ones == prepared).all() else None

    def matrix_to(self, prepared: Array) -> DistanceMatrix:
        bits = self.as_bits(prepared)
        return super().matrix_to(prepared) if bits is None else _HammingMatrix(self, prepared, bits)


def _counting(summary: ColumnSummary, is_jaccard: bool, packed: Any = False) -> BitMetric:
    if not isinstance(packed, bool | np.bool_):
        raise ValueError(f"packed must be True or False, not {packed!r}.")
    width = summary.width
    return OnBits(width, is_jaccard, bool(packed)) if packed or is_jaccard else Hamming(width)


HAMMING = MetricDefinition(
    "hamming", functools.partial(_counting, is_jaccard=False), ("packed",), kernel_group="bits"
)
JACCARD = MetricDefinition(
    "jaccard", functools.partial(_counting, is_jaccard=True), ("packed",), kernel_group="bits"
)
