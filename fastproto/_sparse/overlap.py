"""The exact distance between two sparse rows.

It follows from each row's *size* and from their *overlap*, which is a sum over the columns that
both have, in order. So rows that share no column are at a distance that depends on their sizes
alone. Where that formula would cancel, the distance is summed from the differences instead.

=============  ============  ============================  ===============================
kind           size          a column's term               distance, from sizes A, B and s
=============  ============  ============================  ===============================
EUCLIDEAN      sum x^2       x z                           sqrt(A + B - 2s)
SQEUCLIDEAN    sum x^2       x z                           A + B - 2s
MANHATTAN      sum abs(x)    the lesser, if signs agree    A + B - 2s
JACCARD        the entries   1                             (A + B - 2s) / (A + B - s)
COSINE         1             x z, of unit rows             1 - s
INNER_PRODUCT  norm(x)       x z                           -s
=============  ============  ============================  ===============================
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from numba import types

from fastproto._data.entries import Entries, EntryRows
from fastproto._data.rows import ROW_WIDTHS, RowTotal
from fastproto._dense.norms import SAFE_LEAST, SAFE_MOST
from fastproto._jit import COSTS, Array
from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.ir import Emitter, Pointer, Value, emitted
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task

EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, JACCARD, COSINE, INNER_PRODUCT = range(6)
_MOST_CANCELLING = 8.0  # The formula may lose three bits.
_WHOLE_NUMBERS = 2.0**53  # Float64 holds each of them up to here.
_BISECTED_RATIO = 12  # A row that is so many times as long as the other is not walked through.


@inline
def term(kind: int, x: float, z: float) -> float:
    if kind == MANHATTAN:
        return max(min(x, z), 0.0) - min(max(x, z), 0.0)
    return x * z


@inline
def from_overlap(kind: int, x_size: float, z_size: float, overlap: float) -> float:
    """The formula. It never rises with the overlap."""
    if kind == INNER_PRODUCT:
        return 0.0 - overlap  # Plain negation would report -0.
    if kind == COSINE:
        return min(1.0 - overlap, 2.0)
    total = x_size + z_size - 2.0 * overlap
    if kind == JACCARD:
        return total / max(1.0, x_size + z_size - overlap)
    return math.sqrt(max(total, 0.0)) if kind == EUCLIDEAN else total


@serial
def line_at(kind: int, x_size: float, limit: float) -> tuple[float, float]:
    """(weight, level): the formula gives `limit` where weight * z_size - overlap = level."""
    if kind in (COSINE, INNER_PRODUCT):
        return 0.0, limit - (kind == COSINE)
    if kind == JACCARD:
        limit = max(0.0, min(limit, 1.0))
        weight = (1 - limit) / (2 - limit)
        return weight, -weight * x_size
    return 0.5, ((limit * abs(limit) if kind == EUCLIDEAN else limit) - x_size) / 2


@inline
def formula_holds(kind: int, x_size: float, z_size: float, overlap: float) -> bool:
    """Whether `from_overlap` is accurate, and exact for whole numbers whose differences are."""
    both = x_size + z_size
    total = both - 2.0 * overlap
    is_in_range = (both >= SAFE_LEAST) & (both <= SAFE_MOST)
    keeps_whole_numbers = (both <= _WHOLE_NUMBERS) | (total >= _WHOLE_NUMBERS)
    is_accurate = is_in_range & (_MOST_CANCELLING * total >= both) & keeps_whole_numbers
    return is_accurate | (kind == JACCARD) | (kind == INNER_PRODUCT)


@inline
def first_at_least(ascending: Array, low: int, high: int, wanted: int) -> int:
    """`np.searchsorted`, within range(low, high)."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] < wanted else (low, middle)
    return low


@serial
def overlap_of(kind: int, xs: EntryRows, i: int, zs: EntryRows, j: int) -> tuple[float, int]:
    """The overlap, and the number of columns that the rows share."""
    if xs.raw[i, 1] - xs.raw[i, 0] > zs.raw[j, 1] - zs.raw[j, 0]:
        xs, i, zs, j = zs, j, xs, i
    at = xs.raw[i, 0]
    stop = xs.raw[i, 1]
    other = zs.raw[j, 0]
    other_stop = zs.raw[j, 1]
    bisects = other_stop - other > _BISECTED_RATIO * (stop - at)
    total = 0.0
    n_shared = 0
    while at < stop:
        column = xs.columns[np.uint64(at)]  # Unsigned indices spare Numba's test for negative ones.
        if bisects:
            other = first_at_least(zs.columns, other, other_stop, as_int64(column))
        if other == other_stop:
            break
        other_column = zs.columns[np.uint64(other)]
        product = term(kind, xs.values[np.uint64(at)], zs.values[np.uint64(other)])
        total += product if column == other_column else 0.0
        n_shared += column == other_column
        at, other = at + (column <= other_column), other + (other_column <= column)
    return total, n_shared


@serial
def _sum_differences(
    kind: int, xs: EntryRows, i: int, zs: EntryRows, j: int, unit: float
) -> tuple[float, float]:
    """The sum of the differences in this unit, or of their squares, and the largest of them."""
    at = xs.raw[i, 0]
    stop = xs.raw[i, 1]
    other = zs.raw[j, 0]
    other_stop = zs.raw[j, 1]
    total = largest = 0.0
    while at < stop or other < other_stop:
        has_both = at < stop and other < other_stop
        takes_x = xs.columns[at] <= zs.columns[other] if has_both else at < stop
        takes_z = zs.columns[other] <= xs.columns[at] if has_both else other < other_stop
        gap = abs((xs.values[at] if takes_x else 0.0) - (zs.values[other] if takes_z else 0.0))
        largest = max(largest, gap)
        gap = gap / unit
        total += gap if kind == MANHATTAN else gap * gap
        at, other = at + takes_x, other + takes_z
    return total, largest


@serial
def by_differences(kind: int, xs: EntryRows, i: int, zs: EntryRows, j: int) -> float:
    """The distance, where the formula does not hold."""
    total, largest = _sum_differences(kind, xs, i, zs, j, 1.0)
    if kind != EUCLIDEAN:
        return 0.5 * total if kind == COSINE else total
    if SAFE_LEAST <= total <= SAFE_MOST or largest == 0.0:
        return math.sqrt(total)
    return largest * math.sqrt(_sum_differences(kind, xs, i, zs, j, largest)[0])


@inline
def distance_with(kind: int, xs: EntryRows, i: int, zs: EntryRows, j: int, overlap: float) -> float:
    """The distance between rows whose overlap is known."""
    x_size, z_size = xs.sizes[i], zs.sizes[j]
    if formula_holds(kind, x_size, z_size, overlap):
        return from_overlap(kind, x_size, z_size, overlap)
    return by_differences(kind, xs, i, zs, j)


class Overlap(NamedTuple):
    """A metric's record, for prepared `EntryRows`."""

    kind: int

    @inline
    def distance(self, xs: EntryRows, i: int, zs: EntryRows, j: int) -> float:
        return distance_with(self.kind, xs, i, zs, j, overlap_of(self.kind, xs, i, zs, j)[0])


@emitted(types.float64)
def _size_of(e: Emitter, values: Pointer, is_squared: Value) -> Value:
    total = RowTotal(e)
    for at, lanes in e.spans(values.shape[0], ROW_WIDTHS):
        cells = abs(values.load(at, lanes))
        total.add(cells * is_squared.choose(cells, 1.0))
    return total.result()


@emitted()
def _make_unit(e: Emitter, values: Pointer, out: Pointer) -> None:
    """Dividing by the largest first keeps the squares in range, and makes parallel rows equal."""
    largest, squares = RowTotal(e), RowTotal(e)
    for at, lanes in e.spans(values.shape[0], ROW_WIDTHS):
        largest.raise_to(abs(values.load(at, lanes)))
    divisor = largest.result(Value.max).max(5e-324)
    for at, lanes in e.spans(values.shape[0], ROW_WIDTHS):
        out.store(at, cells := values.load(at, lanes) / divisor)
        squares.add(cells * cells)
    factor = divisor.like(1.0) / squares.result().sqrt().max(1.0)
    for at, lanes in e.spans(values.shape[0], ROW_WIDTHS):
        out.store(at, out.load(at, lanes) * factor)


@Kernel
def _prepare_rows(
    task: int, worker: int, kind: int, rows: EntryRows, step: int, unit_values: Array
) -> None:
    for row in task_rows(task, step, len(rows.raw)):
        start, stop = rows.raw[row, 0], rows.raw[row, 1]
        if kind == COSINE:
            _make_unit(rows.values[start:stop], unit_values[start:stop])
            rows.sizes[row] = 1.0
        else:
            size = _size_of(rows.values[start:stop], kind != MANHATTAN)
            rows.sizes[row] = math.sqrt(size) if kind == INNER_PRODUCT else size


def prepared(kind: int, rows: Entries, workers: int) -> Entries:
    """Add the rows' sizes, and convert their values to those that the overlap uses."""
    n_entries = len(rows.values)
    if kind == JACCARD:
        ones = np.ones(n_entries)
        counts = np.diff(rows.starts)
        return dataclasses.replace(rows, values=ones, sizes=counts.astype(np.float64))
    rows = dataclasses.replace(rows, sizes=np.empty(len(rows)))
    unit_values = np.empty(n_entries if kind == COSINE else 0)
    seconds = COSTS.distance + n_entries / max(1, len(rows)) * COSTS.posting
    step = rows_per_task(len(rows), seconds, workers)
    _prepare_rows(ceil_div(len(rows), step), workers, kind, rows.record, step, unit_values)
    if kind == COSINE:
        return dataclasses.replace(rows, values=unit_values)
    return rows
