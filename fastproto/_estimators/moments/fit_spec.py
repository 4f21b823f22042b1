"""How a classifier learns from moments: all that Dask needs to train it on blocks.

Such a classifier's `__fastproto_fit_spec__` checks its parameters and returns a `MomentSpec`, and
its `__fastproto_fit__` takes the merged summary.

The spec is also enough to leave groups out. A small group is *subtracted*: its summary is taken
from that of all the rows. That loses digits if the group is most of a class, and leaves a tie to
rounding, so such a group is *refitted*, as a large one is. A refit only ever merges the other rows'
summaries, and nothing cancels.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.arrays import as_weights
from fastproto._data.labels import Labels
from fastproto._data.sparse_table import StoredEntries
from fastproto._data.table import Table
from fastproto._dense.measuring import measure
from fastproto._dense.moments import Moments
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.moments.downdates import Downdater, GroupBatch
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.predictor import Predictor
from fastproto._estimators.targets import as_batch_targets
from fastproto._jit import TUNING, Array, Run
from fastproto._search.reducers.reducer import UNDECIDED, ByDistances


class MomentSpec:
    """Keep only a summary of the rows. Summaries of different rows can be merged."""

    detail: int  # of each class's moments
    overall_detail: int | None = None  # of the moments of all the rows, if it needs those too

    def _measure(self, table: Table, labels: Labels, weights: Array | None, run: Run) -> Moments:
        return measure(table, run, self.detail, labels.class_numbers, len(labels.classes), weights)

    def summarize(self, table: Table, y: Any, sample_weight: Any, run: Run) -> Summary:
        labels = as_batch_targets(y, len(table))
        weights = as_weights(sample_weight, len(table), may_be_zero=True)
        moments = self._measure(table, labels, weights, run)
        overall = None
        if self.overall_detail is not None:
            overall = measure(table, run.without_progress(), self.overall_detail, weights=weights)
        return Summary(labels.classes, moments, overall, columns=table.columns)

    def predictor(self, summary: Summary, *, warn: bool = True) -> Predictor:
        raise NotImplementedError

    def downdater(self, predictor: Any, keeps_estimates: bool) -> Downdater | None:
        """A way to take small groups out of its predictor. Without one, each is refitted."""
        return None


Decisions = Iterator[tuple[slice | Array, ByDistances]]


class MomentModel(NamedTuple):
    spec: MomentSpec
    predictor: Predictor  # of all the rows
    # Whether an estimated metric or a ridge keeps its value, as when rows are left out singly.
    keeps_estimates: bool

    def refitted(self, summary: Summary) -> Predictor:
        if self.keeps_estimates:
            return self.predictor.with_moments(summary.moments)
        return self.spec.predictor(summary, warn=False)


def merge(*summaries: Summary | None) -> Summary | None:
    present = [each for each in summaries if each is not None]
    return functools.reduce(Summary.merged, present) if present else None


def _pieces(folds: Folds, rows: Array, most: int, run: Run) -> Iterator[tuple[Array, Folds]]:
    table = folds.table
    row_bytes = StoredEntries(table).row_bytes if table.is_sparse else 8 * table.width
    for span in run.spans(len(rows), min(most, TUNING.chunk_bytes // row_bytes)):
        yield rows[span], folds.take(rows[span])


def summary_of(spec: MomentSpec, folds: Folds, rows: Array, run: Run) -> Summary | None:
    total = None
    for _, piece in _pieces(folds, rows, len(rows), run):
        total = merge(total, spec.summarize(piece.table, piece.targets, piece.weights, run))
    return total


def decide_rows(predictor: Predictor, folds: Folds, rows: Array, run: Run) -> Decisions:
    for some, piece in _pieces(folds, rows, predictor.chunk_rows(folds.table), run):
        yield some, predictor.decide(piece.table, run)


def _refit(
    model: MomentModel, folds: Folds, groups: list[Array], others: Summary | None, run: Run
) -> Decisions:
    """Refit by halving: each half of the groups joins the `others` of the other half."""
    if len(groups) == 1:
        assert others is not None
        try:
            predictor = model.refitted(others)
        except ValueError as error:
            row = folds.table.first_row + groups[0][0]
            raise ValueError(
                f"Without {'the group of ' * (len(groups[0]) > 1)}row {row}: {error}"
            ) from error
        yield from decide_rows(predictor, folds, groups[0], run)
        return
    halves = groups[: len(groups) // 2], groups[len(groups) // 2 :]
    for side in run.steps(2):
        rows = np.sort(np.concatenate(halves[1 - side]))
        own = summary_of(model.spec, folds, rows, run.without_progress())
        yield from _refit(model, folds, halves[side], merge(others, own), run)


def _subtract(downdater: Downdater, folds: Folds, groups: Array, run: Run) -> Decisions:
    """Downdate the model for the groups that are small enough, a batch at a time."""
    sizes = np.bincount(groups)
    loads = downdater.loads(sizes)
    is_small = (loads <= 1) & (sizes > 0)
    order = np.argsort(groups, kind="stable")
    order = order[is_small[groups[order]]]
    starts = np.append(0, np.cumsum(sizes[is_small]))
    firsts = np.flatnonzero(np.diff(np.floor(np.cumsum(loads[is_small])), prepend=-1))
    bounds = np.append(firsts, len(starts) - 1)
    for at in run.steps(len(firsts)):
        own = starts[bounds[at] : bounds[at + 1] + 1]
        piece = folds.take(rows := order[own[0] : own[-1]])
        weights = np.ones(len(rows)) if piece.weights is None else piece.weights
        numbers = piece.targets.class_numbers.astype(np.int64)
        yield rows, downdater.decide(GroupBatch(piece.table, numbers, weights, own - own[0]), run)


def without_groups(
    model: MomentModel, folds: Folds, run: Run, others: Summary | None = None
) -> Decisions:
    """Leave out whole groups, or single rows. `others` summarises training rows elsewhere."""
    groups = np.arange(len(folds.table)) if folds.groups is None else folds.groups
    needs_refit = np.bincount(groups) > 0
    downdater = model.spec.downdater(model.predictor, model.keeps_estimates)
    if downdater is not None:
        with run.stage(0.5):
            for rows, decision in _subtract(downdater, folds, groups, run):
                needs_refit[groups[rows]] = False
                needs_refit[groups[rows][decision.predictions == UNDECIDED]] = True
                yield rows, decision
    if len(rows := np.flatnonzero(needs_refit[groups])):
        settled = np.flatnonzero(~needs_refit[groups])
        others = merge(others, summary_of(model.spec, folds, settled, run.without_progress()))
        rows = rows[np.argsort(groups[rows], kind="stable")]
        members = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
        with run.stage(1 if downdater is None else 0.5):
            yield from _refit(model, folds, members, others, run)
