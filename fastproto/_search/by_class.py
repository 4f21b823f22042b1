"""Rows divided into datasets by class: one for all the small classes, and one for each large."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastproto._data.labels import class_members
from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.collectors.top_k import TopK, TopKPerSection
from fastproto._search.dataset import Dataset
from fastproto._search.filters import RowFilter
from fastproto._search.planner import may_use_sections, screens_without_building


class RowIds(NamedTuple):
    """Ids that hold a row's index and its class number, so that both come out of a search.

    Equal distances go to the lower id, so the part that comes first decides ties.
    """

    n_rows: int
    n_classes: int
    class_first: bool

    def pack(self, indices: Array, class_numbers: Array) -> Array:
        if self.class_first:
            return class_numbers.astype(np.int64) * self.n_rows + indices
        return indices * self.n_classes + class_numbers.astype(np.int64)

    def class_numbers(self, ids: Array) -> Array:
        return ids // self.n_rows if self.class_first else ids % self.n_classes

    def indices(self, ids: Array) -> Array:
        """VACANT stays as it is."""
        indices = ids % self.n_rows if self.class_first else ids // self.n_classes
        return np.where(ids == VACANT, VACANT, indices)


class ClassPartition:
    """A table's rows, or those in `members`, by class. All share a metric, or each has one.

    The other arguments are those of `Dataset`.
    """

    def __init__(
        self,
        table: Table,
        metrics: Sequence[Metric],
        class_numbers: Array,
        n_classes: int,
        members: Array | None = None,
        *,
        ids: Array | None = None,
        is_reused: bool = False,
    ) -> None:
        self._dataset_of = functools.partial(Dataset, table, ids=ids, is_reused=is_reused)
        self._metrics = metrics
        if members is None:
            self._members = class_members(class_numbers, n_classes)
        else:
            self._members = [members[at] for at in class_members(class_numbers[members], n_classes)]
        self.sizes = np.array([len(rows) for rows in self._members], np.int64)
        self._singles: dict[int, Dataset] = {}

        is_small = self.sizes <= TUNING.small_class_rows
        can_share = len(metrics) == 1 and np.count_nonzero(self.sizes[is_small]) > 1
        self._small = np.flatnonzero(is_small & can_share)
        if can_share:
            rows = np.concatenate([self._members[number] for number in self._small])
            self._together = self._dataset_of(metrics[0], rows)
            self._sections = np.append(0, np.cumsum(self.sizes[self._small]))

    def one_class(self, number: int) -> Dataset:
        if number not in self._singles:
            metric = self._metrics[number % len(self._metrics)]
            self._singles.setdefault(number, self._dataset_of(metric, self._members[number]))
        return self._singles[number]

    @property
    def most_at_once(self) -> int:
        """The most classes in any one of the results of `top_k`."""
        return max(1, len(self._small))

    def _shares_a_pass(self, queries: Table) -> bool:
        if not (len(self._small) and may_use_sections()):
            return False
        # With no screen for a shared pass, it pays only while each class is too small for a plan.
        metric = self._together.view_for(queries)[0].metric
        pairs = len(queries) * self._sections[-1] / len(self._small)
        is_short = pairs * metric.seconds_per_distance < TUNING.fused_seconds
        return is_short or screens_without_building(metric)

    def top_k(
        self, queries: Table, k: int, sign: float, row_filter: RowFilter, run: Run
    ) -> Iterator[tuple[Array, TopK]]:
        """Yield (class numbers, a list for each query and class), a few classes at a time.

        No list is longer than the largest of its classes.
        """
        together = self._small if self._shares_a_pass(queries) else self._small[:0]
        singles = np.setdiff1d(np.arange(len(self.sizes)), together, assume_unique=True)
        for step in run.steps(len(singles) + bool(len(together))):
            numbers = singles[step : step + 1] if step < len(singles) else together
            length = min(k, max(1, int(self.sizes[numbers].max())))
            if step < len(singles):
                dataset = self.one_class(int(numbers[0]))
                best = TopK(len(queries), length, sign)
            else:
                dataset = self._together
                best = TopKPerSection(len(queries), self._sections, length, sign)
            dataset.search(queries, best, row_filter, run)
            yield numbers, best

    def top_k_of_all(
        self, queries: Table, k: int, sign: float, row_filter: RowFilter, run: Run
    ) -> TopK:
        """A list of k for each query and then each class."""
        shape = len(queries), len(self.sizes), k
        whole = TopK(shape[0] * shape[1], k, sign)
        for numbers, best in self.top_k(queries, k, sign, row_filter, run):
            best.allocate()
            if (len(numbers), best.k) == shape[1:]:
                return TopK.of(best.scores, best.ids, sign)
            whole.allocate(run.workers)
            for every, own in (whole.scores, best.scores), (whole.ids, best.ids):
                every.reshape(shape)[:, numbers, : best.k] = own.reshape(-1, len(numbers), best.k)
        return whole.allocate()
