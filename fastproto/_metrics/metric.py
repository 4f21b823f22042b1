"""The contract for a metric.

A metric answers three questions: how rows are prepared, what the exact distance between two
prepared rows is, and which screens are valid for it. Only the second has no default.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._data.table import Table
from fastproto._dense.distances import DistanceMatrix, LoopedMatrix, measure_pairs, refuse_overflow
from fastproto._dense.moments import Moments
from fastproto._dense.norms import Norm
from fastproto._jit.costs import COSTS
from fastproto._jit.memory import Array
from fastproto._jit.run import Run


class EmbeddedQueries(NamedTuple):
    """Queries as the screens see them, beside some embedded prototypes."""

    rows: Array
    exact: Any  # The metric's record, with a `length_of` that holds for these queries.
    # The most by which the norm between two embedded rows differs from `length_of` their distance.
    margin: float = 0.0


QueryEmbedder = Callable[[Array, int], EmbeddedQueries]  # From prepared queries, and the workers.


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """A metric with its parameters settled, for rows of `width` features.

    A saved model keeps the fields, so they hold only numbers and plain arrays.
    """

    width: int

    classes_by_name: ClassVar[dict[str, type[Metric]]] = {}
    may_be_negative: ClassVar[bool] = False
    may_be_infinite: ClassVar[bool] = False  # Otherwise an infinite distance has overflowed.
    allows_nan: ClassVar[bool] = False  # in the rows

    def __init_subclass__(cls) -> None:
        Metric.classes_by_name[cls.__name__] = cls

    # What is the exact distance?

    @property
    def exact(self) -> Any:
        """A record with the compiled method `distance` that `_dense/distances.py` declares."""
        raise NotImplementedError

    def check_record(self, exact: Any) -> None:
        """Raise if the kernel that has just used this record from `exact` noted a failure in it."""

    @property
    def seconds_per_distance(self) -> float:
        """An estimate, for one distance between prepared rows that are in cache."""
        return COSTS.distance + self.prepared_width * COSTS.unknown_term

    # How are rows prepared?

    @property
    def prepared_width(self) -> int:
        return self.width

    @property
    def copies_rows(self) -> bool:
        """Whether `prepare` makes a new float64 array."""
        return False

    @property
    def reads_halves(self) -> bool:
        """Whether float16 rows, just as they are, can stand for prepared ones in `exact`."""
        return False

    def check_values(self, block: Array) -> None:
        """Raise if this metric cannot take some of these values."""

    def prepare(self, block: Any, workers: int, *, queries: bool) -> Array:
        """The rows as `exact` reads them."""
        self.check_values(block)
        return block

    def kernel_rows(self, prepared: Array) -> Any:
        """The record in which `exact` gets prepared rows."""
        return as_rows(prepared)

    def prepares_both_sides_alike(self, table: Table, run: Run) -> bool:
        """Whether these rows, prepared as prototypes, can serve as the queries too."""
        return True

    # Which screens are valid?

    @property
    def norm(self) -> Norm | None:
        """The weighted p-norm that `exact` is, if it is one."""
        return None

    @property
    def screened_norm(self) -> Norm | None:
        """A norm between embedded rows that orders each query's pairs as `exact` does."""
        return self.norm

    @property
    def is_product(self) -> bool:
        """Whether `exact` is minus the inner product of the rows as they are."""
        return False

    @property
    def sparse_kind(self) -> int | None:
        """Which distance of `_sparse/overlap.py` it is. Without one, sparse rows are made dense."""
        return None

    @property
    def embedded_bytes(self) -> int:
        """What `embed` allocates for one row."""
        return 0

    def embed(self, prototypes: Array, workers: int) -> tuple[Array, QueryEmbedder]:
        """Prepared prototypes as the screens see them, and the way to embed queries for those."""
        return prototypes, lambda queries, workers: EmbeddedQueries(queries, self.exact)

    # What follows from those. A metric overrides these only to be quicker or more accurate.

    @property
    def degree(self) -> int | None:
        """Scaling x - z by s scales the distance by s ** degree. None if x - z is not enough."""
        return None

    @property
    def is_euclidean(self) -> bool:
        """Whether it orders pairs as the plain Euclidean distance does."""
        return False

    def matrix_to(self, prepared: Array) -> DistanceMatrix:
        """For the distances from many queries to all of these prototypes."""
        return LoopedMatrix(self.measure, prepared, self.seconds_per_distance)

    def measure(self, queries: Array, prototypes: Array, per_query: int, workers: int) -> Array:
        """`measure_pairs`, for prepared rows."""
        exact, seconds = self.exact, self.seconds_per_distance
        sides = self.kernel_rows(queries), self.kernel_rows(prototypes)
        distances = measure_pairs(exact, *sides, per_query, seconds, workers)
        self.check_record(exact)
        return distances

    def refuse_overflow(self, distances: Array) -> None:
        if not self.may_be_infinite:
            refuse_overflow(distances)

    def paired(self, queries: Any, prototypes: Any, workers: int) -> Array:
        """(m, j) distances from m queries to their own j prototypes each, neither yet prepared."""
        distances = self.measure(
            self.prepare(queries, workers, queries=True),
            self.prepare(prototypes, workers, queries=False),
            len(prototypes) // len(queries),
            workers,
        )
        self.refuse_overflow(distances)
        return distances

    def origins_for_sums(self, queries: Array) -> Array:
        """The points from which `to_means` wants each query's neighbours to be summed."""
        return np.zeros(queries.shape, np.uint8)

    def to_means(self, queries: Array, sums: Array, counts: Array, workers: int) -> Array:
        """(m, j) distances to means, from (m, j, d) sums of rows and their (m, j) weights."""
        return self.paired(queries, (sums / counts[..., None]).reshape(-1, self.width), workers)


class MetricData(NamedTuple):
    """What a metric may learn its parameters from."""

    prototypes: Table
    run: Run
    moments: Moments | None  # of all the prototypes, if the definition asks for them


class MetricDefinition(NamedTuple):
    """One name that `metric=` accepts."""

    name: str
    make: Callable[..., Metric]  # Called with a MetricData and the user's parameters, by keyword.
    parameters: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    # If it is given no parameter, it is estimated from moments of this detail.
    estimated_detail: int | None = None
    # Whether `make` reads the values of the leading prototypes, rather than just their width.
    reads_prototypes: bool = False
    # The same as the metric's own, for checking arguments before there is one.
    allows_nan: bool = False
    may_be_negative: bool = False
