"""Decision boundaries between two classes. Each is a callable that is zero on the boundary."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastproto._engines.table import Table
from fastproto._inputs import as_table, check_same_features
from fastproto._jit.memory import Array
from fastproto._jit.run import Run


def _evaluate(
    X: Any, width: int, columns: Array | None, function: Callable[[Array], Array]
) -> Array:
    table: Table = as_table(X, "X", may_be_empty=True)
    check_same_features(table, width, columns, "the boundary")
    out = np.empty(len(table))
    for span, block in table.blocks(Run(), 2**20 // width + 1):
        out[span] = function(block)
    return out


@dataclasses.dataclass(frozen=True, eq=False)
class Hyperplane:
    """w.x + w0, which passes through `point`."""

    __module__ = "fastproto"
    w: Array
    point: Array
    columns: Array | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def between(cls, a: Array, b: Array, columns: Array | None = None) -> Hyperplane:
        """The points as far from `a` as from `b`. It is negative on `a`'s side."""
        return cls(b - a, (a + b) / 2, columns)

    @property
    def w0(self) -> float:
        return float(-self.w @ self.point)

    @property
    def distance_from_origin(self) -> float:
        if not self.w.any():
            raise ValueError("The two means are equal, so no plane lies between them.")
        return abs(self.w0) / float(np.linalg.norm(self.w))

    def __call__(self, X: ArrayLike) -> Array:
        return _evaluate(X, len(self.w), self.columns, lambda rows: (rows - self.point) @ self.w)


@dataclasses.dataclass(frozen=True, eq=False)
class Quadric:
    """x' Q0 x + Q1 x + Q2, which is (x - a)' A (x - a) - (x - b)' B (x - b) + offset.

    Calls use the second form, since the first cancels badly far from the origin.
    """

    __module__ = "fastproto"
    a: Array
    A: Array
    b: Array
    B: Array
    offset: float = 0.0
    columns: Array | None = dataclasses.field(default=None, repr=False)

    @property
    def Q0(self) -> Array:
        return self.A - self.B

    @property
    def Q1(self) -> Array:
        return 2 * (self.b @ self.B - self.a @ self.A)

    @property
    def Q2(self) -> float:
        return float(self.a @ self.A @ self.a - self.b @ self.B @ self.b + self.offset)

    def __call__(self, X: ArrayLike) -> Array:
        def form(differences: Array, precision: Array) -> Array:
            return np.einsum("ij,ij->i", differences @ precision, differences)

        def difference(rows: Array) -> Array:
            return form(rows - self.a, self.A) - form(rows - self.b, self.B) + self.offset

        return _evaluate(X, len(self.a), self.columns, difference)
