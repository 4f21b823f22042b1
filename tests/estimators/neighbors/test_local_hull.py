import math

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from support import blobs, estimator_options, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning
from fastproto._search.reducers import local_hull
from fastproto.reference.local_hull import local_hulls


def check(model, X, y, queries, tolerance=1e-11):
    """`X` and `queries` may each be a pair: rows for the model, and mapped rows for the oracle."""
    (X, mapped), (queries, mapped_queries) = (
        each if isinstance(each, tuple) else (each, each) for each in (X, queries)
    )
    offers = [local_hulls(mapped, y, x, model.k, model.penalty).values() for x in mapped_queries]
    distances, points = ([[each[at] for each in row] for row in offers] for at in (0, 1))
    found = model.fit(X, y).class_distances(queries)
    np.testing.assert_allclose(found, distances, tolerance, tolerance * np.ptp(mapped))
    np.testing.assert_array_equal(model.predict(queries), model.classes_[found.argmin(axis=1)])
    return np.array(points)


@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(3, 24), st.integers(1, 20)),
    k=st.integers(1, 8),
    penalty=st.sampled_from([0, 1e-14, 1e-4, 0.3, 50, math.inf]),
    dtype=st.sampled_from(["u1", "i2", "f2", "f4", "f8"]),
)
def test_against_the_oracle(seed, shape, k, penalty, dtype):
    """Few distinct values make repeated rows, constant features and singular systems."""
    random = np.random.default_rng(seed)
    X, queries = np.split(random.integers(0, 3, (shape[0] + 2, shape[1])).astype(dtype), [-2])
    y = random.integers(0, 3, len(X))
    model = fp.LocalHullClassifier(k, penalty)
    points = check(model, X, y, queries, 1e-9)
    np.testing.assert_allclose(model.class_prototypes(queries), points, atol=1e-8)


@pytest.mark.parametrize("penalty", [0, 0.3])
@pytest.mark.parametrize("count", [70, 200_000])
def test_far_more_members_than_features(rng, penalty, count):
    X = rng.integers(0, 9, (count, 3)) * [1, 1, 0]
    y = np.arange(count) < 3
    model = fp.LocalHullClassifier(10**9, penalty).fit(X, y)
    query = np.array([20, 3, 2])
    V = [X[y == label] - X[y == label].mean(axis=0) for label in (False, True)]
    s = penalty * np.mean([np.square(each).sum(axis=1).mean() for each in V])
    e = query - X[~y].mean(axis=0)
    rest = e - V[0].T @ V[0] @ np.linalg.pinv(V[0].T @ V[0] + s * np.eye(3)) @ e
    assert model.class_distances([query])[0, 0] == pytest.approx(math.sqrt(e @ rest), rel=1e-9)
    np.testing.assert_allclose(model.class_prototypes([query])[0, 0], query - rest, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_squares_that_are_out_of_range(rng, scale):
    X, y = blobs(rng, 30)
    model = fp.LocalHullClassifier(4)
    expected = model.fit(X, y).class_distances(X[:5] + 1)
    found = model.fit(X * scale, y).class_distances((X[:5] + 1) * scale)
    np.testing.assert_allclose(found / scale, expected, rtol=1e-12)


def test_mixed_units_and_an_offset(rng):
    X, y = blobs(rng, 33, 4)
    X = X * [1e-4, 1, 1e4, 0] + 1e6
    check(fp.LocalHullClassifier(6), X[3:], y[3:], X[:3], 1e-13)


@pytest.mark.parametrize(
    "name", ["sqeuclidean", "seuclidean", "mahalanobis", "W vector", "W matrix", "cosine"]
)
def test_a_metric_maps_the_rows(rng, name):
    (X, y), options = blobs(rng, 27, 4), estimator_options(name, 4)
    params = options["metric_params"]
    W = params.get("W", params.get("V", np.ones(4)) ** -0.5)
    W = np.linalg.cholesky(params["VI"]).T if "VI" in params else W if W.ndim == 2 else np.diag(W)
    mapped = X / np.linalg.norm(X, axis=1, keepdims=True) if name == "cosine" else X @ W.T
    model = fp.LocalHullClassifier(3, **options)
    points = check(model, (X[3:], mapped[3:]), y[3:], (X[:3], mapped[:3]))
    np.testing.assert_allclose(model.class_prototypes(X[:3]) @ W.T, points, atol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_sparse_rows(rng, metric):
    X = rng.random((60, 90)) * (rng.random((60, 90)) < 0.1)
    X[[0, 10]], y = 0, np.arange(55) % 3
    dense = fp.LocalHullClassifier(20, metric=metric).fit(X[5:], y)
    sparse = clone(dense).fit(scipy.sparse.csr_array(X[5:]), y)
    for method in ("class_distances", "class_prototypes"):
        found = getattr(sparse, method)(scipy.sparse.csr_array(X[:5]))
        np.testing.assert_allclose(found, getattr(dense, method)(X[:5]), atol=1e-12)


def test_the_width_of_sparse_rows_costs_nothing():
    X = scipy.sparse.csr_array(([1.0, 3, 2], ([0, 1, 2], [5, 5, 2**39])), (3, 2**40))
    model = fp.LocalHullClassifier(penalty=0).fit(X, [0, 0, 1])
    np.testing.assert_allclose(model.class_distances(X[[2]]), [[2, 0]])


def test_an_infinite_penalty_is_the_local_mean(rng):
    X, y = rng.integers(0, 3, (300, 4)), rng.integers(0, 5, 300)
    hull = fp.LocalHullClassifier(7, math.inf).fit(X, y)
    mean = fp.MEDClassifier("k_nearest", 7).fit(X, y)
    for method in ("class_distances", "predict"):
        np.testing.assert_array_equal(getattr(hull, method)(X), getattr(mean, method)(X))


def test_predict_skips_most_classes_and_never_the_closest(rng, monkeypatch):
    def spy(*arguments):
        distances, coefficients = solve(*arguments)
        skipped.append(np.isinf(distances).mean())
        return distances, coefficients

    skipped, solve = [], local_hull._solve
    monkeypatch.setattr(local_hull, "_solve", spy)
    X, y = blobs(rng, 3000, 30, classes=10, apart=0.5)
    model = fp.LocalHullClassifier(8).fit(X[500:], y[500:])
    found = model.predict(X[:500])
    np.testing.assert_array_equal(found, model.class_distances(X[:500]).argmin(axis=1))
    assert skipped[0] > 0.2 and skipped[1] == 0


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_same_bits_however_it_is_run(rng, metric):
    X, y = blobs(rng, 400, 21, apart=0.3)
    model = fp.LocalHullClassifier(metric=metric).fit(X[40:], y[40:])
    expected = model.class_distances(X[:40])
    small = {"chunk_bytes": 9000, "shard_bytes": 30_000, "kept_shard_bytes": 30_000}
    with only_engine("int16"), tuning.override(small_class_rows=1, step_seconds=1e-5, **small):
        np.testing.assert_array_equal(model.class_distances(X[:40]), expected)
    np.testing.assert_array_equal(model.set_params(n_jobs=1).class_distances(X[3:4]), expected[3:4])
    streamed = clone(model)
    for rows in np.array_split(np.arange(40, 400), 3):
        streamed.partial_fit(X[rows], y[rows])
    np.testing.assert_array_equal(streamed.class_distances(X[:40]), expected)
    lazy = fp.distributed.classify(model, da.from_array(X[40:], (70, -1)), y[40:], X[:40])
    np.testing.assert_array_equal(lazy.compute(), expected.argmin(axis=1))


def test_a_weight_is_a_number_of_copies(rng):
    (X, y), weights = blobs(rng, 60, 9), rng.integers(0, 4, 60)
    weights[y == 1] = 0
    model = fp.LocalHullClassifier(7)
    copies = clone(model).fit(X.repeat(weights, axis=0), y.repeat(weights))
    model.fit(X, y, weights)
    for method in ("class_distances", "class_prototypes"):
        found = getattr(model, method)(X + 0.5)
        np.testing.assert_allclose(found[:, ::2], getattr(copies, method)(X + 0.5), atol=1e-12)
        assert not np.isfinite(found[:, 1]).any()


def test_leave_one_out_against_the_oracle(rng):
    X, y = blobs(rng, 19, 4, apart=0.4)
    y[0] = 3
    found = fp.leave_one_out(fp.LocalHullClassifier(3), X, y).predictions
    assert found.tolist() == reference.leave_one_out(reference.local_hull_predict, X, y, k=3)


def test_a_grid_and_a_curve_take_one_search(rng):
    X, y = blobs(rng, 150, 8, apart=0.4)
    grid = {"k": [1, 4, 9], "penalty": [0.01, 1, math.inf]}
    with fp.record_plans() as plans:
        results = fp.LeaveOneOutSearch(fp.LocalHullClassifier(), grid).fit(X, y).cv_results_
    assert len(plans) == 1
    errors = [fp.leave_one_out(fp.LocalHullClassifier(**p), X, y).error for p in results["params"]]
    np.testing.assert_allclose(1 - results["mean_test_score"], errors)
    curve = fp.leave_one_out_curve(fp.LocalHullClassifier(penalty=1), X, y, grid["k"])
    np.testing.assert_allclose(curve.errors, errors[1::3])


def test_calibration(rng):
    X, y = blobs(rng, 200, apart=0.7)
    model = fp.CalibratedClassifier(fp.LocalHullClassifier()).fit(X, y)
    expected = fp.LocalHullClassifier().fit(X, y).predict(X + 0.1)
    np.testing.assert_array_equal(model.predict_proba(X + 0.1).argmax(axis=1), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": -0.1}, "penalty must be"),
        ({"penalty": math.nan}, "penalty must be"),
        ({"penalty": "auto"}, "penalty must be"),
        ({"k": 0}, "k must be"),
        ({"metric": "manhattan"}, "needs a metric that is Euclidean"),
        ({"metric": "inner_product"}, "needs a metric that is Euclidean"),
        ({"metric": "minkowski", "metric_params": {"p": 3}}, "needs a metric that is Euclidean"),
    ],
)
def test_errors_leave_the_earlier_model(rng, options, message):
    X, y = blobs(rng)
    model = fp.LocalHullClassifier().fit(X, y)
    expected = model.class_distances(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X + 1, y)
    with pytest.raises(ValueError, match=message):
        fp.distributed.classify(model, da.from_array(X), y, X).compute()
    np.testing.assert_array_equal(model.class_distances(X), expected)
