"""Neighbours by distances that are not ours: scikit-learn's, a Python function's, or given ones.

Every distance is listed, a chunk of queries at a time, and NumPy picks among them.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics import DistanceMetric, pairwise_distances_chunked
from sklearn.metrics.pairwise import PAIRWISE_BOOLEAN_FUNCTIONS
from sklearn.neighbors import sort_graph_by_row_values
from sklearn.utils import check_array

from fastproto._data.arrays import as_radii, rows_with_weight
from fastproto._data.table import Table
from fastproto._estimators.neighbors.source import NeighborSource, Queries
from fastproto._jit import TUNING, Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._jit.tuning import MB
from fastproto._search.collectors.within import MatchLists, refuse_matches
from fastproto._search.dataset import check_k
from fastproto._search.reducers.reducer import NeighborLists, Request

PRECOMPUTED = "precomputed"


def as_graph(graph: Any) -> Any:
    """A sparse array of distances as CSR, in which a stored zero is a neighbour."""
    if graph.format not in ("csr", "csc", "coo", "lil"):
        raise TypeError(
            f"X is sparse in {graph.format} format, which is not supported due to its handling of "
            "explicit zeros. Build the graph as CSR."
        )
    name = "precomputed distance matrix"
    graph = check_array(graph, accept_sparse="csr", ensure_non_negative=True, input_name=name)
    return sort_graph_by_row_values(graph, copy=True)  # It warns, as users of these classes expect.


def dense_rows(table: Table, metric: Any) -> Array:
    """Densify rows for one of scikit-learn's metrics, which take no sparse rows."""
    if not table.is_sparse:
        return table.values
    refuse_oversized(
        table.values.shape, 16, f"metric={metric!r} needs dense rows. Use one of ours."
    )
    return table.native_values()


class _Pairs(NamedTuple):
    """Some pairs for a chunk of queries, which are numbered from 0."""

    queries: Array
    indices: Array
    distances: Array

    def where(self, chosen: Array) -> "_Pairs":
        return _Pairs(*(each[chosen] for each in self))

    def in_lists(self, n_queries: int, *, by_index: bool) -> MatchLists:
        keys = (self.indices,) if by_index else (self.indices, self.distances)
        queries, indices, distances = self.where(np.lexsort((*keys, self.queries)))
        offsets = np.searchsorted(queries, np.arange(n_queries + 1))
        return MatchLists(distances.astype(np.float64), indices.astype(np.int64), offsets)


class ListedSource(NeighborSource):
    """`rows` are the training rows or, for precomputed distances, theirs to each other."""

    def __init__(
        self, rows: Any, metric: Any, params: Mapping[str, Any], weights: Array | None
    ) -> None:
        self._rows = rows
        self._metric = metric
        self._params = params
        self.n_rows = rows.shape[0]
        self._members = rows_with_weight(weights)
        self._is_absent = np.zeros(self.n_rows, bool) if weights is None else weights == 0
        self.n_live = self.n_rows - int(self._is_absent.sum())
        self.allows_nan = metric == "nan_euclidean" or callable(metric)
        self.takes_sparse = metric == PRECOMPUTED or callable(metric)

    def distances(self, queries: Any, n_jobs: int = 1) -> Any:
        """The distances from a block of queries to every training row."""
        metric = self._metric
        sides = (queries, self._rows)
        if metric == PRECOMPUTED:
            if not issparse(queries) and queries.min() < 0:
                raise ValueError("Negative values in data passed to X, which holds distances.")
            return queries
        if isinstance(metric, DistanceMetric):
            return metric.pairwise(*sides)
        if metric in PAIRWISE_BOOLEAN_FUNCTIONS:
            sides = (queries != 0, self._rows != 0)
        megabytes = 8 * queries.shape[0] * self.n_rows / MB + 1
        options = {"metric": metric, "n_jobs": n_jobs, "working_memory": megabytes, **self._params}
        if callable(metric):
            options["ensure_all_finite"] = "allow-nan"
        return next(pairwise_distances_chunked(*sides, **options))

    def chunk_rows(self, request: Request, queries: Queries, n_reducers: int = 1) -> int:
        asked = self._rows if queries is None else queries
        is_graph = self._metric == PRECOMPUTED and issparse(asked)
        listed = asked.nnz // asked.shape[0] + 1 if is_graph else self.n_rows
        return max(1, TUNING.chunk_bytes // (8 * listed))

    def _distances_from(self, queries: Queries, span: slice, run: Run) -> Any:
        if isinstance(queries, Table):
            queries.check(run)
            rows = dense_rows(queries.chunk(span), self._metric)
        else:
            rows = (self._rows if queries is None else queries)[span]
        # A Python function holds the interpreter's lock, so more threads would only slow it.
        return self.distances(rows, 1 if callable(self._metric) else run.workers)

    def distance_blocks(self, queries: Table, run: Run) -> Iterator[tuple[slice, slice, Array]]:
        for span in run.spans(len(queries), self.chunk_rows(Request(0), queries)):
            distances = self._distances_from(queries, span, run)
            yield span, slice(None), np.ascontiguousarray(distances, np.float64)

    def _pairs(self, distances: Any, limits: Array, own: Array | None) -> _Pairs:
        """The pairs within each query's limit. `own` has the index that each cannot see."""
        if issparse(distances):
            queries = np.repeat(np.arange(distances.shape[0]), np.diff(distances.indptr))
            pairs = _Pairs(queries, distances.indices, distances.data)
            pairs = pairs.where(pairs.distances <= limits[queries])
        else:
            queries, indices = np.nonzero(distances <= limits[:, None])
            pairs = _Pairs(queries, indices, distances[queries, indices])
        is_hidden = self._is_absent[pairs.indices]
        if own is not None:
            is_hidden |= pairs.indices == own[pairs.queries]
        return pairs.where(~is_hidden)

    @default_float_errors
    def find(
        self,
        request: Request,
        queries: Queries,
        span: slice | None,
        run: Run,
        groups: Array | None = None,
    ) -> tuple[Any, Iterable[NeighborLists]]:
        """Serve only a plain k-nearest request, and return None for the queries' table."""
        is_self = queries is None
        k = request.k
        span = span or slice(0, self.count(queries))
        distances = self._distances_from(queries, span, run)
        own = np.arange(span.start, span.stop)
        if issparse(distances):
            limits = np.full(len(own), np.inf)
            _require_neighbors(k + is_self, np.diff(distances.indptr))
        else:
            # A distance that is not defined, as some are between rows of zeros, comes last.
            distances = np.where(np.isnan(distances), np.inf, distances)
            if groups is not None:
                distances[groups[span, None] == groups] = np.inf
            present = distances if self._members is None else distances[:, self._members]
            limits = np.partition(present, k + is_self - 1)[:, k + is_self - 1]
        pairs = self._pairs(distances, limits, own if is_self else None)
        if groups is not None:
            pairs = pairs.where(groups[pairs.indices] != groups[own[pairs.queries]])
        found = pairs.in_lists(len(own), by_index=False)
        _require_neighbors(k, np.diff(found.offsets))
        places = found.offsets[:-1, None] + np.arange(k)
        return None, [NeighborLists(found.distances[places], found.ids[places])]

    def nearest(self, queries: Queries, k: Any, run: Run) -> tuple[Array, Array]:
        k = check_k(k, self.n_live, queries is None, "n_neighbors")
        shape = self.count(queries), k
        refuse_oversized(shape, 16, "Ask for fewer neighbours, or pass the rows in batches.")
        distances, indices = np.empty(shape), np.empty(shape, np.int64)
        for span, _, (found,) in self.find_in_chunks(Request(k), queries, run):
            distances[span], indices[span] = found.distances, found.indices
        return distances, indices

    def _pairs_in_chunks(
        self, queries: Queries, radii: Array, most_queries: int, run: Run
    ) -> Iterator[tuple[slice, _Pairs]]:
        for span in run.spans(len(radii), min(most_queries, self.chunk_rows(Request(0), queries))):
            distances = self._distances_from(queries, span, run)
            own = np.arange(span.start, span.stop) if queries is None else None
            yield span, self._pairs(distances, radii[span], own)

    def within_in_chunks(
        self, queries: Queries, radius: Any, most_queries: int, run: Run, by_index: bool = True
    ) -> Iterator[tuple[slice, MatchLists]]:
        radii = as_radii(radius, self.count(queries), may_be_negative=False)
        for span, pairs in self._pairs_in_chunks(queries, radii, most_queries, run):
            yield span, pairs.in_lists(span.stop - span.start, by_index=by_index)

    def count_within(self, queries: Queries, radius: Any, run: Run) -> Array:
        radii = as_radii(radius, self.count(queries), may_be_negative=False)
        counts = np.empty(len(radii), np.int64)
        for span, pairs in self._pairs_in_chunks(queries, radii, len(radii), run):
            counts[span] = np.bincount(pairs.queries, minlength=span.stop - span.start)
        return counts

    def within(self, queries: Queries, radius: Any, run: Run, *, by_index: bool) -> MatchLists:
        chunks = self.within_in_chunks(queries, radius, self.count(queries), run, by_index)
        pieces = []
        total = 0
        for _, found in chunks:
            pieces.append((found.distances, found.ids, total + found.offsets[1:]))
            refuse_matches(total := total + len(found.ids))
        distances, indices, ends = map(np.concatenate, zip(*pieces, strict=True))
        return MatchLists(distances, indices, np.append(0, ends))


def _require_neighbors(k: int, counts: Array) -> None:
    if counts.min() < k:
        raise ValueError(
            f"{k} neighbors per samples are required, but some samples have only {counts.min()} in "
            "the precomputed graph. Ask for fewer, or build the graph with more."
        )
