"""What happens to the pairs that pass a screen: they wait, and the last standing are verified.

Each query in flight has a slot. Its gate is the worst key that can still reach the top k. It
tightens from the k best verified distances and, unless the screen is eager, from the k best keys.
An eager screen's keys bound a distance loosely or on one side, so a key among the k best is
verified at once instead.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._kernels.bounds import OPEN, SHUT, Bound, gate_at, reach_of
from fastproto._kernels.dots import byte_squares
from fastproto._kernels.exact import SQUARED, Norm, distance, length_of
from fastproto._kernels.rows import Rows, prefetch_code, prefetch_row
from fastproto._kernels.topk import push, replace_largest
from fastproto._runtime.jit import inline, serial, widened
from fastproto._runtime.references import contents_of

_POSITION = 0xFFFFFFFF
_PREFETCH_AHEAD = 4


class Job(NamedTuple):
    """Some queries against some prototypes."""

    norm: Norm
    queries: Rows
    prototypes: Rows
    ids: Any  # int64 (n,): the index to report for each prototype row
    skip: Any  # int64 (m,): the index that each query leaves out, or -1
    sign: Any  # 1.0 for nearest, -1.0 for furthest
    scores: Any  # float64 (parts, m, k): heaps, one for each part of the prototypes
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
    states: Any  # int64 (slots, 6), by the columns below
    keys: Any  # int32 (slots, k): a heap of the best keys
    waiting: Any  # int64 (slots, capacity): key << 32 | packed position


_QUERY, _PART, _COUNT, _SPENT, _FINER_GATE, _SKIP = range(6)


def slot_bytes(k: int, capacity: int) -> int:
    return 52 + 4 * k + 8 * capacity


def make_slots(count: int, k: int, capacity: int) -> Slots:
    return Slots(
        np.empty(count, np.int32),
        np.empty((count, 6), np.int64),
        np.empty((count, k), np.int32),
        np.empty((count, capacity), np.int64),
    )


# The functions below take `shared`, which is `address_of((job, screen, slots))`.


@serial
def _tighten(shared: Any, slot: int) -> None:
    """Bring the gates up to date with the worst verified distance."""
    job, screen, slots = contents_of(shared)
    query, finer = slots.states[slot, _QUERY], screen.finer
    worst = job.scores[slots.states[slot, _PART], query, 0]
    if worst < math.inf:
        length = length_of(job.norm, abs(worst))
        reach = screen.bound.scale * max(0.0, length + job.sign * screen.margins[query])
        gate = gate_at(screen.bound, screen.sizes[query], job.sign, reach)
        slots.gates[slot] = min(slots.gates[slot], gate)
        if len(finer.prototypes):
            gate = gate_at(finer.bound, finer.sizes[query], job.sign, finer.bound.scale * length)
            slots.states[slot, _FINER_GATE] = gate


@inline
def open_slot(shared: Any, slot: int, part: int, query: int) -> None:
    job, screen, slots = contents_of(shared)
    state = slots.states[slot]
    state[_SKIP] = job.skip[query]
    state[_QUERY], state[_PART], state[_FINER_GATE] = query, part, OPEN
    state[_COUNT] = state[_SPENT] = 0
    slots.gates[slot] = SHUT if screen.gave_up[query] else OPEN
    for place in range(slots.keys.shape[1]):
        slots.keys[slot, place] = OPEN
    _tighten(shared, slot)


@inline
def spend(shared: Any, slot: int, checks: int) -> None:
    _, screen, slots = contents_of(shared)
    slots.states[slot, _SPENT] += checks
    if slots.states[slot, _SPENT] > screen.budget:
        screen.gave_up[slots.states[slot, _QUERY]] = True
        slots.gates[slot] = SHUT


@inline
def _verify(shared: Any, slot: int, at: int) -> bool:
    """Whether the prototype at this packed position enters the query's top k."""
    job, screen, slots = contents_of(shared)
    query, part, finer = slots.states[slot, _QUERY], slots.states[slot, _PART], screen.finer
    found = -1.0
    if len(finer.prototypes):
        total = byte_squares(finer.queries, query, finer.prototypes, at)
        if (total if job.sign > 0.0 else ~total) > slots.states[slot, _FINER_GATE]:
            return False
        if finer.lossless and finer.sizes[query] == 0.0:  # float64 would find this same integer.
            found = float(total) if job.norm.report == SQUARED else math.sqrt(total)
    row = widened(screen.order[at])
    if found < 0.0:
        found = distance(job.norm, job.queries, query, job.prototypes, row)
    scores, score = job.scores[part, query], job.sign * found
    return score <= scores[0] and push(scores, job.indices[part, query], score, job.ids[row])


@inline
def _prefetch(shared: Any, at: int) -> None:
    job, screen, _ = contents_of(shared)
    if len(screen.finer.prototypes):
        prefetch_code(screen.finer.prototypes, at)
    else:
        prefetch_row(job.prototypes, widened(screen.order[at]))


@serial
def _verify_waiting(shared: Any, slot: int, first: int) -> None:
    slots = contents_of(shared)[2]
    waiting, count, improved = slots.waiting[slot], slots.states[slot, _COUNT], False
    for place in range(first - _PREFETCH_AHEAD, count):
        if place + _PREFETCH_AHEAD < count:
            _prefetch(shared, waiting[place + _PREFETCH_AHEAD] & _POSITION)
        if place >= first:
            improved |= _verify(shared, slot, waiting[place] & _POSITION)
    slots.states[slot, _COUNT] = first
    if improved:
        _tighten(shared, slot)


@serial
def settle(shared: Any, slot: int, allowed: int) -> None:
    """Drop the waiting pairs that fail the gate; verify the rest if more than `allowed` remain."""
    slots = contents_of(shared)[2]
    waiting, gate, count = slots.waiting[slot], slots.gates[slot], 0
    for place in range(slots.states[slot, _COUNT]):
        entry = waiting[place]
        waiting[count] = entry
        count += entry >> 32 <= gate
    slots.states[slot, _COUNT] = count
    if count > allowed:
        _verify_waiting(shared, slot, widened(0))
        spend(shared, slot, count if allowed else 0)


@serial
def _follow_up(shared: Any, slot: int, key: int) -> None:
    """For a newly waiting pair whose key is among the k best."""
    job, screen, slots = contents_of(shared)
    keys = slots.keys[slot]
    replace_largest(keys, key)
    if screen.eager:
        _verify_waiting(shared, slot, slots.states[slot, _COUNT] - 1)
        spend(shared, slot, widened(1))
    elif keys[0] < slots.gates[slot]:
        size = screen.sizes[slots.states[slot, _QUERY]]
        reach = reach_of(screen.bound, size, job.sign, keys[0])
        slots.gates[slot] = min(slots.gates[slot], gate_at(screen.bound, size, job.sign, reach))


@inline
def offer(shared: Any, slot: int, key: int, at: int) -> None:
    """Take the prototype at packed position `at` as a candidate, if it still passes."""
    job, screen, slots = contents_of(shared)
    if key > slots.gates[slot] or at >= len(screen.order):
        return
    state = slots.states[slot]
    if state[_SKIP] >= 0 and state[_SKIP] == job.ids[screen.order[at]]:
        return
    slots.waiting[slot, state[_COUNT]] = key << 32 | at
    state[_COUNT] += 1
    if key < slots.keys[slot, 0]:
        _follow_up(shared, slot, key)
    if state[_COUNT] == slots.waiting.shape[1]:
        settle(shared, slot, state[_COUNT] // 2)
