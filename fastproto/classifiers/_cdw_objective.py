"""CDW's criterion, leave-one-out error and gradients, at given weights and prototypes."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fastproto._data.labels import Labels, class_members
from fastproto._data.table import Table
from fastproto._dense.gradient import Pairs, gradient_sums, weighted_distances
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.by_class import ClassSearch
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.collectors.top_k import TopK
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter
from fastproto._search.prototypes import Prototypes, RowIds
from fastproto._search.ranking import Ranker

# Each training row has a nearest prototype in its own class, and one in any other.
OWN, OTHER = 0, 1


class WeightedPrototypes(Prototypes):
    """Prototypes that are each measured under the weights of their own class."""

    def __init__(self, rows: Array, class_numbers: Array, sigma: Array, *, keep: bool) -> None:
        table, labels = Table(rows, "X", checked=True), Labels(np.arange(len(sigma)), class_numbers)
        super().__init__(table, Minkowski(table.width), labels, keep=keep)
        self._metrics = [Minkowski(table.width, scale=1 / spreads) for spreads in sigma]

    @cached_property
    def by_class(self) -> ClassSearch:
        return self._class_search(self._metrics, None)

    @cached_property
    def ties_by_class(self) -> list[Ranker]:
        classes = self._class_search(self._metrics, self.ids_by_class_first())
        return [classes.ranker_for(number) for number in range(len(self._metrics))]


class Evaluation(NamedTuple):
    criterion: float
    error: float
    winners: Array
    by_log_weight: Array  # (C, d): the gradient in log(1 / sigma)
    by_prototype: Array  # the gradient in the prototypes; empty where they are the training rows

    @property
    def standing(self) -> tuple[float, float]:
        """Lower is better: the criterion only breaks ties."""
        return self.error, self.criterion


class Objective:
    """Call it with weights and prototypes, to evaluate them on the training rows.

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
        self._table, self._class_numbers = Table(rows, "X", checked=True), class_numbers
        self._prototype_classes, self._kind, self._beta = prototype_classes, kind, beta
        counts = np.bincount(class_numbers)
        self._members = class_members(class_numbers, len(counts))
        self._ids = RowIds(len(prototype_classes), len(counts), class_first=True)
        self._hidden: RowFilter = NO_FILTER
        if kind == "all":
            self._hidden = LeaveOut(self._ids.pack(self._table.row_indices, class_numbers))
        self._is_alone = (counts == 1)[class_numbers] & (kind != "free")
        # A mean moves straight away from the row that leaves it.
        self._growth = (
            (counts / np.maximum(counts - 1, 1))[class_numbers] if kind == "mean" else 1.0
        )
        self._last_ids: Array | None = None

    def _pairs(self, rows: Array, ids: Array) -> Pairs:
        return Pairs(rows, self._ids.indices(ids), self._ids.class_numbers(ids))

    def _first_guesses(self, sigma: Array, prototypes: Array, run: Run) -> tuple[Array, Array]:
        """Weights move little in a step, so the last step's neighbours make tight gates."""
        table = self._table
        distances = np.full((2, len(table)), np.inf)
        ids = np.full((2, len(table)), VACANT, np.int64)
        if self._last_ids is not None and self._kind == "all":
            for side, is_known in enumerate(self._last_ids != VACANT):
                pairs = self._pairs(table.row_indices, np.where(is_known, self._last_ids[side], 0))
                found = weighted_distances(table.values, prototypes, pairs, 1 / sigma, run.workers)
                distances[side], ids[side] = np.where(is_known, found, np.inf), self._last_ids[side]
        return distances, ids

    def _neighbors(self, sigma: Array, prototypes: Array, run: Run) -> tuple[Array, Array]:
        """(2, n) distances and ids, for OWN and OTHER."""
        distances, ids = self._first_guesses(sigma, prototypes, run)
        best = TopK(distances[OTHER, :, None], ids[OTHER, :, None], NEAREST)

        def swap_sides(rows: Array) -> None:
            for own, other in (distances, ids):
                own[rows], other[rows] = other[rows], own[rows]

        # One search of a class serves every row. It improves the OTHER side, so for its duration
        # the class's own members have their sides swapped.
        weighted = WeightedPrototypes(prototypes, self._prototype_classes, sigma, keep=False)
        for number in run.steps(len(sigma)):
            swap_sides(self._members[number])
            weighted.ties_by_class[number].searcher.search(self._table, best, self._hidden, run)
            swap_sides(self._members[number])
        self._last_ids = ids
        return distances, ids

    def _losses(self, ratios: Array) -> tuple[Array, Array]:
        """Each row's share of the criterion, and its derivative in the log of the ratio."""
        finite = np.isfinite(ratios)
        if self._beta is None:
            shares = np.where(finite, ratios, 0) / max(1, finite.sum())
            return shares, shares
        losses = expit(self._beta * (np.minimum(ratios, 1e100) - 1))
        slopes = self._beta * losses * (1 - losses) * np.where(finite, ratios, 0)
        return losses / len(ratios), slopes / len(ratios)

    def __call__(self, sigma: Array, prototypes: Array, run: Run) -> Evaluation:
        distances, ids = self._neighbors(sigma, prototypes, run)
        own = np.where(self._is_alone, np.inf, distances[OWN] * self._growth)
        other, rivals = distances[OTHER], self._ids.class_numbers(ids[OTHER])
        is_right = (own < other) | ((own == other) & (self._class_numbers < rivals))
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            losses, by_log_ratio = self._losses(np.where(own == other, 1.0, own / other))
            # The derivative in half of each squared distance.
            slopes = by_log_ratio * np.array([[1.0], [-1.0]]) / distances**2
        # Where either distance is zero or infinite, no weight changes the ratio.
        rows = np.flatnonzero((by_log_ratio > 0) & (np.abs(slopes) < 1e100).all(axis=0))
        weights = 1 / sigma
        sums = gradient_sums(
            self._table.values,
            prototypes,
            self._pairs(np.tile(rows, 2), ids[:, rows].ravel()),
            weights,
            slopes[:, rows].ravel(),
            by_prototype=self._kind != "all",
            workers=run.workers,
        )
        if self._kind == "all":
            by_log_weight, by_prototype = sums[:, 1], np.empty(0)
        else:
            by_prototype = -sums[:, 0] * weights[self._prototype_classes]
            by_log_weight = np.zeros(sigma.shape)
            np.add.at(by_log_weight, self._prototype_classes, sums[:, 1])
        winners = np.where(is_right, self._class_numbers, rivals)
        return Evaluation(losses.sum(), np.mean(~is_right), winners, by_log_weight, by_prototype)
