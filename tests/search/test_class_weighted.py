"""Each query's nearest prototype in its own class and in another, under each class's weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, directly, only_engine

from fastproto import reference
from fastproto._estimators.prototypes.search import ClassWeightedRows
from fastproto._jit import tuning
from fastproto._jit.run import Run


def streamed(search, *arguments, **options):
    with only_engine("stream") as plans:
        found = search.find(*arguments, Run(), **options)
    assert [plan.engine for plan in plans] == ["stream"]
    return found


def test_against_the_oracle(rng):
    rows, owners, sigma = rng.normal(size=(20, 3)), np.arange(20) % 3, rng.uniform(0.5, 2, (3, 3))
    queries, classes = rng.normal(size=(9, 3)), np.arange(9) % 3
    distances, _ = streamed(ClassWeightedRows(rows, owners, 3), queries, classes, sigma)
    for x, label, found in zip(queries, classes, distances.T, strict=True):
        expected = reference.cdw_distances(rows, owners, sigma, x)
        np.testing.assert_allclose(found, [expected.pop(label), min(expected.values())], 1e-13)


@pytest.mark.parametrize("integers", [False, True])
@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([2, 9, 70, 900]),
    width=st.sampled_from([1, 3, 17]),
    kind=st.sampled_from(["plain", "ties", "far", "units"]),
    leaves_out=st.booleans(),
)
def test_the_stream_has_the_bits_of_direct(integers, seed, count, width, kind, leaves_out):
    random = np.random.default_rng(seed)
    rows, owners = random.normal(size=(count, width)), random.choice([0, 1, 3], count)
    sigma = 10 ** random.uniform(-6, 6, (4, width)) if kind == "units" else np.ones((4, width))
    rows = np.rint(rows).astype("f4") if kind == "ties" else rows + 1e9 * (kind == "far")
    chosen = random.integers(0, count, 100)
    options = {"excluded": chosen} if leaves_out else {}
    search, arguments = (
        ClassWeightedRows(rows, owners, 4),
        (rows[chosen] + 1 - leaves_out, owners[chosen], sigma),
    )
    with tuning.override(streams_integers=integers, panel_bytes=4000, task_seconds=1e-9):
        found = streamed(search, *arguments, **options)
    assert_same(found, directly(search.find, *arguments, Run(), **options))


def test_own_class_only(rng):
    search = ClassWeightedRows(rng.normal(size=(30, 4)), np.arange(30) // 6, 5)
    arguments = rng.normal(size=(2000, 4)), np.sort(rng.integers(0, 5, 2000)), np.ones((5, 4))
    own, both = streamed(search, *arguments, own_only=True), streamed(search, *arguments)
    assert_same(*([each.distances[0], each.indices[0]] for each in (own, both)))
    assert np.isinf(own.distances[1]).all()
