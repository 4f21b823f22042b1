"""From the arrays and frames that users hold to tables, or to an error that names the cause."""

import sys
from typing import Any

import numpy as np

from fastproto._data.column_types import NUMBER_CLASSES, conformed, encoded, numeric_types
from fastproto._data.frames import (
    column_names,
    columns_of,
    first_temporal_column,
    is_pandas,
    vectors_of,
)
from fastproto._data.missing import (
    describe_place,
    missing_as_nan,
    missing_objects,
    refuse_marked,
    refuse_missing,
)
from fastproto._data.sliced import SlicedRows, SlicedTable, is_large_sliced
from fastproto._data.sparse_formats import as_canonical, as_scipy, is_sparse
from fastproto._data.sparse_table import SparseTable
from fastproto._data.table import Table
from fastproto._jit import Array


def _is_number(kind: type) -> bool:
    """NumPy counts its durations as integers."""
    return issubclass(kind, NUMBER_CLASSES) and kind is not np.timedelta64


_TEXT_ADVICE = "Convert it to numbers, or use metric='gower'."


def _refuse_temporal_columns(data: Any, name: str) -> None:
    if (found := first_temporal_column(data)) is not None:
        at, kind = found
        names = column_names(data)
        place = "" if names is None else f" in column {names[at]!r}"
        raise TypeError(f"{name} has type {kind}{place}. {_TEXT_ADVICE}")


def _stacked(vectors: Array, name: str, first_row: int) -> Array:
    """One row for each cell of a column of vectors. `name` says which column."""
    if vectors.ndim == 2:
        return vectors
    for at, cell in enumerate(vectors):
        if not isinstance(cell, np.ndarray | list | tuple):
            raise ValueError(f"{name} has a missing value, not a vector, at row {first_row + at}.")
        if len(cell) != len(vectors[0]):
            raise ValueError(
                f"{name} has vectors of unequal length: {len(vectors[0])} at row {first_row}, and "
                f"{len(cell)} at row {first_row + at}."
            )
    return np.array(vectors.tolist())


def refuse_lazy(data: Any, name: str) -> None:
    if hasattr(data, "collect") and not hasattr(data, "shape"):
        raise TypeError(f"{name} is a lazy frame. Pass {name}.collect().")
    is_xarray = hasattr(data, "coords")  # It has a Dask graph, or None, and is read by slicing.
    if hasattr(data, "__dask_graph__") and not is_xarray:
        raise TypeError(
            f"{name} is a Dask collection, which would be loaded whole. Use fastproto.distributed, "
            f"or pass {name}.compute()."
        )


def _unpacked(data: Any, name: str, first_row: int) -> Any:
    """The rows in a list of series or a column of vectors. Any other data is left as it is."""
    refuse_lazy(data, name)
    if isinstance(data, list | tuple) and data and all(is_pandas(row, "Series") for row in data):
        return sys.modules["pandas"].DataFrame(list(data))  # It matches their entries by name.
    if is_sparse(data) or (vectors := vectors_of(data)) is None:
        return data
    _refuse_temporal_columns(data, name)
    names = column_names(data)
    label = getattr(data, "name", None) if names is None else names[0]
    return _stacked(vectors, f"Column {label!r} of {name}" if label else name, first_row)


def _mixed_cells(data: Any) -> Any:
    """A frame or an array for `encoded`, or None if the data is plain numbers."""
    if column_names(data) is not None:
        return data if as_scipy(data) is None else None
    if not (isinstance(data, list | tuple | np.ndarray) or is_pandas(data, "Series")):
        return None
    cells = data if isinstance(data, np.ndarray) else np.array(data, object)
    if np.ma.isMaskedArray(cells) and cells.dtype.kind not in "biuf":
        cells = np.where(np.ma.getmaskarray(cells), np.array(None), np.ma.getdata(cells))
    return cells if cells.dtype.kind in "OUSTmM" else None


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
        raise ValueError(f"{name} contains text, {cell[:40]!r}, at {place}. {_TEXT_ADVICE}")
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
        is_only_sliced = (
            hasattr(data, "shape") and hasattr(data, "dtype") and not hasattr(data, "__array__")
        )
        values = np.asarray(data[:, :] if is_only_sliced and len(data.shape) == 2 else data)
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
    is_mixed: bool = False,
) -> Table:
    """With `is_mixed`, columns may be of any type, and the table has `types`."""
    is_plain = type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind in "biuf"
    if is_plain and data.size and not allows_nan:
        return Table(data, name, None, first_row)
    if not isinstance(data, Table):
        data = _unpacked(data, name, first_row)
    if isinstance(data, Table):
        table = data
    elif is_mixed and (cells := _mixed_cells(data)) is not None:
        _check_shape(cells.shape, name, may_be_empty)
        table = encoded(cells, name, first_row)
    else:
        table = _of_numbers(data, name, may_be_empty, first_row, allows_nan)
    return table.typed(table.types or numeric_types(table.width)) if is_mixed else table


def _check_shape(shape: tuple[int, ...], name: str, may_be_empty: bool) -> None:
    # The sentences that start "Found array" are the ones that users of scikit-learn match on.
    if len(shape) != 2:
        advice = "Reshape your data: reshape(-1, 1) for one feature, reshape(1, -1) for one sample."
        if len(shape) > 2:
            advice = f"Found array with dim {len(shape)}: flatten each sample into one row."
        raise ValueError(
            f"{name} must be a 2-D array with a row for each sample, but has shape {shape}. "
            + advice
        )
    if shape[1] == 0 or not (shape[0] or may_be_empty):
        what = "sample(s)" if shape[1] else "feature(s)"
        raise ValueError(
            f"{name} has 0 cells. Found array with 0 {what} (shape={shape}) while a minimum "
            "of 1 is required."
        )


def _of_numbers(
    data: Any, name: str, may_be_empty: bool, first_row: int, allows_nan: bool
) -> Table:
    columns = column_names(data)
    matrix = as_scipy(data)
    if matrix is None and is_large_sliced(data):
        rows = SlicedRows(data, range(data.shape[0]))
        return SlicedTable(rows, name, first_row, checked=False, allows_nan=allows_nan)
    values = as_real_array(data, name, columns, first_row, allows_nan) if matrix is None else matrix
    _check_shape(values.shape, name, may_be_empty)
    if matrix is None:
        return Table(values, name, columns, first_row, allows_nan=allows_nan)
    if matrix.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has type {matrix.dtype}.")
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} has type {matrix.dtype}. Convert it to plain numbers.")
    return SparseTable(as_canonical(matrix, name), name, columns, first_row, allows_nan=allows_nan)


def _is_empty_without_width(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return not data
    is_in_memory = hasattr(data, "to_numpy") or hasattr(data, "to_pandas")
    if not (is_in_memory and getattr(data, "shape", (0,)) in ((0,), (0, 1)) and len(data) == 0):
        return False
    return not any(column.dtype.is_numeric() for column in columns_of(data))


def as_rows_like(data: Any, name: str, model: Table, other: str) -> Table:
    """Rows that must have the features of `model`, which messages call `other`."""
    # An empty list or column of vectors has no width of its own. A column of numbers has one.
    if type(data) is not np.ndarray and _is_empty_without_width(data):
        data = np.empty((0, model.width))
    is_mixed = model.types is not None
    table = as_table(data, name, may_be_empty=True, allows_nan=model.allows_nan, is_mixed=is_mixed)
    if table.width != model.width or table.columns is not None:
        check_same_features(table, model.width, model.columns, other)
    return conformed(table, model.types, other) if is_mixed else table


def as_queries(queries: Any, prototypes: Table) -> Table | None:
    """Rows with the prototypes' features, or None for a self-search."""
    is_plain = type(queries) is np.ndarray and not prototypes.allows_nan
    if is_plain and queries.shape[1:] == (prototypes.width,):  # The small searches' short way.
        return as_table(queries, "queries", may_be_empty=True)
    return None if queries is None else as_rows_like(queries, "queries", prototypes, "prototypes")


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


def scaled_below_one(weights: Array) -> Array:
    """Scaled by a power of two, which rounds nothing, so that no sum overflows."""
    return np.ldexp(weights, -np.frexp(weights.max())[1])


def as_radii(radius: Any, n_queries: int, *, may_be_negative: bool, name: str = "radius") -> Array:
    """A float64 radius for each query, from one number or one for each."""
    if radius is None or isinstance(radius, bool | str):
        raise TypeError(f"{name} must be a number, or one for each query, not {radius!r}.")
    radii = np.array(as_real_array(radius, name), np.float64)
    if radii.shape not in ((), (n_queries,)):
        raise ValueError(
            f"{name} must be a number, or one for each of the {n_queries} queries, but has shape "
            f"{radii.shape}."
        )
    if (is_bad := np.isnan(radii) | ((radii < 0) & (not may_be_negative))).any():
        at = int(is_bad.argmax())
        place = f" for query {at}" if radii.ndim else ""
        wanted = "a number" if may_be_negative else "a number that is not negative"
        raise ValueError(f"{name} must be {wanted}, but is {radii.flat[at]:g}{place}.")
    return np.broadcast_to(radii, n_queries)


def rows_with_weight(weights: Array | None) -> Array | None:
    """The indices of the rows whose weight is above zero, or None if that is all of them."""
    return None if weights is None or weights.all() else np.flatnonzero(weights).astype(np.int64)
