"""Leaving groups out of a model that learns from moments.

A small group is *subtracted*: its summary is taken from that of all the rows. That loses digits if
the group is most of a class, and leaves a tie to rounding, so such a group is *refitted*, as a
large one is. A refit only ever merges the other rows' summaries, and nothing cancels.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastproto._data.sparse_table import StoredEntries
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.moments.downdates import Downdater, GroupBatch
from fastproto._estimators.moments.fit_spec import MomentSpec
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.predictor import Predictor
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._search.reducers.decisions import UNDECIDED, ByDistances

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
        yield some, predictor.judge(piece.table, run)


def _refit(
    model: MomentModel, folds: Folds, groups: list[Array], others: Summary | None, run: Run
) -> Decisions:
    """Each half of the groups is refitted with the other half among the `others`."""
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
    """For the groups that are small enough, a batch at a time."""
    sizes = np.bincount(groups)
    loads = downdater.loads(sizes)
    is_small = (loads <= 1) & (sizes > 0)
    order = np.argsort(groups, kind="stable")
    order, starts = order[is_small[groups[order]]], np.append(0, np.cumsum(sizes[is_small]))
    firsts = np.flatnonzero(np.diff(np.floor(np.cumsum(loads[is_small])), prepend=-1))
    bounds = np.append(firsts, len(starts) - 1)
    for at in run.steps(len(firsts)):
        own = starts[bounds[at] : bounds[at + 1] + 1]
        piece = folds.take(rows := order[own[0] : own[-1]])
        weights = np.ones(len(rows)) if piece.weights is None else piece.weights
        numbers = piece.targets.class_numbers.astype(np.int64)
        yield rows, downdater.judge(GroupBatch(piece.table, numbers, weights, own - own[0]), run)


def without_groups(
    model: MomentModel, folds: Folds, run: Run, others: Summary | None = None
) -> Decisions:
    """For whole groups, or single rows. `others` stands for any training rows elsewhere."""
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
