"""Seeing which engines ran, and choosing one."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from fastproto._engines.catalogue import ENGINES


class Plan(NamedTuple):
    """One pass of an engine over some prototypes."""

    engine: str
    prototypes: int
    queries: int
    features: int
    k: int
    symmetric: bool  # Whether it was a self-search that screened each pair once.
    given_up: int  # The queries that it left to the next pass.


FORCED: ContextVar[str | None] = ContextVar("engine", default=None)
RECORDS: ContextVar[tuple[list[Plan], ...]] = ContextVar("plans", default=())


@contextlib.contextmanager
def record_plans() -> Iterator[list[Plan]]:
    """Collect a `Plan` for each pass that this thread's searches make inside the block."""
    plans: list[Plan] = []
    token = RECORDS.set((*RECORDS.get(), plans))
    try:
        yield plans
    finally:
        RECORDS.reset(token)


@contextlib.contextmanager
def use_engine(name: str | None) -> Iterator[None]:
    """Make this thread's searches use one of `ENGINES` where it applies. No result changes."""
    if name is not None and name not in ENGINES:
        raise ValueError(f"The engine must be None or one of {', '.join(ENGINES)}, not {name!r}.")
    token = FORCED.set(name)
    try:
        yield
    finally:
        FORCED.reset(token)
