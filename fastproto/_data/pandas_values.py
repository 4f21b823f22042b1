"""Pandas's objects as plain values and back, for the labels and parameters that a model saves."""

import datetime
from typing import Any

import numpy as np

from fastproto._data.frames import is_pandas

_KEY = "pandas class and arguments"


def _zone_of(time: Any) -> Any:
    """A time zone's name, or else its offset."""
    if time.tzinfo is None:
        return None
    name = getattr(time.tzinfo, "key", None) or getattr(time.tzinfo, "zone", None)
    return name or datetime.timezone(time.utcoffset())


def taken_apart(value: Any) -> Any:
    """A dict that stands for a pandas object. Anything else is returned as it is."""
    if not type(value).__module__.startswith("pandas"):
        return value
    parts: tuple[Any, ...]
    if is_pandas(value, "Timestamp"):
        parts = "Timestamp", value.to_numpy(), _zone_of(value)
    elif is_pandas(value, "Timedelta"):
        parts = "Timedelta", value.to_numpy()
    elif is_pandas(value, "Interval"):
        parts = "Interval", value.left, value.right, value.closed
    elif is_pandas(value, "Period"):
        parts = "Period", value.start_time, value.freqstr
    elif is_pandas(value, "Index"):
        parts = "Index", value.tolist()
    elif is_pandas(value, "Series"):
        parts = "Series", np.array(value), value.index
    elif is_pandas(value, "DataFrame"):
        parts = "DataFrame", np.array(value), value.index, value.columns
    else:
        return value
    return {_KEY: parts}


def put_together(value: dict[Any, Any]) -> Any:
    """The inverse of `taken_apart`, for a dict whose own parts have been put together."""
    if _KEY not in value:
        return value
    import pandas

    name, *arguments = value[_KEY]
    if name != "Timestamp":
        return getattr(pandas, name)(*arguments)
    time, zone = arguments
    return (
        pandas.Timestamp(time)
        if zone is None
        else pandas.Timestamp(time, tz="UTC").tz_convert(zone)
    )
