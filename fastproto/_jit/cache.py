"""The disk cache of compiled kernels.

Numba's own cache watches only the file that defines a function, so it would serve old code after
an edit to anything that the function calls. Here a file's name is a hash of all that decides the
machine code: the kernel, whatever it refers to, its argument types and the processor. A file that
is there and whole is therefore right.

The cache only saves time. A file that is missing or damaged means compiling again, and a folder
that cannot be written means trying the next one.
"""

import contextlib
import hashlib
import sqlite3
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy
from numba import types

from fastproto._jit import compat
from fastproto._jit.fingerprint import Unidentifiable, fingerprint
from fastproto._jit.target import DESCRIPTION

_DIGEST_BYTES = hashlib.sha256().digest_size
_LONGEST_WAIT_SECONDS = 120  # for another process, which may have been suspended


def _record_classes(kinds: Sequence[Any]) -> Iterator[type]:
    for kind in kinds:
        if isinstance(kind, compat.RecordType):
            yield kind.instance_class
        if isinstance(kind, types.BaseTuple):
            yield from _record_classes(kind)


def folders() -> list[Path]:
    """Where kernels are kept. Every folder is read, and the first writable one is written."""
    if chosen := compat.chosen_cache_folder():
        return [Path(chosen, "fastproto")]
    beside_package = Path(__file__).parent / "__pycache__" / "kernels"
    return [beside_package, Path(compat.user_cache_folder("fastproto"))]


class KernelStore:
    """The saved machine code of one function, with a file for each list of argument types.

    `inputs` are what the compiler is given: the function and its options.
    """

    def __init__(self, name: str, inputs: Sequence[Any]) -> None:
        self._name = name
        self._inputs = inputs
        self._file_names: dict[tuple[Any, ...], str | None] = {}

    def _key(self, kinds: Sequence[Any]) -> str:
        return fingerprint(
            self._inputs,
            compat.COMPILER_PARTS,
            [*kinds, *_record_classes(kinds)],
            DESCRIPTION,
            repr(compat.code_settings()),
            (sys.version, numpy.__version__, numba.__version__, llvmlite.__version__),
        )

    def _file_name(self, kinds: Sequence[Any]) -> str | None:
        """The kernel's file name, or None if some of its code is from outside the package."""
        kinds = tuple(kinds)
        if kinds not in self._file_names:
            try:
                self._file_names[kinds] = f"{self._name}-{self._key(kinds)[:32]}.kernel"
            except Unidentifiable:
                self._file_names[kinds] = None
        return self._file_names[kinds]

    @contextlib.contextmanager
    def lock(self, kinds: Sequence[Any]) -> Iterator[None]:
        """Make other processes that need this code wait for it, rather than compile it too."""
        name = self._file_name(kinds)
        with contextlib.ExitStack() as stack:
            if name is not None and self.load(kinds) is None:
                for folder in folders():
                    with contextlib.suppress(OSError, sqlite3.Error):
                        stack.enter_context(_file_lock(folder / "locks" / f"lock-{name}.db"))
                        break
            yield

    def load(self, kinds: Sequence[Any]) -> bytes | None:
        if (name := self._file_name(kinds)) is None:
            return None
        for folder in folders():
            with contextlib.suppress(OSError):
                contents = (folder / name).read_bytes()
                code = contents[_DIGEST_BYTES:]
                if contents[:_DIGEST_BYTES] == _checksum(name, code):
                    return code
        return None

    def save(self, kinds: Sequence[Any], code: bytes) -> None:
        if (name := self._file_name(kinds)) is None:
            return
        for folder in folders():
            with contextlib.suppress(OSError):
                _write_whole(folder / name, _checksum(name, code) + code)
                return


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    """An empty database is the standard library's one portable lock that ends with its process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path, timeout=_LONGEST_WAIT_SECONDS)) as database:
        database.execute("BEGIN EXCLUSIVE")
        yield


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _write_whole(path: Path, contents: bytes) -> None:
    """Another process sees all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
