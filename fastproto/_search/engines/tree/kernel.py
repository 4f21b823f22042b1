"""A depth-first search of the tree for each query, best box first."""

from typing import Any, NamedTuple

from fastproto._data.rows import prefetch
from fastproto._jit.compiling import as_int64
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.records import address_of
from fastproto._search.collectors.collector import prefetch_query
from fastproto._search.engines.buffers import (
    CandidateBuffers,
    Pruning,
    for_worker,
    has_time_for_task,
)
from fastproto._search.engines.candidates import (
    charge_budget,
    close_buffer,
    offer,
    open_buffer,
    update_threshold,
)
from fastproto._search.engines.tree.boxes import (
    FAN,
    LEAF,
    BoxNorm,
    best_lane,
    lanes_within,
    screen_leaf,
    screen_node,
)
from fastproto._search.engines.tree.partition import Boxes
from fastproto._search.job import KernelJob
from fastproto._search.quantize.bounds import ACCEPT_ALL, REJECT_ALL
from fastproto._search.quantize.tiles import lowest_bit

# An entry of the stack is `key << 32 | height << 28 | box`. A leaf's box has height 0.
_HEIGHT_SHIFT = 28
_HEIGHT_MASK, _BOX_MASK = 15, (1 << _HEIGHT_SHIFT) - 1
_BEST_KEY = REJECT_ALL + 1  # It passes any threshold but a shut one.
_PREFETCH_AHEAD = 2


class TreeWork(NamedTuple):
    norm: BoxNorm
    boxes: Boxes
    leaves: Any  # the prototypes' codes, a panel for each leaf
    codes: Any  # the queries'
    query_order: Any
    step: Any  # the queries in a task
    tasks: Any  # int64: the number of each of this launch's tasks
    is_done: Any  # bool, for each of them
    stacks: Any  # scratch (workers, FAN * levels)
    keys: Any  # scratch (workers, LEAF)


@Kernel
def descend(
    task: int,
    worker: int,
    job: KernelJob,
    pruning: Pruning,
    buffers: CandidateBuffers,
    work: TreeWork,
) -> None:
    if not has_time_for_task(pruning, buffers, worker):
        return
    work.is_done[task] = True
    norm, boxes, order = work.norm, work.boxes, work.query_order
    stack, keys = work.stacks[worker], work.keys[worker]
    buffer = worker * (len(buffers.thresholds) // len(work.stacks))
    context = address_of((job, pruning, for_worker(buffers, worker)))
    for place in task_rows(work.tasks[task], work.step, len(order)):
        query = as_int64(order[place])
        upcoming = as_int64(order[min(place + _PREFETCH_AHEAD, len(order) - 1)])
        prefetch(job.queries.raw, upcoming)
        prefetch(work.codes, upcoming)
        prefetch_query(job.collector, upcoming)

        open_buffer(context, buffer, 0, query)
        code, size = work.codes[query], 1
        stack[0] = _BEST_KEY << 32 | len(boxes.first_nodes) << _HEIGHT_SHIFT  # The root.
        while size:
            size -= 1
            entry, threshold = stack[size], buffers.thresholds[buffer]
            if entry >> 32 > threshold:
                continue
            height, box = entry >> _HEIGHT_SHIFT & _HEIGHT_MASK, entry & _BOX_MASK
            if height == 0:
                lanes = screen_leaf(norm, code, work.leaves[box], threshold, keys)
                if (
                    threshold == ACCEPT_ALL and job.rank == 1
                ):  # Its best row alone rules out the others.
                    best = best_lane(keys)
                    offer(context, buffer, as_int64(keys[best]), box * LEAF + best)
                    update_threshold(context, buffer)
                    lanes = lanes_within(keys, buffers.thresholds[buffer]) & ~(1 << best)
                while lanes:
                    lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                    offer(context, buffer, as_int64(keys[lane]), box * LEAF + lane)
                update_threshold(context, buffer)
                charge_budget(context, buffer, 1)
                continue

            below = height - 1
            lanes = screen_node(
                norm, code, boxes.nodes[boxes.first_nodes[below] + box], threshold, keys
            )
            lanes &= (1 << min(FAN, boxes.box_counts[below] - box * FAN)) - 1  # Not the padding.
            first_child, best_place, best_entry = size, size, 2**63 - 1
            while lanes:
                lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                entry = as_int64(keys[lane]) << 32 | below << _HEIGHT_SHIFT | box * FAN + lane
                best_place += (size - best_place) * (entry < best_entry)  # With no branch.
                stack[size], best_entry, size = entry, min(best_entry, entry), size + 1
            if size > first_child:  # The best box goes on top. Sorting the others does not pay.
                stack[best_place], stack[size - 1] = stack[size - 1], best_entry
        close_buffer(context, buffer)
