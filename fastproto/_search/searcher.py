"""The loop over shards of prototypes and chunks of queries, each step of a bounded size."""

from __future__ import annotations

import math

import numpy as np

from fastproto._data.sparse_table import StoredEntries
from fastproto._data.table import Table
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._jit.run import Run, even_step
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import on_entries, reads_entries
from fastproto._search.collectors.collector import Collector
from fastproto._search.engine import Engine, SearchPlan
from fastproto._search.filters import RowFilter
from fastproto._search.job import Job
from fastproto._search.overrides import BUILDING, RECORDERS, Building
from fastproto._search.planner import Planner
from fastproto._search.request import Search
from fastproto._search.shards import Shard, Shards

_MOST_CHUNK_ROWS = 2**17
_BOOKKEEPING_BYTES = 64  # for one query
# Against fewer, a pass to check the queries first would take a good share of the search's time.
_PROTOTYPES_THAT_OUTWEIGH_A_CHECK = 4096
# A plan that gives up on more than this share of the queries so far leaves the rest to another.
_MOST_GIVEN_UP = 0.3
_TRIAL_QUERIES_PER_WORKER = 48


def _trial_queries(plan: SearchPlan, n_queries: int, run: Run) -> int | None:
    """A short first chunk, to show early whether a plan that may give queries up is going well."""
    count = _TRIAL_QUERIES_PER_WORKER * run.workers
    is_long = n_queries * plan.query_seconds > TUNING.tried_seconds * run.workers
    may_fail = plan.candidate_budget < math.inf and not (plan.symmetric or plan.engine.is_fallback)
    return count if may_fail and is_long and n_queries > 10 * count else None


class Searcher:
    """Searches one set of prototypes. `Shards` describes the arguments."""

    def __init__(
        self,
        table: Table,
        metric: Metric,
        members: Array | None = None,
        *,
        ids: Array | None = None,
        keep: bool,
    ) -> None:
        self.shards = Shards(table, metric, members, ids, keep)
        self._planner = Planner(self.shards)
        self._arguments = table, metric, members, ids, keep

    @cached_property
    def _on_entries(self) -> Searcher:
        table, metric, members, ids, keep = self._arguments
        entries = StoredEntries(table)
        return Searcher(entries, on_entries(metric, table), members, ids=ids, keep=keep)

    def suited_to(self, queries: Table) -> tuple[Searcher, Table]:
        """This searcher and these queries or, for sparse rows, the same read as stored entries."""
        table, metric = self.shards.table, self.shards.metric
        if not reads_entries(metric, queries, table):
            return self, queries
        searcher = self if isinstance(table, StoredEntries) else self._on_entries
        return searcher, StoredEntries.of(queries)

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
        if len(queries) and (count := len(self.shards)):
            if count > _PROTOTYPES_THAT_OUTWEIGH_A_CHECK:
                queries.check(run)  # So that a bad one is reported now, not after an hour's search.
            searcher, suited = self.suited_to(queries)
            search, planner = Search(suited, collector, row_filter, only), searcher._planner
            planner.count_call()
            searcher._search_rows(search, range(count), planner.plan(search, count, run), run)
            queries.checked |= only is None

    def _search_rows(
        self,
        search: Search,
        rows: range,
        plan: SearchPlan,
        run: Run,
        declined: tuple[Engine, ...] = (),
    ) -> None:
        step = self.shards.rows_per_shard(plan, len(rows), search.n_queries)
        for span in run.spans(len(rows), step):
            shard_rows = rows[span]
            count = len(shard_rows)
            shard_plan = plan.for_share(count / len(rows))
            if (shard := self.shards.get(shard_rows, shard_plan, run)) is None:
                unfit = (*declined, plan.engine)
                other = self._planner.plan(search, count, run, unfit)
                self._search_rows(search, shard_rows, other, run, unfit)
            elif len(given_up := self._search_shard(search, shard, shard_plan, run)):
                is_most = len(given_up) > _MOST_GIVEN_UP * search.n_queries
                rest, retry_run = search.only(given_up), run if is_most else run.without_progress()
                retry = self._planner.plan_retry(rest, count, shard_plan, run, declined, is_most)
                if retry.engine is plan.engine:
                    self._search_shard(rest, shard, retry, retry_run)
                else:
                    del shard  # So that two shards are not held at once.
                    self._search_rows(rest, shard_rows, retry, retry_run, (*declined, plan.engine))
            shard = None

    def _search_shard(self, search: Search, shard: Shard, plan: SearchPlan, run: Run) -> Array:
        """Returns the places, among the remaining queries, of those that the engine gave up on."""
        metric, n_queries, given_up = self.shards.metric, search.n_queries, []
        step = n_queries if plan.symmetric else self._rows_per_chunk(search, plan, run.workers)
        source = search.queries.unchecked() if plan.skips_check else search.queries

        def check_rows() -> None:
            search.queries.check(run)
            self.shards.table.check(run)

        for span in run.spans(n_queries, step, first_step=_trial_queries(plan, n_queries, run)):
            selection = search.select(span)
            if plan.symmetric:
                queries = shard.as_queries()
            else:
                block = source.block(selection, run)
                queries = metric.prepare(block, run.workers, queries=True)
            job = Job(
                metric,
                search.collector,
                search.row_filter,
                selection,
                queries,
                shard.rows,
                shard.ids,
                shard.first_row,
                check_rows,
            )
            if BUILDING.get() is Building.NOW:  # Any of these may have to take the queries over.
                for engine in self._planner.engines():
                    if engine.builds_nothing and engine.applies(metric):
                        engine.compile_for(job)
            if len(in_chunk := shard.engine.search(job, plan, run)):
                given_up.append(span.start + in_chunk)
                if sum(map(len, given_up)) > _MOST_GIVEN_UP * span.stop:
                    given_up.append(np.arange(span.stop, n_queries, dtype=np.int64))
                    break
        for record in RECORDERS.get():
            sizes = len(shard.ids), n_queries, search.queries.width, search.collector.k
            record(plan.engine.name, *sizes, plan.symmetric, sum(map(len, given_up)))
        return np.concatenate(given_up) if given_up else np.empty(0, np.int64)

    def _rows_per_chunk(self, search: Search, plan: SearchPlan, workers: int) -> int:
        if search.n_queries == 1:
            return 1
        metric, queries = self.shards.metric, search.queries
        row_bytes = _BOOKKEEPING_BYTES + search.collector.bytes_per_query
        row_bytes += plan.engine.bytes_per_row(plan, metric)
        row_bytes += 8 * metric.prepared_width * metric.copies_rows
        if not (search.is_whole and queries.is_native):
            row_bytes += queries.row_bytes
        most = min(_MOST_CHUNK_ROWS, 2 * TUNING.chunk_bytes // row_bytes)
        if not plan.engine.takes_own_steps:
            seconds = TUNING.step_seconds * plan.engine.step_share * workers
            most = min(most, int(seconds / plan.query_seconds))
        return even_step(search.n_queries, most)
