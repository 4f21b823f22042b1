"""The minimum Euclidean distance classifier."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from fastproto._engines.matrix import LinearMap
from fastproto._engines.metric import Metric
from fastproto._engines.moments import MEANS, measure
from fastproto._engines.searcher import Searcher
from fastproto._engines.table import Table
from fastproto._inputs import Labels, as_table, as_weights, check_choice, check_count
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._prototypes import Prototypes, class_ranks
from fastproto.boundaries import Hyperplane
from fastproto.classifiers import _med_rules as rules
from fastproto.classifiers._base import DistanceClassifier, Rule, as_targets, in_chunks
from fastproto.classifiers._streaming import Summary, add_batch
from fastproto.metrics import DegenerateEstimate, estimated_detail, estimator_params, resolve

PROTOTYPES = ("mean", "nearest", "furthest", "k_nearest")


def _has_means(model: "MEDClassifier") -> bool:
    if model.prototype != "mean":
        raise AttributeError("This method needs prototype='mean'.")
    return True


class _Unready(Rule):
    """Stands in while the batches so far are too few to estimate the metric from."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def chunk_rows(self, table: Table) -> int:
        raise ValueError(self._reason)


class MEDClassifier(DistanceClassifier):
    """Each class offers one prototype for the query, and the closest prototype wins.

    Parameters
    ----------
    prototype : "mean", "nearest", "furthest" or "k_nearest"
        The class's mean, its member nearest to or furthest from the query, or the mean of its
        `k` members nearest to the query (all of them where it has fewer).
    k : int
        For "k_nearest".
    metric, p, metric_params
        As for `fastproto.nearest`; `p` is for "minkowski".
    n_jobs, progress
        Threads (default: all) and the progress bar (default: after 2 s, if someone can see it).

    Attributes
    ----------
    classes_ : (C,)
    means_ : (C, d), with prototype="mean"
    """

    __module__ = "fastproto"

    def __init__(
        self,
        prototype: str = "mean",
        k: int = 5,
        metric: str = "euclidean",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.prototype, self.k = prototype, k
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.progress = n_jobs, progress

    def _metric_params(self) -> dict[str, Any]:
        return estimator_params(self.metric, self.p, self.metric_params)

    def _checked_rule(self) -> dict[str, Any]:
        prototype = check_choice(self.prototype, "prototype", PROTOTYPES)
        return {"prototype": prototype, "k": min(check_count(self.k, "k"), 2**62)}

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """A row with `sample_weight` w counts as w copies of that row."""
        table, rule = as_table(X, "X"), self._checked_rule()
        with self._run() as run:
            if self.prototype == "mean":
                summary = self._summarise(table, y, sample_weight, run)
                return self._fit_summary(summary, table.columns)
            classes, codes = as_targets(y, len(table))
            weights = as_weights(sample_weight, len(table))
            params, overall = self._metric_params(), None
            if (detail := estimated_detail(self.metric, params)) is not None:
                overall = measure(table, run, detail, weights=weights)
            metric = resolve(self.metric, params, table, run, overall)
            rows = table.owned(run).values
        if weights is not None and not (kept := weights > 0).all():
            present, codes = np.unique(codes[kept], return_inverse=True)
            classes, rows, weights = classes[present], rows[kept], weights[kept]
        saved = rule | {"rows": rows, "codes": codes, "weights": weights, "metric": metric.fields()}
        return self._adopt(self._draft(table.width, table.columns, saved, classes_=classes))

    @available_if(_has_means)
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add a batch. New classes may come at any time, unless `classes` has listed them all."""
        return add_batch(self, X, y, classes, sample_weight)

    def _summarise(self, table: Table, y: Any, sample_weight: Any, run: Run) -> Summary:
        details = MEANS, estimated_detail(self.metric, self._metric_params())
        return Summary.of(table, y, sample_weight, details, run)

    def _fit_summary(self, summary: Summary, columns: Array | None, *, final: bool = True) -> Self:
        saved, means = self._checked_rule() | summary.plain(), summary.moments.means
        present = summary.moments.weights > 0
        centres = Table(means[present], "X")
        try:
            metric = resolve(self.metric, self._metric_params(), centres, Run(1), summary.overall)
            saved["metric"] = metric.fields()
        except DegenerateEstimate as error:
            if final:
                raise
            saved["unready"] = str(error)
        fitted = {"classes_": summary.classes, "means_": np.where(present[:, None], means, np.nan)}
        return self._adopt(self._draft(means.shape[1], columns, saved, **fitted))

    def _revive(self) -> Rule:
        saved = self._saved
        if "unready" in saved:
            return _Unready(saved["unready"])
        metric = Metric(**saved["metric"])
        if saved["prototype"] == "mean":
            return rules.MeanRule(Summary.opened(saved).moments, metric)
        table = Table(saved["rows"], "X", checked=True)
        labels = Labels(self.classes_, saved["codes"])
        members = Prototypes(table, metric, labels, keep=True).by_class
        if saved["prototype"] == "k_nearest":
            return rules.LocalMeanRule(members, saved["k"], saved["weights"])
        if saved["prototype"] == "nearest":
            everyone = Searcher(table, metric, ids=class_ranks(labels.codes), keep=True)
            return rules.NearestRule(members, [everyone])
        return rules.FurthestRule(members)

    def class_prototypes(self, X: ArrayLike) -> Array:
        """The prototype that each class offers for each row, (m, C, d)."""
        table = self._queries(X)
        shape = (len(table), len(self.classes_), table.width)
        refuse_oversized(shape, 8, "Pass the rows in batches, or use class_distances.")
        rows = min(
            self._live.chunk_rows(table), TUNING.chunk_bytes // (8 * shape[1] * shape[2]) + 1
        )
        with self._run() as run:
            return in_chunks(table, rows, self._live.prototypes, run)

    def _euclidean_means(self, method: str) -> Array:
        self._require_fit()
        if not (isinstance(self._live, rules.MeanRule) and self._live.metric.is_euclidean):
            raise ValueError(f"{method} needs prototype='mean' and the Euclidean metric.")
        return self.means_

    def discriminants(self, X: ArrayLike) -> Array:
        """g_c(x) = -z_c.x + z_c.z_c / 2 for each class mean z_c, (m, C). The least wins."""
        table, means = self._queries(X), self._euclidean_means("discriminants")
        empty, means = np.isnan(means[:, 0]), np.nan_to_num(means)
        products = LinearMap(-means, np.zeros(table.width))
        offsets = np.where(empty, np.inf, (means**2).sum(axis=1) / 2)

        def compute(part: Table, run: Run) -> Array:
            return products(part.block(slice(None), run), run.workers) + offsets

        with self._run() as run:
            return in_chunks(table, self._live.chunk_rows(table), compute, run)

    def decision_boundary(self, a: Any, b: Any) -> Hyperplane:
        """The plane halfway between the means of classes `a` and `b`, negative on `a`'s side."""
        means = self._euclidean_means("decision_boundary")
        first, second = self._pair(a, b, ~np.isnan(means[:, 0]))
        return Hyperplane.between(means[first], means[second], self._saved["columns"])

    def _left_out_by_k(self, table: Table, ks: Array, run: Run) -> Iterator[tuple[slice, Array]]:
        for span in run.spans(
            len(table), TUNING.chunk_bytes // (16 * len(ks) + 16 * min(ks[-1], len(table)))
        ):
            yield span, self._live.left_out_by_k(table.part(span), ks, run)
