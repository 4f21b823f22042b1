"""The arithmetic that MICD and the Gaussian classifier share: each class under its covariance."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import name_classes
from fastproto._data.table import Table
from fastproto._dense.downdate import LEAST_REMAINDER, diagonal_downdate, full_downdate
from fastproto._dense.linalg import has_full_rank, inverse_factor
from fastproto._dense.measuring import measure
from fastproto._dense.moments import DIAGONAL, FULL, Moments
from fastproto._dense.norms import SQUARED
from fastproto._dense.quadratic import QuadraticForms
from fastproto._dense.votes import least_column
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._metrics.mapped import Mapped
from fastproto.classifiers._mean_predictor import MeanPredictor
from fastproto.classifiers._predictor import UNDECIDED, Predictor

# A downdate that leaves less than this share of some variance has lost too many digits.
_LEAST_TRUSTED_REMAINDER = 1e-6
_FEWEST_CHUNK_ROWS = 256


class Settings(NamedTuple):
    """A saved model keeps these, by name."""

    covariance: str
    regularization: float  # Added always.
    fallback: float  # Added instead if some covariance is singular; 0 makes that an error.
    gaussian: bool = False
    log_priors: Array | None = None

    @property
    def detail(self) -> int:
        return DIAGONAL if self.covariance == "diagonal" else FULL


class QuadraticPredictor(Predictor):
    """`variances`, if given, stands in for the overall variances of these moments."""

    def __init__(
        self, classes: Array, moments: Moments, settings: Settings, variances: Array | None = None
    ) -> None:
        self._classes, self._moments, self._settings = classes, moments, settings
        self.n_classes, self.means, self._counts = len(classes), moments.means, moments.weights
        self._present, self._is_pooled = moments.weights > 0, settings.covariance == "pooled"
        self._variances = moments.overall_variances if variances is None else variances
        self._varying = np.flatnonzero(self._variances)
        self.regularization = settings.regularization
        self.singular = ""  # Says which covariances are, if that is why it regularises.
        if not self.regularization:
            self._check_ranks()
        self._factors = self._factors_over(self._counts)
        # What each class adds to its quadratic form.
        self.offsets = np.where(self._present, self._log_determinants(self._factors), np.inf)
        if settings.gaussian:
            self.offsets -= 2 * self.log_priors

    def __reduce__(self) -> Any:
        """Packed arrays suit one processor only, so another process makes its own."""
        return type(self), (self._classes, self._moments, self._settings, self._variances)

    def _covariances(self, counts: Array) -> Array:
        """Over the features that vary; one for each class that has rows, or one for all."""
        scatter, counts = self._moments.scatter[self._present], counts[self._present]
        if self._is_pooled:
            scatter, counts = scatter.sum(axis=0, keepdims=True), counts.sum(keepdims=True)
        scatter = scatter[:, self._varying]
        if scatter.ndim == 2:
            return scatter / counts[:, None]
        return scatter[:, :, self._varying] / counts[:, None, None]

    def _check_ranks(self) -> None:
        singular = np.array([not has_full_rank(each) for each in self._covariances(self._counts)])
        if not singular.any():
            return
        present = self._classes[self._present]
        names = name_classes(present if self._is_pooled else present[singular])
        self.singular = f"The {self._settings.covariance} covariance of {names} is singular"
        if not self._settings.fallback:
            raise ValueError(f"{self.singular}. Use regularization='auto', or a number above 0.")
        self.regularization = self._settings.fallback

    def _factors_over(self, counts: Array) -> Array:
        """F with F'F = inverse of (scatter / count + regulariser); zero for ignored features."""
        varying = self._varying
        ridge = self.regularization * self._variances[varying]
        numbers = np.arange(1) if self._is_pooled else np.flatnonzero(self._present)
        count = 1 if self._is_pooled else self.n_classes
        factors = np.zeros((count, *self._moments.scatter.shape[1:]))
        for number, covariance in zip(numbers, self._covariances(counts), strict=True):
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

    @functools.cached_property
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
        return scores if self._settings.gaussian else np.sqrt(scores, out=scores)

    @functools.cached_property
    def _with_one_row_fewer(self) -> tuple[Array, MeanPredictor | QuadraticForms]:
        """Factors and forms for the whole scatter over the smaller count. The docs call that B."""
        if self._is_pooled:
            factors = self._factors_over(self._counts - 1 / self.n_classes)
        else:
            factors = self._factors_over(np.maximum(self._counts - 1, 1))
        return factors, self._forms_under(factors)

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> Array:
        """By the rank-one downdates in docs/maths.md, whose g and a are `growth` and `loss`."""
        counts, own = self._counts, (np.arange(len(chunk)), class_numbers)
        others, (factors, forms) = np.maximum(counts - 1, 1), self._with_one_row_fewer
        growth = counts / others
        loss = (counts > 1) * growth / (counts.sum() - 1 if self._is_pooled else others)
        prior_terms = -2 * self.log_priors if self._settings.gaussian else np.zeros(self.n_classes)
        if isinstance(forms, MeanPredictor):
            scores = forms.distances(chunk, run)
            form, row_loss = scores[own], loss[class_numbers]
            remainder = np.maximum(1 - row_loss * form, LEAST_REMAINDER)
            between_means = forms.distances(Table(self.means, "X", checked=True), run)
            overlap = (scores + form[:, None] - between_means[class_numbers]) / 2
            scores += overlap * overlap * (row_loss / remainder)[:, None] + prior_terms
            own_score = growth[class_numbers] ** 2 * form / remainder
        else:
            scores, block = self._scores(chunk, run), chunk.block(slice(None), run)
            if factors.ndim == 2:
                downdate = diagonal_downdate(
                    block, class_numbers, self.means, factors, loss, run.workers
                )
            else:
                own_forms = forms.for_own_class(block, class_numbers, run.workers)
                downdate = full_downdate(own_forms, loss[class_numbers])
            own_score = growth[class_numbers] ** 2 * downdate.form
            own_score += self._log_determinants(factors)[class_numbers]
            own_score += self._settings.gaussian * downdate.log_remainder
            remainder = downdate.least_remainder
        if self._settings.gaussian and self._settings.log_priors is None:
            prior_terms += 2 * np.log(growth)  # The row's own class is now a little rarer.
        scores[own] = own_score + np.where(counts > 1, prior_terms, np.inf)[class_numbers]
        winners = least_column(scores, run.workers)
        return np.where(remainder < _LEAST_TRUSTED_REMAINDER, UNDECIDED, winners)

    def _moments_of(self, table: Table, class_numbers: Array, counted: Array, run: Run) -> Moments:
        weights = counted.astype(np.float64)
        return measure(table, run, self._settings.detail, class_numbers, self.n_classes, weights)

    def split_undecided(
        self, table: Table, class_numbers: Array, winners: Array, run: Run
    ) -> tuple[Moments, Array]:
        """The moments of the rows that `left_out` decided, and the other rows themselves."""
        undecided = winners == UNDECIDED
        rows = np.array(table.values[undecided], np.float64)
        return self._moments_of(table, class_numbers, ~undecided, run), rows

    def refit_undecided(
        self, winners: Array, class_numbers: Array, decided: Moments, rows: Array, run: Run
    ) -> None:
        """Fill in `winners` by really refitting without each undecided row.

        Such a row alone gives its class some direction, so a class has at most about d of them.
        """
        table, undecided = Table(rows, "X"), np.flatnonzero(winners == UNDECIDED)
        settings = self._settings._replace(regularization=self.regularization)
        variances = self._variances if self.regularization else None
        for at, row in enumerate(undecided):
            others = self._moments_of(table, class_numbers[undecided], undecided != row, run)
            try:
                refit = QuadraticPredictor(
                    self._classes, decided.merged(others), settings, variances
                )
            except ValueError as error:
                raise ValueError(f"Without row {row}: {error}") from error
            winners[row] = refit.winners(table.chunk(slice(at, at + 1)), run)[0]
