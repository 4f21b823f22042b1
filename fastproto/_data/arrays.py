"""From the arrays and frames that users hold to tables, or to an error that names the cause."""

import numbers
import sys
from decimal import Decimal
from typing import Any

import numpy as np

from fastproto._data.missing import (
    describe_place,
    missing_as_nan,
    missing_objects,
    refuse_marked,
    refuse_missing,
)
from fastproto._data.parameters import column_names, is_pandas
from fastproto._data.sparse_formats import as_canonical, as_scipy, is_sparse
from fastproto._data.sparse_table import SparseTable
from fastproto._data.table import Table
from fastproto._jit import Array

_NUMBER = numbers.Real | Decimal | np.bool_


def _is_number(kind: type) -> bool:
    """NumPy counts its durations as integers."""
    return issubclass(kind, _NUMBER) and kind is not np.timedelta64


def _temporal_error(name: str, column: str, kind: Any) -> TypeError:
    return TypeError(f"{name} has type {kind} in column {column!r}. Convert it to numbers.")


def _refuse_temporal_columns(data: Any, name: str) -> None:
    """Beside numbers, Polars would give dates and durations as counts of some unit of its own."""
    polars = sys.modules.get("polars")
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(data, arrow.Table | arrow.RecordBatch):
        for field in data.schema:
            if arrow.types.is_temporal(field.type):
                raise _temporal_error(name, field.name, field.type)
    if polars is None or not isinstance(data, polars.DataFrame | polars.Series):
        return
    waiting = [*data.schema.items()] if hasattr(data, "schema") else [(data.name, data.dtype)]
    for column, kind in waiting:
        if kind.is_temporal():
            raise _temporal_error(name, column, kind)
        waiting += [(column, field.dtype) for field in getattr(kind, "fields", ())]
        waiting += [(column, kind.inner)] if hasattr(kind, "inner") else []


def _from_objects(
    cells: Array, name: str, columns: Array | None, first_row: int, allows_nan: bool
) -> Array:
    if allows_nan and cells.dtype == object:
        cells = np.where(missing_objects(cells), np.nan, cells)
    if all(map(_is_number, set(map(type, cells.flat)))):
        refuse_marked(None if allows_nan else missing_objects(cells), name, columns, first_row)
        try:
            return cells.astype(np.float64)
        except OverflowError as error:
            raise ValueError(f"{name} holds a number that is too large for float64.") from error
    index, cell = next(each for each in np.ndenumerate(cells) if not _is_number(type(each[1])))
    place = describe_place(index, columns, first_row)
    if np.ma.is_masked(cell) or (np.ndim(cell) == 0 and missing_objects(np.array([cell], object))):
        raise ValueError(f"{name} contains NaN or a missing value at {place}.")
    if isinstance(cell, str | bytes):
        raise ValueError(f"{name} contains text, {cell[:40]!r}, at {place}. Convert it to numbers.")
    if isinstance(cell, complex | np.complexfloating):
        raise ValueError(f"Complex data not supported: {name} has {cell} at {place}.")
    # The last words are the ones that scikit-learn's estimator checks look for.
    raise TypeError(
        f"{name} contains a {type(cell).__name__} at {place}: a float() argument must be a string "
        "or a real number, and here only a number will do."
    )


def as_real_array(
    data: Any, name: str, columns: Array | None = None, first_row: int = 0, allows_nan: bool = False
) -> Array:
    """An array of booleans, integers or floats, sharing the caller's memory where it can.

    It may still hold NaN or infinity. `columns` and `first_row` are for naming a bad cell. With
    `allows_nan`, every other kind of missing value becomes NaN too.
    """
    if type(data) is np.ndarray and data.dtype.kind in "biuf":
        return data
    pandas = sys.modules.get("pandas")
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, and dense data is required. Use {name}.toarray().")
    _refuse_temporal_columns(data, name)
    data = missing_as_nan(data) if allows_nan else data
    refuse_missing(data, name, columns, first_row)
    if pandas and isinstance(data, pandas.DataFrame):
        kinds = set(data.dtypes)
        if all(kind.kind in "biuf" for kind in kinds):
            is_plain = len(kinds) == 1 and isinstance(kinds.pop(), np.dtype)
            return data.to_numpy() if is_plain else data.to_numpy(np.float64)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array: its rows differ in length."
        ) from error
    if values.dtype.type.__module__ == "ml_dtypes" and np.can_cast(values.dtype, np.float32):
        return values.astype(np.float32)  # It holds every bfloat16 and float8 exactly.
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "mMV":
        raise TypeError(f"{name} has type {values.dtype}. Convert it to plain numbers.")
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has type {values.dtype}.")
    # One text cell turns a whole list to text, so look at the cells as they were given.
    cells = np.array(data, dtype=object) if isinstance(data, list | tuple) else values
    return _from_objects(cells, name, columns, first_row, allows_nan)


def as_table(
    data: Any,
    name: str,
    *,
    may_be_empty: bool = False,
    first_row: int = 0,
    allows_nan: bool = False,
) -> Table:
    is_plain = type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind in "biuf"
    if is_plain and data.size and not allows_nan:
        return Table(data, name, None, first_row)
    if isinstance(data, Table):
        return data
    if isinstance(data, list | tuple) and data and all(is_pandas(row, "Series") for row in data):
        data = sys.modules["pandas"].DataFrame(list(data))  # It matches their entries by name.
    columns = column_names(data)
    matrix = as_scipy(data)
    values = as_real_array(data, name, columns, first_row, allows_nan) if matrix is None else matrix
    # The sentences that start "Found array" are the ones that users of scikit-learn match on.
    if values.ndim != 2:
        advice = "Reshape your data: reshape(-1, 1) for one feature, reshape(1, -1) for one sample."
        if values.ndim > 2:
            advice = f"Found array with dim {values.ndim}: flatten each sample into one row."
        raise ValueError(
            f"{name} must be a 2-D array with a row for each sample, but has shape {values.shape}. "
            + advice
        )
    if values.shape[1] == 0 or not (values.shape[0] or may_be_empty):
        what = "sample(s)" if values.shape[1] else "feature(s)"
        raise ValueError(
            f"{name} has 0 cells. Found array with 0 {what} (shape={values.shape}) while a minimum "
            "of 1 is required."
        )
    if matrix is None:
        return Table(values, name, columns, first_row, allows_nan=allows_nan)
    if matrix.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has type {matrix.dtype}.")
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} has type {matrix.dtype}. Convert it to plain numbers.")
    return SparseTable(as_canonical(matrix, name), name, columns, first_row, allows_nan=allows_nan)


def as_queries(queries: Any, prototypes: Table) -> Table | None:
    """Rows with the prototypes' features, or None for a self-search."""
    if queries is None:
        return None
    if type(queries) is not np.ndarray and isinstance(queries, list | tuple) and not queries:
        queries = np.empty((0, prototypes.width))
    table = as_table(queries, "queries", may_be_empty=True, allows_nan=prototypes.allows_nan)
    if table.width != prototypes.width or table.columns is not None:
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


def _is_same_label(given: Any, wanted: Any) -> bool:
    """A missing label, such as NaN, equals nothing, not even itself. But it prints the same."""
    is_equal = given == wanted
    return is_equal is True or is_equal is np.True_ or repr(given) == repr(wanted)


def check_same_features(table: Table, width: int, columns: Array | None, other: str) -> None:
    """Raise unless the table has the width of `other` and, if both have labels, its columns."""
    if table.width != width:
        raise ValueError(
            f"{table.name} has {table.width} features, but {other} is expecting {width} features "
            "as input."
        )
    if table.columns is not None and columns is not None:
        for position, (given, wanted) in enumerate(zip(table.columns, columns, strict=True)):
            if not _is_same_label(given, wanted):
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


def as_radii(radius: Any, n_queries: int, *, may_be_negative: bool) -> Array:
    """A float64 radius for each query, from one number or one for each."""
    if radius is None or isinstance(radius, bool | str):
        raise TypeError(f"radius must be a number, or one for each query, not {radius!r}.")
    radii = np.array(as_real_array(radius, "radius"), np.float64)
    if radii.shape not in ((), (n_queries,)):
        raise ValueError(
            f"radius must be a number, or one for each of the {n_queries} queries, but has shape "
            f"{radii.shape}."
        )
    if (is_bad := np.isnan(radii) | ((radii < 0) & (not may_be_negative))).any():
        at = int(is_bad.argmax())
        place = f" for query {at}" if radii.ndim else ""
        wanted = "a number" if may_be_negative else "a number that is not negative"
        raise ValueError(f"radius must be {wanted}, but is {radii.flat[at]:g}{place}.")
    return np.broadcast_to(radii, n_queries)


def rows_with_weight(weights: Array | None) -> Array | None:
    """The indices of the rows whose weight is above zero, or None if that is all of them."""
    return None if weights is None or weights.all() else np.flatnonzero(weights).astype(np.int64)
