"""The one entry to the search. Functions, segments, estimators and Dask blocks all call it.

`find_top_k` and `find_within` are the two searches that users ask for, with their arguments
checked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_radii
from fastproto._data.parameters import check_count
from fastproto._data.rows import Rows, as_rows
from fastproto._data.sampling import spread_indices
from fastproto._data.sparse_table import StoredEntries
from fastproto._data.table import Table, in_range
from fastproto._jit import TUNING, Array, Run, cached_property, default_float_errors, kernel_list
from fastproto._jit.bulk import compile_missing
from fastproto._jit.run import even_step
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import on_entries, reads_entries
from fastproto._search import planner, repeats, ties
from fastproto._search.collectors.collector import NEAREST, Collector, Search
from fastproto._search.collectors.top_k import TopK, padded
from fastproto._search.collectors.within import Forecast, MatchLists, Within, forecast_matches
from fastproto._search.engine import FORCED_ENGINE, RECORDERS, overridden
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter
from fastproto._search.job import IS_WARMING_UP
from fastproto._search.problem import problem_for
from fastproto._search.schedule import Scheduler
from fastproto._search.shards import Shards

# With fewer prototypes, checking the queries first would take too large a share of the search.
_PROTOTYPES_THAT_OUTWEIGH_A_CHECK = 4096
_ALL = slice(None)
_IDS_ARE_POSITIONS = np.empty(0, np.int64)


class Dataset:
    """Prototypes under a metric: a table's rows, or those of them in `members`.

    A row's id is its entry in `ids`, or else its index in the table. If the dataset `is_reused`,
    its plans, and whatever engines build on it, stay for later searches.

    Making one does almost nothing, since a small search takes only a few microseconds.
    """

    _fused_rows: tuple[Rows, Array] | None = None
    _warmed_copies = 0.0

    def __init__(
        self,
        table: Table,
        metric: Metric,
        members: Array | None = None,
        *,
        ids: Array | None = None,
        is_reused: bool = False,
    ) -> None:
        self.table = table
        self.metric = metric
        self._members = members
        self._ids = ids
        self.n_rows: int = table.values.shape[0] if members is None else len(members)
        self._wants_reuse = is_reused
        self._is_reused = is_reused and not table.is_too_large_to_copy
        self._cache = planner.PlanCache() if self._is_reused else planner.SHARED_PLANS
        # The rows that a fused search must convert. Reused float16 rows count, which limits how
        # many are ever cached as float32.
        if self._is_reused:
            is_ready = table.is_native or not table.holds_halves
        else:
            is_ready = table.is_native and members is None and metric.reads_raw_rows
        self._n_copied_rows = 0 if is_ready else self.n_rows

    def search(
        self,
        queries: Table,
        collector: Collector,
        row_filter: RowFilter,
        run: Run,
        only: Array | None = None,
    ) -> None:
        """Give the collector every pair that the filter allows and that it could want.

        `only` has the ascending indices of the queries to search for, if not all.
        """
        if not self._search_fused(queries, collector, row_filter, run, only):
            self._search_planned(Search(queries, collector, row_filter, only), run)

    # A search that is too small to repay planning is one compiled call.

    def _search_fused(
        self,
        queries: Table,
        collector: Collector,
        row_filter: RowFilter,
        run: Run,
        only: Array | None,
    ) -> bool:
        """Try a fused search. Returns False, and raises nothing, if it is too large or fails."""
        metric = self.metric
        if not row_filter.may_fuse or run.progress or FORCED_ENGINE.get():
            return False
        # Test for sparse rows first, because `fused_key` allocates a weight for each column.
        if self.table.is_mostly_zeros or not (kind := metric.fused_key):
            return False
        n_rows = self.n_rows
        if (shape := collector.list_shape(n_rows)) is None:
            return False
        length, ceiling = shape
        n_queries = queries.values.shape[0] if only is None else len(only)
        # The kernel finds any bad value itself, if it reads the rows as they are.
        reads_queries = metric.reads_raw_rows and queries.is_native and only is None
        copied_rows = n_queries * (not reads_queries) + self._n_copied_rows
        n_excluded = row_filter.max_excluded
        is_ranked = collector.is_ranked
        key = kind, n_rows, n_queries, length, copied_rows, n_excluded, is_ranked, TUNING.version
        if (plan := self._cache.plans.get(key)) is None:
            problem = problem_for(metric, n_rows, n_queries, collector, row_filter, 1)
            plan = planner.plan_fused(problem._replace(k=length), copied_rows, self._is_reused)
            plan = self._cache.add(key, plan or False)
        if not plan or (rows := self._fused_rows or self._prepare_rows()) is None:
            return False

        asked = None
        if reads_queries:
            asked = as_rows(queries.values)
        elif not reads_entries(metric, queries, self.table):
            asked = self._prepared(queries, only, are_queries=True)
        if asked is None:
            return False
        allowed = row_filter.record(_ALL if only is None else only)
        found = plan.search(asked, rows, allowed, metric.exact, collector.sign, ceiling, run)
        if found is None:
            return False
        for record in RECORDERS.get():
            record(plan.engine_name, n_rows, n_queries, queries.width, length, False, 0)
        return collector.add_lists(found, n_rows, only)

    @default_float_errors
    def _prepared(self, table: Table, rows: Array | None, are_queries: bool) -> Rows | None:
        """None if a value is bad, since preparing might hide that."""
        values = table.native_values(rows)
        if not (self.metric.reads_raw_rows or table.checked or in_range(values, 1)):
            return None
        return as_rows(self.metric.prepare(values, 1, queries=are_queries))

    def _prepare_rows(self) -> tuple[Rows, Array] | None:
        members, ids = self._members, self._ids
        if self.metric.reads_raw_rows and self.table.is_native and members is None:
            rows: Rows | None = as_rows(self.table.values)
        else:
            rows = self._prepared(self.table, members, are_queries=False)
        if members is not None:
            ids = members if ids is None else ids[members]
        if rows is not None:
            self._fused_rows = rows, _IDS_ARE_POSITIONS if ids is None else np.array(ids, np.int64)
        return self._fused_rows

    # Any other search is planned, and runs in bounded steps.

    @default_float_errors
    def _search_planned(self, search: Search, run: Run) -> None:
        queries, collector = search.queries, search.collector
        if not len(queries):
            self.table.check(run)  # No search will report a bad prototype.
        if not (search.n_queries and self.n_rows):
            return
        if self.n_rows > _PROTOTYPES_THAT_OUTWEIGH_A_CHECK:
            queries.check(run)  # So that a bad one is reported now, not after an hour's search.
        dataset, viewed = self.view_for(queries)
        search = search._replace(queries=viewed)
        is_top_k = collector.is_ranked and collector.sections is None
        if is_top_k:
            dataset = dataset._without_repeats(search, run)
        collector.open(dataset.shards, search, run)
        rest = ties.search_equidistant(dataset.shards, search, run) if is_top_k else search
        if rest.n_queries:
            dataset._scheduler.run(rest, run)
        while (again := collector.close()) is not None:
            dataset._scheduler.run(search._replace(remaining=again), run.without_progress())
        queries.checked |= search.remaining is None

    @cached_property
    def shards(self) -> Shards:
        return Shards(self.table, self.metric, self._members, self._ids, self._is_reused)

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.shards, self._cache)

    @cached_property
    def _sparse_view(self) -> Dataset:
        table = StoredEntries(self.table)
        metric = on_entries(self.metric, self.table)
        return Dataset(table, metric, self._members, ids=self._ids, is_reused=self._wants_reuse)

    def view_for(self, queries: Table) -> tuple[Dataset, Table]:
        """This dataset and these queries or, for sparse rows, both read as stored entries."""
        if not reads_entries(self.metric, queries, self.table):
            return self, queries
        return self._sparse_view, StoredEntries.of(queries)

    @cached_property
    def _by_copies(self) -> dict[tuple[int, bool], _Subset]:
        """By the copies kept, and whether the filter hides more than one row from a query."""
        return {}

    def _without_repeats(self, search: Search, run: Run) -> Dataset:
        """This dataset or, if that pays, one without the copies of a row that no list can hold."""
        row_filter = search.row_filter
        is_restricted = row_filter.max_excluded == math.inf
        # Keep at least as many as a warm-up did, so that a smaller k reuses what was built then.
        needed = search.collector.k + (1 if is_restricted else row_filter.max_excluded)
        needed = max(needed, self._warmed_copies)
        if IS_WARMING_UP.get():
            self._warmed_copies = needed
        is_reused = self._is_reused and row_filter.lasting_key is not None
        n_queries = len(search.queries)
        if FORCED_ENGINE.get() or not repeats.may_pay(self.shards, needed, n_queries, is_reused):
            return self
        # A reused dataset rounds up, so that many different k share a few subsets.
        copies = 1 << int(needed - 1).bit_length() if self._is_reused else int(needed)
        # A subset that has most of the rows is nearly a second copy of them, so only one is kept.
        large = [
            key
            for key, each in list(self._by_copies.items())
            if key[1] == is_restricted and each.dataset and 2 * each.dataset.n_rows > self.n_rows
        ]
        if (copies, is_restricted) not in self._by_copies:
            copies = max([copies, *(key[0] for key in large)])
        known = self._by_copies.get((copies, is_restricted))
        if known and (known.dataset is None or (is_reused and known.key == row_filter.lasting_key)):
            return known.dataset or self
        if not run.may_build:
            return self
        rows = repeats.needed_rows(self.shards, copies, search, run.without_progress())
        subset = None
        if rows is not None:
            subset = Dataset(self.table, self.metric, rows, ids=self._ids, is_reused=is_reused)
        if is_reused and subset and 2 * subset.n_rows > self.n_rows:
            for key in large:
                self._by_copies.pop(key, None)
        if is_reused or subset is None:
            self._by_copies[copies, is_restricted] = _Subset(row_filter.lasting_key, subset)
        return subset or self


class _Subset(NamedTuple):
    key: Hashable  # The `lasting_key` of the filter that it was made for.
    dataset: Dataset | None  # None if the rows have too few repeats.


_BATCH_RATIO = 4


def check_k(k: int, n_prototypes: int, leaves_one_out: bool, name: str = "k") -> int:
    k = check_count(k, name)
    available = n_prototypes - leaves_one_out
    if k > available:
        others = " other" * leaves_one_out
        raise ValueError(
            f"{name}={k} is too large: there are only {available}{others} prototypes "
            f"(n_samples = {n_prototypes})."
        )
    return k


def find_top_k(
    dataset: Dataset, queries: Table | None, k: int, sign: float, run: Run, name: str = "k"
) -> tuple[Array, Array]:
    """(m, k) distances and ids. Without queries, each prototype is searched against the others."""
    if not (type(k) is int and 0 < k <= dataset.n_rows - (queries is None)):
        k = check_k(k, dataset.n_rows, queries is None, name)
    row_filter: RowFilter = NO_FILTER
    if queries is None:
        queries = dataset.table
        row_filter = LeaveOut(queries.row_indices)
    best = TopK(queries.values.shape[0], k, sign)
    dataset.search(queries, best, row_filter, run)
    return best.results(dataset.metric)


def find_near(
    dataset: Dataset, queries: Table | None, k: int, ceiling: float, run: Run
) -> tuple[Array, Array]:
    """`find_top_k`, padded wherever fewer than k prototypes are within the ceiling."""
    table = dataset.table if queries is None else queries
    best = TopK(len(table), check_count(k, "k"), NEAREST, ceiling)
    dataset.search(table, best, LeaveOut(table.row_indices) if queries is None else NO_FILTER, run)
    return padded(*best.results(dataset.metric), ceiling)


def find_within(
    dataset: Dataset, queries: Table | None, radius: Any, run: Run, **options: Any
) -> Within:
    """A filled collector, which takes `options`. Without queries it is a self-search."""
    row_filter: RowFilter = NO_FILTER
    if queries is None:
        queries = dataset.table
        row_filter = LeaveOut(queries.row_indices)
    found = Within(queries.values.shape[0], radius, dataset.metric, **options)
    dataset.search(queries, found, row_filter, run)
    return found


def matches_in_chunks(
    dataset: Dataset, queries: Table | None, radius: Any, most_queries: int, run: Run
) -> Iterator[tuple[slice, MatchLists]]:
    """Matches by id, for a few queries at a time, where not all need be held at once."""
    table = dataset.table if queries is None else queries
    radii = as_radii(radius, len(table), may_be_negative=dataset.metric.may_be_negative)
    view, viewed = dataset.view_for(table)
    whole = Search(viewed, Within(len(table), radii, dataset.metric), NO_FILTER)
    forecast = Forecast(forecast_matches(view.shards, whole, radii, run).per_query)
    step = min(most_queries, int(TUNING.chunk_bytes / (8 * forecast.per_query)))
    if step < len(table):
        table.check(run)  # So that a bad row in the last chunk is reported now.
    for span in run.spans(len(table), even_step(len(table), step)):
        chunk = table.chunk(span)
        found = Within(len(chunk), radii[span], dataset.metric, by_id=True, forecast=forecast)
        row_filter = LeaveOut(chunk.row_indices) if queries is None else NO_FILTER
        dataset.search(chunk, found, row_filter, run)
        yield span, found.matches(run)


def warm_up_on(search: Callable[[Any], Any], examples: Any, batch_size: int, run: Run) -> None:
    """Call `search` on batches of these rows, so that none up to this size builds later."""
    compile_missing(kernel_list.helpers(), run.workers)
    sizes = [min(batch_size, planner.LARGEST_WARM_UP_BATCH)]
    while sizes[-1] > 1:
        sizes.append(max(1, sizes[-1] // _BATCH_RATIO))
    is_table = isinstance(examples, Table)
    count = len(examples) if is_table else examples.shape[0]
    with overridden(IS_WARMING_UP, True):
        for step in run.steps(len(sizes)):
            rows = np.resize(spread_indices(count, sizes[step]), sizes[step])
            search(examples.take(rows) if is_table else examples[rows])
