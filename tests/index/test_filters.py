"""Filters on enough rows for thresholds, priming and ranking by keys to matter."""

import numpy as np
import pandas as pd
import pytest
from support import assert_same, only_engine

import fastproto as fp
from fastproto._jit import tuning


def expected(distances, is_allowed, k, sign=1):
    scores = np.where(is_allowed, sign * distances, np.inf)
    order = np.argsort(scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, axis=1), order


def clusters(rng, count=3000, width=8):
    labels = rng.integers(0, 3, count)
    return rng.normal(size=(count, width)) + 10 * labels[:, None], labels


@pytest.mark.parametrize("n_queries", [1, 70])
def test_hidden_rows_that_are_nearest_set_no_threshold(rng, engine, n_queries):
    rows, labels = clusters(rng)
    queries, own = rows[:n_queries] + 0.1, labels[:n_queries]
    index, distances = fp.PrototypeIndex(rows, labels), fp.pairwise_distances(queries, rows)
    is_live = np.ones(len(rows), bool)
    is_live[np.argsort(distances, axis=1)[:, :5]] = False
    with tuning.override(gathers=False, small_segment_bytes=0):
        index.remove(~is_live)
        found = [
            index.nearest(queries, 5),
            index.nearest(queries, 5, other_label=own),
            index.furthest(queries, 5, same_label=own),
        ]
    is_same = labels == own[:, None]
    cases = (is_live, 5), (is_live & ~is_same, 5), (is_live & is_same, 5, -1)
    for result, case in zip(found, cases, strict=True):
        wanted = expected(distances, *case)
        np.testing.assert_array_equal(result.indices, wanted[1])
        np.testing.assert_allclose(result.distances, wanted[0], rtol=1e-13)


@pytest.mark.parametrize("variant", ["QueryMajor", "SingleQuery"])
@pytest.mark.parametrize("sign", [1, -1])
def test_hidden_rows_use_up_no_place_in_a_tie(rng, variant, sign):
    rows, mask = np.eye(3)[rng.integers(0, 3, 4000)], np.arange(4000) >= 700
    index, distances = fp.PrototypeIndex(rows), fp.pairwise_distances(rows[:9], rows)
    search = index.nearest if sign > 0 else index.furthest
    with only_engine("stream"), tuning.override(gathers=False, stream_variant=variant):
        found = search(rows[:9], 4, where=mask)
    assert_same(found, expected(distances, mask, 4, sign))


def test_a_filtered_self_search_may_be_symmetric(rng):
    rows, labels = clusters(rng, 900)
    index, distances = fp.PrototypeIndex(rows, labels), fp.pairwise_distances(rows)
    with only_engine("float32") as plans, tuning.override(gathers=False, symmetric=True):
        found = index.nearest(None, 3, other_label=labels)
    assert all(plan.symmetric for plan in plans)
    assert_same([found.indices], expected(distances, labels != labels[:, None], 3)[1:])


@pytest.mark.parametrize("name", ["where", "same_label", "other_label"])
def test_a_filter_that_allows_few_rows_searches_only_those(rng, name):
    rows, labels = rng.normal(size=(40_000, 32)), np.arange(40_000) % 200 == 0
    value = {"where": labels, "same_label": [True] * 4, "other_label": [False] * 4}[name]
    with fp.record_plans() as plans:
        found = fp.PrototypeIndex(rows, labels).nearest(rows[:4], 3, **{name: value})
    assert [plan.prototypes for plan in plans] == [200]
    few = fp.nearest(rows[:4], rows[labels], 3)
    assert_same(found, [few.distances, 200 * few.indices])


def test_tiny_classes_share_a_few_searches(rng):
    rows, labels = rng.normal(size=(3000, 8)), rng.integers(0, 700, 3000)
    labels[:200], asked = 0, np.arange(0, 3000, 7)
    with tuning.override(gathers=True), fp.record_plans() as plans:
        found = fp.PrototypeIndex(rows, labels).nearest(
            rows[asked], 1, same_label=labels[asked + 1]
        )
    assert 2 < len(plans) < 10
    is_same = labels == labels[asked + 1, None]
    assert_same([found.indices], expected(fp.pairwise_distances(rows[asked], rows), is_same, 1)[1:])


def test_a_filter_that_allows_most_rows_copies_none(rng):
    rows = rng.normal(size=(40_000, 32))
    with fp.record_plans() as plans:
        fp.PrototypeIndex(rows).nearest(rows[:4], 3, where=np.arange(40_000) % 2 == 0)
    assert sum(plan.prototypes for plan in plans) == 40_000


def test_a_filtered_radius_search_that_runs_out_of_room(rng):
    rows, labels = clusters(rng, 600, 2)
    index = fp.PrototypeIndex(rows[:500], labels[:500])
    with tuning.override(small_segment_bytes=0, gathers=True, most_pool=50):
        index.add(rows[500:], labels[500:])
        found = index.within(rows[:30], 1, same_label=labels[:30])
    is_match = (fp.pairwise_distances(rows[:30], rows) <= 1) & (labels == labels[:30, None])
    found = found.to_sparse()
    found.data[:] = 1
    np.testing.assert_array_equal(found.toarray(), is_match)


@pytest.mark.parametrize(
    "where",
    [
        [3, 1, 3],
        {1, 3},
        range(1, 4, 2),
        np.uint8([[1], [3]]),
        pd.Index([3, 1]),
        [False, True, False, True],
        pd.Series([False, True, False, True], dtype="boolean"),
        np.array([False, True, False, True], object),
        np.arange(8)[::2] % 4 > 0,
    ],
)
def test_where_in_any_container(where):
    index = fp.PrototypeIndex([[0], [1], [2], [3]])
    assert index.nearest([[0]], 3, where=where, pad=True).indices.tolist() == [[1, 3, -1]]
