"""A classifier's `y`, by scikit-learn's conventions."""

from typing import Any

from sklearn.exceptions import DataConversionWarning

from fastproto._data.labels import Labels, label_array, number_labels
from fastproto._jit.memory import Array
from fastproto._model import warn_caller


def as_batch_targets(y: Any, count: int) -> Labels:
    """One class label for each of `count` rows, which may be only some of the training rows."""
    if isinstance(y, Labels):
        return y
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    values = label_array(y, "y")
    if values.ndim == 2 and values.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
        warn_caller(message, DataConversionWarning)
        values = values[:, 0]
    return number_labels(values, count, "y")


def refuse_continuous(classes: Array, count: int) -> Array:
    """The classes of all `count` training rows. In a small batch any labels are mostly distinct."""
    mostly_distinct = len(classes) > max(8, count // 2)
    if classes.dtype.kind == "f" and mostly_distinct and (classes % 1).any():
        raise ValueError("Unknown label type: continuous. y looks like a regression target.")
    return classes


def as_targets(y: Any, count: int) -> Labels:
    """One class label for each of the training rows."""
    labels = as_batch_targets(y, count)
    refuse_continuous(labels.classes, count)
    return labels
