"""One public call's threads and progress, and the bounded steps that it takes."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any, Self

from fastproto._jit.lazy import cached_property
from fastproto._jit.threads import count_workers

BAR_DELAY_SECONDS = 2.0


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_step(total: int, most: int) -> int:
    """A step of at most `most`, and at least 1, that covers `total` with no small last piece."""
    return total if total <= most else ceil_div(total, ceil_div(total, max(1, most)))


def someone_is_watching() -> bool:
    try:
        return "ipykernel" in sys.modules or sys.stderr.isatty()
    except (AttributeError, ValueError):  # A host may replace the stream, or close it.
        return False


class Run:
    """The number of threads that a call may use, and its progress bar.

    Long loops take their steps through `spans`, which may nest, and the bar follows them. Python
    regains control between steps, which is what lets Ctrl-C through.
    """

    may_build = True  # False forbids a search to build anything, so that it cannot stall.
    _bar: Any = None
    _done = 0.0  # The fraction of the call that is done.
    _share = 1.0  # The fraction that the current step stands for.

    def __init__(self, n_jobs: int | None = None, progress: bool | None = False) -> None:
        if progress is not None and progress not in (True, False):
            raise ValueError(f"progress must be None, True or False, not {progress!r}")
        if n_jobs is not None:
            vars(self)["workers"] = count_workers(n_jobs)
        self.progress = progress
        self._started = time.monotonic()

    @cached_property
    def workers(self) -> int:
        """The number of threads. A call that is too small to use any never counts them."""
        return count_workers(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def without_progress(self) -> Run:
        """The same threads, for work that the bar does not count."""
        twin = object.__new__(Run)
        twin.__dict__.update(vars(self), progress=False, _bar=None)
        return twin

    def spans(self, total: int, step: int, first_step: int | None = None) -> Iterator[slice]:
        """Cover range(total) by slices of `step`, of which the first may be shorter."""
        base = self._done
        share = self._share
        step = max(1, step)
        stop, size = 0, min(step, first_step or step)
        try:
            while (start := stop) < total:
                stop, size = min(start + size, total), step
                self._share = share * (stop - start) / total
                yield slice(start, stop)
                self._done = base + share * stop / total
                self._show_if_due()
        finally:  # Also when the caller leaves its loop early.
            self._share = share

    def steps(self, total: int) -> Iterator[int]:
        """`range(total)`."""
        return (span.start for span in self.spans(total, 1))

    @contextlib.contextmanager
    def stage(self, fraction: float) -> Iterator[None]:
        """Work that stands for this fraction of the current step."""
        base, share = self._done, self._share
        self._share = share * fraction
        try:
            yield
        finally:
            self._done, self._share = base + share * fraction, share

    def advance(self, fraction: float) -> None:
        """Count this fraction of the current step as done."""
        self._done += self._share * fraction
        self._show_if_due()

    def _show_if_due(self) -> None:
        is_due = self.progress or time.monotonic() >= self._started + BAR_DELAY_SECONDS
        if is_due and self.progress is not False:
            self._show()

    def _show(self) -> None:
        percent = min(100.0, 100 * self._done)
        if self._bar is not None:
            self._bar.update(max(0.0, percent - self._bar.n))
        elif sys.stderr is not None and (self.progress or someone_is_watching()):
            from tqdm.auto import tqdm

            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            self._bar = tqdm(desc="fastproto", total=100, initial=percent, bar_format=layout)
