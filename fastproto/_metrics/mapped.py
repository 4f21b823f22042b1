"""The metrics that are the Euclidean distance after a linear map."""

import dataclasses
from typing import Any

import numpy as np

from fastproto._data.arrays import as_finite_array
from fastproto._data.names import columns_by_name, entries_by_name
from fastproto._data.table import in_range
from fastproto._dense.linalg import as_semidefinite, spectrum
from fastproto._dense.linear_map import LinearMap
from fastproto._dense.moments import FULL
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._metrics.metric import MetricData, MetricDefinition
from fastproto._metrics.minkowski import Minkowski
from fastproto.exceptions import DegenerateEstimate

# Rows are mapped about the median of this many leading prototypes, so that a common offset cancels
# first. The count is fixed, so the result does not depend on any chunking.
CENTRE_ROWS = 33


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mapped(Minkowski):
    """Prepares each row as `matrix @ (row - centre)`."""

    matrix: Array
    centre: Array

    @property
    def prepared_width(self) -> int:
        return len(self.matrix)

    @property
    def copies_rows(self) -> bool:
        return True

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


def _mapped_by(matrix: Array, data: MetricData) -> Mapped:
    leading = data.prototypes.block(slice(0, CENTRE_ROWS), data.run).astype(np.float64)
    return Mapped(data.prototypes.width, matrix=matrix, centre=np.median(leading, axis=0))


def _weighted(data: MetricData, W: Any = None) -> Minkowski:
    if W is None:
        raise ValueError("metric='weighted' needs W, a vector or a matrix.")
    width, columns = data.prototypes.width, data.prototypes.columns
    W = columns_by_name(entries_by_name(W, columns, "W"), columns, "W")
    weights = as_finite_array(W, "W", (width,), (None, width))
    if weights.ndim == 1:
        return Minkowski(width, scale=np.abs(weights))
    return _mapped_by(weights, data)


def _mahalanobis(data: MetricData, VI: Any = None, V: Any = None) -> Mapped:
    if V is not None:
        if VI is not None:
            raise ValueError(
                "metric='mahalanobis' takes a covariance V or its inverse VI, not both."
            )
        _, given = as_semidefinite(V, "V", data.prototypes.width, data.prototypes.columns)
        if given.is_singular:
            raise ValueError("V is singular, so it has no inverse. Pass a pseudo-inverse as VI.")
        return _mapped_by(given.inverse_root(), data)
    if data.moments is None:
        _, inverse = as_semidefinite(VI, "VI", data.prototypes.width, data.prototypes.columns)
        return _mapped_by(inverse.root(), data)
    covariance = spectrum(data.moments.covariances[0])
    if covariance.is_singular:
        raise DegenerateEstimate(
            f"VI cannot be estimated: the covariance of {data.prototypes.name} is singular "
            "(a constant or redundant feature, or too few samples). Pass VI."
        )
    return _mapped_by(covariance.inverse_root(), data)


WEIGHTED = MetricDefinition("weighted", _weighted, ("W",), reads_prototypes=True)
MAHALANOBIS = MetricDefinition(
    "mahalanobis", _mahalanobis, ("VI", "V"), estimated_detail=FULL, reads_prototypes=True
)
