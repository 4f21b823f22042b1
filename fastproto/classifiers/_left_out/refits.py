"""Really fitting a model without each group, where no shortcut gives the same answers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastproto._jit.memory import Array
from fastproto._jit.run import Run
from fastproto.classifiers._left_out.folds import Folds
from fastproto.classifiers._left_out.judgements import Judged


def _each_split(model: Any, folds: Folds, run: Run) -> Iterator[tuple[Array, Folds]]:
    """Each group's rows, and all the others."""
    folds.table.check(run)
    model.set_params(progress=False)  # Each fit would show a bar of its own.
    members = folds.exclusion.members()
    for group in run.steps(len(members)):
        yield members[group], folds.take(np.flatnonzero(folds.groups != group))


def distances_by_refits(model: Any, folds: Folds, run: Run) -> Iterator[tuple[Array, Array]]:
    """Each group's rows and their class distances, which are inf for a class that it took away."""
    classes = folds.targets.classes
    for rows, rest in _each_split(model, folds, run):
        rest._replace(targets=rest.targets.take(slice(None))).fit(model)
        distances = np.full((len(rows), len(classes)), np.inf)
        present = np.searchsorted(classes, model.classes_)
        distances[:, present] = model.class_distances(folds.table.take(rows))
        yield rows, distances


def by_search(
    variants: Sequence[Any], folds: Folds, estimates_metric: bool, run: Run
) -> Iterator[Judged]:
    """For models that keep their rows, and have `_judge(variants, queries, groups, run)`.

    One search hides each row's group. But a metric that is estimated differs for each.
    """
    model = variants[0]
    if folds.groups is None or not estimates_metric:
        yield from folds.fit(model)._judge(variants, None, folds.groups, run)
        return
    for rows, rest in _each_split(model, folds, run):
        queries = folds.table.take(rows)
        for at, span, judgement in rest.fit(model)._judge(variants, queries, None, run):
            yield at, rows[span], judgement
