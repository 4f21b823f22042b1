"""Class moments with their labels, which can grow batch by batch."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fastproto._data.labels import places_in, union_of_classes
from fastproto._data.sparse_formats import is_sparse
from fastproto._dense.moments import FULL, POOLED, Moments
from fastproto._estimators.model import CHANGED_PARAMETERS
from fastproto._estimators.targets import as_listed_classes, require_listed
from fastproto._jit import Array
from fastproto._sparse.sums import SparseMoments

_MOST_DENSIFIED_CELLS = 2**24


class Summary(NamedTuple):
    """All that a classifier which learns from moments keeps of its training rows."""

    classes: Array
    moments: Any  # `Moments` or `SparseMoments`
    overall: Moments | None = None  # Of all classes together, for a metric to be estimated from.
    closed: bool = False  # Whether the caller has listed every class.
    columns: Array | None = None  # The rows' column labels.

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Summary:
        overall = saved["overall"] and Moments(*saved["overall"])
        kind = SparseMoments if is_sparse(saved["moments"][1]) else Moments
        return cls(
            saved["classes"], kind(*saved["moments"]), overall, saved["closed"], saved["columns"]
        )

    def saved(self) -> dict[str, Any]:
        """The summary as plain tuples, so that a pickle names none of our private classes."""
        overall = self.overall and tuple(self.overall)
        return self._asdict() | {"moments": tuple(self.moments), "overall": overall}

    @property
    def means(self) -> Any:
        """NaN for a class that has no rows. Sparse means stay sparse if they are many."""
        means = self.moments.means
        if is_sparse(means):
            if math.prod(means.shape) > _MOST_DENSIFIED_CELLS:
                return means
            means = means.toarray()
        return np.where(self.moments.weights[:, None] > 0, means, np.nan)

    def _moments_among(self, classes: Array) -> Any:
        return self.moments.placed(places_in(classes, self.classes), len(classes))

    def merged(self, other: Summary) -> Summary:
        if other.moments.detail == POOLED and self.moments.detail == FULL:
            # Format 1 kept a scatter for each class, even for a pooled model.
            return self._replace(moments=self.moments.pooled()).merged(other)
        details = [
            (s.moments.detail, s.moments.width, s.overall and s.overall.detail)
            for s in (self, other)
        ]
        if details[0] != details[1]:
            raise ValueError(CHANGED_PARAMETERS)
        if self.closed:
            require_listed(other.classes, self.classes)
        classes = union_of_classes(self.classes, other.classes)
        overall = self.overall and other.overall and self.overall.merged(other.overall)
        mine, theirs = self._moments_among(classes), other._moments_among(classes)
        if type(mine) is not type(theirs):  # A dense batch has shown that the width is bearable.
            mine, theirs = (
                m.dense() if isinstance(m, SparseMoments) else m for m in (mine, theirs)
            )
        return self._replace(classes=classes, moments=mine.merged(theirs), overall=overall)

    def with_listed(self, classes: Any) -> Summary:
        """Add the classes that the caller lists, some of which may still be empty."""
        if classes is None:
            return self
        listed = as_listed_classes(classes, self.classes, self.closed)
        return self._replace(classes=listed, moments=self._moments_among(listed), closed=True)
