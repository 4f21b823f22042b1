"""Answering a neighbour rule's request from a training set that no one worker holds.

Each block answers the request for its own rows, and the lists are merged. An id holds a row's class
number as well as its index, so labels travel with the lists. The rule's own `decide` then runs on
a small training set of just the rows that were found.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.metric import Metric
from fastproto._search.by_class import ClassSearch
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter
from fastproto._search.prototypes import RowIds
from fastproto._search.ranking import Ranker
from fastproto.classifiers._neighbor_rules import Found, NeighborRule, Training
from fastproto.classifiers._recipes import NeighborRecipe
from fastproto.distributed._blocks import Blocks, Lazy, later, opaque
from fastproto.distributed._search import all_pairs, finished, lazy_metric

_GATHERED_CELLS = 2**22  # The neighbours' cells that one task is sent, for each class.
_SPARSE_ROW_CELLS = 512  # A guess, since no block has been read when the tasks are made.


class _Setting(NamedTuple):
    """What every task of one call needs."""

    rule: NeighborRule
    row_ids: RowIds
    metric: Metric
    n_jobs: int


def _setting(
    rule: NeighborRule, n_rows: int, classes: Array, metric: Metric, n_jobs: int
) -> _Setting:
    return _Setting(rule, RowIds(n_rows, len(classes), rule.request.ties_by_class), metric, n_jobs)


def _search_block(
    queries: Table,
    query_classes: Array | None,
    table: Table,
    class_numbers: Array,
    setting: _Setting,
) -> TopK:
    """A list for each query or, for a per-class request, for each query and then each class.

    The queries' classes are given when they are training rows, each to be hidden from itself.
    """
    request, row_ids, run = setting.rule.request, setting.row_ids, Run(setting.n_jobs)
    hidden: RowFilter = NO_FILTER
    if query_classes is not None:
        hidden = LeaveOut(row_ids.pack(queries.row_indices, query_classes))
    ids, k = row_ids.pack(table.row_indices, class_numbers), min(request.k, row_ids.n_rows)
    if not request.per_class:
        ranker = Ranker(table, setting.metric, ids=ids, keep=False)
        return ranker.top_k(queries, k, request.sign, hidden, run)
    classes = ClassSearch(
        table, [setting.metric], class_numbers, row_ids.n_classes, ids=ids, keep=False
    )
    scores, found_ids = classes.search_all(queries, k, request.sign, hidden, run)
    return TopK(scores.reshape(-1, k), found_ids.reshape(-1, k), request.sign)


class _Results(NamedTuple):
    """For some queries: (m, lists, k) distances, and where their rows are among those found."""

    distances: Array
    places: Array
    indices: Array  # of the distinct rows found, in the whole training set; ascending
    class_numbers: Array  # of the same rows


def _results(
    merged: tuple[Array, Array], n_queries: int, span: slice, setting: _Setting
) -> _Results:
    distances, ids = (each.reshape(n_queries, -1, each.shape[1])[span] for each in merged)
    all_indices, is_filled = setting.row_ids.indices(ids), ids != VACANT
    indices, firsts = np.unique(all_indices[is_filled], return_index=True)
    places = np.where(is_filled, np.searchsorted(indices, all_indices), VACANT)
    class_numbers = setting.row_ids.class_numbers(ids[is_filled][firsts])
    return _Results(distances, places, indices, class_numbers)


def _gather(table: Table, indices: Array) -> Any:
    """Those of the ascending training rows that this block holds."""
    first, stop = np.searchsorted(indices, [table.first_row, table.first_row + len(table)])
    if table.is_sparse:
        return table.values[indices[first:stop] - table.first_row]
    if first == stop:
        return np.empty((0, table.width), table.dtype)
    return table.block(indices[first:stop] - table.first_row, Run(1))


def _decide(queries: Table, span: slice, results: _Results, setting: _Setting, *rows: Any) -> Array:
    n_classes, metric, table = setting.row_ids.n_classes, setting.metric, None
    if rows:
        is_sparse = any(map(issparse, rows))
        joined = csr_array(vstack([*map(csr_array, rows)])) if is_sparse else np.concatenate(rows)
        table = checked_table(joined, "X", allows_nan=metric.allows_nan)
        table.is_mostly_zeros = is_sparse
    training = Training(results.class_numbers, n_classes, None, table, metric)
    found = Found(results.distances, results.places, np.arange(n_classes))
    if not setting.rule.request.per_class:
        found = Found(results.distances[:, 0], results.places[:, 0])
    return setting.rule.decide([found], queries.chunk(span), training, Run(setting.n_jobs))[:, 0]


def neighbor_winners(
    recipe: NeighborRecipe,
    training: Blocks,
    class_numbers: list[Lazy],
    classes: Lazy,
    queries: Blocks | None,
    n_jobs: int,
) -> list[Lazy]:
    """The winning class numbers for each block of queries or, without any, of left-out rows."""
    n_rows, request = len(training.outline), recipe.rule.request
    recipe.check_rows(n_rows, leaves_one_out=queries is None)
    metric = lazy_metric(recipe.metric, recipe.metric_params, training, n_jobs)
    setting = later(_setting, opaque(recipe.rule), n_rows, classes, metric, n_jobs)
    training_blocks = list(zip(training.tables, class_numbers, strict=True))
    asked = training if queries is None else queries
    query_blocks = training_blocks if queries is None else [(table, None) for table in asked.tables]
    lists = all_pairs(_search_block, query_blocks, training_blocks, setting)

    def decide(table: Lazy, n_queries: int, best: Lazy) -> Lazy:
        merged, pieces = later(finished, best, metric), []
        outline = training.outline
        cells_per_row = (
            min(outline.width, _SPARSE_ROW_CELLS) if outline.is_sparse else outline.width
        )
        cells_per_query = min(request.k, n_rows) * cells_per_row
        step = max(1, _GATHERED_CELLS // cells_per_query) if request.needs_rows else n_queries
        for start in range(0, n_queries, step):
            span = opaque(slice(start, start + step))
            results = later(_results, merged, n_queries, span, setting)
            # The rows themselves are fetched, so that sums of them have the same order as locally.
            sources, indices = training.tables if request.needs_rows else [], results.indices
            rows = [later(_gather, source, indices) for source in sources]
            pieces.append(later(_decide, table, span, results, setting, *rows))
        return later(np.concatenate, pieces)

    return list(map(decide, asked.tables, map(len, asked.spans), lists))
