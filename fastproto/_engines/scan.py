"""The engine that passes every pair through a screen's tile."""

import math
from typing import NamedTuple

import numpy as np

from fastproto._engines.best import in_parts
from fastproto._engines.direct import seconds_per_check, share_out
from fastproto._engines.packing import pack
from fastproto._engines.screens import Design
from fastproto._engines.tuning import TUNING
from fastproto._kernels import tiles
from fastproto._kernels.bounds import SHUT
from fastproto._kernels.collect import (
    Job,
    Screen,
    Slots,
    make_slots,
    offer,
    open_slot,
    settle,
    slot_bytes,
)
from fastproto._kernels.exact import LARGEST, POWER, Norm
from fastproto._kernels.rows import as_rows
from fastproto._kernels.tiles import Tile, lowest_bit, passing, sweep
from fastproto._runtime.memory import Array, scratch
from fastproto._runtime.parallel import Kernel
from fastproto._runtime.run import ceil_div, round_up
from fastproto._runtime.target import LANES, PANEL, TILE_ROWS

_SECONDS_PER_STEP = 1.8e-10 / LANES
_STEP_COSTS = {tiles.MAXIMA: 1.2, LARGEST: 2.0, POWER: 12.0}
_SECONDS_PER_CANDIDATE = 3e-8
_SPARE_SLOTS = 16  # Keeps two workers' gates off one cache line.


class _Schedule(NamedTuple):
    block_groups: int  # groups of TILE_ROWS queries in a task
    chunk_panels: int  # panels that all of those meet before moving on
    worker_slots: int


@Kernel
def _scan(
    task: int,
    worker: int,
    job: Job,
    screen: Screen,
    slots: Slots,
    tile: Tile,
    groups: Array,
    panels: Array,
    schedule: _Schedule,
    all_hits: Array,
) -> None:
    parts, hits = len(job.scores), all_hits[worker]
    block, part = divmod(task, parts)
    first_group = block * schedule.block_groups
    stop_group = min(first_group + schedule.block_groups, len(groups))
    first_query, stop_query = first_group * TILE_ROWS, min(stop_group * TILE_ROWS, len(job.skip))
    to_slot = worker * schedule.worker_slots - first_query
    for query in range(first_query, stop_group * TILE_ROWS):
        if query < stop_query:
            open_slot(job, screen, slots, query + to_slot, part, query)
        else:
            slots.gates[query + to_slot] = SHUT
    stop_panel = len(panels) * (part + 1) // parts
    for first in range(len(panels) * part // parts, stop_panel, schedule.chunk_panels):
        stop = min(first + schedule.chunk_panels, stop_panel)
        for group in range(first_group, stop_group):
            top, panel = group * TILE_ROWS, first - 1
            gates = slots.gates[top + to_slot :]
            while True:
                panel = sweep(tile, groups[group], panels, panel + 1, stop, gates, hits)
                if panel == stop:
                    break
                rows = passing(hits, TILE_ROWS)
                while rows:
                    row, rows = lowest_bit(rows), rows & (rows - 1)
                    query = top + row
                    lanes = passing(hits, row) if query < stop_query else 0
                    while lanes:
                        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                        key, at = hits[row * PANEL + lane], panel * PANEL + lane
                        offer(job, screen, slots, query + to_slot, part, query, key, at)
    for query in range(first_query, stop_query):
        settle(job, screen, slots, query + to_slot, part, query, 0)


def scan_seconds(norm: Norm, operation: int, count: int, k: int) -> float:
    """An estimate for one query on one thread."""
    k = min(k, count)
    steps = (len(norm.scale) + 2) * _STEP_COSTS.get(operation, 1.0)
    candidates = k * (1 + math.log(count / k)) * (1 + math.log2(k) / 4) + min(count, PANEL) / 4
    screening = round_up(count, PANEL) * steps * _SECONDS_PER_STEP
    return screening + candidates * _SECONDS_PER_CANDIDATE + (k + 3) * seconds_per_check(norm)


class Scan:
    def __init__(self, norm: Norm, design: Design, rows: Array, workers: int) -> None:
        self._norm, self._design = norm, design
        self._panels, _ = pack(design.coding, as_rows(rows), PANEL, workers, queries=False)
        self._order = np.arange(len(rows), dtype=np.int32)

    def seconds_per_query(self, k: int) -> float:
        return scan_seconds(self._norm, self._design.coding.operation, len(self._order), k)

    def search(self, job: Job, workers: int) -> None:
        coding, bound, p = self._design
        groups, sizes = pack(coding, job.queries, TILE_ROWS, workers, queries=True)
        k = min(job.scores.shape[2], len(self._order) + 1)
        room = max(TILE_ROWS, TUNING.slot_bytes // slot_bytes(k))
        seconds = self.seconds_per_query(k) * max(1, TILE_ROWS / len(sizes))
        blocks, parts = share_out(job, seconds, min(workers, room // TILE_ROWS), 4 * TILE_ROWS)
        workers = blocks * parts
        most_groups = max(1, min(TUNING.block_rows, room // workers) // TILE_ROWS)
        block_groups = ceil_div(len(groups), round_up(ceil_div(len(groups), most_groups), blocks))
        schedule = _Schedule(
            block_groups,
            max(1, TUNING.panel_bytes // self._panels[0].nbytes),
            block_groups * TILE_ROWS + (_SPARE_SLOTS if k < 1000 else 0),
        )
        arguments = (
            Screen(bound, sizes, self._order),
            make_slots(workers * schedule.worker_slots, k),
            Tile(coding.operation, p, job.sign < 0),
            groups,
            self._panels,
            schedule,
            scratch(workers, tiles.HITS_SIZE, np.int32),
        )
        tasks = ceil_div(len(groups), block_groups) * parts
        in_parts(job, parts, lambda split: _scan(tasks, workers, split, *arguments))
