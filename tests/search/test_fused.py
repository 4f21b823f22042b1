"""Searches that are too short to plan give the same answers, and the same errors."""

from unittest import mock

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import (
    METRICS,
    PROCESSORS,
    as_lists,
    assert_same,
    blobs,
    directly,
    estimator_options,
    metric_options,
)

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning
from fastproto._jit.parallel import Kernel
from fastproto._search.planner import Planner


@pytest.fixture
def unplanned(monkeypatch):
    """Fails any search that reaches the planner, unless an engine is forced."""

    def plan(*arguments):
        assert fp.plans.FORCED_ENGINE.get() is not None
        return planned(*arguments)

    planned = Planner.plan
    monkeypatch.setattr(Planner, "plan", plan)


@pytest.mark.parametrize("direction", ["nearest", "furthest"])
@pytest.mark.parametrize("metric", [*METRICS, "inner_product"])
def test_every_metric(rng, unplanned, metric, direction):
    queries, rows, options = *np.split(rng.normal(size=(53, 7)), [3]), metric_options(metric, 7)
    distances, indices = getattr(reference, direction)(queries, rows, 4, **options)
    search, kept = getattr(fp, direction), getattr(fp.PrototypeIndex(rows, **options), direction)
    for found in (search(queries, rows, 4, **options), kept(queries, 4)):
        assert_same(found, directly(search, queries, rows, 4, **options))
        np.testing.assert_array_equal(found.indices, indices)
        np.testing.assert_allclose(found.distances, distances, rtol=1e-12, atol=1e-14)


@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.sampled_from([1, 2, 7, 70]), st.integers(2, 300), st.integers(1, 20)),
    k=st.integers(1, 300),
    types=st.tuples(*[st.sampled_from(["u1", "i8", "?", "f2", "f4", "f8", ">f4"])] * 2),
    order=st.sampled_from("CF"),
    task_seconds=st.sampled_from([1e-9, 1.0]),
)
def test_any_shape_type_and_layout(seed, shape, k, types, order, task_seconds):
    (m, n, d), random = shape, np.random.default_rng(seed)
    queries = (5 * random.random((m, d))).astype(types[0], order=order)
    rows = (5 * random.random((n, d))).astype(types[1], order=order)
    for asked in (queries, None):
        with (
            tuning.override(task_seconds=task_seconds, fused_seconds=1),
            fp.record_plans() as plans,
        ):
            found = fp.nearest(asked, rows, min(k, n - 1))
        assert [plan.engine for plan in plans] in (["stream"], ["direct"])
        assert_same(found, directly(fp.nearest, asked, rows, min(k, n - 1)))


@pytest.mark.parametrize("kind", HARD)
@given(
    seed=st.integers(0, 2**32),
    shape=st.sampled_from([(1, 300), (1, 300), (3, 300), (150, 5), (150, 33)]),
    width=st.sampled_from([1, 3, 8, 17, 130]),
    k=st.sampled_from([1, 1, 2, 40]),
    scale=st.sampled_from([1, 1, 1e-160, 1e-20, 1e17, 1e100]),
    in_float32=st.booleans(),
    search=st.sampled_from([fp.nearest, fp.furthest]),
)
def test_hard_data(kind, seed, shape, width, k, scale, in_float32, search):
    rows = HARD[kind](np.random.default_rng(seed), (310, width)) * scale
    queries, rows, k = rows[: shape[0]], rows[-shape[1] :], min(k, shape[1])
    if in_float32 and np.abs(rows).max() < 1e38:  # The queries then lie between float32's values.
        rows = rows.astype("f4")
    assert_same(search(queries, rows, k), directly(search, queries, rows, k))


@pytest.mark.parametrize(
    ("n_rows", "n_queries", "metric", "variant"),
    [
        (3, 1, "euclidean", "Unscreened"),
        (300, 30, "manhattan", "Unscreened"),
        (300, 1, "euclidean", "SingleQuery"),
        (300, 30, "euclidean", "QueryMajor"),
        (33, 150, "euclidean", "QueryPerLane"),
    ],
)
@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_each_variant_at_every_width(rng, monkeypatch, n_rows, n_queries, metric, variant, dtype):
    def spy(kernel, *arguments):
        variants.update(type(each).__name__ for each in arguments)
        return launch(kernel, *arguments)

    variants, launch = set(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", spy)
    for width in range(1, 35):
        rows = (200 * rng.random((n_queries + n_rows, width))).astype(dtype)
        arguments = rows[:n_queries], rows[n_queries:], 3
        with tuning.override(
            plan_for=PROCESSORS["AVX2"], task_seconds=1e-9, stream_variant=variant
        ):
            found = fp.nearest(*arguments, metric=metric)
        assert_same(found, directly(fp.nearest, *arguments, metric=metric))
    assert variants & {"Unscreened", "SingleQuery", "QueryMajor", "QueryPerLane"} == {variant}


def message_of(call, *arguments, **options):
    with pytest.raises((ValueError, TypeError)) as caught:
        call(*arguments, **options)
    return caught.type, str(caught.value)


def in_general(call, *arguments, **options):
    with tuning.override(fused_seconds=0, kept_fused_seconds=0):
        return message_of(call, *arguments, **options)


@pytest.mark.parametrize(
    "metric", ["euclidean", "chebyshev", "cosine", "p=3,w", "W matrix", "inner_product"]
)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -2e300])
@pytest.mark.parametrize("n_queries", [1, 9, 200])
def test_a_bad_value_anywhere_is_refused_in_the_same_words(rng, metric, bad, n_queries):
    options = metric_options(metric, 5)
    for side, row, column in (0, 0, 0), (0, -1, 4), (1, 0, 1), (1, 20, 3), (1, -1, 4):
        sides = [rng.normal(size=(n_queries, 5)), rng.normal(size=(41, 5))]
        index = fp.PrototypeIndex(sides[1], **options)
        sides[side][row, column] = bad
        message = message_of(fp.nearest, *sides, **options)
        assert message == in_general(fp.nearest, *sides, **options)
        assert f"column {column}" in message[1]
        assert side or message_of(index.nearest, sides[0]) == message
        assert message_of(fp.within, *sides, 1.0, **options) == message


def test_values_past_the_limit_are_refused_even_if_they_are_close_together():
    assert "the limit is" in message_of(fp.nearest, [[2e300]], [[2e300], [2e300]])[1]


@pytest.mark.parametrize(
    "options",
    [
        *({"k": k} for k in (0, -1, 4, 1.0, True, "1", None)),
        *({"n_jobs": n_jobs} for n_jobs in (0, 1.5, True)),
        {"progress": "yes"},
        {"metric": "nearby"},
        {"metric": ["l2"]},
        {"p": 3},
        {"metric": "minkowski", "p": True},
        {"metric": "minkowski", "p": -1},
        {"metric": "minkowski", "p": 0.001},  # The distances overflow.
    ],
)
def test_a_bad_argument_is_refused_in_the_same_words(options):
    sides = np.zeros((1, 3)), np.arange(1.0, 10).reshape(3, 3)
    assert message_of(fp.nearest, *sides, **options) == in_general(fp.nearest, *sides, **options)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_classifiers_take_it(rng, unplanned, metric, weights, is_weighted):
    (X, y), options = blobs(rng, 90), estimator_options(metric, 3)
    sample_weight, rows = rng.integers(0, 3, 90) if is_weighted else None, rng.normal(size=(9, 3))
    model = fp.KNeighborsClassifier(4, weights=weights, **options).fit(X, y, sample_weight)
    nearest = fp.MEDClassifier("nearest", **options).fit(X, y, sample_weight)
    for method in (model.predict, model.predict_proba, model.kneighbors, nearest.predict):
        for asked in (rows, rows[:1].tolist()):
            assert_same(method(asked), directly(method, asked))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("stray", [0, 1e-9])
def test_a_single_query_among_masses_of_ties(unplanned, dtype, stray):
    rows, query = np.eye(300, dtype=dtype), np.zeros((1, 300))
    query[0, 250] = stray
    assert fp.nearest(query + 1, rows, 3).indices.tolist() == [[250, 0, 1] if stray else [0, 1, 2]]


def test_a_query_that_lies_between_the_values_of_float32(rng, unplanned):
    rows = (1e7 + rng.integers(0, 9, (500, 6))).astype("f4")
    for query in 1e7 + 9 * rng.random((40, 1, 6)):
        assert_same(fp.nearest(query, rows, 3), directly(fp.nearest, query, rows, 3))


def test_a_search_that_is_long_or_asks_for_a_bar_is_planned(rng, unplanned):
    rows = rng.normal(size=(20_000, 8))
    for arguments, progress in ((rows, rows), None), ((rows[:1], rows[:9]), True):
        with pytest.raises(AssertionError):
            fp.nearest(*arguments, progress=progress)


@given(
    seed=st.integers(0, 2**32),
    n_queries=st.sampled_from([1, 9, 150]),
    k=st.integers(1, 12),
    n_classes=st.sampled_from([2, 5, 60]),
    tie_break=st.sampled_from(["first", "nearest"]),
)
def test_an_equal_vote_takes_one_more_launch(seed, n_queries, k, n_classes, tie_break):
    random = np.random.default_rng(seed)
    X, queries = random.integers(0, 4, (120, 3)), random.integers(0, 4, (n_queries, 3))
    model = fp.KNeighborsClassifier(k, tie_break=tie_break, n_jobs=1)
    model.fit(X, random.integers(0, n_classes, 120))
    counting = mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__)
    with tuning.override(kept_fused_seconds=1):
        model.predict(queries)  # A first call launches again, once it has the code.
        with counting as launch:
            predicted = model.predict(queries)
    assert launch.call_count == 2
    model.set_params(weights=np.ones_like)  # The general vote.
    np.testing.assert_array_equal(predicted, directly(model.predict, queries))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "inner_product"])
def test_a_radius_search_takes_it(rng, unplanned, metric):
    queries, rows = np.split(rng.normal(size=(403, 5)), [3])
    radius = np.quantile(fp.pairwise_distances(queries, rows, metric=metric), 0.1)
    _, indices = reference.within(queries, rows, radius, metric=metric)
    index = fp.PrototypeIndex(rows, metric=metric)
    for found in (fp.within(queries, rows, radius, metric=metric), index.within(queries, radius)):
        assert as_lists(found)[1] == indices
        assert found.n_prototypes == 400
    for counts in (
        fp.count_within(queries, rows, radius, metric=metric),
        index.count_within(queries, radius),
    ):
        assert (counts.dtype, counts.tolist()) == (np.int64, list(map(len, indices)))


@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.sampled_from([0, 1, 3, 70]), st.sampled_from([1, 9, 256, 257, 9000])),
    radius=st.sampled_from([0, 1, 2.0, np.float32(3), 99, np.inf]),
    task_seconds=st.sampled_from([1e-9, 1.0]),
)
def test_ties_at_the_radius_and_lists_that_fill(seed, shape, radius, task_seconds):
    queries, rows = (np.random.default_rng([seed, n]).integers(0, 5, (n, 4)) for n in shape)
    with tuning.override(task_seconds=task_seconds, fused_seconds=1):
        found = fp.within(queries, rows, radius)
    assert np.diff(found.offsets).tolist() == (
        (((queries[:, None] - rows) ** 2).sum(axis=2) <= radius**2).sum(axis=1).tolist()
    )
    assert not shape[0] or as_lists(found) == as_lists(directly(fp.within, queries, rows, radius))


@pytest.mark.parametrize("radius", [-1, np.nan, True, "1", None, 10**400, [1, 2]])
def test_a_bad_radius_is_refused_in_the_same_words(radius):
    arguments = np.zeros((1, 3)), np.ones((4, 3)), radius
    assert message_of(fp.within, *arguments) == in_general(fp.within, *arguments)
