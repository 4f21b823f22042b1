"""Integer encodings: how fine the codes can be, and how far a sum can be from the truth."""

import math
from typing import NamedTuple

import numpy as np

from fastproto._data.sampling import spread_sample
from fastproto._dense.norms import ABSOLUTE, LARGEST, SQUARES, Norm, ranges_and_radius
from fastproto._jit import Array
from fastproto._search.quantize import operations
from fastproto._search.quantize.bounds import Bound
from fastproto._search.quantize.encoding import ROUNDOFF, Encoding, underflow_slack
from fastproto._search.quantize.operations import Operation
from fastproto._search.quantize.quantizer import Quantizer


class IntegerFormat(NamedTuple):
    operation: Operation
    low: int  # The range of a cell.
    high: int
    longest: float  # No two codes this long are too far apart for the tile's sum.
    # Whether cells run out before sums do, so that each column should be centred on its range.
    centres_ranges: bool = False

    @property
    def is_coarse(self) -> bool:
        """8-bit codes have no range to spare, so they must be fitted to the data."""
        return self.operation.cell_bits == 8


INT16 = IntegerFormat(operations.INT16_PRODUCTS, -32767, 32767, 32767)
INT8 = IntegerFormat(operations.INT8_PRODUCTS, -128, 127, 32767, centres_ranges=True)
MATRIX = INT8._replace(operation=operations.MATRIX_PRODUCTS)
# The processor adds two neighbouring products in int16, which 2 * 180 * 90 just fits.
NARROW_SQUARES = IntegerFormat(operations.NARROW_PRODUCTS, -90, 90, 181)
NARROW_ABSOLUTE = IntegerFormat(operations.NARROW_MAXIMA, -32767, 32767, 65534)
NARROW_LARGEST = IntegerFormat(operations.NARROW_LARGEST, -16383, 16383, math.inf)

_WIDEST_BYTE_ROWS = (2**31 - 2) // 255**2  # The squares of wider rows could overflow int32.
_EXTENT_SAMPLE = 64


class Extent(NamedTuple):
    """Where some rows lie: within a box, and within a ball about their centre."""

    centre: Array
    low: Array
    high: Array
    radius: float
    is_whole: bool  # Whether a sample is all integers, under a metric that keeps them so.

    @classmethod
    def of(cls, norm: Norm, rows: Array, workers: int, centre: Array | None = None) -> "Extent":
        sample = spread_sample(rows, _EXTENT_SAMPLE).astype(np.float64)
        is_whole = not norm.weighted and bool((sample == np.rint(sample)).all())
        if centre is None:
            centre = np.rint(sample.mean(axis=0)) if is_whole else sample.mean(axis=0)
        return cls(centre, *ranges_and_radius(rows, norm, centre, workers), is_whole)

    @property
    def is_bytes(self) -> bool:
        """Whether the rows look like 8-bit pixels."""
        return self.is_whole and self.low.min() >= 0 and 127 < self.high.max() <= 255

    def centred_on_ranges(self, norm: Norm) -> "Extent":
        middle = (self.low + self.high) / 2
        middle = np.ceil(middle) if self.is_whole else middle
        moved = self.radius + float(np.linalg.norm((middle - self.centre) * norm.scale))
        to_corner = np.maximum(self.high - middle, middle - self.low) * norm.scale
        return self._replace(centre=middle, radius=min(moved, float(np.linalg.norm(to_corner))))

    def times(self, factor: float) -> "Extent":
        low, high = (self.centre + factor * (side - self.centre) for side in (self.low, self.high))
        return self._replace(low=low, high=high, radius=factor * self.radius)


def _bound(norm: Norm, scale: float, has_bias: bool) -> Bound:
    return Bound(
        scale=scale,
        q=2.0 if norm.kind == SQUARES else 1.0,
        unit=2.0 if has_bias else 1.0,
        integer=True,
        code_error=2 * ROUNDOFF,
        tile_error=0.0,
        code_slack=underflow_slack(norm, scale) + 2.0**-20,
        code_growth=1 + 2 * ROUNDOFF,
        tile_slack=2.0 if has_bias else 0.0,  # Each of the two biases rounds up by at most a half.
    )


def _is_usable(norm: Norm, scale: float) -> bool:
    return 1e-150 < scale < 1e150 and float(norm.scale.max()) * scale < 1e300


def _to_cover(form: IntegerFormat, norm: Norm, extent: Extent, headroom: float) -> Extent:
    """The extent that the codes should span, about the centre that they will have."""
    if not form.centres_ranges:
        return extent.times(headroom)
    if extent.is_bytes:  # Spanning all 256 values gives any byte query an exact code.
        every_byte = np.zeros(len(extent.low)), np.full(len(extent.low), 255.0)
        return extent._replace(low=every_byte[0], high=every_byte[1]).centred_on_ranges(norm)
    return extent.centred_on_ranges(norm).times(headroom)


def integer_encoding(
    form: IntegerFormat, norm: Norm, extent: Extent, headroom: float
) -> Encoding | None:
    """The finest codes that cover `headroom` times the extent, or None if no scale does."""
    width = len(norm.scale)
    # Leave room for rounding, which lengthens a code by about this much.
    if norm.kind == SQUARES:
        longest = math.sqrt(max(0.0, form.longest**2 - width / 4)) - 1
    else:
        longest = form.longest - width / 2
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        covered = _to_cover(form, norm, extent, headroom)
        above = max(0.0, ((covered.high - covered.centre) * norm.scale).max())
        below = max(0.0, ((covered.centre - covered.low) * norm.scale).max())
        scales = np.divide([form.high, -form.low, longest], [above, below, covered.radius])
    scale = float(scales.min()) if above or below else 1.0  # Any scale covers identical rows.
    if extent.is_whole and 1 <= scale < math.inf:
        scale = float(math.floor(scale))  # Integers then have no residual.
    if not _is_usable(norm, scale):
        return None
    quantizer = Quantizer.for_operation(
        form.operation, covered.centre, norm.scale * scale, form.longest, (form.low, form.high)
    )
    return Encoding(form.operation, quantizer, _bound(norm, scale, norm.kind != LARGEST), norm.p)


def typical_slack(norm: Norm, encoding: Encoding, is_whole: bool) -> float:
    """About how far two rows' residuals will put their distance in doubt."""
    width = len(norm.scale)
    if is_whole and encoding.bound.scale.is_integer():
        return 0.0
    in_code_units = {SQUARES: 0.62 * math.sqrt(width) + 0.3, ABSOLUTE: 0.6 * width, LARGEST: 1.0}
    return in_code_units[norm.kind] / encoding.bound.scale


def byte_encoding(norm: Norm, extent: Extent | None) -> Encoding | None:
    """Unsigned bytes for `byte_squares`. Without an extent, rows are taken to be bytes already."""
    centre, scale = np.zeros(len(norm.scale)), 1.0
    if extent is not None:
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            centre = extent.low.copy()
            scale = float(255 / ((extent.high - extent.low) * norm.scale).max())
    if len(centre) > _WIDEST_BYTE_ROWS or not _is_usable(norm, scale):
        return None
    operation = operations.INT8_PRODUCTS
    quantizer = Quantizer.for_operation(operation, centre, norm.scale * scale, math.inf, (0, 255))
    return Encoding(operation, quantizer, _bound(norm, scale, has_bias=False), 2.0)
