"""The contract for a collector: what is kept of the pairs that an engine verifies.

A pair's *score* is its distance times the collector's `sign`, so a lower score is always better.

A collector has a Python side, `Collector`, and a compiled side: the record that `Collector.begin`
makes, which has the methods declared below. When queries are few, threads divide the prototypes
instead, and the record keeps separate results for each *part* of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from fastproto._data.table import Table
from fastproto._jit import Array, Run
from fastproto._jit.compiling import ArrayField, Record, optional_record_method, record_method
from fastproto._jit.memory import scratch
from fastproto._metrics.metric import Metric
from fastproto._search.filters import RowFilter, Selection

NEAREST, FURTHEST = 1.0, -1.0
SPARE_PLACES = 8


class Batch(NamedTuple):
    """A worker's newly verified pairs. `ids` has twice the room, which a collector may use.

    Both have SPARE_PLACES more, so that they can be read in whole vectors.
    """

    scores: ArrayField
    ids: ArrayField


def make_batches(workers: int, size: int) -> Batch:
    return Batch(
        scratch(workers, size + SPARE_PLACES), scratch(workers, 2 * (size + SPARE_PLACES), np.int64)
    )


@record_method
def cutoff(record: Record, part: int, query: int) -> float:
    """The worst score that could still be kept.

    It never rises, and engines set thresholds by it.
    """
    raise NotImplementedError


@record_method
def keep(record: Record, part: int, query: int, batch: Batch, count: int) -> None:
    """Take the batch's first `count` pairs. Each is new, and within a cutoff given earlier."""
    raise NotImplementedError


@optional_record_method
def has_add_count(record: Record) -> bool:
    """A constant, so that the code for counting is compiled only for records that can count."""
    return False


@optional_record_method
def add_count(record: Record, part: int, query: int, count: int) -> None:
    """Add `count` unverified matches to the query's total, if the collector `only_counts`."""


@optional_record_method
def prefetch_query(record: Record, query: int) -> None:
    """A hint that this query will soon come up in part 0."""


@optional_record_method
def queries_for(record: Record, part: int, queries: range) -> range:
    """Which of these queries want anything from this section. An engine may skip the others."""
    return queries


class SearchedRows(Protocol):
    """The prototypes, for a collector that samples them to size its storage."""

    table: Table
    metric: Metric

    def __len__(self) -> int: ...

    def block(self, rows: slice | Array, run: Run) -> Array: ...


FusedResult = tuple[Array, Array]  # (m, k) scores and ids.


class Collector:
    """The results so far for every query of a search.

    One collector may be passed to several datasets in turn, as it is to an index's segments. Or
    each may fill its own, as Dask blocks do, and those are then merged.
    """

    sign: float
    # How many pairs a query keeps or, if that is not fixed, is expected to keep.
    k: int
    # Whether only the best k are wanted. Engines can then tighten a threshold from approximate
    # distances, ahead of the cutoff.
    is_ranked: bool
    # Whether only the number of pairs within a fixed cutoff is wanted. Engines may then give it to
    # `add_count`, instead of giving the pairs to `keep`.
    only_counts = False
    # The boundaries of the parts, if the collector chooses them, as it does to keep a list for each
    # class. No query may then be given up.
    sections: Array | None = None
    sections_per_query: int | None = None  # How many a query meets, if not all.
    allows_parts = True  # Whether several threads may search for one query.

    # The life of one planned search.

    def open(self, rows: SearchedRows, search: Search, run: Run) -> None:
        """Allocate what a search of these rows needs."""

    def begin(self, queries: Selection, parts: int, may_give_up: bool) -> Record:
        """The record for one job, in which these queries are numbered from 0.

        It may work on this collector's own arrays, if `commit` can then undo what it must.
        """
        raise NotImplementedError

    def commit(self, queries: Selection, record: Record, given_up: Array) -> None:
        """Take in what the record kept, except for the job's queries that are in `given_up`."""
        raise NotImplementedError

    def close(self) -> Array | None:
        """The queries that must be searched again, if there was no room for their results."""
        return None

    @property
    def bytes_per_query(self) -> int:
        """What one part of a record holds for one query."""
        return 16 * self.k

    # Results from several datasets.

    def cutoffs(self, queries: Array) -> Array:
        """The worst score that each of these queries could still keep."""
        return np.full(len(queries), np.inf)

    def worst_ids(self, queries: Array) -> Array:
        """If it `is_ranked`: the id that has each query's cutoff, which a tie must be below."""
        raise NotImplementedError

    def compact(self, run: Run) -> None:
        """Drop all but the results, before they are merged or sent to another process."""

    def merge(self, other: Self) -> Self:
        """A new collector with the results of both, which have searched different prototypes."""
        raise NotImplementedError

    # A fused search fills sorted lists. A collector need not accept those.

    def list_shape(self, n_rows: int) -> tuple[int, float] | None:
        """The length and the first cutoff of lists that could hold its results among so many."""
        return None

    def add_lists(self, found: FusedResult, n_rows: int, only: Array | None) -> bool:
        """Take such lists for all the queries, or `only` some. False if they were too short."""
        raise NotImplementedError


class Search(NamedTuple):
    """One call's arguments, as the planner and the scheduler pass them on."""

    queries: Table
    collector: Collector
    row_filter: RowFilter
    remaining: Array | None = None  # The indices of the queries still to do, if not all.

    @property
    def n_queries(self) -> int:
        return len(self.queries if self.remaining is None else self.remaining)

    @property
    def query_indices(self) -> Array:
        return np.arange(len(self.queries)) if self.remaining is None else self.remaining

    def select(self, span: slice) -> Selection:
        """Some of the queries that remain, as indices into `queries`."""
        return span if self.remaining is None else self.remaining[span]

    def blocks(self, run: Run, most_rows: int | None = None) -> Iterator[tuple[slice, Array]]:
        """The queries that remain, unprepared, as (span among those, block)."""
        step = min(self.queries.stream_rows, most_rows or self.n_queries)
        for span in run.without_progress().spans(self.n_queries, step):
            yield span, self.queries.block(self.select(span), run)

    def only(self, places: Array) -> Search:
        """The same search for the queries at these places among those that remain."""
        return self._replace(remaining=places if self.remaining is None else self.remaining[places])
