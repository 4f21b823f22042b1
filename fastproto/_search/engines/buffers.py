"""The records that candidates.py works on, and how a job's plan sizes them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.compiling import inline
from fastproto._jit.memory import Array, scratch
from fastproto._jit.run import round_up
from fastproto._jit.tuning import TUNING
from fastproto._search.collectors.collector import Batch, make_batches
from fastproto._search.engine import SearchPlan
from fastproto._search.job import Job
from fastproto._search.quantize.bounds import Bound
from fastproto._search.selection import KEY_BLOCK

_NO_BUDGET = 2**62
# For a larger k it is quicker to select among the waiting candidates now and then.
_MOST_SORTED_KEYS = 64
_MOST_EXTRA_CANDIDATES = 256
_VERIFYING_SHARE_OF_A_STEP = 0.5  # A tie, and above all one at distance 0, is slow to check.


class SecondScreen(NamedTuple):
    """A screen on byte codes of whole rows, between the tile and the float64 distance."""

    bound: Bound = Bound(1.0, 2.0, 1.0, True, 0.0, 0.0)
    prototypes: Any = np.empty((0, 1, 1), np.int32)  # by position; empty if there is no such screen
    # Whether, for a query with no residual, the sum of squares is the one that float64 would find.
    is_exact: Any = False
    is_squared: Any = False  # Whether that sum is then the distance, and not its square.
    queries: Any = np.empty((0, 1, 1), np.int32)
    error_scales: Any = np.empty(0)


_NO_SECOND_SCREEN = SecondScreen()


class Pruning(NamedTuple):
    """What one job's thresholds are worked out from."""

    bound: Bound
    error_scales: Any  # float64 (m,): what each query's slacks grow with; inf if it has no code
    margins: Any  # float64 (m,): distance that may have been lost before the rows were encoded
    order: Any  # int32 (n,): the prototype at each position
    is_lower_bound: Any  # whether a key proves only that a pair is no better than some distance
    candidate_budget: Any  # the checks that a query may take in one task
    launch_budget: Any  # the checks after which a worker starts no more tasks in one launch
    gave_up: Any  # bool (m,): the queries that went over budget, and are left to another engine
    second: SecondScreen

    @classmethod
    def of(cls, plan: SearchPlan, bound: Bound, error_scales: Array, order: Array) -> "Pruning":
        has_budget = plan.candidate_budget < math.inf
        return cls(
            bound=bound,
            error_scales=error_scales,
            margins=np.zeros(len(error_scales)),
            order=order,
            is_lower_bound=False,
            candidate_budget=int(plan.candidate_budget) if has_budget else _NO_BUDGET,
            launch_budget=int(
                _VERIFYING_SHARE_OF_A_STEP * TUNING.step_seconds / plan.candidate_seconds
            ),
            gave_up=(error_scales == np.inf) & has_budget,
            second=_NO_SECOND_SCREEN,
        )

    def flags_if_budgeted(self) -> Array | None:
        """The `gave_up` argument for `Job.run`."""
        return None if self.candidate_budget == _NO_BUDGET else self.gave_up


class CandidateBuffers(NamedTuple):
    thresholds: Any  # int32 (buffers,)
    states: Any  # int64 (buffers, columns), by the names below
    best_keys: Any  # int32 (buffers, whole blocks), ascending
    kth: Any  # the place in `best_keys` of the k-th best, or -1 where they are not kept
    waiting: Any  # int64 (buffers, capacity): the candidates
    # These have a row for each worker, until `for_worker` picks its own.
    batches: Batch
    launch_verified: Any  # int64: in the first column, the checks of the current launch


# TRUSTED_KEY is the key that the threshold was last tightened from. The candidates from FIRST_NEW
# on have come since the best were last verified, and N_PROMISING of them got among the k best keys.
_STATE_COLUMNS = range(8)
QUERY, PART, N_WAITING, N_VERIFIED, SECOND_THRESHOLD, TRUSTED_KEY, FIRST_NEW, N_PROMISING = (
    _STATE_COLUMNS
)


class BufferShape(NamedTuple):
    sorted_keys: int
    capacity: int

    @classmethod
    def of(cls, job: Job, plan: SearchPlan) -> "BufferShape":
        k = min(job.collector.k, len(job.ids) + 1)
        sorts_keys = job.collector.is_ranked and k <= _MOST_SORTED_KEYS
        extra = int(min(plan.extra_candidates, _MOST_EXTRA_CANDIDATES))
        return cls(k if sorts_keys else 0, 3 * k + 32 + extra)

    @property
    def n_bytes(self) -> int:
        return 128 + 4 * self.sorted_keys + 8 * self.capacity

    def allocate(self, workers: int, buffers_each: int) -> CandidateBuffers:
        count = workers * buffers_each
        return CandidateBuffers(
            thresholds=np.empty(count, np.int32),
            states=np.empty((count, len(_STATE_COLUMNS)), np.int64),
            best_keys=np.empty((count, round_up(self.sorted_keys, KEY_BLOCK)), np.int32),
            kth=self.sorted_keys - 1,
            waiting=np.empty((count, self.capacity), np.int64),
            batches=make_batches(workers, self.capacity),
            launch_verified=scratch(workers, 1, np.int64),
        )


@inline
def for_worker(buffers: CandidateBuffers, worker: int) -> CandidateBuffers:
    batch = Batch(buffers.batches.scores[worker], buffers.batches.ids[worker])
    checks = buffers.launch_verified[worker]
    return CandidateBuffers(
        buffers.thresholds,
        buffers.states,
        buffers.best_keys,
        buffers.kth,
        buffers.waiting,
        batch,
        checks,
    )


@inline
def has_time_for_task(pruning: Pruning, buffers: CandidateBuffers, worker: int) -> bool:
    return buffers.launch_verified[worker, 0] <= pruning.launch_budget


def launch_until_done(
    launch: Callable[[Array, Array], None], tasks: Array, buffers: CandidateBuffers
) -> None:
    """Call `launch(tasks, is_done)` on the tasks that are left, until none is.

    Masses of ties make tasks far slower than planned. A kernel then leaves the remaining tasks for
    the next launch, so that Python, and with it Ctrl-C, still gets a turn.
    """
    while True:
        is_done = np.zeros(len(tasks), bool)
        buffers.launch_verified.fill(0)
        launch(tasks, is_done)
        if np.count_nonzero(is_done) == len(tasks):
            return
        tasks = tasks[~is_done]
