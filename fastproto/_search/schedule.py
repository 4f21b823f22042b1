"""The loop over shards of prototypes and chunks of queries, each step of a bounded size."""

from __future__ import annotations

import math

import numpy as np

from fastproto._jit import TUNING, Array, Run
from fastproto._jit.run import even_step
from fastproto._search.collectors.collector import Search
from fastproto._search.divider import Divider
from fastproto._search.engine import RECORDERS, Engine, SearchPlan
from fastproto._search.job import Job
from fastproto._search.planner import PlanCache, Planner, cache_for
from fastproto._search.shards import Shard, Shards

_MOST_CHUNK_ROWS = 2**17
_BOOKKEEPING_BYTES = 64  # for one query
# A plan that gives up on more than this share of the queries so far leaves the rest to another.
_MOST_GIVEN_UP = 0.3
_TRIAL_QUERIES_PER_WORKER = 48


def _trial_queries(plan: SearchPlan, n_queries: int, run: Run) -> int | None:
    """A short first chunk, to show early whether a plan that may give queries up is going well."""
    count = _TRIAL_QUERIES_PER_WORKER * run.workers
    is_long = n_queries * plan.query_seconds > TUNING.tried_seconds * run.workers
    may_fail = plan.candidate_budget < math.inf and not (plan.symmetric or plan.engine.is_fallback)
    return count if may_fail and is_long and n_queries > 10 * count else None


class Scheduler:
    """Carries out the plans for some rows, and has the planner choose again when one fails.

    Rows or queries that lie far from the rest go to schedulers of their own, `depth` levels down.
    """

    def __init__(self, shards: Shards, cache: PlanCache, depth: int = 0) -> None:
        self.shards = shards
        self._planner = Planner(shards, cache)
        self._divider = Divider(
            shards, lambda own: Scheduler(own, cache_for(own.is_reused), depth + 1).run, depth
        )

    def run(self, search: Search, run: Run) -> None:
        rows = range(len(self.shards))
        if self._divider.search_known_regions(search, rows, run):
            return
        self._planner.count_call(run)
        plan = self._planner.plan(search, len(rows), run)
        rest = self._divider.search_distant(search, plan, run)
        if rest is search:
            self._search_rows(search, rows, plan, run)
        elif rest is not None:
            with run.stage(rest.n_queries / search.n_queries):
                self._search_rows(rest, rows, self._planner.plan(rest, len(rows), run), run)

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
            shard_plan = plan.for_share(len(shard_rows) / len(rows))
            self._search_or_replan(search, shard_rows, shard_plan, run, declined)

    def _search_or_replan(
        self, search: Search, rows: range, plan: SearchPlan, run: Run, declined: tuple[Engine, ...]
    ) -> None:
        """Search the rows of one shard."""
        excluded = (*declined, plan.engine)
        if (shard := self.shards.get(rows, plan, run)) is None:
            if not self._divider.search_after_failure(search, rows, run):
                other = self._planner.plan(search, len(rows), run, excluded)
                self._search_rows(search, rows, other, run, excluded)
            return
        if not len(given_up := self._search_shard(search, shard, plan, run)):
            return

        rest = search.only(given_up)
        if not (failed_widely := rest.n_queries > _MOST_GIVEN_UP * search.n_queries):
            run = run.without_progress()
        elif self._divider.search_after_failure(rest, rows, run):
            return
        retry = self._planner.plan_retry(rest, len(rows), plan, run, declined, failed_widely)
        if retry.engine is plan.engine:
            self._search_shard(rest, shard, retry, run)
        else:
            del shard  # So that two shards are not held at once.
            self._search_rows(rest, rows, retry, run, excluded)

    def _search_shard(self, search: Search, shard: Shard, plan: SearchPlan, run: Run) -> Array:
        """Search one shard. Returns the places of the queries that the engine gave up on."""
        metric = self.shards.metric
        n_queries = search.n_queries
        given_up = []
        step = n_queries if plan.symmetric else self._rows_per_chunk(search, plan, run.workers)
        source = search.queries.unchecked() if plan.skips_check else search.queries

        def check_rows() -> None:
            search.queries.check(run)
            self.shards.table.check(run)

        n_tried = _trial_queries(plan, n_queries, run)
        for span in run.spans(n_queries, step, first_step=n_tried):
            own_plan = plan.on_trial() if n_tried and not span.start else plan
            selection = search.select(span)
            if plan.symmetric:
                queries = shard.as_queries(metric, run.workers)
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
                shard.exact,
            )
            if len(in_chunk := shard.engine.search(job, own_plan, run)):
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
        queries = search.queries
        row_bytes = _BOOKKEEPING_BYTES + search.collector.bytes_per_query
        row_bytes += plan.engine.bytes_per_row(plan, self.shards.metric)
        row_bytes += 8 * self.shards.metric.prepared_width * self.shards.metric.copies_rows
        if not (search.remaining is None and queries.is_native):
            row_bytes += queries.row_bytes
        most = min(_MOST_CHUNK_ROWS, 2 * TUNING.chunk_bytes // row_bytes)
        if not plan.engine.takes_own_steps:
            seconds = TUNING.step_seconds * plan.engine.step_share * workers
            most = min(most, int(seconds / plan.query_seconds))
        return even_step(search.n_queries, most)
