"""Rows to codes, laid out as the tiles read them."""

import math

import numpy as np

from fastproto._engines.tuning import rows_per_task
from fastproto._kernels.codes import Coding, float_code
from fastproto._kernels.rows import Rows
from fastproto._runtime.memory import Array, aligned_zeros, scratch
from fastproto._runtime.parallel import Kernel
from fastproto._runtime.run import ceil_div

SECONDS_PER_ROW, SECONDS_PER_CELL = 2e-8, 1e-9


@Kernel
def _pack(
    task: int,
    worker: int,
    coding: Coding,
    rows: Rows,
    is_query: bool,
    step: int,
    codes: Array,
    panels: Array,
    sizes: Array,
) -> None:
    words, lanes = codes[worker], panels.shape[2]
    for index in range(task * step, min((task + 1) * step, len(panels))):
        panel = panels[index]
        for lane in range(min(lanes, len(sizes) - index * lanes)):
            at = index * lanes + lane
            sizes[at] = float_code(coding, rows, at, is_query, words)
            if sizes[at] < math.inf:
                for word in range(len(panel)):
                    panel[word, lane] = words[word]


def pack(
    coding: Coding, rows: Rows, lanes: int, workers: int, *, queries: bool
) -> tuple[Array, Array]:
    """Panels of `lanes` rows each, and every row's size."""
    count, words = len(rows.raw), 1 + rows.width
    panels = aligned_zeros((ceil_div(count, lanes), words, lanes), np.int32)
    sizes = np.empty(count)
    seconds = lanes * (SECONDS_PER_ROW + rows.width * SECONDS_PER_CELL)
    step = rows_per_task(len(panels), seconds, workers)
    codes = scratch(workers, words, np.int32)
    _pack(ceil_div(len(panels), step), workers, coding, rows, queries, step, codes, panels, sizes)
    return panels, sizes
