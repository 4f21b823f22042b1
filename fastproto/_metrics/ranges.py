"""Each column's least and greatest value, for a metric that is fitted to rows with gaps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastproto._data.column_types import EMPTY, ColumnTypes, numeric_types, type_mismatch
from fastproto._data.table import Table
from fastproto._jit import Array, Run

RANGES = -1  # What a definition's `moment_detail` gives to ask for these in place of moments.


class Ranges(NamedTuple):
    lows: Array  # NaN for a column that has only gaps
    highs: Array
    types: ColumnTypes
    outline: Table  # For messages.

    @classmethod
    def of(cls, table: Table, run: Run, weights: Array | None) -> Ranges:
        lows, highs = np.full((2, table.width), np.nan)
        types = table.types or numeric_types(table.width)
        # A later batch may have added categories that have no rank, and those are in no range.
        n_ranks = np.array([each.n_ranks or np.inf for each in types])
        for span, block in table.blocks(run):
            live = block if weights is None else block[weights[span] > 0]
            if any(0 < each.n_ranks < len(each.categories) for each in types):
                live = np.where(live < n_ranks, live, np.nan)
            if len(live):
                lows = np.fmin(lows, np.fmin.reduce(live))
                highs = np.fmax(highs, np.fmax.reduce(live))
        outline = Table(np.empty((0, table.width)), table.name, table.columns)
        return cls(lows, highs, types, outline)

    def merged(self, other: Ranges) -> Ranges:
        """Of two blocks, which were each encoded by themselves."""
        types = []
        for at, (own, theirs) in enumerate(zip(self.types, other.types, strict=True)):
            ranks = [each.categories[: each.n_ranks].tolist() for each in (own, theirs)]
            are_alike = own.kind == theirs.kind and ranks[0] == ranks[1]
            if not are_alike and EMPTY not in (own.kind, theirs.kind):
                raise type_mismatch(other.outline, at, theirs, own, "an earlier block")
            types.append(theirs if own.kind == EMPTY else own)
        lows, highs = np.fmin(self.lows, other.lows), np.fmax(self.highs, other.highs)
        return Ranges(lows, highs, tuple(types), self.outline)
