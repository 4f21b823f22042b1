"""Fitting and predicting over blocks, through each classifier's spec."""

import copy
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags

from fastproto._data.labels import number_labels, places_in, union_of_classes
from fastproto._data.table import Table
from fastproto._estimators.classifier import require_classifier
from fastproto._estimators.model import Wrapper
from fastproto._estimators.moments.fit_spec import MomentSpec
from fastproto._estimators.moments.summary import Summary
from fastproto._estimators.neighbors.predictor import NeighborSpec
from fastproto._estimators.predictor import Predictor
from fastproto._estimators.targets import refuse_continuous
from fastproto._jit import Array, Run, default_float_errors
from fastproto._search.dataset import check_k
from fastproto.distributed._blocks import Blocks, label_type
from fastproto.distributed._neighbors import TrainingSet, neighbor_decisions
from fastproto.distributed._tasks import Lazy, later, merged, opaque

FitSpec = NeighborSpec | MomentSpec


def spec_of(estimator: Any) -> FitSpec:
    if (spec := require_classifier(estimator).__fastproto_fit_spec__()) is None:
        raise TypeError(
            f"{type(estimator).__name__} trains on one machine. Fit it there, then use predict."
        )
    return spec


def blocks_for(estimator: Any, X: Any, *, may_be_empty: bool = False, **companions: Any) -> Blocks:
    tags = get_tags(estimator).input_tags
    options = {
        "may_be_empty": may_be_empty,
        "allows_nan": tags.allow_nan,
        "is_mixed": tags.categorical,
    }
    return Blocks.of(X, "X", **options, **companions)


def _summarize(spec: MomentSpec, table: Table, y: Any, weights: Any, n_jobs: int) -> Summary:
    return spec.summarize(table, y, weights, Run(n_jobs))


def _with_classes_checked(summary: Summary, n_rows: int) -> Summary:
    refuse_continuous(summary.classes, n_rows)
    return summary


def lazy_summary(
    spec: MomentSpec,
    training: Blocks,
    labels: list[Lazy],
    weights: list[Lazy] | None,
    n_jobs: int,
) -> Lazy:
    blocks = zip(training.tables, labels, weights or [None] * len(labels), strict=True)
    shared = opaque(spec)
    each = [later(_summarize, shared, *block, n_jobs) for block in blocks]
    return later(_with_classes_checked, merged(Summary.merged, each), len(training.outline))


@default_float_errors
def fit(estimator: Any, X: Any, y: Any, sample_weight: Any = None, *, n_jobs: int = 1) -> Any:
    """Fit a classifier from the merged moments of each block, now.

    Parameters
    ----------
    estimator : MEDClassifier with `prototype="mean"`, MICDClassifier or GaussianClassifier
    X : Dask array, Dask frame or array-like of shape (n, d)
    y : Dask array, Dask series or array-like of shape (n,)
    sample_weight : the same, optional
    n_jobs : int, default=1
        The threads in each task.

    Returns
    -------
    estimator
        The same object, fitted. It equals a local fit, up to rounding.

    Raises
    ------
    TypeError
        If the estimator does not learn from moments.
    ValueError
        If its own `fit` would raise it. The estimator is then as it was.

    Examples
    --------
    >>> import dask.array as da
    >>> import fastproto as fp
    >>> X = da.arange(100, chunks=25)[:, None]
    >>> fp.distributed.fit(fp.MEDClassifier(), X, X[:, 0] >= 50).means_.tolist()
    [[24.5], [74.5]]
    """
    if not isinstance(spec := spec_of(estimator), MomentSpec):
        raise TypeError(f"{estimator!r} keeps every training row. Use classify instead of fit.")
    training = blocks_for(estimator, X, y=y, sample_weight=sample_weight)
    weights = None if sample_weight is None else training.beside(sample_weight, "sample_weight")
    summary = lazy_summary(spec, training, training.beside(y, "y"), weights, n_jobs).compute()
    return estimator.__fastproto_fit__(summary)


def _predict(model: Any, table: Table) -> Array:
    return model.predict(table)


@default_float_errors
def predict(estimator: Any, X: Any, *, n_jobs: int = 1) -> Any:
    """A fitted classifier's predictions for each block.

    Parameters
    ----------
    estimator : a fitted fastproto classifier
        Each worker gets a copy, so a later fit does not change the result.
    X : Dask array, Dask frame or array-like of shape (m, d)
    n_jobs : int, default=1
        The threads in each task.

    Returns
    -------
    Dask array of shape (m,)

    Raises
    ------
    TypeError
        If the estimator is not fastproto's.
    ValueError
        If it is not fitted, or `X` has other features. A bad value is found only when the result is
        computed.

    Examples
    --------
    >>> import dask.array as da
    >>> import fastproto as fp
    >>> model = fp.MEDClassifier().fit([[0], [3]], ["low", "high"])
    >>> fp.distributed.predict(model, da.arange(4, chunks=2)[:, None]).compute().tolist()
    ['low', 'low', 'high', 'high']
    """
    while isinstance(estimator, Wrapper | FrozenEstimator):
        is_ours = isinstance(estimator, Wrapper)
        estimator = estimator.__fastproto_fitted__() if is_ours else estimator.estimator
    model = copy.copy(require_classifier(estimator)).set_params(n_jobs=n_jobs, progress=False)
    queries = blocks_for(model, X, may_be_empty=True)
    model.__fastproto_check_features__(queries.outline)
    shared = opaque(model)
    parts = [later(_predict, shared, table) for table in queries.tables]
    if getattr(model, "outputs_2d_", False):
        return queries.joined(parts, (len(model.classes_),), np.result_type(*model.classes_))
    return queries.joined(parts, (), model.classes_.dtype)


def _classes_of(labels: Any) -> Array:
    return number_labels(labels, len(labels), "y").classes


def _numbered(labels: list[Lazy], n_rows: int) -> tuple[Lazy, list[Lazy]]:
    """All the classes, and each block's class numbers."""
    classes = merged(union_of_classes, [later(_classes_of, block) for block in labels])
    classes = later(refuse_continuous, classes, n_rows)
    return classes, [later(places_in, classes, block) for block in labels]


def _winners(predictor: Predictor, table: Table, n_jobs: int) -> Array:
    return predictor.predict(table, Run(n_jobs))


@default_float_errors
def classify(estimator: Any, X: Any, y: Any, queries: Any, *, n_jobs: int = 1) -> Any:
    """What `estimator.fit(X, y).predict(queries)` gives, where no one worker holds all of `X`.

    Parameters
    ----------
    estimator : MEDClassifier, KNeighborsClassifier, MICDClassifier or GaussianClassifier
        It is not changed.
    X : Dask array, Dask frame or array-like of shape (n, d)
    y : Dask array, Dask series or array-like of shape (n,)
    queries : Dask array, Dask frame or array-like of shape (m, d)
    n_jobs : int, default=1
        The threads in each task.

    Returns
    -------
    Dask array of shape (m,)

    Raises
    ------
    TypeError
        If the estimator can be trained on one machine only.
    ValueError
        If a parameter or a shape is bad. A bad value is found only when the result is computed.

    Examples
    --------
    >>> import dask.array as da
    >>> import fastproto as fp
    >>> X = da.arange(100, chunks=25)[:, None]
    >>> lazy = fp.distributed.classify(fp.KNeighborsClassifier(), X, X[:, 0] >= 50, [[3], [80]])
    >>> lazy.compute().tolist()
    [False, True]
    """
    spec = spec_of(estimator)
    training = blocks_for(estimator, X, y=y)
    asked = training.like(queries, "queries")
    labels = training.beside(y, "y")
    if isinstance(spec, MomentSpec):
        summary = lazy_summary(spec, training, labels, None, n_jobs)
        classes = summary.classes
        predictor = later(type(spec).predictor, opaque(spec), summary)
        winners = [later(_winners, predictor, table, n_jobs) for table in asked.tables]
    else:
        classes, class_numbers = _numbered(labels, len(training.outline))
        if spec.k_name is not None:
            check_k(spec.reducer.request.k, len(training.outline), False, spec.k_name)
        labelled = TrainingSet(training, class_numbers, classes)
        winners = neighbor_decisions(spec, labelled, asked, None, n_jobs)
    return asked.joined([later(np.take, classes, block) for block in winners], (), label_type(y))
