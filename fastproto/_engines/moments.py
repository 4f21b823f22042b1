"""Per-class weights, means and scatter in one pass, mergeable between chunks.

Rows are measured from an anchor, the first row of their class, and scatter from each chunk's own
mean. So a large offset cancels before anything is squared, and a constant feature gives exactly 0.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._engines.table import LARGEST_VALUE, Table
from fastproto._jit.memory import Array, aligned_zeros, refuse_oversized, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run, ceil_div, round_up
from fastproto._jit.target import DOUBLE_PANEL, TILE_ROWS
from fastproto._jit.tuning import TUNING
from fastproto._kernels.dense import add_gram_tile
from fastproto._kernels.rows import (
    Rows,
    add_centred_row,
    as_rows,
    centre_row,
    copy_row,
    prefetch_row,
)

MEANS, DIAGONAL, FULL = range(3)
_GRAM_DEPTH = 64  # Rows that stay in cache while every tile of the scatter takes them.


class Moments(NamedTuple):
    weights: Any  # (C,)
    anchors: Any  # (C, d)
    totals: Any  # (C, d): the weighted sum of row - anchor
    scatter: Any  # (C, 0), (C, d) or (C, d, d): the weighted sum of squares about the mean

    @property
    def sums(self) -> Array:
        return self.anchors * self.weights[:, None] + self.totals

    @property
    def means(self) -> Array:
        """Correctly rounded for integer data, so that ties there stay ties."""
        return np.where(self.totals == 0, self.anchors, self.sums / _divisor(self.weights, 2))

    @property
    def shifts(self) -> Array:
        """mean - anchor, without the rounding of the mean."""
        return self.totals / _divisor(self.weights, 2)

    @property
    def covariances(self) -> Array:
        return self.scatter / _divisor(self.weights, self.scatter.ndim)

    @property
    def overall_variances(self) -> Array:
        """(d,), of all classes together. A feature that never varies gets exactly 0."""
        shares = (self.weights / self.weights.sum())[:, None]
        offsets = (self.anchors - self.anchors[shares.argmax()] + self.shifts) * (shares > 0)
        gaps = (offsets - (shares * offsets).sum(axis=0)) * (shares > 0)
        within = self.covariances if self.scatter.ndim == 2 else self.covariances.diagonal(0, 1, 2)
        with np.errstate(over="ignore"):
            variances = (shares * (within + gaps**2)).sum(axis=0)
        if not np.isfinite(variances).all() or (variances[offsets.any(axis=0)] < 1e-290).any():
            raise ValueError("A feature's variance is outside float64's range. Rescale the data.")
        return variances

    def placed(self, positions: Array, classes: int) -> Moments:
        """These classes at the given positions among `classes`, the others empty."""
        fields = [np.zeros((classes, *field.shape[1:])) for field in self]
        for wide, field in zip(fields, self, strict=True):
            wide[positions] = field
        return Moments(*fields)

    def merged(self, other: Moments) -> Moments:
        weights = self.weights + other.weights
        anchors = np.where(self.weights[:, None] > 0, self.anchors, other.anchors)
        apart = other.anchors - anchors
        totals = self.totals + (other.totals + other.weights[:, None] * apart)
        share = self.weights * (other.weights / _divisor(weights, 1))
        with np.errstate(over="ignore", invalid="ignore"):
            gap = (apart + (other.shifts - self.shifts)) * np.sqrt(share)[:, None]
            scatter = self.scatter + other.scatter
            if scatter.size:
                scatter += gap**2 if scatter.ndim == 2 else gap[:, :, None] * gap[:, None, :]
        return _finite(Moments(weights, anchors, totals, scatter))


def _divisor(weights: Array, dimensions: int) -> Array:
    return np.where(weights > 0, weights, 1.0).reshape(-1, *[1] * (dimensions - 1))


def _finite(moments: Moments) -> Moments:
    if not all(np.isfinite(field).all() for field in moments):
        raise ValueError("The data's sums or squares are too large for float64. Rescale the data.")
    return moments


class _Runs(NamedTuple):
    """A block's rows, grouped by class. Run r has the extra centred row `starts[r + 1] + r`."""

    order: Any
    starts: Any
    classes: Any
    weights: Any


@Kernel
def _absorb(
    task: int,
    worker: int,
    rows: Rows,
    runs: _Runs,
    moments: Moments,
    detail: int,
    shifts: Array,
    centred: Array,
) -> None:
    label, start, stop = runs.classes[task], runs.starts[task], runs.starts[task + 1]
    anchor, total, shift = moments.anchors[label], moments.totals[label], shifts[worker]
    before, added = moments.weights[label], 0.0
    if before == 0.0:
        copy_row(rows, runs.order[start], anchor)
    for column in range(rows.width):
        shift[column] = 0.0
    for at in range(start, stop):
        prefetch_row(rows, runs.order[min(at + 6, stop - 1)])
        added += runs.weights[runs.order[at]]
        add_centred_row(rows, runs.order[at], anchor, runs.weights[runs.order[at]], shift)
    moments.weights[label] = before + added
    # Merging with the earlier rows adds one more outer product, that of the gap between means.
    gap = centred[stop + task if detail else 0]
    factor = math.sqrt(before / (before + added) * added)
    for column in range(rows.width):
        earlier = total[column] / before if before else 0.0
        total[column] += shift[column]
        shift[column] /= added
        if detail:
            gap[column] = factor * (shift[column] - earlier)
    if detail == MEANS:
        return
    for at in range(start, stop):
        row, factor = centred[at + task], math.sqrt(runs.weights[runs.order[at]])
        centre_row(rows, runs.order[at], anchor, row)
        for column in range(rows.width):
            row[column] = factor * (row[column] - shift[column])
    if detail == DIAGONAL:
        squares = moments.scatter[label, 0]
        for at in range(start + task, stop + task + 1):
            row = centred[at]
            for column in range(rows.width):
                squares[column] += row[column] * row[column]


@Kernel
def _add_grams(
    task: int, worker: int, runs: _Runs, centred: Array, width: int, shares: int, scatter: Array
) -> None:
    run, share = divmod(task, shares)
    stop = runs.starts[run + 1] + run + 1
    for first in range(runs.starts[run] + run, stop, _GRAM_DEPTH):
        rows = centred[first : min(first + _GRAM_DEPTH, stop)]
        for top in range(share * TILE_ROWS, width, shares * TILE_ROWS):
            for left in range(0, min(top + TILE_ROWS, width), DOUBLE_PANEL):
                add_gram_tile(rows, top, left, scatter[runs.classes[run]])


def _runs(codes: Array, weights: Array | None) -> _Runs:
    order = np.argsort(codes, kind="stable")
    if weights is not None:
        order = order[weights[order] > 0]
        codes = codes[order]
    counts = np.bincount(codes)
    classes = np.flatnonzero(counts)
    starts = np.concatenate(([0], np.cumsum(counts[classes])))
    return _Runs(order, starts, classes, np.ones(len(order)) if weights is None else weights.copy())


def measure(
    table: Table,
    run: Run,
    detail: int,
    codes: Array | None = None,
    classes: int = 1,
    weights: Array | None = None,
) -> Moments:
    """The moments of each class, where `codes` gives each row's; else of all the rows."""
    width = table.width
    padded = round_up(width, math.lcm(TILE_ROWS, DOUBLE_PANEL)) if detail == FULL else width
    shape = (classes, (0, 1, padded)[detail], padded)
    refuse_oversized(shape, 24, 'Use fewer features or covariance="diagonal".')
    anchors, totals = np.zeros((2, classes, width))
    state = Moments(np.zeros(classes), anchors, totals, aligned_zeros(shape, "f8"))
    most = min(len(table), max(_GRAM_DEPTH, TUNING.stream_bytes // (8 * padded)))
    centred = aligned_zeros((most + min(most, classes) if detail else 1, padded), np.float64)
    shifts = scratch(run.workers, width)
    # A row that counts leaves any bad value in its class's anchor or total.
    for span, block in (table.unchecked() if weights is None else table).blocks(run, most):
        labels = np.zeros(len(block), np.uint8) if codes is None else codes[span]
        runs = _runs(labels, None if weights is None else weights[span])
        count, workers = len(runs.classes), run.workers if block.size > 2**15 else 1
        _absorb(count, workers, as_rows(block), runs, state, detail, shifts, centred)
        if detail == FULL and count:
            shares = min(ceil_div(width, TILE_ROWS), ceil_div(4 * workers, count))
            _add_grams(count * shares, workers, runs, centred, width, shares, state.scatter)
    if not (np.abs([anchors, totals]) <= LARGEST_VALUE / 2).all():
        table.check(run)
    if detail != FULL:
        return _finite(state._replace(scatter=state.scatter.reshape(classes, detail * width)))
    lower = state.scatter[:, :width, :width]
    symmetric = np.where(np.tri(width, dtype=bool), lower, lower.transpose(0, 2, 1))
    return _finite(state._replace(scatter=np.ascontiguousarray(symmetric)))
