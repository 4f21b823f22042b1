"""Threshold one row of approximate distances, and re-rank the survivors exactly.

Small whole numbers, such as flags, counts and one-hot columns, have exact float32 keys. Equal keys
then mean equal distances, so the ties that cannot win are dropped without being verified.
"""

import math
from typing import Any, NamedTuple

from numba import types

from fastproto._data.rows import ROW_WIDTHS, Rows, RowTotal, read
from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline
from fastproto._jit.ir import I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.stream import key_rows
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob, id_at
from fastproto._search.quantize.bounds import ACCEPT_ALL, Bound, worst_key, worst_length
from fastproto._search.quantize.quantizer import ROUNDER
from fastproto._search.quantize.tiles import lowest_bit

# For whole codes that are no longer than this, every partial sum is a multiple of a half, and at
# most 2^23. So float32 holds it exactly.
LONGEST_EXACT_CODE = 2048.0


def _are_whole(e: Emitter, rows: Rows, first: Value, count: Value) -> Value:
    worst = RowTotal(e)
    for at, lanes in e.spans(rows.width * count, ROW_WIDTHS):
        cells = read(e, rows, first, at, lanes)
        worst.raise_to(abs(cells + ROUNDER - ROUNDER - cells))
    return worst.result(Value.max).equals(0.0)


@emitted(types.boolean, inline=False)
def _keys_are_exact(
    e: Emitter,
    queries: Rows,
    prototypes: Rows,
    ids: Pointer,
    query: Value,
    n_queries: Value,
    first: Value,
    count: Value,
    exactness: Pointer,
) -> Value:
    """Whether these queries and prototypes are all whole numbers, and the ids ascend.

    `exactness` remembers `first` and what was found of those prototypes, for the next query.
    """
    with e.when(~exactness.load(0).equals(first)):
        is_exact = Variable(_are_whole(e, prototypes, first, count))
        for at in e.loop(first + 1, (first + count).min(ids.shape[0])):
            is_exact.value = is_exact.value & (ids.load(at - 1) < ids.load(at))
        exactness.store(0, first)
        exactness.store(1, is_exact.value.bitmask())
    return (exactness.load(1) > 0) & _are_whole(e, queries, query, n_queries)


@inline
def has_exact_keys(
    job: KernelJob, space: Space, query: int, n_queries: int, first_row: int, n_rows: int
) -> bool:
    """Whether keys are exact. The float32 codes must be unscaled, and short enough."""
    return _keys_are_exact(
        job.queries, job.prototypes, job.ids, query, n_queries, first_row, n_rows, space.exactness
    )


@emitted(types.int64)
def drop_late_ties(
    e: Emitter, keys: key_rows.Keys, last_key: Value, rank: Value, marks: Pointer, n_marks: Value
) -> Value:
    """Once `rank` marked keys are as good as `last_key`, keep only better ones.

    Returns how many marks are left.
    """
    n_seen, n_left = Variable(e.constant(0)), Variable(e.constant(0))
    for at in e.loop(0, n_marks):
        mark = marks.load(at)
        limit = (n_seen.value < rank).choose(last_key, last_key - 1)
        mask = mark & (key_rows.chunk_of(keys, mark >> key_rows.CHUNK) <= limit.to(I32)).bitmask()
        marks.store(n_left.value, mark & -(2**key_rows.CHUNK) | mask)
        n_seen.value = n_seen.value + mask.count_ones()
        n_left.value = n_left.value + (mask > 0).bitmask()
    return n_left.value


# A verification takes about as long as screening this many pairs does.
PAIRS_PER_VERIFICATION = 64


class QueryKeys(NamedTuple):
    """One query's keys, for the prototypes from `first_row` on that are in one part."""

    keys: key_rows.Keys
    query: int
    part: int
    first_row: int
    error_scale: float  # inf if the keys mean nothing
    is_unscaled: bool  # Whether both sides have short float32 codes, which lose nothing if whole.


@inline
def mark(keys: key_rows.Keys, threshold: int, marks: Any) -> tuple[int, int]:
    return key_rows.mark_candidates(keys, threshold, marks)  # Emitted once, for all its callers.


@inline
def apply_filter(job: KernelJob, key_row: QueryKeys, marks: Any, n_marks: int) -> int:
    """Unmark the rows that the filter hides, and give them the worst key. Returns their number."""
    keys = key_row.keys
    n_hidden = 0
    for at in range(n_marks):
        start = marks[at] >> key_rows.CHUNK
        lanes = marks[at] & key_rows.MARK_BITS
        while lanes:
            lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
            if not allows(
                job.row_filter, key_row.query, id_at(job, key_row.first_row + start + lane)
            ):
                keys.key_rows[keys.start + start + lane] = ACCEPT_ALL ^ keys.flip
                marks[at] ^= 1 << lane
                n_hidden += 1
    return n_hidden


@inline
def _screen(
    job: KernelJob,
    rank: int,
    filters_first: bool | None,
    space: Space,
    bound: Bound,
    key_row: QueryKeys,
) -> tuple[int, int]:
    """Mark the candidates.

    Returns how many marks there are, and how many pairs passed the threshold.
    """
    keys = key_row.keys
    error_scale = key_row.error_scale
    sign = job.sign
    worst = cutoff(job.collector, key_row.part, key_row.query)
    can_rank = 0 < rank < keys.size and error_scale < math.inf
    threshold = ACCEPT_ALL
    if worst < math.inf or not can_rank or filters_first is not None:
        length = bound.scale * length_of(job.metric, key_row.query, abs(worst))
        threshold = worst_key(bound, error_scale, sign, length)
        n_marks, n_passed = mark(keys, threshold, space.marks)
        if filters_first is not None:  # A hidden row that failed here cannot tighten anything.
            n_passed -= apply_filter(job, key_row, space.marks, n_marks)
        if not can_rank or n_passed <= 2 * rank:
            return n_marks, n_passed
    last_key = key_rows.key_of_rank(keys, rank, space.minima)
    length = worst_length(bound, error_scale, sign, last_key)
    threshold = min(threshold, worst_key(bound, error_scale, sign, length))
    n_marks, n_passed = mark(keys, threshold, space.marks)
    is_crowded = key_row.is_unscaled and n_passed > 2 * rank + keys.size // PAIRS_PER_VERIFICATION
    if is_crowded and has_exact_keys(
        job, space, key_row.query, as_int64(1), key_row.first_row, keys.size
    ):
        n_marks = drop_late_ties(keys, last_key, rank, space.marks, n_marks)
    return n_marks, n_passed


@inline
def verify_marked(
    job: KernelJob,
    layout: Layout,
    space: Space,
    query: int,
    part: int,
    first_row: int,
    n_marks: int,
) -> None:
    batch = space.batch
    count = 0
    for at in range(n_marks):
        worst = cutoff(job.collector, part, query)
        entry = space.marks[at]
        start = first_row + (entry >> key_rows.CHUNK)
        lanes = entry & key_rows.MARK_BITS
        while lanes:
            row, lanes = start + lowest_bit(lanes), lanes & (lanes - 1)
            score = job.sign * distance(job.metric, job.queries, query, job.prototypes, row)
            batch.scores[count], batch.ids[count] = score, (row_id := id_at(job, row))
            count += (score <= worst) & allows(job.row_filter, query, row_id)
        if count > (layout.batch_size if at + 1 < n_marks else 0):
            keep(job.collector, part, query, batch, count)
            count = 0


@inline
def pick(job: KernelJob, layout: Layout, space: Space, bound: Bound, key_row: QueryKeys) -> int:
    """Verify the key row's candidates, and keep the best. Returns how many passed the threshold."""
    n_marks, n_passed = _screen(job, layout.rank, layout.filters_first, space, bound, key_row)
    verify_marked(job, layout, space, key_row.query, key_row.part, key_row.first_row, n_marks)
    return n_passed
