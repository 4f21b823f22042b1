import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import METRICS, column, metric_options

import fastproto as fp
from fastproto import reference


@pytest.mark.parametrize("metric", METRICS)
def test_every_metric(rng, small_blocks, metric):
    X, Y, options = rng.normal(size=(23, 9)), rng.normal(size=(101, 9)), metric_options(metric, 9)
    expected = reference.pairwise_distances(X, Y, **options)
    np.testing.assert_allclose(fp.pairwise_distances(X, Y, **options), expected, 1e-12, 1e-14)
    assert not fp.pairwise_distances(X, **options).diagonal().any()


@pytest.mark.parametrize("metric", [m for m in METRICS if m[0] != "W"])
def test_the_oracle_agrees_with_scipy(rng, metric):
    X, options = rng.normal(size=(6, 4)), metric_options(metric, 4)
    theirs = options | {"metric": options["metric"].replace("manhattan", "cityblock")}
    expected = cdist(X, X, **theirs)
    np.testing.assert_allclose(reference.pairwise_distances(X, **options), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("x", "y", "dtype", "expected"),
    [
        ("f4", "f4", None, "f4"),
        ("f4", "f8", None, "f8"),
        ("u1", "f4", None, "f8"),
        ("f8", "f8", "f4", "f4"),
    ],
)
def test_result_type(x, y, dtype, expected):
    result = fp.pairwise_distances(np.ones((1, 4), x), np.zeros((1, 4), y), dtype=dtype)
    assert (result.dtype, result.item()) == (expected, 2)


@pytest.mark.parametrize("order", "CF")
def test_out(rng, order):
    X, out = rng.normal(size=(700, 3)), np.empty((700, 700), order=order)
    assert fp.pairwise_distances(X, out=out) is out
    np.testing.assert_allclose(out, cdist(X, X), rtol=1e-12)


def test_cancellation():
    assert fp.pairwise_distances([[1e9]], 1e9 + column(3, 1, 0)).tolist() == [[3, 1, 0]]


def test_tile_edges():
    for size in [*range(1, 131), 255, 256, 257, 784]:
        result = fp.pairwise_distances(
            np.zeros((size % 19 + 1, size)), np.ones((size, size)), "sqeuclidean"
        )
        assert (result == size).all()


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "inner_product"])
@pytest.mark.parametrize("count", [1, 5])
def test_a_few_rows_against_many_have_the_bits_of_the_whole_matrix(rng, metric, count):
    X = rng.normal(size=(60, 9))
    X[[0, 30]] = 0
    whole = fp.pairwise_distances(X, X, metric)
    np.testing.assert_array_equal(fp.pairwise_distances(X[:count], X, metric), whole[:count])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "chebyshev", "inner_product"])
@pytest.mark.parametrize(
    ("dtype", "bad"), [("f4", np.nan), ("f4", -np.inf), ("f8", np.nan), ("f8", 2e300)]
)
def test_a_few_rows_find_a_bad_value_among_many(rng, metric, dtype, bad):
    rows = rng.normal(size=(300, 9)).astype(dtype)
    rows[211] = rows[0]  # So that the bad value is the only difference.
    rows[211, 3] = bad
    out = np.zeros((2, 300))
    for queries, options in (rows[:1], {}), (rows[:0], {}), (rows[:2], {"out": out}):
        with pytest.raises(ValueError, match="Y .*row 211, column 3"):
            fp.pairwise_distances(queries, rows, metric, **options)
    assert not out.any()
