"""CDW's criterion, leave-one-out error and gradients, at given weights and prototypes."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fastproto._engines.best import NEAREST, Best
from fastproto._engines.gradient import Pairs, pair_distances, pulled_sums
from fastproto._engines.metric import Metric
from fastproto._engines.rules import class_members
from fastproto._engines.searcher import Searcher
from fastproto._engines.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._kernels.topk import VACANT
from fastproto._prototypes import class_ranks

OWN, OTHER = 0, 1


def weighted_searchers(
    prototypes: Table, owners: Array, sigma: Array, *, keep: bool
) -> list[Searcher]:
    """One for each class, under that class's weights, reporting `class_ranks`."""
    ranks, members = class_ranks(owners), class_members(owners, len(sigma))
    return [
        Searcher(
            prototypes, Metric(prototypes.width, scale=1 / spreads), rows, ids=ranks, keep=keep
        )
        for spreads, rows in zip(sigma, members, strict=True)
    ]


class Evaluation(NamedTuple):
    criterion: float
    error: float
    winners: Array
    by_log_weight: Array  # (C, d): the gradient in log(1 / sigma)
    by_prototype: Array  # the gradient in the prototypes; empty where they are the samples

    @property
    def standing(self) -> tuple[float, float]:
        """Lower is better: the criterion only breaks ties."""
        return self.error, self.criterion


class Objective:
    """`kind` says how a sample is left out: "all" skips it, "mean" takes it out of its class's
    mean, and "free" prototypes stay as they are. `beta=None` is the ratio criterion."""

    def __init__(
        self, rows: Array, codes: Array, owners: Array, kind: str, beta: float | None
    ) -> None:
        self._table, self._codes, self._owners = Table(rows, "X", checked=True), codes, owners
        self._kind, self._beta, counts = kind, beta, np.bincount(codes)
        self._members = class_members(codes, len(counts))
        self._skip = class_ranks(codes) if kind == "all" else None
        self._alone = (counts == 1)[codes] & (kind != "free")
        self._growth = (counts / np.maximum(counts - 1, 1))[codes] if kind == "mean" else 1.0
        self._last: Array | None = None

    def _pairs(self, rows: Array, ranks: Array) -> Pairs:
        labels, prototypes = np.divmod(ranks, len(self._owners))
        return Pairs(rows, prototypes, labels)

    def _neighbours(self, sigma: Array, prototypes: Array, run: Run) -> tuple[Array, Array]:
        """(2, n) distances and ranks: the nearest prototype of the own class, and of any other."""
        count = len(self._table)
        scores, ranks = np.full((2, count), np.inf), np.full((2, count), VACANT)
        if self._last is not None and self._kind == "all":
            # Weights move little in a step, so the last neighbours make tight first guesses.
            for side, known in enumerate(self._last != VACANT):
                pairs = self._pairs(np.arange(count), np.where(known, self._last[side], 0))
                found = pair_distances(
                    self._table.values, prototypes, pairs, 1 / sigma, run.workers
                )
                scores[side], ranks[side] = np.where(known, found, np.inf), self._last[side]
        searchers = weighted_searchers(
            Table(prototypes, "X", checked=True), self._owners, sigma, keep=False
        )
        best = Best(scores[OTHER, :, None], ranks[OTHER, :, None], NEAREST)

        def swap_sides(rows: Array) -> None:
            scores[:, rows], ranks[:, rows] = scores[::-1, rows], ranks[::-1, rows]

        for label in run.steps(len(searchers)):
            swap_sides(self._members[label])
            searchers[label].improve(best, self._table, self._skip, run)
            swap_sides(self._members[label])
        self._last = ranks
        return scores, ranks

    def _losses(self, ratios: Array) -> tuple[Array, Array]:
        """Each sample's share of the criterion, and its derivative in log ratio."""
        finite = np.isfinite(ratios)
        if self._beta is None:
            shares = np.where(finite, ratios, 0) / max(1, finite.sum())
            return shares, shares
        losses = expit(self._beta * (np.minimum(ratios, 1e100) - 1))
        slopes = self._beta * losses * (1 - losses) * np.where(finite, ratios, 0)
        return losses / len(ratios), slopes / len(ratios)

    def __call__(self, sigma: Array, prototypes: Array, run: Run) -> Evaluation:
        distances, ranks = self._neighbours(sigma, prototypes, run)
        own, other = np.where(self._alone, np.inf, distances[OWN] * self._growth), distances[OTHER]
        rivals = ranks[OTHER] // len(self._owners)
        stays = (own < other) | ((own == other) & (self._codes < rivals))
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            losses, slopes = self._losses(np.where(own == other, 1.0, own / other))
            pulls = slopes * np.array([[1.0], [-1.0]]) / distances**2
        # Where either distance is zero or infinite, no weight changes the ratio.
        rows = np.flatnonzero((slopes > 0) & (np.abs(pulls) < 1e100).all(axis=0))
        pairs, weights = self._pairs(np.tile(rows, 2), ranks[:, rows].ravel()), 1 / sigma
        arguments = self._table.values, prototypes, pairs, weights, pulls[:, rows].ravel()
        sums = pulled_sums(*arguments, by_prototype=self._kind != "all", workers=run.workers)
        if self._kind == "all":
            by_log_weight, by_prototype = sums[:, 1], np.empty(0)
        else:
            by_log_weight, by_prototype = np.zeros(sigma.shape), -sums[:, 0] * weights[self._owners]
            np.add.at(by_log_weight, self._owners, sums[:, 1])
        winners = np.where(stays, self._codes, rivals)
        return Evaluation(losses.sum(), np.mean(~stays), winners, by_log_weight, by_prototype)
