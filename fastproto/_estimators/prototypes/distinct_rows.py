"""Training rows in a form that is the same for any order, and for copies as for weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from fastproto._data.labels import Labels
from fastproto._data.table import Table
from fastproto._dense.fingerprints import fingerprints
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING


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
        weights = np.ldexp(weights, -np.frexp(weights.max())[1])  # So that no sum overflows.
        order = np.lexsort((keys, labels.class_numbers))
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
        """Their size does not depend on the table's type, so neither does any rounding."""
        step = TUNING.chunk_bytes // (8 * max(8, self.table.width))
        return map(self.take, run.spans(len(self), step))
