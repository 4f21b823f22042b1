"""A few learned prototypes in place of the training rows."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from fastproto._data.arrays import as_table, as_weights
from fastproto._data.parameters import check_choice, check_count, check_number
from fastproto._estimators.prototypes import codebook
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._estimators.prototypes.search import WeightedClassifier
from fastproto._estimators.prototypes.trials import Choice, Options, choose, start_for
from fastproto._estimators.targets import as_targets
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized

__all__ = ["PrototypeClassifier"]

_ROUNDS_ON_ALL_ROWS = 3  # of k-means, after those on a sample


def _is_auto(value: Any, name: str, other_kind: str) -> bool:
    if isinstance(value, str):
        check_choice(value, f"{name}, if not {other_kind},", ("auto",))
    return isinstance(value, str)


def _count_prototypes(asked: int | None, rows: DistinctRows) -> int:
    n_classes = rows.n_classes
    if asked is None:
        return max(n_classes, round(max(len(rows) / 100, 1.5 * math.sqrt(len(rows)))))
    if asked < n_classes:
        raise ValueError(
            f"n_prototypes={asked} is fewer than the {n_classes} classes, which need one each."
        )
    return min(asked, len(rows))


def _train(
    rows: DistinctRows, choice: Choice, options: Options, run: Run
) -> tuple[codebook.Codebook, Array]:
    """The codebook from all the rows, and its error and criterion from the start on."""
    settings = choice.settings
    with run.stage(0.1):
        start = start_for(rows, choice.scales, options, run.without_progress())
        codebook.refine(rows, *start, _ROUNDS_ON_ALL_ROWS, run)
        history = codebook.error_and_loss(start, rows, settings.beta, run.without_progress())[None]
    book = start
    with run.stage(0.9):
        if settings.learning_rate:
            book, passes = codebook.descend(
                start, rows, settings, options.n_passes, options.seed, run
            )
            history = np.vstack([history, passes])
    return book, history / rows.weights.sum()


class PrototypeClassifier(WeightedClassifier):
    """A small model: the nearest of a few learned prototypes wins.

    It starts from k-means in each class. It then moves the prototypes, and learns each class's
    feature weights, so that rows lie nearer to their own class than to any other. It needs no
    tuning: short trials on held-out training rows choose whatever is "auto". If none of them beats
    k-means, it keeps k-means.

    Parameters
    ----------
    n_prototypes : int or "auto", default="auto"
        The total. Each class gets one, and then more by its size, up to its distinct rows. For n
        distinct rows, "auto" is the greater of n / 100 and 1.5 sqrt(n).
    learn_weights : bool or "auto", default="auto"
        False is the plain Euclidean distance. Otherwise the features may be rescaled first, by
        their ranges or their deviations.
    beta : float or "auto", default="auto"
        The sigmoid's slope. The greater it is, the nearer a row must be to a boundary to count.
    learning_rate : float or "auto", default="auto"
        The share of the way that such a row at first moves a prototype.
    max_iter : int, default=20
        The passes over the rows. With 0 the model is k-means alone.
    random_state : int, RandomState or None, default=0
        With an int, the model depends neither on the threads nor on the order of the rows.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (C,)
    prototypes_ : ndarray of shape (n_prototypes, d)
    prototype_labels_ : ndarray of shape (n_prototypes,)
    sigma_ : ndarray of shape (C, d)
        Each class divides each feature's difference by its entry.
    history_ : dict
        The arrays "error" and "criterion" on the training rows: at the start, and during each pass.
    n_iter_ : int
        Their length, which is 1 if k-means was kept.
    best_params_ : dict
        The "beta", "learning_rate" and "learn_weights" that were used. The rate is 0 for k-means.
    trials_ : dict
        An array for each of those, and "held_out_error", with an entry for each trial.

    See Also
    --------
    condense : Keeps some of the training rows, just as they are.

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = fp.PrototypeClassifier(30).fit(X[::2], y[::2])
    >>> model.prototypes_.shape, bool(model.score(X[1::2], y[1::2]) > 0.95)
    ((30, 64), True)
    """

    def __init__(
        self,
        n_prototypes: int | str = "auto",
        *,
        learn_weights: bool | str = "auto",
        beta: float | str = "auto",
        learning_rate: float | str = "auto",
        max_iter: int = 20,
        random_state: Any = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.n_prototypes = n_prototypes
        self.learn_weights = learn_weights
        self.beta = beta
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def _options(self) -> Options:
        """The checked parameters, in which `n_prototypes` is 0 for "auto"."""

        def number(name: str) -> float | None:
            is_auto = _is_auto(value := getattr(self, name), name, "a number")
            return None if is_auto else check_number(value, name, positive=True)

        if not isinstance(learn_weights := self.learn_weights, bool | np.bool_):
            check_choice(learn_weights, "learn_weights, if not True or False,", ("auto",))
        is_auto = _is_auto(self.n_prototypes, "n_prototypes", "a number")
        return Options(
            n_prototypes=0 if is_auto else check_count(self.n_prototypes, "n_prototypes"),
            beta=number("beta"),
            learning_rate=number("learning_rate"),
            learn_weights=None if isinstance(learn_weights, str) else bool(learn_weights),
            n_passes=check_count(self.max_iter, "max_iter", 0),
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
        )

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the prototypes. The rows are read a batch at a time, and none is kept.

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
            If an argument or a parameter is bad, or there are fewer prototypes than classes. The
            model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.PrototypeClassifier(2).fit([[0], [2], [10], [12]], ["a", "a", "b", "b"])
        >>> model.prototypes_.tolist()
        [[1.0], [11.0]]
        """
        table = as_table(X, "X")
        options = self._options()
        labels = as_targets(y, len(table))
        weights = as_weights(sample_weight, len(table))
        table.require_dense_rows()
        with self._run() as run:
            random = np.random.default_rng(options.seed)
            quiet = run.without_progress()
            rows = DistinctRows.of(table, labels, weights, random, quiet)
            rows, present = rows.without_empty_classes()
            count = _count_prototypes(options.n_prototypes or None, rows)
            advice = "Prototypes are dense. Ask for fewer, or use fewer columns."
            refuse_oversized((count, table.width), 8 * 8, advice)  # Trials hold several sets.
            options = options._replace(n_prototypes=count)
            with run.stage(0.5):
                choice = choose(rows, options, run)
            with run.stage(0.5):
                book, history = _train(rows, choice, options, run)
        owners = present[book.owners]
        sigma = np.tile(choice.scales, (len(labels.classes), 1))
        sigma[present] = book.sigma
        tried = {
            name: np.array([getattr(each, name) for each in choice.errors])
            for name in codebook.Settings._fields
        }
        fitted = {
            "classes_": labels.classes,
            "prototypes_": book.prototypes,
            "prototype_labels_": labels.classes[owners],
            "sigma_": sigma,
            "history_": {"error": history[:, 0].copy(), "criterion": history[:, 1].copy()},
            "n_iter_": len(history),
            "best_params_": choice.settings._asdict(),
            "trials_": tried | {"held_out_error": np.array([*choice.errors.values()])},
        }
        saved = {"owners": owners, "start": choice.scales}
        return self._adopt(self._draft(table.width, table.columns, saved, **fitted))
