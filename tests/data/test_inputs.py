"""Data as users hold it, and the errors for data that is wrong."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from support import assert_same, blobs, column

import fastproto as fp

CLEAN = np.random.default_rng(0).integers(0, 2, (30, 4)).astype(np.float64)


def _read_only(rows):
    rows = rows.copy()
    rows.flags.writeable = False
    return rows


def _misaligned(rows):
    return np.frombuffer(b"." + rows.tobytes(), offset=1).reshape(rows.shape)


FORMS = {
    **{t: lambda rows, t=t: rows.astype(t) for t in ("?", "i1", "u8", "f2", "f4", ">f8", "g", "O")},
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(rows[::-1], 2, axis=1)[::-1, ::2],
    "read-only": _read_only,
    "misaligned": _misaligned,
    "nothing masked": np.ma.array,
    "frame": pd.DataFrame,
    "nullable": lambda rows: pd.DataFrame(rows).astype({0: "Int64", 1: "boolean", 2: "Float32"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_equals_its_float64_copy(form):
    data, y = FORMS[form](CLEAN), np.arange(30) % 3
    assert_same(fp.nearest(data, data, 3), fp.nearest(CLEAN, CLEAN, 3))
    assert_same(fp.pairwise_distances(data, CLEAN), fp.pairwise_distances(CLEAN))
    for model in (fp.MEDClassifier(), fp.MEDClassifier("k_nearest")):
        expected = model.fit(CLEAN, y).class_distances(CLEAN)
        assert_same(model.fit(data, y).class_distances(data), expected)
    np.testing.assert_array_equal(np.asarray(data, np.float64), CLEAN)


def _with(cell, dtype=object):
    rows = CLEAN.astype(dtype)
    rows[17, 2] = cell
    return rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (_with(np.nan, "f4"), "NaN.*row 17, column 2"),
        (_with(-np.inf, "f8"), "infinity.*row 17, column 2"),
        (_with(1e305, "f8"), "row 17, column 2; the limit"),
        (_with(None), "missing.*row 17, column 2"),
        (_with("1.5").tolist(), "text.*row 17, column 2"),
        (_with(1j), "Complex.*row 17, column 2"),
        (pd.DataFrame(_with(np.nan, "f8")).astype("Int64"), "missing.*row 17, column 2"),
        (np.ma.masked_equal(_with(9, "f8"), 9), "masked.*row 17, column 2"),
        (CLEAN.astype(complex), "Complex"),
        (CLEAN[0], "2-D"),
        (CLEAN[:, :3], "features"),
        ([[1, 2, 3, 4], [1]], "rectangular"),
    ],
)
def test_bad_data_is_named(small_blocks, data, message):
    calls = {
        "queries": lambda: fp.nearest(data, CLEAN),
        "prototypes": lambda: fp.furthest(CLEAN, data),
        "Y": lambda: fp.pairwise_distances(CLEAN, data),
        "X": lambda: fp.MEDClassifier().fit(CLEAN, np.arange(30) % 2).predict(data),
    }
    for name, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message) as caught:
            call()
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 4}, "k=4"),
        ({"k": 0}, "k must"),
        ({"k": 1.5}, "k must"),
        ({"metric": "nearness"}, "metric must"),
        ({"p": 3}, "'p'"),
        ({"metric": "minkowski", "p": 0}, "p must"),
        ({"metric": "minkowski", "p": np.nan}, "p must"),
        ({"metric": "minkowski", "w": [1, -1]}, "w is negative"),
        ({"metric": "seuclidean", "V": [1, 0]}, "V must be positive"),
        ({"metric": "seuclidean"}, "column 1"),
        ({"metric": "mahalanobis"}, "singular"),
        ({"metric": "mahalanobis", "VI": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"metric": "weighted"}, "needs W"),
        ({"metric": "weighted", "W": [1, 2, 3]}, "W must have shape"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp.nearest([[0, 0]], [[0, 1], [1, 1], [2, 1]], **options)


def test_too_few_candidates():
    with pytest.raises(ValueError, match="k=3"):
        fp.PrototypeIndex(column(0, 1, 2)).nearest(k=3)
    with pytest.raises(ValueError, match="class 'a'"):
        fp.PrototypeIndex(column(0, 1, 9, 10, 11), list("aabbb")).nearest(k=2, per_class=True)
    with pytest.raises(ValueError, match="labels"):
        fp.PrototypeIndex(column(0, 1)).nearest(per_class=True)
    with pytest.raises(ValueError, match="prototypes has 0"):
        fp.nearest([[0]], np.empty((0, 1)))


def test_reordered_columns():
    frame = pd.DataFrame(CLEAN, columns=list("abcd"))
    with pytest.raises(ValueError, match="same order"):
        fp.nearest(frame[list("bacd")], frame)


def test_a_distance_that_overflows_is_an_error():
    with pytest.raises(ValueError, match="too large"):
        fp.nearest([[1e200]], [[0]], metric="sqeuclidean")
    with pytest.raises(ValueError, match="too large for float32"):
        fp.pairwise_distances(np.float32([[3e38], [-3e38]]))


def test_a_result_that_cannot_fit_is_refused():
    rows = np.broadcast_to(np.float32(0), (3_000_000, 1))
    with pytest.raises(MemoryError, match=r"36,000\.0 GB.*nearest.*out="):
        fp.pairwise_distances(rows)
    with pytest.raises(MemoryError, match="smaller k"):
        fp.nearest(rows, rows, 3_000_000)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_pseudo_inverse_with_constant_features(dtype):
    X = load_digits().data
    VI = np.linalg.pinv(np.cov(X.T).astype(dtype))
    found = fp.pairwise_distances(X[:5], metric="mahalanobis", VI=VI)
    np.testing.assert_allclose(found, cdist(X[:5], X[:5], "mahalanobis", VI=VI), rtol=1e-6)
    assert found[0, 1] == pytest.approx(9.174, abs=1e-3)


def test_a_pseudo_inverse_keeps_a_feature_in_large_units():
    X = load_digits().data
    X[:, 20] *= 1e4
    VI = np.linalg.pinv(np.cov(X.T))
    found = fp.pairwise_distances(X[:5], metric="mahalanobis", VI=VI)
    np.testing.assert_allclose(found, cdist(X[:5], X[:5], "mahalanobis", VI=VI), rtol=1e-6)


def test_the_inverse_of_an_ill_conditioned_covariance(rng):
    X = rng.normal(size=(200, 12)) @ np.vander(np.linspace(0, 1, 12)).T
    X += 1e-5 * rng.normal(size=X.shape)
    VI = np.linalg.inv(np.cov(X.T))
    found = fp.pairwise_distances(X[:5], metric="mahalanobis", VI=VI)
    np.testing.assert_allclose(found, cdist(X[:5], X[:5], "mahalanobis", VI=VI), rtol=1e-3)


@pytest.mark.parametrize(
    "labels", [[1.0, 2, np.nan], pd.array([1, 2, None]), pd.to_datetime(["2020", "2021", None])]
)
def test_a_missing_column_label_matches_itself(labels):
    def dummies():
        return pd.get_dummies(pd.Series(labels).iloc[[0, 1, 2, 0]], dummy_na=True)

    model = fp.KNeighborsClassifier(1).fit(dummies(), [0, 1, 2, 0])
    assert model.predict(dummies()).tolist() == [0, 1, 2, 0]
    assert fp.nearest(dummies(), dummies()).indices.ravel().tolist() == [0, 1, 2, 0]
    with pytest.raises(ValueError, match="same order"):
        model.predict(dummies().iloc[:, ::-1])


def test_where_numpys_default_integer_has_32_bits(rng, monkeypatch):
    def narrowed(function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            names_type = "dtype" in options or any(a is np.int64 for a in arguments)
            is_default = result.dtype == np.int64 and not names_type
            return (
                result.astype(np.int32)
                if is_default and abs(result).max(initial=0) < 2**31
                else result
            )

        return call

    X, y = blobs(rng, 40_000, 2)
    expected = fp.nearest(None, X, 3), fp.leave_one_out(fp.MEDClassifier("nearest"), X, y)
    for name in ("arange", "full"):
        monkeypatch.setattr(np, name, narrowed(getattr(np, name)))
    with fp.use_engine("tree"), fp.record_plans() as plans:
        assert_same(fp.nearest(None, X, 3), expected[0])
        assert_same(fp.leave_one_out(fp.MEDClassifier("nearest"), X, y), expected[1])
    assert {(plan.engine, plan.given_up) for plan in plans} == {("tree", 0)}
