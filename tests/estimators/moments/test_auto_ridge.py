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
from fastproto.reference.covariance import auto_ridges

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
    X = np.column_stack([X, X[:, 0] - 2 * X[:, 1]]) if seed % 2 else X
    model, ridge = fp.GaussianClassifier(kind).fit(X, y), auto_ridges(X, y, kind)
    np.testing.assert_allclose(model.class_ridges_, [*ridge.values()], rtol=1e-10)
    np.testing.assert_array_equal(model.ridge_, model.class_ridges_.max(axis=0))
    expected = reference.gaussian_distances(X, y, X[1], kind=kind, ridge=ridge)
    np.testing.assert_allclose(model.class_distances(X[1:2])[0], list(expected.values()), rtol=1e-7)


@every_kind
def test_it_is_free_of_units_and_can_be_merged(kind):
    (X, y), model = awkward(0), fp.GaussianClassifier(kind)
    expected, units = clone(model).fit(X, y).class_ridges_, np.array([1e-70, 1, 3, 1e70, -1])
    assert expected.any()
    np.testing.assert_allclose(
        clone(model).fit((X + 5) * units, y).class_ridges_, expected * units**2
    )
    np.testing.assert_allclose(clone(model).fit(X, y, np.full(240, 1e-3)).class_ridges_, expected)
    np.testing.assert_allclose(
        fp.distributed.fit(clone(model), da.from_array(X, 7), y).class_ridges_, expected
    )
    for start in range(0, 240, 7):
        model.partial_fit(X[start : start + 7], y[start : start + 7])
    np.testing.assert_allclose(model.class_ridges_, expected)


@both_rules
@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_leave_one_out_keeps_the_full_datas_ridge(rule, kind):
    X, y = (each[:40] for each in awkward(1))
    X[:, 2] *= y != 2  # No one row gives its class a direction, for which it would be refitted.
    oracle = reference.gaussian_predict if rule is fp.GaussianClassifier else reference.micd_predict
    expected = reference.leave_one_out(oracle, X, y, kind=kind, ridge=auto_ridges(X, y, kind))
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


def correlated(rng, count=6000, width=10, n_classes=8):
    """Classes that differ mainly in the thin directions of their covariances."""
    y = np.arange(count) % n_classes
    mixing = rng.normal(size=(n_classes, width, width)) * 0.06 + 1
    rows = np.einsum("nij,nj->ni", mixing[y], rng.normal(size=(count, width)))
    return rows + 0.03 * rng.normal(size=(n_classes, width))[y], y


ADDITIONS = {
    "a copy": lambda X, y, rng: X[:, 0],
    "a sum": lambda X, y, rng: X.sum(axis=1),
    "one-hot": lambda X, y, rng: np.eye(3)[rng.integers(0, 3, len(X))],
    "rare categories": lambda X, y, rng: np.eye(3)[rng.choice(3, len(X), p=[0.6, 0.399, 0.001])],
    "a flag that a class lacks": lambda X, y, rng: (rng.random(len(X)) < 0.3) & (y > 0),
}


@both_rules
@every_kind
@pytest.mark.parametrize("addition", [*ADDITIONS, 1, 2, 7])
def test_a_redundant_column_or_a_tiny_class_blurs_nothing_else(rng, rule, kind, addition):
    X, y = correlated(rng)
    plain = rule(kind).fit(X[:4000], y[:4000]).score(X[4000:], y[4000:])
    if addition in ADDITIONS:
        X = np.column_stack([X, ADDITIONS[addition](X, y, rng)])
        model = rule(kind).fit(X[:4000], y[:4000])
    else:
        tiny = 100 + X[: addition + 1]
        model = rule(kind).fit(np.r_[X[:4000], tiny[1:]], np.r_[y[:4000], [8] * addition])
        assert model.predict(tiny[:1]) == 8
    assert model.score(X[4000:], y[4000:]) > plain - 0.02
    if kind == "full":  # The data must be such that a ridge on everything would do harm.
        blurred = rule(kind, 0.3).fit(X[:4000], y[:4000])
        assert blurred.score(X[4000:], y[4000:]) < plain - 0.2


@pytest.mark.parametrize("kind", ["full", "diagonal"])
@pytest.mark.parametrize("spread", [0, 0.1])
@pytest.mark.parametrize("n_flags", [1, 20])
def test_two_narrow_classes_stay_apart_among_wide_ones(rng, kind, spread, n_flags):
    y = np.arange(3000) % 10
    telling = np.where(y < 2, y + spread * rng.normal(size=3000), rng.normal(1000 * y, 100))
    flags = (rng.random((3000, n_flags)) < 0.5) & (y[:, None] < 5)
    X = np.column_stack([telling, telling, rng.normal(size=3000), flags])
    predicted = fp.GaussianClassifier(kind).fit(X, y).predict(X[y < 2])
    np.testing.assert_array_equal(predicted, y[y < 2])


@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_a_row_that_alone_gives_its_class_a_direction_is_refitted(rng, kind):
    X, y = blobs(rng, 90, 4, apart=4)
    X[:, 3] = (y > 0) * rng.integers(0, 2, 90)
    lone = np.argmax(y == 0)
    X[lone, 3], y[-1] = 1, 3  # The class of one row makes the whole model singular.
    assert fp.leave_one_out(fp.GaussianClassifier(kind), X, y).predictions[lone] == 0
    weighted = fp.leave_one_out(fp.GaussianClassifier(kind), X, y, sample_weight=np.full(90, 2))
    assert weighted.predictions[lone] == 0
