"""Rows' coordinates along a sample's strongest directions, with the length of the rest as one more.

That last coordinate is the *tail*. The distance between two such vectors is at most that between
the rows. With one tail negated it is at least that. Both hold for any matrix of norm at most 1, so
a poor fit only costs time.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows
from fastproto._dense.norms import Norm
from fastproto._jit.blas import one_blas_thread
from fastproto._jit.costs import COSTS
from fastproto._jit.ir import F32, Emitter, Pointer, Variable, emitted
from fastproto._jit.memory import Array, aligned_zeros, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES, TILE_ROWS
from fastproto._jit.tuning import rows_per_task
from fastproto._search.engines.projection.basis import Basis
from fastproto._search.engines.projection.directions import Directions, multiply_rows
from fastproto._search.quantize.quantizer import Quantizer, float_code

_LEADING_COORDINATES = 8
_FLATTENING_ROUNDS = 3


class Projected(NamedTuple):
    vectors: Any  # float32 (rows, rank + 1)
    errors: Any  # For each, a bound on its error. `Projector` gives it in units of distance.
    leading: Any  # The strongest few coordinates with the rotation undone, for `Partition`.


class _ProjectWork(NamedTuple):
    quantizer: Quantizer
    rows: Rows
    directions: Directions
    unmixing: Any  # from a vector to its leading coordinates
    tail_sign: Any  # 0 leaves the tail out.
    step: Any  # the rows in a task
    words: Any  # scratch (workers, rows, 1 + d): float32 codes, as int32
    floats: Any  # the same memory, as float32
    lengths: Any  # scratch (workers, rows)
    pairs: Any  # scratch (workers, rows, words of a panel)
    products: Any  # scratch (workers, rows, padded rank)


@emitted()
def _multiply_row(e: Emitter, row: Pointer, matrix: Pointer, out: Pointer) -> None:
    """For a matrix of one column of zeros, and then _LEADING_COORDINATES more."""
    totals = [Variable(e.constant(0.0, F32, _LEADING_COORDINATES)) for _ in range(4)]
    for start, count in e.spans(row.shape[0], (len(totals), 1)):
        for offset, total in enumerate(totals[:count]):
            cells = matrix.row(start + offset).load(1, _LEADING_COORDINATES)
            total.value = total.value.plus_product(cells, row.load(start + offset))
    out.store(0, e.constant(0.0, F32))
    out.store(1, (totals[0].value + totals[1].value) + (totals[2].value + totals[3].value))


@Kernel
def _project(task: int, worker: int, work: _ProjectWork, results: Projected) -> None:
    out, errors, leading = results
    products, rank, rounding = work.products[worker], out.shape[1] - 1, work.directions.rounding
    lengths = work.lengths[worker]
    stop = min((task + 1) * work.step, len(out))
    for top in range(task * work.step, stop, TILE_ROWS):
        for row in range(top, min(top + TILE_ROWS, stop)):
            words = work.words[worker, row - top]
            lengths[row - top] = float_code(work.quantizer, work.rows, row, False, words)
        multiply_rows(work.directions, work.floats[worker], lengths, work.pairs[worker], products)
        for row in range(top, min(top + TILE_ROWS, stop)):
            length = lengths[row - top]
            has_code, prefix_square = length < math.inf, 0.0
            for column in range(rank):
                out[row, column] = products[row - top, column] if has_code else 0.0
                prefix_square += np.float64(out[row, column]) ** 2
            tail = math.sqrt(max(0.0, length * length - prefix_square)) if has_code else 0.0
            out[row, rank] = work.tail_sign * tail
            _multiply_row(out[row], work.unmixing, leading[row])
            errors[row] = rounding * length + 2.0**-50
            if work.tail_sign:
                square_error = 3.0 * rounding * length * length
                is_long = tail * tail > square_error
                errors[row] += square_error / tail if is_long else math.sqrt(square_error)


@functools.cache
def _mixing_rotation(rank: int, prefix_width: int) -> Array:
    """A rotation that evens out the coordinates' ranges, which suits integer codes.

    The strongest `prefix_width` coordinates are mixed only with each other.
    """
    random, rotation = np.random.default_rng(0), np.zeros((rank, rank))
    for first, stop in (0, prefix_width), (prefix_width, rank):
        block = random.normal(size=(stop - first, stop - first))
        for _ in range(_FLATTENING_ROUNDS):
            # The nearest rotation to entries that are all one size.
            left, _, right = np.linalg.svd(np.sign(block))
            block = left @ right
        rotation[first:stop, first:stop] = block
    return rotation


class Projector:
    """Without a tail there is no upper bound on a distance. But a tiny tail is mostly error."""

    def __init__(
        self, norm: Norm, basis: Basis, has_tail: bool, prefix_width: int, in_integers: bool
    ) -> None:
        rank = len(basis.directions)
        self.width, self._scale, self._has_tail = rank + 1, basis.scale, has_tail
        with one_blas_thread():
            mixing = _mixing_rotation(rank, prefix_width)
            self._directions = Directions.of(mixing @ basis.directions, in_integers)
        self._unmixing = np.zeros((rank + 1, 1 + _LEADING_COORDINATES), np.float32)
        self._unmixing[:rank, 1 : 1 + rank] = mixing[:, :_LEADING_COORDINATES]
        self._quantizer = basis.quantizer(norm)

    def __call__(self, rows: Array, workers: int, tail_sign: float = 1.0) -> Projected:
        (count, width), (n_panels, steps, lanes) = rows.shape, self._directions.panels.shape
        out, errors = np.empty((count, self.width), np.float32), np.empty(count)
        leading = np.empty((count, self._unmixing.shape[1]), np.float32)
        seconds = self._directions.panels.size * COSTS.tile_step / LANES
        words = aligned_zeros((workers, 2 * TILE_ROWS, 1 + width), np.int32)
        work = _ProjectWork(
            quantizer=self._quantizer,
            rows=as_rows(rows),
            directions=self._directions,
            unmixing=self._unmixing,
            tail_sign=tail_sign * self._has_tail,
            step=rows_per_task(count, seconds, workers, TILE_ROWS),
            words=words,
            floats=words.view(np.float32),
            lengths=scratch(workers, TILE_ROWS),
            pairs=aligned_zeros((workers, 2 * TILE_ROWS, steps), np.int32),
            products=aligned_zeros((workers, 2 * TILE_ROWS, n_panels * lanes), np.float32),
        )
        _project(ceil_div(count, work.step), workers, work, Projected(out, errors, leading))
        return Projected(out, errors / self._scale, leading.view(np.int32))
