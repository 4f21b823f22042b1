"""The contract for taking small groups out of a model's moments, many groups at once."""

from typing import NamedTuple

import numpy as np

from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.reducers.decisions import ByDistances

# Subtracting is not trusted if what was there is more than so many times what remains.
MOST_CANCELLING = 1e3


class GroupBatch(NamedTuple):
    """Some whole groups, one after another."""

    table: Table
    class_numbers: Array  # int64
    weights: Array
    starts: Array  # where each group starts, and where the last ends

    @property
    def groups(self) -> Array:
        """Each row's, numbered from 0."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


class Downdater:
    def loads(self, sizes: Array) -> Array:
        """The share of one batch that each group takes. Past 1, it is better refitted."""
        raise NotImplementedError

    def judge(self, batch: GroupBatch, run: Run) -> ByDistances:
        """Each row without its group. It is UNDECIDED wherever a refit might say otherwise."""
        raise NotImplementedError
