"""The base of the estimators that keep their training rows, and take scikit-learn's arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import sklearn.neighbors
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils import Tags, check_array

from fastproto._data.arrays import as_radii, as_table, check_same_features
from fastproto._data.files import check_files
from fastproto._data.joining import appended, appended_weights, stored_like
from fastproto._data.names import entries_by_name, is_pandas
from fastproto._data.parameters import check_choice, check_count
from fastproto._data.sparse_formats import checked
from fastproto._data.table import Table
from fastproto._estimators.model import CHANGED_PARAMETERS, Model, warn_caller
from fastproto._estimators.neighbors.listed import PRECOMPUTED, ListingFinder, as_graph, dense_rows
from fastproto._estimators.neighbors.options import (
    ALGORITHMS,
    TREES,
    MetricChoice,
    as_listed,
    check_tree_serves,
    choose_metric,
    warn_of_p,
)
from fastproto._estimators.neighbors.source import Finder, Queries, SearchFinder
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.catalogue import (
    allows_nan,
    definition_of,
    estimated_detail,
    kept_rows,
    restore,
    save,
)

Class = TypeVar("Class", bound=type)
_GRAPH_MODES = ("connectivity", "distance")


class Targets(NamedTuple):
    """What a fit keeps of its `y`."""

    saved: dict[str, Any] = {}
    fitted: dict[str, Any] = {}  # Public attributes.


class Live(NamedTuple):
    finder: Finder
    targets: Any  # Whatever the estimator makes of them.


def _outline(graph: Any) -> Table:
    """Has a sparse array's shape, and zeros for values."""
    return as_table(np.broadcast_to(np.uint8(0), graph.shape), "X")


def _sparse_rows(X: Any, metric: Any) -> Any:
    checked(X, "X")
    return as_graph(X) if metric == PRECOMPUTED else check_array(X, accept_sparse="csr")


def _training_rows(X: Any, choice: MetricChoice) -> tuple[Table, Any]:
    """(the rows, None), or if a listing finder takes them sparse (their outline, a copy).

    `X` may also be a fitted neighbours estimator, or one of scikit-learn's trees.
    """
    if isinstance(X, KDTree | BallTree):
        X = np.asarray(X.data)
    elif isinstance(X, BaseEstimator):
        X = getattr(X, "_fit_X", X)
    if issparse(X) and choice.takes_sparse:
        table, copy = _outline(X), _sparse_rows(X, choice.metric).copy()
    elif issparse(X) and choice.metric == "haversine":
        raise ValueError("Metric 'haversine' not valid for sparse input. Use X.toarray().")
    else:
        table, copy = as_table(X, "X", allows_nan=allows_nan(choice.metric)), None
    if choice.metric == PRECOMPUTED and len(table) != table.width:
        table.check(Run())  # Scikit-learn reports a bad value first.
        raise ValueError(f"Precomputed distances must be square, not {table.values.shape}.")
    is_frame = choice.metric == PRECOMPUTED and is_pandas(X, "DataFrame")
    if is_frame and set(X.index) == set(X.columns) and not X.index.equals(X.columns):
        raise ValueError(
            "The precomputed distances list their rows and columns in different orders."
        )
    return table, copy


def check_mode(mode: Any) -> str:
    if not (isinstance(mode, str) and mode in _GRAPH_MODES):
        raise ValueError(
            'Unsupported mode, must be one of "connectivity", or "distance" but got '
            f'"{mode}" instead.'
        )
    return mode


def as_sparse_graph(values: Array, indices: Array, offsets: Array, n_columns: int) -> Any:
    """In the class that scikit-learn is set to return."""
    kind = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
    return kind((values, indices, offsets), shape=(len(offsets) - 1, n_columns))


def stands_in_for_scikit_learn(cls: Class) -> Class:
    """Make `isinstance` take a class for scikit-learn's of that name, as other libraries ask."""
    getattr(sklearn.neighbors, cls.__name__).register(cls)
    return cls


class NeighborModel(Model):
    algorithm: str
    leaf_size: int
    metric: Any
    p: float | None
    metric_params: dict[str, Any] | None

    n_samples_fit_: int
    effective_metric_: Any
    effective_metric_params_: dict[str, Any]
    _live: Live
    # Code that was written for scikit-learn's classes reads these and `_fit_X`.
    _fit_method = "brute"
    _tree = None

    @property
    def _fit_X(self) -> Any:
        check_files(self._files)
        return self._saved["rows"]

    @property
    def _allows_nan(self) -> bool:
        return self._live.finder.allows_nan

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = allows_nan(self.metric)
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == PRECOMPUTED
        return tags

    def _metric_choice(self) -> MetricChoice:
        return choose_metric(self.metric, self.p, self.metric_params)

    def _estimates_metric(self) -> bool:
        choice = self._metric_choice()
        return choice.is_ours and estimated_detail(choice.metric, choice.params) is not None

    def _check_options(self, choice: MetricChoice) -> None:
        check_tree_serves(self.algorithm, choice)
        if (n_neighbors := getattr(self, "n_neighbors", None)) is not None:
            check_count(n_neighbors, "n_neighbors")
        if (radius := getattr(self, "radius", None)) is not None:
            is_signed = choice.is_ours and definition_of(choice.metric, {}).may_be_negative
            as_radii(radius, 1, may_be_negative=is_signed)

    def _fit(
        self,
        X: Any,
        read_targets: Callable[[int], Targets] = lambda n_rows: Targets(),
        sample_weight: Any = None,
        *,
        adds: bool = False,
    ) -> Self:
        """With `adds`, a fitted model keeps its rows, and `read_targets` must give theirs too."""
        check_choice(self.algorithm, "algorithm", ALGORITHMS)
        check_count(self.leaf_size, "leaf_size")
        self._check_options(choice := self._metric_choice())
        warn_of_p(choice, self.p, self.metric_params)
        table, rows = _training_rows(X, choice)
        if issparse(X) and self.algorithm in TREES:
            warn_caller("cannot use tree with sparse input: using brute force", UserWarning)
        before = {"rows": None, "weights": None, "columns": table.columns}
        if adds and self.__sklearn_is_fitted__():
            was_ours = self._saved["metric"] is not None
            is_alike = (was_ours, self._allows_nan) == (choice.is_ours, allows_nan(choice.metric))
            if not is_alike or self.effective_metric_ == PRECOMPUTED:
                raise ValueError(CHANGED_PARAMETERS)
            self._queries(table if table.columns is None else X)
            before = self._saved
        earlier, columns = before["rows"], before["columns"]
        table = table.named(columns)
        if not choice.is_ours and "w" in choice.params:  # Our own metrics match theirs by name.
            w = entries_by_name(choice.params["w"], columns, "w")
            choice = choice._replace(params=choice.params | {"w": w})
        n_earlier, targets = 0 if earlier is None else earlier.shape[0], read_targets(len(table))
        weights = appended_weights(before["weights"], n_earlier, sample_weight, len(table))
        # Scikit-learn's brute force accepts such rows, and refuses them only at a search.
        is_deferred = (choice.metric, self.algorithm) == ("haversine", "brute") and table.width != 2
        metric = None
        with self._run() as run:
            if choice.is_ours and not is_deferred:
                # A weight scales a vote, so to the metric it says only whether the row counts.
                counts = None if weights is None else np.sign(weights)
                rows, metric = kept_rows(choice.metric, choice.params, table, counts, run, earlier)
            else:
                rows = dense_rows(table.owned(run), choice.metric) if rows is None else rows
                rows = rows if earlier is None else appended(earlier, stored_like(rows, earlier))
        name, params = choice.effective
        saved = {"rows": rows, "weights": weights, "metric": metric and save(metric)}
        fitted = {"effective_metric_": name, "effective_metric_params_": params, **targets.fitted}
        fitted["n_samples_fit_"] = n_earlier + len(table)
        draft = self._draft(table.width, columns, saved | targets.saved, **fitted)
        if isinstance(finder := draft._live.finder, ListingFinder) and not is_deferred:
            finder.distances(rows if name == PRECOMPUTED else rows[:1])  # To refuse a bad one now.
        return self._adopt(draft)

    def _can_add_rows(self) -> bool:
        """True, or an AttributeError that says which parameter prevents it."""
        if self.metric == PRECOMPUTED:
            raise AttributeError("Rows cannot be added to precomputed distances.")
        return True

    def _example_rows(self) -> Any:
        """Distances that are listed need no engine."""
        return None if isinstance(self._live.finder, ListingFinder) else self._saved["rows"]

    def _live_targets(self) -> Any:
        """What predictions need of `y`, from `_saved` and the fitted attributes."""

    def _make_live(self) -> Live:
        rows, metric, weights = (self._saved[key] for key in ("rows", "metric", "weights"))
        if metric is not None:
            return Live(SearchFinder(rows, restore(metric), weights), self._live_targets())
        listed = as_listed(self.effective_metric_, self.effective_metric_params_)
        return Live(ListingFinder(rows, *listed, weights), self._live_targets())

    def _queries_or_self(self, X: Any) -> Queries:
        if type(X) is np.ndarray:
            return self._queries(X)
        self._require_fit()
        if X is None:
            check_files(self._files)
            return None
        if not issparse(X):
            return self._queries(X)
        if self.algorithm in TREES and not issparse(self._fit_X):  # As in scikit-learn.
            raise ValueError(f"algorithm={self.algorithm!r} takes no sparse queries. Use 'auto'.")
        if not self._live.finder.takes_sparse:
            return self._queries(X)
        check_files(self._files)
        rows = _sparse_rows(X, self.effective_metric_)
        check_same_features(_outline(rows), self.n_features_in_, None, type(self).__name__)
        return rows
