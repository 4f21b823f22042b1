"""An engine, a collector, a filter and a reducer from outside work with all the other parts."""

import math
from typing import Any, NamedTuple

import numpy as np
import pytest
from support import NORM_ENGINES, assert_same, directly, metric_options, only_engine

import fastproto as fp
from fastproto._data.table import Table
from fastproto._dense.distances import distance
from fastproto._dense.norms import PLAIN
from fastproto._estimators.neighbors.predictor import NeighborPredictor
from fastproto._estimators.neighbors.source import DatasetSource
from fastproto._jit import tuning
from fastproto._jit.compiling import inline
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run
from fastproto._metrics.metric import ExactNorm
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import NEAREST, Batch, Collector, cutoff, keep
from fastproto._search.collectors.top_k import TopK
from fastproto._search.collectors.within import Within
from fastproto._search.dataset import Dataset
from fastproto._search.engine import BuiltEngine, Engine, SearchPlan
from fastproto._search.engines import ENGINES_BY_NAME
from fastproto._search.filters import NO_FILTER, RowFilter, allows
from fastproto._search.reducers.reducer import Decision, Reducer, Request, TrainingData


@Kernel
def _search_by_first_column(query, worker, job, order, row_cells, query_cells, batch):
    for position in range(len(order)):
        worst = cutoff(job.collector, 0, query)
        is_too_far = job.sign > 0 and abs(row_cells[position] - query_cells[query]) > 1.001 * worst
        if not is_too_far and allows(job.row_filter, query, job.ids[position]):
            found = distance(job.metric, job.queries, query, job.prototypes, order[position])
            batch.scores[0], batch.ids[0] = job.sign * found, job.ids[position]
            if batch.scores[0] <= worst:
                keep(job.collector, 0, query, batch, 1)


class SortedByFirstColumn(BuiltEngine):
    def __init__(self, rows):
        self.order = np.argsort(rows[:, 0])
        self.cells = rows[self.order, 0].astype(np.float64)

    def search(self, job, plan, run):
        batch = Batch(np.empty(1), np.empty(2, np.int64))
        work = self.order, self.cells, job.queries[:, 0].astype(np.float64), batch
        return job.run(lambda it: _search_by_first_column(len(job.queries), 1, it, *work))


class FirstColumn(Engine):
    """Discards a pair whose first features are further apart than the cutoff."""

    name = "first column"

    def __init__(self):
        self.query_seconds = 1.0

    def applies(self, metric, sign):
        screen = metric.screen
        is_norm = isinstance(screen, ExactNorm)
        return is_norm and screen.norm.report == PLAIN and not screen.norm.weighted

    def estimate(self, problem, context):
        return [SearchPlan(self, self.query_seconds, build_seconds=1e-9)]

    def bytes_per_row(self, plan, metric):
        return 16

    def build(self, plan, metric, rows, workers):
        return SortedByFirstColumn(rows) if np.ptp(rows[:, 0]) else None


@pytest.fixture
def outside_engine(monkeypatch):
    monkeypatch.setitem(ENGINES_BY_NAME, FirstColumn.name, engine := FirstColumn())
    return engine


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "p=3", "mahalanobis"])
@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
def test_an_outside_engine_can_be_forced(rng, outside_engine, small_blocks, search, metric):
    rows, options = rng.integers(0, 9, (900, 3)), metric_options(metric, 3)
    for queries in (None, rows[:50] + 0.5):
        with only_engine("first column"):
            found = search(queries, rows, 4, **options)
        assert_same(found, directly(search, queries, rows, 4, **options))


def test_the_planner_goes_by_an_outside_engines_own_word(rng, outside_engine):
    def engine_for(rows, **options):
        with fp.record_plans() as plans, tuning.override(fused_seconds=0):
            fp.nearest(rows[:100], rows, **options)
        return plans[0].engine

    rows = rng.normal(size=(3000, 3))
    assert engine_for(rows) in fp.ENGINES
    outside_engine.query_seconds = 1e-12
    assert engine_for(rows) == "first column"
    assert engine_for(rows, metric="cosine") in fp.ENGINES  # It does not apply.
    assert engine_for(rows * [0, 1, 1]) in fp.ENGINES  # It declines to build.


class RadiusCounts(NamedTuple):
    radius: Any
    counts: Any

    @inline
    def cutoff(self, part, query):
        return self.radius

    @inline
    def keep(self, part, query, batch, count):
        self.counts[part, query] += count


class CountWithin(Collector):
    sign, k, is_ranked = NEAREST, 5, False

    def __init__(self, n_queries, radius):
        self.counts, self._radius = np.zeros(n_queries, np.int64), radius

    def begin(self, queries, parts, may_give_up):
        return RadiusCounts(self._radius, np.zeros((parts, len(self.counts[queries])), np.int64))

    def commit(self, queries, record, given_up):
        record.counts[:, given_up] = 0
        self.counts[queries] += record.counts.sum(axis=0)


class AllowedIds(NamedTuple):
    mask: Any

    @inline
    def allows(self, query, row_id):
        return self.mask[row_id]


class Mask(RowFilter):
    max_excluded = math.inf

    def __init__(self, mask):
        self._mask = mask

    def record(self, queries):
        return AllowedIds(self._mask)


def search_with(collector, row_filter, queries, rows):
    dataset = Dataset(Table(rows, "rows"), Minkowski(rows.shape[1]))
    dataset.search(Table(queries, "queries"), collector, row_filter, Run())
    return collector


@pytest.mark.parametrize("name", [*NORM_ENGINES, "first column"])
@pytest.mark.parametrize("n_queries", [1, 70, 1500])
def test_an_outside_collector_and_filter_serve_every_engine(rng, outside_engine, name, n_queries):
    rows, mask = rng.integers(0, 7, (1500, 4)).astype(float), rng.random(1500) < 0.3
    queries = rows[:n_queries]
    expected = (fp.pairwise_distances(queries, rows[mask]) <= 2).sum(axis=1)
    with only_engine(name), tuning.override(task_seconds=1e-9, symmetric=True):
        found = search_with(CountWithin(n_queries, 2.0), Mask(mask), queries, rows)
    np.testing.assert_array_equal(found.counts, expected)


def test_seeding_does_not_count_hidden_rows(rng):
    rows, mask = rng.normal(size=(3000, 4)), rng.random(3000) < 0.05
    with only_engine("float32"):
        found = search_with(TopK(60, 3, NEAREST), Mask(mask), rows[:60], rows)
    expected = fp.nearest(rows[:60], rows[mask], 3)
    assert_same(
        found.results(Minkowski(4)), (expected.distances, np.flatnonzero(mask)[expected.indices])
    )


class KernelSum(Reducer):
    """A sum whose last bits depend on the order of its terms."""

    request = Request(25)

    def reduce(self, found, queries, training, run):
        (lists,) = found
        terms = np.exp(-lists.distances) * training.targets[lists.indices]
        return Decision(terms.cumsum(axis=1)[:, -1])


@pytest.mark.parametrize("name", [*NORM_ENGINES, "first column"])
def test_an_outside_reducer_has_the_same_bits_on_every_engine(rng, outside_engine, name):
    rows, targets = rng.integers(0, 5, (1200, 4)) / 4, rng.lognormal(0, 5, 1200)
    source = DatasetSource(Table(rows, "X"), Minkowski(4))
    training = TrainingData(np.zeros(1200, np.int64), 1, None, targets=targets)
    with only_engine(name), tuning.override(task_seconds=1e-9):
        found = NeighborPredictor(source, training, KernelSum()).predict(None, Run())
    distances = fp.pairwise_distances(rows) + np.diag(np.full(1200, np.inf))
    order = distances.argsort(kind="stable")[:, :25]
    terms = np.exp(-np.take_along_axis(distances, order, 1)) * targets[order]
    np.testing.assert_array_equal(found, terms.cumsum(axis=1)[:, -1])


def test_collectors_that_searched_different_rows_merge(rng):
    rows, queries = rng.integers(0, 5, (600, 3)) / 2, rng.integers(0, 5, (40, 3)) / 2
    metric, run = Minkowski(3), Run()

    def merged(make):
        first, second = make(), make()
        for collector, members in (first, np.arange(0, 600, 2)), (second, np.arange(1, 600, 2)):
            dataset = Dataset(Table(rows, "rows"), metric, members)
            dataset.search(Table(queries, "queries"), collector, NO_FILTER, run)
            collector.compact(run)
        return second.merge(first)

    best = merged(lambda: TopK(40, 9, NEAREST))
    assert_same(best.results(metric), fp.nearest(queries, rows, 9))
    assert_same(merged(lambda: Within(40, 0.8, metric)).matches(run), fp.within(queries, rows, 0.8))
