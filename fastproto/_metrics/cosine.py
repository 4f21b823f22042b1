"""The cosine distance, as half the squared Euclidean distance between unit rows.

A row of zeros has no direction, and is at distance 1 from every row. So prepared rows have two more
columns: zero prototypes point along the first, and zero queries along the second. Each is then at
right angles to everything that it can meet.
"""

import dataclasses
import math

import numpy as np

from fastproto._data.rows import Rows, as_rows, copy_row
from fastproto._data.table import Table, split_rows
from fastproto._dense.norms import COSINE as COSINE_REPORT
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import Run
from fastproto._metrics.metric import MetricDefinition
from fastproto._metrics.minkowski import NormMetric


@Kernel
def _unit_rows(task: int, worker: int, rows: Rows, step: int, zero_column: int, out: Array) -> None:
    for index in task_rows(task, step, len(out)):
        row = out[index]
        copy_row(rows, index, row)
        largest = total = 0.0
        for column in range(rows.width):
            largest = max(largest, abs(row[column]))
        if largest == 0.0:
            row[zero_column] = 1.0
            continue
        for column in range(rows.width):
            row[column] /= largest  # So that no square can overflow.
        for column in range(rows.width):
            total += row[column] * row[column]
        factor = 1.0 / math.sqrt(total)
        for column in range(rows.width):
            row[column] *= factor


@dataclasses.dataclass(frozen=True, eq=False)
class Cosine(NormMetric):
    report: int = COSINE_REPORT

    @property
    def prepared_width(self) -> int:
        return self.width + 2

    @property
    def copies_rows(self) -> bool:
        return True

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        out = np.zeros((len(block), self.prepared_width))
        n_tasks, step = split_rows(block, workers)
        _unit_rows(n_tasks, workers, as_rows(block), step, self.width + queries, out)
        return out

    def prepares_both_sides_alike(self, table: Table, run: Run) -> bool:
        return all(block.any(axis=1).all() for _, block in table.blocks(run.without_progress()))

    def to_means(self, queries: Array, sums: Array, counts: Array, workers: int) -> Array:
        """A sum points the same way as the mean, without the rounding of a division."""
        return self.paired(queries, sums.reshape(-1, self.width), workers)


COSINE = MetricDefinition("cosine", lambda data: Cosine(data.prototypes.width))
