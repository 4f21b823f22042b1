"""The objective of neighbourhood components analysis (NCA), and its gradient, with no n x n array.

Row i picks row j with a chance P[i, j] that is proportional to its *odds*, exp(-squared distance),
and p[i] is its chance of picking its own class. The objective is the sum of p. Let same[i, j] be 1
for rows of one class, and otherwise 0. With

    W[i, j] = P[i, j] * (same[i, j] - p[i])

the gradient in the mapped row z[i] is 2 * sum over j of (W[i, j] + W[j, i]) * (z[j] - z[i]).

The dot products come from `tiles.py`, which explains panels and strips.

Each pass takes TILE_ROWS rows against all the others at a time. The first finds each row's
normaliser and p. With those, the second can find both W[i, j] and W[j, i] from row i's distances.
So a task writes only to its own rows, and the result does not depend on the threads.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._dense import series
from fastproto._dense.tiles import STRIP_ROWS, pack_panels, product_strip
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._jit.compiling import ArrayField
from fastproto._jit.ir import F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import TILE_ROWS

_LANES = 8
_SECONDS_PER_EXP = 1e-9


class _Work(NamedTuple):
    """Arrays that have a value for each row are padded to the width of a strip."""

    mapped: Array  # (n, k), centred, and followed by TILE_ROWS rows of zeros
    panels: Array  # those rows times 2, packed
    squares: ArrayField  # each row's squared length; inf in the padding, so that nothing picks it
    classes: ArrayField  # float64 class numbers
    negligible: float  # Odds whose logarithm is below this cannot change a sum.
    # The first pass fills the next two.
    log_totals: ArrayField  # the logarithm of each row's sum of odds
    chances: ArrayField  # p
    strips: Array  # scratch (workers, STRIP_ROWS, padded n)


@emitted(types.float64)
def _to_log_odds(e: Emitter, work: _Work, row: Value, strip: Pointer) -> Value:
    """Turn twice a row's dot products into minus its squared distances, and give the greatest."""
    strip.store(row, e.constant(-math.inf, F64))  # A row never picks itself.
    own = work.squares.load(row)
    greatest = Variable(e.constant(-math.inf, F64, _LANES))
    for at in e.loop(0, strip.shape[0], _LANES):
        log_odds = strip.load(at, _LANES) - work.squares.load(at, _LANES) - own
        strip.store(at, log_odds)
        greatest.value = log_odds.max(greatest.value)
    return greatest.value.fold(Value.max)


@emitted(types.UniTuple(types.float64, 2))
def _sum_odds(e: Emitter, work: _Work, row: Value, strip: Pointer, greatest: Value) -> Value:
    """Relative to the greatest: over all the rows, and over those of the row's own class."""
    own_class = work.classes.load(row)
    total, of_class = (Variable(e.constant(0.0, F64, _LANES)) for _ in range(2))
    for at in e.loop(0, strip.shape[0], _LANES):
        relative = strip.load(at, _LANES) - greatest
        with e.when((relative > work.negligible).any()):
            odds = series.exp(relative)
            total.value = total.value + odds
            is_same = work.classes.load(at, _LANES).equals(own_class)
            of_class.value = of_class.value + is_same.choose(odds, 0.0)
    return e.pair(total.value.fold(Value.__add__), of_class.value.fold(Value.__add__))


@emitted(types.float64)
def _to_pulls(e: Emitter, work: _Work, row: Value, strip: Pointer) -> Value:
    """Turn twice a row's dot products into W[i, j] + W[j, i], and give their sum."""
    strip.store(row, e.constant(-math.inf, F64))
    own_square, own_class, own_total, own_chance = (
        each.load(row) for each in (work.squares, work.classes, work.log_totals, work.chances)
    )
    total = Variable(e.constant(0.0, F64, _LANES))
    for at in e.loop(0, strip.shape[0], _LANES):
        log_odds = strip.load(at, _LANES) - work.squares.load(at, _LANES) - own_square
        log_outward = log_odds - own_total
        log_inward = log_odds - work.log_totals.load(at, _LANES)
        strip.store(at, total.value.like(0.0))
        with e.when((log_outward.max(log_inward) > work.negligible).any()):
            is_same = (
                work.classes.load(at, _LANES).equals(own_class).choose(log_outward.like(1.0), 0.0)
            )
            # Rounding can leave a logarithm above 0, by a lot if the rows are very long.
            pulls = series.exp(log_outward.min(0.0)) * (is_same - own_chance)
            pulls += series.exp(log_inward.min(0.0)) * (is_same - work.chances.load(at, _LANES))
            strip.store(at, pulls)
            total.value = total.value + pulls
    return total.value.fold(Value.__add__)


@Kernel
def _find_chances(task: int, worker: int, work: _Work, first_task: int) -> None:
    strip = work.strips[worker]
    top = (first_task + task) * TILE_ROWS
    product_strip(work.mapped[top:], work.panels, strip)
    for row in range(top, min(top + TILE_ROWS, len(work.mapped) - TILE_ROWS)):
        greatest = _to_log_odds(work, row, strip[row - top])
        total, of_class = _sum_odds(work, row, strip[row - top], greatest)
        work.log_totals[row] = greatest + math.log(total)
        work.chances[row] = of_class / total


@Kernel
def _find_gradient(
    task: int, worker: int, work: _Work, first_task: int, columns: Array, sums: Array, out: Array
) -> None:
    """`columns` are the mapped rows' columns, packed. `out` is padded as they are."""
    strip = work.strips[worker]
    top = (first_task + task) * TILE_ROWS
    product_strip(work.mapped[top:], work.panels, strip)
    for row in range(top, min(top + TILE_ROWS, len(work.mapped) - TILE_ROWS)):
        sums[row] = _to_pulls(work, row, strip[row - top])
    product_strip(strip, columns, out[top:])


def objective_and_gradient(mapped: Array, class_numbers: Array, run: Run) -> tuple[float, Array]:
    """For at least two float64 rows. The gradient has their shape."""
    count, width = mapped.shape
    mapped = mapped - np.median(mapped, axis=0)  # An offset would cancel in the dot products.
    panels = pack_panels(2 * mapped)
    n_padded = round_up(len(panels) * panels.shape[2], _LANES)

    def padded(values: Array, fill: float) -> Array:
        return np.append(values, np.full(n_padded - count, fill))

    with np.errstate(over="ignore"):
        if not (squares := np.square(mapped).sum(axis=1)).max() < 1e300:
            raise ValueError("The squared distances are too large for float64. Rescale the data.")
    work = _Work(
        mapped=np.pad(mapped, [(0, TILE_ROWS), (0, 0)]),
        panels=panels,
        squares=padded(squares, np.inf),
        classes=padded(class_numbers, -1.0),
        negligible=series.LOG_ROUNDING - math.log(count),
        log_totals=np.zeros(n_padded),
        chances=np.zeros(n_padded),
        strips=np.zeros((run.workers, STRIP_ROWS, n_padded)),
    )
    columns = pack_panels(np.pad(mapped, [(0, n_padded - count), (0, 0)]).T)
    sums = np.empty(count)
    pulled = np.empty((count + TILE_ROWS, len(columns) * columns.shape[2]))
    seconds_per_task = TILE_ROWS * count * 2 * (width * COSTS.float64_term + _SECONDS_PER_EXP)
    step = max(1, int(TUNING.step_seconds / seconds_per_task)) * run.workers
    for kernel, rest in (_find_chances, ()), (_find_gradient, (columns, sums, pulled)):
        with run.stage(0.5):
            for tasks in run.spans(ceil_div(count, TILE_ROWS), step):
                kernel(tasks.stop - tasks.start, run.workers, work, tasks.start, *rest)
    return math.fsum(work.chances), 2 * (pulled[:count, :width] - sums[:, None] * mapped)
