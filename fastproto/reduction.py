"""Choosing which training rows to keep: condensing and editing."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastproto._data.table import Table
from fastproto._estimators.neighbors.predictor import NeighborPredictor
from fastproto._estimators.neighbors.source import DatasetSource
from fastproto._estimators.targets import as_targets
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
from fastproto._search.collectors.own_and_other import OTHER, OWN, OwnAndOther
from fastproto._search.collectors.top_k import TopK
from fastproto._search.dataset import Dataset, check_k, find_top_k
from fastproto._search.filters import by_label
from fastproto._search.reducers.reducer import TrainingData
from fastproto._search.reducers.votes import Vote, equal_weights

__all__ = ["condense", "edit"]

_SHARE_OF_A_ROUND = 0.1  # of what is left of the progress bar
_LIST_FOR_TIES = 6


def _from_themselves(table: Table, metric: Metric, run: Run) -> Array:
    """Not every metric puts a row at 0 from itself. Cosine does not, for a row of zeros."""
    metric, rows, _ = as_searched(metric, table, table)
    blocks = (
        block
        for _, block in rows.blocks(run, TUNING.stream_bytes // (8 * metric.prepared_width + 8))
    )
    return np.concatenate([metric.paired(block, block, run.workers)[:, 0] for block in blocks])


class _NearestKept:
    """Each row's nearest kept row in its own class, and in any other.

    Only the nearer of the two decides whether a row is right, so the further may be out of date.
    """

    def __init__(self, table: Table, metric: Metric, class_numbers: Array, run: Run) -> None:
        self._table = table
        self._metric = metric
        self._classes = class_numbers
        self._floors = _from_themselves(table, metric, run.without_progress())
        self.sides = OwnAndOther(class_numbers)

    def wrong(self) -> Array:
        """A mask of the rows whose own class is not strictly nearest, and which it helps to keep.

        Keeping a row is of no use if its class is already as near to it as it is itself.
        """
        own, other = self.sides.distances
        return (own >= other) & (own > self._floors)

    def add(self, kept: Array, run: Run) -> None:
        """One search for the nearest two serves both sides, unless a tie could hide a third.

        Such rows get a longer list, and if that is all ties too, a search with a filter.
        """
        table, classes = self._table, self._classes
        quiet = run.without_progress()
        dataset = Dataset(table, self._metric, kept)
        distances, ids = find_top_k(dataset, table, min(2, len(kept)), NEAREST, run)
        rows = np.flatnonzero(distances[:, 0] <= np.minimum(*self.sides.distances))
        unsure = self._offer(rows, distances.take(rows, axis=0), ids.take(rows, axis=0))
        if len(kept) <= 2 or not len(unsure):
            return
        if len(unsure) * (table.row_bytes + 16 * _LIST_FOR_TIES) <= TUNING.chunk_bytes:
            length = min(_LIST_FOR_TIES, len(kept))
            unsure = self._offer(
                unsure, *find_top_k(dataset, table.take(unsure), length, NEAREST, quiet)
            )
        for side in (OWN, OTHER) if len(unsure) else ():
            best = TopK(len(table), 1, NEAREST)
            dataset.search(
                table, best, by_label(classes, classes, wants_same=side == OWN), quiet, unsure
            )
            self.sides.offer(side, unsure, best.scores[unsure, 0], best.ids[unsure, 0])

    def _offer(self, rows: Array, distances: Array, ids: Array) -> Array:
        """Offer these rows' nearest.

        Returns the rows whose lists are ties that may hide another.
        """
        nearest = distances[:, 0].copy()
        own_classes = self._classes.take(rows)
        is_found = np.zeros((2, len(rows)), bool)
        tied = np.arange(len(rows))
        for column in range(ids.shape[1]):
            tied = tied[distances[:, column].take(tied) == nearest.take(tied)] if column else tied
            found = ids[:, column].take(tied)
            is_own = self._classes.take(found) == own_classes.take(tied)
            for side, is_on_side in (OWN, is_own), (OTHER, ~is_own):
                is_found[side][places := tied[is_on_side]] = True
                self.sides.offer(side, rows.take(places), nearest.take(places), found[is_on_side])
        # A tie between the row's own class and another matters only at the floor.
        needs_own = ~is_found[OWN][tied] & (nearest[tied] <= self._floors[rows[tied]])
        return rows[tied[needs_own | ~is_found[OTHER][tied]]]


def _middle_of_each_cell(rows: Array, class_numbers: Array, sides: OwnAndOther) -> Array:
    """A cell is the rows that share a class and a nearest rival. They go by distance from that."""
    n_rows = len(class_numbers)
    # NumPy sorts integers of up to 16 bits by radix, which is several times as quick.
    rival_ids = np.minimum(sides.ids[OTHER][rows], n_rows).astype(np.min_scalar_type(n_rows))
    order = np.lexsort((sides.distances[OTHER][rows], class_numbers[rows], rival_ids))
    classes = class_numbers[rows[order]]
    rival_ids = rival_ids[order]
    is_first = np.append(True, (classes[1:] != classes[:-1]) | (rival_ids[1:] != rival_ids[:-1]))
    bounds = np.append(np.flatnonzero(is_first), len(rows))
    return np.sort(rows[order[(bounds[:-1] + bounds[1:] - 1) // 2]])


@default_float_errors
def condense(
    X: ArrayLike,
    y: ArrayLike,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Array:
    """A small subset on which 1-NN classifies every row of `X` correctly.

    Each row is strictly nearer to a kept row of its own class than to any other, so it does not
    matter how ties are broken. Rows that are identical but differ in label are the exception.

    Parameters
    ----------
    X : array-like of shape (n, d)
    y : array-like of shape (n,)
    metric : str or function, default="euclidean"
        Any that `nearest` takes, but "inner_product". An omitted `V` or `VI` is estimated from `X`.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.
    **params
        The metric's.

    Returns
    -------
    ndarray of int64
        The indices of the rows to keep, ascending.

    Raises
    ------
    ValueError
        If an argument is bad.

    See Also
    --------
    edit : Drops the noisy rows, which condensing would keep. Call it first.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.condense([[0], [1], [2], [10], [11], [12]], list("aaabbb")).tolist()
    [1, 4]
    """
    table = table_for(metric, X, "X")
    numbers = as_targets(y, len(table)).class_numbers
    require_own_nearest(metric, params)
    with Run(n_jobs, progress) as run:
        table.check(run)
        nearest_kept = _NearestKept(table, fit_metric(metric, params, table, run), numbers, run)
        is_kept = np.zeros(len(table), bool)
        wrong = np.arange(len(table))
        left = 1.0
        while len(wrong):
            added = _middle_of_each_cell(wrong, numbers, nearest_kept.sides)
            share = left * _SHARE_OF_A_ROUND  # The rounds are not known beforehand.
            with run.stage(share):
                nearest_kept.add(added, run)
            is_kept[added] = True
            left = left - share
            wrong = np.flatnonzero(nearest_kept.wrong() & ~is_kept)
    return np.flatnonzero(is_kept).astype(np.int64)


@default_float_errors
def edit(
    X: ArrayLike,
    y: ArrayLike,
    k: int = 3,
    *,
    metric: MetricName = "euclidean",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Array:
    """The rows that the vote of their k nearest others gets right, which is Wilson's rule.

    Parameters
    ----------
    X : array-like of shape (n, d)
    y : array-like of shape (n,)
    k : int, default=3
        A tied vote goes to the earlier class, as in `KNeighborsClassifier`.
    metric : str or function, default="euclidean"
        Any that `nearest` takes.
    n_jobs, progress, **params
        As for `condense`.

    Returns
    -------
    ndarray of int64
        The indices of the rows to keep, ascending. A class may lose all its rows.

    Raises
    ------
    ValueError
        If an argument is bad, or there are no more than k rows.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.edit([[0], [1], [2], [3], [10], [11], [12]], list("abaabbb")).tolist()
    [0, 2, 3, 4, 5, 6]
    """
    table = table_for(metric, X, "X")
    labels = as_targets(y, len(table))
    vote = Vote(check_k(k, len(table), leaves_one_out=True), equal_weights, False)
    training = TrainingData(labels.class_numbers.astype(np.int64), len(labels.classes), None)
    with Run(n_jobs, progress) as run:
        table.check(run)
        source = DatasetSource(table, fit_metric(metric, params, table, run), is_reused=False)
        winners = NeighborPredictor(source, training, vote).predict(None, run)
    return np.flatnonzero(winners == labels.class_numbers).astype(np.int64)
