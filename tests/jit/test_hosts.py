"""Threads, forks, interrupts and progress bars."""

import io

import numba
import numpy as np
import pytest
from support import run_code

import fastproto as fp
from fastproto._jit import run

every_layer = pytest.mark.parametrize("layer", ["workqueue", "omp"])
MODEL = """
        import numpy as np, fastproto as fp
        X = np.random.default_rng(0).normal(size=(6000, 12))
        model, y = fp.KNeighborsClassifier(), np.arange(6000) % 3
        expected = fp.nearest(X[:500], X, 5).indices
        model.fit(X, y)
        def is_right(_=None):
            return np.array_equal(model.kneighbors(X[:500])[1], expected)
"""


def run_with_model(layer, code):
    if layer == "omp":
        pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    return run_code(MODEL + code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2)


@every_layer
def test_python_threads_share_a_model(layer):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import numba
        print(sum(ThreadPoolExecutor(4).map(is_right, range(200))), numba.threading_layer())
    """
    assert run_with_model(layer, code).split() == ["200", layer]


@every_layer
def test_a_forked_child_can_search(layer):
    code = """
        import os
        assert is_right()
        if (child := os.fork()) == 0:
            os._exit(0 if is_right() and is_right() else 1)
        print(os.waitpid(child, 0)[1], is_right())
    """
    assert run_with_model(layer, code).split() == ["0", "True"]


def test_ctrl_c_stops_a_search_that_would_take_hours():
    code = """
        import os, signal, threading
        endless = np.broadcast_to(np.int8(1), (10**8, 12))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model.predict(endless)
        except KeyboardInterrupt:
            print("stopped", is_right())
    """
    assert run_with_model("workqueue", code).split() == ["stopped", "True"]


def test_n_jobs_changes_no_setting(rng):
    before = numba.get_num_threads()
    for n_jobs in (1, -1, -2, 1000):
        fp.nearest(None, rng.normal(size=(2000, 4)), n_jobs=n_jobs)
        assert numba.get_num_threads() == before


@pytest.mark.parametrize(
    ("progress", "terminal", "delay", "shown"),
    [
        (True, False, 2, True),
        (False, True, 0, False),
        (None, True, 0, True),
        (None, True, 999, False),
        (None, False, 0, False),
    ],
)
def test_when_a_bar_shows(monkeypatch, small_blocks, progress, terminal, delay, shown):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(run, "BAR_DELAY_SECONDS", delay)
    fp.nearest(None, np.arange(900.0).reshape(-1, 3), progress=progress)
    assert ("100%" in screen.getvalue()) == shown == bool(screen.getvalue())
