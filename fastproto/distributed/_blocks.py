"""Dask arrays as lists of lazy tables, and lazy results back as Dask arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from fastproto._data.arrays import as_table, check_same_features
from fastproto._data.labels import label_array
from fastproto._data.table import Table
from fastproto._jit.memory import Array

Lazy = Any  # A dask.delayed value.
_MERGED_AT_ONCE = 8


def later(function: Callable[..., Any], *arguments: Any) -> Lazy:
    return dask.delayed(function)(*arguments)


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


def _as_dask(data: Any, name: str) -> Any:
    if hasattr(data, "to_dask_array"):
        return data.to_dask_array(lengths=True)
    if np.isnan(data.shape).any():
        raise ValueError(f"{name} has chunks of unknown size. Call {name}.compute_chunk_sizes().")
    return data


def _table(block: Any, name: str, columns: Array | None, first_row: int) -> Table:
    table = as_table(block, name)
    table.columns, table.first_row = columns, first_row
    return table


class Blocks(NamedTuple):
    """A 2-D array, cut into blocks of whole rows."""

    tables: list[Lazy]  # A `Table` for each block that has any rows.
    spans: list[range]  # The rows of each of those.
    array: Any
    outline: Table  # Has the shape and the column names, and zeros for values.

    @classmethod
    def of(cls, data: Any, name: str, *, may_be_empty: bool = False) -> Blocks:
        if dask.is_dask_collection(data):
            columns = np.fromiter(data.columns, object) if hasattr(data, "columns") else None
            array = _as_dask(data, name)
        else:
            table = as_table(data, name, may_be_empty=may_be_empty)
            array, columns = da.from_array(table.values, name=False), table.columns
        outline = as_table(
            np.broadcast_to(np.uint8(0), array.shape), name, may_be_empty=may_be_empty
        )
        outline.columns = columns
        array = array.rechunk({1: -1})
        stops = np.cumsum(array.chunks[0]).tolist()
        spans = [
            range(stop - size, stop) for stop, size in zip(stops, array.chunks[0], strict=True)
        ]
        tables = [
            later(_table, block, name, opaque(columns), span.start)
            for block, span in zip(array.to_delayed().ravel(), spans, strict=True)
            if span
        ]
        return cls(tables, [span for span in spans if span], array, outline)

    def like(self, data: Any, name: str) -> Blocks:
        """Other rows, which must have the same features."""
        other, outline = Blocks.of(data, name, may_be_empty=True), self.outline
        check_same_features(other.outline, outline.width, outline.columns, outline.name)
        return other

    def beside(self, data: Any, name: str) -> tuple[list[Lazy], np.dtype[Any]]:
        """One value for each row, cut where the rows are, and the values' type."""
        if not dask.is_dask_collection(data):
            data = da.from_array(label_array(data, name), chunks=-1, name=False)
        array, count = _as_dask(data, name), len(self.outline)
        if array.shape != (count,):
            raise ValueError(
                f"{name} must have one value for each of the {count} rows, not shape {array.shape}."
            )
        return list(array.rechunk((tuple(map(len, self.spans)),)).to_delayed()), array.dtype

    def joined(self, parts: Sequence[Lazy], columns: tuple[int, ...], dtype: Any) -> Any:
        """A Dask array from one lazy result for each block."""
        pairs = zip(parts, self.spans, strict=True)
        blocks = [da.from_delayed(part, (len(span), *columns), dtype) for part, span in pairs]
        return da.concatenate(blocks) if blocks else da.from_array(np.empty((0, *columns), dtype))
