"""An estimator's `y`, by scikit-learn's conventions."""

from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from fastproto._data.arrays import as_finite_array, as_weights, scaled_below_one
from fastproto._data.frames import column_names
from fastproto._data.joining import appended
from fastproto._data.labels import (
    Labels,
    are_equal,
    are_same_classes,
    as_labels,
    label_array,
    name_classes,
    number_labels,
    places_in,
    union_of_classes,
)
from fastproto._estimators.model import warn_caller
from fastproto._jit import Array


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


def require_listed(seen: Array, listed: Array) -> None:
    if len(union_of_classes(listed, seen)) > len(listed):
        extra = name_classes(seen[places_in(listed, seen) < 0])
        raise ValueError(f"y has {extra}, which `classes` does not list.")


def as_listed_classes(classes: Any, seen: Array, were_listed: bool) -> Array:
    """The `classes` of a `partial_fit`, sorted. They must include those `seen` so far."""
    listed = label_array(classes, "classes")
    listed = as_labels(listed, listed.size, "classes").classes
    if were_listed and not are_same_classes(listed, seen):
        raise ValueError("`classes` is not the same as on an earlier call to partial_fit.")
    require_listed(seen, listed)
    return listed


def with_batch(old: Labels | None, batch: Labels, classes: Any, were_listed: bool) -> Labels:
    """The labels of a model that keeps its rows, after a `partial_fit` with these `classes`."""
    if old is not None and were_listed:
        require_listed(batch.classes, old.classes)
    seen = batch.classes if old is None else union_of_classes(old.classes, batch.classes)
    seen = seen if classes is None else as_listed_classes(classes, seen, were_listed)
    if old is None:
        return batch.among(seen)
    return Labels(seen, appended(old.among(seen).class_numbers, batch.among(seen).class_numbers))


def output_names(y: Any) -> Array | None:
    """The names of the columns of `y`, if it has several."""
    names = column_names(y)
    return names if names is not None and len(names) > 1 else None


def as_regression_targets(y: Any, count: int) -> Array:
    """(count,) or (count, outputs) finite numbers."""
    if y is None:
        raise ValueError("This regressor requires y to be passed, but the target y is None.")
    return as_finite_array(y, "y", (count,), (count, None))


def accuracy(predictions: Array, y: Any, sample_weight: Any) -> float:
    """The weighted share of the rows whose labels are all right."""
    labels = label_array(y, "y")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != predictions.shape:
        raise ValueError(
            f"y has shape {labels.shape}, but the predictions have {predictions.shape}."
        )
    try:
        union_of_classes(predictions.ravel()[:1], labels.ravel()[:1], "y and in the model")
    except TypeError as error:  # Scikit-learn's `score` raises a ValueError for this too.
        raise ValueError(str(error)) from error
    is_right = are_equal(predictions, labels).reshape(len(labels), -1).all(axis=1)
    return mean_of(np.asarray(is_right), as_weights(sample_weight, len(labels)))


def mean_of(values: Array, weights: Array | None) -> float:
    """A weighted mean, for weights of any size."""
    if weights is not None:  # Scaling by a power of two rounds nothing.
        weights = scaled_below_one(weights)
    return float(np.average(values, weights=weights))
