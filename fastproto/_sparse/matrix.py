"""The distances from sparse queries to every one of some sparse prototypes."""

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.entries import Entries, EntryRows
from fastproto._dense.distances import store_columns
from fastproto._jit.compiling import as_int64
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel, task_rows
from fastproto._jit.run import ceil_div
from fastproto._jit.tuning import rows_per_task
from fastproto._sparse.lists import Lists, invert, posted_value, slot_of
from fastproto._sparse.overlap import distance_with, term


class _MatrixWork(NamedTuple):
    kind: Any
    queries: EntryRows
    prototypes: EntryRows
    lists: Lists


@Kernel
def _fill_rows(task: int, worker: int, work: _MatrixWork, step: int, out: Array) -> None:
    kind, queries, prototypes, (table, starts, postings) = work
    for query in task_rows(task, step, len(out)):
        overlaps = out[query]
        for row in range(len(overlaps)):
            overlaps[row] = 0.0
        for entry in range(queries.raw[query, 0], queries.raw[query, 1]):
            slot, x = slot_of(table, as_int64(queries.columns[entry])), queries.values[entry]
            for at in range(starts[slot], starts[slot + 1]):
                position = np.uint64(postings[np.uint64(at), 0])
                overlaps[position] += term(kind, x, posted_value(postings, at))
        for row in range(len(overlaps)):
            overlaps[row] = distance_with(kind, queries, query, prototypes, row, overlaps[row])


class OverlapMatrix:
    """A `DistanceMatrix` for prepared entries. It has the bits that a search reports."""

    def __init__(self, kind: int, prototypes: Entries) -> None:
        self._kind, self._prototypes, self._lists = kind, prototypes.record, invert(prototypes, 1)
        # A query that is like the prototypes shares this many columns with each.
        shared = float(np.square(np.diff(self._lists.starts) / len(prototypes)).sum())
        self.seconds_per_distance = COSTS.distance / 2 + shared * COSTS.posting

    def fill(self, queries: Any, out: Array, workers: int, first_column: int = 0) -> bool:
        shape = len(queries), len(self._prototypes.raw)
        is_in_place = out.shape == shape and out.dtype == np.float64
        distances = out if is_in_place else np.empty(shape)
        step = rows_per_task(shape[0], shape[1] * self.seconds_per_distance, workers)
        work = _MatrixWork(self._kind, queries.record, self._prototypes, self._lists)
        _fill_rows(ceil_div(shape[0], step), workers, work, step, distances)
        return is_in_place or store_columns(distances, out, first_column)
