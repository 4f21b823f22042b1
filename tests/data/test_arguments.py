"""What has names is matched by name, and no argument is ignored or flattened."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import blobs

import fastproto as fp
from fastproto import distributed as fpd

NAMES, SHUFFLED = ["a", "b", "c"], ["c", "a", "b"]
VECTOR = pd.Series([1.0, 30, 0.2], NAMES)
MATRIX = pd.DataFrame([[2.0, 1, 0], [1, 30, 0.5], [0, 0.5, 0.2]], NAMES, NAMES)
# The metric, its parameter, and that parameter with its names in another order.
NAMED = [
    ("euclidean", "w", VECTOR, VECTOR[SHUFFLED]),
    ("manhattan", "w", VECTOR, VECTOR[SHUFFLED].to_dict()),
    ("cosine", "w", VECTOR, VECTOR[SHUFFLED]),
    ("seuclidean", "V", VECTOR, VECTOR[SHUFFLED]),
    ("weighted", "W", VECTOR, VECTOR[SHUFFLED]),
    ("weighted", "W", MATRIX[:2], MATRIX[:2][SHUFFLED]),
    ("mahalanobis", "V", MATRIX, MATRIX.loc[SHUFFLED, SHUFFLED]),
    ("mahalanobis", "VI", MATRIX, MATRIX[SHUFFLED]),
    ("mahalanobis", "VI", MATRIX, pl.from_pandas(MATRIX.loc[SHUFFLED, SHUFFLED])),
]


def _calls(X, y, metric, params):
    options = {"metric": metric, "metric_params": params}
    yield fp.pairwise_distances(X, metric=metric, **params)
    yield fp.nearest(None, X, 2, metric=metric, **params).distances
    yield fp.PrototypeIndex(X, metric=metric, **params).nearest().distances
    yield fp.KNeighborsClassifier(**options).fit(X, y).partial_fit(X.values, y).kneighbors(X, 4)[0]
    for prototype in ("mean", "k_nearest"):
        model = fp.MEDClassifier(prototype, **options)
        yield model.partial_fit(X, y).partial_fit(X.values, y).class_distances(X)
        yield fp.leave_one_out(model, X, y, np.arange(len(y)) % 3).margins
    frame = dd.from_pandas(X, 2)
    yield fpd.nearest(None, frame, metric=metric, **params).distances.compute()
    yield fpd.fit(fp.MEDClassifier(**options), frame, y).class_distances(X)


@pytest.mark.parametrize(("metric", "name", "ordered", "shuffled"), NAMED)
def test_a_metrics_parameters_go_by_name(rng, metric, name, ordered, shuffled):
    X, y = blobs(rng, 24)
    X = pd.DataFrame(X, columns=NAMES)
    both = (_calls(X, y, metric, {name: value}) for value in (ordered.to_numpy(), shuffled))
    for expected, found in zip(*both, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_names_that_do_not_match_are_refused():
    X = pd.DataFrame(np.eye(3), columns=NAMES)
    with pytest.raises(ValueError, match="w has no entry for 'c'"):
        fp.nearest(None, X, w=VECTOR.rename({"c": "z"}))
    with pytest.raises(ValueError, match="w has an entry for 'z'"):
        fp.nearest(None, X, w={"z": 1, **VECTOR})
    with pytest.raises(ValueError, match="keys of w"):
        fp.nearest(None, X.values, w=dict(VECTOR))


def test_where_one_side_has_no_names_it_goes_by_position():
    X = pd.DataFrame(np.eye(3), columns=NAMES)
    expected = fp.pairwise_distances(X, w=VECTOR)
    for rows, w in [(X.values, VECTOR), (X, pd.Series(VECTOR.values))]:
        np.testing.assert_array_equal(fp.pairwise_distances(rows, w=w), expected)
    by_number = pd.Series(VECTOR.values).sort_values()
    np.testing.assert_array_equal(fp.pairwise_distances(X.values, w=by_number), expected)


def test_scikit_learns_metrics_get_their_weights_by_name():
    X = pd.DataFrame([[0, 0], [1, 0], [0, 1]], columns=["a", "b"])
    model = fp.NearestNeighbors(metric="hamming", metric_params={"w": pd.Series({"b": 1, "a": 9})})
    assert model.fit(X).kneighbors(X[:1], 3)[1].tolist() == [[0, 2, 1]]


@pytest.mark.parametrize("classes", [["x", "y", "z"], [0, 1, 2], [1, 2, 3]])
def test_priors_go_by_class(rng, classes):
    X, y = rng.normal(size=(100, 2)), pd.Series(np.repeat(classes, [20, 50, 30]))
    shares = y.value_counts(normalize=True)
    for priors in (shares, shares.to_dict(), pd.Series([0.2, 0.5, 0.3])):
        model = fp.GaussianClassifier(priors=priors).fit(X, y)
        np.testing.assert_allclose(model.priors_, [0.2, 0.5, 0.3])
    model = fp.GaussianClassifier(priors=shares).fit(X[20:], y[20:])
    np.testing.assert_allclose(model.priors_, [5 / 8, 3 / 8])
    with pytest.raises(ValueError, match=f"priors needs one entry for class {classes[2]!r}"):
        fp.GaussianClassifier(priors={classes[1]: 0.5, classes[0]: 0.5}).fit(X, y)


def test_statistics_go_by_name(rng):
    X = pd.DataFrame(rng.normal(size=(5, 3)), columns=NAMES)
    shuffled = MATRIX.loc[SHUFFLED, SHUFFLED]
    np.testing.assert_array_equal(
        fp.gaussian_density(X, VECTOR[::-1], shuffled, log=True),
        fp.gaussian_density(X.values, VECTOR.values, MATRIX.values, log=True),
    )
    contours = (fp.equiprobability_contour(VECTOR, each) for each in (shuffled, MATRIX.values))
    np.testing.assert_array_equal(*(each.axes for each in contours))
    whitener = fp.Whitener().set_output(transform="pandas").fit(X)
    with pytest.raises(ValueError, match="same order"):
        whitener.inverse_transform(whitener.transform(X).iloc[:, ::-1])


@pytest.mark.parametrize("kind", [fp.KNeighborsClassifier, fp.KNeighborsRegressor])
def test_the_columns_of_y_go_by_name(kind):
    y = pd.DataFrame({"u": [1, 2], "v": [10, 20]})
    model = kind(1).partial_fit([[0], [1]], y).partial_fit([[5], [6]], y[["v", "u"]] + 2)
    assert model.predict([[0], [5]]).tolist() == [[1, 10], [3, 12]]
    assert model.score([[0], [1]], y[["v", "u"]]) == 1


def test_a_list_of_named_rows_is_a_table_with_names():
    X = pd.DataFrame([[0, 1], [1, 0]], columns=["a", "b"])
    assert fp.nearest([X.iloc[0], X.iloc[0][::-1]], X).indices.tolist() == [[0], [0]]
    with pytest.raises(ValueError, match="same order"):
        fp.nearest([X.iloc[0][::-1]], X)


def test_precomputed_distances_have_one_order():
    distances = pd.DataFrame(1 - np.eye(3), NAMES, NAMES)
    with pytest.raises(ValueError, match="different orders"):
        fp.NearestNeighbors(metric="precomputed").fit(distances[SHUFFLED])


def test_a_p_that_would_be_ignored_is_refused():
    X, y = [[3, 4], [9, 9]], [0, 1]
    with pytest.raises(ValueError, match="p=1 would be ignored.*minkowski"):
        fp.MEDClassifier(p=1).fit(X, y)
    with pytest.raises(ValueError, match="another p"):
        fp.MEDClassifier(metric="minkowski", p=1, metric_params={"p": 3}).fit(X, y)
    for metric in ("minkowski", "manhattan"):
        assert fp.MEDClassifier(metric=metric, p=1).fit(X, y).class_distances([[0, 0]])[0, 0] == 7


@pytest.mark.parametrize("where", [[[4, 5], [0, 1]], np.array([[4], [0]]), [[4, 5], [0]]])
def test_where_is_not_flattened(where):
    with pytest.raises(ValueError, match="one set of rows for all the queries"):
        fp.PrototypeIndex(np.arange(9)[:, None]).nearest([[0], [8]], where=where)


def test_a_mask_of_integers_is_not_taken_for_indices():
    index = fp.PrototypeIndex(np.arange(12)[:, None])
    index.remove(5)
    mask = (index.indices > 7).astype(int)
    for call in (index.remove, lambda where: index.nearest([[0]], where=where)):
        with pytest.raises(ValueError, match="make it bool"):
            call(mask)
    assert len(index) == 11


def test_one_label_serves_all_the_queries():
    index = fp.PrototypeIndex([[0], [1], [5]], ["a", "b", "a"])
    assert index.nearest([[1], [4]], same_label="a").indices.tolist() == [[0], [2]]
    assert index.count_within(None, 9, other_label=np.str_("a")).tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", ["other_label", "where", "pad"])
def test_a_filter_given_to_a_function_points_to_the_index(name):
    with pytest.raises(TypeError, match=f"'{name}'.*PrototypeIndex"):
        fp.nearest(None, [[0], [1]], **{name: [0, 1]})
