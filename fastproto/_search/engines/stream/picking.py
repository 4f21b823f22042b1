"""From a strip of one query's keys to the pairs that its collector keeps."""

import math
from typing import Any, NamedTuple

from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline
from fastproto._search.codes.bounds import OPEN, Bound, worst_key, worst_length
from fastproto._search.codes.tiles import lowest_bit
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.stream.layout import Layout, Space
from fastproto._search.engines.stream.strips import (
    CHUNK,
    MARK_BITS,
    Keys,
    key_of_rank,
    mark_candidates,
)
from fastproto._search.engines.stream.ties import drop_late_ties, has_exact_keys
from fastproto._search.filters import allows
from fastproto._search.job import KernelJob, id_at

# A verification takes about as long as screening this many pairs does.
PAIRS_PER_CHECK = 64


class Strip(NamedTuple):
    """One query's keys, for the prototypes from `first_row` on that are in one part."""

    keys: Keys
    query: Any
    part: Any
    first_row: Any
    error_scale: Any  # inf if the keys mean nothing
    is_unscaled: Any  # Whether both sides have short float32 codes, which lose nothing if whole.


@inline
def mark(keys: Keys, gate: int, marks: Any) -> tuple[int, int]:
    return mark_candidates(keys, gate, marks)  # Emitted once, for all its callers.


@inline
def sift(job: KernelJob, strip: Strip, marks: Any, n_marks: int) -> int:
    """Unmark the rows that the filter hides, and give them the worst key. Returns their number."""
    keys, n_hidden = strip.keys, 0
    for at in range(n_marks):
        start, lanes = marks[at] >> CHUNK, marks[at] & MARK_BITS
        while lanes:
            lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
            if not allows(job.row_filter, strip.query, id_at(job, strip.first_row + start + lane)):
                keys.strips[keys.start + start + lane] = OPEN ^ keys.flip
                marks[at] ^= 1 << lane
                n_hidden += 1
    return n_hidden


@inline
def _screen(
    job: KernelJob, rank: int, sifts: bool | None, space: Space, bound: Bound, strip: Strip
) -> tuple[int, int]:
    """Mark the candidates. Returns how many marks there are, and how many pairs passed the gate."""
    keys, error_scale, sign = strip.keys, strip.error_scale, job.sign
    worst = cutoff(job.collector, strip.part, strip.query)
    can_rank, gate = 0 < rank < keys.size and error_scale < math.inf, OPEN
    if worst < math.inf or not can_rank or sifts is not None:
        length = bound.scale * length_of(job.metric, strip.query, abs(worst))
        gate = worst_key(bound, error_scale, sign, length)
        n_marks, n_passed = mark(keys, gate, space.marks)
        if sifts is not None:  # A hidden row that failed this gate cannot make a tighter one.
            n_passed -= sift(job, strip, space.marks, n_marks)
        if not can_rank or n_passed <= 2 * rank:
            return n_marks, n_passed
    last_key = key_of_rank(keys, rank, space.minima)
    length = worst_length(bound, error_scale, sign, last_key)
    gate = min(gate, worst_key(bound, error_scale, sign, length))
    n_marks, n_passed = mark(keys, gate, space.marks)
    is_crowded = strip.is_unscaled and n_passed > 2 * rank + keys.size // PAIRS_PER_CHECK
    if is_crowded and has_exact_keys(
        job, space, strip.query, as_int64(1), strip.first_row, keys.size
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
def pick(job: KernelJob, layout: Layout, space: Space, bound: Bound, strip: Strip) -> int:
    """Verify the strip's candidates, and keep the best. Returns how many passed the gate."""
    n_marks, n_passed = _screen(job, layout.rank, layout.sifts, space, bound, strip)
    verify_marked(job, layout, space, strip.query, strip.part, strip.first_row, n_marks)
    return n_passed
