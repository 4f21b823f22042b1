"""What a model makes of some rows, in whatever form its rule has that."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from fastproto._dense.margins import (
    DEVIANCES,
    DISTANCES,
    SQUARED_DISTANCES,
    score_margins,
    vote_margins,
)
from fastproto._dense.votes import Ballots, least_column, vote_shares, vote_winners
from fastproto._jit.memory import Array
from fastproto._jit.run import Run

UNDECIDED = -1  # The prediction for a row that only a real refit can settle.


class Decision:
    """This base is a regressor's. A classifier's predictions are class numbers."""

    is_deferred = False  # Whether anything but the predictions takes another search.

    def __init__(self, predictions: Array) -> None:
        self.predictions = predictions

    def margins(self, class_numbers: Array, run: Run) -> Array:
        raise NotImplementedError

    def class_distances(self, run: Run) -> Array:
        raise NotImplementedError

    def predict_proba(self, run: Run) -> Array:
        raise NotImplementedError


# Which of the settings, which of the rows, and the decision. One for undecided rows may follow.
HeldOutResult = tuple[int, slice | Array, Decision]


class ByDistances(Decision):
    """`kind` is as `_dense/margins.py` has it. `shifts` is what all of a row's scores lack."""

    def __init__(
        self, winners: Array, scores: Array, kind: int = DISTANCES, shifts: Array | float = 0.0
    ) -> None:
        self.predictions, self.scores, self._kind, self._shifts = winners, scores, kind, shifts

    @classmethod
    def of(cls, distances: Array, run: Run) -> ByDistances:
        return cls(least_column(distances, run.workers), distances)

    def margins(self, class_numbers: Array, run: Run) -> Array:
        return score_margins(self.scores, class_numbers, self._kind, run.workers)

    def class_distances(self, run: Run) -> Array:
        scores = self.scores + np.reshape(self._shifts, (-1, 1))
        return np.sqrt(np.maximum(scores, 0)) if self._kind == SQUARED_DISTANCES else scores

    def predict_proba(self, run: Run) -> Array:
        assert self._kind == DEVIANCES
        with np.errstate(invalid="ignore"):  # An undecided row may have no finite score.
            return softmax(self.scores / -2, axis=1)


class Deferred(Decision):
    """Winners that one search has found, and a way to search each class should that be wanted."""

    is_deferred = True

    def __init__(self, winners: Array, in_full: Callable[[Run], ByDistances]) -> None:
        self.predictions, self._in_full = winners, in_full

    def margins(self, class_numbers: Array, run: Run) -> Array:
        return self._in_full(run).margins(class_numbers, run)

    def class_distances(self, run: Run) -> Array:
        return self._in_full(run).class_distances(run)


class ByVote(Decision):
    def __init__(self, ballots: Ballots, run: Run) -> None:
        self.predictions, self._ballots = vote_winners(ballots, run.workers), ballots

    def margins(self, class_numbers: Array, run: Run) -> Array:
        return vote_margins(self._ballots, class_numbers, run.workers)

    def predict_proba(self, run: Run) -> Array:
        return vote_shares(self._ballots, run.workers)


class ByShares(Decision):
    """From each class's share of a vote, (m, C)."""

    def __init__(self, shares: Array) -> None:
        self.predictions, self._shares = shares.argmax(axis=1), shares

    def margins(self, class_numbers: Array, run: Run) -> Array:
        is_own = class_numbers[:, None] == np.arange(self._shares.shape[1])
        return self._shares[is_own] - np.where(is_own, 0, self._shares).max(axis=1)

    def predict_proba(self, run: Run) -> Array:
        return self._shares
