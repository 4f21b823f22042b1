"""Attacks on the screens' bounds for the metrics that they see through an embedding."""

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, directly, only_engine

import fastproto as fp
from fastproto._jit import tuning

every_screen = pytest.mark.parametrize(
    "name", ["float32", "int16", "int8", "narrow", "projection", "tree"]
)
tunings = st.fixed_dictionaries(
    {
        "symmetric": st.booleans(),
        "gives_up": st.booleans(),
        "shard_bytes": st.sampled_from([2**14, 2**27]),
    }
)


def attack(name, queries, rows, k, metric, tuned):
    radii = directly(fp.nearest, queries, rows, k, metric=metric).distances[:, -1]
    for search, argument in (fp.nearest, k), (fp.furthest, k), (fp.within, radii):
        with tuning.override(**tuned), fp.use_engine(name), fp.record_plans() as plans:
            found = search(queries, rows, argument, metric=metric)
        assert_same(found, directly(search, queries, rows, argument, metric=metric))
        assert name in {plan.engine for plan in plans}


@every_screen
@given(
    kind=st.sampled_from(list(HARD)),
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 8, 40, 130]),
    k=st.sampled_from([1, 3, 40, 70]),
    scales=st.tuples(*[st.sampled_from([1, 1, 1, -1, 1e-170, 1e-130, 1e-30, 1e100])] * 2),
    tuned=tunings,
)
def test_inner_products(name, kind, seed, width, k, scales, tuned):
    rows = HARD[kind](np.random.default_rng(seed), (210, width))
    rows[::50] = 0
    attack(name, rows[:10] * scales[0], rows[10:] * scales[1], k, "inner_product", tuned)


@every_screen
def test_products_that_differ_by_less_than_float32_can_show(rng, name):
    """All the embedded rows are nearly one point, so the codes magnify their rounding."""
    rows = np.arange(1, 7) + 1e-6 * rng.normal(size=(400, 6))
    queries = rows[:20] + 1e-4 * rng.normal(size=(20, 6))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    attack(name, queries, rows, 3, "inner_product", {"gives_up": False})


def test_embedded_rows_that_look_like_bytes_are_still_verified():
    rows = 3 * np.eye(90)
    with only_engine("projection"):
        assert (
            fp.nearest(rows[:2], rows, 2, metric="inner_product").distances.tolist()
            == [[-9, 0]] * 2
        )


@every_screen
@given(
    seed=st.integers(0, 2**32),
    centre=st.sampled_from([(0, 0), (np.pi / 2, 1), (0.4, np.pi), (-1, 2 * np.pi)]),
    spread=st.sampled_from([0, 1e-15, 1e-13, 1e-8, 1e-3, 3]),
    is_gridded=st.booleans(),
    asked=st.sampled_from(["themselves", "some", "antipodes"]),
    k=st.sampled_from([1, 3, 40, 70]),
    tuned=tunings,
)
def test_places(name, seed, centre, spread, is_gridded, asked, k, tuned):
    offsets = np.random.default_rng(seed).normal(size=(200, 2))
    rows = centre + spread * (np.round(2 * offsets) if is_gridded else offsets)
    rows = np.column_stack([rows[:, 0].clip(-np.pi / 2, np.pi / 2), np.fmod(rows[:, 1], 2 * np.pi)])
    antipodes = np.column_stack([-rows[:10, 0], rows[:10, 1] % (2 * np.pi) - np.pi])
    queries = {"themselves": None, "some": rows[:10], "antipodes": antipodes}[asked]
    attack(name, queries, rows, k, "haversine", tuned)


def test_the_planner_gives_places_to_the_tree(rng):
    places = rng.random((40_000, 2))
    with fp.record_plans() as plans:
        fp.nearest(places[:9000], places, metric="haversine")
    assert [plan.engine for plan in plans] == ["tree"]
