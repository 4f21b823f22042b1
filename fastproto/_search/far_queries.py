"""A Euclidean screen for queries that lie far outside the prototypes.

All of such a query's distances are nearly equal, so codes of the rows as they are could not tell
them apart. But with x and z measured from the prototypes' centre,

    |x - z|^2 = |x|^2 - 2 (x, R) . (z, -|z|^2 / 2R)

where R is the prototypes' radius. So the search is one for the greatest inner product, in which the
query's length no longer matters. Both sides are then embedded on a sphere, much as
`_metrics/inner_product.py` does it. docs/proofs.md has the margin.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows, cell
from fastproto._data.table import split_rows
from fastproto._dense.norms import Norm, ranges_and_radius
from fastproto._jit import Array, Run, cached_property
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._metrics.metric import EmbeddedQueries, Metric, NormScreen, QueryEmbedder
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.boxes import Box, has_floors
from fastproto._search.shards import Shards

FEWEST_QUERIES = 32  # Fewer would not repay a second set of codes.
# A query is far if its gap from a sample's box is between these multiples of the longest side.
# Beyond the second, even float64 hardly tells its distances apart.
_LEAST_SIDES, _MOST_SIDES = 1.5, 1e8
_SAFE_SIZES = 1e-100, 1e100  # Within these, no square or product here leaves float64's range.
_SPHERE = math.sqrt(1.25) * (1 + 2.0**-20)  # The sphere's radius over R. It holds (z, -|z|^2 / 2R).
_ADDED_COLUMNS = 2


def serves(metric: Metric, box: Box) -> bool:
    is_safe = _SAFE_SIZES[0] < box.longest_side < _SAFE_SIZES[1]
    return isinstance(metric, Minkowski) and has_floors(metric) and metric.p == 2 and is_safe


def are_far(box: Box, queries: Array, workers: int) -> Array:
    gaps = box.gaps(queries, workers)
    return (gaps > _LEAST_SIDES * box.longest_side) & (gaps < _MOST_SIDES * box.longest_side)


class _Lifting(NamedTuple):
    centre: Array
    scale: Array
    radius: float
    is_query: bool


@Kernel
def _lift_rows(
    task: int, worker: int, how: _Lifting, rows: Rows, step: int, squares: Array, out: Array
) -> None:
    width = rows.width
    radius = how.radius
    for row in task_rows(task, step, len(out)):
        square = 0.0
        for column in range(width):
            square += ((cell(rows, row, column) - how.centre[column]) * how.scale[column]) ** 2
        squares[row] = square
        if how.is_query:
            factor = 1.0 / math.sqrt(square + radius * radius)
            out[row, width] = radius * factor
            out[row, width + 1] = 0.0
        else:
            factor = 1.0 / (_SPHERE * radius)
            lifted = -0.5 * square / radius * factor
            out[row, width] = lifted
            out[row, width + 1] = math.sqrt(1.0 - square * factor * factor - lifted * lifted)
        for column in range(width):
            offset = (cell(rows, row, column) - how.centre[column]) * how.scale[column]
            out[row, column] = offset * factor


@dataclasses.dataclass(frozen=True, eq=False)
class FarQueryMetric(Metric):
    """The distances of a Euclidean metric, with this screen. All the prototypes are in the ball."""

    euclidean: Minkowski
    centre: Array
    radius: float

    @classmethod
    def of(cls, shards: Shards, box: Box, run: Run) -> FarQueryMetric | None:
        """None if some prototype is too far out of a sample's box."""
        metric = shards.metric
        assert isinstance(metric, Minkowski)
        centre = box.low / 2 + box.high / 2
        blocks = (block for _, block in shards.blocks(range(len(shards)), run))
        radius = max(ranges_and_radius(b, metric.norm, centre, run.workers)[2] for b in blocks)
        return cls(metric.width, metric, centre, radius) if radius < _SAFE_SIZES[1] else None

    @property
    def exact(self) -> Norm:
        return self.euclidean.exact

    @property
    def seconds_per_distance(self) -> float:
        return self.euclidean.seconds_per_distance

    def prepares_both_sides_alike(self, table: object, run: Run) -> bool:
        return False

    @cached_property
    def screen(self) -> NormScreen:
        width = self.width + _ADDED_COLUMNS
        return NormScreen(Minkowski(width).norm, self._embed, embedded_bytes=4 * width + 24)

    def _lifted(self, block: Array, is_query: bool, workers: int) -> tuple[Array, Array]:
        """Unit vectors, and each row's |x|^2."""
        out = np.empty((len(block), self.width + _ADDED_COLUMNS), np.float32)
        squares = np.empty(len(block))
        how = _Lifting(self.centre, self.exact.scale, self.radius, is_query)
        n_tasks, step = split_rows(block, workers, passes=8)
        _lift_rows(n_tasks, workers, how, as_rows(block), step, squares, out)
        return out, squares

    def _embed(self, prototypes: Array, workers: int) -> tuple[Array, QueryEmbedder]:
        return self._lifted(prototypes, False, workers)[0], self._embed_queries

    def _embed_queries(self, queries: Array, workers: int) -> EmbeddedQueries:
        rows, squares = self._lifted(queries, True, workers)
        lengths = np.sqrt(squares + self.radius**2)
        # The squared distance between embedded rows is gain * |x - z|^2 + 2 - gain * |x|^2.
        gains = 1 / (_SPHERE * self.radius * lengths)
        margin = 2.0**-22 + math.sqrt((self.width + 16) * 2.0**-48 * lengths.max() / self.radius)
        return EmbeddedQueries(rows, None, margin, np.column_stack([gains, 2 - squares * gains]))
