"""A row of zero weight is a deleted row, and what follows from that inside ensembles."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import neighbors
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier, StackingClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.validation import has_fit_parameter
from support import assert_same, blobs, classifiers, column

import fastproto as fp

pytestmark = pytest.mark.filterwarnings("ignore:.*singular")

WEIGHTED = [
    *(model for model in classifiers() if has_fit_parameter(model, "sample_weight")),
    fp.KNeighborsClassifier(4, weights="distance", tie_break="nearest"),
    fp.KNeighborsClassifier(2, weights=lambda distances: 1 / (1 + distances)),
    fp.KNeighborsClassifier(metric="mahalanobis"),
    fp.MEDClassifier(metric="seuclidean"),
    fp.MEDClassifier("nearest", metric="mahalanobis"),
    fp.MEDClassifier("k_nearest", metric="cosine"),
]


def scores(model, X):
    return (getattr(model, "class_distances", None) or model.predict_proba)(X)


def with_zero_weights(seed, loses_class, flag):
    """The rows without weight are mostly outliers, which would show wherever they leaked in."""
    random = np.random.default_rng(seed)
    X, y = blobs(random, 70)
    X[:, 2] = (X[:, 2] > 0) & (y > 0) if flag else X[:, 2]
    weights = random.choice([0, 0.5, 1, 3], 70) * ~(loses_class & (y == 0))
    X[(weights == 0) & (np.arange(70) % 3 > 0)] *= 1e15
    return X, y, weights, random.normal(size=(20, 3))


@pytest.mark.parametrize("model", WEIGHTED, ids=lambda model: repr(model).split("<")[0])
@given(seed=st.integers(0, 2**32), loses_class=st.booleans(), flag=st.booleans())
def test_a_row_of_zero_weight_is_a_deleted_row(model, seed, loses_class, flag):
    flag &= getattr(model, "metric", None) != "mahalanobis"  # A constant feature has no VI.
    X, y, weights, queries = with_zero_weights(seed, loses_class, flag)
    kept = weights > 0
    deleted = clone(model).fit(X[kept], y[kept], weights[kept])
    fits = [clone(model).fit(X, y, weights)]
    if hasattr(model, "partial_fit"):
        fits.append(clone(model).partial_fit(X[:40], y[:40], sample_weight=weights[:40]))
        fits[-1].partial_fit(X[40:], y[40:], sample_weight=weights[40:])
        if seed % 4 == 0 and hasattr(deleted, "means_"):
            fits.append(fp.distributed.fit(clone(model), da.from_array(X, 9), y, weights))
    for fitted in fits:
        np.testing.assert_array_equal(fitted.predict(queries), deleted.predict(queries))
        found = scores(fitted, queries)
        np.testing.assert_allclose(
            found[:, deleted.classes_], scores(deleted, queries), 1e-8, 1e-12
        )
        # A class with no weight keeps its column, as in scikit-learn, but can never win.
        assert np.isin(np.delete(found, deleted.classes_, axis=1), [0, np.inf]).all()


@given(seed=st.integers(0, 2**32))
def test_the_other_rows_keep_their_indices(seed):
    X, y, weights, queries = with_zero_weights(seed, False, False)
    kept, model = np.flatnonzero(weights), fp.KNeighborsClassifier(3)
    fitted, deleted = clone(model).fit(X, y, weights), model.fit(X[kept], y[kept], weights[kept])
    distances, indices = deleted.kneighbors(queries)
    assert_same(fitted.kneighbors(queries), (distances, kept[indices]))
    np.testing.assert_array_equal(fitted.kneighbors()[1][kept], kept[deleted.kneighbors()[1]])
    np.testing.assert_array_equal(fitted.predict(None)[kept], deleted.predict(None))


def test_rows_without_weight_do_not_count_towards_k():
    model = fp.KNeighborsClassifier(3).fit(column(0, 1, 2, 3), [0, 0, 1, 1], [1, 0, 0, 1])
    with pytest.raises(ValueError, match="only 2 prototypes"):
        model.predict([[0]])


@pytest.mark.parametrize("scale", [1e-320, 1e308])
def test_votes_ignore_the_scale_of_the_weights(scale):
    model = fp.KNeighborsClassifier(3).fit(column(0, 1, 2), [0, 1, 1], np.full(3, scale))
    np.testing.assert_allclose(model.predict_proba([[0]]), [[1 / 3, 2 / 3]])


def test_bagging_sees_no_signal_in_noise(rng):
    X, y = rng.normal(size=(300, 4)), rng.integers(0, 2, 300)
    bagging = BaggingClassifier(fp.KNeighborsClassifier(1), 25, oob_score=True, random_state=0)
    assert 0.4 < bagging.fit(X, y).oob_score_ < 0.6
    assert len({member.predict(X).tobytes() for member in bagging.estimators_}) == 25


@pytest.mark.parametrize("model", classifiers()[:10], ids=repr)
def test_bagging_with_a_class_that_some_members_miss(rng, model):
    X, y = blobs(rng, 90, apart=4)
    y[0] = 3
    bagging = BaggingClassifier(model, 25, oob_score=True, random_state=0).fit(X, y)
    assert bagging.oob_decision_function_.shape == (90, 4)
    assert bagging.score(X, y) > clone(model).fit(X, y).score(X, y) - 0.1


ENSEMBLES = {
    "bagging": lambda model: BaggingClassifier(model, 15, random_state=0),
    "boosting": lambda model: AdaBoostClassifier(model, n_estimators=5, random_state=0),
    "calibration": CalibratedClassifierCV,
    "one against the rest": OneVsRestClassifier,
    "stacking": lambda model: StackingClassifier([("only", model)]),
}
COUNTERPARTS = [
    (fp.KNeighborsClassifier(), neighbors.KNeighborsClassifier()),
    (fp.MEDClassifier("k_nearest"), neighbors.KNeighborsClassifier()),
    (fp.MEDClassifier(), neighbors.NearestCentroid()),
    (fp.GaussianClassifier("diagonal"), GaussianNB()),
    (fp.GaussianClassifier(), QuadraticDiscriminantAnalysis()),
    (fp.MICDClassifier(), QuadraticDiscriminantAnalysis()),
    (fp.CDWClassifier("mean", max_iter=3), neighbors.NearestCentroid()),
]


@pytest.mark.parametrize(("ours", "theirs"), COUNTERPARTS, ids=repr)
@pytest.mark.parametrize("name", ENSEMBLES)
def test_ensembles_do_as_well_as_with_scikit_learns_own(rng, name, ours, theirs):
    if name == "boosting" and not has_fit_parameter(ours, "sample_weight"):
        with pytest.raises(ValueError, match="sample_weight"):
            ENSEMBLES[name](ours).fit(*blobs(rng))
        return
    X, y = blobs(rng, 900, 4)
    if name != "boosting" or has_fit_parameter(theirs, "sample_weight"):
        theirs = ENSEMBLES[name](theirs)
    mine, expected = (
        clone(model).fit(X[:300], y[:300]).score(X[300:], y[300:])
        for model in (ENSEMBLES[name](ours), theirs)
    )
    assert mine > expected - 0.05
