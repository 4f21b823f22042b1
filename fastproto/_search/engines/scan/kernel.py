"""One task of a scan: some groups of queries against some panels of prototypes."""

from typing import Any, NamedTuple

from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._jit.records import address_of, contents_of
from fastproto._jit.target import TILE_ROWS
from fastproto._search.candidates import close_slot, offer, open_slot, trust_key, update_gate
from fastproto._search.codes.bounds import OPEN, SHUT
from fastproto._search.codes.matrix import close_unit, open_unit
from fastproto._search.codes.tiles import (
    STATE_SIZE,
    SUMS_SIZE,
    Tile,
    keep_best_sums,
    key_at,
    lowest_bit,
    mark_passing,
    passing_lanes,
    set_gate,
    sweep,
)
from fastproto._search.job import KernelJob
from fastproto._search.selection import KEY_BLOCK, fill_keys, insert_key
from fastproto._search.slots import Gating, Slots, for_worker, has_time_for_task

MOST_PRIMING_RANK = 2 * KEY_BLOCK
# A worker's scratch: the tile's state, then priming's best sums, and then its best keys.
SCRATCH_SIZE = STATE_SIZE + SUMS_SIZE + MOST_PRIMING_RANK
_N_RINGS = 3


class ScanTask(NamedTuple):
    """A row of `ScanWork.tasks`."""

    first_group: int
    stop_group: int
    first_panel: int
    stop_panel: int
    start_panel: int  # The task works outwards from here, to both sides in turn.
    part: int = 0
    # Whether the panels' prototypes are queries too, and take each pair from the other side.
    symmetric: bool = False


class ScanWork(NamedTuple):
    tile: Tile
    groups: Any  # the packed queries
    query_order: Any  # int32: the query at each position in `groups`
    homes: Any  # int64, by position: the panel that has its likely neighbours; empty if unknown
    panels: Any
    cached_panels: Any  # the panels that all of a task's groups meet before it moves on
    priming_panels: Any
    priming_rank: Any
    tasks: Any  # int64, a `ScanTask` in each row
    is_done: Any  # bool, for each task
    scratch: Any  # int32 (workers, SCRATCH_SIZE)


@inline
def _sweep(
    tile: Tile, group: Array, panels: Array, first: int, stop: int, ignore_gates: bool, state: Array
) -> int:
    """`sweep` is emitted again for each call, so its two callers share this one."""
    return sweep(tile, group, panels, first, stop, ignore_gates, state)


@inline
def _prime_gates(
    context: Any, tile: Tile, group: Array, panels: Array, slot: int, rank: int, state: Array
) -> None:
    """Give a group's open gates a first setting from a few panels, before any pair is a candidate.

    Each lane keeps the best sum that it has had, which takes no branches. Different lanes hold
    different prototypes, so `rank` prototypes are at least as good as the `rank`-th best lane.
    """
    best_sums, best_keys = state[STATE_SIZE:], state[STATE_SIZE + SUMS_SIZE :]
    best_keys = best_keys[: KEY_BLOCK if rank <= KEY_BLOCK else MOST_PRIMING_RANK]
    for panel in range(len(panels)):
        _sweep(tile, group, panels, panel, panel + 1, True, state)
        keep_best_sums(tile, state, panel == 0, best_sums)
    for row in range(tile.rows):
        if contents_of(context)[2].gates[slot + row] == OPEN:
            fill_keys(best_keys, OPEN)
            for lane in range(tile.lanes):
                insert_key(best_keys, key_at(tile, best_sums, row, lane))
            trust_key(context, slot + row, as_int64(best_keys[rank - 1]))


@inline
def _is_in_ring(work: ScanWork, position: int, first: int, stop: int, ring: int) -> bool:
    """Ring 0 is the panels that include a query's home, 1 is those beside them, and 2 the rest."""
    if not len(work.homes):
        return True
    home = work.homes[min(position, len(work.homes) - 1)]
    gap = max(first - home, home + 1 - stop)
    return ring == (gap > 0) + (gap > work.cached_panels)


@Kernel
def scan(
    task: int, worker: int, job: KernelJob, gating: Gating, slots: Slots, work: ScanWork
) -> None:
    if not has_time_for_task(gating, slots, worker):
        return
    work.is_done[task] = True
    first_group, stop_group, first_panel, stop_panel, start_panel, part, flag = work.tasks[task]
    context = address_of((job, gating, for_worker(slots, worker)))
    tile, groups, panels, order = work.tile, work.groups, work.panels, work.query_order
    gates, state, symmetric = slots.gates, work.scratch[worker], flag != 0

    # The worker's slots go first to the groups' queries and then, if symmetric, to the panels'.
    # Adding one of these offsets to a position gives its slot.
    first_slot = worker * (len(gates) // len(work.scratch))
    panel_slots = first_slot + (stop_group - first_group) * tile.rows
    stop_slot = panel_slots + symmetric * (stop_panel - first_panel) * tile.lanes
    group_offset = first_slot - first_group * tile.rows
    panel_offset = panel_slots - first_panel * tile.lanes
    for slot in range(first_slot, stop_slot):
        position = slot - (group_offset if slot < panel_slots else panel_offset)
        open_slot(context, slot, part, as_int64(order[min(position, len(order) - 1)]))
        if position >= len(order):  # Padding.
            gates[slot] = SHUT

    open_unit(tile.rows > TILE_ROWS, state)

    # The last panel is left out of priming, since some of its lanes may be padding.
    primers = panels[first_panel : min(first_panel + work.priming_panels, stop_panel - 1)]
    for group in range(first_group, stop_group if len(primers) else 0):
        slot = group * tile.rows + group_offset
        if gates[slot] == OPEN:
            _prime_gates(context, tile, groups[group], primers, slot, work.priming_rank, state)

    # A query that has a home meets it first, so that its gate is tight by the time it meets the
    # rest. That takes a round of visits for each ring, but each pair is still in only one.
    step = work.cached_panels
    n_visits = 2 * ((stop_panel - first_panel) // step + 1)
    for turn in range(n_visits * (_N_RINGS if len(work.homes) else 1)):
        ring, visit = divmod(turn, n_visits)
        start = start_panel + step * (visit // 2 if visit % 2 == 0 else -(visit + 1) // 2)
        first, stop = max(start, first_panel), min(start + step, stop_panel)
        for group in range(first_group, stop_group if first < stop else 0):
            top_slot, panel, wanted = group * tile.rows + group_offset, first - 1, 0
            for row in range(tile.rows):
                is_due = _is_in_ring(work, group * tile.rows + row, first, stop, ring)
                gate = gates[top_slot + row] if is_due else SHUT
                wanted |= (symmetric or gate != SHUT) << row
                set_gate(tile, state, row, gate)
            while wanted:
                panel = _sweep(tile, groups[group], panels, panel + 1, stop, symmetric, state)
                if panel == stop:
                    break
                panel_slot = panel * tile.lanes + panel_offset if symmetric else len(gates)
                rows = mark_passing(tile, gates[panel_slot:], state) & wanted
                while rows:
                    row, rows = lowest_bit(rows), rows & (rows - 1)
                    lanes = passing_lanes(state, row)
                    while lanes:
                        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                        key = key_at(tile, state, row, lane)
                        offer(context, top_slot + row, key, panel * tile.lanes + lane)
                        if symmetric:
                            offer(context, panel_slot + lane, key, group * tile.rows + row)
                            update_gate(context, panel_slot + lane)
                    update_gate(context, top_slot + row)
                    set_gate(tile, state, row, gates[top_slot + row])

    close_unit(tile.rows > TILE_ROWS)
    for slot in range(first_slot, stop_slot):
        if gates[slot] != SHUT:
            close_slot(context, slot)
