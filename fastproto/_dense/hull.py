"""The regularised distance from a query to the affine hull of some rows.

For members with mean m and residuals V, a row each, and with e = x - m, it is the root of the least
value over a of |e - a V|^2 + s |a|^2. A member of weight w stands for w copies, so its row of V is
multiplied by sqrt(w).

The functions here work in a thread's `Workspace`. Its `rows` hold the members, and then the query.
Sums take fixed lanes in a fixed order, so they have the same bits on every processor that has a
fused multiply-add.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._jit import Array
from fastproto._jit.compiling import inline, serial
from fastproto._jit.ir import F64, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import aligned_zeros, refuse_oversized, scratch
from fastproto._jit.run import round_up

PADDING = 16  # Rows are padded with zeros to a multiple of this.
_GRAM_TILE, _GRAM_LANES = 3, 4
# With more members than this and than features, the system is solved in the features instead.
_MOST_MEMBERS_SOLVED_FOR = 64
# A ridge below this share of trace(V V') would leave the system singular to rounding. The solver
# then takes this much, and removes its bias by iterative refinement.
_LEAST_RIDGE = 1e-12
_REFINEMENTS = 4
_ROUNDING_NOISE = 1e-22  # With no ridge, a squared distance below this share of its scale is zero.
_INFINITE_RIDGE = 1e200


class Workspace(NamedTuple):
    rows: Array  # (members + 1, padded width)
    columns: Array  # (padded width, padded members): V transposed, if there may be many members
    gram: Array  # square
    residual: Array  # (padded width,)
    coefficients: Array  # (members,): the a of the last `hull_distance`
    unknowns: Array  # What the linear system is solved for, and then a correction to that.
    correction: Array


def workspaces(workers: int, n_members: int, width: int) -> Workspace:
    """A workspace for each worker, along the first axis."""
    width = round_up(width, PADDING)
    has_many = n_members > _MOST_MEMBERS_SOLVED_FOR
    size = min(n_members, max(width, _MOST_MEMBERS_SOLVED_FOR))
    refuse_oversized((workers, 3 * n_members, width), 8, "Use a smaller k.")
    columns = (min(width, n_members), round_up(n_members, PADDING)) if has_many else (0, 0)
    return Workspace(
        rows=aligned_zeros((workers, n_members + 1, width), np.float64),
        columns=np.zeros((workers, *columns)),
        gram=np.zeros((workers, size + 8, size)),  # The spare rows keep workers' cache lines apart.
        residual=scratch(workers, width),
        coefficients=scratch(workers, n_members),
        unknowns=scratch(workers, size),
        correction=scratch(workers, size),
    )


@inline
def workspace_of(spaces: Workspace, worker: int) -> Workspace:
    return Workspace(
        spaces.rows[worker],
        spaces.columns[worker],
        spaces.gram[worker],
        spaces.residual[worker],
        spaces.coefficients[worker],
        spaces.unknowns[worker],
        spaces.correction[worker],
    )


@emitted(types.float64)
def _dot(e: Emitter, x: Pointer, z: Pointer, width: Value) -> Value:
    total = Variable(e.constant(0.0, F64, PADDING))
    for at in e.loop(0, width, PADDING):
        total.value = total.value.plus_product(x.load(at, PADDING), z.load(at, PADDING))
    return total.value.fold(Value.__add__)


@emitted(types.float64)
def _add_multiple(e: Emitter, out: Pointer, factor: Value, row: Pointer, width: Value) -> Value:
    """out += factor * row. Returns the row's largest magnitude."""
    largest = Variable(e.constant(0.0, F64, PADDING))
    for at in e.loop(0, width, PADDING):
        cells = row.load(at, PADDING)
        out.store(at, out.load(at, PADDING).plus_product(cells, factor))
        largest.value = largest.value.max(abs(cells))
    return largest.value.fold(Value.max)


@emitted(types.float64)
def _centre(
    e: Emitter, row: Pointer, sums: Pointer, total: Value, factor: Value, width: Value
) -> Value:
    """row = factor * (total * row - sums). Returns its squared length."""
    squares = Variable(e.constant(0.0, F64, PADDING))
    for at in e.loop(0, width, PADDING):
        cells = (row.load(at, PADDING) * total - sums.load(at, PADDING)) * factor
        row.store(at, cells)
        squares.value = squares.value.plus_product(cells, cells)
    return squares.value.fold(Value.__add__)


@emitted(types.float64)
def _inverse_power_of_two(e: Emitter, size: Value) -> Value:
    """A power of two that takes this size to about 1, and is itself far from overflow."""
    exponent = (size.view(I64) >> 52).max(64).min(2044)
    return (exponent.like(2046) - exponent << 52).view(F64)


class Centred(NamedTuple):
    """What `centre_members` has left in `rows`: V and then e, each times `factor * total`.

    The factor keeps squares in range. Not dividing by the total weight keeps whole numbers exact.
    """

    n_members: int
    width: int  # padded
    factor: float
    total: float
    trace: float  # of V V'
    squared_gap: float  # |e|^2


@serial
def centre_members(space: Workspace, weights: Array, width: int) -> Centred:
    """Turn the members and the query, which may be about any origin, into V and e."""
    rows, sums = space.rows, space.residual
    count = len(weights)
    for column in range(width):
        sums[column] = 0.0
    largest = _add_multiple(sums, 0.0, rows[count], width)
    total = 0.0
    for member in range(count):
        largest = max(largest, _add_multiple(sums, weights[member], rows[member], width))
        total += weights[member]
    factor = _inverse_power_of_two(largest * total)
    trace = 0.0
    for member in range(count):
        trace += _centre(rows[member], sums, total, factor * math.sqrt(weights[member]), width)
    squared_gap = _centre(rows[count], sums, total, factor, width)
    return Centred(count, width, factor, total, trace, squared_gap)


@inline
def true_length(centred: Centred, square: float) -> float:
    """The root of a square that is in the workspace's units."""
    return math.sqrt(square) / centred.factor / centred.total


@serial
def spread_along_gap(space: Workspace, centred: Centred) -> float:
    """|V e| / |e|, in true units. With this r, the least value is at least |e|^2 s / (s + r^2).

    That value is s e' (V'V + s)^-1 e, and the bound is Cauchy-Schwarz for the matrix V'V + s.
    """
    squares = 0.0
    for member in range(centred.n_members):
        along = _dot(space.rows[member], space.rows[centred.n_members], centred.width)
        squares += along * along
    return true_length(centred, squares / centred.squared_gap) if centred.squared_gap else 0.0


@emitted(inline=False)
def _fill_gram(e: Emitter, rows: Pointer, count: Value, width: Value, gram: Pointer) -> None:
    """The lower triangle of the first rows' dot products. A tile that overhangs repeats a row."""
    for top in e.loop(0, count, _GRAM_TILE):
        for left in e.loop(0, top + 1, _GRAM_TILE):
            down, across = (
                [(first + at).min(count - 1) for at in range(_GRAM_TILE)] for first in (top, left)
            )
            zero = e.constant(0.0, F64, _GRAM_LANES)
            sums = [(i, j, Variable(zero)) for i in down for j in across]
            for at in e.loop(0, width, _GRAM_LANES):
                for i, j, total in sums:
                    x, z = (rows.row(each).load(at, _GRAM_LANES) for each in (i, j))
                    total.value = total.value.plus_product(x, z)
            for i, j, total in sums:
                gram.row(i).store(j, total.value.fold(Value.__add__))


@inline
def _factorize(gram: Array, size: int, ridge: float) -> None:
    """Replace the lower triangle with the Cholesky factor of gram + ridge I."""
    for i in range(size):
        for j in range(i + 1):
            cell = gram[i, j]
            for k in range(j):
                cell -= gram[i, k] * gram[j, k]
            # In exact arithmetic `cell` is not negative on the diagonal.
            gram[i, j] = math.sqrt(max(cell, 0.0) + ridge) if i == j else cell / gram[j, j]


@inline
def _substitute(factor: Array, size: int, vector: Array) -> None:
    """Solve factor @ factor.T @ x = vector, in place."""
    for i in range(size):
        for k in range(i):
            vector[i] -= factor[i, k] * vector[k]
        vector[i] /= factor[i, i]
    for i in range(size - 1, -1, -1):
        vector[i] /= factor[i, i]
        for k in range(i):
            vector[k] -= factor[i, k] * vector[i]


@serial
def hull_distance(space: Workspace, centred: Centred, root_of_ridge: float) -> float:
    """The distance for s = `root_of_ridge` squared. It leaves the best a in `coefficients`.

    It solves (V V' + s) a = V e or, with many members, (V'V + s) y = e and a = V y. The value is
    then summed from the residual e - a V, so that it has no cancellation.
    """
    rows, columns, gram, residual, coefficients, unknowns, correction = space
    count, width = centred.n_members, centred.width
    ridge = root_of_ridge * centred.factor * centred.total
    ridge *= ridge
    for member in range(count):
        coefficients[member] = 0.0
    # The ridge is NaN if the penalty is infinite and the spread is zero. That takes the mean too.
    if not (ridge < _INFINITE_RIDGE and centred.trace):
        return true_length(centred, centred.squared_gap)

    in_features = count > max(width, _MOST_MEMBERS_SOLVED_FOR)
    size = width if in_features else count
    if in_features:
        for column in range(width):
            for member in range(columns.shape[1]):
                columns[column, member] = rows[member, column] if member < count else 0.0
    depth = columns.shape[1] if in_features else width
    _fill_gram(columns if in_features else rows, size, depth, gram)
    used_ridge = max(ridge, _LEAST_RIDGE * centred.trace)
    _factorize(gram, size, used_ridge)

    for column in range(width):
        residual[column] = rows[count, column]
    for i in range(size):
        unknowns[i] = 0.0
    for _ in range(1 if used_ridge == ridge else _REFINEMENTS):
        for i in range(size):
            wanted = residual[i] if in_features else _dot(rows[i], residual, width)
            correction[i] = wanted - ridge * unknowns[i]
        _substitute(gram, size, correction)
        for i in range(size):
            unknowns[i] += correction[i]
        for member in range(count):
            change = _dot(rows[member], correction, width) if in_features else correction[member]
            coefficients[member] += change
            _add_multiple(residual, -change, rows[member], width)

    value = _dot(residual, residual, width)
    for member in range(count):
        value += ridge * coefficients[member] * coefficients[member]
    is_noise = ridge == 0 and value <= _ROUNDING_NOISE * (centred.squared_gap + centred.trace)
    return 0.0 if is_noise else true_length(centred, value)
