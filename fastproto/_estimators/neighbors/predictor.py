"""A search and then a reducer, which is how kNN, its regressor, MED and CDW all predict."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastproto._data.table import Table
from fastproto._estimators.held_out.folds import HeldOutResult
from fastproto._estimators.neighbors.options import AnyMetric
from fastproto._estimators.neighbors.source import NeighborSource, Queries
from fastproto._estimators.predictor import BATCH_ADVICE, Predictor, joined_chunks
from fastproto._jit import Array, Run
from fastproto._jit.memory import refuse_oversized
from fastproto._search.reducers.class_prototypes import ClassPrototypeReducer
from fastproto._search.reducers.reducer import (
    ByDistances,
    Decision,
    Deferred,
    Reducer,
    TrainingData,
)


class NeighborSpec(NamedTuple):
    """How an estimator that keeps every row learns: all that Dask needs to apply it to blocks."""

    reducer: Reducer
    metric: AnyMetric
    metric_params: dict[str, Any]
    k_name: str | None = None  # The parameter that sets k, if there must be that many rows.
    # A reducer that predicts alike and also gives class distances, if `reducer` does not.
    class_reducer: Reducer | None = None
    # Whether a weight scales a row's vote. To an estimated metric the row then counts once or not.
    weighs_votes: bool = False


class NeighborPredictor(Predictor):
    """`reducer` predicts. `class_reducer`, if it is another, gives the class distances."""

    def __init__(
        self,
        source: NeighborSource,
        training: TrainingData,
        reducer: Reducer,
        class_reducer: Reducer | None = None,
    ) -> None:
        self._source = source
        self._training = training
        self._reducer = reducer
        self._class_reducer = class_reducer or reducer
        self.n_classes = training.n_classes
        self.allows_nan = source.allows_nan

    def chunk_rows(self, table: Table) -> int:
        return self._source.chunk_rows(self._class_reducer.request, table)

    def _reduced(
        self, reducer: Reducer, queries: Queries, span: slice | None, run: Run
    ) -> Decision:
        chunk, found = self._source.find(reducer.request, queries, span, run)
        return reducer.reduce(found, chunk, self._training, run)

    def decisions(
        self, reducers: Sequence[Reducer], queries: Queries, run: Run, groups: Array | None = None
    ) -> Iterator[HeldOutResult]:
        """What each of some reducers of one class makes of one search, a chunk at a time.

        Without queries, each training row is searched for without itself, or without its group.
        """
        request = max((each.request for each in reducers), key=lambda each: each.k)
        chunks = self._source.find_in_chunks(request, queries, run, groups, len(reducers))
        training = self._training.leaving_out(groups) if queries is None else self._training
        for span, chunk, found in chunks:
            each = reducers[0].reduce_each(reducers, found, chunk, training, run)
            yield from ((at, span, decision) for at, decision in enumerate(each))

    def predict(self, table: Queries, run: Run) -> Array:
        source = self._source
        reducer = self._reducer
        if (count := source.count(table)) <= 1:  # Sizing the chunks could be a tenth of the call.
            chunk, found = source.find(reducer.request, table, None, run)
            return reducer.predict(found, chunk, self._training, run)
        chunks = source.find_in_chunks(reducer.request, table, run)
        training = self._training.leaving_out(None) if table is None else self._training
        pieces = (
            (span, reducer.predict(found, chunk, training, run)) for span, chunk, found in chunks
        )
        return joined_chunks(pieces, count)

    def predict_proba(self, queries: Queries, run: Run) -> Array:
        count = self._source.count(queries)
        refuse_oversized((count, self.n_classes), 8, BATCH_ADVICE)
        decisions = self.decisions([self._reducer], queries, run)
        return joined_chunks(
            ((span, each.predict_proba(run)) for _, span, each in decisions), count
        )

    def distances(self, chunk: Table, run: Run) -> Array:
        decision = self._reduced(self._class_reducer, chunk, None, run)
        assert isinstance(decision, ByDistances)
        return decision.scores

    def prototypes(self, chunk: Table, run: Run) -> Array:
        """(rows, classes, d): what each class offers."""
        reducer = self._class_reducer
        assert isinstance(reducer, ClassPrototypeReducer)
        _, found = self._source.find(reducer.request, chunk, None, run)
        return reducer.prototypes(found, chunk, self._training, run)

    def held_out_lazily(self, run: Run) -> Iterator[HeldOutResult]:
        """Leave-one-out by the quicker reducer. The other searches only if scores are asked for."""
        winners = self.predict(None, run)
        step = self._source.chunk_rows(self._class_reducer.request, None)
        for span in Run(1).spans(len(winners), step):
            in_full = functools.partial(self._reduced, self._class_reducer, None, span)
            yield 0, span, Deferred(winners[span], in_full)
