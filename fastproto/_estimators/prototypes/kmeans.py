"""K-means within each class, for all the classes at once."""

import numpy as np

from fastproto._dense.distances import refuse_overflow
from fastproto._dense.gradient import Pairs, add_pulls
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.class_stream import OWN, Sides
from fastproto._search.class_weighted import OwnAndOther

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
    chunk: DistinctRows, block: Array, search: OwnAndOther, sigma: Array, run: Run
) -> Sides:
    return search.find(block, chunk.class_numbers, sigma, run, own_only=True)


def _seeds(
    rows: DistinctRows, shares: Array, sigma: Array, random: np.random.Generator, run: Run
) -> Array:
    """Rows drawn by weight times squared distance, as in k-means++, but several in each round."""
    is_chosen, counts, ranks = np.zeros(len(rows), bool), np.zeros_like(shares), rows.ranks
    distances = np.ones(len(rows))
    while True:
        wanted = np.minimum(shares, np.floor(_SEED_GROWTH * counts).astype(np.int64) + 1)
        with np.errstate(divide="ignore"):  # The greatest of these are a draw without replacement.
            keys = np.log(rows.weights) + 2 * np.log(distances) + random.gumbel(size=len(rows))
        order = np.lexsort((-keys, is_chosen, rows.class_numbers))
        is_chosen[order[ranks < (wanted - counts)[rows.class_numbers]]] = True
        counts, seeds = wanted, rows.take(is_chosen)
        centres = seeds.values(run).astype(np.float64)
        if (counts == shares).all():
            return centres
        search = OwnAndOther(centres, seeds.class_numbers, rows.n_classes)
        found = (_nearest(each, each.values(run), search, sigma, run) for each in rows.chunks(run))
        distances = np.concatenate([each.distances[OWN] for each in found])


def refine(
    rows: DistinctRows, centres: Array, owners: Array, sigma: Array, rounds: int, run: Run
) -> None:
    """Lloyd's rounds, in place. A centre that no row is nearest to stays where it is."""
    search, before = OwnAndOther(centres, owners, rows.n_classes), np.empty(0)
    for _ in run.steps(rounds):
        pulls, weights, assigned = np.zeros(centres.shape), np.zeros(len(centres)), []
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
    sample, owners = sample_for(rows, shares), np.repeat(np.arange(rows.n_classes), shares)
    centres = _seeds(sample, shares, sigma, random, run.without_progress())
    refine(sample, centres, owners, sigma, _MOST_ROUNDS, run)
    return centres, owners
