import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import fastproto as fp
from fastproto import reference


@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([1, 9, 70]),
    n_values=st.sampled_from([1, 3, 100]),
    metric=st.sampled_from(["euclidean", "manhattan", "chebyshev", "hamming"]),
    n_candidates=st.sampled_from([1, 4, 1024]),
    hold=st.sampled_from([np.asarray, csr_array]),
)
def test_against_the_oracle_with_ties_and_copies(seed, count, n_values, metric, n_candidates, hold):
    random = np.random.default_rng(seed)
    X = random.integers(0, n_values, (count, 3))
    first = int(random.integers(count))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastproto.centers._CANDIDATES", n_candidates)
        found = fp.k_centers(hold(X), count, metric=metric, first=first)
    assert found.tolist() == reference.k_centers(X.tolist(), count, first, metric=metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "gower", "jaccard"])
def test_most_distances_are_never_taken(rng, metric):
    X = (
        rng.normal(size=(20_000, 6))
        if metric != "jaccard"
        else csr_array(rng.random((20_000, 300)) < 0.03)
    )
    with fp.record_plans() as plans:
        found = fp.k_centers(X, 300, metric=metric)
    assert 0 < sum(plan.queries * plan.prototypes for plan in plans) < 20_000 * 300
    distances = fp.pairwise_distances(X[found], X, metric)
    np.testing.assert_array_equal(np.minimum.accumulate(distances).argmax(axis=1)[:-1], found[1:])


@pytest.mark.parametrize(
    "bad", [{"n": 0}, {"n": 4}, {"first": 3}, {"first": -1}, {"metric": "inner_product"}]
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}[ =]"):
        fp.k_centers([[0], [1], [2]], **{"n": 2} | bad)
