"""Filling gaps from *donors*: for each gap, the nearest training rows that have its feature.

One search among all the rows finds enough donors for nearly every gap. The gaps that are left then
get a search among their own feature's donors. Either way the donors are the same.
"""

import math
from collections.abc import Callable

import numpy as np

from fastproto._data.table import Table
from fastproto._estimators.neighbors.source import NeighborSource
from fastproto._jit import TUNING, Array, Run
from fastproto._search.reducers.votes import Weighting

_LEAST_DONOR_SHARE = 0.2  # A feature with fewer donors would need too long a list.
_DEVIATIONS = 3.0


class Donors:
    """`source_of` makes a source of the rows that a mask marks, or of them all."""

    def __init__(self, rows: Array, source_of: Callable[[Array | None], NeighborSource]) -> None:
        self._rows = rows
        self._source_of = source_of
        self._everyone = source_of(None)
        self._is_present = ~np.isnan(rows)
        self.counts = self._is_present.sum(axis=0)
        self._means = np.nansum(rows / np.maximum(self.counts, 1), axis=0)

    def _list_length(self, k: int, share: float) -> int:
        """Enough rows to hold k donors, as a rule, and the query itself if it is a training row."""
        spare = _DEVIATIONS * math.sqrt(k * (1 - share))
        return min(len(self._rows), math.ceil((k + spare) / share) + 1)

    def _mean(self, feature: int, distances: Array, indices: Array, weighting: Weighting) -> Array:
        """A query that shares no feature with any donor gets the feature's overall mean."""
        means = np.full(len(distances), self._means[feature])
        if (has_donor := distances[:, 0] < np.inf).any():
            weights = weighting(distances[has_donor])
            values = self._rows[indices[has_donor], feature]
            means[has_donor] = (weights / weights.sum(axis=1, keepdims=True) * values).sum(axis=1)
        return means

    def _fill_from_lists(
        self, queries: Table, out: Array, k: int, weighting: Weighting, run: Run
    ) -> None:
        is_gap = np.isnan(out) & (self.counts >= max(k, _LEAST_DONOR_SHARE * len(self._rows)))
        asked = np.flatnonzero(is_gap.any(axis=1))
        features = np.flatnonzero(is_gap.any(axis=0))
        if not len(asked):
            return
        length = self._list_length(k, self.counts[features].min() / len(self._rows))
        for span in run.spans(len(asked), TUNING.chunk_bytes // (16 * length + 8 * queries.width)):
            rows = asked[span]
            distances, indices = self._everyone.nearest(queries.take(rows), length, run)
            for feature in features.tolist():
                places = np.flatnonzero(is_gap[rows, feature])
                is_donor = self._is_present[indices[places], feature]
                has_enough = is_donor.sum(axis=1) >= k
                places = places[has_enough]
                is_chosen = (is_donor & (is_donor.cumsum(axis=1) <= k))[has_enough]
                near, donors = (
                    each[places][is_chosen].reshape(-1, k) for each in (distances, indices)
                )
                out[rows[places], feature] = self._mean(feature, near, donors, weighting)

    def fill(self, queries: Table, out: Array, k: int, weighting: Weighting, run: Run) -> None:
        """Replace each NaN in `out`, which has the queries' values, if its feature has a donor."""
        with run.stage(0.8):
            self._fill_from_lists(queries, out, k, weighting, run)
        is_gap = np.isnan(out) & (self.counts > 0)
        features = np.flatnonzero(is_gap.any(axis=0))
        with run.stage(0.2):
            for feature in (features[at] for at in run.steps(len(features))):
                rows = np.flatnonzero(is_gap[:, feature])
                source = self._source_of(self._is_present[:, feature])
                distances, indices = source.nearest(
                    queries.take(rows), min(k, int(self.counts[feature])), run
                )
                out[rows, feature] = self._mean(feature, distances, indices, weighting)
