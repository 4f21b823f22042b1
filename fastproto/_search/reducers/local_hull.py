"""The reducer in which each class offers a point of the affine hull of its k nearest members."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from fastproto._data.table import Table
from fastproto._dense import hull
from fastproto._dense.votes import least_column
from fastproto._jit import COSTS, TUNING, Array, Run, cached_property
from fastproto._jit.compiling import Record, inline
from fastproto._jit.memory import scratch
from fastproto._jit.parallel import Kernel
from fastproto._metrics.metric import Metric
from fastproto._metrics.minkowski import Minkowski, NormMetric
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.reducers.class_prototypes import ClassPrototypeReducer, LocalMean
from fastproto._search.reducers.hull_members import MemberBlock, load_members, member_blocks
from fastproto._search.reducers.local_means import Members, local_means
from fastproto._search.reducers.reducer import ByDistances, NeighborLists, TrainingData

_BOUND_MARGIN = 1 - 1e-6  # It covers the rounding of a lower bound, and of the distance it bounds.
_PASSES_PER_MEMBER = 20  # Loading and centring a cell takes about as long as so many tile terms.


class _HullWork(NamedTuple):
    members: Record  # has `load_members`
    places: Array  # (m, C, k)
    weights: Array  # (m, C, k), with any zeros last
    penalty: float
    wants_all: bool  # Otherwise a class that cannot be the closest is given an infinite distance.
    first_query: int  # The query of task 0.
    spaces: hull.Workspace
    spreads: Array  # scratch (workers, C): the members' root mean squared distance from their mean
    spreads_along: Array  # scratch (workers, C): each class's `spread_along_gap`
    distances: Array  # (m, C)
    coefficients: Array  # (m, C, k), or empty if they are not wanted


@inline
def _count_members(weights: Array) -> int:
    count = 0
    while count < len(weights) and weights[count] > 0:
        count += 1
    return count


@inline
def _centred(
    work: _HullWork, space: hull.Workspace, worker: int, query: int, number: int
) -> hull.Centred:
    weights = work.weights[query, number]
    count = _count_members(weights)
    places = work.places[query, number]
    width = load_members(work.members, worker, query, places[:count], space.rows)
    return hull.centre_members(space, weights[:count], width)


@inline
def _root_mean_square(values: Array, n_values: int, n_counted: int) -> float:
    largest = total = 0.0
    for at in range(n_values):
        largest = max(largest, values[at])
    for at in range(n_values if largest else 0):
        share = values[at] / largest
        total += share * share
    return largest * math.sqrt(total / max(1, n_counted))


@Kernel
def _measure_hulls(task: int, worker: int, work: _HullWork) -> None:
    query = work.first_query + task
    space = hull.workspace_of(work.spaces, worker)
    distances = work.distances[query]
    spreads, spreads_along = work.spreads[worker], work.spreads_along[worker]
    n_classes = len(distances)

    # The ridge depends on every class's spread, so all are measured before any is solved.
    n_present = likeliest = 0
    for number in range(n_classes):
        distances[number] = math.inf
        spreads[number] = 0.0
        if work.weights[query, number, 0] > 0:
            centred = _centred(work, space, worker, query, number)
            distances[number] = hull.true_length(centred, centred.squared_gap)  # to the mean
            spreads[number] = hull.true_length(centred, centred.trace / centred.total)
            spreads_along[number] = 0.0 if work.wants_all else hull.spread_along_gap(space, centred)
            n_present += 1
            likeliest = number if distances[number] < distances[likeliest] else likeliest
    root_of_ridge = math.sqrt(work.penalty) * _root_mean_square(spreads, n_classes, n_present)

    best = math.inf
    for turn in range(n_classes):
        number = (likeliest + turn) % n_classes
        if work.weights[query, number, 0] <= 0:
            continue
        ratio = spreads_along[number] / root_of_ridge
        lower_bound = _BOUND_MARGIN * distances[number] / math.sqrt(1.0 + ratio * ratio)
        if lower_bound > best and not work.wants_all:
            distances[number] = math.inf
            continue
        centred = _centred(work, space, worker, query, number)
        distances[number] = hull.hull_distance(space, centred, root_of_ridge)
        best = min(best, distances[number])
        for member in range(centred.n_members if len(work.coefficients) else 0):
            work.coefficients[query, number, member] = space.coefficients[member]


def _solve(
    block: MemberBlock,
    weights: Array,
    penalty: float,
    run: Run,
    wants_all: bool,
    wants_points: bool,
) -> tuple[Array, Array]:
    """(m, C) distances and, if the points are wanted, the (m, C, k) coefficients."""
    n_queries, n_classes, k = weights.shape
    terms = n_classes * k * (_PASSES_PER_MEMBER + min(k, block.width)) * max(block.width, k)
    seconds = terms * COSTS.float64_term
    workers = run.workers if n_queries * seconds > 2 * TUNING.task_seconds else 1
    work = _HullWork(
        members=block.record,
        places=np.ascontiguousarray(block.places),
        weights=np.ascontiguousarray(weights),
        penalty=penalty,
        wants_all=wants_all,
        first_query=0,
        spaces=hull.workspaces(workers, k, max(1, block.width)),
        spreads=scratch(workers, n_classes),
        spreads_along=scratch(workers, n_classes),
        distances=np.empty((n_queries, n_classes)),
        coefficients=np.zeros(weights.shape if wants_points else (0, 0, 0)),
    )
    for span in run.spans(n_queries, workers * (int(TUNING.step_seconds / seconds) + 1)):
        _measure_hulls(span.stop - span.start, workers, work._replace(first_query=span.start))
    return work.distances, work.coefficients


def _joined(found: Iterable[NeighborLists], n_queries: int, n_classes: int) -> Array:
    """Every class's indices in one (m, C, k) array, with VACANT where a list is short."""
    parts = [(lists.class_numbers, lists.indices) for lists in found]
    length = max(indices.shape[2] for _, indices in parts)
    joined = np.full((n_queries, n_classes, length), VACANT, np.int64)
    for numbers, indices in parts:
        joined[:, numbers, : indices.shape[2]] = indices
    return joined


class _HullDecision(ByDistances):
    """Predictions skip the classes that cannot win, so they are computed apart from the scores."""

    def __init__(self, measure: Callable[[bool], Array], workers: int) -> None:
        self._measure = measure
        self._workers = workers

    @cached_property
    def predictions(self) -> Array:
        return least_column(self._measure(False), self._workers)

    @cached_property
    def scores(self) -> Array:
        return self._measure(True)


class LocalHull(ClassPrototypeReducer):
    """docs/maths.md has the rule. The training rows' `weights` count as they do in `LocalMean`."""

    def __init__(self, k: int, penalty: float, weights: Array | None = None) -> None:
        self._k = k
        self._penalty = penalty
        self._mean = LocalMean(k, weights)
        self.request = self._mean.request._replace(holds_all_classes=True)

    def with_weights(self, weights: Array | None) -> Self:
        return type(self)(self._k, self._penalty, weights)

    def check_metric(self, metric: Metric) -> None:
        if not (isinstance(metric, NormMetric) and metric.p == 2):
            raise ValueError(
                "LocalHullClassifier needs a metric that is Euclidean once the rows are mapped: "
                "'euclidean', 'sqeuclidean', 'seuclidean', 'weighted', 'mahalanobis', 'cosine', "
                "'correlation', or 'minkowski' with p=2. For any other, use "
                "MEDClassifier('k_nearest')."
            )

    def _blocks(
        self, indices: Array, queries: Table, training: TrainingData, run: Run
    ) -> Iterator[tuple[MemberBlock, Array]]:
        """Blocks of the queries, each with its members' weights."""
        assert training.table is not None and isinstance(training.metric, NormMetric)
        if not indices.size:
            return
        indices = indices[..., : self.request.k]
        weights = self._mean.member_weights(indices, training)
        indices = np.where(weights > 0, indices, 0)
        for block in member_blocks(training.table, training.metric, queries, indices, run):
            yield block, weights[block.span]

    def _distances(
        self, indices: Array, queries: Table, training: TrainingData, run: Run, wants_all: bool
    ) -> Array:
        out = np.empty(indices.shape[:2])
        for block, weights in self._blocks(indices, queries, training, run):
            out[block.span], _ = _solve(block, weights, self._penalty, run, wants_all, False)
        return out

    @classmethod
    def reduce_each(
        cls,
        reducers: Sequence[Self],
        found: Iterable[NeighborLists],
        queries: Table,
        training: TrainingData,
        run: Run,
    ) -> Iterator[ByDistances]:
        indices = _joined(found, len(queries), training.n_classes)
        given = indices, queries, training, run.without_progress()
        for reducer in reducers:
            yield _HullDecision(functools.partial(reducer._distances, *given), run.workers)

    def prototypes(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Array:
        """Each is a combination of its members. Under cosine those are the unit rows."""
        assert training.table is not None
        indices = _joined(found, len(queries), training.n_classes)
        out = np.empty((*indices.shape[:2], queries.width))
        run = run.without_progress()
        for block, weights in self._blocks(indices, queries, training, run):
            _, coefficients = _solve(block, weights, self._penalty, run, True, True)
            steps = coefficients * np.sqrt(weights)
            totals = weights.sum(axis=2, keepdims=True)
            shares = weights * (1 - steps.sum(axis=2, keepdims=True)) + steps * totals
            rows, places = training.table, indices[block.span, :, : self.request.k]
            if not isinstance(training.metric, Minkowski):  # Its map is not linear.
                rows, places = block.as_table(queries.width), block.places
            lengths = np.array([places.shape[2]], np.int64)
            divisors = np.where(totals, totals, np.nan)
            means = local_means(rows, Minkowski(rows.width))
            for some in means.blocks(places.shape, 1):
                members = Members(places[some], shares[some], lengths, divisors[some])
                out[block.span][some] = means.means(members, run)[:, :, 0]
        return out
