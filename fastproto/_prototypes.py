"""Labelled prototypes under a metric: what the index and the neighbour rules search."""

from __future__ import annotations

import functools

import numpy as np

from fastproto._engines.best import Best
from fastproto._engines.matrix import refuse_overflow
from fastproto._engines.metric import Metric
from fastproto._engines.rules import class_members
from fastproto._engines.searcher import Searcher
from fastproto._engines.table import Table
from fastproto._inputs import Labels, check_count, name_classes
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING

_ADVICE = "Ask for a smaller k, or search the queries in batches."


def class_ranks(codes: Array) -> Array:
    """class * n + row. As a searcher's ids, they make ties go by class and then by row."""
    return codes.astype(np.int64) * len(codes) + np.arange(len(codes))


def check_k(k: int, count: int, leaves_one_out: bool, name: str = "k") -> int:
    k, available = check_count(k, name), count - leaves_one_out
    if k > available:
        others = " other" * leaves_one_out
        raise ValueError(
            f"{name}={k} is too large: there are only {available}{others} prototypes "
            f"(n_samples = {count})."
        )
    return k


def search(
    searcher: Searcher, queries: Table, k: int, sign: float, skip: Array | None, run: Run
) -> tuple[Array, Array]:
    """Sorted (distances, indices). Places that no prototype fills have the index VACANT."""
    best = Best.vacant(len(queries), k, sign)
    if len(queries):
        searcher.improve(best, queries, skip, run)
    return best.finish()


class Prototypes:
    def __init__(self, table: Table, metric: Metric, labels: Labels | None, *, keep: bool) -> None:
        self.table, self.metric, self.labels, self._keep = table, metric, labels, keep
        self.overall = Searcher(table, metric, keep=keep)

    @functools.cached_property
    def by_class(self) -> list[Searcher]:
        if self.labels is None:
            raise ValueError("per_class=True needs the labels that this index was not given.")
        members = class_members(self.labels.codes, len(self.labels.classes))
        return [Searcher(self.table, self.metric, rows, keep=self._keep) for rows in members]

    def find(
        self, queries: Table | None, k: int, sign: float, run: Run, name: str = "k"
    ) -> tuple[Array, Array]:
        """(m, k) distances and indices. Without queries, each prototype against the others."""
        k = check_k(k, len(self.table), queries is None, name)
        queries, skip = self._or_self(queries)
        refuse_oversized((len(queries), k), 16, _ADVICE)
        distances, indices = search(self.overall, queries, k, sign, skip, run)
        refuse_overflow(distances)
        return distances, indices

    def find_per_class(
        self, queries: Table | None, k: int, sign: float, run: Run
    ) -> tuple[Array, Array]:
        """The same within each class, (m, C, k)."""
        k, searchers = check_count(k, "k"), self.by_class
        small = np.array([len(searcher) - (queries is None) < k for searcher in searchers])
        if self.labels is not None and small.any():
            leaving = ", leaving each row out," * (queries is None)
            names = name_classes(self.labels.classes[small])
            raise ValueError(f"k={k} is too large:{leaving[1:]} there are too few rows in {names}.")
        queries, skip = self._or_self(queries)
        shape = (len(queries), len(searchers), k)
        refuse_oversized(shape, 16, _ADVICE)
        distances, indices = np.empty(shape), np.empty(shape, np.int64)
        for span in run.spans(len(queries), TUNING.chunk_bytes // (16 * k)):
            part, skipped = queries.part(span), None if skip is None else skip[span]
            for label in run.steps(len(searchers)):
                found = search(searchers[label], part, k, sign, skipped, run)
                distances[span, label], indices[span, label] = found
        refuse_overflow(distances)
        return distances, indices

    def _or_self(self, queries: Table | None) -> tuple[Table, Array | None]:
        return (self.table, np.arange(len(self.table))) if queries is None else (queries, None)
