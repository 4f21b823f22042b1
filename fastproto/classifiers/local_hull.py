"""The local hull classifier."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, Self

from numpy.typing import ArrayLike

from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._estimators.held_out.folds import Folds, HeldOutResult, by_search
from fastproto._estimators.neighbors.members import LARGEST_K, MemberClassifier
from fastproto._estimators.neighbors.predictor import NeighborPredictor, NeighborSpec
from fastproto._jit import Array, Run, default_float_errors
from fastproto._metrics.catalogue import MetricName, estimated_detail, estimator_params
from fastproto._search.reducers.local_hull import LocalHull

__all__ = ["LocalHullClassifier"]


class LocalHullClassifier(MemberClassifier):
    """The closest local hull wins: the line, plane or flat through a class's k nearest members.

    That affine hull fills in the gaps between a class's rows, so this often makes far fewer errors
    than kNN. A class's distance includes a penalty for leaving its members' mean. It needs no
    training. This is the HKNN rule of Vincent and Bengio (NIPS 2001).

    Parameters
    ----------
    k : int, default=25
        The members of each class that span its hull. A class that has fewer uses them all.
    penalty : float, default=0.3
        The ridge strength, relative to the members' mean squared spread, so it has no unit. With
        `inf` each class offers its members' mean. With 0, keep k at or below the number of
        features, or else every hull fills the space and all the classes tie.
    metric : str, default="euclidean"
        Any that is Euclidean once the rows are mapped: also "sqeuclidean", "seuclidean",
        "weighted", "mahalanobis", "cosine" and "correlation". The rule applies to the mapped rows.
        For the last two those have unit length, and `class_prototypes` are made from them.
    metric_params : dict, optional
        The metric's parameters. An omitted `V` or `VI` is estimated from the training rows.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (C,)

    See Also
    --------
    PrototypeClassifier : About as accurate, and far smaller, but it must be trained.

    Examples
    --------
    The query is nearest to a row of class b, but it lies on the line through the rows of class a.

    >>> import fastproto as fp
    >>> X, y = [[0, 0], [4, 0], [20, 0], [11, 3], [11, 9]], list("aaabb")
    >>> fp.LocalHullClassifier().fit(X, y).predict([[12, 0]]).tolist()
    ['a']
    """

    _shared_parameters = ("k", "penalty")
    _k_parameter = "k"
    _keeps_rows = True

    def __init__(
        self,
        k: int = 25,
        penalty: float = 0.3,
        metric: MetricName = "euclidean",
        metric_params: dict[str, Any] | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.k = k
        self.penalty = penalty
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    def _rule_params(self) -> dict[str, Any]:
        penalty: Any = self.penalty
        if isinstance(penalty, bool) or not (isinstance(penalty, Real) and float(penalty) >= 0):
            raise ValueError(f"penalty must be a number of at least 0, or inf, not {penalty!r}.")
        return {"k": min(check_count(self.k, "k"), LARGEST_K), "penalty": float(penalty)}

    def _metric_params(self) -> dict[str, Any]:
        return estimator_params(self.metric, 2, self.metric_params)

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Keep the rows.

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
            If an argument or a parameter is bad, or the metric is not Euclidean. The model is then
            as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.LocalHullClassifier(penalty=0).fit([[0, 0], [4, 0], [9, 9]], list("aab"))
        >>> model.class_prototypes([[6, 1]]).round(9).tolist()
        [[[6.0, 0.0], [9.0, 9.0]]]
        """
        return self._fit_members(X, y, sample_weight)

    def _make_live(self) -> NeighborPredictor:
        reducer = LocalHull(*(self._saved[key] for key in ("k", "penalty", "weights")))
        return self._member_predictor(reducer, reducer)

    def __fastproto_fit_spec__(self) -> NeighborSpec:
        return NeighborSpec(LocalHull(**self._rule_params()), self.metric, self._metric_params())

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        is_estimated = estimated_detail(self.metric, self._metric_params()) is not None
        return by_search(estimators, folds, is_estimated, run)

    def _decisions(
        self, estimators: Sequence[Any], queries: Table | None, groups: Array | None, run: Run
    ) -> Iterator[HeldOutResult]:
        weights = self._saved["weights"]
        reducers = [LocalHull(**each._rule_params(), weights=weights) for each in estimators]
        return self._live.decisions(reducers, queries, run, groups)
