"""Squared distances from rows to class means, each class under its own covariance."""

import math

import numpy as np

from fastproto._engines.matrix import SECONDS_PER_TERM, refuse_overflow
from fastproto._engines.rules import class_members
from fastproto._engines.table import row_tasks
from fastproto._jit.memory import Array, aligned_zeros, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import DOUBLE_PANEL, TILE_ROWS
from fastproto._jit.tuning import TUNING, rows_per_task
from fastproto._kernels.forms import diagonal_form, transpose_rows, triangular_form
from fastproto._kernels.rows import Rows, as_rows, centre_row


@Kernel
def _forms(
    task: int,
    worker: int,
    rows: Rows,
    order: Array,
    first_classes: Array,
    means: Array,
    factors: Array,
    step: int,
    all_panels: Array,
    out: Array,
) -> None:
    panels = all_panels[worker, 1:]
    forms = all_panels[worker, 0]
    stop = min((task + 1) * step, len(order))
    for top in range(task * step, stop, len(panels)):
        count = min(len(panels), stop - top)
        for at in range(count):
            transpose_rows(rows, order[top + at], panels[at])
        for column in range(out.shape[1]):
            for at in range(count):
                label = first_classes[top + at] + column
                if factors.shape[3] == 1:
                    diagonal_form(panels[at], means[label], factors[label], forms)
                else:
                    triangular_form(panels[at], means[label], factors[label], forms)
                for lane in range(DOUBLE_PANEL):
                    form = forms[0, lane]
                    out[order[top + at, lane], column] = form if form < math.inf else math.inf


def _filled(indices: Array) -> Array:
    """As whole panels, the last one filled up with repeats."""
    size = ceil_div(len(indices), DOUBLE_PANEL) * DOUBLE_PANEL
    return indices.take(np.arange(size), mode="clip").reshape(-1, DOUBLE_PANEL)


class QuadraticForms:
    """|F_c (x - m_c)|^2, for lower-triangular factors (C, d, d) or diagonal ones (C, d)."""

    def __init__(self, means: Array, factors: Array) -> None:
        (classes, width), self._means = means.shape, np.array(means, order="C")
        if factors.ndim == 2:
            self._factors = np.array(factors, order="C").reshape(classes, 1, width, 1)
        else:
            padded = np.pad(factors, [(0, 0), (-width % TILE_ROWS, 0), (0, 0)])
            strips = padded.reshape(classes, -1, TILE_ROWS, width)
            self._factors = np.array(strips.transpose(0, 1, 3, 2), order="C")
        self.seconds_each = (self._factors[0].size + 4 * width) * SECONDS_PER_TERM / 2

    def _fill(self, block: Array, order: Array, firsts: Array, columns: int, workers: int) -> Array:
        out, width = np.empty((len(block), columns)), block.shape[1]
        step = rows_per_task(len(order), DOUBLE_PANEL * columns * self.seconds_each, workers)
        # Panels are held together so that a class's factor is fetched once for all of them.
        held = min(step, TUNING.panel_bytes // (8 * width * DOUBLE_PANEL) + 1)
        panels = aligned_zeros((workers, held + 1, width, DOUBLE_PANEL), np.float64)
        arguments = as_rows(block), order, firsts, self._means, self._factors, step, panels, out
        _forms(ceil_div(len(order), step), workers, *arguments)
        refuse_overflow(out)
        return out

    def __call__(self, block: Array, workers: int) -> Array:
        """(rows, C)."""
        order = _filled(np.arange(len(block)))
        return self._fill(block, order, np.zeros(len(order), np.int64), len(self._means), workers)

    def own(self, block: Array, codes: Array, workers: int) -> Array:
        """(rows,): each row's form for its own class alone."""
        members = class_members(codes, len(self._means))
        order = np.concatenate([_filled(rows) for rows in members if len(rows)])
        return self._fill(block, order, codes[order[:, 0]].astype(np.int64), 1, workers)[:, 0]


@Kernel
def _downdate(
    task: int,
    worker: int,
    rows: Rows,
    codes: Array,
    means: Array,
    factors: Array,
    drops: Array,
    step: int,
    spare: Array,
    out: Array,
) -> None:
    difference = spare[worker]
    for row in range(task * step, min((task + 1) * step, len(codes))):
        label = codes[row]
        centre_row(rows, row, means[label], difference)
        total, logarithm, product, least = 0.0, 0.0, 1.0, 1.0
        for column in range(rows.width):
            form = (difference[column] * factors[label, column]) ** 2
            left = max(1.0 - drops[label] * form, 1e-20)
            total, product, least = total + form / left, product * left, min(least, left)
            if product < 1e-250:
                logarithm, product = logarithm + math.log(product), 1.0
        out[0, row], out[1, row], out[2, row] = total, logarithm + math.log(product), least


def diagonal_downdate(
    block: Array, codes: Array, means: Array, factors: Array, drops: Array, workers: int
) -> Array:
    """With h_j a row's form in feature j and t_j = 1 - drop h_j: sum h/t, sum log t and min t."""
    out, (tasks, step) = np.empty((3, len(block))), row_tasks(block, workers, passes=4)
    arguments = as_rows(block), codes.astype(np.int64), means, factors, drops, step
    _downdate(tasks, workers, *arguments, scratch(workers, block.shape[1]), out)
    return out
