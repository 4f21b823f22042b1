"""Distances and gradients for chosen (row, prototype) pairs under class-dependent weights."""

from typing import NamedTuple

import numpy as np

from fastproto._data.rows import Rows, add_centred_row, as_rows, centre_row, copy_row
from fastproto._data.table import split_rows
from fastproto._dense.norms import PLAIN, SQUARES, Norm, norm_distance
from fastproto._jit import COSTS, Array
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task

# One task sums at most this many pairs, in order. It is fixed, so threads cannot change a sum.
_PAIRS_PER_SEGMENT = 2048
_CELLS_WORTH_THREADS = 2**14


class Pairs(NamedTuple):
    """Three int64 arrays, with an entry for each pair."""

    rows: Array
    prototypes: Array
    class_numbers: Array  # of the prototypes


class _WeightedPairs(NamedTuple):
    rows: Rows
    prototypes: Rows
    pairs: Pairs
    weights: Array  # (C, d)


@Kernel
def _measure_weighted(task: int, worker: int, work: _WeightedPairs, step: int, out: Array) -> None:
    rows, prototypes, pairs, weights = work
    for at in task_rows(task, step, len(out)):
        norm = Norm(SQUARES, 2.0, PLAIN, weights[pairs.class_numbers[at]], True)
        out[at] = norm_distance(norm, rows, pairs.rows[at], prototypes, pairs.prototypes[at])


def weighted_distances(
    rows: Array, prototypes: Array, pairs: Pairs, weights: Array, workers: int
) -> Array:
    """Bit for bit what a search under each class's weights reports for these pairs."""
    out = np.empty(len(pairs.rows))
    n_tasks, step = split_rows(rows, workers, passes=8)
    work = _WeightedPairs(as_rows(rows), as_rows(prototypes), pairs, weights)
    _measure_weighted(n_tasks, workers, work, step, out)
    return out


class _Segments(NamedTuple):
    """Consecutive pairs that have one class."""

    starts: Array
    slopes: Array  # one for each pair
    sums: Array  # (segments, 2, d)


@Kernel
def _sum_segments(
    segment: int, worker: int, work: _WeightedPairs, segments: _Segments, spare: Array
) -> None:
    rows, prototypes, pairs, weights = work
    start, stop = segments.starts[segment], segments.starts[segment + 1]
    prototype = spare[worker]
    difference = spare[worker, rows.width :]
    linear, squared = segments.sums[segment, 0], segments.sums[segment, 1]
    weight = weights[pairs.class_numbers[start]]
    for at in range(start, stop):
        copy_row(prototypes, pairs.prototypes[at], prototype)
        centre_row(rows, pairs.rows[at], prototype, difference)
        slope = segments.slopes[at]
        for column in range(rows.width):
            scaled = difference[column] * weight[column]
            linear[column] += slope * scaled
            squared[column] += slope * scaled * scaled


def gradient_sums(
    rows: Array,
    prototypes: Array,
    pairs: Pairs,
    weights: Array,
    slopes: Array,
    *,
    by_prototype: bool,
    workers: int,
) -> Array:
    """With s = weight * (row - prototype): the sums of slope * s and slope * s^2, (sets, 2, d).

    A set is the pairs of one class or, with `by_prototype`, of one prototype.
    """
    sets = pairs.prototypes if by_prototype else pairs.class_numbers
    n_sets = len(prototypes if by_prototype else weights)
    width = rows.shape[1]
    order = np.argsort(sets.astype(np.min_scalar_type(n_sets)), kind="stable")
    sets = sets.take(order)
    pairs = Pairs(*(field.take(order) for field in pairs))
    starts_segment = np.diff(sets, prepend=-1) > 0
    starts_segment[::_PAIRS_PER_SEGMENT] = True
    starts = np.append(np.flatnonzero(starts_segment), len(sets))
    segments = _Segments(starts, slopes[order], np.zeros((len(starts) - 1, 2, width)))
    work = _WeightedPairs(as_rows(rows), as_rows(prototypes), pairs, weights)
    workers = workers if rows.size > _CELLS_WORTH_THREADS else 1
    _sum_segments(len(segments.sums), workers, work, segments, scratch(workers, 2 * width))
    totals = np.zeros((n_sets, 2, width))
    segment_sets = sets[starts[:-1]]
    is_first = np.diff(segment_sets, prepend=-1) > 0  # Most sets have one, and `add.at` is slow.
    totals[segment_sets[is_first]] = segments.sums[is_first]
    np.add.at(totals, segment_sets[~is_first], segments.sums[~is_first])
    return totals


class _Pulls(NamedTuple):
    """Pairs sorted by prototype."""

    rows: Rows
    prototypes: Array  # float64
    row_indices: Array
    slopes: Array
    pulled: Array  # the distinct prototypes
    starts: Array  # where each one's pairs start, and where the last one's end
    step: int  # the prototypes in a task


@Kernel
def _add_pulls(task: int, worker: int, pulls: _Pulls, totals: Array, out: Array) -> None:
    total = totals[worker]
    starts = pulls.starts
    for at in task_rows(task, pulls.step, len(pulls.pulled)):
        prototype = pulls.prototypes[pulls.pulled[at]]
        target = out[pulls.pulled[at]]
        for pair in range(starts[at], starts[at + 1]):
            row = pulls.row_indices[pair]
            slope = pulls.slopes[pair]
            add_centred_row(pulls.rows, row, prototype, slope, total)
        for column in range(len(target)):
            target[column] += total[column]
            total[column] = 0.0


def add_pulls(
    rows: Array, prototypes: Array, pairs: Pairs, slopes: Array, out: Array, workers: int
) -> None:
    """Add slope * (row - prototype) to the prototype's row of `out`, which may be `prototypes`.

    Unlike `gradient_sums`, it spends no time on the prototypes that are in no pair.
    """
    order = np.argsort(pairs.prototypes, kind="stable")
    pulled = pairs.prototypes[order]
    starts = np.flatnonzero(np.diff(pulled, prepend=-1, append=-1))
    n_pulled = len(starts) - 1
    width = rows.shape[1]
    if n_pulled > 0:
        step = rows_per_task(n_pulled, len(order) / n_pulled * width * COSTS.vector_term, workers)
        sorted_pairs = pairs.rows[order], slopes[order], pulled[starts[:-1]], starts
        pulls = _Pulls(as_rows(rows), prototypes, *sorted_pairs, step)
        _add_pulls(ceil_div(n_pulled, step), workers, pulls, scratch(workers, width), out)
