"""Dividing prototypes into *regions* where they lie in distant clumps, or a few lie far out.

One range of codes over all such rows would be too coarse for any of them. So each region gets plans
and codes of its own. A query searches its nearest region first, and then only those others whose
boxes are within its cutoff. The clumps are found in a sample. The rows that are far from all of
them, such as those that hold a fill value, make one more region.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastproto._data.sampling import spread_indices
from fastproto._jit import TUNING, Array, Run
from fastproto._metrics.metric import Metric
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.boxes import Box, BoxSet, floors_from, has_floors
from fastproto._search.collectors.collector import NEAREST, Search
from fastproto._search.shards import Shards

MOST_CLUMPS = 64

_SAMPLED_ROWS, _SPACED_ROWS = 1024, 8
_FEWEST_IN_CLUMP = 8  # of the sampled rows
_FEWEST_IN_REGION = 256  # Smaller clumps are quicker to search whole than to plan for.
_LEAST_SHRINKING = 4  # Clumps are kept apart only if that makes codes this many times finer.
_STRAY_SIDES = 3  # A row is in no clump if its gap to the nearest is this many longest sides.


class Region(NamedTuple):
    places: Array  # Its rows, among those of the `Shards`.
    box: Box


def spacing(sample: Array, scale: Array) -> float:
    """A typical distance from a sampled row to the nearest other that differs from it."""
    some = sample[:: len(sample) // _SPACED_ROWS + 1].copy()
    distances = Minkowski(len(scale), scale=scale).measure(some, sample, len(sample), 1)
    nearest = np.sort(np.where(distances > 0, distances, np.inf).min(axis=1))
    return float(nearest[len(nearest) // 2])


def _clumps(sample: Array, scale: Array, least_interval: float, fewest: float) -> Iterator[Box]:
    """Cut the sample at each wide empty interval of a column. Yield the larger pieces' boxes."""
    pieces = [sample.astype(np.float64)]
    while pieces:
        piece = pieces.pop()
        box = Box(piece.min(axis=0), piece.max(axis=0), scale)
        (wide,) = (box.sides > least_interval).nonzero()
        with np.errstate(over="ignore"):
            intervals = np.diff(np.sort(piece[:, wide], axis=0), axis=0) * scale[wide]
        if not (intervals > least_interval).any():
            yield box
            continue
        at = intervals.max(axis=0).argmax()
        cuts = np.flatnonzero(intervals[:, at] > least_interval) + 1
        parts = np.split(piece[piece[:, wide[at]].argsort()], cuts)
        pieces += [part for part in parts if len(part) >= fewest]


def find_regions(
    shards: Shards, rows: range, scale: Array, separation: float, most_clumps: int, run: Run
) -> list[Region]:
    """The regions of these rows. Empty if they are better left together."""
    sample = shards.block(rows.start + spread_indices(len(rows), _SAMPLED_ROWS), run)
    typical = spacing(sample, scale)
    fewest = max(_FEWEST_IN_CLUMP, _FEWEST_IN_REGION * len(sample) / len(rows))
    clumps = list(_clumps(sample, scale, separation * typical, fewest))
    if not 0 < len(clumps) <= min(most_clumps, MOST_CLUMPS):
        return []
    sides = np.array([max(typical, box.longest_side) for box in clumps])
    boxes = BoxSet.of(clumps)
    if len(clumps) > 1 and _LEAST_SHRINKING * sides.max() > boxes.around_all().longest_side:
        return []

    numbers = np.empty(len(rows), np.uint8)
    for span, block in shards.blocks(rows, run, _rows_at_once(boxes)):
        gaps, nearest = boxes.gaps(block, run.workers)
        is_stray = gaps[np.arange(len(block)), nearest] > _STRAY_SIDES * sides[nearest]
        numbers[span] = np.where(is_stray, len(clumps), nearest)
    sizes = np.bincount(numbers, minlength=len(clumps) + 1)
    if np.count_nonzero(sizes) < 2 or sizes[-1] > len(rows) / 2:
        return []

    regions = []
    for number in np.flatnonzero(sizes):
        places = rows.start + np.flatnonzero(numbers == number)
        blocks = (block for _, block in shards.blocks(places, run))
        regions.append(Region(places, Box.around(blocks, scale, run.workers)))
    return regions


def _rows_at_once(boxes: BoxSet) -> int:
    return TUNING.stream_bytes // (8 * len(boxes.lows))


def visits(
    boxes: BoxSet, search: Search, metric: Metric, run: Run
) -> Iterator[tuple[int, Search, float]]:
    """Yield a region's number, the search to make in it, and that search's share of the work.

    Each must be done before the next is asked for, since the later ones depend on the cutoffs.
    """
    count = len(boxes.lows)
    if not has_floors(metric) or search.collector.sign != NEAREST:
        yield from ((number, search, 1 / count) for number in range(count))
        return
    step = _rows_at_once(boxes)
    homes = np.concatenate(
        [boxes.gaps(each, run.workers)[1] for _, each in search.blocks(run, step)]
    )
    for number in np.flatnonzero(np.bincount(homes)).tolist():
        places = np.flatnonzero(homes == number)
        yield number, search.only(places), len(places) / len(homes)

    cutoffs = search.collector.cutoffs(search.query_indices)
    is_wanted = np.empty((count, len(homes)), bool)
    for span, block in search.blocks(run, step):
        floors = floors_from(boxes.gaps(block, run.workers)[0], metric)
        is_wanted[:, span] = (floors <= cutoffs[span, None]).T
    is_wanted[homes, np.arange(len(homes))] = False
    for number in np.flatnonzero(is_wanted.any(axis=1)).tolist():
        yield number, search.only(np.flatnonzero(is_wanted[number])), 0.0
