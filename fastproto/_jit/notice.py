"""Telling a user who is watching that the wait is for the compiler, and happens only once."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from fastproto._jit import precompiled
from fastproto._jit.run import BAR_DELAY_SECONDS, someone_is_watching

_MESSAGE = (
    "fastproto is compiling its kernels for this kind of call. This happens once, and the result "
    "is kept for later runs."
)
_OWN_FUNCTION_MESSAGE = (
    "fastproto is compiling your metric with Numba. This happens once in each process."
)
_busy = threading.Lock()  # Held by the outermost `while_compiling`.
_seconds_so_far = 0.0
_said: set[str] = set()


def _say(message: str) -> None:
    _said.add(message)
    if sys.stderr is not None:
        print(f"{message} {precompiled.failure()}".strip(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def while_compiling(is_users_function: bool = False) -> Iterator[None]:
    """Speak up once this process has spent two seconds in such blocks, however short each was."""
    global _seconds_so_far
    message = _OWN_FUNCTION_MESSAGE if is_users_function else _MESSAGE
    if message in _said or not someone_is_watching() or not _busy.acquire(blocking=False):
        yield
        return
    started = time.monotonic()
    timer = threading.Timer(max(0.0, BAR_DELAY_SECONDS - _seconds_so_far), _say, [message])
    try:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            timer.start()
        yield
    finally:
        timer.cancel()
        _seconds_so_far += time.monotonic() - started
        _busy.release()
