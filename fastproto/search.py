"""Exact nearest and furthest search."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastproto import _saving
from fastproto._engines.best import FURTHEST, NEAREST
from fastproto._engines.metric import Metric
from fastproto._engines.table import Table
from fastproto._inputs import Labels, as_labels, as_table, check_same_features
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._prototypes import Prototypes
from fastproto.metrics import resolve


class Neighbors(NamedTuple):
    """Best first, ties to the lower index."""

    distances: NDArray[np.float64]
    indices: NDArray[np.int64]


def _as_queries(queries: ArrayLike | None, prototypes: Table) -> Table | None:
    if queries is None:
        return None
    if isinstance(queries, list | tuple) and not queries:
        queries = np.empty((0, prototypes.width))
    table = as_table(queries, "queries", may_be_empty=True)
    check_same_features(table, prototypes.width, prototypes.columns, "prototypes")
    return table


def _search_once(
    queries: Any, prototypes: Any, k: int, sign: float, metric: str, params: Any, run: Run
) -> Neighbors:
    table = as_table(prototypes, "prototypes")
    asked = _as_queries(queries, table)
    with run:
        if asked is not None:
            # So that a bad query is reported now, not after the search has run for an hour.
            (asked if len(asked) else table).check(run)
        searched = Prototypes(table, resolve(metric, params, table, run), None, keep=False)
        return Neighbors(*searched.find(asked, k, sign, run))


def nearest(
    queries: ArrayLike | None,
    prototypes: ArrayLike,
    k: int = 1,
    *,
    metric: str = "euclidean",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Neighbors:
    """The `k` nearest prototypes to each query, as (m, k) distances and indices.

    `queries=None` searches each prototype against the others. `params` are the metric's.
    """
    return _search_once(queries, prototypes, k, NEAREST, metric, params, Run(n_jobs, progress))


def furthest(
    queries: ArrayLike | None,
    prototypes: ArrayLike,
    k: int = 1,
    *,
    metric: str = "euclidean",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **params: Any,
) -> Neighbors:
    """The `k` furthest prototypes from each query, furthest first. Otherwise as `nearest`."""
    return _search_once(queries, prototypes, k, FURTHEST, metric, params, Run(n_jobs, progress))


class PrototypeIndex:
    """Prototypes prepared once, to be searched often.

    The index copies the prototypes, unless they are a memory map, which must then not change.
    `labels` allow `per_class=True`. `n_jobs` and `progress` are defaults for its searches.
    """

    __module__ = "fastproto"

    def __init__(
        self,
        prototypes: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        progress: bool | None = None,
        **params: Any,
    ) -> None:
        self.metric, self.n_jobs, self.progress = metric, n_jobs, progress
        table, run = as_table(prototypes, "prototypes"), Run(n_jobs, progress)
        classes = None if labels is None else as_labels(labels, len(table), "labels")
        measure = resolve(metric, params, table, run)
        self._prototypes = Prototypes(table.owned(run), measure, classes, keep=True)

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
        """The `k` nearest prototypes, (m, k), or those of each class, (m, C, k).

        `queries=None` searches each prototype against the others, leaving itself out by index.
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
        """The `k` furthest prototypes, furthest first. Otherwise as `nearest`."""
        return self._find(queries, k, FURTHEST, per_class, n_jobs, progress)

    def _find(
        self, queries: Any, k: int, sign: float, per_class: bool, n_jobs: Any, progress: Any
    ) -> Neighbors:
        asked = _as_queries(queries, self._prototypes.table)
        find = self._prototypes.find_per_class if per_class else self._prototypes.find
        n_jobs = self.n_jobs if n_jobs is None else n_jobs
        with Run(n_jobs, self.progress if progress is None else progress) as run:
            if asked is not None:
                asked.check(run)
            return Neighbors(*find(asked, k, sign, run))

    def __getstate__(self) -> dict[str, Any]:
        inner = self._prototypes
        state = {key: value for key, value in vars(self).items() if key != "_prototypes"}
        state["rows"], state["columns"] = inner.table.values, inner.table.columns
        state["labels"] = None if inner.labels is None else tuple(inner.labels)
        return _saving.stamped(state | {"measure": inner.metric.fields()})

    def __setstate__(self, saved: dict[str, Any]) -> None:
        state = _saving.opened(saved)
        table = Table(
            np.asarray(state.pop("rows")), "prototypes", state.pop("columns"), checked=True
        )
        labels, metric = state.pop("labels"), Metric(**state.pop("measure"))
        self._prototypes = Prototypes(table, metric, labels and Labels(*labels), keep=True)
        vars(self).update(state)
