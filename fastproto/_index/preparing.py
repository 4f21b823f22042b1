"""Getting an index's segments ready for service, and keeping them so as they change."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_table
from fastproto._data.table import LARGEST_VALUE, Table
from fastproto._index.segment import Segment
from fastproto._index.snapshot import Snapshot
from fastproto._jit.memory import refuse_oversized
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.on_entries import suited
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import LONGEST_SHORT_LIST
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import NO_FILTER, Restricted, Restrictions
from fastproto._search.pinned import LARGEST_REHEARSED_BATCH
from fastproto._search.preparing import rehearse
from fastproto._search.prototypes import SIZE_ADVICE
from fastproto._search.ranking import Ranker


class Demand(NamedTuple):
    """Nearest searches for up to k rows, by up to `batch_size` queries at a time."""

    k: int
    batch_size: int

    def covers(self, k: int, n_queries: int) -> bool:
        return k <= self.k and n_queries <= self.batch_size


def _search_every_way(segment: Segment, k: int, run: Run, rows: Any) -> None:
    queries = as_table(rows, "queries", allows_nan=segment.table.allows_nan)
    for hidden in (NO_FILTER, Restricted(Restrictions())):
        segment.ranker.search(TopK.empty(len(queries), k, NEAREST), queries, hidden, run)
    # Small segments and gathered rows take the shortcut, which has two kinds of list.
    for length in {1, min(k, LONGEST_SHORT_LIST + 1)}:
        few_rows = Ranker(segment.table.take(np.zeros(length, int)), segment.metric, keep=False)
        few_rows.top_k(queries.chunk(slice(LONGEST_SHORT_LIST)), length, NEAREST, NO_FILTER, run)


def _prepare_segment(segment: Segment, demand: Demand, run: Run) -> None:
    search = functools.partial(_search_every_way, segment, demand.k, run)
    rehearse(search, segment.table.values, demand.batch_size, run)
    if segment.can_have_box:
        beyond = Table(np.full((1, segment.table.width), LARGEST_VALUE), "queries")
        segment.box(run).floors(segment.metric, beyond, run.without_progress())
    if segment.labels is not None:
        _ = segment.members, segment.class_numbers  # Label filters use these.


def prepare_all(snapshot: Snapshot, demand: Demand, run: Run) -> None:
    refuse_oversized((min(demand.batch_size, LARGEST_REHEARSED_BATCH), demand.k), 16, SIZE_ADVICE)
    for step in run.steps(len(snapshot.parts)):
        _prepare_segment(snapshot.parts[step].segment, demand, run)


def prepare_new_segments(new: Snapshot, old: Snapshot, demand: Demand, run: Run) -> None:
    """A segment that is quick to search as it is gets nothing built, since it will not last.

    But if the index was empty, it may have had no rehearsal to compile its kernels.
    """
    known = {part.segment for part in old.parts}
    for part in (part for part in new.parts if part.segment not in known):
        table = part.segment.table
        metric = suited(part.segment.metric, table, table)[0]
        seconds = demand.batch_size * part.n_rows * metric.seconds_per_distance
        if not (part.is_small and seconds <= TUNING.fused_seconds and old.parts):
            _prepare_segment(part.segment, demand, run)
