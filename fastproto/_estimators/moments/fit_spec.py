"""How a classifier learns, apart from the estimator: all that Dask needs to train it on blocks.

A classifier's `__fastproto_fit_spec__` checks its parameters and returns one of these. If it
returns a `MomentSpec`, the classifier also has `__fastproto_fit__(summary)`. `KNeighborsRegressor`
has a spec too, for leave-one-out.
"""

from typing import Any, NamedTuple

from fastproto._data.arrays import as_weights
from fastproto._data.labels import Labels
from fastproto._data.table import Table
from fastproto._dense.measuring import measure
from fastproto._dense.moments import Moments
from fastproto._estimators.moments.downdates import Downdater
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.predictor import Predictor
from fastproto._estimators.targets import as_batch_targets
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.reducers.class_prototypes import Reducer


class NeighborSpec(NamedTuple):
    """Keep every row, and apply a rule to a search of them."""

    rule: Reducer
    metric: Any
    metric_params: dict[str, Any]
    # The parameter that sets the rule's k, if there must be that many rows.
    k_name: str | None = None
    # For leave-one-out, a rule that decides alike and can judge, if `rule` itself cannot.
    judging_rule: Reducer | None = None
    # Whether a weight scales a row's vote. To an estimated metric the row then counts once or not.
    weighs_votes: bool = False


class MomentSpec:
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
        return Summary(labels.classes, moments, overall, columns=table.columns)

    def predictor(self, summary: Summary, *, warn: bool = True) -> Predictor:
        raise NotImplementedError

    def downdater(self, predictor: Any, keeps_estimates: bool) -> Downdater | None:
        """A way to take small groups out of its predictor. Without one, each is refitted."""
        return None


FitSpec = NeighborSpec | MomentSpec
