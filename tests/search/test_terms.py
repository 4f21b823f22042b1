"""The float32 screen of the termwise metrics. The direct engine, which has none, is the judge."""

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, directly, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning

every_metric = pytest.mark.parametrize("metric", ["canberra", "braycurtis", "nan_euclidean"])


def with_holes(random, rows, metric, share):
    """Missing values where they are allowed, and otherwise zeros."""
    return np.where(random.random(rows.shape) < share, np.nan if metric[:3] == "nan" else 0, rows)


def attack(queries, rows, k, metric):
    radii = directly(fp.nearest, queries, rows, k, metric=metric).distances[:, -1]
    with fp.use_engine("terms"), fp.record_plans() as plans:
        for search, argument in (fp.nearest, k), (fp.furthest, k), (fp.within, radii):
            found = search(queries, rows, argument, metric=metric)
            assert_same(found, directly(search, queries, rows, argument, metric=metric))
    return {plan.engine for plan in plans}


@every_metric
def test_each_tile_against_the_oracle(rng, metric):
    rows = with_holes(rng, rng.normal(size=(150, 7)), metric, 0.3)
    for queries in rows[:1] + 1, rows[:41] + 1:
        with only_engine("terms"), tuning.override(task_seconds=1e-9):
            found = fp.nearest(queries, rows, 4, metric=metric)
        distances, indices = reference.nearest(queries, rows, 4, metric=metric)
        assert found.indices.tolist() == indices
        np.testing.assert_allclose(found.distances, distances, rtol=1e-12)


@every_metric
@pytest.mark.parametrize("kind", HARD)
@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 8, 40, 300]),
    k=st.sampled_from([1, 3, 70]),
    scale=st.sampled_from([1, 1, 1, 1e-20, 1e-41, 1e-200, 1e9]),
    stretch=st.sampled_from([None, 1, -1, 1 + 1e-7, 1e4]),
    holes=st.sampled_from([0, 0.1, 0.9]),
)
def test_the_screen_drops_no_neighbour(metric, kind, seed, width, k, scale, stretch, holes):
    random = np.random.default_rng(seed)
    rows = with_holes(random, HARD[kind](random, (140, width)) * scale, metric, holes)
    engines = attack(None if stretch is None else rows[:30] * stretch, rows[10:], k, metric)
    sizes = np.abs(rows[np.nan_to_num(rows) != 0])
    assert engines == {"terms"} or not ((sizes > 1e-29) & (sizes < 1e10)).all()


@every_metric
def test_rows_that_float32_hardly_tells_apart(rng, metric):
    rows = rng.choice([1.0, 1e3], (300, 1)) * (1 + 2e-7 * rng.normal(size=(300, 5)))
    assert attack(None, rows, 3, metric) == {"terms"}


@every_metric
@pytest.mark.parametrize("side", [0, 1])
def test_cells_beyond_float32_go_to_the_vector_loop(rng, metric, side):
    sides = rng.normal(size=(2, 50, 3))
    sides[side, 9, 1] = 1e40
    assert "direct" in attack(*sides, 3, metric)


@every_metric
def test_the_planner_chooses_it(rng, metric):
    rows = rng.random((3000, 32))
    with fp.record_plans() as plans:
        fp.nearest(rows[:300], rows, metric=metric)
    assert [plan.engine for plan in plans] == ["terms"]
