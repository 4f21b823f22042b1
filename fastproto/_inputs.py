"""From what users hold to tables, labels and parameters, or to an error that names the cause."""

import numbers
import sys
from collections.abc import Collection
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from fastproto._engines.table import Table, describe_cell
from fastproto._jit.memory import Array


def _is_missing(cell: Any) -> bool:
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
    if _is_missing(cell):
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


class Labels(NamedTuple):
    classes: Array  # sorted
    codes: Array  # each row's position in `classes`, in the narrowest unsigned type


def label_array(data: Any, name: str) -> Array:
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        raise ValueError(f"{name} has a masked entry at row {np.argwhere(data.mask)[0, 0]}.")
    values = np.asarray(data)
    if isinstance(data, list | tuple) and values.dtype.kind in "US":
        cells = np.array(data, dtype=object)
        if not all(isinstance(cell, str | bytes) for cell in cells.flat):
            return cells  # NumPy would have turned the numbers and NaN among them into text.
    return values


def as_labels(data: Any, count: int, name: str) -> Labels:
    values = label_array(data, name)
    if values.shape != (count,):
        raise ValueError(
            f"{name} must have one label for each of the {count} rows, not shape {values.shape}."
        )
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: {name} has type {values.dtype}.")
    missing: Any = ~np.isfinite(values) if kind in "fmM" else []
    if kind == "O" and set(map(type, values)) != {str}:
        missing = [_is_missing(cell) for cell in values]
    if np.any(missing):
        raise ValueError(
            f"{name} contains NaN, infinity or a missing label at row {np.argmax(missing)}."
        )
    if kind in "iu" and count and values.min() >= 0 and values.max() < 4 * count:
        # Counting is many times quicker than sorting.
        present = np.bincount(values.astype(np.intp, copy=False)) > 0
        classes = np.flatnonzero(present).astype(values.dtype)
        positions = (np.cumsum(present) - 1).astype(np.min_scalar_type(len(classes)))
        return Labels(classes, positions[values])
    try:
        classes, codes = np.unique(values, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"The labels in {name} cannot be sorted: {error}.") from error
    return Labels(classes, codes.astype(np.min_scalar_type(len(classes))))


def as_weights(data: Any, count: int, *, may_be_zero: bool = False) -> Array | None:
    if data is None:
        return None
    weights = np.array(np.broadcast_to(as_finite_array(data, "sample_weight", (count,), ()), count))
    if (weights < 0).any():
        raise ValueError(f"sample_weight is negative at row {np.argmax(weights < 0)}.")
    if not (may_be_zero or weights.any()):
        raise ValueError("sample_weight is zero for every row.")
    return weights


def check_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def check_number(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite number that is at least zero, or above it."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < np.inf and (value or not positive)):
        least = "above 0" if positive else "of at least 0"
        raise ValueError(f"{name} must be a finite number {least}, not {value!r}.")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def name_classes(classes: Array) -> str:
    """'class 3' or "classes 'a', 'b'", for messages."""
    names = ", ".join(repr(label) for label in classes[:12].tolist())
    more = f" and {len(classes) - 12} more" if len(classes) > 12 else ""
    return f"class {names}" if len(classes) == 1 else f"classes {names}{more}"
