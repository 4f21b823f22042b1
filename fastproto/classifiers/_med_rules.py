"""The four kinds of class prototype."""

from collections.abc import Iterator

import numpy as np

from fastproto._engines.best import FURTHEST, NEAREST, Best
from fastproto._engines.matrix import Targets, refuse_overflow
from fastproto._engines.metric import Metric
from fastproto._engines.moments import Moments
from fastproto._engines.rules import least_column, neighbour_sums
from fastproto._engines.searcher import Searcher
from fastproto._engines.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._kernels.exact import COSINE
from fastproto._kernels.topk import VACANT
from fastproto._prototypes import search
from fastproto.classifiers._base import Rule

_NEAR_TIE = 1e-9


class MeanRule(Rule):
    def __init__(self, moments: Moments, metric: Metric) -> None:
        self.moments, self.metric, self.classes = moments, metric, len(moments.weights)
        self.means, self._empty = moments.means, np.flatnonzero(moments.weights == 0)
        self._targets = self._aimed_at(self.means)

    def _aimed_at(self, means: Array) -> Targets:
        return Targets(self.metric.norm, self.metric.prepare(means, 1, queries=False))

    def _measure(self, targets: Targets, count: int, part: Table, run: Run) -> Array:
        out, shows_bad_values = np.empty((len(part), count)), self.metric.is_euclidean
        block = (part.unchecked() if shows_bad_values else part).block(slice(None), run)
        if targets.fill(self.metric.prepare(block, run.workers, queries=True), out, run.workers):
            part.check(run)
            refuse_overflow(out)
        return out

    def distances(self, part: Table, run: Run) -> Array:
        out = self._measure(self._targets, self.classes, part, run)
        if len(self._empty):
            out[:, self._empty] = np.inf
        return out

    def prototypes(self, part: Table, run: Run) -> Array:
        part.check(run)
        means = self.means.copy()
        means[self._empty] = np.nan
        return np.tile(means, (len(part), 1, 1))

    def _means_without(self, rows: Array, codes: Array) -> Array:
        others = np.maximum(self.moments.weights[codes] - 1, 1)
        return (self.moments.sums[codes] - rows) / others[:, None]

    def left_out(self, part: Table, codes: Array, run: Run) -> Array:
        distances, block = self.distances(part, run), part.block(slice(None), run)
        own, counts = (np.arange(len(part)), codes), self.moments.weights
        if self.metric.report == COSINE:
            grown = self.metric.paired(block, self._means_without(block, codes), run.workers)
        else:  # The mean moves straight away from the row that leaves it.
            grown = (
                distances[own] * ((counts / np.maximum(counts - 1, 1)) ** self.metric.degree)[codes]
            )
        distances[own] = np.inf
        rivals = least_column(distances, run.workers)
        rival = distances[own[0], rivals]
        # Near a tie, round just as a refit would.
        close = np.flatnonzero(np.abs(grown - rival) <= _NEAR_TIE * np.maximum(grown, 1e-6))
        for rows in np.split(close, range(64, len(close), 64)) if len(close) else ():
            targets = self._aimed_at(self._means_without(block[rows], codes[rows]))
            grown[rows] = self._measure(targets, len(rows), Table(block[rows], "X"), run).diagonal()
        stays = (counts > 1)[codes] & ((grown < rival) | ((grown == rival) & (codes < rivals)))
        return np.where(stays, codes, rivals)


class _SearchRule(Rule):
    """A rule that starts from the `k` nearest or furthest members of each class."""

    def __init__(self, by_class: list[Searcher], k: int, sign: float) -> None:
        self._searchers, self.k, self._sign = by_class, k, sign
        self.classes, self._table = len(by_class), by_class[0].table

    def chunk_rows(self, table: Table) -> int:
        k = min(self.k, len(self._table))
        return max(1, TUNING.chunk_bytes // (8 * self.classes + 16 * k))

    def _searches(
        self, part: Table, k: int, skip: Array | None, run: Run
    ) -> Iterator[tuple[int, Array, Array]]:
        part.check(run)
        for label in run.steps(self.classes):
            searcher = self._searchers[label]
            distances, indices = search(
                searcher, part, min(k, len(searcher)), self._sign, skip, run
            )
            refuse_overflow(distances[indices != VACANT])
            yield label, distances, indices

    def _shares(self, indices: Array) -> Array:
        """How much each of these neighbours counts towards the prototype."""
        return (indices != VACANT).astype(np.float64)

    def prototypes(self, part: Table, run: Run) -> Array:
        out = np.empty((len(part), self.classes, part.width))
        origins = np.zeros((len(part), part.width), np.uint8)
        for label, _, indices in self._searches(part, self.k, None, run):
            shares, every = self._shares(indices), np.array([indices.shape[1]])
            sums = neighbour_sums(self._table, indices, shares, origins, every, run)
            out[:, label] = sums[:, 0] / shares.sum(axis=1, keepdims=True)
        return out


class FurthestRule(_SearchRule):
    def __init__(self, by_class: list[Searcher], sign: float = FURTHEST) -> None:
        super().__init__(by_class, 1, sign)

    def distances(self, part: Table, run: Run, skip: Array | None = None) -> Array:
        out = np.empty((len(part), self.classes))
        for label, distances, indices in self._searches(part, 1, skip, run):
            out[:, label] = np.where(indices[:, 0] == VACANT, np.inf, distances[:, 0])
        return out

    def left_out(self, part: Table, codes: Array, run: Run) -> Array:
        return least_column(self.distances(part, run, part.positions), run.workers)


class NearestRule(FurthestRule):
    """Predicts from one running best, through `ranked` searchers that report `class_ranks`."""

    def __init__(self, by_class: list[Searcher], ranked: list[Searcher]) -> None:
        super().__init__(by_class, NEAREST)
        self._ranked = ranked

    def winners(self, part: Table, run: Run, skip: Array | None = None) -> Array:
        part.check(run)
        best = Best.vacant(len(part), 1, NEAREST)
        for at in run.steps(len(self._ranked)):
            self._ranked[at].improve(best, part, skip, run)
        refuse_overflow(best.scores)
        return best.indices[:, 0] // len(self._table)

    def left_out(self, part: Table, codes: Array, run: Run) -> Array:
        return self.winners(part, run, codes.astype(np.int64) * len(self._table) + part.positions)


def distances_to_means(
    metric: Metric,
    table: Table,
    neighbours: Array,
    shares: Array,
    queries: Array,
    ks: Array,
    run: Run,
) -> Array:
    """(m, len(ks)): from each query to the mean of its first k neighbours, for ascending ks."""
    counts = shares.cumsum(axis=1)[:, ks - 1]
    cosine = metric.report == COSINE
    # Sums of differences, unlike means, are exact for integer data and ignore a common offset.
    origins = np.zeros(queries.shape, np.uint8) if cosine else queries
    sums = neighbour_sums(table, neighbours, shares, origins, ks, run).reshape(-1, table.width)
    if cosine:
        distances = metric.paired(queries, sums, run.workers).reshape(counts.shape)
    else:
        distances = metric.lengths(sums, run.workers).reshape(counts.shape)
        distances /= np.where(counts > 0, counts, 1) ** metric.degree
    return np.where(counts > 0, distances, np.inf)


class LocalMeanRule(_SearchRule):
    def __init__(self, by_class: list[Searcher], k: int, weights: Array | None = None) -> None:
        self._quota, self._weights = k, weights
        if weights is not None:  # Enough rows to weigh k, even if they are the lightest.
            k = int(np.searchsorted(np.sort(weights).cumsum(), k)) + 1
        super().__init__(by_class, k, NEAREST)

    def _shares(self, indices: Array) -> Array:
        if self._weights is None:
            return super()._shares(indices)
        weights = self._weights[indices]
        return np.clip(self._quota - (weights.cumsum(axis=1) - weights), 0, weights)

    def _by_class(
        self, part: Table, ks: Array, skip: Array | None, run: Run
    ) -> Iterator[tuple[int, slice, Array]]:
        metric, table = self._searchers[0].metric, self._table
        for label, _, indices in self._searches(part, int(ks[-1]), skip, run):
            within = np.minimum(ks, indices.shape[1])
            held = len(ks) + (0 if table.is_native else indices.shape[1])
            for span, block in part.blocks(
                run.without_progress(), TUNING.stream_bytes // (8 * held * part.width) + 1
            ):
                yield (
                    label,
                    span,
                    distances_to_means(
                        metric,
                        table,
                        indices[span],
                        self._shares(indices[span]),
                        block,
                        within,
                        run,
                    ),
                )

    def distances(self, part: Table, run: Run) -> Array:
        out = np.empty((len(part), self.classes))
        for label, span, distances in self._by_class(part, np.array([self.k]), None, run):
            out[span, label] = distances[:, 0]
        return out

    def left_out_by_k(self, part: Table, ks: Array, run: Run) -> Array:
        least, winners = np.full((len(part), len(ks)), np.inf), np.zeros((len(part), len(ks)), int)
        for label, span, distances in self._by_class(part, ks, part.positions, run):
            winners[span][distances < least[span]] = label
            np.minimum(least[span], distances, out=least[span])
        return winners

    def left_out(self, part: Table, codes: Array, run: Run) -> Array:
        return self.left_out_by_k(part, np.array([self.k]), run)[:, 0]
