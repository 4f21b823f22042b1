"""The metrics that are a weighted p-norm of the difference, perhaps after a linear map."""

import dataclasses
import functools
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_finite_array
from fastproto._data.parameters import columns_by_name, entries_by_name
from fastproto._data.table import Table, in_range
from fastproto._dense import norms
from fastproto._dense.linalg import as_semidefinite, spectrum
from fastproto._dense.moments import DIAGONAL, FULL
from fastproto._dense.norm_matrix import NormMatrix
from fastproto._dense.tiles import LinearMap
from fastproto._jit import COSTS, Array, cached_property
from fastproto._jit.compiling import inline
from fastproto._metrics import metric
from fastproto._sparse import overlap
from fastproto.exceptions import DegenerateEstimate

_ENTRY_KINDS = {
    (2.0, norms.PLAIN): overlap.EUCLIDEAN,
    (2.0, norms.SQUARED): overlap.SQEUCLIDEAN,
    (1.0, norms.PLAIN): overlap.MANHATTAN,
}


@dataclasses.dataclass(frozen=True, eq=False)
class NormMetric(metric.Metric):
    """The p-norm of `scale * (x - z)`, or what `report` makes of it, between prepared rows."""

    p: float = 2.0
    report: int = norms.PLAIN
    scale: Array | None = None

    @cached_property
    def norm(self) -> norms.Norm:
        kind = {2.0: norms.SQUARES, 1.0: norms.ABSOLUTE, math.inf: norms.LARGEST}.get(
            self.p, norms.POWER
        )
        scale = np.ones(self.prepared_width) if self.scale is None else np.array(self.scale, float)
        return norms.Norm(kind, float(self.p), self.report, scale, bool((scale != 1).any()))

    @cached_property
    def exact(self) -> norms.Norm:
        return self.norm

    @cached_property
    def screen(self) -> metric.ExactNorm:
        return metric.ExactNorm(self.norm)

    @cached_property
    def seconds_per_distance(self) -> float:
        seconds = COSTS.distance + COSTS.distance_ratio * norms.seconds_in_tile(self.norm)
        is_plain = self.norm.kind == norms.SQUARES and not self.norm.weighted
        return seconds if is_plain else seconds * COSTS.weighted_distance_ratio

    @property
    def may_transpose_matrix(self) -> bool:
        return True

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
        return 2 if self.report == norms.SQUARED else 1

    def _lengths(self, differences: Array, workers: int) -> Array:
        return self.paired(np.zeros((1, self.width)), differences, workers)

    def origins_for_sums(self, queries: Array) -> Array:
        """Sums of differences are exact for integer data, and ignore a common offset."""
        return queries

    def to_means(self, queries: Array, sums: Array, counts: Array, workers: int) -> Array:
        lengths = self._lengths(sums.reshape(-1, self.width), workers)
        return lengths.reshape(counts.shape) / counts**self.degree


class SectionNorms(NamedTuple):
    weights: Array  # (sections, d)
    is_weighted: bool  # Whether any weight differs from 1.

    @inline
    def for_section(self, part: int) -> norms.Norm:
        return norms.Norm(norms.SQUARES, 2.0, norms.PLAIN, self.weights[part], self.is_weighted)


@dataclasses.dataclass(frozen=True, eq=False)
class SectionWeighted(metric.Metric):
    """The Euclidean distance under weights that depend on the prototype's section: its class."""

    weights: Array  # (sections, d)

    @property
    def exact(self) -> SectionNorms:
        return SectionNorms(self.weights, bool((self.weights != 1).any()))

    @cached_property
    def screen(self) -> metric.SectionScreen:
        return metric.SectionScreen(self.weights)

    @property
    def seconds_per_distance(self) -> float:
        return COSTS.distance + self.width * COSTS.vector_term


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


def _minkowski(
    summary: metric.ColumnSummary, p: Any = 2.0, w: Any = None, report: int = norms.PLAIN
) -> Minkowski:
    p = check_p(p)
    if w is None:
        return Minkowski(summary.width, p, report)
    weights = as_feature_weights(w, summary.outline)
    with np.errstate(over="ignore"):
        scale = np.where(weights > 0, weights ** (1 / p), 0.0)
    if not np.isfinite(scale).all() or (scale[weights > 0] < 1e-300).any():
        raise ValueError(f"With p={p:g}, w ** (1 / p) is outside float64's range.")
    return Minkowski(summary.width, p, report, scale)


def _seuclidean(summary: metric.ColumnSummary, V: Any = None) -> Minkowski:
    if summary.moments is None:
        variances, source = as_feature_values(V, "V", summary.outline), "V"
    else:
        variances = summary.moments.covariances[0]
        source = f"V, estimated from {summary.outline.name},"
    if (variances <= 0).any():
        column = np.argmax(variances <= 0)
        raise DegenerateEstimate(
            f"{source} must be positive, but is {variances[column]:g} for column {column}. "
            "Drop that feature, or give it a variance in V."
        )
    return Minkowski(len(variances), scale=1 / np.sqrt(variances))


EUCLIDEAN = metric.MetricDefinition("euclidean", _minkowski, ("w",), aliases=("l2",))
SQEUCLIDEAN = metric.MetricDefinition(
    "sqeuclidean", functools.partial(_minkowski, report=norms.SQUARED), ("w",)
)
MANHATTAN = metric.MetricDefinition(
    "manhattan", functools.partial(_minkowski, p=1.0), ("w",), aliases=("cityblock", "l1")
)
CHEBYSHEV = metric.MetricDefinition(
    "chebyshev", functools.partial(_minkowski, p=math.inf), ("w",), aliases=("infinity",)
)
MINKOWSKI = metric.MetricDefinition("minkowski", _minkowski, ("p", "w"))
SEUCLIDEAN = metric.MetricDefinition(
    "seuclidean", _seuclidean, ("V",), moment_detail=metric.unless_given(DIAGONAL)
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mapped(Minkowski):
    """Prepares each row as `matrix @ (row - centre)`."""

    matrix: Array
    centre: Array

    @property
    def prepared_width(self) -> int:
        return len(self.matrix)

    @cached_property
    def _map(self) -> LinearMap:
        return LinearMap(self.matrix, self.centre)

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        mapped = self._map(block, workers)
        if not in_range(mapped, workers):
            raise ValueError("The metric's matrix takes these rows out of float64's range.")
        return mapped

    def _lengths(self, differences: Array, workers: int) -> Array:
        about_zero = dataclasses.replace(self, centre=np.zeros(self.width))
        return Minkowski._lengths(about_zero, differences, workers)


def _mapped_by(matrix: Array, summary: metric.ColumnSummary) -> Mapped:
    # Centring first cancels a common offset. The count is fixed, so no chunking changes a bit.
    leading = summary.first_rows(metric.FIRST_ROWS).astype(np.float64)
    return Mapped(summary.width, matrix=matrix, centre=np.median(leading, axis=0))


def _weighted(summary: metric.ColumnSummary, W: Any = None) -> Minkowski:
    if W is None:
        raise ValueError("metric='weighted' needs W, a vector or a matrix.")
    width = summary.width
    columns = summary.outline.columns
    W = columns_by_name(entries_by_name(W, columns, "W"), columns, "W")
    weights = as_finite_array(W, "W", (width,), (None, width))
    if weights.ndim == 1:
        return Minkowski(width, scale=np.abs(weights))
    return _mapped_by(weights, summary)


def _mahalanobis(summary: metric.ColumnSummary, VI: Any = None, V: Any = None) -> Mapped:
    if V is not None:
        if VI is not None:
            raise ValueError(
                "metric='mahalanobis' takes a covariance V or its inverse VI, not both."
            )
        _, given = as_semidefinite(V, "V", summary.width, summary.outline.columns)
        if given.is_singular:
            raise ValueError("V is singular, so it has no inverse. Pass a pseudo-inverse as VI.")
        return _mapped_by(given.inverse_root(), summary)
    if summary.moments is None:
        _, inverse = as_semidefinite(VI, "VI", summary.width, summary.outline.columns)
        return _mapped_by(inverse.root(), summary)
    covariance = spectrum(summary.moments.covariances[0])
    if covariance.is_singular:
        raise DegenerateEstimate(
            f"VI cannot be estimated: the covariance of {summary.outline.name} is singular "
            "(a constant or redundant feature, or too few samples). Pass VI."
        )
    return _mapped_by(covariance.inverse_root(), summary)


WEIGHTED = metric.MetricDefinition("weighted", _weighted, ("W",), needs_first_rows=True)
MAHALANOBIS = metric.MetricDefinition(
    "mahalanobis",
    _mahalanobis,
    ("VI", "V"),
    moment_detail=metric.unless_given(FULL),
    needs_first_rows=True,
)
