"""Choosing rows that cover the data, by furthest-first traversal.

The plain method takes every row's distance to each new centre. But a row's distance to its nearest
centre only falls, so an old value is an upper bound. Only the rows with the highest bounds are
brought up to date, by one search against all the centres that they have missed. The next centres
are then picked among those rows, for as long as they stay ahead of every other row's bound.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run, default_float_errors
from fastproto._metrics.catalogue import (
    MetricName,
    fit_metric,
    require_own_nearest,
    table_for,
)
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import as_searched
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.dataset import Dataset, find_top_k

__all__ = ["k_centers"]

_CANDIDATES = 512  # The rows among which centres are picked, one by one.
_CHOSEN = -np.inf  # The bound of a row that is a centre.


class _Rank(NamedTuple):
    """A place in the order of picking: by descending distance, and then by index."""

    distance: float
    row: int

    def is_reached_by(self, distances: Any, rows: Any) -> Any:
        return (distances > self.distance) | ((distances == self.distance) & (rows <= self.row))


def _leading(rows: Array, distances: Array, count: int) -> tuple[Array, _Rank]:
    """The first `count` of some ascending rows in `_Rank`'s order, and the rank of the last one."""
    least = np.partition(distances, -count)[-count]
    is_kept = distances > least
    tied = np.flatnonzero(distances == least)[: count - np.count_nonzero(is_kept)]
    is_kept[tied] = True
    return rows[is_kept], _Rank(least, rows[tied[-1]])


class _Traversal:
    def __init__(self, table: Table, metric: Metric, first: int) -> None:
        self._table = table
        self._metric = metric
        self.centres = [first]
        self.bounds = np.full(len(table), np.inf)
        self.bounds[first] = _CHOSEN
        self._n_seen = np.zeros(len(table), np.int64)  # The centres that each bound accounts for.

    def _take(self, rows: Array, run: Run) -> Table:
        table = self._table
        return table.take(rows) if table.is_sparse else table.holding(table.block(rows, run))

    def update(self, rows: Array, run: Run) -> None:
        """Make these bounds exact. Rows that have missed about as many centres share a search."""
        octaves = np.frexp(len(self.centres) - self._n_seen[rows])[1]
        step = (
            TUNING.chunk_bytes // self._table.row_bytes if not self._table.is_sparse else len(rows)
        )
        for octave in np.flatnonzero(np.bincount(octaves)[1:]) + 1:
            stale = rows[octaves == octave]
            missed = np.sort(self.centres[self._n_seen[stale].min() :])
            dataset = Dataset(self._take(missed, run), self._metric)
            for span in run.spans(len(stale), step):
                distances, _ = find_top_k(dataset, self._take(stale[span], run), 1, NEAREST, run)
                self.bounds[stale[span]] = np.minimum(self.bounds[stale[span]], distances[:, 0])
        self._n_seen[rows] = len(self.centres)

    def pick(self, rows: Array, limit: _Rank, n: int, run: Run) -> None:
        """Pick centres among rows whose bounds are exact, until the next falls behind the limit."""
        metric, table, _ = as_searched(self._metric, self._table, self._table)
        queries = metric.prepare(table.block(rows, run), 1, queries=True)
        distances = self.bounds[rows]
        while len(self.centres) < n:
            best = distances.argmax()
            if distances[best] == _CHOSEN or not limit.is_reached_by(distances[best], rows[best]):
                break
            self.centres.append(row := int(rows[best]))
            centre = metric.prepare(table.block(slice(row, row + 1), run), 1, queries=False)
            np.minimum(
                distances, metric.measure(queries, centre, 1, run.workers)[:, 0], out=distances
            )
            distances[best] = _CHOSEN
        self.bounds[rows] = distances
        self._n_seen[rows] = len(self.centres)


def _traverse(table: Table, metric: Metric, n: int, first: int, run: Run) -> Array:
    traversal = _Traversal(table, metric, first)
    quiet = run.without_progress()
    everyone = np.arange(len(table))
    n_to_update = len(table)
    while (n_before := len(traversal.centres)) < n:
        rows, limit = _leading(everyone, traversal.bounds, n_to_update)
        traversal.update(rows, quiet)
        rows = rows[limit.is_reached_by(traversal.bounds[rows], rows)]
        if len(rows) >= _CANDIDATES:
            rows, limit = _leading(rows, traversal.bounds[rows], _CANDIDATES)
            n_to_update = max(n_to_update // 2, _CANDIDATES)
        elif len(rows) < _CANDIDATES // 2:  # Most of the bounds were far too high.
            n_to_update = min(2 * n_to_update, len(table))
        if len(rows):
            traversal.pick(rows, limit, n, quiet)
        run.advance((len(traversal.centres) - n_before) / n)
    return np.array(traversal.centres, np.int64)


@default_float_errors
def k_centers(
    X: ArrayLike,
    n: int,
    *,
    metric: MetricName = "euclidean",
    first: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Array:
    """Choose n rows that cover the data: each is the row furthest from all those chosen before it.

    This is Gonzalez's method. Under a true metric, no row is then more than twice as far from a
    centre as the worst row would be under the best possible choice.

    Parameters
    ----------
    X : array-like of shape (rows, d)
    n : int
    metric : str or function, default="euclidean"
        As for `nearest`.
    first : int, default=0
        The row to start from.
    n_jobs, progress : optional
        As for `nearest`.
    **params
        The metric's parameters.

    Returns
    -------
    ndarray of shape (n,)
        Distinct indices, in the order chosen. Equal distances go to the lower index.

    Raises
    ------
    ValueError
        If `X` or the metric is bad, `n` is more than the rows, or `first` is not one of them.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.k_centers([[0], [1], [4], [10]], 3).tolist()
    [0, 3, 2]
    """
    table = table_for(metric, X, "X")
    if (n := check_count(n, "n")) > len(table):
        raise ValueError(f"n={n} is too large: X has only {len(table)} rows.")
    if (first := check_count(first, "first", 0)) >= len(table):
        raise ValueError(f"first={first} is not a row of X, which has {len(table)}.")
    require_own_nearest(metric, params)
    with Run(n_jobs, progress) as run:
        table.check(run)
        return _traverse(table, fit_metric(metric, params, table, run), n, first, run)
