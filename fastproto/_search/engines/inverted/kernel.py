"""One task: some queries against all of a shard's lists.

A query whose lists are short adds them up in float64 and in order, which gives exact overlaps.
"""

import math
from typing import Any

import numpy as np

from fastproto._dense.norms import SAFE_LEAST
from fastproto._jit.compiling import address_of, as_int64, contents_of, inline, serial
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.inverted import screened
from fastproto._search.engines.inverted.disjoint import keep_disjoint
from fastproto._search.engines.inverted.work import (
    GREATEST_SIZE,
    Work,
    add_pair,
    scratch_of,
)
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob
from fastproto._sparse.lists import posted_value, prefetch_cell, slot_of
from fastproto._sparse.overlap import (
    COSINE,
    INNER_PRODUCT,
    by_differences,
    formula_holds,
    from_overlap,
    line_at,
    term,
)

_ROUNDING = 2.0**-24  # Of the two sizes: far more than float64 sums of any length are off by.


@serial
def _threshold_line(kind: int, size: float, sign: float, worst: float) -> tuple[float, float]:
    """A pair cannot be wanted if slope * its size - sign * overlap > intercept."""
    if worst == math.inf or not size <= GREATEST_SIZE:
        return 0.0, math.inf
    weight, level = line_at(kind, size, sign * worst)
    if kind in (COSINE, INNER_PRODUCT):
        return 0.0, sign * level + _ROUNDING * (kind == COSINE)
    return sign * weight - _ROUNDING, sign * level + _ROUNDING * size + SAFE_LEAST


@serial
def search_exactly(context: Any, query: int) -> None:
    """The query's lists must have been found. Unsigned indices spare a test for negative ones."""
    job, work, scratch = contents_of(context)
    kind = job.metric.kind
    queries = job.queries
    prototypes = job.prototypes
    terms = work.terms
    postings = work.lists.postings
    overlaps = scratch.overlaps
    touched_by = scratch.touched_by
    entries = range(queries.raw[query, 0], queries.raw[query, 1])
    for entry in entries:
        x = queries.values[entry]
        for at in range(terms.next[entry], terms.stops[entry]):
            row = np.uint64(postings[np.uint64(at), 0])
            overlaps[row] += term(kind, x, posted_value(postings, at))

    size = queries.sizes[query]
    worst = cutoff(job.collector, 0, query)
    count = 0
    n_verified = 0
    (slope, intercept) = _threshold_line(kind, size, job.sign, worst)
    sign = job.sign
    for entry in entries:
        for at in range(terms.next[entry], terms.stops[entry]):
            row = np.uint64(postings[np.uint64(at), 0])
            overlap = overlaps[row]
            is_done = touched_by[row] == query + 1
            touched_by[row], overlaps[row] = query + 1, 0.0
            bias = slope * prototypes.sizes[row] if slope else 0.0
            if is_done | ((bias - sign * overlap > intercept) & (bias < math.inf)):
                continue
            score = sign * from_overlap(kind, size, prototypes.sizes[row], overlap)
            if not formula_holds(kind, size, prototypes.sizes[row], overlap):
                n_verified += 1
                if n_verified <= work.candidate_budget:
                    score = sign * by_differences(kind, queries, query, prototypes, as_int64(row))
            if score <= worst and allows(job.row_filter, query, job.ids[row]):
                count = add_pair(job, scratch, count, query, score, as_int64(row))
                if not count:
                    worst = cutoff(job.collector, 0, query)
                    slope, intercept = _threshold_line(kind, size, sign, worst)
    if count:
        keep(job.collector, 0, query, scratch.batch, count)
    n_verified += keep_disjoint(context, query, True)
    work.gave_up[query] = n_verified > work.candidate_budget


_PREFETCHED_POSTINGS, _POSTINGS_PER_LINE = 40, 5


@inline
def _find_lists(context: Any, query: int) -> int:
    """Look up the query's inverted lists, and return their total length."""
    job, work, _ = contents_of(context)
    (table, starts, postings) = work.lists
    terms = work.terms
    total = 0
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
    context = address_of((job, work, scratch))
    n_buffers = 0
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
