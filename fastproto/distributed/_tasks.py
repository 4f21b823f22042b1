"""Building Dask graphs from delayed calls."""

import functools
import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
from dask.sizeof import sizeof

from fastproto._data.table import Table
from fastproto._estimators.model import Model
from fastproto._estimators.predictor import Predictor
from fastproto._jit.float_errors import default_float_errors
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.top_k import TopK

Lazy = Any  # A dask.delayed value.
_MERGED_AT_ONCE = 8


@sizeof.register((Table, TopK, Metric, Model, Predictor))
def _size_with_arrays(holder: Any) -> int:
    """The scheduler moves whichever of a task's inputs it believes to be smallest."""
    return sum(map(sizeof, vars(holder).values()))


@default_float_errors
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def later(function: Callable[..., Any], *arguments: Any) -> Lazy:
    key = f"{function.__name__.lstrip('_')}-{uuid.uuid4()}"
    return dask.delayed(_call)(function, *arguments, dask_key_name=key)


def opaque(value: Any) -> Lazy:
    """One node of the graph, which Dask neither hashes nor looks inside."""
    return dask.delayed(value, traverse=False)


def _fold(combine: Callable[[Any, Any], Any], *parts: Any) -> Any:
    return functools.reduce(combine, parts)


def merged(combine: Callable[[Any, Any], Any], parts: list[Lazy]) -> Lazy:
    """Combine the parts in order, in a tree of tasks."""
    while len(parts) > 1:
        starts = range(0, len(parts), _MERGED_AT_ONCE)
        parts = [later(_fold, combine, *parts[at : at + _MERGED_AT_ONCE]) for at in starts]
    return parts[0]


def spans_of(sizes: Sequence[int]) -> list[range]:
    """The rows of consecutive blocks of these sizes."""
    stops = itertools.accumulate(sizes)
    return [range(stop - size, stop) for stop, size in zip(stops, sizes, strict=True)]
