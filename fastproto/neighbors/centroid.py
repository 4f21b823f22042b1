"""The nearest centroid classifier, with shrinkage and priors."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import dia_array
from scipy.special import log_softmax, softmax
from sklearn.utils.metaestimators import available_if

from fastproto._data.arrays import as_finite_array, as_table
from fastproto._data.labels import Labels
from fastproto._data.parameters import check_choice, check_number, entries_by_name
from fastproto._data.table import Table
from fastproto._estimators.classifier import Classifier
from fastproto._estimators.held_out.folds import Folds, HeldOutResult, decide_by_refit, each_split
from fastproto._estimators.model import warn_caller
from fastproto._estimators.moments.centroids import centroids_of
from fastproto._estimators.predictor import in_chunks
from fastproto._estimators.targets import as_targets
from fastproto._jit import TUNING, Array, Run, default_float_errors
from fastproto._metrics.catalogue import fit_metric
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.dataset import Dataset, find_top_k
from fastproto._search.reducers.reducer import ByShares, Decision
from fastproto.pairwise import pairwise_distances

__all__ = ["NearestCentroid"]

_if_euclidean = available_if(lambda model: model.metric == "euclidean")


def _class_priors(priors: Any, labels: Labels) -> Array:
    count = len(labels.classes)
    if isinstance(priors, str):
        is_uniform = check_choice(priors, "priors", ("uniform", "empirical")) == "uniform"
        return (
            np.full(count, 1 / count)
            if is_uniform
            else np.bincount(labels.class_numbers) / len(labels)
        )
    given = as_finite_array(entries_by_name(priors, labels.classes, "priors"), "priors", (count,))
    if given.min() < 0 or not given.any():
        raise ValueError("priors must be non-negative, and not all zero.")
    if not np.isclose(given.sum(), 1):  # In scikit-learn's words, which programs filter it by.
        warn_caller(
            "The priors do not sum to 1. Normalizing such that it sums to one.", UserWarning
        )
        return given / given.sum()
    return given


class NearestCentroid(Classifier):
    """Predicts the class whose centroid is nearest.

    It stands in for scikit-learn's class of the same name. `MEDClassifier` is the same rule under
    any metric, with weights, `partial_fit` and leave-one-out in one pass.

    Parameters
    ----------
    metric : {"euclidean", "manhattan"}, default="euclidean"
        Under "manhattan" a centroid is the class's median, and not its mean.
    shrink_threshold : float, optional
        Move each centroid towards the overall mean by so many standard errors in each feature.
    priors : "uniform", "empirical", or one for each class, default="uniform"
        Unless they are equal, `predict` follows `decision_function`, which measures each feature
        in its own standard deviations.
    n_jobs, progress : optional
        As for `NearestNeighbors`.

    Attributes
    ----------
    classes_, class_prior_ : ndarray of shape (C,)
    centroids_ : ndarray of shape (C, d)
    deviations_ : ndarray of shape (C, d)
        Each centroid's distance from the overall mean, in standard errors.
    within_class_std_dev_ : ndarray of shape (d,)

    Examples
    --------
    >>> from fastproto.neighbors import NearestCentroid
    >>> model = NearestCentroid().fit([[0], [2], [10], [12]], list("aabb"))
    >>> model.centroids_.tolist(), model.predict([[4]]).tolist()
    ([[1.0], [11.0]], ['a'])
    """

    centroids_: Array
    class_prior_: Array
    within_class_std_dev_: Array
    _live: Dataset
    _needs_refits = True

    def __init__(
        self,
        metric: str = "euclidean",
        *,
        shrink_threshold: float | None = None,
        priors: Any = "uniform",
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.metric = metric
        self.shrink_threshold = shrink_threshold
        self.priors = priors
        self.n_jobs = n_jobs
        self.progress = progress

    def _make_live(self) -> Dataset:
        table = Table(self.centroids_, "X", checked=True)
        return Dataset(table, fit_metric(self._saved["metric"], {}, table, Run(1)), is_reused=True)

    def _example_rows(self) -> Array:
        return self.centroids_

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Find each class's centroid.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> from fastproto.neighbors import NearestCentroid
        >>> NearestCentroid("manhattan").fit([[0], [1], [9], [20]], list("aaab")).centroids_
        array([[ 1.],
               [20.]])
        """
        metric = check_choice(self.metric, "metric", ("euclidean", "manhattan"))
        threshold = self.shrink_threshold
        threshold = (
            0.0 if threshold is None else check_number(threshold, "shrink_threshold", positive=True)
        )
        table = as_table(X, "X")
        labels = as_targets(y, len(table)).take(slice(None))
        if len(labels.classes) < 2:
            raise ValueError("NearestCentroid needs at least two classes, but y has 1 class.")
        priors = _class_priors(self.priors, labels)
        with self._run() as run:
            centres, spreads, deviations = centroids_of(
                table, labels, metric == "manhattan", threshold, run
            )
        fitted = {"classes_": labels.classes, "class_prior_": priors, "centroids_": centres}
        fitted |= {"within_class_std_dev_": spreads, "deviations_": deviations}
        saved = {"metric": metric, "is_uniform": bool(np.allclose(priors, 1 / len(priors)))}
        return self._adopt(self._draft(table.width, table.columns, saved, **fitted))

    def _scores_of(self, chunk: Table, run: Run) -> Array:
        """Twice the log prior, less the squared distance in each feature's standard deviations."""
        chunk.check(run)
        spreads = self.within_class_std_dev_
        scales = 1 / np.where(spreads > 0, spreads, 1)
        metric = self._saved["metric"]
        options: dict[str, Any] = {"dtype": np.float64, "n_jobs": run.workers, "progress": False}
        if chunk.is_sparse:  # Weights would make the rows be read as dense ones.
            diagonal = dia_array((scales, 0), shape=(len(scales), len(scales)))
            rows, centres = chunk.values @ diagonal, self.centroids_ * scales
        else:
            rows, centres = chunk, self.centroids_
            options["w"] = scales if metric == "manhattan" else np.square(scales)
        with np.errstate(divide="ignore"):
            log_priors = np.log(self.class_prior_)
        return 2 * log_priors - np.square(pairwise_distances(rows, centres, metric, **options))

    @default_float_errors
    def _scores(self, X: Any) -> Array:
        table = self._queries(X)
        step = max(1, TUNING.chunk_bytes // (8 * len(self.classes_)))
        with self._run() as run:
            return in_chunks(table, step, self._scores_of, run)

    def _winners(self, X: Any) -> Array:
        table = self._queries(X)
        if not self._saved["is_uniform"]:
            return self._scores(table).argmax(axis=1)
        with self._run() as run:
            return find_top_k(self._live, table, 1, NEAREST, run)[1][:, 0]

    def predict(self, X: ArrayLike) -> Array:
        """The class of the nearest centroid. A tie goes to the earlier one in `classes_`.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)

        Examples
        --------
        >>> from fastproto.neighbors import NearestCentroid
        >>> NearestCentroid().fit([[0], [2], [10], [12]], list("aabb")).predict([[7]]).tolist()
        ['b']
        """
        winners = self._winners(X)
        return self.classes_[winners]

    @_if_euclidean
    def decision_function(self, X: ArrayLike) -> Array:
        """Twice each class's log prior, less its squared distance in standard deviations.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)
            For two classes it is (m,): the second's score less the first's.

        Examples
        --------
        >>> from fastproto.neighbors import NearestCentroid
        >>> model = NearestCentroid().fit([[0], [2], [10], [12]], list("aabb"))
        >>> model.decision_function([[7]]).round(9).tolist()
        [10.0]
        """
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @_if_euclidean
    @default_float_errors
    def predict_proba(self, X: ArrayLike) -> Array:
        """The softmax of those scores.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Examples
        --------
        >>> from fastproto.neighbors import NearestCentroid
        >>> NearestCentroid().fit([[0], [2], [10], [12]], list("aabb")).predict_proba([[6]])
        array([[0.5, 0.5]])
        """
        return softmax(self._scores(X), axis=1)

    @_if_euclidean
    @default_float_errors
    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The logarithm of `predict_proba`.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Examples
        --------
        >>> from fastproto.neighbors import NearestCentroid
        >>> model = NearestCentroid().fit([[0], [2], [10], [12]], list("aabb"))
        >>> model.predict_log_proba([[6]]).round(3).tolist()
        [[-0.693, -0.693]]
        """
        return log_softmax(self._scores(X), axis=1)

    def _decision_among(self, X: Any, places: Array, n_classes: int) -> Decision:
        scores = self._scores(X)
        shares = np.zeros((len(scores), n_classes))
        shares[:, places] = softmax(scores, axis=1)
        decision = ByShares(shares)
        winners = self._winners(X) if self._saved["is_uniform"] else scores.argmax(axis=1)
        decision.predictions = places[winners]
        return decision

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        assert folds.groups is not None
        for rows, rest in each_split(folds, folds.groups, run):
            yield 0, rows, decide_by_refit(self, rest.X, rest.targets, {}, folds.take(rows).X)
