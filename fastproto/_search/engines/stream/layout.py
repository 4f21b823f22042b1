"""How a streamed search is cut into tasks, ranges and blocks."""

import itertools
from typing import NamedTuple

import numpy as np

from fastproto._jit import TUNING, Array
from fastproto._jit.compiling import ArrayField, as_int64, inline, words_as
from fastproto._jit.memory import CACHE_LINE
from fastproto._jit.run import ceil_div, even_step, round_up
from fastproto._jit.target import LANES, PANEL, TILE_ROWS
from fastproto._search.collectors.collector import SPARE_PLACES, Batch
from fastproto._search.engines.stream.coding import ROWS_AT_ONCE
from fastproto._search.engines.stream.key_rows import CHUNK, MINIMA_PER_RANK
from fastproto._search.problem import Problem

_LINE_WORDS = CACHE_LINE // 4
_EXACTNESS_WORDS = 4
_FIRST_LEVEL_SHARE = 8  # A first-level cache holds about `panel_bytes` over this.
FEW_QUERIES = 48  # So few use each panel only while it is still in the first-level cache.
_RANGE_ROWS_PER_NEIGHBOR = 16
_CACHES_PER_LANE = 3  # In units of `panel_bytes`.
# A tile of inner products. Its sums and its operands fill 16 vector registers.
PRODUCT_QUERIES, PRODUCT_ROWS, PRODUCT_LANES = 3, 4, max(8, LANES)


class Layout(NamedTuple):
    task_queries: int
    shares: int  # of the prototypes. Each task has one share, and one block of queries.
    range_rows: int
    batch_size: int
    rank: int  # So many best keys must include every wanted pair. 0 if no number is enough.
    packed_rows: int = 0  # The prototypes whose codes are held at a time,
    block_queries: int = 0  # and the queries.
    key_stride: int = 0
    tries_integers: int = 0
    # True if hidden rows must be taken out before keys are ranked. None compiles no code for that.
    filters_first: bool | None = None
    width: int = 0  # of the prepared rows
    # Where each array starts in a worker's scratch, in 32-bit words. The centre comes first.
    scores_at: int = 0
    ids_at: int = 0
    marks_at: int = 0
    minima_at: int = 0
    row_panels_at: int = 0
    panels_at: int = 0
    key_rows_at: int = 0
    scratch_words: int = 0

    def n_tasks(self, n_queries: int) -> int:
        return ceil_div(n_queries, self.task_queries) * self.shares


class Space(NamedTuple):
    """One worker's scratch."""

    centre: ArrayField  # Inner products have none, and keep the lengths of a block's queries here.
    batch: Batch
    marks: ArrayField
    # The first row of the last keys that were tested for being exact, and the answer.
    exactness: ArrayField
    minima: ArrayField
    row_panels: ArrayField
    panels: ArrayField
    key_rows: ArrayField


@inline
def space_in(scratch: Array, worker: int, layout: Layout) -> Space:
    misalignment = as_int64(scratch.ctypes.data) // 4 % _LINE_WORDS
    start = worker * layout.scratch_words + _LINE_WORDS - misalignment
    own = words_as(scratch, start, start + layout.scratch_words - _LINE_WORDS, np.int32)
    scores = words_as(own, layout.scores_at, layout.ids_at, np.float64)
    return Space(
        words_as(own, 0, layout.scores_at, np.float64),
        Batch(scores, words_as(own, layout.ids_at, layout.marks_at, np.int64)),
        words_as(own, layout.marks_at, layout.minima_at - _EXACTNESS_WORDS, np.int64),
        words_as(own, layout.minima_at - _EXACTNESS_WORDS, layout.minima_at, np.int64),
        words_as(own, layout.minima_at, layout.row_panels_at, np.int32),
        words_as(own, layout.row_panels_at, layout.panels_at, np.int32),
        words_as(own, layout.panels_at, layout.key_rows_at, np.int32),
        words_as(own, layout.key_rows_at, len(own), np.int32),
    )


def range_rows_for(n_rows: int, n_queries: int, k: int, packed_rows: int) -> int:
    """Long ranges spare verifications, and short ones keep their key rows in cache."""
    cached_keys = TUNING.panel_bytes // 4
    wanted = max(min(packed_rows, cached_keys // 8), cached_keys // min(n_queries, 32))
    return even_step(n_rows, max(wanted, _RANGE_ROWS_PER_NEIGHBOR * k))


def packed_rows_for(n_queries: int, width: int, panel: int = PANEL) -> int:
    is_few = n_queries <= FEW_QUERIES
    n_bytes = TUNING.panel_bytes // _FIRST_LEVEL_SHARE if is_few else 2 * TUNING.panel_bytes
    return round_up(n_bytes // (4 + 4 * width) + 1, panel)


def range_rows_per_lane(n_rows: int, width: int, panel: int = PANEL) -> int:
    """The rows in a range whose codes and whose key matrix stay in cache."""
    return even_step(n_rows, _CACHES_PER_LANE * TUNING.panel_bytes // (4 * (width + panel)))


def _shares(problem: Problem, workers: int) -> int:
    """Threads that divide the queries each encode every prototype, so a few are not divided."""
    n_rows, n_queries = problem.n_prototypes, problem.n_queries
    if not problem.allows_parts or n_queries >= min(2 * FEW_QUERIES * workers, n_rows / 4):
        return 1
    by_memory = TUNING.buffer_bytes // (16 * problem.k * n_queries)
    return max(1, min(workers, n_rows // (_RANGE_ROWS_PER_NEIGHBOR * problem.k), by_memory))


def _workers(problem: Problem, seconds: float) -> int:
    return max(1, min(problem.workers, int(seconds / TUNING.task_seconds)))


def _task_queries(n_queries: int, n_blocks: int, multiple: int) -> int:
    if n_blocks > 1:  # A few tasks for each thread even out their speeds.
        n_blocks *= max(1, min(8, n_queries // (n_blocks * 2 * TUNING.block_rows)))
    return min(n_queries, round_up(ceil_div(n_queries, n_blocks), multiple))


def _with_scratch(
    problem: Problem, layout: Layout, workers: int, *sizes: int
) -> tuple[Layout, int]:
    """The layout with its scratch, and the threads. `sizes` are those from the minima's on."""
    batch = layout.batch_size + CHUNK + SPARE_PLACES
    # With room for gains, and for padding.
    centre = max(4 * (problem.width + ROWS_AT_ONCE), 2 * layout.block_queries)
    marks = 2 * (layout.range_rows // TILE_ROWS + layout.range_rows // CHUNK + 4) + _EXACTNESS_WORDS
    words = (round_up(size, _LINE_WORDS) for size in (centre, 2 * batch, 4 * batch, marks, *sizes))
    *starts, end = itertools.accumulate(words)
    layout = layout._replace(width=problem.metric.prepared_width)
    layout = Layout._make([*layout[: -len(starts) - 1], *starts, end + _LINE_WORDS])
    by_memory = max(1, TUNING.buffer_bytes // layout.scratch_words)
    return layout, min(workers, layout.n_tasks(problem.n_queries), by_memory)


def lay_out(
    problem: Problem, rank: int, seconds: float, tries_integers: bool, in_tiles: bool
) -> tuple[Layout, int]:
    """The layout and the number of threads, for a search that takes one thread so long."""
    workers = _workers(problem, seconds)
    width = problem.width
    shares = _shares(problem, workers)
    task_queries = _task_queries(problem.n_queries, ceil_div(workers, shares), TILE_ROWS)

    packed_rows = packed_rows_for(task_queries, width)
    n_rows = ceil_div(problem.n_prototypes, shares)
    range_rows = range_rows_for(n_rows, task_queries, problem.k, packed_rows)
    packed_rows = min(packed_rows, round_up(range_rows, PANEL))
    stride = round_up(round_up(range_rows, PANEL) + CHUNK, _LINE_WORDS)
    # A range that is not packed whole is encoded again for each block, so its blocks are large.
    block_bytes = TUNING.panel_bytes // _FIRST_LEVEL_SHARE
    block_bytes = block_bytes if packed_rows >= range_rows else 6 * TUNING.panel_bytes
    most_row_panels = block_bytes // (4 * TILE_ROWS * (stride + width)) + 1
    n_row_panels = even_step(ceil_div(task_queries, TILE_ROWS), most_row_panels)

    layout = Layout(
        task_queries=task_queries,
        shares=shares,
        range_rows=range_rows,
        batch_size=2 * problem.k,
        rank=rank,
        packed_rows=packed_rows,
        block_queries=n_row_panels * TILE_ROWS,
        key_stride=stride,
        tries_integers=int(tries_integers),
    )
    minima = min(MINIMA_PER_RANK * rank, stride) + CHUNK
    if not in_tiles:
        return _with_scratch(problem, layout, workers, minima, 0, 0, stride)
    row_panels, panels = n_row_panels * (1 + width) * ROWS_AT_ONCE, packed_rows * (1 + width)
    key_rows = stride * layout.block_queries
    return _with_scratch(problem, layout, workers, minima, row_panels, panels, key_rows)


def lay_out_per_lane(
    problem: Problem, rank: int, seconds: float, tries_integers: bool
) -> tuple[Layout, int]:
    """`lay_out` for `QueryPerLane`, in which one panel of queries meets a range of rows."""
    workers = _workers(problem, seconds)
    steps = 1 + problem.width
    shares = _shares(problem, workers)
    layout = Layout(
        task_queries=_task_queries(problem.n_queries, ceil_div(workers, shares), PANEL),
        shares=shares,
        range_rows=range_rows_per_lane(ceil_div(problem.n_prototypes, shares), problem.width),
        batch_size=2 * problem.k,
        rank=rank,
        tries_integers=int(tries_integers),
    )
    n_row_panels = ceil_div(layout.range_rows, TILE_ROWS)
    # A key matrix's minima are followed by its best keys, its thresholds, its lone rows and its
    # masks.
    minima = (n_row_panels + rank + 2 + ceil_div(layout.range_rows, CHUNK)) * PANEL
    row_panels = n_row_panels * steps * ROWS_AT_ONCE
    key_rows = n_row_panels * TILE_ROWS * PANEL
    return _with_scratch(problem, layout, workers, minima, row_panels, steps * PANEL, key_rows)


def product_block(n_queries: int, width: int) -> int:
    """The queries that meet each row while it is in float32. Their codes stay in cache."""
    most = min(FEW_QUERIES, max(PRODUCT_QUERIES, 2 * TUNING.panel_bytes // (4 * width)))
    return min(n_queries, round_up(even_step(n_queries, most), PRODUCT_QUERIES))


def lay_out_products(problem: Problem, rank: int, seconds: float) -> tuple[Layout, int]:
    """`lay_out` for `InnerProducts`."""
    workers = _workers(problem, seconds)
    width = round_up(problem.width, PRODUCT_LANES)
    shares = _shares(problem, workers)
    task_queries = _task_queries(problem.n_queries, ceil_div(workers, shares), PRODUCT_QUERIES)
    block = product_block(task_queries, width)
    range_rows = range_rows_for(ceil_div(problem.n_prototypes, shares), block, problem.k, 0)
    stride = round_up(range_rows + PRODUCT_ROWS + CHUNK, _LINE_WORDS)
    layout = Layout(
        task_queries=task_queries,
        shares=shares,
        range_rows=range_rows,
        batch_size=2 * problem.k,
        rank=rank,
        block_queries=block,
        key_stride=stride,
    )
    minima = min(MINIMA_PER_RANK * rank, stride) + CHUNK
    sizes = minima, block * width, PRODUCT_ROWS * width, block * stride
    return _with_scratch(problem, layout, workers, *sizes)
