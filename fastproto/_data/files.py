"""Rows in memory-mapped files, which can change, or shrink, while a model holds them.

A model copies such rows if they fit well in memory. Otherwise it checks the file at each call.
"""

import contextlib
import mmap
import os
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastproto._data.sampling import spread_sample
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.memory import memory_limit_below

_SAMPLED_ROWS = 64


def memmap_behind(values: Any) -> Any:
    """The `np.memmap` that an array views, or None. Other mapped memory may not be a file's."""
    while isinstance(getattr(values, "base", None), np.ndarray):
        values = values.base
    return values if isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap) else None


def is_large_file(values: Array) -> bool:
    """Whether an array is a memory map whose float64 copy would be larger than a shard."""
    return 8 * values.size > TUNING.shard_bytes and memmap_behind(values) is not None


def must_stay_mapped(values: Array, cell_bytes: int) -> bool:
    """Whether a table is a memory map of which no copy, with cells of this size, may be kept."""
    if values.ndim != 2 or not is_large_file(values):
        return False
    return memory_limit_below(values.size * cell_bytes / TUNING.copied_file_share) is not None


class MappedFile:
    """Detects changes to the file behind some mapped rows, from now on.

    The file's size and time tell of ordinary writes. A write through a map may not show in those,
    so a checksum is kept too: of every row if this map is writable, and otherwise of a sample.
    """

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self._map = memmap_behind(rows)
        self._descriptor: int | None = None
        with contextlib.suppress(OSError, TypeError):  # It may have been deleted, or have no name.
            # A descriptor, since a new file under the same name leaves these rows as they were.
            self._descriptor = os.open(self._map.filename, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            os.fsync(self._descriptor)  # A write to a page that is already dirty sets no time.
        self._status = self.status()
        self._checksum = self._take_checksum()

    def status(self) -> tuple[int, int | None]:
        """The file's size, and the time of its last change."""
        time = None if self._descriptor is None else os.fstat(self._descriptor).st_mtime_ns
        return self._map.base.size(), time

    def _take_checksum(self) -> int:
        rows = self._rows
        if self._map.mode == "r" and self._descriptor is not None:
            return zlib.crc32(spread_sample(rows, _SAMPLED_ROWS).tobytes())
        checksum = 0
        for span in Run(1).spans(len(rows), TUNING.stream_bytes // rows[0].nbytes):
            checksum = zlib.crc32(rows[span].tobytes(), checksum)
        return checksum

    def error(self) -> ValueError:
        return ValueError(
            f"The file {self._map.filename or 'behind the rows'} has changed. Its rows are too "
            "large to copy, so they were left in it. Fit or index them again."
        )

    def check_status(self) -> None:
        if self.status() != self._status:
            raise self.error()

    def check(self) -> None:
        self.check_status()  # This comes first, since reading past a file's end ends the process.
        if self._take_checksum() != self._checksum:
            raise self.error()


def check_files(files: Iterable[MappedFile]) -> None:
    for file in files:
        file.check()


class RunOnFiles(Run):
    """A run that raises, rather than return an answer, if a file changes while it lasts."""

    def __init__(
        self, n_jobs: int | None, progress: bool | None, files: Iterable[MappedFile]
    ) -> None:
        super().__init__(n_jobs, progress)
        self._statuses = {file: file.status() for file in files}

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for file, status in self._statuses.items():
            if exception[0] is None and file.status() != status:
                raise file.error()
