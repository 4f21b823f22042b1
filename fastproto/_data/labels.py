"""Class labels, and the class numbers that stand for them in kernels."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fastproto._data.missing import missing_objects, refuse_marked, refuse_missing
from fastproto._jit.memory import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    classes: Array  # The distinct labels, sorted.
    class_numbers: Array  # Each row's place in `classes`, in the narrowest unsigned type.

    def __len__(self) -> int:
        return len(self.class_numbers)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """Each row's label, for a subclass's `fit` that is handed these as its `y`."""
        return np.asarray(self.classes[self.class_numbers], dtype)

    def among(self, classes: Array) -> "Labels":
        """The same labels, numbered by sorted classes that include these."""
        if len(classes) == len(self.classes):
            return Labels(classes, self.class_numbers)
        numbering = np.searchsorted(classes, self.classes).astype(np.min_scalar_type(len(classes)))
        return Labels(classes, numbering[self.class_numbers])

    def take(self, rows: Array) -> "Labels":
        """Those of these rows, without the classes that none of them has."""
        numbers = self.class_numbers[rows]
        is_present = np.bincount(numbers, minlength=len(self.classes)) > 0
        numbering = (np.cumsum(is_present) - 1).astype(self.class_numbers.dtype)
        return Labels(self.classes[is_present], numbering[numbers])

    def numbers_in(self, classes: Array) -> Array:
        """int32: each row's place in other sorted classes, or -1 if its label is not there."""
        return places_in(classes, self.classes)[self.class_numbers]


def places_in(classes: Array, labels: Array) -> Array:
    """int32: where each label is among some sorted classes, or -1 if it is not."""
    places = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
    return np.where(classes[places] == labels, places, -1).astype(np.int32)


def _listed_labels(data: Sequence[Any]) -> Array:
    """A list of labels as an array. Where NumPy's choice of type would merge some, use another."""
    values = np.asarray(data)
    if values.dtype.kind in "US":
        cells = np.array(data, dtype=object)
        if not all(isinstance(cell, str | bytes) for cell in cells.flat):
            return cells  # NumPy has turned the numbers and NaN among them into text.
    elif values.dtype == np.float64 and (np.abs(values) >= 2**53).any():
        cells = np.array(data, dtype=object)
        if all(isinstance(cell, Integral) for cell in cells.flat):
            # Integers become floats if only some need uint64, as 64-bit hashes do.
            return cells.astype(np.uint64) if values.min() >= 0 else cells
    return values


def label_array(data: Any, name: str, first_row: int = 0) -> Array:
    """The labels as an array, with each one's value and kind as it was given, and none missing."""
    refuse_missing(data, name, first_row=first_row)
    values = _listed_labels(data) if isinstance(data, list | tuple) else np.asarray(data)
    kind, what = values.dtype.kind, "NaN, infinity or a missing value"
    if kind in "fmM":
        refuse_marked(~np.isfinite(values), name, None, first_row, what)
    elif kind in "OT" and values.ndim:  # T is NumPy's StringDType, which may have a missing marker.
        refuse_marked(
            missing_objects(values.astype(object, copy=False)), name, None, first_row, what
        )
    return values


def as_labels(data: Any, count: int, name: str) -> Labels:
    """One label for each of `count` rows."""
    return number_labels(label_array(data, name), count, name)


def number_labels(values: Array, count: int, name: str) -> Labels:
    """`as_labels`, for what `label_array` returned."""
    if values.shape != (count,):
        raise ValueError(
            f"{name} must have one label for each of the {count} rows, not shape {values.shape}."
        )
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: {name} has type {values.dtype}.")
    if kind in "iu" and count and values.min() >= 0 and values.max() < 4 * count:
        # Counting is many times quicker than sorting.
        present = np.bincount(values.astype(np.intp, copy=False)) > 0
        classes = np.flatnonzero(present).astype(values.dtype)
        numbering = (np.cumsum(present) - 1).astype(np.min_scalar_type(len(classes)))
        has_gaps = len(classes) < len(present)
        return Labels(classes, numbering[values] if has_gaps else values.astype(numbering.dtype))
    try:
        classes, class_numbers = np.unique(values, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"The labels in {name} cannot be sorted: {error}.") from error
    return Labels(classes, class_numbers.astype(np.min_scalar_type(len(classes))))


def union_of_classes(
    old: Array, new: Array, name: str = "this batch and the earlier ones"
) -> Array:
    """The sorted classes of two batches. It is `old` itself if `new` adds none."""
    kinds = {old.dtype.kind, new.dtype.kind}
    # NumPy would turn numbers into text, or large integers into floats.
    exact = len(kinds) == 1 or np.result_type(old, new).kind in "iuO" or kinds == {"i", "f"}
    both = np.concatenate([old, new], dtype=None if exact else object)
    classes = as_labels(both, len(both), name).classes
    return old if len(classes) == len(old) else classes


def class_members(class_numbers: Array, n_classes: int) -> list[Array]:
    """Each class's row indices, ascending."""
    counts = np.bincount(class_numbers, minlength=n_classes)
    # NumPy sorts integers of up to 16 bits by radix, which is several times quicker.
    narrow = class_numbers.astype(np.min_scalar_type(len(counts)), copy=False)
    return np.split(np.argsort(narrow, kind="stable"), np.cumsum(counts)[:-1])


def name_classes(classes: Array) -> str:
    """'class 3' or "classes 'a', 'b'", for messages."""
    names = ", ".join(repr(label) for label in classes[:12].tolist())
    more = f" and {len(classes) - 12} more" if len(classes) > 12 else ""
    return f"class {names}" if len(classes) == 1 else f"classes {names}{more}"
