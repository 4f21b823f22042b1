"""The local outlier factor."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if

from fastproto._data.parameters import check_count, check_number
from fastproto._estimators.model import warn_caller
from fastproto._estimators.neighbors.model import stands_in_for_scikit_learn
from fastproto._estimators.neighbors.options import MetricChoice
from fastproto._estimators.neighbors.searches import NearestSearches
from fastproto._jit import Array, default_float_errors
from fastproto._metrics.catalogue import definition_of
from fastproto._search.reducers.reducer import Request

__all__ = ["LocalOutlierFactor"]

_AUTO_OFFSET = -1.5
_LEAST_REACH = 1e-10  # Scikit-learn adds this, so that copies of a row have a finite density.
_FACTOR_NEAR_COPIES = 1e7


def _densities(distances: Array, indices: Array, k_distances: Array) -> Array:
    """Local reachability densities. A neighbour counts as no nearer than its own k-th is to it."""
    return 1 / (np.maximum(distances, k_distances[indices]).mean(axis=1) + _LEAST_REACH)


def _factors(own: Array, indices: Array, densities: Array) -> Array:
    """The neighbours' mean density over a row's own. With none of its own, a row is an outlier."""
    around = densities[indices].mean(axis=1)
    return np.divide(around, own, out=np.full(len(own), np.inf), where=own > 0)


def _in_type_of(rows: Any, scores: Array) -> Array:
    """As in scikit-learn, float32 rows have float32 scores."""
    with np.errstate(over="ignore"):
        return scores.astype(np.float32) if getattr(rows, "dtype", None) == np.float32 else scores


def _only_if_novelty_is(wanted: bool, method: str, advice: str) -> Callable[[Any], Any]:
    def check(model: Any) -> bool:
        if bool(model.novelty) != wanted:
            raise AttributeError(f"{method} is not available when novelty={not wanted}. {advice}")
        return True

    return available_if(check)


_FOR_NEW_ROWS = "For the training rows, use fit_predict or negative_outlier_factor_."


@stands_in_for_scikit_learn
class LocalOutlierFactor(OutlierMixin, NearestSearches):
    """Finds the rows that lie in a sparser place than their neighbours do.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    n_neighbors : int, default=20
    algorithm, leaf_size, metric, p, metric_params, n_jobs, progress
        As for `NearestNeighbors`.
    contamination : float or "auto", default="auto"
        The share of the training rows to call outliers, up to 0.5. With "auto", they are those
        whose factor is above 1.5.
    novelty : bool, default=False
        Whether to judge new rows, with `predict`, rather than the training rows, with
        `fit_predict`.

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n,)
        About -1 for a usual training row, and lower for an outlier.
    offset_ : float
        The score below which a row is an outlier.
    n_neighbors_ : int
        `n_neighbors`, or fewer if there are not so many other rows.
    n_samples_fit_, effective_metric_, effective_metric_params_
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from fastproto.neighbors import LocalOutlierFactor
    >>> LocalOutlierFactor(2).fit_predict([[0], [1], [2], [30]]).tolist()
    [1, 1, 1, -1]
    """

    negative_outlier_factor_: Array
    n_neighbors_: int
    offset_: float
    radius = None  # Scikit-learn's has this, and never uses it.

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: float | str = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.contamination = contamination
        self.novelty = novelty
        self.n_jobs = n_jobs
        self.progress = progress

    def _check_options(self, choice: MetricChoice) -> None:
        super()._check_options(choice)
        check_count(self.n_neighbors, "n_neighbors")
        if self.novelty not in (True, False):
            raise ValueError(f"novelty must be True or False, not {self.novelty!r}.")
        share = self.contamination
        if share != "auto" and check_number(share, "contamination", positive=True) > 0.5:
            raise ValueError(f"contamination must be 'auto', or at most 0.5, not {share!r}.")
        is_named = choice.is_ours and isinstance(choice.metric, str)
        if is_named and definition_of(choice.metric, {}).may_be_negative:
            raise ValueError(
                f"metric={choice.metric!r} has no densities, since it may be negative."
            )

    def _warm_up(self, rows: Any) -> None:
        self.kneighbors(rows, self.n_neighbors_)

    @default_float_errors
    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Keep the rows, and find each one's factor among the others.

        Parameters
        ----------
        X : array-like of shape (n, d), or (n, n) if the metric is "precomputed"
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
        >>> from fastproto.neighbors import LocalOutlierFactor
        >>> LocalOutlierFactor(1).fit([[0], [1], [5]]).negative_outlier_factor_.round(6).tolist()
        [-1.0, -1.0, -4.0]
        """
        draft = copy.copy(self)._fit(X)
        count = draft.n_samples_fit_
        draft.n_neighbors_ = max(1, min(self.n_neighbors, count - 1))
        distances, indices = draft.kneighbors(None, draft.n_neighbors_)
        k_distances = distances[:, -1].copy()
        densities = _densities(distances, indices, k_distances)
        scores = -_factors(densities, indices, densities)
        draft._saved |= {"k_distances": k_distances, "densities": densities}
        draft.negative_outlier_factor_ = scores = _in_type_of(draft._fit_X, scores)
        draft.offset_ = _AUTO_OFFSET
        if self.contamination != "auto":
            finite = np.maximum(scores, np.finfo(scores.dtype).min / 2)
            draft.offset_ = np.percentile(finite, 100 * float(self.contamination))
        # Both warnings are in scikit-learn's words, which programs filter them by.
        if self.n_neighbors > count:
            message = f"There are only {count} rows, so n_neighbors will be set to (n_samples - 1)."
            warn_caller(message, UserWarning)
        if not self.novelty and ((scores < -_FACTOR_NEAR_COPIES) & np.isfinite(scores)).any():
            warn_caller(
                "Duplicate values are leading to incorrect results. Increase the number of "
                "neighbors for more accurate results.",
                UserWarning,
            )
        return self._adopt(draft)

    @_only_if_novelty_is(False, "fit_predict", "Call fit, and then predict on other rows.")
    def fit_predict(self, X: ArrayLike, y: Any = None) -> Array:
        """Fit, and mark each training row. It needs `novelty=False`.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : ignored

        Returns
        -------
        ndarray of shape (n,)
            -1 for an outlier, and 1 for any other row.

        Examples
        --------
        >>> from fastproto.neighbors import LocalOutlierFactor
        >>> LocalOutlierFactor(1).fit_predict([[0], [1], [5]]).tolist()
        [1, 1, -1]
        """
        return self.fit(X)._marks(None)

    def _marks(self, X: Any) -> Array:
        self._require_fit()
        scores = self.negative_outlier_factor_ if X is None else self.score_samples(X)
        return np.where(scores < self.offset_, -1, 1)

    @_only_if_novelty_is(True, "predict", _FOR_NEW_ROWS)
    def predict(self, X: ArrayLike | None = None) -> Array:
        """Mark each new row. It needs `novelty=True`.

        Parameters
        ----------
        X : array-like of shape (m, d), optional
            By default each training row, among the others.

        Returns
        -------
        ndarray of shape (m,)
            -1 for an outlier, and 1 for any other row.

        Examples
        --------
        >>> from fastproto.neighbors import LocalOutlierFactor
        >>> LocalOutlierFactor(1, novelty=True).fit([[0], [1]]).predict([[0.5], [9]]).tolist()
        [1, -1]
        """
        return self._marks(X)

    @_only_if_novelty_is(True, "score_samples", _FOR_NEW_ROWS)
    @default_float_errors
    def score_samples(self, X: ArrayLike) -> Array:
        """Minus the outlier factor of each new row. It needs `novelty=True`.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)

        Examples
        --------
        >>> from fastproto.neighbors import LocalOutlierFactor
        >>> LocalOutlierFactor(1, novelty=True).fit([[0], [1]]).score_samples([[9]]).round(6)
        array([-8.])
        """
        queries = self._queries_or_self(X)
        source = self._live.source
        scores = np.empty(source.count(queries))
        with self._run() as run:
            for span, _, (found,) in source.find_in_chunks(
                Request(self.n_neighbors_), queries, run
            ):
                own = _densities(found.distances, found.indices, self._saved["k_distances"])
                scores[span] = -_factors(own, found.indices, self._saved["densities"])
        return _in_type_of(queries, scores)

    @_only_if_novelty_is(True, "decision_function", _FOR_NEW_ROWS)
    def decision_function(self, X: ArrayLike) -> Array:
        """`score_samples` less `offset_`, so negative for an outlier. It needs `novelty=True`.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)

        Examples
        --------
        >>> from fastproto.neighbors import LocalOutlierFactor
        >>> LocalOutlierFactor(1, novelty=True).fit([[0], [1]]).decision_function([[9]]).round(6)
        array([-6.5])
        """
        return self.score_samples(X) - self.offset_
