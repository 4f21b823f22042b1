"""Fitting, predicting and leave-one-out over blocks."""

from typing import Any

import dask
import numpy as np
from sklearn.base import clone

from fastproto._engines.moments import Moments
from fastproto._engines.table import Table
from fastproto._inputs import Labels, as_labels, check_same_features
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto.classifiers._base import DistanceClassifier, left_out_by_rule
from fastproto.classifiers._covariance import CovarianceClassifier
from fastproto.classifiers._streaming import Summary, union
from fastproto.classifiers.knn import KNeighborsClassifier
from fastproto.classifiers.med import MEDClassifier
from fastproto.distributed._blocks import Lazy, Sharded, later, merged, opaque
from fastproto.distributed._rules import neighbour_winners
from fastproto.evaluation import LeaveOneOutResult


def _uses_moments(estimator: Any) -> bool:
    is_mean = isinstance(estimator, MEDClassifier) and estimator.prototype == "mean"
    return is_mean or isinstance(estimator, CovarianceClassifier)


def _for_workers(estimator: Any, n_jobs: int) -> Any:
    """A twin that shares the fitted arrays, and that a later fit does not reach."""
    if not isinstance(estimator, DistanceClassifier | KNeighborsClassifier):
        raise TypeError(
            f"estimator must be a fastproto classifier, not {type(estimator).__name__}."
        )
    twin = object.__new__(type(estimator))
    twin.__dict__.update(vars(estimator), n_jobs=n_jobs, progress=False)
    return twin


def _trainable(estimator: Any, n_jobs: int) -> Any:
    model = clone(_for_workers(estimator, n_jobs))
    if not isinstance(model, MEDClassifier | KNeighborsClassifier | CovarianceClassifier):
        raise TypeError(
            f"{type(model).__name__} trains on one machine. Fit it there, then use predict."
        )
    return model


def _summarise(model: Any, table: Table, y: Any, weights: Any) -> Summary:
    return model._summarise(table, y, weights, model._run())


def _summary(
    model: Any, training: Sharded, labels: list[Lazy], weights: list[Lazy] | None = None
) -> Lazy:
    blocks = zip(training.tables, labels, weights or [None] * len(labels), strict=True)
    shared = opaque(model)
    return merged(Summary.merged, [later(_summarise, shared, *block) for block in blocks])


def _fitted(model: Any, summary: Summary, columns: Array | None) -> Any:
    return clone(model)._fit_summary(summary, columns)


def fit(estimator: Any, X: Any, y: Any, sample_weight: Any = None, *, n_jobs: int = 1) -> Any:
    """Fit mean MED, MICD or a Gaussian classifier from each block's moments, and return it."""
    model, training = _trainable(estimator, n_jobs), Sharded.of(X, "X")
    if not _uses_moments(model):
        raise TypeError(f"{estimator!r} keeps every training row. Use classify instead of fit.")
    weights = None if sample_weight is None else training.beside(sample_weight, "sample_weight")[0]
    summary = _summary(model, training, training.beside(y, "y")[0], weights).compute()
    return estimator._fit_summary(summary, training.outline.columns)


def _predict(model: Any, table: Table) -> Array:
    return model.predict(table)


def predict(estimator: Any, X: Any, *, n_jobs: int = 1) -> Any:
    """A fitted classifier's predictions, as a lazy Dask array."""
    model, queries = _for_workers(estimator, n_jobs), Sharded.of(X, "X", may_be_empty=True)
    model._require_fit()
    check_same_features(
        queries.outline, model.n_features_in_, model._saved["columns"], type(model).__name__
    )
    shared, outputs = opaque(model), model.classes_ if getattr(model, "outputs_2d_", False) else []
    parts = [later(_predict, shared, table) for table in queries.tables]
    if outputs:
        return queries.joined(parts, (len(outputs),), np.result_type(*outputs))
    return queries.joined(parts, (), model.classes_.dtype)


def _classes_of(labels: Any) -> Array:
    return as_labels(labels, len(labels), "y").classes


def _coded(labels: list[Lazy]) -> tuple[Lazy, list[Lazy]]:
    classes = merged(union, [later(_classes_of, block) for block in labels])
    return classes, [later(np.searchsorted, classes, block) for block in labels]


def classify(estimator: Any, X: Any, y: Any, queries: Any, *, n_jobs: int = 1) -> Any:
    """What `estimator.fit(X, y).predict(queries)` gives, as a lazy Dask array.

    No worker holds all of `X`, and `estimator` is not changed.
    """
    model, training = _trainable(estimator, n_jobs), Sharded.of(X, "X")
    asked, (labels, dtype) = training.like(queries, "queries"), training.beside(y, "y")
    if _uses_moments(model):
        fitted = later(_fitted, opaque(model), _summary(model, training, labels), None)
        return asked.joined([later(_predict, fitted, table) for table in asked.tables], (), dtype)
    classes, codes = _coded(labels)
    winners = neighbour_winners(model, training, codes, classes, asked, n_jobs)
    return asked.joined([later(np.take, classes, block) for block in winners], (), dtype)


def _left_out_block(model: Any, table: Table, codes: Array) -> Array:
    return left_out_by_rule(model._rule(), table, codes, model._run())


def _split_doubtful(
    model: Any, table: Table, codes: Array, winners: Array
) -> tuple[Moments, Array]:
    return model._split_doubtful(table, codes, winners < 0, model._run())


def _left_out_by_moments(
    model: Any, training: Sharded, labels: list[Lazy], codes: list[Lazy]
) -> tuple[Array, Array]:
    model = _fitted(model, _summary(model, training, labels).compute(), None)
    shared = opaque(model)
    blocks = [(shared, *block) for block in zip(training.tables, codes, strict=True)]
    parts, own = dask.compute([later(_left_out_block, *block) for block in blocks], codes)
    winners, all_codes = np.concatenate(parts), np.concatenate(own)
    if (winners < 0).any():
        splits = [
            later(_split_doubtful, *block, part) for block, part in zip(blocks, parts, strict=True)
        ]
        sure, rows = dask.compute(
            merged(Moments.merged, [s[0] for s in splits]), [s[1] for s in splits]
        )
        model._refit_doubtful(winners, all_codes, sure, np.concatenate(rows), Run())
    return winners, all_codes


def leave_one_out(estimator: Any, X: Any, y: Any, *, n_jobs: int = 1) -> LeaveOneOutResult:
    """`fastproto.leave_one_out`, computed now. The result's arrays are NumPy's."""
    model, training = _trainable(estimator, n_jobs), Sharded.of(X, "X")
    if len(training.outline) < 2:
        raise ValueError("Leave-one-out needs at least 2 rows in X.")
    labels, _ = training.beside(y, "y")
    classes, codes = _coded(labels)
    if _uses_moments(model):
        winners, own = _left_out_by_moments(model, training, labels, codes)
    else:
        lazy = neighbour_winners(model, training, codes, classes, None, n_jobs), codes
        winners, own = map(np.concatenate, dask.compute(*lazy))
    return LeaveOneOutResult._of(Labels(classes.compute(), own), winners)
