"""Dask arrays as lists of lazy tables, and lazy results back as Dask arrays."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from scipy.sparse import csr_array, issparse, vstack

from fastproto._data.arrays import as_table, check_same_features
from fastproto._data.column_types import numeric_types
from fastproto._data.files import MappedFile, must_stay_mapped
from fastproto._data.frames import column_names
from fastproto._data.labels import in_common_type, label_array
from fastproto._data.sliced import SlicedRows, SlicedTable
from fastproto._data.sparse_formats import is_sparse
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._jit import Array, Run
from fastproto.distributed._tasks import (
    Lazy,
    Partitions,
    is_in_memory,
    later,
    opaque,
    partitioned,
    spans_of,
)

_ENTRIES_PER_BLOCK = 2**23


class _MappedRows:
    """A block of a file that is too large to copy. It is read only if the file has not changed."""

    def __init__(self, rows: Array, file: MappedFile) -> None:
        self._rows = rows
        self._file = file

    def read(self) -> Array:
        self._file.check_status()
        return self._rows

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self.read()),)


def _require_length(length: int, span: range, name: str) -> None:
    if length != len(span):
        raise ValueError(
            f"A block of {name} has {length} rows, where {len(span)} were expected. If it differs "
            "each time that it is computed, call persist() on it first."
        )


def _table(block: Any, outline: Table, span: range) -> Table:
    block = block.read() if isinstance(block, _MappedRows) else block
    block = np.asarray(block) if isinstance(block, SlicedRows) else block
    name, columns = outline.name, outline.columns
    options = {"allows_nan": outline.allows_nan, "is_mixed": outline.types is not None}
    table = copy.copy(as_table(block, name, first_row=span.start, **options))
    if table.width != outline.width:
        raise ValueError(
            f"{name} has vectors of unequal length: {outline.width} at row 0, and {table.width} at "
            f"row {span.start}."
        )
    table.first_row = span.start
    _require_length(len(table), span, name)
    # Every block must be searched in the same way, or equal rows might not tie.
    table.columns = columns
    table.is_mostly_zeros = table.is_sparse
    return table


def _values(block: Any, name: str, span: range) -> Array:
    values = label_array(block, name, span.start)
    _require_length(len(values), span, name)
    return values


def joined_values(*pieces: Array) -> Array:
    """Consecutive blocks of labels or numbers, in a type that changes none of them."""
    if len({piece.dtype for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return functools.reduce(lambda a, b: np.concatenate(in_common_type(a, b)), pieces)


def _recut(source: Partitions, name: str, spans: list[range]) -> list[Lazy]:
    """A collection's values, in blocks that have these rows."""
    pairs = zip(source.parts, source.spans, strict=True)
    held = [(later(_values, part, name, opaque(span)), span) for part, span in pairs if span]
    stops = [span.stop for _, span in held]
    blocks = []
    for wanted in spans:
        first, last = np.searchsorted(stops, [wanted.start, wanted.stop - 1], "right")
        pieces = [
            values[max(0, wanted.start - span.start) : wanted.stop - span.start]
            for values, span in held[first : last + 1]
        ]
        blocks.append(later(joined_values, *pieces))
    return blocks


def _cut_locally(table: Table) -> Partitions:
    """Rows that this process holds. A copy shields a lazy result from later edits to them."""
    data: Any = table.values
    if is_sparse(data):
        step = max(1, _ENTRIES_PER_BLOCK * data.shape[0] // max(1, data.nnz))
        chunks = da.core.normalize_chunks(step, data.shape[:1])
    else:
        chunks = da.core.normalize_chunks(("auto", -1), data.shape, dtype=data.dtype)
    spans = spans_of(chunks[0])
    blocks = (data[span.start : span.stop] for span in spans)
    if isinstance(table, SlicedTable):
        return Partitions([*map(opaque, blocks)], spans, data.shape)
    if table.types is not None and not is_sparse(data):
        typed = (
            Table(np.array(rows), table.name, allows_nan=True).typed(table.types) for rows in blocks
        )
        return Partitions([*map(opaque, typed)], spans, data.shape)
    if not is_sparse(data) and must_stay_mapped(data, data.itemsize):
        file = MappedFile(data)
        return Partitions([opaque(_MappedRows(rows, file)) for rows in blocks], spans, data.shape)
    return Partitions([opaque(rows.copy()) for rows in blocks], spans, data.shape)


def gather(table: Table, indices: Array) -> Any:
    """This block's share of some ascending rows of the whole array, checked."""
    first, stop = np.searchsorted(indices, [table.first_row, table.first_row + len(table)])
    if table.is_sparse:
        return table.values[indices[first:stop] - table.first_row]
    if first == stop:
        return np.empty((0, table.width), table.dtype)
    return table.block(indices[first:stop] - table.first_row, Run(1))


def joined_table(allows_nan: bool, *pieces: Any) -> Table:
    """Join the pieces that `gather` gave into one table."""
    is_sparse = any(map(issparse, pieces))
    rows = csr_array(vstack([*map(csr_array, pieces)])) if is_sparse else np.concatenate(pieces)
    table = checked_table(rows, "X", allows_nan=allows_nan)
    table.is_mostly_zeros = is_sparse
    return table


def _some_rows(table: Table, indices: Array) -> Table:
    return joined_table(table.allows_nan, gather(table, indices)).typed(table.types)


def _has_rows(value: Any) -> bool:
    """Whether an argument has a value for each row, and is not None or a single number."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", hasattr(value, "__len__")) > 0


def _require_one_each(shape: tuple[int, ...], count: int, name: str) -> None:
    if shape != (count,):
        raise ValueError(
            f"{name} must have one value for each of the {count} rows, not shape {shape}."
        )


def label_type(labels: Any) -> np.dtype[Any]:
    """The type of array that some labels will make, without computing them."""
    if not dask.is_dask_collection(labels):
        return label_array(labels, "y").dtype
    if isinstance(labels.dtype, np.dtype):
        return labels.dtype
    from dask.dataframe.utils import make_meta  # It needs pandas, which arrays do without.

    return np.asarray(make_meta(labels)).dtype


class Blocks(NamedTuple):
    """A 2-D array, cut into blocks of whole rows."""

    tables: list[Lazy]  # A `Table` for each block that has any rows.
    spans: list[range]  # The rows of each of those.
    outline: Table  # Has the shape and the column names, and zeros for values.
    # By name, the Dask collections that have a value for each row. They are cut as the rows are.
    companions: Mapping[str, list[Lazy]] = {}
    are_in_memory: bool = False  # Whether they exist already, and are not made on demand.

    @classmethod
    def of(
        cls,
        data: Any,
        name: str,
        *,
        may_be_empty: bool = False,
        allows_nan: bool = False,
        is_mixed: bool = False,
        **companions: Any,
    ) -> Blocks:
        """`companions` are all the arguments that have a value for each row, such as `y`."""
        given = {key: value for key, value in companions.items() if _has_rows(value)}
        cut = partitioned({name: data, **given})
        if name in cut:
            blocks, spans, shape = cut.pop(name)
            columns = column_names(data)
            if columns is not None and (len(columns),) != shape[1:]:  # One column of vectors.
                columns = None
        else:
            options = {"may_be_empty": may_be_empty, "allows_nan": allows_nan, "is_mixed": is_mixed}
            table = as_table(data, name, **options)
            data = table.values
            columns = table.columns
            blocks, spans, shape = _cut_locally(table)
        meta = meta_from_array(data) if isinstance(data, da.Array) else data
        has_sparse_blocks = len(shape) == 2 and (
            is_sparse(meta) or hasattr(meta, "to_scipy_sparse")
        )
        zeros = csr_array(shape) if has_sparse_blocks else np.broadcast_to(np.uint8(0), shape)
        outline = as_table(zeros, name, may_be_empty=may_be_empty)
        outline.columns = columns
        outline.allows_nan = allows_nan
        if is_mixed:  # This only marks the rows as mixed, since each block has its own types.
            outline.types = numeric_types(outline.width)
        no_rows = opaque(outline.chunk(slice(0)))
        tables = [
            later(_table, block, no_rows, opaque(span))
            for block, span in zip(blocks, spans, strict=True)
            if span
        ]
        spans = [span for span in spans if span]
        for key, source in cut.items():
            _require_one_each(source.shape[:1], len(outline), key)
        beside = {key: _recut(cut[key], key, spans) for key in cut}
        return cls(
            tables, spans, outline, beside, is_in_memory(data) and not isinstance(data, SlicedRows)
        )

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
        pairs = [
            each for each in zip(self.tables, self.by_block(indices), strict=True) if len(each[1])
        ]
        tables = [later(_some_rows, table, opaque(own)) for table, own in pairs]
        return Blocks(tables, spans_of([len(own) for _, own in pairs]), self.outline)

    def like(self, data: Any, name: str, **companions: Any) -> Blocks:
        """Other rows, which must have the same features."""
        outline = self.outline
        other = Blocks.of(
            data,
            name,
            may_be_empty=True,
            allows_nan=outline.allows_nan,
            is_mixed=outline.types is not None,
            **companions,
        )
        check_same_features(other.outline, outline.width, outline.columns, outline.name)
        return other

    def beside(self, data: Any, name: str) -> list[Lazy]:
        """One of the companions that `of` was given, with one value for each row, in blocks."""
        if name in self.companions:
            if data.ndim != 1:
                raise ValueError(f"{name} must have one value for each row, not several columns.")
            return self.companions[name]
        values = label_array(data, name)
        _require_one_each(values.shape, len(self.outline), name)
        return self.cut_like(values.copy())

    def cut_like(self, values: Array) -> list[Lazy]:
        return [opaque(values[span.start : span.stop]) for span in self.spans]

    def joined(self, parts: Sequence[Lazy], columns: tuple[int, ...], dtype: Any) -> Any:
        """A Dask array from one lazy result for each block."""
        pairs = zip(parts, self.spans, strict=True)
        blocks = [da.from_delayed(part, (len(span), *columns), dtype) for part, span in pairs]
        return da.concatenate(blocks) if blocks else da.from_array(np.empty((0, *columns), dtype))
