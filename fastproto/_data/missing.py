"""Missing values. Each container's own library says which they are, before any cast hides them."""

import sys
from typing import Any

import numpy as np

from fastproto._data.frames import missing_mask
from fastproto._data.table import describe_cell
from fastproto._jit import Array


def missing_objects(cells: Array) -> Array:
    """Mask the missing cells of an object array. Only pandas knows its own markers."""
    if (pandas := sys.modules.get("pandas")) is not None:
        return pandas.isna(cells)
    return np.equal(cells, np.array(None)) | (cells != cells)


def missing_as_nan(data: Any) -> Any:
    """Rows whose missing cells are all NaN, for a metric that allows those."""
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.array(data)
    mask = np.ma.getmask(data) if np.ma.isMaskedArray(data) else missing_mask(data)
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
        refuse_marked(missing_mask(data), name, columns, first_row)
