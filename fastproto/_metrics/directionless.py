"""Finding the rows that have no direction, for the metrics that go by angles or products."""

import numpy as np

from fastproto._data.rows import Rows, as_rows, cell
from fastproto._data.table import split_rows
from fastproto._jit import Array
from fastproto._jit.parallel import Kernel, task_rows


@Kernel
def _flag_rows(task: int, worker: int, rows: Rows, any_value: bool, step: int, out: Array) -> None:
    for row in task_rows(task, step, len(out)):
        value = cell(rows, row, 0) if any_value else 0.0
        # An image is mostly blank at its edges, so start in the middle.
        column = rows.width // 2
        n_left = rows.width
        while n_left and cell(rows, row, column) == value:
            column = column + 1 if column + 1 < rows.width else 0
            n_left -= 1
        out[row] = n_left == 0


def constant_rows(block: Array, workers: int, *, any_value: bool = False) -> Array:
    """Whether each row is all zeros or, with `any_value`, has one value throughout."""
    out = np.empty(len(block), bool)
    n_tasks, step = split_rows(block, workers)
    _flag_rows(n_tasks, workers, as_rows(block), any_value, step, out)
    return out
