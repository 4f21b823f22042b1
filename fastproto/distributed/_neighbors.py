"""Answering a reducer's request from a training set that no one worker holds.

Each block answers the request for its own rows, and the lists are merged. An id holds a row's class
number as well as its index, so labels travel with the lists. The reducer then runs on
a small training set of just the rows that were found.
"""

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import rows_with_weight
from fastproto._data.column_types import conformed
from fastproto._data.labels import Labels
from fastproto._data.table import Table
from fastproto._estimators.held_out.answers import MARGINS, details_of
from fastproto._estimators.neighbors.predictor import NeighborSpec
from fastproto._jit import Array, Run
from fastproto._metrics.metric import Metric
from fastproto._search.by_class import ClassPartition, RowIds
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.collectors.top_k import TopK
from fastproto._search.dataset import Dataset
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter, by_label
from fastproto._search.reducers.class_weights import ClassTotals
from fastproto._search.reducers.reducer import NeighborLists, Reducer, TrainingData
from fastproto.distributed._blocks import Blocks, gather, joined_table
from fastproto.distributed._pairs import Side, Skipping, all_pairs
from fastproto.distributed._search import finished, lazy_metric
from fastproto.distributed._tasks import Lazy, later, opaque

_GATHERED_CELLS = 2**22  # The neighbours' cells that one task is sent, for each class.
_SPARSE_ROW_CELLS = 512  # A guess, since no block has been read when the tasks are made.


class TrainingSet(NamedTuple):
    blocks: Blocks
    class_numbers: list[Lazy]  # for each block
    classes: Lazy
    weights: Array | None = None  # These three are for all the rows.
    groups: Array | None = None
    targets: Array | None = None  # a regressor's


class _Setting(NamedTuple):
    """What every task of one call needs."""

    reducer: Reducer
    row_ids: RowIds
    metric: Metric
    weights: Array | None
    groups: Array | None
    targets: Array | None
    leaves_out: bool  # Whether the queries are the training rows.
    n_jobs: int
    wanted: str  # The details that `_decide` gives, if it is told the queries' own classes.
    totals: ClassTotals | None = None


def _setting(
    reducer: Reducer, n_rows: int, classes: Array, numbers: list[Array], metric: Metric, *rest: Any
) -> _Setting:
    """`numbers` has each block's class numbers, if the reducer needs their totals."""
    reducer.check_metric(metric)
    row_ids = RowIds(n_rows, len(classes), reducer.request.ties_by_class)
    setting = _Setting(reducer, row_ids, metric, *rest)
    if not numbers:
        return setting
    totals = ClassTotals(Labels(classes, np.concatenate(numbers)), setting.weights)
    return setting._replace(
        totals=totals.leaving_out(setting.groups) if setting.leaves_out else totals
    )


def _search_block(
    queries: Table,
    query_classes: Array | None,
    table: Table,
    class_numbers: Array,
    only: Array | None,
    setting: _Setting,
) -> TopK:
    """A list for each query or, for a per-class request, for each query and then each class."""
    queries = conformed(queries, table.types, table.name)
    request = setting.reducer.request
    row_ids = setting.row_ids
    run = Run(setting.n_jobs)
    rows = table.row_indices
    weights = setting.weights
    groups = setting.groups
    ids = row_ids.pack(rows, class_numbers)
    k = min(request.k, row_ids.n_rows)
    members = None if weights is None else rows_with_weight(weights[rows])
    row_filter: RowFilter = NO_FILTER
    if groups is not None:  # That filter goes by places in the block, so the ids come afterwards.
        row_filter = by_label(groups[rows], groups[queries.row_indices], wants_same=False)
    elif setting.leaves_out and query_classes is not None:
        row_filter = LeaveOut(row_ids.pack(queries.row_indices, query_classes))
    searched_ids = ids if groups is None else None
    if request.per_class:
        classes = class_numbers, row_ids.n_classes
        partition = ClassPartition(table, [setting.metric], *classes, members, ids=searched_ids)
        best = partition.top_k_of_all(queries, k, request.sign, row_filter, run)
    else:
        best = TopK(len(queries), k, request.sign)
        Dataset(table, setting.metric, members, ids=searched_ids).search(
            queries, best, row_filter, run, only
        )
        best.compact(run)
    if groups is not None:
        best.ids = np.where(best.ids == VACANT, VACANT, ids.take(best.ids, mode="clip"))
    return best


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
    all_indices = setting.row_ids.indices(ids)
    is_filled = ids != VACANT
    indices, firsts = np.unique(all_indices[is_filled], return_index=True)
    places = np.where(is_filled, np.searchsorted(indices, all_indices), VACANT)
    class_numbers = setting.row_ids.class_numbers(ids[is_filled][firsts])
    return _Results(distances, places, indices, class_numbers)


def _decide(
    queries: Table, own: Array | None, span: slice, results: _Results, setting: _Setting, *rows: Any
) -> Array:
    """The reducer's decisions or, given the queries' `own` classes, those and then details."""
    n_classes = setting.row_ids.n_classes
    metric = setting.metric
    run = Run(setting.n_jobs)
    table = joined_table(metric.allows_nan, *rows) if rows else None
    weights = None if setting.weights is None else setting.weights[results.indices]
    targets = None if setting.targets is None else setting.targets[results.indices]
    training = TrainingData(
        results.class_numbers, n_classes, weights, table, metric, targets, setting.totals
    )
    found = NeighborLists(results.distances, results.places, np.arange(n_classes))
    if not setting.reducer.request.per_class:
        found = NeighborLists(results.distances[:, 0], results.places[:, 0])
    decision = setting.reducer.reduce([found], queries.chunk(span), training, run)
    if own is None:
        return decision.predictions
    return np.column_stack(
        [decision.predictions, details_of(decision, setting.wanted, own[span], run)]
    )


def neighbor_decisions(
    spec: NeighborSpec,
    training: TrainingSet,
    queries: Blocks | None,
    own_classes: list[Lazy] | None,
    n_jobs: int,
    wanted: str = MARGINS,
) -> list[Lazy]:
    """What `_decide` gives for each block of queries or, without any, of left-out rows."""
    blocks, class_numbers, classes, weights, groups, targets = training
    n_rows = len(blocks.outline)
    reducer = spec.reducer.with_weights(weights)
    counts = np.sign(weights) if weights is not None and spec.weighs_votes else weights
    metric = lazy_metric(spec.metric, spec.metric_params, blocks, n_jobs, counts)
    rest = metric, opaque(weights), opaque(groups), opaque(targets), queries is None, n_jobs
    counted = class_numbers if reducer.needs_totals else []
    setting = later(_setting, opaque(reducer), n_rows, classes, counted, *rest, opaque(wanted))
    request = reducer.request
    held = Side(blocks, class_numbers)
    asked = blocks if queries is None else queries
    query_side = held if queries is None else Side(queries, [None] * len(queries.tables))
    may_skip = request.sign == NEAREST and not request.per_class
    skipping = Skipping(metric, n_jobs) if may_skip else None
    lists = all_pairs(_search_block, query_side, held, [setting], skipping)

    def decide(table: Lazy, own: Lazy, n_queries: int, best: Lazy) -> Lazy:
        merged = later(finished, best, metric)
        pieces = []
        outline = blocks.outline
        cells_per_row = (
            min(outline.width, _SPARSE_ROW_CELLS) if outline.is_sparse else outline.width
        )
        cells_per_query = min(request.k, n_rows) * cells_per_row
        step = max(1, _GATHERED_CELLS // cells_per_query) if request.needs_rows else n_queries
        for start in range(0, n_queries, step):
            span = opaque(slice(start, start + step))
            results = later(_results, merged, n_queries, span, setting)
            # The rows themselves are fetched, so that sums of them have the same order as locally.
            sources = blocks.tables if request.needs_rows else []
            indices = results.indices
            rows = [later(gather, source, indices) for source in sources]
            pieces.append(later(_decide, table, own, span, results, setting, *rows))
        return later(np.concatenate, pieces)

    owns = own_classes or [None] * len(lists)
    return list(map(decide, asked.tables, owns, map(len, asked.spans), lists))
