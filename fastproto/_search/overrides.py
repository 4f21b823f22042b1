"""What `use_engine` and `record_plans` have set for the current thread or task."""

from collections.abc import Callable
from contextvars import ContextVar

from fastproto._search.engines.engine import Engine

FORCED_ENGINE: ContextVar[Engine | None] = ContextVar("engine", default=None)
# Each is called after every pass of an engine, with the fields of a `fastproto.Plan`.
RECORDERS: ContextVar[tuple[Callable[..., None], ...]] = ContextVar("recorders", default=())
