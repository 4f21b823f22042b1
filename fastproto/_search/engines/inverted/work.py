"""What the engine's kernel reads, and its scratch."""

from typing import Any, NamedTuple

from fastproto._jit.compiling import inline
from fastproto._search.collectors.collector import Batch, keep
from fastproto._search.job import KernelJob
from fastproto._sparse.lists import Lists

# The sizes for which the screen's arithmetic, and the order of the disjoint rows, are sound.
LEAST_SIZE, GREATEST_SIZE = 1e-140, 1e140


class Common(NamedTuple):
    """The commonest columns, and what else a sweep needs of the prototypes."""

    slots: Any  # int64, ascending
    places: Any  # of those slots' columns within a strip, where the commonest come first
    n_in_head: Any
    least_length: Any  # No shorter list is one of theirs.
    strips: Any  # float32 (strips, columns, STRIP): codes, with 0 for no entry
    biases: Any  # float32, padded to whole strips: each size over the greatest
    head_lengths: Any  # likewise: the length of each row's codes in the head
    greatest_size: Any  # 0 if no query can be swept


class SizeOrder(NamedTuple):
    """The prototypes in groups that are equally far from any query which they are disjoint from."""

    positions: Any  # by ascending size, and then id
    group_starts: Any
    are_in_range: Any


class Terms(NamedTuple):
    """With a place for each of the queries' entries. A swept query fills only some of its own."""

    # Its lists.
    next: Any  # int64: the next posting
    stops: Any
    values: Any  # float64
    # Its common columns. Those in the head are at the end.
    offsets: Any  # int64: within a strip
    codes: Any  # float32


class Slots(NamedTuple):
    """For each swept query of a task. The first axis is the worker's, until it is chosen."""

    counts: Any  # int64 (slots, 6)
    screens: Any  # float64 (slots, 4)
    heaps: Any  # float64 (slots, rank): the best of the worst scores that candidates can have
    positions: Any  # int64 (slots, capacity), of the candidates that wait
    best_scores: Any  # float64: the best score that each of those can have


class Scratch(NamedTuple):
    """A worker's own. The overlaps and the run's sums are all zero between uses."""

    batch: Batch
    batch_size: Any
    overlaps: Any  # float64 (n,)
    touched_by: Any  # int32 (n,): one more than the last query that was seen to share a column
    run_sums: Any  # float32 (run rows,)
    passed_sums: Any  # float32 (STRIP,), of the last strip in which a pair passed
    passed_lanes: Any  # int64: a mask for each vector of that strip
    slots: Slots


class Work(NamedTuple):
    lists: Lists
    common: Common
    by_size: SizeOrder
    terms: Terms
    step: Any  # the queries in a task
    run_strips: Any
    most_summed: Any  # A query that has more postings is swept.
    check_budget: Any
    gave_up: Any
    scratch: Scratch


@inline
def scratch_of(every: Scratch, worker: int) -> Scratch:
    slots = every.slots
    return Scratch(
        Batch(every.batch.scores[worker], every.batch.ids[worker]),
        every.batch_size,
        every.overlaps[worker],
        every.touched_by[worker],
        every.run_sums[worker],
        every.passed_sums[worker],
        every.passed_lanes[worker],
        Slots(
            slots.counts[worker],
            slots.screens[worker],
            slots.heaps[worker],
            slots.positions[worker],
            slots.best_scores[worker],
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
