"""Reading an index's rows and labels back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastproto._data.column_types import decoded
from fastproto._data.joining import joined_labels, joined_rows
from fastproto._data.labels import label_array
from fastproto._data.sparse_formats import is_sparse
from fastproto._index.segment import Segment
from fastproto._index.snapshot import Snapshot
from fastproto._jit import Array


def as_indices(data: Any, snapshot: Snapshot) -> Array:
    indices = label_array(data, "indices")
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {indices.dtype}.")
    if len(unknown := indices[(indices < 0) | (indices >= snapshot.n_given)]):
        why = "It marks a place that was padded" if unknown[0] == -1 else "It was never given out"
        raise ValueError(f"There is no index {unknown[0]}. {why}.")
    return indices.astype(np.int64)


def _located(snapshot: Snapshot, distinct: Array) -> Iterator[tuple[Segment, Array]]:
    """The positions of some ascending indices, segment by segment."""
    n_found = 0
    for part in snapshot.parts:
        positions = part.segment.positions_of(distinct)
        if len(positions := positions[part.are_live(positions)]):
            n_found += len(positions)
            yield part.segment, positions
    if n_found < len(distinct):
        raise ValueError(f"Index {np.setdiff1d(distinct, snapshot.indices())[0]} has been removed.")


def rows_at(snapshot: Snapshot, indices: Array) -> Any:
    outline = snapshot.schema.outline
    distinct, places = np.unique(indices.ravel(), return_inverse=True)
    pieces = [segment.table.values[own] for segment, own in _located(snapshot, distinct)]
    rows = joined_rows(pieces or [outline.values])[places]
    if is_sparse(rows):
        return rows
    return decoded(np.asarray(rows).reshape(*indices.shape, outline.width), outline.types)


def labels_at(snapshot: Snapshot, indices: Array) -> Any:
    if (a_class := snapshot.schema.a_class) is None:
        raise ValueError("This index was given no labels.")
    distinct, places = np.unique(indices.ravel(), return_inverse=True)
    located = _located(snapshot, distinct)
    pieces = [each.labels.take(own) for each, own in located if each.labels is not None]
    labels = np.asarray(joined_labels(pieces)) if pieces else a_class[:0]
    return labels[places].reshape(indices.shape)[()]
