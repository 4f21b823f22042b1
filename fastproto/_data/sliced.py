"""Arrays that are read by slicing, such as h5py's and Zarr's, streamed as a memory map is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.memory import memory_limit_below

_MOST_SKIPPED_BYTES = 2**18  # Reading so many unwanted bytes takes as long as another request does.


def is_large_sliced(data: Any) -> bool:
    """Whether it is a 2-D array of numbers that is not NumPy's, and is too large to read whole."""
    dtype, shape = getattr(data, "dtype", None), getattr(data, "shape", ())
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    is_sliced = hasattr(data, "__getitem__") and not isinstance(data, np.ndarray)
    return (
        is_numeric and is_sliced and len(shape) == 2 and 8 * math.prod(shape) > TUNING.shard_bytes
    )


class SlicedRows:
    """Consecutive rows of such an array. A slice of them reads nothing, and indices read a copy."""

    ndim = 2

    def __init__(self, source: Any, rows: range) -> None:
        self.source = source
        self.rows = rows
        self.shape = len(rows), source.shape[1]
        self.dtype: np.dtype[Any] = source.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.source[self.rows.start : self.rows.stop, :], dtype)

    def __getitem__(self, rows: slice | Array) -> Any:
        if isinstance(rows, slice):
            return SlicedRows(self.source, self.rows[rows])
        wanted, places = np.unique(np.asarray(rows).ravel(), return_inverse=True)
        row_bytes = self.shape[1] * self.dtype.itemsize
        # A compressed array is read a whole chunk at a time, so a chunk's rows are read together.
        chunks = getattr(self.source, "chunks", None)
        chunk_rows = chunks[0] if isinstance(chunks, tuple) and isinstance(chunks[0], int) else 1
        is_apart = np.diff(wanted) > max(chunk_rows, _MOST_SKIPPED_BYTES // row_bytes)
        is_apart |= np.diff(wanted // max(1, TUNING.stream_bytes // row_bytes)) > 0
        pieces = [
            np.asarray(self[some[0] : some[-1] + 1])[some - some[0]]
            for some in np.split(wanted, np.flatnonzero(is_apart) + 1)
            if len(some)
        ]
        found = np.concatenate(pieces) if pieces else np.empty((0, self.shape[1]), self.dtype)
        return found[places.reshape(np.shape(rows))]


class SlicedTable(Table):
    def __init__(
        self, values: Any, name: str, first_row: int, *, checked: bool, allows_nan: bool
    ) -> None:
        outline = np.empty((0, values.shape[1]), values.dtype)
        super().__init__(outline, name, None, first_row, checked=checked, allows_nan=allows_nan)
        self.values = values
        self.is_native = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def is_on_disk(self) -> bool:
        return True

    @property
    def holds_halves(self) -> bool:
        return False

    def is_same(self, other: Table) -> bool:
        mine, theirs = (getattr(each.values, "__dict__", {}) for each in (self, other))
        return mine["source"] is theirs.get("source") and mine["rows"] == theirs["rows"]

    def shares_memory(self, array: Array) -> bool:
        return False

    def _with(self, values: Any, first_row: int, checked: bool) -> Table:
        if not isinstance(values, SlicedRows):
            return super()._with(values, first_row, checked)
        table = SlicedTable(
            values, self.name, first_row, checked=checked, allows_nan=self.allows_nan
        )
        return table.named(self.columns).typed(self.types)

    def native_values(self, rows: slice | Array | None = None, workers: int = 1) -> Array:
        with np.errstate(all="ignore"):  # A long double may become infinite, or zero.
            values = self.values if rows is None else self.values[rows]
            return np.require(values, self.dtype, ["C", "A", "E"])

    def owned(self, run: Run) -> Table:
        return self.copied(run)

    def copied(self, run: Run) -> Table:
        dtype = np.dtype(np.float16) if self.values.dtype.type is np.float16 else self.dtype
        if memory_limit_below(2 * len(self) * self.width * dtype.itemsize) is not None:
            raise MemoryError(
                f"{self.name} is too large to copy, and only a np.memmap can be kept on disk. "
                "Search it with fastproto.nearest, which streams it, or use fastproto.distributed."
            )
        values = np.empty(self.values.shape, dtype)
        for span, block in self.blocks(run.without_progress()):
            values[span] = block
        return self._with(values, 0, checked=True)
