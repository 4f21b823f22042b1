"""The metrics that are not norms of the caller's rows, in every call, against the oracle."""

import pickle

import dask
import dask.array as da
import numba
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import as_lists, assert_same

import fastproto as fp
from fastproto import reference
from fastproto.classifiers.med import PROTOTYPES


def lopsided(x, z):
    """Not symmetric, and sometimes negative."""
    total = 0.0
    for at in range(len(x)):
        total += abs(x[at] - 2 * z[at]) - 1
    return total


def _normal(rng, count):
    return rng.normal(size=(count, 21))


def _with_gaps(rng, count):
    return np.where(rng.random((count, 5)) < 0.4, np.nan, rng.normal(size=(count, 5)))


WEIGHTS = np.arange(21) % 4 / 3
CASES = {
    "inner_product": (_normal, {}),
    "correlation": (_normal, {}),
    "correlation, w": (_normal, {"w": WEIGHTS}),
    "cosine, w": (_normal, {"w": WEIGHTS}),
    "haversine": (lambda rng, count: rng.uniform(-1, 1, (count, 2)) * [np.pi / 2, np.pi], {}),
    "hamming": (lambda rng, count: rng.integers(0, 3, (count, 21)), {}),
    "hamming, bits": (lambda rng, count: rng.random((count, 75)) < 0.5, {}),
    "hamming, packed": (lambda rng, count: rng.integers(0, 256, (count, 11)), {"packed": True}),
    "jaccard": (lambda rng, count: rng.integers(-1, 2, (count, 75)), {}),
    "nan_euclidean": (_with_gaps, {}),
    "canberra": (lambda rng, count: _normal(rng, count) * (_normal(rng, count) > 0), {}),
    "braycurtis": (_normal, {}),
    "function": (_normal, {"metric": numba.njit(lopsided)}),
}
every_case = pytest.mark.parametrize("case", CASES)


def rows_and_options(case, rng, *counts):
    make, params = CASES[case]
    return *(make(rng, count) for count in counts), {"metric": case.split(",")[0], **params}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


@every_case
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_distance(rng, case, dtype):
    X, Y, options = rows_and_options(case, rng, 9, 40)
    X, Y = X.astype(dtype), Y.astype(dtype)
    assert_close(
        fp.pairwise_distances(X, Y, dtype="f8", **options),
        reference.pairwise_distances(X, Y, **options),
    )


@pytest.mark.parametrize("case", [case for case in CASES if case[:4] not in ("func", "inne")])
def test_the_oracle_is_scipy_s_or_scikit_learn_s(rng, case):
    X, Y, options = rows_and_options(case, rng, 9, 40)
    found = reference.pairwise_distances(X, Y, **options)
    if options.pop("packed", False):
        X, Y = (np.unpackbits(rows.astype("u1"), axis=1) for rows in (X, Y))
    if case in ("haversine", "nan_euclidean"):
        expected = np.nan_to_num(metrics.pairwise_distances(X, Y, case), nan=np.inf)
    else:
        expected = cdist(*((X != 0, Y != 0) if case == "jaccard" else (X, Y)), **options)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-14)


@every_case
def test_searches(rng, small_blocks, case):
    queries, rows, options = rows_and_options(case, rng, 7, 60)
    index = pickle.loads(pickle.dumps(fp.PrototypeIndex(rows, **options)))
    for asked in (queries, None):
        for direction in ("nearest", "furthest"):
            found = getattr(index, direction)(asked, 6)
            distances, indices = getattr(reference, direction)(asked, rows, 6, **options)
            assert found.indices.tolist() == indices
            assert_close(found.distances, distances)
            assert_same(getattr(fp, direction)(asked, rows, 6, **options), found)
        distances, indices = index.nearest(asked, 59 + (asked is not None))
        is_within = distances <= distances[:, [5]]
        expected = [
            [row[kept].tolist() for row, kept in zip(part, is_within, strict=True)]
            for part in (distances, indices)
        ]
        assert as_lists(fp.within(asked, rows, distances[:, 5], **options)) == expected


@every_case
def test_on_dask(rng, case):
    queries, rows, options = rows_and_options(case, rng, 7, 30)
    blocks, expected = da.from_array(rows, (11, -1)), fp.nearest(queries, rows, 4, **options)
    radii = expected.distances[:, 2]
    nearest, within = dask.compute(
        tuple(fp.distributed.nearest(queries, blocks, 4, **options)),
        fp.distributed.within(queries, blocks, radii, **options),
    )
    assert_same(nearest, expected)
    assert_same(within, fp.within(queries, rows, radii, **options))


@every_case
@pytest.mark.parametrize("prototype", [*PROTOTYPES, "vote"])
def test_classifiers_and_leave_one_out(rng, case, prototype):
    (queries, X, options), y = rows_and_options(case, rng, 5, 18), np.arange(18) % 3
    params = {key: value for key, value in options.items() if key != "metric"}
    given = {"metric": options["metric"], "metric_params": params}
    if prototype == "vote":
        model = fp.KNeighborsClassifier(3, **given).fit(X, y)
        expected = [reference.knn_predict(X, y, x, 3, **options) for x in queries]
    elif "packed" in params and prototype in ("mean", "k_nearest"):
        with pytest.raises(ValueError, match="packed bits"):
            fp.MEDClassifier(prototype, **given).fit(X, y)
        return
    else:
        model = fp.MEDClassifier(prototype, 3, **given).fit(X, y)
        oracle = [reference.med_distances(X, y, x, prototype, 3, **options) for x in queries]
        assert_close(model.class_distances(queries), [[*each.values()] for each in oracle])
        expected = [min(each, key=each.get) for each in oracle]
    assert pickle.loads(pickle.dumps(model)).predict(queries).tolist() == expected
    refitted = cross_val_predict(model, X, y, cv=LeaveOneOut())
    np.testing.assert_array_equal(fp.leave_one_out(model, X, y).predictions, refitted)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "chebyshev"])
def test_weights_are_scipy_s(rng, metric):
    X = _normal(rng, 9)
    assert_close(fp.pairwise_distances(X, metric=metric, w=WEIGHTS), cdist(X, X, metric, w=WEIGHTS))


def test_mahalanobis_takes_the_covariance(rng):
    X, V = rng.normal(size=(9, 3)), np.cov(rng.normal(size=(3, 9)))
    expected = reference.pairwise_distances(X, metric="mahalanobis", V=V)
    assert_close(expected, cdist(X, X, "mahalanobis", VI=np.linalg.inv(V)))
    assert_close(fp.pairwise_distances(X, metric="mahalanobis", V=V), expected)


@pytest.mark.parametrize(
    ("x", "z", "metric", "expected"),
    [
        ([0.1] * 7, [0.1] * 7, "correlation", 1),
        (1e15 + np.arange(4), [8, 6, 4, 2], "correlation", 2),
        ([0, 0], [0, 0], "braycurtis", 0),
        ([1, 2], [-1, -2], "braycurtis", np.inf),
        ([0, 0], [0, 0], "jaccard", 0),
        ([0, 5e-324, 1e300], [0, 0, -1e300], "canberra", 2),
        ([1, np.nan], [np.nan, 1], "nan_euclidean", np.inf),
        ([3e200, 4e200, np.nan, 0, 0], [0, 0, 0, 0, 0], "nan_euclidean", 5e200 * 1.25**0.5),
        ([3e-200, 4e-200], [0, 0], "nan_euclidean", 5e-200),
        ([0.7, 1], [0.7 + 2**-40, 1], "haversine", 2**-40),
        ([0, -np.pi / 2], [0, np.pi / 2], "haversine", np.pi),
        ([2**26 + 1, 1], [2**26 - 1, 1], "inner_product", -(2**52)),
    ],
)
def test_edge_values(x, z, metric, expected):
    expected = pytest.approx(expected, rel=1e-14, abs=0)
    assert fp.pairwise_distances([x], [z], metric)[0, 0] == expected
    assert fp.nearest([x], [z], metric=metric).distances[0, 0] == expected
    assert fp.furthest([x], [z], metric=metric).distances[0, 0] == expected


GAPPED = {
    "None": lambda: [[0, None], [3, 4]],
    "masked": lambda: np.ma.array([[0, 7], [3, 4]], mask=[[0, 1], [0, 0]]),
    "masked rows": lambda: list(GAPPED["masked"]()),
    "pandas": lambda: pd.DataFrame([[0, pd.NA], [3, 4]], dtype="Int64"),
    "pandas objects": lambda: pd.DataFrame([[0, pd.NA], [3, 4]], dtype=object),
    "Polars": lambda: pl.DataFrame({"a": [0, 3], "b": [None, 4]}),
    "Arrow": lambda: pa.table({"a": [0, 3], "b": [None, 4]}),
}


@pytest.mark.parametrize("container", GAPPED)
def test_any_missing_value_is_nan_to_nan_euclidean(container):
    X, options = GAPPED[container](), {"metric": "nan_euclidean"}
    assert fp.pairwise_distances(X, **options)[0, 1] == 18**0.5
    assert fp.NearestNeighbors(n_neighbors=2, **options).fit(X).kneighbors(X)[0][0, 1] == 18**0.5
    assert fp.MEDClassifier(**options).fit(X, [0, 0]).means_.tolist() == [[1.5, 4]]


def test_means_with_gaps_merge(rng):
    X, y, weights = _with_gaps(rng, 40), np.arange(40) % 3, rng.integers(0, 3, 40)
    whole, batched, on_dask = (fp.MEDClassifier(metric="nan_euclidean") for _ in range(3))
    whole.fit(np.repeat(X, weights, axis=0), np.repeat(y, weights))
    for batch in np.split(np.arange(40), 4):
        batched.partial_fit(X[batch], y[batch], sample_weight=weights[batch])
    fp.distributed.fit(on_dask, da.from_array(X, (9, -1)), y, weights)
    assert_close([batched.means_, on_dask.means_], [whole.means_] * 2)


def test_neighbours_that_are_all_infinitely_far_vote_equally():
    model = fp.KNeighborsClassifier(2, weights="distance", metric="nan_euclidean")
    assert model.fit([[1], [2], [3]], [0, 1, 1]).predict_proba([[np.nan]]).tolist() == [[0.5, 0.5]]


def test_classes_that_are_both_infinitely_far_tie():
    model = fp.MEDClassifier(metric="nan_euclidean").fit([[np.nan], [1]], [0, 1])
    assert model.decision_function([[1], [np.nan]]).tolist() == [np.inf, 0]


@pytest.mark.parametrize("metric", ["inner_product", "nan_euclidean"])
def test_a_distance_beyond_a_float32_result_is_refused(metric):
    with pytest.raises(ValueError, match="too large for float32"):
        fp.pairwise_distances(np.float32([[3e38]]), np.float32([[-3e38]]), metric)


def test_a_plain_function_is_compiled_and_cannot_change_the_rows():
    def meddling(x, z):
        found = np.sum(np.abs(x - z))
        z[:] = 0
        return found

    rows = np.array([[3.0], [1.0]])
    assert fp.nearest([[0]], rows, metric=meddling).indices.tolist() == [[1]]
    assert rows.tolist() == [[3], [1]]


@numba.njit
def _fails_on_zero(x, z):
    return 1 / z[0] if x[0] < 5 else np.log(z[0] - 1)


@pytest.mark.parametrize("query", [1, 9], ids=["raises", "gives NaN"])
def test_a_function_s_failure_is_reported_even_outside_the_result(query):
    sides, options = ([[query]], [[2], [0], [3]]), {"metric": _fails_on_zero}
    for call in fp.nearest, fp.furthest, fp.pairwise_distances:
        with pytest.raises(ValueError, match="_fails_on_zero returned NaN, or raised"):
            call(*sides, **options)
    with pytest.raises(ValueError, match="_fails_on_zero returned NaN, or raised"):
        fp.count_within(*sides, 1, **options)


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([[0, 0, 0]], {"metric": "haversine"}, "needs 2 columns.*has 3"),
        ([[51.5, -0.1]], {"metric": "haversine"}, "latitude of 51.5.*np.radians"),
        ([[1.3, 103.8]], {"metric": "haversine"}, "longitude of 103.8.*np.radians"),
        ([[1e200, 0]], {"metric": "inner_product"}, "could overflow"),
        ([[256, 0]], {"metric": "hamming", "packed": True}, "takes bytes.*not 256"),
        ([[1, 0]], {"metric": "jaccard", "packed": "yes"}, "True or False"),
        ([[np.inf, np.nan]], {"metric": "nan_euclidean"}, "infinity at row 0, column 0"),
        ([[0, np.nan]], {"metric": "canberra"}, "NaN"),
        ([[1, 0]], {"metric": "cosine", "w": [0, 0]}, "zero for every feature"),
        ([[1, 0]], {"metric": "mahalanobis", "V": np.eye(2), "VI": np.eye(2)}, "not both"),
        ([[1, 0]], {"metric": "mahalanobis", "V": np.ones((2, 2))}, "V is singular"),
        ([[1, 0]], {"metric": lambda x, z: pd.isna(x)}, "Numba cannot compile"),
        ([[1, 0]], {"metric": lambda x, z: x - z}, "Numba cannot compile"),
        ([[1, 0]], {"metric": lambda x: 1.0}, "Numba cannot compile"),
        ([[1, 0]], {"metric": np.dot}, "Numba cannot compile"),
    ],
)
def test_bad_input_is_refused_at_once(rows, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        fp.PrototypeIndex(rows, **options)


def test_bad_queries_are_refused_too():
    with pytest.raises(ValueError, match="latitude of 51.5"):
        fp.PrototypeIndex([[0, 0]], metric="haversine").within([[51.5, 0]], 1)
    with pytest.raises(ValueError, match="not negative"):
        fp.KNeighborsRegressor(1, weights="distance", metric="inner_product").fit(
            [[1]], [0]
        ).predict([[1]])
