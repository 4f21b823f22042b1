"""The means of each query's neighbours in each class, for each way that rows can be held."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.entries import Entries
from fastproto._data.rows import NATIVE_SIZES, Rows, as_rows, copy_row, read_as
from fastproto._data.sparse_table import StoredEntries
from fastproto._data.table import Table
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.compiling import ArrayField
from fastproto._jit.ir import F64, Emitter, Pointer, Variable, emitted
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel
from fastproto._jit.target import DOUBLE_LANES
from fastproto._metrics.metric import Metric
from fastproto._metrics.on_entries import on_entries
from fastproto._sparse.sums import rows_or_zeros, scaled_rows

_CELLS_WORTH_THREADS = 2**16


class _SumWork(NamedTuple):
    origins: Rows
    rows: Rows
    neighbors: ArrayField
    weights: ArrayField
    ks: ArrayField
    origin_copies: ArrayField  # scratch (workers, width)


@emitted()
def _sum_list(
    e: Emitter, work: _SumWork, neighbors: Pointer, weights: Pointer, origin: Pointer, out: Pointer
) -> None:
    """A few columns at a time, so that the sums stay in registers."""
    for itemsize in e.cases(work.rows.itemsize, NATIVE_SIZES):
        for column, lanes in e.spans(work.rows.width, (8 * DOUBLE_LANES, DOUBLE_LANES, 1)):
            total = Variable(e.constant(0.0, F64, lanes))
            taken = Variable(e.constant(0))
            for at in e.loop(0, work.ks.shape[0]):
                for member in e.loop(taken.value, work.ks.load(at)):
                    row = work.rows.raw.row(neighbors.load(member))
                    difference = read_as(itemsize, row, column, lanes) - origin.load(column, lanes)
                    total.value = total.value.plus_product(difference, weights.load(member))
                taken.value = work.ks.load(at)
                out.row(at).store(column, total.value)


@Kernel
def _sum_neighbors(query: int, worker: int, work: _SumWork, out: Array) -> None:
    origin = work.origin_copies[worker]
    copy_row(work.origins, query, origin)
    for at in range(out.shape[1]):
        _sum_list(work, work.neighbors[query, at], work.weights[query, at], origin, out[query, at])


def neighbor_sums(
    table: Table, neighbors: Array, weights: Array, origins: Array, ks: Array, run: Run
) -> Array:
    """(m, c, len(ks), d): for each ascending k, the sum of the first k `weight * (row - origin)`.

    Each query has c lists of `neighbors`. Those are indices into the table, and may be anything
    where their weight is zero.
    """
    weights = np.ascontiguousarray(weights)
    rows = table.values
    neighbors = np.ascontiguousarray(np.where(weights != 0, neighbors, 0))
    if not table.is_native:
        rows = table.block(neighbors.ravel(), run)
        neighbors = np.arange(neighbors.size, dtype=np.int64).reshape(neighbors.shape)
    out = np.empty((*neighbors.shape[:2], len(ks), table.width))
    workers = run.workers if neighbors.size * table.width > _CELLS_WORTH_THREADS else 1
    copies = scratch(workers, table.width)
    work = _SumWork(as_rows(origins), as_rows(rows), neighbors, weights, ks, copies)
    _sum_neighbors(len(out), workers, work, out)
    return out


class Members(NamedTuple):
    """For m queries, c lists each of training rows. A row of no weight may have any index."""

    indices: Array  # (m, c, k)
    weights: Array  # (m, c, k)
    ks: Array  # ascending: a mean is taken of each list's first so many
    totals: Array  # (m, c, len(ks)): their weights, or 1 where there is none


class LocalMeans:
    def __init__(self, table: Table, metric: Metric) -> None:
        self._table = table
        self._metric = metric

    def _bytes_per_list(self, k: int, n_sums: int) -> int:
        return 8 * self._table.width * (n_sums + (0 if self._table.is_native else k))

    def blocks(self, shape: tuple[int, ...], n_sums: int) -> Iterator[tuple[slice, slice]]:
        """(queries, classes) that cover lists of this shape, in blocks whose sums stay in cache.

        A block has as many queries as it can, and so few classes, whose rows stay in cache too.
        """
        n_queries, n_classes, k = shape
        n_lists = TUNING.stream_bytes // self._bytes_per_list(k, n_sums) + 1
        step = max(1, n_lists // n_queries)
        corners = itertools.product(range(0, n_classes, step), range(0, n_queries, n_lists))
        return ((slice(top, top + n_lists), slice(first, first + step)) for first, top in corners)

    def means(self, members: Members, run: Run) -> Array:
        """The (m, c, len(ks), d) means."""
        (indices, weights, ks, totals) = members
        table = self._table
        origins = np.zeros((len(indices), table.width), np.uint8)
        return neighbor_sums(table, indices, weights, origins, ks, run) / totals[..., None]

    def distances(self, queries: Table, span: slice, members: Members, run: Run) -> Array:
        """The distances from these queries to their means, as (m, c * len(ks))."""
        (indices, weights, ks, totals) = members
        block = queries.block(span, run)
        origins = self._metric.origins_for_sums(block)
        counts = totals.reshape(len(block), -1)
        sums = neighbor_sums(self._table, indices, weights, origins, ks, run)
        return self._metric.to_means(block, sums.reshape(*counts.shape, -1), counts, run.workers)


class _OfValuesPresent(LocalMeans):
    """Each feature's mean leaves out the missing values, and is NaN if all are."""

    def _bytes_per_list(self, k: int, n_sums: int) -> int:
        return 8 * self._table.width * (n_sums + k)

    def means(self, members: Members, run: Run) -> Array:
        indices, weights, ks, _ = members
        rows = self._table.block(np.where(weights > 0, indices, 0).ravel(), run)
        rows = rows.reshape(*indices.shape, -1)
        counted = weights[..., None] * ~np.isnan(rows)
        sums = (np.nan_to_num(rows) * counted).cumsum(axis=2)[:, :, ks - 1]
        totals = counted.cumsum(axis=2)[:, :, ks - 1]
        return sums / np.where(totals > 0, totals, np.nan)

    def distances(self, queries: Table, span: slice, members: Members, run: Run) -> Array:
        means = self.means(members, run).reshape(-1, queries.width)
        return self._metric.paired(queries.block(span, run), means, run.workers)


class _OfEntries(LocalMeans):
    def _bytes_per_list(self, k: int, n_sums: int) -> int:
        return (k + 1) * StoredEntries(self._table).row_bytes // 3

    def _running_sums(self, members: Members) -> Iterator[Any]:
        """For each k, a sparse row for each list."""
        indices, weights = (each.reshape(-1, each.shape[2]) for each in members[:2])
        total = None
        n_taken = 0
        for k in members.ks:
            for at in range(n_taken, k):
                rows = rows_or_zeros(
                    self._table.values, np.where(weights[:, at], indices[:, at], -1)
                )
                rows = scaled_rows(rows, weights[:, at])
                total = rows if total is None else total + rows
            n_taken = k
            yield total

    def means(self, members: Members, run: Run) -> Array:
        self._table.require_dense_rows()
        sums = np.stack([each.toarray() for each in self._running_sums(members)], axis=1)
        return sums.reshape(*members.totals.shape, -1) / members.totals[..., None]

    def distances(self, queries: Table, span: slice, members: Members, run: Run) -> Array:
        (n_queries, n_classes, n_sums) = members.totals.shape
        asked = queries.entries(span, run)
        out = np.empty((n_queries * n_classes, n_sums))
        repeated = asked.to_scipy()[np.repeat(np.arange(n_queries), n_classes)]
        for at, sums in enumerate(self._running_sums(members)):
            counts = members.totals[..., at].ravel()
            degree = self._metric.degree
            # Scaling the query, where that serves, keeps ties between whole numbers exact.
            if degree is None:
                sides = repeated, scaled_rows(sums, counts, np.divide)
            else:
                sides = scaled_rows(repeated, counts), sums
            found = self._metric.paired(Entries.of(sides[0]), Entries.of(sides[1]), run.workers)
            out[:, at] = found[:, 0] / counts ** (degree or 0)
        return out.reshape(n_queries, -1)


def local_means(table: Table, metric: Metric) -> LocalMeans:
    if table.is_mostly_zeros and metric.sparse_kind is not None:
        return _OfEntries(table, on_entries(metric, table))
    return (_OfValuesPresent if metric.has_gapped_means else LocalMeans)(table, metric)
