"""BLAS for small side jobs."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)
_limiting = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After a call, BLAS's threads spin for tens of milliseconds on the cores that kernels need.

    The limit is the process's, so only one caller at a time sets and restores it.
    """
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_controller().limit(limits=1, user_api="blas"))
        yield
