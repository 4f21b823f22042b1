"""The contract for a predictor: a fitted classifier's arithmetic, a chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.votes import least_column
from fastproto._jit import TUNING, Array, Run
from fastproto._jit.memory import refuse_oversized
from fastproto._search.reducers.reducer import ByDistances

BATCH_ADVICE = "Pass the rows in batches."


def joined_chunks(pieces: Iterable[tuple[Any, Array]], count: int) -> Array:
    """One array from the results for consecutive spans of so many rows."""
    result = np.empty(0)
    for span, piece in pieces:
        if len(piece) == count:
            result = piece
            continue
        if span.start == 0:
            shape = (count, *piece.shape[1:])
            refuse_oversized(shape, piece.itemsize, BATCH_ADVICE)
            result = np.empty(shape, piece.dtype)
        result[span] = piece
    return result


def in_chunks(table: Table, rows: int, compute: Callable[[Table, Run], Array], run: Run) -> Array:
    """The results for consecutive chunks of so many rows, joined."""
    if len(table) <= rows:
        return compute(table, run)
    spans = run.spans(len(table), rows)
    return joined_chunks(((span, compute(table.chunk(span), run)) for span in spans), len(table))


class Predictor:
    """Classes go by their numbers here."""

    n_classes: int
    allows_nan = False  # in the queries

    def chunk_rows(self, table: Table) -> int:
        """By default a chunk is read once, so it should stay in cache."""
        return max(1, TUNING.stream_bytes // (8 * max(table.width, self.n_classes)))

    def distances(self, chunk: Table, run: Run) -> Array:
        """(rows, classes) distances, which are infinite for a class that has no rows."""
        raise NotImplementedError

    def winners(self, chunk: Table, run: Run) -> Array:
        return least_column(self.distances(chunk, run), run.workers)

    def decide(self, chunk: Table, run: Run) -> ByDistances:
        return ByDistances.of(self.distances(chunk, run), run)

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> ByDistances:
        """Classify unweighted training rows, each as if it had been left out of the fit.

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
