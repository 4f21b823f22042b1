"""The one search: shards of prototypes against chunks of queries, each step of bounded size."""

from typing import NamedTuple

import numpy as np

from fastproto._engines import planner
from fastproto._engines.best import Best
from fastproto._engines.metric import Metric
from fastproto._engines.table import Table, is_mapped
from fastproto._engines.tuning import TUNING
from fastproto._kernels.collect import Job
from fastproto._kernels.rows import Rows, as_rows
from fastproto._runtime.memory import Array
from fastproto._runtime.run import Run, ceil_div

_EXPECTED_USES = 50  # How many calls a kept index is assumed to serve.


class _Shard(NamedTuple):
    rows: Rows
    ids: Array
    engine: planner.Engine


class Searcher:
    """Searches a table's rows, or those of them in `members`.

    A row is reported by its entry in `ids`, or else its index, and ties go to the lower.
    With `keep`, prepared shards stay for the next call, unless they come from a large memory map.
    """

    def __init__(
        self,
        table: Table,
        metric: Metric,
        members: Array | None = None,
        *,
        ids: Array | None = None,
        keep: bool,
    ) -> None:
        self.table, self.metric, self.members, self._ids = table, metric, members, ids
        too_large = is_mapped(table.values) and 8 * table.values.size > TUNING.shard_bytes
        self._keep = keep and not too_large
        self._shards: dict[tuple[str, int, int], _Shard] = {}

    def __len__(self) -> int:
        return len(self.table if self.members is None else self.members)

    def improve(self, best: Best, queries: Table, skip: Array | None, run: Run) -> None:
        """Offer every prototype to each query's heap, except the one whose index it skips."""
        norm, k = self.metric.norm, best.scores.shape[1]
        uses = _EXPECTED_USES if self._keep else 1
        name = planner.choose(norm, len(self), len(queries), k, uses)
        widest = max(len(norm.scale), queries.width)
        for span in run.spans(len(self), self._shard_rows(name)):
            shard = self._shard(name, span, run)
            by_time = TUNING.step_seconds * run.workers / shard.engine.seconds_per_query(k)
            step = max(1, int(min(by_time, TUNING.chunk_bytes / (8 * widest + 16))))
            for chunk in run.spans(len(queries), _even(len(queries), step)):
                block = self.metric.prepare(queries.block(chunk, run), run.workers, queries=True)
                skipped = np.full(len(block), -1) if skip is None else skip[chunk]
                heaps = best.scores[None, chunk], best.indices[None, chunk]
                job = Job(norm, as_rows(block), shard.rows, shard.ids, skipped, best.sign, *heaps)
                shard.engine.search(job, run.workers)
            queries.checked = True
            del shard, job  # Let go of this shard before the next is made.

    def _shard_rows(self, name: str) -> int:
        table, norm = self.table, self.metric.norm
        copied = self.members is not None or not table.is_native
        size = 8 + planner.bytes_per_row(name, norm) + copied * table.width * table.dtype.itemsize
        size += self.metric.changes_rows * 8 * len(norm.scale)
        most = (TUNING.kept_shard_bytes if self._keep else TUNING.shard_bytes) // size
        return _even(len(self), max(1, min(most, table.stream_rows) if name == "direct" else most))

    def _shard(self, name: str, span: slice, run: Run) -> _Shard:
        key = name, span.start, span.stop
        if (shard := self._shards.get(key)) is None:
            ids = np.arange(span.start, span.stop) if self.members is None else self.members[span]
            block = self.table.block(span if self.members is None else ids, run)
            rows = self.metric.prepare(block, run.workers, queries=False)
            engine = planner.build(name, self.metric.norm, rows, run.workers)
            shard = _Shard(as_rows(rows), ids if self._ids is None else self._ids[ids], engine)
            if self._keep:
                self._shards[key] = shard
        return shard


def _even(total: int, most: int) -> int:
    """The step, at most `most`, that covers `total` without a small last piece."""
    return ceil_div(total, max(1, ceil_div(total, most)))
