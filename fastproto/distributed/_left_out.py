"""Leave-one-out over blocks."""

from typing import Any

import dask
import numpy as np

from fastproto._data.labels import Labels
from fastproto._jit.float_errors import default_float_errors
from fastproto._jit.memory import Array
from fastproto._metrics.catalogue import estimated_detail
from fastproto.classifiers._left_out.folds import Exclusion
from fastproto.classifiers._recipes import MomentRecipe, NeighborRecipe
from fastproto.classifiers._targets import as_targets
from fastproto.distributed._blocks import Blocks, opaque
from fastproto.distributed._left_out_moments import left_out_by_moments
from fastproto.distributed._models import blocks_for, recipe_of
from fastproto.distributed._neighbors import TrainingSet, neighbor_decisions
from fastproto.evaluation import LeaveOneOutResult, result_from


def _computed(blocks: Blocks, data: Any, name: str) -> Any:
    """One value for each row. They take no more room than the result will."""
    if not dask.is_dask_collection(data):
        return data
    return np.concatenate(dask.compute(*blocks.beside(data, name)[0]))


def _by_neighbors(
    recipe: NeighborRecipe, training: TrainingSet, labels: Labels, n_jobs: int
) -> Array:
    """(n, 2) winners and margins."""
    recipe = recipe._replace(rule=recipe.judging_rule or recipe.rule)
    blocks, groups = training.blocks, training.groups
    if groups is None or estimated_detail(recipe.metric, recipe.metric_params) is None:
        lazy = neighbor_decisions(recipe, training, None, training.class_numbers, n_jobs)
        return np.vstack(dask.compute(*lazy))
    outcome = np.empty((len(labels), 2))
    weights = np.ones(len(labels)) if training.weights is None else training.weights
    for group in range(groups.max() + 1):  # Each has a metric of its own, and so a search.
        rows = np.flatnonzero(groups == group)
        rest = training._replace(weights=weights * (groups != group), groups=None)
        queries = blocks.subset(rows)
        own = [opaque(labels.class_numbers[rows[span]]) for span in queries.spans]
        outcome[rows] = np.vstack(
            dask.compute(*neighbor_decisions(recipe, rest, queries, own, n_jobs))
        )
    return outcome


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

    Parameters
    ----------
    estimator : MEDClassifier, KNeighborsClassifier, MICDClassifier or GaussianClassifier
        It is not changed.
    X : Dask array, Dask frame or array-like of shape (n, d)
    y : Dask array, Dask series or array-like of shape (n,)
    groups, sample_weight : the same, optional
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
    recipe, blocks = recipe_of(estimator), blocks_for(estimator, X)
    labels = as_targets(_computed(blocks, y, "y"), len(blocks.outline))
    given = _computed(blocks, groups, "groups"), _computed(blocks, sample_weight, "sample_weight")
    exclusion = Exclusion.of(estimator, len(labels), *given)
    if isinstance(recipe, MomentRecipe):
        winners, margins = left_out_by_moments(recipe, blocks, labels, exclusion, n_jobs).T
        return result_from(labels, winners.astype(np.int64), exclusion.weights, margins.copy)
    if recipe.k_name is not None:
        exclusion.check_k(recipe.rule.request.k, recipe.k_name)
    numbers = [opaque(labels.class_numbers[span.start : span.stop]) for span in blocks.spans]
    training = TrainingSet(blocks, numbers, opaque(labels.classes), *exclusion[1:])

    def judged() -> Array:
        return _by_neighbors(recipe, training, labels, n_jobs).T

    if recipe.judging_rule is None or groups is not None:
        winners, margins = judged()
        return result_from(labels, winners.astype(np.int64), exclusion.weights, margins.copy)
    winners = np.concatenate(
        dask.compute(*neighbor_decisions(recipe, training, None, None, n_jobs))
    )
    return result_from(labels, winners, exclusion.weights, lambda: judged()[1].copy())
