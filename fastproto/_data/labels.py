"""Class labels, and the class numbers that stand for them in kernels.

Two labels are equal if Python says that their values are. NumPy's own promotion would merge some
that are not, so wherever two arrays of labels meet, `in_common_type` converts them first.
"""

import contextlib
import dataclasses
from numbers import Integral
from typing import Any

import numpy as np

from fastproto._data.frames import column_names
from fastproto._data.missing import missing_objects, refuse_marked, refuse_missing
from fastproto._jit import Array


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
        numbering = places_in(classes, self.classes).astype(np.min_scalar_type(len(classes)))
        return Labels(classes, numbering[self.class_numbers])

    def with_classes(self, others: Array) -> "Labels":
        """The same labels, numbered by the union of their classes and some other sorted ones."""
        if not (_are_text(self.classes) and _are_text(others)):
            return self.among(union_of_classes(self.classes, others))
        # Text is slow to compare, so the others are inserted rather than all being sorted again.
        dtype = np.result_type(self.classes, others)
        classes, others = self.classes.astype(dtype, copy=False), others.astype(dtype, copy=False)
        places = np.searchsorted(classes, others)
        is_new = classes[np.minimum(places, len(classes) - 1)] != others
        if not len(places := places[is_new]):
            return self
        numbering = np.arange(len(classes))
        numbering += np.bincount(places, minlength=len(classes) + 1)[:-1].cumsum()
        union = np.insert(classes, places, others[is_new])
        return Labels(union, numbering.astype(np.min_scalar_type(len(union)))[self.class_numbers])

    def take(self, rows: Array | slice) -> "Labels":
        """The labels of these rows, without the classes that none of them has."""
        numbers = self.class_numbers[rows]
        is_present = np.bincount(numbers, minlength=len(self.classes)) > 0
        numbering = (np.cumsum(is_present) - 1).astype(self.class_numbers.dtype)
        return Labels(self.classes[is_present], numbering[numbers])

    def numbers_in(self, classes: Array) -> Array:
        """int32: each row's place in other sorted classes, or -1 if its label is not there."""
        return places_in(classes, self.classes)[self.class_numbers]


def _are_text(classes: Array) -> bool:
    """Classes can be sorted, so if one is text then all are."""
    return len(classes) > 0 and classes.dtype.kind in "UO" and isinstance(classes[0], str)


def _as_objects(labels: Array) -> Array:
    """Convert to Python objects, which compare exactly. NumPy's numbers get promoted."""
    if labels.dtype.kind in "mM":  # `astype` would turn nanoseconds into plain integers.
        return np.fromiter(labels.flat, object, labels.size).reshape(labels.shape)
    cells = labels.astype(object, copy=False)
    if labels.dtype != object or not any(map(_is_numpy_number, set(map(type, cells.flat)))):
        return cells
    plain = (cell.item() if _is_numpy_number(type(cell)) else cell for cell in cells.flat)
    return np.fromiter(plain, object, cells.size).reshape(cells.shape)


def _is_numpy_number(kind: type) -> bool:
    return issubclass(kind, np.number) and kind is not np.timedelta64


def _casts_exactly(labels: Array, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        cast = labels.astype(dtype)
        return bool(((cast.astype(labels.dtype) == labels) & (cast == labels)).all())


def in_common_type(first: Array, second: Array) -> tuple[Array, Array]:
    """Two arrays of labels in one type, which has changed the value of none."""
    if first.dtype == second.dtype != object:
        return first, second
    kinds = {first.dtype.kind, second.dtype.kind}
    candidates: list[np.dtype[Any]] = []
    if kinds == {"i", "u"} and np.result_type(first, second).kind == "f":
        candidates = [np.dtype(np.int64), np.dtype(np.uint64)]
    elif "O" not in kinds and (len(kinds) == 1 or kinds <= set("biuf")):
        with contextlib.suppress(TypeError):  # Months and seconds, say, have no common unit.
            candidates = [np.result_type(first, second)]
    for dtype in candidates:
        if _casts_exactly(first, dtype) and _casts_exactly(second, dtype):
            return first.astype(dtype, copy=False), second.astype(dtype, copy=False)
    return _as_objects(first), _as_objects(second)


def are_equal(first: Array, second: Array) -> Array:
    """Whether labels are equal, element by element."""
    return np.equal(*in_common_type(first, second))


def are_same_classes(first: Array, second: Array) -> bool:
    return first.shape == second.shape and bool(are_equal(first, second).all())


def places_in(classes: Array, labels: Array) -> Array:
    """int32: where each label is among some sorted classes, or -1 if it is not."""
    if not (classes.dtype.kind == labels.dtype.kind == "U"):  # NumPy compares those exactly.
        classes, labels = in_common_type(classes, labels)
    try:
        places = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
    except TypeError:  # Labels of another kind, such as numbers beside text, equal no class.
        return np.full(labels.shape, -1, np.int32)
    return np.where(classes[places] == labels, places, -1).astype(np.int32)


def _as_given(data: Any) -> Array:
    """A container's labels as objects, with no cast that could have merged any."""
    if (names := column_names(data)) is not None:
        return np.column_stack([_as_given(data[name]) for name in names])
    to_list = getattr(data, "to_pylist", None) or getattr(data, "to_list", None)
    return _as_objects(np.array(to_list() if to_list else data, dtype=object))


def _without_merging(data: Any) -> Array:
    """An array in the type that NumPy chooses, unless that changes some label.

    It turns numbers beside text into text, a member of a `str` enumeration into part of its name,
    and integers into floats if only some of them need uint64, as 64-bit hashes do.
    """
    values = np.asarray(data)
    is_text = values.dtype.kind in "US"
    may_have_rounded = values.dtype.kind == "f" and (np.abs(values) >= 2**53).any()
    was_cast = not isinstance(getattr(data, "dtype", None), np.dtype)
    if not (was_cast and (is_text or may_have_rounded)):
        return values
    cells = _as_given(data)
    if may_have_rounded and all(isinstance(cell, Integral) for cell in cells.flat):
        return cells.astype(np.uint64) if 0 <= cells.min() <= cells.max() < 2**64 else cells
    return values if (values.astype(object) == cells).all() else cells


def label_array(data: Any, name: str, first_row: int = 0) -> Array:
    """The labels as an array, with each one's value and kind as it was given, and none missing."""
    refuse_missing(data, name, first_row=first_row)
    values = _without_merging(data)
    kind = values.dtype.kind
    what = "NaN, infinity or a missing value"
    if kind in "fmM":
        refuse_marked(~np.isfinite(values), name, None, first_row, what)
    elif kind in "OT" and values.ndim:  # T is NumPy's StringDType, which may have a missing marker.
        refuse_marked(
            missing_objects(values.astype(object, copy=False)), name, None, first_row, what
        )
    return values


def one_label(label: Any) -> Array:
    """An array of just this label, even if the label is a tuple."""
    if isinstance(label, tuple | list):
        return np.fromiter([label], object)
    return _without_merging([label])


def place_of(label: Any, classes: Array) -> int:
    """Where one label of any type is among some classes, or -1 if it is not."""
    is_equal = are_equal(classes, one_label(label))
    return int(is_equal.argmax()) if is_equal.any() else -1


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
        values = _as_objects(values) if kind == "O" else values
        classes, class_numbers = np.unique(values, return_inverse=True)
        # Sorting sets, say, raises nothing, but can leave the rows of one class apart.
        if kind == "O" and not (classes[:-1] < classes[1:]).all():
            raise TypeError("some are in no order, as sets are. Use strings, or text")
    except TypeError as error:
        raise TypeError(f"The labels in {name} cannot be sorted: {error}.") from error
    return Labels(classes, class_numbers.astype(np.min_scalar_type(len(classes))))


def union_of_classes(
    old: Array, new: Array, name: str = "this batch and the earlier ones"
) -> Array:
    """The sorted classes of two batches. It is `old` itself if `new` adds none."""
    both = np.concatenate(in_common_type(old, new))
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
