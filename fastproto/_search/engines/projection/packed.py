"""A shard's projections, packed for the tiles, with byte codes of its whole rows behind them.

Both sides go in k-d order, and each query starts at its *start panel*, among its likely neighbours.
Thresholds are then tight from the start, and like queries check the same rows while those are in
cache.
"""

from typing import NamedTuple

import numpy as np

from fastproto._data.rows import as_rows
from fastproto._data.sampling import spread_sample
from fastproto._dense.norms import PLAIN, SQUARED, Norm
from fastproto._jit.memory import Array
from fastproto._metrics.metric import EmbeddedQueries
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.engine import SearchPlan
from fastproto._search.engines.buffers import SecondScreen
from fastproto._search.engines.projection.basis import Basis
from fastproto._search.engines.projection.projector import Projector
from fastproto._search.engines.scan.packed import PackedQueries, PackedShard
from fastproto._search.engines.tree.partition import Partition
from fastproto._search.job import Job
from fastproto._search.quantize import integer_screens
from fastproto._search.quantize.float_screens import float_screen
from fastproto._search.quantize.integer_screens import Extent, IntegerFormat
from fastproto._search.quantize.packing import pack_bytes
from fastproto._search.quantize.screens import Screen, underflow_slack

_SAMPLED_ROWS, _BYTE_SAMPLE = 256, 64
# Codes that may wrap span this share of the greatest distance between sampled rows, as a radius.
_WRAPPING_RADIUS = 0.54
_NARROWEST_WITH_PREFIX, _WIDEST_PREFIX = 64, 48


class ProjectionSettings(NamedTuple):
    basis: Basis
    has_tail: bool
    serves_furthest: bool
    form: IntegerFormat | None  # of the projections' codes; None is float32
    headroom: float
    projects_in_integers: bool

    @property
    def prefix_width(self) -> int:
        """The strongest coordinates, which alone rule out most tiles. 0 if codes have no prefix."""
        width = len(self.basis.directions) + 1
        form = self.form
        can_stop_early = form is not None and form.is_coarse and not form.operation.is_matrix
        has_prefix = can_stop_early and not self.serves_furthest and width >= _NARROWEST_WITH_PREFIX
        return min(_WIDEST_PREFIX, width // 8 * 4) if has_prefix else 0  # In whole words.


def _screen_for(vectors: Array, settings: ProjectionSettings, workers: int) -> Screen | None:
    """Codes for the projected prototypes."""
    norm, form = Minkowski(vectors.shape[1]).norm, settings.form
    if form is None:
        return float_screen(norm, vectors, workers)
    if settings.serves_furthest:  # The queries' tails will be negated, so centre the codes on zero.
        extent = Extent.of(norm, vectors, workers, np.zeros(vectors.shape[1]))
        reach = np.maximum(extent.high, -extent.low)
        extent = extent._replace(low=-reach, high=reach)
    else:
        extent = Extent.of(norm, vectors, workers)
    # A 16-bit sum that wraps only looks nearer, which a nearest search's one-sided bound allows.
    # So its codes need only keep most pairs from wrapping, and can be finer.
    may_wrap = form.operation.is_narrow and not settings.serves_furthest
    if may_wrap:
        sample = spread_sample(vectors, _SAMPLED_ROWS).astype(np.float64)
        across = np.linalg.norm(sample - np.roll(sample[::-1], 3, axis=0), axis=1).max()
        extent = extent._replace(radius=min(extent.radius, _WRAPPING_RADIUS * across))
    screen = integer_screens.integer_screen(form, norm, extent, settings.headroom)
    if screen is None:
        return float_screen(norm, vectors, workers)
    if may_wrap:
        screen = screen._replace(quantizer=screen.quantizer._replace(longest=np.inf))
    return screen._replace(prefix_width=settings.prefix_width)


def _second_screen(
    norm: Norm, rows: Array, order: Array, workers: int
) -> tuple[Screen, SecondScreen] | None:
    """Byte codes of the whole rows. Rows that are bytes already become their own codes."""
    sample = spread_sample(rows, _BYTE_SAMPLE)
    looks_like_bytes = not norm.weighted and (sample == sample.clip(0, 255).round()).all()
    if looks_like_bytes and (screen := integer_screens.byte_screen(norm, None)):
        codes, residuals = pack_bytes(screen, as_rows(rows), workers, order)
        if not residuals.any():
            is_exact = norm.report in (PLAIN, SQUARED)
            bound = screen.bound_for(residuals)
            return screen, SecondScreen(bound, codes, is_exact, norm.report == SQUARED)
    if screen := integer_screens.byte_screen(norm, Extent.of(norm, rows, workers)):
        codes, residuals = pack_bytes(screen, as_rows(rows), workers, order)
        return screen, SecondScreen(screen.bound_for(residuals), codes)
    return None


class ProjectedShard(PackedShard):
    _projector: Projector
    _partition: Partition
    _margin: float  # The most distance that projecting any prototype may have lost.
    _byte_codes: tuple[Screen, SecondScreen] | None

    @classmethod
    def of(
        cls, norm: Norm, rows: Array, settings: ProjectionSettings, workers: int
    ) -> "ProjectedShard | None":
        """None if some prototype has no code under this basis. One with a bad value has none."""
        scale = settings.basis.scale
        projector = Projector(
            norm,
            settings.basis,
            settings.has_tail,
            settings.prefix_width,
            settings.projects_in_integers,
        )
        vectors, errors, leading = projector(rows, workers)
        margin = errors.max() + underflow_slack(norm, scale) / scale
        if not np.isfinite(margin) or (screen := _screen_for(vectors, settings, workers)) is None:
            return None
        screen = screen._replace(bound=screen.bound._replace(scale=screen.bound.scale * scale))
        partition = Partition(leading, workers)
        shard = cls(screen, vectors, workers, partition.order)
        shard._projector, shard._partition, shard._margin = projector, partition, margin
        shard._byte_codes = _second_screen(norm, rows, partition.order, workers)
        return shard

    def _seeding(self, job: Job) -> tuple[int, int]:
        return 0, 1  # A projection's key bounds the distance on one side only.

    def _share_out(self, job: Job, plan: SearchPlan, workers: int) -> tuple[int, int]:
        """A part that lacks a query's start panel has a loose threshold, so parts are a last resort."""
        return job.share_out(plan.query_seconds, workers, least_queries=self._tile_height // 2 + 1)

    def _pack_queries(
        self, job: Job, embedded: EmbeddedQueries, plan: SearchPlan, workers: int
    ) -> PackedQueries:
        sign = job.collector.sign
        vectors, errors, leading = self._projector(embedded.rows, workers, tail_sign=sign)
        if errors.max() == np.inf:  # As it is for a query with a bad value.
            job.check_rows()
        order, likely_neighbors = self._partition.order_queries(leading, sign < 0, workers)
        queries = self._encode(embedded._replace(rows=vectors), order, plan, workers)
        pruning = queries.pruning._replace(margins=errors + self._margin, is_lower_bound=True)
        if self._byte_codes is not None:
            screen, second = self._byte_codes
            codes, residuals = pack_bytes(screen, as_rows(embedded.rows), workers)
            second = second._replace(
                bound=second.bound.widened(embedded.margin),
                is_exact=second.is_exact and job.metric.norm is not None,
                queries=codes,
                error_scales=residuals,
            )
            pruning = pruning._replace(second=second)
        return queries._replace(pruning=pruning, start_panels=likely_neighbors // self._lanes)
