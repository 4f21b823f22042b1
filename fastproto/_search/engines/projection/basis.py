"""Rows' coordinates along a sample's strongest directions, with the length of the rest as one more.

That last coordinate is the *tail*. The distance between two such vectors is at most that between
the rows. With one tail negated it is at least that. Both hold for any matrix of norm at most 1, so
a poor fit only costs time.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows
from fastproto._data.table import split_rows
from fastproto._dense.norms import Norm
from fastproto._dense.tiles import pack_panels, product_strip
from fastproto._jit.blas import one_blas_thread
from fastproto._jit.costs import COSTS
from fastproto._jit.ir import F32, Emitter, Pointer, Variable, emitted
from fastproto._jit.memory import Array, aligned_zeros
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES, TILE_ROWS
from fastproto._jit.tuning import rows_per_task
from fastproto._search.codes.operations import FLOAT_PRODUCTS
from fastproto._search.codes.quantizer import Quantizer, float_code

_SPARE_DIRECTIONS = 8  # Iterating on a few more directions makes the wanted ones converge sooner.
_LEADING_COORDINATES = 8
_FLATTENING_ROUNDS = 3


def _orthonormal(columns: Array) -> Array:
    """A basis for the columns, strongest direction first, with zeros for those they lack."""
    columns = columns.astype(np.float64)
    values, vectors = np.linalg.eigh(columns.T @ columns)
    lengths = np.sqrt(np.where(values > 1e-10 * values[-1], values, np.inf))
    return (columns @ (vectors / lengths)[:, ::-1]).astype(np.float32)


class Basis(NamedTuple):
    centre: Array
    scale: float  # projected units in one unit of distance
    directions: Array  # (rank, d), strongest first

    @classmethod
    def fit(cls, norm: Norm, sample: Array, rank: int) -> Basis | None:
        """By two rounds of subspace iteration. None if the sample is out of range."""
        with np.errstate(over="ignore", invalid="ignore"):
            centre = sample.mean(axis=0, dtype=np.float64)
            rows = sample - centre
            rows *= norm.scale
            spread = math.sqrt(np.einsum("ij,ij->", rows, rows) / len(rows)) or 1.0
        if not (1e-100 < spread < 1e100 and norm.scale.max() < 1e100):
            return None
        scale, count = 2.0 ** -math.frexp(spread)[1], rank + _SPARE_DIRECTIONS
        rows = np.multiply(rows, scale, out=np.empty(rows.shape, np.float32))
        directions = rows[:: max(1, len(rows) // count)][:count].T
        for _ in range(2):
            directions = _orthonormal(rows.T @ (rows @ directions))
        return cls(centre, scale, directions[:, :rank].T)


class _ProjectWork(NamedTuple):
    quantizer: Quantizer
    rows: Rows
    panels: Any  # the directions, packed
    rounding: Any  # The error of a projection, over the length of its row.
    tail_sign: Any  # 0 leaves the tail out.
    step: Any  # the rows in a task
    words: Any  # scratch (workers, rows, 1 + d): float32 codes, as int32
    floats: Any  # the same memory, as float32
    strips: Any  # scratch (workers, rows, padded rank)


@Kernel
def _project(task: int, worker: int, work: _ProjectWork, out: Array, errors: Array) -> None:
    strip, rank, rounding = work.strips[worker], out.shape[1] - 1, work.rounding
    stop = min((task + 1) * work.step, len(out))
    for top in range(task * work.step, stop, TILE_ROWS):
        for row in range(top, min(top + TILE_ROWS, stop)):  # `errors` first holds the lengths.
            words = work.words[worker, row - top]
            errors[row] = float_code(work.quantizer, work.rows, row, False, words)
        product_strip(work.floats[worker], work.panels, strip)
        for row in range(top, min(top + TILE_ROWS, stop)):
            length, has_code, head_square = errors[row], errors[row] < math.inf, 0.0
            for column in range(rank):
                out[row, column] = strip[row - top, column] if has_code else 0.0
                head_square += np.float64(out[row, column]) ** 2
            tail = math.sqrt(max(0.0, length * length - head_square)) if has_code else 0.0
            out[row, rank] = work.tail_sign * tail
            errors[row] = rounding * length + 2.0**-50
            if work.tail_sign:
                square_error = 3.0 * rounding * length * length
                is_long = tail * tail > square_error
                errors[row] += square_error / tail if is_long else math.sqrt(square_error)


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
def _multiply(task: int, worker: int, rows: Array, matrix: Array, step: int, out: Array) -> None:
    for row in task_rows(task, step, len(rows)):
        _multiply_row(rows[row], matrix, out[row])


@functools.cache
def _mixing_rotation(rank: int, head_width: int) -> Array:
    """A rotation that evens out the coordinates' ranges, which suits integer codes.

    The strongest `head_width` coordinates are mixed only with each other.
    """
    random, rotation = np.random.default_rng(0), np.zeros((rank, rank))
    for first, stop in (0, head_width), (head_width, rank):
        block = random.normal(size=(stop - first, stop - first))
        for _ in range(_FLATTENING_ROUNDS):
            # The nearest rotation to entries that are all one size.
            left, _, right = np.linalg.svd(np.sign(block))
            block = left @ right
        rotation[first:stop, first:stop] = block
    return rotation


class Projector:
    """Without a tail there is no upper bound on a distance. But a tiny tail is mostly error."""

    def __init__(self, norm: Norm, basis: Basis, has_tail: bool, head_width: int) -> None:
        rank, width = basis.directions.shape
        self.width, self._scale, self._has_tail = rank + 1, basis.scale, has_tail
        with one_blas_thread():
            mixing = _mixing_rotation(rank, head_width)
            matrix = mixing @ basis.directions
            squared_norm = np.abs(matrix @ matrix.T).sum(axis=1).max()  # Gershgorin's bound.
        matrix /= math.sqrt(max(1.0, squared_norm)) * (1 + 1e-5)  # With room to round to float32.
        # A column of zeros meets the first word of each code, which is its bias.
        self._panels = pack_panels(np.pad(matrix, [(0, 0), (1, 0)]), np.float32)
        self._unmixing = np.zeros((rank + 1, 1 + _LEADING_COORDINATES), np.float32)
        self._unmixing[:rank, 1 : 1 + rank] = mixing[:, :_LEADING_COORDINATES]
        gain = norm.scale * basis.scale
        self._quantizer = Quantizer.for_operation(FLOAT_PRODUCTS, basis.centre, gain, 2.0**40)
        self._rounding = math.expm1((width + 8) * 2.0**-24) * math.sqrt(rank)

    def __call__(self, rows: Array, workers: int, tail_sign: float = 1.0) -> tuple[Array, Array]:
        """The float32 vectors, and for each a bound on its error, in units of distance."""
        (count, width), (n_panels, _, lanes) = rows.shape, self._panels.shape
        out, errors = np.empty((count, self.width), np.float32), np.empty(count)
        seconds = self._panels.size * COSTS.tile_step / LANES
        words = aligned_zeros((workers, 2 * TILE_ROWS, 1 + width), np.int32)
        work = _ProjectWork(
            quantizer=self._quantizer,
            rows=as_rows(rows),
            panels=self._panels,
            rounding=self._rounding,
            tail_sign=tail_sign * self._has_tail,
            step=rows_per_task(count, seconds, workers, TILE_ROWS),
            words=words,
            floats=words.view(np.float32),
            strips=aligned_zeros((workers, 2 * TILE_ROWS, n_panels * lanes), np.float32),
        )
        _project(ceil_div(count, work.step), workers, work, out, errors)
        return out, errors / self._scale

    def leading(self, vectors: Array, workers: int) -> Array:
        """The strongest few coordinates, with the rotation undone, as `Partition` takes them."""
        out = np.empty((len(vectors), self._unmixing.shape[1]), np.float32)
        n_tasks, step = split_rows(vectors, workers, passes=4)
        _multiply(n_tasks, workers, vectors, self._unmixing, step, out)
        return out.view(np.int32)
