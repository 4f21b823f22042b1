"""The metrics that add up a term for each feature, and that no screen bounds."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import Rows, cell
from fastproto._dense.norms import SAFE_LEAST, SAFE_MOST
from fastproto._dense.pair_sums import PADDED_LANES, sums_over_padded_rows
from fastproto._jit.compiling import inline, serial
from fastproto._jit.costs import COSTS
from fastproto._jit.ir import Emitter, Value, emitted
from fastproto._jit.memory import Array, aligned_zeros
from fastproto._jit.run import round_up
from fastproto._metrics.metric import Metric, MetricDefinition


@dataclasses.dataclass(frozen=True, eq=False)
class _Termwise(Metric):
    """Prepares rows as `sums_over_padded_rows` wants them."""

    padding: ClassVar[float] = 0.0  # Two such cells add nothing to any sum.
    copies_rows = True

    @property
    def seconds_per_distance(self) -> float:
        return COSTS.distance + self.prepared_width * COSTS.vector_term

    @property
    def prepared_width(self) -> int:
        return round_up(self.width, PADDED_LANES)

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        out = aligned_zeros((len(block), self.prepared_width), np.float64)
        out[:, : self.width], out[:, self.width :] = block, self.padding
        return out


@emitted(types.float64)
def _canberra(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    def terms(x: Value, z: Value) -> list[Value]:
        size = abs(x) + abs(z)
        return [abs(x - z) / (size > 0.0).choose(size, 1.0)]

    return sums_over_padded_rows(e, xs, i, zs, j, 1, terms)[0]


class RelativeGaps(NamedTuple):
    unused: int = 0

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        return _canberra(xs, i, zs, j)


@dataclasses.dataclass(frozen=True, eq=False)
class Canberra(_Termwise):
    exact = RelativeGaps()


@emitted(types.float64)
def _bray_curtis(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    gaps, sizes = sums_over_padded_rows(e, xs, i, zs, j, 2, lambda x, z: [abs(x - z), abs(x + z)])
    return (gaps > 0.0).choose(gaps / sizes, 0.0)


class GapsOverSizes(NamedTuple):
    unused: int = 0

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        return _bray_curtis(xs, i, zs, j)


@dataclasses.dataclass(frozen=True, eq=False)
class BrayCurtis(_Termwise):
    exact = GapsOverSizes()
    may_be_infinite = True  # A row is infinitely far from its negative.


@emitted(types.UniTuple(types.float64, 2))
def _shared_squares(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    """The sum of squared differences over the features that both rows have, and their number."""

    def terms(x: Value, z: Value) -> list[Value]:
        square = (x - z) * (x - z)
        is_shared = square >= 0.0  # False for NaN.
        return [is_shared.choose(square, 0.0), is_shared.choose(square.like(1.0), 0.0)]

    return e.pair(*sums_over_padded_rows(e, xs, i, zs, j, 2, terms))


@serial
def _shared_length(xs: Rows, i: int, zs: Rows, j: int) -> float:
    """The root of that sum, where squares would leave float64's range."""
    length = 0.0
    for column in range(xs.width):
        gap = abs(cell(xs, i, column) - cell(zs, j, column))
        if gap > 0.0:
            length = math.hypot(length, gap)
    return length


class SharedFeatures(NamedTuple):
    width: float

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        total, count = _shared_squares(xs, i, zs, j)
        if SAFE_LEAST <= total <= SAFE_MOST:
            return math.sqrt(total * (self.width / count))
        return _shared_length(xs, i, zs, j) * math.sqrt(self.width / count) if count else math.inf


@dataclasses.dataclass(frozen=True, eq=False)
class NanEuclidean(_Termwise):
    padding = math.nan
    may_be_infinite = allows_nan = True

    @property
    def exact(self) -> SharedFeatures:
        return SharedFeatures(float(self.width))


CANBERRA = MetricDefinition("canberra", lambda data: Canberra(data.prototypes.width))
BRAY_CURTIS = MetricDefinition("braycurtis", lambda data: BrayCurtis(data.prototypes.width))
NAN_EUCLIDEAN = MetricDefinition(
    "nan_euclidean", lambda data: NanEuclidean(data.prototypes.width), allows_nan=True
)
