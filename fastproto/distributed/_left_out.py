"""Leave-one-out over blocks.

Subtracting a group needs all its rows in one task, so small groups are gathered into *batches* of
about a block's size. A larger group is a batch by itself, and stays in pieces. Each batch gets the
merged summaries of all the others, to refit from.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import dask
import numpy as np

from fastproto._data.labels import Labels, class_members
from fastproto._data.table import Table
from fastproto._dense.moments import Moments
from fastproto._estimators.held_out.answers import MARGINS, PROBABILITIES, Answers, details_of
from fastproto._estimators.held_out.folds import Exclusion, Folds
from fastproto._estimators.moments import fit_spec
from fastproto._estimators.moments.fit_spec import MomentModel, MomentSpec
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.neighbors.predictor import NeighborSpec
from fastproto._estimators.targets import as_regression_targets, as_targets
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto._metrics.catalogue import estimated_detail
from fastproto._search.reducers.reducer import UNDECIDED
from fastproto.distributed._blocks import Blocks, joined_values
from fastproto.distributed._models import FitSpec, blocks_for, spec_of
from fastproto.distributed._neighbors import TrainingSet, neighbor_decisions
from fastproto.distributed._tasks import Lazy, has_no_fixed_order, later, merged, opaque
from fastproto.neighbors import KNeighborsRegressor
from fastproto.results import LeaveOneOutResult, if_repeated, result_from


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


def _batches(blocks: Blocks, labels: Labels, exclusion: Exclusion) -> list[list[_Piece]]:
    """Divide the rows into batches. Only a batch that is one large group has several pieces."""
    if exclusion.groups is None:
        pairs = zip(blocks.tables, blocks.spans, strict=True)
        return [
            [_piece(table, np.arange(span.start, span.stop), labels, exclusion)]
            for table, span in pairs
        ]
    sizes = np.bincount(exclusion.groups)
    most = max(map(len, blocks.spans))
    is_large = sizes > most
    # Groups go by their first rows, so that those which lie together stay together.
    order = np.argsort(np.unique(exclusion.groups, return_index=True)[1])
    batches = np.empty(len(sizes), np.int64)
    batches[order] = np.cumsum((sizes * ~is_large)[order]) // most
    batches[is_large] = batches.max() + 1 + np.arange(is_large.sum())
    found = []
    for rows in filter(len, class_members(batches[exclusion.groups], 0)):
        cut = blocks.by_block(rows) if is_large[exclusion.groups[rows[0]]] else [rows]
        found.append([_piece(blocks.take(own), own, labels, exclusion) for own in filter(len, cut)])
    return found


def _summarize(spec: MomentSpec, folds: Folds, n_jobs: int) -> Summary | None:
    return fit_spec.summary_of(spec, folds, np.arange(len(folds.table)), Run(n_jobs))


def _outcome(decisions: Iterable[Any], folds: Folds, wanted: str, run: Run) -> Array:
    """A column of winners, and then the details that are wanted."""
    answers = Answers(folds.targets, wanted)
    for rows, decision in decisions:
        answers.take(rows, decision, run)
    return np.column_stack([answers.predictions, answers.details()])


def _singly(model: MomentModel, folds: Folds, wanted: str, n_jobs: int) -> Array:
    run = Run(n_jobs)
    numbers = folds.targets.class_numbers
    return _outcome(model.predictor.leave_one_out(folds.table, numbers, run), folds, wanted, run)


def _by_groups(
    model: MomentModel, folds: Folds, others: Summary | None, wanted: str, n_jobs: int
) -> Array:
    run = Run(n_jobs)
    return _outcome(fit_spec.without_groups(model, folds, run, others), folds, wanted, run)


def _by_refit(refit: Any, folds: Folds, wanted: str, n_jobs: int) -> Array:
    run = Run(n_jobs)
    rows = np.arange(len(folds.table))
    return _outcome(fit_spec.decide_rows(refit, folds, rows, run), folds, wanted, run)


def _split_undecided(predictor: Any, folds: Folds, is_undecided: Array, n_jobs: int) -> Any:
    numbers = folds.targets.class_numbers
    return predictor.split_undecided(folds.table, numbers, is_undecided, Run(n_jobs))


def _refit_undecided(
    predictor: Any, pieces: list[_Piece], labels: Labels, outcome: Array, wanted: str, n_jobs: int
) -> None:
    """Refit locally for the undecided rows, which are few."""
    is_undecided = outcome[:, 0] == UNDECIDED
    shared = opaque(predictor)
    run = Run()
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
        details = details_of(decision, wanted, numbers[some], run)
        outcome[some] = np.column_stack([decision.predictions, details])


def _all_but_each(summaries: list[Lazy]) -> list[Lazy]:
    def running(some: list[Lazy]) -> list[Lazy]:
        return [None, *itertools.accumulate(some[:-1], lambda a, b: later(fit_spec.merge, a, b))]

    sides = zip(running(summaries), running(summaries[::-1])[::-1], strict=True)
    return [later(fit_spec.merge, before, after) for before, after in sides]


def _by_moments(
    spec: MomentSpec, blocks: Blocks, labels: Labels, exclusion: Exclusion, n_jobs: int, wanted: str
) -> Array:
    """As `_outcome`, for all the rows."""
    batches = _batches(blocks, labels, exclusion)
    shared = opaque(spec)
    each = [
        merged(fit_spec.merge, [later(_summarize, shared, one.folds, n_jobs) for one in batch])
        for batch in batches
    ]
    predictor = spec.predictor(merged(fit_spec.merge, each).compute())
    model = opaque(MomentModel(spec, predictor, keeps_estimates=exclusion.groups is None))
    is_plain = exclusion.groups is None and exclusion.weights is None
    lazy = []
    for batch, others in zip(batches, _all_but_each(each), strict=True):
        if is_plain:
            lazy.append(later(_singly, model, batch[0].folds, wanted, n_jobs))
        elif len(batch) == 1:
            lazy.append(later(_by_groups, model, batch[0].folds, others, wanted, n_jobs))
        else:
            refit = later(MomentModel.refitted, model, others)
            lazy += [later(_by_refit, refit, piece.folds, wanted, n_jobs) for piece in batch]
    pieces = [*itertools.chain(*batches)]
    found = np.vstack(dask.compute(*lazy))
    outcome = np.empty_like(found)
    outcome[np.concatenate([piece.rows for piece in pieces])] = found
    if (outcome[:, 0] == UNDECIDED).any():
        _refit_undecided(predictor, pieces, labels, outcome, wanted, n_jobs)
    return outcome


class _RowsMoved(ValueError):
    """A collection has given its rows in another order than it did before."""


def _if_unmoved(table: Table, expected: list[Array], *found: Array) -> Table:
    if not all(map(np.array_equal, expected, found)):
        raise _RowsMoved("The rows are in another order each time that they are computed.")
    return table


def _with_companions_computed(blocks: Blocks) -> tuple[Blocks, dict[str, Array]]:
    """The companions take no more room than the result will.

    The rows are read again later, in several passes. Each of those checks that the companions are
    still as they were, and so that they still belong to the rows.
    """
    if not blocks.companions:
        return blocks, {}
    by_name = dask.compute(dict(blocks.companions))[0]
    expected = zip(*by_name.values(), strict=True)
    each = zip(blocks.tables, expected, *blocks.companions.values(), strict=True)
    tables = [later(_if_unmoved, table, opaque([*own]), *lazy) for table, own, *lazy in each]
    return blocks._replace(tables=tables), {key: joined_values(*by_name[key]) for key in by_name}


def _persisted(blocks: Blocks) -> Blocks:
    """Computed together and kept, so that every pass finds the rows in the same order."""
    tables, companions = dask.persist(blocks.tables, dict(blocks.companions), optimize_graph=False)
    return blocks._replace(tables=tables, companions=companions)


def _by_neighbors(
    spec: NeighborSpec,
    training: TrainingSet,
    own_classes: Array | None,
    n_jobs: int,
    wanted: str = MARGINS,
) -> Array:
    """Each left-out row's prediction or, given their `own_classes`, what `_outcome` gives."""

    def decided(among: TrainingSet, rows: Array | None) -> Array:
        queries = None if rows is None else training.blocks.subset(rows)
        owns = None
        if own_classes is not None:
            numbers = own_classes if rows is None else own_classes[rows]
            owns = (training.blocks if queries is None else queries).cut_like(numbers)
        lazy = neighbor_decisions(spec, among, queries, owns, n_jobs, wanted)
        return np.concatenate(dask.compute(*lazy))

    groups = training.groups
    if groups is None or estimated_detail(spec.metric, spec.metric_params) is None:
        return decided(training, None)
    weights = np.ones(len(groups)) if training.weights is None else training.weights
    members = class_members(groups, 0)
    outcomes = [  # Each group has a metric of its own, and so a search.
        decided(training._replace(weights=weights * (groups != group), groups=None), rows)
        for group, rows in enumerate(members)
    ]
    return np.concatenate(outcomes)[np.concatenate(members).argsort()]


def _left_out_classes(
    spec: FitSpec, blocks: Blocks, labels: Labels, exclusion: Exclusion, n_jobs: int
) -> tuple[Array, Callable[[], Array], Callable[[], Array]]:
    """The winners, and ways to find the margins and the probabilities."""
    if isinstance(spec, MomentSpec):
        outcome = functools.partial(_by_moments, spec, blocks, labels, exclusion, n_jobs)
    else:
        numbers = blocks.cut_like(labels.class_numbers)
        training = TrainingSet(blocks, numbers, opaque(labels.classes), *exclusion[1:])
        detailed = spec._replace(reducer=spec.class_reducer or spec.reducer)
        outcome = functools.partial(_by_neighbors, detailed, training, labels.class_numbers, n_jobs)

    def find_probabilities() -> Array:
        refuse_oversized((len(labels), len(labels.classes)), 24, "There are too many to hold.")
        again = outcome(PROBABILITIES)
        return if_repeated(winners, again[:, 0], again[:, 1:].copy())

    if isinstance(spec, NeighborSpec) and spec.class_reducer and exclusion.groups is None:
        winners = _by_neighbors(spec, training, None, n_jobs)
        return winners, lambda: outcome(MARGINS)[:, 1].copy(), find_probabilities
    found, margins = outcome(MARGINS).T
    winners = found.astype(np.int64)
    return winners, margins.copy, find_probabilities


def _left_out_targets(
    spec: NeighborSpec, blocks: Blocks, targets: Array, exclusion: Exclusion, n_jobs: int
) -> Array:
    one_class = blocks.cut_like(np.zeros(len(targets), np.int64))
    training = TrainingSet(blocks, one_class, opaque(np.zeros(1)), None, exclusion.groups, targets)
    return _by_neighbors(spec, training, None, n_jobs)


def _left_out(
    estimator: Any, spec: FitSpec, blocks: Blocks, given: dict[str, Any], n_jobs: int
) -> LeaveOneOutResult:
    blocks, computed = _with_companions_computed(blocks)
    given = given | computed
    n_rows = len(blocks.outline)
    is_regression = isinstance(estimator, KNeighborsRegressor)
    targets: Any = (as_regression_targets if is_regression else as_targets)(given["y"], n_rows)
    exclusion = Exclusion.of(estimator, n_rows, given["groups"], given["sample_weight"])
    if isinstance(spec, NeighborSpec) and spec.k_name is not None:
        exclusion.check_k(spec.reducer.request.k, spec.k_name)
    if isinstance(spec, NeighborSpec) and is_regression:
        predictions = _left_out_targets(spec, blocks, targets, exclusion, n_jobs)
        return result_from(targets, predictions, exclusion, given["y"])
    winners, margins, probabilities = _left_out_classes(spec, blocks, targets, exclusion, n_jobs)
    finders = margins, probabilities if hasattr(estimator, "predict_proba") else None
    return result_from(targets, winners, exclusion, given["y"], *finders)


@default_float_errors
def leave_one_out(
    estimator: Any,
    X: Any,
    y: Any,
    groups: Any = None,
    sample_weight: Any = None,
    *,
    n_jobs: int = 1,
) -> LeaveOneOutResult:
    """`fastproto.leave_one_out`, over Dask arrays, computed now.

    It reads the rows several times. If their order is not the same each time, as after a shuffle,
    it persists them.

    Parameters
    ----------
    estimator : MEDClassifier, KNeighborsClassifier, MICDClassifier or GaussianClassifier
        Or `KNeighborsRegressor`. It is not changed.
    X : Dask array, Dask frame or array-like of shape (n, d)
    y : Dask array, Dask series or array-like of shape (n,)
        A regressor's may have a column for each output.
    groups, sample_weight : Dask array, Dask series or array-like of shape (n,), optional
        A group may lie in any number of blocks.
    n_jobs : int, default=1
        The threads in each task.

    Returns
    -------
    LeaveOneOutResult
        Its arrays are NumPy's.

    Raises
    ------
    TypeError
        If the estimator can be trained on one machine only.
    ValueError
        As for `fastproto.leave_one_out`.

    Examples
    --------
    >>> import dask.array as da
    >>> import fastproto as fp
    >>> X = da.arange(100, chunks=25)[:, None]
    >>> fp.distributed.leave_one_out(fp.KNeighborsClassifier(1), X, X[:, 0] >= 50).error
    0.01
    """
    is_regression = isinstance(estimator, KNeighborsRegressor)
    spec = estimator.__fastproto_fit_spec__() if is_regression else spec_of(estimator)
    given = {"y": y, "groups": groups, "sample_weight": sample_weight}
    blocks = blocks_for(estimator, X, **given)
    if not has_no_fixed_order(X):
        with contextlib.suppress(_RowsMoved):
            return _left_out(estimator, spec, blocks, given, n_jobs)
    return _left_out(estimator, spec, _persisted(blocks), given, n_jobs)
