"""Float64 register tiles that keep every result: distances, and matrix products.

Each result is summed over the features in order, in a lane of its own, so it does not depend on
which rows share its tile.
"""

from collections.abc import Callable

from numba import types

from fastproto._jit.ir import F32, F64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.target import (
    DOUBLE_LANES,
    DOUBLE_PANEL,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BITS,
)
from fastproto._kernels.exact import (
    ABSOLUTE,
    COSINE,
    LARGEST,
    PLAIN,
    SAFE_LEAST,
    SAFE_MOST,
    SQUARED,
    SQUARES,
    Norm,
    accumulate,
)
from fastproto._kernels.rows import DOUBLES, SINGLES


def tile_sums(
    e: Emitter,
    depth: Value,
    left: Callable[[int, Value], Value],
    right: Callable[[Value], Pointer],
    step: Callable[[Value, Value, Value, Value], Value],
    element: object = F64,
) -> list[list[Value]]:
    """Emit `total = step(total, left(row, at), a vector of right(at), at)` over `depth`."""
    lanes = VECTOR_BITS // (64 if element == F64 else 32)
    zero = e.constant(0.0, element, lanes)
    sums = [[Variable(zero) for _ in range(TILE_VECTORS)] for _ in range(TILE_ROWS)]
    for at in e.loop(0, depth):
        vectors = [right(at).load(v * lanes, lanes) for v in range(TILE_VECTORS)]
        for row, totals in enumerate(sums):
            scalar = left(row, at).splat(lanes)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = step(total.value, scalar, vector, at)
    return [[total.value for total in totals] for totals in sums]


def multiply_add(total: Value, left: Value, right: Value, at: Value) -> Value:
    return total.plus_product(left, right)


def _store(sums: list[list[Value]], out: Pointer, column: Value) -> None:
    for row, vectors in enumerate(sums):
        for v, vector in enumerate(vectors):
            out.row(row).store(column + v * vector.lanes, vector)


@emitted(inline=False)
def difference_strip(e: Emitter, norm: Norm, rows: Pointer, panels: Pointer, out: Pointer) -> None:
    """Combine the differences between TILE_ROWS rows and each prototype in the panels."""
    for kind in e.cases(norm.kind, (SQUARES, ABSOLUTE, LARGEST)):
        for weighted in e.cases(norm.weighted, (False, True)):

            def step(total: Value, x: Value, z: Value, at: Value) -> Value:
                difference = (z - x) * norm.scale.load(at) if weighted else z - x  # noqa: B023
                return accumulate(kind, total, difference)  # noqa: B023

            for index in e.loop(0, panels.shape[0]):
                left, right = (lambda r, at: rows.row(r).load(at)), panels.row(index).row
                _store(tile_sums(e, panels.shape[1], left, right, step), out, index * DOUBLE_PANEL)


@emitted(inline=False)
def product_strip(e: Emitter, rows: Pointer, panels: Pointer, out: Pointer) -> None:
    """The dot products of TILE_ROWS rows with each column in the panels, in their own type."""
    element = rows.load().element
    for index in e.loop(0, panels.shape[0]):
        left, right = (lambda r, at: rows.row(r).load(at)), panels.row(index).row
        sums = tile_sums(e, panels.shape[1], left, right, multiply_add, element)
        _store(sums, out, index * panels.shape[2])


@emitted(inline=False)
def add_gram_tile(e: Emitter, rows: Pointer, top: Value, left: Value, out: Pointer) -> None:
    """Add to `out` the tile of rows' * rows whose corner is (top, left)."""
    sums = tile_sums(
        e,
        rows.shape[0],
        lambda row, at: rows.row(at).load(top + row),
        lambda at: rows.row(at) + left,
        multiply_add,
    )
    for row, vectors in enumerate(sums):
        for v, vector in enumerate(vectors):
            cells = out.row(top + row) + (left + v * DOUBLE_LANES)
            cells.store(0, cells.load(0, DOUBLE_LANES) + vector)


def _is_doubtful(e: Emitter, norm: Norm, total: Value, itemsize: Value) -> Value:
    """Whether a sum needs the special cases in `exact.distance`, or may overflow the output."""
    rooted = norm.kind.equals(SQUARES) & norm.report.equals(PLAIN)
    least = rooted.choose(e.constant(SAFE_LEAST, F64), 0.0)
    most = itemsize.equals(SINGLES).choose(rooted.choose(e.constant(1e76, F64), 1e38), SAFE_MOST)
    zero_row = norm.report.equals(COSINE).choose(e.constant(1e-9, F64), 0.0)
    return (total < least) | ~(total <= most) | (abs(total - 2.0) < zero_row)


is_doubtful = emitted(types.boolean)(_is_doubtful)


def _store_distances(e: Emitter, out: Pointer, itemsize: Value, at: Value, value: Value) -> None:
    for size in e.cases(itemsize, (SINGLES, DOUBLES)):
        element = F32 if size == SINGLES else F64
        out.view(element).store(at, value.to(element))


store_distance = emitted()(_store_distances)


@emitted(types.boolean)
def report_sums(
    e: Emitter, norm: Norm, sums: Pointer, count: Value, out: Pointer, itemsize: Value
) -> Value:
    """Turn sums into distances, and return whether any sum `is_doubtful`."""
    doubts = {lanes: Variable(e.constant(0, lanes=lanes) > 0) for lanes in (DOUBLE_LANES, 1)}
    as_reported = norm.kind.equals(SQUARES).choose(norm.report, SQUARED)
    for report in e.cases(as_reported, (PLAIN, SQUARED, COSINE)):
        for at, lanes in e.spans(count, tuple(doubts)):
            value = sums.load(at, lanes)
            doubts[lanes].value = doubts[lanes].value | _is_doubtful(e, norm, value, itemsize)
            if report != SQUARED:
                value = value.sqrt() if report == PLAIN else (value * 0.5).min(2.0)
            _store_distances(e, out, itemsize, at, value)
    return doubts[DOUBLE_LANES].value.any() | doubts[1].value
