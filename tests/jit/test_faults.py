"""A bug in compiled code must raise, rather than give a wrong answer."""

import numpy as np
import pytest
from support import run_code

from fastproto._jit.ir import emitted
from fastproto._jit.parallel import Kernel


@emitted()
def _store_if_known(e, selector, out):
    for choice in e.cases(selector, (1, 2)):
        out.store(0, e.constant(10 * choice))


@Kernel
def _choose(task, worker, selector, out):
    _store_if_known(selector, out)


def test_an_unknown_selector_raises():
    out = np.zeros(1, np.int64)
    with pytest.raises(RuntimeError, match="_choose failed"):
        _choose(1, 1, 3, out)
    _choose(1, 1, 2, out)
    assert out[0] == 20


def test_bounds_checks_cover_plain_and_vector_code():
    code = """
        import numpy as np
        from fastproto._jit.ir import emitted
        from fastproto._jit.parallel import Kernel

        @emitted()
        def copy_four(e, cells, start):
            cells.store(0, cells.load(start, 4))

        @Kernel
        def touch(task, worker, cells, start, index):
            copy_four(cells, start)
            cells[index] = 0

        for start, index in (4, 7), (5, 7), (-1, 7), (4, 8):
            try:
                touch(1, 1, np.zeros(8), start, index)
                print("fine")
            except RuntimeError:
                print("caught")
    """
    assert run_code(code, NUMBA_BOUNDSCHECK=1).split() == ["fine", "caught", "caught", "caught"]
