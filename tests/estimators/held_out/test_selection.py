"""Scores for curves, and `LeaveOneOutSearch`."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_predict
from support import blobs

import fastproto as fp
from fastproto._estimators.moments import fit_spec as _recipes

SCORES = {
    "f1_macro": ("predict", lambda y, found: metrics.f1_score(y, found, average="macro")),
    "neg_log_loss": ("predict_proba", lambda y, found: -metrics.log_loss(y, found)),
    "roc_auc": ("decision_function", metrics.roc_auc_score),
    "r2": ("predict", metrics.r2_score),
    None: ("predict", lambda y, found: -metrics.mean_squared_error(y, found)),
}


@pytest.fixture
def data(rng):
    return *blobs(rng, 60, classes=2, apart=0.5), np.arange(60) % 5


def refitted_score(model, X, y, groups, scoring):
    method, score = SCORES[scoring]
    return score(
        y, cross_val_predict(model, X, y, groups=groups, cv=LeaveOneGroupOut(), method=method)
    )


@pytest.mark.parametrize(
    ("model", "name", "scoring"),
    [
        (fp.KNeighborsClassifier(), "n_neighbors", "f1_macro"),
        (fp.KNeighborsClassifier(weights="distance"), "n_neighbors", "neg_log_loss"),
        (fp.MEDClassifier("k_nearest"), "k", "roc_auc"),
        (fp.KNeighborsRegressor(), "n_neighbors", "r2"),
        (fp.KNeighborsRegressor(weights="distance"), "n_neighbors", None),
    ],
)
def test_the_curve_scores_as_refits_do(data, small_blocks, model, name, scoring):
    (X, y, groups), ks = data, [7, 1, 12, 3]
    y = X[:, 0] ** 2 + y if isinstance(model, fp.KNeighborsRegressor) else y
    curve = fp.leave_one_out_curve(model, X, y, ks, groups, scoring=scoring)
    each = [clone(model).set_params(**{name: k}) for k in ks]
    expected = [refitted_score(one, X, y, groups, scoring) for one in each]
    np.testing.assert_allclose(curve.scores, expected)
    np.testing.assert_allclose(
        curve.errors, [fp.leave_one_out(one, X, y, groups).error for one in each]
    )
    assert curve.best_k == ks[np.argmax(expected)]
    assert len(curve) == 3


@pytest.mark.parametrize("model", [fp.KNeighborsClassifier(), fp.MEDClassifier("k_nearest")])
def test_the_curve_with_weights(rng, data, model):
    (X, y, _), weights = data, rng.choice([0, 0.5, 3], 60)
    curve = fp.leave_one_out_curve(model, X, y, [1, 4], None, weights, "balanced_accuracy")
    for k, error, score in zip(curve.ks, curve.errors, curve.scores, strict=True):
        result = fp.leave_one_out(model.set_params(**{model._k_parameter: k}), X, y, None, weights)
        assert error == result.error
        assert score == metrics.balanced_accuracy_score(
            y, result.predictions, sample_weight=weights
        )


@pytest.mark.parametrize(
    ("model", "scorer", "name"),
    [
        (fp.KNeighborsClassifier(), lambda model, X, y: model.score(X, y), "accuracy"),
        (fp.KNeighborsRegressor(), lambda model, X, y: model.score(X, y), "r2"),
        (
            fp.KNeighborsClassifier(),
            lambda model, X, y: (model.predict(X)[y == 1] == 1).mean(),
            "recall",
        ),
    ],
)
def test_a_function_as_scorer(data, model, scorer, name):
    found, expected = (
        fp.leave_one_out_curve(model, *data[:2], [1, 5], scoring=each) for each in (scorer, name)
    )
    np.testing.assert_allclose(found.scores, expected.scores)


def calling(*methods):
    return lambda model, X, y: sum(np.mean(getattr(model, name)(X)) for name in methods)


def test_a_scorer_may_take_predictions_after_probabilities(data):
    def scores(*methods):
        model = fp.KNeighborsClassifier()
        return fp.leave_one_out_curve(model, *data[:2], [1, 5], scoring=calling(*methods)).scores

    np.testing.assert_allclose(scores("predict_proba", "predict"), 0.5 + scores("predict"))


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda model, X, y: model.predict(X[y == 1]).mean(), "pass X as it is given"),
        (lambda model, X, y: model.score(X + 1, y), "pass X as it is given"),
        (calling("predict_proba", "decision_function"), "decision_function after predict_proba"),
        (calling("predict", "predict_proba"), "predict_proba after predict"),
        (metrics.f1_score, "metric function rather than a scorer"),
        (calling("class_distances"), "can use only predict, predict_proba, decision_function"),
    ],
)
def test_a_scorer_that_left_out_answers_cannot_serve_is_refused(data, scorer, message):
    with pytest.raises(ValueError, match=message):
        fp.LeaveOneOutSearch(fp.GaussianClassifier(), {}, scorer).fit(*data)


def test_a_regressor_with_two_outputs(data):
    X, model = data[0], fp.KNeighborsRegressor(3)
    result = fp.leave_one_out(model, X, X[:, :2])
    np.testing.assert_array_equal(result.predictions, model.fit(X, X[:, :2]).predict(None))
    assert result.error == pytest.approx(metrics.mean_squared_error(X[:, :2], result.predictions))
    assert result.confusion is result.classes is result.margins is None


GRIDS = [
    (
        fp.KNeighborsClassifier(),
        {"n_neighbors": [6, 1, 4], "weights": ["uniform", "distance"], "p": [1, 2]},
    ),
    (
        fp.MEDClassifier(),
        [{"prototype": ["mean", "nearest"]}, {"prototype": ["k_nearest"], "k": [2, 5]}],
    ),
    (fp.GaussianClassifier(), {"covariance": ["full", "pooled"], "regularization": ["auto", 1, 9]}),
    (fp.KNeighborsRegressor(), {"n_neighbors": [1, 5], "weights": ["uniform", "distance"]}),
    (fp.CDWClassifier(), {"max_iter": [0, 3]}),
]


@pytest.mark.parametrize(("model", "grid"), GRIDS, ids=repr)
def test_it_agrees_with_grid_search_over_equal_folds(data, model, grid):
    X, y, groups = data
    scoring = "neg_mean_squared_error" if isinstance(model, fp.KNeighborsRegressor) else None
    ours = fp.LeaveOneOutSearch(model, grid).fit(X, y, groups)
    theirs = GridSearchCV(model, grid, scoring=scoring, cv=LeaveOneGroupOut()).fit(
        X, y, groups=groups
    )
    found, expected = pd.DataFrame(ours.cv_results_), pd.DataFrame(theirs.cv_results_)
    assert set(found) < set(expected)
    assert found.params.tolist() == expected.params.tolist()
    settings = found.filter(like="param_")
    pd.testing.assert_frame_equal(settings, expected[settings.columns])
    np.testing.assert_allclose(found.mean_test_score, expected.mean_test_score)
    assert ours.best_index_ == found.rank_test_score.argmin() == found.mean_test_score.argmax()
    assert ours.best_score_ == pytest.approx(theirs.best_score_)
    best = clone(model).set_params(**ours.best_params_).fit(X, y)
    np.testing.assert_array_equal(ours.predict(X), best.predict(X))
    assert ours.score(X, y) == best.score(X, y)
    assert hasattr(ours, "predict_proba") == hasattr(best, "predict_proba")


@pytest.mark.parametrize(("model", "grid"), GRIDS[:3], ids=repr)
def test_without_groups_each_score_is_that_of_leave_one_out(data, model, grid):
    results = fp.LeaveOneOutSearch(model, grid).fit(*data[:2]).cv_results_
    each = (clone(model).set_params(**params) for params in results["params"])
    errors = np.array([fp.leave_one_out(one, *data[:2]).error for one in each])
    np.testing.assert_allclose(results["mean_test_score"], 1 - errors)
    np.testing.assert_allclose(results["std_test_score"], np.sqrt(errors * (1 - errors)))


def test_settings_share_their_work(data, monkeypatch):
    with fp.record_plans() as plans:
        fp.LeaveOneOutSearch(*GRIDS[0]).fit(*data[:2])
    assert [plan.k for plan in plans] == [6, 6]
    passes, measure = [], _recipes.measure
    monkeypatch.setattr(_recipes, "measure", lambda *given: passes.append(1) or measure(*given))
    fp.LeaveOneOutSearch(*GRIDS[2]).fit(*data[:2])
    assert len(passes) == 2 + 1  # One for each kind of covariance, and the last fit.


def test_a_setting_that_fails_spoils_no_other(data):
    search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), {"n_neighbors": [1, 60, 3]})
    with pytest.warns(FitFailedWarning, match="1 of 3 settings failed.*60 is too large"):
        results = search.fit(*data[:2]).cv_results_
    assert np.isnan(results["mean_test_score"]).tolist() == [False, True, False]
    assert results["rank_test_score"][1] == 3


@pytest.mark.parametrize("model", [fp.KNeighborsClassifier(), fp.MEDClassifier()], ids=repr)
@pytest.mark.parametrize("step", [1, -1])
def test_missing_values_fail_only_the_metrics_that_refuse_them(data, model, step):
    X, y, _ = data
    X[3, 1] = np.nan
    search = fp.LeaveOneOutSearch(model, {"metric": ["nan_euclidean", "euclidean"][::step]})
    with pytest.warns(FitFailedWarning, match="1 of 2 settings failed.*NaN.* row 3, column 1"):
        search.fit(X, y)
    best = clone(model).set_params(metric="nan_euclidean")
    expected = [1 - fp.leave_one_out(best, X, y).error, np.nan]
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], expected[::step])
    np.testing.assert_array_equal(search.predict(X), best.fit(X, y).predict(X))


def test_a_class_that_is_left_out_whole_ranks_last():
    X, y = [[0], [1], [5], [6], [20], [21], [9]], [0, 0, 1, 1, 2, 2, 3]
    search = fp.LeaveOneOutSearch(fp.MEDClassifier(), {}, "top_k_accuracy").fit(X, y)
    assert search.best_score_ == 6 / 7
    # The lone positive row ranks below every negative one.
    assert search.set_params(scoring="roc_auc").fit(X, np.equal(y, 3)).best_score_ == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_grid": {"neighbours": [1]}}, "Invalid parameter 'neighbours'"),
        ({"param_grid": {"k": [0, -1]}}, "k must be an integer"),
        ({"param_grid": []}, "no settings"),
        ({"scoring": "best"}, "get_scorer_names.*not 'best'"),
        ({"scoring": "neg_log_loss"}, "can use only predict, decision_function and score"),
    ],
)
def test_errors_leave_the_search_as_it_was(data, options, message):
    search = fp.LeaveOneOutSearch(fp.MEDClassifier(), {"k": [1]}).fit(*data)
    before = search.best_estimator_
    with pytest.raises(ValueError, match=message):
        search.set_params(**options).fit(*data)
    assert search.best_estimator_ is before
