"""The stream's screen for the inner product."""

import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, directly, only_engine
from verifications import verified_per_query

import fastproto as fp
from fastproto._jit import tuning
from fastproto._metrics.inner_product import InnerProduct

SCALES = st.sampled_from([1, 1, 1, 1, -1, 1e-170, 1e-42, 1e-22, 1e-18, 1e17, 1e30, 1e100])


def check(search, *arguments, **options):
    with only_engine("stream"):
        found = search(*arguments, **options)
    assert_same(found, directly(search, *arguments, **options))


@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(list(HARD)),
    shape=st.tuples(st.sampled_from([1, 2, 4, 60]), st.integers(70, 700), st.integers(1, 70)),
    k=st.sampled_from([1, 1, 3, 20, 70]),
    scales=st.tuples(SCALES, SCALES),
    panel_bytes=st.sampled_from([300, 2**17]),
    task_seconds=st.sampled_from([1e-9, 1.0]),
)
@settings(max_examples=120)
def test_hard_data(seed, kind, shape, k, scales, panel_bytes, task_seconds):
    (m, n, d), options = shape, {"metric": "inner_product"}
    values = HARD[kind](np.random.default_rng(seed), (m + n, d))
    queries, rows = values[:m] * scales[0], values[m:] * scales[1]
    radii = directly(fp.nearest, queries, rows, k, **options).distances[:, -1]
    with tuning.override(panel_bytes=panel_bytes, task_seconds=task_seconds):
        for search, argument in (fp.nearest, k), (fp.furthest, k), (fp.within, radii):
            check(search, queries, rows, argument, **options)
        by_shortcut = fp.nearest(queries, rows, k, **options)
    assert_same(by_shortcut, directly(fp.nearest, queries, rows, k, **options))


@pytest.mark.parametrize("scale", [1, 1e-21, 1e-24])
@pytest.mark.parametrize("width", [1, 6, 300])
def test_products_that_differ_by_less_than_float32_can_show(rng, width, scale):
    rows = scale * (rng.normal(size=width) + 1e-7 * rng.normal(size=(900, width)))
    for queries in rng.normal(size=(20, width)), rows[:20]:
        with tuning.override(panel_bytes=2000):  # Later runs are gated by the cutoff.
            check(fp.nearest, queries, rows, 3, metric="inner_product")


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_every_width_and_type(rng, dtype):
    for width in range(1, 50):
        rows = (200 * rng.random((90, width))).astype(dtype)
        check(fp.nearest, rows[: 1 + width % 5], rows[width % 4 :], 3, metric="inner_product")


def test_classes_and_a_row_left_out(rng):
    index = fp.PrototypeIndex(rng.normal(size=(400, 9)), np.arange(400) % 7, metric="inner_product")
    with tuning.override(panel_bytes=300, task_seconds=1e-9):
        check(index.nearest, None, 2)
        check(index.nearest, None, 2, per_class=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("share", [0.02, 0.6])
def test_filters(rng, dtype, share):
    index = fp.PrototypeIndex(rng.normal(size=(900, 21)).astype(dtype), metric="inner_product")
    with tuning.override(gathers=False, panel_bytes=3000):
        check(index.nearest, rng.normal(size=(20, 21)), 3, where=rng.random(900) < share)


@pytest.mark.parametrize("n_queries", [1, 100])
def test_the_screen_leaves_few_pairs_to_verify(rng, n_queries):
    queries, rows = np.split(rng.normal(size=(1000 + n_queries, 13)), [n_queries])
    assert verified_per_query(queries, rows, 10, metric=InnerProduct(13)) < 15


def test_a_few_queries_are_not_worth_embedding_the_rows(rng):
    rows = rng.random((30_000, 128), np.float32)
    with tuning.override(fused_seconds=0), fp.record_plans() as plans:
        fp.nearest(rows[:30], rows, 10, metric="inner_product")
    assert {plan.engine for plan in plans} == {"stream"}


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_value_is_found_without_a_pass_of_its_own(rng, bad):
    rows = rng.normal(size=(50, 19))
    for row, column in (0, 0), (23, 17), (49, 18):
        spoilt = rows.copy()
        spoilt[row, column] = bad
        for sides in (rows, spoilt), (spoilt, rows):
            with (
                fp.use_engine("stream"),
                pytest.raises(ValueError, match=f"{row}, column {column}"),
            ):
                fp.nearest(*sides, metric="inner_product")
