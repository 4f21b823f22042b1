"""One task of a streamed search, which is some queries against a share of the prototypes.

Each kernel variant is a record, so that only the one which a plan chooses gets compiled.
"""

import math
from typing import NamedTuple

from fastproto._data.table import all_in_range
from fastproto._dense.distances import for_section
from fastproto._jit import Array
from fastproto._jit.compiling import Record, inline, record_method
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._search.collectors.collector import queries_for
from fastproto._search.collectors.sorted_lists import clear_lists, has_infinite_score
from fastproto._search.engines.stream.key_rows import CHUNK
from fastproto._search.engines.stream.layout import Layout, Space, space_in
from fastproto._search.engines.stream.query_per_lane import stream_query_per_lane
from fastproto._search.engines.stream.verify import verify_marked
from fastproto._search.job import KernelJob, share_of_rows


@record_method
def search_share(
    variant: Record, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
) -> bool:
    """Run one task. Returns False if some row had no code, as one with a bad value has not.

    Such a row's pairs are all verified, so the result is right whenever the rows are.
    """
    raise NotImplementedError


class QueryPerLane(NamedTuple):
    """A query in each vector lane, so that top-k selection serves many at once."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_query_per_lane(
            job, layout, space, queries, share_of_rows(job, share, layout.shares)
        )


class EachSection(NamedTuple):
    """`QueryPerLane` on one section after another, each under its own weights."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        all_have_codes = True
        for part in range(len(job.sections) - 1):
            own_queries = queries_for(job.collector, part, queries)
            section = KernelJob(
                for_section(job.metric, part),
                job.collector,
                job.row_filter,
                job.queries,
                job.prototypes,
                job.ids,
                job.sign,
                job.rank,
                job.sections,
            )
            if own_queries.start < own_queries.stop:
                rows = job.sections[part], job.sections[part + 1], part
                all_have_codes &= stream_query_per_lane(section, layout, space, own_queries, rows)
        return all_have_codes


class Unscreened(NamedTuple):
    """Verifies every pair. It serves other norms, and rows that are too few to screen."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        first_row, stop_row, part = share_of_rows(job, share, layout.shares)
        for first in range(first_row, stop_row, layout.range_rows):
            size = min(layout.range_rows, stop_row - first)
            n_marks = 0
            for start in range(0, size, CHUNK):
                space.marks[n_marks] = start << CHUNK | (1 << min(CHUNK, size - start)) - 1
                n_marks += 1
            for query in queries:
                verify_marked(job, layout, space, query, part, first, n_marks)
        are_sound = all_in_range(job.prototypes, first_row, stop_row)
        return are_sound and all_in_range(job.queries, queries.start, queries.stop)


@Kernel
def stream(
    task: int,
    worker: int,
    job: KernelJob,
    layout: Layout,
    variant: Record,
    scratch: Array,
    ceiling: float,
) -> bool:
    """Returns True if some value may be bad.

    A fused search passes empty memory as its lists, with their first cutoff as `ceiling`. A
    distance that overflows then counts as bad too. Any other search passes NaN.
    """
    space = space_in(scratch, worker, layout)
    block, share = divmod(task, layout.shares)
    queries = task_rows(block, layout.task_queries, len(job.queries.raw))
    is_fused = not math.isnan(ceiling)
    if is_fused:
        clear_lists(job.collector, share, queries, ceiling)
    space.exactness[0] = -1
    is_sound = search_share(variant, job, layout, space, queries, share)
    return not is_sound or (is_fused and has_infinite_score(job.collector, share, queries))
