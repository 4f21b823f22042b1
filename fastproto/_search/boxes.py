"""Boxes around rows, and how far other rows lie outside them.

A row's *gap* is the most that any one of its cells is outside the box, under the metric's scale for
that column. No p-norm of its difference from a row inside can be less.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, RowTotal, as_rows, read
from fastproto._data.table import split_rows
from fastproto._dense.norms import column_ranges
from fastproto._jit import Array
from fastproto._jit.ir import Emitter, Pointer, Value, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._metrics.metric import Metric, NormScreen
from fastproto._metrics.minkowski import Minkowski

_ROUNDING_MARGIN = 1 - 1e-9


def scale_for_boxes(metric: Metric) -> Array | None:
    """Each column's scale, if the metric screens the caller's own rows by a norm."""
    if metric.copies_rows or not isinstance(metric.screen, NormScreen):
        return None
    return metric.norm.scale if isinstance(metric, Minkowski) else np.ones(metric.width)


def has_floors(metric: Metric) -> bool:
    """Whether a gap bounds the metric's distances."""
    return isinstance(metric, Minkowski) and not metric.copies_rows


def floors_from(gaps: Array, metric: Metric) -> Array:
    """The distances that no row in a box is nearer than, from queries that have these gaps."""
    assert metric.degree is not None
    with np.errstate(over="ignore"):
        return (_ROUNDING_MARGIN * gaps) ** metric.degree


@emitted(types.float64)
def _gap(
    e: Emitter, low: Pointer, high: Pointer, scale: Pointer, rows: Rows, index: Value
) -> Value:
    largest = RowTotal(e)
    for at, lanes in e.spans(rows.width, ROW_WIDTHS):
        cells = read(e, rows, index, at, lanes)
        outside = (low.load(at, lanes) - cells).max(cells - high.load(at, lanes))
        largest.raise_to(outside * scale.load(at, lanes))
    return largest.result(Value.max)


@Kernel
def _measure_gaps(
    task: int,
    worker: int,
    boxes: tuple[Array, ...],
    rows: Rows,
    step: int,
    out: Array,
    nearest: Array,
) -> None:
    lows, highs, scale = boxes
    for row in task_rows(task, step, len(out)):
        best = 0
        for box in range(out.shape[1]):
            out[row, box] = _gap(lows[box], highs[box], scale, rows, row)
            best = box if out[row, box] < out[row, best] else best
        nearest[row] = best


class BoxSet(NamedTuple):
    """Up to 256 boxes."""

    lows: Array  # (boxes, d)
    highs: Array
    scale: Array

    @classmethod
    def of(cls, boxes: Sequence[Box]) -> BoxSet:
        lows, highs, scales = zip(*boxes, strict=True)
        return cls(np.array(lows), np.array(highs), scales[0])

    def around_all(self) -> Box:
        return Box(self.lows.min(axis=0), self.highs.max(axis=0), self.scale)

    def gaps(self, block: Array, workers: int) -> tuple[Array, Array]:
        """Each row's gap to each box, and the number of the box that has its least."""
        out, nearest = np.empty((len(block), len(self.lows))), np.empty(len(block), np.uint8)
        n_tasks, step = split_rows(block, workers, passes=4 * len(self.lows))
        _measure_gaps(n_tasks, workers, tuple(self), as_rows(block), step, out, nearest)
        return out, nearest


class Box(NamedTuple):
    low: Array  # float64 (d,), as the others are
    high: Array
    scale: Array

    @classmethod
    def around(cls, blocks: Iterable[Array], scale: Array, workers: int) -> Box:
        lows, highs = zip(*(column_ranges(block, workers) for block in blocks), strict=True)
        return cls(np.min(lows, axis=0), np.max(highs, axis=0), scale)

    @property
    def sides(self) -> Array:
        with np.errstate(over="ignore"):
            return (self.high - self.low) * self.scale

    @property
    def longest_side(self) -> float:
        return float(self.sides.max())

    def gaps(self, block: Array, workers: int) -> Array:
        return BoxSet(self.low[None], self.high[None], self.scale).gaps(block, workers)[0][:, 0]
