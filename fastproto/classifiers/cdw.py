"""The nearest prototype under learned class-dependent weights."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from fastproto._engines.moments import DIAGONAL, Moments, measure
from fastproto._engines.table import Table, column_ranges
from fastproto._inputs import Labels, as_table, check_choice, check_count, check_number
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto.boundaries import Quadric
from fastproto.classifiers._base import DistanceClassifier, as_targets
from fastproto.classifiers._cdw_objective import Objective, weighted_searchers
from fastproto.classifiers._cdw_training import Schedule, cluster, descend
from fastproto.classifiers._med_rules import NearestRule
from fastproto.classifiers._quadratic_rule import Settings
from fastproto.classifiers._streaming import Summary
from fastproto.classifiers.gaussian import GaussianClassifier


class Mixture(NamedTuple):
    """Diagonal Gaussians, one to a row. The best `log_weights + log density` gives the class."""

    means: Array
    variances: Array
    classes: Array
    log_weights: Array


class CDWClassifier(DistanceClassifier):
    """The nearest prototype wins, each measured with the learned weights of its own class.

    The weights kept are those of the step with the least leave-one-out error. That error is
    optimistic, since the weights were fitted to the same rows.

    Parameters
    ----------
    prototypes : "all", "mean" or int
        Every training row, each class's mean, or so many k-means centres for each class.
    criterion : "sigmoid" or "ratio"
        With r a row's distance to its own class over that to the nearest other: the mean of
        1 / (1 + exp(beta (1 - r))), or of r.
    learn_prototypes : bool
        Move the prototypes too. Not with "all".
    max_iter, learning_rate
        Adam's steps, and their size in log(sigma).
    n_iter_no_change : int or None
        Stop after so many steps without improvement.
    beta : float
        The sigmoid's slope.
    shrinkage : float
        How hard the weights are drawn to each other and to their start. 0 turns it off.
    warm_start : bool
        Start from the last fit's weights and prototypes.
    random_state
        For k-means.
    n_jobs, progress
        Threads (default: all) and the progress bar (default: after 2 s, if someone can see it).

    Attributes
    ----------
    sigma_ : (C, d)
    prototypes_, prototype_labels_ : (n, d), (n,)
    history_ : {"criterion": array, "loo_error": array}, from step 0
    best_iteration_ : the step that was kept
    n_iter_ : the steps evaluated, step 0 included
    """

    __module__ = "fastproto"
    sigma_: Array
    prototypes_: Array
    prototype_labels_: Array

    def __init__(
        self,
        prototypes: str | int = "all",
        criterion: str = "sigmoid",
        learn_prototypes: bool = False,
        max_iter: int = 300,
        *,
        learning_rate: float = 0.05,
        n_iter_no_change: int | None = 30,
        beta: float = 10.0,
        shrinkage: float = 1.0,
        warm_start: bool = False,
        random_state: Any = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.prototypes = prototypes
        self.criterion = criterion
        self.learn_prototypes = learn_prototypes
        self.max_iter = max_iter
        self.learning_rate = learning_rate
        self.n_iter_no_change = n_iter_no_change
        self.beta, self.shrinkage = beta, shrinkage
        self.warm_start, self.random_state = warm_start, random_state
        self.n_jobs, self.progress = n_jobs, progress

    def _kind(self) -> str:
        if not isinstance(self.prototypes, str):
            check_count(self.prototypes, "prototypes, if not 'all' or 'mean',")
            return "free"
        check_choice(self.prototypes, "prototypes, if not a number,", ("all", "mean"))
        if self.learn_prototypes and self.prototypes == "all":
            raise ValueError(
                "learn_prototypes=True needs prototypes='mean' or a number, not 'all'."
            )
        return "free" if self.learn_prototypes else self.prototypes

    def _objective(self, rows: Array, codes: Array, owners: Array) -> Objective:
        is_ratio = check_choice(self.criterion, "criterion", ("sigmoid", "ratio")) == "ratio"
        beta = check_number(self.beta, "beta", positive=True)
        return Objective(rows, codes, owners, self._kind(), None if is_ratio else beta)

    def _schedule(self, samples: int) -> Schedule:
        patience = self.n_iter_no_change
        return Schedule(
            check_count(self.max_iter, "max_iter", 0),
            check_number(self.learning_rate, "learning_rate", positive=True),
            math.inf if patience is None else check_count(patience, "n_iter_no_change"),
            check_number(self.shrinkage, "shrinkage") / samples,
            bool(self.learn_prototypes),
        )

    def _resumes(self, X: ArrayLike, labels: Labels) -> bool:
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return False
        self._queries(X)
        if (
            not np.array_equal(labels.classes, self.classes_)
            or self._saved["prototypes"] != self.prototypes
        ):
            raise ValueError("warm_start needs the same classes and `prototypes` as the last fit.")
        return True

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        table, kind = as_table(X, "X"), self._kind()
        labels, schedule = as_targets(y, len(table)), self._schedule(len(table))
        (classes, codes), resumes = labels, self._resumes(X, labels)
        if len(classes) < 2:
            raise ValueError("CDW needs at least two classes, but y has only one class.")
        with self._run() as run:
            moments = measure(table, run.without_progress(), DIAGONAL, codes, len(classes))
            rows = (table.owned(run) if kind == "all" else table).block(slice(None), run)
            low, high, _ = column_ranges(rows, run.workers)
            constant = np.where(np.abs(high) > 1e-100, np.abs(high), 1.0)
            spreads = np.where(high > low, np.sqrt(moments.overall_variances), constant)
            if kind == "all":
                prototypes, owners = rows, codes
            elif resumes and kind == "free":
                prototypes, owners = self.prototypes_, self._saved["owners"]
            elif isinstance(self.prototypes, str):
                prototypes, owners = moments.means, np.arange(len(classes))
            else:
                prototypes, owners = cluster(
                    rows, codes, self.prototypes, spreads, self.random_state
                )
            objective = self._objective(rows, codes, owners)
            if resumes:
                start, sigma = self._saved["start"], self.sigma_
            else:
                starts = [
                    np.tile(s, (len(classes), 1))
                    for s in (spreads, np.where(high > low, high - low, constant))
                ]
                start = sigma = min(
                    starts, key=lambda s: objective(s, prototypes, run.without_progress()).standing
                )
            outcome = descend(objective, start, sigma, prototypes, spreads, schedule, run)
        fitted = {
            "classes_": classes,
            "sigma_": outcome.sigma,
            "prototypes_": outcome.prototypes,
            "prototype_labels_": classes[owners],
            "best_iteration_": outcome.best_iteration,
            "history_": outcome.history,
            "n_iter_": len(outcome.history["criterion"]),
        }
        saved = {"owners": owners, "start": start, "prototypes": self.prototypes}
        return self._adopt(self._draft(table.width, table.columns, saved, **fitted))

    def _revive(self) -> NearestRule:
        table = Table(self.prototypes_, "X", checked=True)
        searchers = weighted_searchers(table, self._saved["owners"], self.sigma_, keep=True)
        return NearestRule(searchers, searchers)

    def _left_out(self, table: Table, codes: Array, run: Run) -> Array:
        objective = self._objective(table.block(slice(None), run), codes, self._saved["owners"])
        return objective(self.sigma_, self.prototypes_, run).winners

    def to_mixture(self) -> Mixture:
        """The same rule as a Gaussian mixture that is scored by its best component."""
        self._require_fit()
        sigma = self.sigma_[self._saved["owners"]]
        log_weights = log_softmax(np.log(sigma).sum(axis=1))
        return Mixture(
            self.prototypes_.astype(np.float64),
            sigma**2,
            self.prototype_labels_.copy(),
            log_weights,
        )

    def _one_for_each_class(self, method: str) -> Mixture:
        self._require_fit()
        if len(self.prototypes_) != len(self.classes_):
            raise ValueError(f"{method} needs one prototype for each class. See to_mixture().")
        order = np.argsort(self._saved["owners"])
        return Mixture(*(field[order] for field in self.to_mixture()))

    def to_gaussian(self) -> GaussianClassifier:
        """The fitted `GaussianClassifier` that predicts the same. For one prototype a class."""
        means, variances, classes, log_priors = self._one_for_each_class("to_gaussian")
        options = {"n_jobs": self.n_jobs, "progress": self.progress}
        gaussian = GaussianClassifier("diagonal", 0.0, np.exp(log_priors), **options)  # type: ignore[arg-type]
        summary = Summary(classes, Moments(np.ones(len(means)), means, 0 * means, variances))
        settings = Settings("diagonal", 0.0, 0.0, True, log_priors)  # The priors may underflow.
        return gaussian._fit_summary(summary, self._saved["columns"], settings=settings)

    def decision_boundary(self, a: Any, b: Any) -> Quadric:
        """Where classes `a` and `b` tie, negative on `a`'s side. For one prototype a class."""
        means, variances, _, _ = self._one_for_each_class("decision_boundary")
        i, j = self._pair(a, b, np.ones(len(means), bool))
        A, B = np.diag(1 / variances[i]), np.diag(1 / variances[j])
        return Quadric(means[i], A, means[j], B, 0.0, self._saved["columns"])
