"""What holds for every estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import blobs, classifiers, composite_classifiers

import fastproto as fp

every_classifier = pytest.mark.parametrize(
    "model", [*classifiers(), *composite_classifiers()], ids=repr
)


OTHERS = (
    fp.Whitener(),
    fp.NearestNeighbors(),
    fp.KNeighborsRegressor(),
    fp.KNeighborsRegressor(metric="precomputed"),
    fp.RadiusNeighborsClassifier(),
    fp.RadiusNeighborsRegressor(),
    fp.KNeighborsTransformer(),
    fp.RadiusNeighborsTransformer(),
    fp.LocalOutlierFactor(3),
    fp.LocalOutlierFactor(3, novelty=True),
    fp.NearestCentroid(),
    fp.KernelDensity(),
    fp.KNNImputer(),
    fp.NeighborhoodComponentsAnalysis(max_iter=3),
    fp.NeighborhoodComponentsAnalysis(max_iter=3, batch_size=20),
    fp.LeaveOneOutSearch(fp.KNeighborsRegressor(), {"n_neighbors": [3, 5]}),
)


def _exceptions(model):
    if isinstance(model, fp.KNeighborsClassifier):
        checks = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
        return dict.fromkeys(checks, "a weight scales a vote")
    if isinstance(model, fp.RadiusNeighborsClassifier):
        return {"check_class_weight_classifiers": "its rows have no neighbour within a radius of 1"}
    if getattr(model, "metric", None) == "precomputed":
        return {
            "check_estimators_nan_inf": "its rows have the wrong width, which is reported first"
        }
    return {}


@pytest.mark.filterwarnings(
    "ignore:.*singular", "ignore:One or more samples", "ignore:Precomputed sparse"
)
@parametrize_with_checks(
    [*classifiers(), *composite_classifiers(), *OTHERS], expected_failed_checks=_exceptions
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline(rng):
    pipeline = make_pipeline(StandardScaler(), fp.MEDClassifier())
    grid = {"medclassifier__prototype": ["furthest", "k_nearest"]}
    X, y = blobs(rng, 200, apart=3)
    X[:6] *= 5  # Outliers, which only the furthest member notices.
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=2).fit(X, y)
    assert search.best_params_ == {"medclassifier__prototype": "k_nearest"}


@every_classifier
@pytest.mark.parametrize(
    "names",
    [["x", "y"], [-5, 10**12], [0.5, 1.5], [False, True], pd.to_datetime(["2020", "2021"]).values],
)
def test_labels_come_back_as_given(rng, model, names):
    X, y = blobs(rng, classes=2, apart=30)
    labels = np.array(names)[y]
    predicted = clone(model).fit(X, labels).predict(X)
    assert predicted.dtype == labels.dtype
    np.testing.assert_array_equal(predicted, labels)


@pytest.mark.parametrize("first", [7, -7, np.int64(7)])
def test_listed_integers_beyond_int64_stay_distinct(first):
    X, labels = [[0], [1], [2]], [first, 2**63, 2**63 + 1]
    assert fp.MEDClassifier().fit(X, labels).predict(X).tolist() == labels


@every_classifier
@pytest.mark.parametrize("names", [["a", "b", "c"], [0, 1, 2]])
def test_reordered_columns(rng, model, names):
    X, y = blobs(rng)
    frame = pd.DataFrame(X, columns=names)
    with pytest.raises(ValueError, match="same order"):
        clone(model).fit(frame, y).predict(frame[names[::-1]])


@every_classifier
def test_a_failed_fit_leaves_the_model_as_it_was(rng, model):
    X, y = blobs(rng)
    model = clone(model).fit(X, y)
    expected = model.predict(X)
    for bad in [(np.full((60, 5), np.nan), y), (X[:, :2], y[:9]), (X[:, :2], [None, *y[1:]])]:
        with pytest.raises(ValueError, match="NaN|label"):
            model.fit(*bad)
        np.testing.assert_array_equal(model.predict(X), expected)


@every_classifier
def test_later_edits_to_the_data_do_not_reach_the_model(rng, model):
    X, y = blobs(rng)
    model, queries = clone(model).fit(X, y), X.copy()
    expected = model.predict(queries)
    X[:], y[:] = 0, 0
    np.testing.assert_array_equal(model.predict(queries), expected)
