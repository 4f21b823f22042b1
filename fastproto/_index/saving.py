"""A snapshot as plain values. Only its live rows are saved."""

from typing import Any

from fastproto._data.labels import Labels
from fastproto._data.sparse_table import checked_table
from fastproto._index.segment import LiveRows
from fastproto._index.snapshot import Schema, Snapshot
from fastproto._metrics.catalogue import restore, save


def _saved_segment(part: LiveRows) -> tuple[Any, Any, Any]:
    segment, labels = part.segment, None if part.segment.labels is None else part.labels()
    indices = part.indices() if segment.has_gaps or part.n_removed else segment.first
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
    }


def popped_snapshot(state: dict[str, Any]) -> Snapshot:
    """The inverse of `saved_snapshot`. It takes its own keys out of `state`."""
    metric, columns = restore(state.pop("measure")), state.pop("columns")
    is_one_array = "rows" in state  # Up to format 3, an index could not change.
    rows = state.pop("rows" if is_one_array else "outline")
    table = checked_table(rows, "prototypes", columns, allows_nan=metric.allows_nan)
    if is_one_array:
        labels = state.pop("labels")
        return Snapshot.of(table, labels and Labels(*labels), metric)
    table.is_mostly_zeros = state.pop("is_mostly_zeros")
    schema = Schema(table, metric, state.pop("a_class"))
    parts = [
        schema.segment(rows, indices, labels and Labels(*labels))
        for rows, indices, labels in state.pop("segments")
    ]
    return Snapshot(schema, parts, state.pop("n_given"))
