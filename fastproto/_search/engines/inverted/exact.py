"""A query whose lists are short. Added up in float64 and in order, they are its exact overlaps."""

import math
from typing import Any

import numpy as np

from fastproto._dense.norms import SAFE_LEAST
from fastproto._jit.compiling import as_int64, serial
from fastproto._jit.records import contents_of
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.inverted.disjoint import keep_disjoint
from fastproto._search.engines.inverted.work import GREATEST_SIZE, add_pair
from fastproto._search.filters import allows
from fastproto._sparse.lists import posted_value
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
    kind, queries, prototypes, terms = job.metric.kind, job.queries, job.prototypes, work.terms
    postings, overlaps, touched_by = work.lists.postings, scratch.overlaps, scratch.touched_by
    entries = range(queries.raw[query, 0], queries.raw[query, 1])
    for entry in entries:
        x = queries.values[entry]
        for at in range(terms.next[entry], terms.stops[entry]):
            row = np.uint64(postings[np.uint64(at), 0])
            overlaps[row] += term(kind, x, posted_value(postings, at))

    size, worst, count, n_verified = queries.sizes[query], cutoff(job.collector, 0, query), 0, 0
    (slope, intercept), sign = _threshold_line(kind, size, job.sign, worst), job.sign
    for entry in entries:
        for at in range(terms.next[entry], terms.stops[entry]):
            row = np.uint64(postings[np.uint64(at), 0])
            overlap, is_done = overlaps[row], touched_by[row] == query + 1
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
