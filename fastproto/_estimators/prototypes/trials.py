"""Choosing how `PrototypeClassifier` starts and learns, by short trials on held-out rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._dense.measuring import measure
from fastproto._dense.moments import DIAGONAL, Moments
from fastproto._estimators.prototypes.codebook import (
    Codebook,
    Settings,
    descend,
    error_and_loss,
    k_means,
    sample_for,
    share_out,
)
from fastproto._estimators.prototypes.criterion import feature_scales
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._jit import Array, Run
from fastproto._jit.run import ceil_div

# The search starts from the first of each, and goes on in whichever direction helps.
_FIRST_BETA = 16.0
_BETAS = (4.0, 8.0, 16.0, 32.0, 64.0, 128.0)
_FIRST_RATE = 0.3
_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
_LIKELY_TRIALS = 7
_JUDGING_BETA = 64.0  # Equal errors go by the criterion, which must then be the same for all.

_N_FOLDS = 5
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 2500, 20_000  # Small data uses more of its folds.
# The rows that one trial steps through, over all its folds.
_TRIAL_ROWS, _TRIAL_ROWS_PER_PROTOTYPE = 150_000, 250

KEEP_START = Settings(_FIRST_BETA, 0.0, False)


class Options(NamedTuple):
    """What the user has set. None is left to the trials."""

    n_prototypes: int
    beta: float | None
    learning_rate: float | None
    learn_weights: bool | None
    n_passes: int
    seed: int


class Choice(NamedTuple):
    scales: Array  # (d,): the first sigma of every class
    settings: Settings
    errors: dict[Settings, float]  # on the held-out rows, for each trial


class _Fold(NamedTuple):
    training: DistinctRows
    held_out: DistinctRows


def _folds(rows: DistinctRows) -> list[_Fold]:
    """Stratified folds, none of which holds out a class's only row."""
    n_parts = max(_N_FOLDS, len(rows) // _MOST_HELD_OUT)
    parts = np.where(rows.class_sizes[rows.class_numbers] > 1, np.arange(len(rows)) % n_parts, -1)
    n_folds = min(n_parts, ceil_div(_ENOUGH_HELD_OUT * n_parts, len(rows)))
    masks = (parts == at for at in range(n_folds))
    return [_Fold(rows.take(~is_held), rows.take(is_held)) for is_held in masks if is_held.any()]


def _scales_to_try(rows: DistinctRows, options: Options, run: Run) -> list[Array]:
    """Features as they are, by their ranges, and by their deviations."""
    scales = [np.ones(rows.table.width)]
    if options.learn_weights is not False:
        moments: Any = None
        for chunk in sample_for(rows, share_out(options.n_prototypes, rows)).chunks(run):
            own = measure(rows.table.take(chunk.indices), run, DIAGONAL, weights=chunk.weights)
            moments = own if moments is None else Moments.merged(moments, own)
        scales = [*reversed(feature_scales(moments)), *scales]
    # Scales that differ by one factor are the same. The later is the plainer.
    by_shape = {(each / each[0]).tobytes(): each for each in scales}
    return list(by_shape.values())


def start_for(rows: DistinctRows, scales: Array, options: Options, run: Run) -> Codebook:
    sigma = np.tile(scales, (rows.n_classes, 1))
    random = np.random.default_rng(options.seed)
    shares = share_out(options.n_prototypes, rows)
    return Codebook(*k_means(rows, shares, sigma, random, run), sigma)


class _Trials:
    def __init__(self, folds: list[_Fold], options: Options) -> None:
        self._folds = folds
        self._options = options
        self._held_weight = sum(fold.held_out.weights.sum() for fold in folds)
        self._starts: list[Codebook] = []
        self.results: dict[Settings, tuple[float, float]] = {}  # error, and then criterion

    def _held_out_loss(self, books: list[Codebook], run: Run) -> tuple[float, float]:
        each = zip(books, self._folds, strict=True)
        totals = [error_and_loss(book, fold.held_out, _JUDGING_BETA, run) for book, fold in each]
        return tuple(np.sum(totals, axis=0) / self._held_weight)

    def choose_scales(self, candidates: list[Array], run: Run) -> Array:
        """Pick the scales under which k-means alone does best. Later trials start there."""
        best = candidates[0]
        for at in run.steps(len(candidates)):
            folds = (self._folds[fold] for fold in run.steps(len(self._folds)))
            starts = [
                start_for(fold.training, candidates[at], self._options, run) for fold in folds
            ]
            found = self._held_out_loss(starts, run.without_progress())
            if not at or found < self.results[KEEP_START]:
                best = candidates[at]
                self._starts = starts
                self.results[KEEP_START] = found
        return best

    def _learned(self, at: int, settings: Settings, run: Run) -> Codebook:
        rows = self._folds[at].training
        budget = max(_TRIAL_ROWS, _TRIAL_ROWS_PER_PROTOTYPE * self._options.n_prototypes)
        passes = budget / len(self._folds) / len(rows)
        rows = rows if passes >= 1 else rows.sample(np.ceil(passes * rows.class_sizes))
        n_passes = min(self._options.n_passes, max(1, math.floor(passes)))
        return descend(self._starts[at], rows, settings, n_passes, self._options.seed, run)[0]

    def result_of(self, settings: Settings, run: Run) -> tuple[float, float]:
        if settings not in self.results:
            with run.stage(1 / _LIKELY_TRIALS if len(self.results) <= _LIKELY_TRIALS else 0):
                books = [self._learned(at, settings, run) for at in run.steps(len(self._folds))]
            self.results[settings] = self._held_out_loss(books, run.without_progress())
        return self.results[settings]

    def along(self, best: Settings, name: str, values: tuple[Any, ...], run: Run) -> Settings:
        """Try the next greater values for as long as they help or, if none does, the lesser."""
        first = values.index(getattr(best, name))
        for others in (values[first + 1 :], values[:first][::-1]):
            for value in others:
                other = best._replace(**{name: value})
                if not self.result_of(best, run) > self.result_of(other, run):
                    break
                best = other
            if getattr(best, name) != values[first]:
                break
        return best


def _search(trials: _Trials, options: Options, run: Run) -> Settings:
    beta = options.beta or _FIRST_BETA
    rate = options.learning_rate or _FIRST_RATE
    best = Settings(beta, rate, options.learn_weights is not False)
    if options.beta is None:
        best = trials.along(best, "beta", _BETAS, run)
    if options.learning_rate is None:
        best = trials.along(best, "learning_rate", _RATES, run)
    # The simpler model comes first, and wins unless the other has fewer errors.
    plain = [best._replace(learn_weights=False)] * (options.learn_weights is None)
    return min([KEEP_START, *plain, best], key=lambda each: trials.result_of(each, run)[0])


def choose(rows: DistinctRows, options: Options, run: Run) -> Choice:
    candidates = _scales_to_try(rows, options, run.without_progress())
    if not (folds := _folds(rows)):
        return Choice(candidates[0], KEEP_START, {})
    trials = _Trials(folds, options)
    settings = KEEP_START
    with run.stage(0.15):
        scales = trials.choose_scales(candidates, run)
    if options.n_passes and trials.results[KEEP_START][0] > 0:
        with run.stage(0.85):
            settings = _search(trials, options, run)
    return Choice(scales, settings, {key: error for key, (error, _) in trials.results.items()})
