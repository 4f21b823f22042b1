"""One task of a search of clusters: a block of queries, which are in order of their homes.

Each query first scans its home, which gives it a threshold. It then joins the list of *visitors* of
every cluster whose floor, as planes.py defines it, is at most that threshold. Last, each cluster in
turn gathers its visitors into row panels, so that the tiles run full however the queries differ.

A visitor is an int32. Its low bits are the query's *slot* in the block, and the rest are the high
bits of its float32 floor. So visitors compare with a threshold's float32 bits as their floors do.
"""

from typing import Any, NamedTuple

import numpy as np

from fastproto._jit import Array
from fastproto._jit.compiling import ArrayField, address_of, as_int64, contents_of, inline, serial
from fastproto._jit.ir import F32, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.parallel import Kernel
from fastproto._jit.target import LANES, PANEL, TILE_ROWS
from fastproto._search.engines import candidates
from fastproto._search.engines.clusters.centres import KeySpace, put_in_row_panel, take_keys
from fastproto._search.engines.clusters.planes import Clusters, emit_floors
from fastproto._search.job import KernelJob
from fastproto._search.quantize import tiles
from fastproto._search.quantize.bounds import ACCEPT_ALL, REJECT_ALL
from fastproto._search.quantize.tiles import Tile
from fastproto._search.selection import select

MOST_SLOTS = 512
_SLOT = MOST_SLOTS - 1
_CLUSTER = 0xFFFFFFFF  # An entry of `schedule` is `nearest visitor's key << 32 | cluster`.
# A worker's `states` holds the tile's state, and then the buffer of each row of the row panel.
STATE_SIZE = tiles.STATE_SIZE + TILE_ROWS


class VisitorLists(NamedTuple):
    """Scratch, for each worker."""

    visitors: ArrayField  # int32 (workers, C, slots)
    counts: ArrayField  # int32 (workers, C)
    nearest_keys: ArrayField  # int32 (workers, C): the least key between a centre and a visitor
    schedule: ArrayField  # int64 (workers, C): the clusters, in the order of their visits


class ClusterWork(NamedTuple):
    tile: Tile
    clusters: Clusters
    panels: Array  # the prototypes, by cluster. A panel may hold rows of several.
    codes: Array  # the queries', in their own order
    homes: Array  # int32, likewise
    query_order: Array
    step: int  # the queries in a block
    parts: int  # Each part takes its share of every cluster.
    rows_per_candidate: int  # The rows that can be scanned in one candidate's time.
    tasks: Array  # int64: `block * parts + part` for each of this launch's tasks
    is_done: Array  # bool, for each of them
    space: KeySpace
    lists: VisitorLists
    states: Array  # int32 (workers, STATE_SIZE)


class _Block(NamedTuple):
    queries: Array  # by slot
    first_buffer: int  # that of slot 0
    part: int
    worker: int


@emitted()
def _join_lists(
    e: Emitter,
    clusters: Clusters,
    lists: VisitorLists,
    worker: Value,
    keys: Pointer,
    home: Value,
    slot: Value,
    threshold: Value,
) -> None:
    """Make a query a visitor of each cluster whose floor is at most its threshold."""
    visitors, counts, nearest_keys, _ = (field.row(worker) for field in lists)
    floors = e.stack_words(LANES).view(I32)
    for first in e.loop(0, keys.shape[0], LANES):
        vector = emit_floors(clusters, keys, home, first)
        floors.store(0, vector.view(I32))
        lanes = Variable((vector <= threshold.to(F32)).bitmask())
        with e.repeat(lambda lanes=lanes: lanes.value > 0):  # type: ignore[misc]
            lane = tiles.lowest_set_bit(e, lanes.value)
            lanes.value = lanes.value & (lanes.value - 1)
            cluster = first + lane
            count = counts.load(cluster)
            visitors.row(cluster).store(count.to(I64), floors.load(lane) & ~_SLOT | slot.to(I32))
            # The home has been scanned already, so its entry is written but not counted.
            counts.store(cluster, count + (~cluster.equals(home)).bitmask().to(I32))
            nearest_keys.store(cluster, keys.load(cluster).min(nearest_keys.load(cluster)))


@inline
def _scan_row_panel(
    context: Any, work: ClusterWork, worker: int, height: int, first: int, stop: int
) -> None:
    """The first `height` queries of the worker's row panel, against these positions."""
    thresholds = contents_of(context)[2].thresholds
    tile = work.tile
    state = work.states[worker]
    buffers = state[tiles.STATE_SIZE :]
    for row in range(TILE_ROWS):
        tiles.set_threshold(
            tile, state, row, thresholds[buffers[row]] if row < height else REJECT_ALL
        )
    panel = first // PANEL - 1
    stop_panel = (stop + PANEL - 1) // PANEL
    while True:
        panel = tiles.sweep(
            tile, work.space.row_panels[worker], work.panels, panel + 1, stop_panel, False, state
        )
        if panel == stop_panel:
            break
        own_lanes = (1 << min(PANEL, stop - panel * PANEL)) - (1 << max(0, first - panel * PANEL))
        rows = tiles.mark_passing(tile, thresholds[:0], state) & ((1 << height) - 1)
        while rows:
            row, rows = tiles.lowest_bit(rows), rows & (rows - 1)
            buffer = as_int64(buffers[row])
            lanes = tiles.passing_lanes(state, row) & own_lanes
            while lanes:
                lane, lanes = tiles.lowest_bit(lanes), lanes & (lanes - 1)
                key = tiles.key_at(tile, state, row, lane)
                candidates.offer(context, buffer, key, panel * PANEL + lane)
            candidates.update_threshold(context, buffer)
            tiles.set_threshold(tile, state, row, thresholds[buffer])
    for row in range(height):
        charge = 1 + (stop - first) // work.rows_per_candidate
        candidates.charge_budget(context, as_int64(buffers[row]), charge)


@serial
def _visit(context: Any, task_context: Any, cluster: int) -> None:
    """Scan a cluster for those of its visitors that still need it, and empty its list."""
    thresholds = contents_of(context)[2].thresholds
    work, block = contents_of(task_context)
    worker = block.worker
    start = work.clusters.starts[cluster]
    size = work.clusters.starts[cluster + 1] - start
    first = start + size * block.part // work.parts
    stop = start + size * (block.part + 1) // work.parts
    count = work.lists.counts[worker, cluster] if first < stop else 0
    work.lists.counts[worker, cluster] = 0
    height = 0
    for place in range(count):
        visitor = work.lists.visitors[worker, cluster, place]
        slot = visitor & _SLOT
        buffer = block.first_buffer + slot
        if visitor - slot <= np.float32(thresholds[buffer]).view(np.int32):
            put_in_row_panel(work.codes[block.queries[slot]], work.space.row_panels[worker], height)
            work.states[worker, tiles.STATE_SIZE + height] = buffer
            height += 1
        if height == TILE_ROWS or (height and place == count - 1):
            _scan_row_panel(context, work, worker, height, first, stop)
            height = 0


@inline
def _visit_homes(context: Any, task_context: Any) -> None:
    work, block = contents_of(task_context)
    counts = work.lists.counts[block.worker]
    queries = block.queries
    for slot in range(len(queries)):
        home = as_int64(work.homes[queries[slot]])
        work.lists.visitors[block.worker, home, counts[home]] = slot
        counts[home] += 1
        if slot + 1 == len(queries) or work.homes[queries[slot + 1]] != home:
            _visit(context, task_context, home)


@inline
def _list_visitors(work: ClusterWork, block: _Block, thresholds: Array) -> None:
    worker = block.worker
    row_panel = work.space.row_panels[worker]
    keys = work.space.keys[worker]
    for top in range(0, len(block.queries), TILE_ROWS):
        queries = block.queries[top : top + TILE_ROWS]
        for row in range(len(queries)):
            put_in_row_panel(work.codes[queries[row]], row_panel, row)
        take_keys(row_panel, work.clusters.centres, keys)
        for row in range(len(queries)):
            home = as_int64(work.homes[queries[row]])
            threshold = thresholds[block.first_buffer + top + row]
            _join_lists(work.clusters, work.lists, worker, keys[row], home, top + row, threshold)


@inline
def _schedule_visits(lists: VisitorLists, worker: int) -> int:
    """Count the clusters that have visitors, and list them roughly nearest first."""
    schedule = lists.schedule[worker]
    count = 0
    for cluster in range(lists.visitors.shape[1]):
        schedule[count] = as_int64(lists.nearest_keys[worker, cluster]) << 32 | cluster
        count += lists.counts[worker, cluster] > 0
        lists.nearest_keys[worker, cluster] = ACCEPT_ALL
    unordered = count
    while unordered > 1:  # A partial sort: the best half first, then the best quarter, and so on.
        select(schedule[:unordered], unordered // 2)
        unordered //= 2
    return count


@Kernel
def search_clusters(
    task: int,
    worker: int,
    job: KernelJob,
    pruning: candidates.Pruning,
    buffers: candidates.CandidateBuffers,
    work: ClusterWork,
) -> None:
    if not candidates.has_time_for_task(pruning, buffers, worker):
        return
    work.is_done[task] = True
    number, part = divmod(work.tasks[task], work.parts)
    queries = work.query_order[number * work.step : (number + 1) * work.step]
    block = _Block(queries, worker * (len(buffers.thresholds) // len(work.states)), part, worker)
    context = address_of((job, pruning, candidates.for_worker(buffers, worker)))
    task_context = address_of((work, block))

    for slot in range(len(queries)):
        candidates.open_buffer(context, block.first_buffer + slot, part, as_int64(queries[slot]))
    _visit_homes(context, task_context)
    _list_visitors(work, block, buffers.thresholds)
    for turn in range(_schedule_visits(work.lists, worker)):
        _visit(context, task_context, work.lists.schedule[worker, turn] & _CLUSTER)
    for buffer in range(block.first_buffer, block.first_buffer + len(queries)):
        if buffers.thresholds[buffer] != REJECT_ALL:
            candidates.close_buffer(context, buffer)
