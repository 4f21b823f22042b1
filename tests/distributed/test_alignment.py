"""Rows, labels, weights and groups that come from one Dask frame stay aligned."""

import contextlib

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import fastproto as fp
from fastproto import distributed as fpd

FEATURES = ["a", "b"]


def table():
    """The classes lie at 0 and 10. A row of no weight is far off, and copies share a group."""
    random = np.random.default_rng(0)
    label, weight = np.repeat(random.integers(0, 2, (2, 200)), 2, axis=1)
    a = 10.0 * label + np.repeat(random.normal(size=200), 2)
    columns = {"a": a, "b": 1e3 * (1 - weight), "label": label, "weight": weight}
    frame = pd.DataFrame(columns | {"group": np.arange(400) // 2, "key": np.arange(400) % 37})
    return frame.sample(frac=1, random_state=0, ignore_index=True)


STEPS = {
    "merge": lambda df: df.merge(dd.from_pandas(pd.DataFrame({"key": range(37)}), 4), on="key"),
    "sort_values": lambda df: df.sort_values("key"),
    "shuffle": lambda df: df.shuffle("key"),
    "set_index": lambda df: df.set_index("key"),
    "a random function": lambda df: df.map_partitions(lambda part: part.sample(frac=1)),
}


@pytest.fixture(scope="module", params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def scheduler(request):
    with contextlib.ExitStack() as stack:
        if request.param == "cluster":
            options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
            cluster = LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **options)
            stack.enter_context(Client(stack.enter_context(cluster)))
        else:
            stack.enter_context(dask.config.set(num_workers=4))
        yield


@pytest.mark.parametrize("step", STEPS)
def test_columns_of_one_frame(scheduler, step):
    local, df = table(), STEPS[step](dd.from_pandas(table(), 4))
    found, expected = (
        fit(fp.MEDClassifier(), each[FEATURES], each.label, each.weight).means_
        for fit, each in ((fpd.fit, df), (fp.MEDClassifier.fit, local))
    )
    np.testing.assert_allclose(found, expected)
    knn = fp.KNeighborsClassifier(1)
    assert fpd.classify(knn, df[["a"]], df.label, [[0], [10]]).compute().tolist() == [0, 1]
    counts = fpd.count_within(df[["a"]], [[0], [10]], 1e9 * df.label * (df.a > 5)).compute()
    assert counts.sum() == 2 * local.label.sum()
    for model in (fp.MEDClassifier("nearest"), fp.GaussianClassifier()):
        found, expected = (
            call(model, each[["a"]], each.label, each.group, each.weight)
            for call, each in ((fpd.leave_one_out, df), (fp.leave_one_out, local))
        )
        np.testing.assert_allclose(np.sort(found.margins), np.sort(expected.margins), atol=1e-9)
    assert fpd.leave_one_out(fp.KNeighborsRegressor(1), df[["a"]], df[["a", "label"]]).error == 0


@pytest.mark.parametrize("step", ["merge", "shuffle"])
def test_what_cannot_be_aligned_is_refused(scheduler, step):
    df = STEPS[step](dd.from_pandas(table(), 4))

    def ways(df):
        X, y = (each.to_dask_array(lengths=True) for each in (df[FEATURES], df.label))
        return [(X, y), (df[FEATURES], df.label.compute()), (df[FEATURES].compute(), df.label)]

    for X, y in ways(df):
        with pytest.raises(ValueError, match="X and y may not line up.*persist"):
            fpd.fit(fp.MEDClassifier(), X, y)
    for X, y in ways(df.persist()):
        means = fpd.fit(fp.MEDClassifier(), X, y).means_
        np.testing.assert_allclose(means[:, 0], [0, 10], atol=0.3)


def test_columns_of_one_array_that_differs_each_time():
    rows = da.from_array(table()[["a", "label"]].values, (100, 2))
    rows = rows.map_blocks(lambda block: np.random.default_rng().permutation(block), dtype=float)
    means = fpd.fit(fp.MEDClassifier(), rows[:, :1], rows[:, 1]).means_
    np.testing.assert_allclose(means[:, 0], [0, 10], atol=0.3)
    assert fpd.leave_one_out(fp.MEDClassifier(), rows[:, :1], rows[:, 1]).error == 0


def test_only_the_wanted_columns_are_read():
    read = []

    def part(at, columns=None):
        read.append(columns)
        return table()[columns or slice(None)]

    df = dd.from_map(part, range(2), meta=table()[:0])
    with dask.config.set(scheduler="sync"):
        fpd.fit(fp.MEDClassifier(), df[FEATURES], df.label)
    assert {name for columns in read for name in columns} == {"a", "b", "label"}
