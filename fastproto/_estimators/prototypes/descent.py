"""Moving prototypes, and perhaps their classes' weights, down the sigmoid criterion in batches."""

import math
from typing import NamedTuple

import numpy as np

from fastproto._dense.gradient import add_pulls, gradient_sums
from fastproto._estimators.prototypes.class_weights import WeightDescent
from fastproto._estimators.prototypes.criterion import Assessment, assess
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._jit.memory import Array
from fastproto._jit.run import Run, ceil_div
from fastproto._search.class_weighted import OwnAndOther

_BATCH_ROWS = 256
# Over the root of the number of steps, this is the size of the first step in log(sigma).
_WEIGHT_REACH = 0.6


class Codebook(NamedTuple):
    prototypes: Array  # float64, by class
    owners: Array  # their class numbers
    sigma: Array


class Settings(NamedTuple):
    beta: float
    learning_rate: float  # 0 keeps the start.
    learn_weights: bool


def _assess(
    book: Codebook, search: OwnAndOther, rows: DistinctRows, block: Array, beta: float, run: Run
) -> Assessment:
    found = search.find(block, rows.class_numbers, book.sigma, run)
    return assess(found, rows.class_numbers, book.owners, beta, weights=rows.weights)


def error_and_loss(book: Codebook, rows: DistinctRows, beta: float, run: Run) -> Array:
    """The weighted sums, over the rows, of the error and of the criterion."""
    search, totals = OwnAndOther(book.prototypes, book.owners, rows.n_classes), np.zeros(2)
    for chunk in rows.chunks(run):
        now = _assess(book, search, chunk, chunk.values(run), beta, run)
        totals += len(chunk) * np.array([now.error, now.criterion])
    return totals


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


def descend(
    start: Codebook, rows: DistinctRows, settings: Settings, n_passes: int, seed: int, run: Run
) -> tuple[Codebook, Array]:
    """The last codebook, and for each pass the `error_and_loss` that its batches had as they came."""
    book = start._replace(prototypes=start.prototypes.copy())
    beta, rate, learns_weights = settings
    search, random = OwnAndOther(*book[:2], rows.n_classes), np.random.default_rng(seed)
    n_batches, history = ceil_div(len(rows), _BATCH_ROWS), np.zeros((n_passes, 2))
    for_weights = WeightDescent(start.sigma, 1 / len(rows))
    weight_rate = _WEIGHT_REACH / math.sqrt(n_passes * n_batches)
    for done in run.steps(n_passes):
        batches = np.array_split(random.permutation(len(rows)), n_batches)
        for at in run.steps(n_batches):
            left = 1 - (done + at / n_batches) / n_passes  # Steps shrink, so that noise dies out.
            batch = rows.take(batches[at])
            block = batch.values(run)
            now = _assess(book, search, batch, block, beta, run)
            history[done] += len(batch) * now.error, len(batch) * now.criterion
            if learns_weights:
                given = block, book.prototypes, now.pairs, 1 / book.sigma, now.slopes
                sums = gradient_sums(*given, by_prototype=False, workers=run.workers)
                sigma = for_weights.step(book.sigma, sums[:, 1], weight_rate * left)
                book = book._replace(sigma=sigma)
            move_prototypes(book.prototypes, block, now, beta, rate * left, run.workers)
    return book, history
