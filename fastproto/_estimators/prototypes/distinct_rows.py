"""Training rows in a form that is the same for any order, and for copies as for weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
from numba import types

from fastproto._data.arrays import scaled_below_one
from fastproto._data.labels import Labels
from fastproto._data.rows import Rows, as_rows, read
from fastproto._data.table import Table, split_rows
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.ir import I64, Emitter, Value, Variable, emitted
from fastproto._jit.parallel import Kernel, task_rows

_LANES = 8  # The same on every processor, so that the fingerprints are too.
_ODD_MULTIPLIERS = (-0x61C8864680B583EB, 0x2545F4914F6CDD1D)


def _mixed(bits: Value) -> Value:
    """A bijective hash, in which every output bit depends on every input bit."""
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
    """Hash each row. Two different rows collide with a chance of about 2^-64."""
    out = np.empty(len(block), np.int64)
    (n_tasks, step) = split_rows(block, workers, passes=4)
    _take_fingerprints(n_tasks, workers, as_rows(block), step, out)
    return out


@dataclasses.dataclass(frozen=True, eq=False)
class DistinctRows:
    """Some of a table's rows, which stay where they are. They are by class, and then at random."""

    table: Table
    indices: Array
    class_numbers: Array
    weights: Array  # Their mean is about 1.
    n_classes: int

    @classmethod
    def of(
        cls,
        table: Table,
        labels: Labels,
        weights: Array | None,
        random: np.random.Generator,
        run: Run,
    ) -> DistinctRows:
        """Copies of a row that have one label become one row, with all their weight.

        So no copy of a held-out row stays in training, and no two k-means centres start together.
        """
        keys = np.concatenate([fingerprints(block, run.workers) for _, block in table.blocks(run)])
        weights = np.ones(len(table)) if weights is None else weights
        weights = scaled_below_one(weights)
        order = np.lexsort((weights, keys, labels.class_numbers))
        order = order[weights[order] > 0]
        keys, numbers = keys[order], labels.class_numbers[order].astype(np.int64)
        firsts = np.flatnonzero(np.append(True, (np.diff(keys) != 0) | (np.diff(numbers) != 0)))
        totals = np.add.reduceat(weights[order], firsts)
        rows = cls(
            table, order[firsts], numbers[firsts], totals / totals.mean(), len(labels.classes)
        )
        return rows.take(np.lexsort((random.permutation(len(rows)), rows.class_numbers)))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def class_sizes(self) -> Array:
        return np.bincount(self.class_numbers, minlength=self.n_classes)

    @property
    def ranks(self) -> Array:
        """Each row's place within its class."""
        return np.arange(len(self)) - np.searchsorted(self.class_numbers, self.class_numbers)

    def take(self, places: Array | slice) -> DistinctRows:
        fields = (each[places] for each in (self.indices, self.class_numbers, self.weights))
        indices, class_numbers, weights = fields
        return DistinctRows(self.table, indices, class_numbers, weights, self.n_classes)

    def without_empty_classes(self) -> tuple[DistinctRows, Array]:
        """The same rows under new class numbers, and the old number of each new one."""
        present, numbers = np.unique(self.class_numbers, return_inverse=True)
        return dataclasses.replace(self, class_numbers=numbers, n_classes=len(present)), present

    def sample(self, most: Array) -> DistinctRows:
        """Up to so many rows of each class."""
        return self.take(self.ranks < most[self.class_numbers])

    def values(self, run: Run) -> Array:
        return self.table.block(self.indices, run)

    def chunks(self, run: Run) -> Iterator[DistinctRows]:
        """Chunks whose size does not depend on the table's type, so that no rounding does."""
        step = TUNING.chunk_bytes // (8 * max(8, self.table.width))
        return map(self.take, run.spans(len(self), step))
