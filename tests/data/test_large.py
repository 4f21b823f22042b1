"""Memory maps, and working memory that does not grow with the data."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from support import assert_same, blobs, run_code

import fastproto as fp
from fastproto._jit import tuning

MB = 2**20


def peak_bytes(call):
    call()  # Compiling is not counted.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def mapped(path, values):
    np.save(path / "rows.npy", values)
    return np.load(path / "rows.npy", mmap_mode="r")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_byte_queries_are_never_copied_whole(rng, metric):
    queries = rng.integers(0, 256, (200_000, 256), np.uint8)
    assert peak_bytes(lambda: fp.nearest(queries, queries[:2], metric=metric)) < 2 * queries.nbytes


@pytest.mark.parametrize("dtype", ["f4", ">f8", "f2"])
def test_maps_stream(rng, tmp_path, little_memory, dtype):
    X, y = blobs(rng, 60_000, 64)
    X = X.astype(dtype)
    on_disk = mapped(tmp_path, X)
    calls = [
        lambda rows: fp.nearest(rows[:40], rows, 3),
        lambda rows: fp.furthest(rows, rows[:40]),
        lambda rows: fp.PrototypeIndex(rows, y).nearest(rows[:9], per_class=True),
        lambda rows: [fp.MICDClassifier().fit(rows, y).predict(rows)],
        lambda rows: [fp.MEDClassifier("k_nearest").fit(rows, y).class_distances(rows[:9])],
    ]
    for call in calls:
        with tuning.override(stream_bytes=MB // 2, chunk_bytes=MB // 2, shard_bytes=MB):
            assert peak_bytes(lambda call=call: call(on_disk)) < 4 * X.size / 3
            assert_same(call(on_disk), call(X))


def test_distances_into_a_map(rng, tmp_path):
    X, out = rng.normal(size=(2000, 3)), np.memmap(tmp_path / "out", "f4", "w+", shape=(2000, 2000))
    assert peak_bytes(lambda: fp.pairwise_distances(X, out=out)) < out.nbytes / 4
    assert_same(out, fp.pairwise_distances(X, dtype="f4"))


def test_cdw_holds_no_square_array(rng):
    X, y = blobs(rng, 20_000, 4)
    assert peak_bytes(lambda: fp.CDWClassifier(max_iter=1).fit(X, y)) < 1000 * len(X)


def test_masses_of_ties_stay_within_memory(engine):
    rows = np.zeros((20_000, 3))
    rows[0] = 1
    assert peak_bytes(lambda: fp.nearest(rows[:300], rows, 5)) < 8 * MB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux leaves maps out of RLIMIT_DATA")
@pytest.mark.slow
def test_a_2_gb_map_under_a_512_mb_cap(tmp_path):
    code = """
        import resource, sys
        import numpy as np, fastproto as fp
        rows = np.memmap(sys.argv[1], "f4", "r").reshape(-1, 128)
        fp.nearest(rows[:300], rows[:50_000], 3)
        resource.setrlimit(resource.RLIMIT_DATA, (512 * 2**20,) * 2)
        print(fp.nearest(rows[-300:], rows, 3).indices[-1, 0])
    """
    block = np.random.default_rng(0).standard_normal((2**16, 128), "f4")
    with (tmp_path / "rows").open("wb") as file:
        for shift in range(64):
            np.roll(block, shift, axis=1).tofile(file)
    try:
        limits = {"NUMBA_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 1}  # Stacks count as data.
        assert int(run_code(code, tmp_path / "rows", **limits)) == 2**22 - 1
    finally:
        (tmp_path / "rows").unlink()


@pytest.mark.huge
def test_more_than_2_to_the_31_cells(tmp_path):
    rows = np.zeros((2**23 + 1, 256), np.uint8)
    rows[-1, -1] = 9
    assert_same(fp.furthest(rows[:1], rows), ([[9]], [[2**23]]))
    assert fp.nearest(rows, rows[:1]).distances[-1] == 9
    line = np.arange(46_342, dtype="f4")[:, None]
    assert fp.pairwise_distances(line, line[::-1])[-1, -1] == 46_341


def test_an_index_owns_rows_that_are_not_a_large_file(tmp_path):
    code = """
        import sys
        from multiprocessing.shared_memory import SharedMemory
        import numpy as np, fastproto as fp
        from fastproto._jit import tuning
        X, y = np.random.default_rng(0).normal(size=(5000, 4)), np.arange(5000) % 2
        def fitted(rows):
            models = [fp.KNeighborsClassifier(1), fp.MEDClassifier("nearest")]
            models.append(fp.CDWClassifier(max_iter=0))
            lazy = fp.distributed.nearest(X[7:8], rows).indices
            return fp.PrototypeIndex(rows), lazy, [model.fit(rows, y) for model in models]

        shared = SharedMemory(create=True, size=X.nbytes)
        rows = np.ndarray(X.shape, buffer=shared.buf)
        rows[:] = X
        with tuning.override(shard_bytes=100_000):  # However large it is.
            from_memory = fitted(rows)
        del rows
        shared.close(), shared.unlink()
        np.save(sys.argv[1], X)
        from_file = fitted(np.load(sys.argv[1], mmap_mode="r"))
        open(sys.argv[1], "wb").close()
        for index, lazy, models in from_memory, from_file:
            print(index.nearest(X[7:8]).indices.item(), lazy.compute().item())
            print(*(model.predict(X[7:8]).item() for model in models))
    """
    assert run_code(code, tmp_path / "rows.npy").split() == list("77111") * 2


def test_dask_does_not_copy_a_large_map(tmp_path, little_memory):
    rows = mapped(tmp_path, np.zeros((20_000, 100)))
    with tuning.override(shard_bytes=MB):
        assert peak_bytes(lambda: fp.distributed.nearest(rows[:5], rows)) < rows.nbytes / 10


def test_a_pooled_model_holds_one_matrix(rng):
    X, y = blobs(rng, 2000, 100, classes=500)
    model, each_class = fp.GaussianClassifier("pooled"), 500 * 100 * 100 * 8
    assert peak_bytes(lambda: model.fit(X, y).partial_fit(X, y).predict(X[:9])) < each_class / 3
    assert len(pickle.dumps(model)) < each_class / 10
    assert model.covariances_.shape == (500, 100, 100)


def test_the_confusion_matrix_waits_until_it_is_asked_for(rng):
    X, y = blobs(rng, 6000, classes=3000)
    model, results = fp.KNeighborsClassifier(1), []
    assert peak_bytes(lambda: results.append(fp.leave_one_out(model, X, y))) < 3000**2 * 8 / 5
    assert len(pickle.dumps(results[0])) < MB
    predictions, error, confusion, classes = pickle.loads(pickle.dumps(results[0]))
    assert isinstance(results[0][2], np.ndarray)
    assert (confusion.trace(), confusion.sum()) == ((predictions == y).sum(), 6000)
