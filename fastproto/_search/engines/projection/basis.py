"""Finding a sample's strongest directions.

The matrix products here are our own. BLAS's threads would go on spinning on the cores that the
search needs, and on one thread the products would hold up all the others.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows
from fastproto._data.table import split_rows
from fastproto._dense.norms import Norm, ranges_and_radius
from fastproto._dense.tiles import tile_sums
from fastproto._jit import Array
from fastproto._jit.compiling import ArrayField, IntField
from fastproto._jit.ir import F32, Emitter, Pointer, Value, emitted
from fastproto._jit.memory import aligned_zeros
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import round_up
from fastproto._jit.target import LANES, PANEL, TILE_ROWS
from fastproto._search.quantize.operations import FLOAT_PRODUCTS
from fastproto._search.quantize.quantizer import Quantizer, float_code

_SPARE_DIRECTIONS = 8  # Iterating on a few more directions makes the wanted ones converge sooner.
_ROWS_FOR_CENTRE = 256


class _Product(NamedTuple):
    left: ArrayField
    n_rows: IntField
    row_step: IntField  # In cells of `left`: from one row of the product to the next,
    term_step: IntField  # and from one term of a sum to the next.
    right: ArrayField  # Its width is a multiple of PANEL.


@emitted(inline=False)
def _product_tile(e: Emitter, product: _Product, top: Value, first: Value, out: Pointer) -> None:
    left, n_rows, row_step, term_step, right = product
    rows = [left + (top + row).min(n_rows - 1) * row_step for row in range(TILE_ROWS)]
    sums = tile_sums(
        e,
        right.shape[0],
        lambda row, at: rows[row].load(at * term_step),
        lambda at: right.row(at) + first,
        element=F32,
    )
    for row, vectors in enumerate(sums):
        for v, vector in enumerate(vectors):
            out.row(top + row).store(first + v * LANES, vector)


@Kernel
def _multiply(task: int, worker: int, product: _Product, out: Array) -> None:
    for first in range(0, out.shape[1], PANEL):
        _product_tile(product, task * TILE_ROWS, first, out)


def _product(left: Array, right: Array, workers: int, *, transposed: bool = False) -> Array:
    """`left @ right`, or `left.T @ right`, in float32. `left` must be in C order."""
    height, width = left.shape
    n_rows, row_step, term_step = (width, 1, width) if transposed else (height, width, 1)
    padded = aligned_zeros((len(right), round_up(right.shape[1], PANEL)), np.float32)
    padded[:, : right.shape[1]] = right
    out = np.empty((round_up(n_rows, TILE_ROWS), padded.shape[1]), np.float32)
    product = _Product(left, n_rows, row_step, term_step, padded)
    _multiply(len(out) // TILE_ROWS, workers, product, out)
    return out[:n_rows, : right.shape[1]]


@Kernel
def _centre(
    task: int, worker: int, quantizer: Quantizer, rows: Rows, step: int, words: Array, out: Array
) -> None:
    for row in task_rows(task, step, len(out)):
        out[row] = float_code(quantizer, rows, row, False, words[row])
        words[row, 0] = 0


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
    def fit(cls, norm: Norm, sample: Array, rank: int, workers: int) -> Basis | None:
        """Fit by two rounds of subspace iteration. None if the sample is out of range."""
        centre = sample[:: len(sample) // _ROWS_FOR_CENTRE + 1].mean(axis=0, dtype=np.float64)
        radius = ranges_and_radius(sample, norm, centre, workers)[2] or 1.0
        if not (1e-100 < radius < 1e100 and norm.scale.max() < 1e100):
            return None
        basis = cls(centre, 2.0 ** -math.frexp(radius)[1], centre)
        count = rank + _SPARE_DIRECTIONS
        rows, _ = basis._centred(norm, sample, workers)
        directions = rows[:: max(1, len(rows) // count)][:count].T
        for _ in range(2):
            along = _product(rows, directions, workers)
            directions = _orthonormal(_product(rows, along, workers, transposed=True))
        return basis._replace(directions=directions[1:, :rank].T)

    def quantizer(self, norm: Norm) -> Quantizer:
        """The quantizer that centres and scales rows before they are projected."""
        gain = norm.scale * self.scale
        return Quantizer.for_operation(FLOAT_PRODUCTS, self.centre, gain, 2.0**40)

    def _centred(self, norm: Norm, rows: Array, workers: int) -> tuple[Array, Array]:
        """The rows' float32 codes, with zeros in place of the biases, and their lengths."""
        words, lengths = np.empty((len(rows), 1 + rows.shape[1]), np.int32), np.empty(len(rows))
        n_tasks, step = split_rows(rows, workers, passes=8)
        _centre(n_tasks, workers, self.quantizer(norm), as_rows(rows), step, words, lengths)
        return words.view(np.float32), lengths

    def coordinates(self, norm: Norm, rows: Array, workers: int) -> tuple[Array, Array]:
        """The rows along each direction, and their whole lengths, in projected units."""
        codes, lengths = self._centred(norm, rows, workers)
        return _product(codes, np.pad(self.directions.T, [(1, 0), (0, 0)]), workers), lengths
