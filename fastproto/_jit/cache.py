"""The disk cache, for code that was compiled on first use.

Numba's own cache watches only the file that defines a function, so it would serve old code after
an edit to anything that the function calls. Here a file's name is a hash of all that decides the
machine code: the kernel, whatever it refers to, its argument types and the target. A file that is
there and whole is therefore right. If a folder cannot be written, the next one is tried.
"""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import numba

from fastproto._jit import code_files, compat, machine_code, target
from fastproto._jit.fingerprint import Unidentifiable, fingerprint
from fastproto._jit.lazy import cached_property

_LONGEST_WAIT_SECONDS = 120  # for another process, which may have been suspended


def folders() -> list[Path]:
    """Where kernels are kept. Every folder is read, and the first writable one is written."""
    if chosen := compat.chosen_cache_folder():
        return [Path(chosen, "fastproto")]
    beside_package = Path(__file__).parent / "__pycache__" / "kernels"
    return [beside_package, Path(compat.user_cache_folder("fastproto"))]


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    """An empty database is the standard library's one portable lock that ends with its process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path, timeout=_LONGEST_WAIT_SECONDS)) as database:
        database.execute("BEGIN EXCLUSIVE")
        yield


class Entry:
    """The place in the cache for the code of one `Routine`."""

    def __init__(self, symbol: str, sources: Sequence[Any]) -> None:
        self._symbol = symbol
        self._sources = sources

    @cached_property
    def _paths(self) -> list[Path]:
        """Empty for code that is not cached, because some of it is from outside the package."""
        compiler = compat.jit_callee, machine_code.compile_module, repr(compat.code_settings())
        versions = numba.__version__, llvmlite.__version__
        try:
            key = fingerprint(self._sources, compiler, versions, target.DESCRIPTION)
        except Unidentifiable:
            return []
        return [folder / f"{self._symbol}-{key[:24]}.kernel" for folder in folders()]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path in self._paths:
                with contextlib.suppress(OSError, sqlite3.Error):
                    stack.enter_context(_file_lock(path.parent / "locks" / f"lock-{path.stem}.db"))
                    break
            yield

    def read(self) -> bytes | None:
        return next(filter(None, map(code_files.read, self._paths)), None)

    def write(self, code: bytes) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                code_files.write(path, code)
                return
