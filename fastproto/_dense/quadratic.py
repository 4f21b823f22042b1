"""Squared distances from rows to class means, each class under its own covariance.

With F'F the inverse covariance, that is the quadratic form |F (x - m)|^2. A panel of rows takes
it at once, with one row in each lane.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastproto._data.labels import class_members
from fastproto._data.rows import NATIVE_SIZES, Rows, as_rows, read_as
from fastproto._dense.distances import too_large
from fastproto._dense.tiles import tile_sums
from fastproto._jit import COSTS, TUNING, Array
from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import aligned_zeros
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import DOUBLE_LANES, DOUBLE_PANEL, TILE_ROWS, TILE_VECTORS
from fastproto._jit.tuning import rows_per_task

_VECTOR_STARTS = range(0, DOUBLE_PANEL, DOUBLE_LANES)


@emitted()
def _transpose_rows(e: Emitter, rows: Rows, indices: Pointer, panel: Pointer) -> None:
    """panel[feature, lane] = that feature of row indices[lane]."""
    for itemsize in e.cases(rows.itemsize, NATIVE_SIZES):
        for first in e.loop(0, DOUBLE_PANEL, DOUBLE_LANES):
            starts = [rows.raw.row(indices.load(first + lane)) for lane in range(DOUBLE_LANES)]
            for at in e.loop(0, rows.width):
                for lane, start in enumerate(starts):
                    panel.row(at).store(first + lane, read_as(itemsize, start, at, 1))


def _zeros(e: Emitter) -> list[Variable]:
    return [Variable(e.constant(0.0, F64, DOUBLE_LANES)) for _ in range(TILE_VECTORS)]


def _centred(panel: Pointer, mean: Pointer, at: Value) -> list[Value]:
    return [panel.row(at).load(start, DOUBLE_LANES) - mean.load(at) for start in _VECTOR_STARTS]


def _add_squares(totals: list[Variable], vectors: list[Value]) -> None:
    for total, vector in zip(totals, vectors, strict=True):
        total.value = total.value.plus_product(vector, vector)


def _store(out: Pointer, vectors: list[Value]) -> None:
    for start, vector in zip(_VECTOR_STARTS, vectors, strict=True):
        out.store(start, vector)


def _cells_of(strip: Pointer) -> Callable[[int, Value], Value]:
    return lambda row, at: strip.row(at).load(row)


@emitted()
def _diagonal_form(
    e: Emitter, panel: Pointer, mean: Pointer, factor: Pointer, out: Pointer
) -> None:
    totals = _zeros(e)
    for at in e.loop(0, panel.shape[0]):
        _add_squares(totals, [vector * factor.load(at) for vector in _centred(panel, mean, at)])
    _store(out, [total.value for total in totals])


@emitted(inline=False)
def _triangular_form(
    e: Emitter, panel: Pointer, mean: Pointer, factor: Pointer, out: Pointer
) -> None:
    """`factor` is (strips, width, TILE_ROWS): F's rows in strips, with zero rows added at the top.

    `out` has a panel's shape. It first holds the centred rows, and then the forms in its first row.
    """
    width = panel.shape[0]
    n_strips = factor.shape[0]
    for at in e.loop(0, width):
        _store(out.row(at), _centred(panel, mean, at))
    totals = _zeros(e)
    for strip in e.loop(0, n_strips):
        depth = width - (n_strips - 1 - strip) * TILE_ROWS  # The rest of the strip is zero.
        for vectors in tile_sums(e, depth, _cells_of(factor.row(strip)), out.row):
            _add_squares(totals, vectors)
    _store(out, [total.value for total in totals])


class _FormWork(NamedTuple):
    rows: Rows
    members: Array  # (panels, DOUBLE_PANEL): the row in each lane
    first_classes: Array  # (panels,): the class whose form goes in a panel's first output column
    means: Array
    factors: Array
    offsets: Array  # What is added to each column of the output.
    step: int  # the panels in a task
    panels: Array  # scratch (workers, 1 + held, width, DOUBLE_PANEL); the first is for the forms
    overflowed: Array  # bool (1,)


@Kernel
def _take_forms(task: int, worker: int, work: _FormWork, out: Array) -> None:
    forms, panels = work.panels[worker, 0], work.panels[worker, 1:]
    members, means, factors = work.members, work.means, work.factors
    stop = min((task + 1) * work.step, len(members))
    for top in range(task * work.step, stop, len(panels)):
        count = min(len(panels), stop - top)
        for at in range(count):
            _transpose_rows(work.rows, members[top + at], panels[at])
        for column in range(out.shape[1]):
            for at in range(count):
                class_number = work.first_classes[top + at] + column
                if factors.shape[3] == 1:
                    _diagonal_form(panels[at], means[class_number], factors[class_number], forms)
                else:
                    _triangular_form(panels[at], means[class_number], factors[class_number], forms)
                offset = work.offsets[column]
                for lane in range(DOUBLE_PANEL):
                    out[members[top + at, lane], column] = forms[0, lane] + offset
                    if not forms[0, lane] < math.inf:  # An overflow may have made it NaN.
                        work.overflowed[0] = True


def _in_panels(indices: Array) -> Array:
    """The indices as whole panels, with the last one repeated to fill up."""
    padded = np.arange(round_up(len(indices), DOUBLE_PANEL))
    return indices.take(padded, mode="clip").reshape(-1, DOUBLE_PANEL)


@functools.lru_cache(1)
def _in_order(count: int) -> Array:
    """Chunks are mostly of one size, and no thread can help to make this."""
    return _in_panels(np.arange(count, dtype=np.int64))


class QuadraticForms:
    """|F_c (x - m_c)|^2, for lower-triangular factors (C, d, d) or diagonal ones (C, d)."""

    def __init__(self, means: Array, factors: Array) -> None:
        n_classes, width = means.shape
        self._means = np.array(means, order="C")
        if factors.ndim == 2:
            self._factors = np.array(factors, order="C").reshape(n_classes, 1, width, 1)
        else:
            padded = np.pad(factors, [(0, 0), (-width % TILE_ROWS, 0), (0, 0)])
            strips = padded.reshape(n_classes, -1, TILE_ROWS, width)
            self._factors = np.array(strips.transpose(0, 1, 3, 2), order="C")
        self._seconds_each = (self._factors[0].size + 4 * width) * COSTS.float64_term / 2

    def _take(
        self, block: Array, members: Array, first_classes: Array, offsets: Array, workers: int
    ) -> Array:
        columns = len(offsets)
        width = block.shape[1]
        out = np.empty((len(block), columns))
        step = rows_per_task(len(members), DOUBLE_PANEL * columns * self._seconds_each, workers)
        # Panels are held together so that a class's factor is fetched once for all of them.
        held = min(step, TUNING.panel_bytes // (8 * width * DOUBLE_PANEL) + 1)
        work = _FormWork(
            rows=as_rows(block),
            members=members,
            first_classes=first_classes,
            means=self._means,
            factors=self._factors,
            offsets=np.array(offsets, np.float64),
            step=step,
            panels=aligned_zeros((workers, 1 + held, width, DOUBLE_PANEL), np.float64),
            overflowed=np.zeros(1, bool),
        )
        _take_forms(ceil_div(len(members), step), workers, work, out)
        if work.overflowed[0]:
            raise too_large(out.dtype)
        return out

    def for_every_class(self, block: Array, offsets: Array, workers: int) -> Array:
        """(rows, C) forms, each plus its class's offset."""
        members = _in_order(len(block))
        first_classes = np.zeros(len(members), np.int64)
        return self._take(block, members, first_classes, offsets, workers)

    def for_own_class(self, block: Array, class_numbers: Array, workers: int) -> Array:
        """Each row's form under its own class."""
        by_class = class_members(class_numbers, len(self._means))
        members = np.concatenate([_in_panels(rows) for rows in by_class if len(rows)])
        own_classes = class_numbers[members[:, 0]].astype(np.int64)
        return self._take(block, members, own_classes, np.zeros(1), workers)[:, 0]
