"""The engine that skips whole clusters: its bound, its visits, and when it is planned."""

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import assume, given
from hypothesis import strategies as st
from support import PROCESSORS, assert_same, blobs, directly, only_engine, planned

import fastproto as fp
from fastproto._jit import tuning
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.engines import candidates
from fastproto._search.engines.clusters import centres, planes
from fastproto._search.quantize.integer_encodings import INT16, Extent, integer_encoding


def cells_of(codes, width):
    """A query's code holds its cells negated."""
    return -codes[:, 1:].copy().view(np.int16)[:, :width].astype(np.int64)


def floors_and_least_keys(rows, queries, n_clusters):
    """For each query and cluster: the floor, and the least half squared distance between codes."""
    width = rows.shape[1]
    norm = Minkowski(width).norm
    # With no headroom the keys reach the ends of int32.
    encoding = integer_encoding(INT16, norm, Extent.of(norm, rows, 1), 1.0)
    assume(encoding is not None)
    clusters, order = planes.cluster(encoding, rows, n_clusters, 2)
    assert sorted(order) == list(range(len(rows)))
    codes, own = (centres.encode(encoding, each, 1).codes for each in (queries, rows[order]))
    halves = ((cells_of(codes, width)[:, None] - cells_of(own, width)) ** 2).sum(axis=2) / 2
    each = np.split(halves, clusters.starts[1:-1], axis=1)
    least = np.column_stack([part.min(axis=1, initial=np.inf) for part in each])
    return planes.floor_matrix(clusters, codes, 1), least


@pytest.mark.parametrize("kind", HARD)
@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 3, 8, 33]),
    n_clusters=st.sampled_from([1, 50, 200]),
    stretch=st.sampled_from([1, -1, 1.001, 3, 1e9]),
)
def test_no_floor_exceeds_a_key(kind, seed, width, n_clusters, stretch):
    rows = HARD[kind](np.random.default_rng(seed), (230, width))
    floors, least = floors_and_least_keys(rows[30:], rows[:40] * stretch, n_clusters)
    assert (floors <= least).all()


@given(seed=st.integers(0, 2**32))
def test_on_a_line_the_floor_is_the_key_but_for_rounding(seed):
    """So there is no slack to hide a rounding that goes the wrong way."""
    rows = np.random.default_rng(seed).uniform(-1, 1, (400, 1))
    floors, least = floors_and_least_keys(rows[50:], rows[:50], 16)
    assert (floors <= least).all()
    is_far = (least > 1e7) & (least < np.inf) & (floors > 0)
    assert is_far.mean() > 0.5 and (floors[is_far] > 0.999 * least[is_far]).all()


@pytest.fixture
def work_done(monkeypatch):
    """The candidates and visits of the searches so far, as the budget counts them."""
    counts, launch_until_done = [], candidates.launch_until_done

    def spy(launch, tasks, buffers, run):
        def counted(*arguments):
            launch(*arguments)
            counts.append(buffers.launch_verified[:, 0].sum())

        launch_until_done(counted, tasks, buffers, run)

    monkeypatch.setattr(candidates, "launch_until_done", spy)
    return counts


def test_distant_clusters_are_not_visited(rng, work_done):
    totals = []
    for apart in 0, 6:
        rows, _ = blobs(rng, 6000, 40, classes=20, apart=apart)
        with only_engine("clusters"):
            fp.nearest(rows[:300], rows, 2)
        totals.append(sum(work_done))
        work_done.clear()
    assert totals[1] < totals[0] / 5


@given(
    seed=st.integers(0, 2**32),
    n_queries=st.sampled_from([1, 5, 70, 1100]),
    k=st.sampled_from([1, 15, 200]),
    apart=st.sampled_from([1, 6]),
    metric=st.sampled_from(["euclidean", "cosine", "inner_product"]),
    wanted=st.sampled_from([None, "where", "same_label", "other_label"]),
)
def test_a_live_index_with_filters(seed, n_queries, k, apart, metric, wanted):
    random = np.random.default_rng(seed)
    rows, y = blobs(random, 3000 + n_queries, 6, classes=7, apart=apart)
    queries, labels = rows[3000:], y[3000:]
    index = fp.PrototypeIndex(rows[:3000], y[:3000], metric=metric)
    index.remove(random.choice(3000, 100))
    given = {"where": random.random(3000) < 0.5, "same_label": labels, "other_label": labels}
    options = {wanted: given[wanted]} if wanted else {}
    expected = directly(index.nearest, queries, k, **options)
    radii = expected.distances[:, -1]
    with only_engine("clusters"), tuning.override(task_seconds=1e-9, gathers=False):
        assert_same(index.nearest(queries, k, **options), expected)
        assert (index.count_within(queries, radii, **options) == k).all()


def test_leave_one_out_with_groups_and_by_class(rng):
    X, y = blobs(rng, 1500, 5, classes=3, apart=2)
    for model in fp.KNeighborsClassifier(), fp.MEDClassifier("k_nearest"):
        expected = directly(fp.leave_one_out, model, X, y, np.arange(1500) % 5)
        with only_engine("clusters"):
            found = fp.leave_one_out(model, X, y, np.arange(1500) % 5)
        np.testing.assert_array_equal(found.margins, expected.margins)


@pytest.mark.parametrize("processor", ["AVX2", "AVX-512 VNNI", "Neon"])
@pytest.mark.parametrize("apart", [0, 1.5])
def test_it_is_planned_only_where_there_is_much_to_skip(rng, processor, apart):
    rows, _ = blobs(rng, 60_000, 80, classes=30, apart=apart)
    index = fp.PrototypeIndex(rows.astype("f4"))
    with tuning.override(plan_for=PROCESSORS[processor]), fp.record_plans() as plans:
        index.prepare(k=5, batch_size=16)
    assert {plan.engine == "clusters" for plan in plans if plan.queries == 16} == {apart > 0}
    planned(index.nearest, rows[:8] + 0.1, 5)
