"""Sample statistics, the Gaussian density, and the transforms that a covariance defines."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastproto._engines import moments
from fastproto._engines.quadratic import QuadraticForms
from fastproto._inputs import (
    as_finite_array,
    as_table,
    check_count,
    check_number,
    check_same_features,
)
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._linalg import as_semidefinite, inverse_factor, principal_axes


def _moments(X: ArrayLike, detail: int, n_jobs: Any, progress: Any) -> moments.Moments:
    with Run(n_jobs, progress) as run:
        return moments.measure(as_table(X, "X"), run, detail)


def sample_mean(X: ArrayLike, *, n_jobs: int | None = None, progress: bool | None = None) -> Array:
    """The mean row, (d,)."""
    return _moments(X, moments.MEANS, n_jobs, progress).means[0]


def sample_covariance(
    X: ArrayLike, ddof: int = 0, *, n_jobs: int | None = None, progress: bool | None = None
) -> Array:
    """The scatter about the mean over N - `ddof`, (d, d)."""
    ddof, measured = check_count(ddof, "ddof", 0), _moments(X, moments.FULL, n_jobs, progress)
    if ddof >= measured.weights[0]:
        raise ValueError(f"ddof={ddof} needs more than {ddof} rows in X.")
    return measured.scatter[0] / (measured.weights[0] - ddof)


def gaussian_density(
    X: ArrayLike,
    mean: ArrayLike,
    covariance: ArrayLike,
    log: bool = False,
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Array:
    """The normal density at each row, (m,), or its logarithm."""
    table, centre = as_table(X, "X", may_be_empty=True), as_finite_array(mean, "mean", (None,))
    check_same_features(table, len(centre), None, "mean")
    matrix, parts = as_semidefinite(covariance, "covariance", len(centre))
    if parts.is_singular:
        raise ValueError("covariance is singular, so there is no density.")
    factor, out = inverse_factor(matrix), np.empty(len(table))
    forms = QuadraticForms(centre[None], factor[None])
    peak = np.log(factor.diagonal()).sum() - len(centre) * math.log(2 * math.pi) / 2
    with Run(n_jobs, progress) as run:
        for span, block in table.blocks(run):
            out[span] = peak - forms(block, run.workers)[:, 0] / 2
    return out if log else np.exp(out, out=out)


def orthonormal_transform(covariance: ArrayLike) -> tuple[Array, Array]:
    """(Phi, eigenvalues), descending, with eigenvectors in columns: Phi' S Phi is diagonal."""
    return principal_axes(as_semidefinite(covariance, "covariance")[1])


def whitening_matrix(covariance: ArrayLike) -> Array:
    """W = Lambda^(-1/2) Phi', so that W S W' = I and norm(W e) is the Mahalanobis distance."""
    _, parts = as_semidefinite(covariance, "covariance")
    if parts.is_singular:
        raise ValueError("covariance is singular, so no matrix whitens it.")
    axes, variances = principal_axes(parts)
    return axes.T / np.sqrt(variances)[:, None]


def rotation_matrix(theta: float) -> Array:
    """The anticlockwise rotation of the plane by `theta` radians."""
    angle = float(as_finite_array(theta, "theta", ()))
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


@dataclasses.dataclass(frozen=True, eq=False)
class Ellipsoid:
    """`axes` holds unit vectors in columns, with the half-lengths in `radii`, longest first."""

    __module__ = "fastproto"
    center: Array
    axes: Array
    radii: Array

    def points(self, n: int = 200) -> Array:
        """(n, 2) points round a 2-D ellipse. The last repeats the first, to close the curve."""
        if len(self.center) != 2:
            raise ValueError(f"points() needs 2 dimensions, not {len(self.center)}.")
        angles = np.linspace(0, 2 * math.pi, check_count(n, "n"))
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        return self.center + (circle * self.radii) @ self.axes.T


def equiprobability_contour(
    mean: ArrayLike, covariance: ArrayLike, n_std: float = 1.0
) -> Ellipsoid:
    """The points `n_std` standard deviations from the mean."""
    centre = as_finite_array(mean, "mean", (None,))
    axes, variances = principal_axes(as_semidefinite(covariance, "covariance", len(centre))[1])
    return Ellipsoid(centre, axes, check_number(n_std, "n_std", positive=True) * np.sqrt(variances))
