"""Getting an index's segments ready for service, and keeping them so as they change."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_table
from fastproto._index.segment import Segment
from fastproto._index.snapshot import Snapshot
from fastproto._jit import TUNING, Run
from fastproto._jit.memory import refuse_oversized
from fastproto._metrics.on_entries import as_searched
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.top_k import SIZE_ADVICE, TopK
from fastproto._search.dataset import Dataset, find_top_k, warm_up_on
from fastproto._search.filters import NO_FILTER, Restricted, Restrictions
from fastproto._search.planner import LARGEST_WARM_UP_BATCH

# It hides nothing. The planned search must be warmed up even where a fused one would serve.
_NEVER_FUSED = copy.copy(NO_FILTER)
_NEVER_FUSED.may_fuse = False
# It hides nothing either. A mask searches all the rows, and never a subset kept without repeats.
_LIKE_A_MASK = Restricted(Restrictions())
_LIKE_A_MASK.lasting_key = None


class Demand(NamedTuple):
    """Nearest searches for up to k rows, by up to `batch_size` queries at a time."""

    k: int
    batch_size: int

    def covers(self, k: int, n_queries: int) -> bool:
        return k <= self.k and n_queries <= self.batch_size


def _search_with_each_filter(segment: Segment, k: int, run: Run, rows: Any) -> None:
    queries = as_table(rows, "queries", allows_nan=segment.table.allows_nan)
    for row_filter in (_NEVER_FUSED, Restricted(Restrictions()), _LIKE_A_MASK):
        segment.dataset.search(queries, TopK(len(queries), k, NEAREST), row_filter, run)
    # Small segments and gathered rows have fused searches.
    one_row = Dataset(segment.table.take(np.zeros(1, int)), segment.metric)
    find_top_k(one_row, queries.chunk(slice(1)), 1, NEAREST, run)


def _prepare_segment(segment: Segment, demand: Demand, run: Run) -> None:
    search = functools.partial(_search_with_each_filter, segment, demand.k, run)
    warm_up_on(search, segment.table.values, demand.batch_size, run)
    if segment.can_have_box:
        segment.floors(segment.table.chunk(slice(1)), run)
    if segment.labels is not None:
        _ = segment.members, segment.class_numbers  # Label filters use these.


def prepare_all(snapshot: Snapshot, demand: Demand, run: Run) -> None:
    refuse_oversized((min(demand.batch_size, LARGEST_WARM_UP_BATCH), demand.k), 16, SIZE_ADVICE)
    for step in run.steps(len(snapshot.parts)):
        _prepare_segment(snapshot.parts[step].segment, demand, run)


def prepare_new_segments(new: Snapshot, old: Snapshot, demand: Demand, run: Run) -> None:
    """A segment that is quick to search as it is gets nothing built, since it will not last.

    But if the index was empty, it may have had no warm-up to compile its kernels.
    """
    known = {part.segment for part in old.parts}
    for part in (part for part in new.parts if part.segment not in known):
        table = part.segment.table
        metric = as_searched(part.segment.metric, table, table)[0]
        seconds = demand.batch_size * part.n_rows * metric.seconds_per_distance
        if not (part.is_small and seconds <= TUNING.fused_seconds and old.parts):
            _prepare_segment(part.segment, demand, run)
