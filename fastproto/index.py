"""Prototypes that are prepared once, and searched often."""

from typing import Any

from numpy.typing import ArrayLike

from fastproto import _saving
from fastproto._data.arrays import as_queries, as_table
from fastproto._data.labels import Labels, as_labels
from fastproto._data.sparse_table import checked_table
from fastproto._data.table import Table
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._metrics.catalogue import MetricName, allows_nan, owned_rows, resolve, restore, save
from fastproto._search.collectors.collector import FURTHEST, NEAREST
from fastproto._search.prototypes import Prototypes
from fastproto.radius import Matches
from fastproto.search import Neighbors

__all__ = ["PrototypeIndex"]


class PrototypeIndex:
    """An index for exact search, which keeps what it builds from one call to the next.

    It can be pickled, and several threads may search it at once.

    Parameters
    ----------
    prototypes : array-like of shape (n, d)
        They are copied, unless they are a `np.memmap` of more than 2^24 cells. That file must then
        not change.
    labels : array-like of shape (n,), optional
        A class for each prototype, for searches with `per_class=True`.
    metric : str or function, default="euclidean"
        Any that `fastproto.nearest` takes.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.
    **params
        The metric's parameters. An omitted `V` or `VI` is estimated from the prototypes.

    Raises
    ------
    ValueError
        If a value or a label is missing, or a parameter is bad.
    TypeError
        If the prototypes are not an array of numbers, or the metric has no such parameter.

    Examples
    --------
    >>> import fastproto as fp
    >>> index = fp.PrototypeIndex([[0], [1], [5], [9]], labels=["a", "a", "b", "b"])
    >>> index.nearest([[4]], k=2).indices.tolist()
    [[2, 1]]
    >>> len(index), index.classes.tolist()
    (4, ['a', 'b'])
    """

    @default_float_errors
    def __init__(
        self,
        prototypes: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        metric: MetricName = "euclidean",
        n_jobs: int | None = None,
        progress: bool | None = None,
        **params: Any,
    ) -> None:
        self.metric, self.n_jobs, self.progress = metric, n_jobs, progress
        table = as_table(prototypes, "prototypes", allows_nan=allows_nan(metric))
        run = Run(n_jobs, progress)
        checked_labels = None if labels is None else as_labels(labels, len(table), "labels")
        resolved = resolve(metric, params, table, run)
        table = owned_rows(table, resolved, run)
        self._prototypes = Prototypes(table, resolved, checked_labels, keep=True)

    def __len__(self) -> int:
        return len(self._prototypes.table)

    def __repr__(self) -> str:
        width = self._prototypes.table.width
        return f"<PrototypeIndex of {len(self)} x {width}, metric={self.metric!r}>"

    @property
    def classes(self) -> Array | None:
        """The sorted labels, which is the order of a per-class result's second axis."""
        labels = self._prototypes.labels
        return None if labels is None else labels.classes.copy()

    def nearest(
        self,
        queries: ArrayLike | None = None,
        k: int = 1,
        *,
        per_class: bool = False,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Neighbors:
        """Find the k nearest prototypes to each query.

        Parameters
        ----------
        queries : array-like of shape (m, d), optional
            By default each prototype, which is then not its own neighbour.
        k : int, default=1
        per_class : bool, default=False
            Find the k nearest of each class.
        n_jobs, progress : optional
            By default the index's own.

        Returns
        -------
        Neighbors
            Arrays of shape (m, k), or (m, C, k) in the order of `classes`.

        Raises
        ------
        ValueError
            If a query is bad, or there are fewer than `k` prototypes, or that many in some class.
        MemoryError
            If the result would not fit in memory.

        Examples
        --------
        >>> import fastproto as fp
        >>> index = fp.PrototypeIndex([[0], [1], [5], [9]], labels=["a", "a", "b", "b"])
        >>> index.nearest([[4]], per_class=True).distances.tolist()
        [[[3.0], [1.0]]]
        """
        return self._find(queries, k, NEAREST, per_class, n_jobs, progress)

    def furthest(
        self,
        queries: ArrayLike | None = None,
        k: int = 1,
        *,
        per_class: bool = False,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Neighbors:
        """Find the k furthest prototypes from each query, furthest first.

        Parameters
        ----------
        queries, k, per_class, n_jobs, progress
            As for `nearest`.

        Returns
        -------
        Neighbors

        Raises
        ------
        ValueError, MemoryError
            As for `nearest`.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.PrototypeIndex([[0], [1], [5]]).furthest().indices.tolist()
        [[2], [2], [0]]
        """
        return self._find(queries, k, FURTHEST, per_class, n_jobs, progress)

    @default_float_errors
    def within(
        self,
        queries: ArrayLike | None,
        radius: ArrayLike,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Matches:
        """Find every prototype within a radius of each query.

        Parameters
        ----------
        queries : array-like of shape (m, d), or None
            None searches each prototype against the others.
        radius : float, or array-like of shape (m,)
        n_jobs, progress : optional
            By default the index's own.

        Returns
        -------
        Matches

        Raises
        ------
        ValueError
            If a query is bad, or the radius is NaN, negative or of the wrong length.
        MemoryError
            If the matches would not fit in memory.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.PrototypeIndex([[0], [1], [5]]).within([[2]], 2).indices.tolist()
        [1, 0]
        """
        search = self._prototypes.around(as_queries(queries, self._prototypes.table), radius)
        with self._run(n_jobs, progress) as run:
            return Matches(*search.matches(run), len(self))

    @default_float_errors
    def count_within(
        self,
        queries: ArrayLike | None,
        radius: ArrayLike,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Array:
        """Count the prototypes within a radius of each query, without listing them.

        Parameters
        ----------
        queries, radius, n_jobs, progress
            As for `within`.

        Returns
        -------
        ndarray of int64, of shape (m,)

        Raises
        ------
        ValueError
            As for `within`.

        Examples
        --------
        >>> import fastproto as fp
        >>> fp.PrototypeIndex([[0], [1], [5]]).count_within(None, 4).tolist()
        [1, 2, 1]
        """
        search = self._prototypes.around(as_queries(queries, self._prototypes.table), radius)
        with self._run(n_jobs, progress) as run:
            return search.counts(run)

    def _run(self, n_jobs: int | None, progress: bool | None) -> Run:
        n_jobs = self.n_jobs if n_jobs is None else n_jobs
        return Run(n_jobs, self.progress if progress is None else progress)

    def _find(
        self, queries: Any, k: int, sign: float, per_class: bool, n_jobs: Any, progress: Any
    ) -> Neighbors:
        n_jobs = self.n_jobs if n_jobs is None else n_jobs
        progress = self.progress if progress is None else progress
        asked, found = as_queries(queries, self._prototypes.table), None
        if asked is not None and not per_class:
            found = self._prototypes.overall.shortcut.find(asked, k, sign, n_jobs, progress)
        found = found or self._plan_and_search(asked, k, sign, per_class, Run(n_jobs, progress))
        return Neighbors._make(found)

    @default_float_errors
    def _plan_and_search(
        self, asked: Table | None, k: int, sign: float, per_class: bool, run: Run
    ) -> tuple[Array, Array]:
        find = self._prototypes.find_per_class if per_class else self._prototypes.find
        with run:
            return find(asked, k, sign, run)

    def __getstate__(self) -> dict[str, Any]:
        table, labels = self._prototypes.table, self._prototypes.labels
        state = {key: value for key, value in vars(self).items() if key != "_prototypes"}
        state["rows"], state["columns"] = table.values, table.columns
        state["labels"] = None if labels is None else (labels.classes, labels.class_numbers)
        return _saving.stamped(state | {"measure": save(self._prototypes.metric)})

    def __setstate__(self, saved: dict[str, Any]) -> None:
        state = _saving.opened(saved)
        rows, columns = state.pop("rows"), state.pop("columns")
        labels, metric = state.pop("labels"), restore(state.pop("measure"))
        table = checked_table(rows, "prototypes", columns, allows_nan=metric.allows_nan)
        self._prototypes = Prototypes(table, metric, labels and Labels(*labels), keep=True)
        vars(self).update(state)
