"""Blocks that are far from a query are not searched for it."""

import dask
import dask.array as da
import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, blobs, metric_options

import fastproto as fp
from fastproto import distributed as fpd
from fastproto._data.table import Table
from fastproto._jit import Run, tuning
from fastproto.distributed._planes import needs_block


@pytest.fixture(autouse=True)
def _in_this_thread():
    with tuning.override(least_skipped_rows=1), dask.config.set(scheduler="sync"):
        yield


def share_searched(call, n_pairs):
    with fp.record_plans() as plans:
        found = call()
    return found, sum(plan.prototypes * plan.queries for plan in plans) / n_pairs


@pytest.fixture
def arranged(rng):
    """Five classes, each in a block of its own."""
    X, y = blobs(rng, 1000, 8, classes=5, apart=6)
    order = np.argsort(y)
    return X[order], y[order], da.from_array(X[order], (200, -1)).persist()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "W matrix", "W vector"])
def test_arranged_blocks_are_skipped(rng, arranged, metric):
    X, _, lazy = arranged
    options = metric_options(metric, 8)
    for queries in None, rng.permutation(X) + 0.1:
        found, share = share_searched(
            lambda asked=queries: dask.compute(*fpd.nearest(asked, lazy, 3, **options)), 1000**2
        )
        assert_same(found, fp.nearest(queries, X, 3, **options))
        assert share < 0.5


def test_a_radius_and_leave_one_out_skip_blocks_too(arranged):
    X, y, lazy = arranged
    (found,), share = share_searched(lambda: dask.compute(fpd.within(None, lazy, 3)), 1000**2)
    assert_same(found, fp.within(None, X, 3))
    assert share < 0.3
    assert not fpd.count_within(X + 1e3, lazy, 3).compute().any()
    model, labels = fp.KNeighborsClassifier(), np.arange(1000) % 3
    for groups in None, np.arange(1000) % 7, y:
        found, share = share_searched(
            lambda groups=groups: fpd.leave_one_out(model, lazy, labels, groups), 1000**2
        )
        np.testing.assert_array_equal(
            found.margins, fp.leave_one_out(model, X, labels, groups).margins
        )
        assert share < 0.3 or groups is y


def test_mixed_blocks_are_each_searched_once(rng):
    X = rng.normal(size=(1000, 8))
    lazy = da.from_array(X, (200, -1)).persist()
    with fp.record_plans() as plans:
        found = dask.compute(*fpd.nearest(X[:300], lazy, 3))
    assert_same(found, fp.nearest(X[:300], X, 3))
    assert [plan.queries for plan in plans] == [300] * 5


def test_blocks_that_are_made_on_demand_are_searched_as_they_come(arranged):
    X, _, lazy = arranged
    events = []

    def read(block):
        events.append(len(plans))
        return block

    on_demand = lazy.map_blocks(read, meta=lazy._meta)
    with fp.record_plans() as plans:
        dask.compute(*fpd.nearest(X, on_demand, 3))
    assert events == [0, 1, 2, 3, 4]


def test_a_bad_value_in_a_skipped_block_is_reported(arranged):
    X = arranged[0].copy()
    X[999, 2] = np.nan
    with pytest.raises(ValueError, match="row 999, column 2"):
        fpd.count_within(X[:100], da.from_array(X, (200, -1)), 1).compute()


@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(list(HARD)),
    width=st.sampled_from([1, 2, 20]),
    shift=st.sampled_from([0.5, 3, 1e6]),
    scale=st.sampled_from([1e-160, 1e-30, 1, 1e100]),
    metric=st.sampled_from(["euclidean", "sqeuclidean", "cosine", "W vector"]),
)
def test_a_block_with_a_row_at_the_cutoff_is_never_skipped(seed, kind, width, shift, scale, metric):
    rows = HARD[kind](np.random.default_rng(seed), (340, width))
    queries, rows = (rows[:40] + shift * rows.std()) * scale, rows[40:] * scale
    index = fp.PrototypeIndex(rows, **metric_options(metric, width))
    cutoffs = index.nearest(queries).distances[:, 0]
    fitted = index._snapshot.schema.metric
    tables = Table(queries, "queries"), Table(rows, "prototypes")
    assert needs_block(tables[0], np.zeros(40, int), cutoffs, tables[1], fitted, Run(1)).all()
