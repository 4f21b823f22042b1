"""A fitted model's matrices, held in factors, and searching prototypes under them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastproto._data.labels import Labels
from fastproto._data.table import Table
from fastproto._estimators.neighbors.predictor import NeighborPredictor
from fastproto._estimators.neighbors.source import DatasetSource, NeighborSource, Queries
from fastproto._estimators.predictor import joined_chunks
from fastproto._estimators.prototypes.search import ClassWeightedSource
from fastproto._estimators.prototypes.subspace import product
from fastproto._jit import TUNING, Array, Run
from fastproto._metrics.minkowski import Mapped, Minkowski
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.reducers.class_prototypes import ExtremeMember
from fastproto._search.reducers.reducer import NeighborLists, Request, TrainingData
from fastproto._search.reducers.votes import NearestRow

# A feature that a matrix ignores is given this share of the greatest weight, so sigma is finite.
_LEAST_WEIGHT_SHARE = 1e-4


class _ProjectedSource(NeighborSource):
    """Projects the queries, and then asks a source whose rows are projected already."""

    def __init__(self, inner: NeighborSource, projection: Mapped) -> None:
        self._inner = inner
        self._projection = projection
        self.n_rows = self.n_live = inner.n_rows

    def chunk_rows(self, request: Request, queries: Queries, n_reducers: int = 1) -> int:
        by_memory = TUNING.chunk_bytes // (8 * self._projection.prepared_width) + 1
        return min(by_memory, self._inner.chunk_rows(request, queries, n_reducers))

    def find(
        self,
        request: Request,
        queries: Queries,
        span: slice | None,
        run: Run,
        groups: Array | None = None,
    ) -> tuple[Table, Iterable[NeighborLists]]:
        chunk = queries if span is None else queries.chunk(span)
        pieces = (
            (rows, self._projection.prepare(block, run.workers, queries=True))
            for rows, block in chunk.blocks(run.without_progress())
        )
        projected = Table(joined_chunks(pieces, len(chunk)), chunk.name, checked=True)
        return self._inner.find(request, projected, None, run)


class ClassMatrices(NamedTuple):
    """W[c] = matrices[c] @ basis. The fields' names are part of the saved format."""

    centre: Array  # (d,). It changes no distance, but subtracting it first reduces rounding.
    basis: Array  # (axes, d)
    matrices: Array  # (C, rank, axes), or (1, rank, axes) if all the classes share one

    def of_class(self, number: int) -> Array:
        """W[number], of shape (rank, d)."""
        matrix = self.matrices[number if len(self.matrices) > 1 else 0]
        return product(matrix, self.basis, 1)

    def sigma(self, scales: Array, n_classes: int) -> Array:
        """(C, d): the difference in one feature alone that makes a distance of 1."""
        unitless = self._replace(basis=self.basis * scales)
        weights = np.array(
            [np.linalg.norm(unitless.of_class(at), axis=0) for at in range(len(self.matrices))]
        )
        least = _LEAST_WEIGHT_SHARE * (weights.max() or 1)
        sigma = scales / np.maximum(weights, least)
        return np.broadcast_to(sigma, (n_classes, len(scales))).copy()

    def predictor(self, prototypes: Array, owners: Array, n_classes: int) -> NeighborPredictor:
        is_shared = len(self.matrices) == 1
        basis = self.of_class(0) if is_shared else self.basis
        n_axes, width = basis.shape
        projection = Mapped(width, matrix=basis, centre=self.centre)
        rows = projection.prepare(prototypes, 1, queries=False)
        if is_shared:  # The distance is then Euclidean, and one search serves all the classes.
            inner: NeighborSource = ClassWeightedSource(rows, owners, np.ones((n_classes, n_axes)))
        else:
            origin = np.zeros(n_axes)
            inner = DatasetSource(
                Table(rows, "X", checked=True),
                Minkowski(n_axes),
                Labels(np.arange(n_classes), owners),
                class_metrics=[
                    Mapped(n_axes, matrix=each, centre=origin) for each in self.matrices
                ],
            )
        by_class = ExtremeMember(NEAREST)
        training = TrainingData(owners, n_classes, None)
        source = _ProjectedSource(inner, projection)
        return NeighborPredictor(
            source, training, NearestRow() if is_shared else by_class, by_class
        )
