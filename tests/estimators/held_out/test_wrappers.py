"""Our wrappers take what scikit-learn's do, and route metadata as those do."""

import numpy as np
import pytest
import sklearn
import sklearn.neighbors
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import blobs, column

import fastproto as fp
from fastproto import reference

GRID = {"regularization": [0.0, 0.1]}


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def scaled(estimator):
    return make_pipeline(StandardScaler().set_fit_request(sample_weight=False), estimator)


@pytest.mark.parametrize(
    ("to_fit", "to_score"), [(True, True), (False, True), ("other", True), (True, False)]
)
def test_a_search_routes_as_grid_search_does(rng, routing, to_fit, to_score):
    X, y = blobs(rng, 80, classes=2, apart=0.3)
    inner = fp.GaussianClassifier().set_fit_request(sample_weight=to_fit)
    inner.set_score_request(sample_weight=to_score)
    groups = np.argsort(y, kind="stable").argsort() % 4  # All alike, so the scores can be averaged.
    scoring = {"sample_weight": np.where(y, 1, 9)}
    fitting = scoring | {"groups": groups} | ({"other": 1 + 3 * y} if to_fit == "other" else {})
    ours = scaled(fp.LeaveOneOutSearch(inner, GRID)).fit(X, y, **fitting)
    theirs = scaled(GridSearchCV(inner, GRID, cv=LeaveOneGroupOut())).fit(X, y, **fitting)
    priors = {True: [0.9, 0.1], False: [0.5, 0.5], "other": [0.2, 0.8]}[to_fit]
    np.testing.assert_allclose(ours[-1].best_estimator_.priors_, priors)
    assert ours[-1].best_score_ == pytest.approx(theirs[-1].best_score_)
    if to_score:  # A pipeline's own `score` fails if no step asks for weights.
        assert ours.score(X, y) == theirs.score(X, y)
        assert ours.score(X, y, **scoring) == pytest.approx(theirs.score(X, y, **scoring))


def test_weights_that_nobody_has_asked_for_are_an_error(rng, routing):
    with pytest.raises(UnsetMetadataPassedError):
        fp.LeaveOneOutSearch(fp.GaussianClassifier(), GRID).fit(
            *blobs(rng), sample_weight=np.ones(60)
        )


def test_calibration_routes_weights(rng, routing):
    X, y = blobs(rng, 80, classes=2)
    for request, priors in (True, [0.9, 0.1]), (False, [0.5, 0.5]):
        inner = fp.GaussianClassifier().set_fit_request(sample_weight=request)
        calibrated = fp.CalibratedClassifier(inner).set_fit_request(sample_weight=True)
        pipeline = scaled(calibrated).fit(X, y, sample_weight=np.where(y, 1, 9))
        np.testing.assert_allclose(pipeline[-1].estimator_.priors_, priors)
        assert pipeline.score(X, y) > 0.5


@pytest.mark.parametrize(
    "scoring",
    [make_scorer(lambda y, found: accuracy_score(y, found)), lambda model, X, y: model.score(X, y)],
)
def test_a_scorer_that_takes_no_weights_warns_and_goes_without(rng, scoring):
    (X, y), weights = blobs(rng), np.arange(60)
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        search = fp.LeaveOneOutSearch(fp.MEDClassifier(), {}, scoring).fit(
            X, y, sample_weight=weights
        )
    predictions = fp.leave_one_out(fp.MEDClassifier(), X, y, sample_weight=weights).predictions
    assert search.best_score_ == np.mean(predictions == y)


def test_no_row_can_be_left_out_of_a_frozen_estimator(rng):
    X, y = blobs(rng)
    frozen = FrozenEstimator(fp.MEDClassifier().fit(X, y))
    with pytest.raises(TypeError, match="FrozenEstimator cannot be fitted again"):
        fp.leave_one_out(frozen, X, y)
    with pytest.raises(TypeError, match="FrozenEstimator cannot be fitted again"):
        fp.LeaveOneOutSearch(frozen, {}).fit(X, y)


def test_a_frozen_estimator_is_calibrated_on_the_rows_given(rng):
    X, y = blobs(rng, 120)
    model, (rows, labels) = fp.MEDClassifier().fit(X[:60], y[:60]), (X[60:], y[60:])
    rows, labels = rows[labels != 1], labels[labels != 1]
    calibrated = fp.CalibratedClassifier(FrozenEstimator(model)).fit(rows, labels).prepare()
    own = [model.class_distances(rows)[labels == c, c] for c in range(3)]
    expected = [[*map(reference.p_value, own, each)] for each in model.class_distances(X)]
    np.testing.assert_allclose(calibrated.p_values(X), expected)
    np.testing.assert_array_equal(fp.distributed.predict(calibrated, X).compute(), model.predict(X))
    with pytest.raises(ValueError, match="frozen estimator was not fitted to"):
        calibrated.fit(rows, labels + 5)


@pytest.mark.parametrize("groups", [None, np.arange(300) // 5])
def test_calibrating_a_search(rng, groups):
    X, y = blobs(rng, 2300, apart=0.7)
    search = fp.LeaveOneOutSearch(fp.MEDClassifier("k_nearest"), {"k": [1, 9]})
    calibrated = fp.CalibratedClassifier(search, folds=5)
    calibrated.fit(X[:300], y[:300], groups, sample_weight=np.ones(300))
    np.testing.assert_array_equal(
        calibrated.predict(X), search.fit(X[:300], y[:300], groups).predict(X)
    )
    covered = calibrated.predict_set(X[300:], 0.8)[np.arange(2000), y[300:]]
    assert covered.mean() == pytest.approx(0.8, abs=0.06)


def test_calibration_counts_a_row_by_its_weight(rng):
    (X, y), weights = blobs(rng, 90, apart=0.5), np.arange(90) % 4
    copies = np.repeat(np.arange(90), weights)
    weighted = fp.CalibratedClassifier(fp.MEDClassifier()).fit(X, y, sample_weight=weights)
    repeated = fp.CalibratedClassifier(fp.MEDClassifier()).fit(X[copies], y[copies], copies)
    np.testing.assert_allclose(weighted.p_values(X + 0.1), repeated.p_values(X + 0.1))
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=0.02)
    with pytest.warns(UserWarning, match="only the calibration uses it"):
        fp.CalibratedClassifier(fp.CDWClassifier(max_iter=1)).fit(X, y, sample_weight=weights)


@pytest.mark.parametrize(
    ("size", "confidence"), [(9, 0.9), (4, np.float32(0.8)), (19, 0.95), (2, 2 / 3)]
)
def test_a_p_value_of_exactly_one_less_the_confidence_is_not_above_it(size, confidence):
    X, y = column(*range(2 * size)), np.repeat([0, 1], size)
    model = fp.CalibratedClassifier(fp.MEDClassifier()).fit(X, y)
    assert not model.predict_set([[1e6]], confidence).any()
    assert model.predict_set([[1e6]], confidence + 1e-6).all()


def test_scikit_learns_own_class_is_told_from_ours(rng):
    theirs, message = (
        sklearn.neighbors.KNeighborsClassifier(),
        (
            "not scikit-learn's KNeighborsClassifier. "
            "Use `from fastproto import KNeighborsClassifier`"
        ),
    )
    for call in (fp.leave_one_out, fp.distributed.leave_one_out):
        with pytest.raises(TypeError, match=message):
            call(theirs, *blobs(rng))
