"""Whitening as a scikit-learn transformer."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastproto._engines.matrix import LinearMap
from fastproto._engines.moments import FULL, measure
from fastproto._engines.table import Table
from fastproto._inputs import as_table, check_same_features
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._linalg import SingularCovarianceWarning, principal_axes, spectrum
from fastproto._model import Model


class Whitener(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """x -> W (x - mean), which gives the training rows zero mean and unit covariance.

    A direction in which they do not vary gives a column of zeros, and a warning.

    Attributes
    ----------
    mean_ : (d,)
    covariance_, whitening_matrix_ : (d, d)
    """

    __module__ = "fastproto"
    mean_: Array
    whitening_matrix_: Array

    def __init__(self, *, n_jobs: int | None = None, progress: bool | None = None) -> None:
        self.n_jobs, self.progress = n_jobs, progress

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        table = as_table(X, "X")
        with self._run() as run:
            moments = measure(table, run, FULL)
        covariance = moments.covariances[0]
        axes, variances = principal_axes(spectrum(covariance))
        if flat := np.count_nonzero(variances == 0):
            message = f"The covariance of X is singular: {flat} of the output columns will be zero."
            warnings.warn(message, SingularCovarianceWarning, stacklevel=2)
        spreads = np.sqrt(variances)
        matrix = axes.T / np.where(spreads > 0, spreads, np.inf)[:, None]
        fitted = {"mean_": moments.means[0], "covariance_": covariance, "whitening_matrix_": matrix}
        return self._adopt(
            self._draft(table.width, table.columns, {"back": axes * spreads}, **fitted)
        )

    def _revive(self) -> tuple[LinearMap, LinearMap]:
        back = LinearMap(self._saved["back"], np.zeros(len(self.mean_)))
        return LinearMap(self.whitening_matrix_, self.mean_), back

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

    def transform(self, X: ArrayLike) -> Array:
        return self._mapped(self._queries(X), self._live[0])

    def inverse_transform(self, X: ArrayLike) -> Array:
        self._require_fit()
        table = as_table(X, "X")
        check_same_features(table, self.n_features_in_, None, type(self).__name__)
        out = self._mapped(table, self._live[1])
        out += self.mean_
        return out
