"""Seeing which engines ran, and choosing one."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from fastproto._search.engine import FORCED_ENGINE, RECORDERS, overridden
from fastproto._search.engines import ENGINES_BY_NAME

__all__ = ["ENGINES", "Plan", "record_plans", "use_engine"]

ENGINES = tuple(ENGINES_BY_NAME)
"""The names that `use_engine` takes and `Plan.engine` reports."""


class Plan(NamedTuple):
    """One pass of an engine over some prototypes, as `record_plans` reports it.

    Attributes
    ----------
    engine : str
        The engine that ran: one of `ENGINES`.
    prototypes, queries, features, k : int
        The size of the pass. A large search makes a pass for each shard of its prototypes. In a
        radius search, `k` is about how many matches it expected for a query.
    symmetric : bool
        Whether it was a self-search that screened each pair once.
    given_up : int
        How many queries it left to the next pass, because its screen ruled out too little.

    Examples
    --------
    >>> import fastproto as fp
    >>> with fp.record_plans() as plans:
    ...     found = fp.nearest([[0, 0]], [[1, 1], [2, 2]])
    >>> plans[0]
    Plan(engine='direct', prototypes=2, queries=1, features=2, k=1, symmetric=False, given_up=0)
    """

    engine: str
    prototypes: int
    queries: int
    features: int
    k: int
    symmetric: bool
    given_up: int


@contextlib.contextmanager
def record_plans() -> Iterator[list[Plan]]:
    """Record which engines this thread's searches use inside a `with` block.

    Yields
    ------
    list of Plan
        It grows by one for each pass of an engine over some prototypes.

    Examples
    --------
    >>> import numpy as np
    >>> import fastproto as fp
    >>> points = np.random.default_rng(0).random((100_000, 2))
    >>> with fp.record_plans() as plans:
    ...     found = fp.nearest(None, points)
    >>> plans[0].engine
    'tree'
    """
    plans: list[Plan] = []
    with overridden(RECORDERS, (*RECORDERS.get(), lambda *fields: plans.append(Plan(*fields)))):
        yield plans


@contextlib.contextmanager
def use_engine(name: str | None) -> Iterator[None]:
    """Make this thread's searches use one engine inside a `with` block. No result changes.

    Another engine still runs where this one cannot serve the metric or the data, and for any query
    that it gives up on. `record_plans` shows what ran.

    Parameters
    ----------
    name : str or None
        One of `ENGINES`, or None to let the planner choose.

    Raises
    ------
    ValueError
        If there is no such engine.

    Examples
    --------
    >>> import fastproto as fp
    >>> with fp.use_engine("tree"), fp.record_plans() as plans:
    ...     found = fp.nearest([[0, 0]], [[1, 1], [2, 2]])
    >>> plans[0].engine
    'tree'
    """
    if name is not None and name not in tuple(ENGINES_BY_NAME):
        known = ", ".join(ENGINES_BY_NAME)
        raise ValueError(f"The engine must be None or one of {known}, not {name!r}.")
    with overridden(FORCED_ENGINE, None if name is None else ENGINES_BY_NAME[name]):
        yield
