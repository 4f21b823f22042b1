"""What the tree would cost, how it is built, and how a search of it is cut into tasks."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._dense.norms import POWER, Norm
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array, scratch
from fastproto._jit.run import Run, ceil_div
from fastproto._jit.tuning import TUNING, rows_per_task
from fastproto._metrics.metric import EmbeddedQueries
from fastproto._search.engine import Problem, SearchPlan
from fastproto._search.engines import cost_model
from fastproto._search.engines.buffers import BufferShape, Pruning, launch_until_done
from fastproto._search.engines.screening import ScreenedShard, ScreeningEngine
from fastproto._search.engines.tree.boxes import FAN, LEAF, BoxNorm
from fastproto._search.engines.tree.kernel import TreeWork, descend
from fastproto._search.engines.tree.partition import Partition
from fastproto._search.job import Job, KernelJob
from fastproto._search.quantize.float_screens import difference_screen, screened_kind
from fastproto._search.quantize.packing import encoding_seconds, pack
from fastproto._search.quantize.screens import Screen
from fastproto._search.survey import PlanningContext

_MOST_FEATURES = 64  # Past this the tree hardly ever wins, so it is not worth a look at the data.
# The leaves met grow exponentially with the dimension, so a low guess costs more than a high saves.
_LEAVES_IF_DIMENSION_IS_GUESSED = 1.6
_MOST_QUERIES_PER_TASK = 1024
_BUFFERS_PER_WORKER = (
    16  # A worker uses one. The rest keep two workers' thresholds off one cache line.
)


class BuiltTree(ScreenedShard):
    def __init__(self, screen: Screen, kind: int, rows: Array, workers: int) -> None:
        self._screen, self._kind = screen, kind
        self._partition = Partition(
            pack(screen, as_rows(rows), 1, workers).panels[:, :, 0], workers
        )
        self.order = self._partition.order
        self._leaves = pack(screen, as_rows(rows), LEAF, workers, self.order).panels

    def search(self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, run: Run) -> Array:
        count, furthest = len(job.queries), job.collector.sign < 0
        packed = pack(self._screen, as_rows(embedded.rows), 1, run.workers)
        codes, order = packed.panels[:, :, 0], np.arange(count, dtype=np.int32)
        if count > LEAF and self._leaves.nbytes > 4 * TUNING.panel_bytes:  # Else all is in cache.
            order, _ = self._partition.order_queries(codes, furthest, run.workers)
        shape, boxes = BufferShape.of(job, plan), self._partition.boxes
        most_buffers = max(1, TUNING.buffer_bytes // shape.n_bytes)
        workers = min(run.workers, most_buffers)
        buffers = shape.allocate(workers, min(_BUFFERS_PER_WORKER, most_buffers // workers))
        bound = self._screen.bound.widened(embedded.margin)
        pruning = Pruning.of(plan, bound, packed.error_scales, self.order)
        step = min(_MOST_QUERIES_PER_TASK, rows_per_task(count, plan.query_seconds, workers))

        def launch(kernel_job: KernelJob, tasks: Array, is_done: Array) -> None:
            work = TreeWork(
                norm=BoxNorm(self._kind, self._screen.p, furthest),
                boxes=boxes,
                leaves=self._leaves,
                codes=codes,
                query_order=order,
                step=step,
                tasks=tasks,
                is_done=is_done,
                stacks=scratch(workers, FAN * len(boxes.first_nodes), np.int64),
                keys=scratch(workers, LEAF, np.int32),
            )
            descend(len(tasks), workers, kernel_job, pruning, buffers, work)

        def search(kernel_job: KernelJob) -> None:
            tasks = np.arange(ceil_div(count, step), dtype=np.int64)
            launch_until_done(functools.partial(launch, kernel_job), tasks, buffers)

        return job.run(search, 1, pruning.flags_if_budgeted())


def _levels(n_prototypes: int) -> float:
    """How many times the rows are halved."""
    return math.log2(max(2.0, n_prototypes / LEAF))


def _leaves_met(dimension: float, n_prototypes: int, k: int) -> float:
    """How many leaves the ball about a query that holds its k neighbours touches.

    The ball spans `1 + diameter` leaves along each axis that the tree has split. The other numbers
    were fitted to counts on uniform rows.
    """
    diameter = (max(k, 2) / LEAF) ** (1 / dimension) * (0.9 + 0.02 * min(dimension, 10))
    split_axes = min(dimension, _levels(n_prototypes))
    touched = (1 + diameter) ** split_axes * 1.12 ** min(dimension - split_axes, 200)
    return min(n_prototypes / LEAF + 1, k / LEAF + touched)


class Tree(ScreeningEngine):
    name = "tree"
    prefers_large_shards = True

    def estimate(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        count, k, width = problem.n_prototypes, problem.k, problem.width
        if width > _MOST_FEATURES and not context.is_forced:
            return
        dimension, ties = float(width), 1.0
        if problem.sign > 0 and (probe := context.probe):
            # This line was fitted to the leaves that queries met, on rows of 5 to 60 features.
            dimension, ties = min(width, 1.6 + 0.72 * probe.dimension), probe.ties_per_neighbor
        leaves, encoding = _leaves_met(dimension, count, k), encoding_seconds(width)
        leaves *= _LEAVES_IF_DIMENSION_IS_GUESSED if dimension < width else 1.0
        is_power = screened_kind(problem.norm) == POWER
        leaf = COSTS.leaf + width * COSTS.leaf_feature * (COSTS.leaf_power_ratio if is_power else 1)
        changes = 1.1 * cost_model.ranking_changes(problem, min(count, int(leaves * LEAF)))
        verification = cost_model.verification_seconds(problem.metric)
        seconds = COSTS.query + encoding + leaves * leaf + cost_model.neighbor_seconds(problem)
        seconds += ties * (changes * COSTS.ranking + k * verification)
        # A check is a leaf here. Queries vary much, so even a slow tree gets a few times its plan.
        fallback = context.fallback_seconds
        allowance = max(cost_model.WASTE_ALLOWED * fallback, min(4 * seconds, 2 * fallback))
        per_row = 2 * encoding + COSTS.partition_row * _levels(count)
        yield SearchPlan(
            self,
            seconds,
            build_seconds=cost_model.python_seconds(problem, COSTS.tree_setup) + count * per_row,
            call_seconds=cost_model.python_seconds(problem, COSTS.call),
            candidate_seconds=COSTS.candidate + verification,
            candidate_budget=cost_model.candidate_budget(problem, allowance / leaf, 0.0),
        )

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        return 4 * width + 40

    def build_on(self, plan: SearchPlan, norm: Norm, rows: Array, workers: int) -> BuiltTree | None:
        screen = difference_screen(norm, rows, workers)
        return screen and BuiltTree(screen, screened_kind(norm), rows, workers)


TREE = Tree()
