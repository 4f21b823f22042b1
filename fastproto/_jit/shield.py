"""Keeping Ctrl-C and forks out of Numba's compiler.

An interrupt in the middle of compiling leaves Numba's tables half filled, and later calls fail. A
fork in the middle leaves the child with locks that nobody will release.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from fastproto._jit import compat

Result = TypeVar("Result")
_POLL_SECONDS = 0.1


def shielded(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function under the compiler's lock, where no signal handler can interrupt it.

    Python runs handlers on the main thread only, so the call goes to another. Ctrl-C then ends the
    wait at once, and the work finishes in the background.
    """
    main = threading.main_thread()
    # The main thread counts as ended while exit handlers run, and no new thread may start then.
    is_exposed = threading.current_thread() is main and main.is_alive()
    if not is_exposed or compat.is_inside_compiler():
        with compat.COMPILER_LOCK:
            return function(*arguments)

    # A bare lock signals the end. An interrupt can leave a `Future` or an `Event` locked.
    running = threading.Lock()
    results = []
    errors = []

    def call() -> None:
        try:
            with compat.COMPILER_LOCK:
                results.append(function(*arguments))
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    running.acquire()
    helper = threading.Thread(target=call, name="fastproto compiler")
    helper.start()
    while not running.acquire(timeout=_POLL_SECONDS):
        compat.release_stray_llvm_lock()
    helper.join()
    if errors:
        raise errors[0]
    return results[0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compat.lock_compiler,
        after_in_parent=compat.unlock_compiler,
        after_in_child=compat.unlock_compiler,
    )
