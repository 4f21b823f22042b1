import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.metrics import log_loss
from support import blobs, column

import fastproto as fp
from fastproto import reference


class Foreign(ClassifierMixin, BaseEstimator):
    """Keeps its rows, and has a scale that depends on how many they are."""

    def fit(self, X, y):
        self.model_, self.scale_ = fp.MEDClassifier("nearest").fit(X, y), len(y) ** 3
        self.classes_, self.predict = self.model_.classes_, self.model_.predict
        return self

    def class_distances(self, X):
        return self.scale_ * self.model_.class_distances(X)


@pytest.mark.parametrize(
    ("model", "oracle", "options"),
    [
        (fp.MEDClassifier(), reference.med_distances, {}),
        (fp.MEDClassifier("nearest"), reference.med_distances, {"prototype": "nearest"}),
        (fp.MEDClassifier("k_nearest"), reference.med_distances, {"prototype": "k_nearest"}),
        (fp.MICDClassifier(), reference.micd_distances, {}),
        *(
            (fp.GaussianClassifier(kind), reference.gaussian_distances, {"kind": kind})
            for kind in ("full", "diagonal", "pooled")
        ),
    ],
)
@pytest.mark.parametrize("groups", [None, np.arange(36) // 3])
def test_p_values_against_the_oracle(rng, small_blocks, model, oracle, options, groups):
    (X, y), queries = blobs(rng, 36, 2), rng.normal(size=(40, 2))
    left_out = reference.leave_one_out(oracle, X, y, groups, **options)
    own = [
        [each[c] for each, label in zip(left_out, y, strict=True) if label == c] for c in range(3)
    ]
    expected = [
        [reference.p_value(own[c], d) for c, d in oracle(X, y, x, **options).items()]
        for x in queries
    ]
    calibrated = fp.CalibratedClassifier(model).fit(X, y, groups)
    np.testing.assert_allclose(calibrated._saved["own_distances"], np.sort(own).ravel(), 1e-9)
    np.testing.assert_allclose(calibrated.p_values(queries), expected)
    np.testing.assert_array_equal(calibrated.predict_set(queries, 0.75), np.array(expected) > 0.25)


@pytest.mark.parametrize(
    "model",
    [
        fp.MEDClassifier("nearest"),
        fp.MEDClassifier(metric="inner_product"),
        fp.GaussianClassifier(),
        fp.CDWClassifier(max_iter=5),
        fp.PrototypeClassifier(200, max_iter=2),
        Foreign(),
    ],
    ids=repr,
)
def test_coverage_and_probabilities_on_new_rows(rng, model):
    X, y = blobs(rng, 4000, 6, apart=0.7)
    training, queries, answers = (X[:1000], y[:1000]), X[1000:], y[1000:]
    calibrated = fp.CalibratedClassifier(model).fit(*training)
    predicted, probabilities = calibrated.predict(queries), calibrated.predict_proba(queries)
    np.testing.assert_array_equal(predicted, clone(model).fit(*training).predict(queries))
    np.testing.assert_array_equal(probabilities.argmax(axis=1), predicted)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.max(axis=1).mean() == pytest.approx(
        np.mean(predicted == answers), abs=0.04
    )
    assert log_loss(answers, probabilities) < 0.8 * np.log(3)
    covered = calibrated.predict_set(queries, 0.9)[np.arange(3000), answers]
    assert covered.mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("model", [fp.MEDClassifier("nearest"), Foreign()], ids=repr)
def test_near_copies_need_groups(rng, model):
    X, y = blobs(rng, 1500)
    groups = np.arange(1000) // 2
    copies = X[groups] + 1e-3 * rng.normal(size=(1000, 3))
    coverage = [
        fp.CalibratedClassifier(model)
        .fit(copies, y[groups], each)
        .predict_set(X[500:], 0.7)[np.arange(1000), y[500:]]
        .mean()
        for each in (None, groups)
    ]
    assert coverage[0] < 0.2
    assert 0.65 < coverage[1] < 0.8  # Models that lack a fifth of the rows err on the safe side.


def test_a_row_far_from_every_class_is_in_no_set(rng):
    model = fp.CalibratedClassifier(fp.MICDClassifier()).fit(*blobs(rng, 300))
    assert not model.predict_set([[50, 0, 0]]).any()


def test_the_closest_class_is_the_likeliest_by_however_little():
    X, y = column(-1, -1, -1, 1, 1, 1), [0, 0, 0, 1, 1, 1]
    model, queries = (
        fp.CalibratedClassifier(fp.MEDClassifier()).fit(X, y),
        column(0, 2e-16, 1e15, 1),
    )
    probabilities = model.predict_proba(queries)
    assert probabilities.argmax(axis=1).tolist() == model.predict(queries).tolist() == [0, 1, 1, 1]
    assert 0.8 < probabilities[3, 1] < 0.95  # Six rows prove no more than that.


@pytest.mark.parametrize("model", [fp.MEDClassifier(), fp.CDWClassifier(max_iter=1)], ids=repr)
def test_a_class_of_one_row_is_never_ruled_out(model):
    calibrated = fp.CalibratedClassifier(model).fit(column(0, 1, 2, 3, 9), [0, 0, 0, 0, 1])
    assert calibrated.p_values([[-50]]).tolist() == [[0.2, 1]]
    assert np.isfinite(calibrated.predict_proba([[-50]])).all()


def test_errors(rng):
    X, y = blobs(rng)
    with pytest.raises(TypeError, match="must have class_distances"):
        fp.CalibratedClassifier(fp.KNeighborsClassifier()).fit(X, y)
    model = fp.CalibratedClassifier(fp.MEDClassifier()).fit(X, y)
    with pytest.raises(ValueError, match="only one group"):
        model.fit(X, y, np.zeros(60))
    for confidence in (0, 1, 95, np.nan, "high"):
        with pytest.raises(ValueError, match="confidence"):
            model.predict_set(X, confidence)


class _DependsOnItsFit(ClassifierMixin, BaseEstimator):
    """Distances to the means, raised to a power that differs between a fold and the final fit."""

    def fit(self, X, y):
        self.inner_ = fp.MEDClassifier().fit(X, y)
        self.classes_ = self.inner_.classes_
        self.power_ = 1.0 if len(X) == 2000 else 0.5
        return self

    def class_distances(self, X):
        return self.inner_.class_distances(X) ** self.power_

    def predict(self, X):
        return self.inner_.predict(X)


def test_sets_cover_where_the_folds_models_have_another_shape_than_the_final_one(rng):
    X, y = blobs(rng, 6000, apart=3)
    sets = (
        fp.CalibratedClassifier(_DependsOnItsFit())
        .fit(X[:2000], y[:2000])
        .predict_set(X[2000:], 0.9)
    )
    assert sets[np.arange(4000), y[2000:]].mean() == pytest.approx(0.9, abs=0.025)
