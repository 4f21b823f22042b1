"""Classifiers that give each class a distance, and pick the least."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning

from fastproto._engines.rules import least_column
from fastproto._engines.table import Table
from fastproto._inputs import Labels, as_labels, label_array
from fastproto._jit.memory import Array, refuse_oversized
from fastproto._jit.run import Run
from fastproto._jit.tuning import TUNING
from fastproto._model import Model


def as_targets(y: Any, count: int) -> Labels:
    """Class labels, with scikit-learn's conventions."""
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    values = label_array(y, "y")
    if values.ndim == 2 and values.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=3)
        values = values[:, 0]
    labels = as_labels(values, count, "y")
    mostly_distinct = len(labels.classes) > max(8, count // 2)
    if values.dtype.kind == "f" and mostly_distinct and (labels.classes % 1).any():
        raise ValueError("Unknown label type: continuous. y looks like a regression target.")
    return labels


def in_chunks(table: Table, rows: int, compute: Callable[[Table, Run], Array], run: Run) -> Array:
    """The results for consecutive parts of the table, joined."""
    if len(table) <= rows:
        return compute(table, run)
    result = np.empty(0)
    for span in run.spans(len(table), rows):
        piece = compute(table.part(span), run)
        if span.start == 0:
            shape = (len(table), *piece.shape[1:])
            refuse_oversized(shape, piece.itemsize, "Pass the rows in batches.")
            result = np.empty(shape, piece.dtype)
        result[span] = piece
    return result


class Rule:
    """A fitted classifier's arithmetic, on one chunk of rows at a time."""

    classes: int

    def chunk_rows(self, table: Table) -> int:
        """By default a chunk is read once, so it should stay in cache."""
        return max(1, TUNING.stream_bytes // (8 * max(table.width, self.classes)))

    def distances(self, part: Table, run: Run) -> Array:
        """(rows, classes); infinite for a class that has no rows."""
        raise NotImplementedError

    def winners(self, part: Table, run: Run) -> Array:
        return least_column(self.distances(part, run), run.workers)

    def left_out(self, part: Table, codes: Array, run: Run) -> Array:
        """The winners for training rows of these classes, each without itself.

        A row that the rule cannot decide from what it holds gets -1.
        """
        raise NotImplementedError


def left_out_by_rule(rule: Rule, table: Table, codes: Array, run: Run) -> Array:
    def compute(part: Table, run: Run) -> Array:
        return rule.left_out(part, codes[part.first_row - table.first_row :][: len(part)], run)

    return in_chunks(table, rule.chunk_rows(table), compute, run)


class DistanceClassifier(ClassifierMixin, Model):
    classes_: Array

    def _rule(self) -> Rule:
        return self._live

    def _apply(self, X: ArrayLike, method: str) -> Array:
        table = self._queries(X)
        rule = self._rule()
        with self._run() as run:
            return in_chunks(table, rule.chunk_rows(table), getattr(rule, method), run)

    def class_distances(self, X: ArrayLike) -> Array:
        """Each row's distance to each class, (m, C). The least in a row is the prediction."""
        return self._apply(X, "distances")

    def predict(self, X: ArrayLike) -> Array:
        """The closest class. A tie goes to the earlier one in `classes_`."""
        winners = self._apply(X, "winners")
        return self.classes_[winners]

    def decision_function(self, X: ArrayLike) -> Array:
        """Minus `class_distances`; for two classes, one column that is positive for the second."""
        distances = self.class_distances(X)
        return distances[:, 0] - distances[:, 1] if len(self.classes_) == 2 else -distances

    def _left_out(self, table: Table, codes: Array, run: Run) -> Array:
        """Leave-one-out winners for the rows that this model was fitted to."""
        return left_out_by_rule(self._rule(), table, codes, run)

    def _pair(self, a: Any, b: Any, present: Array) -> tuple[int, int]:
        """The positions in `classes_` of two different classes that have rows."""
        known = {self.classes_[at]: int(at) for at in np.flatnonzero(present)}
        for label in (a, b):
            if label not in known:
                raise ValueError(f"{label!r} is not a class that this model has seen.")
        if known[a] == known[b]:
            raise ValueError(f"A boundary needs two different classes, not {a!r} twice.")
        return known[a], known[b]
