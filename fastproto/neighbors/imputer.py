"""Filling gaps from the nearest rows."""

import copy
import functools
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags

from fastproto._data.arrays import as_table
from fastproto._data.missing import missing_objects
from fastproto._data.parameters import check_choice, check_count
from fastproto._data.table import Table
from fastproto._estimators.model import Model
from fastproto._estimators.neighbors.donors import Donors
from fastproto._estimators.neighbors.listed import ListedSource
from fastproto._estimators.neighbors.source import DatasetSource, NeighborSource
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._metrics.termwise import NanEuclidean
from fastproto._search.reducers.votes import as_weighting

__all__ = ["KNNImputer"]


def _is_nan(value: Any) -> bool:
    """Or None, or pandas's NA."""
    return bool(missing_objects(np.fromiter([value], object))[0])


def _as_marker(missing_values: Any) -> float:
    if _is_nan(missing_values):
        return np.nan
    if not isinstance(missing_values, Real):
        raise ValueError(f"missing_values must be NaN or a number, not {missing_values!r}.")
    return float(missing_values)


def _with_nan(table: Table, marker: float, run: Run) -> Array:
    """A copy, in float32 if the rows are and otherwise in float64, with NaN for each gap."""
    if table.is_sparse:
        raise TypeError("X is sparse, and KNNImputer needs dense rows. Use X.toarray().")
    dtype = np.dtype(np.float32 if table.values.dtype.type is np.float32 else np.float64)
    refuse_oversized(table.values.shape, 2 * dtype.itemsize, "Pass the rows in batches.")
    values = np.empty(table.values.shape, dtype)
    table = copy.copy(table)
    table.name = "Input X"  # Scikit-learn's name for it, which programs match messages by.
    for span, block in table.blocks(run.without_progress()):
        values[span] = block
    values[values == marker] = np.nan
    return values


def _weights_or_ones(function: Any, distances: Array) -> Array:
    """Scikit-learn's imputer takes a result of None for equal weights."""
    weights = function(distances)
    return np.ones(distances.shape) if weights is None else weights


class KNNImputer(TransformerMixin, Model):
    """Fills each gap with the mean of the nearest training rows that have that feature.

    It stands in for `sklearn.impute.KNNImputer`. Equal distances go to the lower index.

    Parameters
    ----------
    missing_values : float, default=np.nan
        The value that marks a gap.
    n_neighbors : int, default=5
    weights : {"uniform", "distance"} or callable, default="uniform"
        As for `KNeighborsRegressor`.
    metric : "nan_euclidean" or callable, default="nan_euclidean"
        A function `f(x, z, missing_values=...)` works too, but no faster than in scikit-learn.
    copy : bool, default=True
        Accepted for compatibility. `X` is never changed.
    add_indicator : bool, default=False
        Append a column of 0 and 1 for each feature that had a gap in training.
    keep_empty_features : bool, default=False
        A feature that has no value in training is dropped or, with this, filled with 0.
    n_jobs, progress : optional
        As for `NearestNeighbors`.

    Attributes
    ----------
    indicator_ : MissingIndicator or None

    Examples
    --------
    >>> import numpy as np
    >>> import fastproto as fp
    >>> X = [[0, 10], [1, np.nan], [2, 20], [9, 90]]
    >>> fp.KNNImputer(n_neighbors=2).fit_transform(X)[1].tolist()
    [1.0, 15.0]
    """

    _live: Donors

    def __init__(
        self,
        *,
        missing_values: Any = np.nan,
        n_neighbors: int = 5,
        weights: Any = "uniform",
        metric: Any = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.missing_values = missing_values
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.copy = copy
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features
        self.n_jobs = n_jobs
        self.progress = progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.allow_nan = _is_nan(self.missing_values)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _allows_nan(self) -> bool:
        return bool(np.isnan(self._saved["marker"]))

    def _as_searched(self, values: Array) -> Table:
        """A user's function gets the gaps as they were marked."""
        if callable(self._saved["metric"]):
            values = np.where(np.isnan(values), self._saved["marker"], values)
        return Table(values, "X", checked=True, allows_nan=True)

    def _make_live(self) -> Donors:
        table = self._as_searched(self._saved["rows"])
        metric = self._saved["metric"]
        params = {"missing_values": self._saved["marker"]}

        def source_of(is_donor: Array | None) -> NeighborSource:
            if callable(metric):
                return ListedSource(table.values, metric, params, is_donor)
            return DatasetSource(
                table, NanEuclidean(table.width), None, is_donor, is_reused=is_donor is None
            )

        return Donors(self._saved["rows"], source_of)

    def _warm_up(self, rows: Any) -> None:
        rows = np.where(np.isnan(rows), self._saved["marker"], rows)
        rows[:, self._live.counts.argmax()] = self._saved["marker"]
        self.transform(rows)

    @property
    def _had_gaps(self) -> Array:
        return self._live.counts < len(self._saved["rows"])

    @property
    def indicator_(self) -> Any:
        """What makes the columns of `add_indicator`, or None."""
        self._require_fit()
        marker = self._saved["marker"]
        example = np.where(self._had_gaps, marker, float(marker == 0))[None]
        indicator = MissingIndicator(missing_values=marker, error_on_new=False)
        return indicator.fit(example) if self.add_indicator else None

    @default_float_errors
    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Keep the rows.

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
            If `X` or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.KNNImputer().fit([[0, 10], [2, 20]]).n_features_in_
        2
        """
        check_count(self.n_neighbors, "n_neighbors")
        as_weighting(self.weights)
        if not callable(self.metric):
            check_choice(self.metric, "metric", ["nan_euclidean"])
        marker = _as_marker(self.missing_values)
        table = as_table(X, "X", allows_nan=bool(np.isnan(marker)))
        saved = {
            "rows": _with_nan(table, marker, self._run()),
            "marker": marker,
            "metric": self.metric,
        }
        return self._adopt(self._draft(table.width, table.columns, saved))

    @default_float_errors
    def transform(self, X: ArrayLike) -> Array:
        """Fill the gaps.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray with m rows
            float32 if `X` is, and otherwise float64.

        Examples
        --------
        >>> import numpy as np
        >>> import fastproto as fp
        >>> fp.KNNImputer(n_neighbors=1).fit([[0, 10], [9, 90]]).transform([[8, np.nan]]).tolist()
        [[8.0, 90.0]]
        """
        table = self._queries(X)
        k = check_count(self.n_neighbors, "n_neighbors")
        weights = self.weights
        weights = functools.partial(_weights_or_ones, weights) if callable(weights) else weights
        weighting = as_weighting(weights, may_be_negative=True)
        with self._run() as run:
            given = _with_nan(table, self._saved["marker"], run)
            filled = given.copy()
            self._live.fill(self._as_searched(given), filled, k, weighting, run)
        is_empty = self._live.counts == 0
        if self.keep_empty_features:
            filled[:, is_empty] = 0
        elif is_empty.any():
            filled = filled[:, ~is_empty]
        return (
            np.hstack([filled, np.isnan(given[:, self._had_gaps])])
            if self.add_indicator
            else filled
        )

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """The names of the columns that `transform` gives.

        Parameters
        ----------
        input_features : array-like of str, optional
            By default those of the fit, or "x0", "x1" and so on.

        Returns
        -------
        ndarray of str

        Examples
        --------
        >>> import numpy as np
        >>> import fastproto as fp
        >>> imputer = fp.KNNImputer(add_indicator=True).fit([[0, 1], [2, np.nan]])
        >>> imputer.get_feature_names_out().tolist()
        ['x0', 'x1', 'missingindicator_x1']
        """
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        kept = names[(self._live.counts > 0) | bool(self.keep_empty_features)]
        flagged = names[self._had_gaps & bool(self.add_indicator)]
        return np.array([*kept, *(f"missingindicator_{name}" for name in flagged)], object)
