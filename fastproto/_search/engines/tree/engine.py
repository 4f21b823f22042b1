"""The tree engine: a depth-first search for each query, best box first, and what it costs."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import as_rows, prefetch
from fastproto._dense.norms import POWER, Norm
from fastproto._jit import COSTS, TUNING, Array, Run
from fastproto._jit.compiling import address_of, as_int64, inline
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task
from fastproto._metrics.metric import EmbeddedQueries
from fastproto._search.collectors.collector import has_add_count, prefetch_query
from fastproto._search.engine import SearchPlan
from fastproto._search.engines import candidates, cost_model, counting
from fastproto._search.engines.screening import ScreenedShard, ScreeningEngine
from fastproto._search.engines.tree.partition import (
    FAN,
    LEAF,
    Boxes,
    BoxNorm,
    Partition,
    best_lane,
    lanes_within,
    screen_leaf,
    screen_node,
)
from fastproto._search.job import Job, KernelJob
from fastproto._search.problem import PlanningContext, Problem
from fastproto._search.quantize.bounds import ACCEPT_ALL, REJECT_ALL
from fastproto._search.quantize.encoding import Encoding, difference_encoding, screened_kind
from fastproto._search.quantize.packing import encoding_seconds, pack
from fastproto._search.quantize.tiles import lowest_bit

# An entry of the stack is `key << 32 | height << 28 | box`. A leaf's box has height 0.
_HEIGHT_SHIFT = 28
_HEIGHT_MASK, _BOX_MASK = 15, (1 << _HEIGHT_SHIFT) - 1
_BEST_KEY = REJECT_ALL + 1  # It passes any threshold but REJECT_ALL.
_PREFETCH_AHEAD = 2


class TreeWork(NamedTuple):
    norm: BoxNorm
    boxes: Boxes
    leaves: Array  # the prototypes' codes, a panel for each leaf
    codes: Array  # the queries'
    query_order: Array
    step: int  # the queries in a task
    tasks: Array  # int64: the number of each of this launch's tasks
    is_done: Array  # bool, for each of them
    stacks: Array  # scratch (workers, FAN * levels)
    keys: Array  # scratch (workers, LEAF)
    counts_by_keys: bool


@inline
def _count_boxes(context: Any, buffer: int, lanes: int, first_box: int, height: int) -> int:
    """The rows that the query may see, in a mask of one node's boxes."""
    box_rows = LEAF * FAN**height
    count = 0
    while lanes:
        box, lanes = first_box + lowest_bit(lanes), lanes & (lanes - 1)
        count += counting.count_allowed(context, buffer, box * box_rows, (box + 1) * box_rows)
    return count


@Kernel
def descend(
    task: int,
    worker: int,
    job: KernelJob,
    pruning: candidates.Pruning,
    buffers: candidates.CandidateBuffers,
    work: TreeWork,
) -> None:
    if not candidates.has_time_for_task(pruning, buffers, worker):
        return
    work.is_done[task] = True
    norm = work.norm
    boxes = work.boxes
    order = work.query_order
    stack = work.stacks[worker]
    keys = work.keys[worker]
    buffer = worker * (len(buffers.thresholds) // len(work.stacks))
    context = address_of((job, pruning, candidates.for_worker(buffers, worker)))
    is_counting = has_add_count(job.collector) and work.counts_by_keys
    to_far_corner = BoxNorm(norm.kind, norm.p, True)
    for place in task_rows(work.tasks[task], work.step, len(order)):
        query = as_int64(order[place])
        upcoming = as_int64(order[min(place + _PREFETCH_AHEAD, len(order) - 1)])
        prefetch(job.queries.raw, upcoming)
        prefetch(work.codes, upcoming)
        prefetch_query(job.collector, upcoming)

        candidates.open_buffer(context, buffer, 0, query)
        inner_key = counting.inner_key(context, buffer) if is_counting else REJECT_ALL
        n_counted = 0
        code = work.codes[query]
        size = 1
        stack[0] = _BEST_KEY << 32 | len(boxes.first_nodes) << _HEIGHT_SHIFT  # The root.
        while size:
            size -= 1
            entry = stack[size]
            threshold = buffers.thresholds[buffer]
            if entry >> 32 > threshold:
                continue
            height, box = entry >> _HEIGHT_SHIFT & _HEIGHT_MASK, entry & _BOX_MASK
            if height == 0:
                lanes = screen_leaf(norm, code, work.leaves[box], threshold, keys)
                if threshold == ACCEPT_ALL and job.rank == 1:  # Its best row rules out the rest.
                    best = best_lane(keys)
                    candidates.offer(context, buffer, as_int64(keys[best]), box * LEAF + best)
                    candidates.update_threshold(context, buffer)
                    lanes = lanes_within(keys, buffers.thresholds[buffer]) & ~(1 << best)
                if is_counting:
                    inside = lanes_within(keys, inner_key - 1)
                    lanes &= ~inside
                    n_counted += counting.count_allowed_lanes(
                        context, buffer, box * LEAF, LEAF, inside
                    )
                while lanes:
                    lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                    candidates.offer(context, buffer, as_int64(keys[lane]), box * LEAF + lane)
                candidates.update_threshold(context, buffer)
                candidates.charge_budget(context, buffer, 1)
                continue

            below = height - 1
            node = boxes.nodes[boxes.first_nodes[below] + box]
            lanes = (1 << min(FAN, boxes.box_counts[below] - box * FAN)) - 1  # Not the padding.
            if is_counting:  # A box whose far corner is inside the radius is counted whole.
                inside = lanes & ~screen_node(to_far_corner, code, node, ~inner_key, keys)
                lanes &= ~inside
                n_counted += _count_boxes(context, buffer, inside, box * FAN, below)
            lanes &= screen_node(norm, code, node, threshold, keys)
            first_child = size
            best_place = size
            best_entry = 2**63 - 1
            while lanes:
                lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                entry = as_int64(keys[lane]) << 32 | below << _HEIGHT_SHIFT | box * FAN + lane
                best_place += (size - best_place) * (entry < best_entry)  # With no branch.
                stack[size] = entry
                best_entry = min(best_entry, entry)
                size = size + 1
            if size > first_child:  # The best box goes on top. Sorting the others does not pay.
                stack[best_place] = stack[size - 1]
                stack[size - 1] = best_entry
        candidates.close_buffer(context, buffer)
        if is_counting:
            counting.report(context, buffer, n_counted)


_MOST_FEATURES = 64  # Past this the tree hardly ever wins, so it is not worth a look at the data.
# The leaves met grow exponentially with the dimension, so a low guess costs more than a high saves.
_LEAVES_IF_DIMENSION_IS_GUESSED = 1.6
# Boxes lie along the axes, so those around a tilted sheet of rows overlap.
_OVERLAP_PER_DIMENSION = 1 / 6
_MOST_QUERIES_PER_TASK = 1024
_BUFFERS_PER_WORKER = 16  # One is used. The rest keep workers' thresholds off one cache line.


class BuiltTree(ScreenedShard):
    def __init__(self, encoding: Encoding, kind: int, rows: Array, workers: int) -> None:
        self._encoding = encoding
        self._kind = kind
        self._partition = Partition(
            pack(encoding, as_rows(rows), 1, workers).panels[:, :, 0], workers
        )
        self.order = self._partition.order
        self._leaves = pack(encoding, as_rows(rows), LEAF, workers, self.order).panels

    def search(self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, run: Run) -> Array:
        count = len(job.queries)
        furthest = job.collector.sign < 0
        packed = pack(self._encoding, as_rows(embedded.rows), 1, run.workers)
        codes = packed.panels[:, :, 0]
        order = np.arange(count, dtype=np.int32)
        if count > LEAF and self._leaves.nbytes > 4 * TUNING.panel_bytes:  # Else all is in cache.
            order, _ = self._partition.order_queries(codes, furthest, run.workers)
        shape = candidates.BufferShape.of(job, plan)
        most_buffers = max(1, TUNING.buffer_bytes // shape.n_bytes)
        workers = min(run.workers, most_buffers)
        buffers = shape.allocate(workers, min(_BUFFERS_PER_WORKER, most_buffers // workers))
        bound = self._encoding.bound
        pruning = candidates.Pruning.of(job, embedded, plan, bound, packed.error_scales, self.order)
        step = min(_MOST_QUERIES_PER_TASK, rows_per_task(count, plan.query_seconds, workers))

        def launch(kernel_job: KernelJob, tasks: Array, is_done: Array) -> None:
            work = TreeWork(
                norm=BoxNorm(self._kind, self._encoding.p, furthest),
                boxes=self._partition.boxes,
                leaves=self._leaves,
                codes=codes,
                query_order=order,
                step=step,
                tasks=tasks,
                is_done=is_done,
                stacks=scratch(workers, FAN * len(self._partition.boxes.first_nodes), np.int64),
                keys=scratch(workers, LEAF, np.int32),
                counts_by_keys=plan.counts_by_keys,
            )
            descend(len(tasks), workers, kernel_job, pruning, buffers, work)

        def search(kernel_job: KernelJob) -> None:
            tasks = np.arange(ceil_div(count, step), dtype=np.int64)
            candidates.launch_until_done(functools.partial(launch, kernel_job), tasks, buffers, run)

        return job.run(search, 1, pruning.flags_if_budgeted())


def _levels(n_prototypes: int) -> float:
    """How many times the rows are halved."""
    return math.log2(max(2.0, n_prototypes / LEAF))


def _leaves_met(dimension: float, n_prototypes: int, k: int, skips_inner: bool) -> float:
    """How many leaves the ball about a query that holds its k neighbours touches.

    The ball spans `1 + diameter` leaves along each axis that the tree has split. The other numbers
    were fitted to counts on uniform rows. With `skips_inner`, those wholly inside it are left out.
    """
    diameter = (max(k, 2) / LEAF) ** (1 / dimension) * (0.9 + 0.02 * min(dimension, 10))
    split_axes = min(dimension, _levels(n_prototypes))
    touched = (1 + diameter) ** split_axes * 1.12 ** min(dimension - split_axes, 200)
    inner = k / LEAF + max(0.0, diameter - 1) ** split_axes if skips_inner else 0.0
    return min(n_prototypes / LEAF + 1, k / LEAF + touched - inner)


class Tree(ScreeningEngine):
    name = "tree"
    prefers_large_shards = True

    def plans(self, problem: Problem, context: PlanningContext) -> Iterator[SearchPlan]:
        count = problem.n_prototypes
        width = problem.width
        if width > _MOST_FEATURES and not context.is_forced:
            return
        dimension, ties = float(width), 1.0
        if problem.sign > 0 and (probe := context.probe):
            # This line was fitted to the leaves that queries met, on rows of 5 to 60 features.
            dimension, ties = min(width, 1.6 + 0.72 * probe.dimension), probe.ties_per_neighbor
        leaves = _leaves_met(dimension, count, problem.k, problem.may_count_by_keys)
        encode_seconds = encoding_seconds(width)
        if dimension < width:
            overlap = (width / dimension) ** (dimension * _OVERLAP_PER_DIMENSION)
            leaves *= max(_LEAVES_IF_DIMENSION_IS_GUESSED, overlap)
        is_power = screened_kind(problem.norm) == POWER
        leaf = COSTS.leaf + width * COSTS.leaf_feature * (COSTS.leaf_power_ratio if is_power else 1)
        changes = 1.1 * cost_model.ranking_changes(problem, min(count, int(leaves * LEAF)))
        verification = cost_model.verification_seconds(problem.metric)
        seconds = COSTS.query + encode_seconds + leaves * leaf
        if problem.may_count_by_keys:  # Even in a whole box, a filter is asked about each row.
            seconds += (problem.max_excluded > 0) * problem.k * COSTS.filtered_row
        else:
            seconds += cost_model.neighbor_seconds(problem)
            seconds += ties * (changes * COSTS.ranking + problem.k * verification)
        # The budget counts leaves here. Queries vary much, so even a slow tree gets a few times its
        # plan.
        fallback = context.fallback_seconds
        allowance = max(cost_model.WASTE_ALLOWED * fallback, min(4 * seconds, 2 * fallback))
        per_row = 2 * encode_seconds + COSTS.partition_row * _levels(count)
        idle_workers = max(0, problem.workers - problem.n_queries)  # They cannot share a query.
        yield SearchPlan(
            self,
            seconds,
            build_seconds=cost_model.python_seconds(problem, COSTS.tree_setup) + count * per_row,
            call_seconds=cost_model.python_seconds(problem, COSTS.call) + idle_workers * seconds,
            counts_by_keys=problem.may_count_by_keys,
            candidate_seconds=COSTS.candidate + verification,
            candidate_budget=cost_model.candidate_budget(problem, allowance / leaf, 0.0),
            budget_unit_seconds=leaf,
            settings=context.may_decline,
            build_key=context.may_decline,
        )

    def code_bytes(self, plan: SearchPlan, width: int) -> int:
        return 4 * width + 40

    def build_on(self, plan: SearchPlan, norm: Norm, rows: Array, workers: int) -> BuiltTree | None:
        encoding = difference_encoding(norm, rows, workers, may_decline=plan.settings)
        return encoding and BuiltTree(encoding, screened_kind(norm), rows, workers)


TREE = Tree()
