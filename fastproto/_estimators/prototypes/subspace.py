"""The training rows' principal subspace, in which the class matrices are learned.

A full matrix for each class of 784 features would be slow to train, and would overfit. So the rows
are first projected on their strongest axes, and each class learns a small matrix there.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fastproto._dense.tiles import LinearMap
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.memory import refuse_oversized
from fastproto._jit.numpy_state import one_blas_thread

_SAMPLED_ROWS = 4096
_SPARE_AXES = 16  # Iterating on a few more axes makes the wanted ones converge sooner.
_ROUNDS = 3
_LEAST_CHUNK_ROWS = 128  # Each chunk adds to an array the size of the basis, which is not cheap.
_NOISE_SHARE = 1e-13  # An axis with less of the strongest one's variance has only rounding noise.
_WHITENING = 0.25  # 0 keeps the axes' variances as they are, and 1 makes them equal.
_VARIANCE_FLOOR = 0.01  # As a share of the mean. It keeps the weakest axes from being blown up.
_LARGEST_COORDINATE = 1e9  # Outliers are clipped to this, so that float32 sums cannot overflow.


def product(left: Array, right: Array, workers: int) -> Array:
    """`left @ right`, with the same bits on any number of threads, which BLAS does not promise."""
    rows = np.ascontiguousarray(left, np.float64)
    return LinearMap(right.T, np.zeros(len(right)))(rows, workers)


def _differences(
    rows: DistinctRows, centre: Array, scales: Array, run: Run
) -> Iterator[tuple[Array, Array]]:
    """A chunk at a time: the rows' weights, and their scaled differences from the centre."""
    step = max(_LEAST_CHUNK_ROWS, TUNING.chunk_bytes // (32 * rows.table.width))
    for chunk in map(rows.take, run.spans(len(rows), step)):
        yield chunk.weights, (chunk.values(run) - centre) / scales


def _covariance_times(
    axes: Array, rows: DistinctRows, centre: Array, scales: Array, run: Run
) -> Array:
    """The rows' covariance times some columns, with no d x d array."""
    total = np.zeros(axes.shape)
    project = LinearMap(axes.T, np.zeros(len(axes)))
    for weights, differences in _differences(rows, centre, scales, run):
        along = project(differences, run.workers) * weights[:, None]
        total += product(differences.T, along, run.workers)
    return total / rows.weights.sum()


def _spreads(variances: Array) -> Array:
    """What to divide each axis by. Whitening them a little makes training converge sooner."""
    if not variances.any():
        return np.ones(len(variances))
    spreads = (variances + _VARIANCE_FLOOR * variances.mean()) ** (_WHITENING / 2)
    return spreads * np.sqrt(np.mean(variances / spreads**2))


class Subspace:
    """A row's coordinates are `axes @ ((row - centre) / scales) / spreads`.

    `axes` are orthonormal rows, strongest first, with zero rows for any that the data lacks.
    `spreads` give the coordinates a mean variance of about 1.
    """

    def __init__(self, centre: Array, scales: Array, axes: Array, spreads: Array) -> None:
        self.centre = centre
        self.scales = scales
        self.axes = axes
        self.spreads = spreads
        self._map = LinearMap(axes / scales / spreads[:, None], centre)
        self._kept: tuple[Array, Array] | None = None  # Sorted row indices, and their coordinates.

    @classmethod
    def fit(cls, rows: DistinctRows, scales: Array, n_axes: int, seed: int, run: Run) -> Subspace:
        """Fit to a sample, by subspace iteration."""
        refuse_oversized((n_axes + _SPARE_AXES, rows.table.width), 8 * 8, "Use a lower rank.")
        sample = rows.sample(np.ceil(rows.class_sizes * (_SAMPLED_ROWS / len(rows))))
        # Differences from one row make a constant feature exactly zero.
        first = sample.take(slice(1)).values(run)[0].astype(np.float64)
        total = np.zeros(len(first))
        unit = 0.0  # The largest difference. In that unit no square can overflow or vanish.
        for weights, differences in _differences(sample, first, scales, run):
            total += (weights[:, None] * differences).sum(axis=0)
            unit = max(unit, np.abs(differences).max())
        centre = first + total / sample.weights.sum() * scales
        unit = unit or 1.0

        width = len(first)
        is_whole = width <= n_axes + _SPARE_AXES
        random = np.random.default_rng(seed)
        basis = np.eye(width) if is_whole else random.normal(size=(width, n_axes + _SPARE_AXES))
        images = _covariance_times(basis, sample, centre, scales * unit, run)
        with one_blas_thread():
            for _ in range(0 if is_whole else _ROUNDS):
                basis = np.linalg.qr(images)[0]
                images = _covariance_times(basis, sample, centre, scales * unit, run)
            variances, turns = np.linalg.eigh(product(basis.T, images, run.workers))
        variances, turns = variances[::-1][:n_axes], turns[:, ::-1][:, :n_axes]
        is_real = variances > _NOISE_SHARE * variances[0]
        axes = product(basis, turns * is_real, run.workers).T
        return cls(centre, scales, axes, unit * _spreads(np.where(is_real, variances, 0)))

    @property
    def basis(self) -> Array:
        """The (axes, d) projection, rescaled so that its first row has unit length in `scales`."""
        return self.axes / self.scales * (self.spreads.max() / self.spreads)[:, None]

    def project(self, block: Array, workers: int) -> Array:
        """Float64 coordinates. Unlike `clip`, `fmin` also replaces the NaN of an overflow."""
        coordinates = np.fmin(self._map(block, workers), _LARGEST_COORDINATE)
        return np.maximum(coordinates, -_LARGEST_COORDINATE, out=coordinates)

    def lift(self, steps: Array, workers: int) -> Array:
        """The differences between rows that these differences in coordinates stand for."""
        return product(steps * self.spreads, self.axes, workers) * self.scales

    def keep_coordinates(self, rows: DistinctRows, run: Run) -> None:
        """Project these rows once for all passes, if that takes at most a byte for each cell."""
        n_bytes = 4 * len(self.axes)
        if n_bytes <= rows.table.width and n_bytes * len(rows) <= TUNING.shard_bytes:
            in_order = rows.take(np.argsort(rows.indices))
            chunks = [self.coordinates(chunk, run) for chunk in in_order.chunks(run)]
            self._kept = in_order.indices, np.concatenate(chunks)

    def coordinates(self, rows: DistinctRows, run: Run) -> Array:
        """Float32 coordinates of training rows."""
        if self._kept is None:
            return self.project(rows.values(run), run.workers).astype(np.float32)
        indices, kept = self._kept
        return kept.take(np.searchsorted(indices, rows.indices), axis=0)
