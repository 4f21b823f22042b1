"""Leave-one-out over blocks."""

import contextlib
from typing import Any

import dask
import numpy as np

from fastproto._data.labels import Labels, class_members
from fastproto._data.table import Table
from fastproto._estimators.held_out.folds import Exclusion
from fastproto._estimators.moments.fit_spec import FitSpec, MomentSpec, NeighborSpec
from fastproto._estimators.targets import as_regression_targets, as_targets
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._metrics.catalogue import estimated_detail
from fastproto.distributed._blocks import Blocks, joined_values
from fastproto.distributed._left_out_moments import left_out_by_moments
from fastproto.distributed._models import blocks_for, spec_of
from fastproto.distributed._neighbors import TrainingSet, neighbor_decisions
from fastproto.distributed._partitions import has_no_fixed_order
from fastproto.distributed._tasks import later, opaque
from fastproto.evaluation import LeaveOneOutResult, result_from
from fastproto.neighbors import KNeighborsRegressor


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
    spec: NeighborSpec, training: TrainingSet, own_classes: Array | None, n_jobs: int
) -> Array:
    """Each left-out row's prediction or, given their `own_classes`, (n, 2) winners and margins."""

    def decided(among: TrainingSet, rows: Array | None) -> Array:
        queries = None if rows is None else training.blocks.subset(rows)
        owns = None
        if own_classes is not None:
            numbers = own_classes if rows is None else own_classes[rows]
            owns = (training.blocks if queries is None else queries).cut_like(numbers)
        lazy = neighbor_decisions(spec, among, queries, owns, n_jobs)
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
    spec: NeighborSpec, blocks: Blocks, labels: Labels, exclusion: Exclusion, n_jobs: int
) -> LeaveOneOutResult:
    numbers = blocks.cut_like(labels.class_numbers)
    training = TrainingSet(blocks, numbers, opaque(labels.classes), *exclusion[1:])
    judging = spec._replace(rule=spec.judging_rule or spec.rule)

    def judged() -> Array:
        return _by_neighbors(judging, training, labels.class_numbers, n_jobs).T

    if spec.judging_rule is None or exclusion.groups is not None:
        winners, margins = judged()
        return result_from(labels, winners.astype(np.int64), exclusion, margins.copy)
    winners = _by_neighbors(spec, training, None, n_jobs)
    return result_from(labels, winners, exclusion, lambda: judged()[1].copy())


def _left_out_targets(
    spec: NeighborSpec, blocks: Blocks, targets: Array, exclusion: Exclusion, n_jobs: int
) -> LeaveOneOutResult:
    one_class = blocks.cut_like(np.zeros(len(targets), np.int64))
    training = TrainingSet(blocks, one_class, opaque(np.zeros(1)), None, exclusion.groups, targets)
    return result_from(targets, _by_neighbors(spec, training, None, n_jobs), exclusion, None)


def _left_out(
    estimator: Any, spec: FitSpec, blocks: Blocks, given: dict[str, Any], n_jobs: int
) -> LeaveOneOutResult:
    blocks, computed = _with_companions_computed(blocks)
    given, n_rows = given | computed, len(blocks.outline)
    is_regression = isinstance(estimator, KNeighborsRegressor)
    targets: Any = (as_regression_targets if is_regression else as_targets)(given["y"], n_rows)
    exclusion = Exclusion.of(estimator, n_rows, given["groups"], given["sample_weight"])
    if isinstance(spec, MomentSpec):
        winners, margins = left_out_by_moments(spec, blocks, targets, exclusion, n_jobs).T
        return result_from(targets, winners.astype(np.int64), exclusion, margins.copy)
    if spec.k_name is not None:
        exclusion.check_k(spec.rule.request.k, spec.k_name)
    left_out = _left_out_targets if is_regression else _left_out_classes
    return left_out(spec, blocks, targets, exclusion, n_jobs)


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
