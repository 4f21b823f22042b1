"""The float32 kernels that train a matrix for each class, on one batch of rows.

`matrices` is (n, d, rank): each is stored transposed, so that `row @ matrix` maps a row. The rank
is padded with zero columns to a multiple of COLUMNS. Every sum is taken in order, in one lane of
one task, so no result depends on the number of threads.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from fastproto._dense.tiles import multiply_add, tile_sums
from fastproto._jit import COSTS, TUNING, Array
from fastproto._jit.compiling import ArrayField
from fastproto._jit.ir import F32, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.target import TILE_ROWS

COLUMNS = 16  # The width of a tile, on every processor. A wider one would pad small ranks more.
FIRST_DECAY, SECOND_DECAY = 0.9, 0.99  # of Adam's two running means
_ROWS_PER_TASK = 48
_TERMS_PER_ADAM_CELL = 30  # A cell's step takes about as long as so many terms of a product.


def _threads_for(n_terms: int, workers: int) -> int:
    return workers if n_terms * COSTS.float64_term > 4 * TUNING.task_seconds else 1


def _tile(
    e: Emitter,
    left: Callable[[Value, Value], Value],
    right: Pointer,
    top: Value,
    stop: Value,
    column: Value | int,
    step: Callable[[Value, Value, Value, Value], Value] = multiply_add,
) -> list[tuple[Value, Value]]:
    """Emit a tile, and give (row number, its sums) for each row from `top` on.

    A tile that overhangs `stop` repeats its last row, so that no array needs more rows.
    """
    numbers = [(top + row).min(stop - 1) for row in range(TILE_ROWS)]
    sums = tile_sums(
        e,
        right.shape[0],
        lambda row, k: left(numbers[row], k),
        lambda k: right.row(k) + column,
        step,
        F32,
        COLUMNS,
    )
    return [(number, total) for number, (total,) in zip(numbers, sums, strict=True)]


def _emit_product(
    e: Emitter,
    left: Callable[[Value, Value], Value],
    right: Pointer,
    start: Value | int,
    stop: Value,
    out: Pointer,
) -> None:
    """out[i] = the sum over k of left(i, k) * right[k], for i in range(start, stop)."""
    for top in e.loop(start, stop, TILE_ROWS):
        for column in e.loop(0, right.shape[1], COLUMNS):
            for number, total in _tile(e, left, right, top, stop, column):
                out.row(number).store(column, total)


@emitted(inline=False)
def _product(e: Emitter, left: Pointer, right: Pointer, out: Pointer) -> None:
    """out = left @ right."""
    _emit_product(e, lambda i, k: left.row(i).load(k), right, 0, left.shape[0], out)


@emitted(inline=False)
def _transposed_product(
    e: Emitter, left: Pointer, right: Pointer, start: Value, stop: Value, out: Pointer
) -> None:
    """out[start:stop] = (left.T @ right)[start:stop]."""
    _emit_product(e, lambda i, k: left.row(k).load(i), right, start, stop, out)


@Kernel
def _map_by_matrix(
    task: int, worker: int, rows: Array, numbers: Array, matrices: Array, out: Array
) -> None:
    first = task * _ROWS_PER_TASK
    last = min(first + _ROWS_PER_TASK, len(rows)) - 1
    for at in range(first, last + 1):
        if at == last or numbers[at + 1] != numbers[at]:
            _product(rows[first : at + 1], matrices[numbers[at]], out[first : at + 1])
            first = at + 1


def map_by_matrix(rows: Array, numbers: Array, matrices: Array, workers: int) -> Array:
    """`rows[i] @ matrices[numbers[i]]`. It is quickest if equal numbers are together."""
    out = np.empty((len(rows), matrices.shape[2]), np.float32)
    workers = _threads_for(rows.size * matrices.shape[2], workers)
    _map_by_matrix(ceil_div(len(rows), _ROWS_PER_TASK), workers, rows, numbers, matrices, out)
    return out


@Kernel
def _sum_outer_products(
    task: int, worker: int, left: Array, right: Array, starts: Array, step: int, out: Array
) -> None:
    blocks = (out.shape[1] + step - 1) // step
    number = task // blocks
    first, stop = starts[number], starts[number + 1]
    rows = task_rows(task % blocks, step, out.shape[1])
    _transposed_product(left[first:stop], right[first:stop], rows.start, rows.stop, out[number])


def sum_outer_products(left: Array, right: Array, starts: Array, workers: int) -> Array:
    """`left[a:b].T @ right[a:b]`, for each two consecutive entries of `starts`."""
    out = np.empty((len(starts) - 1, left.shape[1], right.shape[1]), np.float32)
    workers = _threads_for(left.size * right.shape[1] + out.size, workers)
    step = 3 * TILE_ROWS
    n_tasks = len(out) * ceil_div(left.shape[1], step)
    _sum_outer_products(n_tasks, workers, left, right, starts, step, out)
    return out


class MappedPrototypes(NamedTuple):
    """Prototypes in order of class, each of them mapped by its own matrix."""

    rows: ArrayField  # float32 (prototypes, rank)
    class_numbers: ArrayField
    starts: ArrayField  # (n + 1,): where each matrix's prototypes start


class _Panel(NamedTuple):
    """COLUMNS rows of a batch, which lie across the vector lanes, and their results so far."""

    mapped: ArrayField  # float32 (rank, COLUMNS)
    class_numbers: ArrayField  # (COLUMNS,)
    squares: ArrayField  # float32 (2, COLUMNS): to the nearest of their own class, and of any other
    indices: ArrayField  # int32 (2, COLUMNS): of those prototypes


def _add_squared_gap(total: Value, left: Value, right: Value, feature: Value) -> Value:
    return total.plus_product(gap := left - right, gap)


@emitted(inline=False)
def _keep_nearest(
    e: Emitter, panel: _Panel, prototypes: MappedPrototypes, start: Value, stop: Value
) -> None:
    def cell(number: Value, k: Value) -> Value:
        return prototypes.rows.row(number).load(k)

    for top in e.loop(start, stop, TILE_ROWS):
        sums = _tile(e, cell, panel.mapped, top, stop, 0, _add_squared_gap)
        classes = panel.class_numbers.load(0, COLUMNS)
        for number, squares in sums:
            is_own = classes.equals(prototypes.class_numbers.load(number).to(I32))
            for side, is_on_side in enumerate((is_own, ~is_own)):
                best, indices = panel.squares.row(side), panel.indices.row(side)
                is_better = is_on_side & (squares < best.load(0, COLUMNS))
                best.store(0, is_better.choose(squares, best.load(0, COLUMNS)))
                index = number.to(I32).splat(COLUMNS)
                indices.store(0, is_better.choose(index, indices.load(0, COLUMNS)))


@Kernel
def _find_nearest(
    task: int,
    worker: int,
    rows: Array,
    matrices: Array,
    prototypes: MappedPrototypes,
    panels: _Panel,
) -> None:
    mapped = panels.mapped[worker]
    panel = _Panel(mapped, panels.class_numbers[task], panels.squares[task], panels.indices[task])
    for number in range(len(matrices)):
        _transposed_product(matrices[number], rows[task], 0, len(mapped), mapped)
        _keep_nearest(panel, prototypes, prototypes.starts[number], prototypes.starts[number + 1])


def nearest_mapped(
    rows: Array, class_numbers: Array, matrices: Array, prototypes: MappedPrototypes, workers: int
) -> tuple[Array, Array]:
    """(2, m) distances and indices: each row's nearest prototype in its class, and in any other.

    A training step needs no exact answer, so this takes float32 distances and verifies nothing.
    Where there is no such prototype, the distance is infinite.
    """
    count, width = rows.shape
    n_panels = ceil_div(count, COLUMNS)
    padded = np.resize(rows, (n_panels, COLUMNS, width))
    rank = matrices.shape[2]
    workers = _threads_for(count * (matrices.size + prototypes.rows.size), workers)
    panels = _Panel(
        mapped=np.empty((workers, rank, COLUMNS), np.float32),
        class_numbers=np.resize(class_numbers.astype(np.int32), (n_panels, COLUMNS)),
        squares=np.full((n_panels, 2, COLUMNS), np.inf, np.float32),
        indices=np.zeros((n_panels, 2, COLUMNS), np.int32),
    )
    _find_nearest(n_panels, workers, padded.transpose(0, 2, 1).copy(), matrices, prototypes, panels)
    squares, indices = (each.transpose(1, 0, 2).reshape(2, -1)[:, :count] for each in panels[2:])
    return np.sqrt(squares, dtype=np.float64), indices.astype(np.int64)


class AdamState(NamedTuple):
    """Running means of the matrices' gradient, and of its square."""

    first: ArrayField
    second: ArrayField


class AdamStep(NamedTuple):
    rate: float  # with Adam's correction for the running means' start at zero
    shrinkage: float
    start_share: float  # Each matrix shrinks to a mix of the start and the mean of them all.


@emitted()
def _adam_row(
    e: Emitter,
    row: Value,
    matrices: Pointer,
    start: Pointer,
    gradient: Pointer,
    state: AdamState,
    step: AdamStep,
) -> None:
    rate, shrinkage, start_share = (cast(Value, each).to(F32) for each in step)
    count = matrices.shape[0]
    for at in e.loop(0, matrices.shape[2], COLUMNS):
        total = Variable(e.constant(0.0, F32, COLUMNS))
        for number in e.loop(0, count):
            total.value = total.value + matrices.row(number).row(row).load(at, COLUMNS)
        mean = total.value / count.to(F32)
        anchor = mean + (start.row(row).load(at, COLUMNS) - mean) * start_share
        for number in e.loop(0, count):
            cells, slopes, firsts, seconds = (
                each.row(number).row(row) + at for each in (matrices, gradient, *state)
            )
            slope = slopes.load(0, COLUMNS) + (cells.load(0, COLUMNS) - anchor) * shrinkage
            first = firsts.load(0, COLUMNS) * FIRST_DECAY + slope * (1 - FIRST_DECAY)
            second = seconds.load(0, COLUMNS) * SECOND_DECAY + slope * slope * (1 - SECOND_DECAY)
            firsts.store(0, first)
            seconds.store(0, second)
            cells.store(0, cells.load(0, COLUMNS) - first / (second.sqrt() + 1e-12) * rate)


@Kernel
def _step_matrices(
    row: int,
    worker: int,
    matrices: Array,
    start: Array,
    gradient: Array,
    state: AdamState,
    step: AdamStep,
) -> None:
    _adam_row(row, matrices, start, gradient, state, step)


def step_matrices(
    matrices: Array, start: Array, gradient: Array, state: AdamState, step: AdamStep, workers: int
) -> None:
    """One of Adam's steps, in place. `start` is the one matrix that they all began as."""
    workers = _threads_for(_TERMS_PER_ADAM_CELL * matrices.size, workers)
    _step_matrices(len(start), workers, matrices, start, gradient, state, step)
