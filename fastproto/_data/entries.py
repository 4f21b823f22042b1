"""A block of sparse rows as its stored entries, in Python and as kernels see it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fastproto._jit import Array, cached_property


class EntryRows(NamedTuple):
    """What `Rows` is to dense rows. Each row's columns ascend."""

    raw: Array  # int64 (rows, 2): where each row's entries start and stop
    columns: Array
    values: Array  # float64
    sizes: Array  # float64 (rows,), as the metric defines them


def contiguous(array: Array, dtype: Any) -> Array:
    """As kernels take it: C-ordered, aligned and in native byte order."""
    return np.require(array, dtype, ["C", "A", "E"])


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    starts: Array  # int64 (rows + 1,), from 0
    columns: Array  # int32, or int64 where the width needs it
    values: Array
    width: int
    sizes: Array | None = None  # A metric adds these when it prepares the rows.

    @classmethod
    def of(cls, rows: Any, span: slice = slice(None)) -> Entries:
        """Some consecutive rows of a canonical CSR array."""
        first, stop, _ = span.indices(rows.shape[0])
        starts = rows.indptr[first : stop + 1].astype(np.int64)
        width = rows.shape[1]
        held = slice(starts[0], starts[-1])
        index_type = np.int32 if width < 2**31 else np.int64
        columns = contiguous(rows.indices[held], index_type)
        return cls(starts - starts[0], columns, contiguous(rows.data[held], np.float64), width)

    @classmethod
    def of_dense(cls, block: Array) -> Entries:
        import scipy.sparse

        return cls.of(scipy.sparse.csr_array(block))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.columns.nbytes + self.values.nbytes

    @cached_property
    def record(self) -> EntryRows:
        """Made once, since a kept shard hands it to every search."""
        spans = np.column_stack([self.starts[:-1], self.starts[1:]])
        sizes = np.empty(0) if self.sizes is None else self.sizes
        return EntryRows(spans, self.columns, self.values, sizes)

    def to_scipy(self) -> Any:
        import scipy.sparse

        shape = len(self), self.width
        return scipy.sparse.csr_array((self.values, self.columns, self.starts), shape)
