"""What happens to the pairs that pass a screen: they wait, and the last standing are verified.

Each query in flight has a slot. Its gate is the worst key that can still reach the top k, and
tightens from the k best keys seen and from the k best verified distances.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._kernels.bounds import OPEN, Bound, gate_at, reach_of
from fastproto._kernels.exact import Norm, distance, length_of
from fastproto._kernels.rows import Rows, prefetch_row
from fastproto._kernels.topk import push, replace_largest
from fastproto._runtime.jit import inline, serial

_ROW = 0xFFFFFFFF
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


class Screen(NamedTuple):
    bound: Bound
    sizes: Any  # float64 (m,): what each query's slacks grow with; inf where it has no code
    order: Any  # int32 (n,): the prototype row at each packed position


class Slots(NamedTuple):
    gates: Any  # int32 (slots,)
    counts: Any  # int32 (slots,)
    keys: Any  # int32 (slots, k): a heap of the best keys
    waiting: Any  # int64 (slots, capacity): key << 32 | prototype row


def slot_bytes(k: int) -> int:
    return 8 + 4 * k + 8 * _capacity(k)


def _capacity(k: int) -> int:
    return 3 * k + 32


def make_slots(count: int, k: int) -> Slots:
    return Slots(
        np.empty(count, np.int32),
        np.empty(count, np.int32),
        np.empty((count, k), np.int32),
        np.empty((count, _capacity(k)), np.int64),
    )


@inline
def _verified_gate(job: Job, screen: Screen, part: int, query: int) -> int:
    worst = job.scores[part, query, 0]
    if worst == math.inf:
        return OPEN
    reach = screen.bound.scale * length_of(job.norm, abs(worst))
    return gate_at(screen.bound, screen.sizes[query], job.sign, reach)


@inline
def open_slot(job: Job, screen: Screen, slots: Slots, slot: int, part: int, query: int) -> None:
    slots.gates[slot] = _verified_gate(job, screen, part, query)
    slots.counts[slot] = 0
    for place in range(slots.keys.shape[1]):
        slots.keys[slot, place] = OPEN


@serial
def settle(
    job: Job, screen: Screen, slots: Slots, slot: int, part: int, query: int, allowed: int
) -> None:
    """Drop the waiting pairs that fail the gate; verify the rest if more than `allowed` remain."""
    waiting, gate, count = slots.waiting[slot], slots.gates[slot], 0
    for place in range(slots.counts[slot]):
        entry = waiting[place]
        waiting[count] = entry
        count += entry >> 32 <= gate
    slots.counts[slot] = count
    if count <= allowed:
        return
    slots.counts[slot] = 0
    scores, indices = job.scores[part, query], job.indices[part, query]
    for place in range(-_PREFETCH_AHEAD, count):
        if place + _PREFETCH_AHEAD < count:
            prefetch_row(job.prototypes, waiting[place + _PREFETCH_AHEAD] & _ROW)
        if place >= 0:
            row = waiting[place] & _ROW
            score = job.sign * distance(job.norm, job.queries, query, job.prototypes, row)
            push(scores, indices, score, job.ids[row])
    slots.gates[slot] = min(gate, _verified_gate(job, screen, part, query))


@inline
def offer(
    job: Job, screen: Screen, slots: Slots, slot: int, part: int, query: int, key: int, at: int
) -> None:
    """Take the prototype at packed position `at` as a candidate, if it still passes."""
    if key > slots.gates[slot] or at >= len(screen.order):
        return
    row = np.int64(screen.order[at])
    if job.skip[query] >= 0 and job.skip[query] == job.ids[row]:
        return
    count = slots.counts[slot]
    slots.waiting[slot, count] = np.int64(key) << 32 | row
    slots.counts[slot] = count + 1
    keys = slots.keys[slot]
    if key < keys[0]:
        replace_largest(keys, key)
        if keys[0] < slots.gates[slot]:
            reach = reach_of(screen.bound, screen.sizes[query], job.sign, keys[0])
            gate = gate_at(screen.bound, screen.sizes[query], job.sign, reach)
            slots.gates[slot] = min(slots.gates[slot], gate)
    if count + 1 == slots.waiting.shape[1]:
        settle(job, screen, slots, slot, part, query, count // 2)
