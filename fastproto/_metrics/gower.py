"""Gower's distance: the weighted mean of a term for each column that both rows have.

A column is *ranged* if its term is the cells' difference over its range, and *matched* if its term
is 0 for equal cells and 1 for others. One formula serves both: a difference above the column's
limit counts as 1. That limit is 0 for a matched column. For ordered categories it is the number of
ranks, so that a category with no rank differs from all others by 1.

A search first sums the terms in float32, to discard most pairs. docs/proofs.md, under "Float32
terms", derives that screen's codes and threshold.
"""

import dataclasses
import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.arrays import scaled_below_one
from fastproto._data.column_types import BOOLEAN, CATEGORY, EXACT_INTEGERS, ORDERED
from fastproto._data.parameters import is_numbered, named_values
from fastproto._data.rows import Rows
from fastproto._data.table import Table
from fastproto._dense.distances import ColumnLoader, sums_over_padded_rows
from fastproto._jit import Array, cached_property
from fastproto._jit.compiling import ArrayField, inline
from fastproto._jit.ir import Emitter, Value, emitted
from fastproto._metrics.metric import ColumnSummary, MetricDefinition, SumScreen
from fastproto._metrics.minkowski import as_feature_weights
from fastproto._metrics.ranges import RANGES, Ranges
from fastproto._metrics.termwise import Termwise, float32_rounding

_LARGEST_CODE = 1e15
_LARGEST_CUTOFF = 1e30
_UNDERFLOW = 2.0**-120


@emitted(types.float64)
def _gower(e: Emitter, record: "GowerTerms", xs: Rows, i: Value, zs: Rows, j: Value) -> Value:
    def terms(x: Value, z: Value, column: ColumnLoader) -> list[Value]:
        difference = abs(x - z)
        weight = column(record.weights)
        term = (difference > column(record.limits)).choose(
            difference.like(1.0), difference / column(record.ranges)
        )
        is_shared = difference >= 0.0  # False for NaN.
        return [is_shared.choose(weight * term, 0.0), is_shared.choose(weight, 0.0)]

    total, weight = sums_over_padded_rows(e, xs, i, zs, j, 2, terms)
    return (weight > 0.0).choose(total / weight, math.inf)


class GowerTerms(NamedTuple):
    """Each array has a value for each prepared column."""

    weights: ArrayField  # Each is at most 1.
    ranges: ArrayField  # 1 for a matched column
    limits: ArrayField
    caps: ArrayField  # The most that the screen counts: the weight for categories, and else inf.

    def terms(self, x: Value, z: Value, column: ColumnLoader) -> list[Value]:
        """The screen's, on codes that are weighted already. The first is only a lower bound."""
        difference = abs(x - z)
        is_shared = difference >= 0.0
        capped = difference.min(column(self.caps))
        return [is_shared.choose(capped, 0.0), is_shared.choose(column(self.weights), 0.0)]

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        return _gower(self, xs, i, zs, j)

    @inline
    def float32_threshold(self, largest: float, sign: float, worst: float) -> tuple[float, float]:
        if not worst < _LARGEST_CUTOFF:
            return 0.0, math.inf
        width = float(len(self.weights))
        slope = worst * (1 + 2 * float32_rounding(width)) + 2.0**-22 * largest
        return slope, width * _UNDERFLOW * (1 + slope)


@dataclasses.dataclass(frozen=True, eq=False)
class Gower(Termwise):
    weights: Array  # Each is at most 1.
    lows: Array
    ranges: Array  # 0 for a matched column
    limits: Array

    padding = math.nan
    may_be_infinite = allows_nan = True

    @cached_property
    def exact(self) -> GowerTerms:
        caps = np.where(self.limits < np.inf, self.weights, np.inf)
        fields = self.weights, np.where(self.ranges > 0, self.ranges, 1.0), self.limits, caps
        padding = 0, self.prepared_width - self.width
        return GowerTerms(*(np.pad(each, padding, constant_values=1.0) for each in fields))

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        out = super().prepare(block, workers, queries=queries)
        out[:, np.flatnonzero(self.weights == 0)] = np.nan  # Else 0 could meet an infinite term.
        return out

    @cached_property
    def screen(self) -> SumScreen:
        return SumScreen(self.origin_for, self.can_screen, self.codes_for, is_lower_bound=True)

    def origin_for(self, prepared: Array) -> Array:
        return self.lows

    def can_screen(self, prepared: Array, largest: float) -> bool:
        return True

    def codes_for(self, prepared: Array, origin: Array) -> tuple[Array, Array]:
        """Clipping brings no two cells further apart, so the bound holds for any rows."""
        with np.errstate(over="ignore"):
            shares = (prepared[:, : self.width] - origin) / self.exact.ranges[: self.width]
        np.clip(shares, -_LARGEST_CODE, _LARGEST_CODE, out=shares)
        # Equal cells have equal codes, so the rounding of a matched column's costs nothing.
        largest = np.fmax.reduce(np.abs(shares[:, self.ranges > 0]), axis=1, initial=0)
        return np.multiply(shares, self.weights, out=shares).astype(np.float32), largest


def _position(key: Any, outline: Table, name: str) -> int:
    """Of a column that is given by name or, if none has that name, by position."""
    names = [] if outline.columns is None else outline.columns.tolist()
    if names.count(key) > 1:
        raise ValueError(f"{name} names the column {key!r}, which is there more than once.")
    if key in names:
        return names.index(key)
    if isinstance(key, Integral) and 0 <= int(key) < outline.width:
        return int(key)
    raise ValueError(f"{name} names {key!r}, which is not a column of {outline.name}.")


def _weights(w: Any, outline: Table) -> Array:
    """A column that a mapping does not name has weight 1."""
    if w is None:
        return np.ones(outline.width)
    if (named := named_values(w)) is not None and not (
        is_numbered(named[0]) and len(w) == outline.width
    ):
        w = [1] * outline.width
        for key, weight in zip(*named, strict=True):
            w[_position(key, outline, "w")] = weight
    weights = as_feature_weights(w, outline)
    if not weights.any():
        raise ValueError("w is zero for every column.")
    return scaled_below_one(weights)


def _listed(categorical: Any, outline: Table) -> Array:
    """A mask of the columns that `categorical` lists."""
    is_single = isinstance(categorical, str) or not isinstance(categorical, Iterable)
    keys = [] if categorical is None else [categorical] if is_single else list(categorical)
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != outline.width:
            raise ValueError(f"categorical is a mask of {len(keys)} columns, not {outline.width}.")
        return np.array(keys)
    return np.isin(range(outline.width), [_position(key, outline, "categorical") for key in keys])


def _fit(summary: ColumnSummary, w: Any = None, categorical: Any = None) -> Gower:
    assert isinstance(summary.moments, Ranges)
    lows, highs, column_types, _ = summary.moments
    outline = summary.outline
    outline.require_dense_rows()
    kinds = np.array([each.kind for each in column_types])
    is_listed = _listed(categorical, outline)
    is_number = np.array([each.holds_numbers and not each.has_categories for each in column_types])
    if (is_rounded := is_listed & is_number & (np.fmax(-lows, highs) >= EXACT_INTEGERS)).any():
        at = int(is_rounded.argmax())
        name = at if outline.columns is None else outline.columns[at]
        raise ValueError(
            f"Column {name!r} is categorical, but float64 cannot tell its large numbers apart. "
            "Convert it to text."
        )
    is_ranged = (highs > lows) & ~is_listed & (kinds != CATEGORY) & (kinds != BOOLEAN)
    n_ranks = np.array([each.n_ranks for each in column_types], np.float64)
    limits = np.where(is_ranged, np.where(kinds == ORDERED, n_ranks, np.inf), 0.0)
    ranges = np.where(is_ranged, highs - lows, 0.0)
    return Gower(outline.width, _weights(w, outline), np.nan_to_num(lows), ranges, limits)


GOWER = MetricDefinition(
    "gower",
    _fit,
    ("w", "categorical"),
    moment_detail=lambda params: RANGES,
    allows_nan=True,
    is_mixed=True,
)
