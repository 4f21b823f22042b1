"""What happens to the pairs that pass a screen: they wait, and the last standing are verified.

Each query in flight has a slot. Its gate is the worst key that can still reach the top k. It
tightens from the k best verified distances and, unless the screen is eager, from the k best keys.
An eager screen's keys bound a distance loosely or on one side, so a key among the k best is
verified at once instead.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.records import contents_of
from fastproto._jit.run import round_up
from fastproto._kernels.bounds import OPEN, SHUT, Bound, gate_at, reach_of
from fastproto._kernels.dots import byte_squares
from fastproto._kernels.exact import SQUARED, Norm, length_of, quick_distance
from fastproto._kernels.rows import Rows, prefetch_code, prefetch_row
from fastproto._kernels.topk import (
    KEY_BLOCK,
    Batch,
    absorb,
    fill_keys,
    insert_key,
    make_batches,
    select,
)

_POSITION = 0xFFFFFFFF
_PREFETCH_AHEAD = 4


class Job(NamedTuple):
    """Some queries against some prototypes."""

    norm: Norm
    queries: Rows
    prototypes: Rows
    ids: Any  # int64 (n,): the index to report for each prototype, in the engine's packed order
    skip: Any  # int64 (m,): the index that each query leaves out, or -1
    sign: Any  # 1.0 for nearest, -1.0 for furthest
    scores: Any  # float64 (parts, m, k): sorted lists, one for each part of the prototypes
    indices: Any  # int64 (parts, m, k)


class Finer(NamedTuple):
    """A second screen, on byte codes of whole rows, between the tile and float64."""

    bound: Bound = Bound(1.0, 2.0, 1.0, True, 0.0, 0.0)
    prototypes: Any = np.empty((0, 1, 1), np.int32)  # in packed order; none without this stage
    lossless: Any = False  # whether the prototypes' codes are the rows themselves
    queries: Any = np.empty((0, 1, 1), np.int32)
    sizes: Any = np.empty(0)


class Screen(NamedTuple):
    bound: Bound
    sizes: Any  # float64 (m,): what each query's slacks grow with; inf where it has no code
    margins: Any  # float64 (m,): distance that may have been lost before the rows were coded
    order: Any  # int32 (n,): the prototype row at each packed position
    eager: Any
    budget: Any  # the checks that a query may take in one task
    gave_up: Any  # bool (m,): the queries that overran it, and are left to another engine
    finer: Finer


class Slots(NamedTuple):
    gates: Any  # int32 (slots,)
    states: Any  # int64 (slots, 7), by the columns below
    keys: Any  # int32 (slots, whole blocks): the best keys, ascending
    waiting: Any  # int64 (slots, capacity): key << 32 | packed position
    kth: Any  # the place in `keys` of the k-th best, or -1 where keys are not kept
    batches: Batch


_QUERY, _PART, _COUNT, _SPENT, _FINER_GATE, _SKIP, _USED_KEY = range(7)
_MOST_KEYS = 64  # For a greater k it is quicker to select among the waiting pairs now and then.


def slot_bytes(k: int, capacity: int) -> int:
    return 128 + 4 * k + 8 * capacity


def make_slots(workers: int, each: int, k: int, capacity: int) -> Slots:
    count, kept = workers * each, k if k <= _MOST_KEYS else 0
    return Slots(
        np.empty(count, np.int32),
        np.empty((count, 7), np.int64),
        np.empty((count, round_up(kept, KEY_BLOCK)), np.int32),
        np.empty((count, capacity), np.int64),
        kept - 1,
        make_batches(workers, capacity),
    )


@inline
def for_worker(slots: Slots, worker: int) -> Slots:
    batch = Batch(slots.batches.scores[worker], slots.batches.indices[worker])
    return Slots(slots.gates, slots.states, slots.keys, slots.waiting, slots.kth, batch)


# The functions below take `shared`, which is `address_of((job, screen, for_worker(slots)))`.


@serial
def _tighten(shared: Any, slot: int) -> None:
    """Bring the gates up to date with the worst verified distance."""
    job, screen, slots = contents_of(shared)
    query, finer = slots.states[slot, _QUERY], screen.finer
    worst = job.scores[slots.states[slot, _PART], query, -1]
    if worst < math.inf:
        length = length_of(job.norm, abs(worst))
        reach = screen.bound.scale * max(0.0, length + job.sign * screen.margins[query])
        gate = gate_at(screen.bound, screen.sizes[query], job.sign, reach)
        slots.gates[slot] = min(slots.gates[slot], gate)
        if len(finer.prototypes):
            gate = gate_at(finer.bound, finer.sizes[query], job.sign, finer.bound.scale * length)
            slots.states[slot, _FINER_GATE] = gate


@serial
def trust_key(shared: Any, slot: int, key: int) -> None:
    """Tighten the gate, given that k pairs have this key or a better one."""
    job, screen, slots = contents_of(shared)
    slots.states[slot, _USED_KEY], size = key, screen.sizes[slots.states[slot, _QUERY]]
    reach = reach_of(screen.bound, size, job.sign, key)
    slots.gates[slot] = min(slots.gates[slot], gate_at(screen.bound, size, job.sign, reach))


@inline
def review(shared: Any, slot: int) -> None:
    """Call after some offers: it brings the gate up to date with their keys."""
    _, screen, slots = contents_of(shared)
    if slots.kth >= 0 and not screen.eager:
        key = as_int64(slots.keys[slot, slots.kth])
        if key < slots.states[slot, _USED_KEY]:
            trust_key(shared, slot, key)


@inline
def open_slot(shared: Any, slot: int, part: int, query: int) -> None:
    job, screen, slots = contents_of(shared)
    state = slots.states[slot]
    state[_QUERY], state[_PART], state[_SKIP] = query, part, job.skip[query]
    state[_COUNT], state[_SPENT], state[_FINER_GATE], state[_USED_KEY] = 0, 0, OPEN, OPEN
    slots.gates[slot] = SHUT if screen.gave_up[query] else OPEN
    fill_keys(slots.keys[slot], OPEN)
    _tighten(shared, slot)


@inline
def spend(shared: Any, slot: int, checks: int) -> None:
    _, screen, slots = contents_of(shared)
    slots.states[slot, _SPENT] += checks
    if slots.states[slot, _SPENT] > screen.budget:
        screen.gave_up[slots.states[slot, _QUERY]] = True
        slots.gates[slot] = SHUT


@inline
def _measure(shared: Any, slot: int, at: int) -> float:
    """The distance to the prototype at this packed position, or NaN if its bytes rule it out."""
    job, screen, slots = contents_of(shared)
    query, finer = slots.states[slot, _QUERY], screen.finer
    if len(finer.prototypes):
        total = byte_squares(finer.queries, query, finer.prototypes, at)
        if (total if job.sign > 0.0 else ~total) > slots.states[slot, _FINER_GATE]:
            return math.nan
        if finer.lossless and finer.sizes[query] == 0.0:  # float64 would find this same integer.
            return float(total) if job.norm.report == SQUARED else math.sqrt(total)
    return quick_distance(job.norm, job.queries, query, job.prototypes, as_int64(screen.order[at]))


@inline
def _prefetch(shared: Any, at: int) -> None:
    job, screen, _ = contents_of(shared)
    if len(screen.finer.prototypes):
        prefetch_code(screen.finer.prototypes, at)
    else:
        prefetch_row(job.prototypes, as_int64(screen.order[at]))


@serial
def _verify_waiting(shared: Any, slot: int, first: int) -> int:
    """Returns how many of them were good enough to enter the top k."""
    job, screen, slots = contents_of(shared)
    state, waiting, batch, held = slots.states[slot], slots.waiting[slot], slots.batches, 0
    scores, count = job.scores[state[_PART], state[_QUERY]], state[_COUNT]
    for place in range(first - _PREFETCH_AHEAD, count):
        if place + _PREFETCH_AHEAD < count:
            _prefetch(shared, waiting[place + _PREFETCH_AHEAD] & _POSITION)
        if place >= first:
            at = waiting[place] & _POSITION
            score = job.sign * _measure(shared, slot, at)
            if score <= scores[-1]:
                batch.scores[held], batch.indices[held] = score, job.ids[at]
                held += 1
    state[_COUNT] = first
    if held:
        absorb(scores, job.indices[state[_PART], state[_QUERY]], batch, held)
    return held


@inline
def _review_waiting(shared: Any, slot: int) -> None:
    """Tighten the gate from the k best waiting pairs."""
    job, screen, slots = contents_of(shared)
    k, count = job.scores.shape[2], slots.states[slot, _COUNT]
    if count <= k:
        return
    waiting, worst = slots.waiting[slot], SHUT
    select(waiting[:count], k)
    for place in range(k):
        worst = max(worst, waiting[place] >> 32)
    if not screen.eager:
        trust_key(shared, slot, worst)
        return
    for place in range(min(k, count - k)):  # The best go to the end, to be verified now.
        waiting[place], waiting[count - 1 - place] = waiting[count - 1 - place], waiting[place]
    _verify_waiting(shared, slot, count - k)
    _tighten(shared, slot)
    spend(shared, slot, k)


@serial
def settle(shared: Any, slot: int, allowed: int) -> None:
    """Drop the waiting pairs that fail the gate; verify the rest if more than `allowed` remain.

    With 0 allowed the query is finished, and its gate is of no more use.
    """
    slots = contents_of(shared)[2]
    review(shared, slot)
    if slots.kth < 0:
        _review_waiting(shared, slot)
    waiting, gate, count = slots.waiting[slot], slots.gates[slot], 0
    for place in range(slots.states[slot, _COUNT]):
        entry = waiting[place]
        waiting[count] = entry
        count += entry >> 32 <= gate
    slots.states[slot, _COUNT] = count
    if count > allowed:
        _verify_waiting(shared, slot, 0)
        if allowed:
            _tighten(shared, slot)
            spend(shared, slot, count)


@inline
def offer(shared: Any, slot: int, key: int, at: int) -> None:
    """Take the prototype at packed position `at` as a candidate, if it still passes."""
    job, screen, slots = contents_of(shared)
    if key > slots.gates[slot] or at >= len(screen.order):
        return
    state = slots.states[slot]
    if state[_SKIP] >= 0 and state[_SKIP] == job.ids[at]:
        return
    slots.waiting[slot, state[_COUNT]] = key << 32 | at
    state[_COUNT] += 1
    if not screen.eager:
        insert_key(slots.keys[slot], key)
    elif slots.kth >= 0 and key < slots.keys[slot, slots.kth]:
        insert_key(slots.keys[slot], key)
        if _verify_waiting(shared, slot, state[_COUNT] - 1):
            _tighten(shared, slot)
        spend(shared, slot, 1)
    if state[_COUNT] == slots.waiting.shape[1]:
        settle(shared, slot, state[_COUNT] // 2)
