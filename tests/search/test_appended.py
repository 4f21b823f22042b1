"""`partial_fit` keeps what has been built on the earlier rows."""

import pickle

import numpy as np
import pytest
from support import assert_same, blobs

import fastproto as fp
from fastproto._jit import tuning


@pytest.mark.parametrize(("metric", "is_fixed"), [("cosine", True), ("seuclidean", False)])
def test_only_the_new_rows_are_searched_afresh(rng, metric, is_fixed):
    X, y = blobs(rng, 1200, 4)
    X[1005:1010] = X[:5]  # Ties go to the earlier rows.
    model = fp.KNeighborsClassifier(7, metric=metric).fit(X[:1000], y[:1000])
    sizes = []
    for stop in 1003, 1006, 1040, 1200:
        with tuning.override(small_segment_bytes=0):
            model.partial_fit(X[model.n_samples_fit_ : stop], y[model.n_samples_fit_ : stop])
        whole = fp.KNeighborsClassifier(7, metric=metric).fit(X[:stop], y[:stop])
        with fp.record_plans() as plans:
            found = model.kneighbors(X[:20])
        sizes.append([plan.prototypes for plan in plans])
        assert_same(found, whole.kneighbors(X[:20]))
        assert_same(model.kneighbors(), whole.kneighbors())
        for each in model, pickle.loads(pickle.dumps(model)):
            np.testing.assert_array_equal(each.predict_proba(X), whole.predict_proba(X))
    expected = [[1003], [3, 1003], [37, 1003], [1200]]
    assert sizes == (expected if is_fixed else [[sum(each)] for each in expected])
