"""The loop over shards of prototypes and chunks of queries, each step of a bounded size."""

import numpy as np

from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run, even_step
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import Collector
from fastproto._search.engines.engine import Engine, SearchPlan
from fastproto._search.filters import RowFilter
from fastproto._search.job import Job
from fastproto._search.overrides import RECORDERS
from fastproto._search.planner import Planner
from fastproto._search.request import Search
from fastproto._search.shards import Shard, Shards

_MOST_CHUNK_ROWS = 2**17
_BOOKKEEPING_BYTES = 64  # for one query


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
        self._shards = Shards(table, metric, members, ids, keep)
        self._planner = Planner(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def search(self, queries: Table, collector: Collector, row_filter: RowFilter, run: Run) -> None:
        """Give the collector every pair that the filter allows and that it could want."""
        if len(queries) and (count := len(self._shards)):
            search = Search(queries, collector, row_filter)
            self._planner.count_call()
            self._search_rows(search, range(count), self._planner.plan(search, count, run), run)
            queries.checked = True

    def _search_rows(
        self,
        search: Search,
        rows: range,
        plan: SearchPlan,
        run: Run,
        declined: tuple[Engine, ...] = (),
    ) -> None:
        step = self._shards.rows_per_shard(plan, len(rows), search.n_queries)
        for span in run.spans(len(rows), step):
            shard_rows = rows[span]
            count = len(shard_rows)
            shard_plan = plan.for_share(count / len(rows))
            if (shard := self._shards.get(shard_rows, shard_plan, run)) is None:
                unfit = (*declined, plan.engine)
                other = self._planner.plan(search, count, run, unfit)
                self._search_rows(search, shard_rows, other, run, unfit)
            elif len(given_up := self._search_shard(search, shard, shard_plan, run)):
                rest, quiet = search.only(given_up), run.without_progress()
                retry = self._planner.plan_retry(rest, count, shard_plan, run, declined)
                if retry.engine is plan.engine:
                    self._search_shard(rest, shard, retry, quiet)
                else:
                    del shard  # So that two shards are not held at once.
                    self._search_rows(rest, shard_rows, retry, quiet, declined)
            shard = None

    def _search_shard(self, search: Search, shard: Shard, plan: SearchPlan, run: Run) -> Array:
        """Returns the places, among the remaining queries, of those that the engine gave up on."""
        metric, n_queries, given_up = self._shards.metric, search.n_queries, []
        step = n_queries if plan.symmetric else self._rows_per_chunk(search, plan, run.workers)
        for span in run.spans(n_queries, step):
            selection = search.select(span)
            if plan.symmetric:
                queries = shard.rows
            else:
                block = search.queries.block(selection, run)
                queries = metric.prepare(block, run.workers, queries=True)
            job = Job(
                metric,
                search.collector,
                search.row_filter,
                selection,
                queries,
                shard.rows,
                shard.ids,
            )
            if len(in_chunk := shard.engine.search(job, plan, run)):
                given_up.append(span.start + in_chunk)
        for record in RECORDERS.get():
            sizes = len(shard.ids), n_queries, search.queries.width, search.collector.k
            record(plan.engine.name, *sizes, plan.symmetric, sum(map(len, given_up)))
        return np.concatenate(given_up) if given_up else np.empty(0, np.int64)

    def _rows_per_chunk(self, search: Search, plan: SearchPlan, workers: int) -> int:
        if search.n_queries == 1:
            return 1
        metric, queries = self._shards.metric, search.queries
        row_bytes = _BOOKKEEPING_BYTES + search.collector.bytes_per_query
        row_bytes += plan.engine.bytes_per_row(plan, metric)
        row_bytes += 8 * metric.prepared_width * metric.copies_rows
        if not (search.is_whole and queries.is_native):
            row_bytes += queries.row_bytes
        most = min(_MOST_CHUNK_ROWS, 2 * TUNING.chunk_bytes // row_bytes)
        if not plan.engine.takes_own_steps:
            most = min(most, int(TUNING.step_seconds * workers / plan.query_seconds))
        return even_step(search.n_queries, most)
