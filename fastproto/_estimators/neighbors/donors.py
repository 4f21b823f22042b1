"""Filling gaps from *donors*: for each gap, the nearest training rows that have its feature.

One search lists each query's nearest rows, and those lists hold enough donors for nearly every gap.
The gaps that are left get a search among their own feature's donors. Either way the donors are the
same.
"""

import math
from collections.abc import Callable

import numpy as np

from fastproto._data.table import Table
from fastproto._estimators.neighbors.source import NeighborSource
from fastproto._jit import TUNING, Array, Run
from fastproto._search.reducers.votes import Weighting

# A list is long enough for k donors, plus this many standard deviations of their binomial count.
_DEVIATIONS = 3.0
# What a search costs before it starts, in distances: in all, and for each row that it prepares.
_PAIRS_PER_SEARCH, _PAIRS_PER_ROW = 20_000, 100
_RARE_FEATURES_SHARE = 0.25  # of the work of one search for lists


class Donors:
    """`source_of` gives something that searches the rows that a mask marks, or all the rows."""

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

    def _worth_listing(self, is_gap: Array) -> Array:
        """The features that are quicker to fill from lists than by a search each.

        Those with the fewest donors need the longest lists, and have the quickest searches.
        """
        n_gaps = is_gap.sum(axis=0)
        features = np.flatnonzero(n_gaps)
        features = features[np.argsort(self.counts[features], kind="stable")]
        pairs = np.cumsum(((n_gaps + _PAIRS_PER_ROW) * self.counts + _PAIRS_PER_SEARCH)[features])
        listing = (is_gap.any(axis=1).sum() + _PAIRS_PER_ROW) * len(self._rows) + _PAIRS_PER_SEARCH
        if not len(features) or pairs[-1] <= listing:
            return features[:0]
        return features[pairs > _RARE_FEATURES_SHARE * listing]

    def _fill_from_lists(
        self, queries: Table, out: Array, k: int, weighting: Weighting, stretch: int, run: Run
    ) -> None:
        is_gap = np.isnan(out) & (self.counts >= k)
        if not len(features := self._worth_listing(is_gap)):
            return
        asked = np.flatnonzero(is_gap[:, features].any(axis=1))
        length = self._list_length(stretch * k, self.counts[features].min() / len(self._rows))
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
        for stretch, share in (1, 0.7), (3, 0.1):  # Longer lists, if many features are left.
            with run.stage(share):
                self._fill_from_lists(queries, out, k, weighting, stretch, run)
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
