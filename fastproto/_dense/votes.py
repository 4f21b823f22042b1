"""From a table of distances, or from neighbours' classes, to a winning class."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.table import split_rows
from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel, task_rows

_ROWS_WORTH_A_LAUNCH = 64
_NO_SHARES = np.empty((0, 0))


@Kernel
def _least_columns(task: int, worker: int, values: Array, step: int, out: Array) -> None:
    for row in task_rows(task, step, len(values)):
        least, winner = values[row, 0], 0
        for column in range(1, values.shape[1]):
            value = values[row, column]
            winner = column if value < least else winner
            least = min(least, value)
        out[row] = winner


def least_column(values: Array, workers: int) -> Array:
    """`argmin(axis=1)`, without NumPy's cost for each short row."""
    if len(values) < _ROWS_WORTH_A_LAUNCH:
        return values.argmin(axis=1)
    out = np.empty(len(values), np.int64)
    n_tasks, step = split_rows(values, workers, passes=4)
    _least_columns(n_tasks, workers, values, step, out)
    return out


class Ties(NamedTuple):
    """Scores tie with the least if they exceed it by at most relative * abs(least) + absolute."""

    relative: Any
    absolute: Any


@Kernel
def _settle_ties(
    task: int, worker: int, scores: Array, ties: Ties, step: int, winners: Array, leads: Array
) -> None:
    for row in task_rows(task, step, len(scores)):
        least, second, winner = scores[row, 0], np.inf, 0
        for column in range(1, scores.shape[1]):
            score = scores[row, column]
            winner = column if score < least else winner
            second, least = min(second, max(least, score)), min(least, score)
        tied = least + (ties.relative * abs(least) + ties.absolute)
        if second <= tied:
            for column in range(scores.shape[1] - 1, -1, -1):
                if scores[row, column] <= tied:
                    scores[row, column], winner = least, column
        winners[row], leads[row] = winner, second - least


def settle_ties(scores: Array, ties: Ties, workers: int) -> tuple[Array, Array]:
    """Make each row's tied scores equal, so that rounding does not choose between them.

    Returns each row's first least column, and how far the second least score was behind.
    """
    winners, leads = np.empty(len(scores), np.int64), np.empty(len(scores))
    n_tasks, step = split_rows(scores, workers, passes=4)
    _settle_ties(n_tasks, workers, scores, ties, step, winners, leads)
    return winners, leads


class Ballots(NamedTuple):
    """Each query's neighbours, nearest first."""

    class_numbers: Any  # int64 (m, k or more)
    weights: Any  # float64 (m, k)
    n_classes: Any
    ties_to_nearest: Any  # Otherwise a tied vote goes to the earlier class.


@inline
def count_ballot(voters: Array, weights: Array, ties_to_nearest: bool, tally: Array) -> int:
    """One query's winner. Each of its voters' classes is left with its votes in `tally`."""
    for at in range(len(weights)):
        tally[voters[at]] = 0.0
    for at in range(len(weights)):
        tally[voters[at]] += weights[at]
    winner = voters[0]
    for at in range(1, len(weights)):
        candidate = voters[at]
        if tally[candidate] > tally[winner]:
            winner = candidate
        elif tally[candidate] == tally[winner] and not ties_to_nearest:
            winner = min(winner, candidate)
    return winner


class EqualVote(NamedTuple):
    """A vote in which each neighbour counts once, for a kernel to take after its search."""

    class_numbers: Any  # int64, by prototype
    ties_to_nearest: Any
    tallies: Any  # scratch (workers, classes)


@inline
def take_vote(vote: EqualVote, worker: int, distances: Array, ids: Array) -> None:
    """Overwrites one query's list, and leaves the winning class number as its first id."""
    for at in range(len(ids)):
        distances[at], ids[at] = 1.0, vote.class_numbers[ids[at]]
    ids[0] = count_ballot(ids, distances, vote.ties_to_nearest, vote.tallies[worker])


class Electorate(NamedTuple):
    """What an `EqualVote` is made from."""

    class_numbers: Array  # int64, by prototype
    n_classes: int
    ties_to_nearest: bool

    def vote_for(self, workers: int) -> EqualVote:
        tallies = np.empty((workers, self.n_classes))
        return EqualVote(self.class_numbers, self.ties_to_nearest, tallies)


@Kernel
def _count_votes(
    task: int,
    worker: int,
    ballots: Ballots,
    step: int,
    tallies: Array,
    winners: Array,
    shares: Array,
) -> None:
    tally = tallies[worker]
    for row in task_rows(task, step, len(winners)):
        voters, weights, total = ballots.class_numbers[row], ballots.weights[row], 0.0
        winners[row] = count_ballot(voters, weights, ballots.ties_to_nearest, tally)
        if len(shares):
            for at in range(len(weights)):
                total += weights[at]
            for at in range(len(weights)):
                shares[row, voters[at]] = tally[voters[at]] / total


def _count(ballots: Ballots, shares: Array, workers: int) -> Array:
    winners = np.empty(len(ballots.weights), np.int64)
    n_tasks, step = split_rows(ballots.weights, workers, passes=10)
    tallies = scratch(workers, ballots.n_classes)
    _count_votes(n_tasks, workers, ballots, step, tallies, winners, shares)
    return winners


def vote_winners(ballots: Ballots, workers: int) -> Array:
    """The class number that wins each query's vote."""
    return _count(ballots, _NO_SHARES, workers)


def vote_shares(ballots: Ballots, workers: int) -> Array:
    """(m, C): each class's share of each query's vote."""
    shares = np.zeros((len(ballots.weights), ballots.n_classes))
    _count(ballots, shares, workers)
    return shares
