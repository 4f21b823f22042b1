"""The estimators and graphs give what scikit-learn's do, and what the oracles do in a tie."""

import copy
import pickle

import numba
import numpy as np
import pytest
import scipy.sparse
import sklearn
from scipy.spatial.distance import cdist
from sklearn import neighbors as theirs
from sklearn.exceptions import EfficiencyWarning
from support import blobs, column

import fastproto as fp
from fastproto import neighbors as ours
from fastproto import reference


def both(name, *arguments, **options):
    return [getattr(module, name)(*arguments, **options) for module in (ours, theirs)]


def assert_alike(found, expected):
    """Arrays, sparse graphs, arrays of arrays, and lists or pairs of those."""
    assert type(found) is type(expected)
    if scipy.sparse.issparse(found):
        assert found.nnz == expected.nnz
        found, expected = found.toarray(), expected.toarray()
    if isinstance(found, list | tuple) or found.dtype == object:
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-7)


def test_all_of_scikit_learns_names_are_here_with_its_arguments():
    assert set(theirs.__all__) < set(ours.__all__)
    for name in set(ours.__all__) - {
        "VALID_METRICS",
        "VALID_METRICS_SPARSE",
        "sort_graph_by_row_values",
    }:
        assert getattr(fp, name) is getattr(ours, name)
        if hasattr(getattr(theirs, name, None), "get_params"):
            own, wanted = (model.get_params() for model in both(name))
            assert wanted.items() <= own.items()


def _absolute(x, z):
    return np.abs(x - z).sum()


METRICS = [
    {},
    {"p": 3},
    {"metric": "cosine"},
    {"metric": "minkowski", "p": 1, "metric_params": {"w": np.arange(1.0, 4)}},
    {"metric": _absolute},
    {"metric": numba.njit(_absolute)},
    {"metric": "canberra", "metric_params": {"w": np.ones(3)}},
    {"metric": "precomputed"},
]


@pytest.mark.parametrize("options", METRICS, ids=lambda options: "-".join(options))
def test_searches(rng, small_blocks, options):
    X, queries = rng.normal(size=(50, 3)), rng.normal(size=(20, 3))
    if options.get("metric") == "precomputed":
        X, queries = cdist(X, X), cdist(queries, X)
    mine, other = both("NearestNeighbors", radius=1.2, algorithm="brute", **options)
    with sklearn.config_context(enable_cython_pairwise_dist=False):
        mine, other = pickle.loads(pickle.dumps(mine.fit(X))), other.fit(X)
        if not callable(mine.metric):
            assert mine.effective_metric_ == other.effective_metric_
        assert mine.effective_metric_params_.keys() == other.effective_metric_params_.keys()
        for asked in (queries, None):
            for method, extra in (
                ("kneighbors", {}),
                ("kneighbors", {"n_neighbors": 1, "return_distance": False}),
                ("kneighbors_graph", {"mode": "distance"}),
                ("radius_neighbors", {}),
                ("radius_neighbors", {"radius": 0.5, "sort_results": True}),
                ("radius_neighbors", {"return_distance": False}),
                ("radius_neighbors_graph", {}),
                ("radius_neighbors_graph", {"mode": "distance"}),
            ):
                assert_alike(*(getattr(model, method)(asked, **extra) for model in (mine, other)))


@pytest.mark.parametrize("metric", ["dice", "yule", "russellrao", "sokalmichener", "p", "infinity"])
def test_scikit_learn_s_other_names(rng, metric):
    X = rng.random((40, 30)) < 0.5
    algorithm = "brute" if metric == "yule" else "ball_tree"
    models = both("NearestNeighbors", metric=metric, algorithm=algorithm)
    assert_alike(*(model.fit(X).kneighbors(X[:9])[0] for model in models))


@pytest.mark.parametrize("given", ["dense", "graph"])
def test_listed_distances_break_ties_by_index(rng, small_blocks, given):
    X, y, weights = rng.integers(0, 3, (60, 2)), np.arange(60) % 4, rng.integers(0, 3, 60)
    D = cdist(X, X) if given == "dense" else fp.within(X, X, 9).to_sparse()
    listed = fp.KNeighborsClassifier(metric="precomputed").fit(D, y, weights)
    searched = fp.KNeighborsClassifier().fit(X, y, weights)
    assert_alike(listed.kneighbors(), searched.kneighbors())
    assert_alike(listed.predict_proba(D), searched.predict_proba(X))


def test_leave_one_out_on_precomputed_distances(rng):
    X, y = blobs(rng)
    curves = (
        fp.leave_one_out_curve(fp.KNeighborsClassifier(metric=metric), rows, y).errors
        for metric, rows in (("precomputed", cdist(X, X)), ("euclidean", X))
    )
    assert_alike(*curves)


def test_a_precomputed_graph_is_checked_and_not_changed(rng):
    graph = ours.kneighbors_graph(rng.random((9, 2)), 3, mode="distance", include_self=True)
    model = ours.NearestNeighbors(n_neighbors=3, metric="precomputed").fit(graph)
    with pytest.raises(ValueError, match="4 neighbors .* only 3"):
        model.kneighbors()
    with pytest.raises(TypeError, match="explicit zeros"):
        model.kneighbors(graph.todok())
    with pytest.raises(ValueError, match="Negative"):
        model.kneighbors(-graph)
    with pytest.raises(ValueError, match="square"):
        model.fit(graph[:4])
    unsorted = graph.sorted_indices()
    before = unsorted.indices.copy()
    with pytest.warns(EfficiencyWarning):
        assert_alike(model.kneighbors(unsorted), model.kneighbors(graph))
    np.testing.assert_array_equal(unsorted.indices, before)


def _falling(distances):
    return 1 / (1 + distances)


@pytest.mark.filterwarnings("ignore:One or more samples", "ignore:Outlier label")
@pytest.mark.parametrize("weights", ["uniform", "distance", _falling])
@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("KNeighborsRegressor", {}),
        ("RadiusNeighborsRegressor", {}),
        ("RadiusNeighborsClassifier", {"outlier_label": "most_frequent"}),
        ("RadiusNeighborsClassifier", {"outlier_label": -1}),
    ],
)
def test_predictions(rng, small_blocks, name, options, weights, outputs):
    X, y = blobs(rng, 200)
    queries = np.vstack([2 * rng.normal(size=(150, 3)), X[:5]])
    y = y if "Classifier" in name else y + rng.random(200)
    y = y if outputs == 1 else np.column_stack([y, y[::-1] + 5])
    models = both(name, weights=weights, algorithm="kd_tree", **options)
    for asked in (queries, None):
        assert_alike(*(model.fit(X, y).predict(asked) for model in models))
        if "Classifier" in name:
            assert_alike(*(model.predict_proba(asked) for model in models))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_ties_against_the_oracles(rng, weights):
    X, y, queries = rng.integers(0, 6, (40, 2)), rng.integers(0, 4, 40), rng.integers(0, 6, (30, 2))
    voted = ours.RadiusNeighborsClassifier(2, weights=weights, p=1).fit(X, y).predict(queries)
    assert voted.tolist() == [
        reference.radius_predict(X, y, x, 2, weights, metric="l1") for x in queries
    ]
    means = ours.KNeighborsRegressor(4, weights=weights).fit(X, y).predict(queries)
    np.testing.assert_allclose(means, [reference.regress(X, y, x, 4, weights) for x in queries])


def test_rows_with_no_neighbour():
    X, far = column(0, 1, 2), column(1, 50)
    with pytest.raises(ValueError, match="No neighbors found for row 1"):
        ours.RadiusNeighborsClassifier().fit(X, list("aab")).predict(far)
    model = ours.RadiusNeighborsClassifier(outlier_label="unknown").fit(X, list("aab"))
    with pytest.warns(UserWarning, match="Outlier label unknown is not in training classes"):
        assert model.predict(far).tolist() == ["a", "unknown"]
    with pytest.raises(TypeError, match="outlier_label"):
        model.set_params(outlier_label=-1).fit(X, list("aab"))
    with pytest.warns(UserWarning, match="predicting NaN"):
        assert_alike(
            ours.RadiusNeighborsRegressor().fit(X, [1, 2, 6]).predict(far), np.array([3, np.nan])
        )


def test_an_outlier_label_widens_the_labels_only_if_it_must():
    model = ours.RadiusNeighborsClassifier(outlier_label=1).fit(column(0, 5), np.int8([0, 1]))
    assert model.predict([[9]]).dtype == np.int8


def test_leave_one_out_by_radius(rng):
    (X, y), model = blobs(rng), ours.RadiusNeighborsClassifier(outlier_label=0)
    assert_alike(fp.leave_one_out(model, X, y).predictions, model.fit(X, y).predict(None))
    with pytest.raises(ValueError, match="one of the classes"):
        fp.leave_one_out(model.set_params(outlier_label=-1), X, y)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", ["KNeighborsRegressor", "RadiusNeighborsRegressor"])
def test_an_infinite_weight_takes_the_whole_vote(name):
    model = getattr(ours, name)(2, weights=lambda d: 1 / d**2).fit(column(0, 1), [5, 9])
    assert model.predict([[1]]).tolist() == [9]


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize(("name", "size"), [("kneighbors_graph", 3), ("radius_neighbors_graph", 1)])
def test_graphs(rng, name, size, include_self, mode):
    X, options = rng.normal(size=(40, 3)), {"mode": mode, "include_self": include_self}
    mine, expected = both(name, X, size, **options)
    assert_alike(mine, expected)
    for model in both("NearestNeighbors"):  # Either library's function takes either's estimator.
        for graph in both(name, model.fit(X), size, **options):
            assert_alike(graph, expected)
    with pytest.raises(ValueError, match="p is 1, but the estimator has 2"):
        getattr(ours, name)(model, size, p=1)


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("name", ["KNeighborsTransformer", "RadiusNeighborsTransformer"])
def test_transformers(rng, name, mode):
    X, models = rng.normal(size=(40, 3)), both(name, mode=mode)
    assert_alike(*(model.fit_transform(X) for model in models))
    assert_alike(*(model.transform(X[:9] + 0.1) for model in models))
    assert len({tuple(model.get_feature_names_out()) for model in models}) == 1


def test_a_sparse_array_is_its_dense_copy(rng):
    X = scipy.sparse.coo_array(scipy.sparse.random(30, 9, density=0.4, random_state=rng))
    expected = ours.NearestNeighbors().fit(X.toarray()).kneighbors(X.toarray())
    assert_alike(ours.NearestNeighbors().fit(X).kneighbors(X.tocsc()), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"radius": -1}, "radius"),
        ({"n_neighbors": 0}, "n_neighbors"),
        ({"metric": "nearness"}, "metric must be one of.*'yule'"),
        ({"metric": "haversine"}, "2 columns"),
        ({"metric": "dice", "metric_params": {"v": 1}}, "v"),
        ({"metric": "cosine", "algorithm": "kd_tree"}, "not valid"),
        ({"p": 0.5, "algorithm": "ball_tree"}, "0 < p < 1"),
    ],
)
def test_a_bad_parameter_leaves_the_model_as_it_was(rng, options, words):
    model = ours.NearestNeighbors().fit(rng.random((9, 2)))
    before, failing = model.kneighbors(), copy.copy(model).set_params(**options)
    with pytest.raises((ValueError, TypeError), match=words):
        failing.fit(rng.random((9, 3)))
    assert_alike(failing.kneighbors(n_neighbors=5), before)


@pytest.mark.parametrize(
    ("options", "category"),
    [({"p": 0.5}, UserWarning), ({"metric_params": {"p": 1}}, SyntaxWarning)],
)
def test_it_warns_as_scikit_learn_does(options, category):
    with pytest.warns(category):
        ours.KNeighborsRegressor(**options).fit([[0]], [0])


def test_the_released_classifier_takes_any_metric_with_any_algorithm():
    model = ours.KNeighborsClassifier(1, algorithm="kd_tree", metric="cosine")
    assert model.fit([[1, 0], [0, 1]], [0, 1]).predict([[1, 9]]) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y: fp.LocalOutlierFactor(progress=True).fit(X),
        lambda X, y: fp.KernelDensity(progress=True).fit(X).score(X),
        lambda X, y: fp.KDTree(X, progress=True).two_point_correlation(X, 1),
        lambda X, y: fp.KNNImputer(progress=True).fit_transform(np.where(X > 1, np.nan, X)),
        lambda X, y: fp.NearestCentroid(progress=True).fit(X, y),
        lambda X, y: fp.NeighborhoodComponentsAnalysis(max_iter=2, progress=True).fit(X, y),
        lambda X, y: fp.k_centers(X, 9, progress=True),
    ],
)
def test_the_rest_of_them_show_progress_and_name_a_bad_cell(rng, capsys, call):
    X, y = rng.normal(size=(60, 3)), np.arange(60) % 2
    call(X, y)
    assert "fastproto" in capsys.readouterr().err
    X[7, 2] = -np.inf
    with pytest.raises(ValueError, match="X contains infinity at row 7, column 2"):
        call(X, y)
