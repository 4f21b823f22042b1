"""The contract for a metric.

A `MetricDefinition` fits a `Metric` to a summary of the prototypes' columns. The metric then says
how rows are prepared, what the exact distance between two prepared rows is, and which screen bounds
that distance. Only the distance has no default.

A screen is a cheap bound on the distance. Each engine serves some kinds of `Screen`, and a metric
that declares none is searched by `direct`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._data.table import Table
from fastproto._dense.distances import DistanceMatrix, LoopedMatrix, measure_pairs, refuse_overflow
from fastproto._dense.norms import Norm
from fastproto._jit import COSTS, Array, Run, cached_property
from fastproto._jit.compiling import Record

# Weights within this factor of 1 can be applied in float32.
LARGEST_GAIN = 1e15


def _are_moderate(weights: Array) -> bool:
    sizes = weights[weights != 0]
    return bool(sizes.min(initial=1) > 1 / LARGEST_GAIN and sizes.max(initial=1) < LARGEST_GAIN)


class EmbeddedQueries(NamedTuple):
    """Queries as a `NormScreen` sees them."""

    rows: Array
    # The metric's record, if these queries need another `length_of` than `Metric.exact` has.
    exact: Record = None
    # The most that rounding in the embedding can add to, or take from, the norm of a pair.
    margin: float = 0.0
    # float64 (m, 2), or empty. With a query's (a, b), a `length_of` L stands for sqrt(a L^2 + b).
    rescaling: Array = np.empty((0, 2))


QueryEmbedder = Callable[[Array, int], EmbeddedQueries]  # From prepared queries, and the workers.


def _as_they_are(prototypes: Array, workers: int) -> tuple[Array, QueryEmbedder]:
    return prototypes, lambda queries, workers: EmbeddedQueries(queries)


class Screen:
    # Metrics with equal keys can share the plan of a fused search. None if no such plan exists.
    fused_key: Hashable = None


@dataclasses.dataclass(frozen=True, eq=False)
class NormScreen(Screen):
    """A weighted p-norm between embedded rows.

    The metric's record has `length_of`, which maps a distance to that norm and never decreases.
    """

    norm: Norm
    # From prepared prototypes and the workers: the embedded prototypes, and how to embed queries.
    embed: Callable[[Array, int], tuple[Array, QueryEmbedder]] = _as_they_are
    embedded_bytes: int = 0  # What `embed` allocates for one row.
    # Whether the norm is only known to be at most `length_of` the distance. It can then show that
    # a pair is far, but not that it is near, so it cannot serve a furthest search.
    is_lower_bound: bool = False


class ExactNorm(NormScreen):
    """The metric's record is this very norm, between the prepared rows."""

    @cached_property
    def has_moderate_weights(self) -> bool:
        return not self.norm.weighted or _are_moderate(self.norm.scale)

    @cached_property
    def fused_key(self) -> Hashable:
        norm = self.norm
        key = f"{len(norm.scale)} {norm.p} {norm.weighted}"  # A string keeps its hash.
        return key if self.has_moderate_weights else None


class ProductScreen(NormScreen):
    """The distance is minus the inner product of the rows. It has an embedding too."""

    @cached_property
    def fused_key(self) -> Hashable:
        return len(self.norm.scale)


@dataclasses.dataclass(frozen=True, eq=False)
class SectionScreen(Screen):
    """The Euclidean norm, under other weights for each section of the prototypes."""

    weights: Array  # (sections, d)

    @cached_property
    def has_moderate_weights(self) -> bool:
        return _are_moderate(self.weights)


@dataclasses.dataclass(frozen=True, eq=False)
class SumScreen(Screen):
    """One or two float32 sums of a term for each column. termwise.py has the record's contract."""

    # From prepared prototypes: a row to subtract from both sides, which changes no distance.
    origin_for: Callable[[Array], Array]
    # From prepared rows and their largest cell after that: whether the threshold is proved.
    is_valid_for: Callable[[Array, float], bool]
    # From prepared rows and the origin: their float32 codes, and each one's `largest`.
    codes_for: Callable[[Array, Array], tuple[Array, Array]]
    is_lower_bound: bool = False  # As in `NormScreen`.


@dataclasses.dataclass(frozen=True, eq=False)
class BitScreen(Screen):
    """Exact counts of bits."""

    counts: Record  # A `BitCounts`.
    # Prepared rows as `np.packbits` gives them, or None if they are not bits.
    as_bits: Callable[[Array], Array | None]


@dataclasses.dataclass(frozen=True, eq=False)
class OverlapScreen(Screen):
    """A sum over the columns that two sparse rows share."""

    kind: int  # One of those in `_sparse/overlap.py`.


FIRST_ROWS = 33  # The most that `ColumnSummary.first_rows` gives.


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
    has_gapped_means: ClassVar[bool] = False  # Whether a mean is of the values that are present.

    def __init_subclass__(cls) -> None:
        if Metric.classes_by_name.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"Saved models name their metric's class, and {cls.__name__} is taken.")

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    # What is the exact distance?

    @property
    def exact(self) -> Record:
        """A record with the compiled method `distance` that `_dense/distances.py` declares."""
        raise NotImplementedError

    def check_record(self, exact: Record) -> None:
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
        """Whether `prepare` makes a new array. Any metric that overrides it is taken to."""
        return type(self).prepare is not Metric.prepare

    @cached_property
    def reads_raw_rows(self) -> bool:
        """Whether a kernel can read unchecked rows, because any bad value reaches the distance."""
        if isinstance(self.screen, ExactNorm):
            has_own_check = type(self).check_values is not Metric.check_values
            return not (self.copies_rows or self.screen.norm.weighted or has_own_check)
        return not self.copies_rows

    @property
    def reads_halves(self) -> bool:
        """Whether float16 prototypes, just as they are, can be kept in place of prepared ones."""
        return False

    def exact_for_halves(self, prepared: Array) -> Record:
        """The record that measures such prototypes, if it is not `exact`, given them prepared."""
        return None

    def check_values(self, block: Array) -> None:
        """Raise if this metric cannot take some of these values."""

    def prepare(self, block: Any, workers: int, *, queries: bool) -> Array:
        """The rows as `exact` reads them."""
        self.check_values(block)
        return block

    def kernel_rows(self, prepared: Array) -> Record:
        """The record in which `exact` gets prepared rows."""
        return as_rows(prepared)

    def prepares_both_sides_alike(self, table: Table, run: Run) -> bool:
        """Whether these rows, prepared as prototypes, can serve as the queries too."""
        return True

    @property
    def sparse_kind(self) -> int | None:
        """Which distance of `_sparse/overlap.py` it is. Without one, sparse rows are made dense."""
        return None

    # Which screen bounds it?

    @cached_property
    def screen(self) -> Screen | None:
        return None

    @cached_property
    def fused_key(self) -> Hashable:
        """Metrics with equal keys can share the plan of a fused search. None if there is none."""
        return self.screen and self.screen.fused_key

    @property
    def has_two_sided_screen(self) -> bool:
        """Whether it has a `NormScreen` that can show a pair to be near, as well as far."""
        return isinstance(self.screen, NormScreen) and not self.screen.is_lower_bound

    # What follows from those. A metric overrides these only to be quicker or more accurate.

    @property
    def degree(self) -> int | None:
        """Scaling x - z by s scales the distance by s ** degree. None if there is no such rule."""
        return None

    @property
    def equidistant(self) -> Callable[[Array, int], Array] | None:
        """A function of (queries, workers) that flags some that tie with every prototype."""
        return None

    @property
    def is_euclidean(self) -> bool:
        """Whether this metric orders pairs as the plain Euclidean distance does."""
        return False

    @property
    def may_transpose_matrix(self) -> bool:
        """Whether `matrix_to` packs its rows, and gives the same bits with the sides exchanged."""
        return False

    def matrix_to(self, prepared: Array) -> DistanceMatrix:
        """An object that fills distance matrices against these prepared prototypes."""
        return LoopedMatrix(self.measure, prepared, self.seconds_per_distance)

    def measure(self, queries: Array, prototypes: Array, per_query: int, workers: int) -> Array:
        """`measure_pairs`, for prepared rows."""
        exact = self.exact  # A record may be new each time, and note a failure.
        sides = self.kernel_rows(queries), self.kernel_rows(prototypes)
        distances = measure_pairs(exact, *sides, per_query, self.seconds_per_distance, workers)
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


class ColumnSummary(NamedTuple):
    """All that a metric is fitted to. It covers every live row: all but those of zero weight."""

    outline: Table  # No rows, but the prototypes' width, column names and argument name.
    # Each column's mean, variance, low and high, as one class. None unless the definition asks.
    # It may ask for `Ranges` instead.
    moments: Any
    # Gives so many of the first live rows. Use them only for what changes no distance.
    first_rows: Callable[[int], Array]

    @property
    def width(self) -> int:
        return self.outline.width


MomentDetail = Callable[[Mapping[str, Any]], int | None]


def unless_given(detail: int) -> MomentDetail:
    """A `moment_detail` that asks for moments only if the user gave no parameter."""
    return lambda params: detail if all(value is None for value in params.values()) else None


class MetricDefinition(NamedTuple):
    """One name that `metric=` accepts."""

    name: str
    fit: Callable[..., Metric]  # Called with a `ColumnSummary` and the user's parameters.
    parameters: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    # From the user's parameters: the moments that `fit` needs, which are MEANS, DIAGONAL or FULL
    # from `_dense/moments.py`, or RANGES, or None.
    moment_detail: MomentDetail = lambda params: None
    needs_first_rows: bool = False
    kernel_group: str = ""  # Its group in kernels.toml, if that is not its name.
    # These two repeat the metric's own, for checking arguments before it has been fitted.
    allows_nan: bool = False
    may_be_negative: bool = False
    is_mixed: bool = False  # Whether its columns may be of any type. Such rows have no mean.
