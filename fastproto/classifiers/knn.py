"""The k-nearest vote."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from fastproto._engines.best import NEAREST
from fastproto._engines.matrix import refuse_overflow
from fastproto._engines.metric import Metric
from fastproto._engines.rules import vote
from fastproto._engines.table import Table
from fastproto._inputs import as_table, as_weights, check_choice, check_count, label_array
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._model import Model
from fastproto._prototypes import Prototypes, check_k, search
from fastproto.classifiers._base import as_targets
from fastproto.metrics import estimator_params, resolve


def _inverse_distances(distances: Array) -> Array:
    """1 / distance, times a power of two that keeps it finite. Exact matches take all the vote."""
    closest = distances[:, :1]
    with np.errstate(divide="ignore"):
        weights = np.ldexp(0.5, np.frexp(closest)[1]) / distances
    return np.where(closest == 0, distances == 0, weights)


class KNeighborsClassifier(ClassifierMixin, Model):
    """The vote of the `n_neighbors` nearest training rows: scikit-learn's class, on dense data.

    Parameters
    ----------
    n_neighbors, weights, p, metric, metric_params
        As in scikit-learn, with the metrics of `fastproto.nearest`.
    algorithm, leaf_size
        Accepted and checked. They change nothing.
    tie_break : "first" or "nearest"
        A tied vote goes to the earlier class, or to the one with the nearest neighbour.
    n_jobs, progress
        Threads (default: all) and the progress bar (default: after 2 s, if someone can see it).
    """

    __module__ = "fastproto"
    classes_: Any
    outputs_2d_: bool

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        tie_break: str = "first",
        progress: bool | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.tie_break = n_neighbors, weights, tie_break
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.progress = n_jobs, progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def _check_vote(self) -> None:
        check_count(self.n_neighbors, "n_neighbors")
        check_choice(self.tie_break, "tie_break", ("first", "nearest"))
        if not (self.weights is None or callable(self.weights)):
            check_choice(self.weights, "weights", ("uniform", "distance"))

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Keep the rows. `sample_weight` scales each one's vote; `y` may have several columns."""
        self._check_vote()
        check_choice(self.algorithm, "algorithm", ("auto", "brute", "kd_tree", "ball_tree"))
        check_count(self.leaf_size, "leaf_size")
        params = estimator_params(self.metric, self.p, self.metric_params)
        table, values = as_table(X, "X"), label_array(y, "y")
        several = values.ndim == 2 and values.shape[1] > 1
        outputs = [as_targets(column, len(table)) for column in (values.T if several else [y])]
        weights = as_weights(sample_weight, len(table))
        with self._run() as run:
            metric, rows = resolve(self.metric, params, table, run), table.owned(run).values
        codes = [output.codes for output in outputs]
        fitted = {
            "classes_": [output.classes for output in outputs] if several else outputs[0].classes,
            "outputs_2d_": several,
            "n_samples_fit_": len(table),
            "effective_metric_": self.metric,
            "effective_metric_params_": params,
        }
        saved = {"rows": rows, "codes": codes, "weights": weights, "metric": metric.fields()}
        return self._adopt(self._draft(table.width, table.columns, saved, **fitted))

    def _revive(self) -> Prototypes:
        table = Table(self._saved["rows"], "X", checked=True)
        return Prototypes(table, Metric(**self._saved["metric"]), None, keep=True)

    def _queries_or_self(self, X: ArrayLike | None, run: Run) -> Table | None:
        self._require_fit()
        if X is None:
            return None
        table = self._queries(X)
        table.check(run)
        return table

    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> Any:
        """(distances, indices) of the nearest training rows. `X=None` leaves each of those out."""
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        with self._run() as run:
            queries = self._queries_or_self(X, run)
            found = self._live.find(queries, k, NEAREST, run, "n_neighbors")
        return found if return_distance else found[1]

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> scipy.sparse.csr_matrix:
        """The neighbours as a sparse (m, n) matrix of ones or, by `mode`, of distances."""
        check_choice(mode, "mode", ("connectivity", "distance"))
        distances, indices = self.kneighbors(X, n_neighbors)
        values = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        shape = (len(indices), self.n_samples_fit_)
        return scipy.sparse.csr_matrix((values, indices.ravel(), starts), shape=shape)

    def _neighbours(
        self, queries: Table | None, k: int, run: Run
    ) -> Iterator[tuple[slice, Array, Array]]:
        self._check_vote()
        k = check_k(k, self.n_samples_fit_, queries is None, "n_neighbors")
        table = self._live.table if queries is None else queries
        for span in run.spans(len(table), 2 * TUNING.chunk_bytes // (16 * k)):
            part = table.part(span)
            skip = part.positions if queries is None else None
            distances, indices = search(self._live.overall, part, k, NEAREST, skip, run)
            refuse_overflow(distances)
            yield span, distances, indices

    def _vote_weights(self, distances: Array, sample_weights: Array | None) -> Array:
        if callable(self.weights):
            weights = np.array(self.weights(distances.copy()), np.float64, order="C")
            if (
                weights.shape != distances.shape
                or not (np.isfinite(weights) & (weights >= 0)).all()
            ):
                raise ValueError("weights() must return a finite weight >= 0 for each distance.")
            if not weights.any(axis=1).all():
                raise ValueError("weights() gave zero to every neighbour of some sample.")
        elif self.weights == "distance":
            weights = _inverse_distances(distances)
        else:
            weights = np.ones(distances.shape)
        if sample_weights is None:
            return weights
        scaled = weights * sample_weights
        return np.where(scaled.any(axis=1, keepdims=True), scaled, weights)

    def _weights_of(self, distances: Array, indices: Array) -> Array:
        given = self._saved["weights"]
        return self._vote_weights(distances, None if given is None else given[indices])

    def _decide(self, X: ArrayLike | None, with_shares: bool) -> list[Array]:
        """For each output, the predictions or the probabilities."""
        with self._run() as run:
            queries = self._queries_or_self(X, run)
            count = self.n_samples_fit_ if queries is None else len(queries)
            classes = self.classes_ if self.outputs_2d_ else [self.classes_]
            if with_shares:
                refuse_oversized((count, sum(map(len, classes))), 8, "Pass the rows in batches.")
            results = [
                np.empty((count, len(c))) if with_shares else np.empty(count, c.dtype)
                for c in classes
            ]
            by_nearest = self.tie_break == "nearest"
            for span, distances, indices in self._neighbours(queries, self.n_neighbors, run):
                weights = self._weights_of(distances, indices)
                for result, names, codes in zip(
                    results, classes, self._saved["codes"], strict=True
                ):
                    labels = codes[indices].astype(np.int64)
                    cast = vote(labels, weights, len(names), by_nearest, with_shares, run.workers)
                    result[span] = cast if with_shares else names[cast]
        return results

    def predict(self, X: ArrayLike | None) -> Array:
        """The class with the most votes. `X=None` predicts each training row from the others."""
        results = self._decide(X, with_shares=False)
        return np.column_stack(results) if self.outputs_2d_ else results[0]

    def predict_proba(self, X: ArrayLike | None) -> Any:
        """Each class's share of the vote, (m, C); a list of those if `y` had several columns."""
        results = self._decide(X, with_shares=True)
        return results if self.outputs_2d_ else results[0]

    def _winners(self, labels: Array, weights: Array, classes: int, workers: int) -> Array:
        return vote(labels, weights, classes, self.tie_break == "nearest", False, workers)

    def _left_out(self, table: Table, codes: Array, run: Run) -> Array:
        by_k = self._left_out_by_k(table, np.array([self.n_neighbors]), run)
        return np.concatenate([winners[:, 0] for _, winners in by_k])

    def _left_out_by_k(self, table: Table, ks: Array, run: Run) -> Iterator[tuple[slice, Array]]:
        for span, distances, indices in self._neighbours(None, ks[-1], run):
            labels = self._saved["codes"][0][indices].astype(np.int64)
            winners = np.empty((len(labels), len(ks)), np.int64)
            for at, k in enumerate(ks):
                weights = self._weights_of(distances[:, :k], indices[:, :k])
                winners[:, at] = self._winners(labels, weights, len(self.classes_), run.workers)
            yield span, winners
