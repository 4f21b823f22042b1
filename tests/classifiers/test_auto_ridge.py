"""What `regularization="auto"` adds when a covariance is singular."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import load_digits
from support import blobs

import fastproto as fp
from fastproto import reference
from fastproto.reference.covariance import auto_ridge

pytestmark = pytest.mark.filterwarnings("ignore:.*singular")
both_rules = pytest.mark.parametrize("rule", [fp.MICDClassifier, fp.GaussianClassifier])
every_kind = pytest.mark.parametrize("kind", ["full", "diagonal", "pooled"])


def awkward(seed):
    """Plain features, a flag that one class lacks, the class itself, and a class of one row."""
    random = np.random.default_rng(seed)
    X, y = blobs(random, 240, 5)
    X[:, 2] = (random.random(240) < np.array([0, 0.4, 0.02])[y]) * 7
    X[:, 3], X[:, 4], y[0] = y, X[:, 4] * 10.0**y, 3
    return X, y


@given(seed=st.integers(0, 2**32), kind=st.sampled_from(["full", "diagonal"]))
def test_against_the_oracle(seed, kind):
    X, y = awkward(seed)
    model, ridge = fp.GaussianClassifier(kind).fit(X, y), auto_ridge(X, y)
    np.testing.assert_allclose(model.ridge_, ridge, rtol=1e-10)
    expected = reference.gaussian_distances(X, y, X[1], kind=kind, ridge=ridge)
    np.testing.assert_allclose(model.class_distances(X[1:2])[0], list(expected.values()), rtol=1e-7)


@every_kind
def test_it_is_free_of_units_and_can_be_merged(kind):
    (X, y), model = awkward(0), fp.GaussianClassifier(kind)
    expected, units = clone(model).fit(X, y).ridge_, np.array([1e-70, 1, 3, 1e70, -1])
    assert expected.all()
    np.testing.assert_allclose(clone(model).fit((X + 5) * units, y).ridge_, expected * units**2)
    np.testing.assert_allclose(clone(model).fit(X, y, np.full(240, 1e-3)).ridge_, expected)
    np.testing.assert_allclose(
        fp.distributed.fit(clone(model), da.from_array(X, 7), y).ridge_, expected
    )
    for start in range(0, 240, 7):
        model.partial_fit(X[start : start + 7], y[start : start + 7])
    np.testing.assert_allclose(model.ridge_, expected)


@both_rules
@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_leave_one_out_keeps_the_full_datas_ridge(rule, kind):
    X, y = (each[:40] for each in awkward(1))
    oracle = reference.gaussian_predict if rule is fp.GaussianClassifier else reference.micd_predict
    expected = reference.leave_one_out(oracle, X, y, kind=kind, ridge=auto_ridge(X, y))
    assert fp.leave_one_out(rule(kind), X, y).predictions.tolist() == expected


@both_rules
@every_kind
@pytest.mark.parametrize(
    ("centres", "spreads"),
    [
        ([0, 1, 20], [0.1, 0.1, 0.1]),
        ([0, 1, 1e6], [0.1, 0.1, 0.1]),
        ([0, 1, 20], [0.1, 0.1, 0.001]),
        ([0, 1, 20], [0.1, 0.1, 0]),
        ([0, 1, 100], [0.1, 0.1, 1]),
        ([0, 1, 1000], [0, 0, 0]),
    ],
)
def test_an_easy_problem_stays_easy(rng, rule, kind, centres, spreads):
    y = np.repeat([0, 1, 2], [600, 300, 100])
    telling = np.take(centres, y) + np.take(spreads, y) * rng.normal(size=1000)
    X = np.column_stack([telling, rng.integers(0, 2, 1000) * (y < 2)])
    assert rule(kind).fit(X, y).score(X, y) == 1


def test_it_suits_pixels():
    X, y = load_digits(return_X_y=True)
    assert fp.leave_one_out(fp.GaussianClassifier(), X, y).error < 0.012


def test_a_number_is_a_multiple_of_the_overall_variance():
    X, y = awkward(0)
    model = fp.GaussianClassifier(regularization=0.2).fit(X, y)
    np.testing.assert_allclose(model.ridge_, 0.2 * X.var(axis=0))
