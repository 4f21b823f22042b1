"""A column's type means the same in every library."""

import datetime

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from support import assert_same

import fastproto as fp

TIMES = {
    "datetime": datetime.datetime(2020, 1, 1),
    "date": datetime.date(2020, 1, 1),
    "duration": datetime.timedelta(1),
    "time": datetime.time(1),
}


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("beside", [[1.5, 2.5], [1, 2], [1.5, None]])
def test_times_are_not_numbers(table, kind, beside):
    X = table({"x": beside, "when": [TIMES[kind]] * 2})
    with pytest.raises(TypeError, match="prototypes"):
        fp.nearest(None, X, metric="nan_euclidean")


def test_nor_are_nested_times_or_numpys_durations():
    nested = pl.DataFrame({"x": [1.0], "s": [{"when": TIMES["date"]}]})
    for X in (nested, [[1.5, np.timedelta64(1, "D")]]):
        with pytest.raises(TypeError, match="X (has type|contains a timedelta)"):
            fp.pairwise_distances(X)


@pytest.mark.parametrize("width", [2, 3])
def test_a_null_row_of_a_polars_array_is_missing_and_nothing_else_is(width):
    rows = np.arange(3.0 * width).reshape(3, width)
    rows[1] = np.nan
    held = pl.Series([rows[0].tolist(), None, rows[2].tolist()], dtype=pl.Array(pl.Float64, width))
    assert_same(*(fp.pairwise_distances(X, metric="nan_euclidean") for X in (held, rows)))
    with pytest.raises(ValueError, match="missing value at row 1"):
        fp.pairwise_distances(held)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_the_floats_that_models_give(rng, dtype):
    X = rng.normal(size=(50, 8)).astype(dtype)
    assert_same(fp.PrototypeIndex(X).nearest(X, 3), fp.nearest(X.astype("f8"), X.astype("f8"), 3))
    X[3, 2] = np.nan
    with pytest.raises(ValueError, match="row 3, column 2"):
        fp.nearest(None, X)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_packed_bits_as_int8(rng, metric):
    bits, options = rng.integers(0, 256, (300, 9), np.uint8), {"metric": metric, "packed": True}
    signed, expected = bits.view(np.int8), fp.nearest(bits, bits, 3, **options)
    assert_same(fp.nearest(signed, signed, 3, **options), expected)
    assert_same(fp.PrototypeIndex(signed, **options).nearest(bits, 3), expected)


@pytest.mark.parametrize("shape", [(3000, 64), (5000, 3), (40, 2000), (1, 1)])
@pytest.mark.parametrize("density", [1, 0.05])
def test_dense_and_sparse_of_one_shape(rng, shape, density):
    X = rng.random(shape) * (rng.random(shape) < density)
    sparse = scipy.sparse.csr_array(X)
    for queries, prototypes in (X, sparse), (sparse, X):
        assert not fp.nearest(queries, prototypes).distances.any()
        assert fp.PrototypeIndex(prototypes).count_within(queries, 0).all()
