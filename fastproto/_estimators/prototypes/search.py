"""Searching prototypes under their own class's weights, and the classifiers' base that does so."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import Labels
from fastproto._data.table import Table
from fastproto._dense.distances import refuse_overflow
from fastproto._estimators.classifier import DistanceClassifier
from fastproto._estimators.held_out.folds import Folds, HeldOutResult, refit_each_fold
from fastproto._estimators.neighbors.predictor import NeighborPredictor
from fastproto._estimators.neighbors.source import DatasetSource
from fastproto._jit import Array, Run
from fastproto._metrics.metric import Metric
from fastproto._metrics.minkowski import Minkowski, SectionWeighted
from fastproto._search.by_class import ClassPartition
from fastproto._search.collectors.collector import NEAREST
from fastproto._search.collectors.own_and_other import OTHER, OwnAndOther
from fastproto._search.collectors.sorted_lists import VACANT
from fastproto._search.dataset import Dataset
from fastproto._search.engine import FORCED_ENGINE, Engine
from fastproto._search.filters import NO_FILTER, LeaveOut
from fastproto._search.planner import may_use_sections, screens_without_building
from fastproto._search.reducers.class_prototypes import ExtremeMember
from fastproto._search.reducers.reducer import ByDistances, NeighborLists, TrainingData
from fastproto._search.reducers.votes import NearestRow

# No engine repays its build on classes of fewer rows, or for fewer queries if it is used once.
_ROWS_WORTH_A_BUILD = 1024
_QUERIES_WORTH_A_BUILD = 2048


class Sides(NamedTuple):
    """(2, m), for OWN and OTHER. Where there is no prototype, they hold inf and VACANT."""

    distances: Array
    indices: Array


def _metrics_for(sigma: Array) -> list[Metric]:
    """A metric for each class, or a single one if all classes have the same sigma."""
    distinct = sigma[:1] if (sigma == sigma[0]).all() else sigma
    return [Minkowski(sigma.shape[1], scale=1 / spreads) for spreads in distinct]


class ClassWeightedRows:
    """Prototypes to search under any `sigma`, which divides each class's differences.

    Ties go to the earlier class, and then to the lower index. The rows may be changed in place
    between searches, unless the datasets are reused.
    """

    def __init__(self, rows: Array, class_numbers: Array, n_classes: int) -> None:
        self._table = Table(rows, "X", checked=True)
        self._class_numbers = class_numbers
        self._n_classes = n_classes
        order = np.argsort(class_numbers, kind="stable").astype(np.int64)
        self._sections = np.searchsorted(class_numbers[order], np.arange(n_classes + 1))
        # A row's id is its place in order of class. Both are None if that is its index.
        self._order: Array | None = None
        self._ids: Array | None = None
        if (class_numbers[1:] < class_numbers[:-1]).any():
            self._order = order
            self._ids = np.argsort(order).astype(np.int64)

    def shares_one_pass(self, metric: SectionWeighted, n_queries: float) -> bool:
        """Whether one search of all the classes beats a planned search of each."""
        is_small = len(self._table) < _ROWS_WORTH_A_BUILD * self._n_classes
        is_quicker = is_small or n_queries < _QUERIES_WORTH_A_BUILD
        return is_quicker and may_use_sections() and screens_without_building(metric)

    def datasets(
        self, sigma: Array, n_queries: float, is_reused: bool = False
    ) -> Dataset | ClassPartition:
        metric = SectionWeighted(self._table.width, 1 / sigma)
        if self.shares_one_pass(metric, n_queries):
            return Dataset(self._table, metric, self._order, ids=self._ids, is_reused=is_reused)
        classes = self._class_numbers, self._n_classes
        return ClassPartition(
            self._table, _metrics_for(sigma), *classes, ids=self._ids, is_reused=is_reused
        )

    def _as_ids(self, indices: Array) -> Array:
        return _looked_up(self._ids, indices)

    def nearest(
        self,
        datasets: Dataset | ClassPartition,
        queries: Table,
        query_classes: Array,
        run: Run,
        *,
        excluded: Array | None = None,
        known: Sides | None = None,
        own_only: bool = False,
    ) -> Sides:
        """Each query's nearest prototype in its own class, and in any other.

        `excluded` has the index of a prototype that each query cannot see. `known` pairs, which are
        likely to be near, make the thresholds tight from the start. With `own_only` the queries
        must be sorted by class, and OTHER may stay vacant.
        """
        sides = OwnAndOther(query_classes, self._sections, own_only=own_only)
        if known is not None:
            sides.distances, sides.ids = known.distances, self._as_ids(known.indices)
        row_filter = NO_FILTER if excluded is None else LeaveOut(self._as_ids(excluded))
        if isinstance(datasets, Dataset):
            datasets.search(queries, sides, row_filter, run)
        else:
            for number in run.steps(self._n_classes):
                with sides.lists_for_class(number) as best:
                    datasets.one_class(number).search(queries, best, row_filter, run)
        return Sides(sides.distances, _looked_up(self._order, sides.ids))

    def find(
        self, queries: Array, query_classes: Array, sigma: Array, run: Run, **options: Any
    ) -> Sides:
        """`nearest`, for one search of checked queries."""
        table = Table(queries, "X", checked=True)
        return self.nearest(
            self.datasets(sigma, len(queries)), table, query_classes, run, **options
        )


def _looked_up(values: Array | None, places: Array) -> Array:
    """VACANT stays as it is. Without values, each place is its own."""
    if values is None:
        return places
    return np.where(places == VACANT, VACANT, values.take(places, mode="clip"))


class ClassWeightedSource(DatasetSource):
    """A fitted model's prototypes, for the reducers that go by class."""

    def __init__(self, rows: Array, class_numbers: Array, sigma: Array) -> None:
        table = Table(rows, "X", checked=True)
        labels = Labels(np.arange(len(sigma)), class_numbers)
        super().__init__(table, Minkowski(table.width), labels, class_metrics=_metrics_for(sigma))
        self._sigma = sigma
        self._rows = ClassWeightedRows(rows, class_numbers, len(sigma))
        self._datasets: dict[Engine | None, Dataset | ClassPartition] = {}  # By the forced engine.

    def _nearest_by_class(self, chunk: Table, is_training: bool, run: Run) -> NeighborLists:
        assert not is_training
        if (forced := FORCED_ENGINE.get()) not in self._datasets:
            self._datasets[forced] = self._rows.datasets(self._sigma, math.inf, is_reused=True)
        of_no_class = np.full(len(chunk), -1, np.int64)
        distances, indices = self._rows.nearest(self._datasets[forced], chunk, of_no_class, run)
        refuse_overflow(distances[OTHER])
        return NeighborLists(distances[OTHER, :, None], indices[OTHER, :, None])


class WeightedClassifier(DistanceClassifier):
    """The saved state has the prototypes' classes as "owners", and the first sigma as "start"."""

    sigma_: Array
    prototypes_: Array
    prototype_labels_: Array
    _needs_refits = True

    def _make_live(self) -> NeighborPredictor:
        rows = np.require(self.prototypes_, requirements=["C", "A"])
        owners = self._saved["owners"]
        source = ClassWeightedSource(rows, owners, np.array(self.sigma_, order="C"))
        training = TrainingData(owners, len(self.sigma_), None)
        return NeighborPredictor(source, training, NearestRow(), ExtremeMember(NEAREST))

    def _example_rows(self) -> Array:
        return self.prototypes_

    def _left_out(
        self, estimators: Sequence[Any], folds: Folds, run: Run
    ) -> Iterator[HeldOutResult]:
        """What they learn cannot be taken out again, so they are fitted once for each group."""
        assert folds.groups is not None
        for rows, distances_of in refit_each_fold(self, folds, folds.groups, run):
            yield 0, rows, ByDistances.of(distances_of(rows), run)
