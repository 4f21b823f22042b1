"""`partial_fit` for the estimators that keep their rows."""

import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone
from support import blobs

import fastproto as fp

CLASSIFIERS = [
    fp.KNeighborsClassifier(3, weights="distance"),
    fp.KNeighborsClassifier(3, metric="mahalanobis"),
    fp.KNeighborsClassifier(3, metric="yule"),
    *(fp.MEDClassifier(kind, k=2) for kind in ("nearest", "furthest", "k_nearest")),
    fp.MEDClassifier("nearest", metric="seuclidean"),
]
BATCHES = slice(0, 12), slice(12, 13), slice(13, 40), slice(40, 60)


def scores(model, X):
    return (getattr(model, "class_distances", None) or model.predict_proba)(X)


@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_batches_give_the_model_of_one_fit(rng, model):
    X, y = blobs(rng)
    X[:12], labels = X[:12].astype("f4"), np.array(["b", "c", "d"], object)[y]
    X[X < 0], labels[45:] = 0, "a"  # This class comes late, and sorts first.
    weights = np.where(np.arange(60) < 12, 1, rng.integers(0, 3, 60))
    weights[12], streamed = 0, clone(model).partial_fit(X[:12].astype("f4"), labels[:12])
    for batch in BATCHES[1:]:
        streamed = pickle.loads(pickle.dumps(streamed)) if batch.start == 13 else streamed
        streamed.partial_fit(X[batch], labels[batch], sample_weight=weights[batch])
    whole = clone(model).fit(X, labels, weights)
    assert streamed.classes_.tolist() == whole.classes_.tolist()
    np.testing.assert_array_equal(scores(streamed, X + 0.1), scores(whole, X + 0.1))


@pytest.mark.parametrize("first", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("model", [fp.KNeighborsRegressor(2), fp.KNeighborsClassifier(2)])
def test_several_outputs_and_sparse_batches(rng, first, model):
    X = rng.integers(1, 9, (60, 9)) * (rng.random((60, 9)) < 0.25)
    y = rng.integers(0, 4, (60, 2))
    streamed = clone(model).fit(first(X[:12]), y[:12])
    for batch, kind in zip(BATCHES[1:], (np.asarray, scipy.sparse.coo_matrix, first), strict=True):
        streamed.partial_fit(kind(X[batch]), y[batch])
    assert streamed.n_samples_fit_ == 60
    np.testing.assert_array_equal(streamed.predict(None), clone(model).fit(X, y).predict(None))
    with pytest.raises(ValueError, match="the earlier"):
        streamed.partial_fit(X[:2], y[:2, 0])


@pytest.mark.parametrize("model", [fp.KNeighborsClassifier(1), fp.MEDClassifier("nearest")])
def test_a_bad_batch_changes_nothing(model):
    frame = pd.DataFrame({"a": [0.0, 9.0], "b": [0.0, 9.0]})
    model = clone(model).partial_fit(frame, [0, 1], classes=[2, 1, 0])
    for arguments, words in (
        (([[1, 1], [1, np.nan]], [2, 2]), "NaN"),
        (([[1, 1, 1]], [2]), "3 features"),
        ((frame[["b", "a"]], [2, 2]), "feature names"),
        (([[1, 1]], [3]), "class 3, which `classes` does not list"),
        (([[1, 1]], [2], [0, 1, 2, 3]), "not the same"),
        (([[1, 1]], [2], None, [-1]), "negative"),
    ):
        with pytest.raises(ValueError, match=words):
            model.partial_fit(*arguments)
    with pytest.raises(ValueError, match="parameters changed"):
        copy.copy(model).set_params(metric="nan_euclidean").partial_fit([[1, 1]], [2])
    assert model.classes_.tolist() == [0, 1, 2] and model.predict([[1, 1]]) == 0
    assert model.partial_fit([[1, 1]], [2]).predict([[1, 1]]) == 2
    assert model.feature_names_in_.tolist() == ["a", "b"]


def test_copies_of_a_model_grow_apart():
    model = fp.KNeighborsRegressor(1).fit([[0]] * 8, [0] * 8).partial_fit([[1]], [1])
    twin = copy.copy(model)
    model.partial_fit([[5]], [50]), twin.partial_fit([[-5]], [-50])
    assert model.predict([[5], [-5]]).tolist() == [50, 0]
    assert twin.predict([[5], [-5]]).tolist() == [1, -50]


def test_a_batch_seldom_copies_the_earlier_rows(rng):
    X, y = rng.random((10_000, 100)), np.arange(10_000) % 2
    model = fp.KNeighborsClassifier().fit(X, y).partial_fit(X[:5], y[:5])
    tracemalloc.start()
    for _ in range(20):
        model.partial_fit(X[:5], y[:5])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 10


def test_precomputed_distances_take_no_batches():
    assert not hasattr(fp.KNeighborsRegressor(metric="precomputed"), "partial_fit")
