"""Other libraries' algorithms give the same on our neighbours as on scikit-learn's."""

import numpy as np
import pytest
import sklearn.neighbors
from imblearn import over_sampling, under_sampling
from imblearn.over_sampling import SMOTE
from sklearn import neighbors as theirs
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline
from support import assert_same, blobs

import fastproto as fp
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


@pytest.mark.parametrize(
    ("sampler", "argument", "name", "k"),
    [
        (
            under_sampling.CondensedNearestNeighbour(random_state=0),
            "n_neighbors",
            "KNeighborsClassifier",
            1,
        ),
        (
            under_sampling.OneSidedSelection(random_state=0),
            "n_neighbors",
            "KNeighborsClassifier",
            1,
        ),
        (
            under_sampling.NeighbourhoodCleaningRule(
                edited_nearest_neighbours=under_sampling.EditedNearestNeighbours()
            ),
            "n_neighbors",
            "KNeighborsClassifier",
            3,
        ),
        (under_sampling.EditedNearestNeighbours(), "n_neighbors", "NearestNeighbors", 4),
        (under_sampling.AllKNN(), "n_neighbors", "NearestNeighbors", 4),
        (under_sampling.NearMiss(), "n_neighbors", "NearestNeighbors", 3),
        (over_sampling.ADASYN(random_state=0), "n_neighbors", "NearestNeighbors", 6),
        (over_sampling.BorderlineSMOTE(random_state=0), "m_neighbors", "NearestNeighbors", 11),
    ],
)
def test_imbalanced_learns_samplers(rng, sampler, argument, name, k):
    X, y = rng.normal(size=(120, 3)), (np.arange(120) % 4 == 0).astype(int)
    ours, theirs = (
        clone(sampler)
        .set_params(**{argument: getattr(module, name)(n_neighbors=k)})
        .fit_resample(X, y)
        for module in (fp, sklearn.neighbors)
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "name", [*(name for name in fp.neighbors.__all__ if "Neighbors" in name), "LocalOutlierFactor"]
)
def test_isinstance_takes_ours_for_scikit_learns(name):
    assert isinstance(getattr(fp, name)(), getattr(sklearn.neighbors, name))
