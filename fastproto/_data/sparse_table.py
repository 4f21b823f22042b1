"""Tables of sparse rows, which can be read as dense blocks or as their stored entries."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from fastproto._data.entries import Entries
from fastproto._data.sparse_formats import SparseRows, is_sparse
from fastproto._data.table import LARGEST_VALUE, Table, native_type
from fastproto._jit import TUNING, Array, Run

WIDEST_DENSE_ROWS = 2**22
# Dense engines are quicker on rows that have this share of their cells, or that are so narrow and
# so many that a tree may serve.
_DENSE_SHARE = 1 / 3
_NARROW_WIDTH = 16
_MANY_ROWS = 4096
# An entry's column and value, that value prepared, and its place in an inverted list.
_BYTES_PER_ENTRY = 36


class SparseTable(Table):
    """`values` is a CSR array whose rows have ascending columns and no stored zero."""

    is_sparse = True
    is_native = False
    values: SparseRows

    def __init__(
        self,
        values: Any,
        name: str,
        columns: Array | None = None,
        first_row: int = 0,
        *,
        checked: bool = False,
        allows_nan: bool = False,
    ) -> None:
        self.values = values
        self.name = name
        self.columns = columns
        self.first_row = first_row
        n_rows, self.width = map(int, values.shape)
        self.dtype = native_type(values.dtype)
        self.allows_nan = allows_nan
        self.checked = True
        is_narrow = self.width <= _NARROW_WIDTH and n_rows >= _MANY_ROWS
        self.is_mostly_zeros = not is_narrow and values.nnz < _DENSE_SHARE * n_rows * self.width
        if not checked and values.dtype.kind == "f":
            self._refuse_bad_entry()

    def __len__(self) -> int:
        return self.values.shape[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _refuse_bad_entry(self) -> None:
        data = self.values.data
        limit = np.float64(LARGEST_VALUE)
        if len(data) and not -limit <= data.min() <= data.max() <= limit:
            is_fine = (np.abs(data) <= limit) | (self.allows_nan & np.isnan(data))
            if not is_fine[at := is_fine.argmin()]:
                row = int(np.searchsorted(self.values.indptr, at, "right")) - 1
                self._refuse_value(float(data[at]), row, int(self.values.indices[at]))

    @property
    def entries_per_row(self) -> float:
        return self.values.nnz / max(1, len(self))

    @property
    def is_too_large_to_copy(self) -> bool:
        return len(self) * self.row_bytes > TUNING.kept_shard_bytes

    def is_same(self, other: Table) -> bool:
        return self.values is other.values

    def shares_memory(self, array: Array) -> bool:
        return np.may_share_memory(array, self.values.data)

    def chunk(self, span: slice) -> Table:
        return self._with(self.values[span], self.first_row + (span.start or 0), True)

    def _with(self, values: Any, first_row: int, checked: bool) -> Table:
        """A part of a table is searched in the same way as the whole, and so has the same bits."""
        part = copy.copy(self)
        part.values = values
        part.first_row = first_row
        part.dtype = native_type(values.dtype)
        return part

    def require_dense_rows(self) -> None:
        if self.width > WIDEST_DENSE_ROWS:
            raise ValueError(
                f"{self.name} is sparse with {self.width:,} columns, and this needs dense rows, "
                f"which may have up to {WIDEST_DENSE_ROWS:,}. Use kNN or MEDClassifier with the "
                "euclidean, cosine, inner_product, manhattan or jaccard metric and no w, or reduce "
                "the columns first, as with TruncatedSVD."
            )

    def native_values(self, rows: slice | Array | None = None, workers: int = 1) -> Array:
        self.require_dense_rows()
        chosen = self.values if rows is None else self.values[rows]
        with np.errstate(all="ignore"):  # A long double may become zero.
            return chosen.astype(self.dtype, copy=False).toarray()

    def entries(self, rows: slice | Array, run: Run) -> Entries:
        if isinstance(rows, slice):
            return Entries.of(self.values, rows)
        return Entries.of(self.values[rows])

    def copied(self, run: Run) -> Table:
        return self._with(self.values.copy(), 0, True)


class StoredEntries(Table):
    """Any table, read so that each block is an `Entries`."""

    is_sparse = True
    is_native = False
    is_mostly_zeros = True
    is_too_large_to_copy = False

    def __init__(self, source: Table) -> None:
        self.source = source
        self.values = source.values
        self.width = source.width
        self.name = source.name
        self.columns = source.columns
        self.first_row = source.first_row
        self.checked = source.checked

    @classmethod
    def of(cls, table: Table) -> StoredEntries:
        return table if isinstance(table, StoredEntries) else cls(table)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def entries_per_row(self) -> float:
        return self.source.entries_per_row

    @property
    def row_bytes(self) -> int:
        return math.ceil(_BYTES_PER_ENTRY * (self.entries_per_row + 1))

    def is_same(self, other: Table) -> bool:
        return self.source.is_same(StoredEntries.of(other).source)

    def chunk(self, span: slice) -> Table:
        return StoredEntries(self.source.chunk(span))

    def entries(self, rows: slice | Array, run: Run) -> Entries:
        return self.source.entries(rows, run)

    def block(self, rows: slice | Array, run: Run) -> Any:
        return self.source.entries(rows, run)

    def check(self, run: Run) -> None:
        self.source.check(run)

    def unchecked(self) -> Table:
        return self


def checked_table(
    rows: Any, name: str, columns: Array | None = None, *, allows_nan: bool = False
) -> Table:
    """Rebuild a table from the `values` of a checked one, such as a model keeps."""
    kind, values = (SparseTable, rows) if is_sparse(rows) else (Table, np.asanyarray(rows))
    return kind(values, name, columns, checked=True, allows_nan=allows_nan)
