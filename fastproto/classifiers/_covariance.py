"""The estimator that MICD and the Gaussian classifier share."""

import functools
import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastproto._engines.moments import DIAGONAL, FULL, Moments, measure
from fastproto._engines.table import Table
from fastproto._inputs import as_table, check_choice, check_number
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._linalg import SingularCovarianceWarning
from fastproto.boundaries import Quadric
from fastproto.classifiers._base import DistanceClassifier
from fastproto.classifiers._quadratic_rule import QuadraticRule, Settings
from fastproto.classifiers._streaming import Summary, add_batch

# bench/regularization.py chooses this by leave-one-out error on training sets.
AUTO_REGULARIZATION = 0.3


class _Deferred:
    """Makes the rule at its first use, so that early batches need not have full rank."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self._saved, self.should_warn = saved, not saved["final"]

    @functools.cached_property
    def rule(self) -> QuadraticRule:
        summary = Summary.opened(self._saved)
        rule = QuadraticRule(summary.classes, summary.moments, Settings(**self._saved["settings"]))
        if rule.singular and self.should_warn:
            message = (
                f"{rule.singular}, so {rule.regularization:g} times each feature's overall "
                "variance was added to every class. Set `regularization` to choose the amount."
            )
            warnings.warn(message, SingularCovarianceWarning, stacklevel=6)
        return rule


class CovarianceClassifier(DistanceClassifier):
    covariance: str
    regularization: float | str
    means_: Array

    def _settings(self) -> Settings:
        kind = check_choice(self.covariance, "covariance", ("full", "diagonal", "pooled"))
        if isinstance(self.regularization, str):
            check_choice(self.regularization, "regularization, if not a number,", ("auto",))
            return Settings(kind, 0.0, AUTO_REGULARIZATION)
        return Settings(kind, check_number(self.regularization, "regularization"), 0.0)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """A row with `sample_weight` w counts as w copies of that row."""
        table = as_table(X, "X")
        with self._run() as run:
            return self._fit_summary(self._summarise(table, y, sample_weight, run), table.columns)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add a batch. New classes may come at any time, unless `classes` has listed them all.

        Ranks are judged, and any warning or error about them given, at the next prediction.
        """
        return add_batch(self, X, y, classes, sample_weight)

    def _summarise(self, table: Table, y: Any, sample_weight: Any, run: Run) -> Summary:
        detail = DIAGONAL if self._settings().covariance == "diagonal" else FULL
        return Summary.of(table, y, sample_weight, (detail, None), run)

    def _fit_summary(
        self,
        summary: Summary,
        columns: Array | None,
        *,
        final: bool = True,
        settings: Settings | None = None,
    ) -> Self:
        saved = summary.plain() | {
            "settings": (settings or self._settings())._asdict(),
            "final": final,
        }
        means = np.where(summary.moments.weights[:, None] > 0, summary.moments.means, np.nan)
        draft = self._draft(means.shape[1], columns, saved, classes_=summary.classes, means_=means)
        if final:
            draft._live.should_warn = True
            draft._rule()
        return self._adopt(draft)

    def _revive(self) -> _Deferred:
        return _Deferred(self._saved)

    def _rule(self) -> QuadraticRule:
        self._require_fit()
        return self._live.rule

    @property
    def covariances_(self) -> Array:
        """Each class's covariance before regularisation, (C, d, d) for every kind."""
        self._require_fit()
        moments = Summary.opened(self._saved).moments
        if self._saved["settings"]["covariance"] == "pooled":
            pooled = moments.scatter.sum(axis=0) / moments.weights.sum()
            return np.broadcast_to(pooled, moments.scatter.shape)
        each = moments.covariances
        return each if each.ndim == 3 else each[:, None] * np.eye(self.n_features_in_)

    @property
    def regularization_(self) -> float:
        """The multiple of each feature's overall variance that was added."""
        return self._rule().regularization

    def decision_boundary(self, a: Any, b: Any) -> Quadric:
        """Where classes `a` and `b` tie, negative on `a`'s side."""
        rule = self._rule()
        i, j = self._pair(a, b, np.isfinite(rule.offsets))
        halves = rule.means[i], rule.precision(i), rule.means[j], rule.precision(j)
        return Quadric(*halves, float(rule.offsets[i] - rule.offsets[j]), self._saved["columns"])

    def _left_out(self, table: Table, codes: Array, run: Run) -> Array:
        winners = super()._left_out(table, codes, run)
        if (winners < 0).any():
            split = self._split_doubtful(table, codes, winners < 0, run.without_progress())
            self._refit_doubtful(winners, codes, *split, run.without_progress())
        return winners

    def _moments_of(self, table: Table, codes: Array, counted: Array, run: Run) -> Moments:
        detail = DIAGONAL if self._saved["settings"]["covariance"] == "diagonal" else FULL
        return measure(table, run, detail, codes, len(self.classes_), counted.astype(np.float64))

    def _split_doubtful(
        self, table: Table, codes: Array, doubtful: Array, run: Run
    ) -> tuple[Moments, Array]:
        """The moments of the other rows, and the doubtful rows themselves."""
        rows = np.array(table.values[doubtful], np.float64)
        return self._moments_of(table, codes, ~doubtful, run), rows

    def _refit_doubtful(
        self, winners: Array, codes: Array, sure: Moments, rows: Array, run: Run
    ) -> None:
        """Really refit without each row that alone gives its class some direction.

        A class has at most about d such rows.
        """
        rule, table, doubtful = self._rule(), Table(rows, "X"), np.flatnonzero(winners < 0)
        settings = rule.settings._replace(regularization=rule.regularization)
        held = rule.variances if rule.regularization else None
        for at, row in enumerate(doubtful):
            moments = sure.merged(self._moments_of(table, codes[doubtful], doubtful != row, run))
            try:
                refit = QuadraticRule(rule.names, moments, settings, held)
            except ValueError as error:
                raise ValueError(f"Without row {row}: {error}") from error
            winners[row] = refit.winners(table.part(slice(at, at + 1)), run)[0]
