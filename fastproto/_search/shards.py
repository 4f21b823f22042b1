"""Prototypes cut into shards, and what engines have built on them."""

import os
import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.compiling import Record
from fastproto._jit.run import even_step
from fastproto._metrics.metric import Metric
from fastproto._search.engine import BuiltEngine, Engine, SearchPlan

# A shard that is used once should stay in cache from its build to its search, unless the queries
# are so many that the search is most of the work.
_SHARD_BYTES_PER_QUERY = 2**16
_STREAMS_PER_SHARD = 8


class Shard(NamedTuple):
    rows: Array  # prepared, or float16 if the metric `reads_halves`
    ids: Array  # by the engine's positions
    engine: BuiltEngine
    first_row: int
    exact: Record = None  # The metric's record for these rows, if they need one of their own.

    def as_queries(self, metric: Metric, workers: int) -> Array:
        """The shard's rows, for a symmetric search. Queries cannot be float16."""
        if self.rows.dtype != np.float16:
            return self.rows
        return metric.prepare(self.rows.astype(np.float32), workers, queries=True)


class Shards:
    """A table's rows, or those of them in `members`.

    A row's id is its entry in `ids`, or else its index in the table. If it `is_reused`, built
    shards stay for the next call, unless the table is too large to copy.
    """

    def __init__(
        self,
        table: Table,
        metric: Metric,
        members: Array | None,
        ids: Array | None,
        is_reused: bool,
    ) -> None:
        self.table = table
        self.metric = metric
        self._members = members
        self._ids = ids
        self.is_reused = is_reused and not table.is_too_large_to_copy
        self._keeps_halves = table.holds_halves and metric.reads_halves
        # None records that the engine declined the rows.
        self._kept: dict[tuple[Engine, Hashable, range], Shard | None] = {}
        self.findings: dict[Hashable, Any] = {}  # See `PlanningContext`.
        self._built: set[tuple[Engine, Hashable]] = set()
        # By process, since a forked child must not inherit a lock that a lost thread holds.
        self._locks: dict[int, threading.Lock] = {}

    def __len__(self) -> int:
        return len(self.table if self._members is None else self._members)

    @property
    def are_whole_table(self) -> bool:
        return self._members is None

    def indices_of(self, span: slice) -> Array:
        """Where these rows are in the table."""
        if self._members is None:
            return np.arange(span.start, span.stop, dtype=np.int64)
        return self._members[span]

    def ids_of(self, indices: Array) -> Array:
        return indices if self._ids is None else self._ids[indices]

    def places_by_id(self) -> range | Array:
        """The rows in order of their ids."""
        if self._members is None and self._ids is None:
            return range(len(self))
        return np.argsort(self.ids_of(self.indices_of(slice(0, len(self)))), kind="stable")

    def are(self, queries: Table) -> bool:
        """Whether these queries are the prototypes themselves."""
        return self._members is None and queries.is_same(self.table)

    def block(self, rows: slice | Array, run: Run, *, skips_check: bool = False) -> Array:
        table = self.table.unchecked() if skips_check else self.table
        return table.block(rows if self._members is None else self._members[rows], run)

    def blocks(
        self, rows: range | Array, run: Run, most_rows: int | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """These rows, as (span within `rows`, block)."""
        step = min(self.table.stream_rows, most_rows or len(rows))
        for span in run.without_progress().spans(len(rows), step):
            some = rows[span]
            yield (
                span,
                self.block(slice(some.start, some.stop) if isinstance(some, range) else some, run),
            )

    def subset(self, places: Array, *, is_reused: bool) -> "Shards":
        members = places if self._members is None else self._members[places]
        return Shards(self.table, self.metric, members, self._ids, is_reused)

    def under(self, metric: Metric) -> "Shards":
        return Shards(self.table, metric, self._members, self._ids, self.is_reused)

    @property
    def are_read_in_place(self) -> bool:
        """Whether an engine that builds nothing needs no copy of them."""
        is_readable = self.table.is_native or self._keeps_halves
        return is_readable and self._members is None and not self.metric.copies_rows

    @property
    def has_codes(self) -> bool:
        return any(not engine.builds_nothing for engine, _ in list(self._built))

    def prepares_at_each_call(self, plan: SearchPlan) -> bool:
        """Whether the plan needs a prepared copy of float16 rows, which is too large to keep."""
        return self._keeps_halves and self.metric.copies_rows and plan.engine.builds_nothing

    def has_built(self, plan: SearchPlan) -> bool:
        return (plan.engine, plan.build_key) in self._built

    def rows_per_shard(self, plan: SearchPlan, n_rows: int, n_queries: int) -> int:
        table, metric = self.table, self.metric
        built_bytes = plan.engine.bytes_per_row(plan, metric)
        row_bytes = 8 + built_bytes + 8 * metric.prepared_width * metric.copies_rows
        if self._members is not None or not table.is_native:
            row_bytes += table.row_bytes
        budget = TUNING.kept_shard_bytes if self.is_reused else TUNING.shard_bytes
        if not (self.is_reused or plan.engine.prefers_large_shards):
            budget = min(budget, max(TUNING.stream_bytes, n_queries * _SHARD_BYTES_PER_QUERY))
        most = budget // row_bytes
        if not built_bytes:  # Rows that are checked or copied must stay in cache until their use.
            is_read_once = plan.skips_check and self.are_read_in_place
            most = min(most, table.stream_rows * (_STREAMS_PER_SHARD if is_read_once else 1))
        return even_step(n_rows, most)

    def fit_in_one(self, plan: SearchPlan) -> bool:
        return self.rows_per_shard(plan, len(self), len(self)) == len(self)

    def get(self, rows: range, plan: SearchPlan, run: Run) -> Shard | None:
        """These rows, built for the plan. None if its engine declines them."""
        if not self.is_reused or self.prepares_at_each_call(plan):
            return self._build(rows, plan, run)
        key = plan.engine, plan.build_key, rows
        if key not in self._kept:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if key not in self._kept:  # Another thread may have built it meanwhile.
                    self._kept[key] = self._build(rows, plan, run)
                    if self._kept[key] is not None:
                        self._built.add(key[:2])
        return self._kept[key]

    def _build(self, rows: range, plan: SearchPlan, run: Run) -> Shard | None:
        span = slice(rows.start, rows.stop)
        metric = self.metric
        exact = None
        if self._keeps_halves and not self.prepares_at_each_call(plan):
            source = kept = self.table.values[
                span if self._members is None else self._members[span]
            ]
            if not plan.engine.builds_nothing:  # It builds on a wider copy, which is then dropped.
                source = metric.prepare(kept.astype(np.float32), run.workers, queries=False)
                exact = metric.exact_for_halves(source)
        else:
            block = self.block(span, run, skips_check=plan.skips_check)
            source = kept = metric.prepare(block, run.workers, queries=False)
        if (engine := plan.engine.build(plan, metric, source, run.workers)) is None:
            return None
        if engine.order is None:
            indices = self.indices_of(span)
        elif self._members is None:
            indices = np.add(engine.order, rows.start, dtype=np.int64)
        else:
            indices = self._members[span][engine.order]
        return Shard(kept, self.ids_of(indices), engine, rows.start, exact)
