"""`class_weight`. The same weights, given to the rows or to a refit, are the judge."""

import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.utils.class_weight import compute_sample_weight

import fastproto as fp

WEIGHTINGS = pytest.mark.parametrize("class_weight", ["balanced", {"b": 7, "c": 0.5}])


@pytest.fixture
def data(rng):
    y = np.repeat(list("abcd"), [31, 7, 11, 1])
    return rng.normal(size=(50, 2)) + (y == "b")[:, None], y


@WEIGHTINGS
def test_a_vote_is_scaled_by_its_class(rng, data, class_weight):
    X, y = data
    queries = rng.normal(size=(40, 2))
    weights = compute_sample_weight(class_weight, y)
    model = fp.KNeighborsClassifier(7, class_weight=class_weight).fit(X, y)
    expected = fp.KNeighborsClassifier(7).fit(X, y, weights)
    np.testing.assert_allclose(model.predict_proba(queries), expected.predict_proba(queries))
    np.testing.assert_array_equal(model.predict(queries), expected.predict(queries))
    assert (model.predict(queries) != fp.KNeighborsClassifier(7).fit(X, y).predict(queries)).any()
    lazy = fp.distributed.classify(model, da.from_array(X, 9), y, queries)
    np.testing.assert_array_equal(lazy.compute(), expected.predict(queries))

    votes = (fp.pairwise_distances(queries, X) <= 2) * weights @ (y[:, None] == np.unique(y))
    radius = fp.RadiusNeighborsClassifier(2, class_weight=class_weight).fit(X, y)
    np.testing.assert_allclose(radius.predict_proba(queries), votes / votes.sum(axis=1)[:, None])


@WEIGHTINGS
@pytest.mark.filterwarnings("ignore:Number of classes")
@pytest.mark.parametrize("groups", [None, np.arange(50) % 6])
@pytest.mark.parametrize("model", [fp.KNeighborsClassifier(6), fp.RadiusNeighborsClassifier(2.5)])
def test_leave_one_out_is_what_refits_give(data, model, groups, class_weight, small_blocks):
    X, y = data
    model = clone(model).set_params(class_weight=class_weight)
    numbers = np.arange(50) if groups is None else groups
    expected = np.zeros((50, 4))
    for rest, rows in LeaveOneGroupOut().split(X, y, numbers):
        refit = clone(model).fit(X[rest], y[rest])
        expected[np.ix_(rows, np.unique(y).searchsorted(refit.classes_))] = refit.predict_proba(
            X[rows]
        )
    np.testing.assert_allclose(fp.leave_one_out(model, X, y, groups).probabilities, expected)
    if groups is None:
        np.testing.assert_allclose(model.fit(X, y).predict_proba(None), expected)
        np.testing.assert_array_equal(
            model.predict(None), fp.leave_one_out(model, X, y).predictions
        )
    if hasattr(model, "n_neighbors"):
        lazy = fp.distributed.leave_one_out(model, da.from_array(X, 9), y, groups)
        np.testing.assert_allclose(lazy.probabilities, expected)


def test_balancing_counts_sample_weights_and_later_batches(rng, data):
    X, y = data
    weights = rng.random(50)
    totals = {label: weights[y == label].sum() for label in "abcd"}
    expected = fp.KNeighborsClassifier().fit(X, y, weights / [totals[label] for label in y])
    model = fp.KNeighborsClassifier(class_weight="balanced")
    model.partial_fit(X[:9], y[:9], None, weights[:9]).partial_fit(X[9:], y[9:], None, weights[9:])
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X))


def test_each_column_of_labels_has_its_own(data):
    X, y = data
    both = fp.KNeighborsClassifier(class_weight=[{"b": 9}, "balanced"]).fit(X, np.c_[y, y[::-1]])
    second = fp.KNeighborsClassifier(class_weight="balanced").fit(X, y[::-1])
    np.testing.assert_array_equal(both.predict_proba(X)[1], second.predict_proba(X))


def test_a_grid_over_it_takes_one_search(data):
    grid = {"class_weight": [None, "balanced", {"b": 3}], "n_neighbors": [3, 9]}
    with fp.record_plans() as plans:
        search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), grid).fit(*data)
    assert len(plans) == 1
    assert len(set(search.cv_results_["mean_test_score"])) > 3


@pytest.mark.parametrize("model", [fp.KNeighborsClassifier(1), fp.RadiusNeighborsClassifier(1)])
def test_voters_that_all_weigh_nothing_still_vote(model):
    model = clone(model).set_params(class_weight={"b": 0}).fit([[0], [9]], ["a", "b"])
    assert model.predict_proba([[9]]).tolist() == [[0, 1]]


@pytest.mark.parametrize("kind", [fp.KNeighborsClassifier, fp.RadiusNeighborsClassifier])
@pytest.mark.parametrize("bad", ["even", {"a": -1}, {"a": np.nan}, {"z": 2}, [{}, {}], 3])
def test_a_bad_one_is_refused(data, kind, bad):
    with pytest.raises(ValueError, match="class_weight"):
        kind(class_weight=bad).fit(*data)


@pytest.mark.parametrize("near", [(7, 3), (3, 7), (1, 9), (9, 2), (5, 6)])
def test_an_exact_tie_goes_to_the_earlier_class(near):
    y = np.repeat([0, 1, 0, 1], [*near, 10 * near[0], 10 * near[1]])
    X = (np.arange(len(y)) >= sum(near))[:, None] * 9.0
    for model in fp.KNeighborsClassifier(sum(near)), fp.RadiusNeighborsClassifier():
        model.set_params(class_weight="balanced").fit(X, y)
        assert (model.predict([[0]]), model.predict_proba([[0]]).tolist()) == (0, [[0.5, 0.5]])
