"""The prototypes that share no column with a query.

Their distances rise with their sizes alone. So they are taken in order of size until the cutoff,
and of those that tie, only the first few ids.
"""

from typing import Any

import numpy as np

from fastproto._jit import Array
from fastproto._jit.compiling import as_int64, contents_of, inline, serial
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.inverted.work import (
    GREATEST_SIZE,
    LEAST_SIZE,
    SizeOrder,
    add_pair,
)
from fastproto._search.filters import allows
from fastproto._sparse.lists import slot_of
from fastproto._sparse.overlap import (
    COSINE,
    INNER_PRODUCT,
    JACCARD,
    distance_with,
    from_overlap,
    overlap_of,
)

_ROWS_PER_COMPARISON = 128  # Marking takes about as long for so many prototypes as one comparison.


def order_by_size(kind: int, sizes: Array, is_empty: Array, ids: Array) -> SizeOrder:
    are_in_range = bool((is_empty | ((sizes >= LEAST_SIZE) & (sizes <= GREATEST_SIZE))).all())
    count = len(ids)
    positions = np.argsort(ids, kind="stable").astype(np.int64)
    if kind in (COSINE, INNER_PRODUCT):
        return SizeOrder(positions, np.array([0, count], np.int64), True)
    _, buckets = np.unique(np.sign(sizes) if kind == JACCARD else sizes, return_inverse=True)
    # Sorting plain numbers is several times quicker than a stable sort.
    ranks = np.sort(buckets[positions].astype(np.int64) * count + np.arange(count)) % count
    starts = np.append(0, np.cumsum(np.bincount(buckets))).astype(np.int64)
    return SizeOrder(positions[ranks], starts, are_in_range)


@inline
def _mark_touched(context: Any, query: int) -> None:
    job, work, scratch = contents_of(context)
    table, starts, postings = work.lists
    for entry in range(job.queries.raw[query, 0], job.queries.raw[query, 1]):
        slot = slot_of(table, as_int64(job.queries.columns[entry]))
        for at in range(starts[slot], starts[slot + 1]):
            scratch.touched_by[np.uint64(postings[np.uint64(at), 0])] = query + 1


@serial
def keep_disjoint(context: Any, query: int, are_marked: bool) -> int:
    """Collect the wanted disjoint prototypes, and return the number of exact distances.

    With `are_marked`, the scratch's `touched_by` says which prototypes are not disjoint.
    Otherwise rows are compared with the query, until so many have been that marks would be quicker.
    """
    job, work, scratch = contents_of(context)
    (positions, starts, are_in_range) = work.by_size
    kind = job.metric.kind
    queries = job.queries
    prototypes = job.prototypes
    size = job.queries.sizes[query]
    is_empty = queries.raw[query, 0] == queries.raw[query, 1]
    n_buckets = len(starts) - 1
    n_verified = 0
    is_in_range = is_empty or LEAST_SIZE <= size <= GREATEST_SIZE or kind == INNER_PRODUCT
    is_ordered = are_in_range and is_in_range
    n_compared = 0
    most_compared = len(positions) // _ROWS_PER_COMPARISON + 1
    for step in range(n_buckets):
        bucket = step if job.sign > 0 else n_buckets - 1 - step
        score = job.sign * from_overlap(
            kind, size, prototypes.sizes[positions[starts[bucket]]], 0.0
        )
        if is_ordered and score > cutoff(job.collector, 0, query):
            break
        count = n_taken = 0
        for position in positions[starts[bucket] : starts[bucket + 1]]:
            if not allows(job.row_filter, query, job.ids[position]):
                continue
            if are_marked:
                is_touched = scratch.touched_by[position] == query + 1
            else:
                is_touched = overlap_of(kind, queries, query, prototypes, position)[1] > 0
                n_compared += 1
                if n_compared == most_compared:
                    _mark_touched(context, query)
                    are_marked = True
            if is_touched:
                continue
            if not is_ordered:
                score = job.sign * distance_with(kind, queries, query, prototypes, position, 0.0)
                n_verified += 1
            if score <= cutoff(job.collector, 0, query):
                count = add_pair(job, scratch, count, query, score, position)
            n_taken += 1
            if is_ordered and n_taken == job.rank:
                break
        if count:
            keep(job.collector, 0, query, scratch.batch, count)
    return n_verified
