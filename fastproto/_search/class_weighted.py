"""Searching prototypes that are each measured under the weights of their own class."""

import numpy as np

from fastproto._data.labels import Labels
from fastproto._data.rows import as_rows
from fastproto._data.table import Table
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.by_class import ClassSearch
from fastproto._search.class_stream import OTHER, Sides, SortedClasses, stream_classes
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.collectors.top_k import TopK
from fastproto._search.engines.stream.coding import LARGEST_GAIN, WIDEST_ROWS
from fastproto._search.filters import NO_FILTER, LeaveOut
from fastproto._search.overrides import FORCED_ENGINE
from fastproto._search.prototypes import Prototypes
from fastproto._search.ranking import Ranker

# No engine repays its build on classes of fewer rows, or for fewer queries if it is used once.
_ROWS_WORTH_A_BUILD, _QUERIES_WORTH_A_BUILD = 1024, 2048
_NOTHING_EXCLUDED = np.empty(0, np.int64)


class WeightedPrototypes(Prototypes):
    """For planned searches under one `sigma`, which divides each class's differences."""

    def __init__(self, rows: Array, class_numbers: Array, sigma: Array, *, keep: bool) -> None:
        table, labels = Table(rows, "X", checked=True), Labels(np.arange(len(sigma)), class_numbers)
        super().__init__(table, Minkowski(table.width), labels, keep=keep)
        distinct = sigma[:1] if (sigma == sigma[0]).all() else sigma
        self._metrics = [Minkowski(table.width, scale=1 / spreads) for spreads in distinct]
        self._n_classes = len(sigma)

    @cached_property
    def by_class(self) -> ClassSearch:
        return self._class_search(self._metrics, None)

    @cached_property
    def ties_by_class(self) -> list[Ranker]:
        classes = self._class_search(self._metrics, self.ids_by_class_first())
        return [classes.ranker_for(number) for number in range(self._n_classes)]


class OwnAndOther:
    """Finds each query's nearest prototype in its own class, and in any other, under any `sigma`.

    Ties go to the earlier class, and then to the lower index. If the rows are sorted by class, they
    may be changed in place between searches.
    """

    def __init__(self, rows: Array, class_numbers: Array, n_classes: int) -> None:
        self._rows, self._class_numbers, self._n_classes = rows, class_numbers, n_classes
        self._is_sorted = bool((class_numbers[1:] >= class_numbers[:-1]).all())

    @cached_property
    def _sorted(self) -> SortedClasses:
        order = np.argsort(self._class_numbers, kind="stable").astype(np.int64)
        starts = np.searchsorted(self._class_numbers[order], np.arange(self._n_classes + 1))
        rows = self._rows if self._is_sorted else self._rows[order]
        return SortedClasses(as_rows(rows), order, starts)

    def streams(self, sigma: Array, n_queries: float = np.inf) -> bool:
        """Whether one launch for all the classes can be made, and beats a plan for each."""
        has_codes = 1 / LARGEST_GAIN < sigma.min() <= sigma.max() < LARGEST_GAIN
        can_sort = self._is_sorted or self._rows.nbytes <= TUNING.shard_bytes
        is_small = len(self._rows) < _ROWS_WORTH_A_BUILD * self._n_classes
        is_possible = has_codes and can_sort and sigma.shape[1] <= WIDEST_ROWS
        is_quicker = is_small or n_queries < _QUERIES_WORTH_A_BUILD
        return is_possible and is_quicker and FORCED_ENGINE.get() is None

    def find(
        self,
        queries: Array,
        query_classes: Array,
        sigma: Array,
        run: Run,
        *,
        hidden: Array = _NOTHING_EXCLUDED,
        known: Sides | None = None,
        own_only: bool = False,
    ) -> Sides:
        """For checked queries. `hidden` has the index of a prototype that each one cannot see.

        `known` pairs, which are likely to be near, make a planned search's thresholds tight from
        the start. With `own_only` the queries must be sorted by class, and OTHER may stay vacant.
        """
        query_classes = query_classes.astype(np.int64, copy=False)
        if self.streams(sigma, len(queries)):
            arguments = queries, query_classes, hidden, self._sorted, 1 / sigma
            return stream_classes(*arguments, run, own_only)
        weighted = WeightedPrototypes(self._rows, self._class_numbers, sigma, keep=False)
        distances, indices = known or Sides.vacant(len(queries))
        all_ids, table = weighted.ids_by_class_first(), Table(queries, "X", checked=True)
        ids = np.where(indices == VACANT, VACANT, all_ids.take(indices, mode="clip"))
        best = TopK(distances[OTHER, :, None], ids[OTHER, :, None], NEAREST)
        row_filter = LeaveOut(all_ids[hidden]) if len(hidden) else NO_FILTER

        def swap_sides(rows: Array) -> None:
            for own, other in (distances, ids):
                own[rows], other[rows] = other[rows], own[rows]

        # One search of a class serves every query. It improves the OTHER side, so for its duration
        # the class's own members have their sides swapped.
        for number in run.steps(self._n_classes):
            swap_sides(members := np.flatnonzero(query_classes == number))
            weighted.ties_by_class[number].searcher.search(table, best, row_filter, run)
            swap_sides(members)
        return Sides(distances, weighted.class_first_ids.indices(ids))
