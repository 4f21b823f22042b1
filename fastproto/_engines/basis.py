"""Rows' coordinates along a sample's strongest directions, with the length of the rest as one more.

The distance between two such vectors is at most that between the rows. With one tail negated it
is at least that. Both hold for any matrix of norm at most 1, so a poor fit only costs time.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from fastproto._engines.matrix import pack_columns
from fastproto._jit.blas import one_blas_thread
from fastproto._jit.memory import Array, aligned_zeros
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES, TILE_ROWS
from fastproto._jit.tuning import rows_per_task
from fastproto._kernels.codes import Coding, float_code
from fastproto._kernels.dense import product_strip
from fastproto._kernels.exact import Norm
from fastproto._kernels.operations import PRODUCTS
from fastproto._kernels.rows import Rows

_SPARE_DIRECTIONS = 8


@Kernel
def _project(
    task: int,
    worker: int,
    coding: Coding,
    rows: Rows,
    panels: Array,
    rounding: float,
    tail_sign: float,
    step: int,
    words: Array,
    floats: Array,
    strips: Array,
    out: Array,
    errors: Array,
) -> None:
    strip, rank, stop = strips[worker], out.shape[1] - 1, min((task + 1) * step, len(out))
    for top in range(task * step, stop, TILE_ROWS):
        for row in range(top, min(top + TILE_ROWS, stop)):
            errors[row] = float_code(coding, rows, row, False, words[worker, row - top])
        product_strip(floats[worker], panels, strip)
        for row in range(top, min(top + TILE_ROWS, stop)):
            length, kept, fits = errors[row], 0.0, errors[row] < math.inf
            for column in range(rank):
                out[row, column] = strip[row - top, column] if fits else 0.0
                kept += np.float64(out[row, column]) ** 2
            tail = math.sqrt(max(0.0, length * length - kept)) if fits else 0.0
            doubt = 3.0 * rounding * length * length  # In the tail's square.
            out[row, rank] = tail_sign * tail
            errors[row] = rounding * length + 2.0**-50
            if tail_sign:
                errors[row] += doubt / tail if tail * tail > doubt else math.sqrt(doubt)


def _orthonormal(columns: Array) -> Array:
    """A basis for the columns, strongest direction first, with zeros for those they lack."""
    columns = columns.astype(np.float64)
    values, vectors = np.linalg.eigh(columns.T @ columns)
    lengths = np.sqrt(np.where(values > 1e-10 * values[-1], values, np.inf))
    return (columns @ (vectors / lengths)[:, ::-1]).astype(np.float32)


@functools.cache
def _mixer(rank: int) -> Array:
    """A rotation that evens out the coordinates' ranges, which suits integer codes."""
    return np.linalg.qr(np.random.default_rng(0).normal(size=(rank, rank)))[0]


class Basis(NamedTuple):
    centre: Array
    scale: float  # projected units in one unit of distance
    directions: Array  # (rank, d), strongest first
    has_tail: bool = True  # Without it there is no upper bound, but a tiny tail is imprecise.
    serves_furthest: bool = True

    @classmethod
    def fit(cls, norm: Norm, sample: Array, rank: int) -> Basis | None:
        """By two rounds of subspace iteration. None if the sample is constant or out of range."""
        with np.errstate(over="ignore", invalid="ignore"):
            centre = sample.mean(axis=0, dtype=np.float64)
            rows = (sample - centre) * norm.scale
            spread = math.sqrt(np.einsum("ij,ij->", rows, rows) / len(rows))
        if not (1e-100 < spread < 1e100 and norm.scale.max() < 1e100):
            return None
        scale = 2.0 ** -math.frexp(spread)[1]
        rows = (rows * scale).astype(np.float32)
        directions = rows[:: max(1, len(rows) // (rank + _SPARE_DIRECTIONS))][
            : rank + _SPARE_DIRECTIONS
        ].T
        for _ in range(2):
            directions = _orthonormal(rows.T @ (rows @ directions))
        return cls(centre, scale, directions[:, :rank].T)


class Projector:
    def __init__(self, norm: Norm, basis: Basis) -> None:
        (rank, width), self.scale = basis.directions.shape, basis.scale
        with one_blas_thread():
            self._mixer, self._has_tail = _mixer(rank), basis.has_tail
            matrix = self._mixer @ basis.directions
            squared_norm = np.abs(matrix @ matrix.T).sum(axis=1).max()  # Gershgorin's bound.
        matrix /= math.sqrt(max(1.0, squared_norm)) * (1 + 1e-5)  # With room to round to float32.
        self._panels = pack_columns(np.pad(matrix, [(0, 0), (1, 0)]), np.float32)
        self._coding = Coding(PRODUCTS, basis.centre, norm.scale * basis.scale, 2.0**40)
        self._rounding, self.width = math.expm1((width + 8) * 2.0**-24) * math.sqrt(rank), rank + 1

    def __call__(self, rows: Rows, workers: int, tail_sign: float = 1.0) -> tuple[Array, Array]:
        """The float32 vectors, and for each a bound on its error, in units of distance."""
        count, panels = len(rows.raw), self._panels
        out, errors = np.empty((count, self.width), np.float32), np.empty(count)
        step = rows_per_task(count, panels.size * 2e-10 / LANES, workers, TILE_ROWS)
        words = aligned_zeros((workers, 2 * TILE_ROWS, rows.width + 1), np.int32)
        strips = aligned_zeros((workers, 2 * TILE_ROWS, len(panels) * panels.shape[2]), np.float32)
        tail_sign *= self._has_tail
        arguments = panels, self._rounding, tail_sign, step, words, words.view(np.float32), strips
        _project(ceil_div(count, step), workers, self._coding, rows, *arguments, out, errors)
        return out, errors / self.scale

    def leading(self, vectors: Array, count: int = 8) -> Array:
        """The strongest few coordinates, unmixed, as `Partition` takes them."""
        unmix = np.pad(self._mixer[:, :count], [(0, 1), (1, 0)]).astype(np.float32)
        with one_blas_thread():
            return (vectors @ unmix).view(np.int32)
