"""The training data, and what is left out with each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from fastproto._data.arrays import as_table, as_weights
from fastproto._data.labels import Labels, label_array, number_labels
from fastproto._data.parameters import check_count
from fastproto._data.sparse_formats import is_sparse
from fastproto._data.table import Table
from fastproto._estimators.model import Model
from fastproto._estimators.targets import as_regression_targets, as_targets
from fastproto._estimators.wrapper import Wrapper
from fastproto._jit.memory import Array
from fastproto._search.prototypes import check_k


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
    X: Any  # as `fit` takes it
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
        table, targets = self.table.take(rows), self.targets
        if isinstance(targets, Labels):
            targets = Labels(targets.classes, targets.class_numbers[rows])
        else:
            targets = targets[rows]
        weights, groups = (each if each is None else each[rows] for each in self.exclusion[1:])
        X = table if isinstance(self.X, Table) else _safe_indexing(self.X, rows)
        return Folds(X, table, targets, Exclusion(len(rows), weights, groups))
