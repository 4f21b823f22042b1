"""Really fitting a model without each group, where no shortcut gives the same answers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.base import clone

from fastproto._data.labels import class_members, places_in
from fastproto._estimators.held_out.folds import Folds
from fastproto._estimators.model import Model
from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto._search.reducers.decisions import HeldOutResult


def _each_split(folds: Folds, numbers: Array, run: Run) -> Iterator[tuple[Array, Folds]]:
    """The rows that have each of these fold numbers, and all the others."""
    folds.table.check(run)
    members = class_members(numbers, 0)
    for fold in run.steps(len(members)):
        yield members[fold], folds.take(np.flatnonzero(numbers != fold))


def _new_copy(estimator: Any) -> Any:
    """Nothing that one fold taught it may reach the next, as it would under `warm_start`."""
    model = clone(estimator)
    # Each fit would show a bar of its own.
    return model.set_params(progress=False) if isinstance(model, Model) else model


def _class_distances(model: Any, present: Array, folds: Folds, rows: Array) -> Array:
    """They are inf for a class that is not among those `present` in the model's training rows."""
    classes = folds.targets.classes
    distances = np.full((len(rows), len(classes)), np.inf)
    if model is None:  # An only class wins at any distance.
        distances[:, places_in(classes, present)] = np.finfo(np.float64).max
    else:
        distances[:, places_in(classes, present)] = model.class_distances(folds.take(rows).X)
    return distances


def refit_each_fold(
    estimator: Any, folds: Folds, numbers: Array, run: Run
) -> Iterator[tuple[Array, Callable[[Array], Array]]]:
    """Each fold's rows, and the class distances of any rows under a model fitted without it."""
    for rows, rest in _each_split(folds, numbers, run):
        labels = rest.targets.take(slice(None))
        model = None
        if len(labels.classes) > 1:
            model = rest._replace(targets=labels).fit(_new_copy(estimator))
        present = labels.classes if model is None else np.asarray(model.classes_)
        yield rows, functools.partial(_class_distances, model, present, folds)


def by_search(
    estimators: Sequence[Any], folds: Folds, estimates_metric: bool, run: Run
) -> Iterator[HeldOutResult]:
    """For models that keep their rows, and have `_judge(estimators, queries, groups, run)`.

    One search hides each row's group. But a metric that is estimated differs for each.
    """
    model = estimators[0]
    if folds.groups is None or not estimates_metric:
        yield from folds.fit(model)._judge(estimators, None, folds.groups, run)
        return
    for rows, rest in _each_split(folds, folds.groups, run):
        queries, refit = folds.table.take(rows), rest.fit(_new_copy(model))
        for at, span, decision in refit._judge(estimators, queries, None, run):
            yield at, rows[span], decision
