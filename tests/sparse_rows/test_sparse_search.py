"""Searches of sparse rows give what their dense copies do, and the same bits by every variant."""

import contextlib
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sparse_data import KINDS, METRICS, assert_near, table, tolerance, widened
from support import assert_same, directly, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning
from fastproto._search.engines.inverted import engine as inverted
from fastproto._search.engines.inverted.screened import N_VERIFIED, QUERY

VARIANTS = {
    "exact": {"always_exact": 2**40},
    "screened": {"most_exact_share": 0, "always_exact": 0, "screened_range_bytes": 1},
    "screened, all in the prefix": {"most_exact_share": 0, "always_exact": 0, "prefix_share": 2},
    "screened, all in lists": {"most_exact_share": 0, "always_exact": 0, "most_common_columns": 0},
}


@contextlib.contextmanager
def only_variant(variant):
    with tuning.override(**VARIANTS[variant]), only_engine("inverted") as plans:
        yield plans


def ranked(distances, k, sign=1):
    order = np.argsort(sign * distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, axis=1), order


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_distance_against_the_oracle(kind, metric):
    rows = table(kind, 40)
    dense = rows.toarray()
    expected = np.array(reference.pairwise_distances(dense[:15], dense, metric))
    found = fp.pairwise_distances(rows[:15], rows, metric)
    assert_near(found, expected, tolerance(metric, dense[:15], dense))
    assert_same(directly(fp.nearest, rows[:15], rows, 40, metric=metric), ranked(found, 40))
    if metric != "inner_product":
        assert not found.diagonal()[dense[:15].any(axis=1)].any()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", KINDS)
@given(
    seed=st.integers(0, 2**32),
    metric=st.sampled_from(METRICS),
    k=st.sampled_from([1, 3, 10, 150]),
    sign=st.sampled_from([1, -1]),
    scale=st.sampled_from([1, 1, 1, 1e-60, 1e-160, 1e60, 1e100]),
    query_scale=st.sampled_from([1, 1, 1, 1e-9, 1e9]),
)
def test_each_variant_finds_what_the_matrix_holds(
    variant, kind, seed, metric, k, sign, scale, query_scale
):
    both = table(kind, 320, seed=seed) * scale
    queries, rows = both[:30] * query_scale, both[20:]
    distances = fp.pairwise_distances(queries, rows, metric)
    radii = np.sort(distances)[:, k - 1]
    with only_variant(variant):
        found = (fp.nearest if sign > 0 else fp.furthest)(queries, rows, k, metric=metric)
        matches = fp.within(queries, rows, radii, metric=metric)
    assert_same(found, ranked(distances, k, sign))
    is_match = distances <= radii[:, None]
    np.testing.assert_array_equal(np.diff(matches.offsets), is_match.sum(axis=1))
    order = np.argsort(distances, axis=1, kind="stable")
    np.testing.assert_array_equal(matches.indices, order[np.take_along_axis(is_match, order, 1)])


@pytest.fixture
def launches(monkeypatch):
    """The work of each launch of the engine's kernel, as it is afterwards."""

    def spy(n_tasks, workers, job, work):
        work.scratch.buffers.counts.fill(-1)
        kernel(n_tasks, workers, job, work)
        works.append(work)

    kernel, works = inverted.search_lists, []
    monkeypatch.setattr(inverted, "search_lists", spy)
    return works


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_really_runs(launches, variant):
    rows = table("text", 2000)
    with only_variant(variant):
        fp.nearest(rows[:200], rows, 5, metric="cosine", n_jobs=1)
    (work,) = launches
    screened = work.scratch.buffers.counts[0][work.scratch.buffers.counts[0, :, QUERY] >= 0]
    assert len(screened) == 0 if variant == "exact" else len(screened) > 30
    assert (len(work.common.slots) == 0) == ("lists" in variant)
    assert "prefix" not in variant or work.common.n_in_prefix == len(work.common.slots)
    assert variant == "exact" or np.median(screened[:, N_VERIFIED]) < 20


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("variant", ["exact", "screened"])
def test_self_search_classes_and_small_shards(small_blocks, metric, variant):
    rows, labels = table("counts", 300), np.arange(300) % 3
    distances = fp.pairwise_distances(rows, rows, metric)
    index = pickle.loads(pickle.dumps(fp.PrototypeIndex(rows, labels, metric=metric)))
    with only_variant(variant) as plans:
        found, by_class = index.nearest(None, 4), index.nearest(rows[:20], 2, per_class=True)
    assert max(plan.prototypes for plan in plans) < 100
    assert_same(found, ranked(distances + np.diag(np.full(300, np.inf)), 4))
    for label in range(3):
        nearest, places = ranked(distances[:20, label::3], 2)
        assert_same([each[:, label] for each in by_class], [nearest, 3 * places + label])
    assert_same(by_class, directly(index.nearest, rows[:20], 2, per_class=True))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
def test_rows_that_share_no_column_tie_and_only_the_first_are_looked_at(launches, metric, search):
    rows = scipy.sparse.identity(50_003, format="csr") * 3
    with only_engine("inverted"):
        found = search(rows[50_000:], rows[:50_000], 4, metric=metric, n_jobs=1)
    assert found.indices.tolist() == [[0, 1, 2, 3]] * 3
    assert len(set(found.distances.ravel())) == 1
    (work,) = launches
    assert work.scratch.batch.ids[0, :4].tolist() == [0, 1, 2, 3]  # Its last batch.


def test_copies_of_a_row_are_left_out():
    rows = table("text", 20)[np.arange(20_000) % 20]
    with fp.record_plans() as plans:
        found = fp.nearest(rows[:100], rows, 3, metric="cosine")
    assert sum(plan.prototypes for plan in plans) <= 60
    assert_same(found, directly(fp.nearest, rows[:100], rows, 3, metric="cosine"))


def test_a_query_that_defeats_the_screen_is_given_up_and_still_right():
    rows = table("an offset", 6000)
    with fp.use_engine("inverted"), fp.record_plans() as plans:
        found = fp.nearest(rows[:20], rows, 3)
    assert plans[0].given_up == 20
    assert_same(found, directly(fp.nearest, rows[:20], rows, 3))


def test_ties_between_large_whole_numbers_stay_exact():
    rows = np.zeros((3, 40))
    rows[:, 0] = 70_000_001
    rows[1, 1], rows[2, 1:3] = 5 * 12_000_001, (3 * 12_000_001, 4 * 12_000_001)
    sparse = scipy.sparse.csr_array(rows)
    assert fp.nearest(sparse[[0]], sparse[1:], 2).distances.tolist() == [[60_000_005.0] * 2]


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e299])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "jaccard"])
def test_the_smallest_and_largest_magnitudes(scale, metric):
    rows = table("text", 60) * scale
    with only_engine("inverted"):
        found = fp.nearest(rows[:9], rows, 60, metric=metric)
    expected = fp.nearest(rows[:9].toarray(), rows.toarray(), 60, metric=metric)
    assert_near(found.distances, expected.distances, 1e-14 * (metric == "cosine"))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("width", [10**9, 2**40])
def test_any_number_of_columns_takes_no_memory(metric, width):
    rows = table("signs", 400)
    wide, expected = widened(rows, width), fp.nearest(None, rows, 3, metric=metric)
    with only_engine("inverted"):
        fp.nearest(None, wide, 3, metric=metric)  # Compiling takes memory too.
        tracemalloc.start()
        found = fp.nearest(None, wide, 3, metric=metric)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**23
    assert_same(found, expected)


def test_more_columns_than_the_first_hash_table_holds(rng):
    columns = rng.integers(0, 10**9, 60_000)[rng.integers(0, 60_000, 120_000)]
    rows = scipy.sparse.csr_array((rng.random(120_000), columns, np.arange(0, 120_001, 60)))
    with only_engine("inverted"):
        found = fp.nearest(rows[:20], rows, 3)
    assert_same(found, directly(fp.nearest, rows[:20], rows, 3))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dense_side", [0, 1])
def test_one_side_may_be_dense(metric, dense_side):
    sides = [widened(table("counts", count, seed=count), 1200) for count in (30, 200)]
    expected = fp.nearest(*sides, 5, metric=metric)
    sides[dense_side] = sides[dense_side].toarray()
    with only_engine("inverted"):
        assert_same(fp.nearest(*sides, 5, metric=metric), expected)
    assert_same(fp.PrototypeIndex(sides[1], metric=metric).nearest(sides[0], 5), expected)


@pytest.mark.parametrize(
    "options",
    [
        *({"metric": name} for name in ("chebyshev", "correlation", "hamming", "canberra")),
        *({"metric": name} for name in ("nan_euclidean", "seuclidean", "mahalanobis")),
        {"metric": "minkowski", "p": 3},
        {"metric": "cosine", "w": np.arange(20)},
        {"w": np.arange(20)},
    ],
    ids=lambda options: " ".join([options.get("metric", ""), *options]),
)
def test_other_metrics_go_through_dense_blocks(options):
    rows = table("counts", 200, 20)
    dense = rows.toarray()
    assert_same(
        fp.nearest(rows[:9], rows, 4, **options), fp.nearest(dense[:9], dense, 4, **options)
    )
    assert_same(fp.pairwise_distances(rows, **options), fp.pairwise_distances(dense, **options))


def test_rows_that_are_mostly_filled_or_narrow_go_through_dense_blocks(rng):
    filled = rng.random((500, 40)).round() * rng.random((500, 40))
    for dense in filled, table("flags", 5000, 16).toarray():
        with fp.record_plans() as plans:
            found = fp.nearest(None, scipy.sparse.csr_array(dense), 3)
        assert "inverted" not in {plan.engine for plan in plans}
        assert_same(found, fp.nearest(None, dense, 3))


def test_dense_blocks_are_of_a_bounded_size():
    rows = widened(table("counts", 1500), 60_000)  # 720 MB if it were dense
    fp.nearest(rows[:2], rows[:50], metric="chebyshev")
    tracemalloc.start()
    found = fp.PrototypeIndex(rows, metric="chebyshev").nearest(rows[:2], 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**28
    dense = table("counts", 1500).toarray()
    assert_same(found, fp.nearest(dense[:2], dense, 2, metric="chebyshev"))
