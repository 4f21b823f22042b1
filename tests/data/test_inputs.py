"""Data as users hold it, and the errors for data that is wrong."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import assert_same, column

import fastproto as fp

CLEAN = np.random.default_rng(0).integers(0, 2, (30, 4)).astype(np.float64)


def _read_only(rows):
    rows = rows.copy()
    rows.flags.writeable = False
    return rows


def _misaligned(rows):
    return np.frombuffer(b"." + rows.tobytes(), offset=1).reshape(rows.shape)


FORMS = {
    **{t: lambda rows, t=t: rows.astype(t) for t in ("?", "i1", "u8", "f2", "f4", ">f8", "g", "O")},
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(rows[::-1], 2, axis=1)[::-1, ::2],
    "read-only": _read_only,
    "misaligned": _misaligned,
    "nothing masked": np.ma.array,
    "frame": pd.DataFrame,
    "nullable": lambda rows: pd.DataFrame(rows).astype({0: "Int64", 1: "boolean", 2: "Float32"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_equals_its_float64_copy(form):
    data, y = FORMS[form](CLEAN), np.arange(30) % 3
    assert_same(fp.nearest(data, data, 3), fp.nearest(CLEAN, CLEAN, 3))
    assert_same(fp.pairwise_distances(data, CLEAN), fp.pairwise_distances(CLEAN))
    for model in (fp.MEDClassifier(), fp.MEDClassifier("k_nearest")):
        expected = model.fit(CLEAN, y).class_distances(CLEAN)
        assert_same(model.fit(data, y).class_distances(data), expected)
    np.testing.assert_array_equal(np.asarray(data, np.float64), CLEAN)


def _with(cell, dtype=object):
    rows = CLEAN.astype(dtype)
    rows[17, 2] = cell
    return rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (_with(np.nan, "f4"), "NaN.*row 17, column 2"),
        (_with(-np.inf, "f8"), "infinity.*row 17, column 2"),
        (_with(1e305, "f8"), "row 17, column 2; the limit"),
        (_with(None), "missing.*row 17, column 2"),
        (_with("1.5").tolist(), "text.*row 17, column 2"),
        (_with(1j), "Complex.*row 17, column 2"),
        (pd.DataFrame(_with(np.nan, "f8")).astype("Int64"), "missing.*row 17, column 2"),
        (np.ma.masked_equal(_with(9, "f8"), 9), "masked.*row 17, column 2"),
        (CLEAN.astype(complex), "Complex"),
        (scipy.sparse.csr_array(CLEAN), "sparse"),
        (CLEAN[0], "2-D"),
        (CLEAN[:, :3], "features"),
        ([[1, 2, 3, 4], [1]], "rectangular"),
    ],
)
def test_bad_data_is_named(small_blocks, data, message):
    calls = {
        "queries": lambda: fp.nearest(data, CLEAN),
        "prototypes": lambda: fp.furthest(CLEAN, data),
        "Y": lambda: fp.pairwise_distances(CLEAN, data),
        "X": lambda: fp.MEDClassifier().fit(CLEAN, np.arange(30) % 2).predict(data),
    }
    for name, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message) as caught:
            call()
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 4}, "k=4"),
        ({"k": 0}, "k must"),
        ({"k": 1.5}, "k must"),
        ({"metric": "hamming"}, "metric must"),
        ({"p": 3}, "'p'"),
        ({"metric": "minkowski", "p": 0}, "p must"),
        ({"metric": "minkowski", "p": np.nan}, "p must"),
        ({"metric": "minkowski", "w": [1, -1]}, "w is negative"),
        ({"metric": "seuclidean", "V": [1, 0]}, "V must be positive"),
        ({"metric": "seuclidean"}, "column 1"),
        ({"metric": "mahalanobis"}, "singular"),
        ({"metric": "mahalanobis", "VI": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"metric": "weighted"}, "needs W"),
        ({"metric": "weighted", "W": [1, 2, 3]}, "W must have shape"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp.nearest([[0, 0]], [[0, 1], [1, 1], [2, 1]], **options)


def test_too_few_candidates():
    with pytest.raises(ValueError, match="k=3"):
        fp.PrototypeIndex(column(0, 1, 2)).nearest(k=3)
    with pytest.raises(ValueError, match="class 'a'"):
        fp.PrototypeIndex(column(0, 1, 9, 10, 11), list("aabbb")).nearest(k=2, per_class=True)
    with pytest.raises(ValueError, match="labels"):
        fp.PrototypeIndex(column(0, 1)).nearest(per_class=True)
    with pytest.raises(ValueError, match="prototypes has 0"):
        fp.nearest([[0]], np.empty((0, 1)))


def test_reordered_columns():
    frame = pd.DataFrame(CLEAN, columns=list("abcd"))
    with pytest.raises(ValueError, match="same order"):
        fp.nearest(frame[list("bacd")], frame)


def test_a_distance_that_overflows_is_an_error():
    with pytest.raises(ValueError, match="too large"):
        fp.nearest([[1e200]], [[0]], metric="sqeuclidean")
    with pytest.raises(ValueError, match="too large for float32"):
        fp.pairwise_distances(np.float32([[3e38], [-3e38]]))


def test_a_result_that_cannot_fit_is_refused():
    rows = np.broadcast_to(np.float32(0), (3_000_000, 1))
    with pytest.raises(MemoryError, match=r"36,000\.0 GB.*nearest.*out="):
        fp.pairwise_distances(rows)
    with pytest.raises(MemoryError, match="smaller k"):
        fp.nearest(rows, rows, 3_000_000)
