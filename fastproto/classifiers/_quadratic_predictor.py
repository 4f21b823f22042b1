"""The arithmetic that MICD and the Gaussian classifier share: each class under its covariance."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import name_classes
from fastproto._data.table import Table
from fastproto._dense.downdate import diagonal_downdate, full_downdate
from fastproto._dense.linalg import has_full_rank, inverse_factor
from fastproto._dense.measuring import measure
from fastproto._dense.moments import DIAGONAL, FULL, POOLED, Moments
from fastproto._dense.norms import SQUARED
from fastproto._dense.quadratic import QuadraticForms
from fastproto._dense.votes import Ties, settle_ties
from fastproto._jit.costs import COSTS
from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.mapped import Mapped
from fastproto.classifiers._diagonal_refit import DiagonalRefits
from fastproto.classifiers._mean_predictor import MeanPredictor
from fastproto.classifiers._predictor import UNDECIDED, Predictor
from fastproto.classifiers._ridge import Spread

# A downdate that leaves less than this share of some variance has lost too many digits.
_LEAST_TRUSTED_REMAINDER = 1e-6
_FEWEST_CHUNK_ROWS = 256
# Scores that are equal on paper come out this close, whether from a fit or from a downdate.
_TIE_RELATIVE, _TIE_ABSOLUTE = 1e-11, 1e-24
_COARSEST_MEAN = 1e-5  # In deviations. If means round by more, too many rows would need a refit.


class Settings(NamedTuple):
    """A saved model keeps these, by name."""

    covariance: str
    regularization: float  # The multiple of each feature's overall variance that is always added.
    fallback: float  # Unless it is 0, "auto" takes over if some covariance is singular.
    gaussian: bool = False
    log_priors: Array | None = None

    @property
    def detail(self) -> int:
        return {"diagonal": DIAGONAL, "full": FULL, "pooled": POOLED}[self.covariance]


class QuadraticPredictor(Predictor):
    """`ridge`, if given, is added to the diagonals in place of what the settings would add."""

    def __init__(
        self, classes: Array, moments: Moments, settings: Settings, ridge: Array | None = None
    ) -> None:
        self._is_pooled = settings.covariance == "pooled"
        moments = moments.pooled() if self._is_pooled else moments
        self._classes, self._moments, self._settings = classes, moments, settings
        self.n_classes, self.means, self._counts = len(classes), moments.means, moments.weights
        self._present = moments.weights > 0
        self.regularization = settings.regularization
        self.singular = ""  # Says which covariances are, if that is why it regularises.
        if ridge is None:
            variances = moments.overall_variances
            self._varying = np.flatnonzero(variances)
            self.ridge = self.regularization * variances
            if not self.regularization:
                self._mend_if_singular(variances)
        else:
            self._varying, self.ridge = np.flatnonzero(ridge), ridge
        self._factors = self._factors_over(moments.scatter_weights)
        # What each class adds to its quadratic form.
        self.offsets = np.where(self._present, self._log_determinants(self._factors), np.inf)
        if settings.gaussian:
            self.offsets -= 2 * self.log_priors
        largest_offset = np.abs(self.offsets[np.isfinite(self.offsets)]).max()
        self._ties = Ties(_TIE_RELATIVE, float(_TIE_ABSOLUTE + _TIE_RELATIVE * largest_offset))

    def __reduce__(self) -> Any:
        """Packed arrays suit one processor only, so another process makes its own."""
        return type(self), (self._classes, self._moments, self._settings, self._held_ridge)

    @property
    def _held_ridge(self) -> Array | None:
        return self.ridge if self.ridge.any() else None

    def _covariances(self, counts: Array) -> tuple[Array, Array]:
        """(class numbers, covariances over the features that vary). A pooled one is class 0's."""
        numbers = np.flatnonzero(counts > 0)
        scatter, counts = self._moments.scatter[numbers][:, self._varying], counts[numbers]
        if scatter.ndim == 2:
            return numbers, scatter / counts[:, None]
        return numbers, scatter[:, :, self._varying] / counts[:, None, None]

    def _mend_if_singular(self, overall_variances: Array) -> None:
        numbers, covariances = self._covariances(self._moments.scatter_weights)
        singular = numbers[[not has_full_rank(each) for each in covariances]]
        if not len(singular):
            return
        names = name_classes(self._classes[self._present if self._is_pooled else singular])
        self.singular = f"The {self._settings.covariance} covariance of {names} is singular"
        if not self._settings.fallback:
            raise ValueError(f"{self.singular}. Use regularization='auto', or a number above 0.")
        self.regularization = self._settings.fallback
        if self._moments.lows is None:  # A model from format 1 keeps the meaning that "auto" had.
            self.ridge = self.regularization * overall_variances
        else:
            self.ridge = Spread.of_each_class(self._moments).of_all().ridge()

    def _factors_over(self, counts: Array) -> Array:
        """F with F'F = inverse of (scatter / count + ridge); zero for ignored features."""
        varying, ridge = self._varying, self.ridge[self._varying]
        factors = np.zeros(self._moments.scatter.shape)
        for number, covariance in zip(*self._covariances(counts), strict=True):
            if covariance.ndim == 1:
                factors[number, varying] = (covariance + ridge) ** -0.5
                continue
            try:
                factor = inverse_factor(covariance + np.diag(ridge))
            except np.linalg.LinAlgError as error:
                raise ValueError(
                    f"The covariance of {name_classes(self._classes[[number]])} is singular, and "
                    f"regularization={self.regularization:g} is too small to mend it."
                ) from error
            factors[number][np.ix_(varying, varying)] = factor
        return factors

    def _log_determinants(self, factors: Array) -> Array:
        """log det(2 pi S) for the Gaussian classifier. MICD has no such term."""
        if not self._settings.gaussian:
            return np.zeros(len(factors))
        diagonals = (factors if factors.ndim == 2 else factors.diagonal(0, 1, 2))[:, self._varying]
        return (math.log(2 * math.pi) - 2 * np.log(np.where(diagonals, diagonals, 1))).sum(axis=1)

    @property
    def log_priors(self) -> Array:
        given = self._settings.log_priors
        if given is None:
            shares, absent = self._counts / self._counts.sum(), np.full(self.n_classes, -np.inf)
            return np.log(shares, where=self._present, out=absent)
        if len(given) != self.n_classes:
            raise ValueError(f"priors has {len(given)} entries, for {self.n_classes} classes.")
        if np.isinf(given[self._present]).all():
            raise ValueError("priors is zero for every class that has rows.")
        return given

    def precision(self, class_number: int) -> Array:
        """The inverse of a class's regularised covariance."""
        factor = self._factors[0 if self._is_pooled else class_number]
        return np.diag(factor**2) if factor.ndim == 1 else factor.T @ factor

    def _forms_under(self, factors: Array) -> MeanPredictor | QuadraticForms:
        if not self._is_pooled:
            return QuadraticForms(self.means, factors)
        # With one covariance, each row is whitened once rather than for each class.
        centre = np.median(self.means[self._present], axis=0)
        metric = Mapped(len(centre), report=SQUARED, matrix=factors[0], centre=centre)
        return MeanPredictor(self._moments, metric)

    @cached_property
    def _forms(self) -> MeanPredictor | QuadraticForms:
        return self._forms_under(self._factors)

    def chunk_rows(self, table: Table) -> int:
        by_time = TUNING.step_seconds / (self._factors.size * COSTS.float64_term / 2)
        return min(super().chunk_rows(table), max(_FEWEST_CHUNK_ROWS, int(by_time)))

    def _scores(self, chunk: Table, run: Run) -> Array:
        if isinstance(self._forms, MeanPredictor):
            scores = self._forms.distances(chunk, run)
        else:
            scores = self._forms.for_every_class(chunk.block(slice(None), run), run.workers)
        if self.offsets.any():
            scores += self.offsets
        return scores

    def distances(self, chunk: Table, run: Run) -> Array:
        scores = self._scores(chunk, run)
        settle_ties(scores, self._ties, run.workers)
        return scores if self._settings.gaussian else np.sqrt(scores, out=scores)

    def winners(self, chunk: Table, run: Run) -> Array:
        return settle_ties(self._scores(chunk, run), self._ties, run.workers)[0]

    @cached_property
    def _with_one_row_fewer(self) -> tuple[Array, MeanPredictor | QuadraticForms]:
        """Factors and forms for the whole scatter over the smaller count. The docs call that B."""
        factors = self._factors_over(np.maximum(self._moments.scatter_weights - 1, 1))
        return factors, self._forms_under(factors)

    @cached_property
    def _mean_rounding(self) -> Array:
        """How far rounding may have moved each class's mean, in its own deviations."""
        factors = self._factors
        gains = (
            factors if factors.ndim == 2 else np.sqrt(np.einsum("cij,cij->cj", factors, factors))
        )
        return np.minimum((gains * np.spacing(np.abs(self.means))).sum(axis=1), _COARSEST_MEAN)

    def _prior_terms(self) -> tuple[Array, Array]:
        """What each class's prior adds to a score: for another class's row, and for its own."""
        counts, settings = self._counts, self._settings
        for_others = -2 * self.log_priors if settings.gaussian else np.zeros(self.n_classes)
        for_own = np.where(counts > 1, for_others, np.inf)
        if settings.gaussian and settings.log_priors is None:  # The class is then a little rarer.
            for_own += 2 * np.log(counts / np.maximum(counts - 1, 1))
        return for_others, for_own

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> Array:
        """By the rank-one downdates in docs/maths.md, whose g and a are `growth` and `loss`."""
        counts, own = self._counts, (np.arange(len(chunk)), class_numbers)
        others, (factors, forms) = np.maximum(counts - 1, 1), self._with_one_row_fewer
        growth = counts / others
        loss = (counts > 1) * growth / (counts.sum() - 1 if self._is_pooled else others)
        other_priors, own_priors = self._prior_terms()
        if isinstance(forms, MeanPredictor):
            scores = forms.distances(chunk, run)
            downdate = full_downdate(scores[own], loss[class_numbers])
            # Twice each row's overlap u' inv(B) e with each class, by the law of cosines.
            terms = forms.distances(Table(self.means[class_numbers], "X", checked=True), run)
            terms -= scores
            terms -= scores[own][:, None]
            terms *= terms
            terms *= (loss[class_numbers] / (4 * downdate.least_remainder))[:, None]
            scores += terms
            scores += other_priors
            determinants = np.zeros(len(chunk))  # All classes share it.
        else:
            scores, block = self._scores(chunk, run), chunk.block(slice(None), run)
            if factors.ndim == 2:
                downdate = diagonal_downdate(
                    block, class_numbers, self.means, factors, loss, run.workers
                )
            else:
                own_forms = forms.for_own_class(block, class_numbers, run.workers)
                downdate = full_downdate(own_forms, loss[class_numbers])
            determinants = self._log_determinants(factors)[class_numbers]
            determinants += self._settings.gaussian * downdate.log_remainder
        own_forms = growth[class_numbers] ** 2 * downdate.form
        scores[own] = own_forms + determinants + own_priors[class_numbers]
        winners, leads = settle_ties(scores, self._ties, run.workers)

        # Far from the origin, the refit's mean rounds differently by enough to decide a tie.
        doubt = 8 * np.sqrt(own_forms) * self._mean_rounding[class_numbers]
        is_near_tie = (leads < doubt) & (doubt > _TIE_RELATIVE * (own_forms + 1))
        is_singular = downdate.least_remainder < _LEAST_TRUSTED_REMAINDER
        return np.where(is_singular | is_near_tie, UNDECIDED, winners)

    def _moments_of(self, table: Table, class_numbers: Array, counted: Array, run: Run) -> Moments:
        weights = counted.astype(np.float64)
        return measure(table, run, self._settings.detail, class_numbers, self.n_classes, weights)

    def split_undecided(
        self, table: Table, class_numbers: Array, winners: Array, run: Run
    ) -> tuple[Moments, Array]:
        """The moments of the rows that `left_out` decided, and the other rows themselves."""
        undecided = winners == UNDECIDED
        rows = np.array(table.native_values(np.flatnonzero(undecided)), np.float64)
        return self._moments_of(table, class_numbers, ~undecided, run), rows

    def refit_undecided(
        self, winners: Array, class_numbers: Array, decided: Moments, rows: Array, run: Run
    ) -> None:
        """Fill in `winners` by really refitting without each undecided row.

        Most such rows alone give their class some direction, so a class has at most about d.
        """
        table, undecided = Table(rows, "X"), np.flatnonzero(winners == UNDECIDED)
        numbers, settings = class_numbers[undecided], self._settings
        if settings.detail == DIAGONAL and settings.fallback and self._held_ridge is None:
            winners[undecided] = self._refit_diagonal(table, numbers, decided, run)
            return
        for at, row in enumerate(undecided):
            others = self._moments_of(table, numbers, undecided != row, run)
            try:
                moments = decided.merged(others)
                refit = QuadraticPredictor(self._classes, moments, settings, self._held_ridge)
            except ValueError as error:
                raise ValueError(f"Without row {row}: {error}") from error
            winners[row] = refit.winners(table.chunk(slice(at, at + 1)), run)[0]

    def _refit_diagonal(
        self, table: Table, class_numbers: Array, decided: Moments, run: Run
    ) -> Array:
        """The same winners, found for one row of every class at a time."""
        winners = np.full(len(table), UNDECIDED, np.int64)
        other_priors, own_priors = self._prior_terms()
        refits = DiagonalRefits(self._moments, self._settings.gaussian)
        while len(waiting := np.flatnonzero(winners == UNDECIDED)):
            _, firsts = np.unique(class_numbers[waiting], return_index=True)
            chosen = waiting[firsts[: max(1, TUNING.chunk_bytes // (24 * self.n_classes))]]
            counted, numbers = np.ones(len(table), bool), class_numbers[chosen]
            counted[chosen] = False
            without = decided.merged(self._moments_of(table, class_numbers, counted, run))
            scores = refits.scores(without, table.values[chosen], numbers, run.workers)
            own = np.arange(len(chosen)), numbers
            own_scores = scores[own] + own_priors[numbers]
            scores += other_priors
            scores[own] = own_scores
            winners[chosen], _ = settle_ties(scores, self._ties, run.workers)
        return winners
