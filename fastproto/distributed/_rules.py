"""The neighbour rules over a training set that no one worker holds.

A prototype is reported by an id that holds both its row and its class, so labels travel with the
top-k lists. The id's leading part decides ties: the row for the vote, else the class.
"""

from typing import Any, NamedTuple

import numpy as np

from fastproto._engines.best import FURTHEST, NEAREST, Best
from fastproto._engines.metric import Metric
from fastproto._engines.rules import class_members
from fastproto._engines.searcher import Searcher
from fastproto._engines.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._kernels.topk import VACANT
from fastproto._prototypes import check_k
from fastproto.classifiers._med_rules import distances_to_means
from fastproto.classifiers.knn import KNeighborsClassifier
from fastproto.distributed._blocks import Lazy, Sharded, later, opaque
from fastproto.distributed._search import all_pairs, best_of, finished, lazy_metric
from fastproto.metrics import estimator_params

_GATHERED_CELLS = 2**22  # Neighbours' cells that "k_nearest" brings to one task, for each class.


class _Rule(NamedTuple):
    name: str  # "vote", or a kind of MED prototype
    k: int
    size: int  # of all the training rows
    n_jobs: int

    def ids(self, table: Table, codes: Array, classes: Array) -> Array:
        if self.name == "vote":
            return table.positions * len(classes) + codes
        return codes.astype(np.int64) * self.size + table.positions


def _search_block(
    queries: Table,
    own: Array | None,
    table: Table,
    codes: Array,
    classes: Array,
    metric: Metric,
    rule: _Rule,
) -> Best:
    """Lists for each query or, under the per-class rules, for each class and then query."""
    skip = None if own is None else rule.ids(queries, own, classes)
    ids = rule.ids(table, codes, classes)
    groups: Any = [None] if rule.name in ("vote", "nearest") else class_members(codes, len(classes))
    sign = FURTHEST if rule.name == "furthest" else NEAREST
    searchers = (Searcher(table, metric, members, ids=ids, keep=False) for members in groups)
    bests = [best_of(searcher, queries, rule.k, sign, skip, rule.n_jobs) for searcher in searchers]
    return Best(
        np.concatenate([b.scores for b in bests]), np.concatenate([b.indices for b in bests]), sign
    )


def _winners(best: Best, classes: Array, rule: _Rule, model: Any) -> Array:
    distances, ids = finished(best)
    if rule.name == "vote":
        return model._winners(
            ids % len(classes), model._vote_weights(distances, None), len(classes), 1
        )
    if rule.name == "nearest":
        return ids[:, 0] // rule.size
    return np.where(ids == VACANT, np.inf, distances).reshape(len(classes), -1).argmin(axis=0)


def _member_rows(best: Best, classes: Array, rule: _Rule) -> Array:
    """(C, m, k) training rows, nearest first."""
    _, ids = finished(best)
    return np.where(ids == VACANT, VACANT, ids % rule.size).reshape(len(classes), -1, rule.k)


def _gather(table: Table, rows: Array) -> Array:
    """Those of the sorted rows that this block holds."""
    first, stop = np.searchsorted(rows, [table.first_row, table.first_row + len(table)])
    return (
        table.block(rows[first:stop] - table.first_row, Run(1))
        if first < stop
        else np.empty((0, table.width), table.dtype)
    )


def _nearest_mean(
    queries: Table, members: Array, rows: Array, metric: Metric, *pieces: Array
) -> Array:
    table, run = Table(np.concatenate(pieces), "X", checked=True), Run(1)
    block, every = queries.block(slice(None), run), np.array([members.shape[2]])
    distances = [
        distances_to_means(
            metric, table, np.searchsorted(rows, own), (own != VACANT) * 1.0, block, every, run
        )
        for own in members
    ]
    return np.hstack(distances).argmin(axis=1)


def _local_mean_winners(
    best: Lazy,
    queries: Lazy,
    count: int,
    training: Sharded,
    classes: Lazy,
    metric: Lazy,
    rule: _Rule,
) -> Lazy:
    """Fetches the neighbours' rows, so that their sums are taken in the same order as locally."""
    members, parts = later(_member_rows, best, classes, opaque(rule)), []
    step = max(1, _GATHERED_CELLS // (rule.k * training.outline.width))
    for span in (slice(start, start + step) for start in range(0, count, step)):
        some = members[:, span]
        rows = later(np.unique, some)
        pieces = [later(_gather, table, rows) for table in training.tables]
        parts.append(later(_nearest_mean, queries.part(span), some, rows, metric, *pieces))
    return later(np.concatenate, parts)


def neighbour_winners(
    model: Any,
    training: Sharded,
    codes: list[Lazy],
    classes: Lazy,
    queries: Sharded | None,
    n_jobs: int,
) -> list[Lazy]:
    """For each block of queries, or else of left-out training rows, positions in `classes`."""
    count, asked = len(training.outline), training if queries is None else queries
    if isinstance(model, KNeighborsClassifier):
        model._check_vote()
        rule = _Rule(
            "vote", check_k(model.n_neighbors, count, queries is None, "n_neighbors"), count, n_jobs
        )
    else:
        k = min(model._checked_rule()["k"], count) if model.prototype == "k_nearest" else 1
        rule = _Rule(model._checked_rule()["prototype"], k, count, n_jobs)
    params = estimator_params(model.metric, model.p, model.metric_params)
    metric = lazy_metric(model.metric, params, training, n_jobs)
    own = codes if queries is None else [None] * len(asked.tables)
    sides = (
        list(zip(asked.tables, own, strict=True)),
        list(zip(training.tables, codes, strict=True)),
    )
    bests = all_pairs(_search_block, *sides, classes, metric, opaque(rule))
    if rule.name != "k_nearest":
        return [later(_winners, best, classes, opaque(rule), opaque(model)) for best in bests]
    return [
        _local_mean_winners(best, table, len(span), training, classes, metric, rule)
        for best, table, span in zip(bests, asked.tables, asked.spans, strict=True)
    ]
