"""Distances and gradients for chosen (row, prototype) pairs under class-dependent weights."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._engines.table import row_tasks
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._kernels.exact import PLAIN, SQUARES, Norm, distance
from fastproto._kernels.rows import Rows, as_rows, centre_row, copy_row

_RUN = 2048  # Pairs summed in order by one task. It is fixed, so threads cannot change a sum.


class Pairs(NamedTuple):
    rows: Any  # int64: a sample
    prototypes: Any  # int64: its prototype
    labels: Any  # int64: the prototype's class


@Kernel
def _measure(
    task: int, worker: int, xs: Rows, zs: Rows, pairs: Pairs, weights: Array, step: int, out: Array
) -> None:
    for at in range(task * step, min((task + 1) * step, len(out))):
        norm = Norm(SQUARES, 2.0, PLAIN, weights[pairs.labels[at]], True)
        out[at] = distance(norm, xs, pairs.rows[at], zs, pairs.prototypes[at])


def pair_distances(xs: Array, zs: Array, pairs: Pairs, weights: Array, workers: int) -> Array:
    """Bit for bit what a search under each class's weights reports for these pairs."""
    out, (tasks, step) = np.empty(len(pairs.rows)), row_tasks(xs, workers, passes=8)
    _measure(tasks, workers, as_rows(xs), as_rows(zs), pairs, weights, step, out)
    return out


@Kernel
def _sum_runs(
    task: int,
    worker: int,
    xs: Rows,
    zs: Rows,
    pairs: Pairs,
    weights: Array,
    pulls: Array,
    starts: Array,
    spare: Array,
    out: Array,
) -> None:
    prototype, difference = spare[worker], spare[worker, xs.width :]
    firsts, seconds, weight = out[task, 0], out[task, 1], weights[pairs.labels[starts[task]]]
    for at in range(starts[task], starts[task + 1]):
        copy_row(zs, pairs.prototypes[at], prototype)
        centre_row(xs, pairs.rows[at], prototype, difference)
        pull = pulls[at]
        for column in range(xs.width):
            scaled = difference[column] * weight[column]
            firsts[column] += pull * scaled
            seconds[column] += pull * scaled * scaled


def pulled_sums(
    xs: Array,
    zs: Array,
    pairs: Pairs,
    weights: Array,
    pulls: Array,
    *,
    by_prototype: bool,
    workers: int,
) -> Array:
    """With s = weight * (x - z): the sums of pull * s and pull * s^2, (groups, 2, d).

    A group is the pairs of one class, or of one prototype.
    """
    groups, count = (pairs.prototypes, len(zs)) if by_prototype else (pairs.labels, len(weights))
    order = np.argsort(groups.astype(np.min_scalar_type(count)), kind="stable")
    groups, pairs = groups[order], Pairs(*(field[order] for field in pairs))
    begins = np.diff(groups, prepend=-1) > 0
    begins[::_RUN] = True
    starts, width = np.append(np.flatnonzero(begins), len(groups)), xs.shape[1]
    runs, totals = np.zeros((len(starts) - 1, 2, width)), np.zeros((count, 2, width))
    arguments = as_rows(xs), as_rows(zs), pairs, weights, pulls[order], starts
    _sum_runs(
        len(runs), workers if xs.size > 2**14 else 1, *arguments, scratch(workers, 2 * width), runs
    )
    np.add.at(totals, groups[starts[:-1]], runs)
    return totals
