"""Other libraries' algorithms give the same on our neighbours as on scikit-learn's."""

import numpy as np
import pytest
from imblearn.over_sampling import SMOTE
from sklearn import neighbors as theirs
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline
from support import blobs

from fastproto import neighbors as ours


def through(make_transformer, consumer, method, X):
    pipelines = (make_pipeline(make_transformer(module), consumer) for module in (ours, theirs))
    return [getattr(pipeline, method)(X) for pipeline in pipelines]


@pytest.mark.parametrize(("metric", "eps"), [("euclidean", 0.8), ("cosine", 0.003)])
def test_dbscan(rng, metric, eps):
    X, _ = blobs(rng, 600, classes=4, apart=6)
    found, expected = through(
        lambda module: module.RadiusNeighborsTransformer(radius=eps, metric=metric),
        DBSCAN(eps, metric="precomputed"),
        "fit_predict",
        X,
    )
    assert {-1, 0, 1} <= set(expected)
    np.testing.assert_array_equal(found, expected)


def test_tsne(rng):
    """It rounds distances to float32, so the two runs are the same to the last step."""
    found, expected = through(
        lambda module: module.KNeighborsTransformer(n_neighbors=16),
        TSNE(
            perplexity=5,
            metric="precomputed",
            init="random",
            max_iter=250,
            random_state=0,
            n_jobs=1,
        ),
        "fit_transform",
        blobs(rng, 50, apart=4)[0],
    )
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_isomap(rng):
    found, expected = through(
        lambda module: module.KNeighborsTransformer(n_neighbors=12),
        Isomap(n_neighbors=12, metric="precomputed", eigen_solver="dense"),
        "fit_transform",
        blobs(rng, 120)[0],
    )
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_smote(rng):
    X, y = rng.normal(size=(200, 4)), np.arange(200) < 30
    found, expected = (
        SMOTE(k_neighbors=module.NearestNeighbors(n_neighbors=6), random_state=0).fit_resample(
            X, y
        )[0]
        for module in (ours, theirs)
    )
    assert len(found) == 340
    np.testing.assert_array_equal(found, expected)
