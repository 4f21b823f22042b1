"""Neighbourhood components analysis."""

import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state

from fastproto._data.arrays import as_finite_array, as_table
from fastproto._data.labels import Labels
from fastproto._data.parameters import check_choice, check_count, check_number, columns_by_name
from fastproto._data.sampling import spread_indices
from fastproto._data.table import Table
from fastproto._dense.tiles import LinearMap
from fastproto._estimators.model import Model, warn_caller
from fastproto._estimators.neighbors import components
from fastproto._estimators.predictor import in_chunks
from fastproto._estimators.targets import as_targets
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized

__all__ = ["NeighborhoodComponentsAnalysis"]

_STARTS = ("auto", "pca", "lda", "identity", "random")
_ROWS_FOR_A_START = 10_000  # With mini-batches, PCA and LDA see a sample of so many.


class _Log:
    """Counts the iterations, calls the user's callback, and prints in scikit-learn's layout."""

    def __init__(self, model: Any) -> None:
        self._prefix = f"[{type(model).__name__}]"
        self._is_verbose = model.verbose
        self._callback = model.callback
        self._started = self._last = time.perf_counter()
        self.n_iter = 1

    def _say(self, *lines: str) -> None:
        for line in lines if self._is_verbose else ():
            print(f"{self._prefix} {line}".rstrip(), flush=True)

    def _lap(self) -> float:
        before, self._last = self._last, time.perf_counter()
        return self._last - before

    def on_start(self, kind: str | None) -> None:
        found = {"pca": "principal", "lda": "most discriminative"}.get(kind or "")
        if found and self._is_verbose:
            print(f"Finding {found} components... done in {self._lap():5.2f}s")
        header = f"{'Iteration':>10} {'Objective Value':>20} {'Time(s)':>10}"
        self._say("", header, "-" * len(header))

    def on_objective(self, value: float) -> None:
        self._say(f"{self.n_iter:>10} {value:>20.6e} {self._lap():>10.2f}")

    def on_iteration(self, flat: Array) -> None:
        if self._callback is not None:
            self._callback(flat, self.n_iter)
        self.n_iter += 1

    def on_end(self, failure: str | None) -> None:
        if failure and self._is_verbose:
            warn_caller(f"{self._prefix} NCA did not converge: {failure}", ConvergenceWarning)
        self._say(f"Training took {time.perf_counter() - self._started:8.2f}s.")


def _check_shapes(n_components: int | None, init: Array | None, width: int) -> None:
    """The words are scikit-learn's, since its users' programs may match on them."""
    wanted = f"The preferred dimensionality of the projected space `n_components` ({n_components})"
    given = "the given linear transformation `init`"
    if n_components is not None and n_components > width:
        raise ValueError(
            f"{wanted} cannot be greater than the given data dimensionality ({width})!"
        )
    if init is None:
        return
    n_outputs, n_inputs = init.shape
    if n_inputs != width:
        raise ValueError(
            f"The input dimensionality ({n_inputs}) of {given} must match the dimensionality of "
            f"the given inputs `X` ({width})."
        )
    if n_outputs > width:
        raise ValueError(
            f"The output dimensionality ({n_outputs}) of {given} cannot be greater than its input "
            f"dimensionality ({width})."
        )
    if n_components not in (None, n_outputs):
        raise ValueError(
            f"{wanted} does not match the output dimensionality of {given} ({n_outputs})!"
        )


class NeighborhoodComponentsAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Learns a linear map under which each row's near neighbours are of its own class.

    It stands in for scikit-learn's class of the same name, with the same objective and steps, but
    holds no n x n array.

    Parameters
    ----------
    n_components : int, optional
        By default, as many as there are features.
    init : {"auto", "pca", "lda", "identity", "random"} or array of shape (n_components, d)
        "auto" is "lda" if there are fewer components than classes, "pca" if there are fewer than
        features and rows, and otherwise "identity".
    warm_start : bool, default=False
        Start from the last fit's map.
    max_iter : int, default=50
        The most steps of L-BFGS or, with `batch_size`, the most passes over the rows.
    tol : float, default=1e-5
    callback : callable, optional
        It gets the flat map and the iteration's number, after each iteration.
    verbose : int, default=0
    random_state : int or RandomState, optional
    batch_size : int, optional
        Train on random batches of about this many rows, in which a row's neighbours are the others
        in its batch. Time then grows with the rows, and not with their square. 1,000 is a good
        size.
    n_jobs, progress : optional
        As for `NearestNeighbors`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, d)
    n_iter_ : int
    random_state_ : RandomState

    Examples
    --------
    >>> import fastproto as fp
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> mapped = fp.NeighborhoodComponentsAnalysis(2).fit_transform(X, y)
    >>> mapped.shape, fp.leave_one_out(fp.KNeighborsClassifier(1), mapped, y).error < 0.03
    ((150, 2), True)
    """

    components_: Array

    def __init__(
        self,
        n_components: int | None = None,
        *,
        init: str | ArrayLike = "auto",
        warm_start: bool = False,
        max_iter: int = 50,
        tol: float = 1e-5,
        callback: Callable[[Array, int], Any] | None = None,
        verbose: int = 0,
        random_state: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.init = init
        self.warm_start = warm_start
        self.max_iter = max_iter
        self.tol = tol
        self.callback = callback
        self.verbose = verbose
        self.random_state = random_state
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.progress = progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _make_live(self) -> None:
        """Nothing is kept, so that `transform` follows any change to `components_`."""

    def _example_rows(self) -> Array:
        return self.components_

    def _given_start(self, table: Table) -> Array | None:
        n_components = self.n_components
        n_components = None if n_components is None else check_count(n_components, "n_components")
        init = None
        if not isinstance(self.init, str):
            init = as_finite_array(
                columns_by_name(self.init, table.columns, "init"), "init", (None, None)
            )
        _check_shapes(n_components, init, table.width)
        if not (self.warm_start and hasattr(self, "components_")):
            return init
        if (width := self.components_.shape[1]) != table.width:
            raise ValueError(
                f"The new inputs dimensionality ({table.width}) does not match the input "
                f"dimensionality of the previously learned transformation ({width})."
            )
        return self.components_

    def _named_start(
        self, table: Table, labels: Labels, random: Any, run: Run
    ) -> tuple[str, Array]:
        # These are slow to import, and no other class needs them.
        from sklearn.decomposition import PCA
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        kind = check_choice(self.init, "init", _STARTS)
        shape = count, width = self.n_components or table.width, table.width
        refuse_oversized(shape, 8 * 30, "Use fewer components.")  # L-BFGS keeps about 30 copies.
        if kind == "auto":
            is_narrow = count < min(width, len(table))
            kind = "lda" if count < len(labels.classes) else "pca" if is_narrow else "identity"
        if kind in ("identity", "random"):
            return kind, np.eye(*shape) if kind == "identity" else random.standard_normal(shape)
        n_sampled = len(table) if self.batch_size is None else max(_ROWS_FOR_A_START, 2 * count)
        sample = spread_indices(len(table), min(len(table), n_sampled))
        rows = table.block(sample, run).astype(np.float64)
        if kind == "pca":
            return kind, PCA(count, random_state=random).fit(rows).components_
        analysis = LinearDiscriminantAnalysis(n_components=count).fit(
            rows, labels.class_numbers[sample]
        )
        return kind, analysis.scalings_.T[:count]

    @default_float_errors
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the map.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : array-like of shape (n,)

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
        >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 1, 1]
        >>> fp.NeighborhoodComponentsAnalysis().fit(X, y).components_.shape
        (2, 2)
        """
        table = as_table(X, "X")
        labels = as_targets(y, len(table))
        if len(table) < 2:
            raise ValueError("NCA needs at least 2 rows in X, but it has 1 sample.")
        log = _Log(self)
        limits = check_count(self.max_iter, "max_iter"), check_number(self.tol, "tol")
        schedule = components.Schedule(*limits, log.on_objective, log.on_iteration)
        batch_size = (
            None if self.batch_size is None else check_count(self.batch_size, "batch_size", 2)
        )
        refuse_oversized(
            (min(batch_size or len(table), len(table)), table.width),
            32,
            "Use a smaller batch_size.",
        )
        random = check_random_state(self.random_state)
        with self._run() as run:
            table.check(run)
            kind, start = None, self._given_start(table)
            if start is None:
                kind, start = self._named_start(table, labels, random, run)
            log.on_start(kind)
            training = table, labels.class_numbers
            if batch_size is None:
                matrix, failure = components.by_lbfgs(*training, start, schedule, run)
            else:
                if kind is not None:
                    sample = table.block(
                        spread_indices(len(table), min(batch_size, len(table))), run
                    )
                    start = components.softened(start, sample, run)
                matrix = components.by_batches(*training, start, schedule, batch_size, random, run)
                failure = None
        log.on_end(failure)
        fitted = {"components_": matrix, "n_iter_": log.n_iter, "random_state_": random}
        return self._adopt(self._draft(table.width, table.columns, {}, **fitted))

    @default_float_errors
    def transform(self, X: ArrayLike) -> Array:
        """Map rows.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m, n_components)

        Examples
        --------
        >>> import fastproto as fp
        >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 1, 1]
        >>> fp.NeighborhoodComponentsAnalysis().fit(X, y).transform([[0, 0]]).tolist()
        [[0.0, 0.0]]
        """
        table = self._queries(X)
        mapping = LinearMap(self.components_, np.zeros(table.width))

        def apply(chunk: Table, run: Run) -> Array:
            return mapping(chunk.block(slice(None), run), run.workers)

        with self._run() as run:
            return in_chunks(table, table.stream_rows, apply, run)
