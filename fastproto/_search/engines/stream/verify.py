"""From a key row of one query's keys to the pairs that its collector keeps."""

import math
from typing import Any, NamedTuple

from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.stream.key_rows import (
    CHUNK,
    MARK_BITS,
    Keys,
    key_of_rank,
    mark_candidates,
)
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.ties import drop_late_ties, has_exact_keys
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob, id_at
from fastproto._search.quantize.bounds import ACCEPT_ALL, Bound, worst_key, worst_length
from fastproto._search.quantize.tiles import lowest_bit

# A verification takes about as long as screening this many pairs does.
PAIRS_PER_VERIFICATION = 64


class QueryKeys(NamedTuple):
    """One query's keys, for the prototypes from `first_row` on that are in one part."""

    keys: Keys
    query: Any
    part: Any
    first_row: Any
    error_scale: Any  # inf if the keys mean nothing
    is_unscaled: Any  # Whether both sides have short float32 codes, which lose nothing if whole.


@inline
def mark(keys: Keys, threshold: int, marks: Any) -> tuple[int, int]:
    return mark_candidates(keys, threshold, marks)  # Emitted once, for all its callers.


@inline
def apply_filter(job: KernelJob, key_row: QueryKeys, marks: Any, n_marks: int) -> int:
    """Unmark the rows that the filter hides, and give them the worst key. Returns their number."""
    keys, n_hidden = key_row.keys, 0
    for at in range(n_marks):
        start, lanes = marks[at] >> CHUNK, marks[at] & MARK_BITS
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
    keys, error_scale, sign = key_row.keys, key_row.error_scale, job.sign
    worst = cutoff(job.collector, key_row.part, key_row.query)
    can_rank, threshold = 0 < rank < keys.size and error_scale < math.inf, ACCEPT_ALL
    if worst < math.inf or not can_rank or filters_first is not None:
        length = bound.scale * length_of(job.metric, key_row.query, abs(worst))
        threshold = worst_key(bound, error_scale, sign, length)
        n_marks, n_passed = mark(keys, threshold, space.marks)
        if (
            filters_first is not None
        ):  # A hidden row that failed this threshold cannot make a tighter one.
            n_passed -= apply_filter(job, key_row, space.marks, n_marks)
        if not can_rank or n_passed <= 2 * rank:
            return n_marks, n_passed
    last_key = key_of_rank(keys, rank, space.minima)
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
    batch, count = space.batch, 0
    for at in range(n_marks):
        worst, entry = cutoff(job.collector, part, query), space.marks[at]
        start, lanes = first_row + (entry >> CHUNK), entry & MARK_BITS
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
