"""When to search distant rows or far queries apart from the rest, and the searchers made for them.

regions.py and far_queries.py say how each is done. Ordinary data must pay next to nothing for them.
So a search looks for them only if it is long enough to afford a small sample, or if an engine
has just failed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastproto._data.sampling import spread_indices
from fastproto._jit import COSTS, Run
from fastproto._search import far_queries, regions
from fastproto._search.boxes import Box, BoxSet, scale_for_boxes
from fastproto._search.collectors.collector import Search
from fastproto._search.engine import SearchPlan
from fastproto._search.job import IS_WARMING_UP
from fastproto._search.shards import Shards

Searcher = Callable[[Search, Run], None]  # `Scheduler.run`

_FEWEST_ROWS = 1024
_DEEPEST = 3  # A region may be divided again, up to so many levels.
_SAMPLED_ROWS = 128
_SAMPLED_PAIRS = 1024
_MOST_SAMPLING_SHARE = 0.03  # of the search's time
# Clumps of rows are distant if the empty interval between them is one of these multiples of a
# sample's spacing. The first makes even float32 codes too coarse, and the second integer codes.
_VAST_SEPARATION, _WIDE_SEPARATION = 2.0**12, 2.0**5


class _SampleBox(NamedTuple):
    box: Box  # around a small sample
    spread: float  # Its longest side, over that sample's spacing.


class _Regions(NamedTuple):
    searchers: list[Searcher]
    boxes: BoxSet


class Divider:
    """Threads may share it. A race only makes a searcher twice."""

    def __init__(
        self, shards: Shards, searcher_for: Callable[[Shards], Searcher], depth: int
    ) -> None:
        self._shards = shards
        self._searcher_for = searcher_for
        is_large = len(shards) >= _FEWEST_ROWS and shards.table.can_spare(_FEWEST_ROWS)
        self._scale = scale_for_boxes(shards.metric) if is_large and depth < _DEEPEST else None
        self._sample_box: _SampleBox | None = None
        self._regions: dict[range, _Regions] = {}
        self._found_none: set[tuple[range, float, int]] = set()  # Arguments that found no regions.
        self._far_searcher: list[Searcher | None] = []  # Empty until it has been asked for.

    def _may_divide(self, search: Search) -> bool:
        return self._scale is not None and search.collector.sections is None

    def search_known_regions(self, search: Search, rows: range, run: Run) -> bool:
        """Search these rows region by region. False if they have not been divided."""
        if (known := self._regions.get(rows)) is None or not self._may_divide(search):
            return False
        for number, own, share in regions.visits(known.boxes, search, self._shards.metric, run):
            with run.stage(share):
                known.searchers[number](own, run)
        return True

    def search_after_failure(self, search: Search, rows: range, run: Run) -> bool:
        """Likewise, but first look for regions, which may be why an engine has failed."""
        if self._may_divide(search) and run.may_build and len(rows) >= _FEWEST_ROWS:
            self._look_for_regions(rows, _WIDE_SEPARATION, regions.MOST_CLUMPS, run)
        return self.search_known_regions(search, rows, run)

    def search_distant(self, search: Search, plan: SearchPlan, run: Run) -> Search | None:
        """Search any regions or far queries apart. Returns the search that is left, if any is."""
        seconds = search.n_queries * plan.query_seconds / run.workers
        sampling = COSTS.sample_box + _SAMPLED_PAIRS * self._shards.metric.seconds_per_distance
        is_long = sampling < _MOST_SAMPLING_SHARE * (seconds + plan.build_seconds / run.workers)
        if not (self._may_divide(search) and run.may_build and (is_long or IS_WARMING_UP.get())):
            return search

        rows = range(len(self._shards))
        box, spread = self._sample_box or self._take_sample(run)
        if spread > _VAST_SEPARATION:
            self._look_for_regions(rows, _VAST_SEPARATION, regions.MOST_CLUMPS, run)
        # A long search on a fallback engine suggests that the quicker screens were too coarse.
        if spread > _WIDE_SEPARATION and plan.engine.is_fallback and seconds > 2 * COSTS.region:
            affordable = 1 << int(seconds / COSTS.region).bit_length() - 1
            self._look_for_regions(rows, _WIDE_SEPARATION, affordable, run)
        if self.search_known_regions(search, rows, run):
            return None
        return self._search_far_queries(search, box, run)

    def _take_sample(self, run: Run) -> _SampleBox:
        assert self._scale is not None
        sample = self._shards.block(spread_indices(len(self._shards), _SAMPLED_ROWS), run)
        box = Box.around([sample], self._scale, 1)
        self._sample_box = _SampleBox(box, box.longest_side / regions.spacing(sample, self._scale))
        return self._sample_box

    def _look_for_regions(self, rows: range, separation: float, most_clumps: int, run: Run) -> None:
        assert self._scale is not None
        shards = self._shards
        if rows in self._regions or (rows, separation, most_clumps) in self._found_none:
            return
        if not (
            found := regions.find_regions(shards, rows, self._scale, separation, most_clumps, run)
        ):
            self._found_none.add((rows, separation, most_clumps))
            return
        subsets = (shards.subset(each.places, is_reused=shards.is_reused) for each in found)
        boxes = BoxSet.of([each.box for each in found])
        self._regions[rows] = _Regions([*map(self._searcher_for, subsets)], boxes)

    def _search_far_queries(self, search: Search, box: Box, run: Run) -> Search | None:
        shards = self._shards
        if search.n_queries < far_queries.FEWEST_QUERIES or not far_queries.serves(
            shards.metric, box
        ):
            return search
        sample = search.only(spread_indices(search.n_queries, _SAMPLED_ROWS))
        if not any(far_queries.are_far(box, block, 1).any() for _, block in sample.blocks(run)):
            return search
        each = [far_queries.are_far(box, block, run.workers) for _, block in search.blocks(run)]
        is_far = np.concatenate(each)
        if np.count_nonzero(is_far) < far_queries.FEWEST_QUERIES:
            return search
        if not self._far_searcher:
            metric = far_queries.FarQueryMetric.of(shards, box, run)
            self._far_searcher = [self._searcher_for(shards.under(metric)) if metric else None]
        if (searcher := self._far_searcher[0]) is None:
            return search
        with run.stage(float(is_far.mean())):
            searcher(search.only(np.flatnonzero(is_far)), run)
        return None if is_far.all() else search.only(np.flatnonzero(~is_far))
