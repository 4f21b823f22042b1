"""Where an estimator's neighbours come from: the contract, and the source that searches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fastproto._data.arrays import rows_with_weight
from fastproto._data.labels import Labels
from fastproto._data.sampling import spread_indices
from fastproto._data.table import Table
from fastproto._jit import COSTS, TUNING, Array, Run, cached_property
from fastproto._jit.compiling import new_record
from fastproto._metrics.matrix_blocks import distance_blocks
from fastproto._metrics.metric import Metric
from fastproto._search.appended import reuse_built_prefix
from fastproto._search.by_class import ClassPartition, RowIds
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.top_k import TopK
from fastproto._search.collectors.within import MatchLists
from fastproto._search.dataset import Dataset, find_top_k, find_within, matches_in_chunks
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter, left_out
from fastproto._search.reducers.reducer import NeighborLists, Request

# A table, a sparse array if the source takes those, or None for each training row without itself.
Queries = Any
_MOST_BLOCK_COLUMNS = 4096
_SECONDS_PER_MATCH = 1e-7  # Storing it in a list, sorting that, and finding its radius.
_MOST_FEATURES_FOR_A_TREE = 8
_SAMPLED_ROWS = 256
_FEWEST_SEARCHED_ROWS = 2048
_MOST_MATCHED_SHARE = 0.03  # A match costs about thirty times what one distance in a block does.


class NeighborSource:
    n_rows: int
    n_live: int  # The rows that can be found, which is all but those of zero weight.
    allows_nan = False
    takes_sparse = False

    def count(self, queries: Queries) -> int:
        if queries is None:
            return self.n_rows
        return (queries.values if isinstance(queries, Table) else queries).shape[0]

    def continue_from(self, earlier: "NeighborSource") -> None:
        """Reuse what it can of a source whose rows are the first of this one's."""

    def chunk_rows(self, request: Request, queries: Queries, n_reducers: int = 1) -> int:
        """How many queries' results may be held at once."""
        raise NotImplementedError

    def find(
        self,
        request: Request,
        queries: Queries,
        span: slice | None,
        run: Run,
        groups: Array | None = None,
    ) -> tuple[Table, Iterable[NeighborLists]]:
        """This span of the queries, or all of them, with their neighbours.

        Without queries, a row cannot find any other that has its number in `groups`.
        """
        raise NotImplementedError

    def find_in_chunks(
        self,
        request: Request,
        queries: Queries,
        run: Run,
        groups: Array | None = None,
        n_reducers: int = 1,
    ) -> Iterator[tuple[slice, Table, Iterable[NeighborLists]]]:
        count = self.count(queries)
        step = self.chunk_rows(request, queries, n_reducers)
        if step < count and isinstance(queries, Table):
            queries.check(run)  # So that a bad row in the last chunk is reported now.
        for span in run.spans(count, step):
            yield span, *self.find(request, queries, span if step < count else None, run, groups)

    def nearest(self, queries: Queries, k: Any, run: Run) -> tuple[Array, Array]:
        """(m, k) distances and indices."""
        raise NotImplementedError

    def within(self, queries: Queries, radius: Any, run: Run, *, by_index: bool) -> MatchLists:
        raise NotImplementedError

    def within_in_chunks(
        self, queries: Queries, radius: Any, most_queries: int, run: Run
    ) -> Iterator[tuple[slice, MatchLists]]:
        """`within` by index, for a caller who need not hold all the matches at once."""
        raise NotImplementedError

    def count_within(self, queries: Queries, radius: Any, run: Run) -> Array:
        raise NotImplementedError

    def count_pairs(self, queries: Table, radii: Array, run: Run) -> Array:
        """For each of these ascending radii, how many pairs of a query and a row are within it."""
        in_shells = np.zeros(len(radii), np.int64)
        for _, found in self.within_in_chunks(queries, radii[-1], len(queries), run):
            in_shells += np.bincount(radii.searchsorted(found.distances), minlength=len(radii))
        return in_shells.cumsum()

    def distance_blocks(self, queries: Table, run: Run) -> Iterator[tuple[slice, slice, Array]]:
        """Every distance, as (some queries, some training rows, a matrix that the next overwrites).

        How the training rows are divided does not depend on the queries.
        """
        raise NotImplementedError

    def is_search_quicker(self, radius: float) -> bool:
        """Whether so few rows match this radius that a search beats `distance_blocks`.

        It depends on the training rows alone.
        """
        return False


class DatasetSource(NeighborSource):
    """Searches with our own engines. Requests that go by class need the rows' `labels`.

    They use `class_metrics`, if those are given: one for each class, or one for all.
    """

    def __init__(
        self,
        table: Table,
        metric: Metric,
        labels: Labels | None = None,
        weights: Array | None = None,
        *,
        is_reused: bool = True,
        class_metrics: Sequence[Metric] = (),
    ) -> None:
        self._table = table
        self._metric = metric
        self._labels = labels
        self._members = rows_with_weight(weights)
        self._dataset = Dataset(table, metric, self._members, is_reused=is_reused)
        self.n_rows = len(table)
        self.n_live = self._dataset.n_rows
        self.allows_nan = metric.allows_nan
        self._class_metrics = class_metrics or [metric]

    def continue_from(self, earlier: NeighborSource) -> None:
        if isinstance(earlier, DatasetSource):
            self._dataset = reuse_built_prefix(self._dataset, earlier._dataset)

    @cached_property
    def _by_class(self) -> ClassPartition:
        assert self._labels is not None
        classes = self._labels.class_numbers, len(self._labels.classes)
        metrics = self._class_metrics
        return ClassPartition(self._table, metrics, *classes, self._members, is_reused=True)

    @cached_property
    def _class_first(self) -> tuple[Dataset, RowIds, Array]:
        """A dataset whose ids give a tie to the earlier class, their encoding, and the ids."""
        assert self._labels is not None
        row_ids = RowIds(self.n_rows, len(self._labels.classes), class_first=True)
        ids = row_ids.pack(self._table.row_indices, self._labels.class_numbers)
        return (
            Dataset(self._table, self._metric, self._members, ids=ids, is_reused=True),
            row_ids,
            ids,
        )

    def chunk_rows(self, request: Request, queries: Queries, n_reducers: int = 1) -> int:
        if not request.per_class:
            return max(1, TUNING.chunk_bytes // (8 * min(request.k, self.n_live)))
        classes = self._by_class
        n_held = len(classes.sizes) if request.holds_all_classes else classes.most_at_once
        found_bytes = 16 * min(request.k, int(classes.sizes.max())) * n_held
        distance_bytes = 8 * (1 + n_reducers) * len(classes.sizes)
        return max(1, 2 * TUNING.chunk_bytes // (2 * found_bytes + distance_bytes))

    def find(
        self,
        request: Request,
        queries: Queries,
        span: slice | None,
        run: Run,
        groups: Array | None = None,
    ) -> tuple[Table, Iterable[NeighborLists]]:
        chunk = self._table if queries is None else queries
        chunk = chunk if span is None else chunk.chunk(span)
        if request.ties_by_class:
            assert groups is None
            return chunk, [self._nearest_by_class(chunk, queries is None, run)]
        row_filter = left_out(chunk.row_indices, groups) if queries is None else NO_FILTER
        if request.per_class:
            return chunk, self._per_class(request, chunk, row_filter, run)
        best = TopK(chunk.values.shape[0], request.k, request.sign)
        self._dataset.search(chunk, best, row_filter, run)
        distances, indices = best.results(self._metric)
        return chunk, [new_record(NeighborLists, (distances, indices, None))]

    def _nearest_by_class(self, chunk: Table, is_training: bool, run: Run) -> NeighborLists:
        dataset, row_ids, ids = self._class_first
        best = TopK(len(chunk), 1, NEAREST)
        dataset.search(
            chunk, best, LeaveOut(ids[chunk.row_indices]) if is_training else NO_FILTER, run
        )
        distances, found = best.results(self._metric)
        return NeighborLists(distances, row_ids.indices(found))

    def _per_class(
        self, request: Request, chunk: Table, row_filter: RowFilter, run: Run
    ) -> Iterator[NeighborLists]:
        for numbers, best in self._by_class.top_k(chunk, request.k, request.sign, row_filter, run):
            distances, indices = best.results(self._metric)
            shape = len(chunk), len(numbers), best.k
            yield NeighborLists(distances.reshape(shape), indices.reshape(shape), numbers)

    def nearest(self, queries: Queries, k: Any, run: Run) -> tuple[Array, Array]:
        return find_top_k(self._dataset, queries, k, NEAREST, run, "n_neighbors")

    def within(self, queries: Queries, radius: Any, run: Run, *, by_index: bool) -> MatchLists:
        return find_within(self._dataset, queries, radius, run, by_id=by_index).matches(run)

    def within_in_chunks(
        self, queries: Queries, radius: Any, most_queries: int, run: Run
    ) -> Iterator[tuple[slice, MatchLists]]:
        return matches_in_chunks(self._dataset, queries, radius, most_queries, run)

    def count_within(self, queries: Queries, radius: Any, run: Run) -> Array:
        return find_within(self._dataset, queries, radius, run, keeps_matches=False).counts()

    def count_pairs(self, queries: Table, radii: Array, run: Run) -> Array:
        """Count for each radius in turn, unless listing the widest one's matches is quicker."""
        totals = np.zeros(len(radii), np.int64)
        with run.stage(1 / len(radii)):
            totals[-1] = self.count_within(queries, radii[-1], run).sum()
        n_counts = (len(radii) - 1) * len(queries)
        listing_seconds = self._seconds_per_count * len(queries)
        listing_seconds += totals[-1] * (self._metric.seconds_per_distance + _SECONDS_PER_MATCH)
        with run.stage(1 - 1 / len(radii)):
            if listing_seconds < self._seconds_per_count * n_counts:
                return super().count_pairs(queries, radii, run)
            for span in run.spans(n_counts, queries.stream_rows):
                radius_indices, rows = np.divmod(np.arange(span.start, span.stop), len(queries))
                counts = self.count_within(queries.take(rows), radii[radius_indices], run)
                np.add.at(totals, radius_indices, counts)
        return totals

    @property
    def _seconds_per_count(self) -> float:
        """A rough time for one query and one radius."""
        metric = self._metric
        if not metric.has_two_sided_screen:
            return self.n_rows * metric.seconds_per_distance
        if metric.width <= _MOST_FEATURES_FOR_A_TREE:
            return 0.0  # A tree visits few rows, whatever the radius, so treat counting as free.
        return self.n_rows * metric.width * COSTS.kept_term

    def _blocks(
        self, queries: Table, rows: Table, run: Run
    ) -> Iterator[tuple[slice, slice, Array]]:
        return distance_blocks(
            self._metric,
            queries,
            rows,
            run,
            most_columns=_MOST_BLOCK_COLUMNS,
            most_bytes=TUNING.stream_bytes,
        )

    def distance_blocks(self, queries: Table, run: Run) -> Iterator[tuple[slice, slice, Array]]:
        queries.check(run)
        return self._blocks(queries, self._table, run)

    @cached_property
    def _sampled_distances(self) -> Array:
        """Between a few training rows, in ascending order."""
        run = Run(1)
        table = self._table
        sample = table.holding(table.block(spread_indices(self.n_rows, _SAMPLED_ROWS), run))
        blocks = [block.flatten() for _, _, block in self._blocks(sample, sample, run)]
        return np.sort(np.concatenate(blocks))

    def is_search_quicker(self, radius: float) -> bool:
        if self.n_rows < _FEWEST_SEARCHED_ROWS or self._metric.screen is None:
            return False
        sample = self._sampled_distances
        return bool(radius < sample[int(_MOST_MATCHED_SHARE * len(sample))])
