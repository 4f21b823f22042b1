import numpy as np
import pytest
import sklearn.neighbors
from scipy.sparse import csr_array
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from support import blobs

import fastproto as fp


@pytest.mark.parametrize("hold", [np.asarray, np.float32, csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(
    "options", [{}, {"shrink_threshold": 0.7}, {"priors": "empirical"}, {"priors": [0.6, 0.1, 0.3]}]
)
def test_everything_is_as_in_scikit_learn(rng, hold, metric, options):
    X, y = blobs(rng, 200, 40, apart=0.4)
    X = np.float32(X * (rng.random(X.shape) < np.r_[[0.9] * 3, [0.05] * 37])).astype(float)
    ours = fp.NearestCentroid(metric, **options).fit(hold(X[:170]), y[:170])
    theirs = sklearn.neighbors.NearestCentroid(metric, **options).fit(X[:170], y[:170])
    for name in "centroids_", "deviations_", "within_class_std_dev_", "class_prior_":
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-12)
    for name in "predict", "decision_function", "predict_proba":
        assert hasattr(ours, name) == hasattr(theirs, name)
        if hasattr(ours, name):
            np.testing.assert_allclose(
                getattr(ours, name)(hold(X)), getattr(theirs, name)(X), atol=1e-9
            )


def test_it_predicts_as_the_oracle_does(rng):
    X, y = blobs(rng)
    expected = [fp.reference.med_predict(X, y, row) for row in X]
    assert fp.NearestCentroid().fit(X, y).predict(X).tolist() == expected


@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
def test_leave_one_out_refits_it(rng, wrap):
    X, y = blobs(rng, apart=0.5)
    model = wrap(fp.NearestCentroid(shrink_threshold=0.5))
    options = {"groups": np.arange(60) % 4, "cv": LeaveOneGroupOut()}
    result = fp.leave_one_out(model, X, y, options["groups"])
    np.testing.assert_array_equal(result.predictions, cross_val_predict(model, X, y, **options))
    np.testing.assert_allclose(
        result.probabilities, cross_val_predict(model, X, y, method="predict_proba", **options)
    )


def test_priors_go_by_name():
    model = fp.NearestCentroid(priors={"b": 0.9, "a": 0.1}).fit([[0], [1], [5]], list("aab"))
    assert model.class_prior_.tolist() == [0.1, 0.9]
