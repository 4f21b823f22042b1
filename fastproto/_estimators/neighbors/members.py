"""The base of the classifiers in which each class makes a prototype from its members."""

from typing import Any, Self

from numpy.typing import ArrayLike

from fastproto._data.arrays import as_weights
from fastproto._data.column_types import decoded
from fastproto._data.joining import appended_weights
from fastproto._data.labels import Labels
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._estimators.classifier import IncrementalClassifier
from fastproto._estimators.model import CHANGED_PARAMETERS
from fastproto._estimators.neighbors.predictor import NeighborPredictor
from fastproto._estimators.neighbors.source import DatasetSource
from fastproto._estimators.predictor import in_chunks
from fastproto._estimators.targets import as_batch_targets, as_targets, with_batch
from fastproto._jit import TUNING, Array, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._metrics.catalogue import (
    MetricName,
    allows_nan,
    is_mixed,
    kept_rows,
    restore,
    save,
    table_for,
)
from fastproto._search.reducers.reducer import Reducer, TrainingData

LARGEST_K = 2**62  # Any k from here up means every member, and this one fits int64.


class MemberClassifier(IncrementalClassifier):
    """It keeps every training row, and searches each class."""

    metric: MetricName

    def _rule_params(self) -> dict[str, Any]:
        """The checked parameters that a fitted model predicts by. They are saved with it."""
        raise NotImplementedError

    def _metric_params(self) -> dict[str, Any]:
        raise NotImplementedError

    def _fit_members(self, X: Any, y: Any, sample_weight: Any) -> Self:
        table = table_for(self.metric, X, "X")
        saved = self._rule_params()
        labels = as_targets(y, len(table))
        saved |= {"weights": as_weights(sample_weight, len(table)), "columns": table.columns}
        return self._keep_rows(table, labels, saved)

    def _keep_rows(self, table: Table, labels: Labels, saved: dict[str, Any]) -> Self:
        """`saved` has the rule, the weights, the columns, and any rows of earlier batches."""
        params = self._metric_params()
        weights = saved["weights"]
        earlier = saved.get("rows")
        table = table.named(saved["columns"])
        with self._run() as run:
            rows, metric = kept_rows(self.metric, params, table, weights, run, earlier)
        saved = saved | {"rows": rows, "metric": save(metric), "codes": labels.class_numbers}
        saved["types"] = table.types
        draft = self._draft(table.width, saved["columns"], saved, classes_=labels.classes)
        return self._adopt(draft)

    def _reads_rows_as_before(self) -> bool:
        before = self._allows_nan, self._saved.get("types") is not None
        return before == (allows_nan(self.metric), is_mixed(self.metric))

    def _add_batch(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> Self:
        rule = self._rule_params()
        if not self.__sklearn_is_fitted__():
            table = table_for(self.metric, X, "X")
            earlier = None
            saved: dict[str, Any] = {"columns": table.columns}
        elif "rows" in self._saved and self._reads_rows_as_before():
            table = self._queries(X)
            saved = self._saved
            earlier = Labels(self.classes_, saved["codes"])
        else:
            raise ValueError(CHANGED_PARAMETERS)
        were_listed = saved.get("closed", False)
        count = len(table)
        labels = with_batch(earlier, as_batch_targets(y, count), classes, were_listed)
        weights = appended_weights(saved.get("weights"), len(labels) - count, sample_weight, count)
        changed = {"weights": weights, "closed": were_listed or classes is not None}
        return self._keep_rows(table, labels, saved | rule | changed)

    def _member_predictor(self, reducer: Reducer, class_reducer: Reducer) -> NeighborPredictor:
        saved = self._saved
        metric = restore(saved["metric"])
        reducer.check_metric(metric)
        table = checked_table(saved["rows"], "X", allows_nan=metric.allows_nan)
        weights = saved["weights"]
        source = DatasetSource(table, metric, Labels(self.classes_, saved["codes"]), weights)
        training = TrainingData(saved["codes"], len(self.classes_), weights, table, metric)
        return NeighborPredictor(source, training, reducer, class_reducer)

    @default_float_errors
    def class_prototypes(self, X: ArrayLike) -> Array:
        """The prototype that each class offers for each row.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, C, d)

        Raises
        ------
        ValueError
            If `X` has a missing or infinite value, or other features than the fit had.
        MemoryError
            If the result would not fit in memory.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.MEDClassifier("k_nearest", k=2).fit([[0], [2], [4], [9]], [0, 0, 0, 1])
        >>> model.class_prototypes([[5]]).tolist()
        [[[3.0], [9.0]]]
        """
        table = self._queries(X)
        shape = (len(table), len(self.classes_), table.width)
        refuse_oversized(shape, 8, "Pass the rows in batches, or use class_distances.")
        by_memory = TUNING.chunk_bytes // (8 * shape[1] * shape[2]) + 1
        rows = min(self._live.chunk_rows(table), by_memory)
        with self._run() as run:
            return decoded(in_chunks(table, rows, self._live.prototypes, run), table.types)
