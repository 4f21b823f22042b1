"""Summing terms over the features of two rows, in an order that depends on the width alone."""

from collections.abc import Callable, Sequence

from fastproto._data.rows import Rows, read
from fastproto._jit.ir import F64, Emitter, Value, Variable

PADDED_LANES = 8  # Padded rows are float64, in whole vectors of this many cells.

# From the two rows' cells to one term for each sum.
Terms = Callable[[Value, Value], Sequence[Value]]


def _add(totals: Sequence[Variable], terms: Sequence[Value]) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.value = total.value + term


def sum_over_rows(e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value, term: Terms) -> Value:
    """Emit one sum, over rows of any type and width."""
    total, start = Variable(e.constant(0.0, F64, 16)), e.constant(0)
    for lanes in (16, 4, 1):
        total, stop = Variable(total.value.fold(Value.__add__, lanes)), xs.width & -lanes
        for at in e.loop(start, stop, lanes):
            _add([total], term(read(e, xs, i, at, lanes), read(e, zs, j, at, lanes)))
        start = stop
    return total.value


def sums_over_padded_rows(
    e: Emitter, xs: Rows, i: Value, zs: Rows, j: Value, n_sums: int, terms: Terms
) -> list[Value]:
    """Emit several sums over padded rows. With no types to tell apart, that is much quicker."""
    x, z = xs.raw.row(i).view(F64), zs.raw.row(j).view(F64)
    totals = [Variable(e.constant(0.0, F64, PADDED_LANES)) for _ in range(n_sums)]
    for at in e.loop(0, xs.width, PADDED_LANES):
        _add(totals, terms(x.load(at, PADDED_LANES), z.load(at, PADDED_LANES)))
    return [total.value.fold(Value.__add__) for total in totals]
