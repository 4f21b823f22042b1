import numpy as np
import pytest
from sklearn.base import clone
from support import blobs, column

import fastproto as fp

MODELS = [
    fp.MEDClassifier(),
    fp.MEDClassifier(metric="mahalanobis"),
    fp.MICDClassifier(regularization=0),
    fp.MICDClassifier("diagonal"),
    fp.GaussianClassifier("pooled", priors=[0.2, 0.3, 0.5]),
]
every_model = pytest.mark.parametrize("model", MODELS, ids=repr)


@every_model
@pytest.mark.parametrize("batch", [1, 7])
def test_batches_end_at_one_fit(rng, model, batch):
    (X, y), weights = blobs(rng, 90), rng.integers(0, 4, 90)
    labels, weights[0] = np.array(["a", "bb", "ccc"])[np.sort(y)[::-1]].tolist(), 1
    streamed = clone(model)
    for start in range(0, 90, batch):
        part = slice(start, start + batch)
        streamed.partial_fit(X[part], labels[part], sample_weight=weights[part])
    whole = clone(model).fit(X.repeat(weights, 0), np.repeat(labels, weights))
    assert streamed.classes_.tolist() == ["a", "bb", "ccc"]
    np.testing.assert_allclose(streamed.class_distances(X), whole.class_distances(X), rtol=1e-10)


def test_a_large_offset():
    model = (
        fp.MICDClassifier().partial_fit(1e9 + column(0, 1), [0, 0]).partial_fit([[1e9 + 2]], [0])
    )
    assert (model.means_.item(), model.covariances_.item()) == (
        1e9 + 1,
        pytest.approx(2 / 3, 1e-15),
    )


@every_model
def test_a_listed_class_without_rows_never_wins(rng, model):
    X, y = blobs(rng, classes=2)
    model = clone(model).partial_fit(X, y + 1, classes=[2, 0, 1])
    assert np.isposinf(model.class_distances(X)[:, 0]).all()
    assert set(model.predict(X)) == {1, 2}


@every_model
def test_a_rejected_batch_changes_nothing(rng, small_blocks, model):
    X, y = blobs(rng, 300)
    model = clone(model).partial_fit(X, y, classes=[0, 1, 2])
    expected, spoilt = model.class_distances(X), X.copy()
    spoilt[-1, -1] = np.nan
    for message, batch in {
        "row 299": (spoilt, y),
        "features": (X[:, :2], y),
        "class 3": (X, y + 1),
        "sorted": (X, y.astype(str)),
        "not the same": (X, y, [0, 1, 2, 3]),
        "negative": (X, y, None, -np.ones(300)),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            model.partial_fit(*batch)
    np.testing.assert_array_equal(model.class_distances(X), expected)


@pytest.mark.parametrize("model", MODELS[1:3], ids=repr)
def test_too_few_rows_so_far_is_an_error_at_prediction(model):
    model = clone(model).partial_fit([[0, 0], [1, 1]], [0, 0])
    with pytest.raises(ValueError, match="singular"):
        model.predict([[0, 0]])


def test_fractional_labels_are_not_judged_by_one_batch(rng):
    X, y, model = rng.normal(size=(300, 2)), np.arange(300) % 20 + 0.5, fp.GaussianClassifier()
    for start in range(0, 300, 30):
        model.partial_fit(X[start : start + 30], y[start : start + 30])
    np.testing.assert_allclose(model.covariances_, clone(model).fit(X, y).covariances_)
