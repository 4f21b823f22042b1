"""From the arrays and frames that users hold to tables, or to an error that names the cause."""

import numbers
import sys
from decimal import Decimal
from typing import Any

import numpy as np

from fastproto._data.table import Table, describe_cell
from fastproto._jit.memory import Array


def is_missing(cell: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if (
        cell is None
        or cell is np.ma.masked
        or (pandas and (cell is pandas.NA or cell is pandas.NaT))
    ):
        return True
    return isinstance(cell, numbers.Number) and cell != cell


def _from_objects(cells: Array, name: str, columns: Array | None) -> Array:
    if all(
        issubclass(kind, numbers.Real | Decimal | np.bool_) for kind in set(map(type, cells.flat))
    ):
        try:
            return cells.astype(np.float64)
        except OverflowError as error:
            raise ValueError(f"{name} holds a number that is too large for float64.") from error
    index, cell = next(
        (index, cell)
        for index, cell in np.ndenumerate(cells)
        if not isinstance(cell, numbers.Real | Decimal | np.bool_)
    )
    place = describe_cell(index[0], index[1], columns) if cells.ndim == 2 else f"position {index}"
    if is_missing(cell):
        raise ValueError(f"{name} contains NaN or a missing value at {place}.")
    if isinstance(cell, str | bytes):
        raise ValueError(f"{name} contains text, {cell[:40]!r}, at {place}. Convert it to numbers.")
    if isinstance(cell, numbers.Complex):
        raise ValueError(f"Complex data not supported: {name} has {cell} at {place}.")
    # The last words are the ones that scikit-learn's estimator checks look for.
    raise TypeError(
        f"{name} contains a {type(cell).__name__} at {place}: a float() argument must be a string "
        "or a real number, and here only a number will do."
    )


def as_real_array(data: Any, name: str, columns: Array | None = None) -> Array:
    """An array of booleans, integers or floats, sharing the caller's memory where it can."""
    sparse, pandas = sys.modules.get("scipy.sparse"), sys.modules.get("pandas")
    if sparse and sparse.issparse(data):
        raise TypeError(f"{name} is sparse, and dense data is required. Use {name}.toarray().")
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.array(data)
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        index = tuple(np.argwhere(data.mask)[0].tolist())
        place = describe_cell(index[0], index[1], None) if len(index) == 2 else f"position {index}"
        raise ValueError(f"{name} has a masked entry at {place}.")
    if pandas and isinstance(data, pandas.DataFrame):
        kinds = set(data.dtypes)
        if all(kind.kind in "biuf" for kind in kinds):
            plain = len(kinds) == 1 and isinstance(kinds.pop(), np.dtype)
            return data.to_numpy() if plain else data.to_numpy(np.float64, na_value=np.nan)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array: its rows differ in length."
        ) from error
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "mMV":
        raise TypeError(f"{name} has type {values.dtype}. Convert it to plain numbers.")
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has type {values.dtype}.")
    # One text cell turns a whole list to text, so look at the cells as they were given.
    cells = np.array(data, dtype=object) if isinstance(data, list | tuple) else values
    return _from_objects(cells, name, columns)


def as_table(data: Any, name: str, *, may_be_empty: bool = False) -> Table:
    if isinstance(data, Table):
        return data
    columns = None
    if hasattr(data, "columns"):
        labels = getattr(data, "column_names", None) if not hasattr(data, "dtypes") else None
        columns = np.fromiter(labels or data.columns, dtype=object)
    values = as_real_array(data, name, columns)
    if values.ndim != 2:
        raise ValueError(
            f"{name} must be a 2-D array with a row for each sample, but has shape {values.shape}. "
            "Reshape your data: reshape(-1, 1) for one feature, reshape(1, -1) for one sample."
        )
    if values.shape[1] == 0 or not (len(values) or may_be_empty):
        what = "sample(s)" if values.shape[1] else "feature(s)"
        raise ValueError(
            f"{name} has 0 {what} (shape={values.shape}) while a minimum of 1 is required."
        )
    return Table(values, name, columns)


def as_queries(queries: Any, prototypes: Table) -> Table | None:
    """Rows with the prototypes' features, or None for a self-search."""
    if queries is None:
        return None
    if isinstance(queries, list | tuple) and not queries:
        queries = np.empty((0, prototypes.width))
    table = as_table(queries, "queries", may_be_empty=True)
    check_same_features(table, prototypes.width, prototypes.columns, "prototypes")
    return table


def as_finite_array(data: Any, name: str, *shapes: tuple[int | None, ...]) -> Array:
    """A float64 copy of a parameter that has one of these shapes, where None is any extent."""
    values = np.array(as_real_array(data, name), np.float64)
    if not any(
        len(shape) == values.ndim
        and all(
            want == got or (want is None and got)
            for want, got in zip(shape, values.shape, strict=True)
        )
        for shape in shapes
    ):
        wanted = " or ".join(str(shape).replace("None", "any") for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}, not {values.shape}.")
    if not np.isfinite(values).all():
        position = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(f"{name} contains NaN or infinity at position {position}.")
    return values


def check_same_features(table: Table, width: int, columns: Array | None, other: str) -> None:
    """Raise unless the table has the width of `other` and, if both have labels, its columns."""
    if table.width != width:
        raise ValueError(
            f"{table.name} has {table.width} features, but {other} is expecting {width} features "
            "as input."
        )
    if table.columns is not None and columns is not None:
        for position, (given, wanted) in enumerate(zip(table.columns, columns, strict=True)):
            if given is not wanted and given != wanted:
                raise ValueError(
                    f"Column {position} of {table.name} is {given!r}, but {other} has {wanted!r} "
                    "there. The feature names should match, in the same order."
                )


def as_weights(data: Any, count: int, *, may_be_zero: bool = False) -> Array | None:
    if data is None:
        return None
    weights = np.array(np.broadcast_to(as_finite_array(data, "sample_weight", (count,), ()), count))
    if (weights < 0).any():
        raise ValueError(f"sample_weight is negative at row {np.argmax(weights < 0)}.")
    if not (may_be_zero or weights.any()):
        raise ValueError("sample_weight is zero for every row.")
    return weights
