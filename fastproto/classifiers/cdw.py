"""The nearest prototype under learned class-dependent weights."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.utils import check_random_state

from fastproto._data.arrays import as_table
from fastproto._data.files import check_files
from fastproto._data.labels import Labels, are_same_classes
from fastproto._data.parameters import check_choice, check_count, check_number
from fastproto._dense.measuring import measure
from fastproto._dense.moments import DIAGONAL, Moments
from fastproto._estimators.moments.quadratic_predictor import Settings
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.prototypes.cdw_training import Objective, Schedule, cluster, descend
from fastproto._estimators.prototypes.criterion import feature_scales
from fastproto._estimators.prototypes.search import WeightedClassifier
from fastproto._estimators.targets import as_targets
from fastproto._jit import Array, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._jit.run import ceil_div
from fastproto.boundaries import Quadric
from fastproto.classifiers.gaussian import GaussianClassifier

__all__ = ["CDWClassifier", "Mixture"]


class Mixture(NamedTuple):
    """Diagonal Gaussians, one for each prototype, as `CDWClassifier.to_mixture` gives them.

    A row goes to the class of the component with the greatest `log_weights + log density`.

    Attributes
    ----------
    means, variances : ndarray of shape (n, d)
    classes, log_weights : ndarray of shape (n,)

    Examples
    --------
    >>> import fastproto as fp
    >>> model = fp.CDWClassifier("mean").fit([[0], [2], [10], [12]], ["a", "a", "b", "b"])
    >>> model.to_mixture().classes.tolist()
    ['a', 'b']
    """

    means: Array
    variances: Array
    classes: Array
    log_weights: Array


class CDWClassifier(WeightedClassifier):
    """The nearest prototype wins, each measured with learned class-dependent weights (CDW).

    The weights kept are those of the step with the least leave-one-out error. That error is
    optimistic, since the weights were fitted to the same rows. `fastproto.leave_one_out` refits
    on folds, and gives an honest one.

    Parameters
    ----------
    prototypes : {"all", "mean"} or int, default="all"
        Every training row, each class's mean, or so many k-means centres for each class.
    criterion : {"sigmoid", "ratio"}, default="sigmoid"
        With r a row's distance to its own class over that to the nearest other: the mean of
        1 / (1 + exp(beta (1 - r))), or of r.
    learn_prototypes : bool, default=False
        Move the prototypes too. Not with "all".
    max_iter : int, default=300
        The most steps of Adam.
    learning_rate : float, default=0.05
        Their size, in log(sigma).
    n_iter_no_change : int or None, default=30
        Stop after so many steps without improvement.
    beta : float, default=10
        The sigmoid's slope.
    shrinkage : float, default=1
        How hard the weights are drawn to each other and to their start. 0 turns it off.
    batch_size : int, optional
        Take each step on about so many rows, rather than on all. The steps are then rounded up to
        whole passes over the rows, and the leave-one-out error is taken once for each pass.
    warm_start : bool, default=False
        Start from the last fit's weights and prototypes.
    random_state : int, RandomState or None, default=0
        For k-means, and for dealing the rows into batches.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (C,)
    sigma_ : ndarray of shape (C, d)
        Each class divides each feature's difference by its entry.
    prototypes_ : ndarray of shape (n, d)
    prototype_labels_ : ndarray of shape (n,)
    history_ : dict
        The arrays "criterion" and "loo_error", from step 0. With batches they go by passes.
    best_iteration_ : int
        The entry of those that was kept.
    n_iter_ : int
        Their length.

    Examples
    --------
    The wines' features differ in scale a thousandfold, which the weights undo.

    >>> import fastproto as fp
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> model = fp.CDWClassifier().fit(X[::2], y[::2])
    >>> bool(model.score(X[1::2], y[1::2]) > 0.9)
    True
    """

    batch_size: int | None = None  # A model that was saved before there were batches has none.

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
        batch_size: int | None = None,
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
        self.beta = beta
        self.shrinkage = shrinkage
        self.batch_size = batch_size
        self.warm_start = warm_start
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def _kind(self) -> str:
        """The `Objective`'s."""
        if not isinstance(self.prototypes, str):
            check_count(self.prototypes, "prototypes, if not 'all' or 'mean',")
            return "free"
        check_choice(self.prototypes, "prototypes, if not a number,", ("all", "mean"))
        if self.learn_prototypes and self.prototypes == "all":
            raise ValueError(
                "learn_prototypes=True needs prototypes='mean' or a number, not 'all'."
            )
        return "free" if self.learn_prototypes else self.prototypes

    def _objective(self, rows: Array, class_numbers: Array, prototype_classes: Array) -> Objective:
        is_ratio = check_choice(self.criterion, "criterion", ("sigmoid", "ratio")) == "ratio"
        beta = check_number(self.beta, "beta", positive=True)
        slope = None if is_ratio else beta
        return Objective(rows, class_numbers, prototype_classes, self._kind(), slope)

    def _schedule(self, n_rows: int) -> Schedule:
        patience = self.n_iter_no_change
        batch_size = self.batch_size
        batch_size = n_rows if batch_size is None else check_count(batch_size, "batch_size")
        return Schedule(
            check_count(self.max_iter, "max_iter", 0),
            check_number(self.learning_rate, "learning_rate", positive=True),
            math.inf if patience is None else check_count(patience, "n_iter_no_change"),
            check_number(self.shrinkage, "shrinkage") / n_rows,
            bool(self.learn_prototypes),
            ceil_div(n_rows, batch_size),
            None if batch_size >= n_rows else check_random_state(self.random_state),
        )

    def _resumes(self, X: ArrayLike, labels: Labels) -> bool:
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return False
        self._queries(X)
        same_classes = are_same_classes(labels.classes, self.classes_)
        if not same_classes or self._saved["prototypes"] != self.prototypes:
            raise ValueError("warm_start needs the same classes and `prototypes` as the last fit.")
        return True

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the weights, and the prototypes if asked.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)
            Labels of any sortable type, with at least two classes.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> X = [[0, 500], [1, 0], [10, 400], [11, 100]]
        >>> fp.CDWClassifier().fit(X, [0, 0, 1, 1]).predict([[0, 390]]).tolist()
        [0]
        """
        table = as_table(X, "X")
        kind = self._kind()
        labels = as_targets(y, len(table))
        schedule = self._schedule(len(table))
        classes, class_numbers = labels.classes, labels.class_numbers
        resumes = self._resumes(X, labels)
        if len(classes) < 2:
            raise ValueError("CDW needs at least two classes, but y has only one class.")
        with self._run() as run:
            quiet = run.without_progress()
            if table.is_sparse:
                advice = "CDW trains on dense rows. Use kNN or MEDClassifier, or fewer columns."
                refuse_oversized(table.values.shape, 2 * table.dtype.itemsize, advice)
            moments = measure(table, quiet, DIAGONAL, class_numbers, len(classes))
            rows = (table.owned(run) if kind == "all" else table).block(slice(None), run)
            deviations, ranges = feature_scales(moments)
            if kind == "all":
                prototypes, prototype_classes = rows, class_numbers
            elif resumes and kind == "free":
                prototypes, prototype_classes = self.prototypes_, self._saved["owners"]
            elif isinstance(self.prototypes, str):
                prototypes, prototype_classes = moments.means, np.arange(len(classes))
            else:
                prototypes, prototype_classes = cluster(
                    rows, class_numbers, self.prototypes, deviations, self.random_state
                )
            objective = self._objective(rows, class_numbers, prototype_classes)
            if resumes:
                start = self._saved["start"]
                sigma = self.sigma_
            else:
                starts = [np.tile(scales, (len(classes), 1)) for scales in (deviations, ranges)]
                start = sigma = min(
                    starts, key=lambda s: objective(s, prototypes, quiet).error_and_loss
                )
            outcome = descend(objective, start, sigma, prototypes, deviations, schedule, run)
        fitted = {
            "classes_": classes,
            "sigma_": outcome.sigma,
            "prototypes_": outcome.prototypes,
            "prototype_labels_": classes[prototype_classes],
            "best_iteration_": outcome.best_iteration,
            "history_": outcome.history,
            "n_iter_": len(outcome.history["criterion"]),
        }
        saved = {"owners": prototype_classes, "start": start, "prototypes": self.prototypes}
        return self._adopt(self._draft(table.width, table.columns, saved, **fitted))

    @default_float_errors
    def to_mixture(self) -> Mixture:
        """The same rule as a Gaussian mixture that is scored by its best component.

        Returns
        -------
        Mixture

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CDWClassifier("mean").fit([[0], [2], [10], [12]], ["a", "a", "b", "b"])
        >>> model.to_mixture().means.tolist()
        [[1.0], [11.0]]
        """
        self._require_fit()
        check_files(self._files)
        sigma = self.sigma_[self._saved["owners"]]
        return Mixture(
            means=self.prototypes_.astype(np.float64),
            variances=sigma**2,
            classes=self.prototype_labels_.copy(),
            log_weights=log_softmax(np.log(sigma).sum(axis=1)),
        )

    def _one_for_each_class(self, method: str) -> Mixture:
        self._require_fit()
        if len(self.prototypes_) != len(self.classes_):
            raise ValueError(f"{method} needs one prototype for each class. See to_mixture().")
        order = np.argsort(self._saved["owners"])
        return Mixture(*(field[order] for field in self.to_mixture()))

    @default_float_errors
    def to_gaussian(self) -> GaussianClassifier:
        """The Gaussian classifier that predicts the same.

        Returns
        -------
        GaussianClassifier
            Fitted, with diagonal covariances.

        Raises
        ------
        ValueError
            Unless the model has one prototype for each class.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CDWClassifier("mean").fit([[0], [2], [10], [12]], ["a", "a", "b", "b"])
        >>> model.to_gaussian().predict([[3], [9]]).tolist()
        ['a', 'b']
        """
        means, variances, classes, log_priors = self._one_for_each_class("to_gaussian")
        gaussian = GaussianClassifier(
            "diagonal", 0.0, np.exp(log_priors), n_jobs=self.n_jobs, progress=self.progress
        )
        moments = Moments(np.ones(len(means)), means, 0 * means, variances)
        summary = Summary(classes, moments, columns=self._saved["columns"])
        settings = Settings("diagonal", 0.0, 0.0, True, log_priors)  # The priors may underflow.
        return gaussian._draft_from(summary, final=True, settings=settings)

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
            Unless the model has one prototype for each class, and these are two of its classes.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.CDWClassifier("mean").fit([[0], [2], [10], [12]], ["a", "a", "b", "b"])
        >>> (model.decision_boundary("a", "b")([[1], [11]]) < 0).tolist()
        [True, False]
        """
        means, variances, _, _ = self._one_for_each_class("decision_boundary")
        i, j = self._two_class_numbers(a, b, np.ones(len(means), bool))
        A, B = np.diag(1 / variances[i]), np.diag(1 / variances[j])
        return Quadric(means[i], A, means[j], B, 0.0, self._saved["columns"])
