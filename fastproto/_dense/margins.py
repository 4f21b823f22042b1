"""How far each row's own class is ahead of the best other, from -1 to 1."""

import math

import numpy as np

from fastproto._data.table import split_rows
from fastproto._dense.votes import Ballots, count_ballot
from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array, scratch
from fastproto._jit.parallel import Kernel, task_rows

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
    exponent, odds = deviance * (-0.5 / 2**_SQUARINGS), 0.0
    for power in range(len(_SERIES)):
        odds = odds * exponent + _SERIES[power]
    for _ in range(_SQUARINGS):
        odds *= odds
    return odds if deviance < _NEGLIGIBLE_DEVIANCE else 0.0


@inline
def _probability_gap(scores: Array, own: float, other: float, odds: Array) -> float:
    least, total = min(own, other), 0.0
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
    """By distance or, for DEVIANCES, by probability."""
    out, (n_tasks, step) = np.empty(len(scores)), split_rows(scores, workers, passes=8)
    classes, odds = class_numbers.astype(np.int64), scratch(workers, scores.shape[1])
    _score_margins(n_tasks, workers, scores, classes, kind, step, odds, out)
    return out


@Kernel
def _vote_margins(
    task: int, worker: int, ballots: Ballots, classes: Array, step: int, tallies: Array, out: Array
) -> None:
    tally = tallies[worker]
    for row in task_rows(task, step, len(out)):
        voters, weights = ballots.class_numbers[row], ballots.weights[row]
        tally[classes[row]], other, total = 0.0, 0.0, 0.0
        count_ballot(voters, weights, False, tally)
        for at in range(len(weights)):
            other = other if voters[at] == classes[row] else max(other, tally[voters[at]])
            total += weights[at]
        out[row] = (tally[classes[row]] - other) / total


def vote_margins(ballots: Ballots, class_numbers: Array, workers: int) -> Array:
    out, tallies = np.empty(len(class_numbers)), scratch(workers, ballots.n_classes)
    n_tasks, step = split_rows(ballots.weights, workers, passes=10)
    _vote_margins(n_tasks, workers, ballots, class_numbers.astype(np.int64), step, tallies, out)
    return out
