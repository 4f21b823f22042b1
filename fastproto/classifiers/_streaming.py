"""Class moments that grow batch by batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastproto._engines.moments import Moments, measure
from fastproto._engines.table import Table
from fastproto._inputs import as_labels, as_table, as_weights, label_array, name_classes
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto.classifiers._base import as_targets


def union(old: Array, new: Array) -> Array:
    kinds = {old.dtype.kind, new.dtype.kind}
    # NumPy would turn numbers into text, or large integers into floats.
    exact = len(kinds) == 1 or np.result_type(old, new).kind in "iuO" or kinds == {"i", "f"}
    both = np.concatenate([old, new], dtype=None if exact else object)
    classes = as_labels(both, len(both), "this batch and the earlier ones").classes
    return old if len(classes) == len(old) else classes


class Summary(NamedTuple):
    """All that the moment-based classifiers keep of their training rows."""

    classes: Array
    moments: Moments
    overall: Moments | None = None  # Of all classes together, for a metric to be estimated from.
    closed: bool = False  # Whether the caller has listed every class.

    @classmethod
    def of(
        cls, table: Table, y: Any, sample_weight: Any, details: tuple[int, int | None], run: Run
    ) -> Summary:
        """`details` are those of the class moments and of the overall ones."""
        labels = as_targets(y, len(table))
        weights = as_weights(sample_weight, len(table), may_be_zero=True)
        moments = measure(table, run, details[0], labels.codes, len(labels.classes), weights)
        if details[1] is None:
            return cls(labels.classes, moments)
        return cls(
            labels.classes,
            moments,
            measure(table, run.without_progress(), details[1], weights=weights),
        )

    @classmethod
    def opened(cls, saved: dict[str, Any]) -> Summary:
        overall = saved["overall"] and Moments(*saved["overall"])
        return cls(saved["classes"], Moments(*saved["moments"]), overall, saved["closed"])

    def plain(self) -> dict[str, Any]:
        if not self.moments.weights.any():
            raise ValueError("sample_weight is zero for every row.")
        overall = self.overall and tuple(self.overall)
        return self._asdict() | {"moments": tuple(self.moments), "overall": overall}

    def _among(self, classes: Array) -> Moments:
        return self.moments.placed(np.searchsorted(classes, self.classes), len(classes))

    def _require_within(self, classes: Array) -> None:
        if len(union(classes, self.classes)) > len(classes):
            extra = name_classes(self.classes[~np.isin(self.classes, classes)])
            raise ValueError(f"y has {extra}, which `classes` does not list.")

    def merged(self, other: Summary) -> Summary:
        shapes = [
            [m and m.scatter.shape[1:] for m in (s.moments, s.overall)] for s in (self, other)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError("The model's parameters changed since the last batch. Call fit.")
        if self.closed:
            other._require_within(self.classes)
        classes = union(self.classes, other.classes)
        overall = self.overall and other.overall and self.overall.merged(other.overall)
        moments = self._among(classes).merged(other._among(classes))
        return Summary(classes, moments, overall, self.closed)

    def declared(self, classes: Any) -> Summary:
        """With the classes that the caller lists, some perhaps still empty."""
        if classes is None:
            return self
        listed = label_array(classes, "classes")
        listed = as_labels(listed, listed.size, "classes").classes
        if self.closed and not np.array_equal(listed, self.classes):
            raise ValueError("`classes` is not the same as on an earlier call to partial_fit.")
        self._require_within(listed)
        return Summary(listed, self._among(listed), self.overall, closed=True)


def add_batch(model: Any, X: Any, y: Any, classes: Any, sample_weight: Any) -> Any:
    """`partial_fit`, for a model that has `_summarise` and `_fit_summary`."""
    started = model.__sklearn_is_fitted__()
    if started and "moments" not in model._saved:
        raise ValueError("This model was not fitted from moments, so partial_fit cannot extend it.")
    table = model._queries(X) if started else as_table(X, "X")
    with model._run() as run:
        summary = model._summarise(table, y, sample_weight, run)
    if started:
        summary = Summary.opened(model._saved).merged(summary)
    columns = model._saved["columns"] if started else table.columns
    return model._fit_summary(summary.declared(classes), columns, final=False)
