"""A metric as engines see it: a change of the rows, then a norm of their differences."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from fastproto._engines.matrix import LinearMap, paired_distances
from fastproto._engines.table import in_range, row_tasks
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._kernels.exact import ABSOLUTE, COSINE, LARGEST, PLAIN, POWER, SQUARED, SQUARES, Norm
from fastproto._kernels.rows import Rows, as_rows, copy_row


@Kernel
def _unit_rows(task: int, worker: int, rows: Rows, step: int, zero_column: int, out: Array) -> None:
    for index in range(task * step, min((task + 1) * step, len(out))):
        row = out[index]
        copy_row(rows, index, row)
        largest = total = 0.0
        for column in range(rows.width):
            largest = max(largest, abs(row[column]))
        if largest == 0.0:
            row[zero_column] = 1.0
            continue
        for column in range(rows.width):
            row[column] /= largest
        for column in range(rows.width):
            total += row[column] * row[column]
        factor = 1.0 / math.sqrt(total)
        for column in range(rows.width):
            row[column] *= factor


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """Holds numbers and plain arrays only, so its fields are what a saved model keeps."""

    width: int
    p: float = 2.0
    report: int = PLAIN
    scale: Array | None = None  # Multiplies each difference.
    matrix: Array | None = None  # Maps each row, about `centre`.
    centre: Array | None = None

    @property
    def changes_rows(self) -> bool:
        return self.matrix is not None or self.report == COSINE

    @property
    def is_euclidean(self) -> bool:
        """Whether it orders pairs as the plain Euclidean distance does."""
        return self.p == 2 and not self.changes_rows and not self.norm.weighted

    @functools.cached_property
    def norm(self) -> Norm:
        kind = {2.0: SQUARES, 1.0: ABSOLUTE, math.inf: LARGEST}.get(self.p, POWER)
        width = self.width if self.matrix is None else len(self.matrix)
        width += 2 * (self.report == COSINE)
        scale = np.ones(width) if self.scale is None else np.array(self.scale, np.float64)
        return Norm(kind, float(self.p), self.report, scale, bool((scale != 1).any()))

    @functools.cached_property
    def _map(self) -> LinearMap | None:
        if self.matrix is None or self.centre is None:
            return None
        return LinearMap(self.matrix, self.centre)

    def fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def prepare(self, block: Array, workers: int, *, queries: bool) -> Array:
        """The rows whose differences `norm` measures."""
        if self._map is not None:
            mapped = self._map(block, workers)
            if not in_range(mapped, workers):
                raise ValueError("The metric's matrix takes these rows out of float64's range.")
            return mapped
        if self.report != COSINE:
            return block
        # Zero prototypes and zero queries get an axis each, at right angles to everything else.
        out, (tasks, step) = np.zeros((len(block), self.width + 2)), row_tasks(block, workers)
        _unit_rows(tasks, workers, as_rows(block), step, self.width + queries, out)
        return out

    def paired(self, queries: Array, prototypes: Array, workers: int) -> Array:
        """Each query's distances to its own equal share of the prototypes."""
        xs = self.prepare(queries, workers, queries=True)
        zs = self.prepare(prototypes, workers, queries=False)
        return paired_distances(self.norm, xs, zs, workers)

    def lengths(self, differences: Array, workers: int) -> Array:
        """The distances that these differences stand for. Not for cosine."""
        about_zero = self
        if self.matrix is not None:
            about_zero = dataclasses.replace(self, centre=np.zeros(self.width))
        return about_zero.paired(np.zeros((1, self.width)), differences, workers)

    @property
    def degree(self) -> int:
        """Scaling a difference by s scales its distance by s ** degree."""
        return 2 if self.report == SQUARED else 1
