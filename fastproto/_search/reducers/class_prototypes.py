"""The reducers in which each class offers a prototype made from its best few members."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from fastproto._data.table import Table
from fastproto._jit import Array, Run
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.reducers.local_means import LocalMeans, Members, local_means
from fastproto._search.reducers.reducer import (
    ByDistances,
    NeighborLists,
    Reducer,
    Request,
    TrainingData,
)


class ClassPrototypeReducer(Reducer):
    """The class whose prototype is closest wins. A class that has no rows is infinitely far."""

    def fill(
        self, found: NeighborLists, queries: Table, training: TrainingData, run: Run, out: Array
    ) -> None:
        """Write these classes' distances into `out`, which is (m, C)."""
        raise NotImplementedError

    @classmethod
    def _fill_each(
        cls,
        reducers: Sequence[Self],
        found: NeighborLists,
        queries: Table,
        training: TrainingData,
        run: Run,
        out: Array,
    ) -> None:
        for reducer, own in zip(reducers, out, strict=True):
            reducer.fill(found, queries, training, run, own)

    @classmethod
    def reduce_each(
        cls,
        reducers: Sequence[Self],
        found: Iterable[NeighborLists],
        queries: Table,
        training: TrainingData,
        run: Run,
    ) -> Iterator[ByDistances]:
        """Reduce under several settings, holding only a few classes' lists at a time."""
        out = np.empty((len(reducers), len(queries), training.n_classes))
        for some_classes in found:
            cls._fill_each(reducers, some_classes, queries, training, run, out)
        return (ByDistances.of(distances, run) for distances in out)

    def reduce(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> ByDistances:
        return next(self.reduce_each([self], found, queries, training, run))

    def member_weights(self, indices: Array, training: TrainingData) -> Array:
        """How much each of a class's members counts towards the prototype."""
        return (indices != VACANT).astype(np.float64)

    def _members_by_block(
        self, found: NeighborLists, ks: Array, training: TrainingData, means: LocalMeans
    ) -> Iterator[tuple[slice, Array, Members, Array]]:
        """(queries, class numbers, their members, and whether each mean has any)."""
        assert found.class_numbers is not None
        for span, classes in means.blocks(found.indices.shape, len(ks)):
            indices = found.indices[span, classes]
            weights = self.member_weights(indices, training)
            lengths = ks.clip(1, indices.shape[2])
            if training.weights is None and indices[..., -1].max() != VACANT:
                totals = np.broadcast_to(lengths.astype(float), (*indices.shape[:2], len(ks)))
            else:
                totals = weights.cumsum(axis=2)[..., lengths - 1]
            members = Members(indices, weights, lengths, np.where(totals, totals, 1))
            yield span, found.class_numbers[classes], members, totals > 0

    def prototypes(
        self, found: Iterable[NeighborLists], queries: Table, training: TrainingData, run: Run
    ) -> Array:
        """(m, C, d) prototypes, which are NaN for a class that has no rows."""
        means = _means_for(training)
        ks = np.array([self.request.k], np.int64)
        out = np.empty((len(queries), training.n_classes, queries.width))
        for lists in found:
            for span, numbers, members, has_rows in self._members_by_block(
                lists, ks, training, means
            ):
                out[span, numbers] = np.where(has_rows, means.means(members, run)[:, :, 0], np.nan)
        return out


def _means_for(training: TrainingData) -> LocalMeans:
    assert training.table is not None and training.metric is not None
    return local_means(training.table, training.metric)


class ExtremeMember(ClassPrototypeReducer):
    """Each class offers its nearest member, or its furthest."""

    def __init__(self, sign: float) -> None:
        self.request = Request(1, sign, per_class=True)

    def fill(
        self, found: NeighborLists, queries: Table, training: TrainingData, run: Run, out: Array
    ) -> None:
        is_vacant = found.indices[..., 0] == VACANT
        out[:, found.class_numbers] = np.where(is_vacant, np.inf, found.distances[..., 0])


class LocalMean(ClassPrototypeReducer):
    """Each class offers the mean of its k nearest members.

    With the training rows' `weights`, that is of the nearest members that weigh k, the last in
    part.
    """

    def __init__(self, k: int, weights: Array | None = None) -> None:
        self._total_weight = k
        if weights is not None:  # Enough rows to weigh k, even if they are the lightest.
            k = int(np.searchsorted(np.sort(weights[weights > 0]).cumsum(), k)) + 1
        self.request = Request(k, per_class=True, needs_rows=True)

    def with_weights(self, weights: Array | None) -> Self:
        return type(self)(self._total_weight, weights)

    def member_weights(self, indices: Array, training: TrainingData) -> Array:
        if training.weights is None:
            return super().member_weights(indices, training)
        weights = np.where(indices == VACANT, 0.0, training.weights.take(indices, mode="clip"))
        weights = np.minimum(weights, self._total_weight)  # So that a huge one swamps no sum.
        return np.clip(self._total_weight - (weights.cumsum(axis=-1) - weights), 0, weights)

    def _distances_by_block(
        self, found: NeighborLists, ks: Array, queries: Table, training: TrainingData, run: Run
    ) -> Iterator[tuple[slice, Array, Array]]:
        """(queries, class numbers, their (len(ks), m, c) distances), for ascending ks."""
        queries.check(run)
        means = _means_for(training)
        for span, numbers, members, has_rows in self._members_by_block(found, ks, training, means):
            distances = means.distances(queries, span, members, run).reshape(has_rows.shape)
            yield span, numbers, np.moveaxis(np.where(has_rows, distances, np.inf), 2, 0)

    def fill(
        self, found: NeighborLists, queries: Table, training: TrainingData, run: Run, out: Array
    ) -> None:
        ks = np.array([self.request.k], np.int64)
        for span, numbers, distances in self._distances_by_block(found, ks, queries, training, run):
            out[span, numbers] = distances[0]

    @classmethod
    def _fill_each(
        cls,
        reducers: Sequence[Self],
        found: NeighborLists,
        queries: Table,
        training: TrainingData,
        run: Run,
        out: Array,
    ) -> None:
        """Without weights, one running sum serves every k."""
        if training.weights is not None or len(reducers) == 1:
            super()._fill_each(reducers, found, queries, training, run, out)
            return
        asked = np.array([each.request.k for each in reducers], np.int64)
        ks, places = np.unique(asked, return_inverse=True)
        blocks = reducers[0]._distances_by_block(found, ks, queries, training, run)
        for span, numbers, distances in blocks:
            out[:, span, numbers] = distances[places]
