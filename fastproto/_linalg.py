"""Symmetric matrices, judged in correlation form so that no feature's unit matters."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._inputs import as_finite_array
from fastproto._runtime.memory import Array

# How far from symmetric, or below zero, rounding can leave a matrix that has a unit diagonal.
_ROUNDING = 1e-6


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


def as_semidefinite(data: Any, name: str, width: int | None = None) -> tuple[Array, Spectrum]:
    """A caller's covariance or its inverse, checked and made exactly symmetric."""
    matrix = as_finite_array(data, name, (width, width))
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, not of shape {matrix.shape}.")
    units, correlation = correlation_form(matrix)
    asymmetry = np.abs(correlation - correlation.T)
    if asymmetry.max() > _ROUNDING:
        row, column = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise ValueError(
            f"{name} is not symmetric: [{row}, {column}] and [{column}, {row}] differ."
        )
    matrix = (matrix + matrix.T) / 2
    parts = spectrum(matrix)
    if parts.values[0] < -_ROUNDING * parts.values[-1] or matrix[units == 0].any():
        raise ValueError(f"{name} is not positive semi-definite.")
    return matrix, parts
