"""Reading an index back, starting one empty, and `max_distance`."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from support import assert_same, blobs, directly

import fastproto as fp
from fastproto._jit import tuning


@pytest.mark.parametrize("hold", [np.float32, np.float16, csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_rows_and_labels_are_read_back_as_they_were_stored(rng, hold, metric):
    X, labels = rng.integers(-9, 9, (60, 4)).astype(float), rng.choice(["a", "bcd"], 60)
    with tuning.override(small_segment_bytes=0):
        index = fp.PrototypeIndex(hold(X[:40]), labels[:40], metric=metric)
        index.add(hold(X[40:]), labels[40:])
        index.remove(range(1, 20))
    wanted = np.array([[59, 0], [20, 59]])
    rows = index.rows(wanted)
    np.testing.assert_array_equal(
        rows.toarray().reshape(2, 2, 4) if hold is csr_array else rows, X[wanted]
    )
    np.testing.assert_array_equal(index.labels(wanted), labels[wanted])
    assert (index.labels(59), len(index.labels([])), index.rows([]).shape) == (
        labels[59],
        0,
        (0, 4),
    )
    for bad, words in (5, "has been removed"), (60, "never given"), (-1, "padded"):
        for read in index.rows, index.labels:
            with pytest.raises(ValueError, match=words):
                read([0, bad])


@pytest.mark.parametrize("labels", [None, []])
def test_an_index_may_start_empty(rng, labels):
    X, y = blobs(rng)
    index = pickle.loads(pickle.dumps(fp.PrototypeIndex(np.empty((0, 3)), labels).prepare()))
    assert index.nearest(X[:1], pad=True).indices.tolist() == [[-1]]
    index.add(X, names := np.array(["a", "b", "c"])[y])
    assert_same(
        index.nearest(X, 2, per_class=True),
        fp.PrototypeIndex(X, names).nearest(X, 2, per_class=True),
    )


def test_an_empty_index_cannot_fit_a_metric():
    with pytest.raises(ValueError, match="fitted to the prototypes"):
        fp.PrototypeIndex(np.empty((0, 3)), metric="seuclidean")


def cut_off(found, limit):
    is_beyond = found.distances > limit
    return np.where(is_beyond, np.inf, found.distances), np.where(is_beyond, -1, found.indices)


@pytest.mark.parametrize("is_self", [False, True])
def test_max_distance_on_every_engine(rng, engine, is_self):
    X = rng.integers(0, 6, (700, 5)).astype("f4")
    queries = None if is_self else X[:90] + [0, 0, 0, 0, 1]
    expected = directly(fp.nearest, queries, X, 6)
    for limit in 0, 1, 2**0.5, np.inf:  # Many distances are exactly these.
        assert_same(fp.nearest(queries, X, 6, max_distance=limit), cut_off(expected, limit))


@pytest.mark.parametrize(
    "metric", ["euclidean", "cosine", "inner_product", "hamming", "canberra", "gower"]
)
@pytest.mark.parametrize("count", [30, 3000])
def test_max_distance_under_each_kind_of_metric(rng, metric, count):
    X, y = rng.integers(0, 4, (count, 8)).astype(float), np.arange(count) % 3
    index = fp.PrototypeIndex(X, y, metric=metric)
    index.remove([3])
    for options in {}, {"per_class": True}, {"other_label": y[:20]}:
        expected = index.nearest(X[:20], 4, **options)
        limit = np.sort(expected.distances, axis=None)[expected.distances.size // 2]
        assert_same(
            index.nearest(X[:20], 4, max_distance=limit, **options), cut_off(expected, limit)
        )


def test_max_distance_pads_past_the_last_row_and_is_checked():
    assert fp.nearest([[0]], [[1], [5]], 3, max_distance=2).indices.tolist() == [[0, -1, -1]]
    for bad in -1, np.nan, "far", [1, 2]:
        with pytest.raises((TypeError, ValueError), match="max_distance"):
            fp.nearest([[0]], [[1]], max_distance=bad)
