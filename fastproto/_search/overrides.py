"""What `use_engine`, `record_plans` and `prepare` have set for the current thread or task."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from fastproto._search.engine import Engine

FORCED_ENGINE: ContextVar[Engine | None] = ContextVar("engine", default=None)
# Each is called after every pass of an engine, with the fields of a `fastproto.Plan`.
RECORDERS: ContextVar[tuple[Callable[..., None], ...]] = ContextVar("recorders", default=())


class Building(enum.Enum):
    """When a search may build an engine."""

    ONCE_REPAID = enum.auto()  # by the calls so far
    # The search is a rehearsal. It builds and compiles all that others like it could use.
    NOW = enum.auto()
    NEVER = enum.auto()  # It has been rehearsed, and must not stall.


BUILDING: ContextVar[Building] = ContextVar("building", default=Building.ONCE_REPAID)


@contextlib.contextmanager
def building(when: Building) -> Iterator[None]:
    token = BUILDING.set(when)
    try:
        yield
    finally:
        BUILDING.reset(token)
