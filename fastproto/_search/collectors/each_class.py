"""The collector that keeps each query's k best of every class, from rows sorted by class."""

from typing import Any, NamedTuple

from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array
from fastproto._search.collectors.collector import Batch, Collector, Selection
from fastproto._search.collectors.sorted_lists import merge_batch, vacant_lists


class ClassLists(NamedTuple):
    scores: Any  # float64 (m, classes, k), ascending along the last axis
    ids: Any  # int64 (m, classes, k)

    @inline
    def cutoff(self, part: int, query: int) -> float:
        return self.scores[query, part, self.scores.shape[2] - 1]

    @inline
    def keep(self, part: int, query: int, batch: Batch, count: int) -> None:
        merge_batch(self.scores[query, part], self.ids[query, part], batch, count)

    @inline
    def prefetch_query(self, query: int) -> None:
        pass


class TopKOfEachClass(Collector):
    is_ranked = True

    def __init__(self, n_queries: int, sections: Array, k: int, sign: float, workers: int) -> None:
        self.sections, self.k, self.sign = sections, k, sign
        shape = (n_queries, len(sections) - 1, k)
        self.scores, self.ids = vacant_lists(shape, workers)

    @property
    def bytes_per_query(self) -> int:
        return 0  # Jobs work in place, so a record holds nothing of its own.

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> ClassLists:
        assert isinstance(queries, slice) and not may_give_up
        return ClassLists(self.scores[queries], self.ids[queries])

    def commit(self, queries: Selection, record: ClassLists, given_up: Array) -> None:
        pass
