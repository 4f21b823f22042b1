"""Dask graphs from delayed calls, and lazy blocks of rows that stay aligned within one frame.

Dask optimises each collection alone. It moves the choice of columns ahead of a shuffle, so X and y
each get a shuffle of their own, and its disk and peer-to-peer shuffles order the rows differently
at every run. Fusing tasks likewise runs a user's function once for each collection. So when a call
has several inputs, nothing is fused, and nothing that has a shuffle is optimised. The collections
then share those tasks.
"""

import functools
import itertools
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.sizeof import sizeof

from fastproto._data.frames import vectors_of
from fastproto._data.table import Table
from fastproto._estimators.model import Model
from fastproto._estimators.predictor import Predictor
from fastproto._jit import default_float_errors
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import Collector

Lazy = Any  # A dask.delayed value.
_MERGED_AT_ONCE = 8


@sizeof.register((Table, Collector, Metric, Model, Predictor))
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
    """Wrap a value as one graph node, which Dask neither hashes nor looks inside."""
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


# These match the names of the tasks that give a shuffle's output.
_ANY_SHUFFLE = re.compile("shuffle|p2p", re.IGNORECASE)
_UNORDERED_SHUFFLE = re.compile("diskshuffle|p2pshuffle|shuffle_p2p|hashjoinp2p", re.IGNORECASE)


class Partitions(NamedTuple):
    parts: list[Lazy]  # Blocks of whole rows, of which some may be empty.
    spans: list[range]
    shape: tuple[int, ...]


def _is_still_to_run(task: Any) -> bool:
    """Whether a graph's node calls a function, as a `Task` or in the older form of a tuple."""
    return hasattr(task, "func") or (isinstance(task, tuple) and any(map(callable, task[:1])))


def is_in_memory(data: Any) -> bool:
    """Whether it is a local array, or a collection that has been persisted."""
    if not dask.is_dask_collection(data):
        return True
    return not any(map(_is_still_to_run, data.__dask_graph__().values()))


def _task_names(data: Any, pattern: re.Pattern[str]) -> set[str]:
    if not dask.is_dask_collection(data):
        return set()
    # A persisted partition keeps the name of the task that made it, but is a future or its alias.
    keys = (key for key, task in data.__dask_graph__().items() if _is_still_to_run(task))
    names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    return set(filter(pattern.search, names))


def has_no_fixed_order(data: Any) -> bool:
    """Whether a shuffle gives this collection's rows in another order each time."""
    return bool(_task_names(data, _UNORDERED_SHUFFLE))


def _require_one_order(inputs: Mapping[str, Any]) -> None:
    (first, wanted), *others = (
        (name, _task_names(data, _UNORDERED_SHUFFLE)) for name, data in inputs.items()
    )
    for name, shuffles in others:
        if shuffles != wanted:
            raise ValueError(
                f"The rows of {first} and {name} may not line up: they do not come from the same "
                "shuffle, and Dask orders a shuffle's rows differently each time. Pass columns of "
                "one Dask frame, or call persist() on the frame before you take them from it."
            )


def _parts_of(data: Any, name: str, *, is_only_input: bool) -> list[Lazy]:
    if isinstance(data, da.Array):
        if np.isnan(data.shape[1:]).any():
            raise ValueError(
                f"{name} has columns of unknown number. Call {name}.compute_chunk_sizes()."
            )
        whole_rows = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
        return list(np.ravel(whole_rows.to_delayed(optimize_graph=is_only_input)))
    if not (is_only_input or _task_names(data, _ANY_SHUFFLE)):
        data = data.simplify()  # So that only the columns which are wanted are read.
    return data.to_delayed(optimize_graph=is_only_input)


def _length_and_width(part: Any) -> tuple[int, int | None]:
    """The width is that of the first vector, if the part is a column of those."""
    vectors = vectors_of(part)
    widths = () if vectors is None else (len(cell) for cell in vectors if np.ndim(cell))
    return part.shape[0], next(iter(widths), None)


def partitioned(inputs: Mapping[str, Any]) -> dict[str, Partitions]:
    """The Dask collections among some inputs, by name, whose rows must all correspond.

    The first is the table. The lengths of any partitions that are unknown are computed now, and so
    is the width of a column of vectors.
    """
    if len(inputs) > 1:
        _require_one_order(inputs)
    lazy = {name: data for name, data in inputs.items() if dask.is_dask_collection(data)}
    parts = {
        name: _parts_of(data, name, is_only_input=len(inputs) == 1) for name, data in lazy.items()
    }
    unknown = {
        name: [later(_length_and_width, part) for part in parts[name]]
        for name, data in lazy.items()
        if not isinstance(data, da.Array) or np.isnan(data.shape).any()
    }
    (sizes,) = dask.compute(unknown)
    found = {}
    for name, data in lazy.items():
        if name not in sizes:
            spans = spans_of(data.chunks[0] if data.ndim else [1])
            found[name] = Partitions(parts[name], spans, data.shape)
            continue
        lengths, widths = zip(*sizes[name], strict=True)
        spans = spans_of(lengths)
        rest = data.shape[1:]
        if name == next(iter(inputs)) and any(widths):
            rest = (next(filter(None, widths)),)
        found[name] = Partitions(parts[name], spans, (spans[-1].stop, *rest))
    return found
