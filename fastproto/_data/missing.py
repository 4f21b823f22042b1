"""Missing values. Each container's own library says which they are, before any cast hides them."""

import sys
from typing import Any

import numpy as np

from fastproto._data.table import describe_cell
from fastproto._jit import Array


def _is_instance(data: Any, library: str, *class_names: str) -> bool:
    """A library that has not been imported has made no objects, so none is imported here."""
    module = sys.modules.get(library)
    return module is not None and any(isinstance(data, getattr(module, n)) for n in class_names)


def missing_objects(cells: Array) -> Array:
    """Mask the missing cells of an object array. Only pandas knows its own markers."""
    if (pandas := sys.modules.get("pandas")) is not None:
        return pandas.isna(cells)
    return np.equal(cells, np.array(None)) | (cells != cells)


def _missing_mask(data: Any) -> Any:
    """Mask the missing cells. None if the only marker is NaN, which survives a cast."""
    if _is_instance(data, "pandas", "DataFrame"):
        is_plain = all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(data.dtypes))
        return None if is_plain else data.isna()
    if _is_instance(data, "pandas", "MultiIndex"):
        return data.to_frame(allow_duplicates=True).isna().any(axis=1)
    if _is_instance(data, "pandas", "Series", "Index"):
        return sys.modules["pandas"].isna(data.array)
    if _is_instance(data, "pandas.api.extensions", "ExtensionArray"):
        return data.isna()
    if _is_instance(data, "polars", "Series") or _is_instance(
        data, "pyarrow", "Array", "ChunkedArray"
    ):
        return data.is_null()
    if _is_instance(data, "polars", "DataFrame"):
        return data.select(sys.modules["polars"].all().is_null())
    if _is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return np.transpose([column.is_null() for column in data.columns])
    return None


def missing_as_nan(data: Any) -> Any:
    """Rows whose missing cells are all NaN, for a metric that allows those."""
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.array(data)
    mask = np.ma.getmask(data) if np.ma.isMaskedArray(data) else _missing_mask(data)
    if mask is not None and np.any(mask := np.asarray(mask, bool)):
        values = np.asarray(data)
        if values.shape[: mask.ndim] != mask.shape:  # Polars has spread a column over several.
            return data
        mask = mask.reshape(
            mask.shape + (1,) * (values.ndim - mask.ndim)
        )  # It may mark whole rows.
        data = np.where(mask, np.nan, values)
    return data


def describe_place(index: tuple[int, ...], columns: Array | None, first_row: int) -> str:
    if len(index) == 2:
        return describe_cell(first_row + index[0], index[1], columns)
    return f"row {first_row + index[0]}" if len(index) == 1 else f"position {index}"


def refuse_marked(
    mask: Any,
    name: str,
    columns: Array | None,
    first_row: int,
    what: str = "NaN or a missing value",
) -> None:
    """Raise for the first cell that the mask marks, if it marks any."""
    if mask is not None and (mask := np.asarray(mask, bool)).any():
        index = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
        raise ValueError(f"{name} contains {what} at {describe_place(index, columns, first_row)}.")


def refuse_missing(data: Any, name: str, columns: Array | None = None, first_row: int = 0) -> None:
    """Raise if the container says that a cell is missing. `first_row` is added to its row."""
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        if masked := [(at, row) for at, row in enumerate(data) if np.ma.is_masked(row)]:
            at, row = masked[0]
            refuse_missing(np.ma.array(row)[None], name, columns, first_row + at)
    elif np.ma.isMaskedArray(data) and data.dtype.names is None:
        refuse_marked(np.ma.getmask(data), name, columns, first_row, "a masked, missing value")
    elif not isinstance(data, np.ndarray | list | tuple):
        refuse_marked(_missing_mask(data), name, columns, first_row)
