"""A metric that is defined outside the package works everywhere, with no edit to it."""

import dataclasses
import math
import pickle
from typing import Any, NamedTuple

import dask
import numpy as np
import pytest
from numba import types
from scipy.spatial.distance import cdist
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import NORM_ENGINES, assert_same, blobs, only_engine

import fastproto as fp
from fastproto._data.rows import cell
from fastproto._dense.distances import sums_over_padded_rows
from fastproto._dense.moments import DIAGONAL
from fastproto._jit.compiling import inline
from fastproto._jit.ir import emitted
from fastproto._metrics.catalogue import DEFINITIONS
from fastproto._metrics.metric import EmbeddedQueries, Metric, MetricDefinition, NormScreen
from fastproto._metrics.minkowski import Minkowski, NormMetric
from fastproto._metrics.termwise import Termwise
from fastproto.classifiers.med import PROTOTYPES


class CanberraTerms(NamedTuple):
    factor: Any

    @inline
    def distance(self, queries, i, prototypes, j):
        total = 0.0
        for column in range(queries.width):
            x, z = cell(queries, i, column), cell(prototypes, j, column)
            total += abs(x - z) / (abs(x) + abs(z)) if x != z else 0.0
        return self.factor * total


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledCanberra(Metric):
    """Has a distance of its own, so no screen is valid for it."""

    factor: float = 1.0

    @property
    def exact(self):
        return CanberraTerms(self.factor)


@dataclasses.dataclass(frozen=True, eq=False)
class RootEuclidean(NormMetric):
    """A norm between changed rows, so every screen is valid for it."""

    def prepare(self, block, workers, *, queries):
        return np.sqrt(np.abs(block), dtype=np.float64)


class PeriodicGaps(NamedTuple):
    side: float

    @inline
    def distance(self, queries, i, prototypes, j):
        total = 0.0
        for column in range(queries.width):
            gap = abs(cell(queries, i, column) - cell(prototypes, j, column))
            total += min(gap, self.side - gap) ** 2
        return math.sqrt(total)

    @inline
    def length_of(self, query, reported):
        return reported


@dataclasses.dataclass(frozen=True, eq=False)
class PeriodicBox(Metric):
    """Each axis wraps round. Its screen sees chords, which are shorter than the arcs."""

    side: float = 1.0

    @property
    def exact(self):
        return PeriodicGaps(self.side)

    @property
    def screen(self):
        def on_circles(rows):
            angles = 2 * np.pi / self.side * rows
            return np.hstack([np.cos(angles), np.sin(angles)]) * self.side / (2 * np.pi)

        def embed_queries(queries, workers):
            return EmbeddedQueries(on_circles(queries), margin=1e-12 * self.side)

        def embed(prototypes, workers):
            return on_circles(prototypes), embed_queries

        return NormScreen(Minkowski(2 * self.width).norm, embed, is_lower_bound=True)


@emitted(types.float64)
def _range_distance(e, record, queries, i, prototypes, j):
    return sums_over_padded_rows(e, queries, i, prototypes, j, 1, record.terms)[0]


class GapsOverRanges(NamedTuple):
    factors: Any
    total_factor: float

    def terms(self, x, z, column):
        return [abs(x - z) * column(self.factors)]

    @inline
    def distance(self, queries, i, prototypes, j):
        return _range_distance(self, queries, i, prototypes, j)

    @inline
    def float32_threshold(self, largest, sign, worst):
        return 0.0, worst + 1e-5 * (abs(worst) + largest * self.total_factor)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RangeManhattan(Termwise):
    """The Manhattan distance in units of each column's range, which is a parameter for each."""

    factors: Any

    @property
    def exact(self):
        padded = np.pad(self.factors, (0, self.prepared_width - self.width))
        return GapsOverRanges(padded, float(padded.sum()))


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    def canberra(summary, factor=1.0):
        return ScaledCanberra(summary.width, float(factor))

    def root(summary):
        return RootEuclidean(summary.width)

    def periodic(summary, side):
        return PeriodicBox(summary.width, float(side))

    def by_range(summary):
        ranges = summary.moments.highs[0] - summary.moments.lows[0]
        return RangeManhattan(summary.width, factors=1 / ranges)

    for definition in (
        MetricDefinition("mine", canberra, ("factor",)),
        MetricDefinition("root", root),
        MetricDefinition("periodic", periodic, ("side",)),
        MetricDefinition("by range", by_range, moment_detail=lambda params: DIAGONAL),
    ):
        monkeypatch.setitem(DEFINITIONS, definition.name, definition)


def test_distances_and_searches(rng, small_blocks):
    queries, rows = rng.normal(size=(30, 5)), rng.normal(size=(400, 5))
    expected, options = 2 * cdist(queries, rows, "canberra"), {"metric": "mine", "factor": 2}
    np.testing.assert_allclose(fp.pairwise_distances(queries, rows, **options), expected)
    with fp.use_engine("tree"), fp.record_plans() as plans:
        found = fp.nearest(queries, rows, 3, **options)
    assert {plan.engine for plan in plans} == {"direct"}
    np.testing.assert_array_equal(found.indices, expected.argsort()[:, :3])
    index = pickle.loads(pickle.dumps(fp.PrototypeIndex(rows, **options)))
    assert_same(index.nearest(queries, 3), found)
    assert_same(dask.compute(*fp.distributed.nearest(queries, rows, 3, **options)), found)


@pytest.mark.parametrize("name", NORM_ENGINES)
def test_a_norm_of_changed_rows_gets_every_engine(rng, name):
    queries, rows = rng.random((30, 5)), rng.random((400, 5))
    index = pickle.loads(pickle.dumps(fp.PrototypeIndex(rows, metric="root")))
    with only_engine(name):
        assert_same(index.nearest(queries, 3), fp.nearest(np.sqrt(queries), np.sqrt(rows), 3))


@pytest.mark.parametrize("prototype", PROTOTYPES)
def test_classifiers_and_leave_one_out(rng, prototype):
    (X, y), model = blobs(rng, 30), fp.MEDClassifier(prototype, 3, metric="mine")
    offered = model.fit(X, y).class_prototypes(X[:1] + 0.1)[0]
    np.testing.assert_allclose(
        model.class_distances(X[:1] + 0.1), cdist(X[:1] + 0.1, offered, "canberra")
    )
    expected = cross_val_predict(model, X, y, cv=LeaveOneOut())
    np.testing.assert_array_equal(fp.leave_one_out(model, X, y).predictions, expected)


@pytest.mark.parametrize("name", ["tree", "float32", "int16"])
def test_a_screen_that_is_only_a_lower_bound_stays_exact(rng, name):
    # With so few rows the neighbours are far enough away for chords to rank them wrongly.
    queries, rows = 7 * rng.random((200, 4)), 7 * rng.random((300, 4))
    gaps = np.abs(queries[:, None] - rows)
    expected = np.linalg.norm(np.minimum(gaps, 7 - gaps), axis=2)
    by_chords = np.linalg.norm(np.sin(np.pi / 7 * gaps), axis=2).argsort()[:, :5]
    assert (np.sort(by_chords) != np.sort(expected.argsort()[:, :5])).any()
    with only_engine(name):
        found = fp.nearest(queries, rows, 5, metric="periodic", side=7)
    np.testing.assert_array_equal(found.indices, expected.argsort()[:, :5])
    np.testing.assert_allclose(found.distances, np.sort(expected)[:, :5])
    with fp.use_engine(name), fp.record_plans() as plans:
        found = fp.furthest(queries, rows, metric="periodic", side=7)
    assert {plan.engine for plan in plans} == {"direct"}
    np.testing.assert_array_equal(found.indices[:, 0], expected.argmax(axis=1))


def test_a_metric_is_fitted_to_every_row_that_has_weight(rng):
    X, y = blobs(rng, 400, 5)
    weights = (rng.random(400) > 0.2) * 1.0
    weights[[3, 350]] = 0, 1
    X[3, 0], X[350, 1] = 1000, 50  # The first must not set a range, and the second must.
    ranges, live = np.ptp(X[weights > 0], axis=0), np.flatnonzero(weights)
    queries = rng.normal(size=(40, 5))
    expected = cdist(queries / ranges, X[live] / ranges, "cityblock")
    model = fp.KNeighborsClassifier(3, metric="by range").fit(X, y, weights)
    with only_engine("terms"):
        distances, indices = pickle.loads(pickle.dumps(model)).kneighbors(queries)
    np.testing.assert_array_equal(indices, live[expected.argsort()[:, :3]])
    np.testing.assert_allclose(distances, np.sort(expected)[:, :3])


def test_two_records_cannot_share_a_name():
    with pytest.raises(TypeError, match="already has a record class called PeriodicGaps"):

        class PeriodicGaps(NamedTuple):
            side: float

            @inline
            def distance(self, queries, i, prototypes, j):
                return 0.0


def test_a_small_search_does_not_skip_a_metrics_own_check(monkeypatch):
    @dataclasses.dataclass(frozen=True, eq=False)
    class NeverNegative(NormMetric):
        def check_values(self, block):
            if (block < 0).any():
                raise ValueError("negative")

    definition = MetricDefinition("positive", lambda summary: NeverNegative(summary.width))
    monkeypatch.setitem(DEFINITIONS, "positive", definition)
    with pytest.raises(ValueError, match="negative"):
        fp.nearest(np.array([[-1.0]]), np.array([[1.0], [2.0]]), metric="positive")
