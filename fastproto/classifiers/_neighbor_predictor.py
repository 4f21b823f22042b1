"""Answering a neighbour rule's request from prototypes that this process holds."""

from collections.abc import Iterator

from fastproto._data.table import Table
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.filters import NO_FILTER, LeaveOut, RowFilter
from fastproto._search.prototypes import Prototypes, top_k
from fastproto.classifiers._neighbor_rules import (
    ClassPrototypeRule,
    Found,
    NeighborRule,
    Request,
    Training,
)
from fastproto.classifiers._predictor import Predictor


def answer(
    request: Request, prototypes: Prototypes, queries: Table, run: Run, *, leave_out: bool = False
) -> Iterator[Found]:
    """Search, one class at a time if need be, so that only one class's results are held at once.

    With `leave_out`, the queries are a chunk of the prototypes, and none may find itself.
    """
    queries.check(run)
    hidden: RowFilter = NO_FILTER
    if request.ties_by_class:
        if leave_out:
            span = slice(queries.first_row, queries.first_row + len(queries))
            hidden = LeaveOut(prototypes.ids_by_class_first(span))
        best = top_k(prototypes.ties_by_class, queries, request.k, request.sign, hidden, run)
        distances, ids = best.finish()
        yield Found(distances, prototypes.class_first_ids.indices(ids))
        return
    if leave_out:
        hidden = LeaveOut(queries.row_indices)
    searchers = prototypes.by_class if request.per_class else [prototypes.overall]
    for at in run.steps(len(searchers)):
        k = min(request.k, max(1, len(searchers[at])))
        yield Found(*top_k([searchers[at]], queries, k, request.sign, hidden, run).finish())


def queries_per_chunk(request: Request, training: Training, n_prototypes: int) -> int:
    found_bytes = 16 * min(request.k, n_prototypes)
    if request.per_class:  # The rule also holds a distance for each class, or for each k.
        return max(1, TUNING.chunk_bytes // (2 * found_bytes + 8 * training.n_classes))
    return max(1, 2 * TUNING.chunk_bytes // found_bytes)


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

    def chunk_rows(self, table: Table) -> int:
        request = (self._class_rule or self._rule).request
        return queries_per_chunk(request, self._training, len(self._prototypes.table))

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
        step = queries_per_chunk(rule.request, self._training, len(table))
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
