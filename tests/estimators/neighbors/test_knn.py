import numpy as np
import pytest
from sklearn import neighbors
from support import blobs, column

import fastproto as fp
from fastproto import reference


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: np.exp(-d)])
@pytest.mark.parametrize("outputs", [1, 2])
def test_it_replaces_scikit_learn(rng, small_blocks, weights, outputs):
    (X, y), queries = blobs(rng, 200), rng.normal(size=(150, 3))
    y = y if outputs == 1 else np.column_stack([y, y[::-1] + 5])
    options = {"n_neighbors": 4, "weights": weights, "p": 1, "algorithm": "kd_tree"}
    ours = fp.KNeighborsClassifier(**options).fit(X, y)
    theirs = neighbors.KNeighborsClassifier(**options).fit(X, y)
    for asked in (queries, None):
        np.testing.assert_array_equal(ours.predict(asked), theirs.predict(asked))
        np.testing.assert_allclose(ours.predict_proba(asked), theirs.predict_proba(asked))
        np.testing.assert_allclose(ours.kneighbors(asked, 7), theirs.kneighbors(asked, 7))
        for mode in ("connectivity", "distance"):
            graphs = (
                model.kneighbors_graph(asked, mode=mode).toarray() for model in (ours, theirs)
            )
            np.testing.assert_allclose(*graphs)
    if outputs == 1:
        assert ours.score(None, y) == theirs.score(None, y)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("tie_break", ["first", "nearest"])
def test_tied_votes_against_the_oracle(rng, weights, tie_break):
    X, y, queries = rng.integers(0, 6, (40, 2)), rng.integers(0, 4, 40), rng.integers(0, 6, (50, 2))
    options = {"n_neighbors": 4, "weights": weights, "tie_break": tie_break}
    predicted = fp.KNeighborsClassifier(**options).fit(X, y).predict(queries)
    assert predicted.tolist() == [reference.knn_predict(X, y, x, **options) for x in queries]


def test_an_exact_match_takes_the_vote():
    model = fp.KNeighborsClassifier(3, weights="distance").fit(column(5, 6, 4), list("baa"))
    assert model.predict_proba([[5]]).tolist() == [[0, 1]]


@pytest.mark.parametrize("labels", ["ab", "ba"])
def test_a_tied_vote_can_go_to_the_nearest(labels):
    model = fp.KNeighborsClassifier(2, tie_break="nearest").fit(column(1, -2), list(labels))
    assert model.predict([[0]]) == [labels[0]]


def test_sample_weight_scales_votes():
    model = fp.KNeighborsClassifier(3).fit(column(0, 1, 2), list("aab"), [1, 1, 6])
    assert model.predict_proba([[0]]).tolist() == [[0.25, 0.75]]
