"""One task: some queries against all of a shard's lists."""

from typing import Any

from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.records import address_of, contents_of
from fastproto._search.engines.inverted import swept
from fastproto._search.engines.inverted.summed import search_summed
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
    context, n_slots = address_of((job, work, scratch)), 0
    for query in task_rows(task, work.step, len(job.queries.raw)):
        if _find_lists(context, query) > work.most_summed and swept.can_sweep(context, query):
            swept.open_slot(context, n_slots, query)
            n_slots += 1
        else:
            search_summed(context, query)
    # All the swept queries meet a run while its strips are in cache.
    n_strips = len(work.common.strips)
    for first in range(0, n_strips, work.run_strips):
        for slot in range(n_slots):
            if not work.gave_up[scratch.slots.counts[slot, swept.QUERY]]:
                swept.sweep_run(context, slot, first, min(first + work.run_strips, n_strips))
    for slot in range(n_slots):
        swept.close_slot(context, slot)
