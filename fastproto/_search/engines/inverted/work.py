"""What the engine's kernel reads, and its scratch."""

from typing import NamedTuple

from fastproto._jit import Array
from fastproto._jit.compiling import ArrayField, FloatField, IntField, inline
from fastproto._search.collectors.collector import Batch, keep
from fastproto._search.job import KernelJob
from fastproto._sparse.lists import Lists

# The sizes for which the screen's arithmetic, and the order of the disjoint rows, are sound.
LEAST_SIZE, GREATEST_SIZE = 1e-140, 1e140


class Common(NamedTuple):
    """The commonest columns, and what else a sweep needs of the prototypes."""

    slots: ArrayField  # int64, ascending
    places: ArrayField  # of those slots' columns within a panel, where the commonest come first
    n_in_prefix: IntField
    least_length: IntField  # No shorter list is one of theirs.
    panels: ArrayField  # float32 (panels, columns, PANEL_ROWS): codes, with 0 for no entry
    biases: ArrayField  # float32, padded to whole panels: each size over the greatest
    prefix_lengths: ArrayField  # likewise: the length of each row's codes in the prefix
    greatest_size: FloatField  # 0 if no query can be screened


class SizeOrder(NamedTuple):
    """The prototypes in buckets that are equally far from any disjoint query."""

    positions: Array  # by ascending size, and then id
    bucket_starts: Array
    are_in_range: bool


class Terms(NamedTuple):
    """Arrays that have a place for each of the queries' entries.

    A screened query fills only some of its own.
    """

    # Its lists.
    next: ArrayField  # int64: the next posting
    stops: ArrayField
    values: ArrayField  # float64
    # Its common columns. Those in the prefix are at the end.
    offsets: ArrayField  # int64: within a panel
    codes: ArrayField  # float32


class CandidateBuffers(NamedTuple):
    """A buffer for each screened query of a task. Axis 0 is the worker until `scratch_of`."""

    counts: Array  # int64 (buffers, 6)
    screens: Array  # float64 (buffers, 4)
    heaps: Array  # float64 (buffers, rank): the best of the worst scores that candidates can have
    positions: Array  # int64 (buffers, capacity), of the candidates that wait
    best_scores: Array  # float64: the best score that each of those can have


class Scratch(NamedTuple):
    """A worker's own. The overlaps and the range's sums are all zero between uses."""

    batch: Batch
    batch_size: IntField
    overlaps: ArrayField  # float64 (n,)
    touched_by: (
        ArrayField  # int32 (n,): one more than the last query that was seen to share a column
    )
    range_sums: ArrayField  # float32 (range rows,)
    passed_sums: ArrayField  # float32 (PANEL_ROWS,), of the last panel in which a pair passed
    passed_lanes: ArrayField  # int64: a mask for each vector of that panel
    buffers: CandidateBuffers


class Work(NamedTuple):
    lists: Lists
    common: Common
    by_size: SizeOrder
    terms: Terms
    step: int  # the queries in a task
    range_panels: int
    most_exact: float  # A query that has more postings is screened.
    candidate_budget: float
    gave_up: Array
    scratch: Scratch


@inline
def scratch_of(every: Scratch, worker: int) -> Scratch:
    buffers = every.buffers
    return Scratch(
        Batch(every.batch.scores[worker], every.batch.ids[worker]),
        every.batch_size,
        every.overlaps[worker],
        every.touched_by[worker],
        every.range_sums[worker],
        every.passed_sums[worker],
        every.passed_lanes[worker],
        CandidateBuffers(
            buffers.counts[worker],
            buffers.screens[worker],
            buffers.heaps[worker],
            buffers.positions[worker],
            buffers.best_scores[worker],
        ),
    )


@inline
def add_pair(job: KernelJob, own: Scratch, count: int, query: int, score: float, at: int) -> int:
    """Add the prototype at this position to a batch, which is kept if that fills it.

    Returns the batch's new count.
    """
    own.batch.scores[count], own.batch.ids[count] = score, job.ids[at]
    if count + 1 < own.batch_size:
        return count + 1
    keep(job.collector, 0, query, own.batch, count + 1)
    return 0
