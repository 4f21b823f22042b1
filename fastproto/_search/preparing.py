"""Rehearsing searches, so that none like them has to compile or to build."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastproto._data.sampling import spread_indices
from fastproto._data.table import compile_kernels
from fastproto._jit import parallel
from fastproto._jit.run import Run
from fastproto._search.collectors import top_k
from fastproto._search.overrides import Building, building
from fastproto._search.pinned import LARGEST_REHEARSED_BATCH

_BATCH_RATIO = 4


def compile_helpers(workers: int) -> None:
    """The small kernels that a search uses only at some sizes."""
    compile_kernels()
    top_k.compile_kernels()
    if workers > 1:
        parallel.compile_driver()


def rehearse(search: Callable[[Any], Any], examples: Any, batch_size: int, run: Run) -> None:
    """Call `search` on batches of these rows, of several sizes up to `batch_size`."""
    compile_helpers(run.workers)
    sizes = [min(batch_size, LARGEST_REHEARSED_BATCH)]
    while sizes[-1] > 1:
        sizes.append(max(1, sizes[-1] // _BATCH_RATIO))
    with building(Building.NOW):
        for step in run.steps(len(sizes)):
            rows = np.resize(spread_indices(examples.shape[0], sizes[step]), sizes[step])
            search(examples[rows])
