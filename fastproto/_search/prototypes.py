"""Labelled prototypes under a metric: the searches that functions and estimators make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_radii, rows_with_weight
from fastproto._data.labels import Labels
from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._metrics.metric import Metric
from fastproto._search.by_class import ClassSearch
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.filters import NO_FILTER, LeaveOut
from fastproto._search.radius import RadiusSearch
from fastproto._search.ranking import Ranker, Scope

SIZE_ADVICE = "Ask for a smaller k, or search the queries in batches."


class RowIds(NamedTuple):
    """Ids that hold a row's index and its class number, so that both come out of a search.

    Equal distances go to the lower id, so the part that comes first decides ties.
    """

    n_rows: int
    n_classes: int
    class_first: bool

    def pack(self, indices: Array, class_numbers: Array) -> Array:
        if self.class_first:
            return class_numbers.astype(np.int64) * self.n_rows + indices
        return indices * self.n_classes + class_numbers.astype(np.int64)

    def class_numbers(self, ids: Array) -> Array:
        return ids // self.n_rows if self.class_first else ids % self.n_classes

    def indices(self, ids: Array) -> Array:
        """VACANT stays as it is."""
        indices = ids % self.n_rows if self.class_first else ids // self.n_classes
        return np.where(ids == VACANT, VACANT, indices)


def check_k(k: int, n_prototypes: int, leaves_one_out: bool, name: str = "k") -> int:
    k, available = check_count(k, name), n_prototypes - leaves_one_out
    if k > available:
        others = " other" * leaves_one_out
        raise ValueError(
            f"{name}={k} is too large: there are only {available}{others} prototypes "
            f"(n_samples = {n_prototypes})."
        )
    return k


class Prototypes:
    """With `keep`, what the engines build stays for later searches.

    If `weights` are given, rows that have none are never found. The others keep their indices.
    """

    def __init__(
        self,
        table: Table,
        metric: Metric,
        labels: Labels | None,
        *,
        keep: bool,
        weights: Array | None = None,
    ) -> None:
        self.table, self.metric, self.labels, self._keep = table, metric, labels, keep
        self._members = rows_with_weight(weights)
        self.overall = Ranker(table, metric, self._members, keep=keep)

    def __len__(self) -> int:
        """The rows that can be found."""
        return len(self.overall)

    def _require_labels(self) -> Labels:
        assert self.labels is not None
        return self.labels

    def _class_search(self, metrics: Sequence[Metric], ids: Array | None) -> ClassSearch:
        labels = self._require_labels()
        classes = labels.class_numbers, len(labels.classes)
        return ClassSearch(self.table, metrics, *classes, self._members, ids=ids, keep=self._keep)

    @cached_property
    def by_class(self) -> ClassSearch:
        """It reports rows by index."""
        return self._class_search([self.metric], None)

    @cached_property
    def class_first_ids(self) -> RowIds:
        return RowIds(len(self.table), len(self._require_labels().classes), class_first=True)

    def ids_by_class_first(self, span: slice = slice(None)) -> Array:
        """The `class_first_ids` of these rows."""
        indices = self.table.chunk(span).row_indices
        return self.class_first_ids.pack(indices, self._require_labels().class_numbers[span])

    @cached_property
    def ties_by_class(self) -> list[Ranker]:
        """Rankers that cover every row between them, and report `class_first_ids`."""
        ids = self.ids_by_class_first()
        return [Ranker(self.table, self.metric, self._members, ids=ids, keep=self._keep)]

    def find(
        self, queries: Table | None, k: int, sign: float, run: Run, name: str = "k"
    ) -> tuple[Array, Array]:
        """(m, k) distances and indices. Without queries, each prototype against the others."""
        k = check_k(k, len(self), queries is None, name)
        hidden = LeaveOut(self.table.row_indices) if queries is None else NO_FILTER
        queries = self.table if queries is None else queries
        refuse_oversized((len(queries), k), 16, SIZE_ADVICE)
        return self.overall.top_k(queries, k, sign, hidden, run).finish(self.metric)

    def around(self, queries: Table | None, radius: Any) -> RadiusSearch:
        """For a caller's `radius`. Without queries, each prototype against the others."""
        hidden = LeaveOut(self.table.row_indices) if queries is None else NO_FILTER
        queries = self.table if queries is None else queries
        radii = as_radii(radius, len(queries), may_be_negative=self.metric.may_be_negative)
        return RadiusSearch([Scope(self.overall, hidden)], queries, radii)
