"""A 64-bit number for each row, which depends on its values and not on their type."""

import numpy as np
from numba import types

from fastproto._data.rows import Rows, as_rows, read
from fastproto._data.table import split_rows
from fastproto._jit.ir import I64, Emitter, Value, Variable, emitted
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel, task_rows

_LANES = 8  # The same on every processor, so that the fingerprints are too.
_ODD_MULTIPLIERS = (-0x61C8864680B583EB, 0x2545F4914F6CDD1D)


def _mixed(bits: Value) -> Value:
    """One to one, and every bit of the result depends on every bit given."""
    for multiplier in _ODD_MULTIPLIERS:
        bits = (bits ^ (bits >> 32 & 0xFFFFFFFF)) * multiplier
    return bits ^ (bits >> 32 & 0xFFFFFFFF)


@emitted(types.int64)
def _fingerprint(e: Emitter, rows: Rows, index: Value) -> Value:
    states = {lanes: Variable(e.constant(1, I64, lanes)) for lanes in (_LANES, 1)}
    for at, lanes in e.spans(rows.width, tuple(states)):
        cells = read(e, rows, index, at, lanes) + 0.0  # That turns -0.0 into 0.0.
        states[lanes].value = _mixed(states[lanes].value ^ cells.view(I64))
    return states[_LANES].value.fold(lambda a, b: _mixed(a) + b) ^ _mixed(states[1].value)


@Kernel
def _take_fingerprints(task: int, worker: int, rows: Rows, step: int, out: Array) -> None:
    for row in task_rows(task, step, len(out)):
        out[row] = _fingerprint(rows, row)


def fingerprints(block: Array, workers: int) -> Array:
    """Two different rows have the same one with a chance of about 2^-64."""
    out, (n_tasks, step) = np.empty(len(block), np.int64), split_rows(block, workers, passes=4)
    _take_fingerprints(n_tasks, workers, as_rows(block), step, out)
    return out
