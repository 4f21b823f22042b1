"""Float16 rows are kept as float16, and give the bits of their float64 copy."""

import pickle
import tracemalloc

import numpy as np
import pytest
from support import STREAM_VARIANTS, assert_same, directly, only_engine

import fastproto as fp
from fastproto._jit import tuning


def test_every_finite_value_is_read_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    for width in (1, 16):  # Cell by cell, and in vectors.
        rows = np.zeros((len(values), width), np.float16)
        rows[:, 0] = values
        query = np.zeros((1, width))
        query[0, 0] = -(2.0**17)
        with only_engine("direct"):
            distances, indices = fp.PrototypeIndex(rows).nearest(query, len(rows))
        np.testing.assert_array_equal(distances, values[indices].astype("f8") + 2.0**17)


@pytest.mark.parametrize(
    ("engine", "variant", "metric"),
    [
        *(("stream", variant, "euclidean") for variant in STREAM_VARIANTS),
        ("int8", None, "euclidean"),
        ("narrow", None, "manhattan"),
        ("projection", None, "euclidean"),
        ("tree", None, "euclidean"),
        ("int16", None, "inner_product"),
        ("int16", None, "cosine"),
    ],
)
def test_the_bits_are_those_of_float64(rng, engine, variant, metric):
    rows = rng.normal(size=(700, 21)).astype(np.float16)
    index, wide = fp.PrototypeIndex(rows, metric=metric), rows.astype("f8")
    for queries in (rows[:30], wide[:30] + 0.1):
        with only_engine(engine), tuning.override(stream_variant=variant):
            found = index.nearest(queries, 4)
        assert_same(found, directly(fp.nearest, queries, wide, 4, metric=metric))


@pytest.mark.parametrize(
    ("engine", "metric"),
    [("narrow", "euclidean"), ("int8", "euclidean"), ("float32", "manhattan")],
)
def test_a_symmetric_self_search_gives_the_bits_of_float64(rng, engine, metric):
    rows = rng.normal(size=(700, 21)).astype(np.float16)
    index, wide = (fp.PrototypeIndex(each, metric=metric) for each in (rows, rows.astype("f8")))
    with only_engine(engine) as plans, tuning.override(symmetric=True):
        found = index.nearest(None, 4)
    assert all(plan.symmetric for plan in plans)
    assert_same(found, directly(wide.nearest, None, 4))


@pytest.mark.parametrize("make", [fp.PrototypeIndex, lambda rows: fp.NearestNeighbors().fit(rows)])
@pytest.mark.parametrize("engine", [None, "int8"])
def test_no_wider_copy_is_kept(rng, make, engine):
    rows = np.asfortranarray(rng.normal(size=(10_000, 128)), ">f2")

    def searched():
        kept = make(rows)
        with fp.use_engine(engine):
            (getattr(kept, "nearest", None) or kept.kneighbors)(rows[:1], 1)
        return kept

    searched()  # Compiling holds memory too.
    tracemalloc.start()
    kept = searched()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < rows.nbytes * (1.7 if engine else 1.2)
    assert len(pickle.dumps(kept)) < 1.1 * rows.nbytes


@pytest.mark.parametrize("engine", ["int16", "tree", "clusters", "projection"])
@pytest.mark.parametrize("width", [1, 8, 35])
def test_under_the_cosine_rows_are_normalised_as_they_are_verified(rng, engine, width):
    rows = rng.normal(size=(500, width)) * 10.0 ** rng.integers(-7, 4, (500, 1))
    rows = rows.astype(np.float16)
    for queries in None, rows[:20]:
        with only_engine(engine), tuning.override(symmetric=True):
            found = fp.PrototypeIndex(rows, metric="cosine").nearest(queries, 300)
        assert_same(found, directly(fp.nearest, queries, rows.astype("f8"), 300, metric="cosine"))
        rows[::7] = 0


def test_the_cosine_keeps_no_float64_copy(rng):
    rows = rng.normal(size=(10_000, 128)).astype(np.float16)

    def searched():
        index = fp.PrototypeIndex(rows, metric="cosine")
        for engine in "stream", "int16":
            with fp.use_engine(engine):
                index.nearest(rows[:1])
        return index

    searched()
    tracemalloc.start()
    kept = searched()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(kept) and held < 2.3 * rows.nbytes
