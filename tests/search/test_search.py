"""Every engine against the oracle."""

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import (
    METRICS,
    NORM_ENGINES,
    SERVED,
    assert_same,
    blobs,
    column,
    directly,
    engines_with,
    metric_options,
)

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning
from fastproto._jit.target import PANEL, TILE_ROWS
from fastproto._search.collectors.sorted_lists import VACANT, vacant_lists

DIRECTIONS = ("nearest", "furthest")


def check(direction, queries, prototypes, k, **options):
    found = getattr(fp, direction)(queries, prototypes, k, **options)
    distances, indices = getattr(reference, direction)(queries, prototypes, k, **options)
    assert (found.distances.dtype, found.indices.dtype) == (np.float64, np.int64)
    np.testing.assert_array_equal(found.indices, indices)
    absolute = 1e-14 * (options.get("metric") == "cosine")
    np.testing.assert_allclose(found.distances, distances, rtol=1e-12, atol=absolute)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("engine", "metric"), engines_with(METRICS), indirect=["engine"])
def test_every_metric(rng, engine, metric, direction):
    queries, prototypes = rng.normal(size=(13, 7)), rng.normal(size=(150, 7))
    check(direction, queries, prototypes, 4, **metric_options(metric, 7))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("k", [1, 2, 30, 129])
def test_any_k_across_block_boundaries(rng, engine, small_blocks, direction, k):
    prototypes = rng.integers(0, 4, (130, 5))
    check(direction, prototypes[:40] + 1, prototypes, k + 1)
    metric = "manhattan" if k == 2 and "manhattan" in SERVED[engine] else "euclidean"
    check(direction, None, prototypes, k, metric=metric)


@pytest.mark.parametrize(
    ("engine", "metric"),
    engines_with(["euclidean", "sqeuclidean", "manhattan", "chebyshev"]),
    indirect=["engine"],
)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 120), st.integers(1, 20)),
    k=st.integers(1, 120),
    types=st.tuples(*[st.sampled_from(["u1", "i2", "f4", "f8"])] * 2),
    levels=st.sampled_from([2, 5, 256]),
    direction=st.sampled_from(DIRECTIONS),
)
def test_integer_ties_go_by_index(engine, seed, shape, k, types, levels, metric, direction):
    (m, n, d), random = shape, np.random.default_rng(seed)
    queries = random.integers(0, levels, (m, d)).astype(types[0])
    prototypes = random.integers(0, levels, (n, d)).astype(types[1])
    check(direction, queries, prototypes, min(k, n), metric=metric)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_per_class(rng, engine, small_blocks, direction):
    X, y = blobs(rng, 90)
    labels = np.array(["c", "a", "b"])[y]
    search = getattr(fp.PrototypeIndex(X, labels), direction)
    for queries in (None, rng.normal(size=(20, 3))):
        found = search(queries, 3, per_class=True)
        for at, label in enumerate("abc"):
            among = np.flatnonzero(labels == label)
            distances, indices = getattr(reference, direction)(queries, X, 3, among=among)
            np.testing.assert_array_equal(found.indices[:, at], indices)
            np.testing.assert_allclose(found.distances[:, at], distances, rtol=1e-12)


@pytest.mark.parametrize(
    ("engine", "metric"),
    engines_with(["euclidean", "cosine", "mahalanobis", "p=3"]),
    indirect=["engine"],
)
def test_bits_ignore_engine_threads_and_batches(rng, engine, metric):
    queries, prototypes = rng.normal(size=(70, 21)), rng.normal(size=(3000, 21))
    options = metric_options(metric, 21)
    expected = directly(fp.nearest, queries, prototypes, 5, n_jobs=1, **options)
    index = fp.PrototypeIndex(prototypes, **options)
    with tuning.override(task_seconds=1e-9):
        assert_same(index.nearest(queries, 5), expected)
        assert_same(index.nearest(queries, 5, n_jobs=1), expected)
        assert_same(index.nearest(queries[3:4], 5), [part[3:4] for part in expected])


@pytest.mark.parametrize("engine", ["projection"], indirect=True)
@pytest.mark.parametrize("k", [5, 1500])
def test_neighbors_that_are_far_from_a_querys_home_panel(rng, engine, k):
    """With no strong direction, a query's neighbours are spread over all the panels."""
    queries, prototypes = rng.normal(size=(20, 40)), rng.normal(size=(1500, 40))
    with tuning.override(panel_bytes=1000):
        found = fp.nearest(queries, prototypes, k)
    assert_same(found, directly(fp.nearest, queries, prototypes, k))


@pytest.mark.parametrize(("offset", "dtype"), [(1e9, "f8"), (1e4, "f4")])
@pytest.mark.parametrize("copies", [1, 19, 20, 1000])
def test_cancellation(engine, offset, dtype, copies):
    prototypes = (offset + column(3, 1, 0)).astype(dtype)
    found = fp.nearest(np.full((copies, 1), offset, dtype), prototypes, 3)
    assert_same(found, ([[0, 1, 3]] * copies, [[2, 1, 0]] * copies))


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (np.float32([3e20, 4e20]), {}, 5e20),
        (np.float32([3e-30, 4e-30]), {}, 5e-30),
        ([3e200, 4e200], {}, 5e200),
        ([3e-200, 4e-200], {}, 5e-200),
        ([30, 40], {"metric": "minkowski", "p": 500}, 40),
        ([0.003, 0.004], {"metric": "minkowski", "p": 500}, 0.004),
        ([1, 1], {"metric": "minkowski", "p": 0.5}, 4),
        ([3, 0], {"metric": "minkowski", "p": 0.5}, 3),
        (np.uint8([30, 40]), {}, 50),
        (np.full(40_000, 255, np.uint8), {}, 51_000),
    ],
)
@pytest.mark.parametrize("name", NORM_ENGINES)
def test_range_and_wrap_around(name, row, options, expected):
    rows = np.array([np.zeros_like(row), row])
    expected = pytest.approx([0, expected], rel=1e-7, abs=0)
    with fp.use_engine(name), fp.record_plans() as plans:
        assert fp.nearest(rows[:1], rows, 2, **options).distances[0] == expected
    # Only these three serve every p, and scale rows of any magnitude.
    is_ordinary = not options and 1e-100 < np.max(rows, initial=0).item() < 1e100
    if is_ordinary or name in ("direct", "float32", "tree"):
        assert plans[0].engine == name
    assert fp.pairwise_distances(rows, **options)[0] == expected


def test_ties_and_duplicates(engine):
    axes = np.tile([[1, 0], [0, 1], [-1, 0], [0, -1]], (150, 1))
    assert fp.nearest([[0, 0]], axes, 3).indices.tolist() == [[0, 1, 2]]
    assert fp.furthest([[0]], column(0, 5, -5)).indices.tolist() == [[1]]
    found = fp.PrototypeIndex(column(7, 7, 7, 9)).nearest()
    assert_same(found, (column(0, 0, 0, 2), column(1, 0, 0, 0)))


def test_zero_rows_are_at_cosine_one(engine):
    rows = [[0, 0], [2, 0], [0, 0], [-1, 0]]
    found = fp.nearest(rows[:2], rows, 4, metric="cosine")
    assert_same(found, ([[1, 1, 1, 1], [0, 1, 1, 2]], [[0, 1, 2, 3], [1, 0, 2, 3]]))


def test_every_width_at_a_tile_edge(engine):
    for width in [*range(1, 131), 255, 256, 257, 784]:
        prototypes = np.vstack([np.ones((2, width)), np.full(width, 2)])
        found = fp.nearest(np.zeros((2, width)), prototypes, 2, metric="sqeuclidean")
        assert_same(found, ([[width] * 2] * 2, [[0, 1]] * 2))


def test_every_row_count_at_a_tile_edge(engine):
    for m in range(1, 2 * TILE_ROWS + 2):
        for n in (1, PANEL - 1, PANEL, PANEL + 1, 2 * PANEL + 1):
            rows, origin = np.arange(n, 0, -1)[:, None], np.zeros((m, 1))
            assert_same(fp.nearest(origin, rows), ([[1]] * m, [[n - 1]] * m))
            assert_same(fp.furthest(origin, rows), ([[n]] * m, [[0]] * m))


def test_omitted_variances_come_from_the_prototypes(rng):
    queries, prototypes = 50 * rng.normal(size=(5, 3)), rng.normal(size=(40, 3)) * [1, 10, 100]
    inverse = np.linalg.inv(np.cov(prototypes.T, ddof=0))
    for metric, params in (
        ("seuclidean", {"V": prototypes.var(0)}),
        ("mahalanobis", {"VI": inverse}),
    ):
        expected, _ = reference.nearest(queries, prototypes, 3, metric=metric, **params)
        np.testing.assert_allclose(fp.nearest(queries, prototypes, 3, metric=metric)[0], expected)


def test_an_index_keeps_its_own_copy(rng):
    prototypes = rng.normal(size=(30, 2))
    index, expected = fp.PrototypeIndex(prototypes), fp.nearest(None, prototypes, 2)
    prototypes[:] = 0
    assert_same(index.nearest(k=2), expected)


def test_no_queries():
    index = fp.PrototypeIndex(np.eye(3), [0, 1, 1])
    assert fp.nearest(np.empty((0, 3)), np.eye(3), 2).indices.shape == (0, 2)
    assert index.furthest([], per_class=True).distances.shape == (0, 2, 1)
    assert fp.pairwise_distances(np.empty((0, 3)), np.eye(3)).shape == (0, 3)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 2e300])
@pytest.mark.parametrize("side", [0, 1])
def test_the_projection_refuses_rows_that_it_did_not_check_first(rng, side, bad):
    for row in (0, 1777, 2999):
        sides = rng.normal(size=(2, 3000, 7))
        sides[side, row, 4] = bad
        place = f"{('queries', 'prototypes')[side]} .* row {row}, column 4"
        with fp.use_engine("projection"), pytest.raises(ValueError, match=place):
            fp.nearest(*sides, 3)


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("k", [45, 400, 600])
@pytest.mark.parametrize(("search", "sign"), [(fp.nearest, 1), (fp.furthest, -1)])
def test_long_lists_are_sorted_by_distance_and_then_index(rng, kind, k, search, sign):
    rows = HARD[kind](rng, (600, 2))
    distances = fp.pairwise_distances(rows[:4], rows, "chebyshev")
    found = search(rows[:4], rows, k, metric="chebyshev")
    np.testing.assert_array_equal(found.indices, np.argsort(sign * distances, kind="stable")[:, :k])


def test_large_results_start_vacant_on_any_number_of_threads():
    for workers in (1, 2):
        scores, ids = vacant_lists((3, 200_001), workers)
        assert (scores == np.inf).all()
        assert (ids == VACANT).all()
