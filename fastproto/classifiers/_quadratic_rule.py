"""The rule that MICD and the Gaussian classifier share: each class under its covariance."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from fastproto._engines.matrix import SECONDS_PER_TERM
from fastproto._engines.metric import Metric
from fastproto._engines.moments import Moments
from fastproto._engines.quadratic import QuadraticForms, diagonal_downdate
from fastproto._engines.rules import least_column
from fastproto._engines.table import Table
from fastproto._inputs import name_classes
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._kernels.exact import SQUARED
from fastproto._linalg import has_full_rank, inverse_factor
from fastproto.classifiers._base import Rule
from fastproto.classifiers._med_rules import MeanRule

# A downdate that leaves less than this share of some variance has lost too many digits.
_LEAST_REMAINDER = 1e-6


class Settings(NamedTuple):
    covariance: str
    regularization: float  # Added always.
    fallback: float  # Added instead if some covariance is singular; 0 makes that an error.
    gaussian: bool = False
    log_priors: Array | None = None


class QuadraticRule(Rule):
    """`variances` stands in for the overall variances of these moments."""

    def __init__(
        self, names: Array, moments: Moments, settings: Settings, variances: Array | None = None
    ) -> None:
        self.names, self.moments, self.settings, self.classes = names, moments, settings, len(names)
        self.means, self._counts, self.present = moments.means, moments.weights, moments.weights > 0
        self.variances = moments.overall_variances if variances is None else variances
        self._active, self._pooled = np.flatnonzero(self.variances), settings.covariance == "pooled"
        self.regularization, self.singular = settings.regularization, ""
        if not self.regularization:
            self._judge_ranks()
        self.factors = self._factors(self._counts)
        self.offsets = np.where(self.present, self._constants(self.factors), np.inf)
        if settings.gaussian:
            self.offsets -= 2 * self.log_priors

    def _covariances(self, counts: Array) -> Array:
        """Over the features that vary; one for each class that has rows, or one for all."""
        scatter, counts = self.moments.scatter[self.present], counts[self.present]
        if self._pooled:
            scatter, counts = scatter.sum(axis=0, keepdims=True), counts.sum(keepdims=True)
        scatter = scatter[:, self._active]
        if scatter.ndim == 2:
            return scatter / counts[:, None]
        return scatter[:, :, self._active] / counts[:, None, None]

    def _judge_ranks(self) -> None:
        singular = np.array([not has_full_rank(each) for each in self._covariances(self._counts)])
        if singular.any():
            names = name_classes(
                self.names[self.present][slice(None) if self._pooled else singular]
            )
            self.singular = f"The {self.settings.covariance} covariance of {names} is singular"
            if not self.settings.fallback:
                raise ValueError(
                    f"{self.singular}. Use regularization='auto', or a number above 0."
                )
            self.regularization = self.settings.fallback

    def _factors(self, counts: Array) -> Array:
        """F with F'F = inverse of (scatter / count + regulariser); zero for ignored features."""
        ridge, active = self.regularization * self.variances[self._active], self._active
        covariances = self._covariances(counts)
        labels = np.arange(1) if self._pooled else np.flatnonzero(self.present)
        factors = np.zeros((1 if self._pooled else self.classes, *self.moments.scatter.shape[1:]))
        for label, covariance in zip(labels, covariances, strict=True):
            if covariance.ndim == 1:
                factors[label, active] = (covariance + ridge) ** -0.5
                continue
            try:
                factors[label][np.ix_(active, active)] = inverse_factor(covariance + np.diag(ridge))
            except np.linalg.LinAlgError as error:
                raise ValueError(
                    f"The covariance of {name_classes(self.names[[label]])} is singular, and "
                    f"regularization={self.regularization:g} is too small to mend it."
                ) from error
        return factors

    def _constants(self, factors: Array) -> Array:
        """log det(2 pi S) for the Gaussian classifier, else zero."""
        if not self.settings.gaussian:
            return np.zeros(len(factors))
        diagonals = (factors if factors.ndim == 2 else factors.diagonal(0, 1, 2))[:, self._active]
        return (math.log(2 * math.pi) - 2 * np.log(np.where(diagonals, diagonals, 1))).sum(axis=1)

    @property
    def log_priors(self) -> Array:
        given = self.settings.log_priors
        if given is None:
            return np.log(
                self._counts / self._counts.sum(),
                where=self.present,
                out=np.full(self.classes, -np.inf),
            )
        if len(given) != self.classes:
            raise ValueError(f"priors has {len(given)} entries, for {self.classes} classes.")
        if np.isinf(given[self.present]).all():
            raise ValueError("priors is zero for every class that has rows.")
        return given

    def precision(self, label: int) -> Array:
        factor = self.factors[0 if self._pooled else label]
        return np.diag(factor**2) if factor.ndim == 1 else factor.T @ factor

    def _whitened(self, factors: Array) -> MeanRule:
        centre = np.median(self.means[self.present], axis=0)
        return MeanRule(self.moments, Metric(len(centre), 2, SQUARED, None, factors[0], centre))

    @functools.cached_property
    def _forms(self) -> MeanRule | QuadraticForms:
        return (
            self._whitened(self.factors)
            if self._pooled
            else QuadraticForms(self.means, self.factors)
        )

    def chunk_rows(self, table: Table) -> int:
        by_time = TUNING.step_seconds / (self.factors.size * SECONDS_PER_TERM / 2)
        return min(super().chunk_rows(table), max(256, int(by_time)))

    def _scores(self, part: Table, run: Run) -> Array:
        if isinstance(self._forms, MeanRule):
            scores = self._forms.distances(part, run)
        else:
            scores = self._forms(part.block(slice(None), run), run.workers)
        if self.offsets.any():
            scores += self.offsets
        return scores

    def distances(self, part: Table, run: Run) -> Array:
        scores = self._scores(part, run)
        return scores if self.settings.gaussian else np.sqrt(scores, out=scores)

    @functools.cached_property
    def _reduced(self) -> tuple[Array, MeanRule | QuadraticForms]:
        """Factors and forms for the full scatter over one row fewer."""
        if self._pooled:
            factors = self._factors(self._counts - 1 / self.classes)
            return factors, self._whitened(factors)
        factors = self._factors(np.maximum(self._counts - 1, 1))
        return factors, QuadraticForms(self.means, factors)

    def left_out(self, part: Table, codes: Array, run: Run) -> Array:
        """By the rank-one downdates in docs/maths.md."""
        counts, own = self._counts, (np.arange(len(part)), codes)
        others, (factors, forms) = np.maximum(counts - 1, 1), self._reduced
        growth = counts / others
        drops = (counts > 1) * growth / (counts.sum() - 1 if self._pooled else others)
        priors = -2 * self.log_priors if self.settings.gaussian else np.zeros(self.classes)
        if isinstance(forms, MeanRule):
            scores = forms.distances(part, run)
            form, drop = scores[own], drops[codes]
            left = np.maximum(1 - drop * form, 1e-20)
            between = forms.distances(Table(self.means, "X", checked=True), run)
            overlap = (scores + form[:, None] - between[codes]) / 2
            scores += overlap * overlap * (drop / left)[:, None] + priors
            mine = growth[codes] ** 2 * form / left
        else:
            scores, block = self._scores(part, run), part.block(slice(None), run)
            if factors.ndim == 2:
                form, shrink, left = diagonal_downdate(
                    block, codes, self.means, factors, drops, run.workers
                )
            else:
                form = forms.own(block, codes, run.workers)
                left = np.maximum(1 - drops[codes] * form, 1e-20)
                form, shrink = form / left, np.log(left)
            mine = growth[codes] ** 2 * form + self._constants(factors)[codes]
            mine += self.settings.gaussian * shrink
        if self.settings.gaussian and self.settings.log_priors is None:
            priors += 2 * np.log(growth)
        scores[own] = mine + np.where(counts > 1, priors, np.inf)[codes]
        return np.where(left < _LEAST_REMAINDER, -1, least_column(scores, run.workers))
