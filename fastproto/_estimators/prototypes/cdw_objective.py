"""CDW's criterion, leave-one-out error and gradients, at given weights and prototypes."""

from typing import NamedTuple

import numpy as np

from fastproto._dense.gradient import Pairs, gradient_sums, weighted_distances
from fastproto._estimators.prototypes.criterion import assess
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.class_stream import OWN, Sides
from fastproto._search.class_weighted import OwnAndOther
from fastproto._search.collectors.sorted_lists import VACANT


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
        self._rows, self._class_numbers = rows, class_numbers.astype(np.int64)
        self._prototype_classes, self._kind, self._beta = prototype_classes, kind, beta
        self._is_alone, self._growth = to_others(class_numbers, kind)
        self._among_rows = OwnAndOther(rows, class_numbers, int(class_numbers.max()) + 1)
        self._last_indices = Sides.vacant(len(rows)).indices

    def __len__(self) -> int:
        return len(self._rows)

    def _last_neighbors(self, rows: Array, own: Array, sigma: Array, run: Run) -> Sides:
        """Weights move little in a step, so the last step's neighbours make tight thresholds."""
        known = Sides.vacant(len(rows))._replace(indices=self._last_indices[:, own])
        for distances, indices in zip(*known, strict=True):
            places = np.flatnonzero(indices != VACANT)
            pairs = Pairs(places, indices[places], self._class_numbers[indices[places]])
            distances[places] = weighted_distances(rows, self._rows, pairs, 1 / sigma, run.workers)
        return Sides(known.distances, np.ascontiguousarray(known.indices))

    def _neighbors(
        self, rows: Array, own: Array, sigma: Array, prototypes: Array, run: Run
    ) -> Sides:
        """`own` has these rows' indices."""
        numbers, search = self._class_numbers[own], self._among_rows
        if self._kind != "all":
            search = OwnAndOther(prototypes, self._prototype_classes, len(sigma))
            return search.find(rows, numbers, sigma, run)
        if search.streams(sigma, len(rows)):
            return search.find(rows, numbers, sigma, run, hidden=own)
        known = self._last_neighbors(rows, own, sigma, run)
        found = search.find(rows, numbers, sigma, run, hidden=own, known=known)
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
        now, weights = assess(found, *classes, self._beta, own=own), 1 / sigma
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
