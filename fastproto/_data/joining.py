"""Putting rows and labels after others, without changing any value."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastproto._data.arrays import as_weights
from fastproto._data.labels import Labels, union_of_classes
from fastproto._data.sparse_formats import is_sparse
from fastproto._jit import Array
from fastproto._jit.memory import refuse_oversized

# Arrays that have room after their used rows, by (id, rows used). Whoever pops one may fill it. So
# two models that share an array cannot write over each other's rows.
_WITH_ROOM: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()


def stored_like(rows: Any, model: Any) -> Any:
    """Checked rows, sparse or dense as `model` is, and in its type if that loses nothing."""
    if is_sparse(model):
        import scipy.sparse

        rows = scipy.sparse.csr_array(rows.astype("f4") if rows.dtype == np.float16 else rows)
    elif is_sparse(rows):
        refuse_oversized(rows.shape, 8, "The rows held are dense, so add these in batches.")
        rows = rows.toarray()
    if rows.dtype == model.dtype:
        return rows
    with np.errstate(all="ignore"):
        cast = rows.astype(model.dtype)
    cells = (cast.data, rows.data) if is_sparse(rows) else (cast, rows)
    return cast if np.array_equal(*cells, equal_nan=rows.dtype.kind == "f") else rows


def joined_rows(parts: Sequence[Any]) -> Any:
    """Stack blocks that are all dense or all CSR, in a type that holds them all."""
    if len(parts) == 1:
        return parts[0]
    if not is_sparse(parts[0]):
        return np.concatenate(parts)
    import scipy.sparse

    return scipy.sparse.csr_array(scipy.sparse.vstack(parts, "csr"))


def appended(old: Any, new: Any) -> Any:
    """`joined_rows`, with room to spare, so that a long run of these seldom copies `old`."""
    if is_sparse(old):
        return joined_rows([old, new])
    dtype = np.result_type(old, new)
    count = len(old) + len(new)
    store = _WITH_ROOM.pop((id(old.base), len(old)), None)
    if store is None or len(store) < count or store.dtype != dtype:
        refuse_oversized((count, *old.shape[1:]), dtype.itemsize, "Train on fewer rows.")
        store = np.empty((count + count // 2, *old.shape[1:]), dtype)  # Untouched pages are free.
        store[: len(old)] = old
    store[len(old) : count] = new
    _WITH_ROOM[id(store), count] = store
    return store[:count]


def appended_weights(old: Array | None, n_old: int, data: Any, count: int) -> Array | None:
    """Append a batch's `sample_weight` to the old weights. Rows given none weigh 1."""
    new = as_weights(data, count, may_be_zero=n_old > 0)
    if not n_old or (old is None and new is None):
        return new
    return appended(np.ones(n_old) if old is None else old, np.ones(count) if new is None else new)


def joined_labels(parts: Sequence[Labels]) -> Labels:
    first, *others = parts
    if others:
        first = first.with_classes(
            functools.reduce(union_of_classes, (each.classes for each in others))
        )
    rest = (each.among(first.classes).class_numbers for each in others)
    return Labels(first.classes, np.concatenate([first.class_numbers, *rest]))
