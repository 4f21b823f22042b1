"""Checks on the indices, masks and labels that callers give an index."""

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import Labels, as_labels, label_array, union_of_classes
from fastproto._index.snapshot import Schema, Snapshot
from fastproto._jit.memory import Array


def as_choice(data: Any, n_given: int, name: str) -> Array:
    """Either a bool for each index that has been given out, or distinct ascending int64 indices."""
    values = label_array(sorted(data) if isinstance(data, Set) else data, name)
    values = np.array(values.tolist()) if values.dtype == object else values
    if values.dtype == bool:
        if values.shape != (n_given,):
            raise ValueError(
                f"{name} is a mask of shape {values.shape}, but needs a bool for each of the "
                f"{n_given} indices that have been given out, removed ones included."
            )
        return values
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integer indices or a mask of bools, not {values.dtype}.")
    least, greatest = (int(values.min()), int(values.max())) if values.size else (0, -1)
    if least < 0 or greatest >= n_given:
        unknown = least if least < 0 else greatest
        raise ValueError(f"{name} has the unknown index {unknown}. They are 0 to {n_given - 1}.")
    if values.size > 2 and greatest <= 1:
        raise ValueError(
            f"{name} has only 0s and 1s. If it is a mask, make it bool. If those are indices, list "
            "each once."
        )
    indices = values.astype(np.int64).ravel()
    return indices if (indices[1:] > indices[:-1]).all() else np.unique(indices)


def as_labels_for(schema: Schema, data: Any, count: int, name: str) -> Labels:
    """Labels that can be compared with the index's own."""
    if schema.a_class is None:
        raise ValueError(f"{name} needs the labels that this index was not given.")
    labels = as_labels(data, count, name)
    if count:
        union_of_classes(schema.a_class, labels.classes[:1], f"{name} and in the index")
    return labels


def _as_where(data: Any, n_given: int, n_queries: int) -> Array:
    is_nested = isinstance(data, list | tuple) and any(map(np.ndim, data[:1]))
    # One column, as `np.argwhere` gives, is one set of rows, unless it has a row for each query.
    is_column = getattr(data, "shape", ())[1:] == (1,) and len(data) != n_queries
    if (is_nested or getattr(data, "ndim", 1) > 1) and len(data) != 1 and not is_column:
        raise ValueError(
            "where is one set of rows for all the queries, so it must have one dimension. To give "
            "each query its own rows, use same_label, or search for each query in turn."
        )
    return as_choice(data, n_given, "where")


def _as_query_labels(schema: Schema, data: Any, n_queries: int, name: str) -> Labels:
    """From a label for each query, or from one for them all."""
    if isinstance(data, list | tuple) or np.ndim(data):
        return as_labels_for(schema, data, n_queries, name)
    single = as_labels_for(schema, [data], 1, name)
    return Labels(single.classes, np.zeros(n_queries, np.uint8))


class Filters(NamedTuple):
    """What a search's `where`, `same_label` and `other_label` ask for."""

    where: Array | None = None  # As `as_choice` gives it.
    labels: Labels | None = None  # One for each query.
    wants_same: bool = False  # Whether a query sees the rows with its label, or all the others.
    sees_nothing: Array | None = None  # bool: the queries that both want and refuse one label

    @classmethod
    def of(cls, snapshot: Snapshot, n_queries: int, where: Any, same: Any, other: Any) -> "Filters":
        chosen = None if where is None else _as_where(where, snapshot.n_given, n_queries)
        wanted, refused = (
            None if data is None else _as_query_labels(snapshot.schema, data, n_queries, name)
            for data, name in ((same, "same_label"), (other, "other_label"))
        )
        if wanted is None or refused is None or not n_queries:
            return cls(chosen, refused if wanted is None else wanted, wanted is not None)
        return cls(chosen, wanted, True, refused.numbers_in(wanted.classes) == wanted.class_numbers)

    @property
    def are_given(self) -> bool:
        return self.where is not None or self.labels is not None

    def for_queries(self, span: slice) -> "Filters":
        if self.labels is None:
            return self
        labels = Labels(self.labels.classes, self.labels.class_numbers[span])
        sees_nothing = None if self.sees_nothing is None else self.sees_nothing[span]
        return self._replace(labels=labels, sees_nothing=sees_nothing)

    def class_numbers_in(self, classes: Array) -> Array:
        """Each query's label among these classes, or -1, which no row has."""
        assert self.labels is not None
        numbers = self.labels.numbers_in(classes)
        if self.sees_nothing is not None:
            numbers[self.sees_nothing] = -1
        return numbers
