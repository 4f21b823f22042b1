"""How a streamed search is cut into tasks, runs and blocks."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.memory import CACHE_LINE, Array
from fastproto._jit.records import words_as
from fastproto._jit.run import ceil_div, even_step, round_up
from fastproto._jit.target import PANEL, TILE_ROWS
from fastproto._jit.tuning import TUNING
from fastproto._search.collectors.collector import SPARE_PLACES, Batch
from fastproto._search.engines.engine import Problem
from fastproto._search.engines.stream.coding import ROWS_AT_ONCE
from fastproto._search.engines.stream.strips import CHUNK, MINIMA_PER_RANK

_LINE_WORDS = CACHE_LINE // 4
_FIRST_LEVEL_SHARE = 8  # A first-level cache holds about `panel_bytes` over this.
FEW_QUERIES = 48  # So few use each panel only while it is still in the first-level cache.
_RUN_ROWS_PER_NEIGHBOR = 16


class Layout(NamedTuple):
    task_queries: int
    shares: int  # of the prototypes. Each task has one share, and one lot of queries.
    run_rows: int
    packed_rows: int  # The prototypes whose codes are held at a time,
    block_queries: int  # and the queries.
    strip_stride: int
    batch_size: int
    rank: int  # So many best keys must include every wanted pair. 0 if no number is enough.
    tries_integers: int
    # Where each array starts in a worker's scratch, in 32-bit words. The centre comes first.
    scores_at: int
    ids_at: int
    marks_at: int
    minima_at: int
    groups_at: int
    panels_at: int
    strips_at: int
    scratch_words: int

    def n_tasks(self, n_queries: int) -> int:
        return ceil_div(n_queries, self.task_queries) * self.shares


class Space(NamedTuple):
    """One worker's scratch."""

    centre: Any
    batch: Batch
    marks: Any
    verdict: Any  # The first row of the last keys that were tested for being exact, and the answer.
    minima: Any
    groups: Any
    panels: Any
    strips: Any


@inline
def space_in(scratch: Array, worker: int, layout: Layout) -> Space:
    misalignment = as_int64(scratch.ctypes.data) // 4 % _LINE_WORDS
    start = worker * layout.scratch_words + _LINE_WORDS - misalignment
    own = words_as(scratch, start, start + layout.scratch_words - _LINE_WORDS, np.int32)
    scores = words_as(own, layout.scores_at, layout.ids_at, np.float64)
    return Space(
        words_as(own, 0, layout.scores_at, np.float64),
        Batch(scores, words_as(own, layout.ids_at, layout.marks_at, np.int64)),
        words_as(own, layout.marks_at, layout.minima_at - 4, np.int64),
        words_as(own, layout.minima_at - 4, layout.minima_at, np.int64),
        words_as(own, layout.minima_at, layout.groups_at, np.int32),
        words_as(own, layout.groups_at, layout.panels_at, np.int32),
        words_as(own, layout.panels_at, layout.strips_at, np.int32),
        words_as(own, layout.strips_at, len(own), np.int32),
    )


def run_rows_for(n_rows: int, n_queries: int, k: int, packed_rows: int) -> int:
    """Long runs spare verifications, and short ones keep their strips in cache."""
    strip_keys = TUNING.panel_bytes // 4
    wanted = max(min(packed_rows, strip_keys // 8), strip_keys // min(n_queries, 32))
    return even_step(n_rows, max(wanted, _RUN_ROWS_PER_NEIGHBOR * k))


def packed_rows_for(n_queries: int, width: int) -> int:
    is_few = n_queries <= FEW_QUERIES
    n_bytes = TUNING.panel_bytes // _FIRST_LEVEL_SHARE if is_few else 2 * TUNING.panel_bytes
    return round_up(n_bytes // (4 + 4 * width) + 1, PANEL)


def _shares(problem: Problem, workers: int) -> int:
    """Threads that divide the queries each encode every prototype, so a few are not divided."""
    n_rows, n_queries = problem.n_prototypes, problem.n_queries
    if n_queries >= min(2 * FEW_QUERIES * workers, n_rows / 4):
        return 1
    by_memory = TUNING.slot_bytes // (16 * problem.k * n_queries)
    return max(1, min(workers, n_rows // (_RUN_ROWS_PER_NEIGHBOR * problem.k), by_memory))


def lay_out(
    problem: Problem, rank: int, seconds: float, tries_integers: bool, in_tiles: bool
) -> tuple[Layout, int]:
    """The layout and the number of threads, for a search that takes one thread so long."""
    workers = max(1, min(problem.workers, int(seconds / TUNING.task_seconds)))
    shares, n_queries, width = _shares(problem, workers), problem.n_queries, problem.width
    lots = ceil_div(workers, shares)
    if lots > 1:  # A few tasks for each thread even out their speeds.
        lots *= max(1, min(8, n_queries // (lots * 2 * TUNING.block_rows)))
    task_queries = min(n_queries, round_up(ceil_div(n_queries, lots), TILE_ROWS))

    packed_rows = packed_rows_for(task_queries, width)
    run_rows = run_rows_for(
        ceil_div(problem.n_prototypes, shares), task_queries, problem.k, packed_rows
    )
    packed_rows = min(packed_rows, round_up(run_rows, PANEL))
    stride = round_up(round_up(run_rows, PANEL) + CHUNK, _LINE_WORDS)
    # A run that is not packed whole is encoded again for each block, so its blocks are large.
    block_bytes = TUNING.panel_bytes // _FIRST_LEVEL_SHARE
    block_bytes = block_bytes if packed_rows >= run_rows else 6 * TUNING.panel_bytes
    most_groups = block_bytes // (4 * TILE_ROWS * (stride + width)) + 1
    n_groups = even_step(ceil_div(task_queries, TILE_ROWS), most_groups)

    batch_size = 2 * problem.k
    sizes = (
        4 * (width + ROWS_AT_ONCE),  # With room for gains, and for padding.
        2 * (batch_size + CHUNK + SPARE_PLACES),
        4 * (batch_size + CHUNK + SPARE_PLACES),
        2 * (stride // CHUNK + 1) + 4,
        min(MINIMA_PER_RANK * rank, stride) + CHUNK,
        in_tiles * n_groups * (1 + width) * ROWS_AT_ONCE,
        in_tiles * packed_rows * (1 + width),
        stride * (n_groups * TILE_ROWS if in_tiles else 1) + _LINE_WORDS,
    )
    ends = [0]
    for size in sizes:
        ends.append(ends[-1] + round_up(size, _LINE_WORDS))
    blocking = run_rows, packed_rows, n_groups * TILE_ROWS, stride, batch_size
    layout = Layout(task_queries, shares, *blocking, rank, int(tries_integers), *ends[1:])
    by_memory = max(1, 4 * TUNING.slot_bytes // (4 * layout.scratch_words))
    return layout, min(workers, layout.n_tasks(n_queries), by_memory)
