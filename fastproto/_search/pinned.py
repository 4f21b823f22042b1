"""The plans that rehearsals have made, which later searches take without planning."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from fastproto._search.engine import SearchPlan
from fastproto._search.request import Search

LARGEST_REHEARSED_BATCH = 4096  # A plan for so many queries suits any more.


class _Pin(NamedTuple):
    most_queries: float
    most_k: float
    plan: SearchPlan


def _kind(search: Search, rows: Hashable) -> Hashable:
    collector = search.collector
    return rows, collector.sign, collector.is_ranked, collector.sections is None


class PinnedPlans:
    """`rows` stands for the prototypes that a plan is for."""

    def __init__(self) -> None:
        self._pins: dict[Hashable, list[_Pin]] = {}

    def __bool__(self) -> bool:
        return bool(self._pins)

    def pin(self, search: Search, rows: Hashable, plan: SearchPlan) -> None:
        is_largest = search.n_queries >= LARGEST_REHEARSED_BATCH
        # A radius search's k is only a forecast, which differs from call to call.
        most_k = search.collector.k if search.collector.is_ranked else math.inf
        new = _Pin(math.inf if is_largest else search.n_queries, most_k, plan)
        kind = _kind(search, rows)
        others = [pin for pin in self._pins.get(kind, ()) if pin[:2] != new[:2]]
        # A new list, since other threads may be reading the old one.
        self._pins[kind] = sorted([*others, new], key=lambda pin: pin[:2])

    def plan_for(self, search: Search, rows: Hashable) -> SearchPlan | None:
        """That of the smallest rehearsal that was no smaller than this search."""
        for most_queries, most_k, plan in self._pins.get(_kind(search, rows), ()):
            if search.n_queries <= most_queries and search.collector.k <= most_k:
                return plan
        return None
