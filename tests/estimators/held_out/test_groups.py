"""Leave-one-out by groups and with weights, beside real refits."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from support import assert_same, blobs, classifiers, column

import fastproto as fp
from fastproto import reference
from fastproto._estimators.moments import fit_spec

pytestmark = pytest.mark.filterwarnings("ignore:.*singular")

KINDS = ("full", "diagonal", "pooled")
BY_MOMENTS = [
    *(fp.MEDClassifier(metric=name) for name in ("euclidean", "cosine", "manhattan", "canberra")),
    *(rule(kind) for rule in (fp.MICDClassifier, fp.GaussianClassifier) for kind in KINDS),
    *(fp.GaussianClassifier(kind, 0.2) for kind in KINDS),
]
BY_NEIGHBORS = [
    *(fp.MEDClassifier(kind, 2) for kind in ("nearest", "furthest", "k_nearest")),
    fp.KNeighborsClassifier(3),
    fp.KNeighborsClassifier(4, weights="distance", tie_break="nearest"),
]
ESTIMATED = [
    fp.MEDClassifier(metric="seuclidean"),
    fp.MEDClassifier("k_nearest", metric="mahalanobis"),
    fp.KNeighborsClassifier(3, metric="seuclidean"),
]
OTHERS = [
    fp.KNeighborsClassifier(3, metric="sokalsneath"),
    fp.RadiusNeighborsClassifier(1.1, outlier_label="most_frequent"),
    fp.KNeighborsRegressor(3, weights="distance"),
    fp.CDWClassifier(max_iter=2),
    fp.PrototypeClassifier(5, max_iter=0),
]
few = settings(max_examples=8)


def refitted(model, X, y, groups, weights=None):
    params = {} if weights is None else {"sample_weight": weights}
    cv = LeaveOneOut() if groups is None else LeaveOneGroupOut()
    return cross_val_predict(model, X, y, groups=groups, cv=cv, params=params)


def grouped(seed, is_whole, count=36):
    """Small groups, one that holds a whole class, and one that holds most of another."""
    random = np.random.default_rng(seed)
    X, y = blobs(random, count, 2, apart=0.7)
    groups = random.integers(0, 7, count)
    y[:3], groups[:3] = 3, 7
    groups[np.flatnonzero(y == seed % 3)[2:]] = 8 if seed % 2 else groups[3]
    return (np.rint(2 * X) if is_whole else X), y, groups


@pytest.mark.parametrize("model", [*BY_MOMENTS, *BY_NEIGHBORS, *ESTIMATED, *OTHERS], ids=repr)
@few
@given(seed=st.integers(0, 2**32), ties=st.booleans())
def test_it_equals_leave_one_group_out(model, seed, ties):
    X, y, groups = grouped(seed, ties and model not in ESTIMATED)
    found = fp.leave_one_out(model, X, y, groups).predictions
    np.testing.assert_array_equal(found, refitted(model, X, y, groups))


@pytest.mark.parametrize("model", BY_MOMENTS, ids=repr)
@pytest.mark.parametrize("offset", [0, 1e9])
def test_many_small_groups_are_subtracted_and_tie_as_in_a_refit(rng, small_blocks, model, offset):
    X, y = rng.integers(0, 4, (90, 2)) + offset, np.arange(90) % 3
    groups = rng.permutation(90) // 2
    if getattr(model, "metric", "") != "cosine" or not offset:
        found = fp.leave_one_out(model, X, y, groups).predictions
        np.testing.assert_array_equal(found, refitted(model, X, y, groups))


def margins_by_refits(model, X, y, groups, weights=None):
    margins = np.empty(len(y))
    for rest, held in LeaveOneGroupOut().split(X, y, groups):
        fitted = clone(model).fit(X[rest], y[rest], *([] if weights is None else [weights[rest]]))
        has_shares = hasattr(fitted, "predict_proba")
        found = (fitted.predict_proba if has_shares else fitted.class_distances)(X[held])
        for row, scores in zip(held, found, strict=True):
            scores = dict(zip(fitted.classes_, scores, strict=True))
            if has_shares:
                margins[row] = scores.pop(y[row], 0) - max(scores.values())
            else:
                margins[row] = reference.margin(scores, y[row])
    return margins


@pytest.mark.parametrize("model", [*BY_MOMENTS[:3], *BY_MOMENTS[4:]], ids=repr)
def test_no_refit_is_needed_for_small_groups_of_plain_data(rng, monkeypatch, model):
    (X, y), groups, weights = blobs(rng, 90), rng.integers(0, 20, 90), rng.uniform(0.5, 2, 90)
    monkeypatch.setattr(fit_spec, "_refit", None)
    found = fp.leave_one_out(model, X, y, groups, weights).margins
    np.testing.assert_allclose(found, margins_by_refits(model, X, y, groups, weights), atol=1e-10)


@pytest.mark.parametrize("model", BY_MOMENTS, ids=repr)
def test_a_group_that_dwarfs_the_rest_of_its_class_costs_no_accuracy(rng, model):
    (X, y), groups = blobs(rng, 90), np.arange(90) // 6
    X[:6] *= 1e9
    found = fp.leave_one_out(model, X, y, groups).margins
    np.testing.assert_allclose(found[:6], margins_by_refits(model, X, y, groups)[:6], atol=1e-9)
    X[:6] /= 1e9
    for heavy in (1e9, 1e13):  # The first spoils a subtraction's digits, but not its winner.
        weights = np.where(groups == 0, heavy, 1)
        found = fp.leave_one_out(model, X, y, groups, weights).margins
        expected = margins_by_refits(model, X, y, groups, weights)
        np.testing.assert_allclose(found[:6], expected[:6], rtol=0, atol=1e-10)


@pytest.mark.parametrize("model", [*classifiers()[:10], OTHERS[1]], ids=repr)
@pytest.mark.parametrize("by_group", [False, True])
def test_margins(rng, small_blocks, model, by_group):
    X, y = blobs(rng, 45, 2, apart=0.5)
    groups = np.arange(45) // (1 + 2 * by_group)
    model = fp.RadiusNeighborsClassifier(3) if model is OTHERS[1] else model
    result = fp.leave_one_out(model, X, y, groups if by_group else None)
    X[:], expected = 0, margins_by_refits(model, X, y, groups)  # Later edits do not reach them.
    np.testing.assert_allclose(pickle.loads(pickle.dumps(result)).margins, expected, atol=1e-10)
    assert len(result) == 4


def test_margins_at_their_limits():
    result = fp.leave_one_out(
        fp.MEDClassifier("nearest"), column(0, 0, 0, 5, 5, 9), [0, 0, 1, 2, 2, 3]
    )
    assert result.margins.tolist() == [0, 0, -1, 1, 1, -1]
    X, y = column(1, 2, 3, -4, -5), [0, 0, 0, 1, 1]
    margins = fp.leave_one_out(fp.MEDClassifier(metric="inner_product"), X, y).margins
    assert margins.tolist() == [1] * 5


@pytest.mark.parametrize("model", [*BY_MOMENTS[:10], *BY_NEIGHBORS], ids=repr)
@pytest.mark.parametrize("by_group", [False, True])
def test_weights(rng, model, by_group):
    (X, y), weights = blobs(rng, 48, 2, apart=0.5), rng.choice([0, 0.5, 1, 3], 48)
    groups = rng.integers(0, 9, 48) if by_group else None
    result, kept = fp.leave_one_out(model, X, y, groups, weights), weights > 0
    np.testing.assert_array_equal(result.predictions, refitted(model, X, y, groups, weights))
    np.testing.assert_allclose(
        result.confusion, confusion_matrix(y, result.predictions, sample_weight=weights)
    )
    deleted = fp.leave_one_out(
        model, X[kept], y[kept], groups[kept] if by_group else None, weights[kept]
    )
    assert result.error == pytest.approx(deleted.error)


@pytest.mark.parametrize("model", [*BY_MOMENTS[-3:], fp.GaussianClassifier(), *ESTIMATED], ids=repr)
def test_weights_of_one_keep_the_estimates_that_no_weights_do(rng, model):
    X, y = blobs(rng, 45, apart=0.5)
    X[y == 0, 2] = 1
    plain, weighted = (fp.leave_one_out(model, X, y, None, each) for each in (None, np.ones(45)))
    np.testing.assert_allclose(weighted.margins, plain.margins, atol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "jaccard"])
@pytest.mark.parametrize("kind", ["mean", "k_nearest"])
def test_sparse_rows(rng, kind, metric):
    dense, y = rng.random((60, 30)) * (rng.random((60, 30)) < 0.2), np.arange(60) % 3
    model, groups = fp.MEDClassifier(kind, 2, metric), rng.integers(0, 20, 60)
    X = scipy.sparse.csr_array(dense)
    X.resize(60, 10**9)
    found, expected = (fp.leave_one_out(model, rows, y, groups) for rows in (X, dense))
    np.testing.assert_allclose(found.margins, expected.margins, atol=1e-12)


def test_precomputed_distances(rng):
    X, y, groups = grouped(1, False)
    model, distances = fp.KNeighborsClassifier(metric="precomputed"), fp.pairwise_distances(X)
    expected = fp.leave_one_out(fp.KNeighborsClassifier(), X, y, groups)
    for given_ in (distances, fp.KNeighborsTransformer(n_neighbors=35).fit_transform(X)):
        assert_same(fp.leave_one_out(model, given_, y, groups), expected)


def test_every_engine_hides_the_group(rng, engine):
    (X, y), groups = blobs(rng, 80), rng.integers(0, 5, 80)
    found = fp.leave_one_out(fp.KNeighborsClassifier(3), X, y, groups).predictions
    assert found.tolist() == reference.leave_one_out(
        reference.knn_predict, X, y, groups, n_neighbors=3
    )


@pytest.mark.parametrize(
    "model",
    [BY_MOMENTS[0], BY_MOMENTS[7], BY_MOMENTS[-1], *BY_NEIGHBORS[::2], *ESTIMATED],
    ids=repr,
)
@pytest.mark.parametrize("given_", ["neither", "groups", "weights", "both"])
def test_on_dask(rng, model, given_):
    X, y, groups = grouped(1, False, 60)
    groups[30:55] = 9  # Larger than any block.
    groups = groups.astype(str) if given_ in ("groups", "both") else None
    weights = rng.choice([0, 0.5, 1, 3], 60) if given_ in ("weights", "both") else None
    lazy = (each if each is None else da.from_array(each, 25) for each in (y, groups, weights))
    found = fp.distributed.leave_one_out(model, da.from_array(X, (20, 2)), *lazy)
    expected = fp.leave_one_out(model, X, y, groups, weights)
    assert_same(found, expected)
    np.testing.assert_allclose(found.margins, expected.margins, atol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "seuclidean"])
@pytest.mark.parametrize("by_group", [False, True])
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_regression_on_dask(rng, metric, by_group, outputs):
    X, _, groups = grouped(1, metric == "euclidean")
    y, groups = rng.normal(size=(len(X), *outputs)), groups if by_group else None
    model = fp.KNeighborsRegressor(3, weights="distance", metric=metric)
    lazy = da.from_array(X, (20, 2)), da.from_array(y, 7)
    found = fp.distributed.leave_one_out(model, *lazy, groups)
    expected = fp.leave_one_out(model, X, y, groups)
    assert found.predictions.shape == y.shape and found.margins is None
    np.testing.assert_allclose(found.predictions, expected.predictions, rtol=0, atol=1e-12)
    assert found.error == pytest.approx(expected.error)


@pytest.mark.parametrize("call", [fp.leave_one_out, fp.distributed.leave_one_out])
@pytest.mark.parametrize(
    ("k", "y", "weights", "message"),
    [
        (1, [0, 1, np.nan, 3], None, "y contains NaN"),
        (1, [0, 1, 2], None, "y must have shape"),
        (1, [0, 1, 2, 3], [1, 1, 1, 1], "KNeighborsRegressor takes no sample_weight"),
        (4, [0, 1, 2, 3], None, "n_neighbors=4"),
    ],
)
def test_errors_in_regression(call, k, y, weights, message):
    with pytest.raises(ValueError, match=message):
        call(fp.KNeighborsRegressor(k), column(0, 1, 2, 3), y, None, weights)


@pytest.mark.parametrize("names", [["x", "y", "z"], [-1.5, 0.25, 1e9], pd.to_datetime([1, 2, 3])])
def test_groups_of_any_type(rng, names):
    (X, y), numbers, model = blobs(rng), rng.integers(0, 3, 60), fp.MEDClassifier()
    groups = pd.Series(np.array(names)[numbers], index=range(60, 0, -1)).astype("category")
    assert_same(fp.leave_one_out(model, X, y, groups), fp.leave_one_out(model, X, y, numbers))


HOLDERS = {
    "a frame of one column": lambda numbers: pd.DataFrame({"patient": numbers}),
    "a MultiIndex": lambda numbers: pd.MultiIndex.from_arrays([numbers // 2, numbers % 2]),
    "unsigned hashes": lambda numbers: [[7, 2**63, 2**63 + 1][at] for at in numbers],
    "signed hashes": lambda numbers: [[-7, 2**63, 2**63 + 1][at] for at in numbers],
}


@pytest.mark.parametrize("call", [fp.leave_one_out, fp.distributed.leave_one_out])
@pytest.mark.parametrize("holder", HOLDERS)
def test_groups_however_they_are_held(rng, call, holder):
    (X, y), numbers, model = blobs(rng), rng.integers(0, 3, 60), fp.MEDClassifier()
    found, expected = (call(model, X, y, each) for each in (HOLDERS[holder](numbers), numbers))
    np.testing.assert_array_equal(found.margins, expected.margins)


def test_groups_that_have_no_order_are_refused():
    groups = pd.Series([frozenset(name) for name in "abab"])
    with pytest.raises(TypeError, match="groups cannot be sorted"):
        fp.leave_one_out(fp.MEDClassifier(), column(0, 1, 2, 3), [0, 0, 1, 1], groups)


def test_groups_as_a_lazy_column(rng):
    (X, y), numbers, model = blobs(rng), rng.integers(0, 3, 60), fp.MEDClassifier()
    found = fp.distributed.leave_one_out(model, X, y, da.from_array(numbers[:, None], 7))
    np.testing.assert_allclose(found.margins, fp.leave_one_out(model, X, y, numbers).margins)


@pytest.mark.parametrize("call", [fp.leave_one_out, fp.distributed.leave_one_out])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1, 2]}, "groups must have one label for each of the 4 rows"),
        ({"groups": list("aaaa")}, "only one group"),
        ({"groups": ["a", None, "b", "b"]}, "groups contains NaN.* missing value"),
        (
            {"groups": pd.MultiIndex.from_arrays([[0, 0, 1, 1], [0, 0, np.nan, 1]])},
            "groups contains NaN.* row 2",
        ),
        ({"groups": [0, 0, 0, 1]}, "only 1 prototypes outside the largest group"),
        ({"groups": [0, 0, 1, 1], "sample_weight": [1, 1, 0, 0]}, "one group with any weight"),
        ({"sample_weight": [1, -1, 1, 1]}, "negative"),
    ],
)
def test_errors(call, options, message):
    with pytest.raises(ValueError, match=message):
        call(fp.KNeighborsClassifier(2), column(0, 1, 2, 3), [0, 0, 1, 1], **options)


def test_what_an_estimator_cannot_do(rng):
    X, y = blobs(rng)
    with pytest.raises(ValueError, match="CDWClassifier takes no sample_weight"):
        fp.leave_one_out(fp.CDWClassifier(), X, y, sample_weight=np.ones(60))
    X[y == 0, 0] *= np.arange(60)[y == 0] < 30
    with pytest.raises(ValueError, match="Without the group of row 0: .* singular"):
        fp.leave_one_out(fp.MICDClassifier(regularization=0), X, y, np.arange(60) // 30)
