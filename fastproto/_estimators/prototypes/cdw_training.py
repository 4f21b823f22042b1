"""Where CDW starts, and how it descends."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from fastproto._data.labels import class_members
from fastproto._estimators.prototypes.cdw_objective import Evaluation, Objective
from fastproto._estimators.prototypes.class_weights import Adam, WeightDescent
from fastproto._jit.memory import Array
from fastproto._jit.run import Run, ceil_div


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


class Schedule(NamedTuple):
    max_iter: int
    rate: float
    patience: float
    shrinkage: float  # over the number of rows
    learn_prototypes: bool
    n_batches: int  # in a pass over the rows
    random: Any  # a RandomState to deal the rows into batches, if there are several


class Outcome(NamedTuple):
    sigma: Array
    prototypes: Array
    best_iteration: int
    history: dict[str, Array]


def descend(
    objective: Objective,
    start: Array,
    sigma: Array,
    prototypes: Array,
    spreads: Array,
    schedule: Schedule,
    run: Run,
) -> Outcome:
    """From `sigma`, in log(start / sigma). It keeps the pass with the least leave-one-out error."""
    for_weights, for_prototypes = WeightDescent(start, schedule.shrinkage), Adam()
    n_batches, scores = schedule.n_batches, []
    n_passes, rate = ceil_div(schedule.max_iter, n_batches), schedule.rate

    def stepped(now: Evaluation, rate: float) -> tuple[Array, Array]:
        moved = prototypes
        if schedule.learn_prototypes:
            moved = prototypes + spreads * for_prototypes.step(now.by_prototype * spreads, rate)
        return for_weights.step(sigma, now.by_log_weight, rate), moved

    # `improved` is the last pass that was progress, which is what patience counts from.
    best, kept, improved = 0, (sigma, prototypes), 0
    for done in run.steps(n_passes + 1):
        with run.stage(1 if n_batches == 1 else 1 / 2):
            now = objective(sigma, prototypes, run)
        scores.append(now.error_and_loss)
        if scores[done] < scores[best]:
            # Among equal errors a lower criterion is kept, but is progress only if it is clear.
            if now.error < scores[best][0] or now.criterion < 0.99 * scores[improved][1]:
                improved = done
            best, kept = done, (sigma, prototypes)
        if done == n_passes or (done - improved) * n_batches >= schedule.patience:
            break
        if n_batches == 1:
            sigma, prototypes = stepped(now, rate)
            continue
        batches = np.array_split(schedule.random.permutation(len(objective)), n_batches)
        with run.stage(1 / 2):
            for at in run.steps(n_batches):
                # Steps shrink to nothing, so that the batches' noise dies out.
                left = 1 - (done + at / n_batches) / n_passes
                now = objective(sigma, prototypes, run, np.sort(batches[at]))
                sigma, prototypes = stepped(now, rate * left)
    errors, criteria = np.array(scores).T
    return Outcome(*kept, best, {"criterion": criteria.copy(), "loo_error": errors.copy()})
