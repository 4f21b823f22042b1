"""The estimator that MICD and the Gaussian classifier share."""

import functools
import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastproto._engines.moments import DIAGONAL, FULL, measure
from fastproto._engines.table import Table
from fastproto._inputs import as_table, check_choice, check_number
from fastproto._linalg import SingularCovarianceWarning
from fastproto._runtime.memory import Array
from fastproto._runtime.run import Run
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
        for row in np.flatnonzero(winners < 0).tolist():
            winners[row] = self._refit_without(row, table, codes, run.aside())
        return winners

    def _refit_without(self, row: int, table: Table, codes: Array, run: Run) -> int:
        """For a row that alone gives its class some direction. A class has at most about d."""
        rule, label = self._rule(), codes[row]
        members = np.flatnonzero(codes == label)
        detail = DIAGONAL if rule.settings.covariance == "diagonal" else FULL
        rest = measure(Table(table.block(members[members != row], run), "X"), run, detail)
        moments = type(rest)(*(field.copy() for field in rule.moments))
        for field, replacement in zip(moments, rest, strict=True):
            field[label] = replacement[0]
        settings = rule.settings._replace(regularization=rule.regularization)
        try:
            refit = QuadraticRule(
                rule.names, moments, settings, rule.variances if rule.regularization else None
            )
        except ValueError as error:
            raise ValueError(f"Without row {row}: {error}") from error
        return int(refit.winners(table.part(slice(row, row + 1)), run)[0])
