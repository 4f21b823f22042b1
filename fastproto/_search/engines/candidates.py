"""What a screened engine does with the pairs that pass a threshold, which are its candidates.

Each query in flight has a *buffer*, where its candidates wait. Most of them will fail the threshold
once it has tightened, so only those that still pass at the end, or when the buffer fills, are
verified. The k with the best keys go first, since their distances rule out many of the others.

A threshold tightens from the collector's cutoff. If the collector wants only the best k, it also
tightens from the k best keys, with no float64 work. But a lower bound's key does not prove
that a pair is near. There, candidates are verified as soon as a few have got among the k best keys.

An engine's kernel calls `open_buffer`, then `offer` and `update_threshold` as it finds candidates,
and last `close_buffer`. Each takes `context`, which is `address_of((job, pruning,
for_worker(buffers)))`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.rows import prefetch
from fastproto._dense.distances import distance, length_of
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.compiling import as_int64, contents_of, inline, serial
from fastproto._jit.memory import scratch
from fastproto._jit.run import round_up
from fastproto._metrics.metric import EmbeddedQueries
from fastproto._search.collectors.collector import Batch, cutoff, keep, make_batches
from fastproto._search.engine import SearchPlan
from fastproto._search.engines.screening import screen_of
from fastproto._search.filters import allows
from fastproto._search.job import Job
from fastproto._search.quantize.bounds import ACCEPT_ALL, REJECT_ALL, Bound, worst_key, worst_length
from fastproto._search.quantize.dots import byte_squares
from fastproto._search.selection import KEY_BLOCK, fill_keys, insert_key, select

_NO_BUDGET = 2**62
# For a larger k it is quicker to select among the waiting candidates now and then.
_MOST_SORTED_KEYS = 64
_MOST_EXTRA_CANDIDATES = 256
_VERIFYING_SHARE_OF_A_STEP = 0.5  # A tie, and above all one at distance 0, is slow to verify.


class SecondScreen(NamedTuple):
    """A screen on byte codes of whole rows, between the tile and the float64 distance."""

    bound: Bound = Bound(1.0, 2.0, 1.0, True, 0.0, 0.0)
    # By position. It is empty if there is no such screen.
    prototypes: Array = np.empty((0, 1, 1), np.int32)
    # Whether, for a query with no residual, the sum of squares is the one that float64 would find.
    is_exact: bool = False
    is_squared: bool = False  # Whether that sum is then the distance, and not its square.
    queries: Array = np.empty((0, 1, 1), np.int32)
    error_scales: Array = np.empty(0)


_NO_SECOND_SCREEN = SecondScreen()


class Pruning(NamedTuple):
    """What one job's thresholds are worked out from."""

    bound: Bound
    error_scales: Array  # float64 (m,): what each query's slacks grow with; inf if it has no code
    margins: Array  # float64 (m,): distance that may have been lost before the rows were encoded
    rescaling: Array  # as `EmbeddedQueries` has it
    order: Array  # int32 (n,): the prototype at each position
    is_lower_bound: bool  # whether a key proves only that a pair is no better than some distance
    candidate_budget: int  # the candidates that a query may verify in one task
    launch_budget: int  # the verifications after which a worker returns to Python
    gave_up: Array  # bool (m,): the queries that went over budget, and are left to another engine
    second: SecondScreen

    @classmethod
    def of(
        cls,
        job: Job,
        queries: EmbeddedQueries,
        plan: SearchPlan,
        bound: Bound,
        error_scales: Array,
        order: Array,
    ) -> "Pruning":
        has_budget = plan.candidate_budget < math.inf
        return cls(
            bound=bound.widened(queries.margin),
            error_scales=error_scales,
            margins=np.zeros(len(error_scales)),
            rescaling=queries.rescaling,
            order=order,
            is_lower_bound=screen_of(job.metric).is_lower_bound,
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
    thresholds: Array  # int32 (buffers,)
    states: Array  # int64 (buffers, columns), by the names below
    best_keys: Array  # int32 (buffers, whole blocks), ascending
    kth: int  # the place in `best_keys` of the k-th best, or -1 where they are not kept
    waiting: Array  # int64 (buffers, capacity): the candidates
    # These have a row for each worker, until `for_worker` picks its own.
    batches: Batch
    launch_verified: Array  # int64: in the first column, the verifications in this launch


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
        k = 1 if plan.counts_by_keys else min(job.collector.k, len(job.ids) + 1)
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
    n_verified = buffers.launch_verified[worker]
    return CandidateBuffers(
        buffers.thresholds,
        buffers.states,
        buffers.best_keys,
        buffers.kth,
        buffers.waiting,
        batch,
        n_verified,
    )


@inline
def has_time_for_task(pruning: Pruning, buffers: CandidateBuffers, worker: int) -> bool:
    return buffers.launch_verified[worker, 0] <= pruning.launch_budget


def launch_until_done(
    launch: Callable[[Array, Array], None], tasks: Array, buffers: CandidateBuffers, run: Run
) -> None:
    """Call `launch(tasks, is_done)` on the tasks that are left, until none is.

    Masses of ties make tasks far slower than planned. A kernel then leaves the remaining tasks for
    the next launch, so that Python, and with it Ctrl-C, still gets a turn.
    """
    n_tasks = len(tasks)
    while True:
        is_done = np.zeros(len(tasks), bool)
        buffers.launch_verified.fill(0)
        launch(tasks, is_done)
        if (n_done := np.count_nonzero(is_done)) == len(tasks):
            return
        run.advance(n_done / n_tasks)
        tasks = tasks[~is_done]


_POSITION = 0xFFFFFFFF  # A waiting candidate is `key << 32 | position`.
_PREFETCH_AHEAD = 4


@inline
def screened_length(context: Any, query: int, distance: float) -> float:
    """Convert one of the query's distances from the metric to the screen's norm."""
    job, pruning, _ = contents_of(context)
    length = length_of(job.metric, query, distance)
    if len(pruning.rescaling):
        square = pruning.rescaling[query, 0] * length * length + pruning.rescaling[query, 1]
        length = math.sqrt(max(0.0, square))
    return length


@serial
def _follow_cutoff(context: Any, buffer: int) -> None:
    """Tighten the thresholds to the collector's cutoff."""
    job, pruning, buffers = contents_of(context)
    query = buffers.states[buffer, QUERY]
    second = pruning.second
    score = cutoff(job.collector, buffers.states[buffer, PART], query)
    if score < math.inf:
        length = screened_length(context, query, job.sign * score)
        scaled = pruning.bound.scale * max(0.0, length + job.sign * pruning.margins[query])
        threshold = worst_key(pruning.bound, pruning.error_scales[query], job.sign, scaled)
        buffers.thresholds[buffer] = min(buffers.thresholds[buffer], threshold)
        if len(second.prototypes):
            scaled = second.bound.scale * length
            threshold = worst_key(second.bound, second.error_scales[query], job.sign, scaled)
            buffers.states[buffer, SECOND_THRESHOLD] = threshold


@serial
def trust_key(context: Any, buffer: int, key: int) -> None:
    """Tighten the threshold, given that k allowed pairs have this key or a better one."""
    job, pruning, buffers = contents_of(context)
    buffers.states[buffer, TRUSTED_KEY] = key
    error_scale = pruning.error_scales[buffers.states[buffer, QUERY]]
    length = worst_length(pruning.bound, error_scale, job.sign, key)
    threshold = worst_key(pruning.bound, error_scale, job.sign, length)
    buffers.thresholds[buffer] = min(buffers.thresholds[buffer], threshold)


@inline
def open_buffer(context: Any, buffer: int, part: int, query: int) -> None:
    _, pruning, buffers = contents_of(context)
    state = buffers.states[buffer]
    state[QUERY] = query
    state[PART] = part
    state[N_WAITING] = 0
    state[N_VERIFIED] = 0
    state[SECOND_THRESHOLD] = ACCEPT_ALL
    state[TRUSTED_KEY] = ACCEPT_ALL
    state[FIRST_NEW] = 0
    state[N_PROMISING] = 0
    buffers.thresholds[buffer] = REJECT_ALL if pruning.gave_up[query] else ACCEPT_ALL
    fill_keys(buffers.best_keys[buffer], ACCEPT_ALL)
    _follow_cutoff(context, buffer)


@inline
def charge_budget(context: Any, buffer: int, n_verified: int) -> None:
    """Give the query up if this takes it past its budget."""
    _, pruning, buffers = contents_of(context)
    buffers.states[buffer, N_VERIFIED] += n_verified
    buffers.launch_verified[0] += n_verified
    if buffers.states[buffer, N_VERIFIED] > pruning.candidate_budget:
        pruning.gave_up[buffers.states[buffer, QUERY]] = True
        buffers.thresholds[buffer] = REJECT_ALL


@inline
def _verify(context: Any, buffer: int, position: int) -> float:
    """A candidate's exact distance, or NaN if the second screen rules it out."""
    job, pruning, buffers = contents_of(context)
    query = buffers.states[buffer, QUERY]
    second = pruning.second
    if len(second.prototypes):
        total = byte_squares(second.queries, query, second.prototypes, position)
        if (total if job.sign > 0.0 else ~total) > buffers.states[buffer, SECOND_THRESHOLD]:
            return math.nan
        if second.is_exact and second.error_scales[query] == 0.0:
            return float(total) if second.is_squared else math.sqrt(total)
    row = as_int64(pruning.order[position])
    return distance(job.metric, job.queries, query, job.prototypes, row)


@inline
def _prefetch_candidate(context: Any, position: int) -> None:
    job, pruning, _ = contents_of(context)
    if len(pruning.second.prototypes):
        prefetch(pruning.second.prototypes, position)
    else:
        prefetch(job.prototypes.raw, as_int64(pruning.order[position]))


@serial
def _verify_waiting(context: Any, buffer: int, first: int) -> None:
    """Verify the waiting candidates from `first` on."""
    job, _, buffers = contents_of(context)
    state = buffers.states[buffer]
    waiting = buffers.waiting[buffer]
    batch = buffers.batches
    worst = cutoff(job.collector, state[PART], state[QUERY])
    n_waiting = state[N_WAITING]
    count = 0
    for place in range(first - _PREFETCH_AHEAD, n_waiting):
        if place + _PREFETCH_AHEAD < n_waiting:
            _prefetch_candidate(context, waiting[place + _PREFETCH_AHEAD] & _POSITION)
        if place >= first:
            position = waiting[place] & _POSITION
            score = job.sign * _verify(context, buffer, position)
            if score <= worst:
                batch.scores[count], batch.ids[count] = score, job.ids[position]
                count += 1
    state[N_WAITING] = first
    if count:
        keep(job.collector, state[PART], state[QUERY], batch, count)


@serial
def _verify_best(context: Any, buffer: int, first: int, last_key: int) -> int:
    """Verify the candidates from `first` on whose keys are this good, and return their number."""
    buffers = contents_of(context)[2]
    state = buffers.states[buffer]
    waiting = buffers.waiting[buffer]
    n_waiting = state[N_WAITING]
    n_left = first
    for place in range(first, n_waiting):  # The best go to the end.
        entry = waiting[place]
        waiting[place] = waiting[n_left]
        waiting[n_left] = entry
        n_left += entry >> 32 > last_key
    _verify_waiting(context, buffer, n_left)
    _follow_cutoff(context, buffer)
    state[FIRST_NEW] = n_left
    state[N_PROMISING] = 0
    return n_waiting - n_left


@inline
def update_threshold(context: Any, buffer: int) -> None:
    """Tighten the threshold from the keys that have been offered since the last call."""
    _, pruning, buffers = contents_of(context)
    if buffers.kth < 0:
        return
    state = buffers.states[buffer]
    key = as_int64(buffers.best_keys[buffer, buffers.kth])
    if not pruning.is_lower_bound:
        if key < state[TRUSTED_KEY]:
            trust_key(context, buffer, key)
    elif state[N_PROMISING] > buffers.kth // 2:  # Rows that are fetched together arrive sooner.
        charge_budget(context, buffer, _verify_best(context, buffer, state[FIRST_NEW], key))


@inline
def _drop_failing(context: Any, buffer: int) -> int:
    """Drop the candidates that now fail the threshold. Returns how many are left."""
    buffers = contents_of(context)[2]
    state = buffers.states[buffer]
    waiting = buffers.waiting[buffer]
    threshold = buffers.thresholds[buffer]
    count = 0
    for place in range(state[N_WAITING]):
        entry = waiting[place]
        waiting[count] = entry
        count += entry >> 32 <= threshold
    state[N_WAITING] = count
    state[FIRST_NEW] = 0
    return count


@serial
def _kth_waiting_key(context: Any, buffer: int) -> int:
    """The k-th least key in the buffer, which must hold more than k candidates."""
    job, _, buffers = contents_of(context)
    waiting = buffers.waiting[buffer]
    kth_key = REJECT_ALL
    select(waiting[: buffers.states[buffer, N_WAITING]], job.rank)
    for place in range(job.rank):
        kth_key = max(kth_key, waiting[place] >> 32)
    return kth_key


@serial
def _make_room(context: Any, buffer: int, may_remain: int) -> None:
    """Drop and verify candidates until no more than so many wait."""
    job, pruning, buffers = contents_of(context)
    update_threshold(context, buffer)
    k = job.rank
    count = _drop_failing(context, buffer)
    n_verified = 0
    if buffers.kth < 0 and 0 < k < count and not pruning.is_lower_bound:
        trust_key(context, buffer, _kth_waiting_key(context, buffer))
        count = _drop_failing(context, buffer)
    if k and count > max(may_remain, k + k // 2 + 2):
        n_verified = _verify_best(context, buffer, 0, _kth_waiting_key(context, buffer))
        count = _drop_failing(context, buffer)
    if count > may_remain:
        _verify_waiting(context, buffer, 0)
        n_verified += count
    if may_remain and n_verified:  # Else the query is finished, or its threshold is up to date.
        _follow_cutoff(context, buffer)
        charge_budget(context, buffer, n_verified)


@inline
def close_buffer(context: Any, buffer: int) -> None:
    _make_room(context, buffer, 0)


@inline
def offer(context: Any, buffer: int, key: int, position: int) -> None:
    """Buffer the prototype at this position, if it passes the threshold and the filter."""
    job, pruning, buffers = contents_of(context)
    is_padding = position >= len(pruning.order)
    if key > buffers.thresholds[buffer] or is_padding:
        return
    state = buffers.states[buffer]
    if not allows(job.row_filter, state[QUERY], job.ids[position]):
        buffers.launch_verified[0] += 1  # Masses of hidden rows may be near, and make a step slow.
        return
    buffers.waiting[buffer, state[N_WAITING]] = key << 32 | position
    state[N_WAITING] += 1
    if buffers.kth >= 0:
        state[N_PROMISING] += key < buffers.best_keys[buffer, buffers.kth]
        insert_key(buffers.best_keys[buffer], key)
    if state[N_WAITING] == buffers.waiting.shape[1]:
        _make_room(context, buffer, state[N_WAITING] // 2)
