"""One function's machine code, from wherever it is quickest to get.

That is the code that came with the package, or else the disk cache, or else the compiler. The
first two only save time: code that is missing, damaged or out of date is simply compiled again.
"""

import contextlib
import gc
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastproto._jit import cache, code_files, machine_code, notice, target
from fastproto._jit.machine_code import ModuleMaker
from fastproto._jit.shield import shielded


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba makes millions of small objects, and collecting takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Routine:
    """One compiled function, which `name` and `variant` identify.

    `records` are any classes whose methods it calls, that cannot be reached from `make_module`.
    """

    def __init__(
        self, name: str, variant: str, make_module: ModuleMaker, records: Sequence[type] = ()
    ) -> None:
        digest = hashlib.sha256(f"{name} {variant}".encode()).hexdigest()[:16]
        self.symbol = f"{name.rpartition('.')[2].strip('_')}_{digest}"
        self._make_module = make_module
        self._cached = cache.Entry(self.symbol, (make_module, records))
        self._code: bytes | None = None
        self._address: int | None = None

    def path_in(self, folder: Path) -> Path:
        """Its file among the precompiled code."""
        return folder / f"{self.symbol}.kernel"

    def compile(self) -> bytes:
        with notice.while_compiling(), _without_garbage_collection():
            return machine_code.compile_module(self._make_module, self.symbol)

    def _stored(self) -> Iterator[bytes | None]:
        if target.PRECOMPILED_FOLDER:
            yield code_files.read(self.path_in(target.PRECOMPILED_FOLDER))
        yield self._cached.read()

    def _compile_once(self) -> bytes:
        """Processes that need the same code wait for one of them, rather than all compile it."""
        with notice.while_compiling(), self._cached.lock():
            if (code := self._cached.read()) is None:
                self._cached.write(code := self.compile())
        return code

    @property
    def is_ready(self) -> bool:
        """Whether its code is stored. Only loading shows the rare case in which it cannot link."""
        self._code = self._code or next(filter(None, self._stored()), None)
        return self._code is not None

    def code(self) -> bytes:
        """Its machine code, which need not be for this processor."""
        if not self.is_ready:
            self._code = shielded(self._compile_once)
        assert self._code is not None
        return self._code

    def adopt(self, code: bytes) -> None:
        """Take the code from another process, which may have had no cache to write it to."""
        self._code = code

    def _load(self) -> int:
        self._address = (
            self._address
            or machine_code.load(self.code(), self.symbol)
            # Precompiled code may call a helper that this version of Numba lacks.
            or machine_code.load(self._compile_once(), self.symbol)
        )
        if self._address is None:
            raise RuntimeError(f"{self.symbol} could not be linked. This is a bug in fastproto.")
        return self._address

    def address(self) -> int:
        return self._address or shielded(self._load)
