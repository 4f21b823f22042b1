"""Probabilities, frames and summaries of leave-one-out's results."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import blobs

import fastproto as fp

WITH_PROBABILITIES = [
    fp.KNeighborsClassifier(weights="distance"),
    fp.GaussianClassifier(regularization=0),
]


@pytest.mark.parametrize("model", WITH_PROBABILITIES, ids=repr)
@pytest.mark.parametrize("most_kept", [0, 2**25])
def test_probabilities_are_those_of_refits(rng, monkeypatch, model, most_kept):
    monkeypatch.setattr("fastproto.evaluation._MOST_KEPT_BYTES", most_kept)
    X, y = blobs(rng, 45)
    expected = cross_val_predict(model, X, y, cv=LeaveOneOut(), method="predict_proba")
    for result in (
        fp.leave_one_out(model, X, y),
        pickle.loads(pickle.dumps(fp.leave_one_out(model, X, y))),
        fp.distributed.leave_one_out(model, da.from_array(X, 10), y),
    ):
        np.testing.assert_allclose(result.probabilities, expected, atol=1e-9)


def test_a_second_pass_notices_rows_that_have_changed(rng, monkeypatch):
    monkeypatch.setattr("fastproto.evaluation._MOST_KEPT_BYTES", 0)
    X, y = blobs(rng, 45)
    result = fp.leave_one_out(fp.GaussianClassifier(), X, y)
    X[:] = X[::-1]
    with pytest.raises(ValueError, match="X has changed"):
        _ = result.probabilities


def test_frames(rng):
    X, y = blobs(rng, 45)
    labels = pd.Series(np.array(list("abc"))[y], np.arange(45) + 100)
    result = fp.leave_one_out(fp.KNeighborsClassifier(), X, labels)
    frame = pickle.loads(pickle.dumps(result)).to_frame()
    assert list(frame) == ["true", "predicted", "margin", "p(a)", "p(b)", "p(c)"]
    assert (frame["true"] == labels).all()
    assert (frame["true"] != frame["predicted"]).mean() == result.error
    assert list(fp.leave_one_out(fp.MEDClassifier(), X, y).to_frame())[-1] == "margin"
    frame = fp.leave_one_out(fp.KNeighborsRegressor(), X, X[:, :2]).to_frame()
    assert list(frame) == ["true 0", "true 1", "predicted 0", "predicted 1"]
    curve = fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y, [5, 1])
    np.testing.assert_array_equal(curve.to_frame(), np.c_[[5, 1], curve.errors, curve.scores])


@pytest.mark.parametrize("model", [fp.KNeighborsClassifier(), fp.KNeighborsRegressor()])
def test_they_print_as_a_few_lines(rng, model):
    X, y = blobs(rng, 900, classes=300)
    result, curve = fp.leave_one_out(model, X, y), fp.leave_one_out_curve(model, X, y)
    assert len(repr(result)) < 200 and "900 rows" in repr(result)
    assert len(repr(curve).splitlines()) == 5 and f"best_k: {curve.best_k}" in repr(curve)
