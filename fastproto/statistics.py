"""Sample statistics, the Gaussian density, and the transforms that a covariance defines."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastproto._data.arrays import as_finite_array, as_table, check_same_features
from fastproto._data.parameters import check_count, check_number, entries_by_name, named_values
from fastproto._dense import moments
from fastproto._dense.linalg import Spectrum
from fastproto._dense.measuring import measure
from fastproto._dense.quadratic import QuadraticForms
from fastproto._jit import Array, Run, default_float_errors

__all__ = [
    "Ellipsoid",
    "equiprobability_contour",
    "gaussian_density",
    "orthonormal_transform",
    "rotation_matrix",
    "sample_covariance",
    "sample_mean",
    "whitening_matrix",
]
from fastproto._dense.linalg import as_semidefinite, inverse_factor, principal_axes


def _moments(X: ArrayLike, detail: int, n_jobs: Any, progress: Any) -> moments.Moments:
    with Run(n_jobs, progress) as run:
        return measure(as_table(X, "X"), run, detail)


def _as_normal(mean: Any, covariance: Any, columns: Array | None) -> tuple[Array, Array, Spectrum]:
    """A caller's mean and covariance, in the order of these columns or else of the mean's names."""
    if columns is None and (named := named_values(mean)) is not None:
        columns = np.fromiter(named[0], object)
    centre = as_finite_array(entries_by_name(mean, columns, "mean"), "mean", (None,))
    return centre, *as_semidefinite(covariance, "covariance", len(centre), columns)


@default_float_errors
def sample_mean(X: ArrayLike, *, n_jobs: int | None = None, progress: bool | None = None) -> Array:
    """The mean row, taken in one pass.

    Parameters
    ----------
    X : array-like of shape (n, d)
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Returns
    -------
    ndarray of shape (d,)

    Raises
    ------
    ValueError
        If `X` has a missing or infinite value.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.sample_mean([[0, 10], [2, 30]]).tolist()
    [1.0, 20.0]
    """
    return _moments(X, moments.MEANS, n_jobs, progress).means[0]


@default_float_errors
def sample_covariance(
    X: ArrayLike, ddof: int = 0, *, n_jobs: int | None = None, progress: bool | None = None
) -> Array:
    """The covariance of the rows, taken in one pass. A common offset does no harm.

    Parameters
    ----------
    X : array-like of shape (n, d)
    ddof : int, default=0
        The scatter about the mean is divided by n - `ddof`.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Returns
    -------
    ndarray of shape (d, d)

    Raises
    ------
    ValueError
        If `X` has a missing or infinite value, or no more than `ddof` rows.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.sample_covariance([[0, 0], [2, 4]]).tolist()
    [[1.0, 2.0], [2.0, 4.0]]
    """
    ddof = check_count(ddof, "ddof", 0)
    measured = _moments(X, moments.FULL, n_jobs, progress)
    if ddof >= measured.weights[0]:
        raise ValueError(f"ddof={ddof} needs more than {ddof} rows in X.")
    return measured.scatter[0] / (measured.weights[0] - ddof)


@default_float_errors
def gaussian_density(
    X: ArrayLike,
    mean: ArrayLike,
    covariance: ArrayLike,
    log: bool = False,
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Array:
    """The multivariate normal density at each row.

    Parameters
    ----------
    X : array-like of shape (m, d)
    mean : array-like of shape (d,)
    covariance : array-like of shape (d, d)
    log : bool, default=False
        Give the density's logarithm.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Returns
    -------
    ndarray of shape (m,)

    Raises
    ------
    ValueError
        If `X` has a missing or infinite value, or `covariance` is not positive definite.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.gaussian_density([[0], [1]], mean=[0], covariance=[[1]]).round(3).tolist()
    [0.399, 0.242]
    """
    table = as_table(X, "X", may_be_empty=True)
    centre, matrix, parts = _as_normal(mean, covariance, table.columns)
    check_same_features(table, len(centre), None, "mean")
    if parts.is_singular:
        raise ValueError("covariance is singular, so there is no density.")
    factor = inverse_factor(matrix)
    out = np.empty(len(table))
    forms = QuadraticForms(centre[None], factor[None])
    peak = np.log(factor.diagonal()).sum() - len(centre) * math.log(2 * math.pi) / 2
    with Run(n_jobs, progress) as run:
        for span, block in table.blocks(run):
            out[span] = peak - forms.for_every_class(block, np.zeros(1), run.workers)[:, 0] / 2
    return out if log else np.exp(out, out=out)


@default_float_errors
def orthonormal_transform(covariance: ArrayLike) -> tuple[Array, Array]:
    """The rotation Phi that makes a covariance S diagonal, as Phi' S Phi.

    Parameters
    ----------
    covariance : array-like of shape (d, d)

    Returns
    -------
    Phi : ndarray of shape (d, d)
        Eigenvectors in columns, each with its largest entry positive.
    eigenvalues : ndarray of shape (d,)
        Descending.

    Raises
    ------
    ValueError
        If `covariance` is not symmetric and positive semi-definite.

    Examples
    --------
    >>> import fastproto as fp
    >>> Phi, eigenvalues = fp.orthonormal_transform([[2, 1], [1, 2]])
    >>> Phi[:, 0].round(3).tolist(), eigenvalues.round(3).tolist()
    ([0.707, 0.707], [3.0, 1.0])
    """
    return principal_axes(as_semidefinite(covariance, "covariance")[1])


@default_float_errors
def whitening_matrix(covariance: ArrayLike) -> Array:
    """The matrix W = Lambda^(-1/2) Phi' that whitens a covariance S, so that W S W' = I.

    norm(W e) is then the Mahalanobis length of e.

    Parameters
    ----------
    covariance : array-like of shape (d, d)

    Returns
    -------
    ndarray of shape (d, d)

    Raises
    ------
    ValueError
        If `covariance` is not symmetric and positive definite.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.whitening_matrix([[16, 0], [0, 4]]).diagonal().tolist()
    [0.25, 0.5]
    """
    _, parts = as_semidefinite(covariance, "covariance")
    if parts.is_singular:
        raise ValueError("covariance is singular, so no matrix whitens it.")
    axes, variances = principal_axes(parts)
    return axes.T / np.sqrt(variances)[:, None]


def rotation_matrix(theta: float) -> Array:
    """An anticlockwise rotation of the plane.

    Parameters
    ----------
    theta : float
        In radians.

    Returns
    -------
    ndarray of shape (2, 2)
        [[cos, -sin], [sin, cos]].

    Raises
    ------
    ValueError
        If `theta` is not one finite number.

    Examples
    --------
    >>> import math
    >>> import fastproto as fp
    >>> (fp.rotation_matrix(math.pi / 2) @ [1, 0]).round(3).tolist()
    [0.0, 1.0]
    """
    angle = float(as_finite_array(theta, "theta", ()))
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


@dataclasses.dataclass(frozen=True, eq=False)
class Ellipsoid:
    """A contour of equal density, as `equiprobability_contour` gives it.

    Attributes
    ----------
    center : ndarray of shape (d,)
    axes : ndarray of shape (d, d)
        Unit vectors, in columns.
    radii : ndarray of shape (d,)
        The half-length of each axis, longest first.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.equiprobability_contour([1, 2], [[9, 0], [0, 1]]).center.tolist()
    [1.0, 2.0]
    """

    center: Array
    axes: Array
    radii: Array

    @default_float_errors
    def points(self, n: int = 200) -> Array:
        """Points round a 2-D ellipse. The last repeats the first, to close the curve.

        Parameters
        ----------
        n : int, default=200

        Returns
        -------
        ndarray of shape (n, 2)

        Raises
        ------
        ValueError
            Unless there are two dimensions.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.equiprobability_contour([5, 5], [[9, 0], [0, 1]]).points(3).round(3).tolist()
        [[8.0, 5.0], [2.0, 5.0], [8.0, 5.0]]
        """
        if len(self.center) != 2:
            raise ValueError(f"points() needs 2 dimensions, not {len(self.center)}.")
        angles = np.linspace(0, 2 * math.pi, check_count(n, "n"))
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        return self.center + (circle * self.radii) @ self.axes.T


@default_float_errors
def equiprobability_contour(
    mean: ArrayLike, covariance: ArrayLike, n_std: float = 1.0
) -> Ellipsoid:
    """The points that are so many standard deviations from a mean.

    Parameters
    ----------
    mean : array-like of shape (d,)
    covariance : array-like of shape (d, d)
    n_std : float, default=1

    Returns
    -------
    Ellipsoid

    Raises
    ------
    ValueError
        If `covariance` is not symmetric and positive semi-definite, or `n_std` is not positive.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.equiprobability_contour([0, 0], [[9, 0], [0, 1]], n_std=2).radii.round(3).tolist()
    [6.0, 2.0]
    """
    centre, _, parts = _as_normal(mean, covariance, None)
    axes, variances = principal_axes(parts)
    return Ellipsoid(centre, axes, check_number(n_std, "n_std", positive=True) * np.sqrt(variances))
