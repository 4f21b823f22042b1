"""Checks on arguments, and matching those that have names, such as a Series, to a table's columns.

A parameter without names goes by position. The columns of a table without names count as 0, 1, 2
and so on, and a Series that has other names than those goes by position too.
"""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastproto._data.frames import column_names, is_pandas
from fastproto._jit import Array


def check_count(value: Any, name: str, least: int = 1) -> int:
    # The first test is there for speed: asking an abstract class takes half a microsecond.
    is_whole = type(value) is int or (type(value) is not bool and isinstance(value, Integral))
    if not is_whole or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def check_number(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite number that is at least zero, or above it."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < np.inf and (value or not positive)):
        least = "above 0" if positive else "of at least 0"
        raise ValueError(f"{name} must be a finite number {least}, not {value!r}.")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def is_numbered(names: Any) -> bool:
    """Whether these are 0, 1, 2 and so on, which is what pandas gives where there are no names."""
    return all(isinstance(name, int | np.integer) and name == at for at, name in enumerate(names))


def named_values(data: Any) -> tuple[list[Any], Any] | None:
    """(names, values) of a mapping or a pandas Series. None for anything else."""
    if isinstance(data, Mapping):
        return [*data], [*data.values()]
    return (data.index.tolist(), data) if is_pandas(data, "Series") else None


def _order(given: Any, wanted: Array | None, name: str, owner: str) -> list[int] | None:
    """Where each of the `wanted` names is among those `given`, or None to go by position."""
    given = [*given]
    names = [*range(len(given))] if wanted is None else wanted.tolist()
    if given == names:
        return None
    places = {each: at for at, each in enumerate(given)}
    if len(places) == len(names) == len(given) and places.keys() == set(names):
        return [places[each] for each in names]
    if is_numbered(names) or is_numbered(given):
        return None
    if missing := [each for each in names if each not in places]:
        raise ValueError(f"{name} has no entry for {missing[0]!r}, which is among {owner}.")
    if extra := places.keys() - set(names):
        raise ValueError(f"{name} has an entry for {min(extra, key=repr)!r}, unlike {owner}.")
    raise ValueError(f"{name} cannot be matched to {owner}, since a name is repeated.")


def entries_by_name(data: Any, columns: Array | None, name: str) -> Any:
    """A value for each column, in the columns' order."""
    if (named := named_values(data)) is None:
        return data
    names, values = named
    order = _order(names, columns, name, "the columns")
    if order is not None:
        return [values[at] for at in order] if isinstance(values, list) else values.iloc[order]
    are_in_order = is_numbered(names) or (columns is not None and names == [*columns])
    if isinstance(data, Mapping) and not are_in_order:
        raise ValueError(f"The keys of {name} must be the columns' names, or else their positions.")
    return values


def columns_by_name(data: Any, columns: Array | None, name: str, owner: str = "the columns") -> Any:
    """A table whose columns are in the order of these."""
    names = column_names(data)
    if names is None or (order := _order(names, columns, name, owner)) is None:
        return data
    return (
        data.iloc[:, order] if is_pandas(data, "DataFrame") else data.select(names[order].tolist())
    )


def square_by_name(data: Any, columns: Array | None, name: str) -> Any:
    """A matrix between features, with both its axes in the order of these columns."""
    if (names := column_names(data)) is None or data.shape[0] != len(names):
        return data
    if is_pandas(data, "DataFrame") and (rows := _order(data.index, names, name, "its columns")):
        data = data.iloc[rows]
    if (order := _order(names, columns, name, "the columns")) is None:
        return data
    return np.asarray(data)[np.ix_(order, order)]
