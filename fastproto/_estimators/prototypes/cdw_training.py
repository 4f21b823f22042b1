"""CDW's objective at given weights and prototypes, where it starts, and how it descends."""

from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from fastproto._data.labels import class_members
from fastproto._data.table import Table
from fastproto._dense.gradient import Pairs, gradient_sums, weighted_distances
from fastproto._estimators.prototypes.criterion import Adam, WeightDescent, assess
from fastproto._estimators.prototypes.search import ClassWeightedRows, Sides
from fastproto._jit import Array, Run
from fastproto._jit.run import ceil_div
from fastproto._search.collectors.own_and_other import OWN
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.dataset import Dataset


class Evaluation(NamedTuple):
    criterion: float
    error: float
    by_log_weight: Array  # (C, d): the gradient in log(1 / sigma)
    by_prototype: Array  # the gradient in the prototypes; empty where they are the training rows

    @property
    def error_and_loss(self) -> tuple[float, float]:
        """Lower is better: the criterion only breaks ties."""
        return self.error, self.criterion


def to_others(class_numbers: Array, kind: str) -> tuple[Array, Array]:
    """For each row: whether it is its class's only one, and how its own distance grows without it.

    `kind` is as `Objective` has it.
    """
    counts = np.bincount(class_numbers)
    # A mean moves straight away from the row that leaves it.
    growth = counts / np.maximum(counts - 1, 1) if kind == "mean" else np.ones(len(counts))
    return (counts == 1)[class_numbers] & (kind != "free"), growth[class_numbers]


class Objective:
    """Call it with weights and prototypes, to evaluate them on the training rows, or on a batch.

    `kind` says how a row is left out: "all" hides its own prototype, "mean" takes it out of its
    class's mean, and "free" prototypes stay as they are. `beta=None` is the ratio criterion.
    """

    def __init__(
        self,
        rows: Array,
        class_numbers: Array,
        prototype_classes: Array,
        kind: str,
        beta: float | None,
    ) -> None:
        self._rows = rows
        self._class_numbers = class_numbers.astype(np.int64)
        self._prototype_classes = prototype_classes
        self._kind = kind
        self._beta = beta
        self._is_alone, self._growth = to_others(class_numbers, kind)
        self._among_rows = ClassWeightedRows(rows, class_numbers, int(class_numbers.max()) + 1)
        self._last_indices = np.full((2, len(rows)), VACANT, np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def _last_neighbors(self, rows: Array, own: Array, sigma: Array, run: Run) -> Sides:
        """Weights move little in a step, so the last step's neighbours make tight thresholds."""
        known = Sides(np.full((2, len(rows)), np.inf), self._last_indices[:, own])
        for distances, indices in zip(*known, strict=True):
            places = np.flatnonzero(indices != VACANT)
            pairs = Pairs(places, indices[places], self._class_numbers[indices[places]])
            distances[places] = weighted_distances(rows, self._rows, pairs, 1 / sigma, run.workers)
        return Sides(known.distances, np.ascontiguousarray(known.indices))

    def _neighbors(
        self, rows: Array, own: Array, sigma: Array, prototypes: Array, run: Run
    ) -> Sides:
        """`own` has these rows' indices."""
        numbers = self._class_numbers[own]
        search = self._among_rows
        if self._kind != "all":
            search = ClassWeightedRows(prototypes, self._prototype_classes, len(sigma))
            return search.find(rows, numbers, sigma, run)
        datasets = search.datasets(sigma, len(rows))
        queries = Table(rows, "X", checked=True)
        if isinstance(datasets, Dataset):
            return search.nearest(datasets, queries, numbers, run, excluded=own)
        known = self._last_neighbors(rows, own, sigma, run)
        found = search.nearest(datasets, queries, numbers, run, excluded=own, known=known)
        self._last_indices[:, own] = found.indices
        return found

    def __call__(
        self, sigma: Array, prototypes: Array, run: Run, batch: Array | None = None
    ) -> Evaluation:
        chosen = slice(None) if batch is None else batch
        rows, indices = self._rows[chosen], np.arange(len(self)) if batch is None else batch
        found = self._neighbors(rows, indices, sigma, prototypes, run)
        own = np.where(self._is_alone[chosen], np.inf, found.distances[OWN] * self._growth[chosen])
        classes = self._class_numbers[chosen], self._prototype_classes
        now = assess(found, *classes, self._beta, own=own)
        weights = 1 / sigma
        sums = gradient_sums(
            rows,
            prototypes,
            now.pairs,
            weights,
            now.slopes,
            by_prototype=self._kind != "all",
            workers=run.workers,
        )
        if self._kind == "all":
            by_log_weight, by_prototype = sums[:, 1], np.empty(0)
        else:
            by_prototype = -sums[:, 0] * weights[self._prototype_classes]
            by_log_weight = np.zeros(sigma.shape)
            np.add.at(by_log_weight, self._prototype_classes, sums[:, 1])
        return Evaluation(now.criterion, now.error, by_log_weight, by_prototype)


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
    random: np.random.RandomState | None  # Deals the rows into batches, if there are several.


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
    """Run Adam on log(start / sigma), and keep the pass of least leave-one-out error."""
    for_weights = WeightDescent(start, schedule.shrinkage)
    for_prototypes = Adam()
    n_batches = schedule.n_batches
    scores = []
    n_passes = ceil_div(schedule.max_iter, n_batches)
    rate = schedule.rate

    def stepped(now: Evaluation, rate: float) -> tuple[Array, Array]:
        moved = prototypes
        if schedule.learn_prototypes:
            moved = prototypes + spreads * for_prototypes.step(now.by_prototype * spreads, rate)
        return for_weights.step(sigma, now.by_log_weight, rate), moved

    # `improved` is the last pass that was progress, which is what patience counts from.
    best = 0
    kept = (sigma, prototypes)
    improved = 0
    for done in run.steps(n_passes + 1):
        with run.stage(1 if n_batches == 1 else 1 / 2):
            now = objective(sigma, prototypes, run)
        scores.append(now.error_and_loss)
        if scores[done] < scores[best]:
            # Among equal errors a lower criterion is kept, but is progress only if it is clear.
            if now.error < scores[best][0] or now.criterion < 0.99 * scores[improved][1]:
                improved = done
            best = done
            kept = (sigma, prototypes)
        if done == n_passes or (done - improved) * n_batches >= schedule.patience:
            break
        if schedule.random is None:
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
