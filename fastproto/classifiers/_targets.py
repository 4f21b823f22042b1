"""A classifier's `y`, by scikit-learn's conventions."""

from typing import Any

from sklearn.exceptions import DataConversionWarning

from fastproto._data.labels import Labels, as_labels, label_array
from fastproto._model import warn_caller


def as_targets(y: Any, count: int) -> Labels:
    """One class label for each of `count` rows."""
    if isinstance(y, Labels):
        return y
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    values = label_array(y, "y")
    if values.ndim == 2 and values.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
        warn_caller(message, DataConversionWarning)
        values = values[:, 0]
    labels = as_labels(values, count, "y")
    mostly_distinct = len(labels.classes) > max(8, count // 2)
    if values.dtype.kind == "f" and mostly_distinct and (labels.classes % 1).any():
        raise ValueError("Unknown label type: continuous. y looks like a regression target.")
    return labels
