"""The engine that counts bits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import as_lists, assert_same, directly, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning

every_metric = pytest.mark.parametrize("metric", ["hamming", "jaccard"])


@every_metric
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(1, 9), st.integers(2, 70), st.integers(1, 75)),
    k=st.integers(1, 70),
    density=st.sampled_from([0, 0.05, 0.5, 1]),
    packed=st.booleans(),
    direction=st.sampled_from(["nearest", "furthest"]),
)
def test_against_the_oracle(metric, seed, shape, k, density, packed, direction):
    (m, n, d), random = shape, np.random.default_rng(seed)
    queries, rows = (random.random((count, d)) < density for count in (m, n))
    if packed:
        queries, rows = np.packbits(queries, axis=1), np.packbits(rows, axis=1)
    options, k = {"metric": metric, "packed": packed}, min(k, n)
    expected = getattr(reference, direction)(queries, rows, k, **options)
    radii = [row[-1] for row in expected[0]]
    with only_engine("bits"):
        assert_same(getattr(fp, direction)(queries, rows, k, **options), expected)
        found = fp.within(queries, rows, radii, **options)
    assert as_lists(found) == list(reference.within(queries, rows, radii, **options))


@every_metric
def test_every_fraction_reaches_a_radius_that_equals_it(metric):
    rows = np.tri(97, dtype=bool)
    distances = fp.pairwise_distances(rows, metric=metric)
    with only_engine("bits"):
        counts = fp.count_within(rows.repeat(97, axis=0), rows, distances.ravel(), metric=metric)
    expected = (distances[:, None] <= distances[:, :, None]).sum(axis=2)
    np.testing.assert_array_equal(counts, expected.ravel())


@every_metric
@pytest.mark.parametrize("width", [31 * 32, 31 * 32 + 1, 4099])
@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
def test_wide_rows_overflow_no_byte(rng, metric, width, search):
    rows = rng.random((70, width)) < np.linspace(0, 1, 70)[:, None]
    with only_engine("bits"):
        assert_same(
            search(None, rows, 9, metric=metric), directly(search, None, rows, 9, metric=metric)
        )


@every_metric
@pytest.mark.parametrize("n_queries", [1, 90])
def test_threads_and_shards_change_nothing(rng, metric, n_queries, small_blocks):
    rows = rng.random((2000, 20)) < 0.2
    index = fp.PrototypeIndex(rows, metric=metric)
    with only_engine("bits") as plans, tuning.override(kept_shard_bytes=20000):
        found = index.nearest(rows[:n_queries], 7)
    assert len(plans) > 1
    assert_same(found, directly(index.nearest, rows[:n_queries], 7))


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("dtype", "other"), [("u1", 2), ("f4", 0.5), ("i8", -1)])
def test_rows_that_are_not_bits_go_to_the_vector_loop(rng, side, dtype, other):
    sides = (rng.random((2, 60, 9)) < 0.5).astype(dtype)
    sides[side, 41, 8] = other
    with fp.use_engine("bits"), fp.record_plans() as plans:
        found = fp.nearest(*sides, 60, metric="hamming")
    assert plans[-1].engine == "direct"
    assert_same(found, reference.nearest(*sides, 60, metric="hamming"))
    expected = reference.pairwise_distances(*sides, "hamming")
    assert (
        fp.pairwise_distances(*sides, "hamming").tolist()
        == np.asarray(expected, "f4" if dtype == "f4" else "f8").tolist()
    )


@every_metric
def test_the_planner_chooses_it(rng, metric):
    rows = rng.random((3000, 256)) < 0.5
    with fp.record_plans() as plans:
        fp.nearest(rows[:300], rows, metric=metric)
    assert [plan.engine for plan in plans] == ["bits"]
