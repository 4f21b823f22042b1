"""The metrics that are a weighted p-norm of the difference between two rows."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import numpy as np

from fastproto._data.arrays import as_finite_array
from fastproto._data.names import entries_by_name
from fastproto._data.table import Table
from fastproto._dense.moments import DIAGONAL
from fastproto._dense.norm_matrix import NormMatrix
from fastproto._dense.norms import (
    ABSOLUTE,
    LARGEST,
    PLAIN,
    POWER,
    SQUARED,
    SQUARES,
    Norm,
    seconds_in_tile,
)
from fastproto._jit.costs import COSTS
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._metrics.metric import Metric, MetricData, MetricDefinition
from fastproto._sparse import overlap
from fastproto.exceptions import DegenerateEstimate

_ENTRY_KINDS = {
    (2.0, PLAIN): overlap.EUCLIDEAN,
    (2.0, SQUARED): overlap.SQEUCLIDEAN,
    (1.0, PLAIN): overlap.MANHATTAN,
}


@dataclasses.dataclass(frozen=True, eq=False)
class NormMetric(Metric):
    """The p-norm of `scale * (x - z)`, or what `report` makes of it, between prepared rows."""

    p: float = 2.0
    report: int = PLAIN
    scale: Array | None = None

    @cached_property
    def norm(self) -> Norm:
        kind = {2.0: SQUARES, 1.0: ABSOLUTE, math.inf: LARGEST}.get(self.p, POWER)
        scale = np.ones(self.prepared_width) if self.scale is None else np.array(self.scale, float)
        return Norm(kind, float(self.p), self.report, scale, bool((scale != 1).any()))

    @property
    def exact(self) -> Norm:
        return self.norm

    @cached_property
    def seconds_per_distance(self) -> float:
        seconds = COSTS.distance + COSTS.distance_ratio * seconds_in_tile(self.norm)
        is_plain = self.norm.kind == SQUARES and not self.norm.weighted
        return seconds if is_plain else seconds * COSTS.weighted_distance_ratio

    def matrix_to(self, prepared: Array) -> NormMatrix:
        return NormMatrix(self.norm, prepared)


@dataclasses.dataclass(frozen=True, eq=False)
class Minkowski(NormMetric):
    """A norm metric that depends on the difference between the caller's rows alone."""

    @property
    def reads_halves(self) -> bool:
        return not self.copies_rows

    @property
    def is_euclidean(self) -> bool:
        return (
            self.p == 2 and not self.copies_rows and (self.scale is None or not self.norm.weighted)
        )

    @property
    def sparse_kind(self) -> int | None:
        is_plain = self.scale is None and not self.copies_rows
        return _ENTRY_KINDS.get((self.p, self.report)) if is_plain else None

    @property
    def degree(self) -> int:
        return 2 if self.report == SQUARED else 1

    def _lengths(self, differences: Array, workers: int) -> Array:
        return self.paired(np.zeros((1, self.width)), differences, workers)

    def origins_for_sums(self, queries: Array) -> Array:
        """Sums of differences are exact for integer data, and ignore a common offset."""
        return queries

    def to_means(self, queries: Array, sums: Array, counts: Array, workers: int) -> Array:
        lengths = self._lengths(sums.reshape(-1, self.width), workers)
        return lengths.reshape(counts.shape) / counts**self.degree


def check_p(p: Any) -> float:
    if isinstance(p, bool) or not isinstance(p, numbers.Real) or not float(p) > 0:
        raise ValueError(f"p must be a number above 0, or inf, not {p!r}.")
    return float(p)


def as_feature_values(data: Any, name: str, table: Table) -> Array:
    """A parameter that has a number for each of a table's columns."""
    return as_finite_array(entries_by_name(data, table.columns, name), name, (table.width,))


def as_feature_weights(w: Any, table: Table) -> Array:
    weights = as_feature_values(w, "w", table)
    if (weights < 0).any():
        raise ValueError(f"w is negative at position {np.argmax(weights < 0)}.")
    return weights


def _minkowski(data: MetricData, p: Any = 2.0, w: Any = None, report: int = PLAIN) -> Minkowski:
    p, width = check_p(p), data.prototypes.width
    if w is None:
        return Minkowski(width, p, report)
    weights = as_feature_weights(w, data.prototypes)
    with np.errstate(over="ignore"):
        scale = np.where(weights > 0, weights ** (1 / p), 0.0)
    if not np.isfinite(scale).all() or (scale[weights > 0] < 1e-300).any():
        raise ValueError(f"With p={p:g}, w ** (1 / p) is outside float64's range.")
    return Minkowski(width, p, report, scale)


def _seuclidean(data: MetricData, V: Any = None) -> Minkowski:
    if data.moments is None:
        variances, source = as_feature_values(V, "V", data.prototypes), "V"
    else:
        variances = data.moments.covariances[0]
        source = f"V, estimated from {data.prototypes.name},"
    if (variances <= 0).any():
        column = np.argmax(variances <= 0)
        raise DegenerateEstimate(
            f"{source} must be positive, but is {variances[column]:g} for column {column}. "
            "Drop that feature, or give it a variance in V."
        )
    return Minkowski(len(variances), scale=1 / np.sqrt(variances))


EUCLIDEAN = MetricDefinition("euclidean", _minkowski, ("w",), aliases=("l2",))
SQEUCLIDEAN = MetricDefinition("sqeuclidean", functools.partial(_minkowski, report=SQUARED), ("w",))
MANHATTAN = MetricDefinition(
    "manhattan", functools.partial(_minkowski, p=1.0), ("w",), aliases=("cityblock", "l1")
)
CHEBYSHEV = MetricDefinition(
    "chebyshev", functools.partial(_minkowski, p=math.inf), ("w",), aliases=("infinity",)
)
MINKOWSKI = MetricDefinition("minkowski", _minkowski, ("p", "w"))
SEUCLIDEAN = MetricDefinition("seuclidean", _seuclidean, ("V",), estimated_detail=DIAGONAL)
