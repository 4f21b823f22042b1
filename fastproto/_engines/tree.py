"""The engine for few dimensions: it screens boxes, and only the leaves in those that pass."""

import numpy as np

from fastproto._engines.engine import Engine, Tactics, screened
from fastproto._engines.packing import pack
from fastproto._engines.partition import Partition
from fastproto._engines.screens import Design
from fastproto._jit.compiling import as_int64
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.records import address_of
from fastproto._jit.run import Run, ceil_div
from fastproto._jit.tuning import TUNING, rows_per_task
from fastproto._kernels.bounds import SHUT
from fastproto._kernels.boxes import FAN, LEAF, screen_leaf, screen_node
from fastproto._kernels.collect import (
    Job,
    Screen,
    Slots,
    for_worker,
    make_slots,
    offer,
    open_slot,
    review,
    settle,
    slot_bytes,
    spend,
)
from fastproto._kernels.rows import Rows, prefetch_code, prefetch_row
from fastproto._kernels.tiles import Tile, lowest_bit

_LEVEL_SHIFT = 28  # A stack entry is key << 32 | level << 28 | box.


@Kernel
def _descend(
    task: int,
    worker: int,
    job: Job,
    screen: Screen,
    slots: Slots,
    tile: Tile,
    codes: Array,
    order: Array,
    leaves: Array,
    boxes: Array,
    levels: Array,
    step: int,
    stacks: Array,
    all_keys: Array,
) -> None:
    stack, keys, slot = stacks[worker], all_keys[worker], worker * (len(slots.gates) // len(stacks))
    shared = address_of((job, screen, for_worker(slots, worker)))
    for place in range(task * step, min((task + 1) * step, len(order))):
        query = as_int64(order[place])
        ahead = as_int64(order[min(place + 2, len(order) - 1)])
        prefetch_row(job.queries, ahead)
        prefetch_code(job.scores[0], ahead)
        prefetch_code(job.indices[0], ahead)
        prefetch_code(codes, ahead)
        open_slot(shared, slot, 0, query)
        stack[0], height, code = (SHUT + 1) << 32 | len(levels) << _LEVEL_SHIFT, 1, codes[query]
        while height:
            height -= 1
            entry, gate = stack[height], slots.gates[slot]
            if entry >> 32 > gate:
                continue
            level, at = entry >> _LEVEL_SHIFT & 15, entry & (1 << _LEVEL_SHIFT) - 1
            if level == 0:
                mask = screen_leaf(tile, code, leaves[at], gate, keys)
                while mask:
                    lane, mask = lowest_bit(mask), mask & (mask - 1)
                    offer(shared, slot, as_int64(keys[lane]), at * LEAF + lane)
                review(shared, slot)
                spend(shared, slot, 1)
                continue
            mask = screen_node(tile, code, boxes[levels[level - 1, 0] + at], gate, keys)
            mask, bottom = mask & (1 << min(FAN, levels[level - 1, 1] - at * FAN)) - 1, height
            least, best = 2**63 - 1, bottom
            while mask:
                lane, mask = lowest_bit(mask), mask & (mask - 1)
                entry = as_int64(keys[lane]) << 32 | (level - 1) << _LEVEL_SHIFT | at * FAN + lane
                best += (height - best) * (entry < least)
                stack[height], least, height = entry, min(least, entry), height + 1
            if height > bottom:  # The best box comes off first. Sorting the others does not pay.
                stack[best], stack[height - 1] = stack[height - 1], least
        settle(shared, slot, 0)


class Tree(Engine):
    name = "tree"

    def __init__(self, design: Design, rows: Rows, workers: int) -> None:
        self._design = design
        self._partition = Partition(pack(design.coding, rows, 1, workers)[0][:, :, 0], workers)
        self.order = self._partition.order
        self._leaves, _ = pack(design.coding, rows, LEAF, workers, self.order)

    def search(self, job: Job, tactics: Tactics, run: Run) -> Array:
        workers = run.workers
        (_, coding, bound, p), tree, count = self._design, self._partition, len(job.skip)
        packed, sizes = pack(coding, job.queries, 1, workers)
        codes, order = packed[:, :, 0], np.arange(count, dtype=np.int32)
        if count > LEAF and self._leaves.nbytes > 4 * TUNING.panel_bytes:  # Else all is in cache.
            order, _ = tree.grouped(codes, job.sign < 0, workers)
        k = min(job.scores.shape[2], len(tree.order) + 1)
        room = max(1, TUNING.slot_bytes // slot_bytes(k, tactics.capacity(k)))
        workers, screen = min(workers, room), tactics.screen(bound, sizes, tree.order)
        step = min(1024, rows_per_task(count, tactics.seconds, workers))
        arguments = (
            make_slots(workers, min(16, room // workers), k, tactics.capacity(k)),
            Tile(coding.operation, p, job.sign < 0, LEAF),
            *(codes, order, self._leaves, tree.boxes, tree.levels, step),
            scratch(workers, FAN * len(tree.levels), np.int64),
            scratch(workers, LEAF, np.int32),
        )
        return screened(
            job,
            screen,
            1,
            lambda job: _descend(ceil_div(count, step), workers, job, screen, *arguments),
        )
