"""Gower's distance, on tables as their libraries hold them."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from mixed_data import CELLS, LIBRARIES, Mixed
from support import assert_same, directly, only_engine

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning

GOWER = {"metric": "gower"}
libraries = st.sampled_from(LIBRARIES)
units = st.sampled_from(["ms", "us", "ns"])


@pytest.fixture
def tables(rng):
    """Queries, some of whose values the prototypes lack, and prototypes."""
    kinds = list(CELLS)
    return Mixed.drawn(rng, kinds, 12, n_values=8), Mixed.drawn(rng, kinds, 60)


def oracle(queries, rows, **params):
    return np.array(
        reference.gower_distances(queries.rows, rows.rows, orders=rows.orders, **params)
    )


@pytest.mark.parametrize("library", LIBRARIES)
@given(
    seed=st.integers(0, 2**32),
    kinds=st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=6),
    count=st.sampled_from([1, 2, 20]),
    gaps=st.sampled_from([0, 0.3, 0.9]),
    other=libraries,
    unit=units,
    has_params=st.booleans(),
)
def test_against_the_oracle(library, seed, kinds, count, gaps, other, unit, has_params):
    random = np.random.default_rng(seed)
    queries = Mixed.drawn(random, kinds, 6, gaps, n_values=8)
    rows = Mixed.drawn(random, kinds, count, gaps)
    params = {}
    if has_params:
        params = {"w": [1.5, *random.choice([0, 0.3, 40], len(kinds) - 1)], "categorical": [0]}
    found = fp.pairwise_distances(
        queries.held_by(other, unit), rows.held_by(library), **GOWER, **params
    )
    np.testing.assert_allclose(found, oracle(queries, rows, **params), rtol=1e-12)


def test_the_same_bits_whatever_holds_the_table(tables):
    queries, rows = tables
    first, *others = (
        fp.nearest(queries.held_by(one), rows.held_by(other, unit), 9, **GOWER)
        for one in LIBRARIES
        for other in LIBRARIES
        for unit in ("ms", "us", "ns")
    )
    for found in others:
        assert_same(found, first)


@pytest.mark.parametrize("engine_name", ["terms", "direct"])
def test_every_search_follows_the_distances(tables, engine_name):
    queries, rows = (each.held_by("polars") for each in tables)
    distances = fp.pairwise_distances(queries, rows, **GOWER)
    with only_engine(engine_name), tuning.override(task_seconds=1e-9):
        nearest = fp.nearest(queries, rows, 5, **GOWER)
        counts = fp.count_within(queries, rows, 0.5, **GOWER)
    furthest = fp.furthest(queries, rows, 5, **GOWER)
    np.testing.assert_array_equal(nearest.indices, distances.argsort(kind="stable")[:, :5])
    np.testing.assert_array_equal(nearest.distances, np.sort(distances)[:, :5])
    np.testing.assert_array_equal(furthest.indices, (-distances).argsort(kind="stable")[:, :5])
    np.testing.assert_array_equal(counts, (distances <= 0.5).sum(axis=1))


@pytest.mark.parametrize("metric", ["gower", "nan_euclidean"])
@pytest.mark.parametrize("kind", HARD)
@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 8, 40]),
    k=st.sampled_from([1, 3, 70]),
    scale=st.sampled_from([1, 1, 1e-41, 1e-200, 1e9]),
    stretch=st.sampled_from([None, 1, 1 + 1e-7, 1e4, 1e20]),
    gaps=st.sampled_from([0, 0.1, 0.9]),
    spread=st.sampled_from([0, 3, 60]),
)
def test_the_weighted_screens_drop_no_neighbour(
    metric, kind, seed, width, k, scale, stretch, gaps, spread
):
    random = np.random.default_rng(seed)
    rows = HARD[kind](random, (140, width)) * scale
    rows = np.where(random.random(rows.shape) < gaps, np.nan, rows)
    queries = None if stretch is None else (rows[:30] * stretch).clip(-1e150, 1e150)
    options = {"metric": metric, "w": 10.0 ** random.uniform(-spread, spread, width)}
    if metric == "gower" and np.nanmax(np.abs(rows), initial=0) < 2**53:
        options["categorical"] = random.random(width) < 0.3
    expected = directly(fp.nearest, queries, rows[10:], k, **options)
    radii = expected.distances[:, -1]
    with fp.use_engine("terms"), tuning.override(gives_up=False), fp.record_plans() as plans:
        assert_same(fp.nearest(queries, rows[10:], k, **options), expected)
        found = fp.within(queries, rows[10:], radii, **options)
    assert_same(found, directly(fp.within, queries, rows[10:], radii, **options))
    assert metric != "gower" or {plan.engine for plan in plans} == {"terms"}


def test_rows_that_float32_hardly_tells_apart(rng):
    rows = rng.choice([1.0, 1e3], (300, 1)) * (1 + 2e-7 * rng.normal(size=(300, 5)))
    with only_engine("terms"):
        found = fp.nearest(None, rows, 3, **GOWER)
    assert_same(found, directly(fp.nearest, None, rows, 3, **GOWER))


def test_weights_and_categorical_columns_go_by_name(tables):
    queries, rows = tables
    held = queries.held_by("arrow"), rows.held_by("pandas")
    found = fp.pairwise_distances(*held, **GOWER, w={"text4": 3, "float0": 0}, categorical="int1")
    w = [0, 1, 1, 1, 3] + [1] * 6
    np.testing.assert_allclose(found, oracle(queries, rows, w=w, categorical=[1]), rtol=1e-12)


def test_rows_of_python_values_need_no_frame(rng):
    rows = Mixed.drawn(rng, ["float", "text", "boolean", "time", "duration"], 9)
    found = fp.pairwise_distances(rows.rows, **GOWER)
    np.testing.assert_allclose(found, oracle(rows, rows), rtol=1e-12)


FRAME = pd.DataFrame({"age": [1.0, 2, 4], "town": ["a", "b", "c"]})


@pytest.mark.parametrize(
    ("queries", "params", "words"),
    [
        (FRAME.assign(age=list("xyz")), {}, "text in column 'age', where prototypes has numbers"),
        (FRAME.assign(town=[1, 2, 3]), {}, "numbers in column 'town'"),
        (FRAME.assign(age=pd.Timestamp("2020")), {}, "dates in column 'age'"),
        (FRAME.assign(town=["a", 1.5, "c"]), {}, "column 'town': it mixes"),
        (FRAME.assign(age=np.inf), {}, "infinit.*'age'"),
        (FRAME, {"w": {"city": 2}}, "'city', which is not a column"),
        (FRAME, {"w": [0, 0]}, "zero for every"),
        (FRAME, {"categorical": ["city"]}, "'city', which is not a column"),
    ],
)
def test_errors_name_the_column(queries, params, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fp.nearest(queries, FRAME, **GOWER, **params)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("kind", ["text", "category"])
def test_other_metrics_suggest_it(rng, library, kind):
    rows = Mixed.drawn(rng, ["float", kind], 5, gaps=0).held_by(library)
    with pytest.raises((TypeError, ValueError), match=f"{kind}1.*gower"):
        fp.nearest(rows, rows)


@pytest.mark.parametrize(
    "model",
    [
        fp.MEDClassifier(**GOWER),
        fp.MEDClassifier("k_nearest", **GOWER),
        fp.LocalHullClassifier(**GOWER),
    ],
)
def test_rules_that_need_a_mean_refuse_it(model):
    with pytest.raises(ValueError, match="needs"):
        model.fit(FRAME, [0, 0, 1])


def test_an_index_keeps_its_ranges_and_learns_new_categories():
    index = fp.PrototypeIndex(FRAME, list("pqr"), **GOWER)
    index.add(pl.DataFrame({"age": [31.0], "town": ["d"]}), ["s"])
    for each in index, pickle.loads(pickle.dumps(index.prepare())):
        found = each.nearest(pd.DataFrame({"age": [31, None], "town": ["d", "e"]}), 2)
        assert found.indices.tolist() == [[3, 2], [0, 1]]
        assert found.distances.tolist() == [[0, (27 / 3 + 1) / 2], [1, 1]]
        assert each.rows([3, 0]).tolist() == [[31, "d"], [1, "a"]]


MODELS = [
    fp.KNeighborsClassifier(3, weights="distance", **GOWER),
    fp.MEDClassifier("nearest", **GOWER),
    fp.MEDClassifier("furthest", **GOWER),
]


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_estimators_batches_and_dask_agree(rng, tables, model):
    queries, rows = (each.held_by("pandas").drop(columns="date7") for each in tables)
    y = rng.integers(0, 3, len(rows))
    expected = model.fit(rows, y).prepare().predict(queries)
    left_out = fp.leave_one_out(model, rows, y).predictions
    distances = fp.pairwise_distances(queries, rows, **GOWER)
    if getattr(model, "prototype", None) == "nearest":
        by_class = np.column_stack([distances[:, y == at].min(axis=1) for at in range(3)])
        np.testing.assert_array_equal(model.class_distances(queries), by_class)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(queries), expected)
    model.fit(rows[:4], y[:4]).partial_fit(rows[4:], y[4:])
    np.testing.assert_array_equal(model.predict(queries), expected)
    lazy_queries, lazy_rows = dd.from_pandas(queries, 2), dd.from_pandas(rows, 7)
    for found in (
        fp.distributed.classify(model, lazy_rows, y, lazy_queries),
        fp.distributed.predict(model, lazy_queries),
    ):
        np.testing.assert_array_equal(found.compute(), expected)
    found = fp.distributed.leave_one_out(model, lazy_rows, y).predictions
    np.testing.assert_array_equal(found, left_out)


def test_dask_searches_have_the_local_bits(tables):
    queries, rows = (each.held_by("pandas").drop(columns="date7") for each in tables)
    lazy = fp.distributed.nearest(queries, dd.from_pandas(rows, 9), 4, **GOWER)
    assert_same([each.compute() for each in lazy], fp.nearest(queries, rows, 4, **GOWER))


def test_condense_edit_and_a_search_over_metrics(rng, tables):
    rows = tables[1].held_by("arrow")
    y = rng.integers(0, 2, len(rows))
    distances = fp.pairwise_distances(rows, **GOWER)
    kept = fp.condense(rows, y, **GOWER)
    np.testing.assert_array_equal(y[kept][distances[:, kept].argmin(axis=1)], y)
    is_right = fp.KNeighborsClassifier(3, **GOWER).fit(rows, y).predict(None) == y
    np.testing.assert_array_equal(fp.edit(rows, y, **GOWER), np.flatnonzero(is_right))
    search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(3), {"metric": ["cosine", "gower"]})
    with pytest.warns(RuntimeWarning, match="1 of 2 settings failed"):
        assert search.fit(rows, y).best_score_ == is_right.mean()


def test_nan_euclidean_takes_weights(rng):
    rows = np.where(rng.random((30, 4)) < 0.3, np.nan, rng.normal(size=(30, 4)))
    options = {"metric": "nan_euclidean", "w": [2, 0, 0.5, 1]}
    expected = reference.pairwise_distances(rows, rows, **options)
    np.testing.assert_allclose(fp.pairwise_distances(rows, **options), expected, rtol=1e-12)


def test_a_function_may_see_gaps():
    def shared_gaps(x, z):
        return np.nansum(np.abs(x - z))

    found = fp.nearest([[np.nan, 1.0]], [[9.0, 0.0], [0.0, 5.0]], 2, metric=shared_gaps)
    assert found.distances.tolist() == [[1, 4]]


def distances(queries, rows):
    return fp.pairwise_distances(queries, rows, **GOWER).tolist()


def test_columns_that_libraries_store_in_their_own_ways():
    texts = pl.DataFrame({"c": ["a", None, "a\0"]})
    ordered = Mixed(["ordered"], [["small"], ["large"], ["medium"]]).held_by("arrow")
    for held in texts, texts.to_arrow(), texts.to_pandas(use_pyarrow_extension_array=True):
        assert distances(held, texts)[0] == [0, np.inf, 1]
    assert distances(ordered, ordered.to_pandas(types_mapper=pd.ArrowDtype))[0] == [0, 1, 0.5]
    with_nan = pa.table({"c": pa.array([1.0, np.nan, 2.0]).dictionary_encode()})
    assert distances(pd.DataFrame({"c": [1.0]}), with_nan) == [[0, np.inf, 1]]


def test_large_numbers_are_not_matched_to_the_wrong_category():
    rows = pd.DataFrame({"id": pd.Categorical([2**60, 2**60 + 1])})
    assert distances(rows[1:], rows) == [[1, 0]]
    with pytest.raises(TypeError, match="column 'id' that are too large"):
        distances(rows[1:].astype("int64"), rows)


@pytest.mark.parametrize(
    ("queries", "words"),
    [(FRAME.iloc[0], "2-D"), ([1, "a"], "2-D"), (pl.from_pandas(FRAME).lazy(), "collect")],
)
def test_what_is_not_yet_a_table_is_told_so(queries, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fp.nearest(queries, FRAME, **GOWER)
