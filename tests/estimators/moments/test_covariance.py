"""MICD and the Gaussian classifier."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import blobs, column

import fastproto as fp
from fastproto import reference

every_kind = pytest.mark.parametrize("kind", ["full", "diagonal", "pooled"])
MODELS = {"micd": fp.MICDClassifier, "gaussian": fp.GaussianClassifier}
both_rules = pytest.mark.parametrize("rule", MODELS)
LINE = np.array([[0, 0], [1, 1], [2, 2], [10, 0], [11, 2], [12, 1]])


@every_kind
@both_rules
@given(
    seed=st.integers(0, 2**32),
    width=st.integers(1, 14),
    queries=st.integers(1, 4),
    r=st.sampled_from([0, 0.3]),
    dtype=st.sampled_from(["u1", "f4", "f8"]),
)
def test_against_the_oracle(rule, kind, seed, width, queries, r, dtype):
    X, y = blobs(np.random.default_rng(seed), 40, width, 2)
    X = (100 + 15 * X).astype(dtype)
    ridge, oracle = r * X.var(0, dtype="f8"), getattr(reference, f"{rule}_distances")
    expected = [list(oracle(X, y, x, kind=kind, ridge=ridge).values()) for x in X[-queries:]]
    found = MODELS[rule](kind, r).fit(X, y).class_distances(X)[-queries:]
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_micd_is_scipys_mahalanobis(rng, small_blocks):
    X, y = blobs(rng, 900, 37)
    model = fp.MICDClassifier().fit(X, y)
    for label, found in enumerate(model.class_distances(X).T):
        covariance = np.cov(X[y == label].T, ddof=0)
        np.testing.assert_allclose(model.covariances_[label], covariance, atol=1e-13)
        expected = cdist(X, model.means_[[label]], "mahalanobis", VI=np.linalg.inv(covariance))
        np.testing.assert_allclose(found, expected[:, 0], rtol=1e-11)


def test_pooled_probabilities_are_ldas(rng):
    X, y = blobs(rng, 91)
    expected = LinearDiscriminantAnalysis("lsqr").fit(X, y).predict_proba(X)
    np.testing.assert_allclose(fp.GaussianClassifier("pooled").fit(X, y).predict_proba(X), expected)


@every_kind
def test_bits_ignore_threads_and_batches(rng, kind):
    X, y = blobs(rng, 9000, 19)
    expected = fp.GaussianClassifier(kind, n_jobs=1).fit(X, y).class_distances(X)
    model = fp.GaussianClassifier(kind).fit(X, y)
    np.testing.assert_array_equal(model.class_distances(X), expected)
    np.testing.assert_array_equal(model.class_distances(X[77:78]), expected[77:78])


@both_rules
def test_a_singular_class(rule):
    with pytest.warns(fp.SingularCovarianceWarning, match="class 'a'") as caught:
        model = MODELS[rule]().fit(LINE, list("aaabbb"))
        assert model.predict([[1, 1], [11, 1]]).tolist() == ["a", "b"]
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ValueError, match="class 'a'"):
        model.set_params(regularization=0).fit(LINE, list("aaabbb"))
    assert model.regularization_ > 0


@every_kind
@both_rules
@pytest.mark.parametrize("r", ["auto", 0.2])
def test_units_never_matter(rng, rule, kind, r):
    corners = np.array([[0, 0], [0, 2], [2, 0], [2, 2]])
    model = MODELS[rule](kind, r).fit(np.vstack([corners, corners + 10]) * 1e-3, list("aaaabbbb"))
    assert model.predict([[1e-3, 1e-3], [11e-3, 11e-3]]).tolist() == ["a", "b"]
    (X, y), units = blobs(rng, 200), np.array([1e-90, 1, 1e70])
    expected = model.fit(X, y).predict(X)
    np.testing.assert_array_equal(model.fit(X * units, y).predict(X * units), expected)


@every_kind
@both_rules
def test_constant_features_are_ignored(rule, kind):
    first, y = column(0, 1, 2, 8, 9, 10), [0, 0, 0, 1, 1, 1]
    expected = MODELS[rule](kind).fit(first, y).class_distances([[3], [3]])
    model = MODELS[rule](kind).fit(np.hstack([first, first * 0 + 0.1]), y)
    np.testing.assert_allclose(model.class_distances([[3, 0.1], [3, 1e6]]), expected)
    assert model.fit(first * 0, y).predict([[5]]) == [0]


def test_with_equal_means_the_wider_class_wins():
    model = fp.MICDClassifier().fit(column(-1, 1, -5, 5), ["narrow"] * 2 + ["wide"] * 2)
    assert model.predict(column(-9, -1e-6, 0, 0.5)).tolist() == ["wide", "wide", "narrow", "wide"]


def test_priors(rng):
    X, y = blobs(rng)
    model = fp.GaussianClassifier(priors=[0.9, 0.1, 0]).fit(X, y)
    expected = reference.gaussian_distances(X, y, X[0], priors={0: 0.9, 1: 0.1, 2: 1})
    assert model.class_distances(X)[0] == pytest.approx([expected[0], expected[1], np.inf])
    assert not model.predict_proba(X)[:, 2].any()
    for priors in ([0.5, 0.5], [1, 1, 1], [2, -1, 0]):
        with pytest.raises(ValueError, match="priors"):
            fp.GaussianClassifier(priors=priors).fit(X, y)


@every_kind
@both_rules
@pytest.mark.parametrize("r", [0, 0.2])
def test_leave_one_out_equals_the_oracle(rng, small_blocks, rule, kind, r):
    X, y = blobs(rng, 28, apart=0.3)
    if r or kind == "pooled":
        y[0], y[1:3] = -1, 8  # Classes of one and of two.
    options = {"kind": kind, "ridge": r * X.var(0)}
    expected = reference.leave_one_out(getattr(reference, f"{rule}_predict"), X, y, **options)
    assert fp.leave_one_out(MODELS[rule](kind, r), X, y).predictions.tolist() == expected


@every_kind
@both_rules
@pytest.mark.filterwarnings("ignore:.*singular")
def test_leave_one_out_where_a_row_holds_up_the_rank(rng, rule, kind):
    X, y = blobs(rng, 12, apart=0.3)
    X[:, 2] = y
    X[np.unique(y, return_index=True)[1][: 1 if kind == "pooled" else 3], 2] += 0.7
    model = MODELS[rule](kind)
    assert clone(model).fit(X, y).regularization_ == 0
    expected = cross_val_predict(model, X, y, cv=LeaveOneOut())
    np.testing.assert_array_equal(fp.leave_one_out(model, X, y).predictions, expected)
    with pytest.raises(ValueError, match=r"Without row \d+.*singular"):
        fp.leave_one_out(MODELS[rule](kind, 0), X, y)
