"""Pipelines in every held-out call. Scikit-learn's own cross-validation is the judge."""

import pickle

import imblearn.pipeline
import numpy as np
import pandas as pd
import pytest
from imblearn.under_sampling import RandomUnderSampler
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from support import blobs, classifiers

import fastproto as fp

GROUPS = np.arange(60) % 4


def scaled(last):
    return Pipeline([("scale", StandardScaler()), ("last", last)])


def by_scikit_learn(pipeline, X, y, groups=GROUPS, **options):
    return cross_val_predict(pipeline, X, y, groups=groups, cv=LeaveOneGroupOut(), **options)


@pytest.fixture
def data(rng):
    X, y = blobs(rng, 60, apart=0.6)
    return X * [1, 30, 0.01], np.array(list("abc"))[y]


@pytest.mark.parametrize("last", [*classifiers(), fp.RadiusNeighborsClassifier(3)], ids=repr)
def test_each_fold_is_what_a_refit_gives(data, last):
    pipeline = scaled(last)
    result = fp.leave_one_out(pipeline, *data, GROUPS)
    np.testing.assert_array_equal(result.predictions, by_scikit_learn(pipeline, *data))
    assert result.folds == 4
    assert not hasattr(pipeline[0], "mean_")
    assert ((result.margins > 0) <= (result.predictions == data[1])).all()
    if hasattr(last, "predict_proba"):
        expected = by_scikit_learn(pipeline, *data, method="predict_proba")
        np.testing.assert_allclose(result.probabilities, expected, atol=1e-12)
    else:
        assert result.probabilities is None


@pytest.mark.parametrize(
    "last", [fp.KNeighborsClassifier(), fp.MEDClassifier("k_nearest")], ids=repr
)
def test_selecting_features_on_noise_gives_chance(rng, last):
    X, y = rng.normal(size=(120, 2000)), np.arange(120) % 2
    pipeline = make_pipeline(SelectKBest(k=10), last)
    assert fp.leave_one_out(last, SelectKBest(k=10).fit_transform(X, y), y).error < 0.3
    search = fp.LeaveOneOutSearch(pipeline, {"selectkbest__k": [5, 10]}).fit(X, y)
    errors = [fp.leave_one_out(pipeline, X, y).error, 1 - search.best_score_]
    errors += [*fp.leave_one_out_curve(pipeline, X, y, [3, 7]).errors]
    if hasattr(last, "class_distances"):
        sureness = fp.CalibratedClassifier(pipeline).fit(X, y).predict_proba(X).max(axis=1)
        errors += [1 - sureness.mean()]
    assert 0.35 < min(errors) <= max(errors) < 0.65


def test_a_grid_scores_as_scikit_learn_and_shares_its_work(data, monkeypatch):
    grid = {"scale__with_std": [True, False], "last__n_neighbors": [1, 3, 5]}
    grid |= {"last__weights": ["uniform", "distance"], "last__p": [1, 2]}
    pipeline = scaled(fp.KNeighborsClassifier())
    expected = GridSearchCV(pipeline, grid, cv=LeaveOneGroupOut()).fit(*data, groups=GROUPS)
    fits, fit = [], StandardScaler.fit
    monkeypatch.setattr(StandardScaler, "fit", lambda *given: fits.append(1) or fit(*given))
    with fp.record_plans() as plans:
        search = fp.LeaveOneOutSearch(pipeline, grid).fit(*data, GROUPS)
    assert (len(fits), len(plans)) == (2 * 4 + 1, 2 * 2 * 4)
    scores = (each.cv_results_["mean_test_score"] for each in (search, expected))
    np.testing.assert_allclose(*scores)
    assert pipeline.get_params()["last__n_neighbors"] == 5
    again = pickle.loads(pickle.dumps(search.prepare()))
    np.testing.assert_array_equal(again.predict(data[0]), search.best_estimator_.predict(data[0]))
    assert "weights" in fp.plot.search_scores(search).get_legend().get_texts()[0].get_text()


def test_a_grid_may_replace_steps(data):
    steps = [
        fp.MEDClassifier(),
        fp.RadiusNeighborsClassifier(99),
        scaled(fp.MEDClassifier("nearest")),
    ]
    grid = [
        {"scale": [MinMaxScaler(), "passthrough"], "last": steps},
        {"last__n_neighbors": [1, 1]},
    ]
    pipeline = scaled(fp.KNeighborsClassifier())
    search = fp.LeaveOneOutSearch(pipeline, grid).fit(*data, GROUPS)
    expected = GridSearchCV(pipeline, grid, cv=LeaveOneGroupOut()).fit(*data, groups=GROUPS)
    np.testing.assert_allclose(
        *(each.cv_results_["mean_test_score"] for each in (search, expected))
    )
    assert not any(hasattr(step, "classes_") for step in steps)


def test_the_rows_may_be_anything_that_the_first_step_takes(rng, data):
    X, y = data
    frame = pd.DataFrame(
        {"size": np.where(X[:, 0] > 1, np.nan, X[:, 0]), "town": rng.permutation(y)}
    )
    columns = make_column_transformer((SimpleImputer(), ["size"]), (OneHotEncoder(), ["town"]))
    texts = [f"{label * 3} word{at % 7}" for at, label in enumerate(rng.permutation(y))]
    graph = make_pipeline(fp.KNeighborsTransformer(), fp.KNeighborsClassifier(metric="precomputed"))
    sampled = imblearn.pipeline.make_pipeline(
        RandomUnderSampler(random_state=0), fp.MEDClassifier()
    )
    for pipeline, rows in (
        (make_pipeline(columns, fp.MEDClassifier("nearest")), frame),
        (make_pipeline(TfidfVectorizer(), fp.MEDClassifier()), texts),
        (graph, X),
        (sampled, X),
        (make_pipeline(fp.KNeighborsClassifier(metric="precomputed")), fp.pairwise_distances(X)),
    ):
        found = fp.leave_one_out(pipeline, rows, y, GROUPS).predictions
        np.testing.assert_array_equal(found, by_scikit_learn(pipeline, rows, y))
        if hasattr(pipeline[-1], "class_distances"):
            calibrated = fp.CalibratedClassifier(pipeline).fit(rows, y)
            surest = calibrated.classes_[calibrated.predict_proba(rows).argmax(axis=1)]
            np.testing.assert_array_equal(surest, clone(pipeline).fit(rows, y).predict(rows))


def test_weights_go_to_the_last_step_or_where_they_are_routed(rng, data):
    weights = rng.random(60) ** 4
    pipeline = scaled(fp.MEDClassifier())
    expected = by_scikit_learn(pipeline, *data, params={"last__sample_weight": weights})
    found = fp.leave_one_out(pipeline, *data, GROUPS, weights).predictions
    np.testing.assert_array_equal(found, expected)
    with config_context(enable_metadata_routing=True):
        for step in pipeline:
            step.set_fit_request(sample_weight=True)
        params = {"sample_weight": weights, "groups": GROUPS}
        routed = cross_val_predict(pipeline, *data, cv=LeaveOneGroupOut(), params=params)
        found = fp.leave_one_out(pipeline, *data, GROUPS, weights).predictions
    np.testing.assert_array_equal(found, routed)
    assert (routed != expected).any()


def test_a_regressor_and_its_curve(data):
    X, y = data[0], data[0][:, 0]
    pipeline = scaled(fp.KNeighborsRegressor(3))
    errors = np.square(by_scikit_learn(pipeline, X, y) - y)
    assert fp.leave_one_out_curve(pipeline, X, y, [1, 3], GROUPS).errors[1] == pytest.approx(
        errors.mean()
    )
    assert fp.leave_one_out(pipeline, X, y, folds=5).folds == 5


@pytest.mark.parametrize("last", [fp.KNeighborsClassifier(1), fp.GaussianClassifier()], ids=repr)
def test_a_fold_may_lack_a_class(data, last):
    X, y = data
    groups = np.where(y == "a", 9, GROUPS)
    found = fp.leave_one_out(scaled(last), X, y, groups).predictions
    np.testing.assert_array_equal(found, by_scikit_learn(scaled(last), X, y, groups))


def test_calibration_wraps_a_search_or_a_frozen_pipeline(data):
    pipeline = scaled(fp.MEDClassifier("k_nearest"))
    search = fp.LeaveOneOutSearch(pipeline, {"last__k": [2, 4]}, folds=3)
    for inner in search, FrozenEstimator(clone(pipeline).fit(*data)):
        model = fp.CalibratedClassifier(inner, folds=3).fit(*data)
        surest = model.classes_[model.p_values(data[0]).argmax(axis=1)]
        assert np.mean(surest == model.predict(data[0])) > 0.7
        assert model.n_features_in_ == 3


def test_a_foreign_last_step_is_refused(data):
    with pytest.raises(TypeError, match="scikit-learn's LogisticRegression"):
        fp.leave_one_out(scaled(LogisticRegression()), *data)
    with pytest.raises(TypeError, match="KNeighborsClassifier lacks"):
        fp.CalibratedClassifier(scaled(fp.KNeighborsClassifier())).fit(*data)
