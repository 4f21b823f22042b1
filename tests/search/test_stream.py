"""What is particular to the stream engine. test_search.py and test_bounds.py run it too."""

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STREAM_VARIANTS, assert_same, directly, only_engine
from verifications import verified_per_query

import fastproto as fp
from fastproto._jit import tuning
from fastproto._jit.parallel import Kernel
from fastproto._search.problem import PlanningContext


@pytest.fixture(params=["QueryMajor", "QueryPerLane"])
def variant(request, monkeypatch):
    """Forces each variant that has tiles, and fails unless it was the only one taken."""

    def spy(kernel, *arguments):
        taken.update({type(each).__name__ for each in arguments} & set(STREAM_VARIANTS))
        return launch(kernel, *arguments)

    taken, launch = set(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", spy)
    with tuning.override(stream_variant=request.param):
        yield request.param
    assert taken == {request.param}


@pytest.mark.parametrize("n_queries", [1, 2, 100])
@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_the_screen_leaves_few_pairs_to_verify(rng, dtype, integers, n_queries):
    rows = (128 + 20 * rng.normal(size=(1000 + n_queries, 13))).astype(dtype)
    rows += (dtype != "u1") * 1000  # A common offset must not matter.
    assert verified_per_query(rows[1000:], rows[:1000], 10, streams_integers=integers) < 15


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize(("n_rows", "k"), [(20, 3), (90, 1), (1000, 1), (1000, 4), (1000, 40)])
def test_each_variant_verifies_little_more_than_k(rng, variant, integers, n_rows, k):
    rows = rng.normal(size=(n_rows + 110, 7))
    assert verified_per_query(rows[n_rows:], rows[:n_rows], k, streams_integers=integers) < 1.3 * k


@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(list(HARD)),
    shape=st.tuples(st.integers(1, 120), st.integers(70, 900), st.sampled_from([1, 2, 7, 33])),
    k=st.sampled_from([1, 1, 2, 5, 20]),
    n_classes=st.sampled_from([1, 1, 3]),
    stretch=st.sampled_from([None, 1, 1, 30]),
    search=st.sampled_from(["nearest", "furthest"]),
    integers=st.booleans(),
    panel_bytes=st.sampled_from([2000, 2**17]),
)
@settings(max_examples=120)
def test_each_variant_on_hard_data(
    variant, seed, kind, shape, k, n_classes, stretch, search, integers, panel_bytes
):
    (m, n, d), random = shape, np.random.default_rng(seed)
    rows = HARD[kind](random, (m + n, d))
    find = getattr(fp.PrototypeIndex(rows[m:], np.arange(n) % n_classes), search)
    queries, per_class = None if stretch is None else rows[:m] * stretch, n_classes > 1
    tuned = {"streams_integers": integers, "panel_bytes": panel_bytes, "task_seconds": 1e-9}
    with only_engine("stream"), tuning.override(**tuned):
        found = find(queries, k, per_class=per_class)
    assert_same(found, directly(find, queries, k, per_class=per_class))


def test_integer_codes_are_coarser_and_give_variant_when_they_are_too_coarse(rng, variant):
    rows = rng.normal(size=(1600, 8))
    rows[0] *= 50

    def verified(integers):
        return verified_per_query(rows[1000:], rows[:1000], 10, streams_integers=integers)

    assert verified(True) > verified(False) + 0.3
    rows[0] *= 1e4  # Now every other row has a code of zeros.
    assert verified(False) < verified(True) < 100


def test_each_variant_drops_late_ties(variant):
    rows = np.eye(120, dtype="f4")
    assert verified_per_query(-2 * rows, rows, 3, streams_integers=False) <= 35


@pytest.mark.parametrize("n_rows", [40, 600])
def test_a_panel_verifies_only_the_first_of_the_nearest(n_rows):
    """Among many rows it finds the first pile that has one, and here no pile has two."""
    rows = np.tile(np.eye(10, dtype="f4"), (n_rows // 10, 1))
    tuned = {"stream_variant": "QueryPerLane", "streams_integers": False}
    assert verified_per_query(3 * rows[:20], rows, 1, **tuned) == 1
    assert verified_per_query(np.float32(3.1) * rows[:20], rows, 1, **tuned) == n_rows // 10


@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(4, 70), st.sampled_from([5, 33, 90, 700]), st.integers(1, 9)),
    step=st.sampled_from([1, 1, 680]),
    n_inexact=st.sampled_from([0, 0, 2]),
    n_classes=st.sampled_from([1, 1, 3]),
    search=st.sampled_from(["nearest", "furthest"]),
    panel_bytes=st.sampled_from([2000, 2**17]),
)
@settings(max_examples=90)
def test_a_panel_keeps_the_best_among_ties(
    seed, shape, step, n_inexact, n_classes, search, panel_bytes
):
    """With a large step, keys that differ by the least amount all pass the first threshold."""
    (m, n, d), random = shape, np.random.default_rng(seed)
    rows = random.integers(0, 2, (m + n, d)).astype(float)
    rows[:m, 0] *= step
    rows[m:, 0] *= step == 1
    rows[random.integers(0, m, n_inexact)] += 1e-9 * random.normal(size=(n_inexact, d))
    find = getattr(fp.PrototypeIndex(rows[m:], np.arange(n) % n_classes), search)
    tuned = {
        "stream_variant": "QueryPerLane",
        "streams_integers": False,
        "panel_bytes": panel_bytes,
    }
    with only_engine("stream"), tuning.override(**tuned):
        found = find(rows[:m], 1, per_class=n_classes > 1)
    assert_same(found, directly(find, rows[:m], 1, per_class=n_classes > 1))


@pytest.mark.parametrize("n_queries", [1, 40])
def test_ties_of_whole_numbers_are_not_verified(n_queries):
    rows = np.eye(600, dtype="f4")
    assert verified_per_query(-2 * rows[:n_queries], rows, 5, streams_integers=False) <= 64
    # Integer codes cannot tell a tie, so they give way after a query or two.
    assert verified_per_query(-2 * rows[:n_queries], rows, 5) <= 64 + 2 * 600 / n_queries
    # They have to be if the keys are not exact, or a later row may have a lower id.
    assert verified_per_query(-2 * rows[:n_queries], rows * np.float32(1.1), 5) > 500
    assert verified_per_query(-2 * rows[:n_queries], rows, 5, ids=np.arange(600)[::-1].copy()) > 500


@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.sampled_from([1, 2, 30]), st.integers(40, 900), st.integers(1, 9)),
    step=st.sampled_from([1, 1, 700, 2047, 40_001, 0.1]),
    offset=st.sampled_from([0, 2**24 - 1, 2**40 + 1]),
    stray=st.sampled_from([0, 0, 1e-9, 1]),
    k=st.integers(1, 12),
    types=st.tuples(*[st.sampled_from(["f4", "f8"])] * 2),
    search=st.sampled_from([fp.nearest, fp.furthest]),
    taken=st.sampled_from(STREAM_VARIANTS),
)
@settings(max_examples=90)
def test_near_ties_are_not_ties(seed, shape, step, offset, stray, k, types, search, taken):
    (m, n, d), random = shape, np.random.default_rng(seed)
    rows = random.integers(0, 2, (m + n, d)) * step + float(offset)
    rows += stray * (random.random(rows.shape) < 0.05)
    queries, prototypes = rows[:m].astype(types[0]), rows[m:].astype(types[1])
    with only_engine("stream"), tuning.override(stream_variant=taken):
        assert_same(search(queries, prototypes, k), directly(search, queries, prototypes, k))


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 2e300])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("integers", [False, True])
def test_unchecked_rows_are_still_refused(
    rng, monkeypatch, small_blocks, variant, integers, side, bad
):
    monkeypatch.setattr(PlanningContext, "probe", None)  # It would show the bad value first.
    for row, column in ((0, 0), (77, 4), (199, 6)):
        sides = rng.normal(size=(2, 200, 7))
        sides[side, row, column] = bad
        place = f"{('queries', 'prototypes')[side]} .* row {row}, column {column}"
        refused = pytest.raises(ValueError, match=place)
        with fp.use_engine("stream"), tuning.override(streams_integers=integers), refused:
            fp.nearest(*sides, 3)
