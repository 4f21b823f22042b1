"""One task of a streamed search, which is some queries against a share of the prototypes.

There are five ways to do it. Each is a record, so that only the one taken gets compiled.
"""

from typing import Any, NamedTuple

from fastproto._data.table import all_in_range
from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array
from fastproto._jit.parallel import task_rows
from fastproto._jit.records import record_method
from fastproto._search.engines.stream.key_rows import CHUNK
from fastproto._search.engines.stream.layout import Layout, Space, space_in
from fastproto._search.engines.stream.products import stream_products
from fastproto._search.engines.stream.query_major import stream_query_major
from fastproto._search.engines.stream.query_per_lane import stream_query_per_lane
from fastproto._search.engines.stream.single_query import stream_single_query
from fastproto._search.engines.stream.verify import verify_marked
from fastproto._search.job import KernelJob, share_of_rows


@record_method
def search_share(
    variant: Any, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
) -> bool:
    """Returns False if some row had no code, as one with a bad value never has.

    Such a row's pairs are all verified, so the result is right whenever the rows are.
    """
    raise NotImplementedError


class QueryMajor(NamedTuple):
    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_query_major(job, layout, space, queries, share)


class SingleQuery(NamedTuple):
    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_single_query(job, layout, space, queries, share)


class QueryPerLane(NamedTuple):
    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_query_per_lane(job, layout, space, queries, share)


class InnerProducts(NamedTuple):
    """The only way for the inner product."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_products(job, layout, space, queries, share)


class Unscreened(NamedTuple):
    """For a norm that is not Euclidean, or rows that are too few to screen."""

    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        first_row, stop_row, part = share_of_rows(job, share, layout.shares)
        for first in range(first_row, stop_row, layout.range_rows):
            size, n_marks = min(layout.range_rows, stop_row - first), 0
            for start in range(0, size, CHUNK):
                space.marks[n_marks] = start << CHUNK | (1 << min(CHUNK, size - start)) - 1
                n_marks += 1
            for query in queries:
                verify_marked(job, layout, space, query, part, first, n_marks)
        are_sound = all_in_range(job.prototypes, first_row, stop_row)
        return are_sound and all_in_range(job.queries, queries.start, queries.stop)


@inline
def stream(
    task: int, worker: int, job: KernelJob, layout: Layout, variant: Any, scratch: Array
) -> bool:
    space, (lot, share) = space_in(scratch, worker, layout), divmod(task, layout.shares)
    queries = task_rows(lot, layout.task_queries, len(job.queries.raw))
    space.verdict[0] = -1
    return search_share(variant, job, layout, space, queries, share)
