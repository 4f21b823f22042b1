import numpy as np
import pandas as pd
import pytest
import sklearn.impute
from hypothesis import given
from hypothesis import strategies as st

import fastproto as fp
from fastproto import reference


@given(
    seed=st.integers(0, 2**32),
    k=st.sampled_from([1, 3, 50]),
    most_gaps=st.sampled_from([0.2, 0.7, 1]),
    by_distance=st.booleans(),
)
def test_against_the_oracle_with_ties_and_copies(seed, k, most_gaps, by_distance):
    random = np.random.default_rng(seed)
    X = random.choice([0.0, 1, 4, 20], (60, 3))
    X[1:][random.random((59, 3)) < random.uniform(0, most_gaps, 3)] = np.nan
    imputer = fp.KNNImputer(n_neighbors=k, weights="distance" if by_distance else "uniform")
    found = imputer.fit(X[:45]).transform(X[30:])
    np.testing.assert_allclose(found, reference.imputed(X[30:], X[:45], k, by_distance), rtol=1e-12)


def test_one_search_serves_most_gaps_and_a_rare_feature_gets_its_own(rng):
    X = rng.normal(size=(2000, 9))
    X[rng.random(X.shape) < [*[0.2] * 7, 0.97, 0]] = np.nan
    X[X[:, 8] > 1.5, 0] = np.nan  # These rows' neighbours lack the same feature.
    with fp.record_plans() as plans:
        found = fp.KNNImputer().fit_transform(X)
    assert plans[0].prototypes == 2000 and plans[0].k < 20
    assert plans[-1].prototypes == np.count_nonzero(~np.isnan(X[:, 7]))
    assert 0 < sum(plan.queries for plan in plans[1:-1]) < plans[0].queries / 2
    np.testing.assert_allclose(found, sklearn.impute.KNNImputer().fit_transform(X))


def test_a_wide_table_of_gaps_takes_no_search_for_each_feature(rng):
    X = np.where(rng.random((200, 300)) < 0.85, np.nan, rng.normal(size=(200, 300)))
    with fp.record_plans() as plans:
        found = fp.KNNImputer().fit_transform(X)
    assert len(plans) < 9
    np.testing.assert_allclose(found, sklearn.impute.KNNImputer().fit_transform(X), atol=1e-12)


def absolute_gaps(x, z, missing_values):
    return np.nansum(np.abs(x - z))


@pytest.mark.parametrize(
    "options",
    [
        {"add_indicator": True},
        {"weights": lambda distances: np.exp(-distances)},
        {"missing_values": -1, "add_indicator": True},
        {"metric": absolute_gaps},
    ],
)
def test_frames_come_out_as_from_scikit_learn(rng, options, small_blocks):
    X = pd.DataFrame(rng.random((90, 6)), columns=list("abcdef"))
    X = X.mask(rng.random(X.shape) < [0.2, 0.2, 1, 0, 0, 0], options.get("missing_values", np.nan))
    before = X.copy()
    ours, theirs = (
        module.KNNImputer(**options).set_output(transform="pandas")
        for module in (fp, sklearn.impute)
    )
    pd.testing.assert_frame_equal(ours.fit(X).prepare().transform(X), theirs.fit_transform(X))
    pd.testing.assert_frame_equal(X, before)
    if ours.add_indicator:
        np.testing.assert_array_equal(ours.indicator_.features_, theirs.indicator_.features_)


def test_an_empty_feature_may_be_kept():
    imputer = fp.KNNImputer(keep_empty_features=True)
    assert imputer.fit_transform([[1, np.nan], [2, np.nan]]).tolist() == [[1, 0], [2, 0]]
    assert imputer.get_feature_names_out().tolist() == ["x0", "x1"]
