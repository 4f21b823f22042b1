"""Arguments reach a kernel whole, and code for one set of types never gets another."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

from fastproto._jit.parallel import Kernel


class Scaling(NamedTuple):
    factor: float
    negate: bool
    offset: int | None


@Kernel
def _total(task, worker, cells, scaling, out):
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            out[0] += (row + 1) * cells[row, column] * scaling.factor
    if scaling.negate:
        out[0] = -out[0]
    return out[0] < 0


def total(cells, factor=1.0, negate=False):
    is_negative = _total(1, 1, cells, Scaling(factor, negate, None), out := np.zeros(1))
    assert is_negative == (out[0] < 0)
    return out[0]


def test_each_type_gets_its_own_code_in_any_order():
    cells = np.arange(6).reshape(2, 3)
    for dtype in "f8", "f4", "i8", "u1", "f8", "u1":
        assert total(cells.astype(dtype), 0.5) == 13.5
        assert total(cells.astype(dtype), 2, True) == -54


def test_equivalent_arguments_share_code(tmp_path):
    cells = np.ones((2, 2))
    total(cells)
    before = len(_total.routines)
    np.save(tmp_path / "cells.npy", cells)
    for same in pickle.loads(pickle.dumps(cells)), np.load(tmp_path / "cells.npy", mmap_mode="r"):
        assert total(same, np.float32(2), np.True_) == -12
    assert len(_total.routines) == before


@pytest.mark.parametrize(
    "cells",
    [
        np.ones((4, 4))[:, ::2],
        np.ones((2, 3), order="F"),
        np.ones((2, 2), np.dtype("f8").newbyteorder()),
        [[1.0]],
    ],
)
def test_what_a_kernel_would_misread_is_refused(cells):
    total(np.ones((2, 2)))  # So that there is code which must turn it down.
    with pytest.raises(TypeError, match="A kernel"):
        total(cells)


def test_an_integer_that_is_too_large_is_refused():
    with pytest.raises(OverflowError):
        total(np.ones((2, 2)), 2**70)
