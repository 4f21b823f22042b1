import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from imblearn.under_sampling import EditedNearestNeighbours
from support import blobs, column

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@given(seed=st.integers(0, 2**32), span=st.integers(1, 9))
def test_both_against_their_oracles_with_ties(metric, seed, span):
    random = np.random.default_rng(seed)
    X, y = random.integers(0, span, (25, 2)), random.integers(0, 3, 25)
    assert fp.condense(X, y, metric=metric).tolist() == reference.condense(X, y, metric=metric)
    assert fp.edit(X, y, 4, metric=metric).tolist() == reference.edit(X, y, 4, metric=metric)


@pytest.mark.parametrize("chunk_bytes", [100, 2**20])
@pytest.mark.parametrize("seed", range(3))
def test_condensing_where_masses_of_rows_tie(seed, chunk_bytes):
    """Rows of a few flags are mostly the same distance apart, so even long lists are all ties."""
    random = np.random.default_rng(seed)
    X, y = random.random((70, 40)) < 0.03, random.choice(3, 70, p=[0.8, 0.1, 0.1])
    with tuning.override(chunk_bytes=chunk_bytes):
        assert fp.condense(X, y).tolist() == reference.condense(X, y)


def assert_consistent(X, y, kept, **options):
    distances = fp.pairwise_distances(X, X[kept], **options)
    own, other = (np.where((y[:, None] == y[kept]) == same, distances, np.inf) for same in (1, 0))
    assert (own.min(axis=1) < other.min(axis=1)).all()


def test_a_small_subset_gets_every_row_right(rng, engine):
    X, y = blobs(rng, 1500, apart=2)
    kept = fp.condense(X, y)
    assert len(kept) < 500
    assert_consistent(X, y, kept)


def test_sparse_rows_and_rows_of_zeros(rng):
    X, y = rng.random((200, 40)) * (rng.random((200, 40)) < 0.2), np.arange(200) % 3
    X[:50] = 0
    kept = fp.condense(scipy.sparse.csr_array(X), y, metric="cosine")
    assert np.count_nonzero(kept < 50) <= 3
    assert_consistent(X[50:], y[50:], kept[kept >= 50] - 50, metric="cosine")


def test_copies_that_differ_in_label_are_kept_once_each():
    assert len(fp.condense(np.zeros((900, 2)), np.arange(900) % 3)) == 3
    assert fp.condense(column(0, 1, 2), list("aaa")).tolist() == [1]


def test_edit_agrees_with_imbalanced_learn(rng):
    X, y = blobs(rng, 300, classes=2, apart=0.5)
    theirs = EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode")
    theirs.fit_resample(X, y)
    assert fp.edit(X, y).tolist() == sorted(theirs.sample_indices_)


def test_errors():
    X, y = column(0, 1, 2), [0, 0, 1]
    with pytest.raises(ValueError, match="only 2 other"):
        fp.edit(X, y)
    with pytest.raises(ValueError, match="not its own nearest"):
        fp.condense(X, y, metric="inner_product")
    for call in (fp.condense, fp.edit):
        with pytest.raises(ValueError, match="one label for each"):
            call(X, y[:2])
        with pytest.raises(ValueError, match="NaN.* row 1"):
            call(column(0, np.nan, 1, 2), [0, 0, 1, 1])
