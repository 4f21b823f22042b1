"""A few learned prototypes in place of the training rows."""

import math
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from fastproto._data.arrays import as_table, as_weights
from fastproto._data.parameters import check_choice, check_count, check_number
from fastproto._estimators.neighbors.predictor import NeighborPredictor
from fastproto._estimators.prototypes import codebook
from fastproto._estimators.prototypes.distinct_rows import DistinctRows
from fastproto._estimators.prototypes.matrix_search import ClassMatrices
from fastproto._estimators.prototypes.matrix_training import MatrixCodebook
from fastproto._estimators.prototypes.search import WeightedClassifier
from fastproto._estimators.prototypes.trials import (
    Choice,
    Options,
    choose,
    score,
    start_for,
)
from fastproto._estimators.targets import as_targets
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto.boundaries import Quadric

__all__ = ["PrototypeClassifier"]

_ROUNDS_ON_ALL_ROWS = 3  # of k-means, after those on a sample
Book = TypeVar("Book", codebook.Codebook, MatrixCodebook)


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


def _descend(
    start: Book, rows: DistinctRows, settings: codebook.Settings, options: Options, run: Run
) -> tuple[Book, Array]:
    """The trained codebook, and its mean error and criterion from the start on."""
    history = np.array([score([(start, rows)], settings.beta, run.without_progress())[:2]])
    if not settings.learning_rate:
        return start, history
    book, passes = start.descend(rows, settings, options.n_passes, options.seed, run)
    return book, np.vstack([history, passes / rows.weights.sum()])


def _train(
    rows: DistinctRows, choice: Choice, options: Options, run: Run
) -> tuple[codebook.Codebook, ClassMatrices | None, Array]:
    """From all the rows: the codebook, any matrices that replace its sigma, and the history."""
    settings, subspace = choice.settings, choice.subspace
    with run.stage(0.1):
        start = start_for(rows, choice.scales, options, run.without_progress())
        codebook.refine(rows, *start, _ROUNDS_ON_ALL_ROWS, run)
    with run.stage(0.9):
        if subspace is None:
            book, history = _descend(start, rows, settings, options, run)
            return book, None, history
        first = MatrixCodebook.starting_from(start, subspace, settings.rank, run.workers)
        last, history = _descend(first, rows, settings, options, run)
    # Outside the subspace the prototypes stay where k-means put them, so they still look like rows.
    prototypes = start.prototypes + subspace.lift(last.prototypes - first.prototypes, run.workers)
    matrices = last.matrices[..., : settings.rank].transpose(0, 2, 1).copy()
    learned = ClassMatrices(subspace.centre, subspace.basis, matrices)
    return start._replace(prototypes=prototypes), learned, history


def _for_every_class(learned: ClassMatrices, present: Array, n_classes: int) -> ClassMatrices:
    """A class that has no rows gets the mean of the others' matrices."""
    if len(learned.matrices) in (1, n_classes):
        return learned
    matrices = np.tile(learned.matrices.mean(axis=0), (n_classes, 1, 1))
    matrices[present] = learned.matrices
    return learned._replace(matrices=matrices)


class PrototypeClassifier(WeightedClassifier):
    """A small model: the nearest of a few learned prototypes wins.

    It starts from k-means in each class. It then moves the prototypes, and learns a weight matrix W
    for each class, so that rows lie nearer to their own class than to any other. The distance to a
    prototype u of class c is `norm(W[c] @ (x - u))`.

    It needs no tuning. Short trials on held-out training rows tune `beta` and `learning_rate` for a
    diagonal W, and `shrinkage` for a full one. Unless `rank` is given, they then choose between
    those two and plain k-means. So where a full matrix overfits, W stays diagonal.

    Parameters
    ----------
    n_prototypes : int or "auto", default="auto"
        The total. Each class gets one, and then more by its size, up to its distinct rows. For n
        distinct rows, "auto" is the greater of n / 100 and 1.5 sqrt(n).
    rank : int or "auto", default="auto"
        The number of dimensions that W maps to, up to the number of features. With 0, W is
        diagonal. "auto" is either 0 or up to 96, by the size of the data. If there are more than
        100 classes, or the matrices would be very large, every class uses the same W.
    learn_weights : bool or "auto", default="auto"
        False is the plain Euclidean distance, whatever the rank. Otherwise the features may be
        rescaled first, by their ranges or their deviations.
    shrinkage : float or "auto", default="auto"
        How strongly each class's W is pulled towards the classes' mean, and its initial value.
    beta : float or "auto", default="auto"
        The steepness of the sigmoid loss. A higher one trains only on rows near a class boundary.
    learning_rate : float or "auto", default="auto"
        The first step, as a share of the way from a prototype to a row on the boundary.
    max_iter : int, default=20
        The passes over the rows. With 0 the prototypes are those of k-means, and W is not trained.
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
    components_ : ndarray of shape (C, rank, d), or None
        W, or None if that is diagonal.
    sigma_ : ndarray of shape (C, d)
        The difference in one feature alone that makes a distance of 1. If W is diagonal, each class
        divides each feature's difference by its entry.
    history_ : dict
        The arrays "error" and "criterion" on the training rows: at the start, and during each pass.
    n_iter_ : int
        Their length, which is 1 if k-means was kept.
    best_params_ : dict
        The "beta", "learning_rate", "learn_weights", "rank" and "shrinkage" that were used. The
        rate is 0 for k-means.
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

    # A model from format 5 or earlier has neither of these, and was fitted with these values.
    rank: int | str = 0
    shrinkage: float | str = "auto"

    def __init__(
        self,
        n_prototypes: int | str = "auto",
        *,
        rank: int | str = "auto",
        learn_weights: bool | str = "auto",
        shrinkage: float | str = "auto",
        beta: float | str = "auto",
        learning_rate: float | str = "auto",
        max_iter: int = 20,
        random_state: Any = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.n_prototypes = n_prototypes
        self.rank = rank
        self.learn_weights = learn_weights
        self.shrinkage = shrinkage
        self.beta = beta
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def _options(self, width: int) -> Options:
        """The checked parameters, in which `n_prototypes` is 0 for "auto"."""

        def number(name: str, positive: bool = True) -> float | None:
            is_auto = _is_auto(value := getattr(self, name), name, "a number")
            return None if is_auto else check_number(value, name, positive=positive)

        if not isinstance(learn_weights := self.learn_weights, bool | np.bool_):
            check_choice(learn_weights, "learn_weights, if not True or False,", ("auto",))
        rank = (
            None if _is_auto(self.rank, "rank", "a number") else check_count(self.rank, "rank", 0)
        )
        if rank is not None and rank > width:
            raise ValueError(f"rank={rank} is above the number of features (n_features = {width}).")
        is_auto = _is_auto(self.n_prototypes, "n_prototypes", "a number")
        return Options(
            n_prototypes=0 if is_auto else check_count(self.n_prototypes, "n_prototypes"),
            rank=rank if learn_weights else 0,
            shrinkage=number("shrinkage", positive=False),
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
            If an argument or a parameter is bad, there are fewer prototypes than classes, or the
            rank is above the number of features. The model is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.PrototypeClassifier(2).fit([[0], [2], [10], [12]], ["a", "a", "b", "b"])
        >>> model.prototypes_.tolist()
        [[1.0], [11.0]]
        """
        table = as_table(X, "X")
        options = self._options(table.width)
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
                book, learned, history = _train(rows, choice, options, run)
        owners = present[book.owners]
        saved: dict[str, Any] = {"owners": owners, "start": choice.scales}
        n_classes = len(labels.classes)
        if learned is None:
            sigma = np.tile(choice.scales, (n_classes, 1))
            sigma[present] = book.sigma
        else:
            learned = _for_every_class(learned, present, n_classes)
            sigma = learned.sigma(choice.scales, n_classes)
            saved["factors"] = learned._asdict()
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
        return self._adopt(self._draft(table.width, table.columns, saved, **fitted))

    def _class_matrices(self) -> ClassMatrices | None:
        self._require_fit()
        return ClassMatrices(**self._saved["factors"]) if "factors" in self._saved else None

    def _make_live(self) -> NeighborPredictor:
        if (learned := self._class_matrices()) is None:
            return super()._make_live()
        rows = np.require(self.prototypes_, requirements=["C", "A"])
        return learned.predictor(rows, self._saved["owners"], len(self.classes_))

    @property
    def components_(self) -> Array | None:
        """W, which is multiplied out from its factors each time that it is read."""
        if (learned := self._class_matrices()) is None:
            return None
        distinct = np.array([learned.of_class(at) for at in range(len(learned.matrices))])
        if len(distinct) == len(self.classes_):
            return distinct
        return np.broadcast_to(distinct, (len(self.classes_), *distinct.shape[1:]))

    @default_float_errors
    def decision_boundary(self, a: Any, b: Any) -> Quadric:
        """The surface on which two classes, of one prototype each, are equally far.

        Parameters
        ----------
        a, b : labels

        Returns
        -------
        Quadric
            It gives the squared distance to `a` less that to `b`, so it is negative on `a`'s side.

        Raises
        ------
        ValueError
            Unless these are two different classes that have exactly one prototype each.

        Examples
        --------
        >>> import fastproto as fp
        >>> model = fp.PrototypeClassifier(2, rank=1).fit([[0], [2], [10], [12]], list("aabb"))
        >>> (model.decision_boundary("a", "b")([[3], [9]]) < 0).tolist()
        [True, False]
        """
        learned = self._class_matrices()
        owners = self._saved["owners"]
        counts = np.bincount(owners, minlength=len(self.classes_))
        numbers = self._two_class_numbers(a, b, counts > 0)
        if (most := counts[[*numbers]].max()) > 1:
            raise ValueError(
                f"decision_boundary needs one prototype for each class, but one of these has "
                f"{most}. Fit with n_prototypes={np.count_nonzero(counts)}."
            )
        width = self.n_features_in_
        refuse_oversized((2, width, width), 8, "Compare class_distances instead.")

        def form_of(number: int) -> tuple[Array, Array]:
            prototype = self.prototypes_[owners == number][0]
            if learned is None:
                return prototype, np.diag(self.sigma_[number] ** -2.0)
            matrix = learned.of_class(number)
            return prototype, matrix.T @ matrix

        first, second = map(form_of, numbers)
        return Quadric(*first, *second, columns=self._saved["columns"])
