"""The base of the classifiers that pick the nearest prototype, under its own class's weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastproto._data.table import Table
from fastproto._dense.distances import refuse_overflow
from fastproto._estimators.classifier import DistanceClassifier
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.held_out.refits import refit_each_fold
from fastproto._estimators.neighbors.predictor import NeighborPredictor
from fastproto._estimators.predictor import in_chunks
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.class_stream import OTHER
from fastproto._search.class_weighted import OwnAndOther, WeightedPrototypes
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.reducers.class_prototypes import ExtremeMember, NearestRow, TrainingLabels
from fastproto._search.reducers.decisions import ByDistances, HeldOutResult


class WeightedPredictor(NeighborPredictor):
    def __init__(self, rows: Array, class_numbers: Array, sigma: Array) -> None:
        prototypes = WeightedPrototypes(rows, class_numbers, sigma, keep=True)
        training = TrainingLabels(class_numbers, len(sigma), None, None, prototypes.metric)
        super().__init__(prototypes, training, NearestRow(), ExtremeMember(NEAREST))
        self._sigma, self._search = sigma, OwnAndOther(rows, class_numbers, len(sigma))

    def _streamed_winners(self, chunk: Table, run: Run) -> Array:
        of_no_class = np.full(len(chunk), -1, np.int64)
        found = self._search.find(chunk.block(slice(None), run), of_no_class, self._sigma, run)
        refuse_overflow(found.distances[OTHER])
        return self._training.class_numbers[found.indices[OTHER]]

    def predict(self, table: Table, run: Run) -> Array:
        if not self._search.streams(self._sigma):
            return super().predict(table, run)
        return in_chunks(table, table.stream_rows, self._streamed_winners, run)


class WeightedClassifier(DistanceClassifier):
    """It saves each prototype's class number as "owners", and the first sigma as "start"."""

    sigma_: Array
    prototypes_: Array
    prototype_labels_: Array
    _needs_refits = True

    def _make_live(self) -> WeightedPredictor:
        rows = np.require(self.prototypes_, requirements=["C", "A"])
        return WeightedPredictor(rows, self._saved["owners"], np.array(self.sigma_, order="C"))

    def _example_rows(self) -> Array:
        return self.prototypes_

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        """What they learn cannot be taken out again, so they are fitted once for each group."""
        assert folds.groups is not None
        for rows, distances_of in refit_each_fold(self, folds, folds.groups, run):
            yield 0, rows, ByDistances.of(distances_of(rows), run)
