"""Dask arrays as lists of lazy tables, and lazy results back as Dask arrays."""

from __future__ import annotations

import functools
import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.sizeof import sizeof
from scipy.sparse import csr_array, issparse, vstack

from fastproto._data.arrays import as_table, check_same_features
from fastproto._data.labels import label_array
from fastproto._data.sparse_formats import is_sparse
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table, is_large_file
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.metric import Metric
from fastproto._model import Model
from fastproto._search.collectors.top_k import TopK
from fastproto.classifiers._predictor import Predictor

Lazy = Any  # A dask.delayed value.
_MERGED_AT_ONCE = 8
_ENTRIES_PER_BLOCK = 2**23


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


def _as_dask(data: Any, name: str) -> Any:
    if hasattr(data, "to_dask_array"):  # A series. pandas says what is missing before it is cast.
        from dask.dataframe.utils import make_meta  # It needs pandas, which arrays do without.

        dtype = (
            data.dtype if isinstance(data.dtype, np.dtype) else np.asarray(make_meta(data)).dtype
        )
        partitions = zip(data.to_delayed(), _partition_spans(data), strict=True)
        return da.concatenate(
            [
                da.from_delayed(later(label_array, part, name, span.start), (len(span),), dtype)
                for part, span in partitions
            ]
        )
    if np.isnan(data.shape).any():
        raise ValueError(f"{name} has chunks of unknown size. Call {name}.compute_chunk_sizes().")
    return data


def _table(block: Any, name: str, columns: Array | None, first_row: int, allows_nan: bool) -> Table:
    table = as_table(block, name, first_row=first_row, allows_nan=allows_nan)
    # Every block must be searched in the same way, or equal rows might not tie.
    table.columns, table.is_mostly_zeros = columns, table.is_sparse
    return table


def _spans(sizes: Sequence[int]) -> list[range]:
    stops = itertools.accumulate(sizes)
    return [range(stop - size, stop) for stop, size in zip(stops, sizes, strict=True)]


def _partition_spans(frame: Any) -> list[range]:
    return _spans(frame.map_partitions(len).compute().tolist())


def _cut(data: Any, name: str) -> tuple[list[Lazy], list[range], tuple[int, ...]]:
    """An array or a Dask collection, as (blocks of whole rows, their spans, its shape)."""
    if isinstance(data, np.ndarray):
        # `da.from_array` would copy even a large file. The copy shields a lazy result from edits.
        rows = data if is_large_file(data) else data.copy()
        spans = _spans(da.core.normalize_chunks(("auto", -1), rows.shape, dtype=rows.dtype)[0])
        return [opaque(rows[span.start : span.stop]) for span in spans], spans, rows.shape
    if is_sparse(data):
        step = max(1, _ENTRIES_PER_BLOCK * data.shape[0] // max(1, data.nnz))
        spans = _spans(da.core.normalize_chunks(step, data.shape[:1])[0])
        return [opaque(data[span.start : span.stop].copy()) for span in spans], spans, data.shape
    if hasattr(data, "columns"):  # A frame stays one, so that pandas can say what is missing in it.
        spans = _partition_spans(data)
        return data.to_delayed(), spans, (spans[-1].stop, len(data.columns))
    array = _as_dask(data, name)
    if array.ndim != 2:
        return [], [], array.shape
    array = array.rechunk({1: -1})
    return list(array.to_delayed().ravel()), _spans(array.chunks[0]), array.shape


def gather(table: Table, indices: Array) -> Any:
    """Those of some ascending rows of the whole array that this block holds, checked."""
    first, stop = np.searchsorted(indices, [table.first_row, table.first_row + len(table)])
    if table.is_sparse:
        return table.values[indices[first:stop] - table.first_row]
    if first == stop:
        return np.empty((0, table.width), table.dtype)
    return table.block(indices[first:stop] - table.first_row, Run(1))


def joined_table(allows_nan: bool, *pieces: Any) -> Table:
    """From what `gather` gave."""
    is_sparse = any(map(issparse, pieces))
    rows = csr_array(vstack([*map(csr_array, pieces)])) if is_sparse else np.concatenate(pieces)
    table = checked_table(rows, "X", allows_nan=allows_nan)
    table.is_mostly_zeros = is_sparse
    return table


class Blocks(NamedTuple):
    """A 2-D array, cut into blocks of whole rows."""

    tables: list[Lazy]  # A `Table` for each block that has any rows.
    spans: list[range]  # The rows of each of those.
    outline: Table  # Has the shape and the column names, and zeros for values.

    @classmethod
    def of(
        cls, data: Any, name: str, *, may_be_empty: bool = False, allows_nan: bool = False
    ) -> Blocks:
        if dask.is_dask_collection(data):
            columns = np.fromiter(data.columns, object) if hasattr(data, "columns") else None
        else:
            table = as_table(data, name, may_be_empty=may_be_empty, allows_nan=allows_nan)
            data, columns = table.values, table.columns
        blocks, spans, shape = _cut(data, name)
        meta = meta_from_array(data) if isinstance(data, da.Array) else data
        has_sparse_blocks = len(shape) == 2 and (
            is_sparse(meta) or hasattr(meta, "to_scipy_sparse")
        )
        zeros = csr_array(shape) if has_sparse_blocks else np.broadcast_to(np.uint8(0), shape)
        outline = as_table(zeros, name, may_be_empty=may_be_empty)
        outline.columns, outline.allows_nan = columns, allows_nan
        tables = [
            later(_table, block, name, opaque(columns), span.start, allows_nan)
            for block, span in zip(blocks, spans, strict=True)
            if span
        ]
        return cls(tables, [span for span in spans if span], outline)

    def by_block(self, indices: Array) -> list[Array]:
        """Ascending row indices, cut where the blocks are."""
        return np.split(indices, np.searchsorted(indices, [span.stop for span in self.spans[:-1]]))

    def take(self, indices: Array) -> Lazy:
        """One table of these ascending rows."""
        pairs = zip(self.tables, self.by_block(indices), strict=True)
        pieces = [later(gather, table, opaque(own)) for table, own in pairs if len(own)]
        return later(joined_table, self.outline.allows_nan, *pieces)

    def subset(self, indices: Array) -> Blocks:
        """These ascending rows, which stay in the blocks that they are in."""
        pieces = [own for own in self.by_block(indices) if len(own)]
        return Blocks(list(map(self.take, pieces)), _spans(list(map(len, pieces))), self.outline)

    def like(self, data: Any, name: str) -> Blocks:
        """Other rows, which must have the same features."""
        outline = self.outline
        other = Blocks.of(data, name, may_be_empty=True, allows_nan=outline.allows_nan)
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
        blocks = zip(
            array.rechunk((tuple(map(len, self.spans)),)).to_delayed(), self.spans, strict=True
        )
        return [later(label_array, block, name, span.start) for block, span in blocks], array.dtype

    def joined(self, parts: Sequence[Lazy], columns: tuple[int, ...], dtype: Any) -> Any:
        """A Dask array from one lazy result for each block."""
        pairs = zip(parts, self.spans, strict=True)
        blocks = [da.from_delayed(part, (len(span), *columns), dtype) for part, span in pairs]
        return da.concatenate(blocks) if blocks else da.from_array(np.empty((0, *columns), dtype))
