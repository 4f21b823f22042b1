"""A shard packed cluster by cluster, and how a search of it is cut into tasks."""

import functools

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.memory import CACHE_LINE, aligned_zeros, scratch
from fastproto._jit.run import ceil_div, round_up
from fastproto._jit.target import PANEL, TARGET, TILE_ROWS
from fastproto._metrics.metric import EmbeddedQueries
from fastproto._search.engine import SearchPlan
from fastproto._search.engines import candidates, cost_model
from fastproto._search.engines.clusters import kernel
from fastproto._search.engines.clusters.centres import KeySpace, by_home, encode, homes_of
from fastproto._search.engines.clusters.planes import cluster
from fastproto._search.engines.screening import ScreenedShard
from fastproto._search.job import Job, KernelJob
from fastproto._search.quantize.bounds import ACCEPT_ALL
from fastproto._search.quantize.encoding import Encoding
from fastproto._search.quantize.packing import pack
from fastproto._search.quantize.tiles import tile_for

_BUFFERS_BETWEEN_WORKERS = 16  # Keeps two workers' thresholds off one cache line.
_BLOCKS_PER_WORKER = 4  # Blocks differ much in their work, so each worker should get a few.
_LEAST_DIVIDED_BLOCK = 16 * TILE_ROWS  # A smaller block leaves many row panels part empty.


class ClusteredShard(ScreenedShard):
    def __init__(self, encoding: Encoding, rows: Array, n_clusters: int, workers: int) -> None:
        self._encoding = encoding
        self._clusters, self.order = cluster(encoding, rows, n_clusters, workers)
        self._panels, error_scales = pack(encoding, as_rows(rows), PANEL, workers, self.order)
        self._bound = encoding.bound_for(error_scales)
        self._n_clusters = len(self._clusters.centre_keys)
        self._scan_seconds = cost_model.tile_seconds(
            encoding.operation, rows.shape[1], len(rows), TARGET
        )

    def _block_size(self, n_queries: int, n_teams: int, parts: int, buffer_bytes: int) -> int:
        """The queries in a block. A team is `parts` threads that divide one block's prototypes."""
        query_bytes = buffer_bytes + 4 * self._n_clusters
        by_memory = TUNING.buffer_bytes // (n_teams * parts * query_bytes)
        by_time = int(TUNING.step_seconds * parts / self._scan_seconds)
        by_balance = max(_LEAST_DIVIDED_BLOCK, n_queries // (_BLOCKS_PER_WORKER * n_teams))
        most = max(1, min(kernel.MOST_SLOTS, by_memory, by_time, by_balance))
        return ceil_div(n_queries, round_up(ceil_div(n_queries, most), n_teams))

    def search(self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, run: Run) -> Array:
        n_queries = len(job.queries)
        codes, error_scales = encode(self._encoding, embedded.rows, run.workers)
        homes = homes_of(codes, self._clusters.centres, run.workers)
        pruning = candidates.Pruning.of(job, embedded, plan, self._bound, error_scales, self.order)
        shape = candidates.BufferShape.of(job, plan)
        most_workers = max(1, min(run.workers, TUNING.buffer_bytes // shape.n_bytes))
        seconds = plan.query_seconds * max(1, TILE_ROWS / n_queries)
        n_teams, parts = job.share_out(seconds, most_workers, least_queries=TILE_ROWS)
        workers = n_teams * parts
        step = self._block_size(n_queries, n_teams, parts, shape.n_bytes)
        buffers = shape.allocate(workers, step + min(step, _BUFFERS_BETWEEN_WORKERS))
        lists = kernel.VisitorLists(
            visitors=np.empty((workers, self._n_clusters, step), np.int32),
            counts=scratch(workers, self._n_clusters, np.int32),
            nearest_keys=scratch(workers, self._n_clusters, np.int32) + ACCEPT_ALL,
            schedule=scratch(workers, self._n_clusters, np.int64),
        )
        row_seconds = self._scan_seconds / len(self.order)
        tasks = np.arange(ceil_div(n_queries, step) * parts, dtype=np.int64)
        work = kernel.ClusterWork(
            tile=tile_for(self._encoding, furthest=False),
            clusters=self._clusters,
            panels=self._panels,
            codes=codes,
            homes=homes,
            query_order=by_home(homes),
            step=step,
            parts=parts,
            rows_per_candidate=max(1, int(plan.candidate_seconds / row_seconds)),
            tasks=tasks,
            is_done=np.empty(0, bool),
            space=KeySpace.for_centres(self._clusters.centres, workers),
            lists=lists,
            states=aligned_zeros((workers, round_up(kernel.STATE_SIZE, CACHE_LINE)), np.int32),
        )

        def launch(kernel_job: KernelJob, some_tasks: Array, is_done: Array) -> None:
            own = work._replace(tasks=some_tasks, is_done=is_done)
            kernel.search_clusters(len(some_tasks), workers, kernel_job, pruning, buffers, own)

        def search(kernel_job: KernelJob) -> None:
            candidates.launch_until_done(functools.partial(launch, kernel_job), tasks, buffers, run)

        return job.run(search, parts, pruning.flags_if_budgeted())
