"""Which engine runs. Nothing here is timed, and each plan is made for a stated processor."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    PROCESSORS,
    SERVED,
    assert_same,
    directly,
    engines_with,
    metric_options,
    only_engine,
)

import fastproto as fp
from fastproto._data.rows import as_rows
from fastproto._jit import tuning
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.engines.candidates import launch_until_done
from fastproto._search.engines.scan.engines import FLOAT32
from fastproto._search.engines.scan.packed import PackedShard
from fastproto._search.problem import Probe, Problem
from fastproto._search.quantize.integer_encodings import (
    INT8,
    NARROW_SQUARES,
    Extent,
    integer_encoding,
)
from fastproto._search.quantize.packing import pack


@pytest.fixture(autouse=True)
def _planned_for_avx2():
    with tuning.override(plan_for=PROCESSORS["AVX2"]):
        yield


def planned(queries, prototypes, k=5, search=fp.nearest, **options):
    """The plans of a search on one thread, whose first results are checked."""
    with fp.record_plans() as plans:
        found = search(queries, prototypes, k, n_jobs=1, **options)
    some = None if queries is None else queries[:300]
    expected = directly(search, some, prototypes, k, **options)
    assert_same([part[: len(expected[0])] for part in found], expected)
    return plans


def flat(rng, count, width, rank=8):
    rows = rng.normal(size=(count, rank)) @ rng.normal(size=(rank, width))
    return rows + 0.2 * rng.normal(size=rows.shape)


@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
def test_a_forced_engine_is_the_one_that_runs(rng, engine, search):
    rows = flat(rng, 3000, 100)
    assert planned(rows[:70], rows, search=search) == [fp.Plan(engine, 3000, 70, 100, 5, False, 0)]


@pytest.mark.parametrize("name", ["int16", "int8", "narrow", "projection"])
def test_the_plans_show_when_a_forced_engine_cannot_serve_the_metric(rng, name):
    rows = rng.normal(size=(2000, 9))
    assert "p=3" not in SERVED[name]
    with fp.use_engine(name):
        assert planned(rows[:500], rows, **metric_options("p=3", 9))[0].engine == "float32"


@pytest.mark.parametrize(
    ("processor", "best_scan"),
    [
        ("SSE2", "int16"),
        ("AVX2", "int16"),
        # A host without these instructions runs their searches in slow portable code.
        pytest.param("AVX-512 VNNI", "int8", marks=pytest.mark.slow),
        pytest.param("AMX", "matrix", marks=pytest.mark.slow),
        ("Neon", "stream"),  # With no integer products, building codes first gains nothing.
    ],
)
def test_the_choice_follows_the_data_and_the_processor(rng, processor, best_scan):
    low, wide, noise = rng.random((60_000, 2)), flat(rng, 8_000, 900), rng.random((20_000, 200))
    with tuning.override(plan_for=PROCESSORS[processor]):
        assert planned(low[:1], low)[0].engine == "stream"
        assert planned(low[:30_000], low)[0].engine == "tree"
        assert planned(np.vstack([wide, wide]), wide)[0].engine == "projection"
        assert planned(noise[:2000], noise)[0].engine == best_scan
        # AMX's products are so quick that storing each tile's sums costs what symmetry saves.
        assert planned(None, noise[:6000], 1)[0].symmetric == (processor != "AMX")


@pytest.mark.parametrize(("processor", "k"), [("AVX2", 400), ("AVX-512 VNNI", 300)])
def test_no_screen_is_built_when_most_rows_are_wanted(rng, processor, k):
    queries, rows = rng.normal(size=(1500, 800)), rng.normal(size=(400, 800))
    with tuning.override(plan_for=PROCESSORS[processor]):
        assert planned(queries, rows, k)[0].engine == "direct"


def test_far_outliers_that_the_sample_misses_send_a_search_to_another_engine(rng):
    rows = rng.normal(size=(60_000, 3)) @ rng.normal(size=(3, 9))
    rows[12_345] *= 1e5
    (plan,) = planned(rows[:5000] + 0.01, rows)
    assert (plan.engine, plan.given_up) == ("tree", 0)


def test_a_plan_that_fails_on_its_first_queries_is_not_tried_on_the_rest(rng, monkeypatch):
    def counted(shard, job, *arguments):
        sizes.append(len(job.queries))
        return search(shard, job, *arguments)

    sizes, search, rows = [], PackedShard.search, rng.normal(size=(6000, 100))
    monkeypatch.setattr(PackedShard, "search", counted)
    with fp.use_engine("int16"), tuning.override(tried_seconds=0):
        first, second = planned(1e10 * rows[:1000], rows)
    assert (first.engine, first.given_up, second.queries) == ("int16", 1000, 1000)
    assert sizes[0] == 48
    assert len(sizes) == 1 + (second.engine == "float32")


@pytest.mark.parametrize("scale", [1e3, 1e5, 1e8])
def test_the_probe_sees_that_coarse_codes_cannot_rank_rows_for_far_queries(rng, scale):
    rows = rng.normal(size=(8000, 64))
    with tuning.override(plan_for=PROCESSORS["AVX-512 VNNI"], fused_seconds=0):
        plans = planned(scale * rng.normal(size=(3000, 64)), rows)
    assert not {"int8", "narrow"} & {plan.engine for plan in plans}


def test_an_index_earns_a_tree_by_being_used(rng):
    rows = rng.random((50_000, 2))
    index = fp.PrototypeIndex(rows, n_jobs=1)
    with fp.record_plans() as plans, tuning.override(kept_fused_seconds=0):
        for row in rows[:3000]:
            index.nearest([row])
    assert (plans[0].engine, plans[-1].engine) == ("stream", "tree")


def test_a_batch_larger_than_was_prepared_for_still_uses_the_codes(rng):
    rows = rng.random((60_000, 200), np.float32)
    with tuning.override(plan_for=PROCESSORS["AVX-512 VNNI"]):
        index = fp.PrototypeIndex(rows, n_jobs=1).prepare(10, batch_size=1)
        with fp.record_plans() as plans:
            index.nearest(rows[:1] + 0.01, 10)
            index.nearest(rows[:32] + 0.01, 10)
    assert [plan.engine for plan in plans] == ["int8", "int8"]


def test_the_planner_chooses_again_when_codes_turn_out_too_coarse(rng):
    rows = rng.random((20_000, 200))
    with tuning.override(plan_for=PROCESSORS["AVX-512 VNNI"]):
        assert planned(rows[:2000] + 0.01, rows)[0].engine == "int8"
        rows[4000] *= 50  # The probe's sample misses it.
        assert planned(rows[:2000] + 0.01, rows)[0][:2] == ("int8", 19_999)
        rows[4000] /= 13  # Now it is too near to be searched apart.
        assert planned(rows[:2000] + 0.01, rows)[0].engine in ("int16", "stream")


@pytest.mark.parametrize("name", ["int16", "int8", "matrix", "narrow"])
@pytest.mark.parametrize("share", [0.02, 0.9])
def test_queries_far_outside_go_to_a_plainer_pass(rng, name, share):
    rows = flat(rng, 6000, 100)
    queries = rows[:300] + 1e10 * (np.arange(300) < 300 * share)[:, None] * rng.normal(size=100)
    with fp.use_engine(name):
        first, second = planned(queries[::-1], rows)
    assert first.engine == name
    assert first.given_up == second.queries >= 300 * share
    assert second.given_up == 0


@pytest.mark.parametrize("name", ["projection", "tree"])
def test_a_screen_that_rules_out_nothing_gives_up(rng, name):
    rows = rng.normal(size=(20_000, 200))
    rows[::2] = rows[0]
    with fp.use_engine(name):
        first, second, *_ = planned(rows[:400:2] + 0.1 * rows[1:400:2], rows, 5)
    assert (first.engine, first.given_up, second.engine) == (name, 200, "stream")


@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
@pytest.mark.parametrize(
    ("engine", "metric"),
    [
        (name, metric)
        for name, metric in engines_with(["euclidean", "manhattan", "cosine"])
        if name in ("float32", "int16", "int8", "matrix", "narrow")
    ],
    indirect=["engine"],
)
def test_symmetric_self_search(rng, engine, metric, search):
    rows = rng.integers(1, 5, (1111, 6))
    with tuning.override(symmetric=True, symmetric_block_rows=100, task_seconds=1e-9):
        assert planned(None, rows, 7, search, metric=metric)[0].symmetric
        assert planned(rows, rows, 7, search, metric=metric)[0].symmetric
        assert_same(
            search(None, rows, 7, metric=metric), directly(search, None, rows, 7, metric=metric)
        )


def test_zero_rows_rule_out_a_symmetric_cosine_search(rng):
    rows = rng.integers(1, 5, (500, 6))
    rows[[3, 400]] = 0
    with fp.use_engine("float32"), tuning.override(symmetric=True):
        assert not planned(None, rows, 7, metric="cosine")[0].symmetric


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
@pytest.mark.parametrize("stray", [0, 0.5, 1e-200, 300, -1])
@pytest.mark.parametrize("column", [0, 89], ids=["in a vector", "after the last vector"])
def test_byte_codes_stand_for_rows_only_when_lossless(rng, dtype, stray, column):
    rows = (128 + 9 * flat(rng, 2000, 90)).clip(0, 255).round().astype(dtype)
    rows[:, column] = 0
    other = rows.astype("f8")
    other[1234, column] = stray
    with fp.use_engine("projection"), tuning.override(gives_up=False):
        for sides in (other[1200:1300], rows), (rows[1200:1300], other):
            assert [plan.engine for plan in planned(*sides)] == ["projection"]


def test_an_unknown_engine():
    with pytest.raises(ValueError, match="tree"), fp.use_engine("ball"):
        pass


@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_bytes_have_exact_8_bit_codes(rng, dtype):
    norm, rows = (
        Minkowski(30).norm,
        rng.integers(0, np.linspace(2, 256, 30), (500, 30)).astype(dtype),
    )
    screen = integer_encoding(INT8, norm, Extent.of(norm, rows, 1), headroom=2)
    queries = rng.choice([0, 255], (50, 30)).astype(dtype)
    for side in (rows, queries):
        assert not pack(screen, as_rows(side), 1, 1).error_scales.any()


def test_a_query_just_beyond_the_codes_range_is_barely_shrunk(rng):
    norm, rows = Minkowski(128).norm, rng.normal(size=(600, 128))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    screen = integer_encoding(NARROW_SQUARES, norm, Extent.of(norm, rows, 1, np.zeros(128)), 1)
    inside, beyond = (
        pack(screen, as_rows(length * rows), 1, 1, queries=True).error_scales
        for length in (1, 1.015)
    )
    assert np.median(inside) < np.median(beyond) < 1.25 * np.median(inside)


@pytest.mark.parametrize("slack", [0.3, 0.8, 1.6])
def test_the_probe_predicts_how_many_rows_a_slack_lets_through(rng, slack):
    rows, queries = rng.normal(size=(30_000, 128)), rng.normal(size=(12, 128))
    problem = Problem(Minkowski(128), len(rows), len(queries), 10, 1.0, 1, PROCESSORS["AVX2"])
    distances = np.sort(fp.pairwise_distances(queries, rows))
    passing = (distances <= distances[:, 9:10] + slack).sum(axis=1).mean() / 10
    predicted = Probe(problem, queries, rows[:1024]).candidates_per_neighbor(slack)
    assert passing / 2 < predicted < 2 * passing


def test_kernels_refuse_rows_of_a_type_that_they_cannot_read():
    with pytest.raises(TypeError, match="int32"):
        as_rows(np.zeros((2, 2), np.int32))


@pytest.mark.parametrize("name", ["float32", "int16", "tree"])
def test_masses_of_ties_make_more_launches_rather_than_longer_ones(rng, monkeypatch, name):
    def counted(launch, *rest):
        def spy(*arguments):
            launch(*arguments)
            checks.append(int(rest[1].launch_verified[:, 0].max()))

        launch_until_done(spy, *rest)

    monkeypatch.setattr("fastproto._search.engines.candidates.launch_until_done", counted)
    rows, checks = rng.integers(0, 2, (8000, 3)) * 1.0, []
    with fp.use_engine(name), tuning.override(step_seconds=0.004):
        assert planned(rows + 0.25, rows)[0].engine == name
    # Each query ties with 1,000 rows, so a launch of them all would make 8 million checks.
    assert max(checks) < 600_000


def test_threads_on_a_fresh_index_share_each_build(rng, monkeypatch):
    def slow_build(*arguments):
        builds.append(time.sleep(0.2))
        return build(*arguments)

    def search(_):
        with only_engine("float32"):
            return index.nearest(rows[:9]).indices[:, 0].tolist()

    rows, builds, build = rng.normal(size=(500, 4)), [], FLOAT32.build
    monkeypatch.setattr(FLOAT32, "build", slow_build)
    index = fp.PrototypeIndex(rows)
    with tuning.override(gives_up=False), ThreadPoolExecutor(16) as pool:
        assert list(pool.map(search, range(16))) == [list(range(9))] * 16
    assert len(builds) == 1
