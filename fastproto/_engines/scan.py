"""The engine that passes every pair through a screen's tile."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._engines.direct import share_out
from fastproto._engines.engine import Engine, Tactics, screened
from fastproto._engines.packing import pack
from fastproto._engines.screens import Design
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.records import address_of, contents_of
from fastproto._jit.run import Run, ceil_div, round_up
from fastproto._jit.target import TILE_ROWS
from fastproto._jit.tuning import TUNING
from fastproto._kernels.bounds import OPEN, SHUT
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
    trust_key,
)
from fastproto._kernels.rows import Rows
from fastproto._kernels.tiles import (
    HITS_SIZE,
    Tile,
    hit_key,
    keep_best,
    lowest_bit,
    mark_hits,
    panel_lanes,
    passing,
    set_limit,
    sweep,
)
from fastproto._kernels.topk import KEY_BLOCK, fill_keys, insert_key

_PRIMED_STEPS = 200
_SPARE_SLOTS = 16  # Keeps two workers' gates off one cache line.


class Queries(NamedTuple):
    groups: Array
    order: Array  # int32: the query at each packed position
    homes: Array | None  # for each of those, a packed prototype that is likely to be a neighbour
    screen: Screen


@inline
def _sweep(
    tile: Tile, group: Array, panels: Array, first: int, stop: int, every: int, hits: Array
) -> int:
    """So that its two callers share one copy of the tiles' code."""
    return sweep(tile, group, panels, first, stop, every, hits)


@inline
def _prime(
    shared: Any, tile: Tile, group: Array, panels: Array, slot: int, rank: int, hits: Array
) -> None:
    """Close a group's gates to the best sums in each lane of some panels, which costs no branches.

    The lanes hold different prototypes, so their `rank`-th best is no better than the true one.
    """
    best, keys = hits[HITS_SIZE:], hits[2 * HITS_SIZE :][: 2 * KEY_BLOCK]
    for panel in range(len(panels)):
        _sweep(tile, group, panels, panel, panel + 1, 1, hits)
        keep_best(tile, hits, panel == 0, best)
    for row in range(TILE_ROWS):
        if contents_of(shared)[2].gates[slot + row] == OPEN:
            fill_keys(keys, OPEN)
            for lane in range(tile.lanes):
                insert_key(
                    keys[: KEY_BLOCK * (1 + (rank > KEY_BLOCK))], hit_key(tile, best, row, lane)
                )
            trust_key(shared, slot + row, as_int64(keys[rank - 1]))


@Kernel
def _scan(
    task: int,
    worker: int,
    job: Job,
    screen: Screen,
    slots: Slots,
    tile: Tile,
    groups: Array,
    order: Array,
    panels: Array,
    tasks: Array,
    chunk: int,
    priming: tuple[int, int],
    all_hits: Array,
) -> None:
    """Some groups of queries against some panels, `chunk` panels at a time, outwards from `home`.

    A mirrored task's prototypes are queries too, and take each pair from the other side.
    """
    first_group, stop_group, first_panel, stop_panel, home, part, mirrored = tasks[task]
    shared = address_of((job, screen, for_worker(slots, worker)))
    hits, height = all_hits[worker], (stop_group - first_group) * TILE_ROWS
    base = worker * (len(slots.gates) // len(all_hits))
    count = height + mirrored * (stop_panel - first_panel) * tile.lanes
    to_row, to_column = base - first_group * TILE_ROWS, base + height - first_panel * tile.lanes
    for slot in range(base, base + count):
        at = slot - (to_row if slot < base + height else to_column)
        open_slot(shared, slot, part, as_int64(order[min(at, len(order) - 1)]))
        if at >= len(order):
            slots.gates[slot] = SHUT
    primers = panels[first_panel : min(first_panel + priming[0], stop_panel - 1)]
    for group in range(first_group, stop_group if len(primers) else 0):
        slot = group * TILE_ROWS + to_row
        if slots.gates[slot] == OPEN:
            _prime(shared, tile, groups[group], primers, slot, priming[1], hits)
    for visit in range(2 * ((stop_panel - first_panel) // chunk + 1)):
        start = home + chunk * (visit // 2 if visit % 2 == 0 else -(visit + 1) // 2)
        first, stop = max(start, first_panel), min(start + chunk, stop_panel)
        for group in range(first_group, stop_group if first < stop else 0):
            top, panel, is_open = group * TILE_ROWS, first - 1, mirrored > 0
            for row in range(TILE_ROWS):
                is_open |= slots.gates[top + row + to_row] != SHUT
                set_limit(tile, hits, row, slots.gates[top + row + to_row])
            while is_open:
                panel = _sweep(tile, groups[group], panels, panel + 1, stop, mirrored, hits)
                if panel == stop:
                    break
                columns = to_column + panel * tile.lanes if mirrored else len(slots.gates)
                rows = mark_hits(tile, slots.gates[columns:], hits)
                while rows:
                    row, rows = lowest_bit(rows), rows & (rows - 1)
                    lanes = passing(hits, row)
                    while lanes:
                        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                        key, at = hit_key(tile, hits, row, lane), panel * tile.lanes + lane
                        offer(shared, top + row + to_row, key, at)
                        if mirrored:
                            offer(shared, at + to_column, key, top + row)
                            review(shared, at + to_column)
                    review(shared, top + row + to_row)
                    set_limit(tile, hits, row, slots.gates[top + row + to_row])
    for slot in range(base, base + count):
        if slots.gates[slot] != SHUT:
            settle(shared, slot, 0)


def scattered(count: int, lanes: int) -> Array:
    """An order that takes whole panels from all over, so sorted rows cannot keep a gate moving."""
    order, panels = np.arange(count, dtype=np.int32), count // lanes
    if panels > 8:
        stride = next(s for s in range(int(0.618 * panels), panels) if math.gcd(s, panels) == 1)
        whole = order[: panels * lanes].reshape(panels, lanes)
        whole[:] = whole[np.arange(panels) * stride % panels]
    return order


class Scan(Engine):
    order: Array

    def __init__(
        self, design: Design, rows: Rows, workers: int, order: Array | None = None
    ) -> None:
        self.name, self._lanes = design.name, panel_lanes(design.coding.operation)
        self.order = scattered(len(rows.raw), self._lanes) if order is None else order
        self._panels, sizes = pack(design.coding, rows, self._lanes, workers, self.order)
        self._design, self.holds_all = design.given(sizes), design.holds(sizes)

    def _encode(self, rows: Rows, order: Array, tactics: Tactics, workers: int) -> Queries:
        groups, sizes = pack(self._design.coding, rows, TILE_ROWS, workers, order, queries=True)
        return Queries(groups, order, None, tactics.screen(self._design.bound, sizes, self.order))

    def _queries(self, job: Job, tactics: Tactics, workers: int) -> Queries:
        return self._encode(job.queries, np.arange(len(job.skip), dtype=np.int32), tactics, workers)

    def _priming(self, job: Job) -> tuple[int, int]:
        """(panels, rank) for `_prime`: as many panels as cost what the hits that they save do."""
        rank = job.scores.shape[2] + int(job.skip[0] >= 0)
        if rank > min(0.75 * self._lanes, 2 * KEY_BLOCK):
            return 0, 1
        return _PRIMED_STEPS * rank // (self._panels.shape[1] + 8), rank

    def _launch(self, job: Job, queries: Queries, tasks: Array, slots: Slots, workers: int) -> None:
        tile = Tile(self._design.coding.operation, self._design.p, job.sign < 0, self._lanes)
        chunk = max(1, TUNING.panel_bytes // self._panels[0].nbytes)
        packed = queries.groups, queries.order, self._panels, tasks, chunk, self._priming(job)
        hits = scratch(workers, 2 * HITS_SIZE + 2 * KEY_BLOCK, np.int32)
        _scan(len(tasks), workers, job, queries.screen, slots, tile, *packed, hits)

    def _slot_shape(self, job: Job, tactics: Tactics) -> tuple[int, int]:
        k = min(job.scores.shape[2], len(self.order) + 1)
        return k, tactics.capacity(k)

    def search(self, job: Job, tactics: Tactics, run: Run) -> Array:
        workers = run.workers
        queries, shape = self._queries(job, tactics, workers), self._slot_shape(job, tactics)
        groups, panels = len(queries.groups), len(self._panels)
        room = max(TILE_ROWS, TUNING.slot_bytes // slot_bytes(*shape))
        seconds = tactics.seconds * max(1, TILE_ROWS / len(job.skip))
        blocks, parts = share_out(job, seconds, min(workers, room // TILE_ROWS), 4 * TILE_ROWS)
        workers = blocks * parts
        most = max(1, min(TUNING.block_rows, room // workers) // TILE_ROWS)
        size = ceil_div(groups, round_up(ceil_div(groups, most), blocks))
        tasks = []
        for top in range(0, groups, size):
            bottom = min(top + size, groups)
            home = (
                0
                if queries.homes is None
                else queries.homes[(top + bottom - 1) * TILE_ROWS // 2] // self._lanes
            )
            for part in range(parts):
                first, stop = panels * part // parts, panels * (part + 1) // parts
                tasks.append((top, bottom, first, stop, min(max(home, first), stop), part, 0))
        slots = make_slots(workers, size * TILE_ROWS + _SPARE_SLOTS * (shape[0] < 1000), *shape)
        at_once = workers * int(
            1 + TUNING.step_seconds * parts / (tactics.seconds * size * TILE_ROWS)
        )

        def steps(split: Job) -> None:
            for span in run.spans(len(tasks), at_once):
                self._launch(split, queries, np.array(tasks[span], np.int64), slots, workers)

        return screened(job, queries.screen, parts, steps)

    def search_self(self, job: Job, tactics: Tactics, run: Run) -> Array:
        """`search` for queries that are the prototypes, screening each pair once.

        Round r pairs the blocks i and j with i + j = r, so no two of its tasks share a list.
        """
        count, shape, workers = len(self.order), self._slot_shape(job, tactics), run.workers
        queries = self._encode(job.queries, self.order, tactics, workers)
        unit, room = math.lcm(TILE_ROWS, self._lanes), TUNING.slot_bytes // slot_bytes(*shape)
        size = round_up(
            max(1, min(TUNING.symmetric_block_rows, room // (2 * workers), count // (8 * workers))),
            unit,
        )
        blocks = ceil_div(count, size)
        slots = make_slots(workers, 2 * size + _SPARE_SLOTS, *shape)
        groups = np.minimum(np.arange(blocks + 1) * (size // TILE_ROWS), len(queries.groups))
        panels = np.minimum(np.arange(blocks + 1) * (size // self._lanes), len(self._panels))
        at_once = workers * int(
            1 + TUNING.step_seconds / (2 * tactics.seconds * size * size / count)
        )

        def rounds(job: Job) -> None:
            for total in run.steps(blocks):
                pairs = [(i, j) for i in range(blocks) if i <= (j := (total - i) % blocks)]
                tasks = [
                    (*groups[i : i + 2], *panels[j : j + 2], panels[j], 0, i < j) for i, j in pairs
                ]
                for span in run.spans(len(tasks), at_once):
                    self._launch(job, queries, np.array(tasks[span], np.int64), slots, workers)

        return screened(job, queries.screen, 1, rounds)
