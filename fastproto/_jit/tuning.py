"""Block sizes and budgets in one table. None of them can change a result."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from fastproto._jit.target import TARGET, Target

MB = 2**20


@dataclasses.dataclass
class Tuning:
    # Rows that are checked and then used while they are still in the last-level cache.
    stream_bytes: int = 8 * MB
    # Any one temporary array that grows with the queries.
    chunk_bytes: int = 24 * MB
    # What an engine builds at a time, when it is used once and when it is kept.
    shard_bytes: int = 128 * MB
    kept_shard_bytes: int = 512 * MB
    # A model copies the rows of a mapped file if they take no more than this share of the memory.
    copied_file_share: float = 1 / 4
    # Candidates that wait to be verified, over all threads.
    buffer_bytes: int = 32 * MB
    # Packed prototypes that stay in a core's own cache, and the queries that share a pass on them.
    panel_bytes: int = 128 * 1024
    block_rows: int = 240
    # The rows in one block of a symmetric self-search.
    symmetric_block_rows: int = 2000
    # The estimated time between returns to Python, and so also the longest that a task may take.
    step_seconds: float = 0.2
    # Less work than this is not worth waking a thread for.
    task_seconds: float = 2.5e-5
    # A search that would take one thread less than this is not planned. No plan could save as much
    # as it would cost to make and to build, or just to run if the prototypes are kept.
    fused_seconds: float = 2e-3
    kept_fused_seconds: float = 4e-4
    # A search that would take longer than this first tries its plan on a few queries.
    tried_seconds: float = 0.015
    # A search of each class takes all the classes of up to so many rows in one pass.
    small_class_rows: int = 4096

    # An index's segment of up to this size is written anew at each change.
    small_segment_bytes: int = MB

    # A column is common if this share of the sparse prototypes have it. So many get a dense tile.
    common_share: float = 1 / 12
    most_common_columns: int = 256
    # The share of the rows' size that the columns in the tile's prefix may hold.
    prefix_share: float = 1 / 8
    # The tile's codes for the prototypes that a task's queries all meet before they move on.
    screened_range_bytes: int = MB
    # A query is summed if its postings are no more than this share of the prototypes, plus so many.
    most_exact_share: float = 1 / 6
    always_exact: int = 512

    # The places in a radius search's pool of matches, beyond those that it expects to need.
    least_pool: int = 2**16

    # The rest are for tests.
    # The most places in the pool at the first try.
    most_pool: int = 2**62
    # Whether a self-search screens each pair once. None leaves that to the planner.
    symmetric: bool | None = None
    # Whether a screen that passes too many rows hands the query over to a plainer engine.
    gives_up: bool = True
    # Whether the stream starts with 16-bit codes. None leaves that to its estimate.
    streams_integers: bool | None = None
    # The name of the way that the stream takes wherever it can. None leaves that to its estimate.
    stream_variant: str | None = None
    # Whether the rows that a filter allows are searched as a copy. None leaves that to an estimate.
    gathers: bool | None = None
    # The processor that the planner chooses for. Its choice runs on any processor.
    plan_for: Target = TARGET


TUNING = Tuning()

Function = TypeVar("Function", bound=Callable[..., Any])
_CACHES: list[Any] = []


def cached(function: Function) -> Function:
    """Remember a function's recent results, for as long as the table stays as it is."""
    _CACHES.append(functools.lru_cache(1024)(function))
    return cast(Function, _CACHES[-1])


def _set(values: dict[str, Any]) -> None:
    vars(TUNING).update(values)
    for cache in _CACHES:
        cache.cache_clear()


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change the table for a while. For tests and benchmarks: it affects every thread."""
    before = vars(TUNING).copy()
    _set(vars(dataclasses.replace(TUNING, **changes)))
    try:
        yield
    finally:
        _set(before)


def rows_per_task(rows: int, seconds_each: float, workers: int, multiple: int = 1) -> int:
    """Enough rows to give each worker a few tasks, but never so few that a task does not pay."""
    size = max(rows / (4 * workers), TUNING.task_seconds / seconds_each)
    return (int(min(size, rows)) // multiple + 1) * multiple
