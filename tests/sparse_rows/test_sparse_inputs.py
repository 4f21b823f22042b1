"""Sparse data as users hold it gives the result of its dense copy, or an error that says why."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sparse_data import METRICS, assert_near, table, tolerance, widened
from support import assert_same, only_engine

import fastproto as fp

FORMATS = ("csr", "csc", "coo", "bsr", "lil", "dok", "dia")


def in_format(rows, name, kind="array"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", scipy.sparse.SparseEfficiencyWarning)
        return getattr(scipy.sparse, f"{name}_{kind}")(rows)


@pytest.mark.parametrize("name", FORMATS)
@given(
    seed=st.integers(0, 2**32),
    metric=st.sampled_from([*METRICS, "chebyshev", "hamming"]),
    kind=st.sampled_from(["array", "matrix"]),
    dtype=st.sampled_from(["?", "i1", "u1", "u2", "i8", "u8", "f4", "f8", "g"]),
)
def test_any_format_type_and_metric(name, seed, metric, kind, dtype):
    rows = in_format(table("counts", 30, seed=seed).astype(dtype), name, kind)
    dense, before = rows.toarray().astype(float), pickle.dumps(rows)
    found = fp.pairwise_distances(rows, rows, metric, dtype="f8")
    assert_near(found, fp.pairwise_distances(dense, dense, metric), tolerance(metric, dense, dense))
    assert_same([fp.nearest(rows, rows, 3, metric=metric).distances], [np.sort(found)[:, :3]])
    assert pickle.dumps(rows) == before


@pytest.mark.parametrize("name", ["csr", "csc", "coo"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "?"])
@pytest.mark.parametrize("index_type", ["i4", "i8"])
def test_unsorted_and_repeated_entries_and_stored_zeros(rng, name, dtype, index_type):
    values = (rng.normal(size=3000) * 60 * (rng.random(3000) < 0.8)).astype(dtype)
    indices, starts = 10 * rng.integers(0, 6, 3000), np.arange(0, 3001, 50)
    rows = scipy.sparse.csr_array((values, indices, starts), (60, 60))
    rows.indices, rows.indptr = rows.indices.astype(index_type), rows.indptr.astype(index_type)
    rows.has_canonical_format = name == "csr"  # A flag that is stale must not be believed.
    rows = {"csr": rows, "csc": rows.T, "coo": rows.tocoo()}[name]
    for array in vars(rows).values():
        if isinstance(array, np.ndarray):
            array.setflags(write=False)
    clean, before = scipy.sparse.csr_array(rows.toarray()), pickle.dumps(rows)
    for metric in ("euclidean", "jaccard"):
        assert_same(*(fp.nearest(None, each, 5, metric=metric) for each in (rows, clean)))
    assert pickle.dumps(rows) == before


def test_a_kept_matrix_is_a_copy():
    rows = table("counts", 50)
    queries, index = rows.copy(), fp.PrototypeIndex(rows)
    expected = fp.nearest(queries, rows, 2)
    rows.data[:], rows.indices[:] = 7, 0
    assert_same(index.nearest(queries, 2), expected)


def test_pandas_frames():
    rows = table("counts", 50)
    frame = pd.DataFrame(rows.toarray()).add_prefix("word ").astype(pd.SparseDtype(float, 0))
    mixed = frame.assign(**{"word 0": rows.toarray()[:, 0].astype(int)})
    for each in frame, mixed, frame.astype(pd.SparseDtype(int, 0)):
        with only_engine("inverted"):
            assert_same(fp.nearest(None, each, 3), fp.nearest(None, rows, 3))
    with pytest.raises(ValueError, match="feature names should match"):
        fp.nearest(frame.iloc[:, ::-1], frame)
    ones = pd.DataFrame([[1, 1], [1, 4]]).astype(pd.SparseDtype(int, 1))
    assert fp.nearest([[1, 1]], ones, 2).distances.tolist() == [[0, 3]]
    with pytest.raises(ValueError, match="missing value at row 0, column 1"):
        fp.nearest(None, pd.DataFrame([[1, np.nan], [1, 4]]).astype(pd.SparseDtype(float)))


def test_no_entries_and_no_queries():
    zeros = scipy.sparse.csr_array((5, 9))
    for metric in METRICS:
        expected = fp.nearest(None, zeros.toarray(), 2, metric=metric)
        with only_engine("inverted"):
            assert_same(fp.nearest(None, zeros, 2, metric=metric), expected)
    assert fp.nearest(zeros[:0], zeros, 2).indices.shape == (0, 2)
    assert fp.count_within(zeros[:0], zeros, 1).shape == (0,)
    with pytest.raises(ValueError, match="0 sample"):
        fp.nearest(zeros, zeros[:0])


def damaged(name, **changes):
    rows = in_format(np.eye(3, 9), name)
    for attribute, value in changes.items():
        setattr(rows, attribute, np.array(value, getattr(rows, attribute).dtype))
    return rows


def uneven_lists():
    rows = in_format(np.eye(3, 9), "lil")
    rows.data[0].extend([1.0] * 50)
    return rows


MALFORMED = {
    "a column too high": lambda: damaged("csr", indices=[0, 1, 9]),
    "a negative column": lambda: damaged("csr", indices=[0, -1, 2]),
    "offsets that fall": lambda: damaged("csr", indptr=[0, 3, 1, 3]),
    "offsets that fall to zero": lambda: damaged("csr", indptr=[0, 10**6, 0, 0]),
    "offsets past the end": lambda: damaged("csr", indptr=[0, 1, 2, 10**6]),
    "too few offsets": lambda: damaged("csr", indptr=[0, 1]),
    "too few values": lambda: damaged("csr", data=[1]),
    "a row too high in CSC": lambda: damaged("csc", indices=[0, 1, 10**6]),
    "a row too high in COO": lambda: damaged("coo", row=[0, 1, 10**6]),
    "a block too far": lambda: damaged("bsr", indices=[0, 1, 10**6]),
    "lists of unequal length": uneven_lists,
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_matrix_is_refused(fault):
    for call in (
        lambda rows: fp.nearest(rows, np.eye(9)),
        lambda rows: fp.pairwise_distances(rows, metric="chebyshev"),
        lambda rows: fp.MEDClassifier().fit(rows, [0, 1, 1]),
        lambda rows: fp.NearestNeighbors(metric=lambda x, z: 0.0).fit(rows),
    ):
        with pytest.raises(ValueError, match="is a malformed sparse matrix"):
            call(MALFORMED[fault]())


@pytest.mark.parametrize("bad", [np.nan, np.inf, -2e300])
def test_a_bad_value_is_refused_in_the_words_used_for_a_dense_one(bad):
    dense, messages = table("counts", 9).toarray(), []
    dense[5, 7] = bad
    for rows in dense, scipy.sparse.csc_array(dense):
        with pytest.raises(ValueError, match="row 5, column 7") as caught:
            fp.nearest(None, rows, metric="jaccard")
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_other_refusals():
    rows = table("counts", 9)
    with pytest.raises(ValueError, match="Complex"):
        fp.nearest(None, rows * 1j)
    with pytest.raises(ValueError, match="has 59 features"):
        fp.nearest(rows[:, 1:], rows)
    with pytest.raises(ValueError, match="within ±1e.150"):
        fp.PrototypeIndex(rows * 1e200, metric="inner_product")
    with pytest.raises(ValueError, match="too large"):
        fp.nearest(None, rows * 1e200, 8, metric="sqeuclidean")
    for metric in ("chebyshev", "correlation", "seuclidean", "mahalanobis"):
        with pytest.raises(ValueError, match="1,000,000,000 columns.*Use kNN"):
            fp.nearest(None, widened(rows, 10**9), metric=metric)
