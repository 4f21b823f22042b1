"""The box around a segment's rows, for data that jumps far from where it was.

Codes that are fitted to two distant groups of rows are too coarse for either, and a query that is
far outside a segment's codes gets no help from them. So distant segments are not merged. Such a
query meets that segment last, and only if the box's nearest point could still be wanted.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.ranges import column_ranges
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.metric import Metric

_ROUNDING_MARGIN = 1 - 1e-9


class Box(NamedTuple):
    low: Array
    high: Array
    reach: float  # Its longest side. Anything that is further than this outside it is far.

    @classmethod
    def around(cls, ranges: Iterable[tuple[Any, ...]]) -> Box:
        """Around boxes, or other (low, high) pairs."""
        lows, highs, *_ = zip(*ranges, strict=True)
        low, high = np.min(lows, axis=0), np.max(highs, axis=0)
        return cls(low, high, float((high - low).max()))

    @classmethod
    def of(cls, table: Table, run: Run) -> Box:
        return cls.around(column_ranges(block, run.workers) for _, block in table.blocks(run))

    def is_far_from(self, other: Box) -> bool:
        gap = np.maximum(self.low - other.high, other.low - self.high).max()
        return bool(gap > max(self.reach, other.reach))

    def floors(self, metric: Metric, queries: Table, run: Run) -> Array | None:
        """For each query that is far, a distance that no row is nearer than. For the others, 0.

        None if no query is far. The metric must rise with the difference in each feature.
        """
        floors, far_low, far_high = None, self.low - self.reach, self.high + self.reach
        for span, block in queries.blocks(run):
            if (is_outside := (block < far_low) | (block > far_high)).any():
                far = block[is_far := is_outside.any(axis=1)]
                distances = metric.measure(far, far.clip(self.low, self.high), 1, run.workers)
                floors = np.zeros(len(queries)) if floors is None else floors
                floors[span][is_far] = _ROUNDING_MARGIN * distances[:, 0]
        return floors
