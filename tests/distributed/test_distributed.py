import os
import signal
import time
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.sizeof import sizeof
from distributed import Client, LocalCluster
from sklearn.base import clone
from support import assert_same, blobs, classifiers, composite_classifiers, metric_options

import fastproto as fp
from fastproto import distributed as fpd
from fastproto._data.table import Table
from fastproto._jit import parallel
from fastproto._search.collectors.top_k import TopK

UNEVEN = ((2, 0, 31, 1, 1, 1, 3, 5, 4, 12), (2, 1))
TRAINABLE = [model for model in classifiers() if not isinstance(model, fp.CDWClassifier)]


@pytest.fixture
def data(rng):
    """Many ties, and classes that most chunks lack."""
    X, queries = rng.integers(0, 4, (60, 3)), rng.integers(0, 4, (25, 3))
    return X, np.repeat(["c", "a", "b"], 20), queries


def sharded(X, y, queries):
    return da.from_array(X, UNEVEN), da.from_array(y, 7), da.from_array(queries, (9, 2))


@pytest.mark.parametrize("direction", ["nearest", "furthest"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "W matrix", "p=3,w"])
def test_search_equals_local(data, direction, metric):
    X, _, queries = data
    lazy_X, _, lazy_queries = sharded(*data)
    options = metric_options(metric, 3)
    for lazy, local in (lazy_queries, queries), (None, None), (queries[:0], queries[:0]):
        found = getattr(fpd, direction)(lazy, lazy_X, 7, **options)
        assert_same(dask.compute(*found), getattr(fp, direction)(local, X, 7, **options))


def test_radius_search_equals_local(data):
    X, _, queries = data
    lazy_X, _, lazy_queries = sharded(*data)
    each = np.arange(len(queries)) % 3
    for lazy, local, radius in (lazy_queries, queries, each), (None, None, 1), (X[:0], X[:0], 1):
        found, counts = dask.compute(
            fpd.within(lazy, lazy_X, radius), fpd.count_within(lazy, lazy_X, radius)
        )
        assert_same(found, expected := fp.within(local, X, radius))
        assert found.to_sparse().shape == (len(counts), len(X))
        assert_same([counts], [np.diff(expected.offsets)])
    with pytest.raises(ValueError, match="radius"):
        fpd.within(lazy_queries, lazy_X, -1)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_an_omitted_matrix_comes_from_all_blocks(rng, metric):
    X = rng.normal(size=(60, 3)).cumsum(axis=0)
    found = dask.compute(*fpd.nearest(X[:9] + 1, da.from_array(X, UNEVEN), 3, metric=metric))
    np.testing.assert_allclose(found, fp.nearest(X[:9] + 1, X, 3, metric=metric), rtol=1e-10)


@pytest.mark.parametrize(
    "model",
    [*TRAINABLE, fp.KNeighborsClassifier(4, weights="distance", tie_break="nearest")],
    ids=repr,
)
def test_rules_equal_local(data, model):
    (X, y, queries), lazy = data, sharded(*data)
    expected = clone(model).fit(X, y).predict(queries)
    assert_same([fpd.classify(model, *lazy).compute()], [expected])
    assert_same(fpd.leave_one_out(model, *lazy[:2]), fp.leave_one_out(model, X, y))
    assert not hasattr(model, "classes_")


@pytest.mark.parametrize("model", [*classifiers(), *composite_classifiers()], ids=repr)
def test_predict_equals_local(data, model):
    model = clone(model).fit(*data[:2])
    assert_same([fpd.predict(model, sharded(*data)[2]).compute()], [model.predict(data[2])])


def test_fit_equals_local(rng):
    (X, y), weights = blobs(rng), rng.integers(0, 3, 60)
    X, y = X + 1e9, np.sort(y)
    model = fpd.fit(
        fp.GaussianClassifier(), da.from_array(X, UNEVEN), y, da.from_array(weights, 11)
    )
    local = fp.GaussianClassifier().fit(X, y, weights)
    np.testing.assert_allclose(model.covariances_, local.covariances_, rtol=1e-12)
    np.testing.assert_allclose(model.means_, local.means_, rtol=1e-15)


def test_leave_one_out_where_a_row_holds_up_the_rank(rng):
    X, y = blobs(rng, 12, apart=0.3)
    found = fpd.leave_one_out(fp.MICDClassifier(), da.from_array(X, 5), y)
    assert_same(found, fp.leave_one_out(fp.MICDClassifier(), X, y))


def test_nothing_runs_until_asked(data):
    def refuse(*arguments, **options):
        raise AssertionError("computed too early")

    X, y, queries = sharded(*data)
    with dask.config.set(scheduler=refuse):
        assert fpd.nearest(queries, X, 2, metric="mahalanobis").indices.shape == (25, 2)
        assert fpd.classify(fp.MEDClassifier("k_nearest"), X, y, queries).dtype == y.dtype


def test_tasks_start_no_threads(rng, monkeypatch):
    monkeypatch.setattr(
        parallel, "_start_driver", lambda: pytest.fail("a task used several threads")
    )
    X, y = blobs(rng, 6000, 20)
    lazy = da.from_array(X, 3000)
    model = fpd.fit(fp.MICDClassifier(), lazy, y)
    results = dask.compute(fpd.nearest(lazy, lazy).indices, fpd.predict(model, lazy))
    assert [len(result) for result in results] == [6000, 6000]


def test_errors(data):
    X, y, queries = sharded(*data)
    spoilt = data[0].astype(float)
    spoilt[50, 2] = np.nan
    for message, call in {
        "k=61": lambda: fpd.nearest(queries, X, 61),
        "features": lambda: fpd.nearest(queries[:, :2], X),
        "metric must": lambda: fpd.nearest(queries, X, metric="nearness"),
        "compute_chunk_sizes": lambda: fpd.nearest(queries, X[:, X[0] > 0]),
        "row 50, column 2": lambda: fpd.nearest(queries, da.from_array(spoilt, UNEVEN))[
            0
        ].compute(),
        "each of the 60": lambda: fpd.fit(fp.MEDClassifier(), X, y[1:]),
        "Use classify": lambda: fpd.fit(fp.KNeighborsClassifier(), X, y),
        "one machine": lambda: fpd.classify(fp.CDWClassifier(), X, y, queries),
        "not fitted": lambda: fpd.predict(fp.MEDClassifier(), X),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.filterwarnings("ignore")
@mock.patch.dict(os.environ)  # A cluster sets thread limits there, for its workers to inherit.
@pytest.mark.slow
def test_on_a_cluster_that_loses_a_worker(data, tmp_path):
    def slow(block, block_id=None):
        """The first worker to reach the sixth block dies there."""
        time.sleep(0.05)
        if block_id == (5, 0) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    (X, y, queries), lazy = data, sharded(*data)
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster),
    ):
        for model in (
            fp.KNeighborsClassifier(),
            fp.MEDClassifier("k_nearest"),
            fp.MICDClassifier(),
        ):
            expected = model.fit(X, y).predict(queries)
            assert_same(
                dask.compute(fpd.classify(model, *lazy), fpd.predict(model, lazy[2])),
                [expected] * 2,
            )
            assert_same(fpd.leave_one_out(model, *lazy[:2]), fp.leave_one_out(model, X, y))
        fragile = da.from_array(X, (7, 3)).map_blocks(slow, meta=X[:0])
        assert_same(dask.compute(*fpd.nearest(lazy[2], fragile, 9)), fp.nearest(queries, X, 9))
    assert (tmp_path / "killed").exists()


def test_fractional_labels_are_judged_over_all_blocks(rng):
    X, y = da.from_array(rng.normal(size=(300, 2)), (30, 2)), np.arange(300) % 20 + 0.5
    expected = fp.MEDClassifier().fit(X.compute(), y)
    np.testing.assert_allclose(fpd.fit(fp.MEDClassifier(), X, y).means_, expected.means_)
    for model in (fp.MEDClassifier(), fp.KNeighborsClassifier()):
        assert_same(fpd.leave_one_out(model, X, y), fp.leave_one_out(model, X.compute(), y))
        with pytest.raises(ValueError, match="continuous"):
            fpd.classify(model, X, rng.random(300), X).compute()


def test_the_scheduler_sees_real_sizes(rng):
    rows = rng.normal(size=(10_000, 10))
    model = fp.KNeighborsClassifier().fit(rows, rows[:, 0] > 0)
    for holder in (Table(rows, "X"), TopK(5000, 10, 1.0).allocate(), model):
        assert rows.nbytes <= sizeof(holder) < 4 * rows.nbytes


def test_frames_equal_arrays(data):
    X, y, queries = data
    frame = pd.DataFrame(X, columns=list("abc")).astype({"a": "Int64", "b": "category"})
    lazy_X, lazy_y = (
        dd.from_pandas(frame, npartitions=7),
        dd.from_pandas(pd.Series(y), npartitions=3),
    )
    model = fp.KNeighborsClassifier(metric="mahalanobis", metric_params={"VI": np.eye(3)})
    expected = clone(model).fit(X, y).predict(queries)
    assert_same([fpd.classify(model, lazy_X, lazy_y, queries).compute()], [expected])
