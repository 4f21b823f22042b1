"""Threads, forks, interrupts, limits and the host's settings."""

import ctypes.util
import io
import sys

import numba
import numpy as np
import pytest
from sklearn.base import clone
from support import blobs, classifiers, run_code

import fastproto as fp
from fastproto._dense.gradient import Pairs, add_pulls
from fastproto._jit import memory, run

every_layer = pytest.mark.parametrize("layer", ["workqueue", "omp"])
MODEL = """
        import numpy as np, fastproto as fp
        X = np.random.default_rng(0).normal(size=(6000, 12))
        model, y = fp.KNeighborsClassifier(n_jobs=2), np.arange(6000) % 3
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


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP minds a fork")
def test_a_child_that_alone_imports_fastproto_after_its_parent_used_openmp():
    pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    code = """
        import os, numba, numpy as np
        X = np.random.default_rng(0).normal(size=(6000, 12))
        numba.njit(parallel=True)(lambda X: (X * X).sum())(X)
        if (child := os.fork()) == 0:
            import fastproto as fp
            os._exit(int(fp.nearest(X, X, n_jobs=2).indices[77, 0] != 77))
        print(os.waitpid(child, 0)[1])
    """
    assert run_code(code, NUMBA_THREADING_LAYER="omp", NUMBA_NUM_THREADS=2).strip() == "0"


# Holds up the first compilation, once it is well under way, until something has happened.
MID_COMPILE = """
        import os, signal, threading, time
        from numba.core import event
        import fastproto as fp
        signal.signal(signal.SIGINT, signal.default_int_handler)
        under_way, released = threading.Event(), threading.Event()
        class Pause(event.Listener):
            calls = 0
            def on_start(self, _):
                self.calls += 1
                if self.calls == 2:
                    under_way.set()
                    released.wait(3)
            def on_end(self, _):
                pass
        event.register("numba:compile", Pause())
        def mean():
            return fp.sample_mean([[1.0], [2.0]], n_jobs=1).item()
"""


def test_ctrl_c_while_compiling_is_prompt_and_harmless(tmp_path):
    code = """
        def interrupt():
            under_way.wait()
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            mean()
        except KeyboardInterrupt:
            print("still compiling" * any("compiler" in t.name for t in threading.enumerate()))
        released.set()
        print(mean())
    """
    output = run_code(MID_COMPILE + code, NUMBA_CACHE_DIR=tmp_path)
    assert output.splitlines() == ["still compiling", "1.5"]


@pytest.mark.parametrize("lock", ["COMPILER_LOCK", "_LLVM_LOCK"])
def test_a_lock_that_an_interrupt_left_held_stops_nothing(lock):
    code = f"""
        import signal
        import fastproto as fp
        from fastproto._jit import compat
        signal.alarm(100)
        compat.{lock}.acquire()
        print(fp.sample_mean([[1.0], [2.0]], n_jobs=1).item())
    """
    assert run_code(code).strip() == "1.5"


@pytest.mark.slow
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
        threading.Thread(target=mean).start()
        under_way.wait()
        if (child := os.fork()) == 0:
            signal.alarm(100)
            os._exit(int(mean() != 1.5 or fp.pairwise_distances([[0.0]], n_jobs=1).item() != 0))
        print(os.waitpid(child, 0)[1])
    """
    assert run_code(MID_COMPILE + code, NUMBA_CACHE_DIR=tmp_path).strip() == "0"


def test_a_first_call_from_an_exit_handler():
    code = """
        import atexit
        import fastproto as fp
        atexit.register(lambda: print(fp.sample_mean([[1.0], [2.0]], n_jobs=1).item()))
    """
    assert run_code(code).strip() == "1.5"


def test_one_job_starts_no_threads_and_none_fixes_the_start_method():
    code = """
        import multiprocessing, numba, numpy as np, fastproto as fp
        X = np.random.default_rng(0).normal(size=(6000, 12))
        fp.KNeighborsClassifier(n_jobs=1).fit(X, X[:, 0] > 0).predict(X)
        try:
            numba.threading_layer()
        except ValueError:
            print("none")
        fp.nearest(X, X, n_jobs=2)
        multiprocessing.set_start_method("spawn")
        print(bool(numba.threading_layer()))
    """
    assert run_code(code, NUMBA_NUM_THREADS=2).split() == ["none", "True"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"OMP_NUM_THREADS": 1}, "1 1 4"),
        ({"LOKY_MAX_CPU_COUNT": 1}, "1 1 4"),
        ({"OMP_NUM_THREADS": "3,2"}, "3 2 4"),
    ],
)
def test_the_default_threads_respect_limits(setting, expected):
    """joblib treats LOKY_MAX_CPU_COUNT as it does a container's quota."""
    code = """
        import os, joblib
        if "LOKY_MAX_CPU_COUNT" not in os.environ:
            joblib.cpu_count = lambda: 8
        from fastproto._jit.run import Run
        print(*(Run(n_jobs).workers for n_jobs in (None, -2, 9)))
    """
    assert run_code(code, NUMBA_NUM_THREADS=4, **setting).strip() == expected


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/a/b", {"a/memory.max": "200000000", "a/b/memory.max": "max"}),
        ("4:memory:/hidden\n1:cpu:/", {"memory/memory.limit_in_bytes": "200000000"}),
    ],
)
def test_a_containers_memory_limit_is_seen(monkeypatch, tmp_path, listing, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory._container_limits, "__defaults__", (tmp_path,))
    with pytest.raises(MemoryError, match=r"may use 0\.2 GB"):
        fp.pairwise_distances(np.zeros((6000, 1)))


def test_disabling_the_jit_is_named():
    code = """
        import fastproto as fp
        try:
            fp.KNeighborsClassifier(1).fit([[0.0]], [0]).predict([[1.0]])
        except RuntimeError as error:
            print(error)
    """
    assert "NUMBA_DISABLE_JIT" in run_code(code, NUMBA_DISABLE_JIT=1)


@pytest.mark.parametrize("progress", [None, True])
@pytest.mark.parametrize("stream", [None, type("Log", (), {"write": lambda self, text: None})()])
def test_a_bare_stderr(monkeypatch, small_blocks, stream, progress):
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(run, "BAR_DELAY_SECONDS", 0)
    assert fp.nearest(None, np.arange(900.0).reshape(-1, 3), progress=progress).indices[0] == 1


@pytest.mark.filterwarnings("ignore:.*singular")
@pytest.mark.parametrize("model", classifiers(), ids=repr)
def test_numpy_set_to_raise(rng, model):
    X, y = blobs(rng, 90, apart=40)
    X[:5] *= 1e-200

    def everything():
        fitted, left_out = clone(model).fit(X, y), fp.leave_one_out(model, X, y)
        scores = getattr(fitted, "predict_proba", None) or fitted.decision_function
        return scores(X), left_out.predictions, fp.gaussian_density(X, [0, 0, 0], np.eye(3))

    expected = everything()
    with np.errstate(all="raise"):
        np.testing.assert_equal(everything(), expected)
        assert np.geterr()["under"] == "raise"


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
    screen = type("Encoding", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(run, "BAR_DELAY_SECONDS", delay)
    fp.nearest(None, np.arange(900.0).reshape(-1, 3), progress=progress)
    assert ("100%" in screen.getvalue()) == shown == bool(screen.getvalue())


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs the system's GNU OpenMP")
@pytest.mark.parametrize("imported", ["import fastproto", "pass"])
def test_a_fork_after_another_library_has_used_openmp(imported):
    code = f"""
        import ctypes, os, signal
        {imported}
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda data: None)
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(work, None, 2, 0)
        if (child := os.fork()) == 0:
            signal.alarm(200)
            import numpy as np, fastproto as fp
            os._exit(int(fp.sample_mean(np.ones((500_000, 8)), n_jobs=2).sum() != 8))
        print(os.waitpid(child, 0)[1])
    """
    assert run_code(code, NUMBA_NUM_THREADS=2).strip() == "0"


def test_an_empty_setting_is_as_if_unset():
    code = "from fastproto._jit.target import TARGET; print(TARGET)"
    assert run_code(code, FASTPROTO_VECTOR_BITS="") == run_code(code, FASTPROTO_VECTOR_BITS=0)


def test_kernels_take_int32_indices_as_numpy_1_makes_them_on_windows(rng):
    rows, centres = rng.normal(size=(2, 5, 3))
    found = []
    for dtype in (np.int32, np.int64):
        indices, pulls = np.arange(5, dtype=dtype), np.zeros((5, 3))
        add_pulls(rows, centres, Pairs(indices, indices, 0 * indices), np.ones(5), pulls, 1)
        found.append(pulls)
    np.testing.assert_array_equal(found, [rows - centres] * 2)
