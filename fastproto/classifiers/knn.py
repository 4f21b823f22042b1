"""The vote of the k nearest neighbours."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from fastproto._data.arrays import as_table, as_weights
from fastproto._data.labels import Labels, label_array
from fastproto._data.parameters import check_choice, check_count
from fastproto._data.table import Table
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._metrics.catalogue import estimator_params, resolve, restore, save
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.prototypes import Prototypes, check_k
from fastproto.classifiers._base import Classifier
from fastproto.classifiers._neighbor_predictor import NeighborPredictor, answer, queries_per_chunk
from fastproto.classifiers._neighbor_rules import (
    Training,
    Vote,
    equal_weights,
    inverse_distances,
)
from fastproto.classifiers._recipes import NeighborRecipe
from fastproto.classifiers._targets import as_targets

__all__ = ["KNeighborsClassifier"]

_ADVICE = "Pass the rows in batches."
_WEIGHTINGS = {"uniform": equal_weights, "distance": inverse_distances}


@default_float_errors
def _users_weights(function: Callable[[Array], Array], distances: Array) -> Array:
    weights = np.array(function(distances.copy()), np.float64, order="C")
    if weights.shape != distances.shape or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("weights() must return a finite weight >= 0 for each distance.")
    if not weights.any(axis=1).all():
        raise ValueError("weights() gave zero to every neighbour of some sample.")
    return weights


def _as_outputs(y: Any, count: int) -> list[Labels]:
    """The labels in each column of `y`."""
    if y is not None and not isinstance(y, Labels):
        y = label_array(y, "y")
        if y.ndim == 2 and y.shape[1] > 1:
            return [as_targets(column, count) for column in y.T]
    return [as_targets(y, count)]


class KNeighborsClassifier(Classifier):
    """Exact k-nearest neighbours (kNN): the `n_neighbors` nearest training rows vote.

    It stands in for scikit-learn's class of the same name, on dense data.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        How much each neighbour's vote counts: equally, by 1 / distance, or by a function from an
        array of distances to an array of weights.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        Accepted for compatibility. It changes nothing.
    leaf_size : int, default=30
        Likewise.
    p : float, default=2
        For "minkowski".
    metric : str, default="minkowski"
        Any that `fastproto.nearest` takes.
    metric_params : dict, optional
        The metric's other parameters. An omitted `V` or `VI` is estimated from the training rows.
    tie_break : {"first", "nearest"}, default="first"
        A tied vote goes to the earlier class in `classes_`, or to the one with the nearest member.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (C,), or a list of those if `y` had several columns
    n_samples_fit_ : int
    outputs_2d_ : bool
    effective_metric_ : str
    effective_metric_params_ : dict

    Examples
    --------
    >>> import fastproto as fp
    >>> model = fp.KNeighborsClassifier(3).fit([[0], [1], [2], [9]], ["a", "a", "b", "b"])
    >>> model.predict([[1.4], [8]]).tolist()
    ['a', 'b']
    """

    outputs_2d_: bool
    n_samples_fit_: int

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

    def _vote(self) -> Vote:
        """Made anew for each call, since these parameters may be changed without a refit."""
        k = check_count(self.n_neighbors, "n_neighbors")
        tie_break = check_choice(self.tie_break, "tie_break", ("first", "nearest"))
        if callable(self.weights):
            weighting: Any = functools.partial(_users_weights, self.weights)
        else:
            name = "uniform" if self.weights is None else self.weights
            weighting = _WEIGHTINGS[check_choice(name, "weights", _WEIGHTINGS)]
        return Vote([k], weighting, tie_break == "nearest")

    def __fastproto_recipe__(self) -> NeighborRecipe:
        params = estimator_params(self.metric, self.p, self.metric_params)
        return NeighborRecipe(self._vote(), self.metric, params, k_name="n_neighbors")

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Keep the training rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,) or (n, outputs)
            Labels of any sortable type.
        sample_weight : array-like of shape (n,), optional
            Scales each row's vote. A row of weight 0 is never a neighbour, but the others keep
            their indices.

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
        >>> model = fp.KNeighborsClassifier(3).fit([[0], [1], [2]], ["a", "a", "b"], [1, 1, 6])
        >>> model.predict([[0]]).tolist()
        ['b']
        """
        params = self.__fastproto_recipe__().metric_params
        check_choice(self.algorithm, "algorithm", ("auto", "brute", "kd_tree", "ball_tree"))
        check_count(self.leaf_size, "leaf_size")
        table = as_table(X, "X")
        outputs, weights = _as_outputs(y, len(table)), as_weights(sample_weight, len(table))
        with self._run() as run:
            # A weight scales a vote, so to the metric it says only whether the row counts.
            counts = None if weights is None else np.sign(weights)
            metric = resolve(self.metric, params, table, run, weights=counts)
            rows = table.owned(run).values
        classes = [output.classes for output in outputs]
        fitted = {
            "classes_": classes if len(outputs) > 1 else classes[0],
            "outputs_2d_": len(outputs) > 1,
            "n_samples_fit_": len(table),
            "effective_metric_": self.metric,
            "effective_metric_params_": params,
        }
        class_numbers = [output.class_numbers for output in outputs]
        saved = {"rows": rows, "codes": class_numbers, "weights": weights, "metric": save(metric)}
        return self._adopt(self._draft(table.width, table.columns, saved, **fitted))

    def _classes_by_output(self) -> list[Array]:
        return self.classes_ if self.outputs_2d_ else [self.classes_]

    def _make_live(self) -> tuple[Prototypes, list[Training]]:
        saved = self._saved
        table, metric = Table(saved["rows"], "X", checked=True), restore(saved["metric"])
        by_output = [
            Training(class_numbers, len(classes), saved["weights"], table, metric)
            for class_numbers, classes in zip(
                saved["codes"], self._classes_by_output(), strict=True
            )
        ]
        return Prototypes(table, metric, None, keep=True, weights=saved["weights"]), by_output

    def _predictor(self) -> NeighborPredictor:
        """For a `y` of one column."""
        prototypes, (training,) = self._live
        return NeighborPredictor(prototypes, training, self._vote())

    def _queries_or_self(self, X: ArrayLike | None) -> Table | None:
        self._require_fit()
        return None if X is None else self._queries(X)

    def _by_shortcut(self, queries: Table | None, k: Any) -> tuple[Array, Array] | None:
        """Distances and indices, if the search is too short to plan."""
        if queries is None:
            return None
        return self._live[0].overall.shortcut.find(queries, k, NEAREST, self.n_jobs, self.progress)

    @default_float_errors
    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> Any:
        """Find each row's nearest training rows.

        Parameters
        ----------
        X : array-like of shape (m, d), optional
            By default each training row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default the model's own.
        return_distance : bool, default=True

        Returns
        -------
        distances : ndarray of shape (m, n_neighbors)
            Ascending. Left out unless `return_distance` is set.
        indices : ndarray of shape (m, n_neighbors)
            Equal distances go to the lower index.

        Raises
        ------
        ValueError
            If `X` is bad, or there are too few training rows.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(2).fit([[0], [3], [4]], [0, 0, 1])
        >>> model.kneighbors([[5]])
        (array([[1., 2.]]), array([[2, 1]]))
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        queries = self._queries_or_self(X)
        if (found := self._by_shortcut(queries, k)) is None:
            with self._run() as run:
                found = self._live[0].find(queries, k, NEAREST, run, "n_neighbors")
        return found if return_distance else found[1]

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> scipy.sparse.csr_matrix:
        """The result of `kneighbors` as a sparse matrix.

        Parameters
        ----------
        X : array-like of shape (m, d), optional
            By default each training row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default the model's own.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the entries are ones or distances.

        Returns
        -------
        scipy.sparse.csr_matrix of shape (m, n_samples_fit_)

        Raises
        ------
        ValueError
            If `X` or `mode` is bad, or there are too few training rows.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(1).fit([[0], [3], [4]], [0, 0, 1])
        >>> model.kneighbors_graph().toarray().tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
        """
        check_choice(mode, "mode", ("connectivity", "distance"))
        distances, indices = self.kneighbors(X, n_neighbors)
        values = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        shape = (len(indices), self.n_samples_fit_)
        return scipy.sparse.csr_matrix((values, indices.ravel(), starts), shape=shape)

    def _searches(
        self, vote: Vote, queries: Table | None, run: Run
    ) -> Iterator[tuple[slice, tuple[Array, Array]]]:
        """One search for each chunk of queries, which all the outputs share."""
        prototypes, is_self = self._live[0], queries is None
        check_k(vote.request.k, len(prototypes), is_self, "n_neighbors")
        table = prototypes.table if queries is None else queries
        step = queries_per_chunk(vote.request, prototypes)
        if step < len(table):
            table.check(run)  # So that a bad row in the last chunk is reported now.
        for span in run.spans(len(table), step):
            chunk = table if step >= len(table) else table.chunk(span)
            (found,) = answer(vote.request, prototypes, chunk, run, leave_out=is_self)
            yield span, (found.distances, found.indices)

    def predict(self, X: ArrayLike | None) -> Array:
        """The class with the most votes for each row.

        Parameters
        ----------
        X : array-like of shape (m, d), or None
            None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (m,) or (m, outputs)

        Raises
        ------
        ValueError
            If `X` is bad, or there are fewer training rows than `n_neighbors`.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(1).fit([[0], [3], [4]], ["a", "a", "b"])
        >>> model.predict(None).tolist()
        ['a', 'b', 'a']
        """
        queries, vote = self._queries_or_self(X), self._vote()
        if not self.outputs_2d_ and (found := self._by_shortcut(queries, vote.request.k)):
            return self.classes_[vote.winners(*found, self._live[1][0], workers=1)]
        return self._predict_in_chunks(queries, vote)

    @default_float_errors
    def _predict_in_chunks(self, queries: Table | None, vote: Vote) -> Array:
        with self._run() as run:
            count = self.n_samples_fit_ if queries is None else len(queries)
            classes = self._classes_by_output()
            results = [np.empty(count, names.dtype) for names in classes]
            for span, found in self._searches(vote, queries, run):
                for result, names, training in zip(results, classes, self._live[1], strict=True):
                    result[span] = names[vote.winners(*found, training, run.workers)]
        return np.column_stack(results) if self.outputs_2d_ else results[0]

    @default_float_errors
    def predict_proba(self, X: ArrayLike | None) -> Any:
        """Each class's share of the vote for each row.

        Parameters
        ----------
        X : array-like of shape (m, d), or None
            None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (m, C), or a list of those if `y` had several columns

        Raises
        ------
        ValueError
            If `X` is bad, or there are fewer training rows than `n_neighbors`.
        MemoryError
            If the result would not fit in memory.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.KNeighborsClassifier(4).fit([[0], [1], [2], [9]], ["a", "a", "a", "b"])
        >>> model.predict_proba([[1]]).tolist()
        [[0.75, 0.25]]
        """
        queries, vote, by_output = self._queries_or_self(X), self._vote(), self._live[1]
        if not self.outputs_2d_ and (quick := self._by_shortcut(queries, vote.request.k)):
            refuse_oversized((len(quick[1]), by_output[0].n_classes), 8, _ADVICE)
            return vote.shares(*quick, by_output[0], workers=1)
        with self._run() as run:
            count = self.n_samples_fit_ if queries is None else len(queries)
            n_columns = sum(training.n_classes for training in by_output)
            refuse_oversized((count, n_columns), 8, _ADVICE)
            results = [np.empty((count, training.n_classes)) for training in by_output]
            for span, found in self._searches(vote, queries, run):
                for result, training in zip(results, by_output, strict=True):
                    result[span] = vote.shares(*found, training, run.workers)
        return results if self.outputs_2d_ else results[0]
