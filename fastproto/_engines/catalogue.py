"""The engines by name: what each holds, and how it is built."""

import contextlib
from functools import partial

import numpy as np

from fastproto._engines.direct import Direct
from fastproto._engines.engine import Engine, Tactics
from fastproto._engines.integer import Extent, integer_design, is_coarse
from fastproto._engines.projection import Projection, Unsuitable
from fastproto._engines.scan import Scan
from fastproto._engines.screens import (
    Design,
    difference_operation,
    float_design,
    scan_operation,
    spread_sample,
)
from fastproto._engines.tree import Tree
from fastproto._jit.memory import Array
from fastproto._kernels import dots
from fastproto._kernels.exact import Norm
from fastproto._kernels.rows import as_rows

_SAMPLED_ROWS = 256
_SPARE_ROOM = 4.0  # 16-bit codes can afford this much range beyond the rows, for the queries.
INTEGER_SCREENS = ("int16", "int8", "narrow")
ENGINES = ("direct", "float32", *INTEGER_SCREENS, "projection", "tree")
# The quickest tile for projections, whose own looseness hides that of coarse codes.
INNER_SCREEN = (
    "int8"
    if dots.HAS_BYTE_DOTS
    else "narrow"
    if dots.HAS_NARROW_DOTS
    else "int16"
    if dots.HAS_SHORT_DOTS
    else "float32"
)


def bytes_per_row(tactics: Tactics, norm: Norm) -> int:
    """What the engine holds, at its peak, for each prototype."""
    name, width = tactics.engine, len(norm.scale)
    if name == "projection":
        return width + 6 * len(tactics.basis.directions) + 160
    if name in INTEGER_SCREENS:
        # Codes for `int8` and `narrow` may turn out too coarse, and give way to `int16`.
        return 2 * width * (1 + tactics.symmetric) + 24
    return 0 if name == "direct" else 4 * width * (1 + tactics.symmetric) + 40


def _projected_design(tactics: Tactics, norm: Norm, vectors: Array, workers: int) -> Design | None:
    both_ways = tactics.basis.serves_furthest
    extent = Extent.of(norm, vectors, workers, np.zeros(vectors.shape[1]) if both_ways else None)
    if both_ways:  # A furthest search negates its queries' tails.
        reach = np.maximum(extent.high, -extent.low)
        extent = extent._replace(low=-reach, high=reach)
    # A 16-bit sum that wraps only looks nearer, which a nearest search's one-sided bound allows.
    # So its codes need only keep most pairs from wrapping, and can be finer.
    wraps = INNER_SCREEN == "narrow" and not both_ways
    if wraps:
        sample = spread_sample(vectors, _SAMPLED_ROWS).astype(np.float64)
        across = np.linalg.norm(sample - np.roll(sample[::-1], 3, axis=0), axis=1).max()
        extent = extent._replace(radius=min(extent.radius, 0.54 * across))
    if (design := integer_design(INNER_SCREEN, norm, extent, tactics.room)) is None:
        return float_design(norm, vectors, scan_operation(norm), workers)
    return design._replace(coding=design.coding._replace(limit=np.inf)) if wraps else design


def _scan_design(
    name: str, norm: Norm, rows: Array, least_scale: float, room: float, workers: int
) -> Design | None:
    if name in INTEGER_SCREENS:
        extent = Extent.of(norm, rows, workers)
        design = integer_design(name, norm, extent, room)
        if design and design.bound.scale < least_scale:
            design = integer_design("int16", norm, extent, _SPARE_ROOM)
        if design:
            return design
    return float_design(norm, rows, scan_operation(norm), workers)


def build(tactics: Tactics, norm: Norm, rows: Array, workers: int) -> Engine:
    """The engine that the tactics name or, if all the rows prove it unfit, the next plainer one."""
    name = tactics.engine
    if name == "direct":
        return Direct()
    if name == "projection":
        with contextlib.suppress(Unsuitable):
            return Projection(
                norm, tactics.basis, rows, partial(_projected_design, tactics), workers
            )
    if name == "tree" and (design := float_design(norm, rows, difference_operation(norm), workers)):
        return Tree(design, as_rows(rows), workers)
    room = tactics.room if is_coarse(name, norm) else _SPARE_ROOM
    if not is_coarse(name, norm) and len(rows) > 4 * _SAMPLED_ROWS:
        # These codes have range to spare, so a guess from a sample saves a pass over the rows.
        guess = _scan_design(name, norm, spread_sample(rows, _SAMPLED_ROWS), 0.0, _SPARE_ROOM, 1)
        if guess and (scan := Scan(guess, as_rows(rows), workers)).holds_all:
            return scan
    design = _scan_design(name, norm, rows, tactics.least_scale, room, workers)
    return Scan(design, as_rows(rows), workers) if design else Direct()
