"""Which engine runs. Nothing here is timed."""

import numpy as np
import pytest
from support import assert_same

import fastproto as fp
from fastproto._engines.integer import Extent, integer_design
from fastproto._engines.metric import Metric
from fastproto._engines.packing import pack
from fastproto._jit import tuning
from fastproto._kernels.rows import as_rows


def planned(queries, prototypes, k=5, search=fp.nearest, **options):
    with fp.record_plans() as plans:
        found = search(queries, prototypes, k, **options)
    with fp.use_engine("float32"), tuning.override(symmetric=False):
        assert_same(found, search(queries, prototypes, k, **options))
    return plans


def flat(rng, count, width, rank=8):
    rows = rng.normal(size=(count, rank)) @ rng.normal(size=(rank, width))
    return rows + 0.2 * rng.normal(size=rows.shape)


@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
def test_a_forced_engine_is_the_one_that_runs(rng, engine, search):
    rows = flat(rng, 3000, 100)
    assert planned(rows[:70], rows, search=search) == [fp.Plan(engine, 3000, 70, 100, 5, False, 0)]


def test_the_choice_follows_the_data(rng):
    low, wide, noise = rng.random((60_000, 2)), flat(rng, 20_000, 400), rng.normal(size=(9000, 200))
    assert planned(low[:1], low)[0].engine == "direct"
    assert planned(low[:30_000], low)[0].engine == "tree"
    assert planned(wide[:8000], wide)[0].engine == "projection"
    assert planned(noise[:2000], noise)[0].engine not in ("tree", "projection", "direct")
    assert planned(None, noise, 1)[0].symmetric


def test_an_index_earns_a_tree_by_being_used(rng):
    rows = rng.random((50_000, 2))
    index = fp.PrototypeIndex(rows)
    with fp.record_plans() as plans:
        for row in rows[:3000]:
            index.nearest([row])
    assert (plans[0].engine, plans[-1].engine) == ("direct", "tree")


@pytest.mark.parametrize("engine", ["int16", "int8", "narrow"])
@pytest.mark.parametrize("share", [0.02, 0.9])
def test_queries_far_outside_go_to_a_plainer_pass(rng, engine, share):
    rows = flat(rng, 6000, 100)
    queries = rows[:300] + 1e4 * (np.arange(300) < 300 * share)[:, None] * rng.normal(size=100)
    with fp.use_engine(engine):
        first, second = planned(queries, rows)
    assert first.given_up == second.queries >= 300 * share
    assert second.given_up == 0


@pytest.mark.parametrize("engine", ["projection", "tree"])
def test_a_screen_that_rules_out_nothing_gives_up(rng, engine):
    rows = rng.normal(size=(20_000, 200))
    rows[::2] = rows[0]
    with fp.use_engine(engine):
        first, second, *_ = planned(rows[:400:2] + 0.1 * rows[1:400:2], rows, 5)
    assert (first.engine, first.given_up, second.engine) == (engine, 200, "float32")


@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("engine", ["float32", "int16", "int8", "narrow"])
def test_symmetric_self_search(rng, engine, metric, search):
    rows = rng.integers(1, 5, (1111, 6))
    with (
        fp.use_engine(engine),
        tuning.override(symmetric=True, symmetric_block_rows=100, task_seconds=1e-9),
    ):
        assert planned(None, rows, 7, search, metric=metric)[0].symmetric
        assert planned(rows, rows, 7, search, metric=metric)[0].symmetric


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
@pytest.mark.parametrize("stray", [0, 0.5, 1e-200, 300])
def test_byte_codes_stand_for_rows_only_when_lossless(rng, dtype, stray):
    rows = (128 + 9 * flat(rng, 2000, 90)).clip(0, 255).round().astype(dtype)
    rows[:, 0] = 0
    other = rows.astype("f8")
    other[1234, 0] = stray
    with fp.use_engine("projection"):
        for sides in (other[1200:1300], rows), (rows[1200:1300], other):
            assert planned(*sides)[0].engine == "projection"


def test_an_unknown_engine():
    with pytest.raises(ValueError, match="tree"), fp.use_engine("ball"):
        pass


@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_bytes_have_exact_8_bit_codes(rng, dtype):
    norm, rows = Metric(30).norm, rng.integers(0, np.linspace(2, 256, 30), (500, 30)).astype(dtype)
    design = integer_design("int8", norm, Extent.of(norm, rows, 1), room=2)
    queries = rng.choice([0, 255], (50, 30)).astype(dtype)
    for side in (rows, queries):
        _, residuals = pack(design.coding, as_rows(side), 1, 1)
        assert not residuals.any()
