"""Choosing which training rows to keep: condensing and editing."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastproto._data.arrays import as_table
from fastproto._data.table import Table
from fastproto._estimators.neighbors.predictor import answer, queries_per_chunk
from fastproto._estimators.targets import as_targets
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.catalogue import MetricName, allows_nan, definition_of, resolve
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import suited
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import NO_FILTER, LeaveOut, by_label
from fastproto._search.prototypes import Prototypes, check_k
from fastproto._search.ranking import Ranker
from fastproto._search.reducers.class_prototypes import TrainingLabels, Vote
from fastproto._search.reducers.weighting import equal_weights

__all__ = ["condense", "edit"]

_SHARE_OF_A_ROUND = 0.1  # of what is left of the progress bar
_LIST_FOR_TIES = 6


def _from_themselves(table: Table, metric: Metric, run: Run) -> Array:
    """Not every metric puts a row at 0 from itself. Cosine does not, for a row of zeros."""
    metric, rows, _ = suited(metric, table, table)
    blocks = (
        block
        for _, block in rows.blocks(run, TUNING.stream_bytes // (8 * metric.prepared_width + 8))
    )
    return np.concatenate([metric.paired(block, block, run.workers)[:, 0] for block in blocks])


class _Contacts:
    """Each row's nearest kept row of its own class, its *friend*, and of any other, its *rival*.

    Only the nearer of the two decides whether a row is right, so the other may be out of date.
    """

    def __init__(self, table: Table, metric: Metric, class_numbers: Array, run: Run) -> None:
        self._table, self._metric, self._classes = table, metric, class_numbers
        self._floors = _from_themselves(table, metric, run.without_progress())
        self._friends, self.rivals = (TopK.empty(len(table), 1, NEAREST) for _ in range(2))

    def wrong(self) -> Array:
        """A mask of the rows that no friend is strictly nearest to, and that it would help to keep.

        Keeping a row is of no use if its class is already as near to it as it is itself.
        """
        own, rival = self._friends.scores[:, 0], self.rivals.scores[:, 0]
        return (own >= rival) & (own > self._floors)

    def add(self, kept: Array, run: Run) -> None:
        """One search for the nearest two serves both lists, unless a tie could hide a third.

        Such rows get a longer list, and if that is all ties too, a search with a filter.
        """
        table, classes, quietly = self._table, self._classes, run.without_progress()
        ranker = Ranker(table, self._metric, kept, keep=False)
        distances, ids = self._nearest(ranker, table, 2, run)
        so_far = np.minimum(self._friends.scores, self.rivals.scores)[:, 0]
        rows = np.flatnonzero(distances[:, 0] <= so_far)
        unsure = self._take_in(rows, distances.take(rows, axis=0), ids.take(rows, axis=0))
        if len(kept) <= 2 or not len(unsure):
            return
        if len(unsure) * (table.row_bytes + 16 * _LIST_FOR_TIES) <= TUNING.chunk_bytes:
            found = self._nearest(ranker, table.take(unsure), _LIST_FOR_TIES, quietly)
            unsure = self._take_in(unsure, *found)
        if len(unsure):
            for contacts, wants_same in (self._friends, True), (self.rivals, False):
                best = TopK.empty(len(table), 1, NEAREST)
                ranker.improve(
                    best, table, by_label(classes, classes, wants_same=wants_same), quietly, unsure
                )
                _replace_worse(contacts, unsure, best.scores[unsure, 0], best.ids[unsure, 0])

    def _nearest(self, ranker: Ranker, rows: Table, k: int, run: Run) -> tuple[Array, Array]:
        return ranker.top_k(rows, min(k, len(ranker)), NEAREST, NO_FILTER, run).finish(self._metric)

    def _take_in(self, rows: Array, distances: Array, ids: Array) -> Array:
        """Note these rows' nearest. Returns the rows whose lists are ties that may hide another."""
        nearest, own = distances[:, 0].copy(), self._classes.take(rows)
        has_friend, has_rival = np.zeros((2, len(rows)), bool)
        tied = np.arange(len(rows))
        for column in range(ids.shape[1]):
            tied = tied[distances[:, column].take(tied) == nearest.take(tied)] if column else tied
            found = ids[:, column].take(tied)
            is_friend = self._classes.take(found) == own.take(tied)
            for contacts, has_one, is_one in (
                (self._friends, has_friend, is_friend),
                (self.rivals, has_rival, ~is_friend),
            ):
                has_one[places := tied[is_one]] = True
                _replace_worse(contacts, rows.take(places), nearest.take(places), found[is_one])
        # A friend that ties with rivals matters only at the floor.
        needs_friend = ~has_friend[tied] & (nearest[tied] <= self._floors[rows[tied]])
        return rows[tied[needs_friend | ~has_rival[tied]]]


def _replace_worse(contacts: TopK, rows: Array, distances: Array, ids: Array) -> None:
    scores, old_ids = contacts.scores[:, 0], contacts.ids[:, 0]
    old = scores.take(rows)
    is_better = (distances < old) | ((distances == old) & (ids < old_ids.take(rows)))
    rows = rows[is_better]
    scores[rows], old_ids[rows] = distances[is_better], ids[is_better]


def _middle_of_each_cell(rows: Array, class_numbers: Array, rivals: TopK) -> Array:
    """A cell is the rows that share a class and a nearest rival. They go by distance from that."""
    n_rows = len(class_numbers)
    # NumPy sorts integers of up to 16 bits by radix, which is several times as quick.
    rival_ids = np.minimum(rivals.ids[rows, 0], n_rows).astype(np.min_scalar_type(n_rows))
    order = np.lexsort((rivals.scores[rows, 0], class_numbers[rows], rival_ids))
    classes, rival_ids = class_numbers[rows[order]], rival_ids[order]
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
    table = as_table(X, "X", allows_nan=allows_nan(metric))
    numbers = as_targets(y, len(table)).class_numbers
    if definition_of(metric, params).may_be_negative and not callable(metric):
        raise ValueError(f"Under metric={metric!r} a row is not its own nearest. Use 'cosine'.")
    with Run(n_jobs, progress) as run:
        table.check(run)
        contacts = _Contacts(table, resolve(metric, params, table, run), numbers, run)
        is_kept, wrong, left = np.zeros(len(table), bool), np.arange(len(table)), 1.0
        while len(wrong):
            added = _middle_of_each_cell(wrong, numbers, contacts.rivals)
            share = left * _SHARE_OF_A_ROUND  # The rounds are not known beforehand.
            with run.stage(share):
                contacts.add(added, run)
            is_kept[added], left = True, left - share
            wrong = np.flatnonzero(contacts.wrong() & ~is_kept)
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
    table = as_table(X, "X", allows_nan=allows_nan(metric))
    labels = as_targets(y, len(table))
    vote = Vote(check_k(k, len(table), leaves_one_out=True), equal_weights, False)
    training, kept = TrainingLabels(labels.class_numbers, len(labels.classes), None), []
    with Run(n_jobs, progress) as run:
        table.check(run)
        prototypes = Prototypes(table, resolve(metric, params, table, run), None, keep=False)
        for span in run.spans(len(table), queries_per_chunk(vote.request, prototypes)):
            rows = (chunk := table.chunk(span)).row_indices
            found = answer(vote.request, prototypes, chunk, run, LeaveOut(rows))
            kept.append(
                rows[vote.decide(found, chunk, training, run) == labels.class_numbers[span]]
            )
    return np.concatenate(kept)
