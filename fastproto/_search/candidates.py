"""What a screened engine does with the pairs that pass a gate, which are its candidates.

Each query in flight has a *slot*, where its candidates wait. Most of them will fail the gate once
it has tightened, so only those that still pass at the end, or when the slot fills, are verified.
The k with the best keys go first, since their distances rule out many of the others.

A gate tightens from the collector's cutoff. If the collector wants only the best k, it also
tightens from the k best keys, with no float64 work. But a *one-sided* screen's key does not prove
that a pair is near. There, candidates are verified as soon as a few have got among the k best keys.

An engine's kernel calls `open_slot`, then `offer` and `update_gate` as it finds candidates, and
last `close_slot`. Each takes `context`, which is `address_of((job, gating, for_worker(slots)))`.
"""

import math
from typing import Any

from fastproto._data.rows import prefetch
from fastproto._dense.distances import distance, length_of
from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.records import contents_of
from fastproto._search.codes.bounds import OPEN, SHUT, worst_key, worst_length
from fastproto._search.codes.dots import byte_squares
from fastproto._search.collectors.collector import cutoff, keep
from fastproto._search.filters import allows
from fastproto._search.selection import fill_keys, insert_key, select
from fastproto._search.slots import (
    CHECKS,
    FIRST_NEW,
    N_PROMISING,
    N_WAITING,
    PART,
    QUERY,
    SECOND_GATE,
    TRUSTED_KEY,
)

_POSITION = 0xFFFFFFFF  # A waiting candidate is `key << 32 | position`.
_PREFETCH_AHEAD = 4


@serial
def _follow_cutoff(context: Any, slot: int) -> None:
    """Tighten the gates to the collector's cutoff."""
    job, gating, slots = contents_of(context)
    query, second = slots.states[slot, QUERY], gating.second
    score = cutoff(job.collector, slots.states[slot, PART], query)
    if score < math.inf:
        length = length_of(job.metric, query, job.sign * score)
        scaled = gating.bound.scale * max(0.0, length + job.sign * gating.margins[query])
        gate = worst_key(gating.bound, gating.error_scales[query], job.sign, scaled)
        slots.gates[slot] = min(slots.gates[slot], gate)
        if len(second.prototypes):
            scaled = second.bound.scale * length
            gate = worst_key(second.bound, second.error_scales[query], job.sign, scaled)
            slots.states[slot, SECOND_GATE] = gate


@serial
def trust_key(context: Any, slot: int, key: int) -> None:
    """Tighten the gate, given that k pairs which the filter allows have this key or a better."""
    job, gating, slots = contents_of(context)
    slots.states[slot, TRUSTED_KEY] = key
    error_scale = gating.error_scales[slots.states[slot, QUERY]]
    length = worst_length(gating.bound, error_scale, job.sign, key)
    gate = worst_key(gating.bound, error_scale, job.sign, length)
    slots.gates[slot] = min(slots.gates[slot], gate)


@inline
def open_slot(context: Any, slot: int, part: int, query: int) -> None:
    _, gating, slots = contents_of(context)
    state = slots.states[slot]
    state[QUERY], state[PART], state[N_WAITING], state[CHECKS] = query, part, 0, 0
    state[SECOND_GATE], state[TRUSTED_KEY], state[FIRST_NEW], state[N_PROMISING] = OPEN, OPEN, 0, 0
    slots.gates[slot] = SHUT if gating.gave_up[query] else OPEN
    fill_keys(slots.best_keys[slot], OPEN)
    _follow_cutoff(context, slot)


@inline
def count_checks(context: Any, slot: int, checks: int) -> None:
    """Give the query up if this takes it past its budget."""
    _, gating, slots = contents_of(context)
    slots.states[slot, CHECKS] += checks
    slots.launch_checks[0] += checks
    if slots.states[slot, CHECKS] > gating.check_budget:
        gating.gave_up[slots.states[slot, QUERY]] = True
        slots.gates[slot] = SHUT


@inline
def _verify(context: Any, slot: int, position: int) -> float:
    """A candidate's exact distance, or NaN if the second screen rules it out."""
    job, gating, slots = contents_of(context)
    query, second = slots.states[slot, QUERY], gating.second
    if len(second.prototypes):
        total = byte_squares(second.queries, query, second.prototypes, position)
        if (total if job.sign > 0.0 else ~total) > slots.states[slot, SECOND_GATE]:
            return math.nan
        if second.is_exact and second.error_scales[query] == 0.0:
            return float(total) if second.is_squared else math.sqrt(total)
    row = as_int64(gating.order[position])
    return distance(job.metric, job.queries, query, job.prototypes, row)


@inline
def _prefetch_candidate(context: Any, position: int) -> None:
    job, gating, _ = contents_of(context)
    if len(gating.second.prototypes):
        prefetch(gating.second.prototypes, position)
    else:
        prefetch(job.prototypes.raw, as_int64(gating.order[position]))


@serial
def _verify_waiting(context: Any, slot: int, first: int) -> None:
    """Verify the waiting candidates from `first` on."""
    job, _, slots = contents_of(context)
    state, waiting, batch = slots.states[slot], slots.waiting[slot], slots.batches
    worst, n_waiting, count = cutoff(job.collector, state[PART], state[QUERY]), state[N_WAITING], 0
    for place in range(first - _PREFETCH_AHEAD, n_waiting):
        if place + _PREFETCH_AHEAD < n_waiting:
            _prefetch_candidate(context, waiting[place + _PREFETCH_AHEAD] & _POSITION)
        if place >= first:
            position = waiting[place] & _POSITION
            score = job.sign * _verify(context, slot, position)
            if score <= worst:
                batch.scores[count], batch.ids[count] = score, job.ids[position]
                count += 1
    state[N_WAITING] = first
    if count:
        keep(job.collector, state[PART], state[QUERY], batch, count)


@serial
def _verify_best(context: Any, slot: int, first: int, last_key: int) -> int:
    """Verify the candidates from `first` on whose keys are this good, and return their number."""
    slots = contents_of(context)[2]
    state, waiting = slots.states[slot], slots.waiting[slot]
    n_waiting, n_left = state[N_WAITING], first
    for place in range(first, n_waiting):  # The best go to the end.
        entry = waiting[place]
        waiting[place], waiting[n_left] = waiting[n_left], entry
        n_left += entry >> 32 > last_key
    _verify_waiting(context, slot, n_left)
    _follow_cutoff(context, slot)
    state[FIRST_NEW], state[N_PROMISING] = n_left, 0
    return n_waiting - n_left


@inline
def update_gate(context: Any, slot: int) -> None:
    """Tighten the gate from the keys that have been offered since the last call."""
    _, gating, slots = contents_of(context)
    if slots.kth < 0:
        return
    state, key = slots.states[slot], as_int64(slots.best_keys[slot, slots.kth])
    if not gating.is_one_sided:
        if key < state[TRUSTED_KEY]:
            trust_key(context, slot, key)
    elif state[N_PROMISING] > slots.kth // 2:  # Rows that are fetched together arrive sooner.
        count_checks(context, slot, _verify_best(context, slot, state[FIRST_NEW], key))


@inline
def _drop_failing(context: Any, slot: int) -> int:
    """Drop the candidates that now fail the gate. Returns how many are left."""
    slots = contents_of(context)[2]
    state, waiting, gate, count = slots.states[slot], slots.waiting[slot], slots.gates[slot], 0
    for place in range(state[N_WAITING]):
        entry = waiting[place]
        waiting[count] = entry
        count += entry >> 32 <= gate
    state[N_WAITING], state[FIRST_NEW] = count, 0
    return count


@serial
def _kth_waiting_key(context: Any, slot: int) -> int:
    """More than k candidates must be waiting."""
    job, _, slots = contents_of(context)
    waiting, kth_key = slots.waiting[slot], SHUT
    select(waiting[: slots.states[slot, N_WAITING]], job.rank)
    for place in range(job.rank):
        kth_key = max(kth_key, waiting[place] >> 32)
    return kth_key


@serial
def _make_room(context: Any, slot: int, may_remain: int) -> None:
    """Drop and verify candidates until no more than so many wait."""
    job, gating, slots = contents_of(context)
    update_gate(context, slot)
    k, count, checks = job.rank, _drop_failing(context, slot), 0
    if slots.kth < 0 and 0 < k < count and not gating.is_one_sided:
        trust_key(context, slot, _kth_waiting_key(context, slot))
        count = _drop_failing(context, slot)
    if k and count > max(may_remain, k + k // 2 + 2):
        checks = _verify_best(context, slot, 0, _kth_waiting_key(context, slot))
        count = _drop_failing(context, slot)
    if count > may_remain:
        _verify_waiting(context, slot, 0)
        checks += count
    if may_remain and checks:  # Otherwise the query is finished, or its gate is up to date.
        _follow_cutoff(context, slot)
        count_checks(context, slot, checks)


@inline
def close_slot(context: Any, slot: int) -> None:
    _make_room(context, slot, 0)


@inline
def offer(context: Any, slot: int, key: int, position: int) -> None:
    """Take the prototype at this position as a candidate, if it passes the gate and the filter."""
    job, gating, slots = contents_of(context)
    is_padding = position >= len(gating.order)
    if key > slots.gates[slot] or is_padding:
        return
    state = slots.states[slot]
    if not allows(job.row_filter, state[QUERY], job.ids[position]):
        slots.launch_checks[0] += 1  # Masses of hidden rows may be near, and make a step slow.
        return
    slots.waiting[slot, state[N_WAITING]] = key << 32 | position
    state[N_WAITING] += 1
    if slots.kth >= 0:
        state[N_PROMISING] += key < slots.best_keys[slot, slots.kth]
        insert_key(slots.best_keys[slot], key)
    if state[N_WAITING] == slots.waiting.shape[1]:
        _make_room(context, slot, state[N_WAITING] // 2)
