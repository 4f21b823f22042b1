"""Where CDW starts, and how it descends."""

from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from fastproto._data.labels import class_members
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto.classifiers._cdw_objective import Objective

_SHRINKAGE_TO_START = 0.2  # As a share of the shrinkage towards the other classes.
_LARGEST_LOG_WEIGHT = 20.0  # No weight moves further from its start, so all stay finite.


def cluster(
    rows: Array, class_numbers: Array, count: int, spreads: Array, seed: object
) -> tuple[Array, Array]:
    """(centres, their classes): k-means in each class, or its distinct rows where those are few."""
    centres = []
    with threadpool_limits(1):  # k-means adds up its threads' sums in whatever order they finish.
        for members in class_members(class_numbers, 0):
            own = rows[members].astype(np.float64)
            distinct = np.unique(own, axis=0)
            if len(distinct) > count:
                means = KMeans(count, n_init=1, random_state=seed).fit((own - own[0]) / spreads)
                distinct = own[0] + means.cluster_centers_ * spreads
            centres.append(distinct)
    return np.concatenate(centres), np.repeat(np.arange(len(centres)), list(map(len, centres)))


class _Adam:
    """Gives steps of about `rate` in every coordinate, against the gradient."""

    def __init__(self, rate: float) -> None:
        self._rate, self._steps = rate, 0
        self._first = self._second = np.zeros(1)

    def step(self, gradient: Array) -> Array:
        self._steps += 1
        self._first = 0.9 * self._first + 0.1 * gradient
        self._second = 0.99 * self._second + 0.01 * gradient**2
        size = np.sqrt(self._second / (1 - 0.99**self._steps))
        return -self._rate * self._first / (1 - 0.9**self._steps) / (size + 1e-12)


class Schedule(NamedTuple):
    max_iter: int
    rate: float
    patience: float
    shrinkage: float  # over the number of rows
    learn_prototypes: bool


class Outcome(NamedTuple):
    sigma: Array
    prototypes: Array
    best_iteration: int
    history: dict[str, Array]


def _shrinkage_gradient(log_weights: Array) -> Array:
    """Draws each class's weights to the classes' average, and that, less hard, to the start."""
    shared = log_weights.mean(axis=0)
    return log_weights - shared + _SHRINKAGE_TO_START * (shared - shared.mean()) / len(log_weights)


def descend(
    objective: Objective,
    start: Array,
    sigma: Array,
    prototypes: Array,
    spreads: Array,
    schedule: Schedule,
    run: Run,
) -> Outcome:
    """From `sigma`, in log(start / sigma). It keeps the step with the least leave-one-out error."""
    for_weights, for_prototypes = _Adam(schedule.rate), _Adam(schedule.rate)
    scores: list[tuple[float, float]] = []
    # `improved` is the last step that was progress, which is what patience counts from.
    best, kept, improved = 0, (sigma, prototypes), 0
    for step in run.steps(schedule.max_iter + 1):
        now = objective(sigma, prototypes, run)
        scores.append(now.standing)
        if scores[step] < scores[best]:
            # Among equal errors a lower criterion is kept, but is progress only if it is clear.
            if now.error < scores[best][0] or now.criterion < 0.99 * scores[improved][1]:
                improved = step
            best, kept = step, (sigma, prototypes)
        if step - improved >= schedule.patience:
            break
        log_weights = np.log(start / sigma)
        gradient = now.by_log_weight + schedule.shrinkage * _shrinkage_gradient(log_weights)
        log_weights += for_weights.step(gradient)
        sigma = start / np.exp(log_weights.clip(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT))
        if schedule.learn_prototypes:
            prototypes = prototypes + spreads * for_prototypes.step(now.by_prototype * spreads)
    errors, criteria = np.array(scores).T
    return Outcome(*kept, best, {"criterion": criteria.copy(), "loo_error": errors.copy()})
