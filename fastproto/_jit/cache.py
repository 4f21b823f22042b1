"""The disk cache of compiled kernels.

Numba's own cache watches only the file that defines a function, so it would serve old code after
an edit to anything that the function calls. Here a file's name is a hash of all that decides the
machine code, and a file that is there and whole is therefore right.

The cache only saves time. A file that is missing or damaged means compiling again, and a folder
that cannot be written means trying the next one.
"""

import contextlib
import hashlib
import importlib.resources
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy
from numba import types

from fastproto._jit import compat
from fastproto._jit.target import DESCRIPTION

_DIGEST_BYTES = hashlib.sha256().digest_size


def _sources(folder: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield prefix + entry.name, entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry, f"{prefix}{entry.name}/")


def _kernel_packages() -> list[Traversable]:
    """The private subpackages, which hold all of our compiled code."""
    package = importlib.resources.files("fastproto")
    private = (entry for entry in package.iterdir() if entry.name.startswith("_"))
    folders = (entry for entry in private if entry.name != "__pycache__" and entry.is_dir())
    return sorted(folders, key=lambda entry: entry.name)


def _hash_sources() -> str | None:
    """None if they cannot be read, as while the package is being replaced."""
    digest = hashlib.sha256()
    try:
        for package in _kernel_packages():
            for name, source in _sources(package, f"{package.name}/"):
                digest.update(f"{name} {len(source)} ".encode() + source)
    except Exception:  # A zip file that was replaced can fail in many ways.
        return None
    return digest.hexdigest()


_SOURCES_AT_IMPORT = _hash_sources()
_HASHED_MODULES = tuple(f"fastproto.{package.name}." for package in _kernel_packages())


def _is_hashed(definition: Any) -> bool:
    """Whether the hash of the sources, and a name, say all there is to a function or class."""
    in_package = f"{definition.__module__}.".startswith(_HASHED_MODULES)
    return in_package and "<locals>" not in definition.__qualname__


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
    """The saved machine code of one function, with a file for each list of argument types."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _file_name(self, kinds: Sequence[Any]) -> str | None:
        """None where no name could stand for the code that this process would compile."""
        definitions: list[Any] = [self._function, *_record_classes(kinds)]
        if not all(map(_is_hashed, definitions)):
            return None
        # After a change on disk, this process may hold old modules, new ones, or some of each.
        if _SOURCES_AT_IMPORT is None or _hash_sources() != _SOURCES_AT_IMPORT:
            return None
        key = (
            _SOURCES_AT_IMPORT,
            [f"{each.__module__}.{each.__qualname__}" for each in definitions],
            self._function.__code__.co_firstlineno,
            [str(kind) for kind in kinds],
            DESCRIPTION,
            compat.code_settings(),
            (sys.version, numpy.__version__, numba.__version__, llvmlite.__version__),
        )
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        return f"{self._function.__name__}-{digest[:32]}.kernel"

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
