"""The contract for a predictor: a fitted classifier's arithmetic, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.votes import least_column
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.reducers.decisions import ByDistances


def in_chunks(table: Table, rows: int, compute: Callable[[Table, Run], Array], run: Run) -> Array:
    """The results for consecutive chunks of so many rows, joined."""
    if len(table) <= rows:
        return compute(table, run)
    result = np.empty(0)
    for span in run.spans(len(table), rows):
        piece = compute(table.chunk(span), run)
        if span.start == 0:
            shape = (len(table), *piece.shape[1:])
            refuse_oversized(shape, piece.itemsize, "Pass the rows in batches.")
            result = np.empty(shape, piece.dtype)
        result[span] = piece
    return result


class Predictor:
    """Classes go by their numbers here."""

    n_classes: int
    allows_nan = False  # in the queries

    def chunk_rows(self, table: Table) -> int:
        """By default a chunk is read once, so it should stay in cache."""
        return max(1, TUNING.stream_bytes // (8 * max(table.width, self.n_classes)))

    def distances(self, chunk: Table, run: Run) -> Array:
        """(rows, classes); infinite for a class that has no rows."""
        raise NotImplementedError

    def winners(self, chunk: Table, run: Run) -> Array:
        return least_column(self.distances(chunk, run), run.workers)

    def judge(self, chunk: Table, run: Run) -> ByDistances:
        return ByDistances.of(self.distances(chunk, run), run)

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> ByDistances:
        """For unweighted training rows of these classes, each as if it had not been fitted.

        A row that only a real refit can settle is UNDECIDED.
        """
        raise NotImplementedError

    def with_moments(self, moments: Any) -> "Predictor":
        """The same rule for other moments, with any estimated metric or ridge as it is here."""
        raise NotImplementedError

    def predict(self, table: Table, run: Run) -> Array:
        """`winners`, for any number of rows."""
        if len(table) == 1:  # Sizing the chunks could be a twentieth of the call.
            return self.winners(table, run)
        return in_chunks(table, self.chunk_rows(table), self.winners, run)

    def leave_one_out(
        self, table: Table, class_numbers: Array, run: Run
    ) -> Iterator[tuple[slice, ByDistances]]:
        """`left_out`, for any number of rows."""
        for span in run.spans(len(table), self.chunk_rows(table)):
            yield span, self.left_out(table.chunk(span), class_numbers[span], run)
