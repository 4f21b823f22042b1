"""Class moments with their labels, which can grow batch by batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import as_labels, label_array, name_classes, union_of_classes
from fastproto._dense.moments import FULL, POOLED, Moments
from fastproto._jit.memory import Array


class Summary(NamedTuple):
    """All that a classifier which learns from moments keeps of its training rows."""

    classes: Array
    moments: Moments
    overall: Moments | None = None  # Of all classes together, for a metric to be estimated from.
    closed: bool = False  # Whether the caller has listed every class.

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Summary:
        overall = saved["overall"] and Moments(*saved["overall"])
        return cls(saved["classes"], Moments(*saved["moments"]), overall, saved["closed"])

    def saved(self) -> dict[str, Any]:
        """As plain tuples, so that a pickle names none of our private classes."""
        overall = self.overall and tuple(self.overall)
        return self._asdict() | {"moments": tuple(self.moments), "overall": overall}

    @property
    def means(self) -> Array:
        """NaN for a class that has no rows."""
        return np.where(self.moments.weights[:, None] > 0, self.moments.means, np.nan)

    def _moments_among(self, classes: Array) -> Moments:
        return self.moments.placed(np.searchsorted(classes, self.classes), len(classes))

    def _require_within(self, classes: Array) -> None:
        if len(union_of_classes(classes, self.classes)) > len(classes):
            extra = name_classes(self.classes[~np.isin(self.classes, classes)])
            raise ValueError(f"y has {extra}, which `classes` does not list.")

    def merged(self, other: Summary) -> Summary:
        if other.moments.detail == POOLED and self.moments.detail == FULL:
            # Format 1 kept a scatter for each class, even for a pooled model.
            return self._replace(moments=self.moments.pooled()).merged(other)
        details = [
            (s.moments.detail, s.moments.totals.shape[1], s.overall and s.overall.detail)
            for s in (self, other)
        ]
        if details[0] != details[1]:
            raise ValueError("The model's parameters changed since the last batch. Call fit.")
        if self.closed:
            other._require_within(self.classes)
        classes = union_of_classes(self.classes, other.classes)
        overall = self.overall and other.overall and self.overall.merged(other.overall)
        moments = self._moments_among(classes).merged(other._moments_among(classes))
        return Summary(classes, moments, overall, self.closed)

    def with_listed(self, classes: Any) -> Summary:
        """With the classes that the caller lists, some of which may still be empty."""
        if classes is None:
            return self
        listed = label_array(classes, "classes")
        listed = as_labels(listed, listed.size, "classes").classes
        if self.closed and not np.array_equal(listed, self.classes):
            raise ValueError("`classes` is not the same as on an earlier call to partial_fit.")
        self._require_within(listed)
        return Summary(listed, self._moments_among(listed), self.overall, closed=True)
