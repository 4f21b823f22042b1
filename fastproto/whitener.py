"""Whitening as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastproto._data.arrays import as_table, check_same_features
from fastproto._data.table import Table
from fastproto._dense.linalg import principal_axes, spectrum
from fastproto._dense.measuring import measure
from fastproto._dense.moments import FULL
from fastproto._dense.tiles import LinearMap
from fastproto._estimators.model import Model, warn_caller
from fastproto._jit import Array, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto.exceptions import SingularCovarianceWarning

__all__ = ["Whitener"]


class Whitener(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Transforms x to W (x - mean), which gives the training rows zero mean and unit covariance.

    A direction in which they do not vary gives a column of zeros, and a warning.

    Parameters
    ----------
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    mean_ : ndarray of shape (d,)
    covariance_, whitening_matrix_ : ndarray of shape (d, d)

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.Whitener().fit_transform([[10], [30]]).tolist()
    [[-1.0], [1.0]]
    """

    mean_: Array
    whitening_matrix_: Array

    def __init__(self, *, n_jobs: int | None = None, progress: bool | None = None) -> None:
        self.n_jobs = n_jobs
        self.progress = progress

    @default_float_errors
    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Take the mean and covariance of the rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : ignored

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.Whitener().fit([[10], [30]]).covariance_.tolist()
        [[100.0]]
        """
        table = as_table(X, "X")
        with self._run() as run:
            moments = measure(table, run, FULL)
        covariance = moments.covariances[0]
        axes, variances = principal_axes(spectrum(covariance))
        if flat := np.count_nonzero(variances == 0):
            message = f"The covariance of X is singular: {flat} of the output columns will be zero."
            warn_caller(message, SingularCovarianceWarning)
        spreads = np.sqrt(variances)
        matrix = axes.T / np.where(spreads > 0, spreads, np.inf)[:, None]
        fitted = {"mean_": moments.means[0], "covariance_": covariance, "whitening_matrix_": matrix}
        return self._adopt(
            self._draft(table.width, table.columns, {"back": axes * spreads}, **fitted)
        )

    def _make_live(self) -> tuple[LinearMap, LinearMap]:
        back = LinearMap(self._saved["back"], np.zeros(len(self.mean_)))
        return LinearMap(self.whitening_matrix_, self.mean_), back

    def _example_rows(self) -> Array:
        return self.mean_[None]

    @property
    def _n_features_out(self) -> int:
        return self.n_features_in_

    def _mapped(self, table: Table, linear: LinearMap) -> Array:
        refuse_oversized(table.values.shape, 8, "Pass the rows in batches.")
        out = np.empty(table.values.shape)
        with self._run() as run:
            for span, block in table.blocks(run):
                out[span] = linear(block, run.workers)
        return out

    @default_float_errors
    def transform(self, X: ArrayLike) -> Array:
        """Whiten rows.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, d)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.Whitener().fit([[10], [30]]).transform([[40]]).tolist()
        [[2.0]]
        """
        return self._mapped(self._queries(X), self._live[0])

    @default_float_errors
    def inverse_transform(self, X: ArrayLike) -> Array:
        """Take whitened rows back to the original features.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, d)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or the wrong width.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.Whitener().fit([[10], [30]]).inverse_transform([[2]]).tolist()
        [[40.0]]
        """
        self._require_fit()
        table = as_table(X, "X")
        own_names = self.get_feature_names_out()  # Any other names say nothing of the order.
        is_ours = table.columns is not None and set(table.columns) == set(own_names)
        check_same_features(
            table, self.n_features_in_, own_names if is_ours else None, type(self).__name__
        )
        out = self._mapped(table, self._live[1])
        out += self.mean_
        return out
