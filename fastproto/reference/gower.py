"""Gower's distance, on rows of Python values."""

import datetime
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

Row = Sequence[Any]


def _is_gap(cell: Any) -> bool:
    return cell is None or cell != cell


def _term(x: Any, z: Any, column: Row, is_categorical: bool, order: Row | None) -> float:
    """`column` has the prototypes' values."""
    values = [cell for cell in column if not _is_gap(cell)]
    if order is not None and not is_categorical and x in order and z in order:
        x, z, values = order.index(x), order.index(z), [*map(order.index, values)]
    is_measured = type(x) is not bool and isinstance(
        x, int | float | datetime.date | datetime.timedelta
    )
    if is_categorical or not is_measured or max(values) == min(values):
        return float(x != z)
    return abs(x - z) / (max(values) - min(values))


def gower_distances(
    queries: Sequence[Row],
    prototypes: Sequence[Row],
    w: Sequence[float] | None = None,
    categorical: Collection[int] = (),
    orders: Mapping[int, Row] | None = None,
) -> list[list[float]]:
    """Gower's distance from each query to each prototype.

    Parameters
    ----------
    queries, prototypes : sequences of rows
        None and NaN are gaps.
    w : sequence of floats, optional
        A weight for each column.
    categorical : collection of ints
        The columns that are only matched, whatever they hold.
    orders : mapping, optional
        For each column of ordered categories, those categories in order.

    Returns
    -------
    list of lists

    Examples
    --------
    >>> from fastproto.reference import gower_distances
    >>> gower_distances([[1, "a"]], [[0, "a"], [4, "b"], [None, "b"]])
    [[0.125, 0.875, 1.0]]
    """
    columns = list(zip(*prototypes, strict=True))
    weights = [1] * len(columns) if w is None else w

    def between(x: Row, z: Row) -> float:
        shared = [
            at for at in range(len(x)) if weights[at] and not (_is_gap(x[at]) or _is_gap(z[at]))
        ]
        terms = (
            weights[at]
            * _term(x[at], z[at], columns[at], at in categorical, (orders or {}).get(at))
            for at in shared
        )
        return math.fsum(terms) / math.fsum(weights[at] for at in shared) if shared else math.inf

    return [[between(x, z) for z in prototypes] for x in queries]
