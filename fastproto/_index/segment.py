"""Some consecutive rows of an index, with the engines built on them and their removals.

A segment's rows never change. A removed row is only stamped with a count. So each snapshot can tell
the removals that it has seen from later ones, and a removal copies nothing.

Searches report a row by an id: the segment's first index plus the row's position. Ids are in the
same order as indices, so they break ties alike, and a filter finds the position by subtracting.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastproto._data.files import MappedFile
from fastproto._data.labels import Labels
from fastproto._data.sparse_table import StoredEntries
from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run, cached_property
from fastproto._metrics.metric import Metric
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.boxes import Box, floors_from, has_floors
from fastproto._search.by_class import ClassPartition
from fastproto._search.dataset import Dataset

_BOOKKEEPING_BYTES = 24  # for one row


class Segment:
    """`indices` ascend. They may be given as the first alone, if they have no gap."""

    def __init__(
        self, table: Table, indices: Array | int, labels: Labels | None, metric: Metric
    ) -> None:
        self.table = table
        self.labels = labels
        self.metric = metric
        self.n_rows = len(table)
        self.first = indices if isinstance(indices, int) else int(indices[0])
        self.stop = indices + self.n_rows if isinstance(indices, int) else int(indices[-1]) + 1
        self.has_gaps = self.stop - self.first > self.n_rows
        self._indices = np.asarray(indices) if self.has_gaps else None
        self.ids = table.row_indices + self.first if self.first else None  # None is the positions.
        self.dataset = Dataset(table, metric, ids=self.ids, is_reused=True)
        self.removed_at = np.zeros(self.n_rows, np.int64)  # Untouched pages take no memory.
        # The count before the latest removal, and the positions that it stamped.
        self._latest: tuple[int, Array] = 0, np.empty(0, np.int64)
        self._box: Box | None = None
        self._typical_side = 0.0
        self.file = MappedFile(table.values) if table.is_on_disk else None
        stored = StoredEntries(table) if table.is_sparse else table
        self.row_bytes = stored.row_bytes + _BOOKKEEPING_BYTES

    def indices_at(self, positions: Array) -> Array:
        return positions + self.first if self._indices is None else self._indices[positions]

    def positions_of(self, indices: Array) -> Array:
        """The positions of whichever of these ascending indices are in this segment."""
        start, stop = np.searchsorted(indices, (self.first, self.stop))
        own = indices[start:stop]
        if self._indices is None:
            return own - self.first
        positions = np.searchsorted(self._indices, own)
        return positions[self._indices[positions] == own]

    def own_part(self, flags: Array) -> Array:
        """Copy this segment's flags out of an array that has a flag for every index."""
        if self._indices is None:
            return flags[self.first : self.stop].copy()
        return flags[self._indices]

    def stamp(self, positions: Array, n_removed: int) -> int:
        """Remove live rows, after so many others. Returns the count for the next snapshot."""
        before, stamped = self._latest
        if before == n_removed:  # That removal was interrupted, and no snapshot has seen it.
            self.removed_at[stamped] = 0
        self._latest = n_removed, positions
        self.removed_at[positions] = n_removed + len(positions)
        return n_removed + len(positions)

    @property
    def can_have_box(self) -> bool:
        """Whether distances rise with the differences between its cells, and those are at hand."""
        is_at_hand = not (self.table.is_sparse or self.table.is_on_disk)
        return is_at_hand and has_floors(self.metric)

    def floors(self, queries: Table, run: Run) -> Array | None:
        """For each query that is far, a distance that no row is nearer than. For the others, 0.

        A query is far if it is outside the rows' box by more than a typical side. None if none is.
        """
        run = run.without_progress()
        if (box := self._box) is None:
            assert isinstance(self.metric, Minkowski)
            blocks = (block for _, block in self.table.blocks(run))
            box = Box.around(blocks, self.metric.norm.scale, run.workers)
            self._typical_side = np.sort(box.sides)[(self.table.width - 1) // 2]
            self._box = box
        if not len(queries):
            return None
        gaps = np.concatenate([box.gaps(block, run.workers) for _, block in queries.blocks(run)])
        is_far = gaps > self._typical_side
        return np.where(is_far, floors_from(gaps, self.metric), 0.0) if is_far.any() else None

    @cached_property
    def class_numbers(self) -> Array:
        """int32, as a filter's record has them."""
        assert self.labels is not None
        return self.labels.class_numbers.astype(np.int32)

    @cached_property
    def members(self) -> tuple[Array, Array]:
        """The positions in order of class, and where each class starts among those."""
        assert self.labels is not None
        sizes = np.bincount(self.labels.class_numbers, minlength=len(self.labels.classes))
        return np.argsort(self.labels.class_numbers, kind="stable"), np.append(0, np.cumsum(sizes))

    def gathered(self, positions: Array) -> Dataset:
        """A dataset for one search of only these rows."""
        return Dataset(self.table, self.metric, positions, ids=self.ids)

    def partition(self, positions: Array | None) -> ClassPartition:
        """These rows by class, for one search. Without positions: all rows, for every search."""
        assert self.labels is not None
        classes = self.labels.class_numbers, len(self.labels.classes)
        return ClassPartition(
            self.table,
            [self.metric],
            *classes,
            positions,
            ids=self.ids,
            is_reused=positions is None,
        )

    @cached_property
    def by_class(self) -> ClassPartition:
        return self.partition(None)


class LiveRows(NamedTuple):
    """A segment as one snapshot sees it."""

    segment: Segment
    n_removed: int = 0

    @property
    def n_rows(self) -> int:
        return self.segment.n_rows - self.n_removed

    @property
    def n_bytes(self) -> int:
        return self.n_rows * self.segment.row_bytes

    @property
    def is_small(self) -> bool:
        return self.n_bytes <= TUNING.small_segment_bytes

    def are_live(self, positions: Array | slice = slice(None)) -> Array:
        stamps = self.segment.removed_at[positions].copy()  # A writer may be stamping others.
        return (stamps == 0) | (stamps > self.n_removed)

    def positions(self) -> Array:
        return np.flatnonzero(self.are_live()) if self.n_removed else self.segment.table.row_indices

    def indices(self) -> Array:
        return self.segment.indices_at(self.positions())

    def table(self) -> Table:
        return self.segment.table.take(self.positions()) if self.n_removed else self.segment.table

    def labels(self) -> Labels:
        labels = self.segment.labels
        assert labels is not None
        return labels.take(self.positions()) if self.n_removed else labels
