"""One chunk of queries against one shard of prototypes, as an engine receives it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from fastproto._data.rows import Rows
from fastproto._jit import TUNING, Array, kernel_list
from fastproto._jit.bulk import compile_missing
from fastproto._jit.compiling import FloatField, Record, inline
from fastproto._jit.signatures import type_of
from fastproto._jit.threads import count_workers
from fastproto._metrics.metric import Metric
from fastproto._search.collectors.collector import Collector
from fastproto._search.filters import RowFilter, Selection

_NO_QUERIES = NO_SECTIONS = np.empty(0, np.int64)


# A warm-up search builds and compiles all that later searches like it could use.
IS_WARMING_UP: ContextVar[bool] = ContextVar("warming up", default=False)


class KernelJob(NamedTuple):
    """A job as compiled code sees it."""

    metric: Record  # has `distance` and, if a screen serves it, `length_of`
    collector: Record  # has `cutoff`, `keep` and `prefetch_query`
    row_filter: Record  # has `allows`
    queries: Rows  # or what else the metric reads, whose `raw` has a row for each too
    prototypes: Rows
    ids: Array  # int64 (n,): the id of the prototype at each of the engine's positions
    sign: FloatField
    rank: int  # k if the collector wants only the best k, else 0
    sections: Array  # int64: the collector's, as positions within this job; empty if it has none


@inline
def id_at(job: KernelJob, position: int) -> int:
    """A prototype's id. In a fused search `ids` may be empty, to mean the positions."""
    return job.ids[position] if len(job.ids) else position


@inline
def part_stop(job: KernelJob, part: int) -> int:
    """The position at which a section ends. Without sections, only a share's own end counts."""
    return job.sections[part + 1] if len(job.sections) else len(job.prototypes.raw)


@inline
def share_of_rows(job: KernelJob, share: int, n_shares: int) -> tuple[int, int, int]:
    """One thread's (first position, stop position, first part). It divides no section."""
    n_rows = len(job.prototypes.raw)
    sections = job.sections
    first, stop = n_rows * share // n_shares, n_rows * (share + 1) // n_shares
    if not len(sections):
        return first, stop, share
    first_part = stop_part = 0
    while sections[stop_part] < stop:
        first_part += sections[stop_part] < first
        stop_part += 1
    return sections[first_part], sections[stop_part], first_part


def compile_fallbacks(job: KernelJob) -> None:
    """Compile the kernels that build nothing, since any may get a later job of this type."""
    compile_missing(kernel_list.fallbacks_for(type_of(job)), count_workers(None))


class Job(NamedTuple):
    metric: Metric
    collector: Collector
    row_filter: RowFilter
    selection: Selection  # Which of the search's queries these are.
    queries: Array  # prepared
    prototypes: Array  # prepared
    ids: Array
    first_row: int = 0  # Where the prototypes start among the dataset's rows.
    check_rows: Callable[[], None] = lambda: None  # Raises if a query or a prototype is bad.
    exact: Record = None  # The metric's record, if it is not just `metric.exact`.

    def run(
        self, search: Callable[[KernelJob], object], parts: int = 1, gave_up: Array | None = None
    ) -> Array:
        """Call an engine's kernels, and commit what they find to the collector.

        `gave_up` has a flag for each query, which the kernels may set. What they found for those
        queries is dropped, and their numbers within this job are returned.
        """
        collector = self.collector
        sections = NO_SECTIONS
        if collector.sections is not None:
            sections = np.minimum(np.maximum(collector.sections - self.first_row, 0), len(self.ids))
        record = collector.begin(self.selection, parts, gave_up is not None)
        exact = self.metric.exact if self.exact is None else self.exact
        kernel_job = KernelJob(
            exact,
            record,
            self.row_filter.record(self.selection),
            self.metric.kernel_rows(self.queries),
            self.metric.kernel_rows(self.prototypes),
            self.ids,
            collector.sign,
            collector.k if collector.is_ranked else 0,
            sections,
        )
        if IS_WARMING_UP.get():
            compile_fallbacks(kernel_job)
        search(kernel_job)
        self.metric.check_record(exact)
        given_up = _NO_QUERIES if gave_up is None else np.flatnonzero(gave_up)
        collector.commit(self.selection, record, given_up)
        return given_up

    def share_out(self, query_seconds: float, workers: int, least_queries: int) -> tuple[int, int]:
        """How threads divide this job: (blocks of queries, parts of the prototypes).

        They divide the prototypes only if there are not `least_queries` for each of them.
        """
        n_queries = len(self.queries)
        workers = max(1, min(workers, int(n_queries * query_seconds / TUNING.task_seconds)))
        if workers == 1 or n_queries >= least_queries * workers or not self.collector.allows_parts:
            return workers, 1
        by_memory = TUNING.buffer_bytes // max(1, n_queries * self.collector.bytes_per_query)
        worth_merging = len(self.ids) // (4 * self.collector.k)
        parts = max(1, min(workers, worth_merging, by_memory))
        return min(n_queries, workers // parts), parts
