"""A metric that is defined outside the package works everywhere, with no edit to it."""

import dataclasses
import pickle
from typing import Any, NamedTuple

import dask
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import NORM_ENGINES, assert_same, blobs, only_engine

import fastproto as fp
from fastproto._data.rows import cell
from fastproto._jit.compiling import inline
from fastproto._metrics.catalogue import DEFINITIONS
from fastproto._metrics.metric import Metric, MetricDefinition
from fastproto._metrics.minkowski import NormMetric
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

    copies_rows = True

    def prepare(self, block, workers, *, queries):
        return np.sqrt(np.abs(block), dtype=np.float64)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    def canberra(data, factor=1.0):
        return ScaledCanberra(data.prototypes.width, float(factor))

    def root(data):
        return RootEuclidean(data.prototypes.width)

    monkeypatch.setitem(DEFINITIONS, "mine", MetricDefinition("mine", canberra, ("factor",)))
    monkeypatch.setitem(DEFINITIONS, "root", MetricDefinition("root", root))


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
