"""What a search of inverted lists costs, what it builds, and its tasks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.entries import Entries
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._jit.memory import aligned_zeros, scratch
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.tuning import rows_per_task
from fastproto._metrics.metric import Metric, OverlapScreen
from fastproto._search.collectors.collector import SPARE_PLACES, make_batches
from fastproto._search.engine import BuiltEngine, Engine, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.inverted.disjoint import order_by_size
from fastproto._search.engines.inverted.kernel import search_lists
from fastproto._search.engines.inverted.screened import N_COUNTS, SCREEN_SIZE
from fastproto._search.engines.inverted.tile import PANEL_ROWS, VECTORS, common_columns
from fastproto._search.engines.inverted.work import (
    CandidateBuffers,
    Scratch,
    SizeOrder,
    Terms,
    Work,
)
from fastproto._search.job import Job
from fastproto._search.problem import PlanningContext, Problem
from fastproto._sparse.lists import invert

_SAMPLED_ENTRIES, _FEWEST_SAMPLED_ROWS, _MOST_SAMPLED_ROWS = 2**13, 4, 256
_SPARE_CANDIDATES = 48
_SCRATCH_BYTES_PER_ROW, _ORDER_BYTES_PER_ROW = 12, 40
_SLOWEST_QUERY = 8  # A query is given up once it has taken this many times its planned time.


class _Settings(NamedTuple):
    bytes_per_row: int


class _InvertedShard(BuiltEngine):
    def __init__(self, kind: int, rows: Entries, workers: int) -> None:
        self._kind = kind
        self._rows = rows
        self._lists = invert(rows, workers)
        self._common = common_columns(kind, rows, self._lists, workers)
        self._by_size: SizeOrder | None = None

    def _size_order(self, ids: Array) -> SizeOrder:
        """The rows by size and id. It is built late, since the ids come with the first job."""
        if self._by_size is None:
            sizes = self._rows.record.sizes
            is_empty = np.diff(self._rows.starts) == 0
            self._by_size = order_by_size(self._kind, sizes, is_empty, ids)
        return self._by_size

    def _scratch(self, workers: int, n_buffers: int, rank: int, range_rows: int) -> Scratch:
        count = len(self._rows)
        capacity = 2 * rank + _SPARE_CANDIDATES
        batch_size = max(rank, 2 * SPARE_PLACES)
        return Scratch(
            batch=make_batches(workers, batch_size),
            batch_size=batch_size,
            overlaps=scratch(workers, count),
            touched_by=scratch(workers, count, np.int32),
            range_sums=aligned_zeros((workers, range_rows), np.float32),
            passed_sums=scratch(workers, PANEL_ROWS, np.float32),
            passed_lanes=scratch(workers, VECTORS, np.int64),
            buffers=CandidateBuffers(
                counts=np.empty((workers, n_buffers, N_COUNTS), np.int64),
                screens=np.empty((workers, n_buffers, SCREEN_SIZE)),
                heaps=np.empty((workers, n_buffers, rank)),
                positions=np.empty((workers, n_buffers, capacity), np.int64),
                best_scores=np.empty((workers, n_buffers, capacity)),
            ),
        )

    def search(self, job: Job, plan: SearchPlan, run: Run) -> Array:
        queries: Any = job.queries
        rank = job.collector.k * job.collector.is_ranked
        n_entries = len(queries.values)
        buffer_bytes = 8 * rank + 16 * (2 * rank + _SPARE_CANDIDATES)
        most_buffers = max(
            1, min(TUNING.block_rows, TUNING.buffer_bytes // (run.workers * buffer_bytes))
        )
        step = min(most_buffers, rows_per_task(len(queries), plan.query_seconds, run.workers))
        n_tasks = ceil_div(len(queries), step)
        workers = min(run.workers, n_tasks)
        n_common = len(self._common.slots)
        range_rows = min(
            TUNING.screened_range_bytes // (4 * n_common + 1), TUNING.panel_bytes // 16
        )
        range_rows = round_up(max(1, min(range_rows, len(self._rows))), PANEL_ROWS)
        work = Work(
            lists=self._lists,
            common=self._common,
            by_size=self._size_order(job.ids),
            terms=Terms(*(np.empty(n_entries, kind) for kind in ("i8", "i8", "f8", "i8", "f4"))),
            step=step,
            range_panels=range_rows // PANEL_ROWS,
            most_exact=float(TUNING.most_exact_share * len(self._rows) + TUNING.always_exact),
            candidate_budget=float(plan.candidate_budget),
            gave_up=np.zeros(len(queries), bool),
            scratch=self._scratch(workers, step, rank, range_rows),
        )
        return job.run(
            lambda kernel_job: search_lists(n_tasks, workers, kernel_job, work), 1, work.gave_up
        )


def _shares_of_rows(queries: Entries, rows: Entries) -> Array:
    """For each of the queries' entries, the share of these rows that have its column."""
    columns = np.sort(rows.columns)
    first, stop = (np.searchsorted(columns, queries.columns, side) for side in ("left", "right"))
    return (stop - first) / len(rows)


class Inverted(Engine):
    name = "inverted"
    is_fallback = prefers_large_shards = True
    step_share = 0.5

    def applies(self, metric: Metric, sign: float) -> bool:
        return isinstance(metric.screen, OverlapScreen)

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        count = problem.n_prototypes
        n_sampled = _SAMPLED_ENTRIES // (problem.metric.prepared_width + 1)
        n_sampled = max(_FEWEST_SAMPLED_ROWS, min(n_sampled, _MOST_SAMPLED_ROWS))
        queries, rows = context.unprepared_samples(n_sampled // 4, n_sampled)
        shares = _shares_of_rows(queries, rows)
        is_common = shares >= max(TUNING.common_share, 2 / len(rows))
        postings, rare = (
            count * each.sum() / len(queries) for each in (shares, shares[~is_common])
        )
        vectors = count / problem.target.lanes * (2 + is_common.sum() / len(queries))
        candidate_seconds = cost_model.verification_seconds(problem.metric)
        summing = postings * COSTS.exact_posting
        sweeping = (
            rare * COSTS.posting + vectors * COSTS.screened_vector + problem.k * candidate_seconds
        )
        ranking = COSTS.ranking * cost_model.ranking_changes(problem, count)
        seconds = min(summing, sweeping) + ranking + len(shares) / len(queries) * COSTS.found_list
        n_common = min(TUNING.most_common_columns, len(np.unique(queries.columns[is_common])))
        row_bytes = 4 * n_common + _ORDER_BYTES_PER_ROW + _SCRATCH_BYTES_PER_ROW * problem.workers
        python = cost_model.python_seconds(problem, COSTS.inverted_setup)
        yield SearchPlan(
            self,
            seconds + COSTS.query,
            build_seconds=python + count * problem.metric.prepared_width * COSTS.inverted_entry,
            call_seconds=cost_model.python_seconds(problem, COSTS.call),
            candidate_seconds=candidate_seconds,
            candidate_budget=cost_model.candidate_budget(
                problem, _SLOWEST_QUERY * seconds / candidate_seconds, 0.0
            ),
            settings=_Settings(row_bytes),
        )

    def bytes_per_row(self, plan: SearchPlan, metric: Metric) -> int:
        return plan.settings.bytes_per_row

    def build(self, plan: SearchPlan, metric: Metric, rows: Any, workers: int) -> BuiltEngine:
        assert isinstance(metric.screen, OverlapScreen)
        return _InvertedShard(metric.screen.kind, rows, workers)


INVERTED = Inverted()
