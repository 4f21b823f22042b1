"""Scaling each class's tally of votes by an estimator's `class_weight`.

A tally is scaled as a whole. So 7 votes from a class of 700 rows tie with 3 from one of 300.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from fastproto._data.arrays import scaled_below_one
from fastproto._data.labels import Labels, name_classes, place_of
from fastproto._data.parameters import check_number
from fastproto._jit import Array, cached_property


def check_class_weight(class_weight: Any) -> None:
    """Check all that does not depend on the classes."""
    is_list = isinstance(class_weight, list)
    for each in class_weight if is_list else [class_weight]:
        if each is None or (isinstance(each, str) and each == "balanced"):
            continue
        if not hasattr(each, "items"):
            raise ValueError(f"class_weight must be a dict, 'balanced' or None, not {each!r}.")
        for label, weight in each.items():
            check_number(weight, f"class_weight[{label!r}]")


class ClassTotals:
    """The weight of each class in one column of the training labels.

    `output` is that column's place, and how many there are.
    """

    def __init__(
        self, labels: Labels, weights: Array | None, output: tuple[int, int] = (0, 1)
    ) -> None:
        self._labels = labels
        self._weights = weights
        self._output = output

    def leaving_out(self, groups: Array | None) -> ClassTotals:
        return _LeftOutTotals(self, groups)

    @cached_property
    def _row_weights(self) -> Array:
        return (
            np.ones(len(self._labels)) if self._weights is None else scaled_below_one(self._weights)
        )

    @cached_property
    def _totals(self) -> Array:
        return np.bincount(self._labels.class_numbers, self._row_weights, len(self._labels.classes))

    def _totals_for(self, classes: Array, queries: Array) -> Array:
        return self._totals[classes]

    def _from_dict(self, class_weight: Any) -> Array:
        """As in scikit-learn, unknown labels are allowed only if every class has a weight."""
        classes = self._labels.classes
        weights = np.full(len(classes), np.nan)
        unknown = []
        for label, weight in class_weight.items():
            if (number := place_of(label, classes)) < 0:
                unknown.append(label)
            else:
                weights[number] = weight
        if unknown and np.isnan(weights).any():
            raise ValueError(
                f"class_weight names {unknown[0]!r}, but y has {name_classes(classes)}."
            )
        return scaled_below_one(np.nan_to_num(weights, nan=1.0))

    def scaled(self, class_weight: Any, tallies: Array, classes: Array, queries: Array) -> Array:
        """`classes` has each tally's class number, and `queries` its row. They broadcast."""
        if isinstance(class_weight, list):
            at, count = self._output
            if len(class_weight) != count:
                raise ValueError(
                    f"class_weight has {len(class_weight)} dicts, but y has {count} column(s)."
                )
            class_weight = class_weight[at]
        if class_weight is None:
            return tallies
        if isinstance(class_weight, str):
            return tallies / self._totals_for(classes, queries)
        return tallies * self._from_dict(class_weight)[classes]

    def check(self, class_weight: Any) -> None:
        self.scaled(class_weight, *np.empty((3, 0), np.int64))


def unless_all_zero(scaled: Array, unscaled: Array) -> Array:
    """Each query's votes. If every voter's class weighs nothing, they still vote, unscaled."""
    return np.where(scaled.any(axis=1, keepdims=True), scaled, unscaled)


class _LeftOutTotals(ClassTotals):
    """Balances the classes as a fit without the query, or without its group, would."""

    def __init__(self, whole: ClassTotals, groups: Array | None) -> None:
        vars(self).update(vars(whole))
        self._groups = groups

    @cached_property
    def _by_group(self) -> csr_array:
        assert self._groups is not None
        cells = self._groups, self._labels.class_numbers
        return csr_array((self._row_weights, cells), (self._groups.max() + 1, len(self._totals)))

    @cached_property
    def _least_weight(self) -> float:
        return float(self._row_weights[self._row_weights > 0].min())

    def _totals_for(self, classes: Array, queries: Array) -> Array:
        if self._groups is None or not classes.size:
            removed = self._row_weights[queries] * (self._labels.class_numbers[queries] == classes)
        else:
            groups = np.broadcast_to(self._groups[queries], classes.shape)
            removed = np.reshape(self._by_group[groups.ravel(), classes.ravel()], classes.shape)
        # A voter's own weight remains, even if the subtraction has rounded it away.
        return np.maximum(self._totals[classes] - removed, self._least_weight)
