"""Columns of vectors, arrays that are read by slicing, and Parquet files."""

import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import assert_same, blobs, classifiers

import fastproto as fp
from fastproto._jit import tuning

VECTORS = {
    "pandas Series": lambda rows: pd.Series(list(rows), name="vector"),
    "pandas frame": lambda rows: pd.DataFrame({"vector": list(rows)}),
    "pandas with Arrow": lambda rows: pa.table({"vector": list(rows)}).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "Polars lists": lambda rows: pl.Series("vector", [list(row) for row in rows]),
    "Polars frame": lambda rows: pl.DataFrame({"vector": [list(row) for row in rows]}),
    "Arrow table": lambda rows: pa.table({"vector": list(rows)}),
    "Arrow chunks": lambda rows: pa.chunked_array(
        [pa.array(list(rows[:2])), pa.array(list(rows[2:]))]
    ),
}
OF_ONE_LENGTH = {
    "Arrow tensors": pa.FixedShapeTensorArray.from_numpy_ndarray,
    "Polars arrays": lambda rows: pl.Series("vector", rows),
    "Arrow fixed lists": lambda rows: pa.FixedSizeListArray.from_arrays(
        rows.ravel(), rows.shape[1]
    ),
}


@pytest.mark.parametrize("holder", [*VECTORS, *OF_ONE_LENGTH])
def test_a_column_of_vectors_is_a_table(rng, holder):
    X, y = blobs(rng)
    hold = (VECTORS | OF_ONE_LENGTH)[holder]
    assert_same(fp.nearest(hold(X[:9]), hold(X), 3), fp.nearest(X[:9], X, 3))
    assert_same(fp.nearest(X, hold(X)[5:]), fp.nearest(X, X[5:]))
    assert fp.nearest(hold(X)[:0], hold(X), 3).indices.shape == (0, 3)
    found = fp.GaussianClassifier().fit(hold(X), y).predict_proba(hold(X))
    np.testing.assert_array_equal(found, fp.GaussianClassifier().fit(X, y).predict_proba(X))


@pytest.mark.parametrize("hold", [pd.DataFrame, pl.DataFrame, pa.table])
def test_an_empty_frame_keeps_the_width_and_types_of_its_columns(hold):
    with pytest.raises(ValueError, match="has 1 features"):
        fp.nearest(hold({"a": [1.0]})[:0], np.eye(3))
    words = hold({"a": ["x", "y"]})
    assert fp.nearest(words[:0], words, metric="gower").indices.shape == (0, 1)


@pytest.mark.parametrize("holder", VECTORS)
def test_vectors_of_unequal_length_are_named(holder):
    name = "" if holder == "Arrow chunks" else "Column 'vector'"
    with pytest.raises(ValueError, match=f"{name}.*unequal length: 2 at row 0, and 1 at row 2"):
        fp.nearest(None, VECTORS[holder]([np.ones(2), np.ones(2), np.ones(1)]))


@pytest.mark.parametrize("hold", [pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("bad", [None, [1.0, None]])
def test_a_missing_vector_or_cell_is_refused(hold, bad):
    with pytest.raises(ValueError, match="missing value.*row 1"):
        fp.nearest(None, hold([[1.0, 2.0], bad, [3.0, 4.0]]))


class OnlySliced:
    """All that the protocol asks for. It notes the most rows that were read at once."""

    def __init__(self, rows):
        self._rows, self.shape, self.dtype, self.most_read = rows, rows.shape, rows.dtype, 0

    def __getitem__(self, key):
        assert all(isinstance(each, slice) for each in key)
        self.most_read = max(self.most_read, len(found := self._rows[key].copy()))
        return found


@pytest.fixture(params=["h5py", "zarr", "plain"])
def store(request, tmp_path):
    if request.param == "h5py":
        with h5py.File(tmp_path / "rows.h5", "w") as file:
            yield lambda rows: file.create_dataset(str(len(file)), data=rows)
    else:
        yield (
            OnlySliced
            if request.param == "plain"
            else lambda rows: zarr.array(rows, chunks=(200, 3))
        )


@pytest.mark.parametrize("dtype", ["f8", ">f4", "f2", "i2"])
def test_sliced_arrays_give_the_same_answers(rng, store, dtype, small_blocks):
    X = (blobs(rng, 900)[0] * 9).astype(dtype)
    held = store(X)
    for search, argument in (fp.nearest, 3), (fp.furthest, 2), (fp.within, 2.0):
        assert_same(search(X[:20], held, argument), search(X[:20], X, argument))
    assert_same(
        fp.nearest(held, X[:20], metric="seuclidean"), fp.nearest(X, X[:20], metric="seuclidean")
    )
    assert_same(fp.PrototypeIndex(held).nearest(X[:20]), fp.nearest(X[:20], X))
    assert_same(fp.nearest(store(X[:5]), X), fp.nearest(X[:5], X))
    np.testing.assert_array_equal(
        fp.pairwise_distances(held, X[:3]), fp.pairwise_distances(X, X[:3])
    )


@pytest.mark.parametrize("model", [*classifiers(), fp.PrototypeClassifier(max_iter=2)], ids=repr)
def test_estimators_take_sliced_arrays(rng, model):
    X, y = blobs(rng, 700)
    with tuning.override(shard_bytes=12000):
        expected = model.fit(X, y).predict(X)
        np.testing.assert_array_equal(model.fit(OnlySliced(X), y).predict(OnlySliced(X)), expected)
        if not model._needs_refits:
            assert (
                fp.leave_one_out(model, OnlySliced(X), y).error
                == fp.leave_one_out(model, X, y).error
            )


def test_a_sliced_array_is_never_read_whole(rng, small_blocks):
    X, y = blobs(rng, 4000)
    held = OnlySliced(X)
    assert_same(fp.nearest(None, held, 2), fp.nearest(None, X, 2))
    fp.GaussianClassifier().fit(held, y).predict(held)
    lazy = fp.distributed.nearest(X[:5], OnlySliced(X))
    assert_same([each.compute() for each in lazy], fp.nearest(X[:5], X))
    assert 0 < held.most_read < 1000
    X[3333, 1] = np.nan
    with pytest.raises(ValueError, match="row 3333"):
        fp.nearest(X[:2], held)


@pytest.mark.parametrize("hold", [da.from_array, dd.from_array])
def test_a_dask_collection_is_not_loaded_in_silence(rng, hold):
    X, y = blobs(rng)
    for call in lambda: fp.nearest(X, hold(X)), lambda: fp.MEDClassifier().fit(hold(X), y):
        with pytest.raises(TypeError, match="fastproto.distributed"):
            call()


def test_vectors_in_parquet_files_go_through_dask(rng, tmp_path):
    X, y = blobs(rng)
    for at, rows in enumerate(np.split(np.arange(60), [7, 40])):
        pq.write_table(
            pa.table({"vector": list(X[rows]), "label": y[rows]}), tmp_path / f"{at}.parquet"
        )
    frame = dd.read_parquet(tmp_path)
    for held in frame["vector"], frame[["vector"]]:
        lazy = fp.distributed.nearest(X[:9], held, 3)
        assert_same([each.compute() for each in lazy], fp.nearest(X[:9], X, 3))
    model = fp.KNeighborsClassifier()
    found = fp.distributed.leave_one_out(model, frame["vector"], frame["label"])
    assert found.error == fp.leave_one_out(model, X, y).error


def test_dask_chunks_may_have_unknown_lengths(rng):
    X, y = blobs(rng)
    rows, labels = da.from_array(X, 9), da.from_array(y, 9)
    model = fp.distributed.fit(fp.MEDClassifier(), rows[labels > 0], labels[labels > 0])
    np.testing.assert_allclose(model.means_, fp.MEDClassifier().fit(X, y).means_[1:])


def test_sliced_rows_and_labels_go_into_a_pipeline(rng, store):
    X, y = blobs(rng)
    labels = np.array([b"a", b"b", b"c"])[y]
    pipeline = make_pipeline(StandardScaler(), fp.KNeighborsClassifier())
    held = store(X)
    found = fp.leave_one_out(pipeline, held, store(labels) if isinstance(held, h5py.Dataset) else y)
    assert found.error == fp.leave_one_out(pipeline, X, y).error
