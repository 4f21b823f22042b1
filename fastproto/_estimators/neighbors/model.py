"""The bases of the estimators that keep their training rows, and take scikit-learn's arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import sklearn.neighbors
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array

from fastproto._data.arrays import as_radii, as_table, check_same_features
from fastproto._data.files import check_files
from fastproto._data.frames import is_pandas
from fastproto._data.joining import appended, appended_weights, stored_like
from fastproto._data.labels import Labels, label_array
from fastproto._data.parameters import check_choice, check_count, entries_by_name
from fastproto._data.sparse_formats import checked
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._estimators.classifier import Classifier
from fastproto._estimators.model import CHANGED_PARAMETERS, Model, warn_caller
from fastproto._estimators.neighbors import options
from fastproto._estimators.neighbors.listed import PRECOMPUTED, ListedSource, as_graph, dense_rows
from fastproto._estimators.neighbors.source import DatasetSource, NeighborSource, Queries
from fastproto._estimators.predictor import BATCH_ADVICE
from fastproto._estimators.targets import as_batch_targets, as_targets, output_names, with_batch
from fastproto._jit import Array, Run
from fastproto._jit.memory import refuse_oversized
from fastproto._metrics.catalogue import (
    allows_nan,
    definition_of,
    estimated_detail,
    is_mixed,
    kept_rows,
    restore,
    save,
    table_for,
)
from fastproto._search.reducers.class_weights import ClassTotals
from fastproto._search.reducers.reducer import TrainingData

Class = TypeVar("Class", bound=type)
_GRAPH_MODES = ("connectivity", "distance")


class Targets(NamedTuple):
    """What a fit keeps of its `y`."""

    saved: dict[str, Any] = {}
    fitted: dict[str, Any] = {}  # Public attributes.


class Live(NamedTuple):
    source: NeighborSource
    targets: list[TrainingData]  # One for each column of labels.


def _outline(graph: Any) -> Table:
    """Has a sparse array's shape, and zeros for values."""
    return as_table(np.broadcast_to(np.uint8(0), graph.shape), "X")


def _sparse_rows(X: Any, metric: Any) -> Any:
    checked(X, "X")
    return as_graph(X) if metric == PRECOMPUTED else check_array(X, accept_sparse="csr")


def _training_rows(X: Any, choice: options.MetricChoice) -> tuple[Table, Any]:
    """(the rows, None), or if a listing source takes them sparse (their outline, a copy).

    `X` may also be a fitted neighbours estimator, or a `KDTree` or `BallTree` of either library.
    """
    if hasattr(X, "query_radius"):
        X = np.asarray(X.data)
    elif isinstance(X, BaseEstimator):
        has_types = isinstance(X, Model) and vars(X).get("_saved", {}).get("types")
        X = X._example_rows() if has_types else getattr(X, "_fit_X", X)
    if issparse(X) and choice.takes_sparse:
        table, copy = _outline(X), _sparse_rows(X, choice.metric).copy()
    elif issparse(X) and choice.metric == "haversine":
        raise ValueError("Metric 'haversine' not valid for sparse input. Use X.toarray().")
    else:
        table, copy = table_for(choice.metric, X, "X"), None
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
    """Build a CSR graph, in the class that scikit-learn is configured to return."""
    kind = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
    return kind((values, indices, offsets), shape=(len(offsets) - 1, n_columns))


def stands_in_for_scikit_learn(cls: Class) -> Class:
    """Make `isinstance` take a class for scikit-learn's of that name, as other libraries ask."""
    getattr(sklearn.neighbors, cls.__name__).register(cls)
    return cls


class NeighborModel(Model):
    algorithm: str
    leaf_size: int
    metric: options.AnyMetric
    p: float | None
    metric_params: dict[str, Any] | None

    n_samples_fit_: int
    effective_metric_: options.AnyMetric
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
        return self._live.source.allows_nan

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = allows_nan(self.metric)
        tags.input_tags.categorical = tags.input_tags.string = is_mixed(self.metric)
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == PRECOMPUTED
        return tags

    def _metric_choice(self) -> options.MetricChoice:
        return options.choose_metric(self.metric, self.p, self.metric_params)

    def _estimates_metric(self) -> bool:
        choice = self._metric_choice()
        return choice.is_ours and estimated_detail(choice.metric, choice.params) is not None

    def _check_options(self, choice: options.MetricChoice) -> None:
        options.check_tree_serves(self.algorithm, choice)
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
        """Fit or, with `adds`, append rows. `read_targets` must then cover the old rows too."""
        check_choice(self.algorithm, "algorithm", options.ALGORITHMS)
        check_count(self.leaf_size, "leaf_size")
        self._check_options(choice := self._metric_choice())
        options.warn_of_p(choice, self.p, self.metric_params)
        table, rows = _training_rows(X, choice)
        if issparse(X) and self.algorithm in options.TREES:
            warn_caller("cannot use tree with sparse input: using brute force", UserWarning)
        before = {"rows": None, "weights": None, "columns": table.columns}
        if adds and self.__sklearn_is_fitted__():
            was_ours = self._saved["metric"] is not None
            is_alike = (was_ours, self._allows_nan) == (choice.is_ours, allows_nan(choice.metric))
            is_alike &= (self._saved.get("types") is None) == (table.types is None)
            if not is_alike or self.effective_metric_ == PRECOMPUTED:
                raise ValueError(CHANGED_PARAMETERS)
            checked_rows = self._queries(table if table.columns is None else X)
            table = table if table.types is None else checked_rows
            before = self._saved
        earlier = before["rows"]
        columns = before["columns"]
        table = table.named(columns)
        if not choice.is_ours and "w" in choice.params:  # Our own metrics match theirs by name.
            w = entries_by_name(choice.params["w"], columns, "w")
            choice = choice._replace(params=choice.params | {"w": w})
        n_earlier = 0 if earlier is None else earlier.shape[0]
        targets = read_targets(len(table))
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
        saved["types"] = table.types
        fitted = {"effective_metric_": name, "effective_metric_params_": params, **targets.fitted}
        fitted["n_samples_fit_"] = n_earlier + len(table)
        draft = self._draft(table.width, columns, saved | targets.saved, **fitted)
        if earlier is not None:
            draft._live.source.continue_from(self._live.source)
        if isinstance(source := draft._live.source, ListedSource) and not is_deferred:
            source.distances(rows if name == PRECOMPUTED else rows[:1])  # To refuse a bad one now.
        return self._adopt(draft)

    def _can_add_rows(self) -> bool:
        """True, or an AttributeError that says which parameter prevents it."""
        if self.metric == PRECOMPUTED:
            raise AttributeError("Rows cannot be added to precomputed distances.")
        return True

    def _example_rows(self) -> Any:
        """Distances that are listed need no engine."""
        return None if isinstance(self._live.source, ListedSource) else super()._example_rows()

    def _live_targets(self) -> list[TrainingData]:
        """What predictions need of `y`, from `_saved` and the fitted attributes."""
        return []

    def _make_live(self) -> Live:
        rows, metric, weights = (self._saved[key] for key in ("rows", "metric", "weights"))
        if metric is not None:
            restored = restore(metric)
            table = checked_table(rows, "X", allows_nan=restored.allows_nan)
            return Live(DatasetSource(table, restored, None, weights), self._live_targets())
        listed = options.as_listed(self.effective_metric_, self.effective_metric_params_)
        return Live(ListedSource(rows, *listed, weights), self._live_targets())

    def _queries_or_self(self, X: Any) -> Queries:
        if type(X) is np.ndarray:
            return self._queries(X)
        self._require_fit()
        if X is None:
            check_files(self._files)
            return None
        if not issparse(X):
            return self._queries(X)
        if self.algorithm in options.TREES and not issparse(self._fit_X):  # As in scikit-learn.
            raise ValueError(f"algorithm={self.algorithm!r} takes no sparse queries. Use 'auto'.")
        if not self._live.source.takes_sparse:
            return self._queries(X)
        check_files(self._files)
        rows = _sparse_rows(X, self.effective_metric_)
        check_same_features(_outline(rows), self.n_features_in_, None, type(self).__name__)
        return rows


def _columns_of(y: Any) -> list[Any]:
    if y is not None and not isinstance(y, Labels):
        y = label_array(y, "y")
    return list(y.T) if isinstance(y, np.ndarray) and y.ndim == 2 and y.shape[1] > 1 else [y]


def _as_targets(outputs: list[Labels], /, **saved: Any) -> Targets:
    classes = [output.classes for output in outputs]
    has_columns = len(outputs) > 1
    return Targets(
        {"codes": [output.class_numbers for output in outputs], **saved},
        {"classes_": classes if has_columns else classes[0], "outputs_2d_": has_columns},
    )


class Voter(Classifier, NeighborModel):
    """A voting classifier. `_live.targets` has a `TrainingData` for each label column."""

    outputs_2d_: bool
    class_weight: Any = None  # A model from before format 7 has none.
    _keeps_rows = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def _classes_by_output(self) -> list[Array]:
        return self.classes_ if self.outputs_2d_ else [self.classes_]

    def _labels_with_batch(self, y: Any, classes: Any, count: int) -> Targets:
        """`_read_labels` for `partial_fit`. With several columns, `classes` lists each one's."""
        is_fitted = self.__sklearn_is_fitted__()
        names = self._saved.get("outputs") if is_fitted else output_names(y)
        y = self._in_fitted_order(y) if is_fitted else y
        batches = [as_batch_targets(column, count) for column in _columns_of(y)]
        earlier: list[Any] = [None] * len(batches)
        if is_fitted:
            earlier = list(map(Labels, self._classes_by_output(), self._saved["codes"]))
        listed = [classes] * len(batches) if classes is None or len(batches) == 1 else classes
        if not len(batches) == len(earlier) == len(listed):
            raise ValueError(
                f"y has {len(batches)} columns, unlike the earlier batches or `classes`."
            )
        were_listed = is_fitted and self._saved.get("closed", False)
        each = zip(earlier, batches, listed, strict=True)
        outputs = [with_batch(old, new, own, were_listed) for old, new, own in each]
        return _as_targets(outputs, outputs=names, closed=were_listed or classes is not None)

    def _live_targets(self) -> list[TrainingData]:
        weights = self._saved["weights"]
        outputs = list(map(Labels, self._classes_by_output(), self._saved["codes"]))
        return [
            TrainingData(
                labels.class_numbers.astype(np.int64),
                len(labels.classes),
                weights,
                totals=ClassTotals(labels, weights, (at, len(outputs))),
            )
            for at, labels in enumerate(outputs)
        ]

    def _read_labels(self, y: Any, count: int) -> Targets:
        outputs = [as_targets(column, count) for column in _columns_of(y)]
        for at, labels in enumerate(outputs if self.class_weight is not None else ()):
            ClassTotals(labels, None, (at, len(outputs))).check(self.class_weight)
        return _as_targets(outputs, outputs=output_names(y))

    def _empty_shares(self, n_queries: int) -> list[Array]:
        widths = [training.n_classes for training in self._live.targets]
        refuse_oversized((n_queries, sum(widths)), 8, BATCH_ADVICE)
        return [np.empty((n_queries, width)) for width in widths]
