"""Memory maps, and working memory that does not grow with the data."""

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
def test_maps_stream(rng, tmp_path, dtype):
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
