"""The small rules that turn a search or a table of distances into an answer."""

import numpy as np

from fastproto._engines.table import Table, row_tasks
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run
from fastproto._kernels.rows import Rows, add_centred_row, as_rows, copy_row


def class_members(codes: Array, classes: int) -> list[Array]:
    """Each class's row indices, ascending."""
    counts = np.bincount(codes, minlength=classes)
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])


@Kernel
def _least(task: int, worker: int, values: Array, step: int, out: Array) -> None:
    for row in range(task * step, min((task + 1) * step, len(values))):
        least, winner = values[row, 0], 0
        for column in range(1, values.shape[1]):
            value = values[row, column]
            winner = column if value < least else winner
            least = min(least, value)
        out[row] = winner


def least_column(values: Array, workers: int) -> Array:
    """`argmin(axis=1)`, without NumPy's cost for each short row."""
    out, (tasks, step) = np.empty(len(values), np.int64), row_tasks(values, workers, passes=4)
    _least(tasks, workers, values, step, out)
    return out


@Kernel
def _vote(
    task: int,
    worker: int,
    labels: Array,
    weights: Array,
    by_nearest: bool,
    step: int,
    tallies: Array,
    winners: Array,
    shares: Array,
) -> None:
    tally, k = tallies[worker], weights.shape[1]
    for row in range(task * step, min((task + 1) * step, len(labels))):
        total, winner = 0.0, -1
        for at in range(k):
            tally[labels[row, at]] += weights[row, at]
            total += weights[row, at]
        for at in range(k):
            label = labels[row, at]
            if winner < 0 or tally[label] > tally[winner]:
                winner = label
            elif tally[label] == tally[winner] and not by_nearest:
                winner = min(winner, label)
            if len(shares):
                shares[row, label] = tally[label] / total
        winners[row] = winner
        for at in range(k):
            tally[labels[row, at]] = 0.0


def vote(
    labels: Array, weights: Array, classes: int, by_nearest: bool, with_shares: bool, workers: int
) -> Array:
    """Each row's winner, or each class's share. Only the first `weights.shape[1]` labels vote."""
    winners = np.empty(len(labels), np.int64)
    shares = np.zeros((len(labels) * with_shares, classes))
    (tasks, step), tallies = row_tasks(weights, workers, passes=10), scratch(workers, classes)
    _vote(tasks, workers, labels, weights, by_nearest, step, tallies, winners, shares)
    return shares if with_shares else winners


@Kernel
def _running_sums(
    query: int,
    worker: int,
    origins: Rows,
    rows: Rows,
    neighbours: Array,
    shares: Array,
    ks: Array,
    spare: Array,
    out: Array,
) -> None:
    origin, taken = spare[worker], 0
    copy_row(origins, query, origin)
    for at in range(len(ks)):
        total, earlier = out[query, at], out[query, max(0, at - 1)]
        for column in range(rows.width):
            total[column] = earlier[column] if at else 0.0
        while taken < ks[at]:
            add_centred_row(rows, neighbours[query, taken], origin, shares[query, taken], total)
            taken += 1


def neighbour_sums(
    table: Table, neighbours: Array, shares: Array, origins: Array, ks: Array, run: Run
) -> Array:
    """(m, len(ks), d): for each ascending k, the sum of the first k share * (row - origin)."""
    rows, neighbours = table.values, np.where(shares > 0, neighbours, 0)
    if not table.is_native:
        rows = table.block(neighbours.ravel(), run)
        neighbours = np.arange(neighbours.size).reshape(neighbours.shape)
    out = np.empty((len(origins), len(ks), table.width))
    arguments = as_rows(origins), as_rows(rows), neighbours, shares, ks
    workers = run.workers if neighbours.size * table.width > 2**16 else 1
    _running_sums(len(out), workers, *arguments, scratch(workers, table.width), out)
    return out
