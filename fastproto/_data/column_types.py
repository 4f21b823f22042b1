"""Tables of mixed types as float64 cells, with a `ColumnType` that says what each column means.

A gap is NaN, a date or a duration is in microseconds, and a category is a *category code*. Each
table is first encoded by itself. `conformed` then gives it the codes of another, such as the
prototypes', so that categories match by value.
"""

from __future__ import annotations

import datetime
import itertools
import numbers
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.frames import Series, column_names, columns_of
from fastproto._data.missing import missing_objects
from fastproto._data.table import Table
from fastproto._jit import Array

# Saved models hold these words.
NUMBER, BOOLEAN, CATEGORY, ORDERED = "numbers", "booleans", "categories", "ordered categories"
DATE, ZONED_DATE, DURATION = "dates", "dates with a time zone", "durations"
EMPTY = "only gaps"  # Such a column suits any type.

EXACT_INTEGERS = 2**53  # Below this, float64 tells all whole numbers apart.
_NO_CATEGORIES = np.empty(0, object)
NUMBER_CLASSES = numbers.Real | Decimal | np.bool_
_MICROSECOND = np.timedelta64(1, "us")


class ColumnType(NamedTuple):
    kind: str
    categories: Array = _NO_CATEGORIES  # objects
    n_ranks: int = 0  # Of an ordered column. Any categories after that many have no rank.

    @property
    def has_categories(self) -> bool:
        return self.kind in (CATEGORY, ORDERED)

    @property
    def holds_numbers(self) -> bool:
        if self.has_categories:
            return all(isinstance(each, NUMBER_CLASSES) for each in self.categories)
        return self.kind in (NUMBER, BOOLEAN)

    @property
    def codes(self) -> Array:
        """Each category's code, ascending.

        With 3 ranks they are 0, 1, 2, and then 6, 13, 20 and so on. So a category with no rank is
        more than `n_ranks` from any other, which Gower's `limits` count as a plain mismatch.
        """
        places = np.arange(len(self.categories), dtype=np.float64)
        unranked = (places - self.n_ranks + 1) * (2 * self.n_ranks + 1) - 1
        return np.where(places < self.n_ranks, places, unranked)


ColumnTypes = tuple[ColumnType, ...]
Column = tuple[Array, ColumnType]  # The cells that are not gaps, and their type.


def numeric_types(width: int) -> ColumnTypes:
    return (ColumnType(NUMBER),) * width


def _coded(values: Sequence[Any], known: ColumnType) -> Column:
    """The codes of some values, under a type that has been extended by any new ones."""
    categories = dict.fromkeys(known.categories)
    n_known = len(categories)
    categories.update((each, None) for each in dict.fromkeys(values) if each == each)
    if len(categories) > n_known:
        plain = (
            each.item() if isinstance(each, np.number | np.str_) else each for each in categories
        )
        known = known._replace(categories=np.fromiter(plain, object, len(categories)))
    code_of = dict(zip(categories, known.codes.tolist(), strict=True))
    codes = map(code_of.get, values, itertools.repeat(np.nan))  # An Arrow category may be NaN.
    return np.fromiter(codes, np.float64, len(values)), known


def _microseconds(times: Array) -> Array:
    """From datetime64 or timedelta64, to the same bits whatever their unit."""
    whole = times.astype(f"{times.dtype.kind}8[us]")
    return whole.view(np.int64) + (times - whole) / _MICROSECOND


def _as_numpy_time(cell: Any) -> Any:
    if hasattr(cell, "to_numpy"):  # Pandas's own have nanoseconds.
        return cell.to_numpy()
    if isinstance(cell, datetime.time):
        cell = datetime.datetime.combine(datetime.date.min, cell, None) - datetime.datetime.min
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return np.timedelta64(cell)
    if getattr(cell, "tzinfo", None) is not None:
        cell = cell.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(cell)


def _kind_of(cell: Any) -> str:
    if isinstance(cell, bool | np.bool_):
        return BOOLEAN
    if isinstance(cell, datetime.timedelta | np.timedelta64 | datetime.time):
        return DURATION
    if isinstance(cell, datetime.date | np.datetime64):
        return DATE if getattr(cell, "tzinfo", None) is None else ZONED_DATE
    return NUMBER if isinstance(cell, NUMBER_CLASSES) else CATEGORY


def _from_array(cells: Array) -> Column:
    if cells.dtype.kind in "biuf":
        return cells.astype(np.float64), ColumnType(BOOLEAN if cells.dtype == bool else NUMBER)
    if cells.dtype.kind in "mM":
        return _microseconds(cells), ColumnType(DATE if cells.dtype.kind == "M" else DURATION)
    values = cells.tolist()
    one_of_each = {(type(cell), getattr(cell, "tzinfo", None) is None): cell for cell in values}
    if any(isinstance(cell, complex) for cell in one_of_each.values()):
        raise TypeError("it holds complex numbers")
    kinds = set(map(_kind_of, one_of_each.values()))
    if kinds <= {NUMBER, BOOLEAN}:
        kind = NUMBER if NUMBER in kinds else BOOLEAN if kinds else EMPTY
        return np.array(values, np.float64), ColumnType(kind)
    if len(kinds) > 1:
        raise TypeError(f"it mixes {' and '.join(sorted(kinds)).replace(CATEGORY, 'text')}")
    if kinds == {CATEGORY}:
        return _coded(values, ColumnType(CATEGORY))
    return _microseconds(np.array([*map(_as_numpy_time, values)])), ColumnType(kinds.pop())


def _from_series(series: Series, is_present: Array) -> Column:
    """Of the cells that its library does not call null, which `is_present` marks."""
    import narwhals.stable.v2 as narwhals

    dtype = series.dtype
    if dtype in (narwhals.Categorical, narwhals.Enum, narwhals.String):
        known = ColumnType(CATEGORY)
        # Before 1.32, Polars calls a Categorical ordered, by where each value first appeared.
        may_be_ordered = dtype == narwhals.Enum or not series.implementation.is_polars()
        if may_be_ordered and narwhals.is_ordered_categorical(series):
            ranked = getattr(dtype, "categories", None) or series.cat.get_categories().to_list()
            known = ColumnType(ORDERED, np.fromiter(ranked, object, len(ranked)), len(ranked))
        return _coded([*itertools.compress(series.to_list(), is_present)], known)
    if dtype.is_nested():
        raise TypeError("it holds lists or structs")
    if dtype in (narwhals.Int128, narwhals.UInt128):
        series = series.cast(narwhals.Float64)
    present = series.drop_nulls() if series.null_count() else series
    if dtype == narwhals.Datetime and dtype.time_zone is not None:
        in_utc = present.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _from_array(in_utc.to_numpy())[0], ColumnType(ZONED_DATE)
    return _from_array(present.to_numpy())


def _place(at: int, columns: Array | None) -> str:
    return f"column {at}" if columns is None else f"column {columns[at]!r}"


def encoded(data: Any, name: str, first_row: int) -> Table:
    """A frame, or a 2-D array of objects, text or dates, as a table that has `types`."""
    names = column_names(data)
    columns: Iterable[Any] = data.T if names is None else columns_of(data)
    values = np.full(data.shape, np.nan)
    types = []
    for at, column in enumerate(columns):
        try:
            if names is None:
                is_present = ~missing_objects(column)
                cells, found = _from_array(column[is_present])
            else:
                is_present = ~column.is_null().to_numpy().astype(bool)
                cells, found = _from_series(column, is_present)
        except (TypeError, OverflowError) as error:
            raise TypeError(
                f"{name} cannot be compared in {_place(at, names)}: {error}."
            ) from error
        values[is_present, at] = cells
        has_values = found.kind == ORDERED or not np.isnan(cells).all()
        types.append(found if has_values else ColumnType(EMPTY))
    return Table(values, name, names, first_row, allows_nan=True).typed(tuple(types))


def _recoded(cells: Array, own: ColumnType, wanted: ColumnType) -> Column:
    """Cells that have no gaps, where either type has categories."""
    codes, places = np.unique(cells, return_inverse=True)
    values = own.categories[own.codes.searchsorted(codes)] if own.has_categories else codes
    if not wanted.has_categories:
        return values.astype(np.float64)[places], wanted
    new_codes, extended = _coded(values.tolist(), wanted)
    return new_codes[places], extended


def _are_comparable(own: ColumnType, wanted: ColumnType) -> bool:
    if own.holds_numbers or wanted.holds_numbers:
        return own.holds_numbers and wanted.holds_numbers
    return own.kind == wanted.kind or (own.has_categories and wanted.has_categories)


def type_mismatch(
    table: Table, at: int, own: ColumnType, wanted: ColumnType, other: str
) -> TypeError:
    def words(each: ColumnType) -> str:
        is_text = each.kind == CATEGORY and isinstance(each.categories[0], str)
        return "text" if is_text else each.kind

    place = _place(at, table.columns)
    return TypeError(
        f"{table.name} has {words(own)} in {place}, where {other} has {words(wanted)}."
    )


def conformed(table: Table, types: ColumnTypes | None, other: str) -> Table:
    """The table under another's types, which are extended by any categories that they lack.

    `other` is that table's name, for messages.
    """
    if types is None or table.types is types:
        return table
    values = table.values
    extended = list(types)
    for at, (own, wanted) in enumerate(
        zip(table.types or numeric_types(len(types)), types, strict=True)
    ):
        is_alike = own.kind == wanted.kind and own.categories is wanted.categories
        if is_alike or own.kind == EMPTY or not len(table):
            continue
        if wanted.kind == EMPTY:
            extended[at] = own
        elif own.has_categories or wanted.has_categories or not _are_comparable(own, wanted):
            if table.is_sparse:
                raise type_mismatch(table, at, own, wanted, other)
            values = np.array(values, np.float64) if values is table.values else values
            is_present = ~np.isnan(values[:, at])
            if is_present.any() and not _are_comparable(own, wanted):
                raise type_mismatch(table, at, own, wanted, other)
            if not own.has_categories and (np.abs(values[is_present, at]) >= EXACT_INTEGERS).any():
                raise TypeError(
                    f"{table.name} has numbers in {_place(at, table.columns)} that are too large "
                    "to match to categories. Make that column categorical too."
                )
            values[is_present, at], extended[at] = _recoded(values[is_present, at], own, wanted)
    if values is not table.values:
        table = Table(values, table.name, table.columns, table.first_row, allows_nan=True)
    return table.typed(tuple(extended))


def decoded(cells: Array, types: ColumnTypes | None) -> Array:
    """The values that cells stand for: objects, with None for gaps, unless all are numbers."""
    if types is None or all(each.kind in (NUMBER, EMPTY) for each in types):
        return cells
    values = np.full(cells.shape, None)
    for at, column in enumerate(types):
        present = cells[..., at][is_present := ~np.isnan(cells[..., at])]
        if column.has_categories:
            present = column.categories[column.codes.searchsorted(present)]
        elif column.kind in (DATE, ZONED_DATE, DURATION):
            unit = "m8[us]" if column.kind == DURATION else "M8[us]"
            times = np.rint(present).astype(np.int64).view(unit).tolist()
            if column.kind == ZONED_DATE:
                times = [each.replace(tzinfo=datetime.UTC) for each in times]
            present = np.fromiter(times, object, len(times))
        values[..., at][is_present] = present.astype(bool) if column.kind == BOOLEAN else present
    return values
