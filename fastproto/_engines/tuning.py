"""Block sizes and budgets in one table. None of them can change a result."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

MB = 2**20


@dataclasses.dataclass
class Tuning:
    symmetric: bool | None = (
        None  # Whether a self-search screens each pair once, if not as planned.
    )
    gives_up: bool = True  # Whether a screen that passes too much hands over to a plainer one.
    stream_bytes: int = 8 * MB  # Rows that are checked and then used while in the last cache.
    chunk_bytes: int = 24 * MB  # Any one temporary that grows with the queries.
    shard_bytes: int = 128 * MB  # Prototypes prepared at a time, when they are not kept.
    kept_shard_bytes: int = 512 * MB
    slot_bytes: int = 32 * MB  # Waiting candidates, over all threads.
    panel_bytes: int = 128 * 1024  # Packed prototypes that stay in a core's own cache.
    block_rows: int = 240  # Queries that share one pass over those.
    mirror_rows: int = 2000  # Rows in a block of a symmetric self-search.
    step_seconds: float = 0.2  # Estimated time between returns to Python.
    task_seconds: float = 5e-5  # Less work than this is not worth waking a thread for.


TUNING = Tuning()


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change the table for a while. For tests and benchmarks: it affects every thread."""
    before = dataclasses.asdict(TUNING)
    vars(TUNING).update(vars(dataclasses.replace(TUNING, **changes)))
    try:
        yield
    finally:
        vars(TUNING).update(before)


def rows_per_task(rows: int, seconds_each: float, workers: int, multiple: int = 1) -> int:
    """A few tasks for each worker, unless that makes them too small to pay."""
    size = max(rows / (4 * workers), TUNING.task_seconds / seconds_each)
    return (int(min(size, rows)) // multiple + 1) * multiple
