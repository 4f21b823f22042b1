"""Rows that occur many times are searched only as often as they can be found."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, directly, metric_options

import fastproto as fp
from fastproto._jit import tuning
from fastproto._search import repeats


@pytest.fixture(autouse=True)
def _planned():
    with tuning.override(fused_seconds=0, kept_fused_seconds=0):
        yield


def rows_searched(call, *arguments, **options):
    with fp.record_plans() as plans:
        found = call(*arguments, **options)
    assert_same(found, directly(call, *arguments, **options))
    return plans[0].prototypes


@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 3, 8, 9, 35]),
    dtype=st.sampled_from(["u1", "i2", "f4", "f8"]),
    k=st.integers(1, 20),
    is_self=st.booleans(),
    metric=st.sampled_from(["euclidean", "cosine", "p=3"]),
    search=st.sampled_from([fp.nearest, fp.furthest]),
)
def test_only_the_first_copies_are_searched(seed, width, dtype, k, is_self, metric, search):
    random = np.random.default_rng(seed)
    distinct = np.zeros((12, width))  # They differ in one cell each, which may be any.
    distinct[np.arange(12), random.integers(0, width, 12)] = np.arange(12) * 1.5
    rows = distinct[random.permutation(600) % 12].astype(dtype)
    queries, options = None if is_self else rows[:30] + 1, metric_options(metric, width)
    assert rows_searched(search, queries, rows, k, **options) == 12 * (k + is_self)


def test_distinct_rows_are_all_searched(rng):
    rows = rng.normal(size=(3000, 2))
    assert rows_searched(fp.nearest, rows[:30], rows, 1) == 3000


def test_the_work_does_not_grow_with_the_size_of_a_tie(rng):
    for count in (2_000, 200_000):
        rows = rng.integers(0, 2, (count, 3)) * 0.1
        assert rows_searched(fp.nearest, rows[:30], rows, 5) == 8 * 5


def test_an_index_serves_any_k(rng):
    index = fp.PrototypeIndex(rng.integers(0, 2, (3000, 2)) * 0.1)
    searched = [rows_searched(index.nearest, [[0, 0.1]], k) for k in (1, 3, 4, 5, 2, 3000)]
    assert searched == [4, 16, 16, 32, 8, 3000]


def test_the_first_copy_goes_by_class_where_ties_do(rng):
    X, y = rng.integers(0, 2, (1000, 2)) * 0.1, rng.integers(1, 4, 1000)
    X[-4:], y[-4:] = [[0, 0], [0, 0.1], [0.1, 0], [0.1, 0.1]], 0
    model = fp.MEDClassifier("nearest").fit(X, y)
    assert rows_searched(model.predict, X[:50]) == 4
    assert not model.predict(X[:50]).any()


def test_a_row_of_no_weight_is_no_copy(rng):
    X, weights = rng.integers(0, 2, (2000, 2)) * 0.1, np.arange(2000) >= 1000
    model = fp.KNeighborsClassifier(2).fit(X, np.arange(2000) % 2, weights)
    assert rows_searched(model.kneighbors, X[:50]) == 8
    assert model.kneighbors(X[:50])[1].min() >= 1000


@given(
    seed=st.integers(0, 2**32),
    k=st.integers(1, 12),
    n_labels=st.sampled_from([2, 5, 700]),
    in_runs=st.booleans(),
    wanted=st.sampled_from([None, "where", "same_label", "other_label"]),
)
def test_under_a_filter_each_query_still_sees_enough_copies(seed, k, n_labels, in_runs, wanted):
    random = np.random.default_rng(seed)
    rows, y = random.integers(0, 4, (1500, 1)), random.integers(0, n_labels, 1500)
    y = np.sort(y) if in_runs else y
    index = fp.PrototypeIndex(rows, y)
    with tuning.override(small_segment_bytes=0, gathers=False):
        for removed in range(20), range(20, 45):  # What was kept for the first must not be reused.
            index.remove(removed)
            given = {"where": random.random(1500) < 0.3, "same_label": y[index.indices]}
            options = {wanted: given.get(wanted, y[index.indices])} if wanted else {}
            count = rows_searched(index.nearest, None, k, pad=True, **options)
            assert count <= 4 * 2 * 16 or wanted == "same_label"


@pytest.mark.parametrize("metric", ["cosine", "correlation", "inner_product"])
@pytest.mark.parametrize("search", ["nearest", "furthest"])
def test_a_query_with_no_direction_meets_only_the_first_rows(rng, monkeypatch, metric, search):
    rows = rng.normal(size=(1200, 5))
    rows[::2] = 3 * (metric == "correlation")
    index = fp.PrototypeIndex(rows[:1000], np.arange(1000) // 100, metric=metric)
    with tuning.override(small_segment_bytes=0, gathers=False):
        index.add(rows[1000:], np.arange(200))
        for queries, options in (None, {}), (rows[:40:2], {"other_label": 0}):
            with monkeypatch.context() as patch:
                patch.setattr("fastproto._search.ties._FEWEST_ROWS", np.inf)
                expected = directly(getattr(index, search), queries, 4, **options)
            with fp.record_plans() as plans:
                assert_same(getattr(index, search)(queries, 4, **options), expected)
            assert any(plan.prototypes == 5 for plan in plans)
    assert max(plan.prototypes for plan in plans) < 300


def test_rows_that_the_table_has_no_slot_for_stand_in_for_no_copy(rng, monkeypatch):
    """Here the count by class finds no slot for class 0, whose copies all come first."""
    count = repeats._copy_numbers

    def without_class_zero(block, hashes, workers, order, classes):
        numbers = count(block, hashes, workers, order, classes)
        return (
            np.where(classes[order] == 0, repeats._UNCOUNTED, numbers) if len(classes) else numbers
        )

    monkeypatch.setattr(repeats, "_copy_numbers", without_class_zero)
    rows = rng.integers(0, 4, (1000, 1))
    index = fp.PrototypeIndex(rows, np.arange(1000) // 500)
    with tuning.override(gathers=False):
        assert 500 < rows_searched(index.nearest, rows[:50], 2, other_label=0) < 600


def test_a_kept_index_holds_one_large_subset_whatever_k_is(rng):
    rows = rng.normal(size=(4000, 2))
    rows[::10] = 0
    index = fp.PrototypeIndex(rows)
    assert [rows_searched(index.nearest, rows[:5], k) for k in (1, 8, 2)] == [3601, 3608, 3608]
    assert len(index._snapshot.parts[0].segment.dataset._by_copies) == 1
