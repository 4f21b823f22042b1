"""Radius search, with every engine, against the oracle."""

import pickle

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import (
    METRICS,
    NORM_ENGINES,
    SERVED,
    as_lists,
    assert_same,
    directly,
    engines_with,
    metric_options,
    only_engine,
)

import fastproto as fp
from fastproto import reference
from fastproto._jit import memory, tuning
from fastproto._search.collectors import within


def check(queries, prototypes, radius, **options):
    found = fp.within(queries, prototypes, radius, **options)
    distances, indices = reference.within(queries, prototypes, radius, **options)
    assert [part.dtype for part in found] == [np.float64, np.int64, np.int64]
    assert as_lists(found)[1] == indices
    np.testing.assert_allclose(found.distances, np.concatenate(distances), rtol=1e-12, atol=1e-14)
    counts = fp.count_within(queries, prototypes, radius, **options)
    assert (counts.dtype, counts.tolist()) == (np.int64, list(map(len, indices)))


@pytest.mark.parametrize(("engine", "metric"), engines_with(METRICS), indirect=["engine"])
def test_every_metric(rng, engine, metric):
    queries, prototypes, options = (
        *np.split(rng.normal(size=(109, 7)), [9]),
        metric_options(metric, 7),
    )
    radius = np.quantile(fp.pairwise_distances(queries, prototypes, **options), 0.1)
    check(queries, prototypes, float(radius), **options)


@pytest.mark.parametrize("symmetric", [False, True])
def test_ties_at_the_radius_across_block_boundaries(rng, engine, small_blocks, symmetric):
    rows = rng.integers(0, 4, (130, 4))
    with tuning.override(symmetric=symmetric):
        check(None, rows, 0)
        check(None, rows, rng.choice([0, 1, 2, 3, np.inf], len(rows)))
        check(rows[:1] + 1, rows, 2)


@pytest.mark.parametrize("name", ["float32", "int16", "int8", "matrix", "narrow"])
def test_a_self_search_can_be_symmetric(rng, name):
    rows, radii = rng.integers(0, 9, (900, 5)), rng.integers(0, 5, 900)
    with only_engine(name) as plans, tuning.override(symmetric=True, task_seconds=1e-9):
        found = fp.within(None, rows, radii)
    assert plans[0].symmetric
    assert_same(found, directly(fp.within, None, rows, radii))


@pytest.mark.parametrize("name", [name for name in NORM_ENGINES if name != "direct"])
@given(
    data=st.data(),
    kind=st.sampled_from(list(HARD)),
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 3, 8, 40, 130]),
    k=st.sampled_from([1, 3, 40, 299]),
    scale=st.sampled_from([1, 1, 1e-30, 1e30]),
    stretch=st.sampled_from([None, 1, 1.5, 1e12]),
    tuned=st.fixed_dictionaries({"symmetric": st.booleans(), "gives_up": st.booleans()}),
)
def test_a_radius_that_nearest_reported_is_reached_and_no_less_is(
    name, data, kind, seed, width, k, scale, stretch, tuned
):
    options = metric_options(data.draw(st.sampled_from(SERVED[name])), width)
    rows = HARD[kind](np.random.default_rng(seed), (310, width)) * scale
    sides = None if stretch is None else rows[:10] * stretch, rows[10:]
    distances, indices = directly(fp.nearest, *sides, 299 + (stretch is not None), **options)
    for radii in distances[:, k - 1], np.nextafter(distances[:, k - 1], 0):
        with tuning.override(**tuned), fp.use_engine(name), fp.record_plans() as plans:
            found = fp.within(*sides, radii, **options)
        assert plans[0].engine == name
        is_within = distances <= radii[:, None]
        offsets = np.append(0, is_within.sum(axis=1).cumsum())
        assert_same(found, (distances[is_within], indices[is_within], offsets))


@pytest.mark.parametrize("places", [0, 700])
def test_queries_that_find_no_room_are_searched_again(rng, engine, places):
    rows = rng.normal(size=(400, 3))
    with fp.record_plans() as plans, tuning.override(most_pool=places, task_seconds=1e-9):
        found = fp.within(None, rows, 0.8)
    assert len(plans) == 2
    assert 0 < plans[1].queries < plans[0].queries
    assert_same(found, directly(fp.within, None, rows, 0.8))


def test_a_query_that_is_given_up_keeps_no_match_twice(rng):
    rows, radii = rng.normal(size=(20_000, 3)), np.where(np.arange(60) % 20 == 7, 9, 0.1)
    with fp.use_engine("tree"), fp.record_plans() as plans:
        found = fp.within(rows[:60], rows, radii)
    assert plans[0].given_up
    assert_same(found, directly(fp.within, rows[:60], rows, radii))


def test_an_index_gives_the_same(rng):
    queries, rows = rng.normal(size=(30, 4)), rng.normal(size=(500, 4))
    index = pickle.loads(pickle.dumps(fp.PrototypeIndex(rows, metric="cosine")))
    for asked in (queries, None, queries[:1], queries[:0]):
        expected = fp.within(asked, rows, 0.1, metric="cosine")
        assert_same(index.within(asked, 0.1, n_jobs=1), expected)
        np.testing.assert_array_equal(index.count_within(asked, 0.1), np.diff(expected.offsets))
    assert expected.offsets.tolist() == [0]


def test_the_sparse_form_stores_zeros_and_shares_nothing():
    found = pickle.loads(pickle.dumps(fp.within(None, [[1], [0], [0], [9]], 1)))
    graph = found.to_sparse()
    assert (graph.shape, graph.indices.tolist()) == ((4, 4), [1, 2, 2, 0, 1, 0])
    assert graph.indices.dtype == graph.indptr.dtype == np.int32
    graph.sort_indices()
    assert found.distances.tolist() == [1, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("search", [fp.within, fp.count_within])
@pytest.mark.parametrize(
    ("radius", "words"),
    [
        (-1, "not negative, but is -1"),
        (np.nan, "but is nan"),
        ([1, -2], "is -2 for query 1"),
        ([1, None], "missing"),
        ([1, 2, 3], "each of the 2 queries"),
        ([[1, 2]], "shape"),
        (None, "must be a number"),
        ("1", "must be a number"),
    ],
)
def test_a_bad_radius_is_refused(search, radius, words):
    with pytest.raises((ValueError, TypeError), match=f"radius.*{words}"):
        search([[0], [1]], [[0]], radius)


@pytest.mark.parametrize("search", [fp.within, fp.count_within])
@pytest.mark.parametrize("side", [0, 1])
def test_a_bad_value_is_refused(rng, search, side):
    sides = rng.normal(size=(2, 300, 5))
    sides[side, 211, 3] = np.nan
    with pytest.raises(ValueError, match="row 211, column 3"):
        search(*sides, 0.1)


@pytest.fixture
def a_megabyte(monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS_BYTES", 0)
    monkeypatch.setattr(memory, "_container_limits", lambda: [2**20])


def test_a_result_that_is_plainly_too_large_is_refused_before_any_search(rng, a_megabyte):
    rows = rng.random((3000, 2))
    with fp.record_plans() as plans, pytest.raises(MemoryError, match="count_within"):
        fp.within(None, rows, 0.5)
    assert not plans
    assert fp.count_within(None, rows, 0.5).sum() * within.BYTES_PER_MATCH > 2**20


def test_a_result_that_outgrows_memory_stops_early(rng, monkeypatch, a_megabyte, small_blocks):
    def spy(collector, queries, *rest):
        searched.append(len(np.arange(3000)[queries]))
        return begin(collector, queries, *rest)

    rows, radii = rng.random((3000, 2)), np.where(np.arange(3000) < 900, 9, 0)
    searched, begin = [], within.Within.begin
    monkeypatch.setattr(within.Within, "begin", spy)
    with fp.use_engine("direct"), pytest.raises(MemoryError, match="at least.*count_within"):
        fp.within(rows, rows, radii)
    assert 0 < sum(searched) < 1000
    assert len(fp.within(rows, rows, 0).indices) == 3000


def test_only_a_call_that_needs_it_fails_on_overflow():
    rows, options = [[1e200], [-1e200]], {"metric": "sqeuclidean"}
    assert fp.within(rows, rows, 1, **options).indices.tolist() == [0, 1]
    with pytest.raises(ValueError, match="too large"):
        fp.within(rows, rows, np.inf, **options)
