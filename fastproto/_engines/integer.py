"""Integer screens: how fine their codes can be, and how far a sum can be from the truth."""

import math
from typing import NamedTuple

import numpy as np

from fastproto._engines.screens import ROUNDING, Design, spread_sample, underflow_slack
from fastproto._engines.table import column_ranges
from fastproto._jit.memory import Array
from fastproto._kernels import operations as ops
from fastproto._kernels.bounds import Bound
from fastproto._kernels.codes import Coding
from fastproto._kernels.exact import ABSOLUTE, LARGEST, SQUARES, Norm


class _Format(NamedTuple):
    operation: int
    low: int  # the range of a cell
    high: int
    limit: float  # the longest code: two of them are never too far apart for the tile's sum


# 2 * 180 * 90 fits the int16 in which the processor adds two neighbouring products.
FORMATS = {
    ("int16", SQUARES): _Format(ops.SHORT_PRODUCTS, -32767, 32767, 32767),
    ("int8", SQUARES): _Format(ops.BYTE_PRODUCTS, -128, 127, 32767),
    ("narrow", SQUARES): _Format(ops.NARROW_PRODUCTS, -90, 90, 181),
    ("narrow", ABSOLUTE): _Format(ops.NARROW_MAXIMA, -32767, 32767, 65534),
    ("narrow", LARGEST): _Format(ops.NARROW_LARGEST, -16383, 16383, math.inf),
}
_WIDEST_BYTES = (2**31 - 2) // 255**2


class Extent(NamedTuple):
    """Where some rows lie."""

    centre: Array
    low: Array
    high: Array
    radius: float  # the greatest distance from the centre
    whole: bool  # whether they look like integers, under a metric that keeps them so

    @classmethod
    def of(cls, norm: Norm, rows: Array, workers: int, centre: Array | None = None) -> "Extent":
        sample = spread_sample(rows, 64).astype(np.float64)
        whole = not norm.weighted and bool((sample == np.rint(sample)).all())
        if centre is None:
            centre = np.rint(sample.mean(axis=0)) if whole else sample.mean(axis=0)
        return cls(centre, *column_ranges(rows, workers, (norm, centre)), whole)


def is_coarse(name: str, norm: Norm) -> bool:
    """Whether this engine has 8-bit codes."""
    return (name, norm.kind) in FORMATS and FORMATS[name, norm.kind].high < 255


def _bound(norm: Norm, scale: float, unit: float, tile_slack: float) -> Bound:
    slack = underflow_slack(norm, scale) + 2.0**-20
    q = 2.0 if norm.kind == SQUARES else 1.0
    return Bound(scale, q, unit, True, ROUNDING, 0.0, slack, 1 + ROUNDING, tile_slack)


def _is_usable(norm: Norm, scale: float) -> bool:
    return 1e-150 < scale < 1e150 and float(norm.scale.max()) * scale < 1e300


def _framed(name: str, norm: Norm, extent: Extent, room: float) -> Extent:
    """The extent about the centre that this screen's codes will have, `room` times as wide."""
    centre, low, high, radius, whole = extent
    if name == "int8":  # Its cells run out before its sums do, so it is centred on each range.
        if whole and low.min() >= 0 and 127 < high.max() <= 255:  # Then any bytes have exact codes.
            low, high, room = np.zeros(len(low)), np.full(len(low), 255.0), 1.0
        middle = np.ceil((low + high) / 2) if whole else (low + high) / 2
        moved = radius + float(np.linalg.norm((middle - centre) * norm.scale))
        corner = float(np.linalg.norm(np.maximum(high - middle, middle - low) * norm.scale))
        centre, radius = middle, min(moved, corner)
    low, high = (centre + room * (side - centre) for side in (low, high))
    return Extent(centre, low, high, room * radius, whole)


def integer_design(name: str, norm: Norm, extent: Extent, room: float) -> Design | None:
    """The finest codes that hold `room` times the extent, or None if this screen does not apply."""
    if (form := FORMATS.get((name, norm.kind))) is None:
        return None
    # Rounding lengthens a code by about this much. One that still overruns is drawn in.
    longest = form.limit - len(norm.scale) / 2
    if norm.kind == SQUARES:
        longest = math.sqrt(max(0.0, form.limit**2 - len(norm.scale) / 4)) - 1
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        centre, low, high, radius, whole = _framed(name, norm, extent, room)
        above = max(0.0, ((high - centre) * norm.scale).max())
        below = max(0.0, ((centre - low) * norm.scale).max())
        scale = float(np.min(np.divide([form.high, -form.low, longest], [above, below, radius])))
    if whole and 1 <= scale < math.inf:
        scale = float(math.floor(scale))  # Integers then have no residual.
    if not _is_usable(norm, scale):
        return None
    coding = Coding(
        form.operation, centre, norm.scale * scale, *map(float, (form.limit, form.low, form.high))
    )
    return Design(
        name,
        coding,
        _bound(norm, scale, *((1.0, 0.0) if norm.kind == LARGEST else (2.0, 2.0))),
        norm.p,
    )


def expected_slack(norm: Norm, design: Design, whole: bool) -> float:
    """About how far two rows' residuals will put a distance in doubt."""
    width, scale = len(norm.scale), design.bound.scale
    if whole and scale.is_integer():
        return 0.0
    return {SQUARES: 0.62 * math.sqrt(width) + 0.3, ABSOLUTE: 0.6 * width, LARGEST: 1.0}[
        norm.kind
    ] / scale


def byte_design(norm: Norm, extent: Extent | None) -> Design | None:
    """Unsigned bytes for `byte_squares`. Without an extent, rows are taken to be bytes already."""
    centre, scale = np.zeros(len(norm.scale)), 1.0
    if extent is not None:
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            centre = extent.low.copy()
            scale = float(255 / ((extent.high - extent.low) * norm.scale).max())
    if len(centre) > _WIDEST_BYTES or not _is_usable(norm, scale):
        return None
    coding = Coding(ops.BYTE_PRODUCTS, centre, norm.scale * scale, math.inf, 0.0, 255.0)
    return Design("bytes", coding, _bound(norm, scale, 1.0, 0.0), 2.0)
