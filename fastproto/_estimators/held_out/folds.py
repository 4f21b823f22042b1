"""What is left out with each training row, and collecting the held-out decision for every row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from fastproto._data.arrays import as_table, as_weights
from fastproto._data.labels import Labels, class_members, label_array, number_labels, places_in
from fastproto._data.parameters import check_count
from fastproto._data.sparse_formats import is_sparse
from fastproto._data.table import Table
from fastproto._estimators.model import Model, Wrapper, describe_foreign
from fastproto._estimators.targets import as_regression_targets, as_targets
from fastproto._jit import Array, Run
from fastproto._jit.memory import refuse_oversized
from fastproto._search.dataset import check_k
from fastproto._search.reducers.reducer import Decision

# Which of the estimators, which of the rows, and the decision. One for undecided rows may follow.
HeldOutResult = tuple[int, slice | Array, Decision]


def _group_numbers(groups: Any, n_rows: int) -> Array:
    values = label_array(groups, "groups")
    labels = number_labels(values[:, 0] if values.shape[1:] == (1,) else values, n_rows, "groups")
    return labels.class_numbers.astype(np.int32)


def takes_weights(estimator: Any) -> bool:
    if isinstance(estimator, Wrapper):
        return takes_weights(estimator.estimator)
    return has_fit_parameter(estimator, "sample_weight")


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
            raise ValueError(f"{type(estimator).__name__} takes no sample_weight.")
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
    table: Table
    targets: Any  # `Labels`, or a regressor's values
    exclusion: Exclusion

    @classmethod
    def of(
        cls, estimator: Any, X: Any, y: Any, groups: Any, sample_weight: Any, n_folds: Any
    ) -> Folds:
        """Without `groups`, an estimator that must be refitted gets `n_folds` as its groups."""
        n_folds = check_count(n_folds, "folds", 2)
        tags = get_tags(estimator).input_tags
        table = as_table(X, "X", allows_nan=tags.allow_nan)
        targets = (as_targets if is_classifier(estimator) else as_regression_targets)(y, len(table))
        exclusion = Exclusion.of(estimator, len(table), groups, sample_weight)
        # In a precomputed graph a stored zero is a neighbour, and a table would drop it.
        folds = cls(X if tags.pairwise and is_sparse(X) else table, table, targets, exclusion)
        if groups is None and getattr(estimator, "_needs_refits", False):
            return folds._replace(exclusion=exclusion._replace(groups=folds.dealt(n_folds)))
        return folds

    def dealt(self, n_folds: int) -> Array:
        """A seeded fold number for each row. Folds are stratified, or else hold whole groups."""
        if self.groups is None:
            keys = [self.targets.class_numbers]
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
        options: dict[str, Any] = {} if self.weights is None else {"sample_weight": self.weights}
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


MARGINS = "margins"


class Answers:
    """The predictions and, if one is `wanted`, the results of another of `Decision`'s methods."""

    def __init__(self, targets: Any, wanted: str | None, n_settings: int = 1) -> None:
        self._targets = targets
        self._wanted = wanted
        count = len(targets)
        self._deferred: list[tuple[Any, Decision, Run]] = []
        if not isinstance(targets, Labels):
            self.predictions = np.empty(targets.shape)
            self._wanted = None
            return
        self.predictions = np.empty(count, np.min_scalar_type(-len(targets.classes)))
        shape = {None: (0,), MARGINS: (count,)}.get(wanted, (count, len(targets.classes)))
        refuse_oversized((n_settings, *shape), 8, "Use fewer settings, or score by predictions.")
        self._details = np.empty(shape)

    def take(self, rows: slice | Array, decision: Decision, run: Run) -> None:
        self.predictions[rows] = decision.predictions
        if self._wanted and decision.is_deferred:
            self._deferred.append((rows, decision, run.without_progress()))
        elif self._wanted:
            self._take_details(rows, decision, run)

    def _take_details(self, rows: slice | Array, decision: Decision, run: Run) -> None:
        if self._wanted == MARGINS:
            self._details[rows] = decision.margins(self._targets.class_numbers[rows], run)
        else:
            self._details[rows] = getattr(decision, str(self._wanted))(run)

    def details(self) -> Array:
        """What was wanted."""
        for waiting in self._deferred:
            self._take_details(*waiting)
        self._deferred = []
        return self._details


def unfitted_copy(estimator: Any, n_jobs: int | None, progress: bool | None) -> Any:
    """Clone an estimator, and override its settings with any of these that are not None."""
    if isinstance(estimator, FrozenEstimator):
        raise TypeError(
            "A FrozenEstimator cannot be fitted again, so no row can be left out of it. Pass the "
            "estimator inside it, or call its score on rows that it has not seen."
        )
    if isinstance(estimator, type) or not hasattr(estimator, "_left_out"):
        raise TypeError(
            "estimator must be a fastproto classifier that wraps no other, or KNeighborsRegressor, "
            f"not {describe_foreign(estimator)} For any other, use "
            "sklearn.model_selection.cross_val_predict with cv=LeaveOneOut()."
        )
    given = {"n_jobs": n_jobs, "progress": progress}
    return clone(estimator).set_params(**{key: at for key, at in given.items() if at is not None})


def answers_of(
    estimators: Sequence[Any], folds: Folds, wanted: str | None, run: Run
) -> list[Answers]:
    """Held-out results of estimators that differ only in `_shared_parameters`. It fits them."""
    answers = [Answers(folds.targets, wanted, len(estimators)) for _ in estimators]
    for at, rows, decision in estimators[0]._left_out(estimators, folds, run):
        answers[at].take(rows, decision, run)
    return answers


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
    """Class distances, with inf for a class that is not `present` in the training rows."""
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
    """Held-out results from one search, for models that keep their rows and have `_decisions`.

    One search hides each row's group. But a metric that is estimated differs for each.
    """
    model = estimators[0]
    if folds.groups is None or not estimates_metric:
        yield from folds.fit(model)._decisions(estimators, None, folds.groups, run)
        return
    for rows, rest in _each_split(folds, folds.groups, run):
        queries = folds.table.take(rows)
        refit = rest.fit(_new_copy(model))
        for at, span, decision in refit._decisions(estimators, queries, None, run):
            yield at, rows[span], decision
