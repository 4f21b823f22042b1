"""Answering a neighbour rule's request from prototypes that this process holds."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fastproto._data.table import Table
from fastproto._estimators.predictor import Predictor, in_chunks
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.collectors.top_k import as_distances
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter, left_out
from fastproto._search.prototypes import Prototypes
from fastproto._search.ranking import Scope, top_k_among
from fastproto._search.reducers.class_prototypes import (
    ClassPrototypeRule,
    NeighborLists,
    Reducer,
    Request,
    TrainingLabels,
    class_distances_by,
)
from fastproto._search.reducers.decisions import ByDistances, Deferred, HeldOutResult


def answer(
    request: Request,
    prototypes: Prototypes,
    queries: Table,
    run: Run,
    hidden: RowFilter = NO_FILTER,
) -> Iterator[NeighborLists]:
    """Search, a few classes at a time if need be, so that only their results are held at once.

    `hidden` goes by indices, or by `class_first_ids` if the request's ties go by class.
    """
    metric = prototypes.metric
    if request.ties_by_class:
        scopes = [Scope(ranker, hidden) for ranker in prototypes.ties_by_class]
        distances, ids = top_k_among(scopes, queries, request.k, request.sign, run).finish(metric)
        yield NeighborLists(distances, prototypes.class_first_ids.indices(ids))
        return
    if request.per_class:
        for found in prototypes.by_class.search(queries, request.k, request.sign, hidden, run):
            yield NeighborLists(
                *as_distances(found.scores, found.ids, request.sign, metric), found.class_numbers
            )
        return
    yield NeighborLists(
        *prototypes.overall.top_k(queries, request.k, request.sign, hidden, run).finish(metric)
    )


def queries_per_chunk(request: Request, prototypes: Prototypes, n_settings: int = 1) -> int:
    if not request.per_class:
        return max(1, 2 * TUNING.chunk_bytes // (16 * min(request.k, len(prototypes))))
    classes = prototypes.by_class
    found_bytes = 16 * min(request.k, int(classes.sizes.max())) * classes.most_at_once
    distance_bytes = 8 * (1 + n_settings) * len(classes.sizes)
    return max(1, 2 * TUNING.chunk_bytes // (2 * found_bytes + distance_bytes))


class NeighborPredictor(Predictor):
    """`rule` gives the winners. `class_rule`, if there is one, gives the class distances."""

    def __init__(
        self,
        prototypes: Prototypes,
        training: TrainingLabels,
        rule: Reducer,
        class_rule: ClassPrototypeRule | None = None,
    ) -> None:
        self._prototypes, self._training, self.n_classes = prototypes, training, training.n_classes
        self._rule, self._class_rule = rule, class_rule
        self.allows_nan = prototypes.metric.allows_nan

    def chunk_rows(self, table: Table) -> int:
        return queries_per_chunk((self._class_rule or self._rule).request, self._prototypes)

    def predict(self, table: Table, run: Run) -> Array:
        step = queries_per_chunk(self._rule.request, self._prototypes)
        return in_chunks(table, step, self.winners, run)

    def winners(self, chunk: Table, run: Run) -> Array:
        found = answer(self._rule.request, self._prototypes, chunk, run)
        return self._rule.decide(found, chunk, self._training, run)

    def judge_by(
        self,
        rules: Sequence[ClassPrototypeRule],
        queries: Table | None,
        groups: Array | None,
        run: Run,
    ) -> Iterator[HeldOutResult]:
        """Each of the rules' settings, from one search.

        Without queries, each training row is judged without itself, or without its group.
        """
        request = max((rule.request for rule in rules), key=lambda each: each.k)
        table, n_settings = queries or self._prototypes.table, sum(r.n_settings for r in rules)
        for span in run.spans(len(table), queries_per_chunk(request, self._prototypes, n_settings)):
            chunk = table.chunk(span)
            hidden = NO_FILTER if queries else left_out(chunk.row_indices, groups)
            found = answer(request, self._prototypes, chunk, run, hidden)
            for at, own in enumerate(class_distances_by(rules, found, chunk, self._training, run)):
                yield at, span, ByDistances.of(own, run)

    def _left_out_in_full(self, span: slice, run: Run) -> ByDistances:
        assert self._class_rule is not None
        chunk = self._prototypes.table.chunk(span)
        hidden = left_out(chunk.row_indices, None)
        found = answer(self._class_rule.request, self._prototypes, chunk, run, hidden)
        return self._class_rule.judge(found, chunk, self._training, run)

    def nearest_others(self, run: Run) -> Iterator[HeldOutResult]:
        """Leave-one-out by `NearestRow`, which is quicker than a search of each class."""
        prototypes, rule, winners = self._prototypes, self._rule, []
        for span in run.spans(len(prototypes.table), queries_per_chunk(rule.request, prototypes)):
            chunk = prototypes.table.chunk(span)
            hidden = LeaveOut(prototypes.ids_by_class_first(span))
            found = answer(rule.request, prototypes, chunk, run, hidden)
            winners.append(rule.decide(found, chunk, self._training, run))
        joined = np.concatenate(winners)
        for span in Run(1).spans(len(joined), self.chunk_rows(prototypes.table)):
            yield 0, span, Deferred(joined[span], functools.partial(self._left_out_in_full, span))

    def distances(self, chunk: Table, run: Run) -> Array:
        assert self._class_rule is not None
        found = answer(self._class_rule.request, self._prototypes, chunk, run)
        return self._class_rule.class_distances(found, chunk, self._training, run)

    def prototypes(self, chunk: Table, run: Run) -> Array:
        """(rows, classes, d): what each class offers."""
        assert self._class_rule is not None
        found = answer(self._class_rule.request, self._prototypes, chunk, run)
        return self._class_rule.prototypes(found, chunk, self._training, run)
