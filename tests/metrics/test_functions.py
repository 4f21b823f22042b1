"""Compiling the user's own function: once, but never with stale values."""

import types

import numba
import numpy as np
import pytest
import sklearn.neighbors
from numba.core import event

import fastproto as fp

SCALE, TABLE, settings = 1.0, np.ones(1), types.ModuleType("settings")
settings.scale = 1.0


def scaled(x, z):
    return SCALE * TABLE[0] * settings.scale * abs(x[0] - z[0])


def distance(function):
    return fp.nearest([[0]], [[1]], metric=function).distances.item()


def test_a_plain_function_is_compiled_once():
    def closure(factor):
        return lambda x, z: factor * abs(x[0] - z[0])

    assert [distance(scaled), distance(closure(2)), distance(closure(3))] == [1, 2, 3]
    with event.install_recorder("numba:compile") as compiled:
        assert [distance(scaled), distance(closure(2)), distance(closure(3))] == [1, 2, 3]
    assert not compiled.buffer


def test_a_change_to_what_it_reads_is_noticed(monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", np.ones(1))
    assert distance(scaled) == 1
    TABLE[0] = 2
    assert distance(scaled) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert distance(scaled) == 6
    monkeypatch.setattr(settings, "scale", 5.0)
    assert distance(scaled) == 30


def test_a_function_with_its_own_signature(rng):
    metric = numba.njit("f4(f4[::1], f4[::1])")(lambda x, z: np.abs(x - z).sum())
    X = rng.random((40, 3), np.float32)
    ours, theirs = (
        module.NearestNeighbors(metric=metric, algorithm="brute").fit(X).kneighbors(X[:9])
        for module in (fp, sklearn.neighbors)
    )
    np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(ValueError, match="declared for float32 rows"):
        fp.nearest(None, rng.random((4, 3)), metric=metric)
