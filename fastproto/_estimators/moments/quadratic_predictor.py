"""The arithmetic that MICD and the Gaussian classifier share: each class under its covariance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from fastproto._data.labels import name_classes, places_in
from fastproto._data.table import Table
from fastproto._dense.downdate import add_pooled_downdate, diagonal_downdate, full_downdate
from fastproto._dense.linalg import has_full_rank, inverse_factor
from fastproto._dense.measuring import measure
from fastproto._dense.moments import DIAGONAL, FULL, POOLED, Moments
from fastproto._dense.norms import SQUARED
from fastproto._dense.quadratic import QuadraticForms
from fastproto._dense.votes import DEVIANCES, SQUARED_DISTANCES, Ties, settle_ties
from fastproto._estimators.moments.mean_predictor import MeanPredictor
from fastproto._estimators.moments.ridge import DiagonalRefits, Spread, auto_ridges
from fastproto._estimators.predictor import Predictor
from fastproto._jit import COSTS, TUNING, Array, Run, cached_property
from fastproto._metrics.minkowski import Mapped
from fastproto._search.reducers.reducer import UNDECIDED, ByDistances

# A downdate that leaves less than this share of some variance has lost too many digits.
LEAST_TRUSTED_REMAINDER = 1e-6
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
    prior_classes: Array | None = None  # The class of each prior, unless they are in sorted order.
    # False in models from before format 5, whose "auto" gives one ridge to every class.
    is_selective: bool = False

    def for_classes(self, classes: Array) -> Settings:
        """These settings, with priors in this class order. Other classes' are shared out."""
        if self.prior_classes is None or self.log_priors is None:
            return self
        places = places_in(classes, self.prior_classes)
        counts = np.bincount(places[places >= 0], minlength=len(classes))
        if (counts != 1).any():
            raise ValueError(f"priors needs one entry for {name_classes(classes[counts != 1])}.")
        log_priors = np.empty(len(classes))
        log_priors[places[places >= 0]] = self.log_priors[places >= 0]
        if (places < 0).any() and np.isfinite(log_priors).any():
            log_priors -= logsumexp(log_priors)
        return self._replace(log_priors=log_priors, prior_classes=None)

    @property
    def detail(self) -> int:
        return {"diagonal": DIAGONAL, "full": FULL, "pooled": POOLED}[self.covariance]


class Regularized(NamedTuple):
    varying: Array  # The features that are not ignored.
    ridges: Array  # What is added to the diagonal of each covariance: (C, d) or, pooled, (1, d).


class QuadraticPredictor(Predictor):
    """`held`, if given, takes the place of what the settings would add to the diagonals."""

    def __init__(
        self, classes: Array, moments: Moments, settings: Settings, held: Regularized | None = None
    ) -> None:
        settings = settings.for_classes(classes)
        self._is_pooled = settings.covariance == "pooled"
        moments = moments.pooled() if self._is_pooled else moments
        self._classes = classes
        self.moments = moments
        self.settings = settings
        self.n_classes = len(classes)
        self.means = moments.means
        self._counts = moments.weights
        self._present = moments.weights > 0
        self.regularization = settings.regularization
        self.singular = ""  # Says which covariances are, if that is why it regularises.
        if held is None:
            variances = moments.overall_variances
            self.varying = np.flatnonzero(variances)
            self.ridges = np.tile(self.regularization * variances, (len(moments.scatter), 1))
            if not self.regularization:
                self._mend_if_singular(variances)
        else:
            self.varying, self.ridges = held
        self._factors = self._factors_over(moments.scatter_weights)
        # What each class adds to its quadratic form.
        self._determinants = np.where(self._present, self._log_determinants(self._factors), np.inf)
        self.offsets = self._determinants - (2 * self.log_priors if settings.gaussian else 0)
        self.largest_offset = largest = np.abs(self.offsets[np.isfinite(self.offsets)]).max()
        self._ties = Ties(_TIE_RELATIVE, float(_TIE_ABSOLUTE + _TIE_RELATIVE * largest))

    def __reduce__(self) -> Any:
        """Packed arrays suit one processor only, so another process makes its own."""
        return type(self), (self._classes, self.moments, self.settings, self._held_ridges)

    def with_moments(self, moments: Moments) -> QuadraticPredictor:
        held = self._held_ridges
        if held is not None and self.settings.fallback and not self._still_mends(moments):
            held = None
        return QuadraticPredictor(self._classes, moments, self.settings, held)

    @property
    def _held_ridges(self) -> Regularized | None:
        return Regularized(self.varying, self.ridges) if self.ridges.any() else None

    def _still_mends(self, moments: Moments) -> bool:
        """Whether these other moments have full rank under this model's ridges."""
        moments = moments.pooled() if self._is_pooled else moments
        has_gaps = (self.ridges[:, self.varying] == 0).any(axis=1) & (moments.scatter_weights > 0)
        for number in np.flatnonzero(has_gaps):
            scatter = moments.scatter[number][np.ix_(*[self.varying] * (moments.scatter.ndim - 1))]
            ridge = moments.scatter_weights[number] * self.ridges[number, self.varying]
            if not has_full_rank(scatter + (ridge if scatter.ndim == 1 else np.diag(ridge))):
                return False
        return True

    def _covariances(self, counts: Array) -> tuple[Array, Array]:
        """(class numbers, covariances over the features that vary). A pooled one is class 0's."""
        numbers = np.flatnonzero(counts > 0)
        scatter = self.moments.scatter[numbers][:, self.varying]
        counts = counts[numbers]
        if scatter.ndim == 2:
            return numbers, scatter / counts[:, None]
        return numbers, scatter[:, :, self.varying] / counts[:, None, None]

    def _mend_if_singular(self, overall_variances: Array) -> None:
        numbers, covariances = self._covariances(self.moments.scatter_weights)
        singular = numbers[[not has_full_rank(each) for each in covariances]]
        if not len(singular):
            return
        names = name_classes(self._classes[self._present if self._is_pooled else singular])
        self.singular = f"The {self.settings.covariance} covariance of {names} is singular"
        if not self.settings.fallback:
            raise ValueError(f"{self.singular}. Use regularization='auto', or a number above 0.")
        self.regularization = self.settings.fallback
        # A saved model keeps the meaning that "auto" had in its format.
        if self.moments.lows is None:
            self.ridges[:] = self.regularization * overall_variances
        elif not self.settings.is_selective:
            self.ridges[:] = Spread.of_each_class(self.moments).of_all().uncapped_ridge()
        else:
            self.ridges = auto_ridges(self.moments, self.varying, singular)

    def _factors_over(self, counts: Array) -> Array:
        """F with F'F = inverse of (scatter / count + ridge); zero for ignored features."""
        varying = self.varying
        factors = np.zeros(self.moments.scatter.shape)
        for number, covariance in zip(*self._covariances(counts), strict=True):
            ridge = self.ridges[number, varying]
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
        if not self.settings.gaussian:
            return np.zeros(len(factors))
        diagonals = (factors if factors.ndim == 2 else factors.diagonal(0, 1, 2))[:, self.varying]
        return (math.log(2 * math.pi) - 2 * np.log(np.where(diagonals, diagonals, 1))).sum(axis=1)

    @property
    def log_priors(self) -> Array:
        return self.log_priors_for(self._counts)

    def log_priors_for(self, weights: Array) -> Array:
        """Were the classes to have these weights, which are along the last axis."""
        given = self.settings.log_priors
        if given is None:
            shares = weights / weights.sum(axis=-1, keepdims=True)
            return np.log(shares, where=weights > 0, out=np.full(weights.shape, -np.inf))
        if len(given) != self.n_classes:
            raise ValueError(f"priors has {len(given)} entries, for {self.n_classes} classes.")
        if np.isinf(given[self._present]).all():
            raise ValueError("priors is zero for every class that has rows.")
        return np.broadcast_to(given, weights.shape)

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
        return MeanPredictor(self.moments, metric)

    @cached_property
    def _forms(self) -> MeanPredictor | QuadraticForms:
        return self._forms_under(self._factors)

    def chunk_rows(self, table: Table) -> int:
        by_time = TUNING.step_seconds / (self._factors.size * COSTS.float64_term / 2)
        return min(super().chunk_rows(table), max(_FEWEST_CHUNK_ROWS, int(by_time)))

    def _forms_plus(self, offsets: Array, chunk: Table, run: Run) -> Array:
        if isinstance(self._forms, QuadraticForms):
            return self._forms.for_every_class(chunk.block(slice(None), run), offsets, run.workers)
        scores = self._forms.distances(chunk, run)
        if offsets.any():
            scores += offsets
        return scores

    def _scores(self, chunk: Table, run: Run) -> Array:
        return self._forms_plus(self.offsets, chunk, run)

    def scores_without_priors(self, chunk: Table, run: Run) -> Array:
        return self._forms_plus(self._determinants, chunk, run)

    def decision_of(
        self, scores: Array, run: Run, shifts: Array | float = 0.0
    ) -> tuple[ByDistances, Array]:
        """The decision, and how far each row's second least score is behind the least."""
        winners, leads = settle_ties(scores, self._ties, run.workers)
        if self.settings.gaussian:
            return ByDistances(winners, scores, DEVIANCES, shifts), leads
        return ByDistances(winners, scores, SQUARED_DISTANCES), leads

    def decide(self, chunk: Table, run: Run) -> ByDistances:
        return self.decision_of(self._scores(chunk, run), run)[0]

    def distances(self, chunk: Table, run: Run) -> Array:
        scores = self._scores(chunk, run)
        settle_ties(scores, self._ties, run.workers)
        return scores if self.settings.gaussian else np.sqrt(scores, out=scores)

    def winners(self, chunk: Table, run: Run) -> Array:
        return settle_ties(self._scores(chunk, run), self._ties, run.workers)[0]

    @cached_property
    def _with_one_row_fewer(self) -> tuple[Array, MeanPredictor | QuadraticForms]:
        """Factors and forms for the whole scatter over the smaller count. The docs call that B."""
        factors = self._factors_over(np.maximum(self.moments.scatter_weights - 1, 1))
        return factors, self._forms_under(factors)

    @cached_property
    def mean_rounding(self) -> Array:
        """How far rounding may have moved each class's mean, in its own deviations."""
        factors = self._factors
        gains = (
            factors if factors.ndim == 2 else np.sqrt(np.einsum("cij,cij->cj", factors, factors))
        )
        return np.minimum((gains * np.spacing(np.abs(self.means))).sum(axis=1), _COARSEST_MEAN)

    def _prior_terms(self) -> tuple[Array, Array]:
        """What each class's prior adds to a score: for another class's row, and for its own."""
        counts, settings = self._counts, self.settings
        for_others = -2 * self.log_priors if settings.gaussian else np.zeros(self.n_classes)
        for_own = np.where(counts > 1, for_others, np.inf)
        if settings.gaussian and settings.log_priors is None:  # The class is then a little rarer.
            for_own += 2 * np.log(counts / np.maximum(counts - 1, 1))
        return for_others, for_own

    @property
    def _prior_shift(self) -> float:
        """What one row fewer adds to every class's score."""
        has_given = self.settings.log_priors is not None
        return 0.0 if has_given else 2 * math.log1p(-1 / self._counts.sum())

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> ByDistances:
        """Apply the rank-one downdates of docs/maths.md, whose g and a are `growth` and `loss`."""
        class_numbers = class_numbers.astype(np.intp)  # Or NumPy would do so for each look-up.
        counts = self._counts
        own = (np.arange(len(chunk)), class_numbers)
        others = np.maximum(counts - 1, 1)
        (factors, forms) = self._with_one_row_fewer
        growth = counts / others
        loss = (counts > 1) * growth / (counts.sum() - 1 if self._is_pooled else others)
        (other_priors, own_priors) = self._prior_terms()
        shifts = self._prior_shift
        if isinstance(forms, MeanPredictor):
            scores = forms.distances(chunk, run)
            downdate = full_downdate(scores[own], loss[class_numbers])
            between = forms.distances(Table(self.means[class_numbers], "X", checked=True), run)
            gains = loss[class_numbers] / (4 * downdate.least_remainder)
            add_pooled_downdate(scores, between, scores[own], gains, other_priors, run.workers)
            determinants = np.zeros(len(chunk))  # All classes share it, so it is among the shifts.
            shifts += self._log_determinants(factors)[0] + downdate.log_remainder
        else:
            scores = self._scores(chunk, run)
            block = chunk.block(slice(None), run)
            if factors.ndim == 2:
                downdate = diagonal_downdate(
                    block, class_numbers, self.means, factors, loss, run.workers
                )
            else:
                own_forms = forms.for_own_class(block, class_numbers, run.workers)
                downdate = full_downdate(own_forms, loss[class_numbers])
            determinants = self._log_determinants(factors)[class_numbers]
            determinants += self.settings.gaussian * downdate.log_remainder
        own_forms = growth[class_numbers] ** 2 * downdate.form
        scores[own] = own_forms + determinants + own_priors[class_numbers]
        decision, leads = self.decision_of(scores, run, shifts)

        # Far from the origin, the refit's mean rounds differently by enough to decide a tie.
        doubt = 8 * np.sqrt(own_forms) * self.mean_rounding[class_numbers]
        is_near_tie = (leads < doubt) & (doubt > _TIE_RELATIVE * (own_forms + 1))
        is_singular = downdate.least_remainder < LEAST_TRUSTED_REMAINDER
        decision.predictions[is_singular | is_near_tie] = UNDECIDED
        return decision

    def _moments_of(self, table: Table, class_numbers: Array, counted: Array, run: Run) -> Moments:
        weights = counted.astype(np.float64)
        return measure(table, run, self.settings.detail, class_numbers, self.n_classes, weights)

    def split_undecided(
        self, table: Table, class_numbers: Array, is_undecided: Array, run: Run
    ) -> tuple[Moments, Array]:
        """The moments of the rows that `left_out` decided, and the other rows themselves."""
        rows = np.array(table.native_values(np.flatnonzero(is_undecided)), np.float64)
        return self._moments_of(table, class_numbers, ~is_undecided, run), rows

    def refit_undecided(
        self, indices: Array, class_numbers: Array, decided: Moments, rows: Array, run: Run
    ) -> Iterator[tuple[Array, ByDistances]]:
        """Really refit without each of these rows, which have these indices and class numbers.

        Most such rows alone give their class some direction, so a class has at most about d.
        """
        table = Table(rows, "X")
        if self.settings.detail == DIAGONAL and self.settings.fallback:
            for places, decision in self._refit_diagonal(table, class_numbers, decided, run):
                yield indices[places], decision
            return
        for at, row in enumerate(indices):
            others = self._moments_of(table, class_numbers, indices != row, run)
            try:
                refit = self.with_moments(decided.merged(others))
            except ValueError as error:
                raise ValueError(f"Without row {row}: {error}") from error
            yield indices[[at]], refit.decide(table.chunk(slice(at, at + 1)), run)

    def _refit_diagonal(
        self, table: Table, class_numbers: Array, decided: Moments, run: Run
    ) -> Iterator[tuple[Array, ByDistances]]:
        """Refit a diagonal model without one row of every class at a time."""
        is_waiting = np.ones(len(table), bool)
        (other_priors, own_priors) = self._prior_terms()
        refits = DiagonalRefits(self.moments, self.ridges, self.settings.gaussian)
        while len(waiting := np.flatnonzero(is_waiting)):
            _, firsts = np.unique(class_numbers[waiting], return_index=True)
            chosen = waiting[firsts[: max(1, TUNING.chunk_bytes // (24 * self.n_classes))]]
            counted = np.ones(len(table), bool)
            numbers = class_numbers[chosen]
            counted[chosen] = is_waiting[chosen] = False
            without = decided.merged(self._moments_of(table, class_numbers, counted, run))
            scores, shifts = refits.scores(without, table.values[chosen], numbers, run.workers)
            own = np.arange(len(chosen)), numbers
            own_scores = scores[own] + own_priors[numbers]
            scores += other_priors
            scores[own] = own_scores
            yield chosen, self.decision_of(scores, run, shifts + self._prior_shift)[0]
