"""Frames and series of pandas, Polars, Arrow and the like, which Narwhals gives one interface.

Each library is asked for its own types, gaps and categories, before any cast can hide them.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastproto._jit import Array

# Narwhals's classes. It is slow to import, and arrays do without it.
Frame = Any
Series = Any


def is_pandas(data: Any, class_name: str) -> bool:
    """A library that has not been imported has made no objects, so none is imported here."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, getattr(pandas, class_name))


def _in_narwhals(data: Any) -> Frame | Series | None:
    if isinstance(data, np.ndarray | list | tuple) or not hasattr(data, "__len__"):
        return None
    import narwhals.stable.v2 as narwhals

    arrow = sys.modules.get("pyarrow")  # Narwhals takes only Arrow's chunked containers.
    if is_pandas(data, "Series") and isinstance(data.dtype, sys.modules["pandas"].ArrowDtype):
        data = data.array.__arrow_array__()
    if arrow and isinstance(getattr(data, "type", None), arrow.FixedShapeTensorType):
        data = data.cast(data.type.storage_type)
    if arrow and isinstance(data, arrow.RecordBatch):
        data = arrow.Table.from_batches([data])
    elif arrow and isinstance(data, arrow.Array):
        data = arrow.chunked_array([data])
    found = narwhals.from_native(data, pass_through=True, allow_series=True)
    return found if isinstance(found, narwhals.DataFrame | narwhals.Series) else None


def column_names(data: Any) -> Array | None:
    """A frame's column labels. None for anything else."""
    if not hasattr(data, "columns"):
        return None
    # Arrow's `columns` are the data. A pandas frame may have a column called "column_names".
    is_arrow = not hasattr(data, "dtypes") and hasattr(data, "column_names")
    return np.fromiter(data.column_names if is_arrow else data.columns, object)


def columns_of(data: Any) -> Iterator[Series]:
    """A frame's columns, or a series alone. Nothing for anything else.

    They are taken by position, since Narwhals refuses a frame in which a name is repeated.
    """
    if (names := column_names(data)) is None:
        natives: Any = [data]
    elif is_pandas(data, "DataFrame"):
        natives = (column for _, column in data.items())
    elif isinstance(data.columns, list) and not hasattr(data, "dtypes"):
        natives = data.columns
    else:
        natives = (data[name] for name in names)
    return (column for column in map(_in_narwhals, natives) if column is not None)


def missing_mask(data: Any) -> Array | None:
    """Mask the missing cells. None if the only marker is NaN, which survives a cast."""
    if is_pandas(data, "DataFrame"):
        is_plain = all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(data.dtypes))
        return None if is_plain else np.asarray(data.isna(), bool)
    if is_pandas(data, "MultiIndex"):
        return np.asarray(data.to_frame(allow_duplicates=True).isna().any(axis=1))
    if type(data).__module__.startswith("pandas") and hasattr(data, "isna"):
        return np.asarray(data.isna(), bool)
    columns = list(columns_of(data))
    if not any(column.null_count() for column in columns):
        return None
    masks = [column.is_null().to_numpy() for column in columns]
    return masks[0] if column_names(data) is None else np.column_stack(masks)


def _temporal_type(dtype: Any) -> Any:
    """A type that holds dates or durations, perhaps inside lists or structs. Otherwise None."""
    inner = [field.dtype for field in getattr(dtype, "fields", ())]
    inner += [dtype.inner] if hasattr(dtype, "inner") else []
    return dtype if dtype.is_temporal() else next(filter(None, map(_temporal_type, inner)), None)


def first_temporal_column(data: Any) -> tuple[int, Any] | None:
    """Its position and its type. Polars would cast it to counts of some unit of its own."""
    if is_pandas(data, "DataFrame") or is_pandas(data, "Series"):  # Their casts hide nothing.
        return None
    found = ((at, _temporal_type(column.dtype)) for at, column in enumerate(columns_of(data)))
    return next((each for each in found if each[1] is not None), None)


def vectors_of(data: Any) -> Array | None:
    """The cells of a lone column that holds vectors, in a 1-D or a 2-D array. Otherwise None."""
    names = column_names(data)
    if names is not None and len(names) != 1:
        return None
    if isinstance(data, np.ndarray):
        cells = data if data.dtype == object and data.ndim == 1 else np.empty(0)
    elif (column := next(columns_of(data), None)) is None:
        return None
    else:
        import narwhals.stable.v2 as narwhals

        if column.implementation.is_polars() and column.dtype == narwhals.List:
            # A copy, because early 1.x releases of Polars convert a slice from the wrong offset.
            column = column[np.arange(len(column))]
        may_nest = column.dtype in (narwhals.List, narwhals.Array, narwhals.Object)
        cells = column.to_numpy() if may_nest else np.empty(0)
        if cells.ndim == 1 and may_nest and column.null_count():
            # Early releases of Polars hand over a missing vector as an empty one.
            cells = np.where(column.is_null().to_numpy(), np.array(None), cells)
    is_vector = (isinstance(cell, np.ndarray | list | tuple) for cell in cells)
    return cells if cells.ndim == 2 or any(is_vector) else None
