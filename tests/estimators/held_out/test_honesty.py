"""No row is judged by a model that learned from its label."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from support import blobs, classifiers

import fastproto as fp

LEARNERS = [
    fp.CDWClassifier(max_iter=30),
    fp.CDWClassifier("mean", learn_prototypes=True, max_iter=30, warm_start=True),
    fp.PrototypeClassifier(10, max_iter=3),
]


def _errors(model, X, y):
    """From each call that evaluates this estimator."""
    yield fp.leave_one_out(model, X, y).error
    yield fp.leave_one_out(model, X, y, np.arange(len(y)) // 20).error
    yield 1 - fp.LeaveOneOutSearch(model, {"n_jobs": [1]}).fit(X, y).best_score_
    if model._k_parameter:
        yield from fp.leave_one_out_curve(model, X, y, [1, 5]).errors
    if model.__fastproto_fit_spec__() is not None:
        yield fp.distributed.leave_one_out(model, X, y).error
    if hasattr(model, "class_distances"):
        # A calibration that had seen its rows would be sure of its answers.
        probabilities = fp.CalibratedClassifier(model).fit(X, y).predict_proba(X[::-1, ::-1])
        yield 1 - probabilities.max(axis=1).mean()


@pytest.mark.filterwarnings("ignore:.*singular")
@pytest.mark.parametrize(
    "model",
    [*classifiers()[:10], *LEARNERS, fp.RadiusNeighborsClassifier(10, outlier_label=0)],
    ids=repr,
)
def test_on_noise_every_evaluation_gives_chance(rng, model):
    X, y = rng.standard_normal((100, 50)), np.arange(100) % 2
    errors = [*_errors(model, X, y)]
    assert 0.3 < min(errors) <= max(errors) < 0.7


def test_cdw_keeps_its_own_optimistic_estimate(rng):
    model = fp.CDWClassifier().fit(rng.standard_normal((100, 50)), np.arange(100) % 2)
    assert model.history_["loo_error"].min() < 0.2


@pytest.mark.parametrize("model", LEARNERS, ids=repr)
def test_folds_are_seeded_stratified_and_really_refitted(rng, monkeypatch, model):
    X, y = blobs(rng, 60, apart=0.5)
    X[:, 0] += np.arange(60) * 1e-9
    seen, fit = [], type(model).fit

    def noting(self, table, labels):
        seen.append(np.isin(X[:, 0], table.values[:, 0]))
        return fit(self, table, labels)

    with monkeypatch.context() as patch:
        patch.setattr(type(model), "fit", noting)
        result = fp.leave_one_out(model, X, y, folds=4)
    assert result.folds == len(seen) == 4
    assert all(np.bincount(y[~is_seen]).tolist() == [5, 5, 5] for is_seen in seen)
    numbers = np.argmin(seen, axis=0)
    expected = cross_val_predict(model, X, y, groups=numbers, cv=LeaveOneGroupOut())
    np.testing.assert_array_equal(result.predictions, expected)
    search = fp.LeaveOneOutSearch(model, {"max_iter": [model.max_iter]}, folds=4).fit(X, y)
    assert search.best_score_ == pytest.approx(1 - result.error)


def test_the_result_counts_its_folds(rng):
    (X, y), cdw = blobs(rng, 30), fp.CDWClassifier(max_iter=1)
    assert fp.leave_one_out(fp.MEDClassifier(), X, y).folds is None
    assert fp.leave_one_out_curve(fp.KNeighborsRegressor(), X, y, [1], y).folds == 3
    assert pickle.loads(pickle.dumps(fp.leave_one_out(cdw, X, y))).folds == 10
    assert fp.leave_one_out(cdw, X, y, np.arange(30) % 12).folds == 12
    assert fp.leave_one_out(cdw, X[:3], [0, 0, 1]).predictions.tolist()[2] == 0
    for folds in (1, 2.5, None):
        with pytest.raises(ValueError, match="folds must be an integer of at least 2"):
            fp.leave_one_out(clone(cdw), X, y, folds=folds)
