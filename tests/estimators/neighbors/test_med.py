import numpy as np
import pytest
from support import blobs, column, estimator_options, metric_options

import fastproto as fp
from fastproto import reference
from fastproto.classifiers.med import PROTOTYPES
from fastproto.reference import rules

METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine", "mahalanobis", "p=3,w")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("prototype", PROTOTYPES)
def test_against_the_oracle(rng, small_blocks, prototype, metric):
    (X, y), queries = blobs(rng, 50), rng.normal(size=(120, 3))
    y[:2] = 7  # A class with fewer than k members.
    model = fp.MEDClassifier(prototype, 4, **estimator_options(metric, 3)).fit(X, y)
    options = {"prototype": prototype, "k": 4, **metric_options(metric, 3)}
    expected = [list(reference.med_distances(X, y, x, **options).values()) for x in queries]
    np.testing.assert_allclose(model.class_distances(queries), expected, 1e-11, 1e-14)
    np.testing.assert_array_equal(model.predict(queries), model.classes_[np.argmin(expected, 1)])
    members = rules.by_class(X, y).values()
    offered = [[rules.class_prototype(rows, x, **options) for rows in members] for x in queries[:9]]
    np.testing.assert_allclose(model.class_prototypes(queries[:9]), offered, atol=1e-14)


def test_a_tie_between_means_goes_to_the_earlier_class():
    assert fp.MEDClassifier().fit(column(1, -1), ["b", "a"]).predict([[0]]) == ["a"]


@pytest.mark.parametrize("prototype", PROTOTYPES[1:])
def test_a_tie_goes_to_the_earlier_class(engine, prototype):
    assert fp.MEDClassifier(prototype).fit(column(1, -1), ["b", "a"]).predict([[0]]) == ["a"]


@pytest.mark.parametrize("prototype", PROTOTYPES)
def test_weights_are_repeats(rng, prototype):
    (X, y), repeats = blobs(rng), rng.integers(0, 4, 60)
    model = fp.MEDClassifier(prototype, metric="seuclidean")
    expected = model.fit(X.repeat(repeats, 0), y.repeat(repeats)).class_distances(X)
    np.testing.assert_allclose(model.fit(X, y, repeats).class_distances(X), expected, atol=1e-12)


def test_fractional_weights_take_more_neighbours():
    model = fp.MEDClassifier("k_nearest", k=1).fit(column(1, 2, 6, 9), [0] * 4, [0.25, 0.5, 1, 1])
    assert model.class_prototypes([[0]]).item() == 0.25 * 1 + 0.5 * 2 + 0.25 * 6


def test_local_means_ignore_an_offset(rng):
    X, y = rng.integers(0, 9, (40, 3)), np.arange(40) % 2
    plain, moved = (
        fp.MEDClassifier("k_nearest", 3).fit(Z, y).class_distances(Z) for Z in (X, X + 1e12)
    )
    np.testing.assert_array_equal(plain, moved)


def test_discriminants(rng):
    X, y = blobs(rng)
    model = fp.MEDClassifier().fit(X, y)
    expected = -X @ model.means_.T + (model.means_**2).sum(1) / 2
    np.testing.assert_allclose(model.discriminants(X), expected, atol=1e-13)
    with pytest.raises(ValueError, match="Euclidean"):
        fp.MEDClassifier(metric="l1").fit(X, y).discriminants(X)
