import numpy as np
import pytest
import sklearn.neighbors
from hypothesis import given
from hypothesis import strategies as st

import fastproto as fp
from fastproto import reference


@pytest.mark.filterwarnings("ignore:Duplicate values")
@given(
    seed=st.integers(0, 2**32),
    k=st.sampled_from([1, 4, 20]),
    metric=st.sampled_from(["euclidean", "manhattan", "chebyshev"]),
)
def test_against_the_oracle_with_ties_and_copies(seed, k, metric):
    rows, queries = np.split(np.random.default_rng(seed).integers(0, 6, (50, 3)), [40])
    model = fp.LocalOutlierFactor(k, metric=metric, novelty=True).fit(rows)
    for found, asked in (
        (model.negative_outlier_factor_, None),
        (model.score_samples(queries), queries),
    ):
        np.testing.assert_allclose(
            -found, reference.outlier_factors(rows, k, asked, metric=metric), rtol=1e-12
        )


@pytest.mark.parametrize("contamination", ["auto", 0.1])
def test_it_marks_the_rows_that_scikit_learn_does(rng, contamination, small_blocks):
    X, queries = rng.standard_t(2, (2, 400, 3))
    for novelty in False, True:
        ours, theirs = (
            module.LocalOutlierFactor(contamination=contamination, novelty=novelty)
            for module in (fp, sklearn.neighbors)
        )
        marks = [
            each.fit(X).predict(queries) if novelty else each.fit_predict(X)
            for each in (ours, theirs)
        ]
        np.testing.assert_array_equal(*marks)
        assert ours.offset_ == pytest.approx(theirs.offset_)


def test_a_row_that_shares_no_feature_with_the_others_is_an_outlier():
    X = [[0, np.nan], [1, np.nan], [2, np.nan], [np.nan, 0]]
    model = fp.LocalOutlierFactor(1, metric="nan_euclidean", contamination=0.25)
    assert model.fit_predict(X).tolist() == [1, 1, 1, -1]


@pytest.mark.parametrize(
    "bad", [{"contamination": 0.6}, {"metric": "inner_product"}, {"n_neighbors": 0}]
)
def test_a_bad_parameter_leaves_the_model_as_it_was(bad):
    model = fp.LocalOutlierFactor(1).fit([[0], [1], [5]])
    with pytest.raises(ValueError, match=next(iter(bad))):
        model.set_params(**bad).fit([[0], [1]])
    assert len(model.negative_outlier_factor_) == 3
