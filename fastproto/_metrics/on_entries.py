"""A metric on the stored entries of sparse rows, and the choice between that and dense blocks."""

import dataclasses
import math
from typing import Any

from fastproto._data.sparse_table import StoredEntries
from fastproto._data.table import Table
from fastproto._jit import COSTS, cached_property
from fastproto._metrics.metric import Metric, OverlapScreen
from fastproto._sparse.lists import OverlapMatrix
from fastproto._sparse.overlap import Overlap, prepared

# Against dense prototypes, sparse queries that are narrower than this are quicker as dense blocks.
_WIDE_QUERIES = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class OnEntries(Metric):
    """The metric `dense`, for blocks that are `Entries`. It is never saved."""

    dense: Metric
    entries_per_row: float  # of the prototypes

    @property
    def sparse_kind(self) -> int:
        assert self.dense.sparse_kind is not None
        return self.dense.sparse_kind

    @property
    def exact(self) -> Overlap:
        return Overlap(self.sparse_kind)

    @cached_property
    def screen(self) -> OverlapScreen:
        return OverlapScreen(self.sparse_kind)

    @property
    def seconds_per_distance(self) -> float:
        return COSTS.distance + 2 * self.entries_per_row * COSTS.merged_entry

    @property
    def prepared_width(self) -> int:
        return math.ceil(self.entries_per_row)

    @property
    def copies_rows(self) -> bool:
        """A `StoredEntries` table counts the prepared entries in its own `row_bytes`."""
        return False

    @property
    def degree(self) -> int | None:
        return self.dense.degree

    def check_values(self, block: Any) -> None:
        if len(block.values):
            self.dense.check_values(block.values)

    def prepare(self, block: Any, workers: int, *, queries: bool) -> Any:
        self.check_values(block)
        return prepared(self.sparse_kind, block, workers)

    def kernel_rows(self, prepared: Any) -> Any:
        return prepared.record

    def matrix_to(self, prepared: Any) -> OverlapMatrix:
        return OverlapMatrix(self.sparse_kind, prepared)


def reads_entries(metric: Metric, queries: Table, prototypes: Table) -> bool:
    """Whether distances between these tables are taken from their stored entries.

    The two ways round differently, so the queries' number and values have no say in it.
    """
    is_sparse = prototypes.is_mostly_zeros or (queries.is_sparse and queries.width >= _WIDE_QUERIES)
    return is_sparse and metric.sparse_kind is not None


def on_entries(metric: Metric, prototypes: Table) -> OnEntries:
    if isinstance(metric, OnEntries):
        return metric
    return OnEntries(metric.width, metric, prototypes.entries_per_row)


def as_searched(metric: Metric, queries: Table, prototypes: Table) -> tuple[Metric, Table, Table]:
    """The metric and both tables, converted to stored entries if `reads_entries` says so."""
    if not reads_entries(metric, queries, prototypes):
        return metric, queries, prototypes
    return on_entries(metric, prototypes), StoredEntries.of(queries), StoredEntries.of(prototypes)
