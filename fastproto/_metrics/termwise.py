"""The metrics that follow from one or two sums of a term for each feature.

Such a metric's record has `float32_threshold`, and `terms(x, z, column)`. That emits the terms for
some cells of two rows, for both the exact distance and the float32 screen. If the record has an
array with a parameter for each prepared column, `column(array)` gives the values for those cells.
docs/proofs.md proves the thresholds.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import Rows, cell
from fastproto._data.sampling import spread_sample
from fastproto._dense.distances import PADDED_LANES, ColumnLoader, sums_over_padded_rows
from fastproto._dense.norms import SAFE_LEAST, SAFE_MOST
from fastproto._jit import COSTS, Array, cached_property
from fastproto._jit.compiling import ArrayField, FloatField, inline, record_method, serial
from fastproto._jit.ir import Emitter, Value, emitted
from fastproto._jit.memory import aligned_zeros
from fastproto._jit.run import round_up
from fastproto._metrics.metric import ColumnSummary, Metric, MetricDefinition, SumScreen
from fastproto._metrics.minkowski import as_feature_weights

_LARGEST_SCREENED, _LEAST_SCREENED = 1e15, 1e-30
_UNDERFLOW = 2.0**-60  # Its square is more than any one term loses to underflow.
_ORIGIN_SAMPLE = 64
_LARGEST_WEIGHTED, _MODERATE_WEIGHT = 1e12, 1e6  # Weighted squares within these fit float32.


@record_method
def float32_threshold(
    record: Any, largest: float, sign: float, worst: float
) -> tuple[float, float]:
    """(slope, intercept) such that sign * A <= slope * B + intercept, if a score is within `worst`.

    A and B are the float32 sums of the terms, and `largest` is the query's largest absolute cell.
    """
    raise NotImplementedError


@inline
def float32_rounding(width: float) -> float:
    """Twice the relative error of a float32 sum of so many terms."""
    return (width + 8) * 2.0**-23


@dataclasses.dataclass(frozen=True, eq=False)
class Termwise(Metric):
    """Prepares rows as `sums_over_padded_rows` wants them."""

    padding: ClassVar[float] = 0.0  # Two such cells add nothing to any sum.

    @property
    def seconds_per_distance(self) -> float:
        return COSTS.distance + self.prepared_width * COSTS.vector_term

    @property
    def prepared_width(self) -> int:
        return round_up(self.width, PADDED_LANES)

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        out = aligned_zeros((len(block), self.prepared_width), np.float64)
        out[:, : self.width] = block
        out[:, self.width :] = self.padding
        return out

    @cached_property
    def screen(self) -> SumScreen:
        return SumScreen(self.origin_for, self.can_screen, self.codes_for)

    def origin_for(self, prepared: Array) -> Array:
        return np.zeros(self.width)

    def can_screen(self, prepared: Array, largest: float) -> bool:
        return largest <= _LARGEST_SCREENED

    def codes_for(self, prepared: Array, origin: Array) -> tuple[Array, Array]:
        codes = np.empty((len(prepared), self.width), np.float32)
        with np.errstate(over="ignore"):
            np.subtract(prepared[:, : self.width], origin, out=codes, casting="same_kind")
        return codes, np.fmax.reduce(np.abs(codes), axis=1, initial=0)


@emitted(types.float64)
def _canberra(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    return sums_over_padded_rows(e, xs, i, zs, j, 1, RelativeGaps.terms)[0]


class RelativeGaps(NamedTuple):
    width: float

    @staticmethod
    def terms(x: Value, z: Value, column: ColumnLoader) -> list[Value]:
        size = abs(x) + abs(z)
        return [abs(x - z) / (size > 0.0).choose(size, 1.0)]

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        return _canberra(xs, i, zs, j)

    @inline
    def float32_threshold(self, largest: float, sign: float, worst: float) -> tuple[float, float]:
        return 0.0, worst + float32_rounding(self.width) * (3 + abs(worst))


@dataclasses.dataclass(frozen=True, eq=False)
class Canberra(Termwise):
    @property
    def exact(self) -> RelativeGaps:
        return RelativeGaps(float(self.width))

    def can_screen(self, prepared: Array, largest: float) -> bool:
        """However small a cell is, its term may be 1. So none may underflow."""
        is_tiny = (prepared < _LEAST_SCREENED) & (prepared > -_LEAST_SCREENED)
        return super().can_screen(prepared, largest) and not prepared[is_tiny].any()


@emitted(types.float64)
def _bray_curtis(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    gaps, sizes = sums_over_padded_rows(e, xs, i, zs, j, 2, GapsOverSizes.terms)
    return (gaps > 0.0).choose(gaps / sizes, 0.0)


class GapsOverSizes(NamedTuple):
    width: float

    @staticmethod
    def terms(x: Value, z: Value, column: ColumnLoader) -> list[Value]:
        return [abs(x - z), abs(x + z)]

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        return _bray_curtis(xs, i, zs, j)

    @inline
    def float32_threshold(self, largest: float, sign: float, worst: float) -> tuple[float, float]:
        error = float32_rounding(self.width) * (1 + abs(worst))
        if error > 0.5:
            return 0.0, math.inf
        return (worst + error) / (1 - sign * error), self.width * _UNDERFLOW**2 * (1 + abs(worst))


@dataclasses.dataclass(frozen=True, eq=False)
class BrayCurtis(Termwise):
    may_be_infinite = True  # A row is infinitely far from its negative.

    @property
    def exact(self) -> GapsOverSizes:
        return GapsOverSizes(float(self.width))


@emitted(types.UniTuple(types.float64, 2))
def _shared_squares(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    return e.pair(*sums_over_padded_rows(e, xs, i, zs, j, 2, SharedFeatures.terms))


@serial
def _shared_length(xs: Rows, i: int, zs: Rows, j: int) -> float:
    """The root of the sum of squares, where squares would leave float64's range."""
    length = 0.0
    for column in range(xs.width):
        gap = abs(cell(xs, i, column) - cell(zs, j, column))
        if gap > 0.0:
            length = math.hypot(length, gap)
    return length


class SharedFeatures(NamedTuple):
    width: float

    @staticmethod
    def terms(x: Value, z: Value, column: ColumnLoader) -> list[Value]:
        """The squared difference in a feature that both rows have, and 1 to count it."""
        square = (x - z) * (x - z)
        is_shared = square >= 0.0  # False for NaN.
        return [is_shared.choose(square, 0.0), is_shared.choose(square.like(1.0), 0.0)]

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        total, count = _shared_squares(xs, i, zs, j)
        if SAFE_LEAST <= total <= SAFE_MOST:
            return math.sqrt(total * (self.width / count))
        return _shared_length(xs, i, zs, j) * math.sqrt(self.width / count) if count else math.inf

    @inline
    def float32_threshold(self, largest: float, sign: float, worst: float) -> tuple[float, float]:
        if not abs(worst) < _LARGEST_SCREENED:
            return 0.0, math.inf
        gap = abs(worst) / math.sqrt(self.width) * (1 + sign * float32_rounding(self.width))
        gap = max(0.0, gap + sign * (2.0**-22 * largest + 2 * _UNDERFLOW))
        # Rows that share no feature have sums of zero, and the intercept shuts them out.
        return sign * gap * gap, -(_UNDERFLOW**2) / 8 if sign > 0 else 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class NanEuclidean(Termwise):
    padding = math.nan
    may_be_infinite = allows_nan = has_gapped_means = True

    @property
    def exact(self) -> SharedFeatures:
        return SharedFeatures(float(self.width))

    def origin_for(self, prepared: Array) -> Array:
        """A median, so that neither an offset nor an outlier takes up float32's digits."""
        sample = np.sort(spread_sample(prepared, _ORIGIN_SAMPLE)[:, : self.width], axis=0)
        middles = np.count_nonzero(sample == sample, axis=0) // 2  # NaN sorts last.
        return np.nan_to_num(sample[middles, np.arange(self.width)])


@emitted(types.UniTuple(types.float64, 2))
def _weighted_squares(
    e: Emitter, record: "WeightedFeatures", xs: Rows, i: Value, zs: Rows, j: Value
) -> Value:
    return e.pair(*sums_over_padded_rows(e, xs, i, zs, j, 2, record.terms))


class WeightedFeatures(NamedTuple):
    weights: ArrayField  # for each prepared column
    total_weight: FloatField

    def terms(self, x: Value, z: Value, column: ColumnLoader) -> list[Value]:
        return [term * column(self.weights) for term in SharedFeatures.terms(x, z, column)]

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        total, weight = _weighted_squares(self, xs, i, zs, j)
        length = math.sqrt(total)
        if not SAFE_LEAST <= total <= SAFE_MOST:
            length = 0.0
            for column in range(xs.width):
                gap = abs(cell(xs, i, column) - cell(zs, j, column))
                if gap > 0.0:
                    length = math.hypot(length, gap * math.sqrt(self.weights[column]))
        return length * math.sqrt(self.total_weight / weight) if weight else math.inf

    @inline
    def float32_threshold(self, largest: float, sign: float, worst: float) -> tuple[float, float]:
        if not abs(worst) < _LARGEST_WEIGHTED:
            return 0.0, math.inf
        width = float(len(self.weights))
        gap = abs(worst) / math.sqrt(self.total_weight) * (1 + sign * float32_rounding(width + 4))
        gap = max(0.0, gap + sign * (2.0**-22 * largest + 2 * _UNDERFLOW))
        return sign * gap * gap, width * _UNDERFLOW**2


@dataclasses.dataclass(frozen=True, eq=False)
class WeightedNanEuclidean(NanEuclidean):
    weights: Array

    @cached_property
    def exact(self) -> WeightedFeatures:  # type: ignore[override]
        padded = np.pad(self.weights, (0, self.prepared_width - self.width))
        return WeightedFeatures(padded, float(self.weights.sum()))

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        out = super().prepare(block, workers, queries=queries)
        out[:, np.flatnonzero(self.weights == 0)] = np.nan  # Else 0 could meet an infinite square.
        return out

    def can_screen(self, prepared: Array, largest: float) -> bool:
        used = self.weights[self.weights > 0]
        are_moderate = 1 / _MODERATE_WEIGHT <= used.min() <= used.max() <= _MODERATE_WEIGHT
        return bool(are_moderate and largest <= _LARGEST_WEIGHTED)


def _nan_euclidean(summary: ColumnSummary, w: Any = None) -> NanEuclidean:
    if w is None:
        return NanEuclidean(summary.width)
    if not (weights := as_feature_weights(w, summary.outline)).any():
        raise ValueError("w is zero for every feature.")
    return WeightedNanEuclidean(summary.width, weights)


CANBERRA = MetricDefinition("canberra", lambda summary: Canberra(summary.width))
BRAY_CURTIS = MetricDefinition("braycurtis", lambda summary: BrayCurtis(summary.width))
NAN_EUCLIDEAN = MetricDefinition("nan_euclidean", _nan_euclidean, ("w",), allows_nan=True)
