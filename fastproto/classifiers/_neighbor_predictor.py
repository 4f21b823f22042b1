"""Answering a neighbour rule's request from prototypes that this process holds."""

from collections.abc import Iterator

from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.collectors.top_k import as_distances
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter
from fastproto._search.prototypes import Prototypes
from fastproto._search.ranking import Scope, top_k_among
from fastproto.classifiers._neighbor_rules import (
    ClassPrototypeRule,
    Found,
    NeighborRule,
    Request,
    Training,
)
from fastproto.classifiers._predictor import Predictor, in_chunks


def answer(
    request: Request, prototypes: Prototypes, queries: Table, run: Run, *, leave_out: bool = False
) -> Iterator[Found]:
    """Search, a few classes at a time if need be, so that only their results are held at once.

    With `leave_out`, the queries are a chunk of the prototypes, and none may find itself.
    """
    hidden: RowFilter = NO_FILTER
    metric = prototypes.metric
    if request.ties_by_class:
        if leave_out:
            span = slice(queries.first_row, queries.first_row + len(queries))
            hidden = LeaveOut(prototypes.ids_by_class_first(span))
        scopes = [Scope(ranker, hidden) for ranker in prototypes.ties_by_class]
        distances, ids = top_k_among(scopes, queries, request.k, request.sign, run).finish(metric)
        yield Found(distances, prototypes.class_first_ids.indices(ids))
        return
    if leave_out:
        hidden = LeaveOut(queries.row_indices)
    if request.per_class:
        for found in prototypes.by_class.search(queries, request.k, request.sign, hidden, run):
            yield Found(
                *as_distances(found.scores, found.ids, request.sign, metric), found.class_numbers
            )
        return
    yield Found(
        *prototypes.overall.top_k(queries, request.k, request.sign, hidden, run).finish(metric)
    )


def queries_per_chunk(request: Request, prototypes: Prototypes) -> int:
    if not request.per_class:
        return max(1, 2 * TUNING.chunk_bytes // (16 * min(request.k, len(prototypes))))
    classes = prototypes.by_class
    found_bytes = 16 * min(request.k, int(classes.sizes.max())) * classes.most_at_once
    # The rule also holds a distance for each class, or for each k.
    return max(1, 2 * TUNING.chunk_bytes // (2 * found_bytes + 16 * len(classes.sizes)))


class NeighborPredictor(Predictor):
    """`rule` gives the winners. `class_rule`, if there is one, gives the class distances."""

    def __init__(
        self,
        prototypes: Prototypes,
        training: Training,
        rule: NeighborRule,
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

    def _decide(self, rule: NeighborRule, chunk: Table, run: Run, leave_out: bool) -> Array:
        found = answer(rule.request, self._prototypes, chunk, run, leave_out=leave_out)
        return rule.decide(found, chunk, self._training, run)

    def winners(self, chunk: Table, run: Run) -> Array:
        return self._decide(self._rule, chunk, run, leave_out=False)[:, 0]

    def left_out(self, chunk: Table, class_numbers: Array, run: Run) -> Array:
        own = self._prototypes.table.chunk(slice(chunk.first_row, chunk.first_row + len(chunk)))
        return self._decide(self._rule, own, run, leave_out=True)[:, 0]

    def left_out_by(self, rule: NeighborRule, run: Run) -> Iterator[tuple[slice, Array]]:
        """For each chunk of the training rows, another rule's leave-one-out decisions."""
        table = self._prototypes.table
        step = queries_per_chunk(rule.request, self._prototypes)
        for span in run.spans(len(table), step):
            yield span, self._decide(rule, table.chunk(span), run, leave_out=True)

    def distances(self, chunk: Table, run: Run) -> Array:
        assert self._class_rule is not None
        found = answer(self._class_rule.request, self._prototypes, chunk, run)
        return self._class_rule.class_distances(found, chunk, self._training, run)

    def prototypes(self, chunk: Table, run: Run) -> Array:
        """(rows, classes, d): what each class offers."""
        assert self._class_rule is not None
        found = answer(self._class_rule.request, self._prototypes, chunk, run)
        return self._class_rule.prototypes(found, chunk, self._training, run)
