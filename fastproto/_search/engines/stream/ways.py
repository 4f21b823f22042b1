"""One task of a streamed search, which is some queries against a share of the prototypes.

There are five ways to do it. Each is a record, so that only the one taken gets compiled.
"""

from typing import Any, NamedTuple

from fastproto._data.table import all_in_range
from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array
from fastproto._jit.parallel import task_rows
from fastproto._jit.records import record_method
from fastproto._search.engines.stream.across import stream_across
from fastproto._search.engines.stream.layout import Layout, Space, space_in
from fastproto._search.engines.stream.picking import verify_marked
from fastproto._search.engines.stream.products import stream_products
from fastproto._search.engines.stream.singly import stream_singly
from fastproto._search.engines.stream.strips import CHUNK
from fastproto._search.engines.stream.tiled import stream_in_tiles
from fastproto._search.job import KernelJob, share_of_rows


@record_method
def search_share(
    way: Any, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
) -> bool:
    """Returns False if some row had no code, as one with a bad value never has.

    Such a row's pairs are all verified, so the result is right whenever the rows are.
    """
    raise NotImplementedError


class InTiles(NamedTuple):
    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_in_tiles(job, layout, space, queries, share)


class Singly(NamedTuple):
    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_singly(job, layout, space, queries, share)


class Across(NamedTuple):
    unused: int = 0

    @inline
    def search_share(
        self, job: KernelJob, layout: Layout, space: Space, queries: range, share: int
    ) -> bool:
        return stream_across(job, layout, space, queries, share)


class ByProducts(NamedTuple):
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
        for first in range(first_row, stop_row, layout.run_rows):
            size, n_marks = min(layout.run_rows, stop_row - first), 0
            for start in range(0, size, CHUNK):
                space.marks[n_marks] = start << CHUNK | (1 << min(CHUNK, size - start)) - 1
                n_marks += 1
            for query in queries:
                verify_marked(job, layout, space, query, part, first, n_marks)
        are_sound = all_in_range(job.prototypes, first_row, stop_row)
        return are_sound and all_in_range(job.queries, queries.start, queries.stop)


@inline
def stream(
    task: int, worker: int, job: KernelJob, layout: Layout, way: Any, scratch: Array
) -> bool:
    space, (lot, share) = space_in(scratch, worker, layout), divmod(task, layout.shares)
    queries = task_rows(lot, layout.task_queries, len(job.queries.raw))
    space.verdict[0] = -1
    return search_share(way, job, layout, space, queries, share)
