"""Streaming every class under weights of its own, all in one launch.

Planning a search for each class takes longer than searching a few prototypes does. Here a task
takes some queries through the classes in turn, and makes the stream's job for each, as the shortcut
does.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import Rows, as_rows
from fastproto._dense.norms import PLAIN, SQUARES, Norm
from fastproto._jit import tuning
from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run, ceil_div, round_up
from fastproto._jit.target import PANEL
from fastproto._jit.tuning import TUNING
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import NEAREST, Batch
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.engine import Problem
from fastproto._search.engines.stream import estimates
from fastproto._search.engines.stream.engine import STREAM
from fastproto._search.engines.stream.layout import Layout
from fastproto._search.engines.stream.variants import QueryPerLane, stream
from fastproto._search.filters import ExcludedIds
from fastproto._search.job import KernelJob
from fastproto._search.overrides import RECORDERS

# Each query has a nearest prototype in its own class, and one in any other.
OWN, OTHER = 0, 1
_MOST_TASK_QUERIES = 10 * PANEL


class Sides(NamedTuple):
    """(2, m), for OWN and OTHER. Where there is no prototype, they hold inf and VACANT."""

    distances: Any
    indices: Any

    @classmethod
    def vacant(cls, n_queries: int) -> "Sides":
        return cls(np.full((2, n_queries), np.inf), np.full((2, n_queries), VACANT, np.int64))


class SortedClasses(NamedTuple):
    rows: Rows  # by class, and then by index
    indices: Any  # of each of those
    starts: Any  # where each class starts, and where the last ends


class _NearestOnEachSide(NamedTuple):
    """A collector's record, for one task's queries against one class."""

    found: Sides
    query_classes: Any
    first_query: Any
    class_number: Any

    @inline
    def cutoff(self, part: int, query: int) -> float:
        side = OWN if self.query_classes[self.first_query + query] == self.class_number else OTHER
        return self.found.distances[side, self.first_query + query]

    @inline
    def keep(self, part: int, query: int, batch: Batch, count: int) -> None:
        """Pairs come by class and then by index, which is how ties go."""
        (distances, indices), query = self.found, self.first_query + query
        side = OWN if self.query_classes[query] == self.class_number else OTHER
        for at in range(count):
            if batch.scores[at] < distances[side, query]:
                distances[side, query], indices[side, query] = batch.scores[at], batch.ids[at]


class _ClassWork(NamedTuple):
    queries: Rows
    query_classes: Any
    hidden: Any  # as in `ExcludedIds`
    classes: SortedClasses
    weights: Any  # (C, d)
    is_weighted: Any  # whether any differs from 1
    bounds: Any  # where each task's queries start, and where the last one's end
    own_only: Any  # Whether a task meets only the class that its queries all have.


@Kernel
def _stream_classes(
    task: int, worker: int, work: _ClassWork, layout: Layout, scratch: Array, found: Sides
) -> None:
    first, stop, queries = work.bounds[task], work.bounds[task + 1], work.queries
    (rows, indices, starts), own = work.classes, work.query_classes[first]
    for number in range(own if work.own_only else 0, own + 1 if work.own_only else len(starts) - 1):
        top, bottom = starts[number], starts[number + 1]
        job = KernelJob(
            Norm(SQUARES, 2.0, PLAIN, work.weights[number], work.is_weighted),
            _NearestOnEachSide(found, work.query_classes, first, number),
            ExcludedIds(work.hidden[first:stop]),
            Rows(queries.raw[first:stop], queries.itemsize, queries.width),
            Rows(rows.raw[top:bottom], rows.itemsize, rows.width),
            indices[top:bottom],
            NEAREST,
            1,
            indices[:0],
        )
        stream(0, worker, job, layout, QueryPerLane(0), scratch)


@tuning.cached
def _layout_for(largest_class: int, width: int, n_hidden: int) -> tuple[Layout, float]:
    """One task's, and the time for one pair."""
    rank, n_rows = 1 + n_hidden, max(largest_class, PANEL)
    problem = Problem(Minkowski(width), n_rows, _MOST_TASK_QUERIES, 1, NEAREST, 1, TUNING.plan_for)
    expected = estimates.across(problem, rank)
    return expected.layout(problem, rank)[0], expected.query_seconds / n_rows


def stream_classes(
    queries: Array,
    query_classes: Array,
    hidden: Array,
    classes: SortedClasses,
    weights: Array,
    run: Run,
    own_only: bool,
) -> Sides:
    """With `own_only` the queries must be sorted by class, and OTHER stays vacant."""
    (count, width), sizes = queries.shape, np.diff(classes.starts)
    layout, pair_seconds = _layout_for(int(sizes.max()), width, min(1, len(hidden)))
    query_seconds = pair_seconds * (sizes.max() if own_only else np.maximum(sizes, PANEL).sum())
    workers = min(run.workers, math.ceil(count * query_seconds / TUNING.task_seconds))
    by_time = int(STREAM.step_share * TUNING.step_seconds / query_seconds) + 1
    step = min(_MOST_TASK_QUERIES, round_up(min(by_time, ceil_div(count, workers)), PANEL))
    bounds = np.append(np.arange(0, count, step), count)
    if own_only:
        bounds = np.union1d(bounds, np.flatnonzero(np.diff(query_classes)) + 1)
    found, scratch = Sides.vacant(count), np.empty(workers * layout.scratch_words, np.int32)
    given = as_rows(queries), query_classes, hidden, classes, weights, bool((weights != 1).any())
    for span in run.spans(len(bounds) - 1, workers * ceil_div(by_time, step)):
        work = _ClassWork(*given, bounds[span.start : span.stop + 1], own_only)
        _stream_classes(span.stop - span.start, workers, work, layout, scratch, found)
    for note_plan in RECORDERS.get():
        note_plan(STREAM.name, len(classes.indices), count, width, 1, False, 0)
    return found
