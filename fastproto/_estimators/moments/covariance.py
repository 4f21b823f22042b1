"""The estimator that MICD and the Gaussian classifier share."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastproto._data.arrays import as_table
from fastproto._data.parameters import check_choice, check_number
from fastproto._data.table import Table
from fastproto._estimators.model import warn_caller
from fastproto._estimators.moments.classifier import MomentClassifier
from fastproto._estimators.moments.downdates import CovarianceDowndater
from fastproto._estimators.moments.fit_spec import Decisions, MomentSpec
from fastproto._estimators.moments.quadratic_predictor import QuadraticPredictor, Settings
from fastproto._estimators.moments.ridge import AUTO
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.targets import as_targets
from fastproto._jit import Array, Run, default_float_errors
from fastproto._search.reducers.reducer import UNDECIDED
from fastproto.boundaries import Quadric
from fastproto.exceptions import SingularCovarianceWarning


class CovarianceSpec(MomentSpec):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.detail = settings.detail

    @default_float_errors
    def predictor(self, summary: Summary, *, warn: bool = True) -> QuadraticPredictor:
        predictor = QuadraticPredictor(summary.classes, summary.moments, self.settings)
        if predictor.singular and warn:
            warn_caller(
                f"{predictor.singular}, so `class_ridges_` was added to the covariances' "
                "diagonals. Set `regularization` to choose an amount yourself.",
                SingularCovarianceWarning,
            )
        return predictor

    def downdater(self, predictor: Any, keeps_estimates: bool) -> CovarianceDowndater | None:
        if predictor.singular and not keeps_estimates:
            return None  # That ridge depends on the classes' ranges, which cannot be subtracted.
        return CovarianceDowndater(predictor, not keeps_estimates and predictor.regularization > 0)


class _LazyPredictor:
    """Makes the predictor at its first use, so that early batches need not have full rank."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self._saved = saved
        self._made: QuadraticPredictor | None = None

    def get(self, *, warn: bool = False) -> QuadraticPredictor:
        """A model from `fit` has warned already, and does not again once it is unpickled."""
        if self._made is None:
            spec = CovarianceSpec(Settings(**self._saved["settings"]))
            warn = warn or not self._saved["final"]
            self._made = spec.predictor(Summary.from_saved(self._saved), warn=warn)
        return self._made


class CovarianceClassifier(MomentClassifier):
    covariance: str
    regularization: float | str
    _shared_parameters = ("regularization", "priors")

    def _settings(self) -> Settings:
        kind = check_choice(self.covariance, "covariance", ("full", "diagonal", "pooled"))
        if isinstance(self.regularization, str):
            check_choice(self.regularization, "regularization, if not a number,", ("auto",))
            return Settings(kind, 0.0, AUTO.of_variance, is_selective=True)
        return Settings(kind, check_number(self.regularization, "regularization"), 0.0)

    def _moment_spec(self) -> CovarianceSpec:
        return CovarianceSpec(self._settings())

    def __fastproto_fit_spec__(self) -> CovarianceSpec:
        return self._moment_spec()

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Take each class's mean and covariance, in one pass over the rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)
            Labels of any sortable type.
        sample_weight : array-like of shape (n,), optional
            A row of weight w counts as w copies of that row, so one of weight 0 is as if absent.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If an argument or a parameter is bad, or if a covariance is singular and
            `regularization` is 0. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.MICDClassifier().fit([[0], [2], [10], [16]], [0, 0, 1, 1]).means_.tolist()
        [[1.0], [13.0]]
        """
        table = as_table(X, "X")
        summary = self._summarize(table, as_targets(y, len(table)), sample_weight)
        return self.__fastproto_fit__(summary)

    def _draft_from(
        self, summary: Summary, *, final: bool, settings: Settings | None = None
    ) -> Self:
        settings = settings or self._settings()
        saved = summary.saved() | {"settings": settings._asdict(), "final": final}
        means = summary.means
        draft = self._draft(
            means.shape[1], summary.columns, saved, classes_=summary.classes, means_=means
        )
        if final:
            draft._live.get(warn=True)
        return draft

    def _make_live(self) -> _LazyPredictor:
        return _LazyPredictor(self._saved)

    def _predictor(self) -> QuadraticPredictor:
        self._require_fit()
        return self._live.get()

    @property
    @default_float_errors
    def covariances_(self) -> Array:
        """Each class's covariance before regularisation, (C, d, d) for every kind."""
        self._require_fit()
        moments = Summary.from_saved(self._saved).moments
        if self._saved["settings"]["covariance"] == "pooled":
            pooled = moments.pooled().covariances[0]
            return np.broadcast_to(pooled, (len(self.classes_), *pooled.shape))
        each = moments.covariances
        return each if each.ndim == 3 else each[:, None] * np.eye(self.n_features_in_)

    @property
    def regularization_(self) -> float:
        """The multiple of each feature's variance that was added, or 0."""
        return self._predictor().regularization

    @property
    def ridge_(self) -> Array:
        """The most that was added to each feature's variance in any class, (d,)."""
        return self._predictor().ridges.max(axis=0)

    @property
    def class_ridges_(self) -> Array:
        """What was added to the diagonal of each class's covariance, (C, d)."""
        return np.broadcast_to(self._predictor().ridges, self.means_.shape).copy()

    @default_float_errors
    def decision_boundary(self, a: Any, b: Any) -> Quadric:
        """The surface on which two classes tie.

        Parameters
        ----------
        a, b : labels

        Returns
        -------
        Quadric
            It is negative on `a`'s side.

        Raises
        ------
        ValueError
            Unless they are two different classes that the model has rows for.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.MICDClassifier().fit([[0], [2], [10], [14]], ["a", "a", "b", "b"])
        >>> model.decision_boundary("a", "b")([[1], [12]]).tolist()
        [-30.25, 121.0]
        """
        predictor = self._predictor()
        i, j = self._two_class_numbers(a, b, np.isfinite(predictor.offsets))
        return Quadric(
            a=predictor.means[i],
            A=predictor.precision(i),
            b=predictor.means[j],
            B=predictor.precision(j),
            offset=float(predictor.offsets[i] - predictor.offsets[j]),
            columns=self._saved["columns"],
        )

    def _left_out_singly(self, table: Table, class_numbers: Array, run: Run) -> Decisions:
        predictor = self._predictor()
        quiet = run.without_progress()
        is_undecided = np.empty(len(table), bool)
        for span, decision in predictor.leave_one_out(table, class_numbers, run):
            is_undecided[span] = decision.predictions == UNDECIDED
            yield span, decision
        if len(indices := np.flatnonzero(is_undecided)):
            decided, rows = predictor.split_undecided(table, class_numbers, is_undecided, quiet)
            numbers = class_numbers[indices]
            yield from predictor.refit_undecided(indices, numbers, decided, rows, quiet)
