"""The angle between two places on a sphere, from their (latitude, longitude) in radians.

The screens see the chord between the places, which grows with the angle. The angle itself comes
from the differences of the coordinates, so it stays accurate for places that are close together.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows, cell
from fastproto._data.table import split_rows
from fastproto._jit import Array, cached_property
from fastproto._jit.compiling import inline
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._metrics import metric
from fastproto._metrics.minkowski import Minkowski

# Longitudes may run from -180 or from 0 degrees.
_LIMITS = ("latitude", "π/2", math.pi / 2), ("longitude", "2π", 2 * math.pi)
_FLOAT32_ROUNDING = 1e-6  # A pole in float32 is a little beyond the pole.
_MARGIN = 2.0**-44
_LEAST_SAFE_SQUARE = 1e-290
_NEAR_ANTIPODE = 0.99


@inline
def _exact_difference(a: float, b: float) -> tuple[float, float]:
    """The rounded a - b, and its rounding error, by Knuth's two-sum."""
    difference = a - b
    part = difference - a
    return difference, (a - (difference - part)) - (b + part)


class Arcs(NamedTuple):
    unused: int = 0

    @inline
    def distance(self, xs: Rows, i: int, zs: Rows, j: int) -> float:
        first, second = cell(xs, i, 0), cell(zs, j, 0)
        weight = math.cos(first) * math.cos(second)
        north = math.sin(0.5 * (first - second))
        gap, lost = _exact_difference(cell(xs, i, 1), cell(zs, j, 1))
        east = math.sin(0.5 * gap)
        if abs(gap) > math.pi:  # Across the date line, what rounding lost may be most of the gap.
            east += 0.5 * lost * math.cos(0.5 * gap)
        haversine = north * north + weight * east * east
        if haversine < _LEAST_SAFE_SQUARE:
            return 2.0 * math.hypot(north, math.sqrt(max(weight, 0.0)) * east)
        if haversine < _NEAR_ANTIPODE:
            return 2.0 * math.asin(math.sqrt(haversine))
        # The arcsine loses half its digits near 1, so measure from the antipode.
        north, east = math.sin(0.5 * (first + second)), math.cos(0.5 * gap)
        return math.pi - 2.0 * math.asin(math.sqrt(max(north * north + weight * east * east, 0.0)))

    @inline
    def length_of(self, query: int, reported: float) -> float:
        return 2.0 * math.sin(0.5 * min(reported, math.pi))


@Kernel
def _place_on_sphere(task: int, worker: int, rows: Rows, step: int, out: Array) -> None:
    for index in task_rows(task, step, len(out)):
        latitude, longitude = cell(rows, index, 0), cell(rows, index, 1)
        out[index, 0] = math.cos(latitude) * math.cos(longitude)
        out[index, 1] = math.cos(latitude) * math.sin(longitude)
        out[index, 2] = math.sin(latitude)


def _unit_vectors(places: Array, workers: int) -> Array:
    out = np.empty((len(places), 3))
    (n_tasks, step) = split_rows(places, workers, passes=40)
    _place_on_sphere(n_tasks, workers, as_rows(places), step, out)
    return out


def _embed_queries(queries: Array, workers: int) -> metric.EmbeddedQueries:
    return metric.EmbeddedQueries(_unit_vectors(queries, workers), margin=_MARGIN)


def _embed(prototypes: Array, workers: int) -> tuple[Array, metric.QueryEmbedder]:
    return _unit_vectors(prototypes, workers), _embed_queries


@dataclasses.dataclass(frozen=True, eq=False)
class Haversine(metric.Metric):
    exact = Arcs()
    seconds_per_distance = 5e-8

    def check_values(self, block: Array) -> None:
        for column, (name, limit_in_words, limit) in zip(block.T, _LIMITS, strict=True):
            extreme = max(float(column.max()), float(column.min()), key=abs)
            if abs(extreme) > limit + _FLOAT32_ROUNDING:
                raise ValueError(
                    f"metric='haversine' takes (latitude, longitude) in radians, and a {name} of "
                    f"{extreme:g} is beyond ±{limit_in_words}. Convert degrees with np.radians."
                )

    @cached_property
    def screen(self) -> metric.NormScreen:
        return metric.NormScreen(Minkowski(3).norm, _embed, embedded_bytes=24)


def _haversine(summary: metric.ColumnSummary) -> Haversine:
    if (width := summary.width) != 2:
        raise ValueError(
            f"metric='haversine' needs 2 columns, (latitude, longitude), but "
            f"{summary.outline.name} has {width}."
        )
    return Haversine(width)


HAVERSINE = metric.MetricDefinition("haversine", _haversine)
