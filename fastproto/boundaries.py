"""Decision boundaries between two classes. Each is a callable that is zero on the boundary."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastproto._data.arrays import as_table, check_same_features
from fastproto._data.table import Table
from fastproto._jit import Array, Run, default_float_errors

__all__ = ["Hyperplane", "Quadric"]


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
    """The plane w.x + w0 = 0. Call it on rows to get w.x + w0 for each.

    Attributes
    ----------
    w : ndarray of shape (d,)
    point : ndarray of shape (d,)
        A point on the plane.
    columns : ndarray of shape (d,), or None
        The column labels that rows must have, if they have any.
    w0, distance_from_origin : float

    Examples
    --------
    >>> import fastproto as fp
    >>> plane = fp.MEDClassifier().fit([[0, 0], [6, 8]], ["a", "b"]).decision_boundary("a", "b")
    >>> plane([[0, 0], [3, 4]]).tolist(), plane.distance_from_origin
    ([-50.0, 0.0], 5.0)
    """

    w: Array
    point: Array
    columns: Array | None = dataclasses.field(default=None, repr=False)

    @classmethod
    @default_float_errors
    def between(cls, a: Array, b: Array, columns: Array | None = None) -> Hyperplane:
        """The plane of the points that are as far from `a` as from `b`.

        Parameters
        ----------
        a, b : ndarray of shape (d,)
        columns : ndarray of shape (d,), optional

        Returns
        -------
        Hyperplane
            It is negative on `a`'s side.

        Examples
        --------
        >>> import numpy as np
        >>> import fastproto as fp
        >>> fp.Hyperplane.between(np.array([0.0]), np.array([4.0])).point.tolist()
        [2.0]
        """
        return cls(b - a, (a + b) / 2, columns)

    @property
    @default_float_errors
    def w0(self) -> float:
        """The constant term."""
        return float(-self.w @ self.point)

    @property
    @default_float_errors
    def distance_from_origin(self) -> float:
        """abs(w0) / norm(w). It is a ValueError if `w` is zero."""
        if not self.w.any():
            raise ValueError("The two means are equal, so no plane lies between them.")
        return abs(self.w0) / float(np.linalg.norm(self.w))

    @default_float_errors
    def __call__(self, X: ArrayLike) -> Array:
        return _evaluate(X, len(self.w), self.columns, lambda rows: (rows - self.point) @ self.w)


@dataclasses.dataclass(frozen=True, eq=False)
class Quadric:
    """The surface x' Q0 x + Q1 x + Q2 = 0. Call it on rows to get the left side for each.

    That equals (x - a)' A (x - a) - (x - b)' B (x - b) + offset. Calls use this second form, since
    the first cancels badly far from the origin.

    Attributes
    ----------
    a, b : ndarray of shape (d,)
        The two classes' means, or their prototypes.
    A, B : ndarray of shape (d, d)
        Their inverse covariances, or W'W for a learned matrix W.
    offset : float
    columns : ndarray of shape (d,), or None
        The column labels that rows must have, if they have any.
    Q0, Q1, Q2

    Examples
    --------
    >>> import fastproto as fp
    >>> model = fp.MICDClassifier().fit([[0], [2], [10], [14]], ["a", "a", "b", "b"])
    >>> quadric = model.decision_boundary("a", "b")
    >>> quadric.Q0.tolist(), quadric.Q1.tolist(), quadric.Q2
    ([[0.75]], [4.0], -35.0)
    """

    a: Array
    A: Array
    b: Array
    B: Array
    offset: float = 0.0
    columns: Array | None = dataclasses.field(default=None, repr=False)

    @property
    def Q0(self) -> Array:
        """The quadratic term, (d, d)."""
        return self.A - self.B

    @property
    @default_float_errors
    def Q1(self) -> Array:
        """The linear term, (d,)."""
        return 2 * (self.b @ self.B - self.a @ self.A)

    @property
    @default_float_errors
    def Q2(self) -> float:
        """The constant term."""
        return float(self.a @ self.A @ self.a - self.b @ self.B @ self.b + self.offset)

    @default_float_errors
    def __call__(self, X: ArrayLike) -> Array:
        def form(differences: Array, precision: Array) -> Array:
            return np.einsum("ij,ij->i", differences @ precision, differences)

        def difference(rows: Array) -> Array:
            return form(rows - self.a, self.A) - form(rows - self.b, self.B) + self.offset

        return _evaluate(X, len(self.a), self.columns, difference)
