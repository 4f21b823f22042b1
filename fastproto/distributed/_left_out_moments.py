"""Leaving rows or groups out of a model that learns from moments, over blocks.

Subtracting a group needs all its rows in one task, so small groups are gathered into *lots* of
about a block's size. A larger group is a lot by itself, and stays in pieces. Each lot gets the
merged summaries of all the others, to refit from.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import dask
import numpy as np

from fastproto._data.labels import Labels, class_members
from fastproto._data.table import Table
from fastproto._dense.moments import Moments
from fastproto._estimators.held_out.answers import MARGINS, Answers
from fastproto._estimators.held_out.folds import Exclusion, Folds
from fastproto._estimators.moments.fit_spec import MomentSpec
from fastproto._estimators.moments.held_out import (
    MomentModel,
    decide_rows,
    merge,
    summary_of,
    without_groups,
)
from fastproto._estimators.moments.summary import Summary
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.reducers.decisions import UNDECIDED
from fastproto.distributed._blocks import Blocks
from fastproto.distributed._tasks import Lazy, later, merged, opaque


class _Piece(NamedTuple):
    rows: Array  # ascending
    folds: Lazy


def _folds(table: Table, labels: Labels, weights: Array | None, groups: Array | None) -> Folds:
    table.check(Run(1))
    return Folds(table, table, labels, Exclusion(len(table), weights, groups))


def _piece(table: Lazy, rows: Array, labels: Labels, exclusion: Exclusion) -> _Piece:
    own = Labels(labels.classes, labels.class_numbers[rows])
    rest = (each if each is None else each[rows] for each in (exclusion.weights, exclusion.groups))
    return _Piece(rows, later(_folds, table, *map(opaque, (own, *rest))))


def _lots(blocks: Blocks, labels: Labels, exclusion: Exclusion) -> list[list[_Piece]]:
    """Only a lot that is one large group has several pieces."""
    if exclusion.groups is None:
        pairs = zip(blocks.tables, blocks.spans, strict=True)
        return [
            [_piece(table, np.arange(span.start, span.stop), labels, exclusion)]
            for table, span in pairs
        ]
    sizes, most = np.bincount(exclusion.groups), max(map(len, blocks.spans))
    is_large = sizes > most
    # Groups go by their first rows, so that those which lie together stay together.
    order = np.argsort(np.unique(exclusion.groups, return_index=True)[1])
    lots = np.empty(len(sizes), np.int64)
    lots[order] = np.cumsum((sizes * ~is_large)[order]) // most
    lots[is_large] = lots.max() + 1 + np.arange(is_large.sum())
    found = []
    for rows in filter(len, class_members(lots[exclusion.groups], 0)):
        cut = blocks.by_block(rows) if is_large[exclusion.groups[rows[0]]] else [rows]
        found.append([_piece(blocks.take(own), own, labels, exclusion) for own in filter(len, cut)])
    return found


def _summarize(spec: MomentSpec, folds: Folds, n_jobs: int) -> Summary | None:
    return summary_of(spec, folds, np.arange(len(folds.table)), Run(n_jobs))


def _outcome(decisions: Iterable[Any], folds: Folds, run: Run) -> Array:
    """(m, 2) winners and margins."""
    answers = Answers(folds.targets, MARGINS)
    for rows, decision in decisions:
        answers.take(rows, decision, run)
    return np.column_stack([answers.predictions, answers.details()])


def _singly(model: MomentModel, folds: Folds, n_jobs: int) -> Array:
    run, numbers = Run(n_jobs), folds.targets.class_numbers
    return _outcome(model.predictor.leave_one_out(folds.table, numbers, run), folds, run)


def _by_groups(model: MomentModel, folds: Folds, others: Summary | None, n_jobs: int) -> Array:
    return _outcome(without_groups(model, folds, run := Run(n_jobs), others), folds, run)


def _by_refit(refit: Any, folds: Folds, n_jobs: int) -> Array:
    run, rows = Run(n_jobs), np.arange(len(folds.table))
    return _outcome(decide_rows(refit, folds, rows, run), folds, run)


def _split_undecided(predictor: Any, folds: Folds, is_undecided: Array, n_jobs: int) -> Any:
    numbers = folds.targets.class_numbers
    return predictor.split_undecided(folds.table, numbers, is_undecided, Run(n_jobs))


def _refit_undecided(
    predictor: Any, pieces: list[_Piece], labels: Labels, outcome: Array, n_jobs: int
) -> None:
    """Those rows are few, so they are refitted here."""
    is_undecided, shared, run = outcome[:, 0] == UNDECIDED, opaque(predictor), Run()
    splits = [
        later(_split_undecided, shared, folds, opaque(is_undecided[rows]), n_jobs)
        for rows, folds in pieces
    ]
    lazy_moments = merged(Moments.merged, [split[0] for split in splits])
    decided, rows = dask.compute(lazy_moments, [split[1] for split in splits])
    indices, numbers = np.flatnonzero(is_undecided), labels.class_numbers
    for some, decision in predictor.refit_undecided(
        indices, numbers[indices], decided, np.concatenate(rows), run
    ):
        outcome[some, 0] = decision.predictions
        outcome[some, 1] = decision.margins(numbers[some], run)


def _all_but_each(summaries: list[Lazy]) -> list[Lazy]:
    def running(some: list[Lazy]) -> list[Lazy]:
        return [None, *itertools.accumulate(some[:-1], lambda a, b: later(merge, a, b))]

    sides = zip(running(summaries), running(summaries[::-1])[::-1], strict=True)
    return [later(merge, before, after) for before, after in sides]


def left_out_by_moments(
    spec: MomentSpec, blocks: Blocks, labels: Labels, exclusion: Exclusion, n_jobs: int
) -> Array:
    """(n, 2) winners and margins."""
    lots, shared = _lots(blocks, labels, exclusion), opaque(spec)
    each = [
        merged(merge, [later(_summarize, shared, one.folds, n_jobs) for one in lot]) for lot in lots
    ]
    predictor = spec.predictor(merged(merge, each).compute())
    model = opaque(MomentModel(spec, predictor, keeps_estimates=exclusion.groups is None))
    is_plain, lazy = exclusion.groups is None and exclusion.weights is None, []
    for lot, others in zip(lots, _all_but_each(each), strict=True):
        if is_plain:
            lazy.append(later(_singly, model, lot[0].folds, n_jobs))
        elif len(lot) == 1:
            lazy.append(later(_by_groups, model, lot[0].folds, others, n_jobs))
        else:
            refit = later(MomentModel.refitted, model, others)
            lazy += [later(_by_refit, refit, piece.folds, n_jobs) for piece in lot]
    pieces, outcome = [*itertools.chain(*lots)], np.empty((len(labels), 2))
    outcome[np.concatenate([piece.rows for piece in pieces])] = np.vstack(dask.compute(*lazy))
    if (outcome[:, 0] == UNDECIDED).any():
        _refit_undecided(predictor, pieces, labels, outcome, n_jobs)
    return outcome
