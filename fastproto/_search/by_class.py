"""Searching each class for its own best k: the small classes in one pass, the large ones singly."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastproto._data.labels import class_members
from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import suited
from fastproto._search.collectors.each_class import TopKOfEachClass
from fastproto._search.collectors.sorted_lists import vacant_lists
from fastproto._search.engines.stream.engine import STREAM
from fastproto._search.filters import RowFilter
from fastproto._search.overrides import FORCED_ENGINE
from fastproto._search.ranking import Ranker
from fastproto._search.searcher import Searcher


class ClassResults(NamedTuple):
    """(m, c, k) lists for c of the classes. Those of a class with too few rows end in VACANT."""

    class_numbers: Array
    scores: Array
    ids: Array


class ClassSearch:
    """A table's rows, or those in `members`, by class. All share a metric, or each has one."""

    def __init__(
        self,
        table: Table,
        metrics: Sequence[Metric],
        class_numbers: Array,
        n_classes: int,
        members: Array | None = None,
        *,
        ids: Array | None = None,
        keep: bool,
    ) -> None:
        self._table, self._metrics, self._ids, self._keep = table, metrics, ids, keep
        if members is None:
            self._members = class_members(class_numbers, n_classes)
        else:
            self._members = [members[at] for at in class_members(class_numbers[members], n_classes)]
        self.sizes = np.array([len(rows) for rows in self._members], np.int64)
        self._singles: dict[int, Ranker] = {}

        is_small = self.sizes <= TUNING.small_class_rows
        can_share = len(metrics) == 1 and np.count_nonzero(self.sizes[is_small]) > 1
        self._small = np.flatnonzero(is_small & can_share)
        if can_share:
            rows = np.concatenate([self._members[number] for number in self._small])
            self._together = Searcher(table, metrics[0], rows, ids=ids, keep=keep)
            self._sections = np.append(0, np.cumsum(self.sizes[self._small]))

    def ranker_for(self, number: int) -> Ranker:
        """For one class alone."""
        if number not in self._singles:
            metric, rows = self._metrics[number % len(self._metrics)], self._members[number]
            ranker = Ranker(self._table, metric, rows, ids=self._ids, keep=self._keep)
            self._singles.setdefault(number, ranker)
        return self._singles[number]

    @property
    def most_at_once(self) -> int:
        """The most classes in any one of `search`'s results."""
        return max(1, len(self._small))

    def _shares_a_pass(self, queries: Table) -> bool:
        forced, (metric, *_) = FORCED_ENGINE.get(), suited(self._metrics[0], queries, self._table)
        if not len(self._small) or (forced is not None and not forced.serves_sections):
            return False
        # With no screen for a shared pass, it pays only while each class is too small for a plan.
        pairs = len(queries) * self._sections[-1] / len(self._small)
        is_short = pairs * metric.seconds_per_distance < TUNING.fused_seconds
        return is_short or STREAM.applies(metric)

    def search(
        self, queries: Table, k: int, sign: float, hidden: RowFilter, run: Run
    ) -> Iterator[ClassResults]:
        """Results that cover every class between them. None is longer than its largest class."""
        together = self._small if self._shares_a_pass(queries) else self._small[:0]
        singles = np.setdiff1d(np.arange(len(self.sizes)), together, assume_unique=True).tolist()
        for step in run.steps(len(singles) + bool(len(together))):
            if step < len(singles):
                number = singles[step]
                length = min(k, max(1, int(self.sizes[number])))
                best = self.ranker_for(number).top_k(queries, length, sign, hidden, run)
                yield ClassResults(np.array([number]), best.scores[:, None], best.ids[:, None])
            else:
                length = min(k, int(self.sizes[together].max()))
                lists = TopKOfEachClass(len(queries), self._sections, length, sign, run.workers)
                self._together.search(queries, lists, hidden, run)
                yield ClassResults(together, lists.scores, lists.ids)

    def search_all(
        self, queries: Table, k: int, sign: float, hidden: RowFilter, run: Run
    ) -> tuple[Array, Array]:
        """(m, C, k) scores and ids."""
        shape, scores, ids = (len(queries), len(self.sizes), k), np.empty(0), np.empty(0)
        for found in self.search(queries, k, sign, hidden, run):
            if found.ids.shape == shape:
                return found.scores, found.ids
            if ids.shape != shape:
                scores, ids = vacant_lists(shape, run.workers)
            places = slice(None), found.class_numbers, slice(found.ids.shape[2])
            scores[places], ids[places] = found.scores, found.ids
        return scores, ids
