"""What is left out with each training row, and fitting an estimator without it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.validation import has_fit_parameter

from fastproto._data.arrays import as_table, as_weights, refuse_lazy
from fastproto._data.frames import column_names
from fastproto._data.labels import Labels, class_members, label_array, number_labels, places_in
from fastproto._data.parameters import check_count
from fastproto._data.sparse_formats import is_sparse
from fastproto._data.table import Table
from fastproto._dense import votes
from fastproto._estimators import pipelines
from fastproto._estimators.model import Model, Wrapper
from fastproto._estimators.targets import as_regression_targets, as_targets
from fastproto._jit import Array, Run
from fastproto._search.dataset import check_k
from fastproto._search.reducers.reducer import ByDistances, Decision

# Which of the estimators, which of the rows, and the decision. One for undecided rows may follow.
HeldOutResult = tuple[int, slice | Array, Decision]


def _group_numbers(groups: Any, n_rows: int) -> Array:
    values = label_array(groups, "groups")
    labels = number_labels(values[:, 0] if values.shape[1:] == (1,) else values, n_rows, "groups")
    return labels.class_numbers.astype(np.int32)


def takes_weights(estimator: Any) -> bool:
    last = pipelines.last_step(estimator)[1]
    if isinstance(last, Wrapper):
        return takes_weights(last.estimator)
    return has_fit_parameter(last, "sample_weight")


def starts_with_pipeline(estimator: Any) -> bool:
    """If so, `X` goes to its first step as it is, and may be anything that has rows."""
    while isinstance(estimator, Wrapper | FrozenEstimator):
        estimator = estimator.estimator
    return isinstance(estimator, Pipeline)


def needs_refits(estimator: Any) -> bool:
    """Whether a row can be left out only by fitting again without it."""
    return isinstance(estimator, Pipeline) or getattr(estimator, "_needs_refits", False)


class Exclusion(NamedTuple):
    """How much each row counts, and the group that is left out with it."""

    n_rows: int
    weights: Array | None
    groups: Array | None  # int32 numbers. None leaves out each row alone.

    @classmethod
    def of(cls, estimator: Any, n_rows: int, groups: Any, sample_weight: Any) -> Exclusion:
        if n_rows < 2:
            raise ValueError("Leave-one-out needs at least 2 rows in X, but it has 1 sample.")
        if sample_weight is not None and not takes_weights(estimator):
            name = type(pipelines.last_step(estimator)[1]).__name__
            raise ValueError(f"{name} takes no sample_weight.")
        numbers = None if groups is None else _group_numbers(groups, n_rows)
        exclusion = cls(n_rows, as_weights(sample_weight, n_rows), numbers)
        if not exclusion.fewest_remaining:
            what = "row" if groups is None else "group"
            having = "" if sample_weight is None else " with any weight"
            raise ValueError(f"There is only one {what}{having}, so nothing is left without it.")
        return exclusion

    @property
    def n_groups(self) -> int | None:
        return None if self.groups is None else int(self.groups.max()) + 1

    @property
    def n_present(self) -> int:
        return self.n_rows if self.weights is None else int(np.count_nonzero(self.weights))

    @property
    def fewest_remaining(self) -> int:
        """The rows that have any weight, once the most are left out."""
        if self.groups is None:
            return self.n_present - 1
        groups = self.groups if self.weights is None else self.groups[self.weights > 0]
        return len(groups) - int(np.bincount(groups).max())

    def check_k(self, k: int, name: str) -> None:
        if self.groups is None:
            check_k(k, self.n_present, True, name)
        elif k > (available := self.fewest_remaining):
            raise ValueError(
                f"{name}={k} is too large: there are only {available} prototypes outside the "
                f"largest group (n_samples = {self.n_rows})."
            )


class Folds(NamedTuple):
    X: ArrayLike | Table  # as `fit` takes it
    table: Table  # For a pipeline it has only the number of rows.
    targets: Any  # `Labels`, or a regressor's values
    exclusion: Exclusion

    @classmethod
    def of(
        cls, estimator: Any, X: Any, y: Any, groups: Any, sample_weight: Any, n_folds: Any
    ) -> Folds:
        """Without `groups`, an estimator that must be refitted gets `n_folds` as its groups."""
        n_folds = check_count(n_folds, "folds", 2)
        if starts_with_pipeline(estimator):
            refuse_lazy(X, "X")
            # Scikit-learn cannot index Zarr's arrays, and would load them whole in any case.
            is_sliced = (
                len(getattr(X, "shape", ())) == 2 and hasattr(X, "dtype") and not is_sparse(X)
            )
            (X,) = indexable(X[:, :] if is_sliced else X)
            table = Table(np.zeros((X.shape[0] if hasattr(X, "shape") else len(X), 1), bool), "X")
        else:
            tags = get_tags(estimator).input_tags
            table = as_table(X, "X", allows_nan=tags.allow_nan, is_mixed=tags.categorical)
            # In a precomputed graph a stored zero is a neighbour, and a table would drop it.
            X = X if tags.pairwise and is_sparse(X) else table
        targets = (as_targets if is_classifier(estimator) else as_regression_targets)(y, len(table))
        exclusion = Exclusion.of(estimator, len(table), groups, sample_weight)
        folds = cls(X, table, targets, exclusion)
        if groups is None and needs_refits(estimator):
            return folds._replace(exclusion=exclusion._replace(groups=folds.dealt(n_folds)))
        return folds

    def features_of(self, fitted: Any) -> tuple[int, Array | None]:
        """The number of columns in `X`, and their labels."""
        if starts_with_pipeline(fitted):
            return getattr(fitted, "n_features_in_", 1), column_names(self.X)
        return self.table.width, self.table.columns

    def dealt(self, n_folds: int) -> Array:
        """A seeded fold number for each row. Folds are stratified, or else hold whole groups."""
        if self.groups is None:
            is_labelled = isinstance(self.targets, Labels)
            keys = [self.targets.class_numbers if is_labelled else np.zeros(len(self.targets))]
            keys += [] if self.weights is None else [self.weights == 0]
        else:
            keys = [-np.bincount(self.groups)]  # The largest first, to even out the folds.
        count = len(keys[0])
        numbers = np.empty(count, np.int32)
        order = np.lexsort((np.random.default_rng(0).permutation(count), *keys))
        numbers[order] = np.arange(count) % min(n_folds, count)
        return numbers if self.groups is None else numbers[self.groups]

    @property
    def weights(self) -> Array | None:
        return self.exclusion.weights

    @property
    def groups(self) -> Array | None:
        return self.exclusion.groups

    def fit(self, model: Any) -> Any:
        options = pipelines.weight_params(model, self.weights)
        if isinstance(model, Wrapper):  # It leaves rows out too, as it is fitted.
            options["groups"] = self.groups
        y = self.targets if isinstance(model, Model) else np.asarray(self.targets)
        return model.fit(self.X, y, **options)

    def take(self, rows: Array) -> Folds:
        """A copy of these rows of a checked table, under the same class numbers."""
        table = self.table.take(rows)
        targets = self.targets
        if isinstance(targets, Labels):
            targets = Labels(targets.classes, targets.class_numbers[rows])
        else:
            targets = targets[rows]
        weights, groups = (each if each is None else each[rows] for each in self.exclusion[1:])
        X = table if isinstance(self.X, Table) else _safe_indexing(self.X, rows)
        return Folds(X, table, targets, Exclusion(len(rows), weights, groups))


def each_split(folds: Folds, numbers: Array, run: Run) -> Iterator[tuple[Array, Folds]]:
    """The rows that have each of these fold numbers, and all the others."""
    folds.table.check(run)
    members = class_members(numbers, 0)
    for fold in run.steps(len(members)):
        yield members[fold], folds.take(np.flatnonzero(numbers != fold))


def new_copy(estimator: Any) -> Any:
    """Nothing that one fold taught it may reach the next, as it would under `warm_start`."""
    model = clone(estimator)
    # Each fit would show a bar of its own.
    is_ours = isinstance(pipelines.last_step(model)[1], Model)
    return pipelines.with_options(model, progress=False) if is_ours else model


def _class_distances(model: Any, present: Array, folds: Folds, rows: Array) -> Array:
    """Class distances, with inf for a class that is not `present` in the training rows."""
    classes = folds.targets.classes
    distances = np.full((len(rows), len(classes)), np.inf)
    if model is None:  # An only class wins at any distance.
        distances[:, places_in(classes, present)] = np.finfo(np.float64).max
    else:
        found = pipelines.class_distances(model, folds.take(rows).X)
        distances[:, places_in(classes, present)] = found
    return distances


def refit_each_fold(
    estimator: Any, folds: Folds, numbers: Array, run: Run
) -> Iterator[tuple[Array, Callable[[Array], Array]]]:
    """Each fold's rows, and the class distances of any rows under a model fitted without it."""
    for rows, rest in each_split(folds, numbers, run):
        labels = rest.targets.take(slice(None))
        model = None
        if len(labels.classes) > 1:
            model = rest._replace(targets=labels).fit(new_copy(estimator))
        present = labels.classes if model is None else np.asarray(model.classes_)
        yield rows, functools.partial(_class_distances, model, present, folds)


def by_search(
    estimators: Sequence[Any], folds: Folds, estimates_metric: bool, run: Run
) -> Iterator[HeldOutResult]:
    """Held-out results from one search, for models that keep their rows and have `_decisions`.

    One search hides each row's group. But a metric that is estimated differs for each.
    """
    model = estimators[0]
    if folds.groups is None or not estimates_metric:
        yield from folds.fit(model)._decisions(estimators, None, folds.groups, run)
        return
    for rows, rest in each_split(folds, folds.groups, run):
        queries = folds.table.take(rows)
        refit = rest.fit(new_copy(model))
        for at, span, decision in refit._decisions(estimators, queries, None, run):
            yield at, rows[span], decision


def decide_by_refit(
    classifier: Any, X: Any, labels: Labels, fit_params: dict[str, Any], held_out: Any
) -> Decision:
    """What a new fit makes of held-out rows, among all the classes, of which X may lack some."""
    present = labels.take(slice(None))
    places = places_in(labels.classes, present.classes)
    if len(places) > 1:
        model = new_copy(classifier).fit(X, present, **fit_params)
        return model._decision_among(held_out, places, len(labels.classes))
    count = held_out.shape[0] if hasattr(held_out, "shape") else len(held_out)
    distances = np.full((count, len(labels.classes)), np.inf)
    distances[:, places] = 0
    return ByDistances(distances.argmin(axis=1), distances, votes.DEVIANCES)
