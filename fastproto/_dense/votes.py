"""From distances or votes to a winning class, and to each row's margin, from -1 to 1."""

import math
from typing import NamedTuple

import numpy as np

from fastproto._data.table import split_rows
from fastproto._jit import Array, Run
from fastproto._jit.compiling import inline
from fastproto._jit.memory import CACHE_LINE, scratch
from fastproto._jit.parallel import Kernel, task_rows

_ROWS_WORTH_A_LAUNCH = 64
_EQUAL_VOTES_PER_TASK = 2048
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

    relative: float
    absolute: float


@Kernel
def _settle_ties(
    task: int, worker: int, scores: Array, ties: Ties, step: int, winners: Array, leads: Array
) -> None:
    for row in task_rows(task, step, len(scores)):
        least = scores[row, 0]
        second = np.inf
        winner = 0
        for column in range(1, scores.shape[1]):
            score = scores[row, column]
            winner = column if score < least else winner
            second = min(second, max(least, score))
            least = min(least, score)
        tied = least + (ties.relative * abs(least) + ties.absolute)
        if second <= tied:
            for column in range(scores.shape[1] - 1, -1, -1):
                if scores[row, column] <= tied:
                    scores[row, column] = least
                    winner = column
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

    class_numbers: Array  # int64 (m, k or more)
    weights: Array  # float64 (m, k)
    n_classes: int
    ties_to_nearest: bool  # Otherwise a tied vote goes to the earlier class.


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
        voters = ballots.class_numbers[row]
        weights = ballots.weights[row]
        total = 0.0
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


@Kernel
def _gather_tallies(
    task: int, worker: int, ballots: Ballots, step: int, tallies: Array, out: Array
) -> None:
    tally = tallies[worker]
    for row in task_rows(task, step, len(out)):
        voters = ballots.class_numbers[row]
        count_ballot(voters, ballots.weights[row], False, tally)
        for at in range(out.shape[1]):
            out[row, at] = tally[voters[at]]
            tally[voters[at]] = 0.0


def vote_tallies(ballots: Ballots, workers: int) -> Array:
    """(m, k) weights of the same vote, in which each class's nearest voter has all of its tally."""
    out = np.empty(ballots.weights.shape)
    n_tasks, step = split_rows(ballots.weights, workers, passes=10)
    _gather_tallies(n_tasks, workers, ballots, step, scratch(workers, ballots.n_classes), out)
    return out


# What a table of scores holds: distances, their squares, or minus twice the log joint densities.
DISTANCES, SQUARED_DISTANCES, DEVIANCES = range(3)
_NEGLIGIBLE_DEVIANCE = 80.0  # A class that is this far behind cannot change a sum of odds.
# exp(x) is exp(x / 64) squared six times. Short of a negligible deviance, x / 64 is so near 0 that
# 16 terms of Taylor's series are exact to rounding. They are listed from the highest power down.
_SQUARINGS = 6
_SERIES = tuple(1 / math.factorial(power) for power in reversed(range(16)))


@inline
def _relative_gap(own: float, other: float) -> float:
    """Magnitudes keep it within range for a metric whose distances may be negative."""
    if own == other:
        return 0.0
    if max(own, other) == math.inf:
        return 1.0 if own < other else -1.0
    unit = max(abs(own), abs(other))
    return (other / unit - own / unit) / (abs(other) / unit + abs(own) / unit)


@inline
def _odds(deviance: float) -> float:
    """exp(-deviance / 2), to about 1e-14. A loop over `math.exp` would not become vector code."""
    exponent = deviance * (-0.5 / 2**_SQUARINGS)
    odds = 0.0
    for power in range(len(_SERIES)):
        odds = odds * exponent + _SERIES[power]
    for _ in range(_SQUARINGS):
        odds *= odds
    return odds if deviance < _NEGLIGIBLE_DEVIANCE else 0.0


@inline
def _probability_gap(scores: Array, own: float, other: float, odds: Array) -> float:
    least = min(own, other)
    total = 0.0
    for column in range(len(scores)):
        odds[column] = _odds(scores[column] - least)
    for column in range(len(scores)):
        total += odds[column]
    return math.copysign(math.expm1(-abs(other - own) / 2), other - own) / total


@Kernel
def _score_margins(
    task: int,
    worker: int,
    scores: Array,
    classes: Array,
    kind: int,
    step: int,
    odds: Array,
    out: Array,
) -> None:
    for row in task_rows(task, step, len(out)):
        own, other = scores[row, classes[row]], math.inf
        for column in range(scores.shape[1]):
            other = min(other, math.inf if column == classes[row] else scores[row, column])
        if kind == SQUARED_DISTANCES:
            own, other = math.sqrt(max(own, 0.0)), math.sqrt(max(other, 0.0))
        if kind == DEVIANCES and own != other:
            out[row] = _probability_gap(scores[row], own, other, odds[worker])
        else:
            out[row] = _relative_gap(own, other)


def score_margins(scores: Array, class_numbers: Array, kind: int, workers: int) -> Array:
    """Each row's margin, by distance or, for DEVIANCES, by probability."""
    out = np.empty(len(scores))
    (n_tasks, step) = split_rows(scores, workers, passes=8)
    classes = class_numbers.astype(np.int64)
    odds = scratch(workers, scores.shape[1])
    _score_margins(n_tasks, workers, scores, classes, kind, step, odds, out)
    return out


@Kernel
def _vote_margins(
    task: int, worker: int, ballots: Ballots, classes: Array, step: int, tallies: Array, out: Array
) -> None:
    tally = tallies[worker]
    for row in task_rows(task, step, len(out)):
        voters = ballots.class_numbers[row]
        weights = ballots.weights[row]
        tally[classes[row]] = 0.0
        other = 0.0
        total = 0.0
        count_ballot(voters, weights, False, tally)
        for at in range(len(weights)):
            other = other if voters[at] == classes[row] else max(other, tally[voters[at]])
            total += weights[at]
        out[row] = (tally[classes[row]] - other) / total


def vote_margins(ballots: Ballots, class_numbers: Array, workers: int) -> Array:
    out = np.empty(len(class_numbers))
    tallies = scratch(workers, ballots.n_classes)
    n_tasks, step = split_rows(ballots.weights, workers, passes=10)
    _vote_margins(n_tasks, workers, ballots, class_numbers.astype(np.int64), step, tallies, out)
    return out


@Kernel
def _count_equal_votes(
    task: int,
    worker: int,
    distances: Array,
    indices: Array,
    class_numbers: Array,
    ties_to_nearest: bool,
    tallies: Array,
    winners: Array,
) -> None:
    for row in task_rows(task, _EQUAL_VOTES_PER_TASK, len(winners)):
        weights = distances[row]
        voters = indices[row]
        are_all_infinite = weights[0] == math.inf
        for at in range(len(voters)):
            weights[at] = are_all_infinite or weights[at] < math.inf
            voters[at] = class_numbers[voters[at]]
        winners[row] = count_ballot(voters, weights, ties_to_nearest, tallies[worker])


def equal_vote_winners(
    distances: Array,
    indices: Array,
    class_numbers: Array,
    n_classes: int,
    ties_to_nearest: bool,
    run: Run,
) -> Array:
    """`vote_winners` in one launch, for neighbours that count alike. It overwrites their lists."""
    winners = np.empty(len(indices), indices.dtype)
    n_tasks = 1 + len(indices) // _EQUAL_VOTES_PER_TASK
    workers = run.workers if n_tasks > 1 else 1
    tallies = np.empty((workers, n_classes + CACHE_LINE // 4))
    _count_equal_votes(
        n_tasks, workers, distances, indices, class_numbers, ties_to_nearest, tallies, winners
    )
    return winners
