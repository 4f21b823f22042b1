"""Prototypes that are prepared once, searched often, and changed as they are served."""

import math
import os
import threading
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastproto import _saving
from fastproto._data.arrays import as_queries, as_rows_like
from fastproto._data.files import RunOnFiles, check_files
from fastproto._data.joining import stored_like
from fastproto._data.labels import as_labels
from fastproto._data.parameters import check_count
from fastproto._data.table import Table
from fastproto._index import reading
from fastproto._index.filtering import as_choice, as_labels_for
from fastproto._index.preparing import Demand, prepare_all, prepare_new_segments
from fastproto._index.searches import IndexSearch, only_dataset
from fastproto._index.snapshot import Snapshot, popped_snapshot, saved_snapshot
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.compiling import new_record
from fastproto._metrics import catalogue
from fastproto._search.collectors.collector import FURTHEST, NEAREST
from fastproto._search.collectors.top_k import as_ceiling
from fastproto._search.dataset import find_top_k
from fastproto.radius import Matches
from fastproto.search import Neighbors

__all__ = ["PrototypeIndex"]


class PrototypeIndex:
    """An index for exact search, which keeps what it builds from one call to the next.

    Rows can be added and removed. An index, once given out, always names the same row.

    It can be pickled, and several threads may search and change it at once. A search sees it as it
    was before a change or after it.

    Parameters
    ----------
    prototypes : array-like of shape (n, d)
        They are copied, unless they are a `np.memmap` that would take over a quarter of the memory.
        If that file changes, every later call raises `ValueError`.
    labels : array-like of shape (n,), optional
        A class for each prototype, for `per_class`, `same_label` and `other_label`.
    metric : str or function, default="euclidean"
        Any that `fastproto.nearest` takes.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.
    **params
        The metric's parameters. An omitted `V` or `VI` is estimated from these prototypes, and
        keeps that value when rows are added or removed.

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

    _snapshot: Snapshot
    _demands: tuple[Demand, ...]  # The searches that it has been prepared for.

    @default_float_errors
    def __init__(
        self,
        prototypes: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        metric: catalogue.MetricName = "euclidean",
        n_jobs: int | None = None,
        progress: bool | None = None,
        **params: Any,
    ) -> None:
        self.metric = metric
        self.n_jobs = n_jobs
        self.progress = progress
        table = catalogue.table_for(metric, prototypes, "prototypes", may_be_empty=True)
        run = Run(n_jobs, progress)
        checked_labels = None if labels is None else as_labels(labels, len(table), "labels")
        resolved = catalogue.fit_metric(metric, params, table, run)
        self._start(
            Snapshot.of(catalogue.owned_rows(table, resolved, run), checked_labels, resolved)
        )

    def __len__(self) -> int:
        return self._snapshot.n_rows

    def __repr__(self) -> str:
        width = self._snapshot.schema.outline.width
        return f"<PrototypeIndex of {len(self)} x {width}, metric={self.metric!r}>"

    @property
    def classes(self) -> Array | None:
        """The live rows' sorted labels, which is the order of a per-class result's second axis."""
        snapshot = self._snapshot
        return None if snapshot.schema.a_class is None else snapshot.classes.copy()

    @property
    def indices(self) -> Array:
        """The live rows' indices, ascending. With `queries=None`, results are in this order."""
        return self._snapshot.indices()

    @default_float_errors
    def add(self, rows: ArrayLike, labels: ArrayLike | None = None) -> Array:
        """Add rows. Averaged over many calls, the time follows their number, not the index's size.

        Parameters
        ----------
        rows : array-like of shape (n, d)
            They are copied.
        labels : array-like of shape (n,), optional
            Required if the index has labels, and refused if it has none. They may be new classes.

        Returns
        -------
        ndarray of int64, of shape (n,)
            Their indices, which follow the last that was given out.

        Raises
        ------
        ValueError, TypeError
            If a row or a label is bad. The index is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> index = fp.PrototypeIndex([[0], [1]])
        >>> index.add([[5], [9]]).tolist()
        [2, 3]
        >>> index.nearest([[6]]).indices.tolist()
        [[2]]
        """
        with self._writing():  # From the start, since new categories get the next free codes.
            before = self._current()
            schema = before.schema
            if not before.n_given:  # The first rows say whether there are labels.
                a_class = None if labels is None and schema.a_class is None else np.empty(0)
                schema = schema._replace(a_class=a_class)
            run = self._run()
            table = as_rows_like(rows, "rows", schema.outline, "the index")
            if labels is None and schema.a_class is not None:
                raise ValueError("This index has labels, so add needs one for each row.")
            checked = (
                None if labels is None else as_labels_for(schema, labels, len(table), "labels")
            )
            if not len(table):
                return np.empty(0, np.int64)
            values = stored_like(table.copied(run).values, schema.outline.values)
            catalogue.check_values(schema.outline.holding(values), schema.metric, run)
            self._publish(snapshot := before.adding(values, table.types, checked), run)
            return np.arange(before.n_given, snapshot.n_given, dtype=np.int64)

    @default_float_errors
    def rows(self, indices: ArrayLike) -> Any:
        """Read rows back.

        Parameters
        ----------
        indices : int, or array-like of ints of any shape
            Such as a search's result.

        Returns
        -------
        ndarray of shape (*indices.shape, d)
            A copy. Sparse rows come as a CSR array, with a row for each index in turn. Under
            "gower", columns that are not all numbers come as objects, with None for a gap.

        Raises
        ------
        ValueError
            If an index is unknown or has been removed.

        Examples
        --------
        >>> import fastproto as fp
        >>> index = fp.PrototypeIndex([[0.0], [1.0], [5.0]])
        >>> index.rows(index.nearest([[4]], k=2).indices).tolist()
        [[[5.0], [1.0]]]
        """
        snapshot = self._current()
        return reading.rows_at(snapshot, reading.as_indices(indices, snapshot))

    def labels(self, indices: ArrayLike) -> Any:
        """Read labels back.

        Parameters
        ----------
        indices : int, or array-like of ints of any shape
            Such as a search's result.

        Returns
        -------
        ndarray of the same shape

        Raises
        ------
        ValueError
            If the index has no labels, or an index is unknown or has been removed.

        Examples
        --------
        >>> import fastproto as fp
        >>> index = fp.PrototypeIndex([[0], [1], [5]], ["a", "b", "c"])
        >>> index.labels(index.nearest([[4]], k=2).indices).tolist()
        [['c', 'b']]
        """
        snapshot = self._snapshot
        return reading.labels_at(snapshot, reading.as_indices(indices, snapshot))

    @default_float_errors
    def remove(self, indices: ArrayLike) -> None:
        """Remove rows. The others keep their indices, and these are never given out again.

        Parameters
        ----------
        indices : int, or array-like of ints or bools
            As `where` of `nearest`. An index that is listed twice is removed once.

        Raises
        ------
        ValueError
            If an index is unknown, or has already been removed. The index is then as it was.

        Examples
        --------
        >>> import fastproto as fp
        >>> index = fp.PrototypeIndex([[0], [1], [5]])
        >>> index.remove([1])
        >>> index.indices.tolist(), index.nearest([[2]], k=2).indices.tolist()
        ([0, 2], [[0, 2]])
        """
        run = self._run()
        with self._writing():
            chosen = as_choice(indices, self._current().n_given, "indices")
            chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
            self._publish(self._snapshot.removing(chosen), run)

    @default_float_errors
    def prepare(self, k: int = 10, batch_size: int = 1) -> Self:
        """Compile and build now what `nearest` needs, so that no such search has to.

        That holds with any filter, and after any change: `add` and `remove` then do the building.
        It is not saved, so call it again on an index that has been loaded.

        Parameters
        ----------
        k : int, default=10
            The most neighbours that a search will ask for.
        batch_size : int, default=1
            The most queries in one search.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            Unless both are positive integers.

        Examples
        --------
        >>> import fastproto as fp
        >>> index = fp.PrototypeIndex([[0], [1], [5]]).prepare(k=2)
        >>> index.nearest([[4]], k=2).indices.tolist()
        [[2, 1]]
        """
        demand = Demand(check_count(k, "k"), check_count(batch_size, "batch_size"))
        with self._writing(), self._run() as run:
            prepare_all(self._current(), demand, run)
            self._demands = tuple({*self._demands, demand})
        return self

    def nearest(
        self,
        queries: ArrayLike | None = None,
        k: int = 1,
        *,
        per_class: bool = False,
        where: ArrayLike | None = None,
        same_label: ArrayLike | None = None,
        other_label: ArrayLike | None = None,
        pad: bool = False,
        max_distance: float | None = None,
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
        where : array-like of bools or of ints, optional
            The rows that may be found: a bool for each index that has ever been given out, or some
            indices. Removed rows are never found.
        same_label, other_label : label, or array-like of shape (m,), optional
            One label, or one for each query. A query sees only the rows that have it, or only the
            others.
        pad : bool, default=False
            Where there are fewer than k rows to find, give index -1 and distance inf, not an error.
        max_distance : float, optional
            Pad the places that lie beyond this too, which makes the search quicker.
        n_jobs, progress : optional
            By default the index's own.

        Returns
        -------
        Neighbors
            Arrays of shape (m, k), or (m, C, k) in the order of `classes`.

        Raises
        ------
        ValueError
            If a query or a filter is bad or, without `pad`, if fewer than `k` rows can be found.
        MemoryError
            If the result would not fit in memory.

        Examples
        --------
        >>> import fastproto as fp
        >>> index = fp.PrototypeIndex([[0], [1], [5], [9]], labels=["a", "a", "b", "b"])
        >>> index.nearest([[4]], per_class=True).distances.tolist()
        [[[3.0], [1.0]]]
        >>> index.nearest([[4]], k=2, where=[0, 2, 3], same_label=["a"], pad=True).indices.tolist()
        [[0, -1]]
        """
        filters = where, same_label, other_label
        ceiling = math.inf
        if max_distance is not None:
            ceiling, pad = as_ceiling(max_distance, self._snapshot.schema.metric), True
        return self._find(queries, k, NEAREST, per_class, filters, pad, n_jobs, progress, ceiling)

    def furthest(
        self,
        queries: ArrayLike | None = None,
        k: int = 1,
        *,
        per_class: bool = False,
        where: ArrayLike | None = None,
        same_label: ArrayLike | None = None,
        other_label: ArrayLike | None = None,
        pad: bool = False,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Neighbors:
        """Find the k furthest prototypes from each query, furthest first.

        Parameters
        ----------
        queries, k, per_class, where, same_label, other_label, pad, n_jobs, progress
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
        filters = where, same_label, other_label
        return self._find(queries, k, FURTHEST, per_class, filters, pad, n_jobs, progress)

    def within(
        self,
        queries: ArrayLike | None,
        radius: ArrayLike,
        *,
        where: ArrayLike | None = None,
        same_label: ArrayLike | None = None,
        other_label: ArrayLike | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Matches:
        """Find every prototype within a radius of each query.

        Parameters
        ----------
        queries : array-like of shape (m, d), or None
            None searches each prototype against the others.
        radius : float, or array-like of shape (m,)
        where, same_label, other_label : array-like, optional
            As for `nearest`.
        n_jobs, progress : optional
            By default the index's own.

        Returns
        -------
        Matches
            Its `n_prototypes` counts every index that has been given out.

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
        snapshot = self._current()
        asked = as_queries(queries, snapshot.schema.outline)
        with self._run(n_jobs, progress) as run:
            search = IndexSearch(snapshot, asked, (where, same_label, other_label))
            return Matches(*search.matches(radius, run), snapshot.n_given)

    def count_within(
        self,
        queries: ArrayLike | None,
        radius: ArrayLike,
        *,
        where: ArrayLike | None = None,
        same_label: ArrayLike | None = None,
        other_label: ArrayLike | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Array:
        """Count the prototypes within a radius of each query, without listing them.

        Parameters
        ----------
        queries, radius, where, same_label, other_label, n_jobs, progress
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
        snapshot = self._current()
        asked = as_queries(queries, snapshot.schema.outline)
        with self._run(n_jobs, progress) as run:
            return IndexSearch(snapshot, asked, (where, same_label, other_label)).counts(
                radius, run
            )

    def _run(self, n_jobs: int | None = None, progress: bool | None = None) -> Run:
        n_jobs = self.n_jobs if n_jobs is None else n_jobs
        progress = self.progress if progress is None else progress
        files = self._snapshot.files
        return RunOnFiles(n_jobs, progress, files) if files else Run(n_jobs, progress)

    def _current(self) -> Snapshot:
        """The snapshot, for a call that reads its rows."""
        snapshot = self._snapshot
        if snapshot.files:
            check_files(snapshot.files)
        return snapshot

    def _find(
        self,
        queries: Any,
        k: int,
        sign: float,
        per_class: bool,
        filters: tuple[Any, Any, Any],
        pad: bool,
        n_jobs: Any,
        progress: Any,
        ceiling: float = math.inf,
    ) -> Neighbors:
        snapshot = self._current()
        asked = as_queries(queries, snapshot.schema.outline)
        with self._run(n_jobs, progress) as run:
            if per_class:
                search = IndexSearch(snapshot, asked, filters, ceiling)
                return new_record(Neighbors, search.best_per_class(k, sign, pad, run))
            if self._demands and sign == NEAREST:
                run.may_build = not self._is_prepared_for(asked, k)
            if pad or (dataset := only_dataset(snapshot, asked, filters)) is None:
                search = IndexSearch(snapshot, asked, filters, ceiling)
                return new_record(Neighbors, search.best(k, sign, pad, run))
            distances, ids = find_top_k(dataset, asked, k, sign, run)
            return new_record(Neighbors, (distances, snapshot.to_indices(ids)))

    def _is_prepared_for(self, queries: Table | None, k: Any) -> bool:
        k = check_count(k, "k")
        return queries is not None and any(each.covers(k, len(queries)) for each in self._demands)

    def _start(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._demands = ()
        # By process, since a forked child must not inherit a lock that a lost thread holds.
        self._locks: dict[int, threading.Lock] = {}

    def _writing(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _publish(self, snapshot: Snapshot, run: Run) -> None:
        for demand in self._demands:
            prepare_new_segments(snapshot, self._snapshot, demand, run.without_progress())
        self._snapshot = snapshot  # One step, so a change happens whole or not at all.

    def __getstate__(self) -> dict[str, Any]:
        own = ("_snapshot", "_demands", "_locks")
        state = {key: value for key, value in vars(self).items() if key not in own}
        return _saving.stamped(state | saved_snapshot(self._current()))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        state = _saving.opened(saved)
        self._start(popped_snapshot(state))
        vars(self).update(state)
