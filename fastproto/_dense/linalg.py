"""Symmetric matrices, judged in correlation form so that no feature's unit matters."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_finite_array
from fastproto._data.parameters import square_by_name
from fastproto._jit import Array

# How far below zero rounding can leave an eigenvalue of a matrix that has a unit diagonal.
_ROUNDING = 1e-6
# How far from symmetric it can leave one. The inverse of an ill-conditioned matrix goes furthest.
_ASYMMETRY = 1e-3


def rank_tolerance(width: int) -> float:
    """A correlation matrix with an eigenvalue below this is singular."""
    return 1e-13 * (width + 10)


class Spectrum(NamedTuple):
    """matrix = D V diag(values) V' D, with `units` on the diagonal of D."""

    units: Array
    values: Array
    vectors: Array

    @property
    def is_singular(self) -> bool:
        return bool(self.values[0] < rank_tolerance(len(self.values)))

    def root(self) -> Array:
        """R with R'R = matrix."""
        return np.sqrt(np.maximum(self.values, 0))[:, None] * self.vectors.T * self.units

    def inverse_root(self) -> Array:
        """R with R'R = inverse of the matrix."""
        return self.vectors.T / np.sqrt(self.values)[:, None] / self.units


def correlation_form(matrix: Array) -> tuple[Array, Array]:
    """(units, the matrix in those units). A feature with no variance keeps its zeros."""
    units = np.sqrt(np.abs(np.diagonal(matrix)))
    divisor = np.where(units > 0, units, 1.0)
    return units, matrix / divisor / divisor[:, None]


def spectrum(matrix: Array) -> Spectrum:
    units, correlation = correlation_form(matrix)
    return Spectrum(units, *np.linalg.eigh(correlation))


def has_full_rank(matrix: Array) -> bool:
    """Whether a covariance, or the diagonal of one, is invertible."""
    if matrix.ndim == 1:
        return bool(matrix.all())
    margin = rank_tolerance(len(matrix)) * np.eye(len(matrix))
    try:
        np.linalg.cholesky(correlation_form(matrix)[1] - margin)
    except np.linalg.LinAlgError:
        return False
    return True


def inverse_factor(matrix: Array) -> Array:
    """The lower-triangular F with F'F = inverse of a positive definite matrix."""
    from scipy.linalg.lapack import dtrtri  # Slow to import, and searches do without it.

    units, correlation = correlation_form(matrix)
    return dtrtri(np.linalg.cholesky(correlation), lower=True)[0] / units if len(units) else matrix


def principal_axes(parts: Spectrum) -> tuple[Array, Array]:
    """Eigenvectors in columns, each with its largest entry positive, and descending eigenvalues.

    Jacobi's SVD of the root keeps small eigenvalues accurate when features differ in scale.
    """
    from scipy.linalg.lapack import dgejsv

    null = parts.values < rank_tolerance(len(parts.values))
    root = parts._replace(values=np.where(null, 0, parts.values)).root()
    values, _, axes, work, _, failed = dgejsv(root, joba=0, jobu=0, jobv=0)
    if failed:
        raise np.linalg.LinAlgError("The covariance's eigenvalues did not converge.")
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(axes))])
    return axes * signs, np.where(null[::-1], 0, (values * (work[0] / work[1])) ** 2)


def _semidefinite(matrix: Array, name: str) -> tuple[Array, Spectrum]:
    units, correlation = correlation_form(matrix)
    asymmetry = np.abs(correlation - correlation.T)
    if asymmetry.max() > _ASYMMETRY:
        row, column = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise ValueError(
            f"{name} is not symmetric: [{row}, {column}] and [{column}, {row}] differ."
        )
    matrix = (matrix + matrix.T) / 2
    parts = spectrum(matrix)
    if parts.values[0] < -_ROUNDING * parts.values[-1] or matrix[units == 0].any():
        raise ValueError(f"{name} is not positive semi-definite.")
    return matrix, parts


def _noise_candidates(matrix: Array) -> Iterator[Array]:
    """Growing masks of the features whose entries may be rounding noise, starting with none.

    Where a feature is constant, a pseudo-inverse has noise in place of zeros, and in that feature's
    own units the noise looks like a bad matrix. But a real feature can be tiny too, so the smallest
    are tried first, and no more are dropped than must be.
    """
    sizes = np.maximum(np.abs(matrix), np.abs(matrix.T))
    is_tiny = sizes.max(axis=0) <= 1e-5 * sizes.max()
    dropped = np.zeros(len(matrix), bool)
    yield dropped
    for exponent in range(-40, -9):
        is_noise = is_tiny & (sizes.diagonal() <= 10.0**exponent * sizes.max())
        if is_noise.sum() > dropped.sum():
            yield (dropped := is_noise)


def as_semidefinite(
    data: Any, name: str, width: int | None = None, columns: Array | None = None
) -> tuple[Array, Spectrum]:
    """A caller's covariance or its inverse, for these columns, checked and exactly symmetric."""
    matrix = as_finite_array(square_by_name(data, columns, name), name, (width, width))
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, not of shape {matrix.shape}.")
    for is_noise in _noise_candidates(matrix):
        with contextlib.suppress(ValueError):
            return _semidefinite(np.where(is_noise | is_noise[:, None], 0.0, matrix), name)
    return _semidefinite(matrix, name)  # For its error, which is about the matrix as it was given.
