"""What a user is told while the compiler runs."""

import io
import time

import numpy as np
import pytest

import fastproto as fp
from fastproto._jit import notice
from fastproto._jit.parallel import Kernel


class Screen(io.StringIO):
    is_terminal = True

    def isatty(self):
        return self.is_terminal


@pytest.fixture
def screen(monkeypatch):
    """Call it within the test, since pytest replaces the stream after fixtures have run."""

    def attach(delay):
        monkeypatch.setattr(notice, "BAR_DELAY_SECONDS", delay)
        monkeypatch.setattr(notice, "_seconds_so_far", 0.0)
        monkeypatch.setattr(notice, "_said", set())
        monkeypatch.setattr("sys.stderr", stream := Screen())
        return stream

    return attach


def compile_a_new_kernel():
    def fill(task, worker, out):
        out[0] = 1

    Kernel(fill)(1, 1, np.zeros(1))


@pytest.mark.parametrize(
    ("delay", "is_terminal", "expected"), [(0, True, 1), (0, False, 0), (1000, True, 0)]
)
def test_it_is_said_once_after_a_wait_and_only_to_a_watcher(screen, delay, is_terminal, expected):
    (stream := screen(delay)).is_terminal = is_terminal
    compile_a_new_kernel()
    compile_a_new_kernel()
    assert stream.getvalue().count("is compiling its kernels") == expected
    assert stream.getvalue().count("happens once") == expected


def test_short_waits_add_up(screen):
    stream = screen(0.2)
    for _ in range(20):
        with notice.while_compiling():
            time.sleep(0.05)
    assert "is compiling" in stream.getvalue()


def test_a_users_function_is_named_as_the_cause(screen):
    stream = screen(0)
    fp.pairwise_distances([[1.0]], metric=lambda x, z: abs(x[0] - z[0]) + 77)
    assert "compiling your metric" in stream.getvalue()
