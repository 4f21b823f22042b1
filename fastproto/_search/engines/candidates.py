"""What a screened engine does with the pairs that pass a threshold, which are its candidates.

Each query in flight has a *buffer*, where its candidates wait. Most of them will fail the threshold
once it has tightened, so only those that still pass at the end, or when the buffer fills, are
verified. The k with the best keys go first, since their distances rule out many of the others.

A threshold tightens from the collector's cutoff. If the collector wants only the best k, it also
tightens from the k best keys, with no float64 work. But a *one-sided* screen's key does not prove
that a pair is near. There, candidates are verified as soon as a few have got among the k best keys.

An engine's kernel calls `open_buffer`, then `offer` and `update_threshold` as it finds candidates,
and last `close_buffer`. Each takes `context`, which is `address_of((job, pruning,
for_worker(buffers)))`.
"""

import math
from typing import Any

from fastproto._data.rows import prefetch
from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.records import contents_of
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.engines.buffers import (
    FIRST_NEW,
    N_PROMISING,
    N_VERIFIED,
    N_WAITING,
    PART,
    QUERY,
    SECOND_THRESHOLD,
    TRUSTED_KEY,
)
from fastproto._search.filters import allows
from fastproto._search.quantize.bounds import ACCEPT_ALL, REJECT_ALL, worst_key, worst_length
from fastproto._search.quantize.dots import byte_squares
from fastproto._search.selection import fill_keys, insert_key, select

_POSITION = 0xFFFFFFFF  # A waiting candidate is `key << 32 | position`.
_PREFETCH_AHEAD = 4


@serial
def _follow_cutoff(context: Any, buffer: int) -> None:
    """Tighten the thresholds to the collector's cutoff."""
    job, pruning, buffers = contents_of(context)
    query, second = buffers.states[buffer, QUERY], pruning.second
    score = cutoff(job.collector, buffers.states[buffer, PART], query)
    if score < math.inf:
        length = length_of(job.metric, query, job.sign * score)
        scaled = pruning.bound.scale * max(0.0, length + job.sign * pruning.margins[query])
        threshold = worst_key(pruning.bound, pruning.error_scales[query], job.sign, scaled)
        buffers.thresholds[buffer] = min(buffers.thresholds[buffer], threshold)
        if len(second.prototypes):
            scaled = second.bound.scale * length
            threshold = worst_key(second.bound, second.error_scales[query], job.sign, scaled)
            buffers.states[buffer, SECOND_THRESHOLD] = threshold


@serial
def trust_key(context: Any, buffer: int, key: int) -> None:
    """Tighten the threshold, given that k pairs which the filter allows have this key or a better."""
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
    state[QUERY], state[PART], state[N_WAITING], state[N_VERIFIED] = query, part, 0, 0
    state[SECOND_THRESHOLD], state[TRUSTED_KEY], state[FIRST_NEW], state[N_PROMISING] = (
        ACCEPT_ALL,
        ACCEPT_ALL,
        0,
        0,
    )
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
    query, second = buffers.states[buffer, QUERY], pruning.second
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
    state, waiting, batch = buffers.states[buffer], buffers.waiting[buffer], buffers.batches
    worst, n_waiting, count = cutoff(job.collector, state[PART], state[QUERY]), state[N_WAITING], 0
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
    state, waiting = buffers.states[buffer], buffers.waiting[buffer]
    n_waiting, n_left = state[N_WAITING], first
    for place in range(first, n_waiting):  # The best go to the end.
        entry = waiting[place]
        waiting[place], waiting[n_left] = waiting[n_left], entry
        n_left += entry >> 32 > last_key
    _verify_waiting(context, buffer, n_left)
    _follow_cutoff(context, buffer)
    state[FIRST_NEW], state[N_PROMISING] = n_left, 0
    return n_waiting - n_left


@inline
def update_threshold(context: Any, buffer: int) -> None:
    """Tighten the threshold from the keys that have been offered since the last call."""
    _, pruning, buffers = contents_of(context)
    if buffers.kth < 0:
        return
    state, key = buffers.states[buffer], as_int64(buffers.best_keys[buffer, buffers.kth])
    if not pruning.is_lower_bound:
        if key < state[TRUSTED_KEY]:
            trust_key(context, buffer, key)
    elif state[N_PROMISING] > buffers.kth // 2:  # Rows that are fetched together arrive sooner.
        charge_budget(context, buffer, _verify_best(context, buffer, state[FIRST_NEW], key))


@inline
def _drop_failing(context: Any, buffer: int) -> int:
    """Drop the candidates that now fail the threshold. Returns how many are left."""
    buffers = contents_of(context)[2]
    state, waiting, threshold, count = (
        buffers.states[buffer],
        buffers.waiting[buffer],
        buffers.thresholds[buffer],
        0,
    )
    for place in range(state[N_WAITING]):
        entry = waiting[place]
        waiting[count] = entry
        count += entry >> 32 <= threshold
    state[N_WAITING], state[FIRST_NEW] = count, 0
    return count


@serial
def _kth_waiting_key(context: Any, buffer: int) -> int:
    """More than k candidates must be waiting."""
    job, _, buffers = contents_of(context)
    waiting, kth_key = buffers.waiting[buffer], REJECT_ALL
    select(waiting[: buffers.states[buffer, N_WAITING]], job.rank)
    for place in range(job.rank):
        kth_key = max(kth_key, waiting[place] >> 32)
    return kth_key


@serial
def _make_room(context: Any, buffer: int, may_remain: int) -> None:
    """Drop and verify candidates until no more than so many wait."""
    job, pruning, buffers = contents_of(context)
    update_threshold(context, buffer)
    k, count, n_verified = job.rank, _drop_failing(context, buffer), 0
    if buffers.kth < 0 and 0 < k < count and not pruning.is_lower_bound:
        trust_key(context, buffer, _kth_waiting_key(context, buffer))
        count = _drop_failing(context, buffer)
    if k and count > max(may_remain, k + k // 2 + 2):
        n_verified = _verify_best(context, buffer, 0, _kth_waiting_key(context, buffer))
        count = _drop_failing(context, buffer)
    if count > may_remain:
        _verify_waiting(context, buffer, 0)
        n_verified += count
    if (
        may_remain and n_verified
    ):  # Otherwise the query is finished, or its threshold is up to date.
        _follow_cutoff(context, buffer)
        charge_budget(context, buffer, n_verified)


@inline
def close_buffer(context: Any, buffer: int) -> None:
    _make_room(context, buffer, 0)


@inline
def offer(context: Any, buffer: int, key: int, position: int) -> None:
    """Take the prototype at this position as a candidate, if it passes the threshold and the filter."""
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
