"""One whole state of an index, and the next one after rows are added or removed.

New rows make a new segment. Neighbouring segments are merged once they are alike in size, so there
are few of them, and each row is copied only a few times. Each has codes fitted to its own rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.column_types import ColumnTypes
from fastproto._data.joining import joined_labels, joined_rows
from fastproto._data.labels import Labels
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._index.segment import LiveRows, Segment
from fastproto._jit import TUNING, Array, cached_property
from fastproto._metrics.catalogue import restore, save
from fastproto._metrics.metric import Metric

_MERGED_RATIO = 4  # A segment is merged with the next if it is at most so many times as large.
_MOST_REMOVED_SHARE = 1 / 4  # Past this, a segment is written anew without those rows.


class Schema(NamedTuple):
    """What stays the same for an index's whole life, but for categories that are added."""

    # A table with no rows. Every segment has its columns, and is read in the same way, since sparse
    # and dense arithmetic round differently.
    outline: Table
    metric: Metric
    a_class: Array | None  # One of the first labels, in an array, or None if rows have none.

    def segment(self, rows: Any, indices: Array | int, labels: Labels | None) -> LiveRows:
        return LiveRows(Segment(self.outline.holding(rows), indices, labels, self.metric))


def _are_worth_merging(earlier: list[LiveRows], later: list[LiveRows]) -> bool:
    first, second = (sum(part.n_bytes for part in group) for group in (earlier, later))
    if first + second > TUNING.kept_shard_bytes or earlier[0].segment.table.is_on_disk:
        return False
    return first <= _MERGED_RATIO * second or first + second <= TUNING.small_segment_bytes


def _is_worth_rewriting(part: LiveRows) -> bool:
    """A small segment with no removed rows can have a fused search."""
    if part.segment.table.is_on_disk and part.n_bytes > TUNING.shard_bytes:
        return False
    return part.n_removed > (0 if part.is_small else _MOST_REMOVED_SHARE * part.segment.n_rows)


class Snapshot:
    """An immutable state of an index, so that a search which holds one needs no lock.

    `n_given` indices have been given out. `parts` are in the order of their indices.
    """

    def __init__(self, schema: Schema, parts: Sequence[LiveRows], n_given: int) -> None:
        self.schema = schema
        self.parts = parts
        self.n_given = n_given
        self.n_rows = sum(part.n_rows for part in parts)
        self.files = [part.segment.file for part in parts if part.segment.file is not None]
        self._with_gaps = [part.segment for part in parts if part.segment.has_gaps]
        self.is_one_whole_segment = len(parts) == 1 and not parts[0].n_removed

    @classmethod
    def of(cls, table: Table, labels: Labels | None, metric: Metric) -> Snapshot:
        """A new index's, which takes the checked table over."""
        no_rows = table.values[:0].copy() if table.is_sparse else np.array(table.values[:0])
        a_class = None if labels is None else labels.classes[:1].copy()
        schema = Schema(table.holding(no_rows), metric, a_class)
        return cls(
            schema, [schema.segment(table.values, 0, labels)] if len(table) else [], len(table)
        )

    def indices(self) -> Array:
        return np.concatenate([np.empty(0, np.int64), *(part.indices() for part in self.parts)])

    @cached_property
    def _classes_and_sizes(self) -> tuple[Array, Array]:
        assert self.schema.a_class is not None
        none = Labels(self.schema.a_class[:0], np.empty(0, np.uint8))
        labels = joined_labels([part.labels() for part in self.parts] or [none])
        return labels.classes, np.bincount(labels.class_numbers)

    @property
    def classes(self) -> Array:
        """The classes that live rows have."""
        return self._classes_and_sizes[0]

    @property
    def class_sizes(self) -> Array:
        return self._classes_and_sizes[1]

    def to_indices(self, ids: Array) -> Array:
        """Convert search ids to the user's indices, in place. VACANT stays as it is."""
        for segment in self._with_gaps:
            is_own = (ids >= segment.first) & (ids < segment.first + segment.n_rows)
            ids[is_own] = segment.indices_at(ids[is_own] - segment.first)
        return ids

    def adding(self, rows: Any, types: ColumnTypes | None, labels: Labels | None) -> Snapshot:
        """`rows` are checked, and are stored as the outline's are. `types` extend the outline's."""
        schema = self.schema
        if types is not None:
            schema = schema._replace(outline=schema.outline.typed(types))
        if labels is not None and not self.n_given:  # These are the first labels.
            schema = schema._replace(a_class=labels.classes[:1].copy())
        new = schema.segment(rows, self.n_given, labels)
        return Snapshot(schema, self._tidied([*self.parts, new]), new.segment.stop)

    def removing(self, indices: Array) -> Snapshot:
        """The snapshot without these ascending indices. Only one thread may call at a time."""
        each = [part.segment.positions_of(indices) for part in self.parts]
        each = [own[part.are_live(own)] for part, own in zip(self.parts, each, strict=True)]
        if sum(map(len, each)) < len(indices):
            gone = np.setdiff1d(indices, self.indices())
            raise ValueError(f"Index {gone[0]} has already been removed.")
        parts = [
            LiveRows(segment, segment.stamp(own, n_removed) if len(own) else n_removed)
            for (segment, n_removed), own in zip(self.parts, each, strict=True)
        ]
        return Snapshot(self.schema, self._tidied(parts), self.n_given)

    def _tidied(self, parts: Iterable[LiveRows]) -> list[LiveRows]:
        groups: list[list[LiveRows]] = []
        for part in (part for part in parts if part.n_rows):
            groups.append([part])
            while len(groups) > 1 and _are_worth_merging(groups[-2], groups[-1]):
                groups[-2:] = [groups[-2] + groups[-1]]
        return [
            self._rewritten(group) if len(group) > 1 or _is_worth_rewriting(group[0]) else group[0]
            for group in groups
        ]

    def _rewritten(self, group: list[LiveRows]) -> LiveRows:
        has_labels = self.schema.a_class is not None
        return self.schema.segment(
            joined_rows([part.table().values for part in group]),
            np.concatenate([part.indices() for part in group]),
            joined_labels([part.labels() for part in group]) if has_labels else None,
        )


def _saved_segment(part: LiveRows) -> tuple[Any, Any, Any]:
    labels = None if part.segment.labels is None else part.labels()
    indices = part.indices() if part.segment.has_gaps or part.n_removed else part.segment.first
    return part.table().values, indices, labels and (labels.classes, labels.class_numbers)


def saved_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    outline, metric, a_class = snapshot.schema
    return {
        "segments": tuple(map(_saved_segment, snapshot.parts)),
        "n_given": snapshot.n_given,
        "outline": outline.values,
        "is_mostly_zeros": outline.is_mostly_zeros,
        "columns": outline.columns,
        "measure": save(metric),
        "a_class": a_class,
        "types": outline.types,
    }


def popped_snapshot(state: dict[str, Any]) -> Snapshot:
    """The inverse of `saved_snapshot`. It takes its own keys out of `state`."""
    metric = restore(state.pop("measure"))
    columns = state.pop("columns")
    is_one_array = "rows" in state  # Up to format 3, an index could not change.
    rows = state.pop("rows" if is_one_array else "outline")
    table = checked_table(rows, "prototypes", columns, allows_nan=metric.allows_nan)
    if is_one_array:
        labels = state.pop("labels")
        return Snapshot.of(table, labels and Labels(*labels), metric)
    table.is_mostly_zeros = state.pop("is_mostly_zeros")
    table.types = state.pop("types", None)
    schema = Schema(table, metric, state.pop("a_class"))
    parts = [
        schema.segment(rows, indices, labels and Labels(*labels))
        for rows, indices, labels in state.pop("segments")
    ]
    return Snapshot(schema, parts, state.pop("n_given"))
