"""One task of a scan: some row panels of queries against some panels of prototypes."""

from typing import Any, NamedTuple

from fastproto._jit import Array
from fastproto._jit.compiling import address_of, as_int64, contents_of, inline
from fastproto._jit.parallel import Kernel
from fastproto._jit.target import TILE_ROWS
from fastproto._search.collectors.collector import has_add_count
from fastproto._search.engines import candidates, counting
from fastproto._search.job import KernelJob
from fastproto._search.quantize import tiles
from fastproto._search.quantize.bounds import ACCEPT_ALL, REJECT_ALL
from fastproto._search.quantize.matrix import close_unit, open_unit
from fastproto._search.quantize.tiles import Tile
from fastproto._search.selection import KEY_BLOCK, fill_keys, insert_key

MOST_SEEDING_RANK = 2 * KEY_BLOCK
# A worker's scratch: the tile's state, then seeding's best sums, and then its best keys.
SCRATCH_SIZE = tiles.STATE_SIZE + tiles.SUMS_SIZE + MOST_SEEDING_RANK
_N_RINGS = 3
TALLY_COLUMNS = _INNER_KEY, _COUNT = range(2)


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
    row_panels: Array  # the packed queries
    query_order: Array  # int32: the query at each position in `row_panels`
    start_panels: Array  # int64, by position: the panel of its likely neighbours; empty if unknown
    panels: Array
    cached_panels: int  # the panels that all of a task's row panels meet before it moves on
    seeding_panels: int
    seeding_rank: int
    tasks: Array  # int64, a `ScanTask` in each row
    is_done: Array  # bool, for each task
    scratch: Array  # int32 (workers, SCRATCH_SIZE)
    # int64 (buffers, 2): each query's inner key and count so far. Empty unless it counts by keys.
    tallies: Array


@inline
def _seed_thresholds(
    context: Any, tile: Tile, row_panel: Array, panels: Array, buffer: int, rank: int, state: Array
) -> None:
    """Set a row panel's first thresholds from a few panels, before any pair is a candidate.

    Each lane keeps the best sum that it has had, which takes no branches. Different lanes hold
    different prototypes, so `rank` prototypes are at least as good as the `rank`-th best lane.
    """
    best_sums, best_keys = state[tiles.STATE_SIZE :], state[tiles.STATE_SIZE + tiles.SUMS_SIZE :]
    best_keys = best_keys[: KEY_BLOCK if rank <= KEY_BLOCK else MOST_SEEDING_RANK]
    for panel in range(len(panels)):
        tiles.sweep(tile, row_panel, panels, panel, panel + 1, True, state)
        tiles.keep_best_sums(tile, state, panel == 0, best_sums)
    for row in range(tile.rows):
        if contents_of(context)[2].thresholds[buffer + row] == ACCEPT_ALL:
            fill_keys(best_keys, ACCEPT_ALL)
            for lane in range(tile.lanes):
                insert_key(best_keys, tiles.key_at(tile, best_sums, row, lane))
            candidates.trust_key(context, buffer + row, as_int64(best_keys[rank - 1]))


@inline
def _is_in_ring(work: ScanWork, position: int, first: int, stop: int, ring: int) -> bool:
    """Ring 0 is the panels around a query's start panel, 1 is those beside them, 2 the rest."""
    if not len(work.start_panels):
        return True
    start_panel = work.start_panels[min(position, len(work.start_panels) - 1)]
    gap = max(first - start_panel, start_panel + 1 - stop)
    return ring == (gap > 0) + (gap > work.cached_panels)


@inline
def _count_inside(
    context: Any, tile: Tile, state: Array, row: int, panel: int, buffer: int, tally: Array
) -> int:
    """Count a query's pairs in the last tile that are below its inner key. Return their lanes."""
    lanes = tiles.lanes_below(tile, state, row, tally[_INNER_KEY])
    first = panel * tile.lanes
    tally[_COUNT] += counting.count_allowed_lanes(context, buffer, first, tile.lanes, lanes)
    return lanes


@Kernel
def scan(
    task: int,
    worker: int,
    job: KernelJob,
    pruning: candidates.Pruning,
    buffers: candidates.CandidateBuffers,
    work: ScanWork,
) -> None:
    if not candidates.has_time_for_task(pruning, buffers, worker):
        return
    work.is_done[task] = True
    own = work.tasks[task]
    first_row_panel, stop_row_panel, first_panel, stop_panel, start_panel, part, flag = own
    context = address_of((job, pruning, candidates.for_worker(buffers, worker)))
    tile = work.tile
    row_panels = work.row_panels
    panels = work.panels
    order = work.query_order
    thresholds = buffers.thresholds
    state = work.scratch[worker]
    symmetric = flag != 0
    tallies = work.tallies
    is_counting = has_add_count(job.collector) and len(tallies) > 0

    # The worker's buffers go first to the row panels' queries and then, if symmetric, to the
    # panels'. Adding one of these offsets to a position gives its buffer.
    first_buffer = worker * (len(thresholds) // len(work.scratch))
    panel_buffers = first_buffer + (stop_row_panel - first_row_panel) * tile.rows
    stop_buffer = panel_buffers + symmetric * (stop_panel - first_panel) * tile.lanes
    row_panel_offset = first_buffer - first_row_panel * tile.rows
    panel_offset = panel_buffers - first_panel * tile.lanes
    for buffer in range(first_buffer, stop_buffer):
        position = buffer - (row_panel_offset if buffer < panel_buffers else panel_offset)
        candidates.open_buffer(
            context, buffer, part, as_int64(order[min(position, len(order) - 1)])
        )
        if position >= len(order):  # Padding.
            thresholds[buffer] = REJECT_ALL
        if is_counting:
            tallies[buffer, _INNER_KEY] = counting.inner_key(context, buffer)
            tallies[buffer, _COUNT] = 0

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
            top_buffer = row_panel * tile.rows + row_panel_offset
            panel = first - 1
            wanted = 0
            for row in range(tile.rows):
                is_due = _is_in_ring(work, row_panel * tile.rows + row, first, stop, ring)
                threshold = thresholds[top_buffer + row] if is_due else REJECT_ALL
                wanted |= (symmetric or threshold != REJECT_ALL) << row
                tiles.set_threshold(tile, state, row, threshold)
            while wanted:
                panel = tiles.sweep(
                    tile, row_panels[row_panel], panels, panel + 1, stop, symmetric, state
                )
                if panel == stop:
                    break
                panel_buffer = panel * tile.lanes + panel_offset if symmetric else len(thresholds)
                rows = tiles.mark_passing(tile, thresholds[panel_buffer:], state) & wanted
                while rows:
                    row, rows = tiles.lowest_bit(rows), rows & (rows - 1)
                    buffer = top_buffer + row
                    lanes = tiles.passing_lanes(state, row)
                    if is_counting:
                        tally = tallies[buffer]
                        lanes &= ~_count_inside(context, tile, state, row, panel, buffer, tally)
                        if not lanes:
                            continue
                    while lanes:
                        lane, lanes = tiles.lowest_bit(lanes), lanes & (lanes - 1)
                        key = tiles.key_at(tile, state, row, lane)
                        candidates.offer(context, buffer, key, panel * tile.lanes + lane)
                        if symmetric:
                            candidates.offer(
                                context, panel_buffer + lane, key, row_panel * tile.rows + row
                            )
                            candidates.update_threshold(context, panel_buffer + lane)
                    candidates.update_threshold(context, buffer)
                    tiles.set_threshold(tile, state, row, thresholds[buffer])

    close_unit(tile.rows > TILE_ROWS)
    for buffer in range(first_buffer, stop_buffer):
        if thresholds[buffer] != REJECT_ALL:
            candidates.close_buffer(context, buffer)
            if is_counting:
                counting.report(context, buffer, tallies[buffer, _COUNT])
