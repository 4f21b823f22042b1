"""How a classifier learns, apart from the estimator: all that Dask needs to train it on blocks.

A classifier's `__fastproto_recipe__` checks its parameters and returns one of these. If it returns
a `MomentRecipe`, the classifier also has `__fastproto_fit__(summary, columns)`.
"""

from typing import Any, NamedTuple

from fastproto._data.arrays import as_weights
from fastproto._data.labels import Labels
from fastproto._data.table import Table
from fastproto._dense.measuring import measure
from fastproto._dense.moments import Moments
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.prototypes import check_k
from fastproto.classifiers._neighbor_rules import NeighborRule
from fastproto.classifiers._predictor import Predictor
from fastproto.classifiers._summary import Summary
from fastproto.classifiers._targets import as_batch_targets


class NeighborRecipe(NamedTuple):
    """Keep every row, and apply a rule to a search of them."""

    rule: NeighborRule
    metric: Any
    metric_params: dict[str, Any]
    # The parameter that sets the rule's k, if there must be that many rows.
    k_name: str | None = None

    def check_rows(self, n_rows: int, *, leaves_one_out: bool) -> None:
        if self.k_name is not None:
            check_k(self.rule.request.k, n_rows, leaves_one_out, self.k_name)


class MomentRecipe:
    """Keep only a summary of the rows. Summaries of different rows can be merged."""

    detail: int  # of each class's moments
    overall_detail: int | None = None  # of the moments of all the rows, if it needs those too

    def _measure(self, table: Table, labels: Labels, weights: Array | None, run: Run) -> Moments:
        return measure(table, run, self.detail, labels.class_numbers, len(labels.classes), weights)

    def summarize(self, table: Table, y: Any, sample_weight: Any, run: Run) -> Summary:
        labels = as_batch_targets(y, len(table))
        weights = as_weights(sample_weight, len(table), may_be_zero=True)
        moments, overall = self._measure(table, labels, weights, run), None
        if self.overall_detail is not None:
            overall = measure(table, run.without_progress(), self.overall_detail, weights=weights)
        return Summary(labels.classes, moments, overall)

    def predictor(self, summary: Summary) -> Predictor:
        raise NotImplementedError


Recipe = NeighborRecipe | MomentRecipe


def check_leave_one_out(recipe: Recipe | None, n_rows: int) -> None:
    """Raise unless enough of these rows remain once one is left out."""
    if n_rows < 2:
        raise ValueError("Leave-one-out needs at least 2 rows in X.")
    if isinstance(recipe, NeighborRecipe):
        recipe.check_rows(n_rows, leaves_one_out=True)
