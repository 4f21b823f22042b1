"""Rows' coordinates along a sample's strongest directions, with the length of the rest as one more.

That last coordinate is the *tail*. The distance between two such vectors is at most that between
the rows. With one tail negated it is at least that. Both hold for any matrix of norm at most 1, so
a poor fit only costs time.

Where the processor has 16-bit dot products, both sides are rounded to 16 bits, which nearly halves
the time. A rounded matrix is as valid as any other, and rounding a row costs about as much accuracy
as a float32 sum does.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows
from fastproto._dense.norms import Norm
from fastproto._dense.tiles import emit_strip, multiply_add, pack_panels
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import ArrayField, FloatField
from fastproto._jit.ir import F32, F64, I16, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import aligned_zeros, scratch
from fastproto._jit.numpy_state import one_blas_thread
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES, TILE_ROWS
from fastproto._jit.tuning import rows_per_task
from fastproto._search.engines.projection.basis import Basis
from fastproto._search.quantize.dots import add_int16_dots
from fastproto._search.quantize.quantizer import Quantizer, float_code

_CODE_LENGTH = 32_000.0  # of each direction and each row, so that their product fits 31 bits
_SHORTEST_ROW = 2.0**-60  # A shorter one is scaled as this is, so that its factor stays finite.
_ROUNDER = 1.5 * 2.0**23  # Added to a float32, it leaves the nearest integer in the low bits.


def _norm_bound(matrix: Array) -> float:
    """Gershgorin's, with room to round the matrix to float32."""
    return math.sqrt(max(1.0, np.abs(matrix @ matrix.T).sum(axis=1).max())) * (1 + 1e-5)


class Directions(NamedTuple):
    """`unit * panels` is a matrix of norm at most 1."""

    panels: ArrayField  # float32, or int32 with two 16-bit cells in each word
    unit: FloatField
    rounding: FloatField  # The error of a row's product, over the row's length.

    @classmethod
    def of(cls, matrix: Array, in_integers: bool) -> "Directions":
        rank, width = matrix.shape
        # A column of zeros meets the first word of each float32 code, which is its bias.
        matrix = np.pad(matrix / _norm_bound(matrix), [(0, 0), (1, 0)])
        if not in_integers:
            rounding = math.expm1((width + 8) * 2.0**-24) * math.sqrt(rank)
            return cls(pack_panels(matrix, np.float32), 1.0, rounding)
        whole = np.pad(np.rint(matrix * _CODE_LENGTH), [(0, 0), (0, (1 + width) % 2)])
        panels = pack_panels(whole.astype(np.int16, order="C").view(np.int32), np.int32)
        rounding = 0.501 * math.sqrt(width) / _CODE_LENGTH + 2.0**-20
        return cls(panels, 1 / _norm_bound(whole), rounding)


def _add_dots(total: Value, left: Value, right: Value, word: Value) -> Value:
    return add_int16_dots(total, left, right)


@emitted(inline=False)
def multiply_rows(
    e: Emitter,
    directions: Directions,
    codes: Pointer,
    lengths: Pointer,
    pairs: Pointer,
    out: Pointer,
) -> None:
    """Project TILE_ROWS float32 codes of these lengths. `pairs` is 16-bit scratch."""
    if directions.panels.element == F32:
        emit_strip(e, codes, directions.panels, multiply_add, out)
        return

    def factor_of(row: Value) -> Value:
        return (e.constant(_CODE_LENGTH, F64) / lengths.load(row).max(_SHORTEST_ROW)).to(F32)

    for row in e.loop(0, TILE_ROWS):
        factor = factor_of(row)
        cells = pairs.row(row).view(I16)
        for at, lanes in e.spans(codes.shape[1], (LANES, 1)):
            rounded = codes.row(row).load(at, lanes) * factor + _ROUNDER
            cells.store(at, rounded.view(I32).to(I16))
    emit_strip(e, pairs, directions.panels, _add_dots, out)
    for row in e.loop(0, TILE_ROWS):
        factor = (directions.unit / factor_of(row).to(F64)).to(F32)
        sums = out.row(row)
        for at in e.loop(0, out.shape[1], LANES):
            sums.store(at, sums.load(at, LANES).view(I32).to(F32) * factor)


_LEADING_COORDINATES = 8
_FLATTENING_ROUNDS = 3


class Projected(NamedTuple):
    vectors: Array  # float32 (rows, rank + 1)
    errors: Array  # For each, a bound on its error. `Projector` gives it in units of distance.
    leading: Array  # The strongest few coordinates with the rotation undone, for `Partition`.


class _ProjectWork(NamedTuple):
    quantizer: Quantizer
    rows: Rows
    directions: Directions
    unmixing: Array  # from a vector to its leading coordinates
    tail_sign: float  # 0 leaves the tail out.
    step: int  # the rows in a task
    words: Array  # scratch (workers, rows, 1 + d): float32 codes, as int32
    floats: Array  # the same memory, as float32
    lengths: Array  # scratch (workers, rows)
    pairs: Array  # scratch (workers, rows, words of a panel)
    products: Array  # scratch (workers, rows, padded rank)


@emitted()
def _multiply_row(e: Emitter, row: Pointer, matrix: Pointer, out: Pointer) -> None:
    """Multiply by a matrix of one column of zeros and then _LEADING_COORDINATES more."""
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
    products = work.products[worker]
    rank = out.shape[1] - 1
    rounding = work.directions.rounding
    lengths = work.lengths[worker]
    stop = min((task + 1) * work.step, len(out))
    for top in range(task * work.step, stop, TILE_ROWS):
        for row in range(top, min(top + TILE_ROWS, stop)):
            words = work.words[worker, row - top]
            lengths[row - top] = float_code(work.quantizer, work.rows, row, False, words)
        multiply_rows(work.directions, work.floats[worker], lengths, work.pairs[worker], products)
        for row in range(top, min(top + TILE_ROWS, stop)):
            length = lengths[row - top]
            has_code = length < math.inf
            prefix_square = 0.0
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
    random = np.random.default_rng(0)
    rotation = np.zeros((rank, rank))
    for first, stop in (0, prefix_width), (prefix_width, rank):
        block = random.normal(size=(stop - first, stop - first))
        for _ in range(_FLATTENING_ROUNDS):
            # The nearest rotation to entries that are all one size.
            left, _, right = np.linalg.svd(np.sign(block))
            block = left @ right
        rotation[first:stop, first:stop] = block
    return rotation


class Projector:
    """Projects rows. A furthest search needs the tail, but a tiny tail is mostly error."""

    def __init__(
        self, norm: Norm, basis: Basis, has_tail: bool, prefix_width: int, in_integers: bool
    ) -> None:
        rank = len(basis.directions)
        self.width = rank + 1
        self._scale = basis.scale
        self._has_tail = has_tail
        with one_blas_thread():
            mixing = _mixing_rotation(rank, prefix_width)
            self._directions = Directions.of(mixing @ basis.directions, in_integers)
        self._unmixing = np.zeros((rank + 1, 1 + _LEADING_COORDINATES), np.float32)
        self._unmixing[:rank, 1 : 1 + rank] = mixing[:, :_LEADING_COORDINATES]
        self._quantizer = basis.quantizer(norm)

    def __call__(self, rows: Array, workers: int, tail_sign: float = 1.0) -> Projected:
        (count, width) = rows.shape
        (n_panels, steps, lanes) = self._directions.panels.shape
        out = np.empty((count, self.width), np.float32)
        errors = np.empty(count)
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
