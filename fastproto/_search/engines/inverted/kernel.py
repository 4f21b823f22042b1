"""One task: some queries against all of a shard's lists."""

from typing import Any

from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.records import address_of, contents_of
from fastproto._search.engines.inverted import screened as screened
from fastproto._search.engines.inverted.exact import search_exactly
from fastproto._search.engines.inverted.work import Work, scratch_of
from fastproto._search.job import KernelJob
from fastproto._sparse.lists import prefetch_cell, slot_of

_PREFETCHED_POSTINGS, _POSTINGS_PER_LINE = 40, 5


@inline
def _find_lists(context: Any, query: int) -> int:
    """Returns how many postings the query has."""
    job, work, _ = contents_of(context)
    (table, starts, postings), terms, total = work.lists, work.terms, 0
    entries = range(job.queries.raw[query, 0], job.queries.raw[query, 1])
    for entry in entries:
        slot = slot_of(table, as_int64(job.queries.columns[entry]))
        terms.next[entry], terms.stops[entry] = starts[slot], starts[slot + 1]
    for entry in entries:
        first, stop = terms.next[entry], terms.stops[entry]
        for at in range(first, min(stop, first + _PREFETCHED_POSTINGS), _POSTINGS_PER_LINE):
            prefetch_cell(postings, 3 * at)
        total += stop - first
    return total


@Kernel
def search_lists(task: int, worker: int, job: KernelJob, work: Work) -> None:
    scratch = scratch_of(work.scratch, worker)
    context, n_buffers = address_of((job, work, scratch)), 0
    for query in task_rows(task, work.step, len(job.queries.raw)):
        if _find_lists(context, query) > work.most_exact and screened.can_screen(context, query):
            screened.open_buffer(context, n_buffers, query)
            n_buffers += 1
        else:
            search_exactly(context, query)
    # All the screened queries meet a range while its panels are in cache.
    n_panels = len(work.common.panels)
    for first in range(0, n_panels, work.range_panels):
        for buffer in range(n_buffers):
            if not work.gave_up[scratch.buffers.counts[buffer, screened.QUERY]]:
                screened.screen_range(
                    context, buffer, first, min(first + work.range_panels, n_panels)
                )
    for buffer in range(n_buffers):
        screened.close_buffer(context, buffer)
