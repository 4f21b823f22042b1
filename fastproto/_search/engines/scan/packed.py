"""A shard packed for the tiles, and how a search of it is cut into tasks and steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.memory import CACHE_LINE, aligned_zeros
from fastproto._jit.run import ceil_div, round_up
from fastproto._metrics.metric import EmbeddedQueries
from fastproto._search.engine import SearchPlan
from fastproto._search.engines import candidates
from fastproto._search.engines.scan import kernel
from fastproto._search.engines.scan.kernel import ScanTask, ScanWork
from fastproto._search.engines.screening import ScreenedShard
from fastproto._search.job import Job, KernelJob
from fastproto._search.quantize.encoding import Encoding
from fastproto._search.quantize.packing import pack
from fastproto._search.quantize.tiles import tile_for

# The candidates that seeding saves are worth this many tile steps for each neighbour wanted.
_SEEDING_STEPS_PER_NEIGHBOR = 200
_SEEDING_OVERHEAD_STEPS = 8
_BUFFERS_BETWEEN_WORKERS = 16  # Keeps two workers' thresholds off one cache line.
_LARGEST_PADDED_BUFFER = 3000  # In candidates. Padding with larger ones wastes too much memory.


class PackedQueries(NamedTuple):
    row_panels: Array
    order: Array  # int32: the query at each position
    pruning: candidates.Pruning
    start_panels: Array = np.empty(0, np.int64)  # As `ScanWork` has them.


def scattered_order(count: int, lanes: int) -> Array:
    """An order that takes whole panels from all over.

    Rows sorted from far to near would otherwise all pass, since each beats the one before.
    """
    order = np.arange(count, dtype=np.int32)
    n_panels = count // lanes
    if n_panels > 8:
        strides = range(int(0.618 * n_panels), n_panels)
        stride = next(stride for stride in strides if math.gcd(stride, n_panels) == 1)
        whole = order[: n_panels * lanes].reshape(n_panels, lanes)
        whole[:] = whole[np.arange(n_panels, dtype=np.int64) * stride % n_panels]
    return order


class PackedShard(ScreenedShard):
    def __init__(
        self, encoding: Encoding, rows: Array, workers: int, order: Array | None = None
    ) -> None:
        self._encoding = encoding
        self._lanes = encoding.operation.panel_lanes()
        self._tile_height = encoding.operation.tile_height()
        self.order = scattered_order(len(rows), self._lanes) if order is None else order
        self._panels, error_scales = pack(encoding, as_rows(rows), self._lanes, workers, self.order)
        self._bound = encoding.bound_for(error_scales)
        self.covers_all_rows = encoding.covers(error_scales)

    def search(self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, run: Run) -> Array:
        if plan.symmetric:
            return self._search_symmetrically(job, embedded, plan, run)
        queries = self._pack_queries(job, embedded, plan, run.workers)
        shape = candidates.BufferShape.of(job, plan)
        most_buffers = max(self._tile_height, TUNING.buffer_bytes // shape.n_bytes)
        blocks, parts = self._share_out(
            job, plan, min(run.workers, most_buffers // self._tile_height)
        )
        workers = blocks * parts
        n_row_panels = len(queries.row_panels)
        by_time = int(TUNING.step_seconds * parts / plan.query_seconds)
        most_row_panels = max(
            1, min(TUNING.block_rows, most_buffers // workers, by_time) // self._tile_height
        )
        row_panels_per_task = ceil_div(
            n_row_panels, round_up(ceil_div(n_row_panels, most_row_panels), blocks)
        )
        tasks = self._tasks(queries, row_panels_per_task, parts)
        padding = _BUFFERS_BETWEEN_WORKERS if shape.capacity < _LARGEST_PADDED_BUFFER else 0
        buffers = shape.allocate(workers, row_panels_per_task * self._tile_height + padding)
        task_seconds = plan.query_seconds * row_panels_per_task * self._tile_height / parts

        def search(kernel_job: KernelJob) -> None:
            self._run_tasks(job, plan, kernel_job, queries, buffers, tasks, task_seconds, run)

        return job.run(search, parts, queries.pruning.flags_if_budgeted())

    def _share_out(self, job: Job, plan: SearchPlan, workers: int) -> tuple[int, int]:
        seconds = plan.query_seconds * max(1, self._tile_height / len(job.queries))
        return job.share_out(seconds, workers, least_queries=4 * self._tile_height)

    def _search_symmetrically(
        self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, run: Run
    ) -> Array:
        """Screen each pair of a self-search once, against the thresholds of both its rows.

        The rows are cut into blocks. Round r pairs the blocks i and j for which i + j = r, modulo
        their number, so no two tasks of a round share a query.
        """
        count = len(self.order)
        shape = candidates.BufferShape.of(job, plan)
        workers = run.workers
        queries = self._encode(job, embedded, self.order, plan, workers)
        by_memory = TUNING.buffer_bytes // shape.n_bytes // (2 * workers)
        block_rows = max(1, min(TUNING.symmetric_block_rows, by_memory, count // (8 * workers)))
        block_rows = round_up(block_rows, math.lcm(self._tile_height, self._lanes))
        n_blocks = ceil_div(count, block_rows)
        buffers = shape.allocate(workers, 2 * block_rows + _BUFFERS_BETWEEN_WORKERS)
        starts = np.arange(n_blocks + 1) * block_rows
        row_panels = np.minimum(starts // self._tile_height, len(queries.row_panels)).tolist()
        panels = np.minimum(starts // self._lanes, len(self._panels)).tolist()
        task_seconds = 2 * plan.query_seconds * block_rows * block_rows / count

        def search(kernel_job: KernelJob) -> None:
            for total in run.steps(n_blocks):
                tasks = [
                    ScanTask(
                        row_panels[i],
                        row_panels[i + 1],
                        panels[j],
                        panels[j + 1],
                        panels[j],
                        0,
                        i < j,
                    )
                    for i in range(n_blocks)
                    if i <= (j := (total - i) % n_blocks)
                ]
                self._run_tasks(job, plan, kernel_job, queries, buffers, tasks, task_seconds, run)

        return job.run(search, 1, queries.pruning.flags_if_budgeted())

    def _encode(
        self, job: Job, queries: EmbeddedQueries, order: Array, plan: SearchPlan, workers: int
    ) -> PackedQueries:
        packed = pack(
            self._encoding, as_rows(queries.rows), self._tile_height, workers, order, queries=True
        )
        pruning = candidates.Pruning.of(
            job, queries, plan, self._bound, packed.error_scales, self.order
        )
        return PackedQueries(packed.panels, order, pruning)

    def _pack_queries(
        self, job: Job, queries: EmbeddedQueries, plan: SearchPlan, workers: int
    ) -> PackedQueries:
        return self._encode(
            job, queries, np.arange(len(queries.rows), dtype=np.int32), plan, workers
        )

    def _tasks(
        self, queries: PackedQueries, row_panels_per_task: int, parts: int
    ) -> list[ScanTask]:
        n_row_panels = len(queries.row_panels)
        n_panels = len(self._panels)
        tasks = []
        for first_row_panel in range(0, n_row_panels, row_panels_per_task):
            stop_row_panel = min(first_row_panel + row_panels_per_task, n_row_panels)
            start = 0
            if len(queries.start_panels):
                start = queries.start_panels[
                    (first_row_panel + stop_row_panel - 1) * self._tile_height // 2
                ]
            for part in range(parts):
                first, stop = n_panels * part // parts, n_panels * (part + 1) // parts
                within = min(max(start, first), stop)
                tasks.append(ScanTask(first_row_panel, stop_row_panel, first, stop, within, part))
        return tasks

    def _seeding(self, job: Job, pruning: candidates.Pruning) -> tuple[int, int]:
        """(panels, rank) for seeding the thresholds.

        Seeding does not ask the filter, so its rank allows for every row that could be hidden. It
        costs one tile for each panel and saves later candidates. Stop where the two are equal.
        """
        rank = job.collector.k + job.row_filter.max_excluded
        follows_keys = job.collector.is_ranked and not pruning.is_lower_bound
        if not follows_keys or rank > min(0.75 * self._lanes, kernel.MOST_SEEDING_RANK):
            return 0, 1
        steps_per_panel = self._panels.shape[1] + _SEEDING_OVERHEAD_STEPS
        return _SEEDING_STEPS_PER_NEIGHBOR * int(rank) // steps_per_panel, int(rank)

    def _run_tasks(
        self,
        job: Job,
        plan: SearchPlan,
        kernel_job: KernelJob,
        queries: PackedQueries,
        buffers: candidates.CandidateBuffers,
        tasks: Sequence[ScanTask],
        task_seconds: float,
        run: Run,
    ) -> None:
        """Run tasks that share no buffer, in steps of bounded time."""
        workers = len(buffers.batches.scores)
        seeding_panels, seeding_rank = self._seeding(job, queries.pruning)
        n_tallies = len(buffers.thresholds) if plan.counts_by_keys else 0

        def launch(some_tasks: Array, is_done: Array) -> None:
            work = ScanWork(
                tile=tile_for(self._encoding, job.collector.sign < 0),
                row_panels=queries.row_panels,
                query_order=queries.order,
                start_panels=queries.start_panels,
                panels=self._panels,
                cached_panels=max(1, TUNING.panel_bytes // self._panels[0].nbytes),
                seeding_panels=seeding_panels,
                seeding_rank=seeding_rank,
                tasks=some_tasks,
                is_done=is_done,
                scratch=aligned_zeros(
                    (workers, round_up(kernel.SCRATCH_SIZE, CACHE_LINE)), np.int32
                ),
                tallies=np.empty((n_tallies, len(kernel.TALLY_COLUMNS)), np.int64),
            )
            kernel.scan(len(some_tasks), workers, kernel_job, queries.pruning, buffers, work)

        for span in run.spans(len(tasks), workers * int(1 + TUNING.step_seconds / task_seconds)):
            candidates.launch_until_done(launch, np.array(tasks[span], np.int64), buffers, run)
