"""Counts within a radius, for which most pairs are settled by their keys alone."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import SERVED, directly, metric_options, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._data.table import Table
from fastproto._jit import Run, tuning
from fastproto._jit.compiling import inline
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.collectors.collector import NEAREST, Collector
from fastproto._search.dataset import Dataset
from fastproto._search.filters import NO_FILTER

COUNTING_ENGINES = "float32", "int16", "int8", "matrix", "narrow", "tree"


def counts_by(distances, radii):
    return (distances <= radii[:, None]).sum(axis=1).tolist()


@pytest.mark.parametrize("name", [*COUNTING_ENGINES, "projection"])
@given(
    data=st.data(),
    kind=st.sampled_from(list(HARD)),
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 3, 8, 40, 130]),
    scale=st.sampled_from([1, 1, 1e-30, 1e30]),
    stretch=st.sampled_from([None, 1, 1.5, 1e12]),
    tuned=st.fixed_dictionaries({"symmetric": st.booleans(), "gives_up": st.booleans()}),
)
def test_a_pair_is_counted_at_its_own_distance_and_no_less(
    name, data, kind, seed, width, scale, stretch, tuned
):
    random = np.random.default_rng(seed)
    options = metric_options(data.draw(st.sampled_from([*SERVED[name], "inner_product"])), width)
    rows = HARD[kind](random, (310, width)) * scale
    sides = None if stretch is None else rows[:10] * stretch, rows[10:]
    distances, _ = directly(fp.nearest, *sides, 299 + (stretch is not None), **options)
    reached = np.array([random.choice(row) for row in distances])
    for radii in reached, np.nextafter(reached, 0), 2 * distances[:, -1], reached + np.inf:
        with tuning.override(**tuned), fp.use_engine(name), fp.record_plans() as plans:
            counts = fp.count_within(*sides, radii, **options)
        assert plans[0].engine == name
        assert counts.tolist() == counts_by(distances, radii)


@pytest.mark.parametrize("name", ["float32", "int16", "tree"])
@pytest.mark.parametrize("metric", ["haversine", "cosine", "correlation", "inner_product"])
def test_embedded_rows_against_the_oracle(rng, name, metric):
    rows = rng.uniform(-1.5, 1.5, (200, 2 if metric == "haversine" else 3))
    rows[::7] = 0
    queries, rows = np.split(rows, [50])
    radii = rng.choice([0, 1e-3, 0.9, 1, 1.1, 2.5, 4, np.inf], 50)
    with only_engine(name):
        counts = fp.count_within(queries, rows, radii, metric=metric)
    distances, _ = reference.nearest(queries, rows, 150, metric=metric)
    assert counts.tolist() == counts_by(np.array(distances), radii)


@pytest.mark.parametrize("name", ["int16", "tree"])
def test_far_queries_are_counted_through_their_own_screen(rng, name):
    rows, queries = rng.normal(size=(5000, 4)), 1e4 * rng.normal(size=(300, 4))
    radii = fp.nearest(queries, rows, 3000).distances[:, -1]
    with fp.use_engine(name):
        assert (fp.count_within(queries, rows, radii) == 3000).all()
        assert (fp.count_within(queries, rows, np.nextafter(radii, 0)) == 2999).all()


@pytest.mark.parametrize("name", ["int16", "tree"])
@pytest.mark.parametrize("n_queries", [1, 70])
def test_hidden_rows_and_padding_are_not_counted(rng, name, n_queries, small_blocks):
    rows, queries = rng.random((1301, 2)), rng.random((n_queries, 2))
    radii, is_allowed = rng.choice([0.7, 9], n_queries), rng.random(1301) < 0.9
    index = fp.PrototypeIndex(rows)
    index.remove(np.arange(0, 1301, 50))
    with only_engine(name):
        counts = index.count_within(queries, radii, where=is_allowed)
    is_allowed[::50] = False
    assert counts.tolist() == counts_by(fp.pairwise_distances(queries, rows[is_allowed]), radii)


class TwoTotals(NamedTuple):
    radius: float
    totals: Any  # The pairs that were verified, and those that were only counted.

    @inline
    def cutoff(self, part, query):
        return self.radius

    @inline
    def keep(self, part, query, batch, count):
        self.totals[0] += count

    @inline
    def has_add_count(self):
        return True

    @inline
    def add_count(self, part, query, count):
        self.totals[1] += count


class CountsBothWays(Collector):
    sign, k, is_ranked, only_counts = NEAREST, 1000, False, True

    def __init__(self, radius):
        self.record = TwoTotals(radius, np.zeros(2, np.int64))

    def begin(self, queries, parts, may_give_up):
        return self.record

    def commit(self, queries, record, given_up):
        pass


@pytest.mark.parametrize("name", COUNTING_ENGINES)
@pytest.mark.parametrize("radius", [0.5, np.inf])
def test_most_matches_need_no_exact_distance(rng, name, radius):
    rows, queries = rng.random((3000, 3)), rng.random((40, 3))
    collector = CountsBothWays(radius)
    dataset = Dataset(Table(rows, "rows"), Minkowski(3))
    with only_engine(name):
        dataset.search(Table(queries, "queries"), collector, NO_FILTER, Run(1))
    verified, counted = collector.record.totals
    assert verified + counted == (fp.pairwise_distances(queries, rows) <= radius).sum()
    assert verified < counted / 4


@pytest.mark.parametrize(("width", "names"), [(2, ["tree"]), (30, COUNTING_ENGINES[:-1])])
def test_the_planner_counts_a_wide_radius_by_keys(rng, width, names):
    rows = rng.normal(size=(30_000, width))
    with fp.record_plans() as plans:
        fp.count_within(rows[:3000], rows, (2 * width) ** 0.5, n_jobs=1)
    assert plans[0].engine in names
    assert plans[0].given_up < 100
