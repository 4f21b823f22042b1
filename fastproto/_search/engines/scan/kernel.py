"""One task of a scan: some row panels of queries against some panels of prototypes."""

from typing import Any, NamedTuple

from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._jit.records import address_of, contents_of
from fastproto._jit.target import TILE_ROWS
from fastproto._search.engines.buffers import (
    CandidateBuffers,
    Pruning,
    for_worker,
    has_time_for_task,
)
from fastproto._search.engines.candidates import (
    close_buffer,
    offer,
    open_buffer,
    trust_key,
    update_threshold,
)
from fastproto._search.job import KernelJob
from fastproto._search.quantize.bounds import ACCEPT_ALL, REJECT_ALL
from fastproto._search.quantize.matrix import close_unit, open_unit
from fastproto._search.quantize.tiles import (
    STATE_SIZE,
    SUMS_SIZE,
    Tile,
    keep_best_sums,
    key_at,
    lowest_bit,
    mark_passing,
    passing_lanes,
    set_threshold,
    sweep,
)
from fastproto._search.selection import KEY_BLOCK, fill_keys, insert_key

MOST_SEEDING_RANK = 2 * KEY_BLOCK
# A worker's scratch: the tile's state, then seeding's best sums, and then its best keys.
SCRATCH_SIZE = STATE_SIZE + SUMS_SIZE + MOST_SEEDING_RANK
_N_RINGS = 3


class ScanTask(NamedTuple):
    """A row of `ScanWork.tasks`."""

    first_row_panel: int
    stop_row_panel: int
    first_panel: int
    stop_panel: int
    start_panel: int  # The task works outwards from here, to both sides in turn.
    part: int = 0
    # Whether the panels' prototypes are queries too, and take each pair from the other side.
    symmetric: bool = False


class ScanWork(NamedTuple):
    tile: Tile
    row_panels: Any  # the packed queries
    query_order: Any  # int32: the query at each position in `row_panels`
    start_panels: (
        Any  # int64, by position: the panel that has its likely neighbours; empty if unknown
    )
    panels: Any
    cached_panels: Any  # the panels that all of a task's row panels meet before it moves on
    seeding_panels: Any
    seeding_rank: Any
    tasks: Any  # int64, a `ScanTask` in each row
    is_done: Any  # bool, for each task
    scratch: Any  # int32 (workers, SCRATCH_SIZE)


@inline
def _sweep(
    tile: Tile,
    row_panel: Array,
    panels: Array,
    first: int,
    stop: int,
    ignore_thresholds: bool,
    state: Array,
) -> int:
    """`sweep` is emitted again for each call, so its two callers share this one."""
    return sweep(tile, row_panel, panels, first, stop, ignore_thresholds, state)


@inline
def _seed_thresholds(
    context: Any, tile: Tile, row_panel: Array, panels: Array, buffer: int, rank: int, state: Array
) -> None:
    """Give a row panel's open thresholds a first setting from a few panels, before any pair is a candidate.

    Each lane keeps the best sum that it has had, which takes no branches. Different lanes hold
    different prototypes, so `rank` prototypes are at least as good as the `rank`-th best lane.
    """
    best_sums, best_keys = state[STATE_SIZE:], state[STATE_SIZE + SUMS_SIZE :]
    best_keys = best_keys[: KEY_BLOCK if rank <= KEY_BLOCK else MOST_SEEDING_RANK]
    for panel in range(len(panels)):
        _sweep(tile, row_panel, panels, panel, panel + 1, True, state)
        keep_best_sums(tile, state, panel == 0, best_sums)
    for row in range(tile.rows):
        if contents_of(context)[2].thresholds[buffer + row] == ACCEPT_ALL:
            fill_keys(best_keys, ACCEPT_ALL)
            for lane in range(tile.lanes):
                insert_key(best_keys, key_at(tile, best_sums, row, lane))
            trust_key(context, buffer + row, as_int64(best_keys[rank - 1]))


@inline
def _is_in_ring(work: ScanWork, position: int, first: int, stop: int, ring: int) -> bool:
    """Ring 0 is the panels that include a query's start panel, 1 is those beside them, and 2 the rest."""
    if not len(work.start_panels):
        return True
    start_panel = work.start_panels[min(position, len(work.start_panels) - 1)]
    gap = max(first - start_panel, start_panel + 1 - stop)
    return ring == (gap > 0) + (gap > work.cached_panels)


@Kernel
def scan(
    task: int,
    worker: int,
    job: KernelJob,
    pruning: Pruning,
    buffers: CandidateBuffers,
    work: ScanWork,
) -> None:
    if not has_time_for_task(pruning, buffers, worker):
        return
    work.is_done[task] = True
    first_row_panel, stop_row_panel, first_panel, stop_panel, start_panel, part, flag = work.tasks[
        task
    ]
    context = address_of((job, pruning, for_worker(buffers, worker)))
    tile, row_panels, panels, order = work.tile, work.row_panels, work.panels, work.query_order
    thresholds, state, symmetric = buffers.thresholds, work.scratch[worker], flag != 0

    # The worker's buffers go first to the row panels' queries and then, if symmetric, to the
    # panels'. Adding one of these offsets to a position gives its buffer.
    first_buffer = worker * (len(thresholds) // len(work.scratch))
    panel_buffers = first_buffer + (stop_row_panel - first_row_panel) * tile.rows
    stop_buffer = panel_buffers + symmetric * (stop_panel - first_panel) * tile.lanes
    row_panel_offset = first_buffer - first_row_panel * tile.rows
    panel_offset = panel_buffers - first_panel * tile.lanes
    for buffer in range(first_buffer, stop_buffer):
        position = buffer - (row_panel_offset if buffer < panel_buffers else panel_offset)
        open_buffer(context, buffer, part, as_int64(order[min(position, len(order) - 1)]))
        if position >= len(order):  # Padding.
            thresholds[buffer] = REJECT_ALL

    open_unit(tile.rows > TILE_ROWS, state)

    # The last panel is left out of seeding, since some of its lanes may be padding.
    seeds = panels[first_panel : min(first_panel + work.seeding_panels, stop_panel - 1)]
    for row_panel in range(first_row_panel, stop_row_panel if len(seeds) else 0):
        buffer = row_panel * tile.rows + row_panel_offset
        if thresholds[buffer] == ACCEPT_ALL:
            _seed_thresholds(
                context, tile, row_panels[row_panel], seeds, buffer, work.seeding_rank, state
            )

    # A query that has a start panel meets it first, so that its threshold is tight by the time it
    # meets the rest. That takes a round of visits for each ring, but each pair is still in only
    # one.
    step = work.cached_panels
    n_visits = 2 * ((stop_panel - first_panel) // step + 1)
    for turn in range(n_visits * (_N_RINGS if len(work.start_panels) else 1)):
        ring, visit = divmod(turn, n_visits)
        start = start_panel + step * (visit // 2 if visit % 2 == 0 else -(visit + 1) // 2)
        first, stop = max(start, first_panel), min(start + step, stop_panel)
        for row_panel in range(first_row_panel, stop_row_panel if first < stop else 0):
            top_buffer, panel, wanted = row_panel * tile.rows + row_panel_offset, first - 1, 0
            for row in range(tile.rows):
                is_due = _is_in_ring(work, row_panel * tile.rows + row, first, stop, ring)
                threshold = thresholds[top_buffer + row] if is_due else REJECT_ALL
                wanted |= (symmetric or threshold != REJECT_ALL) << row
                set_threshold(tile, state, row, threshold)
            while wanted:
                panel = _sweep(
                    tile, row_panels[row_panel], panels, panel + 1, stop, symmetric, state
                )
                if panel == stop:
                    break
                panel_buffer = panel * tile.lanes + panel_offset if symmetric else len(thresholds)
                rows = mark_passing(tile, thresholds[panel_buffer:], state) & wanted
                while rows:
                    row, rows = lowest_bit(rows), rows & (rows - 1)
                    lanes = passing_lanes(state, row)
                    while lanes:
                        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
                        key = key_at(tile, state, row, lane)
                        offer(context, top_buffer + row, key, panel * tile.lanes + lane)
                        if symmetric:
                            offer(context, panel_buffer + lane, key, row_panel * tile.rows + row)
                            update_threshold(context, panel_buffer + lane)
                    update_threshold(context, top_buffer + row)
                    set_threshold(tile, state, row, thresholds[top_buffer + row])

    close_unit(tile.rows > TILE_ROWS)
    for buffer in range(first_buffer, stop_buffer):
        if thresholds[buffer] != REJECT_ALL:
            close_buffer(context, buffer)
