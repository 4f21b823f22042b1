"""Choosing how `PrototypeClassifier` starts and learns, by short trials on held-out rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto._dense.class_matrices import COLUMNS
from fastproto._dense.measuring import measure
from fastproto._dense.moments import DIAGONAL, Moments
from fastproto._estimators.prototypes.codebook import (
    Codebook,
    Settings,
    k_means,
    sample_for,
    share_out,
)
from fastproto._estimators.prototypes.criterion import feature_scales
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._estimators.prototypes.matrix_training import MatrixCodebook
from fastproto._estimators.prototypes.subspace import Subspace
from fastproto._jit import Array, Run
from fastproto._jit.run import ceil_div

# Each search starts at its `_FIRST` value, and moves up or down for as long as that helps.
_FIRST_BETA = 16.0
_BETAS = (4.0, 8.0, 16.0, 32.0, 64.0, 128.0)
_FIRST_RATE = 0.3
_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
# For a matrix only the shrinkage is tried. The prototypes' rate is `_MATRIX_RATE` / sqrt(rows for
# each prototype), since a prototype that every batch moves needs smaller steps.
_MATRIX_BETA = 10.0
_MATRIX_RATE = 1.3
_FIRST_SHRINKAGE = 1.0
_SHRINKAGES = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
# The subspace grows with the root of the rows, between these limits, unless the rank is higher.
_FEWEST_AXES, _MOST_AXES = 48, 96
_AXES_PER_ROOT_OF_ROWS = 0.8
_WIDEST_FOR_AUTO = 2**17  # The subspace of wider rows would take too much memory to try unasked.
# A matrix must win by more than so many standard errors, since it makes the larger model.
_WINNING_MARGIN = 1.0
_LIKELY_TRIALS = 10
_JUDGING_BETA = 64.0  # The criterion breaks ties in error, so all trials are scored with one beta.

_N_FOLDS = 5
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 2500, 20_000  # Small data uses more of its folds.
# The rows that one trial steps through, over all its folds.
_TRIAL_ROWS, _TRIAL_ROWS_PER_PROTOTYPE = 150_000, 250

KEEP_START = Settings(_FIRST_BETA, 0.0, False)


class Options(NamedTuple):
    """What the user has set. None is left to the trials."""

    n_prototypes: int
    rank: int | None
    shrinkage: float | None
    beta: float | None
    learning_rate: float | None
    learn_weights: bool | None
    n_passes: int
    seed: int


class Choice(NamedTuple):
    scales: Array  # (d,): the first sigma of every class
    settings: Settings
    errors: dict[Settings, float]  # on the held-out rows, for each trial
    subspace: Subspace | None = None  # If the settings have a rank.


class Performance(NamedTuple):
    """How a codebook does on some rows. The means are weighted."""

    error: float
    criterion: float
    wrong_weights: Array  # Each row's weight if it is wrong, and else 0.

    def beats(self, other: "Performance") -> bool:
        return (self.error, self.criterion) < (other.error, other.criterion)

    def clearly_beats(self, other: "Performance") -> bool:
        """McNemar's test, in which only the rows that they disagree on count."""
        gains = other.wrong_weights - self.wrong_weights
        return bool(gains.sum() > _WINNING_MARGIN * np.sqrt(np.square(gains).sum()))


AnyCodebook = Codebook | MatrixCodebook


def score(cases: list[tuple[AnyCodebook, DistinctRows]], beta: float, run: Run) -> Performance:
    """One score for some codebooks, each of which classifies rows of its own."""
    totals = np.zeros(2)
    wrong_weights = []
    for book, rows in cases:
        for chunk in rows.chunks(run):
            now = book.assess(chunk, beta, run)
            totals += now.totals
            wrong_weights.append(chunk.weights * now.is_wrong)
    error, criterion = totals / sum(rows.weights.sum() for _, rows in cases)
    return Performance(error, criterion, np.concatenate(wrong_weights))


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
    # Of scales that are multiples of each other only the last is kept, which favours no scaling.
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
        self._starts: list[Codebook] = []
        self.subspace: Subspace | None = None  # Trials that have a rank need it.
        self.results: dict[Settings, Performance] = {}

    def _held_out_score(self, books: Sequence[AnyCodebook], run: Run) -> Performance:
        cases = [(book, fold.held_out) for book, fold in zip(books, self._folds, strict=True)]
        return score(cases, _JUDGING_BETA, run)

    def choose_scales(self, candidates: list[Array], run: Run) -> Array:
        """Pick the scales under which k-means alone does best. Later trials start there."""
        best = candidates[0]
        for at in run.steps(len(candidates)):
            folds = (self._folds[fold] for fold in run.steps(len(self._folds)))
            starts = [
                start_for(fold.training, candidates[at], self._options, run) for fold in folds
            ]
            found = self._held_out_score(starts, run.without_progress())
            if not at or found.beats(self.results[KEEP_START]):
                best = candidates[at]
                self._starts = starts
                self.results[KEEP_START] = found
        return best

    def _learned(self, at: int, settings: Settings, run: Run) -> AnyCodebook:
        rows = self._folds[at].training
        budget = max(_TRIAL_ROWS, _TRIAL_ROWS_PER_PROTOTYPE * self._options.n_prototypes)
        passes = budget / len(self._folds) / len(rows)
        rows = rows if passes >= 1 else rows.sample(np.ceil(passes * rows.class_sizes))
        n_passes = min(self._options.n_passes, max(1, math.floor(passes)))
        start: AnyCodebook = self._starts[at]
        if settings.rank:
            assert self.subspace is not None
            start = MatrixCodebook.starting_from(
                self._starts[at], self.subspace, settings.rank, run.workers
            )
        return start.descend(rows, settings, n_passes, self._options.seed, run)[0]

    def result_of(self, settings: Settings, run: Run) -> Performance:
        if settings not in self.results:
            with run.stage(1 / _LIKELY_TRIALS if len(self.results) <= _LIKELY_TRIALS else 0):
                books = [self._learned(at, settings, run) for at in run.steps(len(self._folds))]
            self.results[settings] = self._held_out_score(books, run.without_progress())
        return self.results[settings]

    def along(self, best: Settings, name: str, values: tuple[Any, ...], run: Run) -> Settings:
        """Try the next greater values for as long as they help or, if none does, the lesser."""
        first = values.index(getattr(best, name))
        for others in (values[first + 1 :], values[:first][::-1]):
            for value in others:
                other = best._replace(**{name: value})
                so_far = self.result_of(best, run)
                if not self.result_of(other, run).beats(so_far):
                    break
                best = other
            if getattr(best, name) != values[first]:
                break
        return best


def _best_diagonal(trials: _Trials, options: Options, run: Run) -> Settings:
    beta = options.beta or _FIRST_BETA
    rate = options.learning_rate or _FIRST_RATE
    best = Settings(beta, rate, options.learn_weights is not False)
    if options.shrinkage is not None:
        best = best._replace(shrinkage=options.shrinkage)
    if options.beta is None:
        best = trials.along(best, "beta", _BETAS, run)
    if options.learning_rate is None:
        best = trials.along(best, "learning_rate", _RATES, run)
    # The simpler model comes first, and wins unless the other has fewer errors.
    plain = [best._replace(learn_weights=False)] * (options.learn_weights is None)
    return min([KEEP_START, *plain, best], key=lambda each: trials.result_of(each, run).error)


def _subspace_for(rows: DistinctRows, scales: Array, options: Options, run: Run) -> Subspace:
    by_rows = COLUMNS * round(_AXES_PER_ROOT_OF_ROWS * math.sqrt(len(rows)) / COLUMNS)
    n_axes = min(max(by_rows, _FEWEST_AXES), _MOST_AXES, rows.table.width)
    n_axes = max(n_axes, options.rank or 0)
    subspace = Subspace.fit(rows, scales, n_axes, options.seed, run.without_progress())
    subspace.keep_coordinates(rows, run.without_progress())
    return subspace


def _first_matrix(n_rows: int, subspace: Subspace, options: Options) -> Settings:
    rate = min(_FIRST_RATE, _MATRIX_RATE * math.sqrt(options.n_prototypes / n_rows))
    return Settings(
        beta=options.beta or _MATRIX_BETA,
        learning_rate=(options.learning_rate or rate) if options.n_passes else 0.0,
        learn_weights=True,
        rank=options.rank or len(subspace.axes),
        shrinkage=_FIRST_SHRINKAGE if options.shrinkage is None else options.shrinkage,
    )


def _best_matrix(
    trials: _Trials, rows: DistinctRows, scales: Array, options: Options, run: Run
) -> Settings:
    trials.subspace = _subspace_for(rows, scales, options, run)
    first = _first_matrix(len(rows), trials.subspace, options)
    if options.shrinkage is not None or not options.n_passes:
        return first
    return trials.along(first, "shrinkage", _SHRINKAGES, run)


def choose(rows: DistinctRows, options: Options, run: Run) -> Choice:
    candidates = _scales_to_try(rows, options, run.without_progress())
    if not (folds := _folds(rows)):
        if not options.rank:
            return Choice(candidates[0], KEEP_START, {})
        subspace = _subspace_for(rows, candidates[0], options, run)
        return Choice(candidates[0], _first_matrix(len(rows), subspace, options), {}, subspace)

    trials = _Trials(folds, options)
    with run.stage(0.15):
        scales = trials.choose_scales(candidates, run)
    best = KEEP_START
    with run.stage(0.85):
        if options.rank:
            best = _best_matrix(trials, rows, scales, options, run)
        elif options.n_passes and trials.results[KEEP_START].error > 0:
            best = _best_diagonal(trials, options, run)
            to_beat = trials.results[best]
            flawless = Performance(0.0, 0.0, np.zeros_like(to_beat.wrong_weights))
            may_try = options.rank is None and 1 < rows.table.width <= _WIDEST_FOR_AUTO
            if may_try and flawless.clearly_beats(to_beat):
                matrix = _best_matrix(trials, rows, scales, options, run)
                best = matrix if trials.result_of(matrix, run).clearly_beats(to_beat) else best
    errors = {settings: result.error for settings, result in trials.results.items()}
    return Choice(scales, best, errors, trials.subspace if best.rank else None)
