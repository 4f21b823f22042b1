"""Estimated seconds on one thread. Only their ratios matter, and no result depends on them.

bench/grid.py shows how well the planner does with them.
"""

import math

from fastproto._engines import packing
from fastproto._engines.matrix import seconds_per_pair
from fastproto._jit.run import round_up
from fastproto._jit.target import LANES
from fastproto._kernels import dots
from fastproto._kernels import operations as ops
from fastproto._kernels.boxes import LEAF
from fastproto._kernels.exact import LARGEST, POWER, SQUARES, Norm
from fastproto._kernels.tiles import panel_lanes

SET_UP = {
    "float32": 2e-4,
    "int16": 3e-4,
    "int8": 3e-4,
    "narrow": 3e-4,
    "tree": 5e-4,
    "projection": 3e-3,
}
CALL, QUERY = 3e-5, 2e-7
OFFER, RANKING = 1.5e-8, 2.5e-8  # A candidate, and a change to the top k.
_VECTOR_STEP = 1.8e-10
_STEP_COSTS = {
    ops.MAXIMA: 1.6,
    LARGEST: 2.0,
    POWER: 14.0,
    ops.SHORT_PRODUCTS: 1.25 if dots.HAS_SHORT_DOTS else 3.0,
    ops.BYTE_PRODUCTS: 1.0 if dots.HAS_BYTE_DOTS else 12.0,
    ops.NARROW_PRODUCTS: 0.65 if dots.HAS_NARROW_DOTS else 2.0,
    ops.NARROW_MAXIMA: 0.6,
    ops.NARROW_LARGEST: 0.9,
}


def pair(norm: Norm) -> float:
    """A float64 distance between rows that are in cache."""
    is_quick = norm.kind == SQUARES and not norm.weighted
    return (4e-9 + 2.7 * seconds_per_pair(norm)) * (1 if is_quick else 1.8)


def check(norm: Norm) -> float:
    """The same for a candidate, whose row has to be fetched."""
    return 1e-8 + 2.2 * pair(norm)


def byte_check(width: int) -> float:
    return 2e-8 + 5e-11 * width


def coding(width: int, *, integer: bool = False) -> float:
    return (packing.SECONDS_PER_ROW + width * packing.SECONDS_PER_CELL) * (1.3 if integer else 1)


def tiles(operation: int, width: int, count: int) -> float:
    """One query's share of the tiles over `count` prototypes."""
    cost = _STEP_COSTS.get(operation, 1.0)
    steps = packing.steps_of(operation, width) * cost + 3 * min(cost, 1.0)
    return round_up(count, panel_lanes(operation)) * steps * _VECTOR_STEP / LANES


def records(count: int, k: int) -> float:
    """How often the top k changes, over prototypes in random order."""
    return k * (1 + math.log(max(1.0, count / k)))


def tree_build(width: int, count: int) -> float:
    return count * (2 * coding(width) + 9e-9 * math.log2(max(2.0, count / LEAF)))


def tree_leaves(dimension: float, count: int, k: int) -> float:
    """The leaves that a query's ball meets."""
    reach = (max(k, 2) / LEAF) ** (1 / dimension) * (0.9 + 0.02 * min(dimension, 10))
    splits = min(dimension, math.log2(max(2.0, count / LEAF)))
    return min(
        count / LEAF + 1, k / LEAF + (1 + reach) ** splits * 1.12 ** min(dimension - splits, 200)
    )


def tree_leaf(operation: int, width: int) -> float:
    """One leaf, with its share of the nodes."""
    return 3.5e-8 + width * 2.5e-9 * (4 if operation == POWER else 1)
