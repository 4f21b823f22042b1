"""What the planner tells an engine, and what every engine does."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastproto._engines.best import in_parts
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._kernels.bounds import Bound
from fastproto._kernels.collect import Finer, Job, Screen
from fastproto._kernels.topk import VACANT

_NO_LIMIT = 2**62


class Tactics(NamedTuple):
    engine: str
    seconds: float  # for one query on one thread, against all the prototypes
    eager: bool = False
    waiting: float = 0.0  # the candidates a query is expected to have, beyond k
    budget: float = math.inf  # the checks a query may take before a plainer engine takes over
    symmetric: bool = False
    least_scale: float = 0.0  # integer codes that turn out coarser than this are not used
    room: float = 1.0  # how much further out than the prototypes the queries lie
    basis: Any = None

    def share(self, fraction: float) -> "Tactics":
        """For this fraction of the prototypes."""
        return self._replace(seconds=self.seconds * fraction, budget=self.budget * fraction**0.5)

    def capacity(self, k: int) -> int:
        return 3 * k + 32 + int(min(self.waiting, 256))

    def screen(self, bound: Bound, sizes: Array, order: Array) -> Screen:
        limited = self.budget < math.inf
        budget, gave_up = int(self.budget) if limited else _NO_LIMIT, (sizes == np.inf) & limited
        return Screen(
            bound, sizes, np.zeros(len(sizes)), order, self.eager, budget, gave_up, Finer()
        )


class Engine:
    name: str
    order: Array | None = None  # The row at each packed position, if it packs them.

    def search(self, job: Job, tactics: Tactics, run: Run) -> Array:
        """Improve the lists. Return the queries that it gave up on, whose lists are unchanged."""
        raise NotImplementedError


def screened(job: Job, screen: Screen, parts: int, search: Callable[[Job], None]) -> Array:
    """`in_parts`, undone for the queries that the screen gives up on; returns those."""
    if screen.budget == _NO_LIMIT:
        in_parts(job, parts, search)
        return np.empty(0, np.intp)
    is_fresh = job.scores[0, :, 0].min() == np.inf
    before = None if is_fresh else (job.scores.copy(), job.indices.copy())
    in_parts(job, parts, search)
    failed = np.flatnonzero(screen.gave_up)
    restored = (np.inf, VACANT) if before is None else (part[:, failed] for part in before)
    job.scores[:, failed], job.indices[:, failed] = restored
    return failed
