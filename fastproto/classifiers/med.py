"""The minimum Euclidean distance classifier."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from fastproto._data.arrays import as_table
from fastproto._data.labels import Labels
from fastproto._data.parameters import check_choice, check_count
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._dense.moments import MEANS, Moments
from fastproto._estimators.held_out.folds import Folds, HeldOutResult, by_search
from fastproto._estimators.moments.classifier import MomentClassifier
from fastproto._estimators.moments.downdates import MeanDowndater
from fastproto._estimators.moments.fit_spec import MomentSpec
from fastproto._estimators.moments.mean_predictor import (
    GappedMeanPredictor,
    MeanPredictor,
    SparseMeanPredictor,
    gapped_means,
    measure_with_gaps,
)
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.neighbors.members import LARGEST_K, MemberClassifier
from fastproto._estimators.neighbors.predictor import NeighborSpec
from fastproto._estimators.predictor import Predictor, in_chunks
from fastproto._estimators.targets import as_targets
from fastproto._jit import Array, Run, default_float_errors
from fastproto._metrics.catalogue import (
    MetricName,
    allows_nan,
    estimated_detail,
    estimator_params,
    fit_metric,
    is_mixed,
    refuse_unused_p,
    restore,
    save,
)
from fastproto._metrics.metric import Metric, NormScreen
from fastproto._search.collectors.collector import FURTHEST, NEAREST
from fastproto._search.reducers.class_prototypes import ExtremeMember, LocalMean
from fastproto._search.reducers.reducer import Reducer
from fastproto._search.reducers.votes import NearestRow
from fastproto._sparse.overlap import JACCARD
from fastproto._sparse.sums import SparseMoments, sum_classes
from fastproto.boundaries import Hyperplane
from fastproto.exceptions import DegenerateEstimate

__all__ = ["MEDClassifier"]

PROTOTYPES = ("mean", "nearest", "furthest", "k_nearest")


def _has_gapped_means(metric: MetricName) -> bool:
    return allows_nan(metric) and not callable(metric)


def _mean_predictor(moments: Moments | SparseMoments, metric: Metric) -> MeanPredictor:
    if isinstance(moments, SparseMoments):
        if metric.sparse_kind is not None:
            return SparseMeanPredictor(moments, metric)
        moments = moments.dense()
    return (GappedMeanPredictor if metric.has_gapped_means else MeanPredictor)(moments, metric)


class _MeanSpec(MomentSpec):
    detail = MEANS

    def __init__(self, metric: MetricName, metric_params: dict[str, Any]) -> None:
        self._metric = metric
        self._metric_params = metric_params
        self.overall_detail = estimated_detail(metric, metric_params)

    def _measure(self, table: Table, labels: Labels, weights: Array | None, run: Run) -> Any:
        classes = labels.class_numbers, len(labels.classes)
        if _has_gapped_means(self._metric):
            return measure_with_gaps(table, run, *classes, weights)
        if table.is_mostly_zeros:
            return sum_classes(table, run, *classes, weights)
        return super()._measure(table, labels, weights, run)

    def means(self, summary: Summary) -> Any:
        """As `Summary.means`."""
        return gapped_means(summary.moments) if _has_gapped_means(self._metric) else summary.means

    def metric_for(self, summary: Summary) -> Metric:
        present = np.flatnonzero(summary.moments.weights)
        means = checked_table(self.means(summary)[present], "X", summary.columns)
        return fit_metric(self._metric, self._metric_params, means, Run(1), summary.overall)

    def predictor(self, summary: Summary, *, warn: bool = True) -> MeanPredictor:
        return _mean_predictor(summary.moments, self.metric_for(summary))

    def downdater(self, predictor: Any, keeps_estimates: bool) -> MeanDowndater | None:
        # The other metrics can tell a true zero from what rounding leaves of a downdater.
        kind = predictor.metric.sparse_kind  # Asked first, as a norm has a cell for each column.
        is_smooth = (
            isinstance(predictor.metric.screen, NormScreen) if kind is None else kind != JACCARD
        )
        is_fixed = keeps_estimates or self.overall_detail is None
        return MeanDowndater(predictor) if is_smooth and is_fixed else None


class _NotReady(Predictor):
    """Stands in while the batches so far are too few to estimate the metric from."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def chunk_rows(self, table: Table) -> int:
        raise ValueError(self._reason)

    def distances(self, chunk: Table, run: Run) -> Array:
        raise ValueError(self._reason)


def _reducers(prototype: str, k: int, weights: Array | None = None) -> tuple[Reducer, Reducer]:
    """The reducer that predicts, and the one that gives each class's distance."""
    if prototype == "nearest":
        return NearestRow(), ExtremeMember(NEAREST)
    reducer = LocalMean(k, weights) if prototype == "k_nearest" else ExtremeMember(FURTHEST)
    return reducer, reducer


class MEDClassifier(MomentClassifier, MemberClassifier):
    """Minimum distance: each class offers one prototype for the query, and the closest wins.

    With the default `prototype` this is the nearest centroid classifier.

    Parameters
    ----------
    prototype : {"mean", "nearest", "furthest", "k_nearest"}, default="mean"
        The class's mean, its member nearest to or furthest from the query, or the mean of its `k`
        members nearest to the query (all of them, where it has fewer).
    k : int, default=5
        For "k_nearest".
    metric : str or function, default="euclidean"
        Any that `fastproto.nearest` takes.
    p : float, default=2
        For "minkowski". With a metric that would ignore it, any other value is an error.
    metric_params : dict, optional
        The metric's other parameters. An omitted `V` or `VI` is estimated from the training rows.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (C,)
    means_ : ndarray of shape (C, d)
        Only with `prototype="mean"`. From sparse rows, means of over 2^24 cells are a CSR array.

    Examples
    --------
    >>> import fastproto as fp
    >>> X, y = [[0], [8], [10], [12]], ["a", "a", "b", "b"]
    >>> fp.MEDClassifier().fit(X, y).predict([[8]]).tolist()
    ['b']
    >>> fp.MEDClassifier("nearest").fit(X, y).predict([[8]]).tolist()
    ['a']
    """

    def __init__(
        self,
        prototype: str = "mean",
        k: int = 5,
        metric: MetricName = "euclidean",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.prototype = prototype
        self.k = k
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    def _metric_params(self) -> dict[str, Any]:
        params = estimator_params(self.metric, self.p, self.metric_params)
        refuse_unused_p(self.metric, self.p, params)
        if params.get("packed") and self.prototype in ("mean", "k_nearest"):
            raise ValueError(
                f"prototype={self.prototype!r} takes means, which packed bits do not have. Unpack "
                "the rows, or use prototype='nearest'."
            )
        if is_mixed(self.metric) and self.prototype in ("mean", "k_nearest"):
            raise ValueError(
                f"prototype={self.prototype!r} needs means, and {self.metric!r} rows "
                "have none. Use prototype='nearest', or KNeighborsClassifier."
            )
        return params

    @property
    def _allows_nan(self) -> bool:
        return self._live.allows_nan

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        takes_gaps = _has_gapped_means if self.prototype == "mean" else allows_nan
        tags.input_tags.allow_nan = takes_gaps(self.metric)
        tags.input_tags.categorical = tags.input_tags.string = is_mixed(self.metric)
        return tags

    def _rule_params(self) -> dict[str, Any]:
        prototype = check_choice(self.prototype, "prototype", PROTOTYPES)
        return {"prototype": prototype, "k": min(check_count(self.k, "k"), LARGEST_K)}

    def _moment_spec(self) -> _MeanSpec:
        return _MeanSpec(self.metric, self._metric_params())

    def __fastproto_fit_spec__(self) -> NeighborSpec | MomentSpec:
        params = self._rule_params()
        if params["prototype"] == "mean":
            return self._moment_spec()
        reducer, by_class = _reducers(**params)
        class_reducer = None if reducer is by_class else by_class
        return NeighborSpec(reducer, self.metric, self._metric_params(), None, class_reducer)

    _shared_parameters = ("k",)

    @property
    def _keeps_rows(self) -> bool:  # type: ignore[override]
        return self.prototype != "mean"

    @property
    def _k_parameter(self) -> str | None:  # type: ignore[override]
        return "k" if self.prototype == "k_nearest" else None

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        if self._rule_params()["prototype"] == "mean":
            return super()._left_out(estimators, folds, run)
        is_estimated = estimated_detail(self.metric, self._metric_params()) is not None
        return by_search(estimators, folds, is_estimated, run)

    def _decisions(
        self, estimators: Sequence[Any], queries: Table | None, groups: Array | None, run: Run
    ) -> Iterator[HeldOutResult]:
        if self.prototype == "k_nearest":
            weights = self._saved["weights"]
            reducers = [LocalMean(each._rule_params()["k"], weights) for each in estimators]
            return self._live.decisions(reducers, queries, run, groups)
        if self.prototype == "nearest" and queries is None and groups is None:
            found = self._live.held_out_lazily(run)
        else:
            found = self._live.decisions([_reducers(self.prototype, 1)[1]], queries, run, groups)
        # The estimators differ only in k, which these kinds of prototype do not use.
        return ((at, span, each) for _, span, each in found for at in range(len(estimators)))

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Take each class's mean or, for the other kinds of prototype, keep the rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)
            Labels of any sortable type.
        sample_weight : array-like of shape (n,), optional
            A row of weight w counts as w copies of that row, so one of weight 0 is as if absent.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.MEDClassifier().fit([[0], [4], [9]], [0, 0, 1], [1, 3, 1]).means_.tolist()
        [[3.0], [9.0]]
        """
        if self._rule_params()["prototype"] != "mean":
            return self._fit_members(X, y, sample_weight)
        self._metric_params()  # Before the rows are read, since it may say why they are refused.
        table = as_table(X, "X", allows_nan=_has_gapped_means(self.metric))
        labels = as_targets(y, len(table))
        return self.__fastproto_fit__(self._summarize(table, labels, sample_weight))

    def _add_batch(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> Self:
        base = MomentClassifier if self._rule_params()["prototype"] == "mean" else MemberClassifier
        return base._add_batch(self, X, y, classes, sample_weight)

    def _draft_from(self, summary: Summary, *, final: bool) -> Self:
        saved = self._rule_params() | summary.saved()
        means = self._moment_spec().means(summary)
        try:
            saved["metric"] = save(self._moment_spec().metric_for(summary))
        except DegenerateEstimate as error:
            if final:
                raise
            saved["unready"] = str(error)
        return self._draft(
            means.shape[1], summary.columns, saved, classes_=summary.classes, means_=means
        )

    def _make_live(self) -> Predictor:
        saved = self._saved
        if "unready" in saved:
            return _NotReady(saved["unready"])
        if saved["prototype"] == "mean":
            return _mean_predictor(Summary.from_saved(saved).moments, restore(saved["metric"]))
        return self._member_predictor(*_reducers(saved["prototype"], saved["k"], saved["weights"]))

    def _euclidean_means(self, method: str) -> MeanPredictor:
        self._require_fit()
        if not (isinstance(self._live, MeanPredictor) and self._live.metric.is_euclidean):
            raise ValueError(f"{method} needs prototype='mean' and the Euclidean metric.")
        return self._live

    @default_float_errors
    def discriminants(self, X: ArrayLike) -> Array:
        """The linear function -z.x + z.z / 2 for each class mean z. The least wins.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C)

        Raises
        ------
        ValueError
            Unless the model has `prototype="mean"` and the Euclidean metric, or if `X` is bad.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.MEDClassifier().fit([[2], [4]], [0, 1]).discriminants([[1]]).tolist()
        [[0.0, 4.0]]
        """
        table = self._queries(X)
        means = self._euclidean_means("discriminants")
        with self._run() as run:
            return in_chunks(table, means.chunk_rows(table), means.discriminants, run)

    @default_float_errors
    def decision_boundary(self, a: Any, b: Any) -> Hyperplane:
        """The plane halfway between the means of two classes.

        Parameters
        ----------
        a, b : labels

        Returns
        -------
        Hyperplane
            It is negative on `a`'s side.

        Raises
        ------
        ValueError
            Unless the model has `prototype="mean"` and the Euclidean metric, and these are two
            different classes that it has rows for.

        Examples
        --------
        >>> import fastproto as fp
        >>> plane = fp.MEDClassifier().fit([[0, 0], [6, 8]], ["a", "b"]).decision_boundary("a", "b")
        >>> plane.w.tolist(), plane.w0
        ([6.0, 8.0], -50.0)
        """
        means = self._euclidean_means("decision_boundary")
        first, second = means.dense_means(np.array(self._two_class_numbers(a, b, means.has_rows)))
        return Hyperplane.between(first, second, self._saved["columns"])
