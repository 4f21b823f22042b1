"""Placing prototypes by k-means in each class, and moving them down the sigmoid criterion."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastproto._dense.distances import refuse_overflow
from fastproto._dense.gradient import Pairs, add_pulls, gradient_sums
from fastproto._estimators.prototypes.criterion import Assessment, WeightDescent, assess
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._estimators.prototypes.search import ClassWeightedRows, Sides
from fastproto._jit import Array, Run
from fastproto._jit.run import ceil_div
from fastproto._search.collectors.own_and_other import OWN

_SAMPLED_ROWS_PER_CENTRE, _LEAST_SAMPLED_ROWS = 32, 256
_SEED_GROWTH = 1.5
_MOST_ROUNDS = 12


def share_out(total: int, rows: DistinctRows) -> Array:
    """Each class's prototypes: one, and then more by its weight, but never more than its rows."""
    sizes = rows.class_sizes
    totals = np.bincount(rows.class_numbers, rows.weights, rows.n_classes)
    ranks = rows.ranks  # A class can claim as many prototypes as it has rows.
    claims = np.where(ranks > 0, totals[rows.class_numbers] / (ranks + 0.5), np.inf)
    granted = np.argsort(-claims, kind="stable")[:total]
    return np.bincount(rows.class_numbers[granted], minlength=len(sizes))


def _nearest(
    chunk: DistinctRows, block: Array, search: ClassWeightedRows, sigma: Array, run: Run
) -> Sides:
    return search.find(block, chunk.class_numbers, sigma, run, own_only=True)


def _seeds(
    rows: DistinctRows, shares: Array, sigma: Array, random: np.random.Generator, run: Run
) -> Array:
    """Rows drawn by weight times squared distance, as in k-means++, but several in each round."""
    is_chosen = np.zeros(len(rows), bool)
    counts = np.zeros_like(shares)
    ranks = rows.ranks
    distances = np.ones(len(rows))
    while True:
        wanted = np.minimum(shares, np.floor(_SEED_GROWTH * counts).astype(np.int64) + 1)
        with np.errstate(divide="ignore"):  # The greatest of these are a draw without replacement.
            keys = np.log(rows.weights) + 2 * np.log(distances) + random.gumbel(size=len(rows))
        order = np.lexsort((-keys, is_chosen, rows.class_numbers))
        is_chosen[order[ranks < (wanted - counts)[rows.class_numbers]]] = True
        counts = wanted
        seeds = rows.take(is_chosen)
        centres = seeds.values(run).astype(np.float64)
        if (counts == shares).all():
            return centres
        search = ClassWeightedRows(centres, seeds.class_numbers, rows.n_classes)
        found = (_nearest(each, each.values(run), search, sigma, run) for each in rows.chunks(run))
        distances = np.concatenate([each.distances[OWN] for each in found])


def refine(
    rows: DistinctRows, centres: Array, owners: Array, sigma: Array, rounds: int, run: Run
) -> None:
    """Lloyd's rounds, in place. A centre that no row is nearest to stays where it is."""
    search = ClassWeightedRows(centres, owners, rows.n_classes)
    before = np.empty(0)
    for _ in run.steps(rounds):
        pulls = np.zeros(centres.shape)
        weights = np.zeros(len(centres))
        assigned = []
        for chunk in rows.chunks(run):
            block = chunk.values(run)
            distances, indices = _nearest(chunk, block, search, sigma, run)
            refuse_overflow(distances[OWN])
            pairs = Pairs(np.arange(len(chunk)), indices[OWN], chunk.class_numbers)
            add_pulls(block, centres, pairs, chunk.weights, pulls, run.workers)
            weights += np.bincount(indices[OWN], chunk.weights, len(centres))
            assigned.append(indices[OWN])
        if np.array_equal(before, before := np.concatenate(assigned)):
            return
        centres += pulls / np.where(weights > 0, weights, 1)[:, None]


def sample_for(rows: DistinctRows, shares: Array) -> DistinctRows:
    """Enough rows to place so many centres."""
    return rows.sample(np.maximum(_SAMPLED_ROWS_PER_CENTRE * shares, _LEAST_SAMPLED_ROWS))


def k_means(
    rows: DistinctRows, shares: Array, sigma: Array, random: np.random.Generator, run: Run
) -> tuple[Array, Array]:
    """(centres, their class numbers), from a sample of the rows."""
    sample = sample_for(rows, shares)
    owners = np.repeat(np.arange(rows.n_classes, dtype=np.int64), shares)
    centres = _seeds(sample, shares, sigma, random, run.without_progress())
    refine(sample, centres, owners, sigma, _MOST_ROUNDS, run)
    return centres, owners


_BATCH_ROWS = 256
# Over the root of the number of steps, this is the size of the first step in log(sigma).
_WEIGHT_REACH = 0.6


class Settings(NamedTuple):
    beta: float
    learning_rate: float  # 0 keeps the start.
    learn_weights: bool
    rank: int = 0  # 0 is a diagonal of weights.
    shrinkage: float = 1.0


class Step(NamedTuple):
    rows: DistinctRows
    pass_number: int
    number: int
    n_steps: int
    share_left: float  # Rates are multiplied by it, so that the batches' noise dies out.


def batches(rows: DistinctRows, n_passes: int, seed: int, run: Run) -> Iterator[Step]:
    random = np.random.default_rng(seed)
    n_batches = ceil_div(len(rows), _BATCH_ROWS)
    for done in run.steps(n_passes):
        places = np.array_split(random.permutation(len(rows)), n_batches)
        for at in run.steps(n_batches):
            left = 1 - (done + at / n_batches) / n_passes
            number = done * n_batches + at
            yield Step(rows.take(places[at]), done, number, n_passes * n_batches, left)


def move_prototypes(
    prototypes: Array, block: Array, now: Assessment, beta: float, rate: float, workers: int
) -> None:
    """One step against each row's gradient, in place, in the coordinates that the weights give.

    It is scaled by the row's two distances. So in dense regions and in sparse ones alike, a row on
    a boundary moves a prototype by about `rate` of the way between them. Where many rows pull on
    one prototype its step is shortened, so that it cannot overshoot them.
    """
    own, other = now.distances
    pulls = (now.slopes.reshape(2, -1) * own * other).ravel() * (rate * len(block) * 4 / beta)
    totals = np.bincount(now.pairs.prototypes, np.abs(pulls))[now.pairs.prototypes]
    add_pulls(block, prototypes, now.pairs, pulls / (1 + totals), prototypes, workers)


class Codebook(NamedTuple):
    """Prototypes, with a diagonal of weights for each class."""

    prototypes: Array  # float64, by class
    owners: Array  # their class numbers
    sigma: Array

    def _assess_block(
        self, search: ClassWeightedRows, rows: DistinctRows, block: Array, beta: float, run: Run
    ) -> Assessment:
        found = search.find(block, rows.class_numbers, self.sigma, run)
        return assess(found, rows.class_numbers, self.owners, beta, weights=rows.weights)

    def assess(self, rows: DistinctRows, beta: float, run: Run) -> Assessment:
        search = ClassWeightedRows(self.prototypes, self.owners, rows.n_classes)
        return self._assess_block(search, rows, rows.values(run), beta, run)

    def descend(
        self, rows: DistinctRows, settings: Settings, n_passes: int, seed: int, run: Run
    ) -> tuple[Codebook, Array]:
        """The trained codebook, and for each pass the sum of its batches' `totals`."""
        book = self._replace(prototypes=self.prototypes.copy())
        beta = settings.beta
        search = ClassWeightedRows(book.prototypes, book.owners, rows.n_classes)
        history = np.zeros((n_passes, 2))
        for_weights = WeightDescent(self.sigma, settings.shrinkage / len(rows))
        for step in batches(rows, n_passes, seed, run):
            block = step.rows.values(run)
            now = book._assess_block(search, step.rows, block, beta, run)
            history[step.pass_number] += now.totals
            if settings.learn_weights:
                given = block, book.prototypes, now.pairs, 1 / book.sigma, now.slopes
                sums = gradient_sums(*given, by_prototype=False, workers=run.workers)
                rate = _WEIGHT_REACH / math.sqrt(step.n_steps) * step.share_left
                book = book._replace(sigma=for_weights.step(book.sigma, sums[:, 1], rate))
            rate = settings.learning_rate * step.share_left
            move_prototypes(book.prototypes, block, now, beta, rate, run.workers)
        return book, history
