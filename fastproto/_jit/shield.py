"""Keeping Ctrl-C and forks out of Numba's compiler.

An interrupt in the middle of compiling leaves Numba's tables half filled, and later calls fail. A
fork in the middle leaves the child with locks that nobody will release.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from fastproto._jit import compat

Result = TypeVar("Result")


def shielded(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function under the compiler's lock, where no signal handler can interrupt it.

    Python runs handlers on the main thread only, so the call goes to another. Ctrl-C then ends the
    wait at once, and the work finishes in the background.
    """
    outcome: Future[Result] = Future()

    def call() -> None:
        try:
            with compat.COMPILER_LOCK:
                outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    # The main thread counts as ended while exit handlers run, and no new thread may start then.
    if threading.current_thread() is threading.main_thread() and threading.main_thread().is_alive():
        helper = threading.Thread(target=call, name="fastproto compiler")
        helper.start()
        outcome.exception()  # Unlike `join`, this wait is safe to interrupt.
        helper.join()
    else:
        call()
    return outcome.result()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compat.lock_compiler,
        after_in_parent=compat.unlock_compiler,
        after_in_child=compat.unlock_compiler,
    )
