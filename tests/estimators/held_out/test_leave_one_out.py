import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import neighbors
from sklearn.base import clone
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import blobs, column, estimator_options, metric_options

import fastproto as fp
from fastproto import reference
from fastproto._estimators.moments.quadratic_predictor import QuadraticPredictor
from fastproto.classifiers.med import PROTOTYPES


@pytest.fixture
def data(rng):
    X, y = blobs(rng, 45, apart=0.5)
    y[0], y[1:3] = -1, 8  # Classes of one and of two.
    return X, y


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "W matrix", "p=0.5"])
@pytest.mark.parametrize("prototype", PROTOTYPES)
def test_med_equals_refitting(data, small_blocks, prototype, metric):
    result = fp.leave_one_out(fp.MEDClassifier(prototype, 3, **estimator_options(metric, 3)), *data)
    options = {"prototype": prototype, "k": 3, **metric_options(metric, 3)}
    expected = reference.leave_one_out(reference.med_predict, *data, **options)
    assert result.predictions.tolist() == expected
    assert result.error == np.mean(expected != data[1])
    np.testing.assert_array_equal(result.confusion, confusion_matrix(data[1], expected))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_the_vote_equals_refitting(data, small_blocks, weights):
    options = {"n_neighbors": 4, "weights": weights, "tie_break": "nearest"}
    result = fp.leave_one_out(fp.KNeighborsClassifier(**options), *data)
    expected = reference.leave_one_out(reference.knn_predict, *data, **options)
    assert result.predictions.tolist() == expected


@pytest.mark.parametrize("prototype", PROTOTYPES)
@pytest.mark.parametrize("seed", range(12))
def test_ties_fall_as_in_a_refit(prototype, seed):
    random, model = np.random.default_rng(seed), fp.MEDClassifier(prototype, 2)
    X, y = random.integers(0, 3, (11, 2)), random.integers(0, 3, 11)
    expected = cross_val_predict(model, X, y, cv=LeaveOneOut())
    np.testing.assert_array_equal(fp.leave_one_out(model, X, y).predictions, expected)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (fp.KNeighborsClassifier(weights="distance"), "n_neighbors"),
        (fp.MEDClassifier("k_nearest"), "k"),
    ],
)
def test_the_curve_equals_one_run_for_each_k(data, small_blocks, model, name):
    ks = [9, 1, 2, 30, 2]
    curve = fp.leave_one_out_curve(model, *data, ks)
    errors = [fp.leave_one_out(model.set_params(**{name: k}), *data).error for k in ks]
    assert (curve.ks.tolist(), curve.errors.tolist()) == (ks, errors)
    assert curve.best_k == min(zip(errors, ks, strict=True))[1]
    assert not hasattr(model, "classes_")


def test_small_cases():
    curve = fp.leave_one_out_curve(
        fp.KNeighborsClassifier(), column(0, 1, 3, 10, 12), list("aabbb"), [1, 3]
    )
    assert curve.errors.tolist() == [1 / 5, 3 / 5]
    result = fp.leave_one_out(fp.MEDClassifier(), column(0, 4, 6, 7), [0, 0, 1, 1])
    assert result.predictions.tolist() == [0, 1, 1, 1]


def test_misuse(data):
    with pytest.raises(TypeError, match="cross_val_predict"):
        fp.leave_one_out(neighbors.KNeighborsClassifier(), *data)
    with pytest.raises(ValueError, match="no k to vary"):
        fp.leave_one_out_curve(fp.MEDClassifier(), *data)
    with pytest.raises(ValueError, match="only 44 other"):
        fp.leave_one_out_curve(fp.KNeighborsClassifier(), *data, ks=[45])
    with pytest.raises(ValueError, match="at least one k"):
        fp.leave_one_out_curve(fp.KNeighborsClassifier(), *data, ks=[])


def refitted(model, X, y):
    def without(row):
        return clone(model).fit(np.delete(X, row, 0), np.delete(y, row)).predict(X[[row]])[0]

    return [without(row) for row in range(len(X))]


def test_an_exact_tie_under_a_pooled_covariance():
    X = column(22, 20, 21, 20, 24, 21, 20, 22, 27, 21, 25, 21, 21, 24, 24, 25, 27)
    y = [0, 1, 1, 1, 3, 0, 1, 1, 5, 1, 3, 0, 2, 5, 4, 5, 6]
    predictions = fp.leave_one_out(fp.GaussianClassifier("pooled"), X, y).predictions
    assert predictions[15] == 3
    assert predictions.tolist() == refitted(fp.GaussianClassifier("pooled"), X, y)


@pytest.mark.filterwarnings("ignore:.*singular")
@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize(
    "model",
    [
        fp.MEDClassifier(),
        fp.MEDClassifier(metric="sqeuclidean"),
        *map(fp.MICDClassifier, ("full", "diagonal", "pooled")),
        *map(fp.GaussianClassifier, ("full", "diagonal", "pooled")),
    ],
    ids=repr,
)
@given(seed=st.integers(0, 2**32), width=st.integers(1, 2), classes=st.integers(2, 4))
def test_small_integers_tie_as_in_a_refit(model, offset, seed, width, classes):
    X = np.random.default_rng(seed).integers(0, 5, (13, width)) + offset
    y = np.arange(13) % classes
    assume(not getattr(clone(model).fit(X, y), "regularization_", 0))  # It would keep its value.
    assert fp.leave_one_out(model, X, y).predictions.tolist() == refitted(model, X, y)


@pytest.mark.filterwarnings("ignore:.*singular")
@pytest.mark.parametrize("rule", [fp.MICDClassifier, fp.GaussianClassifier])
@pytest.mark.parametrize("width", [1, 9])
def test_classes_of_two_rows_are_refitted_all_at_once(rng, monkeypatch, rule, width):
    X, y = blobs(rng, 61, width, classes=30)
    X *= np.geomspace(1e-80, 1e80, width)
    expected, made, make = refitted(rule("diagonal"), X, y), [], QuadraticPredictor.__init__
    monkeypatch.setattr(QuadraticPredictor, "__init__", lambda *given: made.append(make(*given)))
    assert fp.leave_one_out(rule("diagonal"), X, y).predictions.tolist() == expected
    assert len(made) == 1
